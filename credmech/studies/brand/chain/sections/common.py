"""What the sections share."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from credmech.report import Gallery
from credmech.studies.brand.chain.results import Results
from credmech.studies.brand.medium import sample

DESIGNS = {"ours": "Our design", "paper": "The paper's design"}
PAPER = "The paper's value"
LAYER = "layer (from 0)"
SHIFT = "patched minus recipient (log-odds)"
STRENGTH = "strength (share of the state's norm)"
TRANSFER = "transfer (share of the gap)"
# A figure with a row for each outlet shows no more of them.
MOST_DRAWN = 20


def drawn_outlets(rows: pd.DataFrame) -> list[str]:
    """The outlets for a figure's rows: all, or some at even steps along their list."""
    names = rows["outlet"].unique()
    steps = np.linspace(0, len(names) - 1, min(len(names), MOST_DRAWN))
    return names[steps.round().astype(int)].tolist()


def which_are_drawn(rows: pd.DataFrame) -> str:
    """The end of such a figure's caption."""
    if (n := rows["outlet"].nunique()) <= MOST_DRAWN:
        return ""
    return f" It shows {MOST_DRAWN} of the {n:,} outlets, at even steps along their list."


def cred_title(results: Results) -> str:
    """For an axis of scores."""
    return f"credibility ({results.words.unit})"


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
