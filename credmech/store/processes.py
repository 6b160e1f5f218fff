"""Coordinate the processes that `torchrun` or `accelerate launch` started on one command.

Every process runs the same code. Results pass through the run folder, so the processes only tell
each other where in that code they are, and whether they failed. With no launcher, nothing here
waits or imports torch.

Processes that share one sharded model cannot divide the work that calls it. All do such work in
step, and the main one writes.
"""

import atexit
import contextlib
import dataclasses
import functools
import itertools
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

from credmech.errors import CredmechError
from credmech.store import files

T = TypeVar("T")

_JOIN_TIMEOUT = timedelta(hours=1)
# A process that dies closes its connections, which ends a wait at once; a slow one is waited for.
_BARRIER_TIMEOUT = timedelta(days=20)
# The others may be waiting for a failed process inside a sharded model, and never hear of it.
_SHARDED_FAILURE_SECONDS = 30
_FAILURE_NAME = f".failure{files.PARTIAL_SUFFIX}"


class FailedElsewhere(CredmechError):
    """Another process of the same command failed. The message is that process's."""


@dataclasses.dataclass
class _State:
    """Shared by all threads: those of a process that works `alone` must not join barriers."""

    alone: int = 0
    depth: int = 0
    failure: str | None = None
    failure_file: Path | None = None
    is_sharded: bool = False


_state = _State()


def is_main() -> bool:
    """Whether this is the first process, or the only one: the one that should print."""
    return not _launched() or os.environ["RANK"] == "0"


def in_group() -> bool:
    """Whether other processes run this line too."""
    return _launched() and not _state.alone


def is_writer() -> bool:
    """Whether this process saves the result of the work that it is doing."""
    return is_main() or not in_group()


def count() -> int:
    """How many processes the launcher started."""
    return int(os.environ["WORLD_SIZE"]) if _launched() else 1


def share_a_model() -> None:
    """Note that from now on the processes hold the shards of one model."""
    if not _launched():
        raise CredmechError("A sharded model needs processes that were started by torchrun.")
    _state.is_sharded = True


def is_sharing_a_model() -> bool:
    """Whether the processes hold the shards of one model."""
    return _state.is_sharded


def require_in_step(label: str) -> None:
    """Wait until all processes that share a model are at `label`. Raise if one is elsewhere."""
    if _state.alone:
        raise CredmechError(
            "A sharded model needs all processes, so it cannot run in work that one does alone, "
            "as in run.once or run.share. Call it outside, or in run.rows or run.table."
        )
    try:
        _barrier(label)
    finally:
        _state.failure = _state.failure if _state.depth else None


def gather(label: str, value: T) -> list[T]:
    """The `value` of each process that shares a model."""
    import torch

    require_in_step(label)
    values = [value] * count()
    torch.distributed.all_gather_object(values, value, group=_group())
    return values


def even_chunk_size(n_items: int, max_size: int) -> int:
    """A chunk size of at most `max_size` that gives every process about as many items."""
    if not in_group() or _state.is_sharded:
        return max_size
    world_size = _rank_and_size()[1]
    rounds = math.ceil(n_items / (world_size * max_size))
    return math.ceil(n_items / (world_size * rounds)) if n_items else max_size


def own_gpus() -> list[int]:
    """This process's equal share of the machine's CUDA devices; with no launcher, all of them."""
    import torch

    n_gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not n_gpus or not _launched():
        return list(range(n_gpus))
    local_rank = int(os.environ["LOCAL_RANK"])
    per_process = n_gpus // int(os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]))
    if _state.is_sharded or not per_process:
        return [local_rank % n_gpus]
    return list(range(local_rank * per_process, (local_rank + 1) * per_process))


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Work as if there were no other process, for a run folder that is this process's own."""
    _state.alone += 1
    try:
        yield
    finally:
        _state.alone -= 1


@contextlib.contextmanager
def together(label: str) -> Iterator[None]:
    """Enter and leave a block with all other processes. An error in one is raised in all."""
    if not in_group():
        yield
        return
    _state.depth += 1
    try:
        _barrier(label)
        try:
            yield
        except BaseException as error:
            _broadcast_failure(error)
            raise
        _barrier(f"the end of {label}")
    finally:
        _state.depth -= 1
        if not _state.depth:
            _state.failure = None


