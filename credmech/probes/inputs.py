"""What a probe reads: activations by site or by any name, and their order in tables and figures."""

import re
from collections.abc import Iterator, Mapping
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float
from tqdm.auto import tqdm

from credmech import plots
from credmech.activation_cache import require_unpadded
from credmech.errors import CredmechError

ActivationsByName = Mapping[Any, Any]


class _Stage(IntEnum):
    """The parts of a model, in the order of a forward pass."""

    ENCODER = 0
    PROJECTED = 1
    EMBED = 2
    DECODER = 3
    NO_SITE = 4


class _Location(NamedTuple):
    part: _Stage
    layer: int | None = None
    kind: str = ""


_BEFORE_BLOCKS = {
    "vision.hook_projected": _Location(_Stage.PROJECTED),
    "hook_embed": _Location(_Stage.EMBED),
}
_STEP_NAMES = {
    _Stage.ENCODER: "vision {}",
    _Stage.PROJECTED: "projected",
    _Stage.EMBED: "embed",
    _Stage.DECODER: "{}",
}


def load_sites(
    acts: ActivationsByName, n_rows: int
) -> Iterator[tuple[str, Float[np.ndarray, "row d"]]]:
    """Yield each name and its activations."""
    for name, key in names_by_depth(acts):
        yield name, as_matrix(name, acts[key], n_rows)


def names_by_depth(acts: ActivationsByName) -> Iterator[tuple[str, Any]]:
    """Yield each key as text and as it is: sites by depth, then other names as given."""
    if not isinstance(acts, Mapping) or not acts:
        raise CredmechError(
            "acts must map site names, or any others, to [row, d] activations: what cache gives, "
            'or a dict such as {"features": tensor}.'
        )
    keys = {str(key): key for key in acts}
    if len(keys) < len(acts):
        raise CredmechError(f"Two keys of acts are the same as text: {list(acts)!r:.200}.")
    for name in tqdm(sorted(keys, key=_sort_key), desc="probing", disable=None, leave=False):
        require_unpadded(acts, name)
        yield name, keys[name]


def with_layers(table: pd.DataFrame) -> pd.DataFrame:
    """Insert `layer` after the first column, `site`. It is missing for a site in no block."""
    layers = {name: _locate(name).layer for name in table["site"].unique()}
    dtype = "Int64" if None in layers.values() else "int64"
    table.insert(1, "layer", table["site"].map(layers).astype(dtype))
    return table


def plot_by_site(table: pd.DataFrame, title: str, quantity: str, reference: float) -> go.Figure:
    """Draw each `measure`'s `value`, from `low` to `high`, at each `site`.

    Sites lie along the model's depth, with a curve for each kind. Other names get a dot each.
    """
    places = [_locate(name) for name in table["site"]]
    parts, kinds = {place.part for place in places}, {place.kind for place in places} - {""}
    if _Stage.NO_SITE in parts:
        color = "measure" if table["measure"].nunique() > 1 else None
        return plots.dots(
            table, "site", "value", color, "low", "high", title, quantity, None, reference
        )
    curves = table["measure"].tolist()
    if len(kinds) > 1:
        names = [place.kind or _STEP_NAMES[place.part] for place in places]
        curves = [": ".join(filter(None, both)) for both in zip(names, curves, strict=True)]
    if parts in ({_Stage.DECODER}, {_Stage.ENCODER}):
        steps: list[Any] = [place.layer for place in places]
    else:
        steps = [_STEP_NAMES[place.part].format(place.layer) for place in places]
    x_title = "Layer of the image encoder" if parts == {_Stage.ENCODER} else "Layer"
    table, color = table.assign(step=steps, curve=curves), "curve" if any(curves) else None
    return plots.curves(
        table, "step", "value", color, "low", "high", title, x_title, quantity, reference
    )


def _locate(name: str) -> _Location:
    if match := re.fullmatch(r"(vision\.)?blocks\.(\d+)\.(.+)", name):
        part = _Stage.ENCODER if match[1] else _Stage.DECODER
        return _Location(part, int(match[2]), match[3].replace("hook_", ""))
    return _BEFORE_BLOCKS.get(name, _Location(_Stage.NO_SITE))


def _sort_key(name: str) -> tuple[_Stage, int, str]:
    place = _locate(name)
    return place.part, place.layer or 0, "" if place.part is _Stage.NO_SITE else name


def as_matrix(name: str, values: Any, n_rows: int) -> Float[np.ndarray, "row d"]:
    """Activations with one row each, checked and flattened."""
    if isinstance(values, list | tuple):
        if any(getattr(row, "ndim", 1) > 1 for row in values):
            raise CredmechError(
                f"{name} has several positions for each prompt, or as many keys as it has tokens. "
                "Cache one position, or pass pool='mean'; a pattern needs prompts of one length."
            )
        values = [_from_torch(row) for row in values]
    try:
        x = np.asarray(_from_torch(values), dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise CredmechError(f"{name} must be numbers of the shape [row, d]: {error}") from error
    if x.ndim < 2 or len(x) != n_rows:
        raise CredmechError(f"{name} has shape {list(x.shape)}, but there are {n_rows} rows.")
    x = x.reshape(n_rows, -1)
    if len(bad := np.flatnonzero(~np.isfinite(x).all(1))):
        raise CredmechError(f"{name} has NaN or infinite values in row {bad[0]}.")
    return x


def _from_torch(values: Any) -> Any:
    return values.detach().cpu().double().numpy() if hasattr(values, "detach") else values
