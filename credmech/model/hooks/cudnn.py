"""Keep passes off the kernels of cuDNN that would change their results."""

import threading
from contextlib import ExitStack
from typing import Any

import torch


class _ExactKernels:
    """While it is entered, two of cuDNN's kernels are off.

    - Its default TF32 would round an image's patch embedding.
    - Its attention, torch's first choice in 16 bits from Hopper on, plans anew for each shape and
      has given wrong outputs and gradients with masks (pytorch#191612, #193893, #196678). A
      backward pass takes the kernel of its forward pass, whenever it runs.

    The settings are global, so they are restored when the last thread leaves.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._n_users = 0
        self._restore = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            _turn_off_tf32_convolutions(self._restore)
            _turn_off_cudnn_attention(self._restore)
            self._n_users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._n_users -= 1
            if not self._n_users:
                self._restore.close()


def _turn_off_tf32_convolutions(restore: ExitStack) -> None:
    cudnn: Any = torch.backends.cudnn
    if _uses_cuda() and cudnn.conv.fp32_precision == "tf32":
        restore.callback(setattr, cudnn.rnn, "fp32_precision", cudnn.rnn.fp32_precision)
        restore.callback(setattr, cudnn, "allow_tf32", True)
        # The older switch too: torch refuses to read it while the two disagree.
        cudnn.allow_tf32, cudnn.conv.fp32_precision = False, "ieee"


def _turn_off_cudnn_attention(restore: ExitStack) -> None:
    """The math kernel, which is torch's last choice, then takes what only cuDNN could."""
    cuda = torch.backends.cuda
    if not cuda.cudnn_sdp_enabled():
        return
    changes = [(cuda.enable_cudnn_sdp, False)]
    if not cuda.math_sdp_enabled():
        changes.append((cuda.enable_math_sdp, True))
        if not (cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled()):
            changes += [(cuda.enable_flash_sdp, True), (cuda.enable_mem_efficient_sdp, True)]
    for enable, value in changes:
        restore.callback(enable, not value)
        enable(value)


_uses_cuda = torch.cuda.is_initialized
exact_kernels = _ExactKernels()
