"""Pad encoded prompts into one batch of model inputs."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import chain
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor
from torch.nn import functional

from credmech.errors import CredmechError
from credmech.model.hooks.torch_hooks import on_call
from credmech.model.sites.anatomy import Anatomy
from credmech.model.text.encoded import Encoded
from credmech.transfers import move_together, upload

Side = Literal["left", "right"]
BatchIds = Int[Tensor, "batch position"]


def pad(sequences: Sequence[Sequence[int]], side: Side, filler: int) -> dict[str, Tensor]:
    """Pad ids to one length, with their mask. It comes from the lengths, so any `filler` works."""
    lengths = np.array(list(map(len, sequences)))
    mask = np.arange(lengths.max()) < lengths[:, None]
    mask = mask[:, ::-1] if side == "left" else mask
    ids = np.full(mask.shape, filler, np.int64)
    ids[mask] = np.fromiter(chain.from_iterable(sequences), np.int64)
    return {
        "input_ids": torch.from_numpy(ids),
        "attention_mask": torch.from_numpy(mask.astype(np.int64, order="C")),
    }


def from_ids(ids: Tensor, mask: Tensor | None, tokenizer: Any) -> dict[str, Tensor]:
    """Check token ids that the user gave, and return them with their attention mask."""
    if ids.is_floating_point() or ids.ndim > 2 or not ids.numel():
        raise CredmechError(
            f"Token ids are integers [batch, position], not {ids.dtype} {list(ids.shape)}."
        )
    ids = torch.atleast_2d(ids).to("cpu", torch.long)
    if mask is None:
        return {"input_ids": ids, "attention_mask": guess_mask(ids, tokenizer, "left")}
    mask = torch.atleast_2d(torch.as_tensor(mask)).cpu()
    if mask.shape != ids.shape or not ((mask == 0) | (mask == 1)).all():
        raise CredmechError(f"attention_mask must hold 0 and 1, in the shape {list(ids.shape)}.")
    return {"input_ids": ids, "attention_mask": mask.long()}


def guess_mask(ids: BatchIds, tokenizer: Any, side: Side) -> BatchIds:
    """An attention mask that is 0 on the pad tokens at one end of each row.

    If the pad token is also the BOS or EOS, one that every row has is not counted as padding.
    """
    pad_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    inward = ids if side == "left" else ids.flip(1)
    runs = (inward == (-1 if pad_id is None else pad_id)).cumprod(1).sum(1)
    if pad_id in (tokenizer.bos_token_id, tokenizer.eos_token_id):
        if runs.min() > 1:
            raise CredmechError(
                f"Every row has several {tokenizer.decode([pad_id])} on the {side}, which may or "
                "may not be padding. Pass attention_mask=."
            )
        runs = runs - runs.min()
    mask = (torch.arange(ids.shape[1]) >= runs[:, None]).long()
    return mask if side == "left" else mask.flip(1)


def per_token_inputs(
    prompts: Sequence[Encoded], lengths: Sequence[int], side: Side
) -> dict[str, Tensor]:
    """Inputs such as token types, cut or continued (as text) to each row's length, and padded."""
    examples = {name: value for prompt in prompts for name, value in prompt.per_token.items()}
    inputs = {}
    for name, example in examples.items():
        rows = []
        for prompt, length in zip(prompts, lengths, strict=True):
            value = prompt.per_token.get(name, torch.zeros_like(example[:1]))
            last = value[-1:] if value.ndim > 1 else torch.zeros_like(value[-1:])
            extension = last.expand(max(0, length - len(value)), *value.shape[1:])
            row = torch.cat([value[:length], extension])
            rows.append((row.flip(0) if side == "left" else row)[None])
        # A cross-attention mask is padded along its images too.
        inputs[name] = _join(rows).flip(1) if side == "left" else _join(rows)
    return inputs


def visual_inputs(prompts: Sequence[Encoded], *, pixels: bool = True) -> dict[str, Any]:
    """The image inputs of several prompts, joined as a processor joins them: padded with zeros."""
    with_images = [prompt.visual for prompt in prompts if prompt.visual]
    if not with_images:
        return {}
    names = [name for name in with_images[0] if pixels or "pixel_" not in name]
    return {name: _join([visual[name] for visual in with_images]) for name in names}


def on_device(inputs: dict[str, Any], anatomy: Anatomy) -> dict[str, Any]:
    """Move tensors to the model, and pixels to its precision."""
    names = [name for name, value in inputs.items() if isinstance(value, Tensor)]
    moved = move_together([inputs[name] for name in names], anatomy.device)
    return inputs | {
        name: value.to(anatomy.hf.dtype) if value.is_floating_point() else value
        for name, value in zip(names, moved, strict=True)
    }


def count_from_mask(stack: ExitStack, anatomy: Anatomy, mask: Tensor) -> list[Tensor]:
    """Give the decoder positions that skip padding, unless the model has made its own.

    Returns a list that receives the positions which the decoder was given.
    """
    positions_by_pass: list[Tensor] = []

    def fill(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        original = kwargs.get("position_ids")
        # One row for the whole batch, as Gemma 4 makes, counts the padding. That shows in rot_q.
        if original is None or (original.shape == (1, mask.shape[1]) and len(mask) > 1):
            counted = upload((mask.cumsum(-1) - 1).clamp(min=0), anatomy.device)
            kwargs = {**kwargs, "position_ids": counted}
        positions = kwargs["position_ids"]
        positions_by_pass.append(positions.expand(*positions.shape[:-2], len(mask), -1))
        return args, kwargs

    if anatomy.takes_positions:
        on_call(stack, anatomy.decoder, fill)
    return positions_by_pass


def _join(values: list[Any]) -> Any:
    """Concatenate along the first axis, padding the other axes with zeros."""
    if len(values) == 1:
        return values[0]
    if not isinstance(values[0], Tensor):
        return [item for value in values for item in value]
    shape = [max(sizes) for sizes in zip(*(value.shape for value in values), strict=True)]
    padded = []
    for value in values:
        missing = [
            n for axis in range(value.ndim - 1, 0, -1) for n in (0, shape[axis] - value.shape[axis])
        ]
        padded.append(functional.pad(value, missing))
    return torch.cat(padded)
