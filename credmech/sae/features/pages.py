"""Features as HTML: a card for each, alike in the page and in a notebook.

The page lists every feature, and keeps the cards compressed until one is opened.
"""

import base64
import functools
import gzip
import io
import json
from collections import Counter
from collections.abc import Iterator
from html import escape
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2
import numpy as np
import pandas as pd
from markupsafe import Markup
from PIL import Image, ImageDraw

from credmech.report.page import html_templates
from credmech.sae.features.contexts import BOX, OPEN

if TYPE_CHECKING:
    from credmech.sae.features.examples import Examples

SHADES = 8
_CARDS_A_PACK = 32
_IN_A_NOTEBOOK = 20
_LONGEST_TEXT = 400
_COLOURS = {1: (230, 90, 0), -1: (0, 114, 178)}
_GRID = 500
"""A picture's marks are drawn on this many steps a side."""


class _Example(NamedTuple):
    activation: float
    prompt: int
    quantile: float | None
    text: Markup
    pictures: list[tuple[int, Markup]]
    """Each picture's index in its prompt, and the SVG paths that mark it."""


class Cards:
    """Draws the features of some `Examples`."""

    def __init__(self, examples: "Examples") -> None:
        self.features = features_of(examples).to_dict("records")
        self.pictures = {
            prompt: [first, *examples.other_pictures.get(prompt, [])]
            for prompt, first in examples.pictures.items()
        }
        self._highest = {row["feature"]: row["max"] for row in self.features}
        self._top, self._weaker = _by_feature(examples.table), _by_feature(examples.weaker, True)
        marks, table = examples.marks, examples.table
        self._only_first: set[int] = set()
        if marks is not None:
            is_first = (table["position"] == 0) & table["text"].str.startswith(OPEN)
            always = is_first.groupby(table["feature"]).all()
            self._only_first = set(always.index[always])
        self._marks_of = {} if marks is None else marks.groupby(["feature", "prompt"]).indices
        self._marks = (
            None if marks is None else marks[["activation", "start", "end", *BOX]].to_numpy()
        )
        self.source = functools.cache(self._source)

    def html(self, feature: dict[str, Any], inline: bool) -> str:
        """One feature's card. Its pictures are `inline`, or else left for the page to fill in."""
        number = feature["feature"]
        top = [self._example(number, *row) for row in self._top.get(number, [])]
        weaker = [self._example(number, *row) for row in self._weaker.get(number, [])]
        template = _templates().get_template("card.html.j2")
        return template.render(
            feature=feature, top=top, weaker=weaker, only_first=number in self._only_first,
            source=inline and self.source,
        )  # fmt: skip

    def fires_on(self, feature: int) -> list[str]:
        """The strongest tokens of its top examples, the most frequent first."""
        tokens: Counter[str] = Counter()
        for _, prompt, text, _ in self._top.get(feature, []):
            marks = self._marks_in(feature, prompt)
            if len(marks := marks[marks[:, 1] >= 0]):
                start, end = marks[np.abs(marks[:, 0]).argmax(), 1:3].astype(int)
                tokens[text[start:end]] += 1
        return [token for token, _ in tokens.most_common()]

    def captions(self, feature: int) -> list[str]:
        """The texts of its top examples that have no marked token, for a search."""
        rows = self._top.get(feature, [])
        plain = (text for _, n, text, _ in rows if (self._marks_in(feature, n)[:, 1] < 0).all())
        return [_shortened(text) for text in dict.fromkeys(plain)]

    def marked_pictures(self, feature: int, prompt: int) -> Iterator[Image.Image]:
        """A prompt's pictures, in grey under their marks if they have any."""
        marks = self._marks_in(feature, prompt)
        for index, picture in enumerate(self.pictures.get(prompt, [])):
            if len(own := marks[marks[:, 3] == index]):
                picture = picture.convert("L").point(lambda grey: 128 + grey // 2).convert("RGB")
                draw, size = ImageDraw.Draw(picture, "RGBA"), np.tile(picture.size, 2)
                for shade, box in zip(self._shades(feature, own), own[:, 4:] * size, strict=True):
                    left, top, right, bottom = box.round().tolist()
                    corners = left, top, max(right - 1, left), max(bottom - 1, top)
                    colour = _COLOURS[int(np.sign(shade))]
                    draw.rectangle(corners, (*colour, 255 * abs(shade) // SHADES))
            yield picture

    def _example(
        self, feature: int, activation: float, prompt: int, text: str, quantile: float | None
    ) -> _Example:
        marks = self._marks_in(feature, prompt)
        shades = self._shades(feature, marks)
        pictures = [
            (index, _paths(marks[own := marks[:, 3] == index, 4:], shades[own]))
            for index in range(len(self.pictures.get(prompt, [])))
        ]
        return _Example(activation, prompt, quantile, _shaded(text, marks, shades), pictures)

    def _marks_in(self, feature: int, prompt: int) -> np.ndarray:
        """Activation, start, end and `BOX`."""
        if self._marks is None or (feature, prompt) not in self._marks_of:
            return np.empty((0, 3 + len(BOX)))
        return self._marks[self._marks_of[feature, prompt]]

    def _shades(self, feature: int, marks: np.ndarray) -> np.ndarray:
        """From 1 to `SHADES`, with the activation's sign."""
        sizes = np.ceil(SHADES * np.abs(marks[:, 0]) / self._highest[feature]).clip(1, SHADES)
        return np.copysign(sizes, marks[:, 0]).astype(int)

    def _source(self, prompt: int, index: int) -> str:
        self.pictures[prompt][index].convert("RGB").save(file := io.BytesIO(), "JPEG", quality=85)
        return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def features_of(examples: "Examples") -> pd.DataFrame:
    """Its table of features. Examples that were saved before it existed have only the `max`."""
    if examples.features is not None:
        return examples.features
    return examples.table.groupby("feature", sort=False)["activation"].max().reset_index(name="max")


def whole_page(examples: "Examples") -> str:
    """A page that needs no other file. It opens on the first feature that has examples."""
    cards = Cards(examples)
    features, packs = cards.features, []
    for start in range(0, len(features), _CARDS_A_PACK):
        some = features[start : start + _CARDS_A_PACK]
        own = [cards.html(feature, inline=False) for feature in some]
        packs.append(base64.b64encode(gzip.compress(json.dumps(own).encode(), 6, mtime=0)).decode())
    captions: dict[str, int] = {}
    index = [
        [
            *(feature["feature"], _rounded(feature.get("fires")), _rounded(feature["max"])),
            *(cards.fires_on(feature["feature"]), feature.get("promotes", [])),
            feature.get("suppresses", []),
            [
                captions.setdefault(text, len(captions))
                for text in cards.captions(feature["feature"])
            ],
        ]
        for feature in features
    ]
    first = next((feature for feature in features if feature["max"] > 0), None)
    return _templates().get_template("features.html.j2").render(
        about=examples.about,
        first=first and Markup(cards.html(first, inline=True)),
        data={"features": index, "captions": list(captions), "cardsAPack": _CARDS_A_PACK},
        packs=packs,
        pictures={
            f"{prompt}-{index}": cards.source(prompt, index)
            for prompt, own in cards.pictures.items()
            for index in range(len(own))
        },
    )  # fmt: skip


def for_notebook(examples: "Examples") -> str:
    """The first few features' cards, with no script."""
    numbers = features_of(examples)["feature"]
    cards = Cards(examples[numbers[:_IN_A_NOTEBOOK]])
    shown = [Markup(cards.html(feature, inline=True)) for feature in cards.features]
    template = _templates().get_template("notebook.html.j2")
    return template.render(cards=shown, more=len(numbers) - len(shown))


@functools.cache
def _templates() -> jinja2.Environment:
    environment = html_templates("credmech.sae.features")
    environment.globals.update(shades=SHADES, grid=_GRID, colours=_COLOURS)
    environment.filters["visible"] = _visible
    return environment


def _by_feature(
    table: pd.DataFrame | None, is_weaker: bool = False
) -> dict[int, list[tuple[Any, ...]]]:
    """Each feature's (activation, prompt, text, quantile)."""
    found: dict[int, list[tuple[Any, ...]]] = {}
    if table is not None:
        columns = [table[name].tolist() for name in ("feature", "activation", "prompt")]
        columns.append(table["text"].tolist() if "text" in table else [""] * len(table))
        columns.append(table["quantile"].tolist() if is_weaker else [None] * len(table))
        for feature, *row in zip(*columns, strict=True):
            found.setdefault(feature, []).append(tuple(row))
    return found


def _shaded(text: str, marks: np.ndarray, shades: np.ndarray) -> Markup:
    """The text with its marks, and without the brackets around the strongest."""
    tokens: dict[tuple[int, int], tuple[float, int]] = {}
    for (activation, start, end), shade in zip(marks[:, :3].tolist(), shades.tolist(), strict=True):
        if start >= 0:
            span = int(start), int(end)
            tokens[span] = max(tokens.get(span, (0, 0)), (activation, shade), key=_size)
    if not tokens:
        return Markup(escape(_shortened(str(text))))
    peak, pieces, done = max(tokens, key=lambda span: _size(tokens[span])), [], 0
    for (start, end), (activation, shade) in tokens.items():
        is_peak = (start, end) == peak
        pieces += [
            escape(text[done : start - is_peak]),
            f'<mark class="s{shade}{" peak" * is_peak}" title="{activation:.3g}">',
            f"{escape(text[start:end])}</mark>",
        ]
        done = end + is_peak
    return Markup(_visible("".join([*pieces, escape(text[done:])])))


def _size(mark: tuple[float, int]) -> float:
    return abs(mark[0])


def _paths(boxes: np.ndarray, shades: np.ndarray) -> Markup:
    by_shade: dict[int, list[str]] = {}
    steps = (boxes * _GRID).round().astype(int).tolist()
    for shade, (left, top, right, bottom) in zip(shades.tolist(), steps, strict=True):
        by_shade.setdefault(shade, []).append(f"M{left} {top}H{right}V{bottom}H{left}z")
    return Markup("".join(f'<path class="s{n}" d="{"".join(d)}"/>' for n, d in by_shade.items()))


def _visible(text: str) -> str:
    return text.replace("\n", "↵").replace("\r", "␍").replace("\t", "⇥")


def _shortened(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]} … {text[-half:]}"


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.4g}")
