"""A shortcut makes no tensor far larger than the plain path's, and attention comes in pieces."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import credmech as cm
from tests import reference
from tests.reference import adding
from tests.support import close, direction, shared, taking

YES_NO = cm.LogitDiff("Yes", "No")
LONG = " Yes the No the" * 500


class Allocations(TorchDispatchMode):
    """The bytes of the largest tensor that an operator makes, and of all together."""

    largest = total = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        made = function(*args, **(kwargs or {}))
        if isinstance(made, torch.Tensor) and not any(
            r.alias_info for r in function._schema.returns
        ):
            self.largest, self.total = max(self.largest, made.nbytes), self.total + made.nbytes
        return made


def allocations(call):
    with Allocations() as seen:
        call()
    return seen


@pytest.mark.parametrize("start", [5, 1000, 1800])
def test_steering_from_any_token_of_a_long_prompt(start):
    model, plain = shared("llama"), reference.tiny("llama")
    d = direction(model, 1)
    conditions = {0: [], **{n: cm.steer(d, 3.0, slice(n, None)) for n in (start, start + 5)}}
    alone = allocations(lambda: cm.score(model, LONG, YES_NO, reuse=False))
    with Allocations() as seen, taking(model, "layers", *["prefix"] * (start == 1800)):
        scores = cm.sweep(model, LONG, YES_NO, conditions)
    assert seen.largest <= 4 * alone.largest
    hooks = [("resid_post", 1, adding(3 * d.unit, slice(start, None)))]
    close(scores[start][0], plain.margin(LONG, "Yes", "No", hooks))


def test_long_prompts_of_unequal_length_get_no_dense_mask_in_a_reply():
    model, prompts = shared("llama"), [LONG, LONG[:-40]]
    prompts[1] = " No" + prompts[1]
    alone = allocations(lambda: cm.score(model, LONG, YES_NO, reuse=False))
    together = allocations(lambda: cm.generate(model, prompts, max_new_tokens=2))
    assert together.largest <= 4 * alone.largest


def test_an_attention_edit_of_every_query_works_on_small_pieces():
    model, edit = shared("llama"), cm.scale_attention(2.0, "all", 0, layers=1)
    assert allocations(lambda: cm.score(model, LONG, YES_NO, edit)).largest <= 2**22


def test_attention_conditions_take_work_in_proportion_to_their_number():
    model = shared("llama")

    def sweep(count):
        conditions = {n: cm.scale_attention(n + 1, "last", 3, layers=3) for n in range(count)}
        return lambda: cm.sweep(model, LONG[:1500], YES_NO, conditions)

    sweep(10)()
    assert allocations(sweep(400)).total <= 10 * allocations(sweep(40)).total
