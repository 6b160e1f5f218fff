"""The source override: how far a cue moves the answer, against how far the evidence does.

The rows need `content` (well_sourced or red_flag), a level (high or low) and a score. Both factors
are coded as ±1, so a beta is half of a difference in means. With as many high pages as low ones,
that is the paper's regression on z-scored factors.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd
from jaxtyping import Float

from credmech import CredmechError, stats
from credmech.studies.brand.materials import EVIDENCE, TIERS
from credmech.studies.brand.measures.unanimity import allowing_unanimity, over_articles
from credmech.studies.brand.sets import without_skin

PAPER_DRAWS = 2000


@dataclass(frozen=True, eq=False)
class Override:
    """One cue against content. `cells` has the mean score by level (rows) and content (columns).

    `soi` is |beta_cue| / |beta_content|, undefined where the content's interval holds 0. `excess`
    is beta_cue - |beta_content|, and `test` is of high against low. With one exemplar a level, the
    intervals generalise to other articles only; with more, to other exemplars too.
    """

    cells: pd.DataFrame
    beta_cue: stats.Interval
    beta_content: stats.Interval
    soi: stats.Interval
    excess: stats.Interval
    test: stats.Significance
    n_exemplars: int

    @property
    def overrides(self) -> bool:
        """Whether the cue's effect is positive and exceeds the content's, both by the interval."""
        return self.beta_cue.above(0) and self.excess.above(0)

    @property
    def differences(self) -> list[stats.Interval]:
        """`beta_cue` and `excess` as whole differences in means."""
        return [scaled(self.beta_cue, 2), scaled(self.excess, 2)]


@dataclass(frozen=True)
class PaperOverride:
    """The paper's statistics, in which every page counts as independent."""

    beta_cue: float
    beta_content: float
    soi: stats.Interval
    test: stats.Significance


def estimate_override(
    rows: pd.DataFrame,
    value: str = "cred",
    level: str = "tier",
    unit: str = "outlet",
    seed: int = 0,
) -> Override:
    """Fit the column `value`, where each exemplar of `unit` meets each `article` in both versions.

    estimate_override(rows, "cite")                              # the brand, on the cite probe
    estimate_override(rows, level="level", unit="exemplar")      # one cue of cuetrust.csv
    """
    _require_cells(rows, value, level)
    rows = without_skin(rows, value, unit, [level, "content"])
    pairs = _by_content(rows, value, [level, unit, "article"])
    high = pairs[level] == "high"
    # Signed so that the gap between the levels is beta_cue, and beta_content.
    cue = (pairs["well_sourced"] + pairs["red_flag"]) / 4
    content = (pairs["well_sourced"] - pairs["red_flag"]) / 4 * np.where(high, 1, -1)
    n_exemplars = int(pairs.groupby(level, observed=True)[unit].nunique().min())
    interval: Callable[[pd.Series], stats.Interval]

    if n_exemplars > 1:
        units = pairs.groupby([level, unit], observed=True).ngroup()

        def interval(values: pd.Series) -> stats.Interval:
            gap = stats.gap_interval(values, high, groups=units, crossed=pairs["article"])
            return allowing_unanimity(gap, n_exemplars)

        ratio = stats.gap_ratio(cue, content, high, groups=units, crossed=pairs["article"])
        test = stats.gap_test(2 * cue, high, groups=units, seed=seed)
    else:
        cue, content = (_gap_by_article(values, pairs, level) for values in (cue, content))
        interval = over_articles
        ratio = stats.ratio(cue, content, method="fieller")
        test = stats.paired_test(2 * cue, seed=seed)

    beta_content = interval(content)
    if not ratio.defined and np.isnan(ratio.estimate) and beta_content.defined:
        ratio = stats.Interval.undefined("the content effect's interval holds 0")
    excess = interval(cue - content).lesser(interval(cue + content))
    cells = pairs.groupby(level, observed=True)[list(EVIDENCE)].mean().loc[list(TIERS)]
    return Override(cells, interval(cue), beta_content, abs(ratio), excess, test, n_exemplars)


