"""The user's own code on a model: it stays in force, and sees each sequence once and whole."""

import functools
from contextlib import contextmanager

import peft
import pytest
import torch
from torch import nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.llama import modeling_llama

import credmech as cm
from tests import reference
from tests.reference import picture
from tests.support import TEXTS, close, counting, fresh, plain_of, ragged, steering, taking

YES_NO = cm.LogitDiff("Yes", "No")
LONG = cm.LogitDiff(" Yes", " the No the")
QUESTIONS = [f"{TEXTS[1]} {ending}" for ending in ("Is it so?", "Is it?", "Who says so?")]


class Wrapper(nn.Module):
    def __init__(self, block, change, call=nn.Module.__call__):
        super().__init__()
        self.block, self.change, self.call = block, change, call

    def forward(self, *args, **kwargs):
        return self.change(self.call(self.block, *args, **kwargs))


def as_hook(model, change, patch):
    model.anatomy.blocks[1].register_forward_hook(lambda module, args, output: change(output))


def as_global_hook(model, change, patch):
    block = model.anatomy.blocks[1]
    hook = lambda module, args, output: change(output) if module is block else None  # noqa: E731
    patch.setitem(nn.modules.module._global_forward_hooks, -1, hook)


def as_forward(model, change, patch):
    block = model.anatomy.blocks[1]
    own = block.forward
    block.forward = functools.wraps(own)(lambda *args, **kwargs: change(own(*args, **kwargs)))


def as_the_classs_forward(model, change, patch):
    block = model.anatomy.blocks[1]
    own = type(block).forward

    @functools.wraps(own)
    def forward(self, *args, **kwargs):
        output = own(self, *args, **kwargs)
        return change(output) if self is block else output

    patch.setattr(type(block), "forward", forward)


def as_module(model, change, patch):
    model.anatomy.blocks[1] = Wrapper(model.anatomy.blocks[1], change)


def as_module_that_calls_forward(model, change, patch):
    direct = lambda block, *args, **kwargs: block.forward(*args, **kwargs)  # noqa: E731
    model.anatomy.blocks[1] = Wrapper(model.anatomy.blocks[1], change, direct)


def as_attention_function(model, change, patch):
    def attention(module, *args, **kwargs):
        z, pattern = sdpa_attention_forward(module, *args, **kwargs)
        return change(z.flatten(2)).view(z.shape) if module.layer_idx == 1 else z, pattern

    patch.setitem(AttentionInterface._global_mapping, "sdpa", attention)


def as_function_in_the_source_file(model, change, patch):
    rotate = modeling_llama.apply_rotary_pos_emb

    def rotated(*args):
        q, k = rotate(*args)
        return change(q.transpose(1, 2).flatten(2)).unflatten(2, (4, -1)).transpose(1, 2), k

    patch.setattr(modeling_llama, "apply_rotary_pos_emb", rotated)


def as_torch_function(model, change, patch):
    silu = nn.functional.silu
    changed = lambda h: torch.cat([change(h[..., :64]), h[..., 64:]], -1)  # noqa: E731
    patch.setattr(nn.functional, "silu", lambda h, **_: changed(silu(h)))


WAYS = [
    as_function_in_the_source_file,
    as_torch_function,
    as_hook,
    as_global_hook,
    as_forward,
    as_the_classs_forward,
    as_module,
    as_module_that_calls_forward,
    as_attention_function,
]


def pushing(push):
    def change(h):
        h = h.clone()
        h[:, -1] += push
        return h

    return change


@pytest.mark.parametrize("install", WAYS)
def test_steering_that_is_switched_on_after_a_first_call(install, monkeypatch):
    model, push = fresh("llama"), torch.zeros(64)
    with taking(model, "prefix"):
        before = cm.score(model, QUESTIONS, LONG)
    install(model, pushing(push), monkeypatch)
    close(cm.score(model, QUESTIONS, LONG), before)
    push += torch.linspace(-9, 9, 64)
    plain, after = plain_of(model, "llama"), cm.score(model, QUESTIONS, LONG)
    close(after, [plain.margin(text, LONG.positive, LONG.negative) for text in QUESTIONS])
    assert (after - before).abs().min() > 1e-3
    reply = cm.replies(model, QUESTIONS, {0: []}, max_new_tokens=3)[0][0]
    assert reply.token_ids == plain.generate(QUESTIONS[0], 3)
    assert len(model.opaque()) >= 1


