"""Draw a value for each image token or patch over the image."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float
from numpy.typing import ArrayLike
from PIL import Image

from credmech.arguments import as_list, as_whole
from credmech.errors import CredmechError
from credmech.images import ImageLike, open_image
from credmech.plots import color_scale, escape, new_figure
from credmech.store.images import to_base64

Combine = Literal["finest", "sum"]

_COLUMN_PIXELS, _MAX_PIXELS = 400, 720
"""The image's width on the screen, and the most that either side grows to."""
_WORD_PIXELS = 48
"""The width that a box needs for a legible word."""
_MARGIN = {"l": 10, "r": 10, "t": 10, "b": 70}
_SAME_EDGE = 1e-3
"""Edges closer than this share of the image are drawn as one."""
_HALO = "0 0 2px white, 0 0 3px white"  # Keeps words legible on dark parts of the image.
_FONT, _SMALLEST_FONT = 13, 7
_LETTER_WIDTH = 0.62  # As a share of the font's size.


def overlay(
    image: ImageLike,
    boxes: ArrayLike,
    values: ArrayLike,
    title: str | None = None,
    color_title: str | None = None,
    text: Sequence[object] | None = None,
    combine: Combine = "finest",
    limit: float | None = None,
) -> go.Figure:
    """Draw `values[n]` in `boxes[n, 4]`, each (left, top, right, bottom) in the image's pixels.

    A box or a value that is NaN is left out. Zero is clear, positive values are blue and negative
    ones red.

    Args:
        text: A word for each box, shown on hover and written where it fits.
        combine: What to show where boxes overlap, as tiles and a thumbnail do. `"finest"` shows
            the smallest box's value, which suits a score. `"sum"` suits amounts that add, such as
            attention: a place shows the total of its boxes, and one that is k times the median
            box's area counts 1/k there.
        limit: The magnitude at which the colours end; by default the largest.
    """
    picture = open_image(image)
    boxes, values = as_floats(boxes), as_floats(values)
    if values.ndim != 1 or boxes.shape != (len(values), 4):
        raise CredmechError(
            f"An overlay needs one value for each box, not values of shape {values.shape} for "
            f"boxes of shape {boxes.shape}."
        )
    text = None if text is None else as_list(text, "text", ordered=True)
    if text is not None and len(text) != len(values):
        raise CredmechError(f"text= needs a word for each of the {len(values)} boxes.")
    if combine not in ("finest", "sum"):
        raise CredmechError(f'combine is "finest" or "sum", not {combine!r}.')
    kept = np.flatnonzero(np.isfinite(boxes).all(-1) & np.isfinite(values))
    if not len(kept):
        raise CredmechError("There is nothing to draw: no position has both a box and a value.")
    boxes, values = boxes[kept], values[kept]
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(-1)
    if (boxes[:, 2:] <= boxes[:, :2]).any():
        raise CredmechError("A box is empty: boxes are (left, top, right, bottom).")

    xs, columns = _grid_lines(boxes[:, 0::2], picture.width)
    ys, rows = _grid_lines(boxes[:, 1::2], picture.height)
    finest = np.full((len(ys) - 1, len(xs) - 1), -1)
    total, median_area = np.zeros(finest.shape), np.median(areas)
    for box in np.argsort(-areas, kind="stable"):
        cells = slice(*rows[box]), slice(*columns[box])
        finest[cells] = box
        # Without the cap, a thin box at the edge of the padding would dominate the colours.
        total[cells] += values[box] * min(median_area / areas[box], 1)
    shown = np.where(finest < 0, np.nan, total if combine == "sum" else values[finest])

    words = None if text is None else [str(text[box]) for box in kept]
    scale = _COLUMN_PIXELS / picture.width
    if words:
        scale = max(scale, _WORD_PIXELS / np.median(boxes[:, 2] - boxes[:, 0]))
    scale = min(scale, _MAX_PIXELS / max(picture.size))
    figure = _image_figure(picture, title, scale)
    labels = np.array([f"{escape(word)}: " for word in words or []] or [""] * len(kept), object)
    figure.add_heatmap(
        x=xs.tolist(),
        y=ys.tolist(),
        z=np.where(finest < 0, None, shown).tolist(),  # type: ignore[call-overload]
        hovertext=labels[finest].tolist() if words else None,
        hovertemplate=("%{hovertext}" if words else "") + "%{z:.4~g}<extra></extra>",
        hoverongaps=False,
        **color_scale(shown, color_title, limit, translucent=True),
    )
    below = {"orientation": "h", "y": 0, "yanchor": "top", "ypad": 6, "title_side": "bottom"}
    figure.update_traces(colorbar=below)
    if words:
        uncovered = [
            (finest[slice(*rows[n]), slice(*columns[n])] == n).all() for n in range(len(kept))
        ]
        _write_words(figure, boxes[uncovered], np.array(words, object)[uncovered].tolist(), scale)
    return figure


