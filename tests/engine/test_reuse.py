"""Shortcuts save work, are checked, and give way wherever they would be wrong."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import credmech as cm
from credmech.engine import images, past
from credmech.engine.forward import Runner
from credmech.engine.verdicts import verdicts_of
from credmech.model import batch
from credmech.model.anatomy import Anatomy
from tests import reference
from tests.reference import adding, picture
from tests.support import NOTE, TEXTS, close, direction, fresh, prompt, ragged, shared, taking

YES_NO = cm.LogitDiff("Yes", "No")
QUESTIONS = [f"{TEXTS[1]} {ending}" for ending in ("Is it?", "Is it so?", "Who says so?")]


def counted(module):
    """Sizes of a module's calls, taken without a hook, which the engine would notice."""
    sizes, own = [], module.forward

    def forward(*args, **kwargs):
        sizes.append(next(iter([*args, *kwargs.values()])).shape[:-1].numel())
        return own(*args, **kwargs)

    module.forward = forward
    return sizes


def steering(model, at):
    return {"none": []} | {
        n: [cm.steer(direction(model, n), 5.0, at)] for n in range(model.n_layers)
    }


words = st.lists(st.sampled_from([" Yes", " No", " the"]), min_size=1, max_size=6).map("".join)
edit = st.tuples(st.integers(0, 3), st.sampled_from([0, -1, slice(-3, None), slice(None)]))


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(["gpt2", "gpt_oss", "qwen3_5"]),
    st.lists(
        st.tuples(st.sampled_from(["", *TEXTS[:2]]), words).map("".join), min_size=1, max_size=5
    ),
    st.lists(st.lists(edit, max_size=2), min_size=1, max_size=4),
    st.sampled_from([None, 1, 2, 5]),
)
def test_any_mix_of_prompts_edits_and_batch_size_equals_each_run_alone(name, texts, specs, size):
    model, plain = shared(name), reference.tiny(name)
    d = [direction(model, layer, layer) for layer in range(4)]
    conditions = {i: [cm.steer(d[n], 3.0, at) for n, at in spec] for i, spec in enumerate(specs)}
    with taking(model):
        found = cm.sweep(model, texts, cm.LogitDiff(" Yes No", " No"), conditions, batch_size=size)
    for index, text in enumerate(texts):
        own = torch.arange(plain.length(text))
        for label, spec in enumerate(specs):
            hooks = [("resid_post", n, adding(3 * d[n].unit, own[at])) for n, at in spec]
            close(found[label][index], plain.margin(text, " Yes No", " No", hooks))


def test_a_last_token_sweep_reads_the_prefix_and_the_image_once():
    model = fresh("smolvlm")
    tokens, views = counted(model.anatomy.blocks[3].mlp), counted(model.hf.model.connector)
    asked = cm.Prompt(TEXTS[1], picture(0))
    for _ in range(2):  # The first call includes the check.
        tokens.clear(), views.clear()
        cm.sweep(model, asked, YES_NO, steering(model, "last"))
    assert (tokens, len(views)) == ([len(model.tokens(asked)) - 1, 5], 1)


def test_lower_blocks_run_once_for_edits_above_them():
    model = fresh("llama")
    lowest = counted(model.anatomy.blocks[0].mlp)
    for _ in range(2):
        lowest.clear()
        cm.sweep(model, TEXTS[1], YES_NO, steering(model, "all"))
    assert sum(lowest) == len(model.tokens(TEXTS[1]))


def test_images_are_remembered_only_inside_a_scope_and_its_bound():
    model = fresh("smolvlm")
    views, prompts = counted(model.hf.model.connector), ragged(model)

    def encodings():
        views.clear()
        cm.score(model, prompts, YES_NO)
        return len(views)

    encodings()
    assert encodings() == 3
    with model.remember():
        assert [encodings(), encodings()] == [3, 0]
        with torch.no_grad():
            next(model.hf.model.connector.parameters()).mul_(2)
        assert encodings() == 3
    with model.remember(max_bytes=10):
        assert [encodings(), encodings()] == [3, 3]


