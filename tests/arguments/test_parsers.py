"""What each kind of argument means."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest
import torch

from credmech import CredmechError
from credmech.arguments import (
    as_flag,
    as_index,
    as_index_array,
    as_indices,
    as_layers,
    as_real,
    as_reals,
    as_seed,
    as_whole,
)

TWOS = [2, 2.0, np.int8(2), np.float32(2), np.array(2), torch.tensor(2), torch.tensor([2.0])]
NO_NUMBERS = ["2", True, np.True_, torch.tensor(True), None, [2], math.nan, math.inf, 10**400]


def test_a_number_is_the_same_from_any_library():
    for two in TWOS:
        parsed = as_whole(two, "n"), as_seed(two), as_index(two, "n", 3), as_real(two, "x")
        assert repr(parsed) == "(2, 2, 2, 2.0)"


@pytest.mark.parametrize("parse", [as_whole, as_real, as_seed])
def test_what_is_no_number_is_refused_by_name(parse):
    for value in [*NO_NUMBERS, np.arange(2)]:
        with pytest.raises(CredmechError, match="^size must be"):
            parse(value, "size")


def test_bounds_are_kept_and_stated():
    assert (as_whole(1, "n", 1, 3), as_real(1, "p", 0, 1), as_index(-1, "n", 3)) == (1, 1, 2)
    with pytest.raises(CredmechError, match="whole number from 1 to 3, not 4"):
        as_whole(4, "n", 1, 3)
    with pytest.raises(CredmechError, match="whole number of at least 1, not 1.7"):
        as_whole(1.7, "n", 1)
    with pytest.raises(CredmechError, match="above 0 and below 1, not 1"):
        as_real(1, "level", 0, 1, exclusive=True)


def test_indices_keep_their_order_in_any_container():
    given = [
        (3, 1),
        [-1, 1.0, 3],
        range(3, 0, -2),
        slice(None, None, -2),
        iter([3, 1]),
        {3: "a", 1: "b"}.keys(),
        np.array([3, 1], np.uint8),
        torch.tensor([-1, 1]),
        list(torch.tensor([3, 1])),
        pd.Series([3, 1], index=[1, 0]),
    ]
    assert [as_indices(values, "layers", 4) for values in given] == [[3, 1]] * len(given)
    assert as_indices({8, 1}, "layers") == [1, 8]
    assert as_indices("all", "layers", 3) == [0, 1, 2]
    assert as_index_array([1, 1, -1], "rows", 3).tolist() == [1, 1, 2]
    assert [as_layers(layers) for layers in (None, "all", -1)] == [None, "all", (-1,)]


@pytest.mark.parametrize("container", [list, np.array, torch.tensor, pd.Series])
def test_a_mask_is_not_the_indices_0_and_1(container):
    with pytest.raises(CredmechError, match=r"features takes indices.*flatnonzero"):
        as_indices(container([False, True, True]), "features", 3)


def test_other_lists_of_indices_are_refused_by_name():
    endless = [range(10**30), itertools.count()]
    for values in ["12", [1.7], [], [[1, 2]], [4], [-5], {1: 2}, None, slice(9, None), *endless]:
        with pytest.raises(CredmechError, match="^layers "):
            as_indices(values, "layers", 4)
    with pytest.raises(CredmechError, match="heads has 1 more than once"):
        as_indices([1, 0, 1], "heads", repeats="refuse")
    with pytest.raises(CredmechError, match="heads has -1"):
        as_indices([-1], "heads", from_end=False)


def test_lists_of_numbers_and_flags():
    assert as_reals(5, "strengths") == [5]
    assert as_reals(torch.tensor([0.5, -1]), "strengths") == [0.5, -1]
    assert [as_flag(flag, "reuse") for flag in (np.True_, 0)] == [True, False]
    for parse, value in [(as_reals, "12"), (as_reals, []), (as_flag, "False"), (as_flag, None)]:
        with pytest.raises(CredmechError, match="given"):
            parse(value, "given")