def as_floats(values: ArrayLike) -> np.ndarray:
    """Convert numbers, or a tensor on any device, to an array of floats."""
    if hasattr(values, "detach"):
        values = values.detach().cpu().double()
    try:
        return np.asarray(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise CredmechError(f"An overlay's boxes and values are numbers: {error}") from error


def _grid_lines(spans: Float[np.ndarray, "n 2"], length: int) -> tuple[np.ndarray, np.ndarray]:
    """The grid lines at all boxes' edges along one axis, and the lines that bound each box."""
    spans = spans.clip(0, length)
    _, first, index = np.unique(
        (spans / (length * _SAME_EDGE)).round(), return_index=True, return_inverse=True
    )
    lines = spans.ravel()[first]
    return lines, index.reshape(spans.shape)


def _image_figure(picture: Image.Image, title: str | None, scale: float) -> go.Figure:
    """A figure of the image, enlarged by `scale`. Its hidden axes count the image's pixels."""
    width, height = picture.size
    # In grey, so that the only colours are the values'.
    faded = picture.convert("L").point(lambda grey: 90 + grey * 165 // 255)
    faded.thumbnail((2 * _MAX_PIXELS, 2 * _MAX_PIXELS))
    figure = new_figure(title)
    figure.add_layout_image(
        source="data:image/png;base64," + to_base64(faded),
        xref="x",
        yref="y",
        x=0,
        y=0,
        sizex=width,
        sizey=height,
        sizing="stretch",
        layer="below",
    )
    figure.update_xaxes(range=[0, width], visible=False, constrain="domain")
    figure.update_yaxes(range=[height, 0], visible=False, constrain="domain", scaleanchor="x")
    margin = _MARGIN | {"t": figure.layout.margin.t or _MARGIN["t"]}
    return figure.update_layout(
        width=max(round(width * scale), _COLUMN_PIXELS) + margin["l"] + margin["r"],
        height=round(height * scale) + margin["t"] + margin["b"],
        margin=margin,
    )


def _write_words(
    figure: go.Figure, boxes: Float[np.ndarray, "n 4"], words: list[str], scale: float
) -> None:
    width, height = ((boxes[:, 2:] - boxes[:, :2]) * scale).T
    letters = np.array([max(len(word.strip(" ")), 1) for word in words])
    sizes = np.minimum(np.minimum(width / (letters * _LETTER_WIDTH), height * 0.8), _FONT)
    fits = np.flatnonzero(sizes >= _SMALLEST_FONT)
    x, y = ((boxes[fits, :2] + boxes[fits, 2:]) / 2).T
    figure.add_scatter(
        x=x.tolist(),
        y=y.tolist(),
        mode="text",
        text=[escape(words[n].strip(" ")) for n in fits],
        textfont={"size": sizes[fits].round(1).tolist(), "color": "black", "shadow": _HALO},
        hoverinfo="skip",
        showlegend=False,
    )


def choose_image(
    images: Sequence[ImageLike], placed: ArrayLike, values: ArrayLike, image: int | None
) -> tuple[ImageLike, Float[np.ndarray, "n 4"], str]:
    """Return one of a prompt's images, the boxes in it, and a suffix for the title.

    Each row of `placed` is an image's index and a box; boxes in other images become NaN. The
    default image is the one with the largest value, so that a figure never hides an effect.
    """
    placed, magnitudes = as_floats(placed), np.abs(np.nan_to_num(as_floats(values)))
    available = sorted({int(index) for index in placed[:, 0] if index >= 0})
    if image is not None:
        image = as_whole(image, "image", 0)
    elif available:
        image = int(placed[np.where(placed[:, 0] >= 0, magnitudes, -1).argmax(), 0])
    if image is None or image not in available:
        raise CredmechError(f"image={image} has none of the positions. Choose one of {available}.")
    boxes = np.where(placed[:, :1] == image, placed[:, 1:], np.nan)
    return images[image], boxes, f", image {image}" if len(images) > 1 else ""
