"""What each of two processes does under torchrun, for `test_commands.py` to look at."""

import contextlib
import json
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import pandas as pd
import torch

from credmech.errors import CredmechError
from credmech.store import processes
from credmech.store.runs import open_run
from credmech.study import Study
from tests.lab import harness

FOLDER, RANK = Path(sys.argv[1]), int(os.environ["RANK"])
SEEN = {}


def squares(items):
    return pd.DataFrame({"square": [item**2 for item in items], "by": RANK})


def save():
    (FOLDER / f"seen-{RANK}.json").write_text(json.dumps(SEEN))


def scenario(function):
    """Call `function` with a run of its own, and save what it gives or raises."""
    try:
        with open_run(FOLDER / function.__name__, "sweep", {}) as run:
            SEEN[function.__name__] = function(run)
    except (CredmechError, ZeroDivisionError) as error:
        SEEN[function.__name__] = f"{type(error).__name__}: {error}"
    save()


@scenario
def sweep(run):
    run.share("abc", lambda name: run.rows(name, range(2), squares, chunk_size=1))
    tensors = run.tensors("tensors", range(5), lambda items: {"x": torch.tensor(items)}, 2)
    return {
        "rows": run.rows("rows", range(101), squares).to_dict("list"),
        "tensors": tensors["x"].tolist(),
        "shared": [run.read_rows(name)["by"].tolist() for name in "abc"],
        "note": run.note("by", lambda: RANK),
        "once": run.once(lambda: "written"),
        "is_main": run.is_main,
    }


@scenario
def locked(run):
    with processes.alone(), open_run(run.folder, "sweep", {}):
        return "opened twice"


@scenario
def failing(run):
    def compute(items):
        if RANK == 1:
            return 1 / 0
        while not list(run.folder.glob(".failure*")):
            time.sleep(0.01)
        return squares(items)

    run.rows("rows", range(10), compute, chunk_size=1)


@scenario
def failing_between_stages(run):
    run.rows("rows", range(2 // (1 - RANK)), squares)


@scenario
def out_of_step(run):
    run.rows("rows", range(3 + RANK), squares)


def drawn(run):
    """Written with no thought of processes: it draws, writes a file and notes its own rank."""
    numbers = pd.DataFrame({"prompt": [str(random.random()) for _ in range(6)]})
    rows = run.table("drawn", with_noise, numbers, chunk_size=1)
    run.write(lambda folder: (folder / "once").open("x").close())
    run.keep("kept", pd.DataFrame({"by": [RANK]}))
    SEEN["study"] = [rows["by"].tolist(), torch.rand(1).item(), run.note("by", RANK)]


def with_noise(prompts):
    torch.rand(1 + RANK)
    return pd.DataFrame({"text": prompts["prompt"], "by": RANK})


def disagreeing(run):
    run.table("rows", with_noise, pd.DataFrame({"prompt": [f"{RANK} {n}" for n in range(4)]}))


for stage in (drawn, disagreeing):
    study = Study("sweep", "", lambda *_: None, [stage], [lambda _: []], describe=lambda *_: {})
    try:
        study.run(None, FOLDER / stage.__name__)
    except CredmechError as error:
        SEEN[stage.__name__] = str(error)


def stop_at(last):
    def on_piece(piece):
        if list(piece) == last:
            raise CredmechError("Preempted.")

    return on_piece


for name, (words, last) in json.loads((FOLDER / "commands.json").read_text()).items():
    # Both are stopped halfway and then finish. One process is left a copy of the first half.
    log, stopped = FOLDER / f"{name}-{RANK}.log", FOLDER / f"{name}-stopped"
    SEEN[stopped.name] = harness.run(words, FOLDER / name, log, stop_at(last))
    shutil.copy(log, f"{stopped}-{RANK}.log")
    torch.distributed.barrier()
    if RANK == 0:
        shutil.copytree(FOLDER / name, stopped)
    torch.distributed.barrier()
    with open(FOLDER / f"{name}-{RANK}.out", "w") as out, contextlib.redirect_stdout(out):
        SEEN[name] = harness.run(words, FOLDER / name, log)
    save()


@scenario
def killed(run):
    # As on another machine, where no launcher ends this process when the other one dies.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)

    def compute(items):
        if items == [3]:
            os.kill(os.getpid(), signal.SIGKILL)
        return squares(items)

    run.rows("rows", range(7), compute, chunk_size=1, depends_on=())
