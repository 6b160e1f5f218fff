"""Path patching equals the four passes of Wang et al. on a twin that is written out as a graph."""

from functools import partial

import peft
import pytest
import torch

import credmech as cm
from credmech.circuits import paths
from tests.circuits.support import TWINS, YES, margin, pairs, twin_of
from tests.circuits.twin import Twin
from tests.support import close, fresh, plain_of, shared, spare_every_token, taking

RECEIVERS = {
    "logits": ["logits"],
    "one key of a group": ["a2.h1<k>"],
    "several layers and an MLP": ["a1.h2<v>", "m1", "a3.h0<q>", "a3.h0<v>", "a3.h3<k>"],
}
CELLS = [(0, 0), (0, 3), (1, 1), (2, 2), (3, 1)]


def require_twin(result, twin, donors, recipients, to, answers=("Yes", "No"), **options):
    for pair, (donor, recipient) in enumerate(zip(donors, recipients, strict=True)):
        for layer, head in CELLS:
            cell = (layer, head) if result.site == "z" else (layer,)
            names = {"z": [f"a{layer}.h{head}"], "attn_out": twin.heads(layer)}
            senders = names.get(result.site, [f"m{layer}"])
            logits = partial(twin.path, donor, recipient, senders, to, **options)
            close(result.patched[pair][cell], margin(twin, recipient, logits, answers))


@pytest.mark.parametrize("name", TWINS)
def test_the_twin_is_the_model(name):
    recipient = pairs(shared(name))[0][0]
    plain = twin_of(name).plain
    close(twin_of(name).run(recipient)[0].detach(), plain.logits(plain.inputs(recipient)))


@pytest.mark.parametrize("to", RECEIVERS)
@pytest.mark.parametrize("name", TWINS)
def test_paths_from_heads(name, to, monkeypatch):
    spare_every_token(monkeypatch)
    model, (recipients, donors) = shared(name), pairs(shared(name), same_image=to != "logits")
    with taking(model, "layers", "prefix", "pack"):
        result = cm.patch_paths(model, donors * 3, recipients * 3, YES, RECEIVERS[to])
    require_twin(result, twin_of(name), donors, recipients, RECEIVERS[to])
    assert result.transfer.shape == (4, 4) and result.effect[:2].abs().max() > 1e-3


@pytest.mark.parametrize("site", ["z", "attn_out", "mlp_out"])
@pytest.mark.parametrize("name", ["llama", "gpt_neox"])
def test_paths_through_mlps_and_at_one_position(name, site):
    model, (recipients, donors), to = (
        shared(name),
        pairs(shared(name)),
        RECEIVERS["several layers and an MLP"],
    )
    for through_mlps in (False, True):
        result = cm.patch_paths(
            model, donors, recipients, YES, to, site, -3, through_mlps=through_mlps
        )
        require_twin(
            result, twin_of(name), donors, recipients, to, at=-3, through_mlps=through_mlps
        )


@pytest.mark.slow
@pytest.mark.parametrize("to", ["logits", "one key of a group"])
def test_long_answers_small_rounds_and_the_plain_path(to, monkeypatch):
    monkeypatch.setattr(paths, "_BYTES_AT_ONCE", 20_000)
    model, (recipients, donors), answers = (
        shared("llama"),
        pairs(shared("llama")),
        ("Paris is it", "Parma"),
    )
    for reuse in (True, False):
        result = cm.patch_paths(
            model, donors, recipients, cm.LogitDiff(*answers), RECEIVERS[to], reuse=reuse
        )
        require_twin(result, twin_of("llama"), donors, recipients, RECEIVERS[to], answers)


def test_a_sender_after_the_receivers_has_exactly_no_effect():
    model, (recipients, donors) = shared("gpt2"), pairs(shared("gpt2"))
    effect = cm.patch_paths(model, donors, recipients, YES, "a2.h0<v>").effect
    assert (effect[2:] == 0).all() and (effect[:2] != 0).all()


