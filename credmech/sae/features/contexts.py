"""What an example looks like: its text, and where in the text or the picture the feature fires."""

import math
from collections.abc import Mapping, Sequence
from pathlib import PurePath

import numpy as np
import pandas as pd
from PIL import Image

from credmech.activations.entries import THUMBNAIL_SIDE
from credmech.activations.store import ActivationStore, StoredPrompt
from credmech.sae.features.scanning import AFTER, BEFORE

BOX = ["image", "left", "top", "right", "bottom"]
OPEN, CLOSE, GAP = "⟦", "⟧", " […] "
_WHOLE_PICTURES, _LEAST_SIDE = 1000, 48

Pictures = Mapping[int, Sequence[Image.Image]]


def in_store(
    store: ActivationStore, examples: pd.DataFrame, firings: pd.DataFrame
) -> tuple[pd.DataFrame, pd.DataFrame, Pictures]:
    """The examples with `position` and `text`; their marks; and each prompt's pictures.

    A mark is a firing with the `start` and `end` of its token in that text, or with a `BOX`.
    """
    firings = firings.sort_values(["prompt", "feature", "row"], ignore_index=True)
    rows, spans = firings["row"].to_numpy(), np.full((len(firings), 2), -1)
    boxes = np.full((len(firings), len(BOX)), np.nan, dtype=np.float32)
    of_prompt, features = firings.groupby("prompt").indices, firings["feature"].to_numpy()
    peaks, texts = examples[["feature", "row"]].to_numpy(), np.empty(len(examples), dtype=object)
    pictures, side = {}, picture_side(examples["prompt"].nunique())
    for prompt, numbers in examples.groupby("prompt").indices.items():
        stored, first, own = store.prompt(prompt), store.starts[prompt], of_prompt[prompt]
        placed = store.boxes(prompt).numpy()
        positions = store.positions(prompt).tolist()
        boxes[own] = placed[rows[own] - first]
        for number, (feature, row) in zip(numbers, peaks[numbers].tolist(), strict=True):
            if placed[row - first, 0] >= 0 or len(stored.tokens) < 2:
                names = (PurePath(path).name for path in stored.image_paths)
                texts[number] = " · ".join([*names, stored.text])
                continue
            texts[number], places = around(stored.tokens, positions, row - first)
            for mark in own[slice(*np.searchsorted(features[own], [feature, feature + 1]))]:
                if boxes[mark, 0] < 0:
                    spans[mark] = places.get(rows[mark] - first, -1)
        if stored.thumbnail:
            pictures[int(prompt)] = _pictures(stored, side)
    marks = firings.assign(
        start=spans[:, 0], end=spans[:, 1], **dict(zip(BOX, boxes.T, strict=True))
    )
    marks = marks.astype({"image": np.int64})
    at = store.provenance(examples["row"])["position"].to_numpy()
    is_placed = (marks["start"] >= 0) | (marks["image"] >= 0)
    examples = examples.assign(position=at, text=pd.Series(texts, examples.index, str))
    return examples, marks[is_placed].reset_index(drop=True), pictures


def around(
    tokens: list[str], positions: Sequence[int], at: int
) -> tuple[str, dict[int, tuple[int, int]]]:
    """The text around a token, which is marked ⟦so⟧, and the characters of each token in it."""
    # A character that takes several tokens is stored with the last of them.
    at = next((n for n in range(at, len(tokens)) if tokens[n]), at)
    text, unspelled = "", []
    places: dict[int, tuple[int, int]] = {}
    for n in range(max(at - BEFORE, 0), min(at + 1 + AFTER, len(tokens))):
        token = tokens[n]
        if text and positions[n] != positions[n - 1] + 1:
            text += GAP
        # An image is a long run of one placeholder token, which would crowd out the rest.
        if n != at and token[:1] == "<" and len(token) > 2 and tokens[n + 1 : n + 3] == [token] * 2:
            continue
        unspelled.append(n)
        if token or n == at:
            start = len(text) + (n == at)
            places |= dict.fromkeys(unspelled, (start, start + len(token)))
            text, unspelled = text + (OPEN + token + CLOSE if n == at else token), []
    return text, places


def picture_side(count: int) -> int:
    """Past a thousand pictures, each is smaller, so that together they take about as much room."""
    shrunk = THUMBNAIL_SIDE * math.sqrt(_WHOLE_PICTURES / max(count, _WHOLE_PICTURES))
    return max(int(shrunk), _LEAST_SIDE)


def _pictures(stored: StoredPrompt, side: int) -> list[Image.Image]:
    found = [each.copy() for each in (stored.thumbnail, *stored.other_thumbnails) if each]
    for picture in found:
        picture.thumbnail((side, side))
    return found
