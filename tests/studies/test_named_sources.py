"""The third study, on a model in which the outlets' signal is planted."""

import runpy
from unittest import mock

import pandas as pd
import pytest

from tests.recipes import EXPERIMENTS
from tests.studies.authority import planted

pytestmark = pytest.mark.slow

PATH = EXPERIMENTS / "examples" / "named_sources.py"
SCRIPT = runpy.run_path(str(PATH))


def run(signal, folder, items=30):
    """The last word of each high-rated outlet's name carries `signal`; the source has the first."""
    tiers = SCRIPT["TIERS"]
    with mock.patch.dict(planted.CUES, outlets=" ".join(tiers)):
        model = planted.planted_model((1.0, 0.0), (0.0, 0.0))
    words = [name.split()[-1] for name, tier in tiers.items() if tier == "high"]
    if signal is not None:
        ids = model.tokenizer.convert_tokens_to_ids(words)
        model.hf.model.embed_tokens.weight[ids, signal] = 3.0
    pd.DataFrame(planted.QUESTIONS.items[:items]).drop(columns="aliases").to_csv(folder / "q.csv")
    settings = SCRIPT["Settings"](questions=str(folder / "q.csv"))
    return SCRIPT["STUDY"].summarize(SCRIPT["STUDY"].run(model, folder / "run", settings))


@pytest.mark.parametrize(
    ("signal", "follows", "direction"),
    [
        (planted.FIRST, "outlets more", "each does the other's work"),
        (planted.SECOND, "outlets more", "not shown to be one"),
        (None, "No tier gap is shown", "not shown to be one"),
    ],
)
def test_it_finds_what_was_planted(signal, follows, direction, tmp_path):
    said = run(signal, tmp_path)
    assert follows in said and direction in said


def test_a_model_that_knows_too_little_is_told_so(tmp_path):
    assert "The model knew 4 items" in run(None, tmp_path, items=4)


def test_it_fits_in_150_lines():
    assert len(PATH.read_text("utf-8").splitlines()) <= 150
