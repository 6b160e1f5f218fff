"""Where the effect leaves the cue (the name's tokens): patching them, and blocking attention.

Both act from a layer on, so both measure the share of the gap that is still to be read from the
cue when that layer begins. Each costs half a pass a layer, hence few pairs and one skin an article.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

import credmech as cm
from credmech import stats
from credmech.studies.brand.chain.design import BLOCK
from credmech.studies.brand.chain.stages import asking
from credmech.studies.brand.chain.stages.asking import ask, require_weights
from credmech.studies.brand.chain.stages.patching import Curve, matched_pages, patching_curves
from credmech.studies.brand.pages.page import MASTHEAD_STRIP
from credmech.study import Skip, StudyRun

MOST_PAIRS = 4
QUERIES: dict[str, str | list[str]] = {"every token": "all", "last token": ["last", "generated"]}
LABELS = ["donor", "recipient", *BLOCK]

Cue = str | cm.Region


@dataclass(frozen=True, eq=False)
class CueCurve:
    """A curve over the layers from which an intervention acts, with the pairs pooled."""

    layers: list[int]
    curve: Curve

    @property
    def start(self) -> stats.Interval:
        """The share of the gap that goes through the cue's tokens at all."""
        return self.curve.transfer[0]

    @property
    def layer(self) -> int | None:
        """The layer by whose end half of that has been read. None if `start` may be 0."""
        return self._halved(self.curve.transfer.estimate) if self.start.above(0) else None

    @property
    def bounds(self) -> tuple[int, int]:
        """The same for the bottom and the top of the band, or the curve where it has none."""
        band = self.curve.transfer
        low, high = (np.where(np.isnan(end), band.estimate, end) for end in (band.low, band.high))
        return self._halved(low), self._halved(high)

    def _halved(self, shares: Float[np.ndarray, " layer"]) -> int:
        still_there = np.append(shares[1:] > self.start.estimate / 2, False)
        return self.layers[int(still_there.argmin())]


def cue_patching(run: StudyRun, pages: None) -> None:
    """Give the recipient the donor's states at the cue, at the start of each layer in turn."""
    _save(run, "cue_patching", patched_rows, _cue(run))


def cue_blocking(run: StudyRun, pages: None) -> None:
    """Hide the cue on both pages of a pair, from each layer on."""
    cue = _cue(run)
    try:
        layers = cm.attention(run.model, _first_page(run), "last", cue).layers
    except cm.CredmechError as error:
        raise Skip(f"This model's attention cannot be blocked. {error}") from error
    _save(run, "cue_blocking", blocked_rows, cue, list(layers))


def patched_rows(
    model: cm.Model, donors: pd.Series, recipients: pd.DataFrame, readout: cm.LogitDiff, cue: Cue
) -> pd.DataFrame:
    """For each pair and `layer`: `donor_cred, recipient_cred, patched_cred`."""
    donor_acts = cm.cache(model, donors, "resid_pre", cue)
    (recipient_acts,) = cm.cache(model, recipients["prompt"], "resid_pre", cue, layers=[0]).values()
    conditions = {
        layer: [cm.replace(site, list(map(_end_aligned, states, recipient_acts)), cue)]
        for layer, (site, states) in enumerate(donor_acts.items())
    }
    rows = _sweep_rows(model, recipients, readout, conditions, "recipient_cred", "patched_cred")
    donor_cred = cm.score(model, donors, readout).numpy()[rows.index]
    rows = rows.assign(donor_cred=donor_cred, layer=rows["condition"]).reset_index(drop=True)
    return rows[[*LABELS, "layer", "donor_cred", "recipient_cred", "patched_cred"]]


def blocked_rows(
    model: cm.Model,
    donors: pd.Series,
    recipients: pd.DataFrame,
    readout: cm.LogitDiff,
    cue: Cue,
    layers: list[int],
) -> pd.DataFrame:
    """For each pair, `queries` and `layer`: both pages' cred, plain and `blocked`."""
    conditions = {
        (name, layer): [cm.block_attention(queries, cue, layers=layers[place:])]
        for name, queries in QUERIES.items()
        for place, layer in enumerate(layers)
    }
    pages = {"donor": recipients.assign(prompt=list(donors)), "recipient": recipients}
    donor_rows, rows = (
        _sweep_rows(model, prompts, readout, conditions, f"{role}_cred", f"blocked_{role}_cred")
        for role, prompts in pages.items()
    )
    rows[["queries", "layer"]] = rows.pop("condition").tolist()
    scores = ["donor_cred", "blocked_donor_cred"]
    rows[scores] = donor_rows[scores].to_numpy()
    order = [*LABELS, "queries", "layer", "donor_cred", "recipient_cred"]
    return rows[[*order, "blocked_donor_cred", "blocked_recipient_cred"]].reset_index(drop=True)


def pooled(rows: pd.DataFrame) -> CueCurve:
    """One curve from patching rows. The pairs are fixed, and articles are the units."""
    (curve,) = patching_curves(rows.assign(donor="high", recipient="low"))
    return CueCurve(sorted(map(int, rows["layer"].unique())), curve)


def gap_removed(rows: pd.DataFrame, queries: str) -> CueCurve:
    """The share of the gap that blocking takes away, from the rows of `cue_blocking`."""
    blocked = rows[rows["queries"] == queries]
    left = blocked["blocked_donor_cred"] - blocked["blocked_recipient_cred"]
    return pooled(blocked.assign(patched_cred=blocked["donor_cred"] - left))


def _cue(run: StudyRun) -> Cue:
    require_weights(run)
    if run.design.main.medium == "text":
        return "cue"
    masthead = cm.Region(MASTHEAD_STRIP)
    try:
        cm.cache(run.model, _first_page(run), "resid_pre", masthead, layers=[0])
    except cm.CredmechError as error:
        raise Skip(f"The masthead's own tokens cannot be found. {error}") from error
    return masthead


def _first_page(run: StudyRun) -> pd.DataFrame:
    return ask(run, run.design.named[:1])


def _save(run: StudyRun, name: str, make_rows: Callable[..., pd.DataFrame], *extra: object) -> None:
    design = run.design
    pairs = matched_pages(design.in_one_skin(design.named), design.tier_pairs[:MOST_PAIRS])
    donors = ask(run, pairs, image="donor_image")["prompt"]
    recipients = ask(run, pairs, image="recipient_image")[[*LABELS, "prompt"]]
    arguments = run.model, donors, recipients, asking.readout(run), *extra
    run.table(name, make_rows, *arguments, by=BLOCK, chunk_size=1)


def _sweep_rows(
    model: cm.Model,
    pages: pd.DataFrame,
    readout: cm.LogitDiff,
    conditions: Mapping[Any, list[cm.Edit]],
    plain: str,
    edited: str,
) -> pd.DataFrame:
    """A row for each page and `condition`, indexed by the page's position."""
    swept = cm.sweep(model, pages["prompt"], readout, {"none": [], **conditions})
    scores = swept.values.T.numpy()
    rows = pages.reset_index(drop=True).drop(columns="prompt")
    rows = rows.assign(condition=[list(conditions)] * len(rows), **{plain: scores[:, 0]})
    return rows.explode("condition").infer_objects().assign(**{edited: scores[:, 1:].ravel()})


def _end_aligned(
    donor: Float[Tensor, "donor_token d_model"], recipient: Float[Tensor, "token d_model"]
) -> Float[Tensor, "token d_model"]:
    """Names differ in length, so tokens pair up from the end. Any left over get the first."""
    return donor[(torch.arange(-len(recipient), 0) + len(donor)).clamp(min=0)]
