"""The prior against the outlets' ratings: how well the orders agree, and where they part.

Every function takes the rows of `prior`, whose outlets all have a `rating`.
"""

import math

import numpy as np
import pandas as pd
import scipy.stats

from credmech import stats
from credmech.studies.brand.outlet_files.selection import bands

MOST_LISTED = 10
MOST_LEVELS, SCORE_BANDS = 7, 5


def rank_interval(rho: stats.Significance, n_outlets: int) -> stats.Interval:
    """Spearman's correlation with Bonett and Wright's (2000) 95% interval, over outlets."""
    if not rho.defined:
        return stats.Interval.undefined(rho.reason or "")
    if n_outlets < 4 or abs(rho.estimate) > 1 - 1e-9:
        why = "it takes four outlets" if n_outlets < 4 else "the orders match exactly"
        return stats.Interval.undefined(why, rho.estimate)
    half = scipy.stats.norm.ppf(0.975) * math.sqrt((1 + rho.estimate**2 / 2) / (n_outlets - 3))
    z = math.atanh(rho.estimate)
    return stats.Interval(rho.estimate, math.tanh(z - half), math.tanh(z + half))


def by_band(rows: pd.DataFrame) -> pd.DataFrame:
    """A table of `worst, best, rating, outlets, cred` for each level, or each fifth of the scale.

    The best comes first. `rating` is the band's mean, and `cred` an interval over its outlets.
    """
    outlets = _means(rows)
    most = MOST_LEVELS if outlets["rating"].nunique() <= MOST_LEVELS else SCORE_BANDS
    groups = outlets.groupby(-bands(outlets["rating"], most))
    table = groups["rating"].agg(worst="min", best="max", rating="mean", outlets="size")
    table["cred"] = [stats.t_interval(band["cred"]) for _, band in groups]
    return table.reset_index(drop=True)


def against_ratings(rows: pd.DataFrame) -> pd.DataFrame:
    """By outlet: `rating, cred`, the range from `least` to `most` that is fair, and its `excess`.

    A rating predicts a credibility in two ways: by the one at its rank in the model's own
    order (for equal ratings, those at all of their ranks), and by the least-squares line over the
    ratings' ranks. Where the fit is weak, the first alone calls every ill-rated outlet overrated,
    and the second alone every much-trusted one, even the best rated. So all between them is fair.
    """
    outlets = _means(rows)
    rating, cred = outlets["rating"], outlets["cred"]
    ordered = np.sort(cred)
    lowest, highest = (ordered[rating.rank(method=end).astype(int) - 1] for end in ("min", "max"))
    rank = rating.rank() - rating.rank().mean()
    line = cred.mean() + rank * (cred.cov(rank) / rank.var() if rank.any() else 0)
    least, most = np.minimum(lowest, line), np.maximum(highest, line)
    return outlets.assign(least=least, most=most, excess=cred - cred.clip(least, most))


def misrated(rows: pd.DataFrame) -> pd.DataFrame:
    """`outlet, side, excess` of the outlets furthest "over" and "under" their fair range.

    The top of many is overstated by the noise that put it there. So they are chosen and ordered
    on the first half of the articles, and `excess` is measured on the rest, with an interval over
    those articles. It is positive above the range, and may have the other sign than was expected.
    """
    articles = rows["article"].unique()
    chooses = rows["article"].isin(articles[: len(articles) // 2])
    first, later = against_ratings(rows[chooses])["excess"], against_ratings(rows[~chooses])
    cells = rows[~chooses].pivot_table(index="outlet", columns="article", values="cred")
    cells -= cells.mean() - cells.mean(axis=None)  # What an article adds to all is no noise here.
    most = min(MOST_LISTED, max(len(first) // 4, 1))
    listed = []
    for side, sign, edge in [("over", 1, "most"), ("under", -1, "least")]:
        beyond = (sign * first).sort_index()
        for outlet in beyond[beyond > 1e-5].nlargest(most).index:
            excess = stats.t_interval(cells.loc[outlet] - later.at[outlet, edge])
            listed.append((outlet, side, excess))
    return pd.DataFrame(listed, columns=["outlet", "side", "excess"])


def _means(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.groupby("outlet", sort=False).agg(rating=("rating", "first"), cred=("cred", "mean"))
