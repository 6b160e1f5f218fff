"""Least-squares concept erasure, or LEACE (Belrose et al., 2023).

With Σ = L Lᵀ the covariance of the activations h, and U an orthonormal basis of L⁻¹ Cov(h, z),

    h ↦ h − L U Uᵀ L⁻¹ (h − mean)

is the least change after which h has no covariance with the labels z. All classes then have one
mean, so no linear classifier has a lower convex loss than a constant. That holds for any Σ; a
better estimate only makes the change smaller on new rows. The map never adds to the variance.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from credmech.activation_cache import Activations, outsize_share
from credmech.activations.store import ActivationStore
from credmech.arguments import as_list, unboxed
from credmech.edits import Edit
from credmech.edits.monitor import Gate
from credmech.edits.ops import LowRank, squeezed
from credmech.errors import CredmechError
from credmech.positions import At, at_from_json
from credmech.probes.inputs import ActivationsByName, names_by_depth
from credmech.prompts.labels import per_prompt_values
from credmech.sites import VISION, Site
from credmech.stats.samples import as_sample, group_codes, is_constant

RowNumbers = Int[np.ndarray, " row"]
Chunk = tuple[Float[Tensor, "row d"], Float[Tensor, "row k"]]

_ROWS_AT_ONCE = 2048
_ROUNDING = 1e-6
"""A correlation, or a spread relative to the mean, that fp32 rounding alone can cause."""
_FEW_CLASSES = 10


def erase(
    acts: ActivationsByName, labels: Any, *, at: At | None = None, when: Gate | None = None
) -> dict[str, Edit]:
    """At each site of `acts`, the least edit after which no linear probe can read `labels` there.

    `acts` is a cache, a dict of `[n, d]`, or an activation store, which is read in chunks. A cache
    of one position, or with `pool="mean"`, has a row for each prompt. Otherwise each token is a
    row. The guarantee is for those rows, so check it on held-out prompts.

    Args:
        labels: A value for each prompt or each row, a list of values for each prompt's tokens, or
            the name of a label. Floats are numbers, and all else is classes, integers too. An
            array `[row, k]` is k numbers, which are erased together.
        at: Where the edits act. By default, at the positions that `acts` were taken at, and
            for a dict at all.
        when: A gate for the edits.
    """
    labels, origin = per_prompt_values(acts, labels), getattr(acts, "origin", None)
    edits, with_outsize = {}, []
    for name, key in names_by_depth(acts):
        rows = _Rows.of(acts, key, site := Site.parse(name))
        kept = np.arange(rows.counts.sum())
        if _drops_outsize(acts):
            kept = np.setdiff1d(kept, _outsize_rows(acts, name, rows.counts))
        elif isinstance(acts, Activations) and torch.as_tensor(acts.first_token(key)).any():
            with_outsize.append(name)
        example = rows.read(kept[:1])[0]
        concept = _Concept.of(_labels_by_row(labels, rows.counts).iloc[kept], example.numel())
        op = _leace(*_moments(rows.chunks(kept, concept)), len(kept))
        where = _fitted_at(acts, site, len(kept) < rows.counts.sum()) if at is None else at
        shape = squeezed(example)
        edits[site.name] = Edit(site, where, (op,), origin=origin, shape=shape, when=when)
    if with_outsize:
        warnings.warn(
            f"At {with_outsize[0]}, these rows include the outsize activation of the first token, "
            "which can decide the fit and leave the concept in the other tokens. Cache with "
            "at=slice(1, None) to leave it out.",
            stacklevel=2,
        )
    return edits


def _leace(
    mean: Float[Tensor, " d"], covariance: Float[Tensor, "d d"], cross: Float[Tensor, "d k"], n: int
) -> LowRank:
    """The map above. Its rank is 0 where the activations hold nothing of the labels."""
    write = read = mean.new_zeros(0, len(mean))
    if covariance.trace().sqrt() > _ROUNDING * mean.norm():
        root = _shrunk_root(covariance, n)
        whitened = torch.linalg.solve_triangular(root, cross, upper=False)
        basis, correlations, _ = torch.linalg.svd(whitened, full_matrices=False)
        basis = basis[:, correlations > _ROUNDING]
        # Orthonormal rows in `write` keep the edit exact in fp32.
        orthonormal, triangle = torch.linalg.qr(root @ basis)
        write = orthonormal.T
        read = -triangle @ torch.linalg.solve_triangular(root, basis.T, upper=False, left=False)
    return LowRank(read.float(), (-read @ mean).float(), write.float().contiguous())


def _shrunk_root(covariance: Float[Tensor, "d d"], n: int) -> Float[Tensor, "d d"]:
    """The Cholesky factor of Bodnar et al.'s (2014) estimate, which has full rank even if n < d.

    That is (1 − s) S + s I tr(S) / d, with s = tr(S)² / (n ‖S − I tr(S) / d‖²).
    """
    trace, d = covariance.trace(), len(covariance)
    isotropic = torch.eye(d, dtype=covariance.dtype, device=covariance.device) * trace / d
    shrinkage = trace**2 / (n * (covariance - isotropic).square().sum())
    root, failed = torch.linalg.cholesky_ex(torch.lerp(covariance, isotropic, shrinkage))
    # With nearly isotropic rows s is above 1, and may overshoot to negative variances.
    return isotropic.sqrt() if failed or not shrinkage.isfinite() else root


def _moments(
    chunks: Iterable[Chunk],
) -> tuple[Float[Tensor, " d"], Float[Tensor, "d d"], Float[Tensor, "d k"]]:
    """The activations' mean, their covariance, and that with labels whose mean is 0."""
    n = 0
    for x, z in chunks:
        if not n:
            # Sums about a point near the mean lose no digits to a large mean.
            centre, d = x.mean(0), x.shape[1]
            total, squares, cross = x.new_zeros(d), x.new_zeros(d, d), x.new_zeros(d, z.shape[1])
        x, n = x - centre, n + len(x)
        total += x.sum(0)
        squares.addmm_(x.T, x)
        cross.addmm_(x.T, z)
    offset = total / n
    return centre + offset, squares.div_(n).addr_(offset, offset, alpha=-1), cross / n


