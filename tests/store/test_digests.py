"""Saved work, samples and noise rest on these digests. A change to one needs a migration."""

import dataclasses
import enum

import pandas as pd
import torch

import credmech as cm
from credmech.edits.ops import Add, Op
from credmech.engine import Decoding, LensRow, PlacedEdit, Row, Tap
from credmech.engine.replay import rows_digest
from credmech.model.text.encoded import Encoded
from credmech.readouts.reductions import LogProbs
from credmech.store.digests import digest
from credmech.store.keys import Key

SITE = cm.Site("resid_post", 1)
DIRECTION = cm.Direction(SITE.name, torch.tensor([1.0, 0, 0, 0]))
# As credmech adad899 gives them.
PINNED = {
    "929634c84609": cm.Prompt("Is it?", system="Be brief.", spans={"it": "it"}),
    "607bf6412204": cm.LogitDiff("Yes", "No"),
    "1ce033abb8d1": cm.KL(),
    "93c1dcc98ce9": DIRECTION,
    "281bb11c27c3": cm.steer(DIRECTION, 2.0, at=cm.End("it")),
    "bb5ed1f0bca5": cm.zero("z", heads=[1], layers=[0]),
    "6e760c9ac9a1": cm.block_attention("last", cm.Region((0, 0, 8, 8))),
    "59259d0f95f0": pd.DataFrame({"a": [1, 2], "b": ["x", "y"]}),
}
PROMPT = Encoded("a label", (5, 6, 7), {}, visual={"pixel_values": torch.zeros(2, 2)})
STEP = PlacedEdit(SITE, range(3), Add(DIRECTION.unit, 2.0))
ROW = Row(PROMPT, (8,), [STEP], [Tap(SITE, [2])], [2, 3], LogProbs(torch.tensor([[8], [9]])))


def test_digests_stay_as_they_are_whatever_classes_are_called(monkeypatch):
    named = [cm.Prompt, cm.LogitDiff, cm.KL, cm.Direction, cm.Edit, cm.Site, cm.End, cm.Region]
    kinds = {kind: kind.__name__ for kind in [*named, *Op.__subclasses__(), Row, Tap, LogProbs]}
    try:
        for kind in kinds:
            monkeypatch.setattr(kind, "__module__", "elsewhere")
            kind.__name__ = "Renamed"
        assert [digest(value)[:12] for value in PINNED.values()] == list(PINNED)
        assert rows_digest([ROW])[:12] == "af29ffda00fc"
    finally:
        for kind, name in kinds.items():
            kind.__name__ = name


def test_a_users_record_or_enum_counts_by_its_content():
    first, second = (dataclasses.make_dataclass(name, ["x"]) for name in "AB")
    assert digest(first(1)) == digest(second(1)) != digest(second(2))
    first, second = (enum.Enum(name, ["RED", "BLUE"]) for name in "AB")
    assert digest(first.RED) == digest(second.RED) != digest(second.BLUE)


def test_all_that_reaches_the_engine_is_in_a_rows_digest():
    replace = dataclasses.replace
    steps = [
        replace(STEP, site=cm.Site("resid_post", 2)),
        replace(STEP, positions=range(2)),
        replace(STEP, keys=[0]),
        replace(STEP, op=Add(DIRECTION.unit, 2.0000001)),
        replace(STEP, op=Add(DIRECTION.unit.roll(1), 2.0)),
    ]
    changes = [
        {},
        {"prompt": replace(PROMPT, ids=(5, 67))},
        {"prompt": replace(PROMPT, visual={"pixel_values": torch.eye(2)})},
        {"prompt": replace(PROMPT, per_token={"token_type_ids": torch.ones(3)})},
        {"reply": (9,)},
        {"taps": [Tap(SITE, [2], pooled=True)]},
        {"reads": [3]},
        {"reduce": LogProbs(torch.tensor([[8], [10]]))},
        *({"decoding": Decoding(4, frozenset([stop]))} for stop in (1, 2)),
        *({"edits": [step]} for step in steps),
    ]
    assert len({rows_digest([replace(ROW, **change)]) for change in changes}) == len(changes)
    assert rows_digest([LensRow(**vars(ROW))]) != rows_digest([ROW])
    assert rows_digest([replace(ROW, prompt=replace(PROMPT, label="other"))]) == rows_digest([ROW])


def test_a_subclass_of_an_operation_is_code_and_no_data():
    class Twice(Add):
        def flat(self, rows, ranks):
            return 2 * super().flat(rows, ranks)

    step = dataclasses.replace(STEP, op=Twice(DIRECTION.unit, 2.0))
    assert rows_digest([dataclasses.replace(ROW, edits=[step])]) is None


def test_a_key_ignores_which_model_a_direction_came_from():
    directions = [
        cm.Direction("blocks.0.hook_resid_post", torch.ones(4), origin)
        for origin in (None, cm.Origin("a"), cm.Origin("b", {"weight": (1.0,)}))
    ]
    keys = [Key.of(direction) for direction in directions]
    assert keys[0] == keys[1] == keys[2]
