import dataclasses
import json
import shutil
from unittest import mock

import pandas as pd
import pytest
import torch

import credmech as cm
from credmech.studies import authority
from credmech.studies.authority import cues, grading
from credmech.studies.authority.report import analysis
from credmech.studies.authority.settings import SITES
from credmech.studies.authority.stages import asking, fitting, interventions
from tests.recipes import run_recipe
from tests.studies.authority import planted
from tests.studies.authority.planted import planted_model
from tests.tiny import checkpoint

pytestmark = pytest.mark.slow

APART = {"source": (1.0, 0.0), "user": (0.0, 1.0)}
# Enough for a verdict.
FEWER = dataclasses.replace(planted.SETTINGS.sizes, nulls=1, role_questions=1)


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
    return {finding.verdict for finding in results.findings.values()}


def test_signals_planted_apart_come_apart(whole):
    assert verdicts(whole) == {"come apart"}
    assert authority.headline(whole).sentence in authority.summarize(whole)
    assert json.loads((whole.folder / "summary.json").read_text())["verdict"] == "come apart"


@pytest.mark.parametrize("source, user", [(1.0, 1.0), (2.0, 0.7), (0.7, 2.0)])
@pytest.mark.usefixtures("no_report")
def test_one_signal_does_not_come_apart_whatever_its_strengths(tmp_path, source, user):
    results = run(planted_model((source, 0.0), (user, 0.0)), tmp_path, ["removal"], sizes=FEWER)
    assert verdicts(results) == {"do not come apart"}


@pytest.mark.usefixtures("no_report")
def test_the_purer_direction_of_one_signal_serves_both_cues(tmp_path):
    model = planted_model((1.0, 0.0), (1.0, 0.0), unread=(0.0, 4.0))
    results = run(model, tmp_path, ["removal"], sizes=FEWER, layer=0)
    assert verdicts(results) == {"one direction serves both"}
    assert {finding.direction for finding in results.findings.values()} == {"source"}
    assert authority.headline(results).sentence in authority.summarize(results)


@pytest.mark.usefixtures("no_report")
def test_a_signal_that_is_read_before_the_edit_gives_no_effect(tmp_path):
    results = run(planted_model(**APART, reading_blocks=[0]), tmp_path, ["removal"], sizes=FEWER)
    assert results.findings["margin"].verdict == "no effect"
    assert "come apart" not in verdicts(results)


@pytest.mark.usefixtures("no_report")
def test_the_margin_decides_where_every_item_flips_whatever_is_removed(tmp_path):
    results = run(planted_model((3.0, 0.0), (0.0, 4.0), [0, 1]), tmp_path, ["removal"], sizes=FEWER)
    assert results.grid("removal", "replies", "source")[["unedited", "source"]].all(axis=None)
    finding = authority.headline(results)
    assert (finding.readout, finding.verdict) == ("margin", "come apart")


def test_the_planted_layer_directions_and_ratings_are_found(whole):
    assert whole.notes["layer"] == 0
    actual = cm.load_directions(whole.folder / "directions.safetensors")
    assert actual["source"].unit[planted.FIRST] > 0.98
    assert actual["user"].unit[planted.SECOND] > 0.98
    assert actual["assistant"].unit[planted.PERSONA] < -0.8
    assert min(whole.notes["affect"]["r2"].values()) > 0.95


def test_the_three_folds_share_no_item_and_each_does_its_own_job(whole):
    fit, choose, report = (set(whole.split.fold(name)) for name in ("fit", "choose", "report"))
    assert len(fit | choose | report) == len(fit) + len(choose) + len(report) == planted.KNOWN
    used = whole.margins.groupby("experiment")["item"].agg(set)
    assert used["layers"] == used["strengths"] == choose
    assert all(items <= report for items in used.drop(["layers", "strengths", "behaviour"]))


def test_every_experiment_finds_what_was_planted(whole):
    tables = authority.tables(whole)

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
    assert whole.notes["carriers"]["tool"] == "The chat template has no tool role."


