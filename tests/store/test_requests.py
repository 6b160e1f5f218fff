"""A stage gives what its code gives now, and asks the model nothing twice."""

import contextlib
import copy
import dataclasses
import shutil
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from PIL import Image

import credmech as cm
from credmech.store.requests import ModelState
from credmech.store.runs import engine_cache, open_run, read_run
from tests.sae.data import SITE, foreign, hooked, sentences, tiny
from tests.store.passes import counting_passes, no_pass
from tests.tiny import checkpoint

PROMPTS = sentences(4)
READOUT = cm.LogitDiff(" cat", " dog")


def stage(folder, compute, items=PROMPTS, **options):
    with open_run(folder, "sweep", {}) as run:
        return run.rows("s", items, compute, 2, **options)


def ramp():
    return cm.Direction(SITE, torch.linspace(-1, 1, tiny().d_model))


def scoring(model=None, edits=(), readout=READOUT, times=1, stop_at=None):
    def compute(chunk):
        scores = cm.score(model or tiny(), chunk, readout, edits)
        if stop_at in chunk:
            raise KeyboardInterrupt
        return pd.DataFrame({"score": times * scores.numpy()})

    return compute


def plain(model=None, change=None):
    """The scores of GPT-2 under a torch hook."""
    model = model or tiny()
    (cat,), (dog,) = (model.tokenizer.encode(word) for word in (" cat", " dog"))
    last = [hooked(model, text, change)[0].logits[0, -1] for text in PROMPTS]
    return pytest.approx([float(logits[cat] - logits[dog]) for logits in last], abs=1e-4)


def never(*_):
    raise AssertionError("saved work was done again")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_moved_run_goes_on_with_no_pass_even_for_the_chunk_that_failed(tmp_path):
    edit = cm.steer(ramp(), 2)
    with pytest.raises(KeyboardInterrupt):
        stage(tmp_path / "a", scoring(edits=edit, stop_at=PROMPTS[3]))
    moved = cm.load(shutil.copytree(checkpoint("gpt2"), tmp_path / "model"))
    cm.score(moved, "a", READOUT)  # A model's first call probes it.
    with no_pass():
        rows = stage((tmp_path / "a").rename(tmp_path / "b"), scoring(moved, edit))
    assert rows["score"].tolist() == plain(change=lambda h: h + 2 * ramp().unit)


def flat(*values):
    return torch.cat([torch.as_tensor(value).flatten() for value in values])


PRIMITIVES = {
    "kl": lambda m, c: cm.score(m, c, cm.KL(), cm.zero("z", layers=[0], heads=[1])),
    "cache": lambda m, c: flat(*cm.cache(m, c, SITE, "all", readout=READOUT)[SITE]),
    "samples": lambda m, c: list("".join(cm.generate(m, c, seed=1, max_new_tokens=3)).encode()),
    "patch": lambda m, c: cm.patch(m, c[::-1], c, READOUT).table["patched"].tolist(),
    "gradient": lambda m, c: cm.patch(m, c[::-1], c, READOUT, method="gradient").table["patched"],
    "lens": lambda m, c: cm.logit_lens(m, c, READOUT).table["score"].tolist(),
    "blocked": lambda m, c: cm.score(m, c, READOUT, cm.block_attention("last", 0)),
    "sae": lambda m, c: cm.score(m, c, READOUT, cm.clamp(foreign(m.d_model), {1: 3.0}, "last")),
}


@pytest.mark.filterwarnings("ignore:transfer is undefined")
@pytest.mark.parametrize("name", PRIMITIVES)
def test_each_kind_of_answer_comes_back_to_the_last_bit(name, tmp_path):
    def compute(chunk):
        return pd.DataFrame({"x": [float(x) for x in PRIMITIVES[name](tiny(), chunk)]})

    first, before = stage(tmp_path, compute, PROMPTS[:2]), contents(tmp_path)
    with no_pass():
        assert stage(tmp_path, compute, PROMPTS[:2]).equals(first)
    assert contents(tmp_path) == before and first.equals(compute(PROMPTS[:2]))


