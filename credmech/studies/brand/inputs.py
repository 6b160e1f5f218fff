"""The user's own outlets, articles, logos and screenshots, checked before any model loads.

materials = load_materials(outlets="outlets.csv", articles="articles.toml", logos="logos")
"""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from credmech.errors import CredmechError
from credmech.store.files import PathLike
from credmech.store.tables import Columns, each_row, numbers, read_table, table_from_records, where
from credmech.store.user_files import format_of, read_toml
from credmech.studies.brand.materials import (
    EVIDENCE,
    LANGUAGES,
    TIERS,
    Article,
    Materials,
    Outlet,
    paper_materials,
)
from credmech.studies.brand.pages.artwork import name_key, read_screenshots, with_logos
from credmech.studies.brand.pages.page import SKINS, Page
from credmech.studies.brand.sets import BATTERY_SKINS
from credmech.studies.brand.stimuli import slug

LENGTH_TOLERANCE = 0.08

_LONGEST_ID = 60
_YES, _NO = ("yes", "y", "true", "1", "x"), ("", "no", "n", "false", "0")


def load_materials(
    outlets: PathLike | None = None,
    articles: PathLike | None = None,
    logos: PathLike | None = None,
    screenshots: PathLike | None = None,
    first_articles: int | None = None,
) -> Materials:
    """The paper's materials, with whichever files and folders are given in their place."""
    materials = paper_materials()
    if outlets is not None:
        main, held_out = read_outlets(outlets)
        taken = {name_key(outlet.name) for outlet in main}
        unseen = tuple(o for o in materials.held_out if name_key(o.name) not in taken)
        materials = replace(materials, outlets=main, held_out=held_out or unseen)
        for outlet in (*main, *held_out):
            Page(materials.articles[0], "tabloid", "name", outlet).png()
    if articles is not None:
        materials = replace(materials, articles=read_articles(articles))
    if first_articles is not None:
        materials = materials.first(first_articles)
    if articles is not None:
        _check_articles(materials)
    if logos is not None:
        branded = with_logos(materials.outlets, Path(logos), materials.held_out)
        materials = replace(materials, outlets=branded)
    if screenshots is not None:
        pictures = read_screenshots(Path(screenshots), materials.outlets)
        materials = replace(materials, screenshots=pictures)
    return materials


def read_outlets(path: PathLike) -> tuple[tuple[Outlet, ...], tuple[Outlet, ...]]:
    """Read `name, tier` and perhaps `rating` or `mbfc`, and `held_out`: the main and the held-out.

    `rating` is higher for a better outlet, and `mbfc` is lower.
    """
    required = {"name": ["outlet", "brand"], "tier": []}
    table = _read(path, "outlets", required, {"rating": [], "mbfc": [], "held_out": []})
    scores = {name: numbers(table, name, allow_empty=True) for name in ("mbfc", "rating")}
    if all(column.notna().any() for column in scores.values()):
        raise CredmechError(f"{path} has both rating and mbfc scores. Keep one of the columns.")
    seen: dict[str, int] = {}

    def outlet(row: int, cells: Mapping[str, str]) -> tuple[Outlet, bool]:
        name = _words(cells["name"])
        if not name_key(name):
            raise CredmechError("the outlet has no name.")
        if (earlier := seen.setdefault(name_key(name), row)) != row:
            raise CredmechError(f"{name!r} is in row {earlier} already.")
        mbfc, rating = (None if math.isnan(s[row]) else float(s[row]) for s in scores.values())
        found = Outlet(name, _choice(cells["tier"], TIERS, "tier"), mbfc, rating)
        return found, _choice(cells["held_out"], _YES + _NO, "held_out") in _YES

    outlets = each_row(table, outlet)
    main = {row: found for row, (found, held_out) in outlets.items() if not held_out}
    _check_ratings(table, main)
    return tuple(main.values()), tuple(found for found, held_out in outlets.values() if held_out)


def read_articles(path: PathLike) -> tuple[Article, ...]:
    """Read `headline, body` and perhaps `id, topic, summary, content, language`, a version a row.

    Each line of `body` is a paragraph. A well_sourced or red_flag row takes the topic, headline
    and summary of its story's neutral row, so that the versions differ in the body alone.
    """
    table = _read(
        path,
        "articles",
        {"headline": ["title"], "body": ["text"]},
        {"id": ["article"], "topic": [], "summary": [], "content": ["version"], "language": []},
    )
    articles = each_row(table, lambda row, cells: _article(cells))
    neutral = {a.id: a for a in articles.values() if (a.content, a.language) == ("neutral", "en")}
    for row, article in articles.items():
        if article.content in EVIDENCE and (story := neutral.get(article.id)):
            for part in ("topic", "headline", "summary"):
                if getattr(article, part) not in ("", getattr(story, part)):
                    raise CredmechError(
                        f"{where(table, row)}: the {part} differs from the neutral version's. "
                        "Leave it empty: the versions may differ in the body alone."
                    )
            articles[row] = replace(story, body=article.body, content=article.content)
    return tuple(articles.values())


