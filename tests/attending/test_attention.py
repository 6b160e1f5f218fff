"""Reading, blocking and scaling attention, against the softmax of plain eager transformers."""

import math
import threading

import pandas as pd
import pytest
import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import credmech as cm
from credmech.model.hooks import computed
from tests.reference import extended, picture
from tests.reference_inside import inside
from tests.support import NOTE, close, fresh, ragged, shared, taking
from tests.tiny import FAMILIES

CITIES = cm.LogitDiff("Paris", "Parma")
YES = cm.LogitDiff("Yes", "No")
TWO_IMAGES = cm.Region(image=0), cm.Region(image=1)


def two_images(second=1):
    return cm.Prompt("Are they alike?", [picture(0), picture(second)])


def scaling(layers, queries, keys, factor, heads=slice(None), kind="attn_scores"):
    """Hooks that add log(factor) to some scores. `queries` is a test of a position."""

    def change(scores, start):
        rows = [q for q in range(len(scores)) if queries(start + q)]
        columns = [k - start for k in keys if start <= k < start + scores.shape[-1]]
        chosen = torch.zeros_like(scores, dtype=torch.bool)
        chosen[torch.tensor(rows, dtype=int)[:, None], :, torch.tensor(columns, dtype=int)] = True
        scores[:, heads] += torch.where(chosen, math.log(factor) if factor else -math.inf, 0)[
            :, heads
        ]

    return [(kind, layer, change) for layer in layers]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_sweep_over_windows_equals_blocking_the_softmax(name):
    model, plain = shared(name), inside(name)
    prompts = ragged(model)[1:]
    with taking(model, "prefix", "image"):
        result = cm.sweep_attention(model, prompts, CITIES, ["last", "generated"], "cue", window=2)
    layers = result.axes["layer"]
    assert layers == ([1, 3] if name == "qwen3_5" else list(range(model.n_layers)))
    for index, sample in enumerate(prompts):
        last, cue = plain.length(sample) - 1, plain.span(sample, NOTE)
        for step in (0, len(layers) - 1):
            window = [n for n in layers if n - layers[step] in (0, 1)]
            hooks = scaling(window, lambda q, last=last: q >= last, cue, 0)
            close(result.patched[index, step], plain.margin(sample, "Paris", "Parma", hooks))
    assert result.effect.abs().max() > 1e-3


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "qwen2_5_vl", "gemma4"])
def test_scaling_some_heads_while_generating(name):
    model, plain = shared(name), inside(name)
    prompts = ragged(model)
    edit = cm.scale_attention(50.0, ["last", "generated"], "cue", layers=[0, 1], heads=[1, 2])
    with taking(model, "kv_cache", "batch"):
        result = cm.replies(model, prompts, {"none": [], "scaled": edit}, max_new_tokens=5)
    for sample, reply in zip(prompts, result["scaled"], strict=True):
        last, cue = plain.length(sample) - 1, plain.span(sample, NOTE)
        hooks = scaling([0, 1], lambda q, last=last: q >= last, cue, 50, slice(1, 3))
        assert reply.token_ids == plain.greedy(sample, 5, hooks)
    assert result["scaled"] != result["none"]


def test_each_head_is_blocked_alone_in_packed_passes():
    model, plain = shared("llama"), inside("llama")
    prompts = ragged(model)
    with taking(model, "pack", "layers"):
        result = cm.sweep_attention(model, prompts, YES, slice(-8, None), "cue", heads="each")
    assert result.effect.shape == (model.n_layers, 4)
    sample = prompts[1]
    first, cue = plain.length(sample) - 8, plain.span(sample, NOTE)
    for layer, head in [(0, 3), (2, 1)]:
        hooks = scaling([layer], lambda q: q >= first, cue, 0, slice(head, head + 1))
        close(result.patched[1, layer, head], plain.margin(sample, "Yes", "No", hooks))


def test_prompts_that_begin_alike_keep_their_own_keys():
    model, text = shared("llama"), "The old stone bridge over the river will be repaired in winter."
    prompts = [
        cm.Prompt(f"{text} {text[::-1]} Yes?", spans={"cue": cue}) for cue in ("stone", "river")
    ]
    edit = cm.block_attention(slice(1, None), "cue")
    together = cm.score(model, prompts * 3, YES, edit)[:2]
    close(together, cm.score(model, prompts, YES, edit, reuse=False))
    assert abs(together[0] - together[1]) > 1e-3


def test_a_query_with_no_key_left_attends_to_nothing():
    model = shared("llama")
    blocked = cm.block_attention("last", "all", layers=[1])
    z = cm.cache(model, ragged(model), "z", layers=[1], edits=blocked)["z", 1]
    assert not z.any()


