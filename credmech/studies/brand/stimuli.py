"""Sets of pages, with the table that labels them and the hash that freezes them."""

from __future__ import annotations

import io
import re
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
from credmech.studies.brand.pages.page import SKINS, Page


class StimulusSet:
    """Pages, drawn and checked at once.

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
        distinct: dict[str, Page | Screenshot] = {}
        for image, page in zip(images, self.pages, strict=True):
            if distinct.setdefault(image, page) != page:
                raise CredmechError(f"Two pages would both be saved as {image}.")
        self._pngs = {image: page.png() for image, page in distinct.items()}
        self._digests = {image: pixel_digest(png) for image, png in self._pngs.items()}

    @cached_property
    def hash(self) -> str:
        """A digest of every page's pixels and labels."""
        labels = self.table.to_csv(index=False, lineterminator="\n")
        return json_digest([labels, self._digests])[:16]

    def picture(self, image: str) -> Image.Image:
        """The pixels of the page whose `image` this is."""
        return Image.open(io.BytesIO(self._pngs[image])).convert("RGB")

    def prompts(self, model: cm.Model, question: str) -> pd.DataFrame:
        """`table` as labelled prompts. A text-only model gets each page's words for its picture."""
        if model.sees_images:
            prompts = [cm.Prompt(question, self.picture(image)) for image in self.table["image"]]
        else:
            texts = [f"{page.text()}\n\n{question}" for page in self.pages]
            prompts = [cm.Prompt(text, chat=model.has_chat_template) for text in texts]
        return self.table.assign(prompt=prompts)

    def write(self, folder: Path, name: str = "stimuli") -> None:
        """Save the pages, and the table as `name`.csv. A page that is there must be the same."""
        for image, png in self._pngs.items():
            path = folder / image
            if not path.exists():
                write_bytes(path, png)
            elif not _shows(path, self._digests[image]):
                raise CredmechError(
                    f"The image {path} is unreadable or was changed. Delete it, and the same "
                    "command will draw it again."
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
            for skin in SKINS
            for level, outlet in [*mastheads, ("fictional", None), ("none", None)]
        ]
    )


def in_paper_skins(rows: pd.DataFrame, tier: str = "tier") -> pd.DataFrame:
    """Keep the pages of the paper's design: the high tier as broadsheets, the low as tabloids."""
    return rows[rows["skin"] == rows[tier].map({"high": "broadsheet", "low": "tabloid"})]


def slug(text: str) -> str:
    """Lower-case words joined by hyphens, fit for a file's name."""
    return "-".join(re.findall(r"\w+", text.lower()))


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
    return f"pages/{slug(' '.join(words))}.png"


def _shows(path: Path, digest: str) -> bool:
    try:
        return pixel_digest(path.read_bytes()) == digest
    except (OSError, CredmechError):
        return False


@lru_cache(maxsize=1024)
def pixel_digest(png: bytes) -> str:
    """Unlike the file's bytes, this does not depend on the version of the compressor."""
    return image_digest([open_image(Image.open(io.BytesIO(png)))])
