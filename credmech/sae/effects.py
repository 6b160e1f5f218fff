"""Which features cause a readout: screen all by gradient, and remove the strongest exactly."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import TYPE_CHECKING

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from credmech import plots, stats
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
    total_of,
)
from credmech.engine.rows import require_shape
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.encoded import Encoded
from credmech.positions import At
from credmech.prompts import Prompt, Prompts, as_prompts
from credmech.prompts.labels import groups_in, labels_of
from credmech.readings import Reading
from credmech.readouts import KL, Readout, require_fit
from credmech.results import Result
from credmech.sae.coder import Coder
from credmech.sae.edits import clamp

if TYPE_CHECKING:
    from sae_lens import SAE

_ROWS_AT_ONCE = 1024


@dataclass(frozen=True, eq=False)
class FeatureEffects(Result, kind="feature_effects"):
    """What setting each of some `features` to 0 does to a readout.

    Attributes:
        effects: The change in each prompt's readout.
        fires: Whether the feature is active anywhere in that prompt.
        estimates: The mean change to first order, for every feature of the SAE.
        scores: The unedited readout.
        noise_floor: In low precision, how far rounding can move a mean effect.
    """

    features: list[int]
    effects: Float[Tensor, "feature prompt"]
    fires: Tensor
    estimates: Float[Tensor, " d_sae"]
    scores: Float[Tensor, " prompt"]
    labels: pd.DataFrame | None = field(default=None, repr=False)
    groups: str | None = None
    noise_floor: float | None = None

    @property
    def table(self) -> pd.DataFrame:
        """`feature`, its `estimate`, its exact mean `effect` with a t interval, and `fires`.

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
            }
        )

    def plot(self) -> go.Figure:
        """Each feature's effect with its interval, beside the gradient's estimate."""
        table = self.table.assign(feature=[f"feature {number}" for number in self.features])
        exact = table.assign(method="removed", change=table["effect"])
        estimated = table[["feature"]].assign(method="gradient", change=table["estimate"])
        title = noise_title("effect of setting a feature to 0", self.noise_floor)
        both = pd.concat([exact, estimated], ignore_index=True)
        return plots.dots(
            both, "feature", "change", "method", "low", "high", title, "change in the readout"
        )


def feature_effects(
    model: Model,
    sae: "SAE",
    prompts: Prompts,
    readout: Readout,
    top: int = 10,
    *,
    features: Iterable[int] | None = None,
    at: At = "all",
    groups: str | None = None,
    reuse: bool = True,
    batch_size: int | None = None,
) -> FeatureEffects:
    """Find the features whose removal changes `readout` most, on average over the prompts.

    One backward pass a prompt estimates that for every feature. The `top` estimates by size are
    then measured as `clamp(sae, {feature: 0})` would, keeping the SAE's error, and sorted by the
    size of their effect. A feature that raises the readout has a negative one.

    Args:
        features: Measure these instead, in this order; such as those chosen on other prompts.
        at: Where the features are removed: by default at every token, or every patch. Raw text
            gets a BOS if the SAE was trained with one, and an index counts it.
        groups: The label that intervals are taken over.
    """
    require_model(model)
    coder, labels = Coder(sae), labels_of(prompts)
    given, codes = coder.as_trained(model, as_prompts(prompts)), groups_in(labels, groups)
    require_fit(readout, prompts)
    if isinstance(readout, KL):
        raise CredmechError(
            "A KL is least where nothing is edited, so its gradient there is 0 and screens no "
            "feature. Give a LogitDiff, LogProb or Metric, or sweep over clamp edits."
        )
    if not isinstance(top, Integral) or top < 1:
        raise CredmechError(f"top is a number of features from 1 up, not {top!r}.")
    chosen = None if features is None else coder.require_features(features)
    any_removal = clamp(sae, {0: 0.0}, at)
    task = _Task(model, coder, given, readout, any_removal, reuse, batch_size)
    BoundEdits(model, any_removal, len(given))
    group = pd.Series(range(len(given)) if codes is None else list(codes))
    weights = 1 / group.map(group.value_counts()).to_numpy() / group.nunique()
    with model.remember():
        estimates, is_active = task.screen(weights.tolist())
        if chosen is None:
            ranked = estimates.abs().where(is_active, -1).argsort(descending=True, stable=True)
            chosen = ranked[: min(top, int(is_active.sum()))].tolist()
        if not chosen:
            raise CredmechError("No feature of this SAE is active on these prompts.")
        floor = NoiseFloor(readout)
        scores, fires = task.remove([clamp(sae, {n: 0.0}, at) for n in chosen], chosen, floor)
    effects, order = scores[1:] - scores[0], torch.arange(len(chosen))
    if features is None:
        order = (
            (effects.double() @ torch.tensor(weights)).abs().argsort(descending=True, stable=True)
        )
    return FeatureEffects(
        [chosen[n] for n in order], effects[order], fires[order], estimates.float(),
        scores[0].clone(), labels, groups, floor.value,
    )  # fmt: skip


