"""Keep a model's activations at chosen sites and positions."""

import os
from collections.abc import Iterable
from typing import Any, Literal

import pandas as pd
import torch
from torch import Tensor

from credmech.activations.collecting import collect
from credmech.activations.streaming import Sites, iter_cache
from credmech.activations.values import (
    Activations,
    add_scores,
    common_bos,
    keep_share,
    require_same_shape,
    stacked,
)
from credmech.arguments import Indices
from credmech.edits import Edit
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.text.special_tokens import token_info
from credmech.positions import At, frozen, is_single
from credmech.prompts import Prompts, as_prompts
from credmech.prompts.labels import index_of, labels_of
from credmech.readouts import Readout, require_fit


def cache(
    model: Model,
    prompts: Prompts,
    site: Sites = "resid_post",
    at: At = "last",
    *,
    layers: Indices = None,
    pool: Literal["mean"] | None = None,
    edits: Edit | Iterable[Edit] = (),
    readout: Readout | None = None,
    store: str | os.PathLike[str] | None = None,
    reuse: bool = True,
    batch_size: int | None = None,
) -> Any:
    """Activations by site, as fp32 CPU tensors. The model stops after the last site asked for.

    A value is `[prompt, d]` for one position or with `pool="mean"`, and otherwise a list of
    `[position, d]`. At `z`, `d` is `[head, d_head]`. At `pattern` it is `[head, key]`, so prompts
    of different lengths give a list. A DataFrame's other columns are `.labels`.

    Args:
        site: A kind such as `"resid_post"`, a full name, or a list of them.
        layers: The layers for a kind of site; all by default.
        readout: Also score the prompts, in the same pass. `.labels` then has `score` and `mass`.
        store: A folder to fill instead of memory. The activation store is returned; its labels
            are not written to the folder.
    """
    if pool not in (None, "mean"):
        raise CredmechError(f'pool is "mean" or None, not {pool!r}.')
    given, labels, at = as_prompts(prompts), labels_of(prompts), frozen(at)
    frame = prompts if isinstance(prompts, pd.DataFrame) else None
    options: dict[str, Any] = {"edits": edits, "reuse": reuse, "batch_size": batch_size}
    if store is not None:
        if readout is not None:
            raise CredmechError("A store keeps no scores: give readout= or store=, not both.")
        filled = collect(model, given, site, out=store, at=at, layers=layers, pool=pool, **options)
        filled.labels, filled.frame_index = labels, index_of(prompts)
        return filled
    found: dict[str, Any] = {}
    first: dict[str, Tensor] = {}
    one_row = pool is not None or is_single(at)
    scored, bos = torch.zeros(len(given), 2), set()
    tokens: list[Any] = [None] * len(given)
    if readout is not None:
        require_fit(readout, prompts)
    for item in iter_cache(model, given, site, at, layers=layers, readout=readout, **options):
        bos.add(item.bos)
        tokens[item.index] = torch.tensor([item.positions, item.token_ids])
        if item.scored is not None:
            scored[item.index] = item.scored
        for name, value in item.values.items():
            if name not in found:
                found[name] = [None] * len(given)
            found[name][item.index] = _mean(value).float() if one_row else value
            keep_share(first, name, item.index, len(given), item.first_token(name))
    if one_row:
        found = {name: stacked(values) for name, values in found.items()}
    acts = Activations(
        found, model.origin, model.n_layers, first, labels=frame,
        n_vision_layers=model.n_vision_layers, bos=common_bos(bos),
        token_info=token_info(model.encoder, at), tokens=None if one_row else tokens,
    )  # fmt: skip
    acts.frame_index = index_of(prompts)
    if readout is not None:
        add_scores(acts, scored)
    return acts


def mean_activations(
    model: Model, prompts: Prompts, site: Sites = "resid_post", at: At = "last", **options: Any
) -> Activations:
    """The mean activation at each site, as `[1, d]`, in memory that does not grow with the prompts.

    Each prompt counts once, with its mean over `at`. The other arguments are those of `cache`.
    """
    sums: dict[str, Tensor] = {}
    first: dict[str, Any] = {}
    count = 0
    for item in iter_cache(model, prompts, site, at, **options):
        count += 1
        for name, value in item.values.items():
            mean = _mean(value)
            require_same_shape(sums.get(name, mean), mean)
            sums[name] = sums.get(name, 0) + mean
            if (share := item.first_token(name)) is not None:
                first[name] = first.get(name, 0) + share
    means = {name: (total / count).float()[None] for name, total in sums.items()}
    first = {name: (total / count)[None] for name, total in first.items()}
    return Activations(
        means, model.origin, model.n_layers, first, n_vision_layers=model.n_vision_layers
    )


def _mean(rows: Tensor) -> Tensor:
    return rows.mean(0, dtype=torch.float64)
