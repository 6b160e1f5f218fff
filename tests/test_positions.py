"""Regions and lists of positions as values, and values drawn over an image."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import credmech as cm
from credmech.overlays import overlay
from credmech.positions import Tokens, as_at, is_single
from credmech.store.digests import digest

PROMPT = Tokens("a prompt", tuple(range(10)), {"cue": [3, 4, 5]})
MASK = np.arange(12).reshape(3, 4) % 5 == 0


@pytest.mark.parametrize(
    ("at", "expected"),
    [
        (["last", "cue", 4, 0], [0, 3, 4, 5, 9]),
        ((cm.End("cue"), [slice(2), "generated"]), [0, 1, 5, 10, 11]),
        (range(3, 0, -1), [1, 2, 3]),
        (np.array([-1, 2, 9]), [2, 9]),
        (torch.tensor([7, 1]), [1, 7]),
        (torch.tensor(7), [7]),
    ],
)
def test_a_list_of_positions_is_their_union(at, expected):
    assert PROMPT.positions(at, reply=2) == PROMPT.positions(as_at(at), reply=2) == expected


def test_freezing_copies_a_list_and_leaves_other_positions_alone():
    given = [1, ["cue", np.int64(2)]]
    held = as_at(given)
    given[1].clear()
    assert repr(held) == "(1, 'cue', 2)"
    for at in ["each", 3, slice(1, None), cm.End("cue"), cm.Region(image=0)]:
        assert as_at(at) == at
    assert is_single(torch.tensor(3))
    assert not is_single(np.array([3, 4]))


@pytest.mark.parametrize(
    ("at", "message"),
    [
        ([], "empty list"),
        (["last", "each"], "cannot be part"),
        (np.array([True, False]), "not True or False"),
        (MASK, r"Region\(mask"),
        ([1.5], "not 1.5"),
        (None, "a list of them"),
        (slice(0.5, 3), "whole number"),
        (cm.End("all"), "End takes"),
        ([0, 10], "outside the 10 tokens"),
    ],
)
def test_what_is_no_position_is_refused(at, message):
    with pytest.raises(cm.CredmechError, match=message):
        PROMPT.positions(at)


def test_regions_are_equal_by_content():
    masks = [MASK, torch.tensor(MASK), MASK * 255, Image.fromarray(MASK), np.asfortranarray(MASK)]
    masks += [Image.fromarray(MASK).convert("RGB")]
    boxes = [(0, 1, 2, 3.5), [0.0, 1, 2, 3.5], torch.tensor([0, 1, 2, 3.5])]
    for equal in ([cm.Region(mask=mask) for mask in masks], [cm.Region(box) for box in boxes]):
        equal += [copy.deepcopy(equal[0]), pickle.loads(pickle.dumps(equal[0]))]
        assert [len(set(map(key, equal))) for key in (copy.copy, repr, digest)] == [1, 1, 1]
    others = [cm.Region(mask=mask) for mask in (MASK, ~MASK, MASK.reshape(4, 3))]
    others += [cm.Region(mask=MASK, image=1), cm.Region(image=1), cm.Region(boxes[0], image=1)]
    assert [len(set(map(key, others))) for key in (copy.copy, repr, digest)] == [6, 6, 6]
    assert repr(others[-1]) == "Region((0, 1, 2, 3.5), image=1)"


def test_a_region_holds_its_own_copy_of_a_mask():
    given = MASK.copy()
    region = cm.Region(mask=given)
    given[:] = False
    assert np.array_equal(region.mask, MASK)
    with pytest.raises(ValueError, match="read-only"):
        region.mask[0, 0] = False


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs a box"),
        ({"box": (0, 0, 1, 1), "mask": MASK}, "not both"),
        ({"box": (5, 0, 2, 9)}, "is empty"),
        ({"box": (0, 0, 1, float("nan"))}, "finite number"),
        ({"box": MASK}, "as mask="),
        ({"mask": MASK[None]}, r"\[height, width\]"),
        ({"mask": MASK & False}, "no true pixel"),
        ({"mask": np.array([[0.1, 0.9]])}, "several values"),
        ({"image": -1}, "at least 0"),
    ],
)
def test_what_is_no_region_is_refused(arguments, message):
    with pytest.raises(cm.CredmechError, match=message):
        cm.Region(**arguments)


PAGE = Image.new("RGB", (60, 20))
# Two tiles of three, the thumbnail, and a separator.
BOXES = [(0, 0, 20, 20), (20, 0, 40, 20), (0, 0, 60, 20), [float("nan")] * 4]


def test_a_score_is_that_of_the_finest_box_and_amounts_add_as_densities():
    (scores,) = overlay(PAGE, BOXES, [1, 2, 6, 9]).data
    assert (scores.x, scores.y, np.ravel(scores.z).tolist()) == (
        (0, 20, 40, 60),
        (0, 20),
        [1, 2, 6],
    )
    (amounts,) = overlay(PAGE, BOXES, [1, 2, 6, 9], combine="sum").data
    assert np.ravel(amounts.z).tolist() == [3, 4, 2]


def test_words_stay_text_and_are_written_where_they_fit():
    words = ["<b>$x", "long" * 20, "under", "\n"]
    cells, written = overlay(PAGE, BOXES, [1, -2, 6, 9], text=words).data
    assert written.text == ("&lt;b&gt;&#36;x",)
    assert list(cells.hovertext[0]) == ["&lt;b&gt;&#36;x: ", f"{words[1]}: ", "under: "]
    assert (cells.zmin, cells.zmax) == (-6, 6)


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ([1, 2, 3], {}, "one value for each box"),
        ([np.nan, np.nan, np.nan, 1], {}, "nothing to draw"),
        ([1, 2, 3, 4], {"text": "abcd"}, "a word for each"),
        ([1, 2, 3, 4], {"combine": "mean"}, "finest"),
    ],
)
def test_an_overlay_refuses_values_that_do_not_fit(values, options, message):
    with pytest.raises(cm.CredmechError, match=message):
        overlay(PAGE, BOXES, values, **options)


@pytest.mark.slow
def test_a_region_can_be_the_first_thing_that_a_program_uses():
    subprocess.run([sys.executable, "-c", "import credmech as cm; cm.Region(image=0)"], check=True)
