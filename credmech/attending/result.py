"""What `attention` returns, and its figures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from credmech import plots, stats
from credmech.arguments import Indices, as_index, as_indices, as_whole, is_all
from credmech.errors import CredmechError
from credmech.images import ImageLike, open_image
from credmech.overlays import choose_image, overlay
from credmech.prompts.labels import groups_in, with_labels
from credmech.results import Result
from credmech.stats.samples import mean_of_groups

KeyBoxes = Float[Tensor, "key 5"]
"""Each key's image index, or -1 for text, and its (left, top, right, bottom) in that image."""
_SHARE = "Share of attention"


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Result, kind="attention"):
    """Attention by prompt, layer and head. Where layers differ in their heads, the rest is NaN.

    Args:
        layers: The layer at each step of the layer axis.
        keys: For each prompt, the positions of its keys.
        weights: For each prompt, the attention on each key, as a mean over the queries.
        boxes: For each prompt, its keys' boxes in `images`, or a function that computes them.
    """

    layers: list[int]
    quantity: str
    keys: list[list[int]]
    weights: list[Float[Tensor, "layer head key"]]
    images: list[list[ImageLike]]
    boxes: list[KeyBoxes | Callable[[], KeyBoxes]]
    labels: pd.DataFrame | None = None
    groups: str | None = None

    def __repr__(self) -> str:
        prompts, layers, heads = self.values.shape
        return f"Attention({self.quantity}, {prompts} prompts, {layers} layers x {heads} heads)"

    @cached_property
    def values(self) -> Float[Tensor, "prompt layer head"]:
        """Each prompt's attention on all of its keys together."""
        return torch.stack([weights.sum(-1) for weights in self.weights])

    @property
    def mass(self) -> Float[Tensor, "layer head"]:
        """The mean of `values` over prompts. Its rows are those of `layers`."""
        return self.values.mean(0)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each prompt, layer and head, with its `mass` and labels."""
        prompts, _, heads = self.values.shape
        cells = product(range(prompts), self.layers, range(heads))
        table = pd.DataFrame(cells, columns=["prompt", "layer", "head"])
        table = table.assign(mass=self.values.flatten().numpy()).dropna(ignore_index=True)
        return with_labels(table, self.labels, "prompt")

    def top(self, n: int = 10) -> pd.DataFrame:
        """The `n` heads with most `mass`, with its 95% interval over prompts, `low` and `high`.

        With `groups`, the mean and the interval are over the groups' means.
        """
        n = as_whole(n, "n", 1)
        exists = ~self.mass.isnan()
        steps, heads = exists.nonzero().T.tolist()
        groups = groups_in(self.labels, self.groups)
        band = stats.t_band(self.values[:, exists].numpy(), groups=groups)
        table = pd.DataFrame({"layer": [self.layers[step] for step in steps], "head": heads})
        table = table.assign(mass=band.estimate, low=band.low.clip(0), high=band.high.clip(max=1))
        return table.nlargest(n, "mass").reset_index(drop=True)

    def plot(self, title: str | None = None) -> go.Figure:
        """A heatmap of `mass`, or with `groups`, of the mean of the groups' means, as in `top`."""
        groups = groups_in(self.labels, self.groups)
        mass = mean_of_groups(self.values.flatten(1).numpy(), groups).reshape(self.mass.shape)
        title = title or plots.capitalize(self.quantity)
        return plots.heatmap(mass, None, self.layers, title, "Head", "Layer", _SHARE)

    def overlay(
        self,
        layer: Indices = None,
        head: Indices = None,
        prompt: int = 0,
        image: int | None = None,
        limit: float | None = None,
    ) -> go.Figure:
        """One prompt's attention over one of its images: the mean of some layers and heads, or all.

        Where tiles and a thumbnail show the same place, their attention adds up. Of several
        images, the default has the most attended key. `limit` is where the colours end.
        """
        layers, which_layers = _axis_indices("layer", layer, self.layers)
        heads, which_heads = _axis_indices("head", head, range(self.mass.shape[1]))
        prompt = as_index(prompt, "prompt", len(self.weights))
        if not self.images[prompt]:
            raise CredmechError(f"An overlay needs an image, and prompt {prompt} has none.")
        placed = self.boxes[prompt]
        placed = placed() if callable(placed) else placed
        weights = self.weights[prompt][layers][:, heads].nanmean((0, 1))
        picture, boxes, which = choose_image(self.images[prompt], placed, weights, image)
        title = f"{plots.capitalize(self.quantity)}\nIn {which_layers}, {which_heads}{which}"
        return overlay(picture, boxes, weights, title, _SHARE, combine="sum", limit=limit)

    def _fields(self) -> dict[str, Any]:
        """Save the images themselves, not their paths."""
        images = [list(map(open_image, prompt_images)) for prompt_images in self.images]
        boxes = list(map(_boxes_if_known, self.boxes, self.keys))
        return super()._fields() | {"images": images, "boxes": boxes}


def _boxes_if_known(boxes: KeyBoxes | Callable[[], KeyBoxes], keys: list[int]) -> KeyBoxes:
    try:
        return boxes() if callable(boxes) else boxes
    except CredmechError:  # The result is still saved, with no overlay.
        return torch.full([len(keys), 5], -1.0)


def _axis_indices(name: str, chosen: Indices, known: Sequence[int]) -> tuple[list[int], str]:
    """The indices of the chosen layers or heads along their axis, and a phrase for a title."""
    if chosen is None or is_all(chosen):
        return list(range(len(known))), f"all {name}s"
    numbers = as_indices(chosen, name)
    if missing := [number for number in numbers if number not in known]:
        shown = list(known) if len(known) < 12 else f"{known[0]} to {known[-1]}"
        raise CredmechError(f"There is no {name} {missing[0]} in this result; it has {shown}.")
    words = f"{name} {numbers if numbers[1:] else numbers[0]}"
    return [known.index(number) for number in numbers], words
