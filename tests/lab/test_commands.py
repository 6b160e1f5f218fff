"""The commands on a cluster: killed, started again, and shared between two processes."""

import json
import multiprocessing
import random
import shutil
import signal
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import pandas as pd
import pytest
from typer.testing import CliRunner

from credmech.cli import app
from credmech.errors import CredmechError
from credmech.store.runs import open_run
from credmech.store.runs.locks import lock_folder
from tests.lab import harness
from tests.launching import in_two_processes

pytestmark = pytest.mark.slow

NAMES = ["brand", "cuetrust", "authority", "sae", "named"]
each_command = pytest.mark.parametrize("name", NAMES)


@pytest.fixture(scope="module")
def call():
    """Call a function in one process, which pays for the imports once and is safe to fork."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), harness.start) as pool:
        yield lambda *arguments: pool.submit(*arguments).result()


@pytest.fixture(scope="module")
def unbroken(call, tmp_path_factory):
    """Each command's words, the folder of a run by one process, and its pieces of work."""
    folder, runs = tmp_path_factory.mktemp("unbroken"), {}
    for name, words in harness.commands(folder).items():
        assert call(harness.run, words, folder / name, folder / f"{name}.log") == 0
        log = harness.read_log(folder / f"{name}.log")
        pieces = list(zip(log["kind"], log["name"], strict=True))
        assert len(set(pieces)) == len(pieces)
        runs[name] = SimpleNamespace(words=words, out=folder / name, log=log, pieces=pieces)
    return runs


