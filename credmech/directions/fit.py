"""Fit directions to activations, and make null directions to compare them with."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from credmech import plots
from credmech.activation_cache import Activations, per_prompt, require_unpadded, without_outsize
from credmech.activations.store import ActivationStore
from credmech.arguments import as_seed, as_whole
from credmech.edits import Direction
from credmech.errors import CredmechError
from credmech.prompts.labels import per_prompt_columns
from credmech.results import Result
from credmech.stats.samples import Labels, as_sample, group_codes
from credmech.store.origin import Origin, common_origin

BySite = Mapping[str, Any]

_LARGE_SHARE = 0.25
_MAX_NULLS = 100_000


def diff_of_means(a: BySite, b: BySite) -> dict[str, Direction]:
    """The mean of `a` minus the mean of `b`, at each of their sites.

    Each is a result of `cache` or `mean_activations`, an activation store, or a dict of `[n, d]`.
    """
    origin = _shared_origin(a, b)
    directions, shares = {}, {}
    for name in a:
        first, second = _mean(a, name), _mean(b, name)
        if first.shape != second.shape:
            raise CredmechError(
                f"At {name} the shapes are {list(first.shape)} and {list(second.shape)}."
            )
        directions[name] = Direction(name, first - second, origin)
        shares[name] = _first_tokens_share(a, b, name, first - second)
    if shares and (share := max(shares.values())) > _LARGE_SHARE:
        warnings.warn(
            f"At {max(shares, key=shares.__getitem__)}, {share:.0%} of this difference is the "
            "outsize activation of the first token, which weighs more in a shorter prompt's mean. "
            "Cache with at=slice(1, None) to leave it out.",
            stacklevel=2,
        )
    return directions


def shuffled_directions(a: BySite, b: BySite, n: int, seed: int = 0) -> dict[str, list[Direction]]:
    """`n` differences of means at each site, with the prompts' labels shuffled.

    Each side gets half of each class. An unbalanced shuffle would give one side more of a class
    by chance, and if the classes lie far apart, every null would be ± the true direction.
    """
    origin, n, seed = _shared_origin(a, b), as_whole(n, "n", 0, _MAX_NULLS), as_seed(seed)
    nulls = {}
    for name in a:
        generator = torch.Generator().manual_seed(seed)
        classes = [_prompt_means(side, name).double() for side in (a, b)]
        if min(map(len, classes)) < 2:
            raise CredmechError("Shuffling needs two prompts a side. Use `cache`, not a mean.")
        vectors = []
        for _ in range(n):
            halves = [
                rows[torch.randperm(len(rows), generator=generator)].chunk(2) for rows in classes
            ]
            vectors.append(torch.stack([x.mean(0) - y.mean(0) for x, y in halves]).mean(0))
        nulls[name] = [Direction(name, vector, origin) for vector in vectors]
    return nulls


def random_directions(like: Direction, n: int, seed: int = 0) -> list[Direction]:
    """`n` isotropic directions with the site and length of `like`."""
    generator = torch.Generator().manual_seed(as_seed(seed))
    draws = torch.randn(as_whole(n, "n", 0, _MAX_NULLS), *like.vector.shape, generator=generator)
    return [replace(like, vector=draw * (like.norm / draw.norm())) for draw in draws]


@dataclass(frozen=True, eq=False)
class Fit(Result, kind="fit"):
    """A regression's weights in activation space, and its R² on rows that it had not seen."""

    direction: Direction
    r2: float

    @property
    def table(self) -> pd.DataFrame:
        """One row: the `site`, the held-out `r2`, and the `norm` of the weights."""
        direction = self.direction
        return pd.DataFrame({"site": [direction.site], "r2": self.r2, "norm": direction.norm})

    def plot(self) -> go.Figure:
        """The held-out R², beside 0, which predicting the mean would score."""
        title = "Regression on the activations"
        return plots.dots(self.table, "site", "r2", title=title, x_title="Held-out R²")

    def _fields(self) -> dict[str, Any]:
        site, vector = self.direction.site, self.direction.vector
        origin = self.direction.origin and self.direction.origin.to_dict()
        return {"site": site, "vector": vector, "origin": origin, "r2": self.r2}

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        origin = fields["origin"] and Origin.from_dict(fields["origin"])
        return cls(Direction(fields["site"], fields["vector"], origin), fields["r2"])