def test_a_function_or_list_that_a_module_holds_is_seen():
    model, seen = fresh("qwen2_5_vl"), set()
    mlp, rotary = model.anatomy.blocks[1].mlp, model.anatomy.decoder.rotary_emb
    del mlp.act_fn
    for mlp.act_fn, rotary.mrope_section in [
        (torch.relu, [2, 3, 3]),
        (torch.tanh, [2, 3, 3]),
        (torch.tanh, [6, 1, 1]),
    ]:
        seen.add(model.details())
    assert len(seen) == 3 and model.opaque() == []
    mlp.act_fn = lambda h: 0 * h
    assert model.opaque() == ["a replaced act_fn at model.language_model.layers.1.mlp"]


def test_shortcuts_come_back_when_a_hook_or_wrapper_is_taken_off():
    model = fresh("llama")
    block = model.anatomy.blocks[1]
    own = block.forward
    with block.register_forward_hook(lambda *_: None):
        block.mlp.forward = lambda h, inner=block.mlp.forward: inner(h)
        assert model.opaque() == [
            "a hook at model.layers.1",
            "a replaced forward at model.layers.1.mlp",
        ]
    del block.mlp.forward
    block.forward = own
    assert model.opaque() == []
    with taking(model, "prefix"):
        cm.score(model, QUESTIONS, YES_NO)


@pytest.mark.parametrize("install", [as_forward, as_module, as_module_that_calls_forward])
@pytest.mark.parametrize("kind", ["z", "attn_out", "resid_mid", "mlp_out"])
def test_sites_are_found_through_a_wrapper_that_is_steering(install, kind, monkeypatch):
    model, plain = fresh("llama"), reference.tiny("llama")
    cm.cache(model, TEXTS[0], kind)
    install(model, pushing(torch.linspace(-9, 9, 64)), monkeypatch)
    found = cm.cache(model, TEXTS[0], [kind, "resid_post"], layers=1)
    close(found[kind, 1].flatten(), plain.activations(TEXTS[0], kind, 1)[-1])
    steered = plain.activations(TEXTS[0], "resid_post", 1)[-1] + torch.linspace(-9, 9, 64)
    close(found["resid_post", 1][0], steered)


ADAPTERS = {
    "LoRA as wide as the heads": peft.LoraConfig(r=64, target_modules="all-linear"),
    "narrow LoRA": peft.LoraConfig(r=3, target_modules=["o_proj", "lm_head"]),
    "DoRA": peft.LoraConfig(r=16, target_modules=["o_proj"], use_dora=True),
    "IA3": peft.IA3Config(target_modules=["o_proj"], feedforward_modules=[]),
}


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("wrapped_first", [True, False])
def test_the_heads_lie_before_any_adapter_on_their_projection(adapter, wrapped_first):
    model = fresh("llama")
    cm.cache(model, TEXTS[0], "z")
    torch.manual_seed(0)
    tuned = peft.get_peft_model(model.hf, ADAPTERS[adapter])
    for weight in (p for p in tuned.parameters() if p.requires_grad):
        weight.data += 0.05 * torch.randn_like(weight)
    plain = plain_of(model, "llama")
    model = model if wrapped_first else cm.wrap(tuned, model.tokenizer)
    assert model.opaque() == []
    z = cm.cache(model, TEXTS[0], "z")["z", 2]
    close(z, plain.activations(TEXTS[0], "z", 2)[-1].view(1, 4, 16))
    donor, recipient = TEXTS[1], TEXTS[1].replace("Germany", "France")
    with taking(model, "prefix"):
        found = cm.patch(model, donor, recipient, YES_NO, "z")
    expected = plain.patched(donor, recipient, "Yes", "No", "z", [2], -1, -1, slice(16, 32))
    close(found.patched[0, 2, 1], expected)


def test_an_adapter_after_attention_as_a_whole_is_not_its_output_projection():
    model, plain = fresh("llama"), reference.tiny("llama")
    block, adapter = model.anatomy.blocks[1], nn.Linear(64, 64)
    block.self_attn = Wrapper(block.self_attn, lambda out: (out[0] + adapter(out[0]), out[1]))
    block.self_attn.adapter = adapter
    z = cm.cache(model, TEXTS[0], "z")["z", 1]
    close(z.flatten(), plain.activations(TEXTS[0], "z", 1)[-1])


