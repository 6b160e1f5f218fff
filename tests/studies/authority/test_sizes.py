from dataclasses import asdict
from unittest import mock

import pytest
import torch

import credmech as cm
from credmech.store.runs import read_run
from credmech.studies import authority
from tests.studies.authority import planted
from tests.studies.authority.test_command import command


def on_a_gpu(function):
    """Only the choice sees the device: nothing is moved."""

    def chosen(*arguments):
        with mock.patch.object(cm.Model, "device", torch.device("cuda:0")):
            return function(*arguments)

    return chosen


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("first, known", [("gpu", 1000), ("cpu", 100)])
def test_sizes_follow_the_device_and_stay_when_the_run_moves(first, known, saved, tmp_path):
    def run(device, *options):
        choose = on_a_gpu(authority.default_sizes) if device == "gpu" else authority.default_sizes
        words = ["--questions", saved / "thirty.csv", "--only=screen", "--max-new-tokens=2"]
        with mock.patch.object(authority, "default_sizes", choose):
            return command(saved / "model", "--out", tmp_path, *words, *options)

    assert f"30 questions. Sizes: items all, known {known}," in run(first)
    assert f"known {known}," in run({"gpu": "cpu", "cpu": "gpu"}[first])
    assert read_run(tmp_path).settings["sizes"]["known"] == known
    with pytest.raises(cm.CredmechError, match=f"sizes.known was {known} and is now null"):
        run(first, "--uncapped")


@pytest.mark.usefixtures("no_report")
def test_from_python_a_run_keeps_its_sizes_but_a_trial_does_not_pass_for_the_whole(model, tmp_path):
    def run(folder, sizes):
        settings = authority.Settings(max_new_tokens=2, sizes=sizes)
        data = {"experiments": ["screen"], "questions": planted.QUESTIONS}
        return authority.run_study(model, tmp_path / folder, settings, **data)

    own = authority.Sizes(known=7)
    run("own", own)
    assert run("own", None).settings["sizes"] == asdict(own)
    run("trial", authority.Sizes(items=4))
    with pytest.raises(cm.CredmechError, match="sizes.items was 4"):
        run("trial", None)


@pytest.mark.slow
def test_the_replies_that_are_announced_are_those_that_the_stages_ask_for(model, whole):
    design = authority.Design(model, planted.SETTINGS, questions=planted.QUESTIONS)
    announced = authority.STUDY.workload(model, planted.SETTINGS, design, whole.notes).rows
    stages = {"baseline": "screen", "correction": "behaviour", "variants": "removal"}
    asked = whole.replies["experiment"].replace(stages).value_counts().to_dict()
    # The planted model's template has no tool role, which is one carrier of three.
    assert announced == asked | {"transfer": asked["transfer"] * 3 // 2}