def test_the_image_check_is_repeated_for_more_image_tokens_and_not_for_more_text():
    model = fresh("qwen2_5_vl")
    views = counted(model.hf.model.visual.merger)

    def encodings(text, size):
        views.clear()
        cm.score(model, cm.Prompt(text, picture(0).resize(size)), YES_NO)
        return len(views)

    with model.remember():
        assert encodings(TEXTS[1], (56, 56)) == 2
        assert encodings(TEXTS[1] * 3, (56, 56)) == 0
        assert encodings("Is it?", (112, 84)) == 2
        assert encodings(TEXTS[1], (84, 112)) == 1


def test_a_file_that_changes_inside_a_scope_is_read_again(tmp_path):
    model, plain = shared("smolvlm"), reference.tiny("smolvlm")
    with model.remember():
        for seed in range(2):
            picture(seed).save(tmp_path / "page.png")
            found = cm.score(model, cm.Prompt("Is it?", tmp_path / "page.png"), YES_NO)
            close(found[0], plain.margin(cm.Prompt("Is it?", picture(seed)), "Yes", "No"))


def break_prefix(patch):
    take = past.Past.take

    def shifted(self, rows):
        taken = take(self, rows)
        return past.Past(taken.cache, taken.mask, taken.next_position + 1)

    patch.setattr(past.Past, "take", shifted)


def break_layers(patch):
    start_at = Anatomy.start_at

    def wrong(self, stack, layer, below):
        """Only past the length of the probe, so that a real row has to catch it."""
        start_at(self, stack, layer, below * (1 + (below.shape[1] > 8)))

    patch.setattr(Anatomy, "start_at", wrong)


def break_image(patch):
    join = images._join
    patch.setattr(images, "_join", lambda name, values: [x.flip(0) for x in join(name, values)])


def break_batch(patch):
    pad = batch.pad
    patch.setattr(batch, "pad", lambda rows, *rest: pad(rows[::-1], *rest))


@pytest.mark.parametrize("shortcut", ["prefix", "layers", "image", "batch"])
def test_a_broken_shortcut_is_caught_and_only_it_is_given_up(shortcut, monkeypatch):
    model, plain = fresh("qwen2_5_vl"), reference.tiny("qwen2_5_vl")
    prompts, d = ragged(model), direction(model, 2)
    globals()[f"break_{shortcut}"](monkeypatch)
    found = cm.sweep(model, prompts, YES_NO, steering(model, "cue"))
    hooks = [[("resid_post", 2, adding(5 * d.unit, plain.span(p, NOTE)))] for p in prompts]
    close(found[2], [plain.margin(p, "Yes", "No", h) for p, h in zip(prompts, hooks, strict=True)])
    assert {name for name, _ in verdicts_of(model).refused} == {shortcut}


def break_kv_cache(patch):
    """Each token of a reply is put one position too far."""
    inputs = Runner._inputs

    def shifted(self, pieces, padded, side, past):
        found = inputs(self, pieces, padded, side, past)
        if past is not None and padded.ids.shape[1] == 1:
            found["position_ids"] = found["position_ids"] + 1
        return found

    patch.setattr(Runner, "_inputs", shifted)


def break_gaps(patch):
    """The padding between a prefix and the rest of its prompt is attended to."""
    inputs = Runner._inputs

    def unmasked(self, pieces, padded, side, past):
        found = inputs(self, pieces, padded, side, past)
        if past is not None:
            found["attention_mask"][:, -padded.ids.shape[1] :] = 1
        return found

    patch.setattr(Runner, "_inputs", unmasked)


@pytest.mark.parametrize("shortcut", ["kv_cache", "gaps"])
def test_a_broken_shortcut_of_generation_is_caught_and_only_it_is_given_up(shortcut, monkeypatch):
    model, plain = fresh("llama"), reference.tiny("llama")
    texts = [TEXTS[1] * 4 + " Yes" * n + " No" for n in (4, 5, 6)]
    globals()[f"break_{shortcut}"](monkeypatch)
    found = cm.generate(model, texts, max_new_tokens=4)
    assert found == [model.tokenizer.decode(plain.greedy(text, 4)) for text in texts]
    assert {name for name, _ in verdicts_of(model).refused} == {shortcut}


