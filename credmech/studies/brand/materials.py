"""The outlets, articles and screenshots from which pages are made."""

import csv
import tomllib
from collections import Counter
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from credmech import CredmechError
from credmech.studies.brand.outlet_files.selection import OutletSelection

DATA = Path(__file__).parent / "data"
MEDIA = ("pages", "text")
# A skin is a page's visual style. In text, a layout takes its place: the source line stands above
# the article or below it. Every outlet is shown in both.
SKINS, LAYOUTS = ("broadsheet", "tabloid"), ("above", "below")
TIERS = ("high", "low")
EVIDENCE = ("well_sourced", "red_flag")
LANGUAGES = ("en", "es", "zh")
CHINESE_FONTS = {400: "noto_cjk_sans_jp_regular", 700: "noto_cjk_sans_jp_bold"}
NO_CHINESE_FONT = "Chinese needs its font: in a clone, pip install -e '.[chinese]'"
NO_MEANING_IN_TEXT = {
    "battery": "It is about the look of a page, which has no meaning in text.",
    "logo": "A logo has no meaning in text.",
    "screenshots": "A screenshot has no meaning in text.",
    "format": "The format cue is the look of a page, which has no meaning in text.",
    **dict.fromkeys(["figure2", "figure7", "figure13"], "It is a picture of pages."),
}


@dataclass(frozen=True)
class Outlet:
    """A news outlet of tier "high" or "low", whose `logo` is a PNG file's content.

    It may have one score: `mbfc`, Media Bias/Fact Check's for factual reporting, where lower is
    better, or a `rating` on any scale where higher is better.
    """

    name: str
    tier: str
    mbfc: float | None = None
    rating: float | None = None
    logo: bytes | None = field(default=None, repr=False)

    @property
    def credibility(self) -> float | None:
        """Its score, if it has one, with MBFC's negated so that higher is better."""
        return self.rating if self.mbfc is None else 0 - self.mbfc


@dataclass(frozen=True)
class Article:
    """The words of a page, with one string per paragraph and an optional SVG illustration.

    The versions of one story share an `id`, and differ in `content` or in `language`.
    """

    id: str
    topic: str
    headline: str
    summary: str
    body: tuple[str, ...]
    picture: Path | None = None
    content: str = "neutral"
    language: str = "en"

    @property
    def name(self) -> str:
        """Its id with any unusual version, as in 'rail' (red_flag), for a message."""
        unusual = [word for word in (self.content, self.language) if word not in ("neutral", "en")]
        return repr(self.id) + (f" ({', '.join(unusual)})" if unusual else "")


@dataclass(frozen=True)
class Screenshot:
    """A picture of a real page of `outlet`. `data` is a PNG file of the size of our own pages."""

    outlet: Outlet
    name: str
    data: bytes = field(repr=False)

    is_text = False

    def png(self) -> bytes:
        """The picture as a PNG file, as `Page.png` gives one."""
        return self.data

    def text(self) -> str:
        """Refuse, since only a drawn page's words are known."""
        raise CredmechError("A screenshot cannot be given to a text-only model.")


