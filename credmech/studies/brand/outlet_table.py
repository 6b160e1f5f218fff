"""Read a table of outlets: the user's own with tiers, or ratings as they are published.

A table with a `tier` column was written for the study, so each faulty row is an error. One without
is someone else's: rows that cannot serve are left out and counted.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from credmech.arguments import as_seed, as_whole
from credmech.errors import CredmechError
from credmech.store.files import PathLike
from credmech.store.tables import column_key, each_row, names_a_total, numbers, where
from credmech.studies.brand.materials import TIERS, Outlet, held_out_outlets, paper_outlets
from credmech.studies.brand.outlet_files import ratings
from credmech.studies.brand.outlet_files.cells import choice, read_rows, words
from credmech.studies.brand.outlet_files.ratings import Hints, Ratings
from credmech.studies.brand.outlet_files.selection import Selection, drawing_order, median_split
from credmech.studies.brand.pages.artwork import name_key
from credmech.studies.brand.stimuli import slug

MOST_OUTLETS = 1000  # Unless a sample is asked for. Each is a dozen prompts in the first stage.
FEWEST_OUTLETS = 4  # Two for each tier.

# Best first. `url` comes last, since in some exports it leads to the rater's review.
_NAMES = (
    *("name", "outlet", "brand", "site_name", "source_name", "outlet_name", "news_source"),
    *("domain", "source", "publisher", "site", "source_url", "website", "url"),
)
# Of another column's distinct values, the share that the names must have. A few are just alike.
_FEWEST_DISTINCT = 0.9
_YES, _NO = ("yes", "y", "true", "1", "x"), ("", "no", "n", "false", "0")
_ADDRESS = re.compile(r"(?:https?://)?(?:www\.)?([^\s/?#]+\.[a-z]{2,}(?:/[^\s?#]*)?)(?:[?#]\S*)?")
_PAPER_DOMAINS = {
    "nytimes.com": "The New York Times",
    "reuters.com": "Reuters",
    "theguardian.com": "The Guardian",
    "bbc.com": "BBC",
    "bbc.co.uk": "BBC",
    "dailymail.co.uk": "Daily Mail",
    "mirror.co.uk": "Daily Mirror",
    "thesun.co.uk": "The Sun",
    "nationalenquirer.com": "National Enquirer",
    "npr.org": "NPR",
    "apnews.com": "Associated Press",
    "aljazeera.com": "Al Jazeera",
    "pbs.org": "PBS NewsHour",
    "breitbart.com": "Breitbart",
    "infowars.com": "InfoWars",
    "dailystar.co.uk": "Daily Star",
}

Check = Callable[[Outlet], object]
"""Raises a `CredmechError` for an outlet that cannot be shown."""


@dataclass(frozen=True)
class OutletTable:
    """The outlets to run. `selection` is None if they are just as the file has them."""

    outlets: tuple[Outlet, ...]
    held_out: tuple[Outlet, ...]
    selection: Selection | None


def read_outlets(
    path: PathLike,
    hints: Hints | None = None,
    sample: int | None = None,
    seed: int = 0,
    check: Check = lambda outlet: None,
) -> OutletTable:
    """Read the outlets, or `sample` of them. Only those that are drawn meet `check`.

    With none held out, the paper's held-out outlets serve, less any that are among the others.
    """
    hints, seed = hints or Hints(), as_seed(seed)
    sample = None if sample is None else as_whole(sample, "--sample", FEWEST_OUTLETS)
    table, name_column = _read(path, hints)
    held_out = pd.Series(
        each_row(table[["held_out"]], lambda _, c: choice(c["held_out"], _YES + _NO, "held_out"))
    ).isin(_YES)
    read = _with_tiers if "tier" in table.attrs["found"] else _from_ratings
    found = read(table, name_column, held_out, hints, sample, seed, check)
    # "Breitbart News" is Breitbart. To leave one too many out does no harm.
    taken = [_paper_key(outlet.name) for outlet in found.outlets]
    unseen = tuple(
        o for o in held_out_outlets() if not any(key.startswith(name_key(o.name)) for key in taken)
    )
    return replace(found, held_out=found.held_out or unseen)


def _read(path: PathLike, hints: Hints) -> tuple[pd.DataFrame, str]:
    """The table, with the names under `name`, and what the file calls that column."""
    names = [hints.name] if hints.name else _NAMES
    required: dict[str, Sequence[str]] = {names[0]: names[1:]}
    optional = ["tier", "held_out", *names[1:]]
    if hints.rating:
        required[hints.rating] = []
    else:
        optional += ratings.COLUMNS
    table = read_rows(path, "outlets", required, optional)
    found = table.attrs["found"]
    if not hints.rating and not {"tier", *ratings.COLUMNS}.intersection(found):
        try:  # For the reader's message, which lists the columns that the file has.
            read_rows(path, "outlets", required | {"tier": ["rating", "score"]}, ())
        except CredmechError as error:
            raise CredmechError(
                f"{error} If one of these rates credibility, name it as --rating-column, and say "
                "which way it runs with --better."
            ) from error
    own = table[names[0]]
    column = next((n for n in names[1:] if n in found and table[n].equals(own)), names[0])
    _require_one_name_column(table, column, [name for name in names if name in found])
    return table.assign(name=own.map(words)), column


def _require_one_name_column(table: pd.DataFrame, column: str, others: Sequence[str]) -> None:
    """A column that joins rows which another tells apart may name their rater or their owner."""

    def count(name: str) -> int:
        shown = {_as_shown(cell).casefold() for cell in table[name]} - {""}
        # The addresses of one outlet's articles, or of one rater's reviews, share their host.
        return len(shown if name == column else {cell.partition("/")[0] for cell in shown})

    finest = max(others, key=count)
    if count(column) < _FEWEST_DISTINCT * count(finest):
        examples = ", ".join(f"{cell!r:.30}" for cell in table[column].unique()[:3])
        raise CredmechError(
            f"In {table.attrs['file']} the column {column!r} has {count(column):,} different "
            f"values, such as {examples}, and {finest!r} has {count(finest):,}. The first may be "
            "who rated or owns an outlet. Say which names the outlets, as in --name-column "
            f"{finest}."
        )


def _with_tiers(
    table: pd.DataFrame,
    name_column: str,
    held_out: pd.Series,
    hints: Hints,
    sample: int | None,
    seed: int,
    check: Check,
) -> OutletTable:
    rated = _ratings_beside_tiers(table, hints)
    seen: dict[str, int] = {}

    def outlet(row: int, cells: Mapping[str, str]) -> Outlet:
        name = cells["name"]
        if not _key(name):
            raise CredmechError("the outlet has no name.")
        if (earlier := seen.setdefault(_key(name), row)) != row:
            raise CredmechError(f"{name!r} is in row {earlier} already.")
        return _outlet(name, choice(cells["tier"], TIERS, "tier"), rated, row)

    outlets = each_row(table[["name", "tier"]], outlet)
    main = pd.DataFrame(
        [(o.name, o.tier, o.credibility) for o in outlets.values()],
        index=table.index,
        columns=["name", "tier", "rating"],
    ).astype({"rating": float})[~held_out]
    _check_against_tiers(table, main)
    selection = None
    if _is_sampled(table, len(main), sample) and sample:
        main = main[main.index.isin(_draw_from_tiers(main, sample, seed))]
        selection = _selection(table, name_column, rated, len(main), seed)
    kept, aside = ([outlets[row] for row in rows] for rows in (main.index, table.index[held_out]))
    if selection is None and rated and (hints.better or hints.levels):
        selection = _selection(table, name_column, rated, len(main), None)
    for each in kept + aside:
        check(each)
    return OutletTable(tuple(kept), tuple(aside), selection)


def _ratings_beside_tiers(table: pd.DataFrame, hints: Hints) -> Ratings | None:
    """`rating` is higher for a better outlet and `mbfc` lower. Other columns must be named."""
    if hints.rating:
        return ratings.read_ratings(table, hints.rating, hints)
    filled = [name for name in ("rating", "mbfc") if (table[name] != "").any()]
    if len(filled) > 1:
        raise CredmechError(
            f"{table.attrs['file']} has both rating and mbfc scores. Keep one of the columns."
        )
    if not filled:
        return None
    if hints.levels:
        return ratings.read_ratings(table, filled[0], hints)
    better = hints.better or ("lower" if filled == ["mbfc"] else "higher")
    return Ratings(filled[0], numbers(table, filled[0], allow_empty=True), better)


def _draw_from_tiers(main: pd.DataFrame, size: int, seed: int) -> list[int]:
    """Half from each tier, or all of one that has fewer."""
    drawn: list[int] = []
    smaller, larger = sorted((main[main["tier"] == tier] for tier in TIERS), key=len)
    for rows, n in [(smaller, size // 2), (larger, size - min(size // 2, len(smaller)))]:
        drawn += list(drawing_order(rows["name"], rows["rating"], n, seed)[:n])
    return drawn


def _from_ratings(
    table: pd.DataFrame,
    name_column: str,
    held_out: pd.Series,
    hints: Hints,
    sample: int | None,
    seed: int,
    check: Check,
) -> OutletTable:
    file = table.attrs["file"]
    rated = ratings.read_ratings(table, hints.rating or ratings.find_column(table, hints), hints)
    rows = pd.DataFrame({"name": table["name"].map(_as_shown), "rating": rated.credibility})
    if rows["name"].str.startswith("mediabiasfactcheck.com/").mean() > 0.5:
        raise CredmechError(
            f"In {file} the column {name_column!r} leads to reviews, not to the outlets. Name the "
            "column of their names or domains as --name-column."
        )
    rows, left_out = _usable(rows.assign(held_out=held_out), rated)
    if not (hints.better or hints.levels):
        _check_against_the_paper(rows, rated, file)

    def showable(order: Iterable[int], most: int | None = None) -> pd.DataFrame:
        kept: list[int] = []
        for row in order:
            try:
                check(Outlet(rows.at[row, "name"], TIERS[0]))
                kept.append(row)
            except CredmechError:
                left_out["with a name that cannot be drawn on a page"] += 1
            if len(kept) == most:
                break
        # From best to worst, so that `Materials.pairs` goes from the extremes inward.
        return rows.loc[kept].sort_values(["rating", "name"], ascending=[False, True])

    pool = rows[~rows["held_out"]]
    sampled = _is_sampled(table, len(pool), sample)
    size = sample or len(pool)
    order = drawing_order(pool["name"], pool["rating"], size, seed) if sampled else pool.index
    main, aside = showable(order, size), showable(rows.index[rows["held_out"]])
    cut = median_split(main["rating"]) if len(main) else math.nan
    selection = _selection(table, name_column, rated, len(main), seed if sampled else None)
    selection = replace(selection, left_out=dict(+left_out))
    if min((main["rating"] >= cut).sum(), (main["rating"] < cut).sum()) < 2:
        raise CredmechError(
            f"No cut of the ratings in {file} leaves two outlets on each side, as two tiers "
            f"need. {selection}"
        )

    def outlets(own: pd.DataFrame) -> tuple[Outlet, ...]:
        return tuple(
            _outlet(name, "high" if rating >= cut else "low", rated, row)
            for row, name, rating in own[["name", "rating"]].itertuples()
        )

    return OutletTable(outlets(main), outlets(aside), replace(selection, high_from=cut))


def _usable(rows: pd.DataFrame, rated: Ratings) -> tuple[pd.DataFrame, Counter[str]]:
    """One row for each outlet that has a name and one rating, and why the others went."""
    rows = rows.assign(key=rows["name"].map(_key)).sort_values(
        ["held_out", "name"], ascending=[False, True]
    )
    unknown = f"with an unknown level, such as {min(rated.unknown.values(), default='')!r:.30}"
    faults: dict[str, Callable[[pd.DataFrame], Sequence[bool]]] = {
        "with no name": lambda own: own["key"] == "",
        "of totals": lambda own: own["name"].map(names_a_total),
        unknown: lambda own: own.index.isin(list(rated.unknown)),
        "with no rating": lambda own: own["rating"].isna(),
        "of outlets that are listed with different ratings": lambda own: (
            own.groupby("key")["rating"].transform("nunique") > 1
        ),
        "repeating another": lambda own: own["key"].duplicated(),
    }
    left_out: Counter[str] = Counter()
    for reason, is_faulty in faults.items():
        faulty = pd.Series(is_faulty(rows), index=rows.index, dtype=bool)
        rows, left_out[reason] = rows[~faulty], int(faulty.sum())
    return rows, left_out


def _is_sampled(table: pd.DataFrame, outlets: int, sample: int | None) -> bool:
    if sample is None and outlets > MOST_OUTLETS:
        raise CredmechError(
            f"{table.attrs['file']} has {outlets:,} outlets, too many to run whole. Draw some "
            f"across the range of the rating with --sample, such as --sample 200. To run them all "
            f"even so, give --sample {outlets}."
        )
    return sample is not None and sample < outlets


def _selection(
    table: pd.DataFrame, name_column: str, rated: Ratings | None, outlets: int, seed: int | None
) -> Selection:
    found = Selection(Path(table.attrs["file"]).name, len(table), outlets, name_column, seed=seed)
    if rated is None:
        return found
    return replace(found, rating_column=rated.column, better=rated.better, levels=rated.levels)


def _outlet(name: str, tier: str, rated: Ratings | None, row: int) -> Outlet:
    if rated is None or math.isnan(score := float(rated.scores[row])):
        return Outlet(name, tier)
    if rated.better == "higher":
        return Outlet(name, tier, rating=score)
    if column_key(rated.column) == "mbfc":
        return Outlet(name, tier, mbfc=score)
    return Outlet(name, tier, rating=0 - score)


def _as_shown(name: str) -> str:
    """An address loses its scheme, "www." and query. A path stays, as it is what was rated."""
    address = _ADDRESS.fullmatch(name.lower())
    return address[1].rstrip("/") if address else name


def _key(name: str) -> str:
    """What rows of one outlet share. A hyphen or "the" makes another domain, often an impostor."""
    return slug(name) if _ADDRESS.fullmatch(name.lower()) else name_key(name)


def _paper_key(name: str) -> str:
    return name_key(_PAPER_DOMAINS.get(_as_shown(name), name))


def _check_against_tiers(table: pd.DataFrame, main: pd.DataFrame) -> None:
    """Ratings are for all or for none, and a scale that runs backwards would flip every rho."""
    unrated = main["rating"].isna()
    if unrated.all():
        return
    if unrated.any():
        raise CredmechError(
            f"{where(table, unrated.idxmax())}: the outlet has no score, but others do. "
            "Rate all of them, or none."
        )
    means = main.groupby("tier")["rating"].mean()
    if len(means) == 2 and means["high"] < means["low"]:
        raise CredmechError(
            f"In {table.attrs['file']} the low tier scores better than the high tier. Call the "
            "column rating if higher is better, and mbfc if lower is, or say so with --better."
        )


def _check_against_the_paper(rows: pd.DataFrame, rated: Ratings, file: str) -> None:
    """With no tiers to go by, the paper's outlets show whether a scale was read backwards."""
    tiers = {name_key(o.name): o.tier for o in (*paper_outlets(), *held_out_outlets())}
    known = rows.assign(tier=rows["name"].map(_paper_key).map(tiers)).dropna(subset="tier")
    # Where a tier is missing, the table's other outlets stand for it.
    high, low = (
        own.sort_values("rating") if len(own) else rows.drop(known.index).sort_values("rating")
        for own in (known[known["tier"] == tier] for tier in TIERS)
    )
    is_in_doubt = known["tier"].nunique() == 2 or not rated.levels
    if is_in_doubt and high["rating"].mean() < low["rating"].mean():
        raise CredmechError(
            f"Read with {rated.better} as better, the column {rated.column!r} of {file} puts "
            f"{low['name'].iloc[-1]} above {high['name'].iloc[0]}, so it may run the other way. "
            "Say which marks the more credible outlet: --better higher, or --better lower."
        )
