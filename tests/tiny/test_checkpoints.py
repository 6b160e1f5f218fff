"""The tiny checkpoints are fit to test with. Only plain transformers runs here."""

import copy
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image

from tests.tiny import FAMILIES, UNSEEN, checkpoint
from tests.tiny.build import write_checkpoint
from tests.tiny.unseen import SHORT_CONTEXT

ALL = FAMILIES | UNSEEN
VISION = [name for name, family in ALL.items() if family.vision]
VISIBLE = 0.01  # A hundred times the tolerance at which fast and plain paths are compared.

every_family = pytest.mark.parametrize("name", ALL)


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


@cache
def model_of(name):
    return ALL[name].model_class.from_pretrained(checkpoint(name))


@cache
def processor_of(name):
    return ALL[name].processor_class.from_pretrained(checkpoint(name))


def tokenizer_of(name):
    return processor_of(name).tokenizer if ALL[name].vision else processor_of(name)


def picture(seed=0, size=(1024, 768)):
    colours = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize(size)


def turn(name, role, text):
    return {"role": role, "content": [{"type": "text", "text": text}] if ALL[name].vision else text}


def encode(name, text="Is the cat red or blue?", image=None):
    processor = processor_of(name)
    if processor.chat_template is None:
        return processor(text, return_tensors="pt")
    message = turn(name, "user", text)
    if ALL[name].vision:
        message["content"].insert(0, {"type": "image", "image": image or picture()})
    return processor.apply_chat_template(
        [message], add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )


def last_logits(model, inputs):
    return model(**inputs).logits[0, -1]


def distance(a, b):
    return (a - b).abs().max().item()


@every_family
def test_the_folder_holds_every_weight_of_the_model(name):
    model, report = ALL[name].model_class.from_pretrained(
        checkpoint(name), output_loading_info=True
    )
    assert not any(report.values())
    assert model.dtype == torch.float32


@every_family
def test_zeroing_any_blocks_update_moves_the_logits(name):
    def skip(block, args, output):
        return (args[0], *output[1:]) if isinstance(output, tuple) else args[0]

    model, inputs = model_of(name), encode(name)
    plain = last_logits(model, inputs)
    for block in model.get_submodule(ALL[name].blocks):
        with block.register_forward_hook(skip):
            assert distance(last_logits(model, inputs), plain) > VISIBLE


@every_family
def test_every_branch_of_every_block_matters(name):
    model, inputs = copy.deepcopy(model_of(name)), encode(name)
    plain = last_logits(model, inputs)
    for block in model.get_submodule(ALL[name].blocks):
        branches = [b for b in block.children() if any(p.ndim > 1 for p in b.parameters())]
        assert len(branches) >= 2
        for branch in branches:
            weights = copy.deepcopy(branch.state_dict())
            for parameter in branch.parameters():
                parameter.zero_()
            assert distance(last_logits(model, inputs), plain) > VISIBLE
            branch.load_state_dict(weights)


@every_family
def test_word_order_matters(name):
    model = model_of(name)
    a, b = (last_logits(model, encode(name, f"Is {pair} true?")) for pair in ("A or B", "B or A"))
    assert distance(a, b) > VISIBLE


@every_family
def test_a_cached_step_agrees_with_a_full_pass(name):
    model, inputs = model_of(name), encode(name)
    reply = model.generate(
        **inputs,
        do_sample=False,
        min_new_tokens=2,
        max_new_tokens=2,
        output_logits=True,
        return_dict_in_generate=True,
    )
    longer = {**inputs, "input_ids": reply.sequences[:, :-1]}
    for key, value in {"attention_mask": 1, "token_type_ids": 0, "mm_token_type_ids": 0}.items():
        if key in longer:
            longer[key] = torch.nn.functional.pad(longer[key], (0, 1), value=value)
    assert distance(reply.logits[1][0], last_logits(model, longer)) < 3e-5


@pytest.mark.parametrize("name", VISION)
def test_the_image_matters(name):
    a, b = (last_logits(model_of(name), encode(name, image=picture(seed))) for seed in (0, 1))
    assert distance(a, b) > VISIBLE


@pytest.mark.parametrize("name", [name for name in VISION if name in FAMILIES])
def test_images_of_different_shapes_take_few_and_different_numbers_of_tokens(name):
    page, strip = (
        (encode(name, image=picture(size=size)).input_ids == model_of(name).config.image_token_id)
        .sum()
        .item()
        for size in [(1024, 768), (96, 32)]
    )
    assert 4 <= strip < page <= 70