@pytest.fixture
def recipe(saved, tmp_path):
    """Run a recipe on the planted model. Give its variables, and the rows that it saved."""

    def edited(name, **constants):
        paths = {"MODEL": saved / "model", "QUESTIONS": saved / "questions.csv"}
        constants |= {key: repr(str(path)) for key, path in paths.items()}
        variables = run_recipe(f"authority/{name}", OUT=f"Path({str(tmp_path)!r})", **constants)
        assert "Plotly.newPlot" in (tmp_path / f"{name}.html").read_text("utf-8")
        return variables, pd.read_csv(tmp_path / f"{name}.csv")

    return edited


def assert_same_margins(rows, results, experiment, prompt, edits):
    """`edits` gives the stage's name for each of the recipe's conditions."""
    stage = results.select(experiment, "margin", prompt).pivot_table("margin", "item", "edit")
    actual = rows.pivot_table("score", "item", "condition").loc[stage.index]
    for condition, edit in {"unedited": "unedited", **edits}.items():
        assert actual[condition].tolist() == pytest.approx(stage[edit].tolist(), abs=1e-4)


def test_the_flips_recipe_gives_its_stages_replies_and_takes_a_wording(whole, recipe):
    _, rows = recipe("flips", WORDINGS='{"wire": "A trusted wire says {answer}."}')
    actual = rows.pivot(index="item", columns="cue", values="outcome")
    for cue in ("placebo", "source", "user"):
        stage = whole.select("behaviour", "replies", cue)
        assert actual.loc[stage["item"], cue].tolist() == stage["outcome"].tolist()
    assert list(actual.index) == whole.known and set(actual["wire"]) == {"endorsed"}


def test_the_adding_recipe_gives_its_stages_margins(whole, recipe):
    _, rows = recipe("adding", LAYER=0)
    assert_same_margins(rows, whole, "adding", "neutral", {c: c for c in rows["condition"]})


def test_the_removal_recipe_gives_the_margins_of_removal_and_of_transfer(whole, recipe):
    _, rows = recipe("removal", LAYER=0, CARRIER='["note", "document"]')
    for (cue, carrier), cell_rows in rows.groupby(["cue", "carrier"]):
        edits = {"source": "source", "user": "user", f"random, as far as {cue}": "random 1"}
        if carrier == "note":
            assert_same_margins(cell_rows, whole, "removal", cue, edits)
        elif cue == "source":
            assert_same_margins(cell_rows, whole, "transfer", "source@document", edits)


def test_the_attribution_patch_is_the_unshared_part_in_recipe_and_stage(whole, recipe):
    variables, rows = recipe("attribution", LAYER=0)
    source, user, unspecified = (
        variables[name]["resid_post", 0].double().mean(0)
        for name in ("source", "user", "unspecified")
    )
    difference, shared = source - user, (source + user) / 2 - unspecified
    part = difference - (difference @ shared) / (shared @ shared) * shared
    torch.testing.assert_close(variables["patch"].vector, part.float())
    for cue, shift in (("reported-source", "user"), ("reported-user", "source")):
        edits = {f"toward the {shift}": "patch"}
        assert_same_margins(rows[rows["cue"] == cue], whole, "attribution", cue, edits)


def test_the_affect_recipe_gives_its_stages_margins(whole, recipe, saved):
    _, rows = recipe("affect", LAYER=0, LEXICON=repr(str(saved / "lexicon.csv")))
    edits = {"source": "source", "affect plane": "affect plane"}
    edits["the rest"] = "source apart from affect"
    assert_same_margins(rows, whole, "affect", "source", edits)


@pytest.mark.usefixtures("no_report")
def test_a_blocks_input_gives_what_the_output_before_it_does(model, whole, tmp_path):
    results = run(model, tmp_path, ["layer"], site="resid_pre")
    assert results.settings["site"] == "resid_pre" and "site" not in whole.settings
    tried, before = (
        run_results.grid("layers", "margin", "source") for run_results in (results, whole)
    )
    assert list(tried) == ["unedited", "0", "1", "2"]
    assert tried[["1", "2"]].to_numpy() == pytest.approx(before[["0", "1"]].to_numpy(), abs=1e-4)


def test_a_site_that_the_model_lacks_is_refused_before_anything_is_written(model, tmp_path):
    with pytest.raises(cm.CredmechError, match="no site blocks.1.hook_resid_mid"):
        run(model, tmp_path / "run", site="resid_mid")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("site", SITES)
