"""Find the user's own code on a model: hooks, replaced methods, and classes from elsewhere.

Nothing can tell what such code does to a piece of a sequence, or whether it does the same twice.
"""

import inspect
import sys
from collections.abc import Iterator, Set
from functools import partial
from typing import Any

from torch import nn
from torch.nn import functional
from torch.nn.modules import module as torch_module

OWN = frozenset({"transformers", "transformers_modules"})
"""Where a checkpoint's own modules come from. The second holds its remote code."""

KNOWN = OWN | {"torch", "peft", "bitsandbytes", "accelerate", "credmech"}
_LIBRARIES = KNOWN | sys.stdlib_module_names
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# The last is a mark that transformers sets in the first pass.
_OF_EVERY_MODULE = frozenset([*vars(nn.Module()), "_output_capturing_hooks_installed"])


def opaque_modules(root: nn.Module, known: Set[str] = KNOWN) -> dict[nn.Module, str]:
    """Each module that runs code from outside the `known` packages, with what that is."""
    by_class: dict[type, str | None] = {}
    found = {}
    for path, module in root.named_modules():
        kind = type(module)
        if kind not in by_class:
            by_class[kind] = _in_class(kind, known)
        if what := by_class[kind] or next(_on_module(module, known), None):
            found[module] = f"{what} at {path or 'the root'}"
    own_classes = {base for kind in by_class for base in kind.__mro__ if _is_modelling(base)}
    namespaces = {sys.modules.get(kind.__module__) for kind in own_classes} | own_classes
    everywhere = (getattr(torch_module, f"_global{table}") for table in _HOOK_TABLES)
    if not all(_is_known_hook(hook, known) for table in everywhere for hook in table.values()):
        found[root] = "a hook on all modules"
    for namespace in (functional, *filter(None, namespaces)):
        if name := _patched(namespace):
            found[root] = f"a replaced {namespace.__name__}.{name}"
    return found


def comes_from(code: Any, known: Set[str] = KNOWN) -> bool:
    """Whether a callable is from those packages, by its code: `functools.wraps` can lie."""
    if isinstance(code, partial):
        return comes_from(code.func, known)
    if inspect.ismethod(code):
        return comes_from(code.__func__, known)
    if not inspect.isfunction(code):
        return _package(type(code).__module__) in known
    package = _package(code.__globals__.get("__name__", ""))
    inner = getattr(code, "__wrapped__", None)
    if inner is None:
        return package in known
    return (package in known or package in sys.stdlib_module_names) and comes_from(inner, known)


def is_own(module: nn.Module) -> bool:
    """Whether a module is of one of the checkpoint's classes, or of a subclass."""
    return any(_package(kind.__module__) in OWN for kind in type(module).__mro__)


def has_replaced_forward(module: nn.Module) -> bool:
    """Whether the user has given this one module another `forward`."""
    return "forward" in vars(module) and not comes_from(vars(module)["forward"])


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """What a module holds beside its weights, children, hooks and mode."""
    return {name: value for name, value in vars(module).items() if name not in _OF_EVERY_MODULE}


def _in_class(kind: Any, known: Set[str]) -> str | None:
    if _package(kind.__module__) not in known:
        return f"the class {kind.__name__}"
    return None if comes_from(kind.forward, known) else f"a replaced {kind.__name__}.forward"


def _is_modelling(kind: type) -> bool:
    return kind.__module__.startswith(("transformers.models.", "transformers_modules."))


def _patched(namespace: Any) -> str | None:
    """The name of a function in a class or Python module that the user has put there.

    Any installed package may be behind these, as kernels and helpers are. `forward` has been seen.
    """
    members = vars(namespace).items()
    return next((name for name, each in members if name != "forward" and _is_users(each)), None)


def _is_users(code: Any) -> bool:
    if isinstance(code, partial | staticmethod):
        return _is_users(code.func if isinstance(code, partial) else code.__func__)
    if not inspect.isfunction(code):
        return False
    package, file = (code.__globals__.get(key) or "" for key in ("__name__", "__file__"))
    is_library = _package(package) in _LIBRARIES or "-packages" in file
    return not is_library or _is_users(getattr(code, "__wrapped__", None))


def _on_module(module: nn.Module, known: Set[str]) -> Iterator[str]:
    for hooks in (getattr(module, table) for table in _HOOK_TABLES):
        if hooks and not all(_is_known_hook(hook, known) for hook in hooks.values()):
            yield "a hook"
    for name, value in own_attributes(module).items():
        # accelerate puts its own `forward` on a module, which calls the other two.
        shadows = callable(value) and (name == "_old_forward" or hasattr(type(module), name))
        is_foreign = (shadows or name == "_hf_hook") and not comes_from(value, known)
        if is_foreign or _is_users(value):
            yield f"a replaced {name}"


def _is_known_hook(hook: Any, known: Set[str]) -> bool:
    """TransformerLens wraps a user's hook in a function of its own."""
    return comes_from(hook, known - {"transformer_lens"})


def _package(module_name: str) -> str:
    return module_name.partition(".")[0]
