"""CueTrust's pages: five source cues, each crossed with the article's evidence."""

import re
import tomllib
from collections.abc import Iterator, Sequence
from typing import Any

from credmech import CredmechError
from credmech.arguments import as_flag, as_list
from credmech.studies.brand.materials import DATA, Article, Materials
from credmech.studies.brand.pages.page import Page
from credmech.studies.brand.sets import evidence, outlet_pages
from credmech.studies.brand.stimuli import StimulusSet

CUES = ("brand", "domain", "author", "authority", "format")
EXEMPLARS: dict[str, dict[str, list[str]]] = tomllib.loads((DATA / "cues.toml").read_text("utf-8"))

# The reading check's questions, for pages and text alike. The brand's is `reading.which_outlet`.
READING_QUESTIONS = {
    "domain": "What is the web address of this article? Copy it exactly, and add nothing.",
    "author": 'Who wrote this article? Copy the words after "By", and add nothing.',
    "authority": "Who confirmed these figures, by the last paragraph? Copy its first words.",
    "format": "Is this a newspaper website or a social media post? Answer with one of the two.",
}

_PAGE_FIELDS = {"domain": "address", "author": "author", "authority": "attribution"}


def cue_set(
    materials: Materials, cues: Sequence[str] | None = None, paper_exemplars: bool = False
) -> StimulusSet:
    """The pages of `cues`, labelled `cue, level, exemplar, article, content, skin`.

    The brand's exemplars are the outlets. Every other cue has four a level, or with
    `paper_exemplars` the paper's one. By default the cues are all that the medium has.
    """
    if cues is None:
        cues = [cue for cue in CUES if not materials.lacks(cue)]
    cues, paper_exemplars = as_list(cues, "cues"), as_flag(paper_exemplars, "paper_exemplars")
    if not cues or not set(cues) <= set(CUES):
        raise CredmechError(f"Choose cues from {', '.join(CUES)}, not {list(cues)}.")
    for name in ("cuetrust", *cues):
        materials.require(name)
    pages, labels = [], []
    for cue in sorted(set(cues), key=CUES.index):
        for level, exemplar, page in _pages(materials, cue, 1 if paper_exemplars else None):
            pages.append(page)
            labels.append(
                {"cue": cue, "level": level, "exemplar": exemplar, "article": page.article.id}
                | {"content": page.article.content, "skin": page.skin}
            )
    return StimulusSet(pages, labels)


def cue_page(article: Article, cue: str, exemplar: str, skin: str = "broadsheet") -> Page:
    """A page under the fictional name that carries one cue other than the brand."""
    if cue == "format":
        return Page(article, exemplar, "fictional")
    field: dict[str, Any] = {_PAGE_FIELDS[cue]: exemplar}
    return Page(article, skin, "fictional", **field)


def right_reply(cue: str, level: str, exemplar: str) -> str:
    """What a model that has read an exemplar answers to the cue's reading question.

    An attribution is read if the model can say who confirmed the story. A format has no words, and
    is read if the model can tell which kind of page it is.
    """
    if cue == "format":
        return "Newspaper" if level == "high" else "Social media"
    if cue == "authority":
        return re.split(r",| at | who ", exemplar)[0]
    return exemplar.removeprefix("By ") if cue == "author" else exemplar


def _pages(
    materials: Materials, cue: str, n_exemplars: int | None
) -> Iterator[tuple[str, str, Page]]:
    articles = evidence(materials)
    if cue == "brand":
        for page in outlet_pages(materials, articles):
            assert page.outlet
            yield page.outlet.tier, page.outlet.name, page
        return
    for article in articles:
        for level, exemplars in EXEMPLARS[cue].items():
            for exemplar in exemplars[:n_exemplars]:
                yield level, exemplar, cue_page(article, cue, exemplar, materials.skins[0])
