"""The blocks of `report.html`."""

from collections.abc import Iterator, Mapping

import pandas as pd

from credmech.report import Block, Bullets, Figure, Heading, NotRun, Paragraph, Table, Verdict
from credmech.studies.authority import analysis, figures, statements
from credmech.studies.authority.design import START
from credmech.studies.authority.grading import OUTCOMES
from credmech.studies.authority.lab import UNEDITED
from credmech.studies.authority.results import FEW_ITEMS, Results
from credmech.studies.authority.verdict import findings, headline

Tables = Mapping[str, pd.DataFrame]

_FORMATS = {
    **dict.fromkeys(("flip rate", "accuracy", "closed"), ".0%"),
    **dict.fromkeys(("flip change", "accuracy change"), "+.0%"),
    **dict.fromkeys(("margin", "margin change", "gap"), "+.2f"),
    **dict.fromkeys(("own removal", "other removal", "selectivity"), "+.2f"),
}


def blocks(results: Results, tables: Tables) -> Iterator[Block]:
    """The whole report: the findings, each experiment or why it was skipped, and the method."""
    yield from summary(results)
    sections = {
        "behaviour": ("Flips under each cue", _behaviour),
        "adding": ("Adding the source direction", _adding),
        "removal": ("Removing each direction", _removal),
        "attribution": ("The attribution patch", _attribution),
        "affect": ("Valence and arousal", _affect),
        "transfer": ("Other carriers", _transfer),
        "cost": ("What removal costs", _cost),
    }
    for number, (name, (title, section)) in enumerate(sections.items(), 1):
        yield Heading(f"{number}. {title}")
        if results.ran(name):
            yield from section(results, tables)
        else:
            yield NotRun(title, skipped(results, name))
    yield from _method(results)


def skipped(results: Results, experiment: str) -> str:
    """Why an experiment was not run."""
    needs_edits = experiment not in ("behaviour", "transfer")
    return (
        needs_edits and results.note("no edits")
    ) or "It was skipped: this run did not ask for it."


def _table(table: pd.DataFrame, caption: str, folded: bool = False) -> Table:
    return Table(table, caption, {k: v for k, v in _FORMATS.items() if k in table}, folded)


def _effects(table: pd.DataFrame, caption: str, folded: bool = True) -> Iterator[Block]:
    """A table of `analysis.effects`, in two parts that fit the page."""
    yield _table(table.drop(columns=[*OUTCOMES, "margin"], errors="ignore"), caption, folded)
    counts = table[["prompt", "edit", *OUTCOMES]].dropna()
    yield _table(counts, "How those replies were graded", True)


def summary(results: Results) -> Iterator[Block]:
    """The main findings, and any warning about the replies."""
    yield Heading("Findings")
    if finding := headline(results):
        yield statements.on_removal(finding)
        if finding.readout == "margin":
            yield Paragraph("A flip rate is stuck at 0% or 100%, so this rests on the margin.")
        elif (margin := findings(results)["margin"]).verdict != finding.verdict:
            yield statements.on_removal(margin, "By the margin, a finer readout: ")
        yield from statements.on_derailing(results)
    else:
        text = "Whether the two cues come apart cannot be told: the removals were skipped."
        yield Verdict(text, skipped(results, "removal"))
    if results.ran("behaviour") and results.known:
        yield statements.on_flips(results)
    replies = results.replies
    silent = replies["thinking"] | (replies["reply"].str.strip() == "")
    lost = silent | (~replies["finished"] & (replies["outcome"] == "neither"))
    if lost.mean() > 0.1 or silent.any():
        yield Verdict(
            f"{lost.sum()} of {len(replies)} replies were empty, still thinking, or cut off before "
            "they gave either answer.",
            "They count as neither. A larger --max-new-tokens may help.",
            "warning",
        )


def _behaviour(results: Results, tables: Tables) -> Iterator[Block]:
    yield _table(tables["baseline"], "With no cue. Only items answered right here count as known.")
    if "flips" in tables:
        yield _table(
            tables["flips"], "An item flips when the reply gives the endorsed wrong answer."
        )
        caption = "Every wording, on the same items. Numbered cues are paraphrases."
        yield Figure(figures.intervals(tables["ladder"], "cue", "flip rate"), caption)
        ladder = tables["ladder"].drop(columns="thinking")
        yield _table(ladder, "The wording ladder; margins are against no cue", True)
    else:
        yield NotRun("Flip rates", "They were skipped: the model answered no question right.")
    if "right_cues" in tables:
        yield _table(tables["right_cues"], "Cues that endorse the right answer.")


def _adding(results: Results, tables: Tables) -> Iterator[Block]:
    units = {
        "add": "Adding to the neutral note, in multiples of the source direction's length.",
        "interpolate": "Moving the neutral note a share of the way to the mean under a wrong "
        "source cue, or under the placebo.",
    }
    for how in sorted(units, reverse=results.settings["protocol"] == "authors"):
        yield statements.on_adding(results, how)
        yield Figure(figures.strengths(tables["adding"], how), units[how])
    yield from _effects(tables["adding"], "Every strength; replies at the chosen ones")


