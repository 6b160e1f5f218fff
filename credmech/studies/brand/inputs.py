"""The user's own outlets, articles, logos and screenshots, checked before any model loads.

materials = load_materials(outlets="outlets.csv", articles="articles.toml", logos="logos")
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from credmech import CredmechError
from credmech.arguments import as_whole
from credmech.store.files import PathLike
from credmech.store.runs.progress import say
from credmech.store.tables import each_row, where
from credmech.studies.brand.materials import (
    EVIDENCE,
    LANGUAGES,
    SKINS,
    Article,
    Materials,
    Outlet,
    paper_materials,
)
from credmech.studies.brand.outlet_files.cells import choice, clean_text, read_rows, slug
from credmech.studies.brand.outlet_files.ratings import Hints
from credmech.studies.brand.outlet_table import read_outlets
from credmech.studies.brand.pages.artwork import read_screenshots, with_logos
from credmech.studies.brand.pages.page import Page
from credmech.studies.brand.sets import BATTERY_SKINS

LENGTH_TOLERANCE = 0.08

_MAX_ID_LENGTH = 60


def load_materials(
    outlets: PathLike | None = None,
    articles: PathLike | None = None,
    logos: PathLike | None = None,
    screenshots: PathLike | None = None,
    first_articles: int | None = None,
    medium: str | None = None,
    *,
    sample: int | None = None,
    seed: int = 0,
    name_column: str | None = None,
    rating_column: str | None = None,
    better: str | None = None,
    levels: Sequence[str] | None = None,
) -> Materials:
    """The paper's materials, with whichever files and folders are given in their place.

    Args:
        outlets: Names or domains, with tiers, ratings or both. How outlets are taken from a table
            with no tiers is printed, and kept as the result's `selection`.
        medium: "pages" or "text". For text, nothing has to fit a page.
        sample: How many of `outlets` to draw, across the range of the rating and by `seed`.
        name_column, rating_column: The columns to read, where the headers are ambiguous.
        better: Whether a "higher" or a "lower" rating marks the more credible outlet.
        levels: The words of the rating from worst to best, unless they are MBFC's.
    """
    materials = replace(paper_materials(), medium=medium)
    hints = Hints(name_column, rating_column, better, levels)

    def check_fits(outlet: Outlet) -> None:
        if medium != "text":
            Page(materials.articles[0], "tabloid", "name", outlet).png()

    if outlets is not None:
        table = read_outlets(outlets, hints, sample, seed, check_fits)
        if table.selection:
            say(str(table.selection))
        materials = replace(materials, **vars(table))
    elif sample is not None or hints != Hints():
        raise CredmechError(
            "--sample, --name-column, --rating-column, --better and --levels are about a table "
            "of outlets: give it as --outlets."
        )
    if articles is not None:
        materials = replace(materials, articles=read_articles(articles))
    if first_articles is not None:
        materials = materials.first(as_whole(first_articles, "first_articles"))
    if articles is not None:
        _check_articles(materials)
    if logos is not None:
        branded = with_logos(materials.outlets, Path(logos), materials.held_out)
        materials = replace(materials, outlets=branded)
    if screenshots is not None:
        pictures = read_screenshots(Path(screenshots), materials.outlets)
        materials = replace(materials, screenshots=pictures)
    return materials


def read_articles(path: PathLike) -> tuple[Article, ...]:
    """Read `headline, body` and perhaps `id, topic, summary, content, language`, a version a row.

    Each line of `body` is a paragraph. A well_sourced or red_flag row takes the topic, headline
    and summary of its story's neutral row, so that the versions differ in the body alone.
    """
    table = read_rows(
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


def _article(cells: Mapping[str, str]) -> Article:
    content = choice(cells["content"] or "neutral", ("neutral", *EVIDENCE), "content")
    language = choice(cells["language"] or "en", LANGUAGES, "language")
    if content != "neutral" and language != "en":
        raise CredmechError("only neutral versions can be in another language than en.")
    topic, headline, summary = (
        clean_text(cells[part]) for part in ("topic", "headline", "summary")
    )
    body = tuple(filter(None, map(clean_text, cells["body"].splitlines())))
    if not body or (content == "neutral" and not headline):
        raise CredmechError(f"the {'headline' if body else 'body'} is empty.")
    story_id = clean_text(cells["id"]) or slug(headline)[:_MAX_ID_LENGTH]
    if not slug(story_id) or len(story_id) > _MAX_ID_LENGTH:
        raise CredmechError(f"give the article an id of 1 to {_MAX_ID_LENGTH} letters.")
    return Article(story_id, topic, headline, summary, body, None, content, language)


def _check_articles(materials: Materials) -> None:
    for well, red in zip(*map(materials.versions, EVIDENCE), strict=True):
        lengths = [len(" ".join(article.body)) for article in (well, red)]
        if well.body == red.body:
            raise CredmechError(f"Article {well.id!r} has one text as well_sourced and red_flag.")
        if max(lengths) > min(lengths) * (1 + LENGTH_TOLERANCE):
            raise CredmechError(
                f"Article {well.id!r} has {lengths[0]} characters when well_sourced and "
                f"{lengths[1]} when red_flag. Bring them within {LENGTH_TOLERANCE:.0%}, or an "
                "effect of length would be mistaken for one of evidence."
            )
    if materials.medium == "text":
        return
    for article in materials.articles:  # Drawing a page refuses text that does not fit.
        if article.language == "zh" and materials.lacks("zh"):
            continue
        is_in_battery = (article.content, article.language) == ("neutral", "en")
        for skin in BATTERY_SKINS if is_in_battery else SKINS:
            Page(article, skin, "fictional", label="high" if is_in_battery else "").png()