def test_a_shortcut_that_fails_only_past_some_length_is_checked_again_there():
    model = fresh("llama")
    rotary = model.hf.model.rotary_emb
    rotary.forward = lambda x, position_ids, own=rotary.forward: own(
        x, position_ids * (1 + (position_ids.max() >= 50))
    )
    plain = reference.Plain(model.hf, model.tokenizer, "model.layers")
    for length in (45, 50):
        text = " Yes" * length
        found = cm.sweep(model, text, YES_NO, steering(model, "last"))
        close(found["none"][0], plain.margin(text, "Yes", "No"))
        assert bool(verdicts_of(model).refused) == (length == 50)


def test_lengths_on_both_sides_of_a_longrope_limit_never_share_a_pass():
    model, plain = shared("phi3"), reference.tiny("phi3")
    limit = model.anatomy.position_limit
    texts = [
        " Yes" * n + end
        for n in (limit - 9, limit - 2, limit, limit + 9)
        for end in (" No", " the")
    ]
    with taking(model, "prefix", "batch"):
        close(cm.score(model, texts, YES_NO), [plain.margin(text, "Yes", "No") for text in texts])
    with pytest.raises(cm.CredmechError, match="both sides"):
        model(texts)


@pytest.mark.parametrize("style", ["returns", "in place", "whole sequences only"])
def test_the_users_own_torch_hooks_stay_in_force(style):
    model = fresh("smolvlm")
    plain = reference.Plain(model.hf, model.processor, "model.text_model.layers", "smolvlm")
    prompts, vector = [cm.Prompt(q, picture(0)) for q in QUESTIONS], 9 * direction(model, 0).unit
    longest = max(map(plain.length, prompts))

    def hook(module, args, output):
        if style != "whole sequences only" or output.shape[1] == longest:
            changed = output.clone() if style == "returns" else output
            changed[:, -1] += vector
            return changed if style == "returns" else None

    with model.remember():
        before = cm.score(model, prompts, YES_NO)
        with model.anatomy.blocks[1].register_forward_hook(hook):
            found = cm.score(model, prompts, YES_NO)
            close(found, [plain.margin(each, "Yes", "No") for each in prompts])
        assert (found - before).abs().max() > 0.01
        with taking(model, "prefix"):
            close(cm.score(model, prompts, YES_NO), before)


def test_a_hook_on_the_vision_tower_is_not_answered_from_memory():
    model = fresh("smolvlm")
    plain = reference.Plain(model.hf, model.processor, "model.text_model.layers", "smolvlm")
    prompts, gain = ragged(model), [None]
    with (
        model.remember(),
        model.hf.model.connector.register_forward_hook(
            lambda module, args, output: gain[0] and output * gain[0]
        ),
    ):
        before = cm.score(model, prompts, YES_NO)
        gain[0] = -1
        close(cm.score(model, prompts, YES_NO), [plain.margin(p, "Yes", "No") for p in prompts])
        assert (cm.score(model, prompts, YES_NO) - before).abs().max() > 0.01


@pytest.mark.parametrize("run", [lambda m, p: cm.score(m, p, YES_NO), cm.cache, cm.generate])
def test_nan_is_an_error_that_names_the_first_site(run):
    model = fresh("llama")
    model.anatomy.blocks[1].mlp.up_proj.weight.data[0, 0] = torch.inf
    with pytest.raises(cm.CredmechError, match=r"first at blocks\.1\.hook_"):
        run(model, [prompt(model, text) for text in TEXTS])


def test_out_of_memory_the_batch_shrinks_and_the_run_goes_on():
    model, plain = fresh("gpt2"), reference.tiny("gpt2")
    block, texts = model.anatomy.blocks[0], [f"{n} Yes" for n in range(9)]

    def forward(state, *args, own=block.forward, **kwargs):
        if len(state) > 2:
            raise torch.OutOfMemoryError
        return own(state, *args, **kwargs)

    block.forward = forward
    with taking(model, "batch"):
        close(cm.score(model, texts, YES_NO), [plain.margin(text, "Yes", "No") for text in texts])
