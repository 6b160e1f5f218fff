"""Shortcuts save work, and nothing that is remembered outlives what it was made from."""

import peft
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import credmech as cm
from credmech.engine import jobs
from credmech.engine.plan.budget import Budget
from tests import reference
from tests.reference import adding, picture
from tests.support import (
    TEXTS,
    close,
    counting,
    direction,
    fresh,
    plain_of,
    ragged,
    shared,
    steering,
    taking,
    watching,
)

YES_NO = cm.LogitDiff("Yes", "No")


def projector(model):
    return model.hf.model.connector.modality_projection.proj


def test_a_last_token_sweep_reads_the_prefix_and_the_image_once():
    model, asked = fresh("smolvlm"), cm.Prompt(TEXTS[1], picture(0))
    with counting(projector(model)) as views:  # Even with the first call's checks.
        cm.sweep(model, asked, YES_NO, steering(model, "last"))
    with counting(model.anatomy.blocks[3].mlp.up_proj) as tokens:
        cm.sweep(model, asked, YES_NO, steering(model, "last"))
    assert (tokens, len(views)) == ([len(model.tokens(asked)) - 1, 5], 1)


def test_lower_blocks_run_once_for_edits_above_them():
    model = fresh("llama")
    for _ in range(2):  # The first call includes the checks.
        with counting(model.anatomy.blocks[0].mlp.up_proj) as lowest:
            cm.sweep(model, TEXTS[1], YES_NO, steering(model, "all"))
    assert sum(lowest) == len(model.tokens(TEXTS[1]))


def test_a_position_grid_runs_each_cell_from_its_own_token_and_layer(monkeypatch):
    monkeypatch.setattr(Budget, "of", lambda *_: Budget(512, 2048, 2**28, overhead=0))
    model, length, shared_tokens = shared("llama"), 30, 20
    starts = [" No" * n + " the" * (shared_tokens - n) for n in range(4)]
    donors, recipients = (
        [start + word * (length - shared_tokens) for start in starts] for word in (" No", " Yes")
    )
    for _ in range(2):
        with counting(model.anatomy.blocks[1].mlp.up_proj) as tokens:
            cm.patch(model, donors, recipients, YES_NO, "resid_pre", "each")
    # Block 1 runs for donor and recipient, and for the cells of layers 0 and 1.
    whole, cells = len(model.tokens(donors[0])), sum(range(length - shared_tokens + 1))
    assert sum(tokens) == len(donors) * (2 * whole + 2 * cells)


def test_reuse_off_is_one_whole_pass_for_each_prompt_and_condition_in_order():
    model = fresh("smolvlm")
    prompts = [cm.Prompt(text, picture(0)) for text in TEXTS]
    lengths = [len(model.tokens(each)) for each in prompts]
    with (
        counting(model.anatomy.blocks[0].mlp.up_proj) as tokens,
        counting(projector(model)) as views,
    ):
        cm.sweep(model, prompts, YES_NO, steering(model, "last"), reuse=False)
    assert tokens == [length for length in lengths for _ in range(5)]
    assert len(views) == 15


def test_images_are_remembered_only_inside_a_scope_and_its_bound():
    model = fresh("smolvlm")
    prompts = ragged(model)

    def encodings():
        with counting(projector(model)) as views:
            cm.score(model, prompts, YES_NO)
        return len(views)

    assert [encodings(), encodings()] == [3, 3]
    with model.remember():
        assert [encodings(), encodings()] == [3, 0]
    with model.remember(max_bytes=10):
        assert min(encodings(), encodings()) >= 3


def scale_in_place(model):
    with torch.no_grad():
        projector(model).weight.mul_(2)


def write_through_data(model):
    projector(model).weight.data.neg_()


def swap_two_rows(model):
    weight = projector(model).weight.data
    weight[:2] = weight[:2].flip(0)


def switch_the_adapter_off(model):
    model.hf.disable_adapters()


def scale_the_adapter(model):
    projector(model).set_scale("default", 3.0)


def change_an_epsilon(model):
    model.hf.model.vision_model.post_layernorm.eps = 10.0


@pytest.mark.parametrize(
    "change",
    [
        scale_in_place,
        write_through_data,
        swap_two_rows,
        switch_the_adapter_off,
        scale_the_adapter,
        change_an_epsilon,
    ],
)
def test_a_change_to_the_image_encoder_inside_a_scope_gives_new_features(change):
    model = fresh("smolvlm")
    torch.manual_seed(0)
    model.hf.add_adapter(peft.LoraConfig(target_modules=["proj"], init_lora_weights=False))
    plain, prompts = plain_of(model, "smolvlm"), ragged(model)
    with model.remember(), taking(model, "image"):
        before = cm.score(model, prompts, YES_NO)
        change(model)
        after = cm.score(model, prompts, YES_NO)
    close(after, [plain.margin(each, "Yes", "No") for each in prompts])
    assert (after - before).abs().max() > 1e-3


def test_a_file_that_changes_inside_a_scope_is_read_again(tmp_path):
    model, plain = shared("smolvlm"), reference.tiny("smolvlm")
    with model.remember():
        for seed in range(2):
            picture(seed).save(tmp_path / "page.png")
            found = cm.score(model, cm.Prompt("Is it?", tmp_path / "page.png"), YES_NO)
            close(found[0], plain.margin(cm.Prompt("Is it?", picture(seed)), "Yes", "No"))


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


