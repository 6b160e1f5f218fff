"""Where an SAE is trained or loaded."""

import torch

from credmech.errors import CredmechError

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


def training_device(name: str | torch.device | None) -> torch.device:
    """The device that was asked for; by default a CUDA GPU, else Apple's, else the CPU."""
    trains_on_mps = torch.__version__ >= _FIRST_TORCH_FOR_MPS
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
