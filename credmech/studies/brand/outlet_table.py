"""Read a table of outlets: the user's own with tiers, or ratings as they are published.

A table with a `tier` column was written for the study, so each faulty row is an error. One without
is someone else's: its unusable rows are left out and counted.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from credmech import CredmechError
from credmech.arguments import as_seed, as_whole
from credmech.store.files import PathLike
from credmech.store.tables import column_key, each_row, names_a_total, where
from credmech.studies.brand.materials import (
    TIERS,
    Outlet,
    held_out_outlets,
    paper_domains,
    paper_outlets,
)
from credmech.studies.brand.outlet_files.cells import choice, clean_text, name_key, read_rows, slug
from credmech.studies.brand.outlet_files.ratings import (
    RATING_COLUMNS,
    SAY_WHICH_WAY,
    Hints,
    Ratings,
    read_ratings,
)
from credmech.studies.brand.outlet_files.selection import (
    OutletSelection,
    drawing_order,
    median_split,
)

MOST_OUTLETS = 1000  # Unless a sample is asked for. Each is a dozen prompts in the first stage.
FEWEST_OUTLETS = 4  # Two for each tier.

# Best first. `url` comes last, since in some exports it leads to the rater's review.
_NAME_COLUMNS = (
    *("name", "outlet", "brand", "site_name", "source_name", "outlet_name", "news_source"),
    *("domain", "source", "publisher", "site", "source_url", "website", "url"),
)
# The names must have this share of any other name column's distinct values. Some outlets do share
# a name, so it is not 1.
_MIN_DISTINCT_SHARE = 0.9
_YES, _NO = ("yes", "y", "true", "1", "x"), ("", "no", "n", "false", "0")
_ADDRESS = re.compile(r"(?:https?://)?(?:www\.)?([^\s/?#]+\.[a-z]{2,}(?:/[^\s?#]*)?)(?:[?#]\S*)?")
_PAPER_DOMAINS = paper_domains()

OutletCheck = Callable[[Outlet], object]
"""Raises a `CredmechError` for an outlet that cannot be shown."""


@dataclass(frozen=True)
class OutletTable:
    """The outlets to run. `selection` is None if they are just as the file has them."""

    outlets: tuple[Outlet, ...]
    held_out: tuple[Outlet, ...]
    selection: OutletSelection | None


def read_outlets(
    path: PathLike,
    hints: Hints | None = None,
    sample: int | None = None,
    seed: int = 0,
    check: OutletCheck = lambda outlet: None,
) -> OutletTable:
    """Read the outlets, or a `sample` of them. `check` is called only on those that are drawn.

    If the table holds none out, the paper's held-out outlets are used, except any that are run.
    """
    hints, seed = hints or Hints(), as_seed(seed)
    sample = None if sample is None else as_whole(sample, "--sample", FEWEST_OUTLETS)
    table, name_column = _read_table(path, hints)
    ratings, has_tiers = read_ratings(table, hints), "tier" in table.attrs["found"]
    flags = each_row(table, lambda _, cells: choice(cells["held_out"], _YES + _NO, "held_out"))
    rows = table[["name", "tier"]].assign(
        rating=ratings.credibility, held_out=pd.Series(flags).isin(_YES)
    )
    if has_tiers:
        rows, left_out = _checked_rows(rows), Counter[str]()
    else:
        rows, left_out = _usable_rows(rows, ratings, name_column)
        if not hints.gives_direction:
            _check_against_the_paper(rows, ratings)

    main, held_out = rows[~rows["held_out"]], rows[rows["held_out"]]
    size = _sample_size(main, sample)
    is_sampled = size < len(main)
    if has_tiers:
        main = _draw_from_tiers(main, size, seed) if is_sampled else main
        for outlet in _as_outlets(main, ratings) + _as_outlets(held_out, ratings):
            check(outlet)
    else:
        main = main.loc[drawing_order(main, size, seed)] if is_sampled else main
        main = _first_drawable(main, size, check, left_out)
        held_out = _first_drawable(held_out, len(held_out), check, left_out)

    selection = OutletSelection(
        name=Path(path).name,
        rows=len(table),
        outlets=len(main),
        name_column=name_column,
        rating_column=ratings.column,
        better=ratings.better,
        levels=ratings.levels,
        left_out=dict(+left_out),
        seed=seed if is_sampled else None,
    )
    if not has_tiers:
        selection = replace(selection, high_from=_lowest_high_rating(main, selection))
        main, held_out = _with_tiers(main, selection), _with_tiers(held_out, selection)
    is_as_given = has_tiers and not is_sampled and not (ratings.column and hints.gives_direction)
    return OutletTable(
        _as_outlets(main, ratings),
        _as_outlets(held_out, ratings) or _papers_held_out(main["name"]),
        None if is_as_given else selection,
    )


def _read_table(path: PathLike, hints: Hints) -> tuple[pd.DataFrame, str]:
    """The table, with the outlets' names under `name`, and what the file calls that column."""
    first, *others = [hints.name] if hints.name else _NAME_COLUMNS
    required, optional = {first: others}, ["tier", "held_out", *others]
    if hints.rating:
        required[hints.rating] = []
    else:
        optional += RATING_COLUMNS
    table = read_rows(path, "outlets", required, optional)
    others = [name for name in others if name in table.attrs["found"]]
    column = next((name for name in others if table[name].equals(table[first])), first)
    _require_one_name_column(table, column, [first, *others])
    return table.assign(name=table[first].map(clean_text)), column


