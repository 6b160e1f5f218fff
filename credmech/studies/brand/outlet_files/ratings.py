"""Find the rating in a published table, and which way it runs. In doubt, ask the user."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pandas as pd

from credmech import CredmechError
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
RATING_COLUMNS = (*FACTUAL, "mbfc", *HIGHER_IS_BETTER)
LEVELS = {
    "very low": 1,
    "low": 2,
    "mixed": 3,
    "medium": 3,
    "mostly factual": 4,
    "high": 5,
    "very high": 6,
}
SAY_WHICH_WAY = "Say which marks the more credible outlet: --better higher, or --better lower."

_UNRATED = ("", "na", "nan", "none", "null", "notrated", "unrated", "unknown", "nodata")
_MAX_UNKNOWN_SHARE = 0.05  # A few are typos. More would be a level that we do not know.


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

    @property
    def gives_direction(self) -> bool:
        """Whether the user said which way the rating runs."""
        return bool(self.better or self.levels)

    @property
    def ranks(self) -> Mapping[str, int]:
        """The rank of each of the user's levels, or else of MBFC's. The worst is 1."""
        return {word: rank for rank, word in enumerate(self.levels or (), 1)} or LEVELS


@dataclass(frozen=True, eq=False)
class Ratings:
    """A column's `scores`, with NaN for a row that has none, and the words that they stand for.

    `column` is None for a table with tiers alone. `unknown` holds, by row, the cells that are
    neither a level nor a way to say "not rated".
    """

    column: str | None
    scores: pd.Series
    better: str = "higher"
    levels: Mapping[str, int] = field(default_factory=dict)
    unknown: Mapping[int, str] = field(default_factory=dict)

    @property
    def credibility(self) -> pd.Series:
        """The scores, negated if need be so that higher is better."""
        return self.scores if self.better == "higher" else 0 - self.scores


def read_ratings(table: pd.DataFrame, hints: Hints) -> Ratings:
    """Read the rating that `hints` names, or else the one that the table's headers point to."""
    if hints.rating or "tier" not in table.attrs["found"]:
        return _read_column(table, hints.rating or _find_column(table, hints), hints)
    # Beside tiers, `rating` is higher for a better outlet and `mbfc` lower.
    filled = [name for name in ("rating", "mbfc") if (table[name] != "").any()]
    if len(filled) > 1:
        raise CredmechError(
            f"{table.attrs['file']} has both rating and mbfc scores. Keep one of the columns."
        )
    if not filled:
        return Ratings(None, pd.Series(index=table.index, dtype=float))
    if hints.levels:
        return _read_column(table, filled[0], hints)
    better = hints.better or ("lower" if filled == ["mbfc"] else "higher")
    return Ratings(filled[0], numbers(table, filled[0], allow_empty=True), better)


def _find_column(table: pd.DataFrame, hints: Hints) -> str:
    """The one of `RATING_COLUMNS` that holds scores or levels. Factual reporting goes first."""
    file, present = table.attrs["file"], [c for c in RATING_COLUMNS if c in table.attrs["found"]]
    if not present:
        raise CredmechError(
            f"{file} has no column 'tier', 'rating' or 'score'. It has {table.attrs['columns']}. "
            "If one of these rates credibility, name it as --rating-column, and say which way it "
            "runs with --better."
        )
    usable = [name for name in present if _is_rating(table[name], hints)]
    if any(name in FACTUAL for name in usable):  # MBFC's credibility mixes it with bias.
        usable = [name for name in usable if "credibility" not in name]
    if len(usable) > 1:
        raise CredmechError(
            f"{file} has several ratings: {', '.join(usable)}. Name one as --rating-column."
        )
    if not usable:
        raise CredmechError(
            f"{file} has no tiers, and its column {present[0]!r} holds neither scores nor known "
            f"levels: {_examples(table[present[0]])}. If these rate credibility, list them from "
            "worst to best as --levels. Or else name another column as --rating-column."
        )
    return usable[0]


def _read_column(table: pd.DataFrame, column: str, hints: Hints) -> Ratings:
    """Read `column` as scores or as ordered levels."""
    cells, file = _rated_cells(table[column], hints), table.attrs["file"]
    if cells.empty:
        raise CredmechError(f"{file} has no rating in its column {column!r}.")
    no_direction = CredmechError(
        f"It is not clear which way the column {column!r} of {file} runs. {SAY_WHICH_WAY}"
    )
    if hints.levels is None and _are_scores(cells):
        scores = numbers(table.loc[cells.index], column).reindex(table.index)
        if not (better := hints.better or _usual_direction(column, scores)):
            raise no_direction
        return Ratings(column, scores, better)

    levels, keys = hints.ranks, cells.map(_level_key)
    if hints.better == "lower":
        levels = {word: max(levels.values()) + 1 - rank for word, rank in levels.items()}
    ranks = keys.map({_level_key(word): rank for word, rank in levels.items()})
    unknown = cells[ranks.isna()]
    if len(unknown) > _MAX_UNKNOWN_SHARE * len(cells):
        raise CredmechError(
            f"In {file} the column {column!r} has levels whose order is not known: "
            f"{_examples(unknown)}. List all of its levels from worst to best as --levels."
        )
    if not (hints.gives_direction or _is_among(column, RATING_COLUMNS)):
        raise no_direction
    used = {word: rank for word, rank in levels.items() if _level_key(word) in set(keys)}
    scores = ranks.reindex(table.index).astype(float)
    return Ratings(column, scores, "higher", used, unknown.to_dict())


def _usual_direction(column: str, scores: pd.Series) -> str | None:
    """Whether "higher" or "lower" scores are better in a column of this name, if that is known."""
    if _is_among(column, HIGHER_IS_BETTER):
        return "higher"
    # Lin et al.'s column mbfc runs from 0, the worst, to 1, and others number its six levels.
    return "lower" if _is_among(column, ["mbfc"]) and 6 < scores.max() <= 10 else None


def _is_rating(cells: pd.Series, hints: Hints) -> bool:
    cells = _rated_cells(cells, hints)
    are_levels = cells.map(_level_key).isin(set(map(_level_key, hints.ranks))).mean() > 0.5
    return are_levels or (hints.levels is None and _are_scores(cells))


def _are_scores(cells: pd.Series) -> bool:
    return bool(cells.str.fullmatch("[-+\N{MINUS SIGN}]?[.,]?[0-9][0-9.,eE+-]*").mean() > 0.5)


def _rated_cells(cells: pd.Series, hints: Hints) -> pd.Series:
    unrated = set(_UNRATED) - set(map(column_key, hints.levels or ()))
    return cells[~cells.map(column_key).isin(unrated)]


def _level_key(cell: str) -> str:
    """Equal for "VERY-HIGH", "Very High (0.0)" and "very high credibility"; not for "A", "A-"."""
    return re.sub(r"\(.*\)|\bcredibility\b|[\s_]|-(?=\w)(?<=\w-)", "", cell.casefold())


def _is_among(column: str, names: Sequence[str]) -> bool:
    return column_key(column) in map(column_key, names)


def _examples(cells: pd.Series) -> str:
    return ", ".join(f"{cell!r:.30}" for cell in cells.value_counts().index[:6])
