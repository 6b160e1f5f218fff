"""Convert a chunk's result into what can be saved, and check that its rows are independent."""

import json
import re
import warnings
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from credmech.activation_cache import Activations, add_scores, common_bos
from credmech.errors import CredmechError
from credmech.prompts import Prompt, Reply
from credmech.scoring import measure
from credmech.store.tables.row_names import with_row_names
from credmech.study.chunks import ChunkedCall
from credmech.study.results import POSITION

# The saved names of what an `Activations` holds beside the activations themselves.
_FIRST_TOKEN, _SCORES, _METADATA = "first token", "cache scores", "cache about"
# A column that is about a whole call, and so changes with the way that it is split.
_NOISE_FLOOR = "noise_floor"
# How far a number may move with its batch, as a fraction of its column's largest, or of 1.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-3, 0.25


def table_of(call: ChunkedCall, rows: list[int]) -> pd.DataFrame:
    """Run the call on some rows. Its table numbers the prompts as the whole call would."""
    with warnings.catch_warnings():
        # The table has no transfer ratio, and one chunk cannot tell whether it is defined.
        warnings.filterwarnings("ignore", "transfer is undefined")
        result = call.run_on(rows)
    table = storable(result)
    if call.function is measure:
        table = table.drop(columns=_NOISE_FLOOR, errors="ignore")
    if rows and (column := numbering_column(table)):
        return table.assign(**{column: np.array(rows)[table[column]]})
    if len(table) == len(rows) and call.order != sorted(call.order):
        return table.assign(**{POSITION: rows})
    return table


def numbering_column(table: pd.DataFrame) -> str | None:
    """The column that says which prompt or pair a row is about, as primitives name it."""
    is_patched = list(table)[:1] == ["pair"] and {"recipient", "patched"} <= set(table)
    for name in ("pair" if is_patched else "prompt", POSITION):
        if name in table and pd.api.types.is_integer_dtype(table[name]):
            return name
    return None


def storable(result: Any) -> pd.DataFrame:
    """The rows of a DataFrame or a result, in a form that Parquet gives back unchanged."""
    table = result if isinstance(result, pd.DataFrame) else getattr(result, "table", None)
    # A cache's table holds only norms, so saving it would lose the activations.
    if not isinstance(table, pd.DataFrame) or isinstance(result, Activations):
        raise CredmechError(
            f"A table is a DataFrame or a result's rows, not a {type(result).__name__}. "
            "Use cm.measure for cm.score, cm.replies for cm.generate, two calls of cm.patch for "
            "cm.patch_both, and run.activations for cm.cache."
        )
    table = with_row_names(table)
    for name, cells in list(table.items()):
        if isinstance(cells.dtype, pd.CategoricalDtype):
            if isinstance(cells.cat.categories, pd.IntervalIndex):
                table[name] = cells.cat.rename_categories(str)
        elif cells.dtype != object:
            continue
        elif name == "prompt" and any(isinstance(cell, Prompt | Reply) for cell in cells):
            del table[name]
        elif name == "condition" and any(isinstance(cell, tuple) for cell in cells):
            if not all(set(getattr(cell, "_fields", [None])) <= set(table) for cell in cells):
                raise CredmechError(
                    "Name conditions by a str, a number or a NamedTuple of factors."
                )
            del table[name]
        elif any(isinstance(cell, dict) for cell in cells):
            raise CredmechError(f"The column {name!r} holds dicts. Give each key a column.")
        elif pd.api.types.infer_dtype(cells) == "integer":
            table[name] = cells.astype("Int64")
    return table


def tensors_of(call: ChunkedCall, rows: list[int]) -> dict[str, Tensor]:
    """Run the call on some rows, and return its activations as named tensors."""
    acts = call.run_on(rows)
    values = dict(acts)
    for key, value in values.items():
        if not torch.is_tensor(value) or (rows and len(value) != len(rows)):
            raise CredmechError(
                f"run.activations needs a tensor with a row for each prompt, and {key} is none. "
                "Cache one position, or pass pool='mean'; cm.collect stores all positions."
            )
    if not isinstance(acts, Activations):
        return values
    # Only some chunks may have a first token of outlying norm, so those record their rows.
    for key, shares in acts.first_tokens.items():
        values[f"{_FIRST_TOKEN} {key}"] = shares
        values[f"{_FIRST_TOKEN} rows {key}"] = torch.tensor(rows)
    if acts.has_scores and acts.labels is not None:
        values[_SCORES] = torch.tensor(acts.labels[["score", "mass"]].to_numpy())
    metadata = json.dumps({"bos": acts.bos, "token_info": acts.token_info}) + "\n"
    return values | {_METADATA: torch.frombuffer(bytearray(metadata.encode()), dtype=torch.uint8)}


