"""Folders from before the study was made of stages. `tests/version1/test_folders.py` made them."""

import shutil
import tarfile
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
from typer.testing import CliRunner

import credmech as cm
from credmech.cli import app
from credmech.store.runs import read_run
from credmech.studies import authority
from credmech.studies.authority.report import upgrade
from tests.studies.authority import planted

pytestmark = pytest.mark.slow

ACTIVATIONS = ("cue", "each", "persona", "words")
each_format = pytest.mark.parametrize("old", [1, 2], indirect=True)


@pytest.fixture
def old(request, tmp_path):
    with tarfile.open(Path(__file__).parents[2] / f"version{request.param}/folders.tar.xz") as tar:
        own = [member for member in tar if "authority" in Path(member.name).parts]
        tar.extractall(tmp_path, own, filter="data")
    if request.param == 2:
        (tmp_path / "authority/report.html").unlink()  # It was cut short, so it counts as a user's.
    return tmp_path / "authority"


def tables(folder):
    return {path: pd.read_csv(path) for path in folder.rglob("*.csv")}


def without_bounds_of_paired_rates(table):
    """They were a bootstrap's then."""
    table = table.drop(columns=table.filter(regex="(flip|accuracy) change (low|high)").columns)
    if "readout" in table:
        bounds = table.filter(regex=" (low|high)$").columns
        table.loc[table["readout"] == "replies", bounds] = 0.0
    return table


def assert_tables_stay(folder, before, within):
    now = tables(folder)
    assert len(before) == 18 and now.keys() == {*before, folder / "tables/worst_case.csv"}
    for path, table in before.items():
        kept = now[path].iloc[:, : table.shape[1]]
        kept, table = (without_bounds_of_paired_rates(each) for each in (kept, table))
        pd.testing.assert_frame_equal(kept, table, atol=within, rtol=0, obj=str(path))


def run(model, folder, experiments):
    """A config's digest follows the version of transformers, which may have moved on since."""
    described = model.describe() | {"config": read_run(folder).settings["model"]["config"]}
    data = {"questions": planted.QUESTIONS, "lexicon": planted.LEXICON}
    with mock.patch.object(model, "describe", return_value=described):
        return authority.run_study(model, folder, planted.SETTINGS, experiments=experiments, **data)


@pytest.mark.parametrize("old", [1], indirect=True)
def test_a_report_gives_the_tables_that_were_written_then(old):
    before = tables(old)
    for path in list(before)[::2]:
        path.unlink()
    CliRunner().invoke(app, ["report", str(old)], catch_exceptions=False)
    assert_tables_stay(old, before, 1e-9)
    assert "</html>" in (old / "report.html").read_text("utf-8")


@each_format
def test_any_stage_or_note_that_is_gone_is_missed_with_no_ledger(old):
    shutil.rmtree(old / "ledger", ignore_errors=True)
    stages = [p.name for p in (old / "chunks").iterdir() if not p.name.startswith(ACTIVATIONS)]
    parts = upgrade.record(read_run(old)).tables.values()
    assert sorted(part for own in parts for part in own) == sorted(stages)
    for lost in ("chunks/replies.baseline.000040", "chunks/margins.layers", "notes/layer.json"):
        (old / lost).rename(old / "aside")
        with pytest.raises(cm.CredmechError, match=f"'{Path(lost).name.removesuffix('.json')}'"):
            authority.write_outputs(old)
        (old / "aside").rename(old / lost)


@pytest.mark.parametrize("old", [2], indirect=True)
def test_a_run_that_lost_the_note_of_a_finished_experiment_has_no_report(old):
    (old / "notes/finished%20removal.json").unlink()
    with pytest.raises(cm.CredmechError, match="'finished removal'"):
        authority.write_outputs(old)


@pytest.mark.filterwarnings("ignore:.*was begun with")
@each_format
def test_a_stage_that_is_asked_for_is_computed_anew_and_the_others_stay(old, model):
    then, before = tables(old), authority.STUDY.read(old)
    shutil.rmtree(old / "chunks" / "margins.adding")
    after = run(model, old, ["adding"])
    assert after.notes == before.notes and (old / "chunks" / "adding.margins.adding").is_dir()
    assert_tables_stay(old, then, 1e-3)


@pytest.mark.parametrize("old", [2], indirect=True)
def test_every_experiment_gives_the_rows_and_factors_that_it_gave_then(old, whole):
    before = authority.STUDY.read(old)
    pd.testing.assert_frame_equal(whole.margins, before.margins, atol=1e-3)
    pd.testing.assert_frame_equal(whole.replies, before.replies)
