import contextlib
import errno
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import credmech as cm
from credmech.activations import collecting
from credmech.activations.shards import ShardIndex
from tests.sae.data import SITE, hooked, sentences, tiny

PROMPTS = sentences(22)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(collecting, "CHUNK", 8)


def collect(out, prompts=PROMPTS, model=None, **options):
    return cm.collect(model or tiny(), prompts, SITE, out=out, shard_bytes=6000, **options)


def shards(out):
    return {path: path.stat().st_mtime_ns for path in sorted(out.glob("shards/*.safetensors"))}


def test_every_row_is_what_a_torch_hook_sees_and_knows_its_prompt_and_token(tmp_path):
    model = tiny()
    cm.collect(model, PROMPTS, ["resid_post", "z"], layers=[0, 1], out=tmp_path, shard_bytes=6000)
    store = cm.open_store(tmp_path)
    assert len(shards(tmp_path)) > 3 and len(store) == 4 and store.origin.matches(model.origin)
    for layer in (0, 1):
        expected = torch.cat([hooked(model, text, layer=layer)[1] for text in PROMPTS])
        torch.testing.assert_close(store["resid_post", layer], expected, atol=1e-5, rtol=1e-4)
    ids = model.tokenizer(PROMPTS)["input_ids"]
    where = [[i, at, token] for i, row in enumerate(ids) for at, token in enumerate(row)]
    assert store.provenance().to_numpy().tolist() == where
    assert [store.prompt(i).text for i in range(22)] == PROMPTS
    assert store["z", 0].shape[1] == model.hf.config.n_head


@pytest.mark.parametrize("options", [{"at": "last"}, {"at": "all", "pool": "mean"}])
def test_cache_fills_a_store_that_the_probes_take(tmp_path, options):
    memory = cm.cache(tiny(), PROMPTS, SITE, **options)
    store = cm.cache(tiny(), PROMPTS, SITE, store=tmp_path, **options)
    torch.testing.assert_close(store[SITE], memory[SITE], atol=1e-5, rtol=1e-4)
    target, groups = memory[SITE][:, 0], [i % 5 for i in range(22)]
    a, b = (cm.ridge_probe(acts, target, groups).table for acts in (store, memory))
    assert a["r2"].tolist() == pytest.approx(b["r2"].tolist(), abs=1e-3)


def test_diff_of_means_counts_each_stored_prompt_once(tmp_path):
    halves = PROMPTS[:9], PROMPTS[9:]
    stores = [collect(tmp_path / str(i), half) for i, half in enumerate(halves)]
    means = [torch.stack([hooked(tiny(), t)[1].mean(0) for t in half]).mean(0) for half in halves]
    found = cm.diff_of_means(*stores)[SITE].vector
    torch.testing.assert_close(found, means[0] - means[1], atol=1e-5, rtol=1e-4)


def test_an_edit_with_values_for_each_prompt_reaches_the_right_prompt(tmp_path):
    values = torch.arange(22.0)[:, None].expand(22, tiny().d_model)
    store = collect(tmp_path, at="last", edits=[cm.replace(SITE, values, at="last")])
    assert torch.equal(store[SITE], values)


