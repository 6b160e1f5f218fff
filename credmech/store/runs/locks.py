"""Lock a folder for one writer, on file systems with `flock` and without.

The operating system releases a `flock` when its process ends. Lustre without its flock option and
some NFS mounts have none, so each writer also creates a marker file with a unique name, and only
then looks for others' markers: of two that start together, at least one sees the other. A marker is
ignored only on proof that its process has ended, never for its age, since a suspended job wakes up.
"""

import contextlib
import dataclasses
import errno
import json
import os
import shutil
import socket
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import psutil

from credmech.errors import CredmechError
from credmech.store import files

_ENOTSUPP = 524  # Linux's own code, which some network file systems return.
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, _ENOTSUPP)
_HAD_FLOCK = ".flock"
# Mount options of Lustre and NFS under which a `flock` holds on one machine only.
_LOCAL_LOCKS = {"localflock", "nolock", "local_lock=flock", "local_lock=all"}


@contextlib.contextmanager
def lock_folder(folder: files.PathLike) -> Iterator[None]:
    """Be the only writer of `folder` for the block; a second writer is refused at once.

    The folder is made if it is missing, and the half-written files of a killed writer are removed.
    """
    folder = Path(folder)
    with contextlib.ExitStack() as held:
        with files.explain_write_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
            has_flock = held.enter_context(_flock(folder)) and not _locks_are_local(folder)
            held.enter_context(_marker(folder, has_flock))
        for partial in sorted(folder.rglob(f"*{files.PARTIAL_SUFFIX}")):
            if partial.is_dir():
                shutil.rmtree(partial)
            else:
                partial.unlink(missing_ok=True)
        yield


@dataclasses.dataclass(frozen=True)
class _Writer:
    """The content of a marker. `job` is Slurm's, and `restarts` counts its requeues."""

    host: str
    pid_namespace: str
    pid: int
    cluster: str
    job: str
    restarts: int

    @classmethod
    def this_process(cls) -> Self:
        return cls(
            host=socket.gethostname(),
            pid_namespace=_pid_namespace(),
            pid=os.getpid(),
            cluster=os.environ.get("SLURM_CLUSTER_NAME", ""),
            job=os.environ.get("SLURM_JOB_ID", ""),
            restarts=int(os.environ.get("SLURM_RESTART_COUNT") or 0),
        )

    def outlived(self, other: "_Writer") -> bool:
        """Whether this process can tell that `other` has ended."""
        same_job = self.job and (self.cluster, self.job) == (other.cluster, other.job)
        if same_job and self.restarts > other.restarts:
            return True
        same_machine = (self.host, self.pid_namespace) == (other.host, other.pid_namespace)
        return same_machine and not psutil.pid_exists(other.pid)

    def __str__(self) -> str:
        process = f"process {self.pid} on {self.host}"
        return f"Slurm job {self.job}, {process}" if self.job else process


@contextlib.contextmanager
def _flock(folder: Path) -> Iterator[bool]:
    """Hold the folder's `flock`, and yield whether the file system supports it."""
    if sys.platform == "win32":
        yield False
        return
    import fcntl

    # Not filelock: by version, it takes a missing flock for a held one, or leaves its own marker.
    with open(folder / files.LOCK_NAME, "ab") as file, contextlib.ExitStack() as held:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError) as error:
            raise CredmechError(
                f"Another run is writing to {folder}. Wait for it to end, or choose another folder."
            ) from error
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
            has_flock = False
        else:
            has_flock = True
            # Closing would not end it while a forked worker has the file.
            held.callback(fcntl.flock, file, fcntl.LOCK_UN)
        yield has_flock


@contextlib.contextmanager
def _marker(folder: Path, has_flock: bool) -> Iterator[None]:
    """Hold a marker file, even with a `flock`: another machine may mount the folder without."""
    writer = _Writer.this_process()
    marker = folder / f"{files.LOCK_NAME}.{uuid.uuid4().hex}{_HAD_FLOCK if has_flock else ''}"
    try:
        marker.write_text(json.dumps(dataclasses.asdict(writer)))
        for other in sorted(set(folder.glob(f"{files.LOCK_NAME}.*")) - {marker}):
            # Its process had the flock that this one holds now, so that process has ended.
            if not (has_flock and other.suffix == _HAD_FLOCK):
                _require_ended(other, writer)
            other.unlink(missing_ok=True)
        yield
    finally:
        with contextlib.suppress(OSError):
            marker.unlink()


def _locks_are_local(folder: Path) -> bool:
    path = folder.resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    mounts.sort(key=lambda mount: len(mount.mountpoint))
    return bool(mounts and _LOCAL_LOCKS.intersection(mounts[-1].opts.split(",")))


def _require_ended(marker: Path, writer: _Writer) -> None:
    try:
        other = _Writer(**json.loads(marker.read_bytes()))
        if writer.outlived(other):
            return
        who = str(other)
    except FileNotFoundError:
        return
    except (PermissionError, TypeError, ValueError):
        who = "its marker cannot be read"
    raise CredmechError(
        f"Another run is writing to {marker.parent}, or was killed there ({who}). Without flock "
        "on this file system, credmech cannot tell which. If that run has ended, delete "
        f"{marker} and run the same command again: finished work is kept."
    )


def _pid_namespace() -> str:
    """An id of the scope in which pids are unique: containers may share a host name."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return ""
