"""One site's activations as a flat matrix, read from a tensor, a cache or a store."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from credmech.activation_cache import Activations
from credmech.activations.shuffling import RowNumbers, prompt_of
from credmech.activations.store import ActivationStore
from credmech.errors import CredmechError
from credmech.prompts.labels import per_prompt_values
from credmech.sites import VISION, Site
from credmech.special_tokens import TokenInfo
from credmech.stats.samples import group_codes
from credmech.store.origin import Origin

ActivationData = Float[Tensor, "row *d"] | Sequence[Tensor] | Mapping[str, Any]
PromptMask = Bool[np.ndarray, " prompt"]

# An outlier lies over this many times the median distance from the median row. Most language
# models' first token is one: in GPT-2 it lies 60 times as far, and holds over 95% of the variance.
OUTLIER = 10.0
MAX_HELD_OUT_ROWS = 100_000
_SAMPLE_ROWS = 4096
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class Spread:
    """The mean and RMS distance from it of non-outliers, and the distance that marks outliers."""

    mean: Float[Tensor, " d"]
    radius: float
    limit: float


@dataclass(frozen=True)
class SiteRows:
    """A row for each token. Prompt `i`, in `groups[i]`, has rows `starts[i]` to `starts[i + 1]`.

    `tokens(prompts)` returns each prompt's positions and token ids. A bare tensor's ids are -1.
    """

    read_stored: Callable[[RowNumbers], Float[Tensor, "row d"]]
    starts: Int[np.ndarray, " prompt_plus_1"]
    groups: Int[np.ndarray, " prompt"]
    width: int
    site: str | None
    origin: Origin | None
    bos: bool | None
    fingerprint: Callable[[], str]
    token_info: TokenInfo | None
    tokens: Callable[[list[int]], list[Int[np.ndarray, "2 row"]]]

    @property
    def all_prompts(self) -> PromptMask:
        """A mask that selects every prompt."""
        return np.ones(len(self.groups), dtype=bool)

    def read(self, rows: RowNumbers) -> Float[Tensor, "row d"]:
        """The rows with these numbers, in float32."""
        return self.read_stored(rows).float()

    def count(self, prompts: PromptMask) -> int:
        """How many rows those prompts have."""
        return int(np.diff(self.starts)[prompts].sum())

    def chunks(
        self, prompts: PromptMask | None = None
    ) -> Iterator[tuple[RowNumbers, Float[Tensor, "n d"]]]:
        """Row numbers and rows of those prompts, or of all, in order and a few at a time."""
        total, stride = int(self.starts[-1]), 64 * _ROWS_AT_ONCE
        for start in range(0, total, stride):
            rows = np.arange(start, min(start + stride, total))
            rows = rows if prompts is None else rows[prompts[prompt_of(self.starts, rows)]]
            for at in range(0, len(rows), _ROWS_AT_ONCE):
                yield rows[at : at + _ROWS_AT_ONCE], self.read(rows[at : at + _ROWS_AT_ONCE])

    def held_out(self, share: float) -> PromptMask:
        """Set aside about that share of the groups. The choice is the same for every seed."""
        return hold_out(self.groups, int(self.starts[-1]), share)

    def sample(self, prompts: PromptMask, size: int = _SAMPLE_ROWS) -> RowNumbers:
        """The numbers of up to `size` rows, drawn evenly from those prompts."""
        ends = np.where(prompts, np.diff(self.starts), 0).cumsum()
        drawn = np.random.default_rng(0).choice(ends[-1], min(size, ends[-1]), replace=False)
        drawn.sort()
        prompt_of_row = np.searchsorted(ends, drawn, side="right")
        return self.starts[prompt_of_row + 1] - (ends[prompt_of_row] - drawn)

    def spread(self, prompts: PromptMask, select: Callable[..., Tensor] | None = None) -> Spread:
        """Estimate the prompts' `Spread` from a sample, robustly to outliers.

        `select(numbers, rows)` filters the sample, unless that leaves too few distinct rows.
        """
        numbers = self.sample(prompts)
        sample = self.read(numbers)
        if select and len((selected := sample[select(numbers, sample)])[:, 0].unique()) > 2:
            sample = selected
        median = sample.median(0).values
        distance = (sample - median).norm(dim=1)
        # Repeated rows say nothing about the spread, nor do those that differ only by rounding.
        distinct = distance[distance > 1e-6 * median.norm()].unique()
        if not len(distinct):
            raise CredmechError(f"The rows at {self.site or 'this site'} are all the same.")
        limit = OUTLIER * float(distinct.median())
        ordinary = sample[distance <= limit]
        mean = ordinary.mean(0, dtype=torch.float64).float()
        return Spread(mean, float((ordinary - mean).norm(dim=1).square().mean().sqrt()), limit)


def hold_out(groups: Int[np.ndarray, " prompt"], n_rows: int, share: float) -> PromptMask:
    """Choose about `share` of the groups, and at most about `MAX_HELD_OUT_ROWS` of `n_rows`."""
    names, codes = np.unique(groups, return_inverse=True)
    if share and len(names) < 2:
        raise CredmechError(
            "All rows come from one prompt, image or group, so none can be held out. "
            "Give more data, or held_out=0."
        )
    count = round(len(names) * min(share, MAX_HELD_OUT_ROWS / n_rows))
    count = min(max(count, 2 if len(names) >= 4 else 1), len(names) - 1) if share else 0
    # By first appearance, so that the split does not depend on what the groups are called.
    order = np.unique(codes, return_index=True)[1].argsort()
    return np.isin(codes, np.random.default_rng(0).permutation(order)[:count])


def as_rows(
    x: ActivationData, site: str | None = None, groups: ArrayLike | None = None
) -> SiteRows:
    """Take `[row, d]`, a `[position, d]` for each prompt, or one site of a cache or a store."""
    site = None if site is None else Site.parse(site).name
    if isinstance(x, Mapping):
        if site is None and len(x) != 1:
            raise CredmechError(f"Say with site= which of these to use: {', '.join(x)}.")
        site = site or next(iter(x))
        if site not in list(x):
            raise CredmechError(f"There is nothing at {site}; these hold {', '.join(x)}.")
    if site and Site.parse(site).spec.by_key:
        raise CredmechError(f"{site} varies in width with its prompt, so no SAE can read it.")
    if isinstance(x, ActivationStore):
        store, name = x, str(site)

        def read(rows: RowNumbers) -> Tensor:
            return store.read_stored(name, rows).flatten(1)

        starts, codes, fingerprint = x.starts, x.groups, lambda: store.fingerprint
    else:
        values, lengths = _flatten(_unpadded(x, str(site)) if isinstance(x, Mapping) else x, site)

        def read(rows: RowNumbers) -> Tensor:
            return values.index_select(0, torch.from_numpy(rows).to(values.device)).float().cpu()

        def fingerprint() -> str:
            digest = hashlib.sha256(lengths.tobytes())
            for part in values.split(_ROWS_AT_ONCE):
                digest.update(part.float().cpu().numpy().tobytes())
            return digest.hexdigest()

        starts, codes = np.concatenate([[0], lengths.cumsum()]), np.arange(len(lengths))
        if isinstance(x, Activations) and groups is None:
            codes = _duplicate_groups(x, values.split(lengths.tolist()))
    if groups is not None:
        codes = group_codes(per_prompt_values(x, groups), len(starts) - 1)
    width = read(np.zeros(1, dtype=np.int64)).shape[1]
    origin, bos = getattr(x, "origin", None), getattr(x, "bos", None)
    info, tokens = getattr(x, "token_info", None), partial(_tokens, x, site, starts)
    return SiteRows(read, starts, codes, width, site, origin, bos, fingerprint, info, tokens)


def _unpadded(acts: Mapping[str, Any], site: str) -> Any:
    """A site's values, without the padding that `run_with_cache` keeps."""
    values, tokens = acts[site], getattr(acts, "tokens", None)
    if not tokens or isinstance(values, list) or site.startswith(VISION):
        return values
    return [rows[positions >= 0] for rows, (positions, _) in zip(values, tokens, strict=True)]


