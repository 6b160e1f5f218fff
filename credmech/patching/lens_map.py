"""The logit lens by layer and position: the likeliest words, in a grid and on the image."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float, Int
from torch import Tensor

from credmech import overlays, plots
from credmech.arguments import as_index, as_whole
from credmech.errors import CredmechError
from credmech.images import ImageLike, open_image
from credmech.patching.result import layer_step
from credmech.prompts.labels import with_labels
from credmech.results import Result

_MAX_COLUMNS_WITH_TEXT = 16
"""With more positions than this, a grid's cells are too narrow for a word."""
_ROW_HEIGHT = 20


@dataclass(frozen=True, eq=False, repr=False)
class LensMap(Result, kind="lens_map"):
    """What `logit_lens` gives by layer and position. Its lists have an entry for each prompt.

    `top_ids` and `top_probabilities` are `[layer, position, rank]`, and `spelling` gives each id's
    word. `word_probabilities` is `[layer, position, word]`, for the `words` that were asked for.
    With a readout, `values` and `mass` are `[layer, position]`.
    """

    layers: list[int]
    n_layers: int
    positions: list[list[int]]
    tokens: list[list[str]]
    top_ids: list[Int[Tensor, "layer position rank"]]
    top_probabilities: list[Float[Tensor, "layer position rank"]]
    spelling: dict[int, str]
    words: list[str]
    word_probabilities: list[Float[Tensor, "layer position word"]]
    values: list[Float[Tensor, "layer position"]] | None = None
    mass: list[Float[Tensor, "layer position"]] | None = None
    labels: pd.DataFrame | None = None
    # For overlays: each prompt's images, and each position's image index and box.
    images: list[list[ImageLike]] = field(default_factory=list)
    image_of: list[Int[Tensor, " position"]] = field(default_factory=list)
    boxes: list[Float[Tensor, "position 4"]] = field(default_factory=list)
    no_overlay: str | None = None

    def __repr__(self) -> str:
        return (
            f"LensMap({len(self.positions)} prompts, {len(self.layers)} layers, "
            f"{sum(map(len, self.positions))} positions, top {self.top_ids[0].shape[-1]})"
        )

    @property
    def table(self) -> pd.DataFrame:
        """A row for each prompt, layer, position and `rank`, from 1: `word` and `probability`.

        `token` is the input token at that position. Each of `words` has a column `p(<word>)`, and
        a readout has `score` and `mass`; they repeat over the ranks. Then come the labels.
        """
        table = pd.concat(map(self._rows, range(len(self.positions))), ignore_index=True)
        return with_labels(table, self.labels, "prompt")

    def plot(self, prompt: int | None = None, word: str | None = None) -> go.Figure:
        """The top word by layer and position, coloured as in `overlay`.

        It shows the first prompt by default, or all side by side where each has one position.
        """
        side_by_side = prompt is None and all(len(positions) == 1 for positions in self.positions)
        chosen = as_index(0 if prompt is None else prompt, "prompt", len(self.positions))
        prompts = range(len(self.positions)) if side_by_side else [chosen]
        colors = torch.cat([self._colors(n, word) for n in prompts], 1)
        tops = np.concatenate([self._words_of(self.top_ids[n][..., 0]) for n in prompts], 1)
        columns = [
            f"{n if side_by_side else position} {token}"
            for n in prompts
            for position, token in zip(self.positions[n], self.tokens[n], strict=True)
        ]
        title = "Logit lens: the top word after each layer"
        x_title, quantity = "Prompt" if side_by_side else "Position", self._quantity(word)
        figure = plots.heatmap(colors, columns, self.layers, title, x_title, "Layer", quantity)
        figure.update_traces(
            text=[[plots.escape(_visible(top)) for top in row] for row in tops],
            texttemplate="%{text}" if len(columns) <= _MAX_COLUMNS_WITH_TEXT else "",
            hovertemplate="%{hovertext}: %{text}, %{z:.4~g}<extra></extra>",
        )
        return figure.update_layout(height=max(320, 160 + _ROW_HEIGHT * len(self.layers)))

    def overlay(
        self, layer: int | None = None, word: str | None = None, prompt: int = 0, image: int = 0
    ) -> go.Figure:
        """One layer's top word on each token of an image; by default the last layer that was read.

        The colour is the probability of `word`, which is one of `words`; without it, the readout's
        score, or else the top word's probability.
        """
        if self.no_overlay:
            raise CredmechError(self.no_overlay)
        prompt, image = as_index(prompt, "prompt", len(self.positions)), as_whole(image, "image", 0)
        step = -1 if layer is None else layer_step(layer, self.layers, self.n_layers)
        shown = self.image_of[prompt] == image
        if not shown.any():
            raise CredmechError(
                f"No position that was read lies in image {image} of prompt {prompt}. Read "
                'at="image" or a Region, and count images from 0.'
            )
        return overlays.overlay(
            self.images[prompt][image],
            self.boxes[prompt][shown],
            self._colors(prompt, word)[step, shown],
            title=f"Logit lens: the top word after layer {self.layers[step]}",
            color_title=self._quantity(word),
            text=[_visible(top) for top in self._words_of(self.top_ids[prompt][step, shown, 0])],
        )

    def _fields(self) -> dict[str, Any]:
        """Save the images themselves, not their paths."""
        images = [[open_image(image) for image in prompt_images] for prompt_images in self.images]
        return super()._fields() | {"images": images}

    def _rows(self, prompt: int) -> pd.DataFrame:
        ids = self.top_ids[prompt]
        layer, position, rank = np.indices(ids.shape).reshape(3, -1)
        by_word = zip(self.words, self.word_probabilities[prompt].unbind(-1), strict=True)
        cells = {f"p({word})": values for word, values in by_word}
        if self.values and self.mass:
            cells |= {"score": self.values[prompt], "mass": self.mass[prompt]}
        return pd.DataFrame(
            {
                "prompt": prompt,
                "layer": np.array(self.layers)[layer],
                "position": np.array(self.positions[prompt])[position],
                "token": np.array(self.tokens[prompt], object)[position],
                "rank": rank + 1,
                "word": self._words_of(ids.flatten()),
                "probability": self.top_probabilities[prompt].flatten().numpy(),
                **{name: values.numpy()[layer, position] for name, values in cells.items()},
            }
        )

    def _words_of(self, ids: Tensor) -> np.ndarray:
        words = [self.spelling[token] for token in ids.flatten().tolist()]
        return np.array(words, object).reshape(ids.shape)

    def _colors(self, prompt: int, word: str | None) -> Float[Tensor, "layer position"]:
        if word is None:
            return self.values[prompt] if self.values else self.top_probabilities[prompt][..., 0]
        if word not in self.words:
            raise CredmechError(
                f"The probability of {word!r} was not kept; pass words=[{word!r}] to logit_lens."
            )
        return self.word_probabilities[prompt][..., self.words.index(word)]

    def _quantity(self, word: str | None) -> str:
        if word is not None:
            return f"Probability of {word!r}"
        return "Score" if self.values else "Probability of the top word"


def _visible(word: str) -> str:
    """Show a token of only white space with symbols, so that its cell does not look empty."""
    return word if word.strip() else word.replace(" ", "␣").replace("\n", "↵")
