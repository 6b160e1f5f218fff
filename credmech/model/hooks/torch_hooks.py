"""Temporary changes to a torch model. Each is undone when its `ExitStack` closes."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from credmech.model.hooks.opaque import CHECKPOINT_PACKAGES, comes_from
from credmech.model.hooks.walk import all_modules

Change = Callable[[Tensor], Tensor]


class Stop(BaseException):
    """Raised in a hook to end a forward pass early."""


def stop(value: Tensor) -> Tensor:
    """A change that ends the pass."""
    raise Stop


class Mark:
    """A no-op pre-hook that stores state on a module, so that `unhooked` hides that state too."""

    def __call__(self, *_: Any) -> None:
        return None


Marked = TypeVar("Marked", bound=Mark)


def marks_on(module: nn.Module, kind: type[Marked]) -> list[Marked]:
    """A module's marks of one class, in the order in which they were put on."""
    return [hook for hook in module._forward_pre_hooks.values() if isinstance(hook, kind)]


def first_tensor(output: Any) -> Any:
    """A module's main output, whether it returns that bare or first in a tuple."""
    return output[0] if isinstance(output, tuple | list) and output else output


def first_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A module's main input, whether it was passed by position or by name."""
    return args[0] if args else kwargs.get("hidden_states", next(iter(kwargs.values()), None))


def in_place(change: Change) -> Change:
    """Write a change into the given tensor, for a block that also holds it as its residual."""

    def write(value: Tensor) -> Tensor:
        copy = value.clone()
        changed = change(copy)
        return value if changed is copy else value.copy_(changed)

    return write


def on_output(stack: ExitStack, module: nn.Module, change: Change, *, first: bool = False) -> None:
    """Pass a module's main output through `change`, after its other hooks or `first`."""

    def hook(module: nn.Module, args: Any, output: Any) -> Any:
        changed = change(first_tensor(output))
        if not isinstance(output, tuple | list):
            return changed
        return getattr(output, "_make", type(output))((changed, *output[1:]))

    stack.enter_context(module.register_forward_hook(hook, prepend=first))


def recorders_last(stack: ExitStack, module: nn.Module) -> None:
    """Run transformers' output recorders after our hooks, so that they record edited values.

    LLaVA takes an image's features from the encoder's recorded `hidden_states`.
    """
    hooks = module._forward_hooks
    order = list(hooks)

    def move(keys: list[int]) -> None:
        for key in keys:
            if key in hooks:
                hooks.move_to_end(key)  # type: ignore[attr-defined]

    stack.callback(move, order)
    move([key for key in order if comes_from(hooks[key], CHECKPOINT_PACKAGES)])


def on_input(stack: ExitStack, module: nn.Module, change: Change, *, first: bool = False) -> None:
    """Pass a module's main input through `change`, after its other hooks or `first`."""

    def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        value = first_input(args, kwargs)
        if args:
            return (change(value), *args[1:]), kwargs
        return args, {key: change(v) if v is value else v for key, v in kwargs.items()}

    stack.enter_context(module.register_forward_pre_hook(hook, prepend=first, with_kwargs=True))


def on_call(stack: ExitStack, module: nn.Module, hook: Callable[..., Any]) -> None:
    """Call `hook(module, args, kwargs)` before a module runs."""
    stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))


def override(stack: ExitStack, owner: object, name: str, value: Any) -> None:
    """Set an attribute on one object until `stack` closes."""
    attributes = vars(owner)
    if name in attributes:
        stack.callback(attributes.__setitem__, name, attributes[name])
    else:
        stack.callback(attributes.pop, name, None)
    attributes[name] = value


@contextmanager
def evaluating(root: nn.Module) -> Iterator[None]:
    """Switch dropout off, and put each module back in its own mode afterwards."""
    training = [module for module in all_modules(root) if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def unhooked(root: nn.Module) -> Iterator[None]:
    """Run passes that no hook on the model sees."""
    modules = all_modules(root)
    with ExitStack() as stack:
        for table in ("_forward_hooks", "_forward_pre_hooks"):
            if getattr(torch_module, f"_global{table}"):
                override(stack, torch_module, f"_global{table}", OrderedDict())
            for module in modules:
                if getattr(module, table):
                    # transformers puts its recorders on once, in whichever pass needs them first.
                    added: OrderedDict[int, Any] = OrderedDict()
                    stack.callback(getattr(module, table).update, added)
                    override(stack, module, table, added)
        yield
