"""Linear layers run equal tokens once, and replies grow their KV cache in place."""

import numpy as np
import pytest
import torch

import credmech as cm
from credmech.edits.ops import Add
from credmech.engine import PlacedEdit, Row
from credmech.engine.plan import distinct
from credmech.engine.verify.checked import checked_on
from credmech.model.text.encoded import Encoded
from tests import reference
from tests.reference import adding
from tests.support import (
    NOTE,
    TEXTS,
    close,
    counting,
    direction,
    fresh,
    prompt,
    shared,
    spare_every_token,
    taking,
)
from tests.tiny import checkpoint

PUSH = Add(torch.ones(1), 1.0)


@pytest.fixture(autouse=True)
def always(monkeypatch):
    spare_every_token(monkeypatch)


def equal_tokens(*rows):
    """For each of three blocks, how many of two rows' six tokens count as equal."""
    first, second = (distinct.fingerprints(row, 3, 0, 6, 6) for row in rows)
    return (first == second).sum(1).tolist()


def row(*edits, ids=(1, 2, 3, 4, 5, 6)):
    return Row(Encoded("a prompt", ids, {}), edits=edits)


def push(kind, layer, *positions, op=PUSH):
    return PlacedEdit(cm.Site(kind, layer), positions, op)


def test_tokens_are_equal_before_the_first_other_id_and_under_or_before_the_first_other_edit():
    other = push("z", 1, 2, op=Add(torch.ones(1), 2.0))
    assert equal_tokens(row(), row(ids=(1, 2, 4, 3, 5, 6))) == [2, 2, 2]
    assert equal_tokens(row(), row(push("z", 1, 2))) == [6, 2, 2]
    assert equal_tokens(row(), row(push("resid_post", 1, 2))) == [6, 6, 2]
    assert equal_tokens(row(push("z", 1, 2)), row(push("z", 1, 2, 4))) == [6, 4, 4]
    assert equal_tokens(row(push("z", 1, 2)), row(other)) == [6, 2, 2]
    assert equal_tokens(row(push("z", 1, 2), other), row(other, push("z", 1, 2))) == [6, 2, 2]


def test_an_edit_late_in_an_image_sets_its_earlier_tokens_apart_too():
    def pictured(key, *edits):
        prompt = Encoded("a page", (1, 9, 9, 9, 5, 6), {"image": [1, 2, 3]}, image_key=key)
        return Row(prompt, edits=edits)

    assert equal_tokens(pictured("a"), pictured("b")) == [0, 0, 0]
    assert equal_tokens(pictured("a"), pictured("a", push("resid_post", 0, 3))) == [6, 0, 0]
    assert equal_tokens(pictured("a"), pictured("a", push("resid_post", 0, 5))) == [6, 5, 5]


def steered_replies(model, plain, texts, strengths, steps):
    """Ours and those of plain transformers, by strength and prompt, under a push after block 1."""
    prompts, d = [prompt(model, text) for text in texts], direction(model, 1)
    edits = {s: cm.steer(d, s, "cue") for s in strengths}
    found = cm.replies(model, prompts, edits, max_new_tokens=steps)
    expected = [
        [
            plain.greedy(p, steps, [("resid_post", 1, adding(s * d.unit, plain.span(p, NOTE)))])
            for p in prompts
        ]
        for s in strengths
    ]
    return [[reply.token_ids for reply in found[s]] for s in strengths], expected


@pytest.mark.parametrize("name", ["olmo2", "gpt2"])
def test_replies_that_agree_and_part_are_those_of_transformers(name, monkeypatch):
    monkeypatch.setattr("credmech.engine.run.kv_cache._ROOM", 1)
    model = shared(name)
    with taking(model, "distinct", "kv_cache"):
        found, expected = steered_replies(model, reference.tiny(name), TEXTS, [0, 0.01, 30], 5)
    assert found == expected
    assert expected[0] == expected[1] != expected[2]