def activations_of(call: ChunkedCall, saved: dict[str, Tensor], model: Any) -> Activations:
    """Join the chunks of `tensors_of` into what a single call would have returned."""
    order = np.argsort(call.order).tolist() if call.prompt_sets else slice(None)
    keys = sorted(filter(_is_activation, saved), key=_natural_sort_key)
    values, first_tokens = {key: saved[key][order] for key in keys}, {}
    for key in (key for key in keys if f"{_FIRST_TOKEN} {key}" in saved):
        rows, shares = saved[f"{_FIRST_TOKEN} rows {key}"], saved[f"{_FIRST_TOKEN} {key}"]
        first_tokens[key] = torch.zeros_like(values[key], dtype=torch.float64)
        first_tokens[key][rows] = shares.double()
    lines = saved[_METADATA].numpy().tobytes().splitlines() if _METADATA in saved else []
    metadata = [json.loads(line) for line in lines]
    acts = Activations(
        values, model.origin, model.n_layers, first_tokens, labels=call.frame,
        n_vision_layers=getattr(model, "n_vision_layers", 0),
        bos=common_bos(chunk["bos"] for chunk in metadata),
        token_info=metadata[0]["token_info"] if metadata else None,
    )  # fmt: skip
    if _SCORES in saved:
        add_scores(acts, saved[_SCORES][order])
    return acts


def require_rowwise(call: ChunkedCall, alone: Any, in_chunk: Any, name: str) -> None:
    """Refuse a function whose result for a chunk's last group changes when that runs alone."""
    tolerance = _TOLERANCE_IN_16_BITS if call.in_16_bits else _TOLERANCE
    agree = _rows_agree if isinstance(in_chunk, pd.DataFrame) else _tensors_agree
    if not agree(alone, in_chunk, tolerance):
        raise CredmechError(
            f"The rows of {name!r} for one prompt depend on the other prompts in the call, on its "
            "place among them, or on chance, so it cannot be split into chunks. Take means over "
            "prompts in the stage or the report, put per-prompt values in a column, "
            "keep rows together with by=, and seed what is random."
        )


def _is_activation(key: str) -> bool:
    return not key.startswith((_FIRST_TOKEN, _SCORES, _METADATA))


def _natural_sort_key(name: str) -> list[Any]:
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d+)", name))]


def _rows_agree(alone: pd.DataFrame, in_chunk: pd.DataFrame, tolerance: float) -> bool:
    matches = np.ones((len(alone), len(in_chunk)), bool)
    shared = in_chunk.columns.intersection(alone.columns)
    for column in shared.drop([POSITION, _NOISE_FLOOR], errors="ignore"):
        if pd.api.types.is_float_dtype(in_chunk[column]):
            single, batched = (np.nan_to_num(t[column].to_numpy(float)) for t in (alone, in_chunk))
            scale = np.abs(batched).max(initial=1)
            matches &= np.abs(single[:, None] - batched) <= tolerance * scale
        elif tolerance == _TOLERANCE or column == "pair":  # 16-bit rounding can change a reply.
            codes = pd.factorize(pd.concat([alone[column], in_chunk[column]]).map(str))[0]
            matches &= codes[: len(alone), None] == codes[len(alone) :]
    return bool(matches.any(1).all())


def _tensors_agree(alone: dict[str, Tensor], in_chunk: dict[str, Tensor], tolerance: float) -> bool:
    for key in filter(_is_activation, alone):
        single, batched = alone[key].double(), in_chunk[key][-len(alone[key]) :].double()
        if (single - batched).norm() > tolerance * batched.norm().clamp(min=1):
            return False
    return True