@dataclass(frozen=True)
class _Concept:
    """Row i's labels are `table[index[i]]`: numbers or one-hot classes, standardised.

    So neither their unit nor a class's rarity decides what counts as rounding.
    """

    table: Float[np.ndarray, "value k"]
    index: RowNumbers

    @classmethod
    def of(cls, labels: pd.Series | pd.DataFrame, width: int) -> "_Concept":
        if labels.ndim == 2 or pd.api.types.is_float_dtype(labels):
            numbers = as_sample(labels, "labels", labels.ndim).reshape(len(labels), -1)
            numbers = numbers[:, [not is_constant(column) for column in numbers.T]]
            if not numbers.size:
                raise CredmechError("The label is the same in every row, so nothing can be erased.")
            return cls((numbers - numbers.mean(0)) / numbers.std(0), np.arange(len(numbers)))
        codes = group_codes(labels, len(labels), "labels")
        shares = np.bincount(codes) / len(codes)
        if len(shares) < 2:
            raise CredmechError("The label is the same in every row, so nothing can be erased.")
        if len(shares) > max(min(width, len(codes) / 2), _FEW_CLASSES):
            raise CredmechError(
                f"The labels have {len(shares)} classes for {len(codes)} rows of width {width}, so "
                "erasing them would leave next to nothing. If they are numbers, give floats."
            )
        return cls((np.eye(len(shares)) - shares) / np.sqrt(shares * (1 - shares)), codes)