@dataclass(frozen=True)
class _Task:
    """`edit` says where the features are removed."""

    model: Model
    coder: Coder
    prompts: list[Prompt]
    readout: Readout
    edit: Edit
    reuse: bool
    batch_size: int | None

    def screen(self, weights: Sequence[float]) -> tuple[Float[Tensor, " d_sae"], Tensor]:
        """The weighted sum of the prompts' estimates, and which features were ever active."""
        total = torch.zeros(self.coder.d_sae, dtype=torch.float64)
        is_active = torch.zeros(self.coder.d_sae, dtype=torch.bool)

        def job(engine: Engine, index: int, prompt: Encoded) -> Job[None]:
            readings = engine.readings(self.readout, prompt, index, len(self.prompts))
            rows = [
                replace(reading_row(prompt, reading, taps=[tap]), objective=reading.score)
                for reading in readings
                if (tap := self._tap(prompt, reading)).positions
            ]
            for outcome in (yield rows):
                pieces = (self._pieces(each[0]) for each in (outcome.taps, outcome.gradients))
                for x, gradient in zip(*pieces, strict=True):
                    changes, active = self.coder.removal_estimates(x, gradient)
                    total.add_(changes.sum(0).cpu(), alpha=weights[index])
                    is_active.logical_or_(active.any(0).cpu())

        Work(self.model, job, self.prompts, self.reuse, self.batch_size).run()
        return total, is_active

    def remove(
        self, edits: list[Edit], features: list[int], floor: NoiseFloor
    ) -> tuple[Float[Tensor, "condition prompt"], Tensor]:
        """The scores unedited and without each feature, and whether that fires in each prompt.

        A feature is edited only where it is active, so all that comes before is shared.
        """
        bound = [BoundEdits(self.model, edit, len(self.prompts)) for edit in edits]

        def job(engine: Engine, index: int, prompt: Encoded) -> Job[tuple[Tensor, Tensor]]:
            readings = engine.readings(self.readout, prompt, index, len(self.prompts))
            taps = [self._tap(prompt, reading) for reading in readings]
            pairs = list(zip(readings, taps, strict=True))
            seen = iter((yield [Row(prompt, r.reply, taps=[t]) for r, t in pairs if t.positions]))
            active = [
                self._active(next(seen).taps[0], features)
                if tap.positions
                else torch.zeros(len(features), 0, dtype=torch.bool)
                for tap in taps
            ]
            fires = torch.cat(active, 1).any(1)
            firing, rows = fires.nonzero()[:, 0].tolist(), []
            for (reading, tap), own in zip(pairs, active, strict=True):
                rows.append(reading_row(prompt, reading))
                for n in firing:
                    where = [tap.positions[rank] for rank in own[n].nonzero()[:, 0].tolist()]
                    placed = bound[n].place(prompt, index, len(reading.reply)) if where else []
                    rows.append(
                        reading_row(prompt, reading, [replace(p, positions=where) for p in placed])
                    )
            found, count = total_of(readings, (yield rows))[:, 0], len(firing) + 1
            if firing:
                floor.see(readings, found, lambda place: rows[place::count])
            scores = found[:1].repeat(len(features) + 1)
            scores[1:][fires] = found[1:]
            return scores, fires

        work = Work(self.model, job, self.prompts, self.reuse, self.batch_size, rows=len(edits) + 1)
        scores, fires = zip(*floor.run(work), strict=True)
        return torch.stack(scores, 1), torch.stack(fires, 1)

    def _tap(self, prompt: Encoded, reading: Reading) -> Tap:
        site = self.edit.site
        return Tap(site, list(prompt.positions_in(site, self.edit.at, len(reading.reply))))

    def _active(self, x: Float[Tensor, "position *d"], features: list[int]) -> Tensor:
        found = [self.coder.encode(piece)[:, features] != 0 for piece in self._pieces(x)]
        return torch.cat(found).T.cpu()

    def _pieces(self, x: Float[Tensor, "position *d"]) -> Sequence[Float[Tensor, "n d"]]:
        require_shape(self.edit.site, self.edit.shape, tuple(x.shape[1:]))
        return x.flatten(1).split(_ROWS_AT_ONCE)