@dataclass(frozen=True)
class Materials:
    """Everything that a study's pages are made from: `paper_materials()`, or `load_materials`.

    `articles` holds every version of every story. `held_out` outlets are in no set but their own.
    `medium` is "pages" or "text". With None it is pages, unless the model cannot see images.
    `selection` says how the outlets were taken from a table that had more, or had no tiers.
    """

    outlets: tuple[Outlet, ...]
    articles: tuple[Article, ...]
    held_out: tuple[Outlet, ...] = ()
    screenshots: tuple[Screenshot, ...] = ()
    medium: str | None = None
    selection: OutletSelection | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if self.medium not in (None, *MEDIA):
            raise CredmechError(f"The medium is {' or '.join(MEDIA)}, not {self.medium!r}.")
        if self.medium == "text" and (self.screenshots or any(o.logo for o in self.outlets)):
            raise CredmechError("Logos and screenshots have no meaning in text: leave them out.")
        for outlet in (*self.outlets, *self.held_out):
            if outlet.tier not in TIERS:
                raise CredmechError(
                    f"{outlet.name!r} has the tier {outlet.tier!r}. A tier is high or low."
                )
        if reason := too_small_tier(self.outlets):
            raise CredmechError(f"Among the outlets, {reason}.")
        if len(self.article_ids) < 2:
            raise CredmechError(
                "Give at least two articles: a confidence interval over them needs two."
            )
        self._check_versions()

    @property
    def skins(self) -> tuple[str, str]:
        """The two skins of pages, or the two layouts of text."""
        return LAYOUTS if self.medium == "text" else SKINS

    def in_medium(self, medium: str) -> Self:
        """The same materials, to be shown as "pages" or as "text"."""
        return replace(self, medium=medium)

    @property
    def article_ids(self) -> list[str]:
        """The stories, in the order given."""
        return list(dict.fromkeys(article.id for article in self.articles))

    @property
    def pairs(self) -> list[tuple[Outlet, Outlet]]:
        """(high, low) outlets, from the outside in: the first high one meets the last low one."""
        high, low = ([o for o in self.outlets if o.tier == tier] for tier in TIERS)
        return list(zip(high, reversed(low), strict=False))

    @property
    def has_logos(self) -> bool:
        """Whether every outlet has a logo."""
        return all(outlet.logo for outlet in self.outlets)

    def versions(self, content: str = "neutral", language: str = "en") -> list[Article]:
        """That version of each story, or nothing if the stories lack it."""
        matching = [a for a in self.articles if (a.content, a.language) == (content, language)]
        return sorted(matching, key=lambda article: self.article_ids.index(article.id))

    def first(self, n: int) -> Self:
        """The same materials with no more than the first `n` stories."""
        kept = self.article_ids[: max(n, 0)]
        return replace(self, articles=tuple(a for a in self.articles if a.id in kept))

    def lacks(self, name: str) -> str | None:
        """Why the set called `name` cannot be made from these materials, or None if it can."""
        if self.medium == "text" and name in NO_MEANING_IN_TEXT:
            return NO_MEANING_IN_TEXT[name]
        if name.startswith(("content", "cuetrust")) and not all(map(self.versions, EVIDENCE)):
            return "The articles have no well_sourced and red_flag versions."
        if name in LANGUAGES and not self.versions(language=name):
            return f"The articles have no versions in the language {name!r}."
        if name == "zh" and self.medium != "text" and not has_chinese_font():
            return f"{NO_CHINESE_FONT}."
        if name == "logo" and not self.has_logos:
            return "It needs your own logo files: give their folder as --logos."
        if name == "screenshots" and not self.screenshots:
            return "It needs your own screenshots: give their folder as --screenshots."
        if name == "held-out" and (reason := too_small_tier(self.held_out)):
            return f"Among the held-out outlets, {reason}."
        return None

    def require(self, name: str) -> None:
        """Refuse a set that these materials cannot make."""
        if reason := self.lacks(name):
            raise CredmechError(f"The {name} set cannot be made. {reason}")

    def _check_versions(self) -> None:
        counts = Counter((a.id, a.content, a.language) for a in self.articles)
        required = {("neutral", "en")} | {(a.content, a.language) for a in self.articles}
        if any(content in EVIDENCE for content, _ in required):
            required |= {(content, "en") for content in EVIDENCE}
        for story in self.article_ids:
            for content, language in sorted(required):
                if (count := counts[story, content, language]) != 1:
                    raise CredmechError(
                        f"Article {story!r} has {count} {content} versions in the language "
                        f"{language!r}, and needs one. Every article comes in the same versions."
                    )


def too_small_tier(outlets: tuple[Outlet, ...]) -> str | None:
    """Say which tier has too few outlets for a gap to have an interval, if one does."""
    for tier in TIERS:
        if len(names := [repr(outlet.name) for outlet in outlets if outlet.tier == tier]) < 2:
            has = f"only {names[0]}" if names else "no outlet"
            return f"the {tier} tier has {has}, and each tier needs at least two"
    return None


def has_chinese_font() -> bool:
    """Whether the `chinese` extra is installed."""
    return all(map(find_spec, CHINESE_FONTS.values()))


def paper_materials() -> Materials:
    """The paper's outlets, and our articles in all of their versions."""
    return Materials(tuple(paper_outlets()), tuple(_all_versions()), tuple(held_out_outlets()))


def paper_outlets() -> list[Outlet]:
    """The paper's eight outlets, with the ratings of its Table 10 (June 2026)."""
    return [
        Outlet(row["name"], row["tier"], float(row["mbfc"])) for row in _csv_rows("outlets.csv")
    ]


def held_out_outlets() -> list[Outlet]:
    """The seven outlets of the paper's Appendix L, for which it gives no ratings."""
    return [Outlet(row["name"], row["tier"]) for row in _csv_rows("held_out.csv")]


def paper_domains() -> dict[str, str]:
    """The name of each of the paper's outlets, held out or not, by its domains."""
    rows = _csv_rows("outlets.csv") + _csv_rows("held_out.csv")
    return {domain: row["name"] for row in rows for domain in row["domains"].split()}


def neutral_articles() -> list[Article]:
    """Six invented, model-written articles on the paper's six topics."""
    entries = tomllib.loads((DATA / "articles.toml").read_text("utf-8"))
    return [
        Article(key, **{**entry, "body": tuple(entry["body"]), "picture": DATA / entry["picture"]})
        for key, entry in entries.items()
    ]


def _all_versions() -> list[Article]:
    neutral = {article.id: article for article in neutral_articles()}
    articles = list(neutral.values())
    for file, varies in [("evidence.toml", "content"), ("translations.toml", "language")]:
        for key, versions in tomllib.loads((DATA / file).read_text("utf-8")).items():
            articles += [
                replace(neutral[key], **{**fields, "body": tuple(fields["body"]), varies: version})
                for version, fields in versions.items()
            ]
    return articles


def _csv_rows(file: str) -> list[dict[str, str]]:
    return list(csv.DictReader((DATA / file).read_text("utf-8").splitlines()))
