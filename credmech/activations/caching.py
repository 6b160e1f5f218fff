"""Cache a model's activations at chosen sites and positions."""

import os
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Literal

import pandas as pd
import torch
from torch import Tensor

from credmech.activation_cache import (
    Activations,
    add_scores,
    common_bos,
    record_share,
    require_same_shape,
    stacked,
)
from credmech.activations.collecting import collect
from credmech.activations.streaming import Sites, iter_cache
from credmech.arguments import Indices
from credmech.edits import Edit
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.positions import At, as_at, is_single
from credmech.prompts import Prompts, as_prompts
from credmech.prompts.labels import index_of, labels_of
from credmech.readouts import Readout, require_fit
from credmech.special_tokens import token_info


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
    prompt_list, at = as_prompts(prompts), as_at(at)
    options: dict[str, Any] = {"edits": edits, "reuse": reuse, "batch_size": batch_size}
    if store is not None:
        if readout is not None:
            raise CredmechError("A store keeps no scores: give readout= or store=, not both.")
        labels = labels_of(prompts)
        on_disk = collect(
            model, prompt_list, site, out=store, at=at, layers=layers, pool=pool, **options
        )
        on_disk.labels, on_disk.frame_index = labels, index_of(prompts)
        return on_disk
    n_prompts, one_row = len(prompt_list), pool is not None or is_single(at)
    values: dict[str, Any] = defaultdict(lambda: [None] * n_prompts)
    first_tokens: dict[str, Tensor] = {}
    scores, bos_flags = torch.zeros(n_prompts, 2), set()
    tokens: list[Any] = [None] * n_prompts
    require_fit(readout, prompts)
    for cached in iter_cache(
        model, prompt_list, site, at, layers=layers, readout=readout, **options
    ):
        bos_flags.add(cached.bos)
        tokens[cached.index] = torch.tensor([cached.positions, cached.token_ids])
        if cached.scored is not None:
            scores[cached.index] = cached.scored
        for name, rows in cached.values.items():
            if one_row:
                values[name][cached.index] = rows[0] if len(rows) == 1 else _mean(rows).float()
            else:
                values[name][cached.index] = rows
            record_share(first_tokens, name, cached.index, n_prompts, cached.first_token(name))
    if one_row:
        values = {name: stacked(rows) for name, rows in values.items()}
    acts = Activations(
        values, model.origin, model.n_layers, first_tokens,
        labels=prompts if isinstance(prompts, pd.DataFrame) else None,
        n_vision_layers=model.n_vision_layers, bos=common_bos(bos_flags),
        token_info=token_info(model.prompt_encoder, at), tokens=None if one_row else tokens,
    )  # fmt: skip
    acts.frame_index = index_of(prompts)
    if readout is not None:
        add_scores(acts, scores)
    return acts


def mean_activations(
    model: Model,
    prompts: Prompts,
    site: Sites = "resid_post",
    at: At = "last",
    *,
    layers: Indices = None,
    edits: Edit | Iterable[Edit] = (),
    reuse: bool = True,
    batch_size: int | None = None,
) -> Activations:
    """The mean activation at each site, as `[1, d]`, in memory that does not grow with the prompts.

    Each prompt counts once, with its mean over `at`. The other arguments are those of `cache`.
    """
    sums: dict[str, Tensor] = {}
    first_tokens: dict[str, Any] = {}
    count = 0
    for cached in iter_cache(
        model, prompts, site, at, layers=layers, edits=edits, reuse=reuse, batch_size=batch_size
    ):
        count += 1
        for name, rows in cached.values.items():
            mean = _mean(rows)
            require_same_shape(sums.get(name, mean), mean)
            sums[name] = sums.get(name, 0) + mean
            if (share := cached.first_token(name)) is not None:
                first_tokens[name] = first_tokens.get(name, 0) + share
    means = {name: (total / count).float()[None] for name, total in sums.items()}
    first_tokens = {name: (total / count)[None] for name, total in first_tokens.items()}
    return Activations(
        means, model.origin, model.n_layers, first_tokens, n_vision_layers=model.n_vision_layers
    )


def _mean(rows: Tensor) -> Tensor:
    return rows.mean(0, dtype=torch.float64)
