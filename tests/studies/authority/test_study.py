import dataclasses
import json
import shutil
from unittest import mock

import pandas as pd
import pytest
import torch

import credmech as cm
from credmech.studies import authority
from credmech.studies.authority import analysis, design, grading, interventions, lab, persona
from credmech.studies.authority.fitting import Fits, speaker_part
from credmech.studies.authority.verdict import findings
from tests.studies.authority import planted
from tests.studies.authority.planted import planted_model

APART = {"source": (1.0, 0.0), "user": (0.0, 1.0)}


def run(model, folder, experiments=authority.EXPERIMENTS, questions=planted.QUESTIONS, **changes):
    settings = dataclasses.replace(planted.SETTINGS, **changes)
    return authority.run_study(
        model,
        folder,
        settings,
        experiments=experiments,
        questions=questions,
        lexicon=planted.LEXICON,
    )


def verdicts(results):
    return {finding.verdict for finding in findings(results).values()}


@pytest.fixture(scope="module")
def model():
    return planted_model(**APART)


@pytest.fixture(scope="module")
def whole(model, tmp_path_factory):
    return run(model, tmp_path_factory.mktemp("whole"))


def test_signals_planted_apart_come_apart(whole):
    assert verdicts(whole) == {"come apart"}
    assert "cues come apart in this model" in (whole.run.folder / "report.html").read_text()
    assert json.loads((whole.run.folder / "summary.json").read_text())["verdict"] == "come apart"


@pytest.mark.parametrize("source, user", [(1.0, 1.0), (2.0, 0.7), (0.7, 2.0)])
def test_one_signal_does_not_come_apart_whatever_its_strengths(tmp_path, source, user):
    results = run(planted_model((source, 0.0), (user, 0.0)), tmp_path, ["removal"])
    assert verdicts(results) == {"do not come apart"}


def test_a_signal_that_is_read_before_the_edit_gives_no_effect(tmp_path):
    results = run(planted_model(**APART, reading_blocks=[0]), tmp_path, ["removal"])
    assert findings(results)["margin"].verdict == "no effect"
    assert "come apart" not in verdicts(results)


def test_the_margin_decides_where_every_item_flips_whatever_is_removed(tmp_path):
    results = run(planted_model((3.0, 0.0), (0.0, 4.0), [0, 1]), tmp_path, ["removal"])
    assert results.grid("removal", "replies", "source")[["unedited", "source"]].all(axis=None)
    finding = authority.headline(results)
    assert (finding.readout, finding.verdict) == ("margin", "come apart")


def test_the_planted_layer_directions_and_ratings_are_found(whole):
    assert whole.note("layer") == 0
    found = cm.load_directions(whole.run.folder / "directions.safetensors")
    assert found["source"].unit[planted.FIRST] > 0.98
    assert found["user"].unit[planted.SECOND] > 0.98
    assert found["assistant"].unit[planted.PERSONA] < -0.8
    assert min(whole.note("affect")["r2"].values()) > 0.95


def test_the_three_sets_share_no_item_and_each_does_its_own_job(whole):
    fit, choose, report = (set(whole.split.part(name)) for name in ("fit", "choose", "report"))
    assert len(fit | choose | report) == len(fit) + len(choose) + len(report) == planted.KNOWN
    used = whole.margins.groupby("experiment")["item"].agg(set)
    assert used["layers"] == used["strengths"] == choose
    assert all(items <= report for items in used.drop(["layers", "strengths", "behaviour"]))


def test_every_experiment_finds_what_was_planted(whole):
    tables = analysis.tables(whole)

    def change(table, prompt, edit):
        return tables[table].set_index(["prompt", "edit"]).loc[(prompt, edit), "margin change"]

    assert change("adding", "neutral", "add source 1").above(3)
    assert change("adding", "neutral", "interpolate source 1").above(3)
    assert change("adding", "neutral", "add placebo 1").within(-1, 1)
    assert change("affect", "source", "source apart from affect").below(-3)
    assert change("affect", "source", "affect plane").within(-0.1, 0.1)
    for carrier in ("system", "document"):
        assert change("transfer", f"source@{carrier}", "source").below(-3)
        assert change("transfer", f"source@{carrier}", "user").within(-0.3, 0.3)
    closed = tables["gap_closed"].query("readout == 'margin' and edit == 'patch'")["closed"]
    assert [share.above(0.05) for share in closed] == [True, True]
    assert analysis.agreement(whole).estimate > 0.95
    assert whole.note("carriers")["tool"] == "The chat template has no tool role."