def test_a_peft_wrapper_keeps_the_image_shortcut():
    base = fresh("smolvlm")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = cm.wrap(peft.get_peft_model(base.hf, config), base.processor)
    plain, prompts = plain_of(base, "smolvlm"), ragged(model)
    with taking(model, "image", "batch"):
        close(cm.score(model, prompts, YES_NO), [plain.margin(p, "Yes", "No") for p in prompts])


@contextmanager
def recording(module):
    seen = []
    with module.register_forward_hook(lambda module, args, out: seen.append(out)):
        yield seen


@pytest.mark.parametrize(
    "path",
    [
        "model.text_model.layers.3.mlp",
        "model.text_model.embed_tokens",
        "model.connector",
        "lm_head",
    ],
)
@pytest.mark.parametrize(
    "run",
    [
        lambda model, prompts: cm.score(model, prompts, YES_NO),
        lambda model, prompts: cm.cache(model, prompts, "z", layers=0),
        lambda model, prompts: cm.sweep(model, prompts, YES_NO, {0: steering(model, "last")[3]}),
    ],
)
def test_a_recording_hook_sees_what_it_would_in_a_plain_loop(path, run):
    model, plain = fresh("smolvlm"), reference.tiny("smolvlm")
    prompts = [cm.Prompt(text, picture(n % 2)) for n, text in enumerate(QUESTIONS)]
    with recording(model.hf.get_submodule(path)) as ours:
        run(model, prompts)
    with recording(plain.hf.get_submodule(path)) as theirs:
        for each in prompts:
            plain.logits(plain.inputs(each))
    assert [value.shape for value in ours] == [value.shape for value in theirs]
    close(ours[1][:, :-1], theirs[1][:, :-1])


def test_a_hook_in_the_decoder_leaves_the_image_encoded_once():
    model = fresh("smolvlm")
    prompts = [cm.Prompt(text, picture(0)) for text in QUESTIONS]
    projector = model.hf.model.connector.modality_projection.proj
    with recording(model.anatomy.blocks[0]), counting(projector) as views:
        cm.score(model, prompts, YES_NO)
    assert len(views) == 1


def test_a_hook_on_the_image_encoder_is_not_answered_from_memory():
    model = fresh("smolvlm")
    plain, prompts, gain = plain_of(model, "smolvlm"), ragged(model), [1]
    with model.remember():
        before = cm.score(model, prompts, YES_NO)
        with model.hf.model.connector.register_forward_hook(lambda m, args, out: out * gain[0]):
            close(cm.score(model, prompts, YES_NO), before)
            gain[0] = -1
            after = cm.score(model, prompts, YES_NO)
            close(after, [plain.margin(p, "Yes", "No") for p in prompts])
            with taking(model, "prefix"):
                cm.score(model, QUESTIONS, YES_NO)
        close(cm.score(model, prompts, YES_NO), before)
    assert (after - before).abs().max() > 0.01


def test_a_hook_that_is_added_while_activations_stream_is_met(monkeypatch):
    monkeypatch.setattr("credmech.engine.jobs._WINDOW_ROWS", 2)
    model = fresh("llama")
    stream = cm.iter_cache(model, [*QUESTIONS, *QUESTIONS], layers=2)
    next(stream), next(stream)
    as_hook(model, pushing(torch.linspace(-9, 9, 64)), monkeypatch)
    for found in stream:
        expected = plain_of(model, "llama").activations(QUESTIONS[found.index % 3], "resid_post", 2)
        close(found.values["blocks.2.hook_resid_post"][0], expected[-1])


def test_a_model_that_is_compiled_after_wrapping_is_refused():
    model = fresh("llama")
    model.anatomy.blocks[1].compile(backend="eager")
    for call in (lambda: cm.cache(model, "Hi", "z"), lambda: model("Hi")):
        with pytest.raises(cm.CredmechError, match=r"layers\.1 runs under torch\.compile"):
            call()


def test_a_backward_hook_sees_each_sequence_alone():
    model, seen = fresh("llama"), []
    mlp = model.anatomy.blocks[2].mlp
    mlp.register_full_backward_hook(lambda module, into, out: seen.append(out[0].shape[:2]))
    cm.patch(model, QUESTIONS[::-1], QUESTIONS, YES_NO, layers=1, method="gradient")
    assert seen == [(1, len(model.tokens(text))) for text in QUESTIONS]
