"""Sets of pages, with the table that labels them and the hash that freezes them."""

from __future__ import annotations

import hashlib
import io
import unicodedata
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path

import pandas as pd
from PIL import Image

import credmech as cm
from credmech.errors import CredmechError
from credmech.prompts.images import image_digest, open_image
from credmech.store.files import json_digest, write_bytes
from credmech.store.outputs import writing_outputs
from credmech.store.tables import write_csv
from credmech.studies.brand.materials import Materials, Screenshot, paper_materials
from credmech.studies.brand.measures.questions import put
from credmech.studies.brand.pages.page import Page


class StimulusSet:
    """Pages, drawn and checked at once; or texts, whose `image` is a text file.

    `table` has a row for each: `outlet, tier, mbfc, rating, article, content, language, skin,
    level, label`, or else the given `labels`; and `image`, relative to the folder given to
    `write`. `rating` is higher for a better outlet. A page has the same `image` in every set.
    """

    def __init__(
        self,
        pages: Sequence[Page | Screenshot],
        labels: Sequence[Mapping[str, object]] | None = None,
    ) -> None:
        self.pages = list(pages)
        images = [_image(page) for page in self.pages]
        self.table = pd.DataFrame(labels or [_labels(page) for page in self.pages])
        self.table["image"] = images
        # As pandas 3 has it, so that rows with no label have one digest under pandas 2 and 3.
        for name, cells in list(self.table.items()):
            if pd.api.types.infer_dtype(cells) == "string":
                self.table.loc[cells.isna(), name] = float("nan")
        self._by_image: dict[str, Page | Screenshot] = {}
        for image, page in zip(images, self.pages, strict=True):
            if self._by_image.setdefault(image, page) != page:
                raise CredmechError(f"Two pages would both be saved as {image}.")
        self._files = {
            image: page.text().encode() if page.is_text else page.png()
            for image, page in self._by_image.items()
        }
        self._digests = {image: _digest(image, data) for image, data in self._files.items()}

    def __contains__(self, image: str) -> bool:
        return image in self._by_image

    @cached_property
    def medium(self) -> str:
        """Either "text" or "pages"."""
        return "text" if all(page.is_text for page in self.pages) else "pages"

    @cached_property
    def hash(self) -> str:
        """A digest of every page's pixels or words, and labels."""
        labels = self.table.to_csv(index=False, lineterminator="\n")
        return json_digest([labels, self._digests])[:16]

    def page(self, image: str) -> Page | Screenshot:
        """The page whose `image` this is."""
        return self._by_image[image]

    def picture(self, image: str) -> Image.Image:
        """Its pixels."""
        if self.page(image).is_text:
            raise CredmechError(f"{image} is text, and has no picture.")
        return Image.open(io.BytesIO(self._files[image])).convert("RGB")

    def shown(self, image: str, folder: Path | None = None, chat: bool = True) -> cm.Prompt:
        """The page as the start of a prompt, to which `questions.put` adds a question.

        A text's source line is the span "cue". A picture is its file, if `write` had a `folder`.
        """
        page = self.page(image)
        if isinstance(page, Page) and page.is_text:
            spans = {"cue": page.source_line} if page.source_line else {}
            return cm.Prompt(f"{page.text()}\n\n", spans=spans, chat=chat)
        return cm.Prompt("", folder / image if folder else self.picture(image))

    def prompts(self, model: cm.Model, question: str) -> pd.DataFrame:
        """`table` as labelled prompts. A text-only model gets each page's words for its picture."""
        chat = model.has_chat_template
        if model.sees_images or self.medium == "text":
            prompts = [put(self.shown(image, chat=chat), question) for image in self.table["image"]]
        else:
            prompts = [cm.Prompt(f"{page.text()}\n\n{question}", chat=chat) for page in self.pages]
        return self.table.assign(prompt=prompts)

    def write(self, folder: Path, name: str = "stimuli") -> None:
        """Save the pages, and the table as `name`.csv. A page that is there must be the same."""
        for image, data in self._files.items():
            path = folder / image
            if not path.exists():
                write_bytes(path, data)
            elif not _shows(path, self._digests[image]):
                raise CredmechError(
                    f"The page {path} is unreadable or was changed. Delete it, and the same "
                    "command will make it again."
                )
        with writing_outputs(folder) as drafts:
            write_csv(self.table, drafts / f"{name}.csv")


def main_set(materials: Materials | None = None) -> StimulusSet:
    """Each article in each skin, under every outlet's name, a fictional name and none."""
    materials = materials or paper_materials()
    mastheads = [("name", outlet) for outlet in materials.outlets]
    return StimulusSet(
        [
            Page(article, skin, level, outlet)
            for article in materials.versions()
            for skin in materials.skins
            for level, outlet in [*mastheads, ("fictional", None), ("none", None)]
        ]
    )


def in_paper_skins(rows: pd.DataFrame, tier: str = "tier") -> pd.DataFrame:
    """Keep the pages of the paper's design: the high tier as broadsheets, the low as tabloids."""
    return rows[rows["skin"] == rows[tier].map({"high": "broadsheet", "low": "tabloid"})]


def slug(text: str) -> str:
    """Lower-case words joined by hyphens, fit for a file's name."""
    # In Indic scripts, vowels are combining marks.
    kept = (c if c == "_" or unicodedata.category(c)[0] in "LNM" else " " for c in text.lower())
    return "-".join("".join(kept).split())


def _labels(page: Page | Screenshot) -> dict[str, object]:
    outlet = page.outlet
    scores = {"mbfc": outlet and outlet.mbfc, "rating": outlet and outlet.credibility}
    source = {"outlet": outlet and outlet.name, "tier": outlet and outlet.tier} | {
        name: float("nan") if score is None else score for name, score in scores.items()
    }
    if isinstance(page, Screenshot):
        unknown = dict.fromkeys(["content", "language", "skin"])
        return {**source, "article": page.name, **unknown, "level": "screenshot", "label": None}
    return {
        **source,
        "article": page.article.id,
        "content": page.article.content,
        "language": page.article.language,
        "skin": page.skin,
        "level": page.level,
        "label": page.label or None,
    }


def _image(page: Page | Screenshot) -> str:
    if isinstance(page, Screenshot):
        return f"pages/screenshot-{slug(page.name)}.png"
    words = [
        page.article.name,
        page.skin,
        page.outlet.name if page.outlet else page.level,
        "logo" * (page.level == "logo"),
        page.label and f"label {page.label}",
        page.address,
        page.author,
        page.attribution and f"attribution {json_digest(page.attribution)[:8]}",
    ]
    return f"pages/{slug(' '.join(words))}.{'txt' if page.is_text else 'png'}"


def _shows(path: Path, digest: str) -> bool:
    try:
        return _digest(path.name, path.read_bytes()) == digest
    except (OSError, CredmechError):
        return False


def _digest(name: str, data: bytes) -> str:
    return hashlib.sha256(data).hexdigest() if name.endswith(".txt") else pixel_digest(data)


@lru_cache(maxsize=1024)
def pixel_digest(png: bytes) -> str:
    """Unlike the file's bytes, this does not depend on the version of the compressor."""
    return image_digest([open_image(Image.open(io.BytesIO(png)))])
