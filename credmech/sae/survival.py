"""How much of a model's loss or readout survives when an SAE is spliced in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from credmech import stats
from credmech.edits import Edit
from credmech.edits.ops import Op, Ranks, Vectors
from credmech.model.core import Model
from credmech.positions import At, frozen
from credmech.prompts import Prompt, Prompts, as_prompts
from credmech.prompts.labels import groups_in, labels_of
from credmech.readouts import Readout
from credmech.sae.coder import Coder
from credmech.sae.edits import edit_for, splice
from credmech.sae.rows import Data
from credmech.scoring import sweep, token_loss

if TYPE_CHECKING:
    from sae_lens import SAE


def evaluate_splice(
    model: Model,
    saes: "SAE | Sequence[SAE]",
    prompts: Prompts,
    reference: Data,
    at: At = "all",
    readout: Readout | None = None,
    *,
    groups: str | None = None,
) -> pd.DataFrame:
    """Splice in each SAE in turn, on prompts that it was not trained on; one row for each SAE.

    `loss`, `loss_spliced` and `loss_ablated` are nats a text token: unedited, with the SAE, and
    with the mean of `reference` in its place (outliers, such as the first token, stay as they are).
    `loss_kept`, with its interval, is the share of the way from ablated back to unedited. It is NaN
    if ablating does not clearly raise the loss. `at="last"` changes no loss, and gives none.
    `groups` names the label that the interval is taken over.

    With a readout, `readout_kept` is the R² with which the spliced scores give the unedited ones,
    `readout_change` their mean distance, and `mass` the unedited probability of the answers.
    """
    listed, at = list(saes) if isinstance(saes, Sequence) else [saes], frozen(at)
    given, edits = as_prompts(prompts), [splice(sae, at) for sae in listed]
    codes = groups_in(labels_of(prompts), groups)
    rows: list[dict[str, Any]] = [{"site": edit.site.name} for edit in edits]
    with model.remember():
        if at != "last":
            counted = [_text_targets(model, prompt) for prompt in given]
            tokens = sum(int(mask.sum()) for mask in counted) or math.nan

            def losses(edits: list[Edit]) -> Float[np.ndarray, " prompt"]:
                pairs = zip(token_loss(model, given, edits), counted, strict=True)
                return np.array([float(loss[mask].double().sum()) for loss, mask in pairs])

            plain, by_site = losses([]), dict(zip((e.site for e in edits), listed, strict=True))
            ablated = {site: losses([_ablation(s, reference, at)]) for site, s in by_site.items()}
            for row, edit in zip(rows, edits, strict=True):
                spliced, floor = losses([edit]), ablated[edit.site]
                kept = stats.ratio(floor - spliced, floor - plain, groups=codes)
                if floor.sum() <= plain.sum():
                    kept = stats.Interval.undefined("ablating does not raise the loss")
                sums = {"loss": plain, "loss_spliced": spliced, "loss_ablated": floor}
                row |= {name: each.sum() / tokens for name, each in sums.items()}
                row |= {"loss_kept": kept.estimate, "loss_low": kept.low, "loss_high": kept.high}
        if readout is not None:
            scores = sweep(model, given, readout, dict(enumerate([[], *([e] for e in edits)])))
            before, *others = scores.values.double()
            variance = float(before.var(correction=0)) or math.nan
            for row, after in zip(rows, others, strict=True):
                row["readout_kept"] = 1 - float((after - before).square().mean()) / variance
                row["readout_change"] = float((after - before).abs().mean())
                row["mass"] = float(scores.mass[0].mean())
    return pd.DataFrame(rows)


def _text_targets(model: Model, prompt: Prompt) -> Bool[Tensor, " position"]:
    """Which tokens after the first are text; there is no sense in predicting a placeholder."""
    text = torch.ones(len(model.positions(prompt, "all")), dtype=torch.bool)
    if prompt.images():
        text[model.positions(prompt, "image")] = False
    return text[1:]


@dataclass(frozen=True, eq=False, repr=False)
class _ToMean(Op):
    """The mean, for all but the outliers that lie further than `limit` from it."""

    mean: Float[Tensor, " d"]
    limit: float

    def flat(self, rows: Vectors, ranks: Ranks) -> Vectors:
        mean = self.on("mean", rows)
        return torch.where((rows - mean).norm(dim=1, keepdim=True) > self.limit, rows, mean)


def _ablation(sae: "SAE", reference: Data, at: At) -> Edit:
    coder = Coder(sae)
    rows = coder.rows(reference)
    spread = rows.spread(np.ones(len(rows.groups), dtype=bool))
    return edit_for(coder, _ToMean(spread.mean, float(spread.limit)), at)
