"""Pretend GPUs: CPU tensors that report a device, and obey torch's rules for it.

    with pretend.cuda(capability=7):
        model = cm.load(checkpoint("olmo2"), dtype="bfloat16")
    with pretend.cuda(count=2):
        model = cm.load(checkpoint("olmo2"), device_map=pretend.halves(shared("olmo2")))

This tests where our code puts tensors and what it asks of a device. The arithmetic is the CPU's, no
memory is counted, and a device's autocast changes nothing. The rules hold in the block, on the
thread that entered it, and not for the steps inside a backward pass.
"""

import os
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import modeling_utils
from transformers.utils import import_utils

CPU = torch.device("cpu")
GPUS = ("cuda", "mps")

# These take only a shape or values from their second tensor, wherever it lies.
_ACROSS_DEVICES = {"copy_", "expand_as", "view_as", "reshape_as", "new_tensor", "__set__"}
_ACROSS_DEVICES |= {"_has_compatible_shallow_copy_type"}
_NO_TENSOR_RESULT = {"size", "dim", "numel", "__len__", "stride", "data_ptr", "untyped_storage"}
# Elsewhere a CPU tensor with no axes counts as a number.
_NO_CPU_SCALARS = {"stack", "equal"}
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
_PRODUCTS = {"mm", "bmm", "mv", "addmm", "matmul", "__matmul__", "linear"}
# Of torch 2.9, 2.10 and 2.14, the first whose `native_functions.yaml` has an MPS kernel. Many more
# operations lack one; these are the ones that this field uses.
_ON_MPS_FROM = {"embedding_bag": "2.10"}
_ON_MPS_FROM |= dict.fromkeys(["svd", "linalg_svd", "linalg_eigh", "linalg_qr"], "2.14")
_ON_MPS_FROM |= dict.fromkeys(["linalg_lstsq", "index_reduce", "index_reduce_"], "2.14")
_NOT_ON_MPS = {"linalg_eig", "linalg_eigvals", "mode", "take", "put_", "logspace"}


@contextmanager
def cuda(capability=8, count=1, memory=80 * 2**30):
    """A machine with `count` NVIDIA GPUs, each with `memory` bytes, all of them free."""
    properties = SimpleNamespace(name="Pretend GPU", major=capability, minor=0, total_memory=memory)
    answers = _returning(
        is_available=True,
        device_count=count,
        current_device=0,
        get_device_name=properties.name,
        get_device_properties=properties,
        get_device_capability=(capability, 0),
        mem_get_info=(memory, memory),
        memory_allocated=0,
        memory_reserved=0,
        is_current_stream_capturing=False,
        init=None,
        set_device=None,
        synchronize=None,
        empty_cache=None,
    )
    answers["is_bf16_supported"] = lambda including_emulation=True: (
        including_emulation or capability >= 8
    )
    with mock.patch.multiple(torch.cuda, **answers), _machine(_Rules("cuda", count, capability)):
        yield


@contextmanager
def mps(memory=16 * 2**30):
    """A Mac whose GPU may use `memory` bytes."""
    answers = _returning(
        is_available=True,
        device_count=1,
        recommended_max_memory=memory,
        current_allocated_memory=0,
        driver_allocated_memory=0,
        synchronize=None,
        empty_cache=None,
    )
    backend = _returning(is_available=True, is_built=True, is_macos_or_newer=True)
    with (
        mock.patch.multiple(torch.mps, **answers),
        mock.patch.multiple(torch.backends.mps, **backend),
        mock.patch.multiple(torch.cuda, **_returning(is_available=False, device_count=0)),
        _machine(_Rules("mps")),
    ):
        yield


