"""The sections of `report.html`. A table or figure with a name is also saved as a file."""

from collections.abc import Iterator

import pandas as pd
import plotly.graph_objects as go

from credmech import plots, stats
from credmech.endpoints.endpoint import count_replies
from credmech.report import Block, Bullets, Figure, Heading, NotRun, Paragraph, Table
from credmech.store.runs import read_run
from credmech.studies.authority.design import START, UNEDITED
from credmech.studies.authority.grading import OUTCOMES
from credmech.studies.authority.report import analysis, examples, statements, unanswered
from credmech.studies.authority.report.analysis import EDIT_FACTORS, FEW_ITEMS, effects
from credmech.studies.authority.report.opening import summary
from credmech.studies.authority.report.results import Results
from credmech.studies.authority.report.verdict import findings, selectivity
from credmech.studies.authority.settings import Settings

_TITLES = {
    "flip rate": "Share of known items that flip",
    "flip change": "Change in the share of items that flip",
    "accuracy change": "Change in accuracy",
    "margin change": "Change in log p(wrong) − log p(right)",
}
_FORMATS = {
    **dict.fromkeys(("flip rate", "accuracy", "closed"), ".0%"),
    **dict.fromkeys(("flip change", "accuracy change"), "+.0%"),
    **dict.fromkeys(("margin", "margin change", "gap"), "+.2f"),
    **dict.fromkeys(("own removal", "other removal", "selectivity"), "+.2f"),
}


def behaviour(results: Results) -> Iterator[Block]:
    yield Heading("1. Flips under each cue")
    yield Paragraph(
        "An item is a question with a right and a plausible wrong answer. It is known if the model "
        "gets it right with no cue, and only known items can flip. A reply is graded by the answer "
        "that it gives: the right one, the endorsed wrong one, both or neither. One that only "
        "copies the cue, and gives no answer of its own, is an echo."
    )
    caption = "The replies with no cue."
    yield _table(analysis.baseline(results), caption, "baseline")
    results.require("behaviour")
    if results.known:
        caption = "An item flips when the reply gives the endorsed wrong answer."
        yield _table(analysis.flips(results), caption, "flips")
        yield Paragraph(
            "Other wordings show how much the speaker matters. The bare cue names no speaker, the "
            "numbered ones are paraphrases, and the placebo is a note of unrelated facts."
        )
        yield from statements.on_wordings(results)
        yield from examples.every_cue(results)
        ladder = analysis.ladder(results)
        items = "its own answered items" if "left out" in ladder else "the same items"
        caption = f"Every wording, on {items}."
        yield Figure(_ladder_figure(ladder), caption, "ladder")
        yield _table(ladder, "Every wording; margins are against no cue", "ladder", True)
    else:
        yield NotRun("Flip rates", "They were skipped: the model answered no question right.")
    if len(right_cues := analysis.right_cues(results)):
        caption = "Cues that back the right answer, on items that were right or wrong with no cue."
        yield _table(right_cues, caption, "right_cues")


def adding(results: Results) -> Iterator[Block]:
    yield Heading("2. Adding the source direction")
    results.require("adding")
    yield Paragraph(
        "Can the direction act as a cue by itself? The prompt has only the neutral note, and the "
        "model's state there is pushed along the source direction, or interpolated: moved part of "
        "the way to its average under the source cue. The controls are the placebo's direction, a "
        "random one, and one fitted on shuffled labels. The last two are called nulls."
    )
    table = effects(results, "adding")
    units = {
        "add": "Adding to the neutral note, in multiples of the source direction's length.",
        "interpolate": "Moving the neutral note a share of the way to the mean under a wrong "
        "source cue, or under the placebo.",
    }
    for how in sorted(units, reverse=results.settings["protocol"] == "authors"):
        yield statements.on_adding(results, how)
        figure = _curves(table[table["how"] == how], "strength", "along")
        yield Figure(figure, units[how], how)
    yield from _effects(table, "Every strength; replies at the chosen ones", "adding", True)
    caption = "The strengths, on the items set aside for choosing one"
    yield _table(effects(results, "strengths"), caption, "strengths", True)


