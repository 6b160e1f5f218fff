"""One pass over some rows, for each feature's strongest prompts and a random sample of the rest.

An example is a feature in one prompt, and is as strong as its largest activation there, of either
sign. Memory grows with the features and the examples that are kept, not with the rows.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Int
from torch import Tensor

from credmech.activations.shuffling import RowNumbers, prompt_of
from credmech.sae.coder import Coder
from credmech.sae.rows import Rows
from credmech.sae.tokens import RowFilter
from credmech.store.runs.progress import progress

BEFORE, AFTER = 16, 6
"""The tokens that are shown around an example's strongest."""
SAMPLED = 40
QUANTILES = (0.85, 0.7, 0.5, 0.3, 0.15)
_LEAST_WAITING = 100_000

# A `pair` is prompt × len(features) + the feature's place among them.
_FIRING = np.dtype([("pair", "i8"), ("row", "i8"), ("activation", "f4")])


@dataclass(frozen=True)
class Scan:
    """`top`, `weaker` and `firings` have `feature`, `activation`, `prompt` and `row`.

    `weaker` also has the `quantile` in the sample. `firings` are the examples' active rows.
    `features` has `feature`, the shares of the rows and prompts on which it fires, and its `max`.
    `n_rows` were counted.
    """

    n_rows: int
    features: pd.DataFrame
    top: pd.DataFrame
    weaker: pd.DataFrame
    firings: pd.DataFrame


