"""A DataFrame's other columns come back in every table, and name the groups of intervals."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch
from pandas.testing import assert_frame_equal

import credmech as cm
from tests.sae.data import identity
from tests.support import close, direction, shared

YES_NO = cm.LogitDiff(" Yes", " No")
TEXTS = [f" {a} the {b} No Yes" for a in ("Yes", "No", "the") for b in ("Yes", "No")]
ARTICLES = ["a", "b", "a", "c", "a", "b"]


def frame():
    columns = {
        "article": ARTICLES,
        "prompt": TEXTS,
        "tier": pd.Categorical(["high", "low"] * 3, ["low", "mid", "high"], ordered=True),
        "rating": pd.array([1, None, 3, 4, 5, 6], dtype="Int8"),
    }
    return pd.DataFrame(columns, index=[5, 3, 3, 0, 9, 1])


TABLES = {
    "measure": lambda m, p: cm.measure(m, p, YES_NO),
    "sweep": lambda m, p: cm.sweep(m, p, YES_NO, {"a": [], "b": []}).table,
    "top_tokens": lambda m, p: cm.top_tokens(m, p, 2),
    "replies": lambda m, p: cm.replies(m, p, {0: [], 1: []}, max_new_tokens=1).table,
    "knock_out": lambda m, p: cm.knock_out(m, p, YES_NO, layers=[0, 1]).table,
    "patch": lambda m, p: cm.patch(m, TEXTS[:1] * 6, p, YES_NO, layers=[0, 1]).table,
    "logit_lens": lambda m, p: cm.logit_lens(m, p, YES_NO, layers=[0, 1]).table,
    "sweep_steering": lambda m, p: cm.sweep_steering(m, p, YES_NO, direction(m, 1), [1, 2]).table,
}


@pytest.mark.parametrize("name", TABLES)
def test_labels_follow_a_tables_own_columns_by_position(name):
    model, given = shared("gpt2"), frame()
    plain, labelled = TABLES[name](model, TEXTS), TABLES[name](model, given)
    assert list(labelled) == [*plain, "article", "tier", "rating"]
    labelled = labelled.reset_index(drop=True)
    assert_frame_equal(labelled[list(plain)], plain)
    positions = plain["pair" if "pair" in plain else "prompt"]
    expected = frame().drop(columns="prompt").iloc[positions].reset_index(drop=True)
    assert_frame_equal(labelled[list(expected)], expected)
    assert_frame_equal(given, frame())


@pytest.mark.parametrize("index", [[4, 2, 0, 5, 1, 3], [5, 3, 3, 0, 9, 1], ["article", "tier"]])
def test_a_measured_column_can_be_assigned_to_its_frame(index):
    given = frame().set_index(index) if "tier" in index else frame().set_axis(index)
    table = cm.measure(shared("gpt2"), given, YES_NO)
    given["score"] = table["score"]
    close(torch.tensor(given["score"].tolist()), cm.score(shared("gpt2"), TEXTS, YES_NO), 1e-5)
    assert table.groupby("article").size().tolist() == [3, 2, 1]


@pytest.mark.parametrize(("last", "warned"), [(2.5, False), (-9.0, True)])
def test_a_heatmap_says_so_where_the_gap_may_be_zero(last, warned):
    gap, cells = torch.tensor([2.0, 3.0, 2.2, last]), torch.arange(8.0).view(4, 1, 2)
    axes = {"layer": [0], "head": [0, 1]}
    result = cm.PatchResult("z", 1, axes, gap, torch.zeros(4), cells, torch.ones(4, 1, 2))
    assert ("gap may be 0" in result.plot().layout.title.text) == warned


def test_a_later_change_to_the_frame_changes_no_result():
    given = frame().assign(tags=[[n] for n in range(6)])
    scores = cm.sweep(shared("gpt2"), given, YES_NO, {0: []})
    given.iloc[0, 0] = "changed"
    given["tags"].iloc[0].append("changed")
    assert scores.table.loc[0, ["article", "tags"]].tolist() == ["a", [0]]


def test_a_label_with_the_name_of_a_column_is_kept_beside_it():
    given = pd.DataFrame({"prompt": TEXTS[:1], "score": "s", "label_score": "l", "condition": "c"})
    row = cm.measure(shared("gpt2"), given, YES_NO).iloc[0]
    assert row[3:].to_dict() == {"label_label_score": "s", "label_score": "l", "condition": "c"}
    row = cm.logit_lens(shared("gpt2"), given.assign(layer="x"), YES_NO).table.iloc[0]
    assert row[["layer", "label_layer", "condition"]].tolist() == [0, "x", "c"]


def test_a_pair_has_the_recipients_labels_and_then_the_donors():
    a = pd.DataFrame({"prompt": TEXTS[:2], "tier": "high", "same": 1}, index=[2, 0])
    b = pd.DataFrame({"prompt": TEXTS[2:4], "tier": ["low", "mid"], "same": 1})
    into_b, into_a = cm.patch_both(shared("gpt2"), a, b, YES_NO, layers=0)
    assert list(into_b.table)[-4:] == ["tier", "same", "donor_tier", "donor_same"]
    assert into_b.table[["tier", "donor_tier"]].to_numpy().tolist() == [
        ["low", "high"],
        ["mid", "high"],
    ]
    assert into_a.table["donor_tier"].tolist() == ["low", "mid"]


def test_replies_are_still_a_dict():
    model = shared("gpt2")
    found = cm.replies(model, frame(), {"x": []}, max_new_tokens=2)
    assert isinstance(found, dict)
    assert found == {"x": cm.replies(model, TEXTS, {"x": []}, max_new_tokens=2)["x"]}
    assert " ".join(found.table).startswith("condition prompt text answer finished thinking ")
    assert found.table["text"].tolist() == cm.generate(model, TEXTS, max_new_tokens=2)


def t_over_articles(values):
    means = pd.Series(np.asarray(values, dtype=float)).groupby(ARTICLES).mean()
    return [means.mean(), *scipy.stats.ttest_1samp(means, 0).confidence_interval()]


def test_intervals_are_t_intervals_over_the_named_groups():
    model, options = shared("gpt2"), {"groups": "article"}
    lens = cm.logit_lens(model, frame(), YES_NO, layers=1, **options)
    knocked = cm.knock_out(model, frame(), YES_NO, layers=1, **options)
    changes = knocked.patched[:, 0] - knocked.recipient
    for result, values in ((lens, lens.values[0]), (knocked, changes)):
        found = result.curve().loc[0, ["value", "low", "high"]].tolist()
        assert found == pytest.approx(t_over_articles(values), abs=1e-5)

    scores = cm.sweep(model, frame(), YES_NO, {0: []}, **options)
    mean, _, high = t_over_articles(scores[0])
    assert scores.plot().data[0].error_x.array[0] == pytest.approx(high - mean, abs=1e-5)

    swept = cm.sweep_steering(model, frame(), YES_NO, direction(model, 1), [3], **options)
    _, low, high = t_over_articles(swept.table["score"] - swept.table["baseline"])
    assert swept.plot().data[0].y[:2] == pytest.approx([high, low], abs=1e-5)


def test_a_transfers_interval_is_fiellers_over_the_named_groups():
    gap = torch.tensor([2.0, 3.0, 1.0, 4.0, 1.5, 2.0])
    change = torch.tensor([1.0, 2.0, 0.3, 1.0, 0.9, 1.1])
    result = cm.PatchResult(
        "resid_post", 1, {"layer": [0]}, gap, torch.zeros(6), change[:, None], torch.ones(6, 1),
        pair_labels=pd.DataFrame({"article": ARTICLES}), groups="article",
    )  # fmt: skip
    for bound in result.curve().loc[0, ["low", "high"]]:
        rest = pd.Series((change - bound * gap).numpy()).groupby(ARTICLES).sum()
        assert scipy.stats.ttest_1samp(rest, 0).pvalue == pytest.approx(0.05, abs=1e-4)


@pytest.mark.parametrize(
    ("groups", "message"),
    [("outlet", "no label 'outlet'"), ("rating", "missing for prompt 1"), ([1], "names a column")],
)
def test_bad_groups_are_refused_before_the_model_runs(groups, message):
    model = shared("gpt2")
    calls = [
        lambda: cm.sweep(model, frame(), YES_NO, {0: []}, groups=groups),
        lambda: cm.logit_lens(model, frame(), YES_NO, groups=groups),
        lambda: cm.knock_out(model, frame(), YES_NO, groups=groups),
        lambda: cm.patch(model, TEXTS, frame(), YES_NO, groups=groups),
    ]
    passes = []
    with model.hf.transformer.h[0].register_forward_hook(lambda *_: passes.append(1)):
        for call in calls:
            with pytest.raises(cm.CredmechError, match=message):
                call()
        with pytest.raises(cm.CredmechError, match="have none|no label"):
            cm.patch_both(model, TEXTS, frame(), YES_NO, groups="article")
    assert not passes


@pytest.mark.parametrize("how", ["last", "all", "pooled", "store"])
def test_where_equals_a_cache_of_those_prompts(how, tmp_path):
    model, name = shared("gpt2"), "blocks.1.hook_resid_post"
    outsize = cm.steer(direction(model, 0), 1000.0, at=0)
    options = {
        "at": "last" if how == "last" else "all",
        "pool": "mean" if how == "pooled" else None,
        "edits": outsize,
    }
    given = frame().assign(prompt=[text + " the" * n for n, text in enumerate(TEXTS)])
    acts = cm.cache(model, given, name, store=tmp_path if how == "store" else None, **options)
    high = acts.where(given["tier"] == "high")
    alone = cm.cache(model, given["prompt"].iloc[::2], name, **options)
    close(high.mean(name), alone.mean(name), 1e-3)
    assert high.labels["rating"].to_dict() == {0: 1, 1: 3, 2: 5}
    assert (high.origin, high.n_layers) == (model.origin, model.n_layers)
    if how != "last":
        first = cm.cache(model, TEXTS[::2], name, at=0, edits=outsize)[name]
        lengths = torch.tensor([[5], [7], [9]])
        close(high.first_token(name).float(), (first / lengths).mean(0), 1e-3)


@pytest.mark.parametrize("mask", [[0, 1], [True], [False, False], [True, None]])
def test_where_takes_only_a_truth_value_for_each_prompt(mask):
    with pytest.raises(cm.CredmechError):
        cm.Activations({"blocks.0.hook_resid_post": torch.zeros(2, 3)}).where(mask)


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("index", [range(6), [4, 2, 0, 5, 1, 3], [5, 3, 3, 0, 9, 1]])
def test_a_series_from_a_frame_that_was_sorted_since_is_refused(index, stored, tmp_path):
    given = frame().set_axis(index).assign(n=range(6))
    acts = cm.cache(shared("gpt2"), given, layers=1, store=tmp_path if stored else None)
    later = given.sort_values("n", ascending=False)
    some = acts.where(given["n"] > 1)
    for call in (
        lambda: acts.where(later["n"] > 1),
        lambda: some.where(later["n"][:4] > 3),
        lambda: cm.ridge_probe(acts, later["n"], groups="article"),
        lambda: cm.ridge_probe(acts, "n", groups=given.sort_values("article")["article"]),
    ):
        with pytest.raises(cm.CredmechError, match="another order"):
            call()
    assert some.labels["n"].tolist() == [2, 3, 4, 5]
    assert acts.where(acts.labels["n"] > 1) == some
    assert some.where(given["n"][2:] > 3).labels["n"].tolist() == [4, 5]


def test_probes_and_regressions_take_labels_by_name():
    rng, name = np.random.default_rng(0), "blocks.1.hook_resid_post"
    outlet = np.repeat(range(8), 5)
    labels = pd.DataFrame(
        {"outlet": outlet, "article": np.tile(range(5), 8), "tier": outlet % 2},
        index=rng.permutation(40),
    ).assign(target=rng.normal(size=8)[outlet])
    x = rng.normal(size=(8, 12))[outlet] + 0.01 * rng.normal(size=(40, 12))
    acts = cm.Activations({name: torch.tensor(x)}, labels=labels)

    ridge = cm.ridge_probe(acts, "target", groups="outlet")
    assert_frame_equal(ridge.table, cm.ridge_probe(dict(acts), labels.target, outlet).table)
    assert ridge.predictions["label_target"].tolist() == labels.target.tolist()
    assert_frame_equal(
        cm.classifier_probe(acts, "tier", "outlet", folds="article", n_controls=1).table,
        cm.classifier_probe(acts, outlet % 2, outlet, folds=labels.article, n_controls=1).table,
    )
    # The target can be learnt only by knowing the outlet again.
    assert cm.regression_directions(acts, "target")[name].r2 > 0.9
    assert cm.regression_directions(acts, "target", groups="outlet")[name].r2 < 0.3
    ranking = cm.rank_features(identity(12), acts, "target", "outlet", top=1, held_out=[0, 1, 2])
    assert ranking.held_out.tolist() == (outlet < 3).tolist()
    with pytest.raises(cm.CredmechError, match="no label 'rating'"):
        cm.ridge_probe(acts, "rating", groups="outlet")


def test_a_series_from_before_its_frame_was_sorted_is_refused():
    model = shared("gpt2")
    frame = pd.DataFrame({"prompt": ["One", "Two", "Three"], "ans": list("cab"), "y": [1, 2, 3]})
    ordered = frame.sort_values("ans")
    acts = cm.cache(model, ordered, layers=0)
    for call in (
        lambda: acts.where(frame.ans == "a"),
        lambda: cm.measure(model, ordered, cm.LogProb(frame.ans)),
        lambda: cm.score(model, ordered, cm.Metric(lambda logits, y: y, frame.y)),
        lambda: cm.patch(model, ordered, ordered, cm.LogitDiff(frame.ans, "x")),
    ):
        with pytest.raises(cm.CredmechError, match="in another order"):
            call()
    labels = acts.labels
    for mask in (ordered.ans == "a", labels.ans.isin(["a"]) & ~labels.ans.str.contains("b")):
        assert list(acts.where(mask).labels.y) == [2]
    assert cm.score(model, ordered, cm.Metric(lambda logits, y: y, ordered.y)).tolist() == [2, 3, 1]
    with pytest.raises(cm.CredmechError, match="also a column"):
        cm.measure(model, ordered, cm.LogProb("ans"))