def test_conditions_share_the_blocks_under_their_edits_for_as_long_as_their_replies_agree():
    model = shared("llama")
    asked, d = prompt(model, TEXTS[0]), direction(model, 1)
    edits = {n: cm.steer(d, n / 1000, "cue") for n in range(1, 5)}
    under, over = (model.anatomy.blocks[n].mlp.up_proj for n in (1, 2))
    for _ in range(2):  # The first call includes the checks.
        with counting(under) as low, counting(over) as high:
            cm.replies(model, asked, edits, max_new_tokens=3)
    length, before = len(model.tokens(asked)) + 2, model.positions(asked, "cue")[0]
    assert (sum(low), sum(high)) == (length, before + 4 * (length - before))


def test_padding_and_the_starts_that_prompts_share_are_not_multiplied():
    model, plain = shared("llama"), reference.tiny("llama")
    texts = [" Yes the No", " Yes the Yes No the", " No"]
    for _ in range(2):
        with counting(model.anatomy.blocks[0].mlp.up_proj) as tokens:
            found = cm.score(model, texts, cm.LogitDiff(" Yes", " No"))
    ids = [plain.inputs(text)["input_ids"][0].tolist() for text in texts]
    assert sum(tokens) == len({tuple(own[: n + 1]) for own in ids for n in range(len(own))})
    close(found, [plain.margin(text, " Yes", " No") for text in texts])


@pytest.mark.falls_back
@pytest.mark.parametrize("fault", ["_hashed", "reply_fingerprints"])
def test_tokens_wrongly_taken_for_equal_are_caught(fault, monkeypatch):
    """One fault overlooks which edit acts, and the other what a reply has said so far."""
    module = "plan.distinct" if fault == "_hashed" else "run.decode"
    monkeypatch.setattr(f"credmech.engine.{module}.{fault}", lambda _: np.zeros(1, np.uint64))
    model = fresh("llama")
    found, expected = steered_replies(model, reference.tiny("llama"), TEXTS[:1], [0, 30, -30], 4)
    assert found == expected
    assert {shortcut for shortcut, _ in checked_on(model).refused} == {"distinct"}


@pytest.mark.falls_back
@pytest.mark.parametrize("fault", ["_hashed", "reply_fingerprints"])
def test_tokens_wrongly_taken_for_equal_are_caught_in_bf16(fault, monkeypatch):
    module = "plan.distinct" if fault == "_hashed" else "run.decode"
    monkeypatch.setattr(f"credmech.engine.{module}.{fault}", lambda _: np.zeros(1, np.uint64))
    model, fp32 = fresh("llama", dtype=torch.bfloat16), reference.tiny("llama")
    hf = type(fp32.hf).from_pretrained(checkpoint("llama"), dtype=torch.bfloat16)
    plain = reference.Plain(hf, fp32.processor, "model.layers", "llama")
    found, expected = steered_replies(model, plain, TEXTS[:1], [0, 30, -30], 4)
    assert found == expected
    assert {shortcut for shortcut, _ in checked_on(model).refused} == {"distinct"}


def test_replies_that_finish_at_different_steps_leave_the_others_their_own_cache(monkeypatch):
    model, plain = shared("llama"), reference.tiny("llama")
    texts = [" Yes" * n + text for n, text in enumerate(2 * TEXTS)]
    whole = [plain.greedy(text, 6) for text in texts]
    stops = frozenset([whole[0][0], whole[2][1], whole[3][3]])
    monkeypatch.setattr("credmech.generation.stop_tokens", lambda _: stops)
    ends = [next((n for n, token in enumerate(own) if token in stops), 6) for own in whole]
    assert len(set(ends)) > 2
    found = cm.replies(model, texts, {0: []}, max_new_tokens=6)[0]
    for reply, own, end in zip(found, whole, ends, strict=True):
        assert reply.token_ids[:end] == own[:end]
        assert reply.finished == (end < 6)
