"""Which passage did it? Hide each from the rest of its prompt, and read the change in the score."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from credmech import plots, stats
from credmech.arguments import as_list
from credmech.engine import (
    BoundEdits,
    Engine,
    Job,
    NoiseFloor,
    PlacedEdit,
    Work,
    noise_title,
    require_model,
)
from credmech.engine.hooks.hiding import Hide
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.sites.token_mixing import Mixer
from credmech.model.text.encoded import Encoded
from credmech.positions import At, Turn, as_at, require_reply_if_named
from credmech.prompts import Prompt, Prompts, as_prompts
from credmech.prompts.labels import groups_in, labels_of, with_labels
from credmech.readouts import Readout, require_fit
from credmech.readouts.readings import Reading
from credmech.results import Result
from credmech.scoring import Edits, score_conditions

_HIDE = Hide()
_COLUMNS = ["prompt", "passage", "text", "score", "baseline", "effect", "mass"]


@dataclass(frozen=True, eq=False)
class PassageEffects(Result, kind="passage_effects"):
    """`table` has a row for each prompt and `passage`, with its `text`, and the prompt's labels.

    `score` and `mass` are with that passage hidden, and `effect` is `score` − `baseline`. In low
    precision, rounding can move a mean effect by `noise_floor`.
    """

    table: pd.DataFrame
    labels: pd.DataFrame | None = None
    groups: str | None = None
    noise_floor: float | None = None

    @property
    def passages(self) -> list[str]:
        """Their names, in the order in which they first occur."""
        return self.table["passage"].unique().tolist()

    @property
    def effect(self) -> Float[Tensor, "prompt passage"]:
        """Each effect, or NaN where a prompt lacks that passage."""
        wide = self.table.pivot(index="prompt", columns="passage", values="effect")
        return torch.tensor(wide[self.passages].to_numpy().tolist())

    def plot(self) -> go.Figure:
        """Each passage's mean effect, with its t interval over the prompts that have it."""
        codes, means = groups_in(self.labels, self.groups), {}
        for name, rows in self.table.groupby("passage", sort=False):
            groups = None if codes is None else codes[rows["prompt"]]
            means[name] = stats.t_interval(rows["effect"].to_numpy(), groups=groups)
        table = stats.tabulate(means, "passage")
        title = noise_title("Effect of hiding each passage", self.noise_floor)
        return plots.dots(
            table, "passage", "estimate", None, "low", "high", title, "Change in score"
        )


def sweep_passages(
    model: Model,
    prompts: Prompts,
    readout: Readout,
    passages: Turn | Iterable[At] | None = None,
    *,
    edits: Edits = (),
    groups: str | None = None,
    reuse: bool = True,
    batch_size: int | None = None,
) -> PassageEffects:
    """Hide one passage at a time: no other token attends to it, in any layer or head.

    All tokens keep their positions, so what comes before a passage is computed once. The effects
    need not add up: of two passages that say the same, each can have none.

    Args:
        passages: By default each prompt's spans. `Turn("tool")` stands for each message of that
            role, however many a prompt has. In a list, each item is one passage, as in `at=`.
        edits: Applied in every run, including the baseline.
        groups: The label that intervals are taken over.
    """
    require_model(model)
    listed, labels = as_prompts(prompts), labels_of(prompts)
    groups_in(labels, groups)
    require_fit(readout, prompts)
    _require_only_attention(model)
    sites, floor = model.sites("attn_scores"), NoiseFloor(readout)
    is_list = not isinstance(passages, Turn | None)
    chosen: Any = list(map(as_at, as_list(passages, "passages"))) if is_list else passages
    bound = BoundEdits(model, edits, len(listed))

    def job(engine: Engine, index: int, prompt: Encoded) -> Job[list[tuple[Any, ...]]]:
        keys_of = _passages_in(prompt, listed[index], chosen)

        def conditions(reply: int) -> list[list[PlacedEdit]]:
            common = bound.place(prompt, index, reply)
            placed = [common]
            for keys in keys_of.values():
                queries = _queries(model, prompt, keys, reply)
                placed.append(
                    common + [PlacedEdit(site, queries, _HIDE, keys=keys) for site in sites]
                )
            return placed

        readings = engine.readings(readout, prompt, index, len(listed))
        _require_unread(prompt, keys_of, readings)
        (baseline, _), *hidden = (
            yield from score_conditions(prompt, readings, conditions, floor)
        ).tolist()
        texts = (model.tokenizer.decode([prompt.ids[p] for p in keys]) for keys in keys_of.values())
        return [
            (index, name, text, score, baseline, score - baseline, mass)
            for name, text, (score, mass) in zip(keys_of, texts, hidden, strict=True)
        ]

    by_prompt = Work(model, job, listed, reuse, batch_size).run(floor)
    table = pd.DataFrame([row for rows in by_prompt for row in rows], columns=_COLUMNS)
    return PassageEffects(with_labels(table, labels, "prompt"), labels, groups, floor.value)


def _require_only_attention(model: Model) -> None:
    with model.anatomy.locked():
        if not model.anatomy.mixers <= {Mixer.ATTENTION, Mixer.WINDOW}:
            raise CredmechError(
                f"In {model.name}, tokens also mix in layers that are not softmax attention, so a "
                "mask cannot hide a passage. Score prompts that leave each one out."
            )


def _passages_in(
    prompt: Encoded, given: Prompt, passages: Turn | list[At] | None
) -> dict[str, Sequence[int]]:
    """Each passage's tokens, by its name."""
    listed = _each_message(prompt, passages) if isinstance(passages, Turn) else passages
    listed = list(given.spans) if listed is None else listed
    if not listed:
        raise CredmechError(f"There is no passage in {prompt.label}: give it spans, or passages=.")
    require_reply_if_named(listed, prompt)
    return {str(passage): prompt.positions(passage) for passage in listed}


def _each_message(prompt: Encoded, turn: Turn) -> list[At]:
    if turn.index is not None or turn.text is not None or prompt.transcript is None:
        return [turn]
    transcript = prompt.transcript
    turns = (replace(turn, index=n) for n in range(len(transcript.messages_of(turn))))
    # A message that only calls a tool has no content.
    return [one for one in turns if transcript.turn(one) or transcript.images_in(one)]


def _require_unread(
    prompt: Encoded, keys_of: dict[str, Sequence[int]], readings: Sequence[Reading]
) -> None:
    reads = {position for reading in readings for position in reading.reads(len(prompt.ids))}
    for name, keys in keys_of.items():
        if not reads.isdisjoint(keys):
            raise CredmechError(
                f"The readout is read within the passage {name} of {prompt.label}, as at its last "
                "token, so that cannot be hidden. Give a Loss or KL an at= after the passages."
            )


def _queries(model: Model, prompt: Encoded, keys: Sequence[int], reply: int) -> list[int]:
    """The other tokens that could see some keys. Within images, some models attend both ways."""
    hidden, image = set(keys), prompt.spans.get("image", ())
    first = keys[0] if hidden.isdisjoint(image) else min(keys[0], image[0])
    first = 0 if model.anatomy.is_prefix_lm else first
    return [p for p in range(first, len(prompt.ids) + reply) if p not in hidden]
