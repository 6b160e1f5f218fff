"""Distributed alignment search (Geiger et al., 2024): learn the subspace that carries a variable.

An interchange gives a recipient its donor's components in a subspace, h + (donor − h) QᵀQ. The
basis Q is trained so that the recipients then give the target. Such a search can succeed where the
model has no such variable, so its result stands beside controls, on pairs that it never saw.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Self

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from credmech import plots, stats
from credmech.arguments import as_real, as_whole
from credmech.edits import Direction
from credmech.engine import require_model
from credmech.errors import CredmechError
from credmech.learning.fitting import (
    Schedule,
    fitting,
    learned_site,
    loss_of,
    orthonormal,
    random_basis,
    scores_of,
)
from credmech.learning.interchanges import Interchanges, Targets
from credmech.model.core import Model
from credmech.patching.pairs import Pairs
from credmech.positions import At, as_at
from credmech.prompts import Prompts
from credmech.readouts import Readout
from credmech.results import Result
from credmech.scoring import require_differentiable
from credmech.store.origin import Origin

_SAME_TARGETS = (
    "All pairs have the same target, so shuffling changes nothing, and a subspace that only pushes "
    "towards that answer would score as well. Add pairs with other targets."
)
_ALREADY_MET = (
    "Most recipients give their target with no patch, so a high accuracy shows nothing. The "
    "readout says what a patched recipient should answer: did you swap its answers, or the sides?"
)
_MOST_PAIRS = 0.75


@dataclass(frozen=True, eq=False)
class Subspace(Result, kind="subspace"):
    """What `learn_subspace` returns.

    Attributes:
        directions: An orthonormal basis, for `patch(subspace=)` or `ablate`.
        table: For each `condition` and `split`, the number of `pairs`, their mean `score`, and
            their `accuracy` with its interval. Only a `LogitDiff` or a `Choice` has an accuracy.
        held_out: The indices of the pairs that were not trained on.
        losses: The mean training loss in each epoch.
        note: What in the pairs keeps the table from being evidence, if anything.
    """

    directions: list[Direction]
    table: pd.DataFrame
    held_out: list[int]
    losses: Float[Tensor, " epoch"]
    note: str | None = None

    def plot(self) -> go.Figure:
        """Each condition's accuracy, or its mean score if the readout has none."""
        title = f"Interchange at {self.directions[0].site}, rank {len(self.directions)}"
        title += "\n(these pairs are a weak test: see .note)" if self.note else ""
        if self.table["accuracy"].isna().all():
            return plots.dots(self.table, "condition", "score", "split", None, None, title, "Score")
        columns = "condition", "accuracy", "split", "low", "high"
        return plots.dots(self.table, *columns, title, "Interchange accuracy", reference=None)

    def _fields(self) -> dict[str, Any]:
        first = self.directions[0]
        basis = torch.stack([direction.vector for direction in self.directions])
        origin = first.origin and first.origin.to_dict()
        return super()._fields() | {"directions": basis, "site": first.site, "origin": origin}

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        site, origin = fields.pop("site"), fields.pop("origin")
        origin = origin and Origin.from_dict(origin)
        directions = [Direction(site, vector, origin) for vector in fields.pop("directions")]
        return cls(directions, **fields)