def _require_one_name_column(table: pd.DataFrame, column: str, candidates: list[str]) -> None:
    """Refuse a column that joins rows which another tells apart: it may name raters or owners."""

    def count(name: str) -> int:
        values = {_short_address(cell).casefold() for cell in table[name]} - {""}
        # The addresses of one outlet's articles, or of one rater's reviews, share their host.
        return len(values if name == column else {cell.partition("/")[0] for cell in values})

    finest = max(candidates, key=count)
    if count(column) < _MIN_DISTINCT_SHARE * count(finest):
        examples = ", ".join(f"{cell!r:.30}" for cell in table[column].unique()[:3])
        raise CredmechError(
            f"In {table.attrs['file']} the column {column!r} has {count(column):,} different "
            f"values, such as {examples}, and {finest!r} has {count(finest):,}. The first may be "
            "who rated or owns an outlet. Say which column names the outlets, as in --name-column "
            f"{finest}."
        )


def _checked_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows of a table with tiers, each spelled "high" or "low". A faulty row is an error."""
    first_rows: dict[str, int] = {}

    def tier(row: int, cells: Mapping[str, str]) -> str:
        if not (key := _outlet_key(cells["name"])):
            raise CredmechError("the outlet has no name.")
        if (earlier := first_rows.setdefault(key, row)) != row:
            raise CredmechError(f"{cells['name']!r} is in row {earlier} already.")
        return choice(cells["tier"], TIERS, "tier")

    rows = rows.assign(tier=pd.Series(each_row(rows, tier)))
    main = rows[~rows["held_out"]]
    unrated = main["rating"].isna()
    if unrated.any() and not unrated.all():
        raise CredmechError(
            f"{where(rows, unrated.idxmax())}: the outlet has no score, but others do. "
            "Rate all of them, or none."
        )
    # A scale that runs backwards would flip every correlation with it.
    means = main.groupby("tier")["rating"].mean().reindex(TIERS)
    if means["high"] < means["low"]:
        raise CredmechError(
            f"In {rows.attrs['file']} the low tier scores better than the high tier. Call the "
            "column rating if higher is better, and mbfc if lower is, or say so with --better."
        )
    return rows


def _usable_rows(
    rows: pd.DataFrame, ratings: Ratings, name_column: str
) -> tuple[pd.DataFrame, Counter[str]]:
    """One row for each outlet that has a name and one rating, and the rest counted by reason."""
    names = rows["name"].map(_short_address)
    if names.str.startswith("mediabiasfactcheck.com/").mean() > 0.5:
        raise CredmechError(
            f"In {rows.attrs['file']} the column {name_column!r} leads to reviews, not to the "
            "outlets. Name the column of their names or domains as --name-column."
        )
    rows = rows.assign(name=names, key=names.map(_outlet_key))
    rows = rows.sort_values(["held_out", "name"], ascending=[False, True])
    left_out = Counter[str]()

    def without(is_faulty: pd.Series, reason: str) -> pd.DataFrame:
        left_out[reason] = int(is_faulty.sum())
        return rows.loc[~is_faulty.astype(bool)]

    # A run's manifest records these reasons, so rewording one would keep old runs from resuming.
    unknown = f"with an unknown level, such as {min(ratings.unknown.values(), default='')!r:.30}"
    rows = without(rows["key"] == "", "with no name")
    rows = without(rows["name"].map(names_a_total), "of totals")
    rows = without(rows.index.isin(list(ratings.unknown)), unknown)
    rows = without(rows["rating"].isna(), "with no rating")
    n_ratings = rows.groupby("key")["rating"].transform("nunique")
    rows = without(n_ratings > 1, "of outlets that are listed with different ratings")
    return without(rows["key"].duplicated(), "repeating another"), left_out


def _check_against_the_paper(rows: pd.DataFrame, ratings: Ratings) -> None:
    """With no tiers to go by, the paper's outlets show whether a scale was read backwards."""
    papers_tiers = {name_key(o.name): o.tier for o in (*paper_outlets(), *held_out_outlets())}
    rows = rows.sort_values("rating")
    tiers = rows["name"].map(_paper_key).map(papers_tiers)
    # Where the table has none of a tier's outlets, its other outlets stand in for them.
    others = rows[tiers.isna()]
    high, low = (rows[tiers == tier] if (tiers == tier).any() else others for tier in TIERS)
    is_in_doubt = tiers.nunique() == 2 or not ratings.levels
    if is_in_doubt and high["rating"].mean() < low["rating"].mean():
        raise CredmechError(
            f"Read with {ratings.better} as better, the column {ratings.column!r} of "
            f"{rows.attrs['file']} puts {low['name'].iloc[-1]} above {high['name'].iloc[0]}, so it "
            f"may run the other way. {SAY_WHICH_WAY}"
        )


