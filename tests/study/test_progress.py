"""What a command says of its work, on a clock that the tests move."""

import io
import sys

import pandas as pd
import pytest

from credmech.store.runs import progress
from credmech.study import Study, Workload
from tests.sae.data import tiny
from tests.studies.brand.plain import exit_code
from tests.tiny import checkpoint

FRAME = pd.DataFrame({"prompt": [f"Text {n}" for n in range(6)]})


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def study(monkeypatch):
    """Two stages of six chunks, each of which takes a minute."""
    clock = {"now": 0.0, "stop at": None}
    monkeypatch.setattr(progress, "monotonic", lambda: clock["now"])
    monkeypatch.setattr("tqdm.std.time", lambda: clock["now"])

    def table_of(call, rows):
        if clock["now"] == clock["stop at"]:
            clock["stop at"] = None
            raise KeyboardInterrupt
        clock["now"] += 60
        return pd.DataFrame({"row": rows})

    monkeypatch.setattr("credmech.study.run.table_of", table_of)

    def first(run):
        run.table("rows", len, FRAME, part=1, chunk_size=1, depends_on=())

    def second(run):
        run.table("rows", len, FRAME, part=2, chunk_size=1, depends_on=())

    def workload(model, settings, design, notes):
        return Workload("Six texts.", "rows", {"first": 6, "second": 6})

    stages, report = [first, second], [lambda results: []]
    return Study("mine", "Mine", lambda *_: FRAME, stages, report, workload=workload), clock


def test_a_log_has_the_work_and_the_time_left_and_a_resumed_run_times_only_new_work(
    study, tmp_path, capsys
):
    study, clock = study
    clock["stop at"] = 8 * 60
    assert exit_code(study.main, checkpoint("gpt2"), "--out", tmp_path) == 130
    lines = capsys.readouterr().err.split("\n")
    assert lines[0].endswith("in float32 on cpu. Six texts. About 12 rows.")
    assert lines[1:3] == ["Stage 1 of 2: first", "  first.rows.1: 6 prompts"]
    assert (
        "in all: 2 of 12 rows, about 10 min left; first.rows.1: 2 of 6 items, about 4 min"
        in (lines[4])
    )
    assert "the same command resumes it" in lines[-2] and not any("\r" in line for line in lines)

    assert exit_code(study.main, checkpoint("gpt2"), "--out", tmp_path) == 0
    log = capsys.readouterr().err
    assert "first.rows.1" not in log
    assert "9 of 12 rows, about 3 min left; second.rows.2: 3 of 6 items, about 3 min left" in log


def test_a_terminal_gets_bars_in_place_of_the_lines(study, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    study[0].run(tiny(), tmp_path, only="first")
    log = sys.stderr.getvalue()
    assert "\r" in log and "in all: 2 of 6 rows, about 4 min left" in log and ";" not in log


def test_fast_work_adds_no_line_to_a_log(capsys):
    with progress.progress("work", 1000, "items") as shown:
        for _ in range(1000):
            shown.advance(1)
    assert capsys.readouterr().err == ""
