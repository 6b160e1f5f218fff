"""Results come back from their files as they were, or not at all."""

import dataclasses
import datetime
import enum
import json
from collections import namedtuple
from math import inf, nan
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from pandas.testing import assert_frame_equal
from PIL import Image
from safetensors.torch import load_file, save_file

import credmech as cm
from credmech.results import files
from credmech.results.loading import CLASSES
from tests.reference import picture
from tests.results.make import SITE, results
from tests.sae.data import identity
from tests.support import direction, shared

RESULTS = results()
VERSION_1 = Path(__file__).with_name("version1")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "result.safetensors"


def again(result, path):
    result.save(path)
    return cm.load_result(path)


def assert_alike(loaded, expected):
    assert type(loaded) is type(expected)
    assert loaded == expected
    if isinstance(expected, cm.Result):
        assert_frame_equal(loaded.table, expected.table, check_exact=True)
        assert loaded.plot().to_json() == expected.plot().to_json()


def labelled(column):
    labels = pd.DataFrame({"odd": column})
    return cm.Scores([0], torch.zeros(1, len(labels)), torch.ones(1, len(labels)), labels)


def test_every_class_has_a_saved_file():
    assert {type(result) for result in RESULTS.values()} == set(map(resolve_name, CLASSES.values()))


@pytest.mark.parametrize("kind", RESULTS)
def test_a_result_comes_back_from_a_new_file_and_from_one_of_version_1(kind, path):
    assert_alike(again(RESULTS[kind], path), RESULTS[kind])
    assert cm.load_result(VERSION_1 / f"{kind}.safetensors") == RESULTS[kind]


def test_what_is_in_no_table_comes_back_too():
    patch, acts, fit, replies = (
        cm.load_result(VERSION_1 / f"{kind}.safetensors")
        for kind in ("patch", "activations", "fit", "replies")
    )
    assert patch.page[0].tobytes() == bytes(range(72))
    assert patch.overlay().to_json() == RESULTS["patch"].overlay().to_json()
    looks = cm.load_result(VERSION_1 / "attention.safetensors")
    assert looks.overlay(layer=2).to_json() == RESULTS["attention"].overlay(layer=2).to_json()
    assert acts["resid_post", -1].tolist() == [[1, 0.5], [2, -1], [4, 3]]
    assert [len(rows) for rows in acts["resid_post", 0]] == [1, 2, 1]
    assert acts.where(acts.labels.article == "a").first_token(SITE).tolist() == [1.25, 0.875]
    assert acts.origin == fit.direction.origin == cm.Origin("tiny", {"embed": (0.5, -1.0)})
    assert replies[1, 0.5][2].token_ids == (3, 4)


def test_what_the_primitives_return_comes_back(path):
    model, readout = shared("smolvlm"), cm.LogitDiff("Yes", "No")
    prompts = [cm.Prompt("Is it?", picture(seed, (64, 64))) for seed in range(3)]
    frame = pd.DataFrame({"prompt": prompts, "layer": ["x", "y", "x"]})
    acts = cm.cache(model, frame, layers=1)
    sae = identity(model.d_model)
    examples = cm.top_examples(sae, acts[SITE], range(8), prompts=frame)
    assert examples.table["layer"].tolist() == ["xyx"[n] for n in examples.table["prompt"]]
    for result in (
        cm.patch_image(model, frame[:2], frame[1:], readout, grid=(1, 2), groups="layer"),
        cm.sweep_ablation(model, frame, readout, direction(model, 1), groups="layer"),
        cm.replies(model, frame, {1: [], 0.5: []}, max_new_tokens=2),
        cm.attention(model, frame, keys="image", groups="layer"),
        cm.attention(model, [prompts[0], cm.Prompt("With no image?")]),
        cm.sweep_attention(model, frame, readout, layers=[1], heads="each", groups="layer"),
        cm.evaluate_sae(sae, acts[SITE]),
        examples,
        acts,
    ):
        assert_alike(again(result, path), result)


def test_results_that_differ_anywhere_are_not_equal():
    scores = RESULTS["scores"]
    changes = {
        "conditions": [("steer", 1, 0.25), 2],
        "values": scores.values + 1,
        "mass": scores.mass.double(),
        "labels": scores.labels.assign(article="c"),
        "groups": None,
    }
    for name, value in changes.items():
        assert dataclasses.replace(scores, **{name: value}) != scores


def test_conditions_keep_their_types(path):
    conditions = [1, 2.0, "1", None, False, (1, ("a", -inf)), nan, np.float32(0.1), range(3), 2**70]
    scores = cm.Scores(conditions, torch.zeros(10, 1), torch.zeros(10, 1))
    assert repr(again(scores, path).conditions) == repr(conditions)


