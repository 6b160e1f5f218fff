"""An example's context: its text, and where in the text or the image the feature fires."""

import math
from collections.abc import Mapping, Sequence
from pathlib import PurePath

import numpy as np
import pandas as pd
from PIL import Image

from credmech.activations.entries import THUMBNAIL_SIDE, thumbnail
from credmech.activations.store import ActivationStore
from credmech.sae.features.scanning import AFTER, BEFORE

BOX = ["image", "left", "top", "right", "bottom"]
OPEN, CLOSE, GAP = "⟦", "⟧", " […] "
_MAX_FULL_SIZE_PICTURES, _MIN_SIDE = 1000, 48

Pictures = Mapping[int, Sequence[Image.Image]]


def add_contexts(
    store: ActivationStore, examples: pd.DataFrame, firings: pd.DataFrame
) -> tuple[pd.DataFrame, pd.DataFrame, Pictures]:
    """The examples with `position` and `text`; their marks; and each prompt's pictures.

    A mark is a firing with the `start` and `end` of its token in that text, or with a `BOX`.
    """
    firings = firings.sort_values(["prompt", "feature", "row"], ignore_index=True)
    rows, spans = firings["row"].to_numpy(), np.full((len(firings), 2), -1)
    boxes = np.full((len(firings), len(BOX)), np.nan, dtype=np.float32)
    firings_by_prompt, features = firings.groupby("prompt").indices, firings["feature"].to_numpy()
    peaks, texts = examples[["feature", "row"]].to_numpy(), np.empty(len(examples), dtype=object)
    pictures, side = {}, picture_side(examples["prompt"].nunique())
    for prompt, numbers in examples.groupby("prompt").indices.items():
        stored, first_row = store.prompt(prompt), store.starts[prompt]
        row_boxes, positions = store.boxes(prompt).numpy(), store.positions(prompt).tolist()
        in_prompt = firings_by_prompt[prompt]
        boxes[in_prompt] = row_boxes[rows[in_prompt] - first_row]
        for number, (feature, row) in zip(numbers, peaks[numbers].tolist(), strict=True):
            if row_boxes[row - first_row, 0] >= 0 or len(stored.tokens) < 2:
                names = (PurePath(path).name for path in stored.image_paths)
                texts[number] = " · ".join([*names, stored.text])
                continue
            texts[number], token_spans = text_around(stored.tokens, positions, row - first_row)
            start, stop = np.searchsorted(features[in_prompt], [feature, feature + 1])
            for mark in in_prompt[start:stop]:
                if boxes[mark, 0] < 0:
                    spans[mark] = token_spans.get(rows[mark] - first_row, -1)
        if stored.thumbnail:
            images = [stored.thumbnail, *stored.other_thumbnails]
            pictures[int(prompt)] = [thumbnail(image, side) for image in images]
    marks = firings.assign(
        start=spans[:, 0], end=spans[:, 1], **dict(zip(BOX, boxes.T, strict=True))
    )
    marks = marks.astype({"image": np.int64})
    peak_positions = store.provenance(examples["row"])["position"].to_numpy()
    is_shown = (marks["start"] >= 0) | (marks["image"] >= 0)
    examples = examples.assign(position=peak_positions, text=pd.Series(texts, examples.index, str))
    return examples, marks[is_shown].reset_index(drop=True), pictures


def text_around(
    tokens: list[str], positions: Sequence[int], at: int
) -> tuple[str, dict[int, tuple[int, int]]]:
    """The text around token `at`, which is marked ⟦so⟧, and each token's character span in it."""
    # A character that takes several tokens is stored with the last of them.
    at = next((n for n in range(at, len(tokens)) if tokens[n]), at)
    text, pending = "", []
    spans: dict[int, tuple[int, int]] = {}
    for n in range(max(at - BEFORE, 0), min(at + 1 + AFTER, len(tokens))):
        token = tokens[n]
        if text and positions[n] != positions[n - 1] + 1:
            text += GAP
        # An image is a long run of one placeholder token, which would crowd out the rest.
        if n != at and token[:1] == "<" and len(token) > 2 and tokens[n + 1 : n + 3] == [token] * 2:
            continue
        pending.append(n)
        if token or n == at:
            start = len(text) + (n == at)
            spans |= dict.fromkeys(pending, (start, start + len(token)))
            text, pending = text + (OPEN + token + CLOSE if n == at else token), []
    return text, spans


def picture_side(count: int) -> int:
    """The thumbnails' size. Above a thousand pictures it shrinks, to bound their total area."""
    shrunk = THUMBNAIL_SIDE * math.sqrt(
        _MAX_FULL_SIZE_PICTURES / max(count, _MAX_FULL_SIZE_PICTURES)
    )
    return max(int(shrunk), _MIN_SIDE)
