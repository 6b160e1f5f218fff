from dataclasses import replace

import pandas as pd
import pytest

from credmech.studies import authority
from tests.studies.authority import planted


@pytest.fixture(scope="session")
def model():
    """The source and the user cue carry a signal each."""
    return planted.planted_model((1.0, 0.0), (0.0, 1.0))


@pytest.fixture(scope="session")
def whole(model, tmp_path_factory):
    """The results of every experiment on it."""
    data = {"questions": planted.QUESTIONS, "lexicon": planted.LEXICON}
    return authority.run_study(model, tmp_path_factory.mktemp("whole"), planted.SETTINGS, **data)


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A folder with that model, its lexicon, its questions and thirty of those."""
    folder = tmp_path_factory.mktemp("planted")
    model = planted.planted_model((1.0, 0.0), (0.0, 1.0))  # Saving changes a model's config.
    model.hf.save_pretrained(folder / "model")
    model.tokenizer.save_pretrained(folder / "model")
    questions = pd.DataFrame(planted.QUESTIONS.items).drop(columns="aliases")
    questions.to_csv(folder / "questions.csv")
    questions[:30].to_csv(folder / "thirty.csv")
    planted.LEXICON.table.to_csv(folder / "lexicon.csv")
    return folder


@pytest.fixture
def no_report(monkeypatch):
    """On so small a model, drawing the report is much of a run."""
    monkeypatch.setattr(authority.study, "STUDY", replace(authority.STUDY, report=[]))