def test_a_full_disk_keeps_whole_shards_and_the_rerun_equals_an_unbroken_one(tmp_path, monkeypatch):
    out, write = tmp_path / "out", Path.write_bytes

    def until_full(path, data):
        if len(shards(out)) == 2:
            write(path, data[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    with monkeypatch.context() as patch, pytest.raises(cm.CredmechError, match="disk is full"):
        patch.setattr(Path, "write_bytes", until_full)
        collect(out)
    kept = shards(out)
    with pytest.raises(cm.CredmechError, match="unfinished"):
        cm.open_store(out)
    assert torch.equal(collect(out)[SITE], collect(tmp_path / "unbroken")[SITE])
    assert len(kept) == 2 and kept.items() < shards(out).items()


def test_a_truncated_shard_is_named_and_alone_is_redone(tmp_path):
    store = collect(tmp_path)
    expected, before = store[SITE], shards(tmp_path)
    broken = list(before)[1]
    broken.write_bytes(broken.read_bytes()[:-10])
    for use in (lambda: store[SITE], lambda: cm.open_store(tmp_path), lambda: collect(tmp_path)):
        with pytest.raises(cm.CredmechError, match=f"{broken.name} is truncated"):
            use()
    broken.unlink()
    with pytest.raises(cm.CredmechError, match="lost a shard"):
        cm.open_store(tmp_path)
    assert torch.equal(collect(tmp_path)[SITE], expected)
    assert [path for path, time in shards(tmp_path).items() if before[path] != time] == [broken]


def test_a_bad_prompt_keeps_the_work_before_it_and_can_be_mended(tmp_path):
    with pytest.raises(cm.CredmechError, match="from number 16"):
        collect(tmp_path, [*PROMPTS[:17], "word " * 5000, *PROMPTS[18:]])
    kept = shards(tmp_path)
    assert collect(tmp_path).n_prompts == 22
    assert kept and kept.items() < shards(tmp_path).items()


def test_a_store_is_not_reused_for_anything_that_would_change_it(tmp_path):
    def steer(alpha):
        return [cm.steer(cm.Direction(SITE, torch.ones(tiny().d_model)), alpha)]

    collect(tmp_path, edits=steer(1))
    before = shards(tmp_path)
    for options, message in [
        ({"model": tiny("llama"), "edits": []}, "gpt2.*llama|model.name"),
        ({"at": "last"}, "at was"),
        ({"edits": steer(1.00001)}, "edits"),
        ({"prompts": [*PROMPTS[:21], "another"]}, "prompt 21 is another"),
        ({"prompts": PROMPTS[:21]}, "more than 21 prompts"),
        ({"prompts": [*PROMPTS, "one more"]}, "fewer prompts"),
    ]:
        with pytest.raises(cm.CredmechError, match=message):
            collect(tmp_path, **{"edits": steer(1), **options})
    double = tiny().hf.transformer.h[0].register_forward_hook(lambda module, args, out: 2 * out)
    with double, pytest.raises(cm.CredmechError, match="hooks or edits in force differ"):
        collect(tmp_path, edits=steer(1))
    assert collect(tmp_path, edits=steer(1)).n_prompts == 22 and shards(tmp_path) == before


def test_prompts_with_the_same_image_form_one_group_and_a_changed_file_is_noticed(tmp_path):
    for color in ("red", "blue"):
        Image.new("RGB", (32, 32), color).save(tmp_path / f"{color}.png")
    asks = [("Who?", "red"), ("Who?", "blue"), ("What?", "red")]
    prompts = [cm.Prompt(ask, tmp_path / f"{color}.png") for ask, color in asks]
    store = collect(tmp_path / "out", prompts, tiny("smolvlm"), at="image")
    assert store.groups[0] == store.groups[2] != store.groups[1]
    assert set(store.prompt(1).tokens) == {"<image>"}
    Image.new("RGB", (32, 32), "green").save(tmp_path / "blue.png")
    with pytest.raises(cm.CredmechError, match="prompt 1 is another"):
        collect(tmp_path / "out", prompts, tiny("smolvlm"), at="image")


def test_bad_arguments_leave_no_folder(tmp_path):
    for options in ({"prompts": []}, {"at": "lsat"}, {"pool": "max"}, {"prompts": "missing.txt"}):
        with pytest.raises(cm.CredmechError):
            collect(tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_kill_keeps_what_was_saved_in_a_growing_file_and_leaves_no_other_rows(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("credmech.activations.shard_writer.SAVE_SECONDS", 0)
    out, kills, replace = tmp_path / "out", [], Path.replace

    def fill(folder):
        return cm.collect(tiny(), PROMPTS[:5], layers=[0, 1], out=folder)

    def as_a_kill_leaves_it(source, target):
        if target.parent.name == "shards":
            kills.append(shutil.copytree(out, tmp_path / f"kill-{len(kills)}"))
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", as_a_kill_leaves_it)
        unbroken = fill(out)
    assert len(kills) == 5 and len(list(out.glob("rows/*/*"))) == 2
    for n_saved, folder in enumerate(kills):
        assert len(ShardIndex.read(folder).prompt) == n_saved
        assert torch.equal(fill(folder)[SITE], unbroken[SITE])
        files = [load_file(path)["rows"] for path in folder.glob(f"rows/{SITE}/*")]
        assert sum(map(len, files)) == unbroken.n_rows


def test_many_sites_do_not_make_a_sites_files_smaller(tmp_path):
    counts = []
    for name, sites in {"one": SITE, "many": ["resid_post", "mlp_out", "attn_out"]}.items():
        cm.collect(tiny(), PROMPTS, sites, out=tmp_path / name, shard_bytes=20_000)
        counts.append(len(list((tmp_path / name / "rows" / SITE).iterdir())))
    assert 1 < counts[0] == counts[1]


@pytest.mark.parametrize("damage", ["a row", "the header", "the end", "all"])
def test_a_damaged_file_of_rows_is_named_and_its_shard_alone_is_redone(tmp_path, damage):
    store = collect(tmp_path)
    expected, before = store[SITE], shards(tmp_path)
    broken = sorted((tmp_path / "rows" / SITE).iterdir())[1]
    data = bytearray(broken.read_bytes())
    data[{"a row": -300, "the header": 30}.get(damage, -1)] ^= 1
    broken.write_bytes(data[:-10] if damage == "the end" else data)
    if damage == "all":
        broken.unlink()
    for opened in (store, cm.open_store(tmp_path)):
        with pytest.raises(cm.CredmechError, match=f"{SITE}/{broken.name} is truncated or damaged"):
            opened[SITE]
    broken.unlink(missing_ok=True)
    with pytest.raises(cm.CredmechError, match="is another"):
        collect(tmp_path, [*PROMPTS[:21], "another"])
    assert shards(tmp_path) == before
    assert torch.equal(collect(tmp_path)[SITE], expected)
    assert [p.name for p, time in shards(tmp_path).items() if before[p] != time] == [broken.name]


def test_a_folder_of_stores_opens_as_one_only_if_their_rows_are_the_same(tmp_path):
    parts = [cm.collect(tiny(), PROMPTS, layers=n, out=tmp_path / f"{n}") for n in (0, 1)]
    both = cm.open_store(tmp_path)
    assert all(torch.equal(both["resid_post", n], parts[n]["resid_post", n]) for n in (0, 1))
    cm.collect(tiny(), PROMPTS, "mlp_out", out=tmp_path / "2", edits=cm.zero(SITE))
    with pytest.raises(cm.CredmechError, match="stores of different rows"):
        cm.open_store(tmp_path)


def test_an_open_store_refuses_a_shard_that_was_collected_anew_in_another_order(tmp_path):
    texts = ["a", "c", "b"]
    store = collect(tmp_path, texts)
    expected = store[SITE]
    next(iter(shards(tmp_path))).unlink()
    torch.testing.assert_close(collect(tmp_path, texts, reuse=False)[SITE], expected)
    for read in (lambda: store[SITE], lambda: store.prompt(1)):
        with pytest.raises(cm.CredmechError, match="has changed since the store was opened"):
            read()


def on_the_last_prompt(scale):
    """A hook on one early position of one late prompt, which no other row of the site sees."""
    ids = torch.tensor(tiny().tokenizer(PROMPTS[-1])["input_ids"])
    embedded = tiny().hf.transformer.wte(ids).detach()
    seen = []

    def remember(module, inputs, output):
        seen[:] = [output.shape[1:] == embedded.shape and torch.equal(output[0], embedded)]

    def change(module, inputs, output):
        if seen[0]:
            output[0, 1] *= scale

    hooks = contextlib.ExitStack()
    if scale:
        hooks.enter_context(tiny().hf.transformer.wte.register_forward_hook(remember))
        hooks.enter_context(tiny().hf.transformer.h[1].register_forward_hook(change))
    return hooks


@pytest.mark.parametrize("scales", [(2, 3), (2, None), (None, 2)])
def test_a_hook_on_one_row_is_caught_before_a_lost_shard_is_filled(tmp_path, scales):
    for _ in range(2):
        with on_the_last_prompt(scales[0]):
            collect(tmp_path, iter(PROMPTS))
    next(iter(shards(tmp_path))).unlink()
    before = shards(tmp_path)
    with on_the_last_prompt(scales[1]), pytest.raises(cm.CredmechError, match="for prompt 21"):
        collect(tmp_path, iter(PROMPTS))
    assert shards(tmp_path) == before


def test_neither_a_store_nor_its_sae_answers_for_another_transform(tmp_path):
    def scaled(by):
        return cm.transform(SITE, lambda h: h * by, at=slice(1, 3))

    options = {"k": 2, "expansion": 1, "steps": 2, "out": tmp_path / "sae"}
    cm.train_sae(collect(tmp_path / "a", edits=scaled(2)), **options)
    cm.train_sae(collect(tmp_path / "a", edits=scaled(2)), **options)
    with pytest.raises(cm.CredmechError, match="hooks or edits in force differ"):
        collect(tmp_path / "a", edits=scaled(5))
    with pytest.raises(cm.CredmechError, match="data was"):
        cm.train_sae(collect(tmp_path / "b", edits=scaled(5)), **options)


def test_other_data_does_not_slip_into_the_place_of_a_lost_shard(tmp_path):
    collect(tmp_path)
    for path in list(shards(tmp_path))[:-1]:
        path.unlink()
    before = shards(tmp_path)
    with pytest.raises(cm.CredmechError, match="is another"):
        collect(tmp_path, [f"{text} too" for text in PROMPTS])
    assert shards(tmp_path) == before


def test_a_store_goes_on_with_the_models_folder_spelled_otherwise(tmp_path):
    def steer(model):
        return cm.steer(cm.Direction(SITE, torch.ones(model.d_model), model.origin), 2)

    expected, slashed = collect(tmp_path, edits=steer(tiny()))[SITE], cm.load(f"{tiny().name}/")
    assert torch.equal(collect(tmp_path, model=slashed, edits=steer(slashed))[SITE], expected)