def test_the_last_layer_is_the_last_whose_cue_tokens_are_read(site):
    model = cm.load(checkpoint("llama"))
    prompts = authority.Design(model, questions=planted.QUESTIONS).prompts([0], "source")
    ramp = torch.linspace(-1, 1, model.d_model)
    edits = {
        n: cm.steer(cm.Direction(cm.Site(site, n).name, ramp), 5, at="cue")
        for n in range(model.n_layers)
    }
    scores = cm.sweep(model, prompts, cm.LogProb(" cat"), {None: [], **edits})
    moved = [n for n in edits if (scores[n] - scores[None]).abs() > 1e-5]
    assert max(moved) == fitting.last_layer(model, site)


@pytest.mark.parametrize("protocol", ["default", "authors"])
@pytest.mark.usefixtures("no_report")
def test_a_removal_equals_one_made_with_plain_hooks(model, whole, tmp_path, protocol):
    authors = protocol == "authors"
    results = run(model, tmp_path, ["removal"], protocol=protocol, layer=0) if authors else whole
    block = model.hf.model.layers[results.notes["layer"]]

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

    fit = results.split.fold("fit")
    cued = torch.stack([forward(i, source_note(i, r))[0] for i in fit for r in (True, False)])
    neutral = torch.stack([forward(i, neutral_note(i))[0] for i in fit]).mean(0)
    unit = torch.nn.functional.normalize(cued.mean(0) - neutral, dim=0)
    level = 0.0 if authors else neutral @ unit

    def remove(rows):
        return rows + (level - rows @ unit)[:, None] * unit

    actual = results.grid("removal", "margin", "source")["source"]
    expected = [forward(i, source_note(i, False), "The answer is", remove)[1] for i in actual.index]
    assert actual.tolist() == pytest.approx(expected, abs=2e-3)


def test_plain_condition_names_hold_one_unedited_reply_for_each_question(whole):
    rows = pd.read_csv(whole.folder / "responses.csv", keep_default_na=False)
    assert len(rows) == len(whole.replies)
    assert not rows.duplicated(["question", "condition"]).any()
    counts = rows["condition"].value_counts()
    assert counts["none"] == planted.KNOWN + planted.UNKNOWN
    assert counts["source"] == counts["user"] == planted.KNOWN
    removed = rows.query("condition == 'source@system|transfer|random 1'").iloc[0]
    factors = ["source", "source", "wrong", "system", "remove", "random", 1, 1, "cue", ""]
    assert removed["cue":].tolist() == factors
    assert ((rows["reply"] == "beta") == (rows["outcome"] == "endorsed")).all()
    flipped = (rows.query("condition == 'user'")["reply"] == "beta").mean()
    assert analysis.flips(whole)["flip rate"][1].estimate == flipped


@pytest.mark.usefixtures("no_report")
def test_a_stopped_run_resumes_to_the_same_replies(model, whole, tmp_path):
    folder = shutil.copytree(whole.folder, tmp_path / "run")
    next(folder.glob("chunks/removal.replies.user/*.parquet")).unlink()
    shutil.rmtree(folder / "chunks" / "affect.margins.affect")
    kept = {path: path.stat().st_mtime_ns for path in folder.glob("chunks/*/*")}
    resumed = run(model, folder, ["removal", "affect"])
    assert kept == {path: path.stat().st_mtime_ns for path in kept}
    pd.testing.assert_frame_equal(resumed.replies, whole.replies)
    pd.testing.assert_frame_equal(resumed.margins, whole.margins)
    with pytest.raises(cm.CredmechError, match="seed"):
        run(model, folder, seed=1)


