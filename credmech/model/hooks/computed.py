"""The sites that a model never holds: `attn_scores`, `pattern` and `result`.

They are computed beside the model's own work, for the tokens that are asked for and a bounded
chunk at a time. The model's output is overwritten only where something changed them.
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
from credmech.model.hooks.kernel import KernelCall, KernelHook, KernelOutput, Queries, on_kernel
from credmech.model.hooks.products import plain_weight
from credmech.model.hooks.torch_hooks import Change, Mark, first_input, marks_on
from credmech.sites import KINDS
from credmech.transfers import upload

HeadRows = Float[Tensor, "n head width"]
TokenIndices = Int[Tensor, " n"]
"""Ascending indices into a pass's flattened `[batch, position]`, on the CPU."""

_MAX_CHUNK = 2**23
"""The most numbers in a chunk: 32 MiB."""
_CPU_SCORES = 2**19
"""The same for attention scores on a CPU, of which about a dozen copies are made."""
_FP32_TOLERANCE, _ROUNDINGS = 1e-3, 4
"""The tolerance, relative to the output's norm: this share, plus so many times the dtype's eps."""
_MEAN_HEAD_SHARE = 0.1
"""Of the mean head's norm, added to each head's: an output can cancel, and its rounding cannot."""


@dataclass(frozen=True)
class RowChunk:
    """Which tokens a chunk of rows belongs to. `width` is the padded length of the sequences.

    In attention, `starts` has the index at which each token's sequence starts, and `hidden` the
    keys that are masked for it.
    """

    tokens: TokenIndices
    width: int
    starts: TokenIndices | None = None
    hidden: Bool[Tensor, "n #head key"] | None = None


@dataclass(eq=False)
class RowHook(Mark):
    """A hook on a computed site at some `tokens`, or with None at all of them in one chunk.

    `change` also gets the rows that other hooks asked for. To change nothing, it returns its input.
    """

    kind: str
    tokens: TokenIndices | None
    change: Callable[[HeadRows, RowChunk], HeadRows]
    seen: int = 0

    def __call__(self, *_: Any) -> None:
        self.seen = 0  # An image encoder may call its kernel once for each window.

    @classmethod
    def whole(cls, kind: str, change: Change) -> "RowHook":
        """A hook whose `change` gets the whole tensor, in TransformerLens's layout."""
        axes = "b head p d" if KINDS[kind].by_key else "b p head d"

        def on_rows(rows: HeadRows, chunk: RowChunk) -> HeadRows:
            activation = einops.rearrange(rows, f"(b p) head d -> {axes}", p=chunk.width)
            changed = change(activation)
            if changed is activation:
                return rows
            return einops.rearrange(changed, f"{axes} -> (b p) head d")

        return cls(kind, None, on_rows)


def on_attention(stack: ExitStack, module: nn.Module, row_hook: RowHook, eps: float) -> None:
    """Attach a hook to `attn_scores` or `pattern`, in a model with the machine epsilon `eps`."""
    stack.enter_context(module.register_forward_pre_hook(row_hook))
    on_kernel(stack, module, KernelHook(after=partial(_hook_attention, row_hook, eps)))


def on_result(
    stack: ExitStack, projection: nn.Module, heads: int, row_hook: RowHook, batch: list[int]
) -> None:
    """Attach a hook to `result`. It runs before any hook on the heads' output projection."""

    def hook(module: nn.Module, args: Any, kwargs: dict[str, Any], output: Tensor) -> Tensor:
        row_hooks = marks_on(module, RowHook)
        if row_hook not in row_hooks[:1]:
            return output
        z = first_input(args, kwargs).flatten(0, -2).unflatten(-1, (heads, -1))
        width = output.shape[1] if output.ndim > 2 else len(output) // batch[0]
        changed = flat = output.flatten(0, -2)
        for tokens in _chunks(
            row_hooks, 0, len(z), _MAX_CHUNK // (heads * output.shape[-1]), len(z)
        ):
            index = upload(tokens, z.device)
            rows = by_head(module, z[index])
            new = _apply_row_hooks(row_hooks, "result", rows, RowChunk(tokens, width))
            if new is not rows:
                changed = changed.index_add(0, index, (new - rows).sum(1).to(changed))
        return output if changed is flat else changed.reshape(output.shape)

    stack.enter_context(projection.register_forward_pre_hook(row_hook))
    stack.enter_context(projection.register_forward_hook(hook, prepend=True, with_kwargs=True))


def by_head(projection: Any, z: Float[Tensor, "n head d_head"]) -> Float[Tensor, "n head d_model"]:
    """Each head's share of a projection's output, without the bias, in fp32."""
    heads = z.shape[1]
    if (weight := plain_weight(projection)) is not None:
        by_input = weight.T.float().unflatten(0, (heads, -1))
        with torch.autocast(z.device.type, enabled=False):
            return torch.einsum("nhd,hdm->nhm", z.float(), by_input)
    # With adapters, or quantized or offloaded weights, the module is given one head at a time.
    head_masks = torch.eye(heads + 1, heads, dtype=z.dtype, device=z.device)[:, :, None]
    outputs = projection.forward((head_masks * z[:, None]).flatten(2)).float()
    return outputs[:, :-1] - outputs[:, -1:]


