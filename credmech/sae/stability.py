"""Whether SAEs from different seeds find the same features."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import normalize

from credmech import plots
from credmech.arguments import as_real
from credmech.errors import CredmechError
from credmech.model.origin import common_origin
from credmech.results import Result
from credmech.sae.coder import Coder, as_saes

if TYPE_CHECKING:
    from sae_lens import SAE

_ROWS_AT_ONCE = 1024


@dataclass(frozen=True, eq=False)
class Stability(Result, kind="stability"):
    """Each feature's match in every other SAE.

    `table` has `sae`, `feature`, `other`, `match`, `cosine` and `mutual`: the match is the nearest
    decoder row, and is mutual, so one to one, if the feature is the nearest to it in turn.
    """

    table: pd.DataFrame

    @property
    def mean_cosine(self) -> float:
        """The mean cosine of a feature with its match."""
        return float(self.table["cosine"].mean())

    def shared(self, cosine: float = 0.7) -> float:
        """The share of features with a mutual match of at least that cosine, over all pairs."""
        cosine = as_real(cosine, "cosine", -1, 1)
        return float((self.table["mutual"] & (self.table["cosine"] >= cosine)).mean())

    def plot(self) -> go.Figure:
        """The share of features that are shared, against the cosine asked for."""
        levels = [step / 50 for step in range(51)]
        curve = pd.DataFrame({"cosine": levels, "shared": map(self.shared, levels)})
        return plots.curves(curve, "cosine", "shared", y_title="share with a mutual match")


def feature_stability(saes: Iterable["SAE"]) -> Stability:
    """Match the features of SAEs for one site, such as several seeds, by decoder cosine."""
    saes = as_saes(saes)
    coders = [Coder(sae) for sae in saes]
    if len(coders) < 2:
        raise CredmechError("Stability takes at least two SAEs.")
    common_origin(*(coder.origin for coder in coders))
    for what, found in (("widths", {c.d_in for c in coders}), ("sites", {c.site for c in coders})):
        if len(known := sorted(map(str, found - {None}))) > 1:
            raise CredmechError(f"These SAEs are for different {what}: {' and '.join(known)}.")
    frames = []
    for pair in itertools.combinations(range(len(saes)), 2):
        cosines, matches = _nearest(*(saes[index].W_dec.detach() for index in pair))
        for side in (0, 1):
            features = torch.arange(len(matches[side]))
            columns = {
                "sae": pair[side],
                "feature": features.numpy(),
                "other": pair[1 - side],
                "match": matches[side].numpy(),
                "cosine": cosines[side].numpy(),
                "mutual": (matches[1 - side][matches[side]] == features).numpy(),
            }
            frames.append(pd.DataFrame(columns))
    return Stability(pd.concat(frames, ignore_index=True))


def _nearest(
    a: Float[Tensor, "a d"], b: Float[Tensor, "b d"]
) -> tuple[list[Float[Tensor, " feature"]], list[Int[Tensor, " feature"]]]:
    """The best cosine and its index for each row of `a` in `b`, and for each of `b` in `a`."""
    b = normalize(b.to(a.device, torch.float32))
    across, down = [], []
    for part in a.split(_ROWS_AT_ONCE):
        cosines = normalize(part.float()) @ b.T
        across.append(cosines.max(1))
        down.append(cosines.max(0))
    best, parts = torch.stack([found.values for found in down]).max(0)
    within = torch.stack([found.indices for found in down]).gather(0, parts[None])[0]
    return (
        [torch.cat([found.values for found in across]).cpu(), best.cpu()],
        [torch.cat([f.indices for f in across]).cpu(), (parts * _ROWS_AT_ONCE + within).cpu()],
    )
