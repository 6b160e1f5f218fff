"""The study runner, on a tiny model. `tests/lab` kills studies and shares them."""

import inspect
import random
import sys
from collections import OrderedDict
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch

import credmech as cm
from credmech import plots, stats
from credmech.report import Figure, Heading, Table, Verdict
from credmech.store.tables import read_csv
from credmech.study import Skip, Study
from tests.sae.data import SITE, hooked, sentences, tiny
from tests.store.passes import no_pass

pytestmark = pytest.mark.slow

READOUT = cm.LogitDiff(" cat", " dog")
# The index is shuffled, and the topics are not adjacent.
FRAME = pd.DataFrame(
    {"prompt": sentences(7), "topic": list("abcabca")}, index=[3, 1, 4, 1, 5, 9, 2]
)


@dataclass(frozen=True)
class Settings:
    layer: int = 1
    seed: int = 0


class Steering(NamedTuple):
    sign: str
    strength: float


def study_of(*stages, report=lambda results: [], **more):
    return Study("mine", "Mine", lambda *_: FRAME, stages, [report], Settings, **more)


def in_a_stage(work, folder):
    returned = []

    def only(run):
        returned.append(work(run))

    study_of(only).run(tiny(), folder)
    return returned[0]


def scores(run):
    return run.table("scores", cm.measure, run.model, run.design, READOUT, chunk_size=3)


def choice(run, scores):
    return run.note("layer", run.settings.layer)


def lens(run, choice):
    run.table("lens", cm.logit_lens, run.model, run.design, READOUT, part=str(choice))


def findings(results):
    yield Heading("Scores")
    mean = stats.t_interval(results.tables["scores"]["score"])
    yield Verdict("It has a mean.", f"{mean}")
    yield Table(pd.DataFrame({"mean": [mean]}), name="mean")
    yield Heading("The lens")
    rows = results.tables["lens"].groupby("layer", as_index=False)["score"].mean()
    yield Figure(plots.curves(rows, "layer", "score"), name="lens")


STUDY = study_of(scores, choice, lens, report=findings)


def plain_score(text, positive, negative):
    model = tiny()
    logits = model.hf(torch.tensor([model.tokenizer(text)["input_ids"]])).logits[0, -1]
    (a,), (b,) = (
        model.tokenizer(w, add_special_tokens=False).input_ids for w in (positive, negative)
    )
    return (logits[a] - logits[b]).item()


@pytest.mark.parametrize("by", [None, "topic"])
def test_each_prompt_keeps_its_own_answers_and_labels_in_any_chunks(by, tmp_path):
    words = [" Yes", " No"] * 3 + [" Yes"]
    readout = cm.LogitDiff(words, " the")
    rows = in_a_stage(
        lambda run: run.table("t", cm.measure, tiny(), FRAME, readout, by=by, chunk_size=2),
        tmp_path,
    )
    expected = [plain_score(t, w, " the") for t, w in zip(FRAME["prompt"], words, strict=True)]
    assert rows["score"].tolist() == pytest.approx(expected, abs=1e-4)
    assert rows["prompt"].tolist() == list(range(7)) and "".join(rows["topic"]) == "abcabca"
    pd.testing.assert_frame_equal(read_csv(tmp_path / "t.csv"), rows, check_dtype=False)


def test_the_text_to_keep_is_not_cut_into_chunks(tmp_path):
    model = tiny()
    arguments = model, FRAME, READOUT, cm.Direction(SITE, torch.ones(model.d_model).cumsum(0)), [9]
    keep = list(FRAME["prompt"][::-1])

    def work(run):
        return run.table("swept", cm.sweep_steering, *arguments, keep=keep, chunk_size=5)

    expected = float(cm.sweep_steering(*arguments, keep=keep).damage)
    assert in_a_stage(work, tmp_path)["damage"].tolist() == pytest.approx(
        [expected] * len(FRAME), rel=1e-3
    )


