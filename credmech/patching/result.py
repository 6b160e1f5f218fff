"""What patching returns, and its figures."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float, Int
from PIL import Image
from torch import Tensor

from credmech import overlays, plots, stats
from credmech.arguments import as_index, as_whole
from credmech.engine import noise_note
from credmech.errors import CredmechError
from credmech.patching.titles import describe_site
from credmech.prompts.labels import groups_in, with_labels
from credmech.results import Result
from credmech.sites import Site, TensorRole
from credmech.stats.samples import mean_of_groups

_CELLS_AT_ONCE = 1024
"""Bounds memory, since a bootstrap holds thousands of draws for each cell."""
BLOCKED_ATTENTION = "transfer is undefined: blocked attention has no donor, so read `effect`"
"""The `undefined` of `sweep_attention`. Saved results are recognised by this very text."""


@dataclass(frozen=True, eq=False, repr=False)
class PatchResult(Result, kind="patch"):
    """Scores of donors, recipients and patched recipients, over a grid that starts with layers.

    Args:
        axes: For each axis of the grid (`layer`, then `position` or `region`, then `head`), the
            value at each step.
        labels: What to call the steps of the second axis in a figure.
        undefined: Why `transfer` is NaN, if it is.
        estimate: Whether `patched` is a gradient's estimate, not a measurement.
        page: The first recipient's image, and the grid of regions over it from `patch_image`.
        pair_labels: For each pair, the recipient's labels, then the donor's as `donor_<name>`.
        groups: The column of `pair_labels` that intervals are taken over.
        noise_floor: How far rounding can move `effect`, or the gap between donors and recipients.
            None in fp32, and NaN where your own hooks kept it from being measured.
        images: The first recipient's images, where `page` is None.
        boxes: For each position, the index of its image (-1 for text) and its box in that image.
        from_layer: The layer at which donors were read, if it was the same for all cells.
        selection: In words, the heads, neurons or keys that were changed together.
    """

    site: str
    n_layers: int
    axes: Mapping[str, list[int]]
    donor: Float[Tensor, " pair"]
    recipient: Float[Tensor, " pair"]
    patched: Float[Tensor, "pair layer *rest"]
    mass: Float[Tensor, "pair layer *rest"]
    labels: list[str] = field(default_factory=list)
    undefined: str | None = None
    estimate: bool = False
    page: tuple[Image.Image, tuple[int, int]] | None = None
    pair_labels: pd.DataFrame | None = None
    groups: str | None = None
    noise_floor: float | None = None
    images: list[Image.Image] = field(default_factory=list)
    boxes: Float[Tensor, "position 5"] | None = None
    from_layer: int | None = None
    selection: str | None = None

    def __repr__(self) -> str:
        grid = " x ".join(f"{len(steps)} {name}s" for name, steps in self.axes.items())
        source = None if self.from_layer is None else f"from layer {self.from_layer}"
        what = " ".join(filter(None, [self.site, self.selection, source]))
        notes = ["a gradient estimate" if self.estimate else "", self.undefined, self._noise_note]
        parts = [what, f"{len(self.recipient)} pairs", grid, *filter(None, notes)]
        return f"PatchResult({', '.join(parts)})"

    @property
    def effect(self) -> Float[Tensor, "layer *rest"]:
        """Mean patched − mean recipient, in the readout's own units."""
        return (self.patched.double().mean(0) - self.recipient.double().mean()).float()

    @property
    def transfer(self) -> Float[Tensor, "layer *rest"]:
        """`effect` over (mean donor − mean recipient): 0 is the recipient and 1 the donor."""
        return self.effect / self._gap

    @property
    def transfer_floor(self) -> Float[Tensor, "layer *rest"] | None:
        """How far rounding can move each cell's `transfer`. None in fp32."""
        if self.noise_floor is None:
            return None
        # To first order, the error is (patched − (1 − t) recipient − t donor) / gap.
        t = self.transfer
        return self.noise_floor / abs(self._gap) * ((1 + (1 - t) ** 2 + t**2) / 2).sqrt()

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each pair and cell, with its three scores, the answers' mass and its labels."""
        index = product(range(len(self.recipient)), *self.axes.values())
        cells = self.patched[0].numel()
        table = pd.DataFrame(index, columns=["pair", *self.axes]).assign(
            donor=self.donor.repeat_interleave(cells).numpy(),
            recipient=self.recipient.repeat_interleave(cells).numpy(),
            patched=self.patched.flatten().numpy(),
            mass=self.mass.flatten().numpy(),
        )
        if self.estimate:
            table["estimate"] = True
        # Layers may differ in their number of heads, and a region may hold no token.
        table = table[table["patched"].notna()].reset_index(drop=True)
        return with_labels(table, self.pair_labels, "pair")

    @property
    def quantity(self) -> str:
        """What the figures show."""
        quantity = "change in score" if self.undefined else "share of the gap recovered"
        return f"estimated {quantity}" if self.estimate else quantity

    @cached_property
    def cells(self) -> pd.DataFrame:
        """A row for each cell: its place, its `value`, and a 95% interval, `low` and `high`.

        The value is the transfer, or the effect where that is undefined. The interval is over
        pairs, and NaN where they cannot give one, as when the interval of their gap holds 0. With
        `groups` it is over those, and an effect is then the mean of the groups' means. In low
        precision, `noise_floor` is how far rounding can move the value; the interval leaves that
        out. A position or region also has its `label`.
        """
        return self._cells(np.flatnonzero(~np.isnan(self._values)))

    def top(self, n: int = 10) -> pd.DataFrame:
        """The `n` rows of `cells` whose values lie furthest from 0, in either direction.

        They are selected on the same pairs that give their intervals, so with many cells their
        values are overstated. Confirm them on other pairs.
        """
        n = as_whole(n, "n", 1)
        order = np.argsort(-np.abs(self._values), kind="stable")
        return self._cells(order[~np.isnan(self._values[order])][:n])

    def curve(self) -> pd.DataFrame:
        """`cells` for a result with one value a layer, with the fractional `depth` of each."""
        if self.patched.ndim > 2:
            raise CredmechError(
                f"This result has the axes {list(self.axes)}, not only layers. Read its `cells`."
            )
        site, curve = Site(self.site, 0), self.cells.copy()
        is_inside = site.in_block and site.spec.role is not TensorRole.BLOCK_INPUT
        curve.insert(1, "depth", (curve["layer"] + is_inside) / self.n_layers)
        return curve

    def plot(self, title: str | None = None) -> go.Figure:
        """A curve over layers with its interval, or a heatmap for positions, regions or heads."""
        title = "\n".join([title or self._title, *self._cautions])
        quantity = self.quantity.capitalize()
        if self.patched.ndim == 2:
            curve = self.curve()
            return plots.curves(
                curve, "layer", "value", None, "low", "high", title, "Layer", quantity, 0
            )
        across, last = list(self.axes)[1], list(self.axes)[-1]
        rows: list[object] = list(self.axes["layer"])
        values, x_title, y_title = self._shown, across.capitalize(), "Layer"
        if values.ndim == 3:
            rows = [f"{layer}.{unit}" for layer in rows for unit in self.axes[last]]
            values, y_title = values.transpose(1, 2).flatten(0, 1), f"Layer and {last}"
        if Site(self.site, 0).spec.name in ("k", "v", "rot_k"):
            x_title, y_title = (
                x_title.replace("Head", "KV head"),
                y_title.replace("head", "KV head"),
            )
        columns = self.labels or self.axes[across]
        return plots.heatmap(values.numpy(), columns, rows, title, x_title, y_title, quantity)

    def overlay(
        self, layer: int | None = None, head: int | None = None, image: int | None = None
    ) -> go.Figure:
        """The first recipient's image, tinted by each region or position at a layer (the first).

        At a site with heads, or with an axis of neurons, name one as `head`. Of several images,
        the default has the largest value.
        """
        layers, heads = self.axes["layer"], self.axes.get("head", self.axes.get("neuron", [None]))
        if self.page is None and self.boxes is None:
            raise CredmechError(
                'An overlay needs a result of patch_image, or of at="each" over image tokens in a '
                "model for which credmech can map tokens to pixels."
            )
        place = 0 if layer is None else layer_step(layer, layers, self.n_layers)
        head = None if head is None else as_whole(head, "head")
        if head not in heads:
            raise CredmechError(f"For this result, head= is one of {heads!r:.60}, not {head}.")
        values = self._shown[place] if head is None else self._shown[place, :, head]
        where = f"At layer {layers[place]}"
        where += "" if head is None else f", {list(self.axes)[-1]} {head}"
        quantity = self.quantity.capitalize()
        if self.page is None:
            assert self.boxes is not None
            picture, placed, which = overlays.choose_image(self.images, self.boxes, values, image)
            title = "\n".join([self._title, where + which, *self._cautions])
            return overlays.overlay(picture, placed, values, title, quantity)
        as_index(0 if image is None else image, "image", 1, from_end=False)
        page, grid = self.page
        title = "\n".join([self._title, where, *self._cautions])
        xs, ys = np.linspace(0, page.width, grid[1] + 1), np.linspace(0, page.height, grid[0] + 1)
        boxes = [(xs[x], ys[y], xs[x + 1], ys[y + 1]) for y, x in np.ndindex(*grid)]
        text = [f"{value:z.2f}" for value in values.tolist()]
        return overlays.overlay(page, boxes, values, title, quantity, text)

    def _cells(self, chosen: Int[np.ndarray, " cell"]) -> pd.DataFrame:
        """The rows of `cells` at these places in the flattened grid."""
        steps = np.unravel_index(chosen, self.patched.shape[1:])
        axes = zip(self.axes.items(), steps, strict=True)
        table = pd.DataFrame({name: np.array(values)[step] for (name, values), step in axes})
        if self.labels:
            table["label"] = [self.labels[step] for step in steps[1]]
        change, gap = self._changes, (self.donor - self.recipient).numpy()
        groups = groups_in(self.pair_labels, self.groups)
        parts = np.split(chosen, range(_CELLS_AT_ONCE, len(chosen), _CELLS_AT_ONCE))
        bands = [
            stats.t_band(change[:, part], groups=groups)
            if self.undefined
            else stats.ratio_band(change[:, part], gap, groups=groups)
            for part in parts
        ]
        table["value"] = self._values[chosen]
        table["low"] = np.concatenate([band.low for band in bands])
        table["high"] = np.concatenate([band.high for band in bands])
        if self.noise_floor is not None:
            table["noise_floor"] = self._floor.flatten().numpy()[chosen]
        return table

    @property
    def _changes(self) -> Float[np.ndarray, "pair cell"]:
        return (self.patched.flatten(1) - self.recipient[:, None]).numpy()

    @cached_property
    def _values(self) -> Float[np.ndarray, " cell"]:
        """Each cell's transfer, or else its effect. NaN for a head that its layer lacks."""
        if not self.undefined:
            return self.transfer.flatten().numpy()
        groups = groups_in(self.pair_labels, self.groups)
        return mean_of_groups(self._changes, groups).astype(np.float32)

    @property
    def _title(self) -> str:
        if self.undefined == BLOCKED_ATTENTION:
            return f"Attention {self.selection}"
        verb = "Ablating" if self.donor.isnan().all() else "Patching"
        what = describe_site(self.site, each_head="head" in self.axes)
        source = None if self.from_layer is None else f"from layer {self.from_layer}"
        return ", ".join(filter(None, [f"{verb} {what}", self.selection, source]))

    @property
    def _cautions(self) -> list[str]:
        """The lines under a figure's title that say how far to trust it."""
        return [f"({note})" for note in (self._why_no_interval, self._noise_note) if note]

    @property
    def _why_no_interval(self) -> str:
        if self.undefined:
            return "" if self.donor.isnan().all() else "transfer is undefined"
        # Whether there is an interval depends on the gap, so one cell is enough to find out.
        cells = self.patched.flatten(1)
        change = cells[:, ~cells.isnan().any(0)][:, :1] - self.recipient[:, None]
        if len(change) == 1 or not change.numel():
            return ""
        gap, groups = self.donor - self.recipient, groups_in(self.pair_labels, self.groups)
        if stats.ratio_band(change.numpy(), gap.numpy(), groups=groups).defined:
            return ""
        return f"the {'groups' if self.groups else 'pairs'} give no interval: their gap may be 0"

    @property
    def _gap(self) -> float:
        gap = float((self.donor.double() - self.recipient.double()).mean())
        return math.nan if self.undefined else gap

    @property
    def _floor(self) -> Float[Tensor, "layer *rest"]:
        """The noise floor of what the figures show."""
        if self.undefined or (floor := self.transfer_floor) is None:
            return torch.full_like(self.effect, self.noise_floor or 0)
        return floor

    @property
    def _noise_note(self) -> str:
        if self.noise_floor is None or math.isnan(self.noise_floor):
            return noise_note(self.noise_floor)
        unit = "effect" if self.undefined else "transfer"
        return f"{noise_note(float(self._floor.nan_to_num().max()))} in {unit}"

    @property
    def _shown(self) -> Tensor:
        return torch.from_numpy(self._values).view(self.patched.shape[1:])


def layer_step(layer: int, layers: list[int], n_layers: int) -> int:
    """The index of `layer` in `layers`. A negative layer counts from the model's last."""
    layer = as_whole(layer, "layer")
    counted = layer + n_layers if layer < 0 else layer
    if counted not in layers:
        raise CredmechError(f"This result has no layer {layer}; its layers are {layers}.")
    return layers.index(counted)