def test_in_16_bits_a_baseline_is_rounded_as_the_rows_of_its_own_call(tmp_path):
    model = cm.load(checkpoint("gpt2"), dtype="bfloat16")

    def sweeping(*strengths):
        conditions = {a: cm.steer(ramp(), a) if a else [] for a in strengths}

        def compute(chunk):
            scores = cm.sweep(model, chunk, READOUT, conditions)
            return scores.table[["score"]].assign(floor=scores.noise_floor)

        return compute

    first = stage(tmp_path, sweeping(0, 1), PROMPTS[:2])
    with no_pass():
        assert stage(tmp_path, sweeping(0, 1), PROMPTS[:2]).equals(first)
    more = stage(tmp_path, sweeping(0, 1, 2), PROMPTS[:2])
    assert more.equals(sweeping(0, 1, 2)(PROMPTS[:2]))


def test_edited_code_gives_new_rows_with_no_pass_and_the_old_ones_are_kept(tmp_path, capsys):
    first = stage(tmp_path, scoring())
    with no_pass():
        second = stage(tmp_path, scoring(times=1.00001))
    assert second["score"].equals(1.00001 * first["score"]) and not second.equals(first)
    kept = tmp_path / "chunks" / "s" / "replaced-1"
    assert str(kept) in capsys.readouterr().err
    assert pd.concat(map(pd.read_parquet, sorted(kept.iterdir())), ignore_index=True).equals(first)


def test_another_edit_asks_the_model_and_going_back_does_not(tmp_path):
    stage(tmp_path, scoring())
    rows = stage(tmp_path, scoring(edits=cm.steer(ramp(), 2)))
    assert rows["score"].tolist() == plain(change=lambda h: h + 2 * ramp().unit)
    expected = plain()
    with no_pass():
        assert stage(tmp_path, scoring())["score"].tolist() == expected


def test_a_stage_that_was_stopped_between_old_and_new_rows_is_not_read(tmp_path):
    stage(tmp_path, scoring(), depends_on=())
    with pytest.raises(KeyboardInterrupt):
        stage(tmp_path, scoring(times=2, stop_at=PROMPTS[3]))
    with pytest.raises(cm.CredmechError, match="being replaced"):
        read_run(tmp_path).read_rows("s")
    assert stage(tmp_path, scoring(), depends_on=())["score"].tolist() == plain()


def test_one_weight_that_is_set_between_two_calls_counts(tmp_path):
    model = cm.wrap(copy.deepcopy(tiny().hf), tiny().tokenizer)
    weight = model.hf.transformer.h[0].mlp.c_proj.weight.data

    def setting(value):
        def compute(chunk):
            before, kept = cm.score(model, chunk, READOUT), weight[5, 7].item()
            weight[5, 7] = value
            after = cm.score(model, chunk, READOUT)
            weight[5, 7] = kept
            return pd.DataFrame({"before": before.numpy(), "after": after.numpy()})

        return compute

    stage(tmp_path, setting(30.0))
    rows = stage(tmp_path, setting(-30.0))
    assert rows["before"].tolist() == plain()
    weight[5, 7] = -30.0
    assert rows["after"].tolist() == plain(model)


@pytest.mark.parametrize("depends_on", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.hf.model.rotary_emb.inv_freq.mul_(0.1),
        lambda m: setattr(m.hf.model.layers[0].self_attn, "scaling", 3.0),
        lambda m: setattr(m.hf.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
        lambda m: m.hf.model.layers[1].register_forward_hook(lambda *call: 2 * call[2]),
    ],
)
def test_a_buffer_a_modules_setting_or_a_hook_counts(change, depends_on, tmp_path):
    model = cm.wrap(copy.deepcopy(tiny("llama").hf), tiny("llama").tokenizer)
    options = {"items": PROMPTS[:1], "depends_on": model if depends_on else None}
    first = stage(tmp_path, scoring(model), **options)["score"][0]
    change(model)
    (cat,), (dog,) = model.tokenizer([" cat", " dog"], add_special_tokens=False).input_ids
    logits = model.hf(torch.tensor([model.tokenizer(PROMPTS[0]).input_ids])).logits[0, -1]
    now = stage(tmp_path, scoring(model), **options)["score"][0]
    assert now == pytest.approx((logits[cat] - logits[dog]).item(), abs=1e-4) and now != first


