"""A stage answers only what it was asked."""

import contextlib
import dataclasses
import functools
import re
import shutil
import string
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import credmech as cm
from credmech.store.runs import open_run, read_run
from tests.sae.data import SITE, hooked, sentences, tiny
from tests.tiny import checkpoint

PROMPTS = sentences(6)
READOUT = cm.LogitDiff(" cat", " dog")
STRENGTH = 1.0
MODEL = None


@pytest.fixture(autouse=True)
def model_by_name():
    """As in a script. A `compute` that called the tests' model builder would be opaque."""
    globals()["MODEL"] = tiny()


def stage(folder, compute, items=PROMPTS, **options):
    with open_run(folder, "sweep", {}) as run:
        return run.rows("s", items, compute, 2, **options)


def direction(noise=0.0):
    generator = torch.Generator().manual_seed(0)
    vector, other = torch.randn(2, MODEL.d_model, generator=generator)
    return cm.Direction(SITE, vector * (1 + noise * other), MODEL.origin)


def asking(calls, model=None, readout=READOUT, edits=(), stop_at=None):
    model = model or MODEL

    def compute(chunk):
        if stop_at in chunk:
            raise KeyboardInterrupt
        calls.append(chunk)
        return cm.measure(model, chunk, readout, edits)

    return compute


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_resume_after_a_move_computes_only_unsaved_chunks(tmp_path):
    calls = []
    with pytest.raises(KeyboardInterrupt):
        stage(tmp_path / "a", asking(calls, edits=[cm.steer(direction(), 2)], stop_at=PROMPTS[4]))
    moved = cm.load(f"{shutil.copytree(checkpoint('gpt2'), tmp_path / 'model')}/")
    compute = asking(calls, moved, edits=[cm.steer(direction(noise=2e-7), 2)])
    rows = stage((tmp_path / "a").rename(tmp_path / "b"), compute)
    assert calls == [PROMPTS[:2], PROMPTS[2:4], PROMPTS[4:]]

    push = 2 * direction().vector / direction().vector.norm()
    logits = hooked(moved, PROMPTS[5], lambda h: h + push)[0].logits[0, -1]
    (cat,), (dog,) = (moved.tokenizer.encode(word) for word in (" cat", " dog"))
    assert rows["score"][5] == pytest.approx(float(logits[cat] - logits[dog]), abs=1e-4)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda: {"readout": cm.LogitDiff(" dog", " cat")}, "another readout"),
        (lambda: {"edits": [cm.steer(direction(), 2.1)]}, "other edits"),
        (lambda: {"edits": [cm.steer(direction(noise=0.1), 2)]}, "other edits"),
        (lambda: {"edits": [cm.steer(direction(), 2, at="last")]}, "other edits"),
        (lambda: {"model": tiny("llama")}, "another model"),
    ],
)
def test_another_readout_edit_or_model_is_refused_with_no_call(change, named, tmp_path):
    first, calls = {"edits": [cm.steer(direction(), 2)]}, []
    stage(tmp_path, asking([], **first))
    before = contents(tmp_path)
    with pytest.raises(cm.CredmechError, match=f"stage 's'.*{named}"):
        stage(tmp_path, asking(calls, **first | change()))
    assert not calls and contents(tmp_path) == before


def steered(chunk, strength):
    return cm.measure(MODEL, chunk, READOUT, cm.steer(direction(), strength))


def from_a_global(chunk):
    return steered(chunk, STRENGTH)


class Sweep:
    def __init__(self, strength):
        self.model, self.edits = MODEL, {"mine": [cm.steer(direction(), strength)]}

    def __call__(self, chunk):
        return cm.measure(self.model, chunk, READOUT, self.edits["mine"])


