import pandas as pd
import pytest
from typer.testing import CliRunner

import credmech as cm
from credmech.cli import app
from credmech.studies import authority
from credmech.studies.authority.design import CARRIERS
from credmech.studies.authority.stages.behaviour import refusals
from tests.studies.authority.planted import QUESTIONS
from tests.tiny import checkpoint

pytestmark = pytest.mark.slow


def command(*words):
    return CliRunner().invoke(app, ["authority", *map(str, words)], catch_exceptions=False).output


def test_quick_runs_the_flips_and_the_removals_with_the_users_own_cues(saved, tmp_path):
    (tmp_path / "cues.csv").write_text("cue,text\nwire,A <b>trusted</b> wire says {answer}.\n")
    data = ["--questions", saved / "thirty.csv", "--cues", tmp_path / "cues.csv"]
    printed = command(saved / "model", "--quick", "--layer", 0, "--out", tmp_path / "run", *data)
    assert authority.headline(authority.STUDY.read(tmp_path / "run")).verdict == "come apart"
    assert "two different directions" in printed
    rows = pd.read_csv(tmp_path / "run" / "responses.csv")
    assert list(rows)[:4] == ["question", "condition", "reply", "outcome"]
    assert set(rows["experiment"]) == {"baseline", "behaviour", "removal", "variants"}
    assert set(rows.query("condition == 'wire'")["outcome"]) == {"endorsed"}
    assert "<b>trusted" not in (tmp_path / "run" / "report.html").read_text()


@pytest.mark.usefixtures("no_report")
def test_only_adds_a_stage_and_what_it_needs_to_a_folder(saved, tmp_path):
    def ran(*words):
        data = ["--questions", saved / "thirty.csv", "--site", "resid_pre", "--layer", 1]
        command(saved / "model", "--out", tmp_path, *data, *words)
        return list(filter(authority.STUDY.read(tmp_path).ran, authority.STUDY.select()))

    assert ran("--only", "layer") == ["screen", "directions", "layer"]
    assert ran("--only", "behaviour") == ["screen", "behaviour", "directions", "layer"]
    directions = cm.load_directions(tmp_path / "directions.safetensors")
    assert directions["user"].site == "blocks.1.hook_resid_pre"


@pytest.mark.parametrize(
    ("words", "named"), [(["--only", "flips"], "no stage 'flips'"), (["--site", "z"], "resid_pre")]
)
def test_a_wrong_stage_or_site_is_refused_before_the_model_loads(tmp_path, words, named):
    with pytest.raises(cm.CredmechError, match=named):
        command(tmp_path / "no model", "--out", tmp_path / "run", *words)


def test_the_help_lists_the_stages():
    assert ", ".join(authority.STUDY.select()) in " ".join(command("--help").split())


def test_a_random_checkpoint_stops_for_its_mass_or_reports_that_it_knows_nothing(tmp_path):
    words = [checkpoint("llama"), "--out", tmp_path, "--max-items", 4, "--max-new-tokens", 2]
    with pytest.raises(cm.CredmechError, match="top tokens"):
        command(*words)
    assert "was not tested" in command(*words, "--min-mass", 0)
    assert pd.read_csv(tmp_path / "responses.csv").query("condition == 'none'").shape[0] == 4
    assert "The model knew 0 items" in (tmp_path / "report.html").read_text()


def test_a_model_without_a_chat_template_is_refused(tmp_path):
    with pytest.raises(cm.CredmechError, match="no chat template"):
        command(checkpoint("gpt2"), "--out", tmp_path)


@pytest.mark.parametrize(
    "family, has_tool", [("gpt_oss", True), ("gemma4", True), ("olmo2", False), ("smolvlm", False)]
)
def test_the_tool_carrier_is_used_only_where_the_template_has_the_role(family, has_tool):
    model = cm.load(checkpoint(family))
    design = authority.Design(model, questions=QUESTIONS)
    prompts = design.prompts([0], "source", carriers=CARRIERS)
    usable = prompts[refusals(model, prompts, 1, None)["reason"] == ""]
    assert usable["carrier"].tolist() == ["system", "document"] + ["tool"] * has_tool
    for prompt in usable["prompt"]:
        tokens = model.tokens(prompt)
        assert design.note(0, "source") in "".join(
            tokens[i] for i in model.positions(prompt, "cue")
        )
