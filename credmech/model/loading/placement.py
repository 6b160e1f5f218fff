"""Choose the devices and the dtype that a model is loaded in, or say why it cannot fit."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from transformers.distributed import DistributedConfig
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer

from credmech.errors import CredmechError
from credmech.model.devices import memory_of, require_cuda
from credmech.model.loading.weight_sizes import WeightSizes, gigabytes
from credmech.store.processes import own_gpus

_FP32_SHARE = 0.5
"""The share of one GPU that weights may take, to be loaded in fp32 by default."""
_HEADROOM = 1.15
"""The memory that a model needs to run, as a multiple of its weights' size."""
_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
_DTYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


@dataclass(frozen=True)
class Placement:
    """Where a model goes. `options` are those for `from_pretrained`.

    `bytes` is what its weights take in `dtype`, or the most that they may if they are quantised.
    """

    sizes: WeightSizes
    dtype: torch.dtype
    bytes: int
    devices: list[torch.device]
    options: dict[str, Any]

    def too_large(self, name: str) -> CredmechError:
        """The error that gives the model's size and the ways to make it fit."""
        sizes, first = self.sizes, self.devices[0]
        free = _free_memory(self.devices)
        ways = {}
        if self.dtype.itemsize > 2:
            ways['dtype="bfloat16" (--dtype bfloat16)'] = sizes.bytes(torch.bfloat16)
        if "quantization_config" not in self.options and sizes.quantization is None:
            in_4bit = sizes.bytes(torch.bfloat16, sizes.linear)
            ways["load_in_4bit=True (--load-in-4bit) with bfloat16"] = in_4bit
        options = [
            f"{way} takes {gigabytes(size)}{', still too much' if size > free else ''}"
            for way, size in ways.items()
        ]
        if first.type == "cuda" and self.bytes <= free + memory_of(torch.device("cpu")).free:
            options.append('device_map="auto" (--device-map auto) keeps the rest in RAM, slowly')
        options.append("a smaller model, or a machine with more memory")
        room = (
            "of memory" if first.type == "cpu" else f"free on {', '.join(map(str, self.devices))}"
        )
        return CredmechError(
            f"{name} does not fit: its {sizes.total / 1e9:.3g}B parameters take "
            f"{gigabytes(self.bytes)} in {str(self.dtype).removeprefix('torch.')}, and there is "
            f"{gigabytes(free)} {room}. Options: {'; '.join(options)}."
        )


