"""Sliding windows and 16 bits keep every shortcut, and the results of plain passes."""

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import credmech as cm
from tests import reference
from tests.engine.test_noise import AsTensorCores
from tests.reference import adding
from tests.support import (
    TEXTS,
    close,
    direction,
    fresh,
    shared,
    spare_every_token,
    steering,
    taking,
)

pytestmark = pytest.mark.filterwarnings("ignore:transfer is undefined")

YES_NO = cm.LogitDiff("Yes", "No")
SLIDING = ["olmo3", "gpt_oss", "gemma3", "gemma4"]


def pairs(n_tokens):
    """Two of them, which differ from their fourth token on."""
    rest = " of" * (n_tokens - 4)
    return [[f"{w} the the{cue}{rest}" for w in (" a", " is")] for cue in (" Yes", " No")]


def every_layer_slides(window):
    tokenizer = reference.tiny("llama").tokenizer
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
    config = transformers.MistralConfig(
        **sizes, vocab_size=len(tokenizer), num_hidden_layers=3, num_key_value_heads=2,
        sliding_window=window, initializer_range=0.2,
    )  # fmt: skip
    torch.manual_seed(0)
    hf = transformers.MistralForCausalLM(config).eval()
    return cm.wrap(hf, tokenizer), reference.Plain(hf, tokenizer, "model.layers")


def model_and_plain(name):
    """A number stands for a Mistral with that window."""
    return (shared(name), reference.tiny(name)) if name in SLIDING else every_layer_slides(name)


@pytest.mark.parametrize("name", [2, 5, *SLIDING])
def test_rows_that_start_anywhere_in_a_prompt_see_just_their_window(name, monkeypatch):
    (model, plain), starts = model_and_plain(name), [-1, -2, -7, -9, -12, -20]
    spare_every_token(monkeypatch)
    d = direction(model, 1)
    conditions = {"none": []} | {n: cm.steer(d, 5.0, slice(n, None)) for n in starts}
    with taking(model, "pack", "prefix", "distinct"):
        scores = cm.sweep(model, TEXTS, YES_NO, conditions)
    for start in starts:
        hooks = [("resid_post", 1, adding(5 * d.unit, slice(start, None)))]
        close(scores[start], [plain.margin(text, "Yes", "No", hooks) for text in TEXTS])


@pytest.mark.parametrize("name", [2, 5, *SLIDING])
def test_a_gap_takes_up_no_part_of_a_window(name):
    model, plain = model_and_plain(name)
    texts = [TEXTS[1] * 2 + word * n for word, n in [(" Yes", 8), (" No", 9), (" the", 14)]]
    with taking(model, "gaps", "kv_cache"):
        found = cm.replies(model, texts, {0: []}, max_new_tokens=14)[0]
    assert [reply.token_ids for reply in found] == [plain.greedy(text, 14) for text in texts]


@pytest.mark.parametrize("name", ["olmo3", "gpt_oss"])
def test_attention_is_edited_by_position_in_a_packed_window(name):
    model = shared(name)
    conditions = {n: cm.scale_attention(4.0, slice(-n, None), slice(-14, -3)) for n in range(1, 7)}
    with taking(model, "pack"):
        packed = cm.sweep(model, TEXTS, YES_NO, {"none": []} | conditions)
    close(packed.values, cm.sweep(model, TEXTS, YES_NO, {0: []} | conditions, reuse=False).values)


def grid_in_passes(name, dtype):
    """The FLOPs of a position grid over those of a plain pass. Eager attention is counted."""
    model = fresh(name, dtype=dtype, attn_implementation="eager")
    donors, recipients = pairs(40)
    cm.patch(model, donors, recipients, YES_NO, "resid_pre", "each")
    with FlopCounterMode(display=False) as grid:
        cm.patch(model, donors, recipients, YES_NO, "resid_pre", "each")
    with FlopCounterMode(display=False) as whole:
        cm.score(model, recipients, YES_NO, reuse=False)
    return grid.get_total_flops() / whole.get_total_flops()


@pytest.mark.parametrize("name", ["olmo2", "olmo3", "gpt_oss", "gemma3"])
def test_a_grid_takes_about_as_much_arithmetic_in_bf16_and_under_windows(name):
    yardstick = grid_in_passes("olmo2", "float32")
    assert max(grid_in_passes(name, dtype) for dtype in ("float32", "bfloat16")) < 1.3 * yardstick


@pytest.mark.parametrize("name", ["llama", "gpt2", "olmo3", "gpt_oss"])
def test_in_bf16_an_edit_that_does_nothing_has_an_effect_of_exactly_0(name):
    model = fresh(name, dtype="bfloat16")
    donors, recipients = pairs(30)
    with taking(model, "pack"):
        before = cm.patch(model, donors, recipients, YES_NO, "resid_pre", "each").effect
        after = cm.patch(model, donors, recipients, YES_NO, "mlp_out", "each").effect
    # Later tokens have the same embeddings, and nothing reads the last MLP before the last token.
    assert before[0, -27] and not before[0, -26:].any()
    assert after[-1, -1] and not after[-1, :-1].any()
    nulls = {n: cm.steer(direction(model, n), 0.0, slice(-3 * n - 1, None)) for n in range(4)}
    scores = cm.sweep(model, TEXTS, YES_NO, {"none": []} | nulls)
    assert all(scores[n].equal(scores["none"]) for n in nulls)


def test_in_bf16_a_row_reaches_its_edit_with_the_bits_of_the_unedited_one():
    """The row that gets its own activations back shares a pass with one that starts lower."""
    model, site, text = fresh("llama", dtype="bfloat16"), "blocks.1.hook_resid_post", TEXTS[2]
    with AsTensorCores(), taking(model, "layers"):
        own = cm.replace(site, cm.cache(model, text, site, "all")[site], "all")
        scores = cm.sweep(model, text, YES_NO, steering(model, "all") | {"own": own})
    assert scores["own"].equal(scores["none"])
