"""Replies by condition, with what a judge made of them."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields as fields_of
from numbers import Real
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from credmech import plots, stats
from credmech.errors import CredmechError
from credmech.prompts import Reply
from credmech.prompts.labels import groups_in, with_factors, with_labels
from credmech.prompts.prompt import from_fields, to_fields
from credmech.report.shading import shaded_html
from credmech.results import Result

Name = TypeVar("Name")
Judge = Callable[[Reply], float]

_ANSWERS_SHOWN = len(plots.COLORS) - 1
_LEGEND_WIDTH = 36
_SHADED = 4
"""How many of each condition's replies a notebook shows with their recorded values."""


class Replies(dict[Name, list[Reply]], Result, kind="replies"):
    """What `replies` returns: a dict from each condition to its `Reply` for each prompt.

    With a judge, `scores` is `[condition, prompt]`. `groups` names the label that the intervals of
    `means` are taken over.
    """

    def __init__(
        self,
        replies: Mapping[Name, list[Reply]],
        labels: pd.DataFrame | None = None,
        scores: Float[Tensor, "condition prompt"] | None = None,
        groups: str | None = None,
    ) -> None:
        super().__init__(replies)
        self.labels = labels
        self.scores = scores
        self.groups = groups

    def judged(self, judge: Judge) -> "Replies[Name]":
        """The same replies, with the number that `judge(reply)` gives for each as its score."""
        scores = [
            [_score(judge, reply, f"reply {n} under {name!r}") for n, reply in enumerate(replies)]
            for name, replies in self.items()
        ]
        return Replies(self, self.labels, torch.tensor(scores, dtype=torch.float64), self.groups)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each condition and prompt: what its `Reply` says, any `score`, and labels."""
        fields = ["text", "answer", "finished", "thinking", "thought"]
        rows = [
            (condition, prompt, *(getattr(reply, field) for field in fields))
            for condition, replies in self.items()
            for prompt, reply in enumerate(replies)
        ]
        table = pd.DataFrame(rows, columns=["condition", "prompt", *fields])
        if self.scores is not None:
            table["score"] = self.scores.flatten().numpy()
        return with_labels(with_factors(table), self.labels, "prompt")

    @property
    def means(self) -> pd.DataFrame:
        """A row for each condition: its `mean` score and its `change` from the first condition's.

        Each has a 95% interval over prompts or `groups`, and that of a change is paired. They are
        t intervals, or Wilson's and Tango's where all scores are 0 or 1 and there are no groups.
        `finished` is the share of replies that were not cut off.
        """
        if self.scores is None:
            raise CredmechError("These replies have no scores. Give a judge=, or use .judged.")
        scores, groups = self.scores.numpy(), groups_in(self.labels, self.groups)
        is_rate = groups is None and np.isin(scores, (0, 1)).all()
        rows = []
        for place, (name, replies) in enumerate(self.items()):
            values = scores[place]
            if is_rate:
                mean = stats.wilson(int(values.sum()), len(values))
                change = stats.rate_difference(values, scores[0])
            else:
                mean = stats.t_interval(values, groups=groups)
                change = stats.t_interval(values, scores[0], groups=groups)
            changes = (change.estimate, change.low, change.high) if place else (math.nan,) * 3
            finished = np.mean([reply.finished for reply in replies])
            rows.append((name, mean.estimate, mean.low, mean.high, *changes, finished))
        columns = ["mean", "low", "high", "change", "change_low", "change_high", "finished"]
        return pd.DataFrame(rows, columns=["condition", *columns])

    def plot(self) -> go.Figure:
        """Each condition's mean score, or with no judge the shares of its commonest answers."""
        if self.scores is not None:
            means = self.means.assign(condition=[str(name) for name in self])
            title = "The judge's mean score by condition"
            return plots.dots(means, "condition", "mean", None, "low", "high", title, "Score")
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

    def _ipython_display_(self) -> None:
        from IPython.display import HTML, display

        super()._ipython_display_()
        shaded = {
            f"{name}, prompt {index}": reply
            for name, replies in self.items()
            for index, reply in enumerate(replies[:_SHADED])
            if reply.recorded
        }
        if shaded:
            display(HTML(shaded_html(shaded)))

    def _fields(self) -> dict[str, Any]:
        # Conditions share their prompts, whose images are saved once.
        prompts = {id(r.prompt): r.prompt for rs in self.values() for r in rs if r.prompt}
        places = {key: place for place, key in enumerate(prompts)}

        def as_data(reply: Reply) -> dict[str, Any]:
            data = {field.name: getattr(reply, field.name) for field in fields_of(reply)}
            recorded = {name: values.numpy() for name, values in reply.recorded.items()}
            return data | {"prompt": places.get(id(reply.prompt)), "recorded": recorded}

        return {
            "replies": {name: list(map(as_data, replies)) for name, replies in self.items()},
            "labels": self.labels,
            "prompts": [to_fields(prompt) for prompt in prompts.values()],
            "scores": self.scores,
            "groups": self.groups,
        }

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        prompts = dict(enumerate(map(from_fields, fields.pop("prompts", []))))

        def from_data(data: dict[str, Any]) -> Reply:
            recorded = {name: torch.from_numpy(v) for name, v in data.get("recorded", {}).items()}
            data.update(prompt=prompts.get(data.get("prompt", -1)), recorded=recorded)
            return Reply(**data)

        by_name = fields.pop("replies")
        return cls({name: list(map(from_data, data)) for name, data in by_name.items()}, **fields)


def _score(judge: Judge, reply: Reply, label: str) -> float:
    score: Any = judge(reply)
    score = score.item() if getattr(score, "ndim", None) == 0 else score
    if not isinstance(score, Real) or not math.isfinite(score):
        raise CredmechError(
            f"A judge returns a finite number, True or False. For {label}, {reply.text!r:.80}, it "
            f"returned {score!r:.80}."
        )
    return float(score)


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