def test_pairs_own_edits_and_a_reference_are_cut_as_one_call_has_them(tmp_path):
    model, others = tiny(), FRAME[::-1]
    own = cm.replace(SITE, cm.cache(model, others, SITE)[SITE], at="last")
    ramp = cm.Direction(SITE, torch.linspace(-1, 1, model.d_model))
    conditions = OrderedDict(
        {Steering("own", 0.0): [own], Steering("minus", 2.0): [cm.steer(ramp, -2.0)]}
    )
    options = [["A", "B", "C"][: 2 + row % 2] for row in range(len(FRAME))]
    choice = cm.Choice(options, [row % 3 % 2 for row in range(len(FRAME))])
    calls = {
        "patch": (cm.patch, (model, others, FRAME, READOUT), {}),
        "sweep": (cm.sweep, (model, FRAME, READOUT, conditions), {}),
        "knock": (cm.knock_out, (model, FRAME, READOUT), {"reference": others}),
        "choice": (cm.sweep, (model, FRAME, choice, conditions), {}),
        "own mean": (cm.knock_out, (model, FRAME, READOUT), {}),
        "pair label": (cm.patch, (model, others.assign(pair=9), FRAME, READOUT), {}),
    }

    def work(run):
        return {
            n: run.table(n, f, *a, chunk_size=5, by="topic", **o) for n, (f, a, o) in calls.items()
        }

    for name, rows in in_a_stage(work, tmp_path).items():
        function, arguments, options = calls[name]
        with mock.patch("warnings.warn"):
            whole = function(*arguments, **options).table.drop(columns="condition", errors="ignore")
        whole = whole.sort_values(whole.columns[0], kind="stable", ignore_index=True)
        pd.testing.assert_frame_equal(rows, whole, atol=1e-4)
    assert set(read_csv(tmp_path / "sweep.csv")["sign"]) == {"own", "minus"}


def test_edits_from_a_generator_act_on_every_chunk(tmp_path):
    ramp = cm.Direction(SITE, torch.linspace(-1, 1, tiny().d_model))

    def work(run):
        edits = (cm.steer(direction, 5.0) for direction in [ramp])
        return run.table("t", cm.measure, tiny(), FRAME, READOUT, edits, chunk_size=3, part=0)

    expected = cm.score(tiny(), FRAME, READOUT, cm.steer(ramp, 5.0)).tolist()
    assert in_a_stage(work, tmp_path)["score"].tolist() == pytest.approx(expected, abs=1e-4)


def test_your_own_rows_keep_their_order_their_ids_and_their_labels(tmp_path):
    big = pd.Series([2**60 + 1, None] * 3 + [1], dtype=object).to_numpy()
    prompts = FRAME.assign(pair=range(7, 0, -1), big=big, bin=pd.cut(range(7), 2))

    def work(run):
        return run.table("t", lambda chunk: chunk.assign(x=1.0), prompts, by="topic", chunk_size=5)

    rows = in_a_stage(work, tmp_path)
    assert list(rows) == [*prompts, "x"] and rows["pair"].tolist() == [7, 6, 5, 4, 3, 2, 1]
    assert rows["big"][0] == 2**60 + 1 and rows["bin"][6] == "(3.0, 6.0]"
    assert read_csv(tmp_path / "t.csv")["pair"].tolist() == [7, 6, 5, 4, 3, 2, 1]


class Swapped(NamedTuple):
    strength: str
    sign: float


@pytest.mark.parametrize(
    ("first", "second"),
    [
        [cm.Activations({SITE: torch.ones(1, 2)}, labels=pd.DataFrame({"y": [y]})) for y in (1, 2)],
        [pd.Series([1, 2], list(index)) for index in ("ab", "ba")],
        [kind("up", 1.0) for kind in (Steering, Swapped)],
    ],
)
def test_labels_an_index_and_field_names_are_part_of_what_is_asked(first, second, tmp_path):
    def constant(batch_size):
        return pd.DataFrame({"x": [1]})

    in_a_stage(lambda run: run.table("t", constant, first), tmp_path)
    with pytest.raises(cm.CredmechError, match="another `batch_size`"):
        in_a_stage(lambda run: run.table("t", constant, second), tmp_path)


def test_a_file_that_an_argument_names_is_not_taken_as_unchanged(tmp_path):
    def work(run):
        return run.table("t", pd.read_csv, str(tmp_path / "x.csv"))

    (tmp_path / "x.csv").write_text("x\n1")
    in_a_stage(work, tmp_path / "run")
    (tmp_path / "x.csv").write_text("x\n2")
    assert in_a_stage(work, tmp_path / "run")["x"].tolist() == [2]


