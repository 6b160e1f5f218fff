"""Which model an activation, a direction or an SAE came from."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from credmech.errors import CredmechError
from credmech.store.files import json_digest


@dataclass(frozen=True)
class Origin:
    """A model's name, with a few weights of each of its tensors to know it by.

    The weights decide, so a model stays the same when it is moved to another folder or loaded in
    another precision, and a fine-tuned copy saved under the old name does not.
    """

    name: str
    sketch: Mapping[str, tuple[float, ...]] = field(default_factory=dict, repr=False, hash=False)

    def matches(self, other: "Origin") -> bool:
        """Whether both are the same model: by weights where both have some, else by name."""
        if self.sketch.keys().isdisjoint(other.sketch):
            # A name without its owner, as published SAEs give it, stands for any owner's.
            name, other_name = self.name.casefold(), other.name.casefold()
            short, other_short = name.rpartition("/")[2], other_name.rpartition("/")[2]
            return name in (other_name, other_short) or other_name == short
        return self.sketch == other.sketch or not self._differing(other)

    def contrast(self, other: "Origin") -> str:
        """For an error message: how two models differ, and how to combine them anyway."""
        where = ""
        if names := self._differing(other):
            compared = len(self.sketch.keys() & other.sketch.keys())
            where = f" They differ in {len(names)} of {compared} tensors, such as {names[-1]}."
        which = f"The models are {self._label(other)} and {other._label(self)}."
        return (
            f"{which}{where} To use a direction, probe, edit or SAE on a relative, copy it with "
            "cm.rebind(value, model). To combine them anyway, drop an origin: "
            "cm.Direction(d.site, d.vector), or acts.origin = None."
        )

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON."""
        return {"name": self.name, "sketch": {k: list(v) for k, v in self.sketch.items()}}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Origin":
        """The inverse of `to_dict`."""
        return cls(data["name"], {k: tuple(v) for k, v in data["sketch"].items()})

    def __str__(self) -> str:
        return self.name

    def _differing(self, other: "Origin") -> list[str]:
        # bf16 rounds a weight by up to 2**-8 of its size. A quantised matrix's entry is shorter.
        is_close = partial(math.isclose, rel_tol=5e-3, abs_tol=1e-6)
        return [
            name
            for name, weights in self.sketch.items()
            if weights != other.sketch.get(name, weights)
            and not all(map(is_close, weights, other.sketch[name]))
        ]

    def _label(self, other: "Origin") -> str:
        if self.name != other.name:
            return self.name
        return f"{self.name} with the weights {json_digest(self.sketch)[:6]}"


def common_origin(*origins: Origin | None) -> Origin | None:
    """The one model behind several things, or an error that names two that differ."""
    known = [origin for origin in origins if origin is not None]
    for other in known[1:]:
        if not known[0].matches(other):
            raise CredmechError(f"These come from different models. {known[0].contrast(other)}")
    return known[0] if known else None