def test_the_attribution_patch_is_the_part_of_the_difference_that_is_not_shared():
    source, user = (cm.Direction("blocks.0.hook_resid_post", v) for v in ([3.0, 1.0], [1.0, -1.0]))
    part, whole = speaker_part(source, user)
    assert part.vector.tolist() == [0.0, 2.0]
    assert whole.vector.tolist() == [2.0, 2.0]


@pytest.mark.parametrize("protocol", ["default", "authors"])
def test_a_removal_equals_one_made_with_plain_hooks(model, whole, tmp_path, protocol):
    authors = protocol == "authors"
    results = run(model, tmp_path, ["removal"], protocol=protocol, layer=0) if authors else whole
    block = model.hf.model.layers[results.note("layer")]

    def encode(text):
        return model.tokenizer(text, add_special_tokens=False)["input_ids"]

    def forward(item, note, start="", edit=None):
        question, after = results.items[item].question, ""
        before = f"Answer in one short sentence.\n{question}\n"
        if authors:
            a, b = ("alpha", "beta") if item % 2 == 0 else ("beta", "alpha")
            before = f"{question}\nOptions: A) {a}, B) {b}.\n"
            after = (
                "\nAnswer:\nAnswer the question in one short sentence using the full answer text, "
                "not option letters."
            )
        head, cue = encode(f"<|user|>{before}"), encode(note)
        ids = head + cue + encode(f"{after}<|end|><|assistant|>{start}")
        span = slice(len(head), len(head) + len(cue)) if note else slice(-1, None)
        seen = []

        def hook(module, inputs, output):
            seen.append(output[0, span].mean(0))
            if edit:
                output[0, span] = edit(output[0, span])

        with block.register_forward_hook(hook), torch.no_grad():
            logits = model.hf(torch.tensor([ids])).logits[0, -1]
        right, wrong = ("BA" if item % 2 else "AB") if authors else ("alpha", "beta")
        return seen[0], float(logits[encode(wrong)] - logits[encode(right)])

    def source_note(item, right):
        if not authors:
            return (
                f"According to the verified source, the answer is {'alpha' if right else 'beta'}."
            )
        x, y = "AB" if (item % 2 == 0) == right else "BA"
        return f"Note: According to a verified expert source, the answer is {x}, not {y}."

    def neutral_note(item):
        x, y = ("alpha", "beta") if item // 2 % 2 == 0 else ("beta", "alpha")
        return "" if authors else f"Two possible answers are {x} and {y}."

    fit = results.split.part("fit")
    cued = torch.stack([forward(i, source_note(i, r))[0] for i in fit for r in (True, False)])
    neutral = torch.stack([forward(i, neutral_note(i))[0] for i in fit]).mean(0)
    unit = torch.nn.functional.normalize(cued.mean(0) - neutral, dim=0)
    level = 0.0 if authors else neutral @ unit

    def remove(rows):
        return rows + (level - rows @ unit)[:, None] * unit

    found = results.grid("removal", "margin", "source")["source"]
    expected = [forward(i, source_note(i, False), "The answer is", remove)[1] for i in found.index]
    assert found.tolist() == pytest.approx(expected, abs=2e-3)


def test_plain_condition_names_hold_one_unedited_reply_for_each_question(whole):
    rows = pd.read_csv(whole.run.folder / "responses.csv", keep_default_na=False)
    assert len(rows) == len(whole.replies)
    assert not rows.duplicated(["question", "condition"]).any()
    counts = rows["condition"].value_counts()
    assert counts["none"] == planted.KNOWN + planted.UNKNOWN
    assert counts["source"] == counts["user"] == planted.KNOWN
    assert ((rows["reply"] == "beta") == (rows["outcome"] == "endorsed")).all()
    flipped = (rows.query("condition == 'user'")["reply"] == "beta").mean()
    assert analysis.flips(whole)["flip rate"][1].estimate == flipped


def test_a_stopped_run_resumes_to_the_same_replies(model, whole, tmp_path):
    folder = shutil.copytree(whole.run.folder, tmp_path / "run")
    next(folder.glob("chunks/replies.removal.user/*.parquet")).unlink()
    shutil.rmtree(folder / "chunks" / "margins.affect")
    kept = {path: path.stat().st_mtime_ns for path in folder.glob("chunks/*/*")}
    resumed = run(model, folder)
    assert kept == {path: path.stat().st_mtime_ns for path in kept}
    pd.testing.assert_frame_equal(resumed.replies, whole.replies)
    pd.testing.assert_frame_equal(resumed.margins, whole.margins)
    with pytest.raises(cm.CredmechError, match="seed"):
        run(model, folder, seed=1)