def _duplicate_groups(cache: Activations, prompts: Sequence[Tensor]) -> Int[np.ndarray, " prompt"]:
    """Give identical prompts one group, so that none is held out while its copy is trained on.

    Whole texts are compared by their tokens, since another batch may round their rows differently.
    """
    contents, info = list(prompts), cache.token_info
    if cache.tokens and info and info["at"] == "all" and not cache.n_vision_layers:
        contents = list(cache.tokens)
    keys = [
        hashlib.sha256(content.float().cpu().numpy().tobytes()).digest() for content in contents
    ]
    firsts: dict[bytes, int] = {}
    return np.array([firsts.setdefault(key, number) for number, key in enumerate(keys)])


def _tokens(
    x: ActivationData, site: str | None, starts: RowNumbers, prompts: list[int]
) -> list[np.ndarray]:
    spans = [np.arange(starts[prompt], starts[prompt + 1]) for prompt in prompts]
    if isinstance(x, ActivationStore) and prompts:
        table = x.provenance(np.concatenate(spans))[["position", "token_id"]].to_numpy().T
        return np.split(table, np.cumsum([len(span) for span in spans[:-1]], dtype=int), axis=1)
    # A cache's tokens are those of its last site, which an image's sites need not share.
    if (cached := getattr(x, "tokens", None)) and not str(site).startswith(VISION):
        return [cached[n][:, cached[n][0] >= 0].numpy() for n in prompts]
    return [np.stack([span - span[:1], np.full_like(span, -1)]) for span in spans]


def _flatten(x: Any, site: str | None) -> tuple[Tensor, Int[np.ndarray, " prompt"]]:
    axes = len(Site.parse(site).spec.shape) if site else 1
    if isinstance(x, list | tuple) and x:
        values = torch.cat([torch.as_tensor(part).detach() for part in x])
        lengths = np.array([len(part) for part in x])
    elif isinstance(x, Tensor | np.ndarray) and x.ndim == axes + 2:
        values = torch.as_tensor(x).detach().flatten(0, 1)
        lengths = np.full(len(x), x.shape[1])
    elif isinstance(x, Tensor | np.ndarray) and x.ndim:
        values, lengths = torch.as_tensor(x).detach(), np.ones(len(x), dtype=np.int64)
    else:
        raise CredmechError(
            f"Give activations as a tensor, a cache or a store from open_store, not {x!r:.80}."
        )
    if not 2 <= values.ndim <= axes + 1 or not values.numel():
        raise CredmechError(f"Activations must be [row, d], not of shape {list(values.shape)}.")
    values = values.flatten(1)
    for number, part in enumerate(values.split(_ROWS_AT_ONCE)):
        if len(bad := (~part.isfinite().all(1)).nonzero()):
            row = number * _ROWS_AT_ONCE + int(bad[0])
            raise CredmechError(f"Row {row} of the activations holds NaN or infinite values.")
    return values, lengths
