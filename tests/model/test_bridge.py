"""The primitives on a TransformerBridge, and its hook functions on our models."""

import pytest
import torch
from transformer_lens.model_bridge import TransformerBridge

import credmech as cm
from tests import reference
from tests.reference import adding
from tests.support import NOTE, TEXTS, close, direction, shared
from tests.tiny import checkpoint

CUED = [cm.Prompt(text, spans={"cue": NOTE}, chat=False) for text in TEXTS[1:]]
READOUT = cm.LogitDiff(" Paris", " Parma")
DONOR, RECIPIENT = "Yes Yes No Yes", "Yes No No Yes"


@pytest.fixture(scope="module")
def bridge():
    return TransformerBridge.boot_transformers(str(checkpoint("gpt2")), device="cpu")


def wrapped(bridge):
    return cm.wrap(bridge, reference.tiny("gpt2").tokenizer)


def test_text_is_tokenized_as_the_bridge_does_unless_a_tokenizer_is_given(bridge):
    assert cm.wrap(bridge).tokens(DONOR) == bridge.to_str_tokens(DONOR)


def test_scores_edits_and_replies_equal_plain_transformers(bridge):
    model, plain = wrapped(bridge), reference.tiny("gpt2")
    d = direction(model, 1)
    hooks = [("resid_post", 1, adding(9 * d.unit))]
    expected = [plain.margin(text, " Paris", " Parma", hooks) for text in TEXTS]
    close(cm.score(model, TEXTS, READOUT, cm.steer(d, 9.0)), expected)
    reply = cm.replies(model, TEXTS[0], {0: cm.steer(d, 9.0)}, max_new_tokens=3)[0][0]
    assert reply.token_ids == plain.greedy(TEXTS[0], 3, hooks)
    assert not any(point.fwd_hooks or point._forward_hooks for point in bridge.hook_dict.values())
    assert cm.check(model).ok


@pytest.mark.parametrize(
    ("site", "at"), [("resid_mid", "last"), ("z", "all"), ("resid_pre", "each")]
)
def test_patching_agrees_with_the_engine(bridge, site, at):
    ours, theirs = (
        cm.patch(m, DONOR, RECIPIENT, READOUT, site, at) for m in (shared("gpt2"), wrapped(bridge))
    )
    close(theirs.patched, ours.patched)


def test_attention_patterns_can_be_cached_and_patched(bridge):
    model, name = wrapped(bridge), "blocks.1.attn.hook_pattern"
    ids, other = (reference.tiny("gpt2").inputs(text)["input_ids"] for text in (DONOR, RECIPIENT))
    pattern = bridge.run_with_cache(ids)[1][name]
    close(cm.cache(model, DONOR, "pattern")["pattern", 1], pattern[:, :, -1])
    close(model.run_with_cache(DONOR, name)[1][name], pattern)

    def write(value, hook):
        value[:, 2] = pattern[:, 2]
        return value

    with torch.no_grad():
        expected = bridge.run_with_hooks(other, fwd_hooks=[(name, write)])[0, -1, 7]
    result = cm.patch(model, DONOR, RECIPIENT, lambda logits: logits[:, 7], name, "all")
    close(result.patched[0, 0, 2], expected)


def test_attention_is_read_and_edited_as_by_the_engine(bridge):
    edits = {
        "none": [],
        "block": cm.block_attention(["last", "generated"], "cue"),
        "scale": cm.scale_attention(5.0, "all", "cue", layers=[1], heads=[1]),
        "scores": cm.add_noise("attn_scores", 1.0, layers=1),
        "pattern": cm.zero("pattern", "cue", layers=1, heads=[1]),
        "hidden keys stay hidden": cm.add_noise("pattern", 0.1, layers=1),
        "no key left": cm.block_attention("all", 0),
    }
    models = shared("gpt2"), wrapped(bridge)
    ours, theirs = (cm.sweep(m, CUED, READOUT, edits).values for m in models)
    close(theirs, ours)
    assert (ours[1:] - ours[0]).abs().amax(1).min() > 0.01
    close(*(cm.attention(m, CUED, slice(-5, None), "cue").values for m in models))


def test_result_is_refused_until_the_bridge_computes_it(bridge, request):
    edit = cm.zero("result", "cue", layers=1, heads=[1])
    with pytest.raises(cm.CredmechError, match="hook_result never fired"):
        cm.score(wrapped(bridge), CUED, READOUT, edit)
    bridge.set_use_attn_result(True)
    request.addfinalizer(lambda: bridge.set_use_attn_result(False))
    close(*(cm.score(m, CUED, READOUT, edit) for m in (wrapped(bridge), shared("gpt2"))))


def test_the_embedding_of_a_bridge_that_sees_is_refused():
    bridge = TransformerBridge.boot_transformers(str(checkpoint("smolvlm")), device="cpu")
    with pytest.raises(cm.CredmechError, match="no image features"):
        cm.wrap(bridge, shared("smolvlm").processor).sites("embed")


def test_a_hook_written_for_transformer_lens_runs_unchanged(bridge):
    def drop_head(z, hook):
        hook.ctx["seen"] = True
        z[:, :, hook.layer(), :] = 0.0
        return z

    hooks = [(lambda name: name.endswith("attn.hook_z"), drop_head)]
    ids = reference.tiny("gpt2").inputs(TEXTS[0])["input_ids"]
    expected = bridge.run_with_hooks(ids, fwd_hooks=hooks)
    assert (expected - bridge(ids)).abs().max() > 0.1
    for model in (shared("gpt2"), wrapped(bridge)):
        close(model.run_with_hooks(ids, fwd_hooks=hooks), expected)
