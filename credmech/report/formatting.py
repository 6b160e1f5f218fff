"""How values are written in a report's tables and sentences."""

import numbers
import re
from collections.abc import Iterable
from typing import Any

from credmech.stats import Interval, Significance


def is_number(value: Any) -> bool:
    """Whether a value is a number, an interval or a test's result. A bool is none of these."""
    return isinstance(value, numbers.Real | Interval | Significance) and not isinstance(value, bool)


def format_number(value: Any, spec: str = "") -> str:
    """`format`, but what rounds to zero is never "-0.00". By default, floats get two decimals."""
    if not spec and isinstance(value, float) and 0 < abs(value) < 0.01:
        spec = ".2g"  # A small number, such as a p, must not be rounded to 0.00.
    elif not spec and isinstance(value, float | Interval | Significance):
        spec = ".2f"
    return format(value, re.sub(r"^([-+ ]?)(?=,?(\.\d+)?[efg%]$)", r"\1z", spec))


def listed(names: Iterable[object], last_joint: str = "and") -> str:
    """Names joined as in a sentence: "a, b and c"."""
    *first, last = map(str, names)
    return f"{', '.join(first)} {last_joint} {last}" if first else last