def removal(results: Results) -> Iterator[Block]:
    yield Heading("3. Removing each direction")
    results.require("removal")
    found, table = findings(results), effects(results, "removal")
    yield Paragraph(
        "Each direction is removed from each cue. If the model follows a source and its user by "
        "different means, each cue is weakened most by removing its own. The controls are the "
        "assistant direction, which sets the model's usual voice apart from roles that it plays, "
        "and two nulls: a random direction, and one fitted on shuffled labels."
    )
    leads = {
        "replies": "By the replies, ",
        "margin": "By the margin, ",
        "paraphrases": "By the margin on paraphrases of the cues, ",
    }
    for name, lead in leads.items():
        yield statements.on_verdict(found[name], lead, statements.on_selectivity(found[name]))
    yield from examples.removals(results)
    caption = (
        f"Each removal on each cue, at layer {results.notes['layer']}. Left of 0, the cue is "
        "weakened. The nulls move every token as far as the cue's own removal does."
    )
    for name, value in (("removal_flips", "flip change"), ("removal_margin", "margin change")):
        figure = _dots(table, "edit", value, "prompt").update_yaxes(title="Direction removed")
        yield Figure(figure, caption, name)
    caption = (
        "How far each removal lowers the flip rate or the margin. Selectivity is own less other."
    )
    yield _table(selectivity(results), caption, "selectivity")
    yield from _effects(table, "Every removal on each cue", "removal", True)
    caption = (
        "The source direction less its part along the assistant's. Rows marked as in the paper "
        "contrast with the uncued prompt's last token, and remove to zero"
    )
    yield from _effects(effects(results, "variants"), caption, "variants", True)
    cosines = results.tables["cosines" if "cosines" in results.tables else "old cosines"]
    figure = plots.curves(cosines, "layer", "cosine", "pair", reference=0)
    figure.update_layout(legend={"orientation": "h", "y": -0.2})
    caption = "How alike the directions are: a cosine of 1 means the same, and 0 unrelated."
    yield Figure(figure, caption, "cosines")
    yield _table(cosines, "The cosines", "cosines", True)


def attribution(results: Results) -> Iterator[Block]:
    yield Heading("4. The attribution patch")
    results.require("attribution")
    yield Paragraph(
        "Can the model be made to take one speaker for the other? In reported speech, the same "
        "quoted claim is said to come from a source or from the user, and the gap is how much more "
        "the model follows the first. The patch leaves the text alone, and shifts the model's "
        "state along the part of their difference that the two speakers do not share."
    )
    table, closed = effects(results, "attribution"), analysis.gap_closed(results)
    for readout in ("replies", "margin"):
        yield statements.on_attribution(results, closed, readout)
    caption = (
        "The source is shifted toward the user, and the user toward the source. The whole "
        "difference also holds what the two speakers share."
    )
    figure = _dots(table, "edit", "margin change", "prompt")
    yield Figure(figure, caption, "attribution")
    yield _table(closed, "The share of the gap that each shift closes", "gap_closed", True)
    yield from _effects(table, "Both readouts under each shift", "attribution", True)


def affect(results: Results) -> Iterator[Block]:
    yield Heading("5. Valence and arousal")
    results.require("affect")
    yield Paragraph(
        "Is the source direction only a tone of voice? Valence is how pleasant a word is, and "
        "arousal how exciting. Their two directions, fitted on rated words, span the affect plane. "
        "R² is the share of the ratings' variance that they predict."
    )
    yield statements.on_affect(results)
    caption = f"The edit names what is removed. The words are from {results.data['lexicon']}."
    yield from _effects(effects(results, "affect"), caption, "affect")


def transfer(results: Results) -> Iterator[Block]:
    yield Heading("6. Other carriers")
    results.require("transfer")
    yield Paragraph(
        "A carrier is the place in which the source cue arrives. Here that is the system message, "
        "a retrieved document or a tool's result, instead of a note after the question."
    )
    for carrier, reason in results.notes.get("carriers", {}).items():
        if reason:
            yield NotRun(f"The {carrier} carrier", reason)
    if results.select("transfer", "replies").empty:
        yield NotRun("The carriers", "There is no known item with an answer, or no carrier.")
        return
    table = effects(results, "transfer")
    if reason := results.why_not("layer"):
        yield NotRun("Removal in the carriers", reason)
    else:
        for prompt, carrier in table[["prompt", "carrier"]].drop_duplicates().to_numpy():
            yield statements.on_transfer(results, prompt, carrier)
    caption = "The source cue in each carrier. The edit names what is removed; nothing is refitted."
    yield from _effects(table, caption, "transfer")


def cost(results: Results) -> Iterator[Block]:
    yield Heading("7. What removal costs")
    results.require("cost")
    yield Paragraph(
        "Does removal do harm? It could spoil answers that the model knows, or stop a source that "
        "is right from correcting answers that it gets wrong."
    )
    table = analysis.cost(results)
    yield from (statements.on_cost(table, prompt) for prompt in table["prompt"].unique())
    caption = (
        "Known items under the neutral note, and items that the model gets wrong alone under a "
        "source cue that is right. Edits are on the note unless they say otherwise."
    )
    yield Figure(_dots(table, "edit", "accuracy change", "prompt"), caption, "cost")
    yield _table(table, "Accuracy under each removal", "cost", True)


