"""Where an SAE is trained, loaded or used."""

import logging

import torch

from credmech.errors import CredmechError
from credmech.model.devices import memory_of
from credmech.store import processes

_log = logging.getLogger(__name__)

# Before this, Apple's GPU has no kernel for `embedding_bag`, which every training step uses.
_FIRST_TORCH_FOR_MPS = "2.10"


def usable_device(name: str | torch.device) -> torch.device:
    """That device, or an error if this machine cannot put a tensor there."""
    try:
        return torch.empty(0, device=name).device
    # A build of torch without CUDA asserts, and one without another backend fails to import it.
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise CredmechError(f"Cannot use the device {str(name)!r}: {reason}") from error


def has_embedding_bag(device: torch.device) -> bool:
    """Whether a sparse product with the decoder can run there."""
    return device.type != "mps" or torch.__version__ >= _FIRST_TORCH_FOR_MPS


def working_device(weight: torch.Tensor, n_bytes: int, gpu: torch.device | None) -> torch.device:
    """Where to work on an SAE with this `weight`, if nobody said. The work takes `n_bytes`.

    One on the CPU goes to `gpu`, by default the one for training, if that leaves half of the free
    memory to the model. One that the user has put on a GPU stays there.
    """
    if not weight.is_cpu:
        return weight.device
    gpu = gpu or training_device(None)
    if gpu.type not in ("cuda", "mps") or (gpu.type == "mps" and weight.dtype == torch.float64):
        return weight.device
    memory = memory_of(gpu)
    # Processes that share a model must all choose alike, and their free memory differs.
    if 2 * n_bytes > (memory.total if processes.is_sharing_a_model() else memory.free):
        _log.warning("An SAE runs on the CPU, since %s has too little free memory.", gpu)
        return weight.device
    return gpu


def training_device(name: str | torch.device | None) -> torch.device:
    """The device that was asked for; by default a CUDA GPU, else Apple's, else the CPU."""
    trains_on_mps = has_embedding_bag(torch.device("mps"))
    if name is None:
        if torch.cuda.is_available():
            name = "cuda"
        else:
            name = "mps" if trains_on_mps and torch.backends.mps.is_available() else "cpu"
    device = usable_device(name)
    if device.type == "mps" and not trains_on_mps:
        raise CredmechError(
            f"Training on Apple's GPU takes torch {_FIRST_TORCH_FOR_MPS} or later, and this is "
            f'{torch.__version__}. Upgrade it, or pass device="cpu".'
        )
    return device
