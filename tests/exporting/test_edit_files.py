"""Edits come back from their files as they were, or not at all."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import sae_lens
import torch
from safetensors.torch import load_file, save_file

import credmech as cm
from credmech.edits import ops
from credmech.exporting import edit_files
from tests.support import direction, ragged, shared

SITE, Z = "blocks.1.hook_resid_post", "blocks.1.attn.hook_z"
YES = cm.LogitDiff(" Yes", " No")
TEXTS = [" Yes the No the No", " No the No Yes the Yes"]
VERSION_1 = Path(__file__).with_name("version1.safetensors")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "edits.safetensors"


def reloaded(edits, path):
    cm.save_edits(edits, path)
    loaded = cm.load_edits(path)
    assert loaded == edits and list(map(repr, loaded)) == list(map(repr, edits))
    for field in dataclasses.fields(cm.Edit):
        if field.name not in ("ops", "when"):
            assert [getattr(e, field.name) for e in loaded] == [
                getattr(e, field.name) for e in edits
            ]
    return loaded


def assert_same_scores(model, prompts, edits, loaded):
    for edit, copy in zip(edits, loaded, strict=True):
        assert torch.equal(cm.score(model, prompts, YES, copy), cm.score(model, prompts, YES, edit))


def an_sae(kind, d_in, **config):
    sae = getattr(sae_lens, kind)(getattr(sae_lens, f"{kind}Config")(d_in, 8, **config))
    generator = torch.Generator().manual_seed(0)
    shapes = {name: weight.shape for name, weight in sae.state_dict().items()}
    sae.load_state_dict({n: torch.rand(shape, generator=generator) for n, shape in shapes.items()})
    return sae


def version_1_edits():
    """What the committed file holds. Never write that file again."""
    along = cm.Direction(SITE, torch.tensor([0.0, 2.0, 0.0, 0.0]))
    gate = cm.Probe(SITE, torch.arange(4.0), 0.5, classes=("no", "yes")).above(0.5, latch=True)
    sae = sae_lens.TopKSAE(sae_lens.TopKSAEConfig(d_in=4, d_sae=8, k=2))
    sae.load_state_dict({name: torch.ones_like(w) for name, w in sae.state_dict().items()})
    sae.cfg.metadata.hook_name = SITE
    low_rank = ops.LowRank(torch.eye(4)[:2], torch.ones(2), torch.eye(4)[2:])
    return [
        cm.steer(along, 4.0, [cm.End("cue"), slice(2, None), cm.Turn("tool", -1)], when=gate),
        cm.displace(along, cm.ablate(along, layers="all")),
        cm.interpolate(SITE, torch.ones(4), 0.25, cm.Region(mask=np.eye(3))),
        cm.replace(Z, torch.ones(2, 2), "last", heads=[1]),
        cm.zero("post", layers=[0, 1], neurons=[3]),
        cm.add_noise(SITE, 0.5, seed=7),
        cm.block_attention("last", cm.Region((0, 0, 8, 8))),
        cm.Edit(cm.Site.parse(SITE), "all", (low_rank,), shape=(4,)),
        cm.splice(sae, when=cm.feature_probe(sae, 1).below(2.0)),
        cm.clamp(sae, {3: 1.5}),
    ]


def test_every_operation_gives_the_same_scores_after_loading(path):
    model = shared("gpt2")
    acts = cm.cache(model, TEXTS, ["resid_post", "z"])
    along, other = (
        dataclasses.replace(direction(model, 1), origin=model.origin),
        direction(model, 1, 1),
    )
    edits = [
        cm.steer(along, 0.5, [0, 1, 2, 3], relative=True),
        cm.ablate([along, other], to=acts, layers=[1, 2]),
        cm.interpolate("resid_post", acts, 0.5, slice(1, None, 2), layers=[0, 2]),
        cm.replace("z", acts, "last", layers=[1, 2], heads=[2, 0]),
        cm.zero("post", -2, layers="all", neurons=[5, 1]),
        cm.add_noise(Z, 0.5, seed=2**40, heads=1),
        cm.displace(other, cm.ablate(along)),
        cm.scale_attention(3.0, "last", [0, 2], heads=[1]),
        cm.erase(acts, ["a", "b"])[Z],
    ]
    loaded = reloaded(edits, path)
    assert_same_scores(model, TEXTS, edits, loaded)
    with pytest.raises(cm.CredmechError, match="models are"):
        cm.score(shared("qwen2_5_vl"), TEXTS, YES, loaded[0])


def test_every_operation_among_the_edits_is_saved_or_known_not_to_be():
    in_edits = {op for op in ops.Op.__subclasses__() if op.__module__.startswith("credmech.edits")}
    assert {op.__name__ for op in in_edits - set(edit_files._KINDS)} == {
        "Map",
        "MapWithValues",
        "Watch",
    }


def test_every_kind_of_position_comes_back(path):
    model = shared("qwen2_5_vl")
    mask = np.arange(96) < np.full((64, 1), 50)
    regions = [cm.Region(mask=mask), cm.Region((0, 0, 60.5, 64)), cm.Region(image=0)]
    positions = ["cue", cm.End("cue"), cm.End(regions[0]), cm.Turn("user", -1, text="France")]
    edits = [cm.steer(direction(model, 1), 3.0, at) for at in (*positions, *regions, positions)]
    edits += [
        cm.block_attention(["last", "generated"], regions[0]),
        cm.zero("vision.blocks.0.hook_mlp_out", regions[0]),
    ]
    assert_same_scores(model, ragged(model)[:1], edits, reloaded(edits, path))


def test_a_shared_gate_stays_shared(path):
    model = shared("gpt2")
    weight = torch.stack([direction(model, 1, seed).vector for seed in range(3)])
    probe = cm.Probe(SITE, weight, torch.zeros(3), model.origin, classes=("a", "b", "c")).of("b")
    gate = probe.above(0.3, latch=True, at=[0, 1, 2, 3])
    gates = gate, gate, probe.below(0.3)
    edits = [cm.steer(direction(model, 2, n), 4.0, when=when) for n, when in enumerate(gates)]
    first, second, third = loaded = reloaded(edits, path)
    assert first.when is second.when and first.when.monitor is third.when.monitor
    assert first.when.monitor.origin == model.origin
    assert_same_scores(model, TEXTS, [edits], [loaded])


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("TopKSAE", {"k": 2}),
        ("JumpReLUSAE", {"dtype": "bfloat16"}),
        ("GatedSAE", {"normalize_activations": "layer_norm"}),
        ("TopKTrainingSAE", {"k": 2}),
    ],
)
def test_an_sae_goes_into_the_file_once(path, kind, config):
    model = shared("gpt2")
    sae = cm.bind_sae(an_sae(kind, model.d_model, **config), model, SITE)
    gate = cm.feature_probe(sae, 3).above(0.1)
    edits = [cm.splice(sae), cm.clamp(sae, {1: 0.0, 5: 2.0}, "all", when=gate)]
    assert_same_scores(model, TEXTS, edits, reloaded(edits, path))
    assert sum(name.endswith("W_dec") for name in load_file(path)) == 1


def test_one_edit_or_none_comes_back_as_a_list_and_replaces_an_older_file(path):
    cm.save_edits(cm.zero(SITE), str(path))
    assert cm.load_edits(str(path)) == [cm.zero(SITE)]
    assert reloaded([], path) == []


def test_a_file_of_version_1_is_still_read():
    assert cm.load_edits(VERSION_1) == version_1_edits()


def test_code_is_refused_and_nothing_is_written(path):
    class Own(ops.Zero):
        pass

    along, doubling = cm.Direction(SITE, torch.ones(4)), cm.transform(SITE, lambda h: 2 * h)
    hooked = an_sae("TopKSAE", 4, k=2)
    hooked.cfg.metadata.hook_name = SITE
    hooked.register_forward_hook(lambda *_: None)
    for edits, message in [
        ([cm.zero(SITE), doubling], "Edit 1 is at .* your own code, as a transform"),
        (cm.displace(along, doubling), "your own code"),
        (cm.splice(hooked), "SAE with your own hooks"),
        (cm.Edit(cm.Site.parse(SITE), "all", (Own(),)), "could not build its Own"),
        ({SITE: cm.zero(SITE)}, r"\.values\(\)"),
        (along, "not a Direction"),
    ]:
        with pytest.raises(cm.CredmechError, match=message):
            cm.save_edits(edits, path)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_text("notes"),
        lambda path: save_file({"weight": torch.ones(2)}, path),
        cm.Probe(SITE, torch.ones(4)).save,
    ],
)
def test_other_files_are_neither_read_nor_replaced(path, write):
    with pytest.raises(cm.CredmechError, match="There is no file"):
        cm.load_edits(path)
    write(path)
    before = path.read_bytes()
    with pytest.raises(cm.CredmechError, match="not a file of edits"):
        cm.load_edits(path)
    with pytest.raises(cm.CredmechError, match="left as it is"):
        cm.save_edits(cm.zero(SITE), path)
    assert path.read_bytes() == before


def test_damage_anywhere_is_noticed(path):
    edits = [cm.steer(cm.Direction(SITE, torch.ones(4)), 2.0)]
    cm.save_edits(edits, path)
    data = path.read_bytes()
    changed = [data[:n] + bytes([data[n] ^ 1]) + data[n + 1 :] for n in range(0, len(data), 7)]
    for damaged in [data[:-1], b"", *changed]:
        path.write_bytes(damaged)
        with pytest.raises(cm.CredmechError, match=path.name):
            cm.load_edits(path)


@pytest.mark.parametrize(
    ("version", "kind", "fields", "message"),
    [
        (2, "Zero", {}, "format version 2; upgrade"),
        (1, "Map", {}, "unknown kind 'Map'.* upgrade"),
        (1, "Zero", {"softly": True}, "unknown field 'softly'.* upgrade"),
        (1, "Add", {}, "is damaged"),
    ],
)
def test_what_a_newer_credmech_wrote_is_refused(path, version, kind, fields, message):
    saved = {"objects": {0: {"kind": kind, "fields": fields}}, "edits": ()}
    dataclasses.replace(edit_files._FORMAT, version=version).write(path, "edits", saved)
    with pytest.raises(cm.CredmechError, match=message):
        cm.load_edits(path)
