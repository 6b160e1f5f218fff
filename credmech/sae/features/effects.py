"""Which features cause a readout: screen all by gradient, and ablate the likeliest exactly.

    estimate = −Σ activation × (decoder row · gradient)
    bound    =  Σ |activation| × |decoder row| × |gradient|

Both sum over tokens. A feature that makes up much of its token's state has a flat gradient, since
the next norm undoes any small change in it. Its estimate is then small, but its bound is not.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import NamedTuple

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from credmech import plots, stats
from credmech.activation_cache import is_outsize
from credmech.arguments import Indices, as_whole
from credmech.edits import Edit
from credmech.engine import (
    BoundEdits,
    Engine,
    Job,
    NoiseFloor,
    Row,
    Tap,
    Work,
    noise_title,
    reading_row,
    require_model,
    score_and_mass,
)
from credmech.engine.placing.default_tokens import DefaultTokens
from credmech.engine.rows import require_shape
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.text.encoded import Encoded
from credmech.positions import At
from credmech.prompts import Prompt, Prompts, as_prompts
from credmech.prompts.labels import groups_in, labels_of
from credmech.readouts import KL, Readout, require_fit
from credmech.readouts.readings import Reading
from credmech.results import Result
from credmech.sae.coder import ROWS_AT_ONCE, SAE, Coder
from credmech.sae.edits import clamp, frozen_coder


@dataclass(frozen=True, eq=False)
class FeatureEffects(Result, kind="feature_effects"):
    """What setting each of some `features` to 0 does to a readout.

    Attributes:
        effects: The change in each prompt's readout.
        fires: Whether the feature is active anywhere in that prompt.
        first_token: The share of each feature's activation that lies on the prompts' first token,
            where that is among the tokens that it is removed from.
        estimates: The mean change to first order, for every feature of the SAE.
        scores: The unedited readout.
        noise_floor: In low precision, how far rounding can move a mean effect.
    """

    features: list[int]
    effects: Float[Tensor, "feature prompt"]
    fires: Bool[Tensor, "feature prompt"]
    first_token: Float[Tensor, " feature"]
    estimates: Float[Tensor, " d_sae"]
    scores: Float[Tensor, " prompt"]
    labels: pd.DataFrame | None = field(default=None, repr=False)
    groups: str | None = None
    noise_floor: float | None = None

    def __repr__(self) -> str:
        return f"FeatureEffects on {len(self.scores)} prompts:\n{self.table}"

    @property
    def table(self) -> pd.DataFrame:
        """`feature`, `estimate`, the mean `effect` with a t interval, `fires` and `first_token`.

        `fires` is a share of the prompts. With `groups`, each group counts once in the means.
        """
        groups = groups_in(self.labels, self.groups)
        band = stats.t_band(self.effects.T.double().numpy(), groups=groups)
        return pd.DataFrame(
            {
                "feature": self.features,
                "estimate": self.estimates[self.features].double().numpy(),
                "effect": band.estimate,
                "low": band.low,
                "high": band.high,
                "fires": self.fires.double().mean(1).numpy(),
                "first_token": self.first_token.double().numpy(),
            }
        )

    def plot(self) -> go.Figure:
        """Each feature's effect with its interval, beside the gradient's estimate."""
        table = self.table.assign(feature=[f"feature {number}" for number in self.features])
        exact = table.assign(method="measured", change=table["effect"])
        estimated = table[["feature"]].assign(method="gradient estimate", change=table["estimate"])
        title = noise_title("Effect of setting a feature to 0", self.noise_floor)
        both = pd.concat([exact, estimated], ignore_index=True)
        return plots.dots(
            both,
            "feature",
            "change",
            "method",
            "low",
            "high",
            title,
            "Change in score",
        )


def feature_effects(
    model: Model,
    sae: SAE,
    prompts: Prompts,
    readout: Readout,
    top: int = 10,
    *,
    features: Indices = None,
    at: At | None = None,
    groups: str | None = None,
    reuse: bool = True,
    batch_size: int | None = None,
) -> FeatureEffects:
    """Find the features whose removal changes `readout` most, on average over the prompts.

    One backward pass per prompt screens them all. The `top` by their estimate, and as many whose
    estimate could be furthest off, are then removed as by `clamp(sae, {feature: 0})`, keeping the
    SAE's error. The `top` largest effects are returned. A feature that raises the readout has a
    negative effect.

    Args:
        features: Measure these instead, in this order; such as those chosen on other prompts.
        at: Where the features are removed: by default on the SAE's own tokens, as in `splice`.
            Raw text gets a BOS if the SAE was trained with one, and an index counts it.
        groups: The label that intervals are taken over.
    """
    require_model(model)
    coder, labels = frozen_coder(sae), labels_of(prompts)
    texts, codes = coder.with_bos(model, as_prompts(prompts)), groups_in(labels, groups)
    require_fit(readout, prompts)
    if isinstance(readout, KL):
        raise CredmechError(
            "A KL has its minimum where nothing is edited, so its gradient there is 0 and "
            "screens no feature. Give a LogitDiff, LogProb or Metric, or sweep over clamp edits."
        )
    top = as_whole(top, "top", 1)
    chosen = None if features is None else coder.require_features(features)
    edit, tokens = clamp(sae, {0: 0.0}, at), DefaultTokens(model)
    BoundEdits(model, edit, len(texts))  # Raises if the SAE does not fit the model.
    ablations = _Ablations(
        model, coder.on_gpu_if_room(model.device), texts, readout, edit, tokens, reuse, batch_size
    )
    group = pd.Series(range(len(texts)) if codes is None else list(codes))
    weights = 1 / group.map(group.value_counts()).to_numpy() / group.nunique()
    with model.remember(), torch.inference_mode(False):
        screen = ablations.screen(weights.tolist())
        chosen = chosen or screen.candidates(top)
        if not chosen:
            raise CredmechError("No feature of this SAE is active on these prompts.")
        floor = NoiseFloor(readout)
        removals = [clamp(sae, {feature: 0.0}, "all") for feature in chosen]
        scores, fires = ablations.remove(removals, chosen, floor)
    effects, order = scores[1:] - scores[0], torch.arange(len(chosen))
    if features is None:
        sizes = (effects.double() @ torch.tensor(weights)).abs()
        order = sizes.argsort(descending=True, stable=True)[:top]
    chosen = [chosen[n] for n in order]
    first_token = (screen.on_first_token / screen.activation)[chosen].nan_to_num().float()
    return FeatureEffects(
        chosen, effects[order], fires[order], first_token, screen.estimate.float(),
        scores[0].clone(), labels, groups, floor.value,
    )  # fmt: skip


class _Screen(NamedTuple):
    """Sums over tokens, averaged over prompts. `bound` omits the first, which would swamp it."""

    estimate: Float[Tensor, " d_sae"]
    bound: Float[Tensor, " d_sae"]
    activation: Float[Tensor, " d_sae"]
    on_first_token: Float[Tensor, " d_sae"]

    def candidates(self, top: int) -> list[int]:
        active = self.activation.nonzero()[:, 0]
        orders = (by[active].abs().argsort(descending=True, stable=True) for by in self[:2])
        return list(dict.fromkeys(n for order in orders for n in active[order[:top]].tolist()))


@dataclass(frozen=True)
class _Ablations:
    """Estimates and measures features' effects. `edit` and `tokens` give the positions."""

    model: Model
    coder: Coder
    prompts: list[Prompt]
    readout: Readout
    edit: Edit
    tokens: DefaultTokens
    reuse: bool
    batch_size: int | None

    def screen(self, weights: Sequence[float]) -> _Screen:
        """Estimate every feature's effect from gradients, with a weight for each prompt."""
        totals = torch.zeros(len(_Screen._fields), self.coder.d_sae, dtype=torch.float64)
        decoder_norms = self.coder.decoder_lengths()

        def job(engine: Engine, index: int, prompt: Encoded) -> Job[None]:
            readings = engine.readings(self.readout, prompt, index, len(self.prompts))
            rows = [
                replace(reading_row(prompt, reading, taps=[tap]), objective=reading.score)
                for reading in readings
                if (tap := self._tap(prompt, reading)).positions
            ]
            for row, outcome in zip(rows, (yield rows), strict=True):
                tap, acts, gradients = row.taps[0], outcome.taps[0], outcome.gradients[0]
                if (n_skipped := self._n_skipped_rows(tap, acts)) == len(acts):
                    continue
                is_first = torch.tensor(tap.positions[n_skipped:]) == 0
                is_first &= not self.edit.site.in_encoder  # A first patch is like any other.
                chunks = self._chunks(acts[n_skipped:]), self._chunks(gradients[n_skipped:])
                for x, gradient, first in zip(*chunks, is_first.split(ROWS_AT_ONCE), strict=True):
                    changes, features = self.coder.removal_estimates(x, gradient)
                    sizes = features.abs()
                    bound = (gradient.norm(dim=1) * ~first).to(sizes) @ sizes * decoder_norms
                    sums = [changes.sum(0), bound, sizes.sum(0), sizes[first].sum(0)]
                    totals.add_(torch.stack(sums).cpu(), alpha=weights[index])

        Work(self.model, job, self.prompts, self.reuse, self.batch_size).run()
        return _Screen(*totals)

    def remove(
        self, edits: list[Edit], features: list[int], floor: NoiseFloor
    ) -> tuple[Float[Tensor, "condition prompt"], Tensor]:
        """The scores unedited and without each feature, and whether that fires in each prompt.

        A feature is edited only where it is active, so all that comes before is shared.
        """
        bound_edits = [BoundEdits(self.model, edit, len(self.prompts)) for edit in edits]

        def job(engine: Engine, index: int, prompt: Encoded) -> Job[tuple[Tensor, Tensor]]:
            readings = engine.readings(self.readout, prompt, index, len(self.prompts))
            taps = [self._tap(prompt, reading) for reading in readings]
            pairs = list(zip(readings, taps, strict=True))
            unedited = [Row(prompt, r.reply, taps=[tap]) for r, tap in pairs if tap.positions]
            outcomes = iter((yield unedited))
            active = [
                self._active(tap, next(outcomes).taps[0], features)
                if tap.positions
                else torch.zeros(len(features), 0, dtype=torch.bool)
                for tap in taps
            ]
            fires = torch.cat(active, 1).any(1)
            firing, rows = fires.nonzero()[:, 0].tolist(), []
            for (reading, tap), is_active in zip(pairs, active, strict=True):
                rows.append(reading_row(prompt, reading))
                for n in firing:
                    at = list(compress(tap.positions, is_active[n].tolist()))
                    placed = bound_edits[n].place(prompt, index, len(reading.reply)) if at else []
                    narrowed = [replace(edit, positions=at) for edit in placed]
                    rows.append(reading_row(prompt, reading, narrowed))
            measured, n_conditions = score_and_mass(readings, (yield rows))[:, 0], len(firing) + 1
            if firing:
                floor.add_scores(readings, measured, lambda place: rows[place::n_conditions])
            scores = measured[:1].repeat(len(features) + 1)
            scores[1:][fires] = measured[1:]
            return scores, fires

        work = Work(
            self.model, job, self.prompts, self.reuse, self.batch_size, rows_per_unit=len(edits) + 1
        )
        scores, fires = zip(*work.run(floor), strict=True)
        return torch.stack(scores, 1), torch.stack(fires, 1)

    def _tap(self, prompt: Encoded, reading: Reading) -> Tap:
        positions = self.tokens.positions(self.edit, prompt, len(reading.reply))
        return Tap(self.edit.site, list(positions))

    def _n_skipped_rows(self, tap: Tap, x: Float[Tensor, "position *d"]) -> int:
        """1 if the tap begins with an outsize first token that is left alone, and otherwise 0."""
        is_guarded = self.tokens.guards_first(self.edit, tap.positions)
        return int(is_guarded and is_outsize(x[:1], self.tokens.limit(tap.site)))

    def _active(self, tap: Tap, x: Float[Tensor, "position *d"], features: list[int]) -> Tensor:
        pieces = [self.coder.encode(part).select(features).values != 0 for part in self._chunks(x)]
        active = torch.cat(pieces).T.cpu()
        active[:, : self._n_skipped_rows(tap, x)] = False
        return active

    def _chunks(self, x: Float[Tensor, "position *d"]) -> Sequence[Float[Tensor, "n d"]]:
        require_shape(self.edit.site, self.edit.shape, tuple(x.shape[1:]))
        return x.flatten(1).split(ROWS_AT_ONCE)
