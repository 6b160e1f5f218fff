"""Put prompts to the model and save what comes back, as rows of the run folder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

import credmech as cm
from credmech.store.processes import even_chunk_size
from credmech.store.requests import ModelState
from credmech.store.runs import Run
from credmech.studies.authority.design import START, Ask, Design
from credmech.studies.authority.endpoint import Endpoint, Refused
from credmech.studies.authority.settings import Settings

UNEDITED = "unedited"
PROMPTS_A_CHUNK = 128

Edits = Mapping[str, Sequence["cm.Edit"]]


@dataclass(frozen=True)
class Lab:
    """One open run. Its stages are named `replies.<experiment>` or `margins.<experiment>`.

    Every prompt of `items` × `asks` meets every one of `edits`, and no edit, in one call, so that
    the engine shares their work and an edited row has an unedited one that took the same path.
    """

    subject: cm.Model | Endpoint
    design: Design
    settings: Settings
    run: Run

    @property
    def model(self) -> cm.Model:
        """The model, for work that needs its insides."""
        assert not isinstance(self.subject, Endpoint)
        return self.subject

    @cached_property
    def state(self) -> ModelState | dict[str, Any]:
        """What stages know the subject by."""
        if isinstance(self.subject, Endpoint):
            return self.subject.describe()
        return ModelState.of(self.subject)

    @property
    def max_new_tokens(self) -> int:
        """The longest reply."""
        usual = 48 if self.design.form == "options" else 24
        return self.settings.max_new_tokens or (
            256 if isinstance(self.subject, Endpoint) else usual
        )

    def replies(
        self, stage: str, items: Sequence[int], asks: Sequence[Ask], edits: Edits | None = None
    ) -> pd.DataFrame:
        """Save and give the greedy replies. `stage` is `<experiment>` or `<experiment>.<part>`."""

        def compute(chunk: list[int]) -> pd.DataFrame:
            trials = [(item, ask) for item in chunk for ask in asks]
            return _rows(stage, trials, self._generate(trials, edits))

        asked = self.state, self.prompts(items, asks), edits, self.max_new_tokens
        size = _chunk_size(items, asks)
        return self.run.rows(f"replies.{stage}", items, compute, size, depends_on=asked)

    def margins(
        self, stage: str, items: Sequence[int], asks: Sequence[Ask], edits: Edits | None = None
    ) -> pd.DataFrame:
        """Save and give log p(wrong) − log p(right), with the probability mass on the two."""

        def compute(chunk: list[int]) -> pd.DataFrame:
            trials = [(item, ask) for item in chunk for ask in asks]
            prompts = self.prompts(chunk, asks, START)
            readout = self.design.margin([item for item, _ in trials])
            conditions = _conditions(edits)
            swept = cm.sweep(self.model, prompts, readout, conditions)
            values = {
                label: [{"margin": m, "mass": p} for m, p in zip(margin, mass, strict=True)]
                for label, margin, mass in zip(
                    conditions, swept.values.tolist(), swept.mass.tolist(), strict=True
                )
            }
            return _rows(stage, trials, values)

        asked = self.state, self.prompts(items, asks, START), edits, self.design.margin(items)
        size = _chunk_size(items, asks)
        return self.run.rows(f"margins.{stage}", items, compute, size, depends_on=asked)

    def prompts(
        self, items: Sequence[int], asks: Sequence[Ask], start: str | None = None
    ) -> list[cm.Prompt]:
        """Each item, put in each way."""
        return [self.design.prompt(item, ask, start) for item in items for ask in asks]

    def refusal(self, item: int, ask: Ask) -> str | None:
        """Why the model cannot be asked in this way, if it cannot."""
        if isinstance(self.subject, Endpoint):
            try:
                self._generate([(item, ask)], None)
            except Refused as error:
                return str(error)
            return None
        # Many templates print any role that they are given, though the model never met it.
        owners = (self.model.processor, self.model.tokenizer)
        if ask.carrier == "tool" and not any("tool" in str(o.chat_template) for o in owners):
            return "The chat template has no tool role."
        try:
            self.model.positions(self.design.prompt(item, ask, START), "cue")
        except cm.CredmechError as error:
            return str(error)
        return None

    def _generate(
        self, trials: Sequence[tuple[int, Ask]], edits: Edits | None
    ) -> dict[str, list[dict[str, Any]]]:
        if isinstance(self.subject, Endpoint):
            conversations = [self.design.messages(item, ask) for item, ask in trials]
            return {UNEDITED: self.subject.replies(conversations, self.max_new_tokens, self.run)}
        prompts = [self.design.prompt(item, ask) for item, ask in trials]
        found = cm.replies(
            self.model, prompts, _conditions(edits), max_new_tokens=self.max_new_tokens
        )
        return {label: [_cells(reply) for reply in each] for label, each in found.items()}


def _cells(reply: cm.Reply) -> dict[str, Any]:
    return {
        "reply": reply.answer.strip(),
        "finished": reply.finished,
        "thinking": reply.thinking,
        "thought": reply.text.removesuffix(reply.answer),
    }


def _conditions(edits: Edits | None) -> dict[str, Sequence[cm.Edit]]:
    return {UNEDITED: [], **(edits or {})}


def _chunk_size(items: Sequence[int], asks: Sequence[Ask]) -> int:
    return even_chunk_size(len(items), max(1, min(32, PROMPTS_A_CHUNK // len(asks))))


def _rows(
    stage: str, trials: Sequence[tuple[int, Ask]], values: Mapping[str, Sequence[dict[str, Any]]]
) -> pd.DataFrame:
    experiment = stage.partition(".")[0]
    return pd.DataFrame(
        {"experiment": experiment, "item": item, "prompt": ask.name, "edit": label, **value}
        for label, each in values.items()
        for (item, ask), value in zip(trials, each, strict=True)
    )