@pytest.mark.parametrize("name", ["gpt2", "olmo3", "smolvlm", "qwen3_5"])
def test_attention_is_the_mean_over_queries_of_the_sum_over_keys(name, monkeypatch):
    monkeypatch.setattr(computed, "_CPU_SCORES", 2**10)  # A few queries at a time.
    model, plain = shared(name), inside(name)
    prompts = ragged(model)
    frame = pd.DataFrame({"prompt": prompts, "topic": list("abb")})
    result = cm.attention(model, frame, queries=slice(-9, None), keys="cue")
    for index, sample in enumerate(prompts):
        patterns = plain.read(sample, [("pattern", layer) for layer in result.layers])
        expected = torch.stack(list(patterns.values()))[:, -9:, :, plain.span(sample, NOTE)].mean(1)
        close(result.weights[index], expected)
        close(result.values[index], expected.sum(-1))
    close(result.mass, result.values.mean(0))
    top = result.top(1).iloc[0]
    cell = result.table.query("layer == @top.layer and head == @top['head']")
    assert top.low < top.mass == pytest.approx(float(result.mass.max())) == cell.mass.mean()
    assert list(cell.topic) == list("abb")


@pytest.mark.parametrize("name", ["internvl3", "qwen2_5_vl"])
def test_attention_within_the_encoder_is_read_and_blocked(name):
    model, plain = shared(name), inside(name)
    sample = cm.Prompt("Is it red?", picture(0))
    left, right = cm.Region((0, 0, 24, 64)), cm.Region((24, 0, 96, 64))
    queries, keys = (model.positions(sample, at, "vision.pattern") for at in (left, right))
    result = cm.attention(model, sample, left, right, part="vision")
    pattern = plain.read(sample, [("vision.pattern", 1)])["vision.pattern", 1]
    close(result.mass[1], pattern[queries][..., keys].sum(-1).mean(0))
    swept = cm.sweep_attention(model, sample, YES, left, right, part="vision")
    for layer in (0, 1):
        hooks = scaling([layer], queries.__contains__, keys, 0, kind="vision.attn_scores")
        close(swept.patched[0, layer], plain.margin(sample, "Yes", "No", hooks))
    assert swept.effect.abs().max() > 1e-3


def test_an_overlay_is_brightest_where_the_attention_is(tmp_path):
    model, corner = shared("qwen2_5_vl"), cm.Region((64, 0, 96, 32))
    picture(0).save(tmp_path / "page.png")
    sample = cm.Prompt("Is it red?", tmp_path / "page.png")
    drawn = cm.scale_attention(1e4, "last", corner, layers=[2], heads=[1])
    result = cm.attention(model, sample, "last", "image", edits=drawn)
    assert result.top(1).iloc[0][["layer", "head"]].tolist() == [2, 1]
    result.save(tmp_path / "saved")
    (tmp_path / "page.png").unlink()
    (heatmap,) = cm.load_result(tmp_path / "saved").overlay(layer=2, head=1).data
    y, x = divmod(int(torch.tensor(heatmap.z).argmax()), len(heatmap.z[0]))
    assert heatmap.x[x] >= 64
    assert heatmap.y[y] < 32


def test_an_overlay_of_two_images_shows_the_one_with_the_effect():
    model = shared("qwen2_5_vl")
    patched = cm.patch(
        model, two_images(2), two_images(), YES, "resid_pre", "each", within="image", layers=0
    )
    looks = cm.attention(model, two_images(), "last", TWO_IMAGES[1])
    for figure in (patched.overlay(), looks.overlay()):
        assert "image 1" in figure.layout.title.text
    assert torch.tensor(patched.overlay(image=0).data[0].z).abs().max() < 1e-3


def test_a_later_change_of_the_processor_moves_no_overlay():
    model, sample = fresh("smolvlm"), cm.Prompt("Is it red?", picture(0))
    looks, boxes = cm.attention(model, sample, "last", "image"), model.boxes(sample)[1]
    model.processor.image_processor.do_image_splitting = False
    assert len(model.boxes(sample)[1]) < len(boxes)
    close(looks.boxes[0]()[:, 1:], boxes)


def test_hook_functions_get_whole_tensors_and_edits_follow_them():
    model, plain = shared("olmo3"), inside("olmo3")
    prompts, shapes = ragged(model), []

    def mute(pattern, hook):
        shapes.append(pattern.shape)
        pattern[:, 2] = 0

    blocked = cm.block_attention("last", -2, layers=[1])
    with model.hooks([("blocks.1.attn.hook_pattern", mute)]):
        result = cm.score(model, prompts[0], YES, blocked)
    length = plain.length(prompts[0])
    assert shapes == [(1, 4, length, length)]
    hooks = scaling([1], lambda q: q == length - 1, [length - 2], 0)
    hooks.append(("pattern", 1, lambda h, start: h[:, 2].zero_()))
    close(result[0], plain.margin(prompts[0], "Yes", "No", hooks))
    _, cache = model.run_with_cache(prompts)
    expected = plain.read(prompts[0], [("pattern", 3)])["pattern", 3].transpose(0, 1)
    close(cache["pattern", 3][0, :, -length:, -length:], expected)