def scan(
    coder: Coder,
    rows: Rows,
    wanted: RowFilter,
    features: list[int],
    n: int,
    keeps_all: Callable[[int], bool],
) -> Scan:
    """`keeps_all(prompt)` says if all its firings are wanted, or only those near the strongest."""
    kept = _Kept(len(features), n)
    n_rows, n_prompts = np.zeros((2, len(features)), dtype=np.int64)
    n_counted = 0

    def encode(numbers: RowNumbers, x: Tensor) -> Tensor:
        nonlocal n_counted
        counted, acts = wanted.counts(numbers, x), coder.encode(x)
        n_counted += int(counted.sum())
        acts[~counted.to(acts.device)] = 0
        return acts

    columns = slice(None) if features == list(range(coder.d_sae)) else features
    for firings in _whole_prompts(encode, rows, columns):
        firings = firings[np.argsort(firings["pair"], kind="stable")]
        firsts = np.flatnonzero(np.diff(firings["pair"], prepend=-1))
        owner = np.repeat(np.arange(len(firsts)), np.diff(firsts, append=len(firings)))
        sizes = np.abs(firings["activation"])
        at_peak = np.flatnonzero(sizes == np.maximum.reduceat(sizes, firsts)[owner])
        peaks = firings[at_peak[np.diff(owner[at_peak], prepend=-1) > 0]]
        n_rows += np.bincount(firings["pair"] % len(features), minlength=len(features))
        n_prompts += np.bincount(peaks["pair"] % len(features), minlength=len(features))

        prompts, which = np.unique(peaks["pair"] // len(features), return_inverse=True)
        is_whole = np.array([keeps_all(prompt) for prompt in prompts.tolist()])[which]
        offsets, admitted = firings["row"] - peaks["row"][owner], kept.admits(peaks)
        is_shown = is_whole[owner] | ((offsets >= -BEFORE) & (offsets <= AFTER))
        kept.add(peaks[admitted], firings[admitted[owner] & is_shown])

    def table(found: np.ndarray) -> pd.DataFrame:
        prompts, places = np.divmod(found["pair"], len(features))
        columns = {"feature": np.array(features)[places], "activation": found["activation"]}
        return pd.DataFrame(columns | {"prompt": prompts, "row": found["row"]})

    wanted.require_any(n_counted)
    top, weaker, quantiles, firings = kept.finish()
    highest = np.zeros(len(features))
    np.maximum.at(highest, top["pair"] % len(features), np.abs(top["activation"]))
    shares = {"fires": n_rows / n_counted, "prompts": n_prompts / len(rows.groups)}
    summary = pd.DataFrame({"feature": features, **shares, "max": highest})
    return Scan(
        n_counted, summary, table(top), table(weaker).assign(quantile=quantiles), table(firings)
    )


def _whole_prompts(
    encode: Callable[[RowNumbers, Tensor], Tensor], rows: Rows, columns: slice | list[int]
) -> Iterator[np.ndarray]:
    """The firings of a few prompts at a time, by row."""
    begun: list[np.ndarray] = []
    with progress("examples", int(rows.starts[-1]), "rows") as shown:
        for numbers, values in rows.chunks():
            acts = encode(numbers, values)[:, columns].cpu().numpy()
            row, place = np.divmod(np.flatnonzero(acts != 0), acts.shape[1])
            found = np.empty(len(row), _FIRING)
            found["pair"] = prompt_of(rows.starts, numbers)[row] * acts.shape[1] + place
            found["row"], found["activation"] = numbers[row], acts[row, place]
            # A prompt that the chunk cuts is carried into the next.
            cut = rows.starts[prompt_of(rows.starts, numbers[-1:] + 1)[0]]
            if cut > numbers[0]:
                whole, begun = np.concatenate([*begun, found[found["row"] < cut]]), []
                if len(whole):
                    yield whole
            begun.append(found[found["row"] >= cut])
            shown.advance(len(numbers))


class _Kept:
    """Each feature's `n` highest peaks, and those with the lowest of some fixed random numbers."""

    def __init__(self, n_features: int, n: int) -> None:
        self.n_features, self.n = n_features, n
        self.peaks, self.firings = [np.empty(0, _FIRING)], [np.empty(0, _FIRING)]
        self.least_peak, self.most_lot = np.zeros(n_features), np.full(n_features, np.inf)
        self.waiting = 0

    def admits(self, peaks: np.ndarray) -> np.ndarray:
        places = peaks["pair"] % self.n_features
        is_strong = np.abs(peaks["activation"]) > self.least_peak[places]
        return is_strong | (self._lots(peaks) < self.most_lot[places])

    def add(self, peaks: np.ndarray, firings: np.ndarray) -> None:
        self.peaks.append(peaks)
        self.firings.append(firings)
        self.waiting += len(firings)
        if self.waiting > max(len(self.firings[0]) // 2, _LEAST_WAITING):
            self._prune()

    def finish(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The top peaks, the weaker ones with their quantiles, and the firings of both."""
        top, sample = self._prune()
        sample, ranks = self._ranked(sample, -np.abs(sample["activation"]))
        sizes = np.bincount(places := sample["pair"] % self.n_features)[places]
        is_chosen = (ranks == ((1 - np.array(QUANTILES))[:, None] * sizes).astype(int)).any(0)
        is_chosen &= (sizes >= len(QUANTILES)) & ~np.isin(sample["pair"], top["pair"])
        weaker, quantiles = sample[is_chosen], (1 - (ranks + 0.5) / sizes)[is_chosen]
        is_shown = np.isin(self.firings[0]["pair"], np.concatenate([top["pair"], weaker["pair"]]))
        return top, weaker, quantiles, self.firings[0][is_shown]

    def _prune(self) -> tuple[np.ndarray, np.ndarray]:
        """Drop all but the top and the sample, and give those."""
        peaks, firings = np.concatenate(self.peaks), np.concatenate(self.firings)
        ordered, ranks = self._ranked(peaks, -np.abs(peaks["activation"]))
        top, last = ordered[ranks < self.n], ordered[ranks == self.n - 1]
        self.least_peak[last["pair"] % self.n_features] = np.abs(last["activation"])
        ordered, ranks = self._ranked(peaks, self._lots(peaks))
        sample, last = ordered[ranks < SAMPLED], ordered[ranks == SAMPLED - 1]
        self.most_lot[last["pair"] % self.n_features] = self._lots(last)
        wanted = np.concatenate([top["pair"], sample["pair"]])
        self.peaks = [peaks[np.isin(peaks["pair"], wanted)]]
        self.firings, self.waiting = [firings[np.isin(firings["pair"], wanted)]], 0
        return top, sample

    def _ranked(
        self, peaks: np.ndarray, by: np.ndarray
    ) -> tuple[np.ndarray, Int[np.ndarray, " n"]]:
        """By feature and then `by`, with each one's rank in its feature. Ties go by prompt."""
        order = np.lexsort((peaks["pair"], by, places := peaks["pair"] % self.n_features))
        return peaks[order], np.arange(len(order)) - np.searchsorted(places[order], places[order])

    def _lots(self, peaks: np.ndarray) -> np.ndarray:
        """By the row, so that a feature's sample does not depend on which others were asked for."""
        return pd.util.hash_array(np.ascontiguousarray(peaks["row"])).astype(np.float64)
