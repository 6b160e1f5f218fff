import contextlib
import errno
import os
import re
import shutil
import socket
import subprocess
from types import SimpleNamespace

import pandas as pd
import pytest

from credmech.errors import CredmechError
from credmech.store import files
from credmech.store.runs import open_run
from credmech.store.runs.locks import lock_folder

fcntl = pytest.importorskip("fcntl")


@contextlib.contextmanager
def job(host="node1", flock=errno.ENOSYS, pid=None, slurm_id=None, restarts=None, cluster="a"):
    """Pose as a process on a machine where `flock` fails with that code, or works for None."""

    def failing(file, operation):
        raise OSError(flock, os.strerror(flock))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: host)
        if flock:
            patch.setattr(fcntl, "flock", failing)
        if pid:
            patch.setattr(os, "getpid", lambda: pid)
        slurm = {"JOB_ID": slurm_id, "RESTART_COUNT": restarts, "CLUSTER_NAME": cluster}
        for name, value in slurm.items():
            patch.delenv(f"SLURM_{name}", raising=False)
            if value:
                patch.setenv(f"SLURM_{name}", str(value))
        yield


def sweep(folder, asked, on_chunk=lambda items: None):
    def compute(items):
        on_chunk(items)
        asked.extend(items)
        return pd.DataFrame({"square": [item**2 for item in items]})

    with open_run(folder, "sweep", {}) as run:
        return run.rows("squares", range(4), compute, chunk_size=2, depends_on=())


def killed(tmp_path, **who):
    """A run folder as it was at a moment in its second chunk, which is what a kill leaves."""

    def copy(items):
        if 2 in items:
            shutil.copytree(tmp_path / "live", tmp_path / "killed")

    with job(**who):
        sweep(tmp_path / "live", [], copy)
    return tmp_path / "killed"


def assert_resumes(folder):
    asked = []
    assert sweep(folder, asked)["square"].tolist() == [0, 1, 4, 9]
    assert asked == [2, 3]
    assert list(folder.glob(".credmech-lock.*")) == []


@pytest.fixture(scope="module")
def ended_pid():
    with subprocess.Popen(["true"]) as process:
        return process.pid


@pytest.mark.parametrize("second", [None, errno.ENOSYS])
@pytest.mark.parametrize("first", [None, errno.ENOSYS])
def test_a_folder_has_one_writer_whichever_of_two_has_flock(tmp_path, first, second):
    with contextlib.ExitStack() as held:
        with job(flock=first):
            held.enter_context(lock_folder(tmp_path))
        held.enter_context(files.atomic_path(tmp_path / "a")).write_text("in progress")
        for host in ("node1", "node2"):
            refused = pytest.raises(CredmechError, match="Another run")
            with job(host, second), refused, lock_folder(tmp_path):
                pass
    with job("node2", second), lock_folder(tmp_path):
        assert (tmp_path / "a").read_text() == "in progress"


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_requeued_job_resumes_on_another_node_without_flock(tmp_path, code):
    folder = killed(tmp_path, flock=code, slurm_id=7)
    with job("node2", code, slurm_id=7, restarts=1):
        assert_resumes(folder)


def test_a_run_resumes_on_the_machine_where_its_process_has_ended(tmp_path, ended_pid):
    folder = killed(tmp_path, pid=ended_pid)
    with job():
        assert_resumes(folder)


def test_with_flock_any_machine_resumes_a_killed_run(tmp_path):
    folder = killed(tmp_path, flock=None)
    with job("node2", None):
        assert_resumes(folder)


@pytest.mark.parametrize(
    "other",
    [
        {},
        {"slurm_id": 8, "restarts": 2},
        {"slurm_id": 7, "restarts": 1},
        {"slurm_id": 7},
        {"slurm_id": 7, "restarts": 2, "cluster": "b"},
    ],
)
def test_a_writer_that_may_be_alive_is_named_with_the_way_out(tmp_path, ended_pid, other):
    folder = killed(tmp_path, pid=ended_pid, slurm_id=7, restarts=1)
    before = sorted(folder.rglob("*"))
    with job("node2", **other):
        with pytest.raises(CredmechError, match=f"job 7, process {ended_pid} on node1") as refusal:
            sweep(folder, [])
        assert sorted(folder.rglob("*")) == before
        os.remove(re.search(r"delete (.+) and run", str(refusal.value))[1])
        assert_resumes(folder)


def test_a_container_cannot_vouch_for_a_process_in_another(tmp_path, ended_pid, monkeypatch):
    if not os.path.exists("/proc/self/ns/pid"):
        pytest.skip("Only Linux has namespaces.")
    folder = killed(tmp_path, pid=ended_pid)
    monkeypatch.setattr(os, "readlink", lambda path: "pid:[1]")
    with job(), pytest.raises(CredmechError, match="Another run"), lock_folder(folder):
        pass


def test_a_marker_that_is_still_being_written_counts(tmp_path):
    (tmp_path / ".credmech-lock.0").touch()
    with job(), pytest.raises(CredmechError, match="cannot be read"), lock_folder(tmp_path):
        pass


def test_another_failure_of_flock_is_not_taken_for_its_absence(tmp_path):
    failed = pytest.raises(CredmechError, match="Cannot write.*Input/output")
    with job(flock=errno.EIO), failed, lock_folder(tmp_path):
        pass


@pytest.mark.parametrize("options", ["rw,localflock", "rw,nolock", "rw,flock"])
def test_a_flock_that_stays_on_one_machine_proves_nothing_of_another(
    options, tmp_path, monkeypatch
):
    folder = killed(tmp_path, flock=None)
    mounts = [
        SimpleNamespace(mountpoint=at, opts=opts)
        for at, opts in [(str(tmp_path.resolve()), options), ("/", "rw")]
    ]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
    refused = pytest.raises(CredmechError, match="node1")
    with job("node2", flock=None), contextlib.nullcontext() if options == "rw,flock" else refused:
        assert_resumes(folder)
