"""A stage answers only what it was asked."""

import contextlib
import dataclasses
import functools
import shutil
from types import SimpleNamespace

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


def stage(folder, compute, items=PROMPTS, **options):
    with open_run(folder, "sweep", {}) as run:
        return run.rows("s", items, compute, 2, **options)


def direction(noise=0.0):
    generator = torch.Generator().manual_seed(0)
    vector, other = torch.randn(2, tiny().d_model, generator=generator)
    return cm.Direction(SITE, vector * (1 + noise * other), tiny().origin)


def asking(calls, model=None, readout=READOUT, edits=(), stop_at=None):
    model = model or tiny()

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
    compute = asking([], moved, edits=[cm.steer(direction(noise=2e-7), 2)])
    rows = stage((tmp_path / "a").rename(tmp_path / "b"), lambda c: calls.append(c) or compute(c))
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
    return cm.measure(tiny(), chunk, READOUT, cm.steer(direction(), strength))


def from_a_global(chunk):
    return steered(chunk, STRENGTH)


class Sweep:
    def __init__(self, strength):
        self.model, self.edits = tiny(), {"mine": [cm.steer(direction(), strength)]}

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
        return cm.measure(tiny(), [item.prompt() for item in chunk], READOUT)

    stage(tmp_path, compute, [Item(text) for text in PROMPTS])
    monkeypatch.setitem(globals(), "STRENGTH", "dogs")
    with pytest.raises(cm.CredmechError, match="other results"):
        stage(tmp_path, compute, [Item(text) for text in PROMPTS])


def test_code_that_changed_but_gives_the_same_is_checked_once(tmp_path):
    model, calls = tiny(), []
    first = stage(tmp_path, lambda chunk: cm.measure(model, chunk, READOUT))
    for _ in range(2):
        rows = stage(
            tmp_path, lambda c: calls.append(c) or cm.measure(model, c, READOUT, batch_size=1)
        )
    assert rows.equals(first) and len(calls) == 3


def on_the_longest(scale):
    """It acts on one prompt alone, the fifth."""
    length = len(tiny().tokens(PROMPTS[4]))
    assert [len(tiny().tokens(text)) for text in PROMPTS].count(length) == 1

    def hook(module, inputs, output):
        return output * scale if output.shape[1] == length else output

    block = tiny().hf.transformer.h[1]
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
                pytest.raises(cm.CredmechError) if model is not tiny() else contextlib.nullcontext()
            ):
                run.note("best", lambda: int(cm.score(model, PROMPTS, READOUT).argmax()))
            run.tensors("acts", PROMPTS, lambda chunk: cm.cache(model, chunk, SITE))

    both(tiny())
    with pytest.raises(cm.CredmechError, match="'acts'.*another model"):
        both(tiny("llama"))


def test_depends_on_takes_the_place_of_compute(tmp_path):
    calls = []
    stage(tmp_path, asking([], readout=lambda x: x[:, 0]), depends_on=(tiny(), 0))
    stage(tmp_path, asking(calls, readout=lambda x: x[:, 0]), depends_on=(tiny(), 0))
    with pytest.raises(cm.CredmechError, match="other inputs"):
        stage(tmp_path, asking(calls), depends_on=(tiny(), 1))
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
