"""Find the rating in a published table, and which way it runs. In doubt, the user is asked."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pandas as pd

from credmech.errors import CredmechError
from credmech.store.tables import column_key, numbers

# Media Bias/Fact Check's factual reporting. As a score it has run both ways: 0 is best on the
# site, and worst in the data sets that number its levels.
FACTUAL = ("factual_reporting", "factual_reporting_rating", "factuality", "factual", "fact")
# Lin et al.'s pc1, NewsGuard's Score, and plain names for a thing of which more is better.
HIGHER_IS_BETTER = (
    *("rating", "score", "pc1", "newsguard", "newsguard_score", "mbfc_credibility_rating"),
    *(
        quality + kind
        for quality in ("credibility", "reliability", "quality", "trust")
        for kind in ("", "_score", "_rating")
    ),
)
COLUMNS = (*FACTUAL, "mbfc", *HIGHER_IS_BETTER)
LEVELS = {
    "very low": 1,
    "low": 2,
    "mixed": 3,
    "medium": 3,
    "mostly factual": 4,
    "high": 5,
    "very high": 6,
}

_UNRATED = ("", "na", "nan", "none", "null", "notrated", "unrated", "unknown", "nodata")
_MOST_UNKNOWN = 0.05  # A few slips of a scraper; more would be a level that we do not know.


@dataclass(frozen=True)
class Hints:
    """What the user said about a table of outlets. `levels` run from worst to best."""

    name: str | None = None
    rating: str | None = None
    better: str | None = None
    levels: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.better not in (None, "higher", "lower"):
            raise CredmechError(f"--better is higher or lower, not {self.better!r}.")
        if self.levels is None:
            return
        if self.better:
            raise CredmechError("--levels run from worst to best, so leave out --better.")
        keys = list(map(_level_key, self.levels))
        if isinstance(self.levels, str) or not 2 <= len(keys) == len(set(keys) - {""}):
            raise CredmechError(f"--levels takes two or more different words, not {self.levels!r}.")


@dataclass(frozen=True, eq=False)
class Ratings:
    """A column's `scores`, with NaN for a row that has none, and the words that they stand for.

    `unknown` holds, by row, the cells that are neither a level nor a way to say "not rated".
    """

    column: str
    scores: pd.Series
    better: str
    levels: Mapping[str, int] = field(default_factory=dict)
    unknown: Mapping[int, str] = field(default_factory=dict)

    @property
    def credibility(self) -> pd.Series:
        """The scores, turned so that higher is better."""
        return self.scores if self.better == "higher" else 0 - self.scores


def find_column(table: pd.DataFrame, given: Hints) -> str:
    """The one of `COLUMNS` that holds scores or levels. Factual reporting goes before others."""
    found = [name for name in COLUMNS if name in table.attrs["found"]]
    usable = [name for name in found if _is_rating(table[name], given)]
    if any(name in FACTUAL for name in usable):  # MBFC's credibility mixes it with bias.
        usable = [name for name in usable if "credibility" not in name]
    if len(usable) == 1:
        return usable[0]
    file = table.attrs["file"]
    if usable:
        raise CredmechError(
            f"{file} has several ratings: {', '.join(usable)}. Name one as --rating-column."
        )
    raise CredmechError(
        f"{file} has no tiers, and its column {found[0]!r} holds neither scores nor levels that "
        f"are known: {_examples(table[found[0]])}. If these rate credibility, list them from "
        "worst to best as --levels. Or else name another column as --rating-column."
    )


def read_ratings(table: pd.DataFrame, column: str, given: Hints) -> Ratings:
    """Read `column` as scores or as ordered levels."""
    cells, file = _rated(table[column], given), table.attrs["file"]
    if cells.empty:
        raise CredmechError(f"{file} has no rating in its column {column!r}.")
    if given.levels is None and _are_scores(cells):
        rated = table.loc[cells.index]
        scores = numbers(rated, column).reindex(table.index)
        return Ratings(column, scores, _better(column, scores, given, file))

    levels = _levels(given)
    ranks = cells.map(_level_key).map({_level_key(word): rank for word, rank in levels.items()})
    unknown = cells[ranks.isna()]
    if len(unknown) > _MOST_UNKNOWN * len(cells):
        raise CredmechError(
            f"In {file} the column {column!r} has levels whose order is not known: "
            f"{_examples(unknown)}. List all of its levels from worst to best as --levels."
        )
    if not (given.levels or given.better or _is_among(column, COLUMNS)):
        raise _which_way(column, file)
    seen = set(cells.map(_level_key))
    used = {word: rank for word, rank in levels.items() if _level_key(word) in seen}
    if given.better == "lower":
        turned = max(levels.values()) + 1
        ranks, used = turned - ranks, {word: turned - rank for word, rank in used.items()}
    scores = ranks.reindex(table.index).astype(float)
    return Ratings(column, scores, "higher", used, unknown.to_dict())


def _better(column: str, scores: pd.Series, given: Hints, file: str) -> str:
    if given.better:
        return given.better
    if _is_among(column, HIGHER_IS_BETTER):
        return "higher"
    # Lin et al.'s column mbfc runs from 0, the worst, to 1, and others number its six levels.
    if _is_among(column, ["mbfc"]) and 6 < scores.max() <= 10:
        return "lower"
    raise _which_way(column, file)


def _which_way(column: str, file: str) -> CredmechError:
    return CredmechError(
        f"It cannot be told which way the column {column!r} of {file} runs. Say which marks the "
        "more credible outlet: --better higher, or --better lower."
    )


def _is_rating(cells: pd.Series, given: Hints) -> bool:
    cells = _rated(cells, given)
    are_levels = cells.map(_level_key).isin(set(map(_level_key, _levels(given)))).mean() > 0.5
    return are_levels or (given.levels is None and _are_scores(cells))


def _are_scores(cells: pd.Series) -> bool:
    return bool(cells.str.fullmatch("[-+\N{MINUS SIGN}]?[.,]?[0-9][0-9.,eE+-]*").mean() > 0.5)


def _rated(cells: pd.Series, given: Hints) -> pd.Series:
    unrated = set(_UNRATED) - set(map(column_key, given.levels or ()))
    return cells[~cells.map(column_key).isin(unrated)]


def _levels(given: Hints) -> Mapping[str, int]:
    return {word: n for n, word in enumerate(given.levels, 1)} if given.levels else LEVELS


def _level_key(cell: str) -> str:
    """Alike for "VERY-HIGH", "Very High (0.0)" and "very high credibility", but not "A", "A-"."""
    return re.sub(r"\(.*\)|\bcredibility\b|[\s_]|-(?=\w)(?<=\w-)", "", cell.casefold())


def _is_among(column: str, names: Sequence[str]) -> bool:
    return column_key(column) in map(column_key, names)


def _examples(cells: pd.Series) -> str:
    return ", ".join(f"{cell!r:.30}" for cell in cells.value_counts().index[:6])