def agrees(
    computed: Tensor, expected: Tensor, eps: float, roundings: float | Tensor = _ROUNDINGS
) -> bool:
    """Whether two tensors agree to rounding. Rows `[n, head, d]` must agree in each head.

    NaN is left for a later check to name.
    """
    if computed.shape != expected.shape:
        return False
    axes = [0, 2] if expected.ndim == 3 else list(range(expected.ndim))
    norms = expected.detach().float().norm(dim=axes)
    errors = (computed.detach().float() - expected.detach()).norm(dim=axes)
    tolerance = _FP32_TOLERANCE + roundings * max(eps, torch.finfo(expected.dtype).eps)
    return not bool((errors > tolerance * (norms + _MEAN_HEAD_SHARE * norms.mean())).any())


def _hook_attention(
    first: RowHook, eps: float, call: KernelCall, output: KernelOutput
) -> KernelOutput:
    row_hooks = marks_on(call.module, RowHook)
    if first not in row_hooks[:1]:
        return output
    batch_size, heads, width, _ = call.q.shape
    offset, kernel_output = first.seen, output
    first.seen += batch_size * width
    # Each chunk reads its sequence's keys and values, so a smaller one would save nothing.
    chunk_size = max(_CPU_SCORES if call.q.is_cpu else _MAX_CHUNK, call.k[0].numel())
    max_tokens = chunk_size // (heads * call.k.shape[2])
    for tokens in _chunks(row_hooks, offset, batch_size * width, max_tokens, width):
        positions = (tokens - offset) % width
        queries = Queries(call, (tokens - offset) // width, positions)
        scores, hidden = queries.scores()
        chunk = RowChunk(tokens, width, tokens - positions, hidden)
        pattern = queries.pattern(scores)
        if width > 1 or call.k.shape[2] == 1:  # Decoding steps follow a pass that was checked.
            _require_agreement(queries, scores, pattern, kernel_output, hidden, eps)
        new_scores = _apply_row_hooks(row_hooks, "attn_scores", scores, chunk)
        if new_scores is not scores:
            # A hook function may have multiplied a hidden key's −inf by 0.
            pattern = queries.pattern(
                new_scores.masked_fill(hidden & new_scores.isnan(), -math.inf)
            )
        new_pattern = _apply_row_hooks(row_hooks, "pattern", pattern, chunk)
        if new_scores is not scores or new_pattern is not pattern:
            z = queries.z(new_pattern)
            output = output.clone() if output is kernel_output else output
            output[queries.batch_index, queries.query_index] = z.to(output)
    return output


def _require_agreement(
    queries: Queries,
    scores: HeadRows,
    pattern: HeadRows,
    output: KernelOutput,
    hidden: Tensor,
    eps: float,
) -> None:
    # Kernels differ in what they make of padding that sees no key.
    expected = output[queries.batch_index, queries.query_index]
    expected = expected.masked_fill(hidden.all(-1, keepdim=True), 0)
    roundings: float | Tensor = _ROUNDINGS
    if queries.rounds_scores:  # Each is then off by up to its own size times eps.
        roundings = _ROUNDINGS + scores.detach().masked_fill(hidden, 0).abs().amax((0, 2))
    if not agrees(queries.z(pattern.detach()), expected, eps, roundings):
        raise CredmechError(
            f"The kernel of {type(queries.call.module).__name__} does not give softmax(q · k) × v, "
            "so its attention pattern cannot be computed from its inputs."
        )


def _apply_row_hooks(
    row_hooks: Sequence[RowHook], kind: str, rows: HeadRows, chunk: RowChunk
) -> HeadRows:
    for row_hook in row_hooks:
        if row_hook.kind == kind:
            rows = row_hook.change(rows, chunk)
    return rows


def _chunks(
    row_hooks: Sequence[RowHook], offset: int, count: int, max_tokens: int, width: int
) -> Iterator[TokenIndices]:
    """Yield the hooked tokens among the `count` from `offset` on, up to `max_tokens` at a time.

    Within a chunk, each sequence's tokens are padded to the longest's, and that padding counts.
    """
    wanted = [row_hook.tokens for row_hook in row_hooks if row_hook.tokens is not None]
    if len(wanted) < len(row_hooks):
        yield offset + torch.arange(count)
        return
    tokens = wanted[0] if len(wanted) == 1 else torch.cat(wanted).unique()
    tokens = tokens[(offset <= tokens) & (tokens < offset + count)]
    if len(tokens):
        max_tokens = max(1, max_tokens)
        counts = ((tokens - offset) // width).unique_consecutive(return_counts=True)[1]
        groups = counts.split(max(1, max_tokens // int(counts.max())))
        for group_tokens in tokens.split([int(group.sum()) for group in groups]):
            yield from group_tokens.split(max_tokens)