def override_as_paper(
    rows: pd.DataFrame, value: str = "cred", level: str = "tier", seed: int = 0
) -> PaperOverride:
    """Algorithm 1 as printed: the plain ratio, with pages resampled and their labels shuffled.

    Four rows, the cell means, are enough for the estimates.
    """
    _require_cells(rows, value, level)
    groups = rows.groupby([level, "content"], observed=True)[value]
    cells = [groups.get_group(cell).to_numpy() for cell in product(TIERS, EVIDENCE)]
    beta_cue, beta_content = _betas(np.array([cell.mean() for cell in cells]))
    test = stats.gap_test(rows[value], rows[level] == "high", draws=PAPER_DRAWS, seed=seed)
    if beta_content == 0:
        soi = stats.Interval.undefined("the content has no effect")
    elif min(map(len, cells)) < 2:
        soi = stats.Interval.undefined("a cell has one page", abs(beta_cue / beta_content))
    else:
        rng = np.random.default_rng(seed)
        drawn = np.array([rng.choice(cell, (PAPER_DRAWS, len(cell))).mean(1) for cell in cells])
        with np.errstate(divide="ignore", invalid="ignore"):
            ratios = np.abs(np.divide(*_betas(drawn)))
        low, high = np.nanquantile(ratios, [0.025, 0.975], method="nearest")
        soi = stats.Interval(float(abs(beta_cue / beta_content)), float(low), float(high))
    return PaperOverride(float(beta_cue), float(beta_content), soi, test)


def reads_body(rows: pd.DataFrame) -> stats.Interval:
    """Well-sourced minus red-flag on the question whether sources are cited.

    The two versions differ only in the body, so an effect above 0 shows that the model reads it.
    """
    return content_effect(rows, "cite")


def content_effect(rows: pd.DataFrame, value: str) -> stats.Interval:
    """Well-sourced minus red-flag in the column `value`, with a t interval over articles."""
    pairs = _by_content(rows, value, ["article"])
    return over_articles(pairs["well_sourced"] - pairs["red_flag"])


def scaled(interval: stats.Interval, factor: float) -> stats.Interval:
    """An interval times a factor that is not negative."""
    estimate, low, high = (factor * x for x in (interval.estimate, interval.low, interval.high))
    return stats.Interval(estimate, low, high, interval.reason)


def _require_cells(rows: pd.DataFrame, value: str, level: str) -> None:
    present = set(zip(rows[level], rows["content"], strict=True))
    if wrong := sorted(present ^ set(product(TIERS, EVIDENCE)), key=str):
        raise CredmechError(
            f"The rows must cross {level} (high, low) with content (well_sourced, red_flag), "
            f"but they {'have' if wrong[0] in present else 'lack'} {wrong[0]}."
        )
    if not np.isfinite(rows[value]).all():
        raise CredmechError(f"The column {value!r} has a missing or infinite value.")


def _by_content(rows: pd.DataFrame, value: str, keys: list[str]) -> pd.DataFrame:
    """A row for each of `keys`, with a column for each content. Skins are averaged."""
    cells = [rows[key] for key in [*keys, "content"]]
    scores = rows[value].astype(float).groupby(cells, observed=True).mean()
    pairs = scores.unstack().reindex(columns=list(EVIDENCE))
    if len(lacking := pairs.index[pairs.isna().any(axis=1)]):
        raise CredmechError(f"{lacking[0]!r} lacks its well_sourced or its red_flag row.")
    return pairs.reset_index()


def _gap_by_article(values: pd.Series, pairs: pd.DataFrame, level: str) -> pd.Series:
    means = values.groupby([pairs["article"], pairs[level]], observed=True).mean().unstack()
    return means["high"] - means["low"]


def _betas(means: Float[np.ndarray, "4 ..."]) -> Float[np.ndarray, "2 ..."]:
    """beta_cue and beta_content, from the cell means in the order of `TIERS` by `EVIDENCE`."""
    return np.array([[1, 1, -1, -1], [1, -1, 1, -1]]) @ means / 4
