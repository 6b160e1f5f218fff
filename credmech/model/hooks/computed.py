"""The sites that a model never holds: `attn_scores`, `pattern` and `result`.

They are computed beside the model's own work, for the tokens that are asked for and a bounded
piece at a time. The model's output is overwritten only where something changed them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import einops
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from credmech.errors import CredmechError
from credmech.model.hooks.kernel import KernelCall, KernelHook, Output, Queries, on_kernel
from credmech.model.hooks.products import plain_weight
from credmech.model.hooks.torch_hooks import Change, Mark, first_input, marks_on
from credmech.sites import KINDS

Rows = Float[Tensor, "n head width"]
Tokens = Int[Tensor, " n"]
"""Ascending indices into a pass's tokens, flattened lane by lane. On the CPU."""

_PIECE = 2**23
"""The most numbers in a piece: 32 MiB."""
_CPU_SCORES = 2**19
"""And in a piece of scores on a CPU, of which about a dozen copies are made."""
_FP32_TOLERANCE, _ROUNDINGS = 1e-3, 4
"""Of the output's size: a share, and so many times the format's eps."""
_OF_OTHER_HEADS = 0.1
"""A head's output can cancel to nearly nothing, and its rounding does not."""


@dataclass(frozen=True)
class Piece:
    """Which tokens some rows are. `width` is the length of the lanes that they lie in.

    In attention, `starts` has the first token of each one's lane, and `hidden` the keys that it
    cannot see.
    """

    tokens: Tokens
    width: int
    starts: Tokens | None = None
    hidden: Bool[Tensor, "n #head key"] | None = None


@dataclass(eq=False)
class Demand(Mark):
    """A wish for the rows of some `tokens`, or of all in one piece.

    `change` is also given rows that others asked for. It returns those that it got to leave them.
    """

    kind: str
    tokens: Tokens | None
    change: Callable[[Rows, Piece], Rows]
    seen: int = 0

    def __call__(self, *_: Any) -> None:
        self.seen = 0  # An image encoder may call its kernel once for each window.

    @classmethod
    def whole(cls, kind: str, change: Change) -> "Demand":
        """For a function of TransformerLens's whole tensor."""
        axes = "b head p d" if KINDS[kind].by_key else "b p head d"

        def on_rows(rows: Rows, piece: Piece) -> Rows:
            shown = einops.rearrange(rows, f"(b p) head d -> {axes}", p=piece.width)
            changed = change(shown)
            return (
                rows if changed is shown else einops.rearrange(changed, f"{axes} -> (b p) head d")
            )

        return cls(kind, None, on_rows)


def on_attention(stack: ExitStack, module: nn.Module, demand: Demand, eps: float) -> None:
    """Serve a demand for `attn_scores` or `pattern`, in a model that rounds to `eps`."""
    stack.enter_context(module.register_forward_pre_hook(demand))
    on_kernel(stack, module, KernelHook(after=partial(_attend, demand, eps)))