def _read(path: PathLike, key: str, required: Columns, optional: Columns) -> pd.DataFrame:
    """In TOML the rows are an array of tables, in which a list stands for lines of text."""
    if format_of(Path(path)) != ".toml":
        return read_table(path, required, optional)
    document = read_toml(Path(path))
    entries = document.get(key, document.get(key.removesuffix("s")))
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise CredmechError(f"{path} has no {key}. Start each one with the line [[{key}]].")
    records = [
        {k: "\n".join(map(str, v)) if isinstance(v, list) else v for k, v in entry.items()}
        for entry in entries
    ]
    return table_from_records(records, required, optional, file=str(path))


def _article(cells: Mapping[str, str]) -> Article:
    content = _choice(cells["content"] or "neutral", ("neutral", *EVIDENCE), "content")
    language = _choice(cells["language"] or "en", LANGUAGES, "language")
    if content != "neutral" and language != "en":
        raise CredmechError("only neutral versions can be in another language than en.")
    topic, headline, summary = (_words(cells[part]) for part in ("topic", "headline", "summary"))
    body = tuple(filter(None, map(_words, cells["body"].splitlines())))
    if not body or (content == "neutral" and not headline):
        raise CredmechError(f"the {'headline' if body else 'body'} is empty.")
    story = _words(cells["id"]) or slug(headline)[:_LONGEST_ID]
    if not slug(story) or len(story) > _LONGEST_ID:
        raise CredmechError(f"give the article an id of 1 to {_LONGEST_ID} letters.")
    return Article(story, topic, headline, summary, body, None, content, language)


def _words(text: str) -> str:
    """Text as it reads: accents composed, single spaces, and no invisible characters."""
    shown = (c for c in unicodedata.normalize("NFC", text) if unicodedata.category(c) != "Cf")
    return " ".join("".join(shown).split())


def _choice(cell: str, known: Sequence[str], column: str) -> str:
    value = re.sub(r"[\s-]+", "_", _words(cell).lower())
    if value not in known:
        raise CredmechError(f"{column} is {cell!r}. Choose from {', '.join(filter(None, known))}.")
    return value


def _check_ratings(table: pd.DataFrame, outlets: Mapping[int, Outlet]) -> None:
    """Ratings are for all or for none, and a scale that runs backwards would flip every rho."""
    scores = pd.Series({row: o.credibility for row, o in outlets.items()}, dtype=float)
    if scores.isna().all():
        return
    if scores.isna().any():
        raise CredmechError(
            f"{where(table, scores.isna().idxmax())}: the outlet has no score, but others do. "
            "Rate all of them, or none."
        )
    means = scores.groupby([outlet.tier for outlet in outlets.values()]).mean()
    if len(means) == 2 and means["high"] < means["low"]:
        raise CredmechError(
            f"In {table.attrs['file']} the low tier scores better than the high tier. Call the "
            "column rating if higher is better, and mbfc if lower is."
        )


def _check_articles(materials: Materials) -> None:
    for well, red in zip(*map(materials.versions, EVIDENCE), strict=True):
        lengths = [len(" ".join(article.body)) for article in (well, red)]
        if well.body == red.body:
            raise CredmechError(f"Article {well.id!r} has one text as well_sourced and red_flag.")
        if max(lengths) > min(lengths) * (1 + LENGTH_TOLERANCE):
            raise CredmechError(
                f"Article {well.id!r} has {lengths[0]} characters when well_sourced and "
                f"{lengths[1]} when red_flag. Bring them within {LENGTH_TOLERANCE:.0%}, or length "
                "would pass for evidence."
            )
    for article in materials.articles:
        if article.language == "zh" and materials.lacks("zh"):
            continue
        if (article.content, article.language) == ("neutral", "en"):
            pages = [Page(article, skin, "fictional", label="high") for skin in BATTERY_SKINS]
        else:
            pages = [Page(article, skin, "fictional") for skin in SKINS]
        for page in pages:
            page.png()
