"""Edits as affine maps h ↦ hA + c, which are all that weights can hold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from credmech.edits import Edit, ops
from credmech.engine.placing import BoundEdits
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.prompts import Prompt
from credmech.sites import Site

Rows = Float[Tensor, "*n d"]


@dataclass(frozen=True)
class AffineMap:
    """The operations at one site, in order. `shape` is that of one token's activation there."""

    steps: tuple[ops.Op, ...]
    shape: tuple[int, ...]

    def __call__(self, rows: Rows) -> Rows:
        """hA + c in fp32, for rows whose heads lie side by side."""
        shaped = rows.float().reshape(-1, *self.shape)
        for op in self.steps:
            shaped = op(shaped, torch.zeros(len(shaped), dtype=torch.long, device="cpu"))
        return shaped.reshape(rows.shape)

    @property
    def is_shift(self) -> bool:
        """Whether A is the identity."""
        return all(isinstance(op.without_selection, ops.Add) for op in self.steps)

    @property
    def offset(self) -> Float[Tensor, " d"]:
        """c."""
        return self(torch.zeros(self.shape, device="cpu").flatten())

    def linear(self, rows: Rows) -> Rows:
        """hA."""
        return AffineMap(tuple(map(_linear_part, self.steps)), self.shape)(rows)

    def transposed(self, rows: Rows) -> Rows:
        """hAᵀ, by a backward pass, so that A is never built."""
        return torch.func.vjp(self.linear, torch.zeros_like(rows))[1](rows)[0]


def affine_maps(model: Model, edits: Sequence[Edit]) -> dict[Site, AffineMap]:
    """What the engine would do at each site, in the order of a pass, or an error."""
    for edit in edits:
        _require_unconditional(edit)
    text = (model.tokenizer.bos_token or "") + "Any text"
    prompt = model.prompt_encoder.encode(Prompt(text, chat=False))
    steps: dict[Site, list[ops.Op]] = {}
    for placed in BoundEdits(model, edits, 1).place(prompt, 0, 0):
        steps.setdefault(placed.site, []).append(placed.op)
    return {
        site: AffineMap(tuple(steps[site]), tuple(model.anatomy.example(site).shape[1:]))
        for site in sorted(steps, key=lambda site: site.order)
    }


def cannot_hold(what: object, reason: str) -> CredmechError:
    """The error for an edit that has to stay an edit."""
    return CredmechError(
        f"Weights cannot hold {what}: {reason}. Keep it with cm.save_edits, and serve it with "
        "cm.load_edits and cm.generate."
    )


def _require_unconditional(edit: Edit) -> None:
    if edit.site.in_encoder or not edit.site.in_block:
        raise cannot_hold(edit, "save_model writes only edits of the decoder's blocks")
    if edit.when is not None:
        raise cannot_hold(edit, "it acts only where its gate is open")
    if edit.at != "all" or edit.keys is not None or edit.skipped_ids is not None:
        raise cannot_hold(edit, 'it acts at named positions, and weights act at="all"')
    if edit.prompts not in (None, 1):
        raise cannot_hold(edit, "its values differ by prompt")
    for op in edit.ops:
        _linear_part(op)


def _linear_part(op: ops.Op) -> ops.Op:
    """The operation without its constant. One that is not known to be affine is refused."""
    match op:
        case ops.Selected():
            return replace(op, op=_linear_part(op.op))
        case ops.Zero():
            return op
        case ops.Add(relative=False):
            return replace(op, alpha=0.0)
        case ops.Interpolate():
            return replace(op, target=torch.zeros_like(op.target))
        case ops.Project():
            return replace(op, levels=torch.zeros_like(op.levels))
        case ops.LowRank():  # Autograd takes no tensor that was made in inference mode.
            return ops.LowRank(op.read.clone(), torch.zeros_like(op.bias), op.write.clone())
        case ops.Replace(n_positions=None, head=None):
            return ops.Zero()
    reason = "it is a function" if op.function else "it is not one affine map for all tokens"
    raise cannot_hold(op, reason)
