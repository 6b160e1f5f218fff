"""How much of a model's loss or readout survives when an SAE is spliced in."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from credmech import stats
from credmech.edits import Edit
from credmech.edits.ops import Op, Ranks, Vectors
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.positions import At, as_at
from credmech.prompts import Prompt, Prompts, as_prompts
from credmech.prompts.labels import groups_in, labels_of
from credmech.readouts import KL, Readout, require_fit
from credmech.sae.coder import SAE, Coder, as_saes
from credmech.sae.edits import edit_for, splice
from credmech.sae.rows import ActivationData
from credmech.sae.tokens import RowFilter
from credmech.scoring import sweep, token_loss
from credmech.sites import VISION


def evaluate_splice(
    model: Model,
    saes: "SAE | Sequence[SAE]",
    prompts: Prompts,
    reference: ActivationData,
    at: At | None = None,
    readout: Readout | None = None,
    *,
    groups: str | None = None,
) -> pd.DataFrame:
    """Splice in each SAE in turn, on prompts that it was not trained on; one row for each SAE.

    `loss`, `loss_spliced` and `loss_ablated` are nats per text token: unedited, with the SAE, and
    with the mean of `reference` in its place (outliers, such as the first token, stay as they are).
    `loss_kept`, with its interval, is (ablated − spliced) / (ablated − unedited). It is NaN
    if ablating does not clearly raise the loss. `at="last"` changes no loss, and gives none.
    With no `at`, both act on each SAE's own tokens, as `splice` does. `groups` names the label that
    the interval is taken over.

    A question's own tokens hardly depend on its image. So at the image encoder's sites there are
    also `kl_spliced`, `kl_ablated` and `kl_kept`: the same for the KL of the answer's first token.
    Raw text gets a BOS if the SAE was trained with one, and `at` counts it.

    With a readout, `readout_kept` is the R² of the spliced scores against the unedited ones,
    `readout_change` their mean distance, and `mass` the unedited probability of the answers.
    """
    if isinstance(prompts, str) and os.path.isfile(prompts):
        raise CredmechError(f"Here a str is one prompt. For the file, give cm.Source({prompts!r}).")
    saes, at = as_saes(saes), None if at is None else as_at(at)
    prompt_list, codes = as_prompts(prompts), groups_in(labels_of(prompts), groups)
    require_fit(readout, prompts)
    by_bos: dict[bool, dict[int, SAE]] = {}
    for number, sae in enumerate(saes):
        by_bos.setdefault(Coder(sae).needs_bos, {})[number] = sae
    rows: dict[int, dict[str, Any]] = {}
    with model.remember():
        for numbered in by_bos.values():
            alike = list(numbered.values())
            texts = Coder(alike[0]).with_bos(model, prompt_list)
            measures = measure_splice(model, alike, texts, reference, at, readout, codes)
            rows.update(zip(numbered, measures, strict=True))
    return pd.DataFrame([rows[number] for number in range(len(saes))])


def measure_splice(
    model: Model,
    saes: list[SAE],
    prompts: list[Prompt],
    reference: ActivationData,
    at: At | None,
    readout: Readout | None,
    groups: Any = None,
    seen_until: Sequence[int] = (),
) -> list[dict[str, Any]]:
    """`evaluate_splice`'s rows. A prompt's loss counts from its position in `seen_until`."""
    edits = [splice(sae, at) for sae in saes]
    rows: list[dict[str, Any]] = [{"site": edit.site.name} for edit in edits]
    with_loss = [triple for triple in zip(rows, saes, edits, strict=True) if triple[2].at != "last"]
    if with_loss:
        counted = [_text_targets(model, prompt) for prompt in prompts]
        for mask, position in zip(counted, seen_until, strict=False):
            mask[:position] = False
        tokens = sum(int(mask.sum()) for mask in counted) or math.nan

        def losses(edits: list[Edit]) -> Float[np.ndarray, " prompt"]:
            pairs = zip(token_loss(model, prompts, edits), counted, strict=True)
            return np.array([float(loss[mask].double().sum()) for loss, mask in pairs])

        unedited, ablations = losses([]), {}
        for row, sae, edit in with_loss:
            if (key := repr((edit.site, edit.at, edit.skipped_ids))) not in ablations:
                ablation = _ablation(sae, reference, at)
                ablations[key] = ablation, losses([ablation])
            spliced, (ablation, ablated) = losses([edit]), ablations[key]
            sums = {"loss": unedited, "loss_spliced": spliced, "loss_ablated": ablated}
            row |= {name: values.sum() / tokens for name, values in sums.items()}
            row |= _share_kept("loss", unedited, spliced, ablated, groups)
            if edit.site.kind.startswith(VISION):
                conditions = {"spliced": edit, "ablated": ablation}
                spliced, ablated = sweep(model, prompts, KL(), conditions).values.double().numpy()
                row |= {"kl_spliced": spliced.mean(), "kl_ablated": ablated.mean()}
                row |= _share_kept("kl", 0 * ablated, spliced, ablated, groups)
    if readout is not None:
        scores = sweep(model, prompts, readout, dict(enumerate([[], *([e] for e in edits)])))
        before, *others = scores.values.double()
        variance = float(before.var(correction=0)) or math.nan
        for row, after in zip(rows, others, strict=True):
            row["readout_kept"] = 1 - float((after - before).square().mean()) / variance
            row["readout_change"] = float((after - before).abs().mean())
            row["mass"] = float(scores.mass[0].mean())
    return rows


def _share_kept(
    name: str, unedited: np.ndarray, spliced: np.ndarray, ablated: np.ndarray, groups: Any
) -> dict[str, float]:
    kept = stats.ratio(ablated - spliced, ablated - unedited, groups=groups)
    if ablated.sum() <= unedited.sum():
        kept = stats.Interval.undefined("ablating does not raise the loss")
    return {f"{name}_kept": kept.estimate, f"{name}_low": kept.low, f"{name}_high": kept.high}


def _text_targets(model: Model, prompt: Prompt) -> Bool[Tensor, " position"]:
    """Which tokens after the first count in the loss: all but image placeholders."""
    text = torch.ones(len(model.positions(prompt, "all")), dtype=torch.bool)
    if prompt.images():
        text[model.positions(prompt, "image")] = False
    return text[1:]


@dataclass(frozen=True, eq=False, repr=False)
class _ToMean(Op):
    """Mean ablation that spares outliers, which lie further than `limit` from the mean."""

    digest_tag = "ToMean"

    mean: Float[Tensor, " d"]
    limit: float

    def flat(self, rows: Vectors, ranks: Ranks) -> Vectors:
        mean = self.on("mean", rows)
        return torch.where((rows - mean).norm(dim=1, keepdim=True) > self.limit, rows, mean)


def _ablation(sae: SAE, reference: ActivationData, at: At | None) -> Edit:
    coder = Coder(sae)
    rows = coder.model_rows(reference)
    row_filter = RowFilter(coder.metadata, rows, None if at is None else "all")
    spread = rows.spread(rows.all_prompts, row_filter.mask)
    return edit_for(coder, _ToMean(spread.mean, float(spread.limit)), at)
