"""What the statistics return: an interval, a band along a curve, and a test's result."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from jaxtyping import Float

from credmech.arguments import as_real


@dataclass(frozen=True)
class Interval:
    """An estimate with its confidence interval. `f"{interval:+.2f}"` prints all three numbers.

    Where the data give no interval, the bounds are NaN and `reason` says why; the estimate is
    NaN too if it means nothing. Such an interval rules nothing out: it `holds` every value, and
    is neither `above`, `below` nor `within` anything.
    """

    estimate: float
    low: float
    high: float
    reason: str | None = None

    @classmethod
    def undefined(cls, reason: str, estimate: float = math.nan) -> Self:
        """Make an interval without bounds."""
        return cls(float(estimate), math.nan, math.nan, reason)

    @property
    def defined(self) -> bool:
        """Whether there are bounds."""
        return not (math.isnan(self.low) or math.isnan(self.high))

    def holds(self, value: float) -> bool:
        """Say whether the data fail to rule out `value`."""
        return not (self.above(value) or self.below(value))

    def above(self, value: float) -> bool:
        """Say whether the whole interval lies above `value`."""
        return bool(self.low > _threshold(value, "value"))

    def below(self, value: float) -> bool:
        """Say whether the whole interval lies below `value`."""
        return bool(self.high < _threshold(value, "value"))

    def within(self, low: float, high: float) -> bool:
        """Say whether the whole interval lies between `low` and `high`."""
        low, high = _threshold(low, "low"), _threshold(high, "high")
        return bool(low <= self.low and self.high <= high)

    def lesser(self, other: "Interval") -> "Interval":
        """The interval of the smaller of two quantities: above 0 only if both are."""
        estimate = min(self.estimate, other.estimate)
        if reason := self.reason or other.reason:
            return Interval.undefined(reason, estimate)
        return Interval(estimate, min(self.low, other.low), min(self.high, other.high))

    def __abs__(self) -> "Interval":
        if not self.defined:
            return Interval.undefined(self.reason or "", abs(self.estimate))
        low, high = sorted([abs(self.low), abs(self.high)])
        return Interval(abs(self.estimate), 0.0 if self.holds(0) else low, high)

    def __format__(self, spec: str) -> str:
        spec = spec or "z.2f"
        why = f": {self.reason}" if self.reason else ""
        if math.isnan(self.estimate):
            return f"undefined{why}"
        if not self.defined:
            return f"{self.estimate:{spec}} (no interval{why})"
        return f"{self.estimate:{spec}} [{_bound(self.low, spec)}, {_bound(self.high, spec)}]"

    def __str__(self) -> str:
        return format(self)


@dataclass(frozen=True)
class Band:
    """An interval at each point of a curve, as `band[3]`. Coverage is pointwise, not joint."""

    intervals: tuple[Interval, ...]

    @property
    def estimate(self) -> Float[np.ndarray, " point"]:
        """The curve."""
        return np.array([interval.estimate for interval in self])

    @property
    def low(self) -> Float[np.ndarray, " point"]:
        """The lower bounds."""
        return np.array([interval.low for interval in self])

    @property
    def high(self) -> Float[np.ndarray, " point"]:
        """The upper bounds."""
        return np.array([interval.high for interval in self])

    @property
    def defined(self) -> bool:
        """Whether any point has bounds."""
        return any(interval.defined for interval in self)

    @property
    def reason(self) -> str | None:
        """Why the first point without bounds has none."""
        return next((interval.reason for interval in self if interval.reason), None)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each point, with the columns `estimate`, `low` and `high`."""
        return pd.DataFrame({"estimate": self.estimate, "low": self.low, "high": self.high})

    def __getitem__(self, point: int) -> Interval:
        return self.intervals[point]

    def __iter__(self) -> Iterator[Interval]:
        return iter(self.intervals)

    def __len__(self) -> int:
        return len(self.intervals)


@dataclass(frozen=True)
class Significance:
    """The result of a permutation test. Where there is no test, `p` is NaN with a `reason`.

    `smallest_p` is the p of the most extreme arrangement of these values: four groups against
    four cannot go below 2/70, however large the effect. `exact` says whether the `arrangements`
    are all that there are, or a random sample.
    """

    estimate: float
    p: float
    smallest_p: float
    arrangements: int
    exact: bool
    reason: str | None = None

    @classmethod
    def undefined(cls, reason: str, estimate: float = math.nan) -> Self:
        """Make the result of a test that could not be made."""
        return cls(float(estimate), math.nan, math.nan, 0, False, reason)

    @property
    def defined(self) -> bool:
        """Whether there is a p."""
        return not math.isnan(self.p)

    def __format__(self, spec: str) -> str:
        if not self.defined:
            return f"undefined: {self.reason}"
        return (
            f"{self.estimate:{spec or 'z.2f'}} ({'exact ' if self.exact else ''}p = {self.p:.2g}; "
            f"smallest possible {self.smallest_p:.2g})"
        )

    def __str__(self) -> str:
        return format(self)


def _bound(value: float, spec: str) -> str:
    """A bound that rounds to 0 gets no sign, which could suggest that the interval excludes 0."""
    text = format(value, spec)
    return text.lstrip("+-") if set(text) <= set("+-0.%") else text


def _threshold(value: float, name: str) -> float:
    """Parse a number to compare with. Unlike `as_real`, this allows infinity and NaN."""
    return value if isinstance(value, float) else as_real(value, name)