def place(name: str, sizes: WeightSizes, kwargs: Mapping[str, Any], in_4bit: bool) -> Placement:
    """Fill in the device, dtype and quantisation that the user left open in `kwargs`."""
    device_map = kwargs.get("device_map")
    devices = _devices(device_map)
    chosen = _dtype(kwargs.get("torch_dtype") or kwargs.get("dtype"))
    if flash := _flash_kernel(kwargs.get("attn_implementation") or sizes.attention):
        chosen = _flash_dtype(flash, chosen, sizes)
    chosen = chosen or _default_dtype(sizes, devices[0], in_4bit or "quantization_config" in kwargs)
    dtype = chosen if isinstance(chosen, torch.dtype) else sizes.dtype
    options = {key: value for key, value in kwargs.items() if key != "torch_dtype"}
    options["dtype"], size = chosen, sizes.bytes(dtype)
    size_is_known = not (
        sizes.quantization or "quantization_config" in kwargs or isinstance(chosen, dict)
    )
    if in_4bit:
        dtype = options["dtype"] = torch.bfloat16 if chosen == "auto" else dtype
        options["quantization_config"], size = _nf4(dtype), sizes.bytes(dtype, sizes.linear)
    elif sizes.quantization == "mxfp4":
        size, size_is_known = _mxfp4_bytes(name, sizes, dtype, devices[0], kwargs), True
    if _is_distributed(kwargs):  # transformers gives each process its device.
        return Placement(sizes, dtype, size, devices, options)
    if device_map is None:
        roomy = (device for device in devices if memory_of(device).free >= size * _HEADROOM)
        devices = [single] if (single := next(roomy, None)) else devices
        options["device_map"] = "auto" if devices[1:] else str(devices[0])
    if options["device_map"] == "auto" and len(own_gpus()) < torch.cuda.device_count():
        room = {gpu: memory_of(torch.device("cuda", gpu)).free * 9 // 10 for gpu in own_gpus()}
        options.setdefault("max_memory", room or None)
    placement = Placement(sizes, dtype, size, devices, options)
    may_offload = isinstance(device_map, Mapping) or device_map in _STRATEGIES
    if size_is_known and not may_offload and size > _free_memory(devices):
        raise placement.too_large(name)
    return placement


def _is_distributed(kwargs: Mapping[str, Any]) -> bool:
    """Whether transformers will spread the model over several processes."""
    config = kwargs.get("distributed_config") or {k: kwargs.get(k) for k in ("tp_plan", "tp_size")}
    config = DistributedConfig.from_dict(config) if isinstance(config, dict) else config
    return config.tp_size * config.dp_size * config.pp_size > 1


def _free_memory(devices: list[torch.device]) -> int:
    return sum(memory_of(device).free for device in devices)


def _devices(device_map: Any) -> list[torch.device]:
    """The GPUs that a `device_map` may use, or else the CPU."""
    if device_map is None or device_map in _STRATEGIES:
        if torch.cuda.device_count():
            require_cuda()
            return [torch.device("cuda", gpu) for gpu in own_gpus()]
        return [torch.device("mps" if torch.backends.mps.is_available() else "cpu")]
    places = device_map.values() if isinstance(device_map, Mapping) else [device_map]
    named = dict.fromkeys(_device(device) for device in places if device != "disk")
    return [device for device in named if device.type != "cpu"] or [torch.device("cpu")]


def _device(name: Any) -> torch.device:
    try:
        device = torch.device("cuda", name) if isinstance(name, int) else torch.device(name)
    except (RuntimeError, TypeError) as error:
        raise CredmechError(f"{name!r} is not a device; use cpu, cuda, cuda:1 or mps.") from error
    if device.type == "cuda":
        require_cuda()
        if (device.index or 0) >= (count := torch.cuda.device_count()):
            raise CredmechError(f"There is no {device}: torch sees {count} GPUs, counted from 0.")
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise CredmechError("There is no Apple GPU (mps) that torch can use on this machine.")
    return device


def _dtype(value: Any) -> Any:
    """A dtype, `"auto"` for the checkpoint's own, a dict of them by part, or None."""
    if value is None or value == "auto" or isinstance(value, torch.dtype | dict):
        return value
    dtype = getattr(torch, _DTYPE_NAMES.get(str(value), str(value)), None)
    if not isinstance(dtype, torch.dtype):
        raise CredmechError(f"{value!r} is not a dtype; use float32, bfloat16 or float16.")
    return dtype


def _default_dtype(sizes: WeightSizes, device: torch.device, quantizes: bool) -> Any:
    """fp32 if it fits easily. It goes by total memory, so that other jobs change no result."""
    if device.type != "cuda":
        return torch.float32
    fits_easily = sizes.bytes(torch.float32) <= _FP32_SHARE * memory_of(device).total
    return torch.float32 if fits_easily and not (quantizes or sizes.quantization) else "auto"


def _flash_kernel(attention: Any) -> str | None:
    """A requested kernel that takes only 16 bits. transformers, too, knows flash by its name."""
    names = attention.values() if isinstance(attention, Mapping) else [attention]
    return next((n for n in map(str, names) if "flash" in n and "metal-flash" not in n), None)


def _flash_dtype(kernel: str, chosen: Any, sizes: WeightSizes) -> Any:
    """By default the checkpoint's 16 bits, or else bf16. Parts' own dtypes are left as they are."""
    if chosen is None:
        return sizes.dtype if sizes.dtype.itemsize == 2 else torch.bfloat16
    dtype = sizes.dtype if chosen == "auto" else chosen
    if isinstance(dtype, torch.dtype) and dtype.itemsize > 2:
        raise CredmechError(
            f"The attention kernel {kernel!r} takes only 16 bits, not {dtype}. Use "
            'dtype="bfloat16" or "float16", or attn_implementation="sdpa".'
        )
    return chosen


def _nf4(dtype: torch.dtype) -> Any:
    if find_spec("bitsandbytes") is None:
        raise CredmechError("4-bit loading needs bitsandbytes: install the extra [quantized].")
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )


def _mxfp4_bytes(
    name: str, sizes: WeightSizes, dtype: torch.dtype, device: torch.device, kwargs: Mapping
) -> int:
    """The size of MXFP4 weights once loaded. Warns if they will be dequantised unasked."""
    packed, expanded = sizes.bytes(dtype, sizes.experts), sizes.bytes(dtype)
    if getattr(kwargs.get("quantization_config"), "dequantize", False):
        return expanded
    config = transformers.Mxfp4Config()
    Mxfp4HfQuantizer(config, pre_quantized=True).validate_environment()
    # transformers has kernels for a CPU only with use_kernels, and for a GPU only without.
    if not config.dequantize and kwargs.get("use_kernels", False) == (device.type == "cpu"):
        return packed
    warnings.warn(
        f"{name}'s MXFP4 weights will be expanded to {gigabytes(expanded)}. They stay at "
        f"{gigabytes(sizes.bytes(torch.bfloat16, sizes.experts))} with the packages kernels and "
        "triton on a GPU of compute capability 7.5 or more, where they take no gradients.",
        stacklevel=4,
    )
    return expanded