WAYS = {
    "closure": lambda a: lambda chunk: steered(chunk, a),
    "default": lambda a: lambda chunk, a=a: steered(chunk, a),
    "partial": lambda a: functools.partial(steered, strength=a),
    "literal": lambda a: eval(f"lambda chunk: steered(chunk, {a})"),
    "attribute": lambda a: (lambda args: lambda c: steered(c, args.a))(SimpleNamespace(a=a)),
    "object": Sweep,
    "method": lambda a: Sweep(a).__call__,
    "decorated": lambda a: torch.no_grad()(lambda chunk: steered(chunk, a)),
    "added edit": lambda a: asking([], edits=[cm.steer(direction(), a)] * (a > 1)),
    "global": lambda a: globals().update(STRENGTH=a) or from_a_global,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_strength_is_seen_however_it_reaches_compute(way, tmp_path, monkeypatch):
    first = stage(tmp_path, WAYS[way](1.0))
    with monkeypatch.context() as patch:
        patch.setattr("credmech.store.stages.Stage.agrees", lambda *_: pytest.fail("checked"))
        assert stage(tmp_path, WAYS[way](1.0)).equals(first)
    with pytest.raises(cm.CredmechError, match="stage 's'"):
        stage(tmp_path, WAYS[way](5.0))


@dataclasses.dataclass
class Item:
    text: str

    def prompt(self):
        return f"{self.text} {STRENGTH}"


def test_what_a_method_of_the_items_reads_is_seen(tmp_path, monkeypatch):
    def compute(chunk):
        return cm.measure(MODEL, [item.prompt() for item in chunk], READOUT)

    stage(tmp_path, compute, [Item(text) for text in PROMPTS])
    monkeypatch.setitem(globals(), "STRENGTH", "dogs")
    with pytest.raises(cm.CredmechError, match="other results"):
        stage(tmp_path, compute, [Item(text) for text in PROMPTS])


def test_code_that_changed_but_gives_the_same_is_checked_once(tmp_path):
    model, calls = MODEL, []
    first = stage(tmp_path, lambda chunk: cm.measure(model, chunk, READOUT))
    for _ in range(2):
        rows = stage(
            tmp_path, lambda c: calls.append(c) or cm.measure(model, c, READOUT, batch_size=1)
        )
    assert rows.equals(first) and len(calls) == 3


def on_the_longest(scale):
    """It acts on one prompt alone, the fifth."""
    length = len(MODEL.tokens(PROMPTS[4]))
    assert [len(MODEL.tokens(text)) for text in PROMPTS].count(length) == 1

    def hook(module, inputs, output):
        return output * scale if output.shape[1] == length else output

    block = MODEL.hf.transformer.h[1]
    return block.register_forward_hook(hook) if scale else contextlib.nullcontext()


@pytest.mark.parametrize("scales", [(2, 3), (2, None), (None, 2)])
def test_a_hook_on_one_late_prompt_is_caught_whether_it_was_on_then_or_now(scales, tmp_path):
    for _ in range(2):
        with on_the_longest(scales[0]):
            stage(tmp_path, asking([]))
    with on_the_longest(scales[1]), pytest.raises(cm.CredmechError, match="other results"):
        stage(tmp_path, asking([]))


@pytest.mark.parametrize("kind", ["readout", "transform"])
def test_a_function_is_checked_even_where_nothing_shows_that_it_changed(kind, tmp_path):
    def function(x):
        scale = float((tmp_path / "scale").read_text())
        return scale * (x[:, 5] if kind == "readout" else x.square())

    given = {"readout": function} if kind == "readout" else {"edits": cm.transform(SITE, function)}
    (tmp_path / "scale").write_text("1")
    assert stage(tmp_path / "run", asking([], **given)).equals(
        stage(tmp_path / "run", asking([], **given))
    )
    (tmp_path / "scale").write_text("-2")
    with pytest.raises(cm.CredmechError, match="other results"):
        stage(tmp_path / "run", asking([], **given))


def test_a_note_and_tensors_are_keyed_as_rows_are(tmp_path):
    def both(model):
        with open_run(tmp_path, "sweep", {}) as run:
            with (
                pytest.raises(cm.CredmechError) if model is not MODEL else contextlib.nullcontext()
            ):
                run.note("best", lambda: int(cm.score(model, PROMPTS, READOUT).argmax()))
            run.tensors("acts", PROMPTS, lambda chunk: cm.cache(model, chunk, SITE))

    both(MODEL)
    with pytest.raises(cm.CredmechError, match="'acts'.*another model"):
        both(tiny("llama"))


def test_depends_on_takes_the_place_of_compute(tmp_path):
    calls = []
    stage(tmp_path, asking([], readout=lambda x: x[:, 0]), depends_on=(MODEL, 0))
    stage(tmp_path, asking(calls, readout=lambda x: x[:, 0]), depends_on=(MODEL, 0))
    with pytest.raises(cm.CredmechError, match="other inputs"):
        stage(tmp_path, asking(calls), depends_on=(MODEL, 1))
    assert not calls


def counted(chunk):
    return pd.DataFrame({"n": range(len(chunk))})


def picture(folder, color):
    folder.mkdir(exist_ok=True)
    Image.new("RGB", (8, 8), color).save(folder / "1.png")
    return folder / "1.png"


@pytest.mark.parametrize(
    "item",
    [lambda p: p, lambda p: cm.Prompt("Is it?", p), lambda p: {"page": Image.open(p).copy()}],
)
def test_an_image_counts_by_its_pixels_and_not_by_its_folder(item, tmp_path):
    stage(tmp_path / "run", counted, [item(picture(tmp_path / "high", "red"))])
    stage(tmp_path / "run", lambda _: 1 / 0, [item(picture(tmp_path / "moved", "red"))])
    with pytest.raises(cm.CredmechError, match="other items"):
        stage(tmp_path / "run", counted, [item(picture(tmp_path / "high", "blue"))])


@pytest.mark.parametrize(
    "items",
    [
        lambda n: [100000.0 + n],
        lambda n: [torch.arange(4.0).roll(n)],
        lambda n: [pd.DataFrame({"x": ["a", "b"][n:]})],
        lambda n: [SimpleNamespace(layer=n)],
        lambda n: [cm.steer(direction(), 1 + 19 * n)],
    ],
)
def test_items_count_by_their_whole_content(items, tmp_path):
    stage(tmp_path, counted, items(0))
    stage(tmp_path, lambda _: 1 / 0, items(0))
    with pytest.raises(cm.CredmechError, match="other items"):
        stage(tmp_path, counted, items(1))


def test_a_stage_that_failed_before_its_first_chunk_can_be_mended(tmp_path):
    with pytest.raises(cm.CredmechError, match="same tokens"):
        stage(tmp_path, asking([], readout=cm.LogitDiff(" cat", " cat")))
    stage(tmp_path, asking([]))
    assert len(read_run(tmp_path).read_rows("s")) == 6


EDITED = {
    "two locals": ("a, b = score(1), score(9); s = {}", "a - b", "b - a"),
    "an argument": ("e = cm.steer(d, 9); s = cm.score(model, chunk, R{})", "", ", e"),
    "a builtin": ("s = [float({}(x)) for x in cm.token_loss(model, chunk)]", "max", "min"),
    "a slice": ("s = [float(x[{}].sum()) for x in cm.token_loss(model, chunk)]", ":1", "1:"),
    "a negation": ("s = score(9 if {} ONE else 1)", "", "not"),
    "an indent": ("s = score(1)\n    if not ONE:\n        s = s + 1\n    {}s = s * 2", "", "    "),
}
NAMED = {
    "before a guard": ("s = score(1)\n    if X:\n        assert d\n        s = score(9)", "0", "1"),
    "before +=": ("s = [score(1)]\n    if X:\n        s[0] += 1\n    s = s[0]", "0", "1"),
    "a template": ("s = score(len(X.substitute()))", "Template('a')", "Template('abcdefg')"),
    "a bound method": ("s = score(len(X()))", "'a'.format", "'abcdefg'.format"),
    "a callable object": ("s = score(X(1))", "np.poly1d([1])", "np.poly1d([9])"),
    "a number, with no model": ("s = [X] * len(chunk)", "1.0", "2.0"),
    "a tensor, with no model": ("s = X[: len(chunk)]", "torch.ones(2)", "torch.zeros(2)"),
}


def written(body, x="None"):
    names = {"__name__": "__main__", "cm": cm, "pd": pd, "np": np, "torch": torch, "ONE": 1}
    names |= {"model": MODEL, "d": direction(), "R": READOUT, "Template": string.Template}
    body = re.sub(
        r"(?<!\.)score\((.*?)\)(?=[;,\]\n]|$)", r"cm.score(model, chunk, R, cm.steer(d, \1))", body
    )
    exec(f"X = {x}\ndef compute(chunk):\n    {body}\n    return pd.DataFrame({{'s': s}})", names)
    return names["compute"]


@pytest.mark.parametrize("change", [*EDITED, *NAMED])
def test_a_stage_is_not_answered_by_what_compute_did_before_a_change(change, tmp_path):
    body, *both = (EDITED | NAMED)[change]
    before, after = (
        written(body.format(x)) if change in EDITED else written(body, x) for x in both
    )
    stage(tmp_path, before)
    with pytest.raises(cm.CredmechError, match="The stage 's'"):
        stage(tmp_path, after)


def test_a_note_follows_the_rows_that_it_was_taken_from(tmp_path):
    def best(rows):
        with open_run(tmp_path, "sweep", {}) as run:
            return run.note("best", lambda: int(rows["score"].idxmax()))

    assert best(pd.DataFrame({"score": [0, 2, 1]})) == 1
    with pytest.raises(cm.CredmechError, match="The note 'best'"):
        best(pd.DataFrame({"score": [0, 2, 3]}))


@pytest.mark.parametrize(
    "change",
    [
        lambda hf: hf.model.rotary_emb.inv_freq.mul_(0.1),
        lambda hf: setattr(hf.model.layers[0].self_attn, "scaling", 3.0),
        lambda hf: setattr(hf.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
    ],
)
def test_a_change_to_a_buffer_or_a_modules_setting_is_met(change, tmp_path):
    model = cm.load(checkpoint("llama"))
    stage(tmp_path, asking([], model))
    change(model.hf)
    with pytest.raises(cm.CredmechError, match="The stage 's'"):
        stage(tmp_path, asking([], model))


def test_a_store_under_seeded_noise_is_taken_up_again(tmp_path):
    noise, found = cm.transform(SITE, lambda h: h + torch.randn_like(h)), []
    for _ in range(2):
        torch.manual_seed(0)
        found.append(cm.collect(MODEL, PROMPTS, SITE, edits=noise, out=tmp_path)[SITE])
    assert torch.equal(*found)


def test_a_note_that_reads_a_stage_itself_is_checked_once_that_was_done_anew(tmp_path):
    def total(items):
        with open_run(tmp_path, "sweep", {}) as run:
            run.rows("s", items, lambda chunk: pd.DataFrame({"x": chunk}))
            return run.note("total", lambda: int(run.read_rows("s")["x"].sum()))

    assert total([1, 2]) == total([1, 2]) == 3
    shutil.rmtree(tmp_path / "chunks" / "s")
    with pytest.raises(cm.CredmechError, match="The note 'total'"):
        total([1, 5])