def test_a_stage_leaves_the_results_when_the_rows_that_it_rests_on_change(tmp_path):
    def counted(run, kept):
        run.keep("counted", pd.DataFrame({"n": [kept]}))

    for n, only in [(3, None), (2, "kept")]:

        def kept(run, n=n):
            for _ in range(n):
                run.keep("kept", pd.DataFrame({"x": [1]}))
            return n

        kept.__signature__ = inspect.signature(lambda run: None)
        results = study_of(kept, counted).run(tiny(), tmp_path, only=only)
        assert len(results.tables["kept"]) == n
    assert "The stage kept has changed" in results.why_not("counted")


def test_samples_of_a_repeated_prompt_do_not_depend_on_the_chunks(tmp_path):
    prompts, options = pd.concat([FRAME[:2]] * 3), {"seed": 0, "max_new_tokens": 4}
    rows = in_a_stage(
        lambda run: run.table("t", cm.replies, tiny(), prompts, {"": []}, chunk_size=1, **options),
        tmp_path,
    )
    assert rows["text"].tolist() == cm.generate(tiny(), prompts, **options)
    assert rows["text"].nunique() > 2


def test_activations_come_in_the_order_of_the_prompts_with_their_labels(tmp_path):
    acts = in_a_stage(
        lambda run: run.activations("a", cm.cache, tiny(), FRAME, by="topic", chunk_size=2),
        tmp_path,
    )
    expected = torch.stack([hooked(tiny(), text)[1][-1] for text in FRAME["prompt"]])
    torch.testing.assert_close(acts[SITE], expected, atol=1e-4, rtol=1e-4)
    assert "".join(acts.labels["topic"]) == "abcabca" and acts.origin == tiny().origin


def centred(model, prompts):
    rows = cm.measure(model, prompts, READOUT)
    return rows.assign(score=rows["score"] - rows["score"].mean())


def centred_states(model, prompts):
    states = cm.cache(model, prompts, SITE)[SITE]
    return {SITE: states - states.mean(0)}


def states(run):
    return run.activations("t", cm.cache, run.model, FRAME, SITE)


