"""Plans are values, made and read with no model."""

import torch

from credmech.edits.ops import Add
from credmech.engine import Decoding, PlacedEdit, Row, Shortcut, Tap
from credmech.engine.plan.budget import Budget
from credmech.engine.plan.passes import Role
from credmech.engine.plan.planner import ModelFacts, make_plan
from credmech.engine.shortcuts import PLAIN
from credmech.model.text.encoded import Encoded
from credmech.sites import Site

ALL = frozenset(Shortcut)
FACTS = ModelFacts(n_layers=4, starts=(0, 1, 2, 3, 4))
BUDGET = Budget(rows=64, tokens=2048, bytes=2**20, overhead=0)
PROMPT = Encoded("a prompt", tuple(range(20)), {})


def edited(layer, position):
    edit = PlacedEdit(Site("resid_pre", layer), [position], Add(torch.ones(1), 1.0))
    return Row(PROMPT, edits=[edit], reads=[19])


GRID = [Row(PROMPT, reads=[19]), *(edited(n, p) for n in (1, 3) for p in (16, 18))]


def test_a_plan_prints_as_its_passes():
    assert str(make_plan(GRID, ALL, FACTS, BUDGET)).splitlines() == [
        "0. 1×16 tokens, up to blocks.3.hook_resid_post: prefix of row 0[0:16]",
        "1. 1×4 tokens, after the KV cache of 0: row 0[16:20]",
        "2. 1×6 tokens, after the KV cache of 1, from layer 1 of 1: row 1[16:20], row 2[18:20]",
        "3. 1×6 tokens, after the KV cache of 1, from layer 3 of 1: row 3[16:20], row 4[18:20]",
    ]


def test_the_same_rows_give_an_equal_plan():
    assert make_plan(GRID, ALL, FACTS, BUDGET) == make_plan(list(GRID), ALL, FACTS, BUDGET)


def test_without_shortcuts_each_row_has_a_whole_pass_in_order():
    plan = make_plan(GRID, PLAIN, FACTS, BUDGET)
    assert [str(each) for each in plan.passes] == [f"1×20 tokens: row {n}[0:20]" for n in range(5)]
    assert plan.uses() == [[set()]] * 5


def test_a_row_answers_for_the_shortcuts_of_the_passes_that_it_rests_on():
    base, packed = make_plan(GRID, ALL, FACTS, BUDGET).uses()[1:3]
    assert {use.shortcut for use in base[0]} == {"prefix"}
    assert {use.shortcut for use in packed[1]} == {"prefix", "layers", "pack", "batch"}


def test_a_pass_starts_only_where_the_model_allows():
    plan = make_plan(GRID, ALL, ModelFacts(n_layers=4, starts=(0, 2, 4)), BUDGET)
    assert {piece.row: piece.first_layer for p in plan.passes for piece in p.pieces} == {
        0: 0, 1: 0, 2: 0, 3: 2, 4: 2
    }  # fmt: skip


def test_in_16_bits_all_conditions_of_a_prompt_go_on_from_one_prefix():
    coarse = ModelFacts(n_layers=4, starts=FACTS.starts, low_precision=True)
    plan = make_plan(GRID, ALL - {Shortcut.PACK}, coarse, BUDGET)
    assert {p.begin for each in plan.passes for p in each.pieces if p.role is Role.ROW} == {16}


def test_a_pass_that_needs_no_logits_stops_at_its_last_tap():
    taps = [Tap(Site("mlp_out", 1), [19]), Tap(Site("z", 1), [19])]
    (only,) = make_plan([Row(PROMPT, taps=taps)], ALL, FACTS, BUDGET).passes
    assert only.last_site == Site("mlp_out", 1)


def test_no_pass_holds_more_rows_than_the_budget():
    rows = [edited(n, p) for n in range(4) for p in range(1, 20)]
    plan = make_plan(rows, ALL, FACTS, Budget(rows=3, tokens=2048, bytes=2**20, overhead=40))
    assert max(len(each.pieces) for each in plan.passes) == 3
    asked = [p.row for each in plan.passes for p in each.pieces if p.role is Role.ROW]
    assert sorted(asked) == list(range(len(rows)))


def test_replies_share_their_prefix():
    rows = [Row(PROMPT, edits=row.edits, reads=[19], decoding=Decoding(5)) for row in GRID]
    prefix, prompts = make_plan(rows, ALL, FACTS, BUDGET).passes
    assert {piece.role for piece in prefix.pieces} == {Role.PREFIX}
    assert (prompts.kv_from, prompts.keeps_kv, len(prompts.lanes)) == (0, True, 5)