@pytest.mark.parametrize("name", ["olmo2", "gemma4"])
def test_a_norm_after_the_heads_lies_on_the_way(name):
    """All of the last block's heads read the change, so plain hooks can say what follows."""
    model, (recipients, donors) = shared(name), pairs(shared(name))
    plain, recipient, last = plain_of(model, name), recipients[0], 1
    to = [f"a{last}.h{head}<{role}>" for head in range(4) for role in "qkv"]
    donor = plain.activations(donors[0], "z", 0)
    held = plain.activations(recipient, "mlp_out", 0)
    columns = slice(0, donor.shape[1] // 4)
    hooks = [
        ("z", 0, lambda z: z[:, columns].copy_(donor[:, columns])),
        ("mlp_out", 0, lambda h: h.copy_(held)),
    ]
    seen = plain.activations(recipient, "attn_out", last, hooks=hooks)
    expected = plain.margin(recipient, "Yes", "No", [("attn_out", last, lambda h: h.copy_(seen))])
    result = cm.patch_paths(model, donors[:1], [recipient], YES, to)
    close(result.patched[0, 0, 0], expected)
    assert abs(result.effect[0, 0]) > 1e-3


def test_an_adapter_equals_its_merged_weights():
    model, (recipients, donors), to = (
        fresh("llama"),
        pairs(shared("llama")),
        RECEIVERS["several layers and an MLP"],
    )
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_dropout=0.5)
    tuned = peft.get_peft_model(model.hf, config).train()
    result = cm.patch_paths(cm.wrap(tuned, model.tokenizer), donors, recipients, YES, to)
    merged = cm.wrap(tuned.merge_and_unload().eval(), model.tokenizer)
    require_twin(result, Twin(merged, "llama"), donors, recipients, to)


def test_kl_is_from_the_recipient():
    model, (recipients, donors), twin = shared("gpt2"), pairs(shared("gpt2")), twin_of("gpt2")
    result = cm.patch_paths(model, donors, recipients, cm.KL(), "m2")
    p = twin.run(recipients[0])[0][-1].log_softmax(-1)
    q = twin.path(donors[0], recipients[0], ["a1.h1"], ["m2"])[-1].log_softmax(-1)
    close(result.patched[0, 1, 1], (p.exp() * (p - q)).sum().detach(), 1e-5)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gpt2", {"receivers": "a2.h1"}, "with <q>, <k> or <v>. It got 'a2.h1'"),
        ("gpt2", {"receivers": [(9, 9)]}, r"It got \(9, 9\)"),
        ("gpt2", {"receivers": []}, r"It got \[\]"),
        ("gpt2", {"receivers": ["logits", "m2"]}, "a call of its own"),
        ("gpt2", {"receivers": "a4.h0<q>"}, "layers are 0 to 3"),
        ("gpt2", {"receivers": "a1.h4<q>"}, "heads 0 to 3"),
        ("gpt2", {"receivers": "a0.h0<q>"}, "No sender"),
        ("gpt_neox", {"receivers": "m0"}, "No sender"),
        ("gpt2", {"at": -2}, "leaves it out"),
        ("gpt2", {"at": -2, "receivers": ["a3.h0<q>", "m3"]}, "leaves it out"),
        ("gpt2", {"at": "each"}, "a call for each"),
        ("gpt2", {"site": "q"}, "A path starts at"),
        ("qwen3_5", {"receivers": "a3.h0<q>"}, "such as a gate"),
        ("gemma4", {"receivers": "a4.h0<k>"}, "borrowed"),
        ("bloom", {"receivers": "a3.h0<k>"}, "attention interface"),
    ],
)
def test_what_has_no_exact_path_is_refused(name, options, message):
    recipients, donors = pairs(shared(name))
    with pytest.raises(cm.CredmechError, match=message):
        cm.patch_paths(shared(name), donors, recipients, YES, **options)


@pytest.mark.parametrize("call", [cm.patch_paths, cm.find_circuit])
def test_a_users_hook_and_unequal_lengths_are_refused(call):
    model, (recipients, _) = shared("gpt2"), pairs(shared("gpt2"))
    with pytest.raises(cm.CredmechError, match="do not line up"):
        call(model, recipients, recipients[::-1], YES)
    hook = model.anatomy.blocks[1].register_forward_hook(lambda *_: None)
    with hook, pytest.raises(cm.CredmechError, match="your own code"):
        call(model, *pairs(model), YES)
