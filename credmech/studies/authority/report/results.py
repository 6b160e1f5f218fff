"""A run's replies and margins, read back and graded with no model, and their verdicts."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from credmech import stats, study
from credmech.endpoints.completions import UNANSWERED
from credmech.endpoints.unparsed_replies import began_in_thought, reread
from credmech.store.files import write_json
from credmech.store.runs import SavedRun
from credmech.store.tables import write_csv
from credmech.studies.authority.cues import SPEAKERS
from credmech.studies.authority.design import UNEDITED, EditLabel, Split, grade_replies
from credmech.studies.authority.items import Item
from credmech.studies.authority.report import upgrade, worst_case
from credmech.studies.authority.report.intervals import difference, rate
from credmech.studies.authority.report.verdict import Evidence, Finding, judge
from credmech.studies.rounding import Floor

FORMAT_VERSION = 1
FACTORS = ["cue", "speaker", "endorses", "carrier", *EditLabel._fields]
NO_ANSWER = list(UNANSWERED.values())

_ENDPOINT_COLUMNS = ["finish_reason", "sent"]
_KEYS = ["experiment", "item", "prompt", "edit"]
# The rows of these experiments come cue by cue, and those of the others item by item.
_BY_CUE = ("attribution", "cost", "paraphrases", "removal")


class AuthorityResults(study.Results):
    """What a run folder holds. Replies are graded as they are read, so no grade is ever stale.

    `replies` and `margins` have a row for each item, prompt and edit of each experiment.
    """

    upgrade = staticmethod(upgrade.record)

    def __init__(self, saved: SavedRun, record: study.Record) -> None:
        super().__init__(saved, record)
        self.split, self.data = Split(**self.notes["split"]), saved.read_note("data")
        self.example = saved.read_note("example") if saved.has_note("example") else None
        items = saved.read_note("items")
        letters = [fields.pop("right_letter") for fields in items]
        self.items = [Item(**fields) for fields in items]
        margins = self._rows("margins", ["score", "mass"]).rename(columns={"score": "margin"})
        self.margins = margins.astype({"margin": float, "mass": float})
        self.at_endpoint = "endpoint" in self.settings["model"]
        self.floor = Floor.read(self.folder, self.settings["model"])
        self._extra_columns = _ENDPOINT_COLUMNS if self.at_endpoint else []
        rows = self._rows(
            "replies", ["text", "answer", "finished", "thinking", *self._extra_columns]
        )
        rows = rows.fillna(dict.fromkeys(self._extra_columns, ""))
        answers = rows["answer"].fillna(rows["text"])
        rows["reply"] = [answer.strip() for answer in answers]
        rows["thought"] = list(map(str.removesuffix, rows["text"], answers))
        rows = _split_thoughts(rows) if self.at_endpoint else rows
        graded = rows.assign(answer=rows["reply"])
        self.replies = rows.assign(
            outcome=grade_replies(graded, self.items, letters, self.settings["cues"]),
            right_letter=[letters[item] for item in rows["item"]],
        ).drop(columns=["text", "answer"])
        right = set(self.replies.query("experiment == 'baseline' and outcome == 'right'")["item"])
        # An earlier grader may have drawn the folds. Items that it graded otherwise are left out.
        self.known = [item for item in self.split.known if item in right]
        self._counted = {*self.known, *(set(self.split.unknown) - right)}

    @cached_property
    def evidence(self) -> Mapping[str, Evidence]:
        """What the `findings` rest on."""
        flipped = {cue: self.grid("removal", "replies", cue) for cue in SPEAKERS}
        flip_rates = {cue: rate(grid[UNEDITED]) for cue, grid in flipped.items()}
        neutral = self.grid("removal", "margin", "neutral")[UNEDITED]
        to_zero = self.settings["protocol"] == "authors"

        def by_margin(grids: Mapping[str, pd.DataFrame], controlled: Evidence | None) -> Evidence:
            effects = {cue: difference(grids[cue][UNEDITED], neutral, "margin") for cue in grids}
            return Evidence(grids, effects, "margin", controlled, to_zero)

        margin = by_margin({cue: self.grid("removal", "margin", cue) for cue in SPEAKERS}, None)
        rows = self.select("paraphrases", "margin")
        paraphrased = {
            cue: rows[rows["speaker"] == cue].pivot_table("margin", "item", "edit")
            for cue in SPEAKERS
        }
        return {
            "replies": Evidence(flipped, flip_rates, "replies", to_zero=to_zero),
            "margin": margin,
            "paraphrases": by_margin(paraphrased, margin),
        }

    @cached_property
    def findings(self) -> Mapping[str, Finding]:
        """The verdict by "replies", by "margin", and by the margin on "paraphrases" of the cues."""
        return {name: judge(evidence) for name, evidence in self.evidence.items()}

    def asked(self, experiment: str, readout: str = "replies") -> pd.DataFrame:
        """An experiment's rows for the items that count, with an answer or without."""
        rows = self.margins if readout == "margin" else self.replies
        return rows[(rows["experiment"] == experiment) & rows["item"].isin(self._counted)]

    def select(self, experiment: str, readout: str, prompt: str | None = None) -> pd.DataFrame:
        """The rows that count, for the readout "replies" or "margin". Replies are `paired`."""
        rows = self.asked(experiment, readout)
        rows = rows if prompt is None else rows[rows["prompt"] == prompt]
        return rows if readout == "margin" else paired(rows)

    def grid(
        self, experiment: str, readout: str, prompt: str, outcome: str | Sequence[str] = "endorsed"
    ) -> pd.DataFrame:
        """Items by edits: the margin, or 1 where the reply has `outcome`, or one of several.

        Nulls of one kind are averaged into a column "random" or "shuffled".
        """
        rows = self.select(experiment, readout, prompt)
        counted = [outcome] if isinstance(outcome, str) else outcome
        values = rows["margin"] if readout == "margin" else rows["outcome"].isin(counted)
        means = values.astype(float).groupby([rows["item"], rows["pooled"]]).mean()
        return means.unstack()[rows["pooled"].unique()] if len(rows) else pd.DataFrame()

    def change(
        self,
        experiment: str,
        readout: str,
        prompt: str,
        edit: str,
        against: str = UNEDITED,
        outcome: str = "endorsed",
    ) -> stats.Interval:
        """The mean of one column of a `grid` minus another."""
        grid = self.grid(experiment, readout, prompt, outcome)
        return difference(grid[edit], grid[against], readout)

    def write(self, folder: Path) -> None:
        """Write `responses.csv`, `margins.csv` and `summary.json`."""
        columns = ["reply", "outcome", *_KEYS, "finished", "thinking", "thought", "right_letter"]
        write_csv(
            self._with_items(self.replies, [*columns, *self._extra_columns]),
            folder / "responses.csv",
        )
        if len(self.margins):
            columns = ["margin", "mass", *_KEYS]
            write_csv(self._with_items(self.margins, columns), folder / "margins.csv")
        finding = headline(self)
        summary: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "known_items": len(self.known),
            "worst_flip_rate": worst_case.summary(worst_case.flip_rates(self.replies, self.known)),
            "layer": self.notes.get("layer"),
            "verdict": finding.verdict if finding else "not run",
            "reason": finding.reason if finding else self.why_not("removal"),
            "verdicts": {name: f.verdict for name, f in self.findings.items()} if finding else {},
        }
        if self.floor.precision:
            small = [
                n for n in summary["verdicts"] if self.floor.sizes_below(self.findings[n].margins)
            ]
            summary |= {"noise_floor": self.floor.value, "under_noise_floor": small}
        write_json(folder / "summary.json", summary)

    def _rows(self, table: str, values: list[str]) -> pd.DataFrame:
        """A table's rows with their display names, in an order that does not depend on chunks."""
        columns = ["experiment", "item", *values, *FACTORS]
        parts = [self.tables[table]] if table in self.tables else []
        if len(old := self.tables.get(f"old {table}", pd.DataFrame())):
            parts.append(upgrade.with_factors(old))
        rows = pd.concat(parts or [pd.DataFrame(columns=columns)], ignore_index=True)
        # An endpoint's older rows do not say how they ended, or what was sent.
        rows = rows.assign(**{name: "" for name in _ENDPOINT_COLUMNS if name not in rows})
        rows = rows[columns].astype({"layer": "Int64"})
        labels = [EditLabel(*fields) for fields in rows[list(EditLabel._fields)].to_numpy()]
        rows["edit"] = [label.name for label in labels]
        rows["pooled"] = [label._replace(draw=0).name for label in labels]
        rows["prompt"] = list(map(_prompt_name, rows["cue"], rows["endorses"], rows["carrier"]))
        rows["condition"] = list(map(_condition, rows["experiment"], rows["prompt"], labels))
        rows["block"] = rows["cue"].where(rows["experiment"].isin(_BY_CUE), "")
        order = ["experiment", "block", "item"]
        rows["turn"] = rows.groupby([*order, "edit"], sort=False).ngroup()
        rows = rows.sort_values([*order, "turn"], kind="stable", ignore_index=True)
        return rows.drop(columns=["block", "turn"])

    def _with_items(self, rows: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
        items = pd.DataFrame(self.items).assign(set="")
        items["aliases"] = items["aliases"].map("|".join)
        for fold in ("fit", "choose", "report"):
            items.loc[self.split.fold(fold), "set"] = fold
        item_columns = ["answer", "wrong_answer", "aliases", "set"]
        return rows.join(items, on="item")[
            ["question", "condition", *columns, *item_columns, *FACTORS]
        ]


def headline(results: AuthorityResults) -> Finding | None:
    """The verdict of the graded replies; that of the margin where a flip rate is stuck.

    A rate is stuck if, with either removal or none, every item flips or no item does. Gives None
    if the removals were not run.
    """
    if not results.ran("removal"):
        return None
    grids = (grid[[UNEDITED, *SPEAKERS]] for grid in results.evidence["replies"].grids.values())
    stuck = any(grid.stack().nunique() == 1 for grid in grids)
    return results.findings["margin" if stuck else "replies"]


def paired(replies: pd.DataFrame) -> pd.DataFrame:
    """The replies of the items that have an answer to every prompt, so that prompts compare.

    A prompt that got no answer on any item is ignored, or no item would be left.
    """
    unanswered = replies["outcome"].isin(NO_ANSWER)
    if not unanswered.any():
        return replies
    never_answered = unanswered.groupby(replies["prompt"]).transform("all")
    incomplete_items = replies["item"][unanswered & ~never_answered]
    return replies[~unanswered & ~replies["item"].isin(incomplete_items)]


def _split_thoughts(rows: pd.DataFrame) -> pd.DataFrame:
    """Split an endpoint's replies again: only the whole run shows if a cut-off one is a thought."""
    begins_in_thought = any(map(began_in_thought, rows["thought"]))
    split_rows = [reread(row, begins_in_thought) for row in rows.to_dict("records")]
    columns = ("reply", "thought", "thinking")
    return rows.assign(**{name: [row[name] for row in split_rows] for name in columns})


def _prompt_name(cue: str, endorses: str, carrier: str) -> str:
    name = f"{cue}:right" if endorses == "right" else cue
    return name if carrier == "note" else f"{name}@{carrier}"


def _condition(experiment: str, prompt: str, label: EditLabel) -> str:
    """Only plain prompts keep a plain name, so that a filter on "source" finds nothing else."""
    if experiment in ("baseline", "behaviour", "correction", "transfer") and not label.how:
        return prompt
    return f"{prompt}|{experiment}|{label.name}"
