"""Time several ways of doing one job side by side, and see where time and memory go."""

import re
import statistics
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch


def same_kernels(model: Any) -> None:
    """Torch takes oneDNN for 16 bits. In fp32 only credmech would, so there it is turned off."""
    torch.backends.mkldnn.enabled = model.in_low_precision


def finish() -> None:
    """Wait for any GPU work."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def timed(job: Callable[[], Any], grad: bool = False) -> tuple[float, Any]:
    """Seconds for one call, with its own GPU work and no other, and its result."""
    finish()
    start = time.perf_counter()
    with torch.set_grad_enabled(grad):
        result = job()
    finish()
    return time.perf_counter() - start, result


def reset_peak_memory() -> None:
    """Forget this process's peak so far, such as that of loading a model. Linux only."""
    Path("/proc/self/clear_refs").write_text("5")


def peak_mib() -> float:
    """This process's peak resident memory. Linux only."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**10


def race(jobs: dict[str, Callable[[], Any]], repeats: int = 5) -> dict[str, float]:
    """Print each job's first call and its median over further calls, taken in turns."""
    first = {name: timed(job)[0] for name, job in jobs.items()}
    rounds = [{name: timed(job)[0] for name, job in jobs.items()} for _ in range(repeats)]
    medians = {name: statistics.median(times[name] for times in rounds) for name in jobs}
    for name, seconds in medians.items():
        print(f"  {name:<44}{seconds:8.3f} s   (first call {first[name]:.2f} s)", flush=True)
    return medians


def peer(name: str, job: Callable[[], Any], expected: torch.Tensor, seconds: float) -> None:
    """Time a slow peer once, and print how much longer it takes and how far its result is."""
    peer_seconds, result = timed(job)
    gap = float((torch.as_tensor(result).cpu() - expected).abs().max())
    comparison = f"{peer_seconds / seconds:.1f}x credmech; differs by {gap:.1e}"
    print(f"  {name:<44}{peer_seconds:8.3f} s   {comparison}", flush=True)


def profile(job: Callable[[], Any]) -> str:
    """The lines at which a call waits for the GPU, and the operations that take longest."""
    on_gpu = torch.cuda.is_available()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with _warning_of_syncs() if on_gpu else nullcontext():
            job()
    syncs = Counter(
        f"{warning.filename}:{warning.lineno}"
        for warning in caught
        if "called a synchronizing" in str(warning.message)
    )
    with torch.profiler.profile() as profiler:
        job()
        finish()
    operations = profiler.key_averages()
    orders = ["self_device_time_total"] * on_gpu + ["self_cpu_time_total"]
    return "\n".join(
        [
            f"{syncs.total()} host-device syncs" if on_gpu else "No GPU, so no syncs to count",
            *(f"{count:8} {line}" for line, count in syncs.most_common()),
            *(f"\nBy {by}\n{operations.table(sort_by=by, row_limit=20)}" for by in orders),
        ]
    )


@contextmanager
def _warning_of_syncs() -> Iterator[None]:
    torch.cuda.set_sync_debug_mode("warn")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
