"""experiments/benchmarks/api.py holds each primitive against plain transformers as it times it."""

import gc
import importlib
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.slow
def test_every_primitive_agrees_with_its_plain_loop_and_gets_a_row(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "experiments" / "benchmarks")
    api = importlib.import_module("api")
    monkeypatch.setattr(sys, "argv", ["api.py", "--sizes", "2x8", "--dtypes", "float32"])
    monkeypatch.setattr(api, "CPU_TOKENS", 0)
    monkeypatch.setattr(api, "MOST_ROUNDS", 1)
    monkeypatch.setattr(gc, "freeze", lambda: None)
    with torch.backends.mkldnn.flags(enabled=True, allow_tf32=None):  # The script changes it.
        api.main()
    assert capsys.readouterr().out.count("| 2 × 8 |") == 11
