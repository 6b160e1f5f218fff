"""A shortcut that would be wrong is caught, and a check stands only for what was compared."""

from dataclasses import replace

import pytest
import torch
import transformers

import credmech as cm
from credmech.engine import Shortcut
from credmech.engine.layout import Layout
from credmech.engine.run import images, kv_cache, logits
from credmech.engine.run.forward import Forward
from credmech.engine.verify.checked import checked_on
from credmech.model.inputs import batch
from credmech.model.sites.skipping import Skipping
from tests import reference
from tests.reference import adding
from tests.support import (
    NOTE,
    TEXTS,
    close,
    direction,
    fresh,
    prompt,
    ragged,
    spare_every_token,
    steering,
    watching,
)

YES_NO = cm.LogitDiff("Yes", "No")


def refused(model):
    return {shortcut for shortcut, _ in checked_on(model).refused}


def break_prefix(patch, longer_than=0):
    take = kv_cache.KVCache.take

    def shifted(self, *args):
        taken = take(self, *args)
        shift = int(self.mask.shape[1] > longer_than)
        return replace(taken, offset=taken.offset + shift)

    patch.setattr(kv_cache.KVCache, "take", shifted)


def break_layers(patch):
    start_at = Skipping.start_at

    def wrong(self, stack, layer, below):
        """Only past the length of the probe, so that a real row has to catch it."""
        start_at(self, stack, layer, below * (1 + (below.shape[1] > 8)))

    patch.setattr(Skipping, "start_at", wrong)


def break_image(patch):
    join = images._join
    patch.setattr(images, "_join", lambda name, values: [x.flip(0) for x in join(name, values)])


def break_batch(patch):
    pad = batch.pad

    def mixed_up(rows, *rest):
        padded = pad(rows, *rest)
        padded["input_ids"][:, -1] = padded["input_ids"][:, -1] + (len(rows) > 1)
        return padded

    patch.setattr(batch, "pad", mixed_up)


def break_pack(patch):
    """The sequences in a lane see each other, and all of their cache."""
    mask = Layout.packed_mask

    def merely_causal(self, cached, dtype):
        found = mask(self, cached, dtype)
        sees = torch.ones_like(found, dtype=torch.bool).tril(cached.shape[1])
        return found.masked_fill(sees, 0)

    patch.setattr(Layout, "packed_mask", merely_causal)


@pytest.mark.falls_back
@pytest.mark.parametrize("shortcut", ["prefix", "layers", "image", "batch", "pack"])
def test_a_broken_shortcut_is_caught_and_only_it_is_given_up(shortcut, monkeypatch):
    model, plain = fresh("qwen2_5_vl"), reference.tiny("qwen2_5_vl")
    prompts, d = ragged(model), direction(model, 2)
    globals()[f"break_{shortcut}"](monkeypatch)
    at = "last" if shortcut == "pack" else "cue"
    found = cm.sweep(model, prompts, YES_NO, steering(model, at))
    places = [-1 if at == "last" else plain.span(each, NOTE) for each in prompts]
    hooks = [[("resid_post", 2, adding(5 * d.unit, where))] for where in places]
    close(found[2], [plain.margin(p, "Yes", "No", h) for p, h in zip(prompts, hooks, strict=True)])
    assert refused(model) == {shortcut}


def break_kv_cache(patch):
    """Each token of a reply is put one position too far."""
    inputs = Forward._inputs_after

    def shifted(self, layout, kv, packed):
        found = inputs(self, layout, kv, packed)
        found["position_ids"] = found["position_ids"] + (layout.ids.shape[1] == 1)
        return found

    patch.setattr(Forward, "_inputs_after", shifted)


def break_gaps(patch):
    """The padding between a prefix and the rest of its prompt is attended to."""
    inputs = Forward._inputs_after

    def unmasked(self, layout, kv, packed):
        found = inputs(self, layout, kv, packed)
        found["attention_mask"][:, -layout.ids.shape[1] :] = 1
        return found

    patch.setattr(Forward, "_inputs_after", unmasked)


@pytest.mark.falls_back
@pytest.mark.parametrize("shortcut", ["kv_cache", "gaps"])
def test_a_broken_shortcut_of_generation_is_caught_and_only_it_is_given_up(shortcut, monkeypatch):
    model, plain = fresh("llama"), reference.tiny("llama")
    texts = [TEXTS[1] * 4 + " Yes" * n + " No" for n in (4, 5, 6)]
    globals()[f"break_{shortcut}"](monkeypatch)
    found = cm.replies(model, texts, {0: []}, max_new_tokens=4)[0]
    assert [reply.token_ids for reply in found] == [plain.greedy(text, 4) for text in texts]
    assert refused(model) == {shortcut}