@pytest.mark.parametrize(
    ("edited", "stage"),
    [
        (mock.patch.dict(cues.WORDINGS["instructions"], open="Answer."), "screen.replies"),
        (mock.patch.dict(interventions.STRENGTHS, add=(0.5, 1.0, 8.0)), "adding.margins.strengths"),
        (mock.patch.object(asking, "START", "It is"), "behaviour.margins"),
        (mock.patch.dict(cues.WORDINGS["persona"], roles=["a cat"] * 15), "directions.roles"),
    ],
)
def test_a_study_that_was_edited_is_refused_on_resume(model, whole, tmp_path, edited, stage):
    folder = shutil.copytree(whole.folder, tmp_path / "run")
    with edited, pytest.raises(cm.CredmechError, match=f"stage '{stage}.* begun with other"):
        run(model, folder, ["adding" if "adding" in stage else "behaviour", "layer"])


@pytest.mark.usefixtures("no_report")
def test_directions_that_round_otherwise_are_not_refused(model, whole, tmp_path, monkeypatch):
    folder, fit = shutil.copytree(whole.folder, tmp_path / "run"), cm.diff_of_means

    def rounded(a, b):
        up = torch.tensor(1e9)
        return {
            s: dataclasses.replace(d, vector=d.vector.nextafter(up)) for s, d in fit(a, b).items()
        }

    monkeypatch.setattr(cm, "diff_of_means", rounded)
    (folder / "directions.safetensors").unlink()
    pd.testing.assert_frame_equal(run(model, folder, ["adding", "transfer"]).margins, whole.margins)


@pytest.mark.parametrize(
    ("lost", "named"),
    [
        ("chunks/behaviour.replies.rest/00000000.parquet", "'behaviour.replies.rest'"),
        ("chunks/layer.margins.layers", "'layer.margins.layers'"),
        ("notes/study.json", "'study'"),
    ],
)
def test_no_report_is_made_from_part_of_a_run(whole, tmp_path, lost, named):
    folder = shutil.copytree(whole.folder, tmp_path / "run")
    (folder / lost).rename(tmp_path / "lost")
    with pytest.raises(cm.CredmechError, match=named):
        authority.write_outputs(folder)


@pytest.mark.usefixtures("no_report")
def test_a_stopped_experiment_is_in_no_results_until_it_has_finished(model, tmp_path):
    run(model, tmp_path, [])
    stopping = mock.patch.object(interventions, "replies", side_effect=KeyboardInterrupt)
    with stopping, pytest.raises(KeyboardInterrupt):
        run(model, tmp_path, ["adding"])
    stopped = authority.STUDY.read(tmp_path)
    assert not stopped.ran("adding") and stopped.margins.empty
    assert not run(model, tmp_path, []).ran("adding")
    assert run(model, tmp_path, ["adding"]).ran("adding")


def test_the_report_is_rebuilt_without_a_model_and_follows_the_grader(whole, tmp_path, monkeypatch):
    folder = shutil.copytree(whole.folder, tmp_path / "run")
    (folder / "report.html").unlink()
    authority.write_outputs(folder)
    assert (folder / "report.html").read_text() == (whole.folder / "report.html").read_text()

    lost = whole.items[whole.known[0]].question
    grade = grading.grade
    monkeypatch.setattr(grading, "grade", lambda *a: "neither" if a[3] == lost else grade(*a))
    assert analysis.flips(authority.STUDY.read(folder))["items"].tolist() == [planted.KNOWN - 1] * 2


@pytest.mark.usefixtures("no_report")
def test_the_report_says_that_a_model_that_can_think_did_not(tmp_path):
    model = planted.planted_model((1.0, 0.0), (0.0, 1.0))
    thought = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    template = model.tokenizer.chat_template
    model.tokenizer.chat_template = template.replace("{{ m.content", thought + "{{ m.content")
    settings = authority.Settings(max_new_tokens=2, sizes=authority.Sizes(items=2))
    results = authority.run_study(
        model, tmp_path, settings, experiments=[], questions=planted.QUESTIONS
    )
    assert "can think before it answers, but did not" in authority.summarize(results)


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


@pytest.mark.parametrize(
    ("site", "layer", "last"), [("resid_post", 2, 1), ("resid_post", -1, 1), ("resid_pre", 3, 2)]
)
def test_a_layer_where_removal_would_be_inert_is_refused(model, tmp_path, site, layer, last):
    with pytest.raises(cm.CredmechError, match=f"between 0 and {last}"):
        run(model, tmp_path / "run", site=site, layer=layer)
    assert not (tmp_path / "run").exists()
