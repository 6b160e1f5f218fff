"""Which shortcuts were found exact on a model, and at which lengths."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from credmech.engine.shortcuts import Shortcut, Use
from credmech.model.core import Model
from credmech.model.survey import setup_of

_SETUPS = 16
"""How many states of one model are remembered, such as an adapter on and off."""


@dataclass
class Checked:
    """The checks so far, by range of lengths. A range lies between two powers of two.

    `exact` holds the longest row that was compared for each use and range, and a longer one is
    checked again. So is a row above the highest `risk` that was compared for its use.
    `refused` holds why a shortcut is off in a range. `used` counts rows.
    """

    exact: dict[tuple[Shortcut, str, int], int] = field(default_factory=dict)
    risk: dict[tuple[Shortcut, str], int] = field(default_factory=dict)
    refused: dict[tuple[Shortcut, int], str] = field(default_factory=dict)
    used: Counter[Shortcut] = field(default_factory=Counter)

    def knows(self, use: Use, length: int) -> bool:
        """Whether a use needs no check on a row of this length."""
        longest = self.exact.get((*use.kind, length.bit_length()), 0)
        return longest >= length and self.risk[use.kind] >= use.risk

    def accept(self, use: Use, length: int) -> None:
        """Note that a row matched the plain path."""
        key = (*use.kind, length.bit_length())
        self.exact[key] = max(length, self.exact.get(key, 0))
        self.risk[use.kind] = max(use.risk, self.risk.get(use.kind, use.risk))

    def refuse(self, shortcut: Shortcut, lengths: Iterable[int], why: str) -> None:
        """Switch a shortcut off at these lengths."""
        self.refused |= {(shortcut, length.bit_length()): why for length in lengths}

    def off(self, shortest: int, longest: int) -> set[Shortcut]:
        """The shortcuts that were refused for some length between these."""
        ranges = range(shortest.bit_length(), longest.bit_length() + 1)
        return {shortcut for shortcut, bit_length in self.refused if bit_length in ranges}


_known: WeakKeyDictionary[Model, dict[Hashable, Checked]] = WeakKeyDictionary()


def checked_on(model: Model) -> Checked:
    """What is known of a model with its present modules, adapters, config and precision."""
    by_setup, setup = _known.setdefault(model, {}), setup_of(model.anatomy)
    if setup not in by_setup and len(by_setup) >= _SETUPS:
        by_setup.clear()
    return by_setup.setdefault(setup, Checked())
