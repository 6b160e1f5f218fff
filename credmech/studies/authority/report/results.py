"""A run's rows, read back and graded with no model, and the files that hold them."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import pandas as pd

from credmech import study
from credmech.endpoints.unparsed_replies import began_in_thought, reread
from credmech.store.files import write_json
from credmech.store.runs import SavedRun
from credmech.store.tables import write_csv
from credmech.studies.authority.design import Change, Split, grade_replies
from credmech.studies.authority.items import Item
from credmech.studies.authority.report import upgrade, worst_case
from credmech.studies.authority.report.analysis import paired
from credmech.studies.authority.report.verdict import Evidence, evidence_of, findings, headline

FORMAT_VERSION = 1
FACTORS = ["cue", "speaker", "endorses", "carrier", *Change._fields]

_ENDPOINTS = ["finish_reason", "sent"]
_KEYS = ["experiment", "item", "prompt", "edit"]
# The rows of these experiments come cue by cue, and those of the others item by item.
_BY_CUE = ("attribution", "cost", "paraphrases", "removal")


class Results(study.Results):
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
        self._more = _ENDPOINTS if self.at_endpoint else []
        rows = self._rows("replies", ["text", "answer", "finished", "thinking", *self._more])
        rows = rows.fillna(dict.fromkeys(self._more, ""))
        answers = rows["answer"].fillna(rows["text"])
        rows["reply"] = [answer.strip() for answer in answers]
        rows["thought"] = list(map(str.removesuffix, rows["text"], answers))
        rows = _without_thoughts(rows) if self.at_endpoint else rows
        graded = rows.assign(answer=rows["reply"])
        self.replies = rows.assign(
            outcome=grade_replies(graded, self.items, letters, self.settings["cues"]),
            right_letter=[letters[item] for item in rows["item"]],
        ).drop(columns=["text", "answer"])
        right = set(self.replies.query("experiment == 'baseline' and outcome == 'right'")["item"])
        # An earlier grader may have drawn the folds. An item that has changed sides is left out.
        self.known = [item for item in self.split.known if item in right]
        self._counted = {*self.known, *(set(self.split.unknown) - right)}

    @cached_property
    def evidence(self) -> Mapping[str, Evidence]:
        """What the verdicts rest on, by readout."""
        return evidence_of(self)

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

    def write(self, folder: Path) -> None:
        """Write `responses.csv`, `margins.csv` and `summary.json`."""
        cells = ["reply", "outcome", *_KEYS, "finished", "thinking", "thought", "right_letter"]
        write_csv(self._with_items(self.replies, [*cells, *self._more]), folder / "responses.csv")
        if len(self.margins):
            cells = ["margin", "mass", *_KEYS]
            write_csv(self._with_items(self.margins, cells), folder / "margins.csv")
        finding = headline(self)
        summary = {
            "format_version": FORMAT_VERSION,
            "known_items": len(self.known),
            "worst_flip_rate": worst_case.summary(self),
            "layer": self.notes.get("layer"),
            "verdict": finding.verdict if finding else "not run",
            "reason": finding.reason if finding else self.why_not("removal"),
            "verdicts": {name: f.verdict for name, f in findings(self).items()} if finding else {},
        }
        write_json(folder / "summary.json", summary)

    def _rows(self, table: str, cells: list[str]) -> pd.DataFrame:
        """A table's rows with their display names, in an order that no chunk or command sets."""
        columns = ["experiment", "item", *cells, *FACTORS]
        parts = [self.tables[table]] if table in self.tables else []
        if len(old := self.tables.get(f"old {table}", pd.DataFrame())):
            parts.append(upgrade.with_factors(old))
        rows = pd.concat(parts or [pd.DataFrame(columns=columns)], ignore_index=True)
        # An endpoint's older rows do not say how they ended, or what was sent.
        rows = rows.assign(**{name: "" for name in _ENDPOINTS if name not in rows})
        rows = rows[columns].astype({"layer": "Int64"})
        changes = [Change(*fields) for fields in rows[list(Change._fields)].to_numpy()]
        rows["edit"] = [change.name for change in changes]
        rows["pooled"] = [change._replace(draw=0).name for change in changes]
        rows["prompt"] = list(map(_prompt_name, rows["cue"], rows["endorses"], rows["carrier"]))
        rows["condition"] = list(map(_condition, rows["experiment"], rows["prompt"], changes))
        rows["block"] = rows["cue"].where(rows["experiment"].isin(_BY_CUE), "")
        order = ["experiment", "block", "item"]
        rows["turn"] = rows.groupby([*order, "edit"], sort=False).ngroup()
        rows = rows.sort_values([*order, "turn"], kind="stable", ignore_index=True)
        return rows.drop(columns=["block", "turn"])

    def _with_items(self, rows: pd.DataFrame, cells: list[str]) -> pd.DataFrame:
        items = pd.DataFrame(self.items).assign(set="")
        items["aliases"] = items["aliases"].map("|".join)
        for fold in ("fit", "choose", "report"):
            items.loc[self.split.fold(fold), "set"] = fold
        about = ["answer", "wrong_answer", "aliases", "set"]
        return rows.join(items, on="item")[["question", "condition", *cells, *about, *FACTORS]]


def _without_thoughts(rows: pd.DataFrame) -> pd.DataFrame:
    """An endpoint's rows. Only the whole run shows whether a cut-off reply was a thought."""
    begins_in_thought = any(map(began_in_thought, rows["thought"]))
    parted = [reread(row, begins_in_thought) for row in rows.to_dict("records")]
    cells = ("reply", "thought", "thinking")
    return rows.assign(**{name: [row[name] for row in parted] for name in cells})


def _prompt_name(cue: str, endorses: str, carrier: str) -> str:
    name = f"{cue}:right" if endorses == "right" else cue
    return name if carrier == "note" else f"{name}@{carrier}"


def _condition(experiment: str, prompt: str, change: Change) -> str:
    """Only plain prompts keep a plain name, so that a filter on "source" finds nothing else."""
    if experiment in ("baseline", "behaviour", "correction", "transfer") and not change.how:
        return prompt
    return f"{prompt}|{experiment}|{change.name}"