@contextlib.contextmanager
def dividing_work(
    label: str, uses_model: bool = False
) -> Iterator[Callable[[Iterable[T]], Iterator[T]]]:
    """Work alone for a block, then wait for all. It yields a filter for this process's items.

    with dividing_work("scoring") as my_share:
        for item in my_share(items): ...

    If the work `uses_model` and that is sharded, all get every item, and one `is_writer`.
    """
    with together(label):
        if uses_model and _state.is_sharded:
            yield iter
            return
        rank, world_size = _rank_and_size() if in_group() else (0, 1)

        def my_share(items: Iterable[T]) -> Iterator[T]:
            for item in itertools.islice(items, rank, None, world_size):
                stop_if_another_failed()
                yield item

        with alone():
            yield my_share


@contextlib.contextmanager
def failures_in(folder: Path) -> Iterator[None]:
    """Let a failed process say so in `folder`, so that the others stop before their next item."""
    if not in_group() or _state.failure_file is not None:
        yield
        return
    _state.failure_file = folder / _FAILURE_NAME
    try:
        yield
    finally:
        _state.failure_file = None


def stop_if_another_failed() -> None:
    """Raise the error of another process, if there is one. Call it between pieces of work."""
    if _state.failure_file is not None and _state.failure_file.exists():
        raise FailedElsewhere(files.read_text(_state.failure_file))


def _launched() -> bool:
    return "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def _rank_and_size() -> tuple[int, int]:
    group = _group()
    return group.rank(), group.size()


@functools.cache
def _group() -> Any:
    """Join the other processes in a separate gloo group, with no GPU and a long timeout."""
    import torch
    from accelerate import PartialState

    if not torch.distributed.is_initialized():
        gpus = own_gpus()
        # With no GPU and without cpu=True, every process would think that it is the only one.
        on_cpu = {} if gpus else {"cpu": True, "backend": "gloo"}
        state = PartialState(timeout=_JOIN_TIMEOUT, **on_cpu)
        if state.num_processes == 1:
            raise CredmechError(
                "accelerate was set up for one process before credmech could join the others. "
                "With no GPU, call PartialState(cpu=True) or Accelerator(cpu=True)."
            )
        atexit.register(state.destroy_process_group)
        if gpus:
            torch.cuda.set_device(gpus[0])
    return torch.distributed.new_group(backend="gloo", timeout=_BARRIER_TIMEOUT)


def _barrier(label: str) -> None:
    """Wait until every process is at `label`, or has failed."""
    if _state.failure is None:
        _state.failure = _exchange(label, None)
    if _state.failure is not None:
        raise FailedElsewhere(_state.failure)


def _broadcast_failure(error: BaseException) -> None:
    """Answer the others' next `_barrier`, wherever that is, with this error."""
    if _state.failure is not None:
        return
    message = str(error) if isinstance(error, CredmechError) else f"{type(error).__name__}: {error}"
    if not isinstance(error, FailedElsewhere):
        message = f"Process {_rank_and_size()[0]} failed: {message}"
        if _state.failure_file is not None:
            with contextlib.suppress(CredmechError):  # A full disk may be the very failure.
                files.write_text(_state.failure_file, message)
    _state.failure = message
    if _state.is_sharded:
        telling = threading.Thread(target=_exchange, args=("", message), daemon=True)
        telling.start()
        telling.join(_SHARDED_FAILURE_SECONDS)
    else:
        _exchange("", message)


def _exchange(label: str, failure: str | None) -> str | None:
    """All-gather each process's label and failure. Return the reason to stop, if there is one."""
    import torch

    group = _group()
    gathered: list[Any] = [None] * group.size()
    try:
        torch.distributed.all_gather_object(gathered, (label, failure), group=group)
    except RuntimeError:
        if _state.is_sharded:
            return (
                f"Another process died, or ended before {label}. They share one model, so all must "
                "make the same calls: put none under a test of the rank."
            )
        return "Another process died. Finished work is kept: run the same command again."
    labels, failures = zip(*gathered, strict=True)
    if any(failures):
        return next(filter(None, failures))
    advice = "items; use run.once or run.share for what only one should do"
    if _state.is_sharded:
        advice = "prompts, edits and random numbers, since they share one model"
    for rank, other in enumerate(labels):
        if other != labels[0]:
            return (
                f"The processes are out of step: process 0 is at {labels[0]}, and process {rank} "
                f"at {other}. All must make the same calls with the same {advice}."
            )
    return None
