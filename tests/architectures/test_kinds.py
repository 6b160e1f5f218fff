"""One architecture for each way of mixing tokens, against plain passes of transformers."""

import pytest
import torch
from PIL import Image
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import credmech as cm
from credmech.engine.verify.checked import checked_on
from credmech.model.sites.token_mixing import Mixer
from tests.architectures.compare import (
    PlainPasses,
    adding,
    differences,
    ragged_chats,
    ragged_texts,
)
from tests.architectures.models import small_model, small_processor, small_tokenizer
from tests.model.test_geometry import changed, touching
from tests.reference import picture
from tests.support import close

pytestmark = pytest.mark.slow

YES_NO = cm.LogitDiff("Yes", "No")
ATTENTION, WINDOW, RECURRENCE, UNKNOWN = Mixer
KINDS = {
    "gptj": {ATTENTION},
    "deepseek_v3": {ATTENTION},
    "mistral": {WINDOW},
    "llama4_text": {ATTENTION, WINDOW},
    "qwen3_next": {ATTENTION, RECURRENCE},
    "lfm2": {ATTENTION, RECURRENCE},
    "bamba": {ATTENTION, RECURRENCE},
    "falcon_h1": {ATTENTION, RECURRENCE},
    "jamba": {UNKNOWN},
    "minimax": {UNKNOWN},
    "deepseek_v32": {UNKNOWN},
    "recurrent_gemma": {UNKNOWN},
    "mamba": {UNKNOWN},
    "mamba2": {UNKNOWN},
    "rwkv": {UNKNOWN},
}


def language_model(model_type, dtype=torch.float32):
    tokenizer = small_tokenizer()
    return cm.wrap(small_model(model_type, tokenizer).to(dtype), tokenizer)


def vision_model(model_type):
    processor = small_processor(model_type)
    hf = small_model(model_type, processor)
    return cm.wrap(hf, processor), PlainPasses(hf, processor, None)


def margin(plain, prompt, hook=None):
    yes, no = plain.tokenizer.convert_tokens_to_ids(["Yes", "No"])
    logits = plain.logits(plain.inputs(prompt), hook=hook)[-1]
    return logits[yes] - logits[no]


@pytest.mark.parametrize("model_type", KINDS)
def test_scores_and_replies_equal_plain_passes(model_type):
    model = language_model(model_type)
    assert differences(model, ragged_texts()) == []
    assert ("prefix" in checked_on(model).used) == (UNKNOWN not in KINDS[model_type])


@pytest.mark.parametrize("model_type", KINDS)
def test_what_mixes_tokens_is_found_in_16_bits_too(model_type):
    mixers = language_model(model_type, torch.bfloat16).anatomy.mixers
    assert (mixers & {UNKNOWN} or mixers) == KINDS[model_type]


@pytest.mark.parametrize("model_type", ["mllama", "paligemma", "llama4"])
def test_prompts_with_one_image_and_two_equal_plain_passes(model_type):
    model, _ = vision_model(model_type)
    assert differences(model, ragged_chats()) == []


def test_text_alone_passes_a_cross_attention_block_by():
    """Blocks 1 and 3 attend to images, and 3 is the last."""
    model, plain = vision_model("mllama")
    text, vector = ragged_texts()[0], torch.linspace(-2, 2, 64)
    plain.block = model.anatomy.blocks[0]
    steer = cm.steer(cm.Direction("blocks.1.hook_resid_post", vector), vector.norm())
    (reply,) = cm.replies(model, text, {0: steer}, max_new_tokens=4)[0]
    assert plain.is_greedy(text, reply.token_ids, adding(vector, slice(None)))
    acts = cm.cache(model, text, ["resid_pre", "resid_post"])
    for layer in (1, 3):
        assert acts["resid_post", layer].equal(acts["resid_post", layer - 1])
        assert acts["resid_pre", layer].equal(acts["resid_post", layer])
    for layer in (1, 3):
        plain.block = model.anatomy.blocks[layer - 1]
        before, after = (cm.Site(kind, layer).name for kind in ("resid_pre", "resid_post"))
        edits = [cm.replace(after, vector[None], "last"), cm.zero(before, "last")]
        last = acts["resid_post", layer][0]
        close(
            cm.score(model, text, YES_NO, edits)[0], margin(plain, text, adding(vector - last, -1))
        )
    close(cm.logit_lens(model, text, YES_NO).table["score"].iloc[-1], float(margin(plain, text)))


def test_images_that_are_no_tokens_have_no_projected_site_and_no_regions():
    model, _ = vision_model("mllama")
    prompt = ragged_chats()[2]
    for call in (
        lambda: cm.score(model, prompt, YES_NO, cm.zero("vision.hook_projected")),
        lambda: model.positions(prompt, cm.Region((0, 0, 32, 32))),
    ):
        with pytest.raises(cm.CredmechError, match="cross-attention"):
            call()
    with pytest.raises(cm.CredmechError, match="numbers of images"):
        model(ragged_chats()[2:])
    assert cm.check(model).ok