COLUMNS = {
    "numbers": np.array([0.1, nan], np.float16),
    "unsigned": np.array([0, 2**64 - 1], np.uint64),
    "text": ["007", None],
    "objects": pd.Series(["a", "b"], dtype=object),
    "mixed": pd.Series([1, "1", 1.0, None, nan, pd.NA, (1, 2), [3], {"a": {4}}, b"\0", "\ud800"]),
    "python strings": pd.array(["a", None], "string[python]"),
    "nullable": pd.array([2**60 + 1, None], "Int64"),
    "truth": pd.array([True, None], "boolean"),
    "arrow": pd.array(["a", None], pd.ArrowDtype(pa.string())),
    "bins": pd.cut([1, 5], [0, 2, 9]),
    "categories": pd.Categorical([3, 1], [3, 2, 1]),
    "times": pd.to_datetime(["2020-01-02", None]),
    "zoned": pd.to_datetime(["2020-01-02", None]).tz_localize("Europe/Rome"),
    "durations": pd.to_timedelta([1, None], "s"),
    "months": pd.period_range("2020-01", periods=2, freq="M"),
    "dates": [datetime.date(2020, 1, 2), Path("a/b.png")],
    "arrays": [np.arange(2), np.array(["a"])],
    "images": [Image.new("RGB", (2, 2), "red"), None],
}


@pytest.mark.parametrize("name", COLUMNS)
def test_a_label_keeps_its_dtype_and_values(name, path):
    scores = labelled(COLUMNS[name])
    loaded = again(scores, path).labels
    assert_frame_equal(loaded, scores.labels, check_exact=True)
    assert list(map(type, loaded["odd"])) == list(map(type, scores.labels["odd"]))


@pytest.mark.parametrize(
    "column",
    [
        [object()],
        [len],
        pd.Series([enum.IntEnum("Tier", "high").high], dtype=object),
        pd.array([[1]], pd.ArrowDtype(pa.list_(pa.int8()))),
    ],
)
def test_a_label_that_cannot_be_stored_is_named_and_nothing_is_written(column, path):
    RESULTS["scores"].save(path)
    with pytest.raises(cm.CredmechError, match="column 'odd'"):
        labelled(column).save(path)
    assert list(path.parent.iterdir()) == [path]
    assert cm.load_result(path) == RESULTS["scores"]


def test_a_named_tuple_comes_back_with_its_fields(path):
    labelled([namedtuple("Pair", "a b")(1, 2)]).save(path)
    assert cm.load_result(path).table["odd"][0]._asdict() == {"a": 1, "b": 2}


@pytest.mark.parametrize("other", ["text", "tensors", "directions"])
def test_another_kind_of_file_is_neither_read_nor_replaced(other, path):
    if other == "text":
        path.write_text("my notes")
    elif other == "tensors":
        save_file({"weight": torch.ones(2)}, path)
    else:
        cm.save_directions(RESULTS["fit"].direction, path)
    before = path.read_bytes()
    for call in (cm.load_result, RESULTS["scores"].save):
        with pytest.raises(cm.CredmechError, match="not a saved result"):
            call(path)
    assert path.read_bytes() == before


def test_damage_anywhere_in_a_file_is_an_error(path):
    data = (VERSION_1 / "scores.safetensors").read_bytes()
    flipped = (data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(0, len(data), 7))
    for damaged in (b"", data[:-1], *flipped):
        path.write_bytes(damaged)
        with pytest.raises(cm.CredmechError, match=path.name):
            cm.load_result(path)


def test_a_newer_format_an_unknown_kind_and_unknown_fields_are_refused(path, monkeypatch):
    files.write_result(path, "pathlib.Path", {})
    with pytest.raises(cm.CredmechError, match="unknown kind 'pathlib.Path'"):
        cm.load_result(path)
    files.write_result(path, "scores", {"more": 1})
    with pytest.raises(cm.CredmechError, match="fields cannot be read"):
        cm.load_result(path)
    with monkeypatch.context() as newer:
        newer.setattr(files, "FORMAT_VERSION", files.FORMAT_VERSION + 1)
        RESULTS["scores"].save(path)
    with pytest.raises(cm.CredmechError, match="upgrade credmech"):
        cm.load_result(path)


def test_a_subclass_is_refused_since_it_could_not_come_back(path):
    class Mine(cm.Scores):
        pass

    with pytest.raises(cm.CredmechError, match="A Mine cannot be saved"):
        Mine([0], torch.zeros(1, 1), torch.zeros(1, 1)).save(path)


def test_safetensors_alone_reads_the_numbers():
    tensors = load_file(VERSION_1 / "scores.safetensors")
    assert tensors["values"].tolist() == [[1, 2, 4], [0.5, -1, 3]]
    assert json.loads(tensors["fields.json"].numpy().tobytes())["groups"] == "article"


def test_a_checks_figure_shows_the_speed_up_of_each_exact_shortcut():
    check = cm.check(shared("gpt2"))
    exact = check.table[check.table["exact"] == "yes"]
    (dots,) = check.plot().data
    assert list(dots.hovertext) == list(exact["shortcut"]) != []
    assert [f"{times:.1f}x" for times in dots.x] == list(exact["speed-up"])


def test_a_fits_table_has_its_site_and_r2():
    assert RESULTS["fit"].table[["site", "r2"]].to_numpy().tolist() == [[SITE, -inf]]


def test_the_figure_of_replies_shows_each_answers_share():
    yes, no = (cm.Reply(text, (), True, False, text) for text in (" Yes", "No"))
    bars = cm.Replies({"a": [yes, yes, yes, no], "b": [no] * 4}).plot().data
    assert {bar.name: list(bar.y) for bar in bars} == {"'Yes'": [0.75], "'No'": [0.25, 1]}