@every_family
def test_yes_and_no_are_single_tokens_and_cities_share_their_first(name):
    def ids(text):
        return tokenizer_of(name).encode(text, add_special_tokens=False)

    answers = [token for answer in ("Yes", " Yes", "No", " No") for token in ids(answer)]
    assert len(answers) == len(set(answers)) == 4
    assert ids("Paris")[0] == ids("Parma")[0]
    text = "Zürich , 東京 🙂\t<b>\n"
    assert tokenizer_of(name).decode(ids(text)) == text


@pytest.mark.parametrize(
    ("name", "opening", "finished"),
    [
        ("smolvlm", "\nAssistant:", "\nAssistant: Yes<end_of_utterance>\n"),
        ("qwen3_5", "assistant\n<think>\n", "assistant\n<think>\n\n</think>\n\nYes<|im_end|>\n"),
        ("gpt_oss", "<|start|>assistant", "assistant<|channel|>final<|message|>Yes<|return|>"),
        ("gemma4", "model\n<|channel>thought\n<channel|>", "model\nYes<turn|>\n"),
        ("llava_onevision", "assistant\n", "assistant \nYes<|im_end|>"),
    ],
)
def test_a_generation_prompt_can_differ_from_the_start_of_an_answer(name, opening, finished):
    question, answer = turn(name, "user", "Is it?"), turn(name, "assistant", "Yes")
    render = processor_of(name).apply_chat_template
    assert render([question], tokenize=False, add_generation_prompt=True).endswith(opening)
    assert render([question, answer], tokenize=False).endswith(finished)


@pytest.mark.parametrize("name", ["llama", "gemma4", "gemma3", "lfm2"])
def test_tokenizing_a_rendered_chat_naively_doubles_the_bos(name):
    tokenizer = tokenizer_of(name)
    text = processor_of(name).apply_chat_template([turn(name, "user", "Is it?")], tokenize=False)
    assert tokenizer.encode(text)[:2] == [tokenizer.bos_token_id] * 2


@pytest.mark.parametrize("name", ["gpt_oss", "olmo3", "gemma4", "gemma3"])
def test_a_short_prompt_outgrows_the_sliding_window(name):
    inputs = encode(name)
    layers = model_of(name)(**inputs, use_cache=True).past_key_values.layers
    kept = [layer.keys.shape[-2] for layer in layers if layer.keys is not None]
    assert min(kept) < max(kept) == inputs.input_ids.shape[1]


def test_phi3_changes_early_logits_when_the_sequence_grows_long():
    ids = torch.arange(SHORT_CONTEXT + 1)[None]
    short, full, long = (
        model_of("phi3")(ids[:, :length]).logits[0, 9]
        for length in (10, SHORT_CONTEXT, SHORT_CONTEXT + 1)
    )
    assert distance(short, full) < 3e-5
    assert distance(short, long) > VISIBLE


def test_gemma3_looks_ahead_inside_an_image():
    model, inputs = model_of("gemma3"), encode("gemma3")
    first = inputs.token_type_ids[0].argmax()
    causal = {**inputs, "token_type_ids": torch.zeros_like(inputs.token_type_ids)}
    assert distance(model(**inputs).logits[0, first], model(**causal).logits[0, first]) > VISIBLE


def test_qwen3_vl_changes_the_stream_between_blocks():
    model, seen = model_of("qwen3_vl"), []
    blocks = model.get_submodule(UNSEEN["qwen3_vl"].blocks)
    with (
        blocks[0].register_forward_hook(lambda _, args, output: seen.append(output.clone())),
        blocks[1].register_forward_pre_hook(lambda _, args: seen.append(args[0].clone())),
    ):
        model(**encode("qwen3_vl"))
    assert distance(*seen) > VISIBLE


def test_a_rebuild_gives_the_same_files_and_leaves_the_random_state_alone(tmp_path):
    state = torch.get_rng_state()
    write_checkpoint(FAMILIES["qwen3_5"], tmp_path)
    assert torch.equal(torch.get_rng_state(), state)
    for file in ("model.safetensors", "tokenizer.json"):
        assert (tmp_path / file).read_bytes() == (checkpoint("qwen3_5") / file).read_bytes()
