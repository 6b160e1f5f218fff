"""Find the user's own code on a model: hooks, replaced methods, and classes from elsewhere.

Nothing can tell what such code does to a piece of a sequence, or whether it does the same twice.
A layer that quantises each token by the others in its pass is reported too: no shortcut is exact.
"""

import inspect
import sys
from collections.abc import Iterator, Set
from functools import partial
from operator import itemgetter
from types import FunctionType
from typing import Any

from torch import nn
from torch.nn import functional
from torch.nn.modules import module as torch_module

from credmech.model.hooks.quantized import QUANTIZERS, Scale, activation_scale, hub_kernel_packages
from credmech.model.hooks.walk import all_modules, paths_in

CHECKPOINT_PACKAGES = frozenset({"transformers", "transformers_modules"})
"""Where a checkpoint's own modules come from. The second holds its remote code."""

KNOWN = CHECKPOINT_PACKAGES | {"torch", "peft", "bitsandbytes", "accelerate", "credmech"}
SCALED_BY_PASS = "activations quantised over the whole pass"
_LIBRARIES = KNOWN | QUANTIZERS | sys.stdlib_module_names
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_hook_tables = itemgetter(*_HOOK_TABLES)
_CODE = (FunctionType, partial, staticmethod)
# The last is a mark that transformers sets in the first pass.
_BASE_ATTRIBUTES = frozenset([*vars(nn.Module()), "_output_capturing_hooks_installed"])


def opaque_modules(root: nn.Module, known: Set[str] | None = None) -> dict[nn.Module, str]:
    """Map each module that runs code from outside the `known` packages to a description of it.

    By default those are `KNOWN`, the quantisers and the Hub's kernels.
    """
    known = known or KNOWN | QUANTIZERS | hub_kernel_packages()
    by_class: dict[type, str | None] = {}
    found = {}
    for module in all_modules(root):
        module_class = type(module)
        if module_class not in by_class:
            by_class[module_class] = _foreign_class(module_class, known)
        if description := by_class[module_class] or next(_foreign_attributes(module, known), None):
            found[module] = description
    paths = paths_in(root) if found else {}
    opaque = {m: f"{found[m]} at {path or 'the root'}" for m, path in paths.items() if m in found}
    model_classes = {base for cls in by_class for base in cls.__mro__ if _is_modelling(base)}
    namespaces = {sys.modules.get(cls.__module__) for cls in model_classes} | model_classes
    global_tables = (getattr(torch_module, f"_global{table}") for table in _HOOK_TABLES)
    if not all(_is_known_hook(hook, known) for table in global_tables for hook in table.values()):
        opaque[root] = "a hook on all modules"
    for namespace in (functional, *filter(None, namespaces)):
        if name := _patched_function(namespace):
            opaque[root] = f"a replaced {namespace.__name__}.{name}"
    return opaque


def comes_from(code: Any, known: Set[str] = KNOWN) -> bool:
    """Whether a callable is defined in the `known` packages. `functools.wraps` is seen through."""
    if isinstance(code, partial):
        return comes_from(code.func, known)
    if inspect.ismethod(code):
        return comes_from(code.__func__, known)
    if not inspect.isfunction(code):
        return _is_in(type(code).__module__, known)
    name = code.__globals__.get("__name__", "")
    inner = getattr(code, "__wrapped__", None)
    if inner is None:
        return _is_in(name, known)
    is_library = _is_in(name, known) or _is_in(name, sys.stdlib_module_names)
    return is_library and comes_from(inner, known)


def is_checkpoint_module(module: nn.Module) -> bool:
    """Whether a module is of one of the checkpoint's classes, or of a subclass."""
    return any(_is_in(kind.__module__, CHECKPOINT_PACKAGES) for kind in type(module).__mro__)


def has_replaced_forward(module: nn.Module) -> bool:
    """Whether the user, a quantiser or a kernel has given this one module another `forward`."""
    return "forward" in vars(module) and not comes_from(vars(module)["forward"])


def extra_attributes(module: nn.Module) -> dict[str, Any]:
    """What a module holds beside its weights, children, hooks and mode."""
    return {name: value for name, value in vars(module).items() if name not in _BASE_ATTRIBUTES}


def _foreign_class(kind: Any, known: Set[str]) -> str | None:
    if not _is_in(kind.__module__, known):
        return f"the class {kind.__name__}"
    return None if comes_from(kind.forward, known) else f"a replaced {kind.__name__}.forward"


def _is_modelling(kind: type) -> bool:
    return kind.__module__.startswith(("transformers.models.", "transformers_modules."))


def _patched_function(namespace: Any) -> str | None:
    """The name of a function in a class or Python module that the user has put there.

    Installed packages may supply these, as they do kernels. `forward` is checked elsewhere.
    """
    members = [member for member in vars(namespace).items() if isinstance(member[1], _CODE)]
    patched = (name for name, member in members if name != "forward" and _is_user_code(member))
    return next(patched, None)


def _is_user_code(code: Any) -> bool:
    if isinstance(code, partial | staticmethod):
        return _is_user_code(code.func if isinstance(code, partial) else code.__func__)
    if not inspect.isfunction(code):
        return False
    package, file = (code.__globals__.get(key) or "" for key in ("__name__", "__file__"))
    is_library = _is_in(package, _LIBRARIES) or "-packages" in file
    return not is_library or _is_user_code(getattr(code, "__wrapped__", None))


def _foreign_attributes(module: nn.Module, known: Set[str]) -> Iterator[str]:
    attributes = vars(module)
    for hooks in filter(None, _hook_tables(attributes)):
        if not all(_is_known_hook(hook, known) for hook in hooks.values()):
            yield "a hook"
    code = [item for item in attributes.items() if callable(item[1]) or item[0] == "_hf_hook"]
    for name, value in code:
        if name == "extra_repr":  # torchao replaces it, and no pass runs it.
            continue
        # accelerate puts its own `forward` on a module, which calls the other two.
        shadows = callable(value) and (name == "_old_forward" or hasattr(type(module), name))
        is_foreign = (shadows or name == "_hf_hook") and not comes_from(value, known)
        if is_foreign or _is_user_code(value):
            yield f"a replaced {name}"
    if activation_scale(module) is Scale.PASS:  # Last, so that it never hides a user's code.
        yield SCALED_BY_PASS


def _is_known_hook(hook: Any, known: Set[str]) -> bool:
    """Whether a hook is library code. TransformerLens's are not: they wrap a user's function."""
    return comes_from(hook, known - {"transformer_lens"})


def _is_in(module_name: str, packages: Set[str]) -> bool:
    """Whether a Python module is one of these packages or subpackages, or lies in one."""
    if module_name.partition(".")[0] in packages:
        return True
    while module_name and module_name not in packages:
        module_name = module_name.rpartition(".")[0]
    return bool(module_name)