def learn_subspace(
    model: Model,
    donors: Prompts,
    recipients: Prompts,
    readout: Readout,
    site: str,
    at: At = "last",
    *,
    rank: int = 2,
    epochs: int = 20,
    batch_size: int = 16,
    learning_rate: float = 0.01,
    held_out: float = 0.2,
    groups: str | None = None,
    seed: int = 0,
) -> Subspace:
    """Learn the subspace whose interchange from donors into recipients raises `readout` most.

    The readout says what each recipient should answer once it is patched, as in
    `LogitDiff(donors_answers, recipients_answers)`. Accuracy is the share of pairs that then do.

    Args:
        site: One site's full name.
        batch_size: The pairs in a step.
        held_out: The share of the pairs, or of their groups, that is not trained on.
        groups: A label whose pairs are held out together, and that intervals are taken over.
    """
    require_model(model)
    require_differentiable(readout)
    pairs = Pairs.of(donors, recipients, readout, groups)
    parsed, rank = learned_site(model, site), as_whole(rank, "rank", 1)
    with fitting(model) as engine:
        schedule = Schedule(epochs, batch_size, learning_rate, seed)
        task = Interchanges(engine, pairs, readout, parsed, as_at(at))
        train, test = _split(task.groups, as_real(held_out, "held_out", 0, 1), schedule)
        targets: dict[str, Targets] = {"learned": {}}
        if task.targets_differ(train):
            targets["shuffled targets"] = dict(zip(train, schedule.shuffled(train), strict=True))
        shape = task.read_donors(list(targets.values()))
        first, random = (random_basis(rank, shape.numel(), schedule.generator) for _ in range(2))
        # These come first, so that all pairs' starts are computed in large batches.
        controls = {"random": random, "unpatched": torch.zeros_like(random), "whole site": None}
        measured = task.measure({name: ({}, basis) for name, basis in controls.items()})
        vectors = {name: first.clone().requires_grad_() for name in targets}

        def losses_of(batch: Sequence[int]) -> Float[Tensor, " fit"]:
            # The fits share their passes, and no parameter.
            examples = []
            for name, learned in vectors.items():
                examples += task.examples(batch, targets[name], orthonormal(learned))
            return loss_of(readout, scores_of(engine, examples)).view(len(vectors), -1).mean(1)

        losses = schedule.minimise(losses_of, list(vectors.values()), train)
        bases = {name: orthonormal(learned.detach()) for name, learned in vectors.items()}
        measured = task.measure({name: (targets[name], bases[name]) for name in bases}) | measured
        origin = model.origin
    directions = [Direction(parsed.name, row.reshape(shape), origin) for row in bases["learned"]]
    table = _table(measured, {"held out": test, "train": train}, task.groups)
    notes = [] if len(targets) > 1 else [_SAME_TARGETS]
    if measured["unpatched"][:, 1].mean() > _MOST_PAIRS:
        notes.append(_ALREADY_MET)
        warnings.warn(_ALREADY_MET, stacklevel=2)
    return Subspace(directions, table, test, losses[:, 0].clone(), " ".join(notes) or None)


def _split(groups: Sequence[int], share: float, schedule: Schedule) -> tuple[list[int], list[int]]:
    """The pairs to train on, and those of about `share` of the groups."""
    n_groups = max(groups) + 1
    n_held = max(1, round(share * n_groups)) if share else 0
    if n_held >= n_groups:
        raise CredmechError(
            f"held_out={share:g} leaves none of the {n_groups} distinct pairs or groups to train "
            "on. Give more, or held_out=0."
        )
    held = set(schedule.shuffled(range(n_groups))[:n_held])
    train = [pair for pair, group in enumerate(groups) if group not in held]
    return train, [pair for pair, group in enumerate(groups) if group in held]


def _table(
    measured: Mapping[str, Float[Tensor, "pair 2"]],
    splits: Mapping[str, list[int]],
    groups: Sequence[int],
) -> pd.DataFrame:
    rows = []
    for (split, pairs), name in product(splits.items(), measured):
        if pairs:
            scores, is_right = measured[name][pairs].T
            row = {"condition": name, "split": split, "pairs": len(pairs)}
            accuracy = _accuracy(is_right, [groups[pair] for pair in pairs])
            rows.append(row | {"score": float(scores.mean())} | accuracy)
    return pd.DataFrame(rows)


def _accuracy(is_right: Float[Tensor, " pair"], groups: list[int]) -> dict[str, float]:
    """Each group counts once. Its share varies at most as a yes or no does, as Wilson assumes."""
    if is_right.isnan().any():
        return dict.fromkeys(["accuracy", "low", "high"], math.nan)
    by_group = pd.Series(is_right.tolist()).groupby(groups).mean()
    low = stats.wilson(math.floor(by_group.sum()), len(by_group)).low
    high = stats.wilson(math.ceil(by_group.sum()), len(by_group)).high
    return {"accuracy": by_group.mean(), "low": low, "high": high}
