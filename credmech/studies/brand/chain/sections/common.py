"""What the sections share."""

from collections.abc import Iterable, Sequence

import pandas as pd

from credmech.report import Gallery
from credmech.studies.brand.chain.results import Results
from credmech.studies.brand.medium import sample

DESIGNS = {"ours": "Our design", "paper": "The paper's design"}
PAPER = "The paper's value"
CRED = "credibility (log-odds)"
LAYER = "layer (from 0)"
SHIFT = "patched minus recipient (log-odds)"
STRENGTH = "strength (share of the state's norm)"
TRANSFER = "transfer (share of the gap)"


def gallery(results: Results, images: Iterable[str], captions: Iterable[str], text: str) -> Gallery:
    """Some of a run's pages."""
    pictures = [sample(results.folder / i, c) for i, c in zip(images, captions, strict=True)]
    return Gallery(pictures, text, columns=3 if len(pictures) % 3 == 0 else 2, max_side=560)


def signed(table: pd.DataFrame) -> dict[str, str]:
    """The formats of a table whose numbers are all log-odds."""
    return dict.fromkeys(table, "+.2f")


def listed(names: Sequence[object]) -> str:
    """Names joined as in a sentence."""
    *first, last = map(str, names)
    return f"{', '.join(first)} and {last}" if first else last