@pytest.mark.parametrize("kind", ["hook", "transform", "readout"])
def test_results_that_a_function_had_a_part_in_are_never_saved(kind, tmp_path):
    def rows(scale):
        (cat,), (dog,) = (tiny().tokenizer.encode(word) for word in (" cat", " dog"))
        hooks = [(SITE, lambda h, hook: scale * h)]
        arguments = {
            "transform": {"edits": cm.transform(SITE, lambda h: scale * h)},
            "readout": {"readout": lambda x: (x[:, cat] - x[:, dog]) / scale, "times": 3},
        }
        with tiny().hooks(hooks) if kind == "hook" else contextlib.nullcontext():
            return stage(tmp_path, scoring(**arguments.get(kind, {})))["score"].tolist()

    rows(2)
    assert rows(3) == plain(change=None if kind == "readout" else lambda h: 3 * h)
    assert not list(tmp_path.rglob("engine-*"))


def picture(folder, color):
    folder.mkdir(exist_ok=True)
    Image.new("RGB", (32, 32), color).save(folder / "1.png")
    return folder / "1.png"


def test_an_image_that_compute_opens_counts_by_its_pixels(tmp_path):
    model = cm.load(checkpoint("smolvlm"), processor_kwargs={"do_image_splitting": False})

    def showing(color, folder):
        prompt = cm.Prompt("Is it?", picture(tmp_path / folder, color))
        return lambda _: cm.measure(model, prompt, cm.LogitDiff("Yes", "No"))

    red = stage(tmp_path / "run", showing("red", "a"), [0])
    with no_pass():
        assert stage(tmp_path / "run", showing("red", "b"), [0]).equals(red)
    blue = stage(tmp_path / "run", showing("blue", "a"), [0])
    assert blue.equals(showing("blue", "c")(0)) and not blue.equals(red)


def test_past_the_bound_activations_are_computed_again_and_scores_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(engine_cache, "_MAX_CHUNK_BYTES", 2000)

    def compute(chunk):
        norms = [float(rows.norm()) for rows in cm.cache(tiny(), chunk, SITE, "all")[SITE]]
        with counting_passes() as seen:
            return scoring()(chunk).assign(norm=norms, passes=lambda _: seen.call_count)

    stage(tmp_path, compute)
    rows = stage(tmp_path, compute)
    norms = [float(hooked(tiny(), text)[1].norm()) for text in PROMPTS]
    assert rows["norm"].tolist() == pytest.approx(norms) and not rows["passes"].any()
    assert max(path.stat().st_size for path in tmp_path.rglob("engine-*")) < 2000


def test_a_note_and_tensors_resume_as_rows_do(tmp_path):
    def both(sign):
        with open_run(tmp_path, "sweep", {}) as run:
            acts = run.tensors(
                "acts", PROMPTS, lambda chunk: {"x": sign * cm.cache(tiny(), chunk, SITE)[SITE]}
            )
            return acts["x"], run.note("n", lambda: sign * cm.score(tiny(), PROMPTS, READOUT))

    first = both(1)
    with no_pass():
        acts, note = both(-1)
    assert torch.equal(acts, -first[0]) and [-score for score in note] == plain()


def test_rows_of_every_type_are_known_for_the_same(tmp_path):
    table = pd.DataFrame({"text": ["a", None], "list": [[1.0, float("nan")], []], "none": None})
    table = table.assign(kind=pd.Categorical(["a", "b"]), day=pd.Timestamp(0), x=float("nan"))
    stage(tmp_path, lambda _: table)
    before = contents(tmp_path)
    stage(tmp_path, lambda _: table)
    assert contents(tmp_path) == before