def halves(model):
    """A `device_map` for this model's checkpoint: the later blocks and what follows on GPU 1."""
    hf, blocks = model.hf, model.anatomy.blocks
    path = next(name for name, module in hf.named_modules() if module is blocks)
    places, parent = {}, ""
    for step in path.split("."):
        module = hf.get_submodule(parent.rstrip("."))
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        places |= {parent + name: 0 for name, _ in [*module.named_children(), *own] if name != step}
        parent += step + "."
    places |= {f"{path}.{n}": int(n >= len(blocks) // 2) for n in range(len(blocks))}
    tied = model.anatomy.head.weight is hf.get_input_embeddings().weight
    for name, module in hf.named_modules():
        is_final_norm = name.rpartition(".")[0] == path.rpartition(".")[0] and name.endswith(
            (".norm", ".ln_f", ".final_layer_norm")
        )
        if is_final_norm or (module is model.anatomy.head and not tied):
            places[name] = 1
    return places


@contextmanager
def _machine(rules):
    """What both kinds of machine share: the rules, the random state, and a way to load weights."""
    safe_open = modeling_utils.safe_open

    def open_on_cpu(file, **options):
        return safe_open(file, **options | {"device": "cpu"})

    random_state = {
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    }
    stream = mock.Mock(is_capturing=lambda: False)  # Adam asks.
    accelerator = _returning(current_accelerator=torch.device(rules.kind), current_stream=stream)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(getattr(torch, rules.kind), **random_state))
        stack.enter_context(mock.patch.multiple(torch.accelerator, **accelerator))
        stack.enter_context(mock.patch.object(modeling_utils, "safe_open", open_on_cpu))
        # Otherwise transformers moves weights on other threads, where the rules do not reach.
        stack.enter_context(mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"))
        _forget_hardware()
        stack.callback(_forget_hardware)
        stack.enter_context(rules)
        yield


def _forget_hardware():
    for name, function in vars(import_utils).items():
        if hasattr(function, "cache_clear") and any(w in name for w in (*GPUS, "bf16", "tf32")):
            function.cache_clear()


def _returning(**values):
    return {name: lambda *_, value=value, **__: value for name, value in values.items()}


class _Rules(TorchFunctionMode):
    """A tensor's device is a mark on its storage, so views and parameters share it."""

    def __init__(self, kind, count=1, capability=None):
        super().__init__()
        self.kind, self.count, self.capability = kind, count, capability

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__":
            return self._attribute(function, args[0])
        if name in _NO_TENSOR_RESULT or name in ("device", "_parse_to"):
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, *args, **kwargs)
        if name == "register_hook":
            return function(args[0], partial(self._in_backward, args[1], _device(args[0])))
        if function is torch.autograd.grad:
            if not _tensors([args[1]]):  # Edges of the graph, which name no device.
                return function(*args, **kwargs)
            found = zip(function(*args, **kwargs), _tensors([args[1]]), strict=True)
            return tuple(g if g is None else self._copy(g, _device(x)) for g, x in found)
        if name in ("numpy", "__array__") and _device(args[0]) != CPU and not kwargs.get("force"):
            raise TypeError(f"can't convert {_device(args[0])} device type tensor to numpy.")
        if name == "pin_memory":
            _require_pinnable(_device(args[0]))
            return args[0].clone()

        inputs = _tensors([*args, *kwargs.values()])
        device = _device_of_result(name, args, inputs)
        if kwargs.get("device") is not None:
            device = self._named(kwargs["device"])
            kwargs = kwargs | {"device": CPU if device.type in GPUS else device}
        if kwargs.get("pin_memory"):
            _require_pinnable(device)
            kwargs = kwargs | {"pin_memory": False}
        if device.type in GPUS:
            self._require_kernel(name, device, args, kwargs)
            function = _as_on_gpu(name, function, kwargs)
        result = function(*args, **kwargs)
        if name in ("as_tensor", "asarray") and _device(result) != device:
            return self._copy(result, device)
        if device.type in GPUS and name not in _ACROSS_DEVICES - {"new_tensor"}:
            for tensor in _tensors([result]):
                _mark(tensor, device)
        return result

    def _attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        if name == "device":
            return _device(tensor)
        if name in ("is_cpu", "is_cuda", "is_mps"):
            return _device(tensor).type == name.removeprefix("is_")
        value = getter(tensor)
        return _mark(value, _device(tensor)) if name == "grad" and value is not None else value

    def _move(self, name, tensor, *args, device=None, dtype=None, copy=False, **kwargs):
        here = _device(tensor)
        device = name if name in ("cpu", "cuda") and device is None else device
        for arg in args:
            if isinstance(arg, Tensor):
                device, dtype = _device(arg), arg.dtype
            elif isinstance(arg, torch.dtype):
                dtype = arg
            elif isinstance(arg, str | torch.device) or type(arg) is int:
                device = arg
        there = here if device is None else self._named(device)
        if here.type == "mps":
            _require_mps_dtype(dtype)
        real = CPU if there.type in GPUS else there
        moved = tensor.to(real, dtype or tensor.dtype, copy=copy or there != here, **kwargs)
        return _mark(moved, there)

    def _named(self, device):
        device = torch.device(self.kind, device) if type(device) is int else torch.device(device)
        if device.type not in GPUS:
            return torch.device(device.type)
        if device.type != self.kind or (device.index or 0) >= self.count:
            raise RuntimeError(f"invalid device ordinal: this machine has no {device}")
        return torch.device(device.type, device.index or 0)

    def _copy(self, tensor, device):
        return _mark(tensor.clone(), device)

    def _in_backward(self, hook, device, gradient):
        gradient = self._copy(gradient, device)
        with self:
            return hook(gradient)

    def _require_kernel(self, name, device, args, kwargs):
        if kwargs.get("generator") is not None:
            raise RuntimeError(
                f"Expected a '{device.type}' device type for generator but found 'cpu'"
            )
        if device.type == "mps":
            if not _has_mps_kernel(name, args, kwargs):
                raise NotImplementedError(f"{name} is not implemented for the MPS device.")
        elif kwargs.get("out_dtype") and args[0].dtype == torch.bfloat16 and self.capability < 8:
            raise RuntimeError(
                "gemm input type at::BFloat16 and output type float is only supported for CUDA "
                "devices with compute capability 8.0 or higher"
            )
        elif name in _PRODUCTS and not args[0].is_floating_point():
            raise NotImplementedError(f'"{name}_cuda" not implemented for {args[0].dtype}')


def _device_of_result(name, args, inputs):
    """Where an operation runs, or torch's error if its tensors may not meet."""
    if not inputs or (name in ("tensor", "as_tensor") and not isinstance(args[0], Tensor)):
        return CPU
    first = _device(inputs[0])
    if len(inputs) == 1 or name in _ACROSS_DEVICES or name == "backward":
        return first
    if name in _INDEXING:
        _require_indexable(first, *args[1:3])
        return first
    devices = {_device(t) for t in inputs if t.ndim or name in _NO_CPU_SCALARS or _device(t) != CPU}
    if name.endswith("_") and not name.endswith("__") and isinstance(args[0], Tensor):
        devices.add(first)
    if len(devices) > 1:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {name} found "
            + " and ".join(sorted(map(str, devices)))
        )
    return devices.pop() if devices else CPU