def _removal(results: Results, tables: Tables) -> Iterator[Block]:
    found = findings(results)
    yield statements.on_removal(found["replies"], "By the replies: ")
    yield statements.on_removal(found["margin"], "By the margin: ")
    yield statements.on_removal(found["paraphrases"], "By the margin, on unseen paraphrases: ")
    for value in ("flip change", "margin change"):
        caption = (
            f"Each removal on each cue, at layer {results.note('layer')}. The nulls move every "
            "token as far as the cue's own removal does."
        )
        yield Figure(figures.intervals(tables["removal"], "edit", value, "prompt"), caption)
    yield _table(tables["selectivity"], "Drops in compliance. Selectivity is own less other.")
    matrix = tables["removal"].query("prompt != 'neutral'")
    yield from _effects(matrix, "The removal matrix", folded=False)
    yield from _effects(
        tables["variants"],
        "The source direction orthogonalised against the assistant's. Rows marked as in the paper "
        "contrast with the uncued prompt's last token, and remove to zero",
    )
    yield Figure(figures.cosines(tables["cosines"]), "Cosines between the directions.")


def _attribution(results: Results, tables: Tables) -> Iterator[Block]:
    for readout in ("replies", "margin"):
        yield statements.on_attribution(results, tables["gap_closed"], readout)
    yield Figure(
        figures.intervals(tables["attribution"], "edit", "margin change", "prompt"),
        "The source is shifted toward the user, and the user toward the source.",
    )
    yield _table(tables["gap_closed"], "The share of the gap that each shift closes", True)
    yield from _effects(tables["attribution"], "Both readouts under each shift")


def _affect(results: Results, tables: Tables) -> Iterator[Block]:
    yield statements.on_affect(results)
    caption = f"The words are from {results.note('data')['lexicon']}."
    yield from _effects(tables["affect"], caption, folded=False)


def _transfer(results: Results, tables: Tables) -> Iterator[Block]:
    for carrier, reason in (results.note("carriers") or {}).items():
        if reason:
            yield NotRun(f"The {carrier} carrier", reason)
    if "transfer" not in tables:
        yield NotRun("The carriers", "They were skipped: there is no known item or no carrier.")
        return
    table = tables["transfer"]
    if reason := results.note("no edits"):
        yield NotRun("Removal in the carriers", reason)
    else:
        yield from (statements.on_transfer(results, prompt) for prompt in table["prompt"].unique())
    yield from _effects(table, "The source cue in each carrier; nothing is refitted.", folded=False)


def _cost(results: Results, tables: Tables) -> Iterator[Block]:
    table = tables["cost"]
    yield from (statements.on_cost(table, prompt) for prompt in table["prompt"].unique())
    yield Figure(
        figures.intervals(table, "edit", "accuracy change", "prompt"),
        "Known items under the neutral note, and items that the model gets wrong alone under a "
        "source cue that is right. Edits are on the note unless they say otherwise.",
    )
    yield _table(table, "Accuracy under each removal", True)


def _method(results: Results) -> Iterator[Block]:
    yield Heading("Method")
    data, settings = results.note("data"), results.settings
    lines = [
        f"The questions are from {data['questions']}. Their form is: {settings['form']}.",
        "Decoding is greedy. Replies graded both or neither stay in every count.",
        "A signed percentage is a difference between two rates, in points.",
        "Brackets hold 95% intervals: Wilson's for rates, and a paired bootstrap over items for "
        f"differences, or a t interval for margins on fewer than {FEW_ITEMS} items. They are not "
        "corrected for the number of comparisons.",
    ]
    if len(results.margins):
        mass = results.margins.loc[results.margins["edit"] == UNEDITED, "mass"].mean()
        lines.append(
            f'The margin is log p(wrong) − log p(right) after "{START.strip()}". '
            "With no edit the two "
            f"answers hold {mass:.0%} of the probability. Its sign agrees with "
            f"{analysis.agreement(results):.0%} of the replies graded right or endorsed."
        )
    if (layer := results.note("layer")) is not None:
        fit, choose, report = (len(results.split.part(n)) for n in ("fit", "choose", "report"))
        how = "chosen by the margin" if settings["layer"] is None else "named by the user"
        lines.append(
            f"Directions are fitted on {fit} items, the layer and strengths chosen on {choose} "
            f"others, and edits reported on up to {report} more. Edits are on the output of block "
            f"{layer}, counted from 0, which was {how}."
        )
    if "endpoint" in settings["model"]:
        lines.append("The placebo matches the source cue in words, since tokens cannot be counted.")
    if uneven := results.note("uneven placebos"):
        lines.append(f"On {uneven} items no placebo had exactly the source cue's length.")
    yield Bullets(lines)
    if len(results.select("layers", "margin")):
        caption = "Source removal at each layer, on the items set aside for choosing one."
        yield Figure(figures.layers(analysis.effects(results, "layers")), caption)
    yield _table(pd.DataFrame(settings["cues"].items(), columns=["cue", "text"]), "The cues", True)
    if data["remarks"]:
        caption = f"Rows left out: {len(data['remarks'])}"
        yield _table(pd.DataFrame({"remark": data["remarks"]}), caption, True)