def test_with_depends_on_saved_chunks_are_taken_and_other_values_refused(tmp_path):
    def edit(strength, noise=0.0):
        return cm.steer(cm.Direction(SITE, ramp().vector + noise * ramp().vector ** 2), strength)

    first = stage(tmp_path, scoring(edits=edit(2)), depends_on=(tiny(), edit(2)))
    assert stage(tmp_path, never, depends_on=(ModelState.of(tiny()), edit(2, 4e-7))).equals(first)
    before = contents(tmp_path)
    assert not any("engine-" in path.name for path in before)
    for other, named in [((tiny(), edit(3)), "inputs"), ((tiny("llama"), edit(2)), "model")]:
        with pytest.raises(cm.CredmechError, match=f"stage 's'.*other {named}"):
            stage(tmp_path, never, depends_on=other)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "value",
    [
        lambda n: lambda: n,
        lambda n: SimpleNamespace(layer=n),
        lambda n: dict.fromkeys("ab"[:: 1 - 2 * n]),
        lambda n: pd.Series([1], [n]),
    ],
)
def test_what_has_no_digest_or_other_labels_is_computed_again(value, tmp_path):
    for n in (0, 1):
        rows = stage(tmp_path, lambda _, n=n: pd.DataFrame({"n": [n]}), [0], depends_on=[value(n)])
        assert rows["n"].tolist() == [n]


def counted(chunk):
    return pd.DataFrame({"n": range(len(chunk))})


@pytest.mark.parametrize(
    "item",
    [lambda p: p, lambda p: cm.Prompt("Is it?", p), lambda p: {"page": Image.open(p).copy()}],
)
def test_an_image_among_the_items_counts_by_its_pixels_and_not_by_its_folder(item, tmp_path):
    stage(tmp_path / "run", counted, [item(picture(tmp_path / "high", "red"))], depends_on=())
    stage(tmp_path / "run", never, [item(picture(tmp_path / "moved", "red"))], depends_on=())
    with pytest.raises(cm.CredmechError, match="other items"):
        stage(tmp_path / "run", counted, [item(picture(tmp_path / "high", "blue"))])


@dataclasses.dataclass
class Item:
    weight: float


@pytest.mark.parametrize(
    "items",
    [
        lambda n: [100000.0 + n],
        lambda n: [torch.arange(4.0).roll(n)],
        lambda n: [pd.DataFrame({"x": ["a", "b"][n:]})],
        lambda n: [Item(100000.0 + n)],
        lambda n: [cm.steer(ramp(), 1 + 19 * n)],
    ],
)
def test_items_count_by_their_whole_content(items, tmp_path):
    stage(tmp_path, counted, items(0), depends_on=())
    stage(tmp_path, never, items(0), depends_on=())
    with pytest.raises(cm.CredmechError, match="other items"):
        stage(tmp_path, counted, items(1))


def test_a_stage_that_failed_before_its_first_chunk_can_be_mended(tmp_path):
    with pytest.raises(cm.CredmechError, match="same tokens"):
        stage(tmp_path, scoring(readout=cm.LogitDiff(" cat", " cat")), PROMPTS[:1])
    assert stage(tmp_path, scoring())["score"].tolist() == plain()


def test_a_store_under_seeded_noise_is_taken_up_again(tmp_path):
    noise, results = cm.transform(SITE, lambda h: h + torch.randn_like(h)), []
    for _ in range(2):
        torch.manual_seed(0)
        results.append(cm.collect(tiny(), PROMPTS, SITE, edits=noise, out=tmp_path)[SITE])
    assert torch.equal(*results)


def test_a_store_in_16_bits_takes_no_slightly_other_transform(tmp_path):
    model = cm.load(checkpoint("gpt2"), dtype="bfloat16")

    def collect(scale):
        edit = cm.transform(SITE, lambda h: scale * h)
        return cm.collect(model, PROMPTS, SITE, edits=edit, out=tmp_path)[SITE]

    assert torch.equal(collect(2), collect(2))
    with pytest.raises(cm.CredmechError, match="other activations"):
        collect(2.03)