def regression_directions(
    acts: BySite,
    target: ArrayLike | str,
    components: int | None = 16,
    seed: int = 0,
    *,
    groups: Labels | str | None = None,
) -> dict[str, Fit]:
    """At each site, the direction along which `target` rises.

    This is a ridge regression on the first principal components, mapped back. Its R² comes from
    five folds, with the components and the penalty fitted inside each. With `groups`, a fold holds
    out whole groups. A str names a label of `acts`.
    """
    from sklearn.decomposition import PCA
    from sklearn.linear_model import RidgeCV
    from sklearn.metrics import r2_score
    from sklearn.model_selection import GroupKFold, KFold, cross_val_predict
    from sklearn.pipeline import make_pipeline

    components = None if components is None else as_whole(components, "components", 1)
    seed = as_seed(seed) % 2**32
    target, groups = per_prompt_columns(acts, target, groups)
    y = as_sample(target, "target")
    if len(y) < 10 or not y.std():
        raise CredmechError("The target must be at least 10 finite numbers that are not all equal.")
    if groups is None:
        folds = list(KFold(5, shuffle=True, random_state=seed).split(y))
    else:
        codes = group_codes(groups, len(y))
        if (n_groups := codes.max() + 1) < 3:
            raise CredmechError(f"A held-out R² needs at least 3 groups, not {n_groups}.")
        splitter = GroupKFold(min(5, n_groups), shuffle=True, random_state=seed)
        folds = list(splitter.split(y, groups=codes))
    fewest_rows = min(len(train) for train, _ in folds)
    fits = {}
    for name in acts:
        by_token = isinstance(acts, ActivationStore) and len(y) == acts.n_rows
        rows = acts[name] if by_token else _prompt_means(acts, name)
        if len(rows) != len(y):
            raise CredmechError(f"There are {len(rows)} rows at {name} for {len(y)} targets.")
        if not rows.isfinite().all():
            raise CredmechError(f"The activations at {name} hold NaN or infinite values.")
        x = rows.detach().flatten(1).double().numpy()
        n_components = min(components or x.shape[1], x.shape[1], fewest_rows - 1)
        penalties = np.logspace(-5, 3, 17) * max(len(x) * x.var(0).sum() / n_components, 1e-12)
        pipeline = make_pipeline(PCA(n_components, random_state=seed), RidgeCV(penalties))
        held_out = cross_val_predict(pipeline, x, y, cv=folds)
        pca, ridge = pipeline.fit(x, y)
        vector = torch.from_numpy(ridge.coef_ @ pca.components_).reshape(rows.shape[1:])
        direction = Direction(name, vector, getattr(acts, "origin", None))
        fits[name] = Fit(direction, float(r2_score(y, held_out)))
    return fits


def _prompt_means(acts: BySite, name: str) -> Float[Tensor, "prompt *d"]:
    """Each prompt's mean over its positions, also where a store has a row for each of those."""
    if _skips_outsize(acts) or (isinstance(acts, ActivationStore) and acts.n_rows > acts.n_prompts):
        return torch.stack([mean.float() for mean in _stream_means(acts, name)])
    require_unpadded(acts, name)
    return per_prompt(acts[name])


def _stream_means(acts: BySite, name: str) -> Iterator[Float[Tensor, "*d"]]:
    prompts = acts.by_prompt(name) if isinstance(acts, ActivationStore) else acts[name]
    if _skips_outsize(acts):
        prompts = (without_outsize(name, rows) for rows in prompts)
    return (rows.mean(0, dtype=torch.float64) for rows in prompts)


def _skips_outsize(acts: BySite) -> bool:
    """Whether means skip a first token of outsize norm, which would bias short prompts' means."""
    if not isinstance(acts, Activations) or acts.token_info is None:
        return False
    has_positions = isinstance(acts, ActivationStore) or acts.tokens is not None
    return has_positions and acts.token_info.get("at_is_default", False)


def _mean(acts: Any, name: str) -> Float[Tensor, "*d"]:
    if _skips_outsize(acts):
        count = acts.n_prompts if isinstance(acts, ActivationStore) else len(acts[name])
        return torch.as_tensor(sum(_stream_means(acts, name))) / count
    if hasattr(acts, "mean"):
        return torch.as_tensor(acts.mean(name)).double()
    return per_prompt(acts[name]).mean(0, dtype=torch.float64)


def _first_tokens_share(a: BySite, b: BySite, name: str, difference: Tensor) -> float:
    """The share of a difference of means, along itself, that is due to the first tokens."""
    first_a, first_b = (
        x.first_token(name) if isinstance(x, Activations) and not _skips_outsize(x) else 0.0
        for x in (a, b)
    )
    share = ((first_a - first_b) * difference).sum() / difference.square().sum()
    return float(share.nan_to_num())


def _shared_origin(a: Iterable[str], b: Iterable[str]) -> Origin | None:
    if not isinstance(a, Mapping) or not isinstance(b, Mapping):
        raise CredmechError("Give two caches or stores, or dicts from site names to activations.")
    if unshared := sorted(set(a) ^ set(b)):
        raise CredmechError(f"Only one of the two sets of activations holds {unshared[0]}.")
    return common_origin(getattr(a, "origin", None), getattr(b, "origin", None))