def halves(model, prompts):
    return cm.measure(model, prompts[: len(prompts) // 2], READOUT)


TOPICS = cm.LogProb(FRAME["topic"])


def ranks(table):
    return range(len(table))


def zipped(prompts, words):
    """Its second argument is not cut, so it pairs each chunk with the first words."""
    return prompts.assign(word=words[: len(prompts)])


@pytest.mark.parametrize(
    ("work", "named"),
    [
        (lambda run: run.table("t", zipped, FRAME, list("1234567")), "depend on the other"),
        (lambda run: states(run).where(FRAME["topic"][::-1] == "a"), "another order"),
        (lambda run: run.table("t", cm.measure, tiny(), FRAME[::-1], TOPICS), "another order"),
        (lambda run: run.activations("t", cm.cache, tiny(), FRAME[::-1], readout=TOPICS), "order"),
        (lambda run: run.table("t", cm.measure, tiny(), FRAME, cm.LogProb("topic")), "a column"),
        (lambda run: run.table("t", halves, tiny(), FRAME), "fails on one prompt alone"),
        (lambda run: run.table("t", centred, tiny(), FRAME), "depend on the other prompts"),
        (lambda run: run.activations("t", centred_states, tiny(), FRAME), "depend on the other"),
        (lambda run: run.table("t", pd.DataFrame.assign, FRAME, rank=ranks), "depend on the other"),
        (lambda run: run.keep("t", pd.DataFrame({"x": [{"a": 1}]})), "holds dicts"),
        (lambda run: run.table("t", cm.score, tiny(), FRAME, READOUT), "cm.measure for"),
        (lambda run: run.table("t", cm.cache, tiny(), FRAME), "run.activations for"),
        (lambda run: run.table("t", cm.patch, tiny(), FRAME, FRAME[1:], READOUT), "6 and 7"),
        (lambda run: run.table("t", cm.measure, tiny(), FRAME, cm.LogProb(["a"])), "1 answers"),
        (lambda run: run.table("t", cm.measure, tiny(), FRAME, READOUT, by="x"), "by= names 'x'"),
        (lambda run: run.table("../t", cm.measure, tiny(), FRAME, READOUT), "letters"),
        (lambda run: run.table("t", cm.sweep, tiny(), FRAME, READOUT, {(1, 2): []}), "NamedTuple"),
        (lambda run: run.activations("t", cm.cache, tiny(), FRAME, at="all"), "pool="),
        (lambda run: run.write(lambda _: scores(run)), "from the stage itself"),
    ],
)
def test_a_call_that_would_go_wrong_is_refused(work, named, tmp_path):
    with pytest.raises(cm.CredmechError, match=named):
        in_a_stage(work, tmp_path)


def test_rows_that_are_kept_together_may_depend_on_each_other(tmp_path):
    def work(run):
        return run.table("t", centred, tiny(), FRAME, by="topic", chunk_size=1)

    means = in_a_stage(work, tmp_path).groupby("topic")["score"].mean()
    assert means.tolist() == pytest.approx([0, 0, 0], abs=1e-6)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"prompts": FRAME.assign(prompt=FRAME["prompt"] + "!")}, "other `prompts`"),
        ({"prompts": FRAME.assign(topic="z")}, "other `prompts`"),
        ({"readout": cm.LogitDiff(" dog", " cat")}, "another `readout`"),
        ({"edits": cm.steer(cm.Direction(SITE, torch.ones(tiny().d_model)), 1)}, "other `edits`"),
    ],
)
def test_saved_rows_are_taken_only_for_what_was_asked(change, named, tmp_path):
    def asking(**changes):
        asked = {"prompts": FRAME, "readout": READOUT} | changes
        return lambda run: run.table("t", cm.measure, tiny(), **asked)

    in_a_stage(asking(), tmp_path)
    with mock.patch("credmech.study.run.table_of", side_effect=AssertionError("called again")):
        in_a_stage(asking(batch_size=2), tmp_path)
    with pytest.raises(cm.CredmechError, match=named):
        in_a_stage(asking(**change), tmp_path)


def test_a_hook_that_a_stage_adds_or_drops_is_not_answered_from_saved_rows(tmp_path):
    def hooked_scores(run):
        with run.model.hooks([(SITE, lambda stream, hook: -stream)]):
            return scores(run)

    (cat,), (dog,) = (tiny().tokenizer.encode(word) for word in (" cat", " dog"))
    for work, change in [(scores, None), (hooked_scores, torch.neg), (scores, None)]:
        logits = hooked(tiny(), FRAME["prompt"].iloc[-1], change)[0].logits[0, -1]
        score = in_a_stage(work, tmp_path)["score"].iloc[-1]
        assert score == pytest.approx(float(logits[cat] - logits[dog]), abs=1e-4)


def choosing(model, prompts):
    return cm.measure(model, prompts, READOUT).assign(kept=prompts["topic"] == KEPT)


KEPT = "a"


def chain(stop=False):
    def first(run):
        return run.table("first", choosing, run.model, FRAME)

    def second(run, first):
        if stop:
            raise KeyboardInterrupt
        run.table("second", cm.measure, run.model, FRAME[first["kept"].to_numpy()], READOUT)

    return study_of(first, second)


def test_an_edit_to_a_function_reaches_the_stages_that_rest_on_it(tmp_path, monkeypatch):
    chain().run(tiny(), tmp_path)
    with no_pass():
        assert chain().run(tiny(), tmp_path, only="first").ran("second")
    monkeypatch.setitem(globals(), "KEPT", "b")
    with pytest.raises(KeyboardInterrupt), no_pass():
        chain(stop=True).run(tiny(), tmp_path)
    with pytest.raises(cm.CredmechError, match="'first.first' has new rows"):
        chain().read(tmp_path)
    assert "first has changed" in chain().run(tiny(), tmp_path, only="first").why_not("second")
    rows = chain().run(tiny(), tmp_path).tables["second"]
    expected = [plain_score(text, " cat", " dog") for text in FRAME["prompt"].iloc[[1, 4]]]
    assert rows["score"].tolist() == pytest.approx(expected, abs=1e-4)
    assert len(pd.read_parquet(tmp_path / "chunks/second.second/replaced-1")) == 3