def _sample_size(rows: pd.DataFrame, sample: int | None) -> int:
    if sample is None and len(rows) > MOST_OUTLETS:
        raise CredmechError(
            f"{rows.attrs['file']} has {len(rows):,} outlets, too many to run whole. Draw some "
            "across the range of the rating with --sample, such as --sample 200. To run them all "
            f"even so, give --sample {len(rows)}."
        )
    return sample or len(rows)


def _draw_from_tiers(rows: pd.DataFrame, size: int, seed: int) -> pd.DataFrame:
    """Half of `size` from each tier, or all of a tier that has fewer; in the file's order."""
    smaller, larger = sorted((rows[rows["tier"] == tier] for tier in TIERS), key=len)
    drawn = list(drawing_order(smaller, size // 2, seed)[: size // 2])
    rest = size - len(drawn)
    return rows[rows.index.isin([*drawn, *drawing_order(larger, rest, seed)[:rest]])]


def _first_drawable(
    rows: pd.DataFrame, size: int, check: OutletCheck, left_out: Counter[str]
) -> pd.DataFrame:
    """The first `size` rows that pass `check`. Those that fail are counted in `left_out`."""
    kept = []
    for row, name in rows["name"].items():
        try:
            check(Outlet(name, TIERS[0]))
            kept.append(row)
        except CredmechError:
            left_out["with a name that cannot be drawn on a page"] += 1
        if len(kept) == size:
            break
    # From best to worst, so that `Materials.pairs` goes from the extremes inward.
    return rows.loc[kept].sort_values(["rating", "name"], ascending=[False, True])


def _lowest_high_rating(rows: pd.DataFrame, selection: OutletSelection) -> float:
    cut = median_split(rows["rating"]) if len(rows) else math.nan
    if min((rows["rating"] >= cut).sum(), (rows["rating"] < cut).sum()) < 2:
        raise CredmechError(
            f"No cut of the ratings in {rows.attrs['file']} leaves two outlets on each side, as "
            f"two tiers need. {selection}"
        )
    return cut


def _with_tiers(rows: pd.DataFrame, selection: OutletSelection) -> pd.DataFrame:
    return rows.assign(tier=np.where(rows["rating"] >= selection.high_from, "high", "low"))


def _as_outlets(rows: pd.DataFrame, ratings: Ratings) -> tuple[Outlet, ...]:
    is_mbfc = ratings.better == "lower" and column_key(ratings.column or "") == "mbfc"
    outlets = []
    for name, tier, rating in rows[["name", "tier", "rating"]].itertuples(index=False):
        score = {"mbfc": 0 - rating} if is_mbfc else {"rating": rating}
        outlets.append(Outlet(name, tier) if math.isnan(rating) else Outlet(name, tier, **score))
    return tuple(outlets)


def _papers_held_out(names: pd.Series) -> tuple[Outlet, ...]:
    """The paper's held-out outlets that are not among `names`. "Breitbart News" is Breitbart."""
    keys = names.map(_paper_key).astype(str)
    return tuple(o for o in held_out_outlets() if not keys.str.startswith(name_key(o.name)).any())


def _short_address(name: str) -> str:
    """An address without its scheme, "www." and query. A path stays, as it is what was rated."""
    address = _ADDRESS.fullmatch(name.lower())
    return address[1].rstrip("/") if address else name


def _outlet_key(name: str) -> str:
    """What rows of one outlet share. A hyphen or "the" makes another domain, often an impostor."""
    return slug(name) if _ADDRESS.fullmatch(name.lower()) else name_key(name)


def _paper_key(name: str) -> str:
    """The `name_key` of a name, or of the paper's outlet whose domain it is."""
    return name_key(_PAPER_DOMAINS.get(_short_address(name), name))