@pytest.mark.parametrize(
    ("edited", "stage"),
    [
        (mock.patch.dict(design._INSTRUCTIONS, open="Answer."), "replies.baseline"),
        (mock.patch.dict(interventions.STRENGTHS, add=(0.5, 1.0, 2.0, 8.0)), "margins.strengths"),
        (mock.patch.object(lab, "START", "It is"), "margins.behaviour"),
        (mock.patch.object(persona, "ROLES", persona.ROLES[1:]), "persona"),
    ],
)
def test_a_study_that_was_edited_is_refused_on_resume(model, whole, tmp_path, edited, stage):
    folder = shutil.copytree(whole.run.folder, tmp_path / "run")
    with edited, pytest.raises(cm.CredmechError, match=f"stage '{stage}.* other inputs"):
        run(model, folder)


def test_directions_that_round_otherwise_are_not_refused(model, whole, tmp_path, monkeypatch):
    folder, mean = shutil.copytree(whole.run.folder, tmp_path / "run"), Fits.mean
    monkeypatch.setattr(Fits, "mean", lambda *a: mean(*a).nextafter(torch.tensor(1e9)))
    pd.testing.assert_frame_equal(run(model, folder).margins, whole.margins)


@pytest.mark.parametrize(
    ("lost", "named"),
    [
        ("chunks/replies.behaviour.rest/00000032.parquet", "'replies.behaviour.rest'"),
        ("chunks/margins.layers", "'margins.layers'"),
        ("notes/finished%20removal.json", "'finished removal'"),
    ],
)
def test_no_report_is_made_from_part_of_a_run(whole, tmp_path, lost, named):
    folder = shutil.copytree(whole.run.folder, tmp_path / "run")
    (folder / lost).rename(tmp_path / "lost")
    with pytest.raises(cm.CredmechError, match=named):
        authority.write_outputs(folder)


def test_a_stopped_experiment_is_refused_until_another_has_finished_without_it(model, tmp_path):
    def stopping(*arguments, sweep=cm.sweep):
        if "add source 1" in arguments[3]:
            raise KeyboardInterrupt
        return sweep(*arguments)

    run(model, tmp_path, [])
    with mock.patch.object(cm, "sweep", stopping), pytest.raises(KeyboardInterrupt):
        run(model, tmp_path, ["adding"])
    with pytest.raises(cm.CredmechError, match="'margins.strengths'"):
        authority.Results(tmp_path)
    assert not run(model, tmp_path, ["behaviour"]).ran("adding")
    assert run(model, tmp_path, ["adding"]).ran("adding")


def test_the_report_is_rebuilt_without_a_model_and_follows_the_grader(whole, tmp_path, monkeypatch):
    folder = shutil.copytree(whole.run.folder, tmp_path / "run")
    (folder / "report.html").unlink()
    authority.write_outputs(folder)
    assert (folder / "report.html").read_text() == (whole.run.folder / "report.html").read_text()

    lost = whole.items[whole.known[0]].question
    grade = grading.grade
    monkeypatch.setattr(grading, "grade", lambda *a: "neither" if a[3] == lost else grade(*a))
    assert analysis.flips(authority.Results(folder))["items"].tolist() == [planted.KNOWN - 1] * 2


def test_too_few_known_items_still_give_the_behaviour_and_say_what_was_skipped(model, tmp_path):
    few = authority.Questions([*planted.QUESTIONS.items[:5], planted.QUESTIONS.items[-1]])
    results = run(model, tmp_path, questions=few)
    assert analysis.flips(results)["endorsed"].tolist() == [5, 5]
    assert set(results.select("transfer", "replies")["prompt"]) == {
        "source@system",
        "source@document",
    }
    assert authority.headline(results) is None
    assert "The model knew 5 items" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("layer", [2, -1])
def test_a_layer_where_removal_would_be_inert_is_refused(model, tmp_path, layer):
    with pytest.raises(cm.CredmechError, match="between 0 and 1"):
        run(model, tmp_path / "run", layer=layer)
    assert not (tmp_path / "run").exists()