def test_a_function_with_depends_on_runs_again_only_when_that_changes(tmp_path):
    calls = []

    def fit(prompts):
        calls.append(len(prompts))
        return prompts.assign(call=len(calls))

    for version, expected in [(1, 1), (1, 1), (2, 2)]:
        rows = in_a_stage(
            lambda run, v=version: run.table("t", fit, FRAME[:1], depends_on=v), tmp_path
        )
        assert rows["call"].tolist() == [expected]


@pytest.mark.parametrize("labels", [{}, {"score": 5.0}, {"score": 5.0, "mass": 6.0}])
def test_activations_have_a_readouts_scores_as_a_cache_has(labels, tmp_path):
    frame, model = FRAME.assign(**labels), tiny("llama")

    def work(run):
        saving = partial(run.activations, by="topic", chunk_size=2)
        scored = saving("a", cm.cache, model, frame, SITE, readout=READOUT)
        return scored, saving("b", cm.cache, model, frame, SITE)

    scored, unscored = in_a_stage(work, tmp_path)
    whole = cm.cache(model, frame, SITE, readout=READOUT)
    pd.testing.assert_frame_equal(scored.labels, whole.labels, atol=1e-4)
    assert unscored.labels.equals(frame.drop(columns="prompt").reset_index(drop=True))
    assert (list(scored), scored.bos, scored.origin) == ([SITE], whole.bos, model.origin)


def test_only_runs_a_stage_with_what_it_needs_and_later_commands_add_to_it(tmp_path):
    results = STUDY.run(tiny(), tmp_path, only="choice")
    assert [results.ran(name) for name in STUDY.select()] == [True, True, False]
    assert "Not run: The lens." in STUDY.summarize(results)
    assert list(read_csv(tmp_path / "tables" / "mean.csv")) == ["mean", "mean low", "mean high"]
    STUDY.run(tiny(), tmp_path, only="lens")
    assert STUDY.run(tiny(), tmp_path, only="scores").ran("lens")
    assert "Plotly.newPlot" in (tmp_path / "figures" / "lens.html").read_text()
    with pytest.raises(cm.CredmechError, match="choose from scores, choice, lens"):
        STUDY.run(tiny(), tmp_path, only="lense")


def test_stages_that_rest_on_another_choice_leave_the_results_with_their_files(tmp_path):
    study = replace(STUDY, describe=lambda *_: {})
    study.run(tiny(), tmp_path)
    results = study.run(tiny(), tmp_path, Settings(layer=0), only="choice")
    assert results.notes["layer"] == 0 and not results.ran("lens")
    assert not (tmp_path / "lens.csv").exists() and not (tmp_path / "figures/lens.html").exists()


def test_a_skipped_stage_gives_its_reason_to_those_that_need_it(tmp_path):
    def choice(run, scores):
        raise Skip("No layer stands out.")

    results = study_of(scores, choice, lens, report=findings).run(tiny(), tmp_path)
    assert results.why_not("lens") == "No layer stands out."
    assert "The lens.</strong> No layer stands out." in (tmp_path / "report.html").read_text()


def test_a_stage_with_a_default_for_a_skipped_one_still_runs(tmp_path):
    def choice(run):
        raise Skip("No layer stands out.")

    def either_way(run, scores=None, choice="none"):
        run.note("given", [len(scores), choice])

    results = study_of(scores, choice, either_way).run(tiny(), tmp_path, only="either_way")
    assert results.notes["given"] == [7, "none"]


def test_no_results_come_from_an_unfinished_run_or_one_that_lost_a_chunk(tmp_path):
    stopping = mock.patch.object(cm, "logit_lens", side_effect=KeyboardInterrupt, autospec=True)
    with stopping, pytest.raises(KeyboardInterrupt):
        STUDY.run(tiny(), tmp_path)
    with pytest.raises(cm.CredmechError, match="unfinished"):
        STUDY.read(tmp_path)
    STUDY.run(tiny(), tmp_path)
    (tmp_path / "chunks" / "scores.scores" / "00000003.parquet").unlink()
    with pytest.raises(cm.CredmechError, match="scores.scores"):
        STUDY.write_report(tmp_path)