def on_result(
    stack: ExitStack, projection: nn.Module, heads: int, demand: Demand, batch: list[int]
) -> None:
    """Serve a demand for `result`, before any hook sees the output of the heads' projection."""

    def hook(module: nn.Module, args: Any, kwargs: dict[str, Any], output: Tensor) -> Tensor:
        demands = marks_on(module, Demand)
        if demand not in demands[:1]:
            return output
        z = first_input(args, kwargs).flatten(0, -2).unflatten(-1, (heads, -1))
        width = output.shape[1] if output.ndim > 2 else len(output) // batch[0]
        changed = flat = output.flatten(0, -2)
        for tokens in _pieces(demands, 0, len(z), _PIECE // (heads * output.shape[-1]), len(z)):
            index = tokens.to(z.device)
            rows = by_head(module, z[index])
            new = _changed(demands, "result", rows, Piece(tokens, width))
            if new is not rows:
                changed = changed.index_add(0, index, (new - rows).sum(1).to(changed))
        return output if changed is flat else changed.reshape(output.shape)

    stack.enter_context(projection.register_forward_pre_hook(demand))
    stack.enter_context(projection.register_forward_hook(hook, prepend=True, with_kwargs=True))


def by_head(projection: Any, z: Float[Tensor, "n head d_head"]) -> Float[Tensor, "n head d_model"]:
    """Each head's share of a projection's output, without the bias, in fp32."""
    heads = z.shape[1]
    if (weight := plain_weight(projection)) is not None:
        by_input = weight.T.float().unflatten(0, (heads, -1))
        with torch.autocast(z.device.type, enabled=False):
            return torch.einsum("nhd,hdm->nhm", z.float(), by_input)
    # With adapters, or quantized or offloaded weights, the module is given one head at a time.
    alone = torch.eye(heads + 1, heads, dtype=z.dtype, device=z.device)[:, :, None] * z[:, None]
    outputs = projection.forward(alone.flatten(2)).float()
    return outputs[:, :-1] - outputs[:, -1:]


def agrees(
    ours: Tensor, theirs: Tensor, eps: float, roundings: float | Tensor = _ROUNDINGS
) -> bool:
    """Whether we computed what the model did: for rows `[n, head, d]`, in each head.

    NaN is left for a later check to name.
    """
    if ours.shape != theirs.shape:
        return False
    axes = [0, 2] if theirs.ndim == 3 else list(range(theirs.ndim))
    sizes = theirs.detach().float().norm(dim=axes)
    errors = (ours.detach().float() - theirs.detach()).norm(dim=axes)
    share = _FP32_TOLERANCE + roundings * max(eps, torch.finfo(theirs.dtype).eps)
    return not bool((errors > share * (sizes + _OF_OTHER_HEADS * sizes.mean())).any())


def _attend(first: Demand, eps: float, call: KernelCall, output: Output) -> Output:
    demands = marks_on(call.module, Demand)
    if first not in demands[:1]:
        return output
    lanes, heads, width, _ = call.q.shape
    offset, given = first.seen, output
    first.seen += lanes * width
    # Each piece reads its lane's keys and values, so a smaller one would save nothing.
    numbers = max(_CPU_SCORES if call.q.is_cpu else _PIECE, call.k[0].numel())
    most = numbers // (heads * call.k.shape[2])
    for tokens in _pieces(demands, offset, lanes * width, most, width):
        columns = (tokens - offset) % width
        queries = Queries(call, (tokens - offset) // width, columns)
        scores, hidden = queries.scores()
        piece = Piece(tokens, width, tokens - columns, hidden)
        pattern = queries.pattern(scores)
        if width > 1 or call.k.shape[2] == 1:  # A reply's steps follow a pass that was checked.
            _require_agreement(queries, scores, pattern, given, hidden, eps)
        new_scores = _changed(demands, "attn_scores", scores, piece)
        if new_scores is not scores:
            # A hook function may have multiplied a hidden key's −inf by 0.
            pattern = queries.pattern(
                new_scores.masked_fill(hidden & new_scores.isnan(), -math.inf)
            )
        new_pattern = _changed(demands, "pattern", pattern, piece)
        if new_scores is not scores or new_pattern is not pattern:
            z = queries.z(new_pattern)
            output = output.clone() if output is given else output
            output[queries.lanes, queries.columns] = z.to(output)
    return output


def _require_agreement(
    queries: Queries, scores: Rows, pattern: Rows, output: Output, hidden: Tensor, eps: float
) -> None:
    # Kernels differ in what they make of padding that sees no key.
    theirs = output[queries.lanes, queries.columns].masked_fill(hidden.all(-1, keepdim=True), 0)
    roundings: float | Tensor = _ROUNDINGS
    if queries.rounds_scores:  # Each is then off by up to its own size times eps.
        roundings = _ROUNDINGS + scores.detach().masked_fill(hidden, 0).abs().amax((0, 2))
    if not agrees(queries.z(pattern.detach()), theirs, eps, roundings):
        raise CredmechError(
            f"The kernel of {type(queries.call.module).__name__} does not give softmax(q · k) × v, "
            "so its attention pattern cannot be told from its inputs."
        )


def _changed(demands: Sequence[Demand], kind: str, rows: Rows, piece: Piece) -> Rows:
    for demand in demands:
        if demand.kind == kind:
            rows = demand.change(rows, piece)
    return rows


def _pieces(
    demands: Sequence[Demand], offset: int, count: int, most: int, width: int
) -> Iterator[Tokens]:
    """The wanted ones among `count` tokens from `offset` on, at `most` so many in a piece.

    A piece is worked on with each of its lanes padded to the fullest.
    """
    wanted = [demand.tokens for demand in demands if demand.tokens is not None]
    if len(wanted) < len(demands):
        yield offset + torch.arange(count)
        return
    tokens = wanted[0] if len(wanted) == 1 else torch.cat(wanted).unique()
    tokens = tokens[(offset <= tokens) & (tokens < offset + count)]
    if len(tokens):
        most = max(1, most)
        counts = ((tokens - offset) // width).unique_consecutive(return_counts=True)[1]
        lanes_together = counts.split(max(1, most // int(counts.max())))
        for together in tokens.split([int(some.sum()) for some in lanes_together]):
            yield from together.split(most)