@pytest.mark.slow
@pytest.mark.falls_back
@pytest.mark.parametrize("shortcut", [s for s in Shortcut if s is not Shortcut.DISTINCT])
@pytest.mark.parametrize("dtype", ["bfloat16", "autocast"])
def test_a_broken_shortcut_is_caught_in_low_precision_too(shortcut, dtype, monkeypatch):
    generates = shortcut in ("kv_cache", "gaps")
    model = fresh("llama" if generates else "qwen2_5_vl", dtype=dtype.replace("autocast", "fp32"))
    globals()[f"break_{shortcut}"](monkeypatch)
    with torch.autocast("cpu", enabled=dtype == "autocast"):
        if generates:
            # Two tokens of padding in 280 would move the logits by less than bf16 does.
            texts = [TEXTS[1] + " Yes" * n + " No" for n in (4, 5, 10)]
            cm.generate(model, texts, max_new_tokens=4)
        else:
            at = "last" if shortcut == "pack" else "cue"
            cm.sweep(model, ragged(model), YES_NO, steering(model, at))
        assert refused(model) == {shortcut}


@pytest.mark.falls_back
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["olmo3", "gpt_oss", "gemma3"])
def test_a_packed_row_that_sees_past_its_window_is_caught(name, dtype, monkeypatch):
    model, within = fresh(name, dtype=dtype), Layout.within_window
    monkeypatch.setattr(Layout, "within_window", lambda s, mask, w, n: within(s, mask, 10 * w, n))
    conditions = {n: cm.steer(direction(model, 0), 5.0, slice(-n, None)) for n in range(1, 20, 3)}
    cm.sweep(model, TEXTS, YES_NO, {"none": []} | conditions)
    assert refused(model) == {"pack"}


@pytest.mark.falls_back
def test_a_shortcut_that_fails_only_past_some_length_is_checked_again_there(monkeypatch):
    model, plain = fresh("llama"), reference.tiny("llama")
    break_prefix(monkeypatch, longer_than=47)
    for length in (45, 50):
        text = " Yes the No" * 15 + " Yes" * (length - 45)
        found = cm.sweep(model, text, YES_NO, steering(model, "last"))
        close(found["none"][0], plain.margin(text, "Yes", "No"))
        assert refused(model) == ({"prefix"} if length == 50 else set())


@pytest.mark.falls_back
def test_the_row_with_least_after_its_prefix_is_checked_though_the_longest_agrees(monkeypatch):
    model, plain = fresh("llama"), reference.tiny("llama")
    inputs = Forward._inputs_after

    def shifted_if_short(self, layout, kv, packed):
        given = inputs(self, layout, kv, packed)
        is_short = layout._grid([[int(len(s.ids) < 8)] * len(s.ids) for s in layout.segments])
        return given | {"position_ids": given["position_ids"] + 5 * is_short}

    monkeypatch.setattr(Forward, "_inputs_after", shifted_if_short)
    texts = [" Yes the No" * 50 + word * n for word, n in [(" cat", 3), (" dog", 40), (" red", 60)]]
    close(cm.score(model, texts, YES_NO), [plain.margin(text, "Yes", "No") for text in texts])
    assert "prefix" in refused(model)


@pytest.mark.falls_back
def test_a_row_that_crosses_no_attention_vouches_for_no_mask(monkeypatch):
    model, plain = fresh("llama"), reference.tiny("llama")
    break_pack(monkeypatch)
    spare_every_token(monkeypatch)
    texts = [f"{n} {TEXTS[1]}" for n in range(8)]
    for layer in (3, 0):
        d = direction(model, layer)
        conditions = {alpha: cm.steer(d, alpha, slice(-2, None)) for alpha in range(10, 70, 10)}
        found = cm.sweep(model, texts, YES_NO, {"none": []} | conditions)
        hooks = [("resid_post", layer, adding(50 * d.unit, slice(-2, None)))]
        close(found[50][0], plain.margin(texts[0], "Yes", "No", hooks))
    assert refused(model) == {"pack"}