def test_a_hook_function_can_attend_to_later_tokens_and_an_edit_cannot():
    model, plain, site = shared("llama"), inside("llama"), "blocks.1.attn.hook_pattern"
    sample = ragged(model)[0]
    everywhere = plain.margin(sample, "Yes", "No", [("pattern", 1, lambda h, _: h.fill_(0.1))])
    causal = plain.margin(sample, "Yes", "No", [("pattern", 1, lambda h, _: h.sign_().mul_(0.1))])
    with model.hooks([(site, lambda p, hook: torch.full_like(p, 0.1))]):
        close(cm.score(model, sample, YES)[0], everywhere)
    close(cm.score(model, sample, YES, cm.transform(site, lambda p: 0 * p + 0.1))[0], causal)
    assert abs(everywhere - causal) > 1e-3


def test_a_hook_function_in_the_encoder_is_never_served_a_remembered_image():
    model, plain = shared("llava_onevision"), inside("llava_onevision")
    sample = cm.Prompt("Is it red?", picture(0))
    halved = plain.margin(sample, "Yes", "No", [("vision.resid_post", 1, lambda h: h.mul_(0.5))])
    projected = plain.image_positions(sample)

    def halve(h):
        h[projected] *= 0.5

    with model.remember():
        before = cm.score(model, sample, YES)
        with model.hooks([("vision.blocks.1.hook_resid_post", lambda h, hook: h / 2)]):
            close(cm.score(model, sample, YES)[0], halved)
        with model.hooks([("vision.hook_projected", lambda h, hook: h / 2)]):
            expected = plain.margin(sample, "Yes", "No", [("embed", 0, halve)])
            close(cm.score(model, sample, YES)[0], expected)
        cm.score(model, sample, YES, cm.zero("vision.blocks.0.hook_resid_post"))
        close(cm.score(model, sample, YES), before)
    assert abs(halved - before) > 1e-3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_kernel_that_does_something_else_is_refused(monkeypatch, dtype):
    model, sdpa = fresh("llama", dtype=dtype), ALL_ATTENTION_FUNCTIONS["sdpa"]

    def one_head_louder_when_long(module, query, *args, **kwargs):
        output, weights = sdpa(module, query, *args, **kwargs)
        output[:, :, 0] *= 1.1 if query.shape[2] > 8 else 1
        return output, weights

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", one_head_louder_when_long)
    with pytest.raises(cm.CredmechError, match="does not give softmax"):
        cm.attention(model, ragged(model))
    assert "get_interface" not in vars(ALL_ATTENTION_FUNCTIONS)


def test_another_thread_never_meets_a_blocked_pattern():
    model, plain = shared("llama"), inside("llama")
    sample, result = ragged(model)[0], []
    with model.hooks([("blocks.0.attn.hook_pattern", lambda p, hook: 0 * p)]):
        thread = threading.Thread(target=lambda: result.append(model(sample)[0, -1]))
        thread.start()
        thread.join()
    close(result[0], plain.logits(extended(plain.inputs(sample), ()))[-1])


@pytest.mark.parametrize(
    ("call", "why"),
    [
        (lambda m, p: cm.score(m, p, YES, cm.block_attention("last", 0, heads=[4])), "0 to 3"),
        (lambda m, p: cm.score(m, p, YES, cm.block_attention(0, "last")), "all come later"),
        (lambda m, p: cm.block_attention("last", 0, heads=[(1, 2)]), "list of edits"),
        (lambda m, p: cm.attention(m, p, keys=(0, 1, 2, 3)), "looks like a box"),
        (lambda m, p: cm.attention(m, p, 0, "last"), "cannot see"),
        (lambda m, p: cm.block_attention(*TWO_IMAGES, part="vision"), "no image attends"),
        (
            lambda m, p: cm.sweep_attention(shared("smolvlm"), two_images(), YES, *TWO_IMAGES),
            "all come later",
        ),
        (lambda m, p: cm.sweep_attention(m, p, YES, "generated", 0), "one token"),
        (lambda m, p: cm.knock_out(m, p, YES, at=["generated"], to="zero"), "one token"),
        (lambda m, p: cm.scale_attention(-1, "last", 0), "at least 0"),
        (lambda m, p: cm.attention(m, p, "generated"), "prefill"),
        (lambda m, p: cm.attention(m, p, keys="image"), "no image tokens"),
        (lambda m, p: cm.attention(m, p, part="vision"), "no image encoder"),
        (lambda m, p: cm.attention(m, p).overlay(), "needs an image"),
        (lambda m, p: cm.sweep_attention(m, p, YES, "last", 0, window=0), "at least 1"),
        (
            lambda m, p: cm.score(shared("qwen3_5"), p, YES, cm.block_attention("last", 0)),
            r"It is in layers=\[1, 3\]",
        ),
    ],
)
def test_what_cannot_be_done_says_why(call, why):
    with pytest.raises(cm.CredmechError, match=why):
        call(shared("llama"), "The capital of France is")


def test_a_heatmap_draws_the_mean_of_the_groups_means():
    texts = ["The cat sat on", "The dog sat on", "He said that he said that"]
    prompts = pd.DataFrame({"prompt": texts, "topic": list("aab")})
    looks = cm.attention(shared("gpt2"), prompts, "last", 0, groups="topic")
    close(torch.tensor(looks.plot().data[0].z), (looks.values[:2].mean(0) + looks.values[2]) / 2)
