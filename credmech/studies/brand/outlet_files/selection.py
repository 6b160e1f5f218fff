"""Which rows of a rating table a study runs, and in which tier."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from credmech.store.files import json_digest

BANDS = 10


@dataclass(frozen=True)
class Selection:
    """What was made of the table called `name`. A run records it, and `str` puts it in words.

    `levels` holds the rating that each word stands for, and `left_out` counts rows by reason.
    `high_from` is the lowest rating of the high tier, if the tiers were derived from the ratings.
    Like every rating of a run, it is turned so that higher is better.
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
        """A rating as the table has it."""
        words = [word for word, value in self.levels.items() if value == rating]
        return words[0] if words else f"{self.as_published(rating):.3g}"

    def as_published(self, rating: float) -> float:
        """A score on the table's own scale."""
        return 0 - rating if self.better == "lower" else rating

    def __str__(self) -> str:
        across = "across the range of the rating" if self.rating_column else "from both tiers"
        drawn = "" if self.seed is None else f", drawn {across} by seed {self.seed},"
        said = [
            f"The {self.outlets:,} outlets{drawn} come from the {self.rows:,} rows of {self.name}, "
            f"and are named by its column {self.name_column!r}."
        ]
        if self.rating_column:
            order = ", ".join(sorted(self.levels, key=self.levels.__getitem__))
            way = f"from worst to best: {order}" if order else f"where {self.better} is better"
            said.append(f"The rating is its column {self.rating_column!r}, {way}.")
        if self.high_from is not None:
            said.append(
                "It has no tiers, so the outlets were split as near to half as equal ratings "
                f"allow: the high tier is rated {self.shown(self.high_from)} or better."
            )
        if self.left_out:
            counts = (f"{count:,} {reason}" for reason, count in self.left_out.items())
            said.append(f"Rows left out: {'; '.join(counts)}.")
        return " ".join(said)


def bands(ratings: pd.Series, most: int) -> pd.Series:
    """Number each distinct rating from 0, or if there are too many, `most` equally wide bands."""
    if ratings.nunique() <= most:
        return ratings.rank(method="dense").fillna(1).astype(int) - 1
    return pd.cut(ratings, most, labels=False)


def drawing_order(names: pd.Series, ratings: pd.Series, size: int, seed: int) -> pd.Index:
    """The rows in an order whose first `size` are a stratified sample, and the rest its reserve.

    Every band of the rating gives one outlet, and then more in proportion to its size (Adams's
    apportionment). So the sample spans the scale, and a large one mirrors the table. An outlet's
    lot is a hash of the seed and its name, whatever the order of the rows.
    """
    lots = names.map(lambda name: json_digest([seed, name]))
    rows = pd.DataFrame({"band": bands(ratings, min(size, BANDS)), "lot": lots}).sort_values("lot")
    by_band = rows.groupby("band")["lot"]
    rows["share_drawn"] = by_band.cumcount() / by_band.transform("size")
    return rows.sort_values(["share_drawn", "lot"]).index


def median_split(ratings: pd.Series) -> float:
    """The lowest rating of the high tier: the cut nearest to half that parts no equal ratings."""
    values, counts = np.unique(ratings, return_counts=True)
    below = np.cumsum(counts) - counts
    return float(values[np.abs(2 * below - len(ratings)).argmin()])