def _require_indexable(device, index, value=None):
    """Indices may lie on the CPU. So may a value that is a number, or that goes into a slice."""
    parts = index if isinstance(index, tuple) else (index,)
    indices = [t for t in _tensors(parts) if t.ndim]
    if any(_device(t) not in (CPU, device) for t in indices):
        raise RuntimeError(
            f"indices should be either on cpu or on the indexed tensor's device ({device})"
        )
    scattered = indices or any(isinstance(p, list) or getattr(p, "ndim", 0) for p in parts)
    if scattered and isinstance(value, Tensor) and value.ndim and _device(value) != device:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but index_put found {device} and "
            f"{_device(value)}"
        )


def _require_pinnable(device):
    if device != CPU:
        raise RuntimeError(f"cannot pin a tensor on {device}: only dense CPU tensors can be pinned")


def _require_mps_dtype(dtype):
    if dtype in (torch.float64, torch.complex128):
        raise TypeError(
            "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support "
            "float64. Please use float32 instead."
        )


def _has_mps_kernel(name, args, kwargs):
    if name.startswith("scatter_reduce") and args[0].dtype == torch.int64:
        # torch 2.9 lists these two as missing, in `testing/_internal/common_mps.py`.
        return (args[4] if len(args) > 4 else kwargs["reduce"]) not in ("amin", "amax")
    if name in _ON_MPS_FROM:
        return torch.__version__ >= _ON_MPS_FROM[name]
    return name not in _NOT_ON_MPS and not kwargs.get("out_dtype")


def _as_on_gpu(name, function, kwargs):
    """Stand in for the kernels that only a GPU has."""
    if name == "mm" and kwargs.get("out_dtype"):
        return lambda a, b, out_dtype: a.to(out_dtype) @ b.to(out_dtype)
    if name == "histc":
        return lambda x, *args, **options: function(x.float(), *args, **options).to(x.dtype)
    return function


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found


def _storage(tensor):
    """Under `vmap`, with which transformers builds some masks, a tensor wraps the one with data."""
    return torch.func.debug_unwrap(tensor).untyped_storage()


def _device(tensor):
    if tensor.layout != torch.strided:  # It has no storage, and only the CPU's code makes one.
        return tensor.device
    return getattr(_storage(tensor), "pretend_device", None) or tensor.device


def _mark(tensor, device):
    if device.type == "mps":
        _require_mps_dtype(tensor.dtype)
    if device.type in GPUS:
        _storage(tensor).pretend_device = device
    return tensor
