"""Which rows of a rating table a study runs, and in which tier."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from credmech.report.prose import Prose
from credmech.store.files import json_digest

MAX_BANDS = 10
_PROSE = Prose("studies/brand/outlet_files/templates/selection.j2")


@dataclass(frozen=True)
class OutletSelection:
    """How outlets were taken from the file `name`. A run records it, and `str` describes it.

    `levels` holds the rating that each word stands for, and `left_out` counts rows by reason.
    `high_from` is the lowest rating of the high tier, if the tiers were derived from the ratings.
    Like every rating of a run, it is negated if need be so that higher is better.
    """

    name: str
    rows: int
    outlets: int
    name_column: str
    rating_column: str | None = None
    better: str = "higher"
    levels: Mapping[str, int] = field(default_factory=dict)
    left_out: Mapping[str, int] = field(default_factory=dict)
    seed: int | None = None
    high_from: float | None = None

    def shown(self, rating: float) -> str:
        """A rating as the file writes it: a level's word, or a number."""
        words = [word for word, value in self.levels.items() if value == rating]
        return words[0] if words else f"{self.as_published(rating):z.3g}"

    def as_published(self, rating: float) -> float:
        """A rating on the file's own scale."""
        return 0 - rating if self.better == "lower" else rating

    def __str__(self) -> str:
        return _PROSE.text("describe", self)


def bands(ratings: pd.Series, most: int) -> pd.Series:
    """Each rating's band from 0: one for each distinct rating, or `most` of equal width."""
    if ratings.nunique() <= most:
        return ratings.rank(method="dense").fillna(1).astype(int) - 1
    return pd.cut(ratings, most, labels=False)


def drawing_order(outlets: pd.DataFrame, size: int, seed: int) -> pd.Index:
    """Order rows of `name, rating` so that the first `size` are a stratified sample.

    Every band of the rating gives one outlet, and then more in proportion to its size (Adams's
    apportionment). So the sample spans the scale, and a large one mirrors the table. An outlet's
    random key is a hash of the seed and its name, whatever the order of the rows.
    """
    rows = outlets.assign(
        band=bands(outlets["rating"], min(size, MAX_BANDS)),
        random_key=outlets["name"].map(lambda name: json_digest([seed, name])),
    ).sort_values("random_key")
    by_band = rows.groupby("band")["random_key"]
    rows["share_drawn"] = by_band.cumcount() / by_band.transform("size")
    return rows.sort_values(["share_drawn", "random_key"]).index


def median_split(ratings: pd.Series) -> float:
    """The lowest rating of the high tier: the cut nearest to half that keeps ties together."""
    values, counts = np.unique(ratings, return_counts=True)
    below = np.cumsum(counts) - counts
    return float(values[np.abs(2 * below - len(ratings)).argmin()])