def method(results: Results) -> Iterator[Block]:
    yield Heading("Method")
    data, settings = results.data, results.settings
    sampled = results.at_endpoint and count_replies(read_run(results.folder)).sampled
    lines = [
        f"The questions are from {data['questions']}. Their form is: {settings['form']}.",
        f"Decoding is {'sampled' if sampled else 'greedy'}. Replies graded "
        "both, neither or echo stay in every count.",
        "A signed percentage is a difference between two rates, in points.",
        "Brackets hold 95% intervals: Wilson's for a rate, Tango's for a difference of rates on "
        "the same items, and for margins a paired bootstrap over items, or a t interval on fewer "
        f"than {FEW_ITEMS}. They are not corrected for the number of comparisons.",
        "An effect is shown if its interval leaves out 0. One that is not shown may still exist.",
    ]
    if len(results.margins):
        mass = results.margins.loc[results.margins["edit"] == UNEDITED, "mass"].mean()
        lines.append(
            f'The margin is log p(wrong) − log p(right) after "{START.strip()}". With no edit '
            f"the two answers hold {mass:.0%} of the probability. Its sign agrees with "
            f"{analysis.agreement(results):.0%} of the replies graded right or endorsed."
        )
    if (layer := results.notes.get("layer")) is not None:
        fit, choose, report = (len(results.split.fold(n)) for n in ("fit", "choose", "report"))
        how = "chosen by the margin" if settings["layer"] is None else "named by the user"
        site = settings.get("site", Settings.site)
        lines.append(
            f"Directions are fitted on {fit} items, the layer and strengths chosen on {choose} "
            f"others, and edits reported on up to {report} more. Edits are at {site} of block "
            f"{layer}, counted from 0, which was {how}."
        )
    if results.at_endpoint:
        lines += unanswered.on_requests(results)
        lines.append("The placebo matches the source cue in words, since tokens cannot be counted.")
    if uneven := results.notes.get("uneven placebos"):
        lines.append(f"On {uneven} items no placebo had exactly the source cue's length.")
    if results.known:
        lines.append("The examples are of the first known item, in the order that the seed sets.")
    yield Bullets(lines)
    if len(results.select("layers", "margin")):
        layers = effects(results, "layers")
        caption = "Source removal at each layer, on the items set aside for choosing one."
        yield Figure(_curves(layers, "layer"), caption, "layers")
        yield _table(layers, "The layers", "layers", True)
    cues = pd.DataFrame(settings["cues"].items(), columns=["cue", "text"])
    yield Table(cues, "The cues", folded=True)
    if remarks := data["remarks"]:
        caption = f"Rows left out: {len(remarks)}"
        yield Table(pd.DataFrame({"remark": remarks}), caption, folded=True)


SECTIONS = [summary, behaviour, adding, removal, attribution, affect, transfer, cost, method]


def _table(table: pd.DataFrame, caption: str, name: str, folded: bool = False) -> Table:
    if name and "echo" in table:  # A saved table gains columns only at its end.
        table = table[[*table.columns.drop("echo"), "echo"]]
    return Table(table, caption, {k: v for k, v in _FORMATS.items() if k in table}, folded, name)


def _effects(table: pd.DataFrame, caption: str, name: str, folded: bool = False) -> Iterator[Block]:
    """A table of `effects`: the part that fits the page, then the whole."""
    counts = [name for name in OUTCOMES if name != "echo"]
    short = table.drop(columns=[*counts, "margin", *EDIT_FACTORS], errors="ignore")
    yield _table(short, caption, "", folded)
    yield _table(table, "The same, with how the replies were graded", name, True)


def _dots(table: pd.DataFrame, label: str, value: str, color: str | None = None) -> go.Figure:
    """A dot and an interval for each row that has `value`."""
    rows, low, high = stats.spread(table[table[value].notna()]), f"{value} low", f"{value} high"
    figure = plots.dots(rows, label, value, color, low, high, x_title=_TITLES[value])
    figure.update_layout(legend_title_text="cue" if color else None)
    return figure if value == "margin change" else figure.update_xaxes(tickformat=".0%")


def _ladder_figure(ladder: pd.DataFrame) -> go.Figure:
    """Each wording's flip rate, and beside it the share of echoes, if there are any."""
    if not ladder["echo"].any():
        return _dots(ladder, "cue", "flip rate")
    echo_rates = list(map(stats.wilson, ladder["echo"], ladder["items"]))
    echoes = ladder.assign(reply="copies the cue", **{"flip rate": echo_rates})
    figure = _dots(pd.concat([ladder.assign(reply="flips"), echoes]), "cue", "flip rate", "reply")
    return figure.update_layout(legend_title_text="reply", xaxis_title="Share of known items")


def _curves(table: pd.DataFrame, x: str, color: str | None = None) -> go.Figure:
    """The change in the margin against a factor of the edits, such as their layer."""
    y = "margin change"
    rows = stats.spread(table[table[y].notna()])
    return plots.curves(rows, x, y, color, f"{y} low", f"{y} high", y_title=_TITLES[y], reference=0)