def test_a_short_answer_is_not_read_from_a_sequence_past_the_longrope_limit():
    model, plain = shared("phi3"), reference.tiny("phi3")
    answers, limit = (" Yes", " the No the No"), model.anatomy.position_limit
    texts = [" Yes" * (limit - n) for n in range(6)]
    expected = [plain.margin(text, *answers) for text in texts]
    close(cm.score(model, texts, cm.LogitDiff(*answers)), expected)


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("MPS backend out of memory")]
)
def test_out_of_memory_the_batch_shrinks_and_the_run_goes_on(error):
    model, plain = fresh("llama"), reference.tiny("llama")
    texts = [f"{n} Yes" for n in range(9)]

    def run_out(state):
        if len(state) > 2:
            raise error

    with taking(model, "batch"), watching(model.anatomy.blocks[0].mlp.up_proj, run_out):
        found = cm.score(model, texts, YES_NO)
    close(found, [plain.margin(text, "Yes", "No") for text in texts])


@pytest.mark.parametrize("name", ["gemma4", "granite", "qwen2_5_vl"])
def test_logits_come_a_chunk_at_a_time_with_the_models_own_cap_or_scale(name, monkeypatch):
    model, plain = shared(name), reference.tiny(name)
    monkeypatch.setattr(Budget, "logit_bytes", 7 * 4 * model.anatomy.config.vocab_size)
    prompts = ragged(model)
    with counting(model.anatomy.head) as reads:
        losses = cm.token_loss(model, prompts)
    assert max(reads) == 7
    for each, loss in zip(prompts, losses, strict=True):
        inputs = plain.inputs(each)
        targets = inputs["input_ids"][0, 1:]
        close(loss, -plain.logits(inputs).log_softmax(-1)[range(len(targets)), targets])


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (cm.Prompt("z" + " Yes" * 9000, chat=False), "Too long"),
        (cm.Prompt("z" + " Yes" * 9000, picture(0)), "Too long"),
        (cm.Prompt("z has no cue", picture(0)), "no span 'cue'"),
    ],
)
def test_a_bad_prompt_in_a_later_window_is_refused_before_any_work(last, message, monkeypatch):
    model = shared("smolvlm")
    monkeypatch.setattr(jobs, "_WINDOW_ROWS", 2)
    with FlopCounterMode(display=False) as work, pytest.raises(cm.CredmechError, match=message):
        cm.sweep(model, [*ragged(model, 1), last], YES_NO, steering(model, "cue"))
    assert work.get_total_flops() == 0


def test_results_keep_their_order_across_windows(monkeypatch):
    model, plain = shared("smolvlm"), reference.tiny("smolvlm")
    monkeypatch.setattr(jobs, "_WINDOW_ROWS", 2)
    prompts = [*ragged(model), *ragged(model)[::-1], *ragged(model, 7)]
    close(cm.score(model, prompts, YES_NO), [plain.margin(p, "Yes", "No") for p in prompts])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_batched_gradients_over_several_chunks_of_logits_equal_autograds(mode, monkeypatch):
    model, plain = shared("llama"), reference.tiny("llama")
    monkeypatch.setattr(Budget, "logit_bytes", 2 * 4 * model.anatomy.config.vocab_size)
    donors, recipients = ([" the" * n + word for n in range(1, 6)] for word in (" Yes", " No"))
    readout = cm.LogProb(" No the Yes")
    with mode(), taking(model, "batch"):
        found = cm.patch(model, donors, recipients, readout, layers=1, method="gradient")
    answer = plain.ids(readout.answer)
    for pair, (donor, recipient) in enumerate(zip(donors, recipients, strict=True)):
        theirs, ours = (plain.activations(p, "resid_post", 1)[-1] for p in (donor, recipient))
        step, ids = torch.zeros((), requires_grad=True), plain.inputs(recipient)["input_ids"]
        with plain._hook("resid_post", 1, adding(step * (theirs - ours), ids.shape[1] - 1)):
            logits = plain.hf(torch.cat([ids, torch.tensor([answer[:-1]])], 1)).logits[0]
        score = logits[-len(answer) :].log_softmax(-1)[range(len(answer)), answer].sum()
        close(found.patched[pair, 0] - found.recipient[pair], torch.autograd.grad(score, step)[0])


def test_autocast_rounds_neither_a_readout_nor_an_edit():
    model, answers = shared("llama"), (" Paris the No the Yes", " Parma the Yes the No")
    site, d = "blocks.1.hook_resid_post", direction(model, 1)
    with torch.autocast("cpu", torch.bfloat16):
        found = cm.measure(model, TEXTS, cm.LogitDiff(*answers), reuse=False)["score"]
        a, b = (cm.score(model, TEXTS, cm.LogProb(answer), reuse=False) for answer in answers)
        left = cm.cache(model, TEXTS, site, edits=cm.ablate(d), reuse=False)[site]
    close(torch.tensor(found), a - b)
    assert (left @ d.unit).abs().max() < 1e-4
