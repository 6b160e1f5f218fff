"""The machine's GPUs: whether torch can use them, and how much room they have."""

import re
from typing import NamedTuple

import psutil
import torch

from credmech.errors import CredmechError

_OOM_MESSAGES = (
    "out of memory",  # Apple's allocator, and CUDA's own outside torch's
    "Invalid buffer size",  # Apple's, for one tensor past the largest buffer
    "_STATUS_ALLOC_FAILED",  # cuBLAS and cuDNN
)


class DeviceMemory(NamedTuple):
    """A device's free and total memory, in bytes."""

    free: int
    total: int


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a device ran out of memory. Only CUDA's allocator has an error class for that."""
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(text in str(error) for text in _OOM_MESSAGES)
    )


def memory_of(device: torch.device) -> DeviceMemory:
    """A device's memory. The CPU's counts as free, since the system can page."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return DeviceMemory(free + unused, total)
    if device.type == "mps":
        total = torch.mps.recommended_max_memory()
        return DeviceMemory(total - torch.mps.current_allocated_memory(), total)
    total = psutil.virtual_memory().total + psutil.swap_memory().total
    return DeviceMemory(total, total)


def require_cuda() -> None:
    """Raise unless torch can start CUDA. It counts GPUs through the driver even where it cannot."""
    if torch.cuda.is_available():
        return
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # A build without CUDA asserts.
        raise unusable_gpu(error) from error


def unusable_gpu(error: Exception) -> CredmechError:
    """The message for a GPU whose driver or generation the installed torch was not built for."""
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    reason = re.split(r"(?<=\.)\s|\n", str(error).strip())[0].rstrip(".")
    return CredmechError(
        f"torch {torch.__version__}, built {build}, cannot use this machine's GPU: {reason}. "
        "nvidia-smi shows the driver and the newest CUDA that it supports. Install a build of "
        "torch for that CUDA and this GPU (pytorch.org lists them), or update the driver, or run "
        'on the CPU with device="cpu" (--device-map cpu).'
    )
