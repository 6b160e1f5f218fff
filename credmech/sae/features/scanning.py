"""Find each feature's strongest prompts and a random sample of the others, in one pass.

An example is a feature in one prompt. Its peak is the activation of largest magnitude there.
Memory grows with the features and the examples that are kept, not with the rows.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Int

from credmech.activations.shuffling import prompt_of
from credmech.sae.coder import Coder
from credmech.sae.rows import SiteRows
from credmech.sae.tokens import EncodedRows, RowFilter
from credmech.store.runs.progress import progress

BEFORE, AFTER = 16, 6
"""How many tokens are shown on each side of an example's peak."""
SAMPLED = 40
QUANTILES = (0.85, 0.7, 0.5, 0.3, 0.15)
_MIN_FIRINGS_TO_PRUNE = 100_000

# A `pair` is prompt × len(features) + the feature's index in `features`.
_FIRING = np.dtype([("pair", "i8"), ("row", "i8"), ("activation", "f4")])
Places = Int[np.ndarray, " n"]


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
    rows: SiteRows,
    row_filter: RowFilter,
    features: list[int],
    n: int,
    has_patches: Callable[[int], bool],
) -> Scan:
    """Keep firings near each example's peak, or all of them in a prompt that `has_patches`."""
    reservoir = _Reservoir(len(features), n)
    n_rows, n_prompts = np.zeros((2, len(features)), dtype=np.int64)
    columns = None if features == list(range(coder.d_sae)) else features
    for firings in _firings_by_prompts(row_filter.encode(coder, features=columns), rows):
        firings = firings[_argsort(firings["pair"])]
        firsts = np.flatnonzero(np.diff(firings["pair"], prepend=-1))
        example = np.repeat(np.arange(len(firsts)), np.diff(firsts, append=len(firings)))
        magnitudes = np.abs(firings["activation"])
        at_peak = np.flatnonzero(magnitudes == np.maximum.reduceat(magnitudes, firsts)[example])
        peaks = firings[at_peak[np.diff(example[at_peak], prepend=-1) > 0]]
        n_rows += np.bincount(firings["pair"] % len(features), minlength=len(features))
        n_prompts += np.bincount(peaks["pair"] % len(features), minlength=len(features))

        prompts, prompt_index = np.unique(peaks["pair"] // len(features), return_inverse=True)
        keeps_all = np.array([has_patches(prompt) for prompt in prompts.tolist()])[prompt_index]
        offsets, admitted = firings["row"] - peaks["row"][example], reservoir.admits(peaks)
        is_shown = keeps_all[example] | ((offsets >= -BEFORE) & (offsets <= AFTER))
        reservoir.add(peaks[admitted], firings[admitted[example] & is_shown])

    def table(entries: np.ndarray) -> pd.DataFrame:
        prompts, indices = np.divmod(entries["pair"], len(features))
        columns = {"feature": np.array(features)[indices], "activation": entries["activation"]}
        return pd.DataFrame(columns | {"prompt": prompts, "row": entries["row"]})

    n_counted = row_filter.n_counted
    top, weaker, quantiles, firings = reservoir.finish()
    highest = np.zeros(len(features))
    np.maximum.at(highest, top["pair"] % len(features), np.abs(top["activation"]))
    shares = {"fires": n_rows / n_counted, "prompts": n_prompts / len(rows.groups)}
    summary = pd.DataFrame({"feature": features, **shares, "max": highest})
    return Scan(
        n_counted, summary, table(top), table(weaker).assign(quantile=quantiles), table(firings)
    )


def _firings_by_prompts(encoded: Iterator[EncodedRows], rows: SiteRows) -> Iterator[np.ndarray]:
    """The nonzero activations of a few whole prompts at a time, in the order of their rows."""
    carried: list[np.ndarray] = []
    with progress("examples", int(rows.starts[-1]), "rows") as bar:
        for numbers, _, features in encoded:
            acts = features.tocoo()
            row, column = acts.row, acts.col
            firings = np.empty(len(row), _FIRING)
            firings["pair"] = prompt_of(rows.starts, numbers)[row] * acts.shape[1] + column
            firings["row"], firings["activation"] = numbers[row], acts.data
            # A prompt that the chunk cuts is carried into the next.
            cut = rows.starts[prompt_of(rows.starts, numbers[-1:] + 1)[0]]
            if cut > numbers[0]:
                complete = np.concatenate([*carried, firings[firings["row"] < cut]])
                carried = []
                if len(complete):
                    yield complete
            carried.append(firings[firings["row"] >= cut])
            bar.advance(len(numbers))


class _Reservoir:
    """Each feature's `n` highest peaks, and a sample: those with the lowest random keys.

    Peaks and firings are held in the order of their pairs, in which they come.
    """

    def __init__(self, n_features: int, n: int) -> None:
        self.n_features, self.n = n_features, n
        self.peaks, self.firings = [np.empty(0, _FIRING)], [np.empty(0, _FIRING)]
        self.peak_to_beat, self.key_to_beat = np.zeros(n_features), np.full(n_features, np.inf)
        self.n_unpruned = 0

    def admits(self, peaks: np.ndarray) -> np.ndarray:
        features = peaks["pair"] % self.n_features
        is_strong = np.abs(peaks["activation"]) > self.peak_to_beat[features]
        return is_strong | (self._random_keys(peaks) < self.key_to_beat[features])

    def add(self, peaks: np.ndarray, firings: np.ndarray) -> None:
        self.peaks.append(peaks)
        self.firings.append(firings)
        self.n_unpruned += len(firings)
        if self.n_unpruned > max(len(self.firings[0]) // 2, _MIN_FIRINGS_TO_PRUNE):
            self._prune()

    def finish(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The top peaks, the weaker ones with their quantiles, and the firings of both."""
        top, sample = self._prune()
        peaks, is_shown = self.peaks[0], np.zeros(len(self.peaks[0]), dtype=bool)
        is_shown[top] = True
        order, ranks = self._ranked(peaks[sample], _by_strength(peaks[sample]))
        sample = sample[order]
        sizes = np.bincount(features := peaks["pair"][sample] % self.n_features)[features]
        is_chosen = (ranks == ((1 - np.array(QUANTILES))[:, None] * sizes).astype(int)).any(0)
        is_chosen &= (sizes >= len(QUANTILES)) & ~is_shown[sample]
        weaker, quantiles = sample[is_chosen], (1 - (ranks + 0.5) / sizes)[is_chosen]
        is_shown[weaker] = True
        return peaks[top], peaks[weaker], quantiles, _of_examples(self.firings[0], is_shown)

    def _prune(self) -> tuple[Places, Places]:
        """Keep only the top peaks and the sample. Return where they are, the top ones ranked."""
        peaks, firings = np.concatenate(self.peaks), np.concatenate(self.firings)
        order, ranks = self._ranked(peaks, _by_strength(peaks))
        top, last = order[ranks < self.n], peaks[order[ranks == self.n - 1]]
        self.peak_to_beat[last["pair"] % self.n_features] = np.abs(last["activation"])
        order, ranks = self._ranked(peaks, self._random_keys(peaks).view(np.int64))
        sample, last = np.sort(order[ranks < SAMPLED]), peaks[order[ranks == SAMPLED - 1]]
        self.key_to_beat[last["pair"] % self.n_features] = self._random_keys(last)
        is_kept = np.zeros(len(peaks), dtype=bool)
        is_kept[top] = is_kept[sample] = True
        self.peaks, self.firings = [peaks[is_kept]], [_of_examples(firings, is_kept)]
        self.n_unpruned, places = 0, is_kept.cumsum() - 1
        return places[top], places[sample]

    def _ranked(self, peaks: np.ndarray, key: Int[np.ndarray, " n"]) -> tuple[Places, Places]:
        """The peaks' order by feature, `key` and prompt, and each one's rank in its feature."""
        order = _argsort(key)
        features = (peaks["pair"] % self.n_features)[order]
        sizes = np.bincount(features)
        ranks = np.arange(len(order)) - np.repeat(sizes.cumsum() - sizes, sizes)
        return order[_argsort(features)], ranks

    def _random_keys(self, peaks: np.ndarray) -> np.ndarray:
        """A hash of the row, so that a feature's sample does not depend on the other features."""
        return pd.util.hash_array(np.ascontiguousarray(peaks["row"])).astype(np.float64)


def _by_strength(peaks: np.ndarray) -> Int[np.ndarray, " n"]:
    """Keys that put the highest peak first. Positive floats are ordered as their bits are."""
    return -np.abs(peaks["activation"]).view(np.int32)


def _of_examples(firings: np.ndarray, is_kept: np.ndarray) -> np.ndarray:
    """The firings of some examples. Each example has a run of them, with its peak at least."""
    return firings[is_kept[(np.diff(firings["pair"], prepend=-1) > 0).cumsum() - 1]]


def _argsort(keys: Int[np.ndarray, " n"]) -> Places:
    """A stable order. Torch has a radix sort for integers, which is faster than numpy's."""
    return torch.from_numpy(keys.copy()).argsort(stable=True).numpy()