@dataclass(frozen=True)
class _Rows:
    """One site's activations: how to read rows by number, and how many each prompt has."""

    site: Site
    read: Callable[[RowNumbers], Float[Tensor, "row *d"]]
    counts: Int[np.ndarray, " prompt"]

    @classmethod
    def of(cls, acts: ActivationsByName, key: Any, site: Site) -> "_Rows":
        if site.spec.by_key:
            raise CredmechError(f"{site.kind} has a value for each key token. Erase at z instead.")
        if isinstance(acts, ActivationStore):
            return cls(site, partial(acts.read, key), np.diff(acts.starts))
        values, n_axes = acts[key], len(site.spec.shape)
        if isinstance(values, list | tuple) and values:
            prompts = [_as_tensor(rows, site).cpu() for rows in values]
            prompts = [rows if rows.ndim > n_axes else rows[None] for rows in prompts]
            if len({rows.shape[1:] for rows in prompts}) > 1:
                raise CredmechError(f"The prompts' activations at {site} differ in width.")
            rows, counts = torch.cat(prompts), np.array([len(rows) for rows in prompts])
        elif (rows := _as_tensor(values, site)).ndim > n_axes + 1:
            rows, counts = rows.flatten(0, 1), np.full(len(rows), rows.shape[1])
        else:
            counts = np.ones(rows.shape[:1], dtype=int)
        if not 2 <= rows.ndim <= n_axes + 1 or not rows.numel():
            raise CredmechError(f"{site} has the shape {list(rows.shape)}, and needs [row, d].")
        return cls(site, lambda numbers: rows[numbers].cpu(), counts)

    def chunks(self, kept: RowNumbers, concept: _Concept) -> Iterator[Chunk]:
        """The kept rows, flat and in double precision, with their labels."""
        for start in range(0, len(kept), _ROWS_AT_ONCE):
            chunk = slice(start, start + _ROWS_AT_ONCE)
            x = self.read(kept[chunk]).flatten(1).double()
            if len(bad := kept[chunk][~x.isfinite().all(1).numpy()]):
                raise CredmechError(f"{self.site} has NaN or infinite values in row {bad[0]}.")
            yield x, torch.from_numpy(concept.table[concept.index[chunk]])


def _as_tensor(values: Any, site: Site) -> Tensor:
    try:
        return torch.as_tensor(values).detach()
    except (RuntimeError, TypeError, ValueError) as error:
        raise CredmechError(f"{site} must be numbers of the shape [row, d]: {error}") from error


def _fitted_at(acts: ActivationsByName, site: Site, dropped_first: bool) -> At:
    """The positions of the fitted rows. If those run to a prompt's end, they go on in a reply."""
    saved = (getattr(acts, "token_info", None) or {}).get("at")
    at = slice(1, None) if dropped_first else "all" if saved is None else at_from_json(saved)
    is_open = isinstance(at, slice) and at.stop is None and (at.start or 0) >= 0
    return [at, "generated"] if is_open and not site.kind.startswith(VISION) else at


def _drops_outsize(acts: ActivationsByName) -> bool:
    """As in `diff_of_means`: only where `collect` took all tokens by default."""
    return (getattr(acts, "token_info", None) or {}).get("at_is_default", False)


def _outsize_rows(acts: Any, name: str, counts: Int[np.ndarray, " prompt"]) -> RowNumbers:
    if counts.max() == 1:
        return counts[:0]
    shares = (outsize_share(name, rows, first_position=0) for rows in acts.by_prompt(name))
    return (counts.cumsum() - counts)[[share is not None for share in shares]]


def _labels_by_row(labels: Any, counts: Int[np.ndarray, " prompt"]) -> pd.Series | pd.DataFrame:
    """A Series with a label for each row, or a DataFrame with several numbers for each."""
    n_rows = counts.sum()
    if getattr(labels, "ndim", 1) == 2 and len(labels) == n_rows and labels.shape[1] > 1:
        return pd.DataFrame(as_sample(labels, "labels", ndim=2))
    listed = as_list(labels, "labels", ordered=True)
    if len(listed) not in (len(counts), n_rows):
        also = f" and {n_rows} tokens" if n_rows != len(counts) else ""
        raise CredmechError(f"There are {len(listed)} labels for {len(counts)} prompts{also}.")
    if len(listed) == len(counts) and _are_by_token(listed, counts):
        listed = [label for tokens in listed for label in as_list(tokens, "labels", ordered=True)]
    is_categorical = isinstance(getattr(labels, "dtype", None), pd.CategoricalDtype)
    values = pd.Series(list(map(unboxed, listed)), dtype=object if is_categorical else None)
    if values.isna().any():
        raise CredmechError(f"Label {values.isna().argmax()} is missing.")
    return values if len(values) == n_rows else values.repeat(counts)


def _are_by_token(labels: list[Any], counts: Int[np.ndarray, " prompt"]) -> bool:
    """Whether each prompt has a list of labels. Tuples of one other length are classes."""
    if not all(isinstance(label, list | tuple) or getattr(label, "ndim", 0) for label in labels):
        return False
    wrong = [index for index, count in enumerate(counts) if len(labels[index]) != count]
    if wrong and not (isinstance(labels[wrong[0]], tuple) and len(set(map(len, labels))) == 1):
        raise CredmechError(
            f"Prompt {wrong[0]} has {len(labels[wrong[0]])} labels for {counts[wrong[0]]} tokens."
        )
    return not wrong
