"""Features as HTML: a card for each, alike in the page and in a notebook.

The page lists every feature, and keeps the cards compressed until one is opened.
"""

import base64
import functools
import gzip
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from html import escape
from typing import Any

import jinja2
import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from markupsafe import Markup
from PIL import Image, ImageDraw

from credmech.report.page import html_templates
from credmech.sae.features.contexts import BOX, OPEN, Pictures
from credmech.store.images import to_base64

SHADES = 8
_CARDS_PER_PACK = 32
_LONGEST_TEXT = 400
_COLOURS = {1: (230, 90, 0), -1: (0, 114, 178)}
_SVG_SIDE = 500
_MARK_COLUMNS = ["activation", "start", "end", *BOX]

Marks = Float[np.ndarray, "mark column"]


class Cards:
    """Renders features' cards. The arguments are as the fields of `Examples`."""

    def __init__(
        self,
        features: pd.DataFrame,
        top: pd.DataFrame,
        weaker: pd.DataFrame | None,
        marks: pd.DataFrame | None,
        pictures: Pictures,
    ) -> None:
        self.features, self.pictures = features.to_dict("records"), pictures
        self._max = {feature["feature"]: feature["max"] for feature in self.features}
        self.top, self.weaker = _by_feature(top), _by_feature(weaker)
        self.only_first_token: set[int] = set()
        self._marks, self._mark_rows = np.empty((0, len(_MARK_COLUMNS))), {}
        if marks is not None:
            is_first = (top["position"] == 0) & top["text"].str.startswith(OPEN)
            always_first = is_first.groupby(top["feature"]).all()
            self.only_first_token = set(always_first.index[always_first])
            self._marks = marks[_MARK_COLUMNS].to_numpy()
            self._mark_rows = marks.groupby(["feature", "prompt"]).indices
        self.data_url = functools.cache(self._data_url)

    def page(self, about: str) -> str:
        """A self-contained page, which opens on the first feature that has examples."""
        packs = []
        for start in range(0, len(self.features), _CARDS_PER_PACK):
            features = self.features[start : start + _CARDS_PER_PACK]
            cards = json.dumps([self.card(feature, inline=False) for feature in features])
            packs.append(base64.b64encode(gzip.compress(cards.encode(), 6, mtime=0)).decode())
        captions: dict[str, int] = {}
        index = [self._index_entry(feature, captions) for feature in self.features]
        data = {"features": index, "captions": list(captions), "cardsPerPack": _CARDS_PER_PACK}
        return self._render("features.html.j2", about=about, data=data, packs=packs)

    def notebook(self, n_hidden: int) -> str:
        """Every card, with no script, and a note that `n_hidden` more features exist."""
        return self._render("notebook.html.j2", n_hidden=n_hidden)

    def card(self, feature: dict[str, Any], inline: bool = True) -> Markup:
        """One feature's card. Its pictures are `inline`, or else left for the page to fill in."""
        return Markup(self._render("card.html.j2", feature=feature, inline=inline))

    def shaded_text(self, example: dict[str, Any]) -> Markup:
        """The example's text with its active tokens shaded, and without the peak's brackets."""
        text, marks = example.get("text", ""), self._marks_in(example)
        tokens: dict[tuple[int, int], tuple[float, int]] = {}
        shades = self._shades(example).tolist()
        for (value, start, end, *_), shade in zip(marks.tolist(), shades, strict=True):
            span = int(start), int(end)
            if start >= 0 and (span not in tokens or abs(value) > abs(tokens[span][0])):
                tokens[span] = value, shade
        if not tokens:
            return Markup(escape(_shortened(str(text))))
        peak, pieces, done = max(tokens, key=lambda span: abs(tokens[span][0])), [], 0
        for (start, end), (value, shade) in tokens.items():
            is_peak = (start, end) == peak
            pieces += [
                escape(text[done : start - is_peak]),
                f'<mark class="s{shade}{" peak" * is_peak}" title="{value:.3g}">',
                f"{escape(text[start:end])}</mark>",
            ]
            done = end + is_peak
        return Markup(_visible("".join([*pieces, escape(text[done:])])))

    def svg_paths(self, example: dict[str, Any], image: int) -> dict[int, str]:
        """For each shade, an SVG path around the example's active patches in that image."""
        paths: dict[int, str] = defaultdict(str)
        for shade, box in self._patches(example, image, _SVG_SIDE):
            paths[shade] += "M{0} {1}H{2}V{3}H{0}z".format(*box)
        return paths

    def marked_pictures(self, example: dict[str, Any]) -> Iterator[Image.Image]:
        """The example's pictures. Those with active patches are grey, with the patches shaded."""
        for image, picture in enumerate(self.pictures.get(example["prompt"], [])):
            if patches := self._patches(example, image, np.tile(picture.size, 2)):
                picture = picture.convert("L").point(lambda grey: 128 + grey // 2).convert("RGB")
                draw = ImageDraw.Draw(picture, "RGBA")
                for shade, (left, top, right, bottom) in patches:
                    corners = left, top, max(right - 1, left), max(bottom - 1, top)
                    colour = _COLOURS[int(np.sign(shade))]
                    draw.rectangle(corners, (*colour, 255 * abs(shade) // SHADES))
            yield picture

    def _index_entry(self, feature: dict[str, Any], captions: dict[str, int]) -> list[Any]:
        """What the page searches and sorts by. Texts with no marked token join `captions`."""
        peak_tokens: Counter[str] = Counter()
        caption_ids = []
        for example in self.top[feature["feature"]]:
            text, marks = example.get("text", ""), self._marks_in(example)
            if len(marks := marks[marks[:, 1] >= 0]):
                start, end = marks[np.abs(marks[:, 0]).argmax(), 1:3].astype(int)
                peak_tokens[text[start:end]] += 1
            else:
                caption_ids.append(captions.setdefault(_shortened(text), len(captions)))
        return [
            feature["feature"], _rounded(feature.get("fires")), _rounded(feature["max"]),
            [token for token, _ in peak_tokens.most_common()], feature.get("promotes", []),
            feature.get("suppresses", []), list(dict.fromkeys(caption_ids)),
        ]  # fmt: skip

    def _marks_in(self, example: dict[str, Any]) -> Marks:
        return self._marks[self._mark_rows.get((example["feature"], example["prompt"]), [])]

    def _shades(self, example: dict[str, Any]) -> Int[np.ndarray, " mark"]:
        """Each mark's shade from 1 to `SHADES`, with the sign of its activation."""
        values = self._marks_in(example)[:, 0]
        sizes = np.ceil(SHADES * np.abs(values) / self._max[example["feature"]]).clip(1, SHADES)
        return np.copysign(sizes, values).astype(int)

    def _patches(self, example: dict[str, Any], image: int, size: Any) -> list[tuple[int, Any]]:
        """The shade and box of each active patch, in an image of that size."""
        marks = self._marks_in(example)
        in_image = marks[:, 3] == image
        boxes = (marks[in_image, 4:] * size).round().astype(int)
        return list(zip(self._shades(example)[in_image].tolist(), boxes.tolist(), strict=True))

    def _data_url(self, prompt: int, image: int) -> str:
        jpeg = to_base64(self.pictures[prompt][image].convert("RGB"), "jpeg", quality=85)
        return f"data:image/jpeg;base64,{jpeg}"

    def _render(self, template: str, **values: Any) -> str:
        return _templates().get_template(template).render(cards=self, **values)


@functools.cache
def _templates() -> jinja2.Environment:
    environment = html_templates("credmech.sae.features")
    environment.globals.update(shades=SHADES, svg_side=_SVG_SIDE, colours=_COLOURS)
    environment.filters["visible"] = _visible
    return environment


def _by_feature(table: pd.DataFrame | None) -> dict[int, list[dict[str, Any]]]:
    examples = defaultdict(list)
    if table is not None:
        columns = ["feature", "activation", "prompt", "text", "quantile"]
        for example in table.filter(columns).to_dict("records"):
            examples[example["feature"]].append(example)
    return examples


def _visible(text: str) -> str:
    return text.replace("\n", "↵").replace("\r", "␍").replace("\t", "⇥")


def _shortened(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]} … {text[-half:]}"


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.4g}")
