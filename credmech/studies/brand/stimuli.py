"""Sets of pages, each with a table of their labels and a hash of their content."""

from __future__ import annotations

import hashlib
import io
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path

import pandas as pd
from PIL import Image

import credmech as cm
from credmech.images import image_digest, open_image
from credmech.store.files import json_digest, write_bytes
from credmech.store.outputs import writing_outputs
from credmech.store.tables import write_csv
from credmech.studies.brand.materials import Materials, Screenshot, paper_materials
from credmech.studies.brand.measures.questions import with_question
from credmech.studies.brand.outlet_files.cells import slug
from credmech.studies.brand.pages.page import Page


class StimulusSet:
    """A set of pages, which are all drawn when it is made. A text's `image` is a text file.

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
        images = [_file_name(page) for page in self.pages]
        self.table = pd.DataFrame(labels or [_labels(page) for page in self.pages])
        self.table["image"] = images
        # A missing label is NaN, as in pandas 3, so that the table has the same digest in pandas 2.
        for name, cells in list(self.table.items()):
            if pd.api.types.infer_dtype(cells) == "string":
                self.table.loc[cells.isna(), name] = float("nan")
        self._by_image: dict[str, Page | Screenshot] = {}
        for image, page in zip(images, self.pages, strict=True):
            if self._by_image.setdefault(image, page) != page:
                raise cm.CredmechError(f"Two pages would both be saved as {image}.")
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
        """Look a page up by its `image` in `table`."""
        return self._by_image[image]

    def picture(self, image: str) -> Image.Image:
        """The pixels of the page whose `image` this is."""
        if self.page(image).is_text:
            raise cm.CredmechError(f"{image} is text, and has no picture.")
        return Image.open(io.BytesIO(self._files[image])).convert("RGB")

    def shown(self, image: str, folder: Path | None = None, chat: bool = True) -> cm.Prompt:
        """The page as the start of a prompt, to which `with_question` adds a question.

        A text's source line is the span "cue". With `folder`, where `write` saved the pages, the
        prompt names the picture's file and does not hold its pixels.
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
            prompts = [
                with_question(self.shown(image, chat=chat), question)
                for image in self.table["image"]
            ]
        else:
            prompts = [cm.Prompt(f"{page.text()}\n\n{question}", chat=chat) for page in self.pages]
        return self.table.assign(prompt=prompts)

    def write(self, folder: Path, name: str = "stimuli") -> None:
        """Save the pages, and the table as `name`.csv. A saved page that differs is an error."""
        for image, data in self._files.items():
            path = folder / image
            if not path.exists():
                write_bytes(path, data)
            elif not _has_digest(path, self._digests[image]):
                raise cm.CredmechError(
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


def _labels(page: Page | Screenshot) -> dict[str, object]:
    outlet = page.outlet
    scores = {"mbfc": outlet and outlet.mbfc, "rating": outlet and outlet.credibility}
    labels: dict[str, object] = {"outlet": outlet and outlet.name, "tier": outlet and outlet.tier}
    labels |= {name: float("nan") if score is None else score for name, score in scores.items()}
    if isinstance(page, Screenshot):
        unknown = dict.fromkeys(["content", "language", "skin"])
        return {**labels, "article": page.name, **unknown, "level": "screenshot", "label": None}
    article = page.article
    labels |= {"article": article.id, "content": article.content, "language": article.language}
    return labels | {"skin": page.skin, "level": page.level, "label": page.label or None}


def _file_name(page: Page | Screenshot) -> str:
    if isinstance(page, Screenshot):
        return f"pages/screenshot-{slug(page.name)}.png"
    parts = [
        page.article.name,
        page.skin,
        page.outlet.name if page.outlet else page.level,
        "logo" * (page.level == "logo"),
        page.label and f"label {page.label}",
        page.address,
        page.author,
        page.attribution and f"attribution {json_digest(page.attribution)[:8]}",
    ]
    return f"pages/{slug(' '.join(parts))}.{'txt' if page.is_text else 'png'}"


def _has_digest(path: Path, digest: str) -> bool:
    try:
        return _digest(path.name, path.read_bytes()) == digest
    except (OSError, cm.CredmechError):
        return False


def _digest(name: str, data: bytes) -> str:
    return hashlib.sha256(data).hexdigest() if name.endswith(".txt") else _pixel_digest(data)


@lru_cache(maxsize=1024)
def _pixel_digest(png: bytes) -> str:
    """A digest of the pixels, since the file's bytes depend on the compressor's version."""
    return image_digest([open_image(Image.open(io.BytesIO(png)))])
