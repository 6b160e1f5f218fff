"""Run a module under torchrun, on the CPU and the loopback interface."""

import os
import socket
import subprocess
import sys
from pathlib import Path


def in_two_processes(module, folder, timeout):
    """The ended launcher of `python -m module folder`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return subprocess.run(
        [*launcher, "-m", module, folder],
        cwd=Path(__file__).parents[1],
        env=os.environ | loopback | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
