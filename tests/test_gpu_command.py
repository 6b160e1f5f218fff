"""experiments/benchmarks/gpu.py at its small sizes. sparsify is not in the `dev` extra."""

import sys
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow


@pytest.fixture
def script(monkeypatch):
    """Import one of the benchmarks' modules, on a machine that shows no GPU."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "experiments" / "benchmarks")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with torch.random.fork_rng(devices=[]):
        yield import_module


@pytest.fixture
def command(script, tmp_path, capsys):
    def run(*args):
        status = script("gpu").main([*args, "--small", "--out", str(tmp_path)])
        report = (tmp_path / "gpu.md").read_text("utf-8")
        assert capsys.readouterr().out.endswith(report)
        return status, [line[2:-2].split(" | ") for line in report.splitlines() if "|" in line]

    return run


@pytest.fixture
def in_process(script, monkeypatch):
    """Parts run in this process, which saves their imports."""

    def run(part, out, options, limit):
        script("gpu_part").run(part, out, "cpu", True, "--profile" in options)
        return script("gpu_results").Findings.load(out / f"{part}.json")

    monkeypatch.setattr(script("gpu"), "run", run)


def test_transformer_lens_and_saelens_get_our_results(command, in_process):
    status, rows = command("patching", "transformer-lens", "sae", "saelens")
    figures = [row for row in rows if row[0].startswith(("Tiny", "SAE"))]
    assert [row[5] for row in figures] == ["20×", "20×", "", "", "", ""]
    assert {row[-1] for row in figures} <= {"met", "missed", "results agree"}
    assert status == 0


def test_a_wrong_result_fails_however_fast(script, command, in_process, monkeypatch):
    tools = script("sae_tools")
    monkeypatch.setattr(tools, "Trainer", lambda *a, _new=tools.Trainer, k, **o: _new(*a, k=4, **o))
    status, rows = command("sae", "saelens")
    assert (status, rows[-1][-1]) == (1, "**results differ**")


def test_a_missing_peer_and_a_full_card_lose_no_other_figure(
    script, command, in_process, monkeypatch, tmp_path
):
    def run_out(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    monkeypatch.setitem(sys.modules, "schedulefree", None)
    monkeypatch.setattr(script("sae_tools"), "saelens", run_out)
    status, rows = command("sae", "sparsify", "saelens", "--profile")
    assert status == 1
    assert [row[2] for row in rows[2:5]] == [
        "done",
        "**failed**: schedulefree is not installed",
        "**failed**: out of memory",
    ]
    assert " ms " in rows[-1][1]
    assert rows[-1][-1] == "SAELens: out of memory"
    assert "aten::topk" in (tmp_path / "sae.profile.txt").read_text("utf-8")


@pytest.mark.parametrize(
    ("seconds", "value", "verdict"),
    [(20.0, 1.0, "met"), (19.9, 1.0, "missed"), (99.0, float("nan"), "**results differ**")],
)
def test_the_verdict_follows_from_the_times_and_results(script, seconds, value, verdict):
    figure = partial(script("gpu_results").Figure, "work", target=20, tolerance=0.1, fault=None)
    ours = figure("credmech", seconds=1.0, values=[value])
    peer = figure("peer", seconds=seconds, values=[1.05])
    assert script("gpu_results").figure_table([ours, peer]).endswith(f"| {verdict} |")


def test_skipped_tests_are_a_failure(command):
    status, rows = command("tests")
    assert status == 1
    assert rows[-1][-1].endswith("skipped; Skipped: no GPU")


def test_a_part_is_stopped_at_its_limit_and_shows_no_earlier_run(script, command, tmp_path):
    results = script("gpu_results")
    results.Findings([results.Figure("old", "credmech", seconds=1.0)]).save(tmp_path / "sae.json")
    status, rows = command("sae", "saelens", "--minutes", "1e-9")
    assert status == 1
    assert [row[-1] for row in rows[2:]] == ["**failed**: stopped at its limit of 0 s"] * 2


def test_the_full_sizes_need_a_gpu(script):
    with pytest.raises(SystemExit, match="no CUDA GPU"):
        script("gpu").main([])
