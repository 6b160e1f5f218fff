"""Move tensors between the host and a GPU with few waits.

The host runs ahead of a GPU, queueing its work. A plain copy either way makes it wait until that
queue is empty, and so does a CPU tensor or a list that is used as an index on the GPU.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

CPU = torch.device("cpu")


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A tensor on a device. From pinned memory, a copy to CUDA joins the queue with no wait."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def move_together(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Tensors on a device, in one copy for each dtype and place that they come from."""
    moved = list(tensors)
    by_origin: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for index, tensor in enumerate(tensors):
        if tensor.device != device:
            by_origin.setdefault((tensor.device, tensor.dtype), []).append(index)
    for indices in by_origin.values():
        flat = [tensors[index].flatten() for index in indices]
        joined = upload(torch.cat(flat) if len(flat) > 1 else flat[0], device)
        for index, values in zip(indices, joined.split(list(map(len, flat))), strict=True):
            moved[index] = values.view(tensors[index].shape)
    return moved


def float64_device(device: torch.device) -> torch.device:
    """The device itself, or the CPU in place of Apple's GPU, which has no float64."""
    return CPU if device.type == "mps" else device