@pytest.mark.falls_back
def test_the_most_padded_row_is_checked_though_a_less_padded_one_agrees(monkeypatch):
    model, plain, pad = fresh("llama"), reference.tiny("llama"), batch.pad

    def wrong_if_much_padded(rows, *rest):
        padded = pad(rows, *rest)
        padded["input_ids"][:, 1] += (padded["attention_mask"] == 0).sum(1) > 8
        return padded

    monkeypatch.setattr(batch, "pad", wrong_if_much_padded)
    texts = [word * n for word, n in [(" cat", 60), (" dog", 59), (" red", 40)]]
    close(cm.score(model, texts, YES_NO), [plain.margin(text, "Yes", "No") for text in texts])
    assert refused(model) == {"batch"}


@pytest.mark.falls_back
def test_a_shortcut_under_which_the_model_raises_is_given_up():
    model, plain = fresh("llama"), reference.tiny("llama")
    texts = [f"{n} Yes" for n in range(4)]

    def one_at_a_time(state):
        assert len(state) == 1

    with watching(model.anatomy.blocks[0].mlp.up_proj, one_at_a_time):
        found = cm.score(model, texts, YES_NO)
    close(found, [plain.margin(text, "Yes", "No") for text in texts])
    assert refused(model) == {"batch"}


def test_an_error_on_the_plain_path_is_the_models_own():
    model = fresh("llama")

    def fail(state):
        raise KeyError("broken")

    with (
        watching(model.anatomy.blocks[0].mlp.up_proj, fail),
        pytest.raises(KeyError, match="broken"),
    ):
        cm.score(model, TEXTS, YES_NO)
    assert not refused(model)


def test_a_bug_in_the_engine_is_not_taken_for_a_shortcuts_fault(monkeypatch):
    model, sample = fresh("llama"), logits.sample
    monkeypatch.setattr(logits, "sample", lambda some: sample(some) if len(some) == 1 else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        cm.score(model, [f"{n} Yes" for n in range(4)], YES_NO)


def test_a_reply_that_ends_early_vouches_only_for_the_tokens_that_it_had():
    model = fresh("llama")
    model.hf.generation_config.eos_token_id = reference.tiny("llama").greedy(TEXTS[2], 3)[2]
    (reply,) = cm.replies(model, TEXTS[2], {0: []}, max_new_tokens=300)[0]
    longest = len(model.tokens(TEXTS[2])) + len(reply.token_ids)
    assert reply.finished
    assert set(checked_on(model).exact.values()) == {longest}


def test_neither_a_check_nor_the_models_admission_outlives_a_change_to_the_config():
    model = fresh("llama")
    cm.sweep(model, TEXTS[1], YES_NO, steering(model, "last"))
    assert checked_on(model).exact
    model.hf.config.is_causal = False
    assert not checked_on(model).exact
    with pytest.raises(cm.CredmechError, match="not causal"):
        cm.token_loss(model, TEXTS[1])


@pytest.mark.falls_back
def test_a_check_on_a_narrow_gap_does_not_cover_one_that_leaves_a_local_window():
    tokenizer = reference.tiny("gpt2").tokenizer
    sizes = {"hidden_size": 32, "num_layers": 2, "num_heads": 4, "vocab_size": len(tokenizer)}
    local = {"attention_types": [[["local"], 2]], "window_size": 128, "initializer_range": 0.3}
    torch.manual_seed(0)
    hf = transformers.GPTNeoForCausalLM(transformers.GPTNeoConfig(**sizes, **local)).eval()
    model, plain = cm.wrap(hf, tokenizer), reference.Plain(hf, tokenizer, "transformer.h")
    start = " Yes the No the the" * 20
    for more in ((9, 11), (5, 60)):
        texts = [start + word * n for word, n in zip((" No", " Yes"), more, strict=True)]
        found = cm.replies(model, texts, {0: []}, max_new_tokens=8)[0]
        assert [reply.token_ids for reply in found] == [plain.greedy(text, 8) for text in texts]
    assert refused(model) == {"gaps"}


@pytest.mark.parametrize("run", [lambda m, p: cm.score(m, p, YES_NO), cm.cache, cm.generate])
def test_nan_is_an_error_that_names_the_first_site(run):
    model = fresh("llama")
    model.anatomy.blocks[1].mlp.up_proj.weight.data[0, 0] = torch.inf
    with pytest.raises(cm.CredmechError, match=r"first at blocks\.1\.hook_"):
        run(model, [prompt(model, text) for text in TEXTS])
