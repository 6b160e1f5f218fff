"""Which shortcuts were found exact on a model, and at which lengths."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from credmech.engine.rows import Outcome
from credmech.model.core import Model

SHORTCUTS = ("layers", "gaps", "prefix", "batch", "kv_cache", "image")
"""In the order in which they are given up when a check fails."""

_SPREAD = {torch.bfloat16: 0.06, torch.float16: 0.01}


def shortcut_of(tag: str) -> str:
    """The shortcut that a tag such as `batch:left` is a case of."""
    return tag.partition(":")[0]


@dataclass
class Verdicts:
    """A range of lengths runs from one power of two to the next.

    `exact` holds the longest row that was checked for each tag and range, and a longer one is
    checked again. `refused` holds why a shortcut is off in a range. `used` counts rows.
    """

    setup: Hashable
    exact: dict[tuple[str, int], int] = field(default_factory=dict)
    refused: dict[tuple[str, int], str] = field(default_factory=dict)
    used: Counter[str] = field(default_factory=Counter)

    def allowed(self, shortcuts: Iterable[str], lengths: Iterable[int]) -> set[str]:
        """Those shortcuts that were not refused at any of these lengths."""
        ranges = {length.bit_length() for length in lengths}
        return {s for s in shortcuts if not any((s, each) in self.refused for each in ranges)}

    def knows(self, tag: str, outcome: Outcome) -> bool:
        """Whether a tag needs no check on a row like this one."""
        length = _length(tag, outcome)
        return self.exact.get((tag, length.bit_length()), 0) >= length

    def accept(self, outcome: Outcome) -> None:
        """Note that a row matched the plain path."""
        for tag in outcome.tags:
            length = _length(tag, outcome)
            key = (tag, length.bit_length())
            self.exact[key] = max(self.exact.get(key, 0), length)

    def refuse(self, shortcut: str, lengths: Iterable[int], why: str) -> None:
        """Switch a shortcut off at these lengths."""
        self.refused |= {(shortcut, length.bit_length()): why for length in lengths}


def _length(tag: str, outcome: Outcome) -> int:
    """`image` changes nothing once the features are in the stream, so only their number counts."""
    return outcome.image_length if tag == "image" else outcome.length


_known: WeakKeyDictionary[Model, Verdicts] = WeakKeyDictionary()


def verdicts_of(model: Model) -> Verdicts:
    """What is known of a model. It is forgotten when the precision, kernels or modules change."""
    setup = (
        model.dtype,
        model.device,
        model.anatomy.config._attn_implementation,
        torch.backends.cuda.matmul.fp32_precision,
        torch.is_autocast_enabled(model.device.type),
        hash(tuple((id(m), id(vars(m).get("forward"))) for m in model.hf.modules())),
    )
    if model not in _known or _known[model].setup != setup:
        _known[model] = Verdicts(setup)
    return _known[model]


def difference(fast: Outcome, plain: Outcome, dtype: torch.dtype) -> float:
    """How far two paths lie apart, in units of what rounding in `dtype` explains."""
    pairs: Sequence[tuple[Tensor, Tensor]] = list(zip(fast.taps, plain.taps, strict=True))
    if fast.sample is not None and plain.sample is not None:
        ruled_out = plain.sample.isneginf() & fast.sample.isneginf()
        pairs = [
            *pairs,
            (fast.sample.masked_fill(ruled_out, 0), plain.sample.masked_fill(ruled_out, 0)),
        ]
    worst = [torch.zeros(())]
    for a, b in pairs:
        a, b = a.flatten(1), b.flatten(1)
        if dtype in _SPREAD:
            # Low precision moves single values far, so compare root mean squares. A shift of all
            # logits together changes no probability.
            ratio = (a - b).std(-1, correction=0) / (
                _SPREAD[dtype] * b.std(-1, correction=0) + 1e-6
            )
        else:
            ratio = (a - b).abs().amax(-1) / (5e-5 * b.abs().amax(-1) + 1e-6)
        worst.append(ratio.max())
    return float(torch.stack(worst).max().nan_to_num(torch.inf))
