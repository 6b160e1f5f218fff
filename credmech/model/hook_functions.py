"""Hook functions as TransformerLens has them: `fn(tensor, hook)` on whole sequences."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from credmech.errors import CredmechError
from credmech.model.hooks.torch_hooks import on_call
from credmech.model.sites.anatomy import Anatomy
from credmech.sites import VISION, Site

NamesFilter = str | Sequence[str] | Callable[[str], bool] | None
Hooks = Iterable[tuple[str | Callable[[str], bool], Callable[..., Any]]]


def select(anatomy: Anatomy, names: NamesFilter) -> list[str]:
    """The site names that a filter picks. Picking none is an error.

    A function is shown the names that begin with `vision.` only if it picks none of the others,
    so that one written for a language model never reaches the image encoder.
    """
    if names is None:
        selected = anatomy.names()
        if not anatomy.is_bridge:  # A bridge has its own settings for its large activations.
            selected = [name for name in selected if Site.parse(name).spec.cached_by_default]
    elif callable(names):
        selected = list(filter(names, anatomy.names())) or list(filter(names, anatomy.names(True)))
    else:
        selected = [str(names)] if isinstance(names, str | Site) else list(dict.fromkeys(names))
    if not selected:
        raise CredmechError("The name filter matches no site, so its hook would never fire.")
    return selected


@contextmanager
def attached(anatomy: Anatomy, fwd_hooks: Hooks, bwd_hooks: Hooks) -> Iterator[None]:
    """Attach hook functions for the length of a `with` block, for this thread's passes only.

    If the model ran and a hook never fired, the end of the block raises an error.
    """
    thread = threading.current_thread()
    fired: set[str] = set()
    callers: set[threading.Thread] = set()
    points: dict[str, Any] = {}

    def change(name: str, function: Any, apply: Any, value: Tensor) -> Tensor:
        if threading.current_thread() is not thread:
            return value
        fired.add(name)
        return apply(function, points[name], value)

    stack, scopes = ExitStack(), anatomy.model_lock.hook_scopes
    scopes.depth += 1
    was_in_encoder = scopes.in_encoder
    try:
        with anatomy.locked():
            batch = watch_batch(stack, anatomy)
            on_call(stack, anatomy.blocks[0], lambda *_: callers.add(threading.current_thread()))
            for hooks, apply in ((fwd_hooks, _forward), (bwd_hooks, _backward)):
                for names, function in hooks:
                    for name in select(anatomy, names):
                        anatomy.attach(stack, name, partial(change, name, function, apply), batch)
                        points.setdefault(name, _hook_point(name))
                        scopes.in_encoder |= name.startswith(f"{VISION}blocks.")
        yield
    finally:
        scopes.depth -= 1
        scopes.in_encoder = was_in_encoder
        with anatomy.model_lock.lock:
            stack.close()
    if thread in callers and (unfired := [name for name in points if name not in fired]):
        raise CredmechError(
            f"The hook at {unfired[0]} never fired: the model does not run it here."
        )


def watch_batch(stack: ExitStack, anatomy: Anatomy) -> list[int]:
    """Return a one-item list that always holds the batch size of the running pass."""
    batch = [1]

    def note_size(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        inputs = [*args, kwargs.get("input_ids"), kwargs.get("inputs_embeds")]
        batch[0] = next((len(value) for value in inputs if isinstance(value, Tensor)), 1)

    on_call(stack, anatomy.decoder, note_size)
    return batch


def _hook_point(name: str) -> Any:
    from transformer_lens.hook_points import HookPoint

    point = HookPoint()
    point.name = name
    return point


def _forward(function: Callable[..., Any], point: Any, value: Tensor) -> Tensor:
    # On a copy, a change in place cannot reach a tensor that an earlier site or autograd holds.
    copy = value.clone()
    return _checked(function(copy, hook=point), copy, point.name)


def _backward(function: Callable[..., Any], point: Any, value: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        raise CredmechError(f"The backward hook at {point.name} cannot fire: gradients are off.")

    def hook(gradient: Tensor) -> Tensor:
        copy = gradient.clone()
        result = function(copy, hook=point)
        return _checked(result[0] if isinstance(result, tuple) else result, copy, point.name)

    tracked = track(value)
    tracked.register_hook(hook)
    return tracked.clone()


def track(value: Tensor) -> Tensor:
    """A copy that has a gradient of its own, even in a model whose weights are frozen."""
    return value.clone() if value.requires_grad else value.detach().clone().requires_grad_()


def _checked(result: Any, activation: Tensor, name: str) -> Tensor:
    if result is None:
        return activation
    if not isinstance(result, Tensor) or result.shape != activation.shape:
        returned = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise CredmechError(
            f"The hook at {name} was given {list(activation.shape)} and returned {returned}."
        )
    return result.to(activation)
