"""The recipes, at small sizes. On GPT-2 they find the published heads and MLPs."""

import pandas as pd
import pytest

import credmech as cm
from tests.recipes import run_recipe
from tests.support import close
from tests.tiny import checkpoint

pytestmark = pytest.mark.slow


def test_ioi_has_the_heads_of_wang_et_al(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["ioi_circuit.py", str(tmp_path)])
    heads = run_recipe("examples/ioi_circuit", PAIRS=4, EDGES=0)["heads"]
    assert set(heads["name movers"]) == set(heads["direct effects"]) == {"a9.h6", "a9.h9", "a10.h0"}
    assert set(heads["negative name movers"]) == {"a10.h7", "a11.h10"}
    assert set(heads["S-inhibition heads"]) == {"a7.h3", "a7.h9", "a8.h6", "a8.h10"}


def test_greater_than_has_the_mlps_of_hanna_et_al(tmp_path, monkeypatch):
    frame, years = "The war lasted from the year 17{:02} to the year 17", [32, 45, 58, 64, 73]
    table = {"clean": map(frame.format, years), "corrupted": frame.format(1), "label": years}
    pd.DataFrame(table).to_csv(tmp_path / "pairs.csv")
    monkeypatch.setattr("sys.argv", ["greater_than.py", str(tmp_path / "pairs.csv"), str(tmp_path)])
    variables = run_recipe("examples/greater_than", PAIRS=3, EDGES=200)
    writers = variables["circuit"].edges.query("target == 'logits'")["source"]
    assert {"m8", "m9", "m10", "m11", "a9.h1"} <= set(writers[:7])
    assert variables["share"].estimate > 0.7


def test_the_colour_circuit_is_saved_with_its_curve(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["colour_circuit.py", str(tmp_path)])
    tiny = repr(str(checkpoint("smolvlm")))
    variables = run_recipe("examples/colour_circuit", MODEL=tiny, PAIRS=3, EDGES=100, ROUNDS=0)
    circuit = cm.load_result(tmp_path / "circuit.safetensors")
    scores = cm.score(variables["model"], variables["clean"], variables["readout"])
    close(circuit.found[-1], scores[circuit.held_out])  # The largest is the whole graph.