@pytest.fixture(scope="module")
def two(unbroken, tmp_path_factory):
    """The folder that two processes under torchrun worked in, and what each of them saw."""
    folder = tmp_path_factory.mktemp("two")
    # Runs are stopped halfway, at a first chunk or step: any number of processes has that piece.
    last = {
        name: [p for p in run.pieces if p[1].endswith((" 0", " 0]"))]
        for name, run in unbroken.items()
    }
    commands = {
        name: [run.words, last[name][len(last[name]) // 2]] for name, run in unbroken.items()
    }
    (folder / "commands.json").write_text(json.dumps(commands))
    ended = in_two_processes("tests.lab.launched", folder, timeout=900)
    seen = [json.loads(path.read_text()) for path in sorted(folder.glob("seen-*.json"))]
    assert len(seen) == 2 and "killed" in seen[0], ended.stderr
    return SimpleNamespace(folder=folder, seen=seen)


@each_command
def test_five_kills_cost_a_piece_of_work_each_and_change_no_result(name, unbroken, call, tmp_path):
    whole, out, rng = unbroken[name], tmp_path / "run", random.Random(name)
    logs = [tmp_path / f"{life}.log" for life in range(6)]
    for life, at in enumerate(sorted(rng.sample(range(len(whole.pieces)), 5))):
        calls = None if life % 2 else int(10 ** rng.uniform(1, 5))
        status = call(harness.run_killed, whole.words, out, logs[life], whole.pieces[at], calls)
        assert status == -signal.SIGKILL
    assert call(harness.run, whole.words, out, logs[-1]) == 0

    harness.assert_same_results(out, whole.out)
    assert not list(out.rglob("*.credmech-partial"))
    lives = pd.concat(map(harness.read_log, logs), keys=range(6))
    assert set(zip(lives["kind"], lives["name"], strict=True)) == set(whole.pieces)
    again = lives[lives.duplicated(["kind", "name"], keep="last")]
    for _, lost in again.groupby(level=0):
        chunks, prompts, steps = (lost[lost["kind"] == k] for k in ("chunk", "prompt", "step"))
        assert len(chunks) <= 1 and len(steps) <= harness.CHECKPOINT_EVERY
        assert prompts["size"][:-1].sum() < harness.SHARD_BYTES


@each_command
def test_two_processes_each_do_half_and_give_the_results_of_one(name, unbroken, two):
    assert [seen[name] for seen in two.seen] == [0, 0]
    harness.assert_same_results(two.folder / name, unbroken[name].out)
    total = unbroken[name].log.groupby("kind")["size"].sum()
    logs = [harness.read_log(two.folder / f"{name}-{rank}.log") for rank in (0, 1)]
    first, second = (log.groupby("kind")["size"].sum() for log in logs)
    assert (first + second).equals(total)
    # Of three SAEs, one process has two.
    assert (second / total).between(1 / 3, 0.55).all()
    printed = [(two.folder / f"{name}-{rank}.out").read_text() for rank in (0, 1)]
    assert "report.html" in printed[0] and printed[1] == ""


@each_command
def test_a_run_begun_with_two_processes_finishes_with_one(name, unbroken, two, call, tmp_path):
    out, whole = two.folder / f"{name}-stopped", unbroken[name]
    assert [seen[out.name] for seen in two.seen] == [1, 1]
    assert call(harness.run, whole.words, out, tmp_path / "log") == 0
    harness.assert_same_results(out, whole.out)
    before = pd.concat(harness.read_log(f"{out}-{rank}.log") for rank in (0, 1))
    after = harness.read_log(tmp_path / "log")
    assert len(before) and len(after)
    assert before["size"].sum() + after["size"].sum() == whole.log["size"].sum()


def test_every_process_gets_all_of_a_users_sweep(two):
    first, second = (seen["sweep"] for seen in two.seen)
    assert first["rows"]["square"] == [n * n for n in range(101)]
    assert [first["rows"]["by"].count(rank) for rank in (0, 1)] == [52, 49]
    assert first["tensors"] == [0, 1, 2, 3, 4] and first["note"] == 0
    assert first["shared"] == [[0, 0], [1, 1], [0, 0]]
    assert (first["once"], first["is_main"]) == ("written", True)
    assert second == first | {"once": None, "is_main": False}


def test_the_folder_of_two_processes_is_locked_against_any_other_run(two):
    assert all("Another run is writing" in seen["locked"] for seen in two.seen)


@pytest.mark.parametrize("scenario", ["failing", "failing_between_stages"])
def test_an_error_in_one_process_ends_both_with_its_message(two, scenario):
    first, second = (seen[scenario] for seen in two.seen)
    assert second.startswith("ZeroDivisionError")
    assert first == f"FailedElsewhere: Process 1 failed: {second}"
    assert len(list((two.folder / scenario).rglob("*.parquet"))) <= 1


def test_processes_with_other_items_are_stopped(two):
    for seen in two.seen:
        assert "out of step" in seen["out_of_step"] and "(4 items" in seen["out_of_step"]


def test_a_study_that_ignores_the_processes_gives_each_the_same(two):
    first, second = (seen["study"] for seen in two.seen)
    assert first == second and first[0] == [0, 1] * 3 and "drawn" not in two.seen[0]
    assert pd.read_csv(two.folder / "drawn" / "kept.csv")["by"].tolist() == [0]


def test_processes_whose_prompts_differ_are_stopped_before_they_mix_their_rows(two):
    assert all("different `prompts`" in seen["disagreeing"] for seen in two.seen)


def test_when_one_process_is_killed_the_other_ends_and_one_can_finish(two):
    def square(items):
        return pd.DataFrame({"square": [items[0] ** 2], "by": 9})

    assert "Another process died" in two.seen[0]["killed"]
    with open_run(two.folder / "killed", "sweep", {}) as run:
        rows = run.rows("rows", range(7), square, depends_on=())
    assert rows["square"].tolist() == [0, 1, 4, 9, 16, 25, 36]
    assert rows["by"].tolist() == [0, 1, 0, 9, 0, 9, 0]


def report(folder):
    return CliRunner().invoke(app, ["report", str(folder)], catch_exceptions=False).output


@pytest.mark.parametrize("name", NAMES[:-1])
def test_the_report_command_writes_the_same_files_with_no_model(
    name, unbroken, tmp_path, monkeypatch
):
    whole = unbroken[name].out
    out = shutil.copytree(whole, tmp_path / "moved")
    derived = [path for path in out.rglob("*.csv") if "stimuli" not in path.name]
    for path in [*derived, out / "report.html"]:
        path.unlink()
    monkeypatch.delattr("transformers.PreTrainedModel.from_pretrained")
    assert str(out / "report.html") in report(out)
    for path in [*derived, out / "report.html"]:
        assert path.read_bytes() == (whole / path.relative_to(out)).read_bytes()


def test_the_report_command_says_why_a_folder_has_none(unbroken, tmp_path):
    with pytest.raises(CredmechError, match="not a run folder"):
        report(tmp_path)
    assert not list(tmp_path.iterdir())
    with pytest.raises(CredmechError, match="'collect'. Reports are rebuilt for"):
        report(next((unbroken["sae"].out / "activations").iterdir()))
    with lock_folder(unbroken["sae"].out), pytest.raises(CredmechError, match="Another run"):
        report(unbroken["sae"].out)
    with open_run(tmp_path, "sae", {}):
        pass
    with pytest.raises(CredmechError, match="same command again"):
        report(tmp_path)