def test_a_prompt_that_attends_both_ways_is_patched_whole_and_has_no_loss():
    model, plain = vision_model("paligemma")
    assert differences(model, ragged_texts()) == []
    donor, recipient = (cm.Prompt(f"Is the cat {word}", picture(0)) for word in ("red", "blue"))
    # The image comes first, and has read the words after it by the end of block 0.
    states = []
    plain.block = model.anatomy.blocks[0]
    margin(plain, donor, lambda module, args, stream: states.append(stream))

    def write(module, args, stream):
        stream[:, :16] = states[0][:, :16]

    patched = cm.patch(model, donor, recipient, YES_NO, at=slice(16), layers=0).patched
    close(patched.flatten()[0], margin(plain, recipient, write))
    assert (patched - margin(plain, recipient)).abs() > 1e-3
    for call in (lambda: cm.token_loss(model, "Is the cat"), lambda: model(donor, "loss")):
        with pytest.raises(cm.CredmechError, match="both ways"):
            call()
    texts = ragged_texts()[:2]
    close(model(texts)[:, -1].detach(), [plain.logits(plain.inputs(t))[-1] for t in texts])


@pytest.mark.parametrize(
    ("model_type", "reads_padding"),
    [("rwkv", True), ("recurrent_gemma", True), ("bart", True), ("mpt", False), ("mamba", False)],
)
def test_a_batch_that_the_user_asks_for_is_right_or_refused(model_type, reads_padding):
    model, (long, *_, short) = language_model(model_type), ragged_texts()
    plain = PlainPasses(model.hf, model.tokenizer, None)
    expected, last = plain.logits(plain.inputs(short))[-1], len(model.tokens(short)) - 1
    close(model([long, short], padding_side="right")[1, last].detach(), expected)
    if reads_padding:
        with pytest.raises(cm.CredmechError, match='padding_side="right"'):
            model.run_with_cache([long, short], "blocks.1.hook_resid_post")
    else:
        close(model([long, short])[1, -1].detach(), expected)


def test_attention_to_compressed_keys_is_refused():
    with pytest.raises(cm.CredmechError, match="no tokens"):
        cm.attention(language_model("deepseek_v4"), ragged_texts()[0])


def test_a_bidirectional_model_with_its_positions_first_is_refused():
    with pytest.raises(cm.CredmechError, match="not causal"):
        language_model("xlnet")


@pytest.mark.parametrize("model_type", ["blip-2", "idefics"])
def test_a_model_that_needs_an_image_is_refused_with_that_cause(model_type):
    with pytest.raises(cm.CredmechError, match="text alone"):
        vision_model(model_type)


@pytest.mark.parametrize("option", ["output_router_logits", "output_attentions"])
def test_a_config_that_asks_for_more_outputs_changes_nothing(option):
    tokenizer = small_tokenizer()
    hf = small_model("mixtral", tokenizer)
    hf.set_attn_implementation("eager")
    setattr(hf.config, option, True)
    model, text = cm.wrap(hf, tokenizer), ragged_texts()[0]
    expected = margin(PlainPasses(hf, tokenizer, None), text)
    close(cm.logit_lens(model, text, YES_NO).table["score"].iloc[-1], float(expected))
    assert differences(model, ragged_texts()) == []


@pytest.mark.parametrize("model_type", ["glm4v", "llama4", "aya_vision", "glm5_next"])
def test_regions_are_found_through_gated_and_shuffling_projectors(model_type):
    model, plain = vision_model(model_type)
    grey, box, seen = Image.new("RGB", (224, 112), "gray"), (120, 10, 160, 50), []
    marked = grey.copy()
    marked.paste("red", box)
    _, boxes = model.boxes(cm.Prompt("Hi", grey))
    tokens = model.positions(cm.Prompt("Hi", grey), "image")
    for module in model.anatomy.vision_blocks.modules():
        if type(module).__name__.endswith("Attention"):
            module.register_forward_hook(lambda module, args, output: silenced(output))
    model.anatomy.blocks[0].register_forward_pre_hook(lambda _, args: seen.append(args[0][0]))
    for image in (grey, marked):
        plain.logits(plain.inputs(cm.Prompt("Hi", image)))
    moved = changed(*(stream[tokens].flatten(1) for stream in seen))
    assert set() < moved == touching(boxes, box, 0)


def silenced(output):
    return (0 * output[0], *output[1:]) if isinstance(output, tuple) else 0 * output


def test_sharded_weights_are_refused(tmp_path):
    """With one process, each shard is the whole, but the weights are sharded ones all the same."""
    tokenizer = small_tokenizer()
    hf = small_model("llama", tokenizer)
    model = cm.wrap(hf, tokenizer)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", world_size=1, rank=0)
    try:
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        parallelize_module(hf.model.layers[0].self_attn, mesh, {"q_proj": ColwiseParallel()})
        with pytest.raises(cm.CredmechError, match="tensor parallelism"):
            cm.score(model, "Yes", YES_NO, cm.zero("z", heads=[1], layers=0))
    finally:
        torch.distributed.destroy_process_group()
