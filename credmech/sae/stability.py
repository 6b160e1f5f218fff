"""Whether SAEs from different seeds find the same features."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import normalize

from credmech import plots
from credmech.arguments import as_real
from credmech.errors import CredmechError
from credmech.results import Result
from credmech.sae.coder import ROWS_AT_ONCE, SAE, Coder, as_saes
from credmech.sae.devices import usable_device, working_device
from credmech.store.origin import common_origin


@dataclass(frozen=True, eq=False)
class Stability(Result, kind="stability"):
    """Each feature's match in every other SAE.

    `table` has `sae`, `feature`, `other`, `match`, `cosine` and `mutual`. The match is the nearest
    decoder row of the other SAE, and is mutual if the feature is in turn the nearest to it.
    """

    table: pd.DataFrame

    def shared(self, cosine: float = 0.7) -> float:
        """The share of features with a mutual match of at least that cosine, over all pairs."""
        cosine = as_real(cosine, "cosine", -1, 1)
        return float((self.table["mutual"] & (self.table["cosine"] >= cosine)).mean())

    def plot(self) -> go.Figure:
        """The share of features with a mutual match, against the cosine threshold."""
        levels = [step / 50 for step in range(51)]
        curve = pd.DataFrame({"cosine": levels, "shared": map(self.shared, levels)})
        x_title, y_title = "minimum cosine between decoder rows", "share of features that match"
        return plots.curves(curve, "cosine", "shared", x_title=x_title, y_title=y_title)


def feature_stability(
    saes: Iterable[SAE], *, device: str | torch.device | None = None
) -> Stability:
    """Match the features of SAEs for one site, such as several seeds, by decoder cosine.

    The cosines are computed on `device`, by default a GPU if there is one.
    """
    saes = as_saes(saes)
    coders = [Coder(sae) for sae in saes]
    if len(coders) < 2:
        raise CredmechError("Stability takes at least two SAEs.")
    common_origin(*(coder.origin for coder in coders))
    widths, sites = {coder.d_in for coder in coders}, {coder.site for coder in coders}
    for name, values in {"widths": widths, "sites": sites}.items():
        if len(known := sorted(map(str, values - {None}))) > 1:
            raise CredmechError(f"These SAEs are for different {name}: {' and '.join(known)}.")
    frames = []
    for pair in itertools.combinations(range(len(saes)), 2):
        a, b = (saes[index].W_dec.detach() for index in pair)
        n_bytes = 2 * torch.float32.itemsize * len(b) * (b.shape[1] + ROWS_AT_ONCE)
        place = working_device(a, n_bytes, None) if device is None else usable_device(device)
        cosines, matches = _nearest(a, b, place)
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
    a: Float[Tensor, "a d"], b: Float[Tensor, "b d"], device: torch.device
) -> tuple[list[Float[Tensor, " feature"]], list[Int[Tensor, " feature"]]]:
    """The best cosine and its index for each row of `a` in `b`, and for each of `b` in `a`."""
    b = normalize(b.float().to(device))
    for_a, for_b = [], []
    for chunk in a.split(ROWS_AT_ONCE):
        cosines = normalize(chunk.float().to(device)) @ b.T
        for_a.append(cosines.max(1))
        for_b.append(cosines.max(0))
    a_cosines, a_matches = (torch.cat(parts).cpu() for parts in zip(*for_a, strict=True))
    by_chunk, indices = (torch.stack(parts) for parts in zip(*for_b, strict=True))
    b_cosines, chunks = by_chunk.max(0)
    b_matches = chunks * ROWS_AT_ONCE + indices.gather(0, chunks[None])[0]
    return [a_cosines, b_cosines.cpu()], [a_matches, b_matches.cpu()]
