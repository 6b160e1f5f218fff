"""For each kind of argument, the odd but ordinary ways to give it."""

import math
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch

HUGE = 10**30


class Once(tuple):
    """Stands for a generator of these items, which is made anew for each call."""


@dataclass(frozen=True)
class Kind:
    """`same` values mean what `plain` does, and `wrong` ones are refused.

    `either` has pairs of an odd value and its plain meaning: it is refused, or means that.
    `promised` has such pairs that may not be refused.
    """

    plain: object
    same: list
    wrong: list
    either: list = field(default_factory=list)
    promised: list = field(default_factory=list)


def series(values):
    """Its index runs backwards, so that looking up by label would turn it round."""
    return pd.Series(values, index=range(len(values))[::-1])


def _no_numbers(x, optional):
    wrong = [str(x), True, torch.tensor(True), math.nan, -math.inf, [x, x], np.array([x, x])]
    return wrong if optional else [*wrong, None]


def whole(n, *, optional=False, count=None, wrong=()):
    """`count` is the number of things, if it picks one of them."""
    same = [float(n), np.int64(n), torch.tensor(n), torch.tensor([n]), np.float32(n)]
    either = [] if count is None else [(n - count, n)]
    return Kind(n, same, [*_no_numbers(n, optional), n + 0.7, HUGE, *wrong], either)


def size(n, *, optional=False, wrong=()):
    """A whole number that cannot be negative."""
    return whole(n, optional=optional, wrong=[-1, *wrong])


def real(x, *, optional=False, wrong=()):
    """`x` must be exact in 16 bits."""
    same = [np.float32(x), np.array(x), torch.tensor(x).bfloat16(), torch.tensor([x]), series([x])]
    return Kind(x, same, [*_no_numbers(x, optional), 10**400, *wrong])


def flag(on):
    return Kind(on, [np.bool_(on), int(on), torch.tensor(on)], ["False", None, [on, on], 0.5])


def _containers(values):
    tensor = torch.tensor(values, dtype=torch.float64 if float in map(type, values) else None)
    return [Once(values), series(values), tensor, np.array(values, float)]


def _masks(values, count):
    mask = [index in values for index in range(count)]
    return [mask, np.array(mask), torch.tensor(mask), pd.Series(mask)]


def indices(values, count, *, repeats=False):
    """Two neighbours among `count` things. With `repeats`, a repeat or an empty list is meant."""
    first, last = values
    same = [*_containers(values), set(values), dict.fromkeys(values).keys(), range(first, last + 1)]
    wrong = [f"{first}{last}", *_masks(values, count), True, [first + 0.7], [math.nan], [values]]
    wrong += [[HUGE], range(HUGE), dict.fromkeys(values)]
    either, promised = [(slice(first, last + 1), values)], [("all", list(range(count)))]
    if repeats:
        return Kind(values, same, wrong, [*either, ([first, last - count], values)], promised)
    again = [torch.tensor(first), last - count, first]
    return Kind(values, same, [*wrong, []], [*either, (again, values)], promised)


def positions(values):
    first, last = values
    same = [*_containers(values), set(values), dict.fromkeys(values).keys(), range(first, last + 1)]
    wrong = [*_masks(values, 3), True, [first + 0.7], math.nan, [], HUGE, slice("1", None)]
    return Kind(values, same, wrong)


def numbers(values, *, ordered=False):
    """A short list of numbers. Where it is `ordered`, each place has its own meaning."""
    wrong = ["12", [str(x) for x in values], [True] * len(values), [math.nan] * len(values), None]
    same = [*_containers(values), tuple(values)]
    return Kind(values, same, [*wrong, dict.fromkeys(values), *[set(values)] * ordered])


def column(values):
    """A number or a label for each row."""
    values = np.asarray(values).tolist()
    same = [series(values), np.array(values), torch.tensor(np.array(values)), tuple(values)]
    wrong = [set(values), "1" * len(values), dict(enumerate(values)), [], [*values[1:], math.nan]]
    return Kind(values, [*same, list(same[2])], wrong, [(Once(values), values)])
