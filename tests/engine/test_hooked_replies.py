"""In a reply, the user's hooks see what they see in transformers' and TransformerLens's own."""

import peft
import pytest
import torch
from transformer_lens.model_bridge import TransformerBridge
from transformers import GenerationConfig

import credmech as cm
from experiments.benchmarks.tutorial_hooks import tutorial_hooks
from tests import reference
from tests.reference import picture
from tests.support import TEXTS, direction, fresh, plain_of, prompt, ragged, shared
from tests.tiny import checkpoint

SITE = "blocks.1.hook_resid_post"
STEPS = 6


def reply_ids(model, prompts, edits=(), **options):
    replies = cm.replies(model, prompts, {0: edits}, max_new_tokens=STEPS, **options)[0]
    return [reply.token_ids for reply in replies]


def pushing_the_last(vector):
    def push(stream, hook=None):
        stream[:, -1] += vector
        return stream

    return push


def under(module, change):
    return module.register_forward_hook(lambda module, args, output: change(output))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_5", "gpt_oss", "gemma4", "phi3"])
def test_a_hook_on_the_last_position_steers_as_in_transformers(name, dtype):
    model = shared(name) if dtype == "float32" else fresh(name, dtype=dtype)
    plain = plain_of(model, name)
    prompts, push = ragged(model)[1:], pushing_the_last(12 * direction(model, 1).unit)
    # The model's own head would round its logits to 16 bits, and break ties otherwise.
    with under(plain.blocks[1], push), reference.head_in_fp32(model.hf):
        expected = [plain.generate(each, STEPS) for each in prompts]
    with under(plain.blocks[1], push):
        assert reply_ids(model, prompts) == expected
    with model.hooks([(SITE, push)]):
        assert reply_ids(model, prompts) == expected
    assert reply_ids(model, prompts) != expected


@pytest.mark.parametrize(
    "path", ["model.text_model.layers.2", "model.text_model.embed_tokens", "model.connector"]
)
def test_a_hook_sees_each_prompt_once_and_then_each_new_token(path):
    model, plain = fresh("smolvlm"), reference.tiny("smolvlm")
    prompts, ours, theirs = ragged(model), [], []
    with under(model.hf.get_submodule(path), ours.append):
        reply_ids(model, prompts)
    with under(plain.hf.get_submodule(path), theirs.append):
        for each in prompts:
            plain.generate(each, STEPS)
    assert [value.shape for value in ours] == [value.shape for value in theirs]
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_without_reuse_a_hook_sees_the_whole_sequence_for_each_token():
    model, lengths = shared("llama"), []
    with model.hooks([(SITE, lambda stream, hook: lengths.append(stream.shape[1]))]):
        reply_ids(model, TEXTS[2], reuse=False)
    assert lengths == list(range(len(model.tokens(TEXTS[2])), lengths[0] + STEPS))


@pytest.mark.parametrize("name", ["llama", "gemma4", "qwen2_5_vl", "phi3"])
def test_a_hook_that_only_looks_changes_no_reply_under_edits_or_sampling(name):
    model = shared(name)
    # Phi-3's first prompt ends just under its LongRoPE limit, so that the reply crosses it.
    prompts = [prompt(model, text, picture(0)) for text in (" the" * 32, TEXTS[1])]
    edits = [
        cm.steer(direction(model, 1), 9.0, "generated"),
        cm.steer(direction(model, model.n_layers - 1), 9.0, slice(-3, None)),
        cm.scale_attention(9.0, ["last", "generated"], [0, -2]),
    ]
    if model.sees_images:
        edits.append(cm.zero("vision.blocks.0.hook_mlp_out", slice(0, None, 2)))
    expected = reply_ids(model, prompts, edits, seed=3, reuse=False)
    for module in (model.anatomy.blocks[0], model.hf):
        with under(module, lambda output: None):
            assert reply_ids(model, prompts, edits, seed=3) == expected


def test_an_error_in_a_step_is_the_hooks_own_and_leaves_the_model_as_it_was():
    model = fresh("llama")
    settings, before = model.hf.generation_config, reply_ids(model, TEXTS[0])
    with pytest.raises(IndexError, match="one token at a time"):  # noqa: SIM117
        with model.hooks([(SITE, lambda stream, hook: stream + stream[:, 5])]):
            reply_ids(model, TEXTS[0])
    assert model.hf.generation_config is settings
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.hf.modules())
    assert (
        reply_ids(model, TEXTS[0]) == before == [plain_of(model, "llama").greedy(TEXTS[0], STEPS)]
    )


@pytest.mark.parametrize("options", [{"do_sample": True}, {"num_beams": 2}, {"max_new_tokens": 2}])
def test_a_peft_wrappers_own_generation_config_plays_no_part(options):
    base = fresh("llama")
    lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(base.hf, lora)
    tuned.generation_config = GenerationConfig(**options)
    model = cm.wrap(tuned, base.tokenizer)
    with model.hooks([(SITE, lambda stream, hook: stream)]):
        assert reply_ids(model, TEXTS[0]) == [plain_of(base, "llama").greedy(TEXTS[0], STEPS)]


@pytest.fixture(scope="module")
def bridge():
    return TransformerBridge.boot_transformers(str(checkpoint("llama")), device="cpu")


@pytest.mark.parametrize("number", range(5))
def test_hooks_of_transformer_lens_tutorials_give_its_tokens(bridge, number):
    model = shared("llama")
    hooks = list(tutorial_hooks(model, TEXTS[0], layer=1).values())[number]
    ids = torch.tensor([model.tokenizer.encode(TEXTS[0])])
    with bridge.hooks(fwd_hooks=hooks):
        options = {"do_sample": False, "stop_at_eos": False, "verbose": False}
        expected = tuple(bridge.generate(ids, STEPS, **options)[0, -STEPS:].tolist())
    for each in (model, cm.wrap(bridge, model.tokenizer)):
        with each.hooks(hooks):
            assert reply_ids(each, TEXTS[0]) == [expected]
    assert reply_ids(model, TEXTS[0]) != [expected]


@pytest.mark.parametrize("reuse", [True, False])
@pytest.mark.parametrize("name", ["smolvlm", "qwen2_5_vl", "gemma3", "gemma4"])
def test_a_reply_may_hold_the_images_placeholder(name, reuse):
    model = fresh(name)
    placeholder, last = model.hf.config.image_token_id, model.n_layers - 1
    towards = model.hf.get_output_embeddings().weight[placeholder].detach().clone()
    # The first new token is forced, and the others show how it was read back.
    model.hf.get_output_embeddings().weight.data[placeholder] *= 30
    plain = plain_of(model, name)
    steer = cm.steer(cm.Direction(cm.Site("resid_post", last).name, towards), 300.0, "last")
    prompts = ragged(model)[:2]

    def push_once(stream):
        stream[:, -1] += 300 * towards / towards.norm()
        handle.remove()

    expected = []
    for each in prompts:
        handle = under(plain.blocks[last], push_once)
        expected.append(plain.generate(each, STEPS))
    assert [ids[0] for ids in expected] == [placeholder] * 2
    assert reply_ids(model, prompts, steer, reuse=reuse) == expected
