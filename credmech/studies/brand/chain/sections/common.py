"""What the sections share."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from credmech.report import Excerpt, Picture
from credmech.report.prose import Prose
from credmech.studies.brand import published
from credmech.studies.brand.chain.results import BrandResults
from credmech.studies.brand.medium import sample

OUR_DESIGN, PAPER_DESIGN, PAPER = "Our design", "The paper's design", "The paper's value"
SHIFT = "Change from patching (log-odds)"
STRENGTH = "Strength (share of the activation's norm)"
TRANSFER = "Share of the gap that patching moves"
MOST_DRAWN = 20
_TEMPLATES = "studies/brand/chain/sections/templates"


def prose(module: str, **constants: Any) -> Prose:
    """The template of a section's module. It calls that module's functions as `py.name(...)`.

    It also sees `published` and `pictures`, and imports shared macros from `COMMON`.
    """
    constants |= {"py": sys.modules[module], "published": published, "pictures": pictures}
    constants |= {"COMMON": f"{_TEMPLATES}/common.j2", "MOST_DRAWN": MOST_DRAWN}
    return Prose(f"{_TEMPLATES}/{module.rpartition('.')[2]}.j2", **constants)


def drawn_outlets(rows: pd.DataFrame) -> list[str]:
    """The outlets that get a row in a figure: at most `MOST_DRAWN`, evenly spaced in their list."""
    names = rows["outlet"].unique()
    steps = np.linspace(0, len(names) - 1, min(len(names), MOST_DRAWN))
    return names[steps.round().astype(int)].tolist()


def cred_title(results: BrandResults) -> str:
    """The title of an axis of credibility scores."""
    return f"Credibility ({results.words.unit})"


def pictures(
    results: BrandResults, pages: pd.DataFrame, captions: Iterable[str]
) -> list[Picture | Excerpt]:
    """Some of a run's pages, for a gallery."""
    images = zip(pages["image"], captions, strict=True)
    return [sample(results.folder / image, caption) for image, caption in images]
