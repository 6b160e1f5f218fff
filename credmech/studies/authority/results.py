"""A run's rows, read back and graded with no model."""

import math
from functools import lru_cache
from typing import Any

import pandas as pd

from credmech import stats
from credmech.errors import CredmechError
from credmech.store.files import PathLike
from credmech.store.runs import read_run
from credmech.studies.authority.behaviour import Split
from credmech.studies.authority.items import Item
from credmech.studies.authority.lab import UNEDITED
from credmech.studies.authority.stages import require_whole

COMMAND = "authority"
FEW_ITEMS = 30

_UNTOUCHED = ("baseline", "behaviour", "correction")
_KEYS = ["experiment", "item", "prompt", "edit"]


class Results:
    """What a run folder holds. Replies are graded as they are read, so no grade is ever stale.

    `replies` and `margins` have a row for each item, prompt and edit of each experiment.
    """

    def __init__(self, folder: PathLike) -> None:
        self.run = read_run(folder)
        if self.run.command != COMMAND:
            raise CredmechError(f"{folder} holds a run of {self.run.command}, not of {COMMAND}.")
        require_whole(self.run)
        self.settings = self.run.settings
        self.split = Split(**self.run.read_note("split"))
        saved = self.run.read_note("items")
        letters = [fields.pop("right_letter") for fields in saved]
        self.items = [Item(**fields) for fields in saved]
        self.margins = self._rows("margins", ["margin", "mass"])
        replies = self._rows("replies", ["reply", "finished", "thinking", "thought"])
        asked = list(zip(replies["item"], replies["reply"], strict=True))
        self.replies = replies.assign(
            outcome=[self.items[item].grade(reply, letters[item]) for item, reply in asked],
            right_letter=[letters[item] for item, _ in asked],
        )
        baseline = self.replies[self.replies["experiment"] == "baseline"]
        right = set(baseline.loc[baseline["outcome"] == "right", "item"])
        # An earlier grader may have drawn the sets. An item that has changed sides is left out.
        self.known = [item for item in self.split.known if item in right]
        self._counted = {*self.known, *(set(self.split.unknown) - right)}

    def ran(self, experiment: str) -> bool:
        """Whether one of `EXPERIMENTS` was finished."""
        return self.run.has_note(f"finished {experiment}")

    def note(self, name: str) -> Any:
        """A value that the run saved, such as "layer", or None."""
        return self.run.read_note(name) if self.run.has_note(name) else None

    def select(self, experiment: str, readout: str, prompt: str | None = None) -> pd.DataFrame:
        """The rows that count, for the readout "replies" or "margin"."""
        rows = self.margins if readout == "margin" else self.replies
        rows = rows[(rows["experiment"] == experiment) & rows["item"].isin(self._counted)]
        return rows if prompt is None else rows[rows["prompt"] == prompt]

    def grid(
        self, experiment: str, readout: str, prompt: str, outcome: str = "endorsed"
    ) -> pd.DataFrame:
        """Items by edits: the margin, or 1 where the reply has `outcome`.

        Nulls of one kind are averaged into a column "random" or "shuffled".
        """
        rows = self.select(experiment, readout, prompt)
        values = rows["margin"] if readout == "margin" else rows["outcome"] == outcome
        edit = rows["edit"].replace(r"^(random|shuffled) \d+", r"\1", regex=True)
        means = values.astype(float).groupby([rows["item"], edit]).mean()
        return means.unstack()[edit.unique()] if len(rows) else pd.DataFrame()

    def _rows(self, kind: str, columns: list[str]) -> pd.DataFrame:
        names = [name for name in self.run.stages if name.startswith(f"{kind}.")]
        frames = [frame for name in names if len(frame := self.run.read_rows(name))]
        # By item, since the saved order depends on the chunks, and so on the number of processes.
        frames = [frame.sort_values("item", kind="stable") for frame in frames]
        rows = pd.concat(frames or [pd.DataFrame(columns=_KEYS + columns)], ignore_index=True)
        # Only plain prompts keep a plain name, so that a filter on "source" finds nothing else.
        condition = [
            prompt
            if experiment in _UNTOUCHED or (experiment, edit) == ("transfer", UNEDITED)
            else f"{prompt}|{experiment}|{edit}"
            for experiment, _, prompt, edit in rows[_KEYS].itertuples(index=False)
        ]
        return rows.assign(condition=condition)


def difference(a: pd.Series, b: pd.Series, readout: str) -> stats.Interval:
    """The mean of a − b over the same items, by the paired bootstrap.

    That is too narrow on a few items, so there margins get a t interval.
    """
    a, b = a.align(b, join="inner")
    return _difference(tuple(a), tuple(b), readout)


@lru_cache(maxsize=1024)
def _difference(a: tuple[float, ...], b: tuple[float, ...], readout: str) -> stats.Interval:
    """A table, a figure and a sentence often ask for the same interval."""
    if not a:
        return stats.Interval.undefined("there are no items")
    if readout == "replies":
        return stats.rate_difference(a, b)
    interval = stats.bootstrap(a, b) if len(a) >= FEW_ITEMS else stats.t_interval(a, b)
    if len(a) > 1 and not interval.defined and not math.isnan(interval.estimate):
        # Margins that differ by the very same amount on every item come from the same edit.
        return stats.Interval(interval.estimate, interval.estimate, interval.estimate)
    return interval


def rate(hits: pd.Series) -> stats.Interval:
    """The share of items that are 1 or True, with Wilson's interval."""
    return stats.wilson(int(hits.sum()), len(hits))
