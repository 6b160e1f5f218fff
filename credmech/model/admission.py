"""Refuse the models on which credmech would give wrong numbers."""

import inspect
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor, nn

from credmech.errors import CredmechError
from credmech.model.adapters import adapter_configs
from credmech.model.hooks.torch_hooks import on_output
from credmech.model.hooks.walk import all_modules, paths_in
from credmech.model.inputs.batch import BatchIds
from credmech.model.sharding import require_gatherable
from credmech.model.sites.anatomy import Anatomy
from credmech.model.survey import plain_settings
from credmech.model.text.encoding import PromptEncoder

_PROBE_TEXT = "The quick brown fox jumps over a lazy dog, and then it runs away."
_EARLY, _LATE = 4, 4
_VIRTUAL_TOKENS = "Its positions are not those of the prompt's tokens, so it cannot be used."
_last_checked: WeakKeyDictionary[Anatomy, object] = WeakKeyDictionary()


def require_usable(model: nn.Module) -> None:
    """Raise if the model is compiled, or has unsupported shards or adapters. It runs no pass."""
    _require_uncompiled(model)
    require_gatherable(model)
    _require_plain_adapters(model)


def _require_uncompiled(model: nn.Module) -> None:
    """Raise if any part runs under `torch.compile`, which skips hooks that are added later."""
    for module in all_modules(model):
        attributes = vars(module)
        forward = attributes.get("forward")
        is_traced = forward is not None and hasattr(forward, "_torchdynamo_orig_callable")
        if (
            "_orig_mod" in attributes["_modules"]
            or attributes.get("_compiled_call_impl") is not None
            or (is_traced and not getattr(forward, "_torchdynamo_disable", False))
        ):
            path = paths_in(model)[module]
            raise CredmechError(
                f"{f'The module {path}' if path else 'The model'} runs under torch.compile, where "
                "hooks do not fire. Use the model as it was before compiling."
            )


def _require_plain_adapters(hf: nn.Module) -> None:
    """Raise for adapters that add tokens, or whose effect depends on the whole sequence."""
    for name, config in adapter_configs(hf).items():
        kind = f"The adapter {name!r} ({type(config).__name__})"
        if config.is_prompt_learning or config.is_adaption_prompt:
            raise CredmechError(f"{kind} gives the model virtual tokens. {_VIRTUAL_TOKENS}")
        if getattr(config, "alora_invocation_tokens", None):
            raise CredmechError(
                f"{kind} is an activated LoRA: where it acts depends on the whole sequence, the "
                "answer included, so it cannot be used."
            )


def require_causal(anatomy: Anatomy, encoder: PromptEncoder) -> None:
    """Raise unless there are logits for each token, which no later token changes.

    It takes a few short passes, and again only once the config or an `is_causal` has changed.
    """
    flags = [vars(module).get("is_causal") for module in all_modules(anatomy.decoder)]
    settings = plain_settings([anatomy.core.config, flags.count(False)])
    if _last_checked.get(anatomy) != settings:
        _probe_causality(anatomy, encoder)
        _last_checked[anatomy] = settings
        with anatomy.locked():
            # Probe now, at load time, and not in the user's first call.
            _ = anatomy.mixers, anatomy.has_separate_logits


def require_token_loss(anatomy: Anatomy) -> None:
    """Raise for a prefix LM, in which each prompt token sees the token that it should predict."""
    if anatomy.is_prefix_lm:
        raise CredmechError(
            f"{type(anatomy.core).__name__} attends both ways within a prompt, so each token sees "
            "the next, and has no loss. Score an answer with LogProb."
        )


def _probe_causality(anatomy: Anatomy, encoder: PromptEncoder) -> None:
    tokens = encoder.tokenizer(_PROBE_TEXT, add_special_tokens=False)["input_ids"]
    ids = torch.tensor([tokens[: _EARLY + _LATE]], device=anatomy.device)
    other = ids.clone()
    other[0, _EARLY:] = torch.tensor(tokens[-(ids.shape[1] - _EARLY) :])
    inputs = {"attention_mask": torch.ones_like(ids)}
    parameters = inspect.signature(anatomy.core.forward).parameters
    has_types = {"pixel_values", "token_type_ids"} <= parameters.keys()
    if has_types:
        inputs["token_type_ids"] = torch.zeros_like(ids)
    with anatomy.locked(), anatomy.without_user_hooks():
        sees_later = _sees_later(anatomy, ids, other, inputs)
        anatomy.is_prefix_lm = sees_later and has_types
        if anatomy.is_prefix_lm:
            inputs["token_type_ids"][:, _EARLY:] = 1
            sees_later = _sees_later(anatomy, ids, other, inputs)
    if sees_later:
        raise CredmechError(
            f"{type(anatomy.hf).__name__} is not causal: its logits depend on later tokens, so "
            "they are no probabilities of the next token. Its attention is bidirectional, as in "
            "an encoder or with is_decoder=False."
        )


def _sees_later(anatomy: Anatomy, ids: BatchIds, other: BatchIds, inputs: dict[str, Any]) -> bool:
    """Whether early logits differ between two sequences that begin alike."""
    name = type(anatomy.hf).__name__
    try:
        first, second = (_logits(anatomy, sequence, inputs) for sequence in (ids, other))
    except (TypeError, ValueError) as error:
        raise CredmechError(
            f"{name} cannot be used: its sites and shortcuts are found on text alone, which it "
            f"does not take ({error})."
        ) from error
    if len(first) != ids.shape[1]:
        raise CredmechError(
            f"{name} gives logits at {len(first)} positions for {ids.shape[1]} tokens, as with "
            f"virtual tokens. {_VIRTUAL_TOKENS}"
        )
    change = (first - second).nan_to_num(0, 0, 0).norm(dim=-1)
    if not change[:_EARLY].any():
        return False
    # Rounding can depend on later tokens, as where experts batch them. A gradient cannot.
    try:
        return _has_gradient_from_later(anatomy, ids, inputs)
    except RuntimeError:  # Some kernels and weights take no gradient.
        rounding = 20 * anatomy.precision.eps * change[_EARLY:].max()
        return bool(change[:_EARLY].max() > rounding)


def _logits(
    anatomy: Anatomy, ids: BatchIds, inputs: dict[str, Any]
) -> Float[Tensor, "position vocab"]:
    return anatomy.forward({"input_ids": ids, **inputs})[0][0].float()


def _has_gradient_from_later(anatomy: Anatomy, ids: BatchIds, inputs: dict[str, Any]) -> bool:
    scale = torch.ones(ids.shape[1], requires_grad=True)

    def scaled(embeddings: Tensor) -> Tensor:  # XLNet's have their positions first.
        return embeddings * scale.to(embeddings).reshape(*embeddings.shape[:-1], 1)

    with ExitStack() as stack, torch.enable_grad():
        on_output(stack, anatomy.hf.get_input_embeddings(), scaled)
        early = _logits(anatomy, ids, inputs)[:_EARLY]
        (gradient,) = torch.autograd.grad(early.amax(-1).sum(), scale)
    return bool(gradient[_EARLY:].norm() > 1e-6 * gradient[:_EARLY].norm())
