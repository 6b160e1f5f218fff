"""Find the weights whose rows, mixed, are what enters the stream at a site.

If a site's activation is a weighted sum of such rows, a linear map of it is that map of each row.
They are found from the numbers of a short pass, and `verify` tests the outcome.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from credmech.engine.placing.everywhere import image_inputs
from credmech.exporting.affine import cannot_hold
from credmech.model.core import Model
from credmech.model.hooks.computed import agrees
from credmech.model.hooks.torch_hooks import on_input, on_output
from credmech.model.sites.branches import Event, is_linear, trace
from credmech.sites import Site

_SAME_DIRECTION = 0.99
"""The least cosine between a projector's output and what the stream gets, in 16 bits too."""


@dataclass(frozen=True)
class Writer:
    """A parameter, and its axis that runs along the stream.

    A constant in the stream goes to each writer that has a `gain`, the factor with which its rows
    arrive there. Such a writer may be a bias that the model does not have yet.
    """

    name: str
    axis: int = -1
    gain: float | None = None


@dataclass(frozen=True)
class Branch:
    """The module whose output, times `scale`, a branch adds to the stream, and its writers."""

    path: str
    scale: float
    writers: list[Writer]


class Writers:
    """The writers of one model, which must be locked and free of hooks."""

    def __init__(self, model: Model) -> None:
        self._model, self._anatomy = model, model.anatomy
        self.paths = {module: path for path, module in model.hf.named_modules()}

    def branch(self, site: Site) -> Branch:
        """The branch at `attn_out` or `mlp_out`."""
        tower = self._anatomy.decoder_tower
        block, scale = tower.blocks[site.layer], tower.usable(site.kind, site.layer).scale
        if isinstance(scale, str):
            raise cannot_hold(f"an edit at {site}", f"the block multiplies the branch by {scale}")
        module = tower.module(site.kind, site.layer)
        outputs = {block.get_submodule(e.path): e.value for e in self._outputs[site.layer]}
        for inner, value in reversed(outputs.items()):
            if is_linear(inner) and value.equal(outputs[module]):
                return Branch(self.paths[inner], scale, self._of_linear(inner, scale))
        if not any(weight.ndim > 1 for weight in module.parameters()):
            raise cannot_hold(f"an edit at {site}", "a norm follows the branch's last matrix")
        experts = list(self._of_experts(module, scale))
        if not experts:
            raise cannot_hold(f"an edit at {site}", "no linear map makes the branch's output")
        if len(experts) > 1:  # Their weights need not add up to 1, so no bias acts as a constant.
            experts = [[Writer(w.name, w.axis) for w in writers] for writers in experts]
        return Branch(self.paths[module], scale, [w for writers in experts for w in writers])

    def before_block(self, site: Site) -> list[Writer]:
        """The embeddings and projectors whose rows enter the stream at a `resid_pre`."""
        model = self._model
        is_unseen = model.n_vision_layers and (self._anatomy.cross_attends or not model.sees_images)
        if is_unseen or getattr(model.hf.config, "audio_config", None):
            raise cannot_hold(f"an edit at {site}", "not all of its inputs can be traced")
        writers = self._of_embeddings(site) if site.layer == 0 else []
        return writers + (self._of_projector(site) if model.sees_images else [])

    @cached_property
    def _outputs(self) -> list[list[Event]]:
        traces = trace(self._anatomy.blocks, self._anatomy.probe)
        return [[event for event in events if event.is_output] for events in traces]

    def _of_linear(self, linear: nn.Module, gain: float) -> list[Writer]:
        path, axis = self.paths[linear], 0 if isinstance(linear, nn.Linear) else 1
        return [Writer(f"{path}.weight", axis), Writer(f"{path}.bias", gain=gain)]

    def _of_experts(self, mixture: nn.Module, gain: float) -> Iterator[list[Writer]]:
        """The last matrix and bias of each stack of fused experts, and of each separate expert."""
        width = self._model.d_model
        for module in mixture.modules():
            stacks = {n: w for n, w in module.named_parameters(recurse=False) if w.ndim == 3}
            linears = [child for child in module.children() if isinstance(child, nn.Linear)]
            if stacks:
                first, (name, last) = next(iter(stacks.values())), list(stacks.items())[-1]
                # A square matrix has the layout of the first, which reads the stream.
                is_square = last.shape[1] == last.shape[2]
                in_rows = first.shape[2] == width if is_square else last.shape[1] == width
                path = f"{self.paths[module]}.{name}"
                yield [Writer(path, 1 if in_rows else 2), Writer(f"{path}_bias", gain=gain)]
            elif len(linears) > 1 and not any(any(c.children()) for c in module.children()):
                for last_linear in [m for m in linears if m.out_features == width][-1:]:
                    yield self._of_linear(last_linear, gain)

    def _of_embeddings(self, site: Site) -> list[Writer]:
        """The first block reads a multiple of the token's embedding, plus any of its position."""
        tokens, width = self._model.hf.get_input_embeddings(), self._model.d_model
        tables = [m for m in self._anatomy.decoder.modules() if isinstance(m, nn.Embedding)]
        tables = [table for table in tables if table.embedding_dim == width and table is not tokens]
        seen: dict[Any, Tensor] = {}
        with ExitStack() as stack:
            on_input(stack, tokens, partial(_keep, seen, "ids"))
            on_input(stack, self._anatomy.blocks[0], partial(_keep, seen, "stream"))
            for table in tables:
                on_output(stack, table, partial(_keep, seen, table))
            self._anatomy.probe()
        tables = [table for table in tables if table in seen]
        rows = tokens.weight[seen["ids"].long()[:, 0]].to("cpu", torch.float32)
        positions = sum(seen[table] for table in tables)
        if rows.shape == seen["stream"].shape:
            gain = _multiple(seen["stream"] - positions, rows)
            if agrees(gain * rows + positions, seen["stream"], self._anatomy.precision.eps):
                others = [Writer(f"{self.paths[table]}.weight") for table in tables]
                return [Writer(f"{self.paths[tokens]}.weight", gain=gain), *others]
        raise cannot_hold(f"an edit at {site}", "a norm or a projection follows the embeddings")

    def _of_projector(self, site: Site) -> list[Writer]:
        """The linear map that makes image features, and vectors such as LLaVA's `image_newline`."""
        anatomy, width = self._anatomy, self._model.d_model
        inside = {*anatomy.decoder.modules(), *anatomy.vision_blocks.modules(), anatomy.head}
        outside = [module for module in self.paths if module not in inside]
        linears = [m for m in outside if isinstance(m, nn.Linear) and m.out_features == width]
        seen: dict[Any, Tensor] = {}
        with ExitStack() as stack:
            on_input(stack, anatomy.blocks[site.layer], partial(_keep, seen, "stream"))
            if site.layer:
                on_output(stack, anatomy.blocks[site.layer - 1], partial(_keep, seen, "before"))
            for linear in linears:
                on_output(stack, linear, partial(_keep, seen, linear))
            anatomy.probe(image_inputs(self._model))
        added = seen["stream"] - seen.get("before", 0)
        matches = {m: _best_match(seen[m], added) for m in linears if m in seen}
        projector = max(matches, key=matches.__getitem__, default=None)
        if projector is None or matches[projector][0] < _SAME_DIRECTION:
            raise cannot_hold(f"an edit at {site}", "no linear map makes the image features")
        writers = self._of_linear(projector, matches[projector][1])
        for module in outside:
            for name, vector in module.named_parameters(self.paths[module], recurse=False):
                if vector.numel() == width and not is_linear(module):
                    cosine, gain = _best_match(vector.to("cpu", torch.float32).view(1, -1), added)
                    writers += [Writer(name, gain=gain)] if cosine > _SAME_DIRECTION else []
        return writers


def _keep(seen: dict[Any, Tensor], key: Any, value: Tensor) -> Tensor:
    rows = value.flatten(0, -2) if value.is_floating_point() else value.reshape(-1, 1)
    seen[key] = rows.to("cpu", torch.float32, copy=True)
    return value


def _best_match(rows: Float[Tensor, "n d"], targets: Float[Tensor, "m d"]) -> tuple[float, float]:
    """The highest cosine between a row and a target, and what multiple of that row it is."""
    cosines = functional.normalize(rows) @ functional.normalize(targets).T
    row, target = divmod(int(cosines.argmax()), len(targets))
    return float(cosines[row, target]), _multiple(targets[target], rows[row])


def _multiple(target: Tensor, source: Tensor) -> float:
    return float((target * source).sum() / source.square().sum())
