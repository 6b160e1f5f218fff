"""Let a model reply, with edits in force."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any, Self, TypeVar

import pandas as pd
import plotly.graph_objects as go

from credmech import plots
from credmech.arguments import as_real, as_seed, as_whole
from credmech.edits import Edit
from credmech.engine import Decoding, Engine, Job, Row, Work, bind_conditions, require_model
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.reply import Reply, read_reply, stop_tokens
from credmech.model.text.encoded import Encoded
from credmech.prompts import Prompt, Prompts, as_prompts
from credmech.prompts.labels import labels_of, with_factors, with_labels
from credmech.prompts.prompt import without_spans
from credmech.results import Result
from credmech.store.digests import digest

Name = TypeVar("Name")

_ANSWERS_SHOWN = len(plots.COLORS) - 1
_LEGEND_WIDTH = 36


class Replies(dict[Name, list[Reply]], Result, kind="replies"):
    """What `replies` returns: a dict from each condition to its `Reply` for each prompt."""

    def __init__(
        self, replies: Mapping[Name, list[Reply]], labels: pd.DataFrame | None = None
    ) -> None:
        super().__init__(replies)
        self.labels = labels

    @property
    def table(self) -> pd.DataFrame:
        """A row for each condition and prompt: its `Reply` but for the ids, and labels."""
        fields = ["text", "answer", "finished", "thinking", "thought"]
        rows = [
            (condition, prompt, *(getattr(reply, field) for field in fields))
            for condition, replies in self.items()
            for prompt, reply in enumerate(replies)
        ]
        table = with_factors(pd.DataFrame(rows, columns=["condition", "prompt", *fields]))
        return with_labels(table, self.labels, "prompt")

    def plot(self) -> go.Figure:
        """The share of each condition's replies that give each of the commonest answers."""
        conditions = [str(condition) for condition, replies in self.items() for _ in replies]
        answers = self.table["answer"].str.strip()
        names = _legend_names(answers.value_counts().index[:_ANSWERS_SHOWN])
        shown = pd.DataFrame(
            {"condition": conditions, "answer": [names.get(answer, "other") for answer in answers]}
        )
        counts = shown.groupby(["condition", "answer"], sort=False).size()
        shares = counts / counts.groupby("condition").transform("sum")
        figure = plots.bars(shares.reset_index(name="share"), "condition", "share", "answer")
        return figure.update_layout(barmode="stack", legend_traceorder="normal")

    def _fields(self) -> dict[str, Any]:
        replies = {
            condition: [asdict(reply) for reply in by_prompt]
            for condition, by_prompt in self.items()
        }
        return {"replies": replies, "labels": self.labels}

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        replies = {
            name: [Reply(**reply) for reply in by_prompt]
            for name, by_prompt in fields["replies"].items()
        }
        return cls(replies, fields["labels"])


def generate(
    model: Model,
    prompts: Prompts,
    edits: Edit | Iterable[Edit] = (),
    *,
    max_new_tokens: int = 24,
    seed: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    reuse: bool = True,
    batch_size: int | None = None,
) -> list[str]:
    """The reply to each prompt, without the prompt or its prefill. Keywords are as in `replies`.

    An edit at `"generated"` acts on the reply's tokens as the model reads them back, so it first
    affects the second token; `"all"` covers prompt and reply.
    """
    by_condition = replies(
        model,
        prompts,
        {0: edits},
        max_new_tokens=max_new_tokens,
        seed=seed,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        reuse=reuse,
        batch_size=batch_size,
    )
    return [reply.text for reply in by_condition[0]]


def replies(
    model: Model,
    prompts: Prompts,
    conditions: Mapping[Name, Edit | Iterable[Edit]],
    *,
    max_new_tokens: int = 24,
    seed: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    reuse: bool = True,
    batch_size: int | None = None,
) -> Replies[Name]:
    """The reply to every prompt under every condition, given as `{name: edits}`.

    Decoding is greedy, whatever the checkpoint's generation config says. With a `seed` it samples
    at `temperature` (1 by default): from the whole distribution, or as in transformers from the
    `top_k` likeliest tokens, and of those from the fewest whose probabilities add up to `top_p`.

    Each prompt has its own stream of random numbers, which follows from the seed and its content:
    it is the same in every condition, batch and call. A prompt that is repeated in one call gets a
    further stream each time. `reuse=False` runs with no KV cache, so that a hook sees the whole
    sequence for each token.
    """
    require_model(model)
    prompt_list, labels = as_prompts(prompts), labels_of(prompts)
    max_new_tokens = as_whole(max_new_tokens, "max_new_tokens", 1)
    seed = None if seed is None else as_seed(seed)
    top_k = None if top_k is None else as_whole(top_k, "top_k", 0)
    top_p = None if top_p is None else as_real(top_p, "top_p", 0, 1)
    if temperature is None:
        temperature = 0.0 if seed is None else 1.0
    temperature = as_real(temperature, "temperature", 0)
    if temperature and seed is None:
        raise CredmechError("Sampling at a temperature above 0 needs a seed.")
    if not temperature and (top_k, top_p) != (None, None):
        raise CredmechError(
            "top_k and top_p are for sampling, which needs a seed and a temperature above 0."
        )
    bound = bind_conditions(model, conditions, len(prompt_list))
    stops = stop_tokens(model)
    seeds = _seeds(prompt_list, seed or 0) if temperature else [0] * len(prompt_list)

    def job(engine: Engine, index: int, prompt: Encoded) -> Job[list[Reply]]:
        last, read_back = len(prompt.ids) - 1, max_new_tokens - 1
        model.prompt_encoder.require_fit(
            f"{prompt.label} with its reply", len(prompt.ids) + read_back
        )
        decoding = Decoding(max_new_tokens, stops, temperature, seeds[index], top_k or 0, top_p)
        outcomes = yield [
            Row(
                prompt, edits=edits.place(prompt, index, read_back), reads=[last], decoding=decoding
            )
            for edits in bound
        ]
        return [read_reply(model, prompt, outcome.value.tolist(), stops) for outcome in outcomes]

    # Replies are slow enough that smaller windows keep the progress bar moving.
    by_prompt = Work(
        model, job, prompt_list, reuse, batch_size, rows_per_unit=4 * len(bound), to_reply=True
    ).run()
    by_condition = {
        name: [prompt_replies[place] for prompt_replies in by_prompt]
        for place, name in enumerate(conditions)
    }
    return Replies(by_condition, labels)


def _legend_names(answers: Iterable[str]) -> dict[str, str]:
    """Each answer's beginning, numbered where several begin alike."""
    seen: Counter[str] = Counter()
    names = {}
    for answer in answers:
        name = repr(answer)
        if len(name) > _LEGEND_WIDTH:
            name = name[: _LEGEND_WIDTH - 2] + "…" + name[-1]
        seen[name] += 1
        names[answer] = name if seen[name] == 1 else f"{name} ({seen[name]})"
    return names


def _seeds(prompts: list[Prompt], seed: int) -> list[int]:
    seen: Counter[str] = Counter()
    seeds = []
    for prompt in prompts:
        content = without_spans(prompt).digest
        seeds.append(int(digest([seed, content, seen[content]])[:15], 16))
        seen[content] += 1
    return seeds