def test_a_stage_draws_the_same_in_a_resumed_run_and_leaves_the_callers_generators(tmp_path):
    def noisy():
        return pd.DataFrame({"x": [torch.rand(1).item() + random.random() + np.random.rand()]})

    def work(run):
        run.table("t", noisy)
        return noisy()["x"][0]

    torch.manual_seed(1)
    before = torch.get_rng_state()
    assert in_a_stage(work, tmp_path) == in_a_stage(work, tmp_path)
    assert torch.equal(torch.get_rng_state(), before)


def test_the_names_of_rows_are_kept_in_tables(tmp_path):
    def names(run):
        run.keep("lens", cm.logit_lens(run.model, FRAME, READOUT))
        run.table("scores", cm.measure, run.model, FRAME.set_index("topic"), READOUT, by="topic")

    def report(results):
        scores = results.tables["scores"][["topic", "score"]]
        yield Table(scores.groupby("topic").size().to_frame("n"), name="sizes")
        yield Table(scores.describe(), name="described")

    results = study_of(names, report=report).run(tiny(), tmp_path)
    assert set(results.tables["lens"]["topic"]) == set("abc")
    assert read_csv(tmp_path / "tables/sizes.csv").values.tolist() == [["a", 3], ["b", 2], ["c", 2]]
    assert read_csv(tmp_path / "tables/described.csv").loc[0].tolist() == ["count", 7]


def test_no_two_chunks_or_calls_draw_the_same_numbers(tmp_path):
    def noisy(prompts):
        return prompts.assign(x=random.random())

    def work(run):
        drawn = run.table("t", noisy, FRAME, chunk_size=1)["x"].tolist()
        for _ in range(2):
            run.write(lambda _: None)
            drawn.append(random.random())
        return drawn

    assert len(set(in_a_stage(work, tmp_path))) == 9


def test_a_kept_table_has_its_groups_and_follows_the_stages_code(tmp_path):
    for how, expected in [("size", [3, 2, 2]), ("first", FRAME["prompt"][:3])]:
        table = FRAME.groupby("topic").agg(x=("prompt", how))
        in_a_stage(lambda run, table=table: run.keep("t", table), tmp_path)
        assert read_csv(tmp_path / "t.csv").to_dict("list") == {"topic": [*"abc"], "x": [*expected]}


@pytest.mark.parametrize("save", [scores, lambda run: run.note("layer", 5)])
def test_two_stages_cannot_save_under_one_name(save, tmp_path):
    def again(run):
        save(run)

    with pytest.raises(cm.CredmechError, match="and 'again' both save"):
        study_of(scores, choice, again).run(tiny(), tmp_path)


def test_a_folder_takes_no_stage_on_another_design(tmp_path):
    STUDY.run(tiny(), tmp_path, only="scores")
    with pytest.raises(cm.CredmechError, match="design was"):
        replace(STUDY, design=lambda *_: FRAME[1:]).run(tiny(), tmp_path, only=[])


def test_a_stage_can_need_only_earlier_ones():
    with pytest.raises(cm.CredmechError, match="'choice' needs 'scores'"):
        study_of(choice, scores)


def test_the_command_has_the_settings_as_options_and_rewrites_a_report(tmp_path, capsys):
    def command(*words):
        argv = ["mine", *map(str, words)]
        with mock.patch.object(sys, "argv", argv), pytest.raises(SystemExit) as ended:
            STUDY.main()
        return ended.value.code

    assert command(tiny().name, "--out", tmp_path, "--layer", 0, "--only", "choice") == 0
    assert STUDY.read(tmp_path).notes["layer"] == 0 and "It has a mean." in capsys.readouterr().out
    (tmp_path / "report.html").unlink()
    assert command("--report", tmp_path) == 0 and (tmp_path / "report.html").exists()
    assert command(tiny().name, "--out", tmp_path) == 1
    assert "layer was 0 and is now 1. Add --layer 0, as" in capsys.readouterr().err
    assert command(tiny().name, "--out", tmp_path, "--layer", 2, "--seed", 5) == 1
    assert "Use --layer 0, and leave out --seed, as" in capsys.readouterr().err
