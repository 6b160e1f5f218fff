"""Load a checkpoint with plain transformers, and compare it with the edits at run time.

In 16 bits, rounding moves the logits further than leaving out one of many sites does. So each
site is also tested on its own, along the move that its edit makes there. Rounding errors spread
over all directions, and little of them lies along that one.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import BatchFeature

from credmech.engine.placing.everywhere import image_inputs
from credmech.errors import CredmechError
from credmech.exporting.affine import AffineMap, Rows
from credmech.exporting.folding import Fold
from credmech.model.core import Model
from credmech.model.hooks.torch_hooks import first_tensor, on_input
from credmech.sites import Site

_TEXT = "In 1854, John Snow traced the cholera in Soho to one pump. Why did nobody believe him?"
_MISSED_SHARE = 0.25
"""How much of a token's move may be missing, beyond rounding."""
_LOGITS_FP32, _LOGITS_16_BIT = 1e-3, 0.5
"""As a share of the spread of a token's logits: at the worst token, and at the median one."""


def verify(
    model: Model,
    maps: Mapping[Site, AffineMap],
    folds: Sequence[Fold],
    state: Mapping[str, Tensor],
    folder: Path,
) -> None:
    """Raise unless the checkpoint in `folder` loads as `state`, and does what `maps` do."""
    saved = type(model.hf).from_pretrained(folder, device_map="cpu")
    loaded = saved.state_dict()
    for name in sorted(loaded.keys() | state.keys()):
        is_in_both = name in loaded and name in state
        if not is_in_both or not loaded[name].equal(state[name].to(loaded[name].dtype)):
            raise _mismatch(f"{name} does not load as it was written")
    text = {"input_ids": torch.tensor([model.tokenizer(_TEXT)["input_ids"]], device=model.device)}
    for inputs in [text, image_inputs(model)] if model.sees_images else [text]:
        _compare(model, saved, maps, folds, inputs)


def _compare(
    model: Model,
    saved: Any,
    maps: Mapping[Site, AffineMap],
    folds: Sequence[Fold],
    inputs: dict[str, Any],
) -> None:
    paths = {module: path for path, module in model.hf.named_modules()}
    modules = [fold.path or paths[model.anatomy.blocks[fold.site.layer]] for fold in folds]
    with ExitStack() as stack:
        given = _record_inputs(stack, model.hf, modules)  # First, and so before the edits.
        for site, affine in maps.items():
            model.anatomy.on_tokens(stack, site, partial(_edited, affine), [1])
        expected = model.anatomy.forward(inputs)[0]
    with ExitStack() as stack:
        given_saved = _record_inputs(stack, saved, modules)
        logits = saved(**BatchFeature(inputs).to("cpu"), use_cache=False, return_dict=True).logits
    for fold, path in zip(folds, modules, strict=True):
        module = model.hf.get_submodule(path) if fold.path else nn.Identity()
        if fold.path:
            actual = fold.scale * first_tensor(saved.get_submodule(path)(given[path].cpu())).float()
        else:
            actual = given_saved[path].float()
        edited = _output(module, fold, given[path])
        for lacking in _without_each_map(fold):
            unedited = _output(module, lacking, given[path])
            if not _makes_move(actual, edited, unedited, model.anatomy.precision.eps):
                raise _mismatch(f"it does not make the edit at {fold.site}")
    _compare_logits(logits[0].float(), expected[0].float().cpu(), model.in_low_precision)


def _record_inputs(stack: ExitStack, hf: nn.Module, paths: Sequence[str]) -> dict[str, Tensor]:
    inputs = {}

    def keep(path: str, value: Tensor) -> Tensor:
        inputs[path] = value.clone()
        return value

    for path in paths:
        on_input(stack, hf.get_submodule(path), partial(keep, path))
    return inputs


def _edited(affine: AffineMap, value: Tensor) -> Tensor:
    return affine(value).to(value.dtype)


def _output(module: nn.Module, fold: Fold, given: Tensor) -> Rows:
    """What a module of the original model adds to the stream, under a fold's maps."""
    output = first_tensor(module(_edited(fold.before, given) if fold.before else given))
    output = fold.scale * output.to("cpu", torch.float32)
    return fold.after(output) if fold.after else output


def _without_each_map(fold: Fold) -> Iterator[Fold]:
    if fold.before:
        yield replace(fold, before=None)
    if fold.after:
        yield replace(fold, after=None)
        for index in range(1, len(fold.after.steps)):
            yield replace(fold, after=replace(fold.after, steps=fold.after.steps[:index]))


def _makes_move(actual: Rows, edited: Rows, unedited: Rows, eps: float) -> bool:
    """Whether at each token, `actual` has come from `unedited` to `edited` along that line.

    An error of eps in each entry has about the size `rounding` along the line. Other errors are
    taken to be as large along it as along an axis across it. Both are allowed several times over.
    """
    move, error = edited - unedited, actual - edited
    unit = functional.normalize(move, dim=-1)
    along = (error * unit).sum(-1)
    per_axis = move.shape[-1] ** -0.5
    size = torch.maximum(edited.abs(), unedited.abs())
    rounding = 4 * max(eps, 1e-5) * ((unit * size).norm(dim=-1) + per_axis * size.norm(dim=-1))
    noise = 6 * per_axis * (error - along[..., None] * unit).norm(dim=-1)
    return bool((along.abs() <= _MISSED_SHARE * move.norm(dim=-1) + rounding + noise).all())


def _compare_logits(logits: Rows, expected: Rows, in_low_precision: bool) -> None:
    errors = (logits - expected).std(-1) / expected.std(-1).clamp(min=1e-6)
    error, limit = (
        (errors.median(), _LOGITS_16_BIT) if in_low_precision else (errors.max(), _LOGITS_FP32)
    )
    if not error <= limit:
        raise _mismatch(f"its logits are off by {error:.2g} of their spread, of {limit} allowed")


def _mismatch(finding: str) -> CredmechError:
    return CredmechError(
        f"The checkpoint differs from the edited model, and was not kept: {finding}. Keep the "
        "edits with cm.save_edits, and serve them with cm.load_edits and cm.generate."
    )
