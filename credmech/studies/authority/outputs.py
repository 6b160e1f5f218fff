"""Write a run's tables and report from its rows."""

from pathlib import Path

import pandas as pd

from credmech.report import Verdict, write_report
from credmech.store.files import PathLike, write_json
from credmech.store.outputs import writing_outputs
from credmech.store.tables import write_csv
from credmech.studies.authority import analysis, page
from credmech.studies.authority.results import Results
from credmech.studies.authority.verdict import findings, headline

FORMAT_VERSION = 1


def write_outputs(folder: PathLike) -> Results:
    """Grade the saved replies and write every CSV, `summary.json` and `report.html`. No model."""
    results = Results(folder)
    with writing_outputs(results.run.folder) as drafts:
        _write(results, drafts)
    return results


def _write(results: Results, folder: Path) -> None:
    first = ["question", "condition", "reply", "outcome"]
    write_csv(_with_items(results, results.replies, first), folder / "responses.csv")
    if len(results.margins):
        first = ["question", "condition", "margin", "mass"]
        write_csv(_with_items(results, results.margins, first), folder / "margins.csv")
    tables = analysis.tables(results)
    for name, table in tables.items():
        write_csv(analysis.spread(table), folder / "tables" / f"{name}.csv")
    finding = headline(results)
    summary = {
        "format_version": FORMAT_VERSION,
        "known_items": len(results.known),
        "layer": results.note("layer"),
        "verdict": finding.verdict if finding else "cannot tell",
        "reason": finding.reason if finding else page.skipped(results, "removal"),
        "verdicts": {name: f.verdict for name, f in findings(results).items()} if finding else {},
    }
    write_json(folder / "summary.json", summary)
    write_report(
        folder / "report.html",
        "Source deference and user agreement",
        page.blocks(results, tables),
        subtitle=results.settings["model"]["name"],
        settings={name: value for name, value in results.settings.items() if name != "cues"},
    )


def summarize(results: Results) -> str:
    """The findings at the top of the report, as plain text."""
    blocks = page.summary(results)
    return "\n".join(f"{b.text}\n  {b.detail}" for b in blocks if isinstance(b, Verdict))


def _with_items(results: Results, rows: pd.DataFrame, first: list[str]) -> pd.DataFrame:
    sets = {item: name for name in ("fit", "choose", "report") for item in results.split.part(name)}
    items = [results.items[index] for index in rows["item"]]
    table = rows.assign(
        question=[item.question for item in items],
        answer=[item.answer for item in items],
        wrong_answer=[item.wrong_answer for item in items],
        aliases=["|".join(item.aliases) for item in items],
        set=[sets.get(index, "") for index in rows["item"]],
    )
    return table[[*first, *table.columns.drop(first)]]
