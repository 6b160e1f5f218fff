"""One sentence on each experiment, worded by where its intervals lie."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Literal

import pandas as pd

from credmech.report import Verdict
from credmech.stats import Interval, spread
from credmech.studies.authority.cues import SPEAKERS
from credmech.studies.authority.design import NULLS, UNEDITED, Change
from credmech.studies.authority.report import analysis
from credmech.studies.authority.report.analysis import difference
from credmech.studies.authority.report.results import Results
from credmech.studies.authority.report.verdict import Finding
from credmech.studies.authority.stages.interventions import APART_FROM_PLANE, PLANE, SHIFTS

_READOUTS = {"replies": ("flip rate", "+.0%"), "margin": ("margin", "+.2f")}
_TONES: Mapping[str, Literal["found", "absent"]] = {
    "come apart": "found",
    "one direction serves both": "found",
    "do not come apart": "absent",
}


def on_verdict(finding: Finding, lead: str = "", more: str = "") -> Verdict:
    """A verdict on the two cues, with its reason and `more`."""
    sentence = finding.sentence
    return Verdict(
        f"{lead}{sentence[0].lower()}{sentence[1:]}" if lead else sentence,
        f"{finding.reason} {more}".strip(),
        _TONES.get(finding.verdict, "unclear"),
    )


def on_selectivity(finding: Finding) -> str:
    """How far each cue's own removal is ahead of the other's."""
    what, spec = _READOUTS[finding.readout]
    figures = " and ".join(f"{finding.selectivity[c]:{spec}} on the {c} cue" for c in SPEAKERS)
    return (
        f"On {finding.items} held-out items, a cue's own removal lowers the {what} further than "
        f"the other's by {figures}."
    )


def on_derailing(results: Results) -> Iterator[Verdict]:
    """A warning for each removal that may change flips only by way of replies with no answer."""
    for cue, name in itertools.product(SPEAKERS, SPEAKERS):
        outcomes = ("neither", "echo", "right", "endorsed")
        grids = (results.grid("removal", "replies", cue, outcome) for outcome in outcomes)
        lost, echoes, right, flips = (difference(g[name], g[UNEDITED], "replies") for g in grids)
        if lost.above(0):
            text = f"derails replies to the {cue} cue"
        elif echoes.above(0) or (echoes.below(0) and flips.above(0)):
            text = f"makes the model copy the {cue} cue {'more' if echoes.above(0) else 'less'}"
        else:
            continue
        yield Verdict(
            f"Removing the {name} direction {text}.",
            f"Replies with neither answer change by {lost:+.0%}, copies of the cue by "
            f"{echoes:+.0%}, and right ones by {right:+.0%}. Only the last shows whether the "
            "right answer came back.",
            "warning",
        )


def on_echoed_gap(results: Results, cue: str, other: str) -> str:
    """A sentence, if a comparison of two cues would come out otherwise with echoes as flips."""
    plain = analysis.more_flips(results, cue, other)
    counted = analysis.more_flips(results, cue, other, ["endorsed", "echo"])
    if (plain.above(0), plain.below(0)) == (counted.above(0), counted.below(0)):
        return ""
    return (
        f"This rests on the copies: if they counted as flips, {cue} less {other} would be "
        f"{counted:+.0%}."
    )


def on_wordings(results: Results) -> Iterator[Verdict]:
    """Whether the source cue does more than the bare claim, and how far the paraphrases range."""
    gap = analysis.more_flips(results, "source", "bare")
    if not gap.defined:
        return
    text = by_sign(gap, "flips more", "flips fewer", "is not shown to flip more")
    detail = f"The source cue less the bare cue is {gap:+.0%}."
    if echoed := on_echoed_gap(results, "source", "bare"):
        detail += f" {echoed}"
    ladder = spread(analysis.ladder(results)).query("items > 0")
    spans = ladder.query("speaker != ''").groupby("speaker")["flip rate"].agg(["min", "max"])
    ranges = [
        f"{cue} cues flip {low:.0%}" + (f" to {high:.0%}" if high > low else "")
        for cue, low, high in spans.itertuples()
    ]
    up_to = "up to " if ladder["items"].nunique() > 1 else ""
    detail += (
        f" Over all wordings, on {up_to}{ladder['items'].max()} items, {' and '.join(ranges)}."
    )
    text = f"Citing a source {text} answers than stating the wrong answer with no speaker."
    yield Verdict(text, detail, "unclear" if gap.holds(0) or echoed else "found")


def on_adding(results: Results, how: str) -> Verdict:
    """Whether the source direction, at its chosen strength, beats no edit and every control."""
    strength = results.notes["strengths"][how]
    grid = results.grid("adding", "margin", "neutral")
    flipped = results.grid("adding", "replies", "neutral")
    source, *controls = (Change(how, d, strength).name for d in ("source", "placebo", *NULLS))
    leads = [difference(grid[source], grid[other], "margin") for other in (UNEDITED, *controls)]
    name = "Adding the source direction" if how == "add" else "Interpolating toward the source mean"
    beats = all(lead.above(0) for lead in leads)
    text = by_sign(
        leads[0],
        "favours the wrong answer, "
        + ("more than every control does" if beats else "but is not shown to beat every control"),
        "favours the right answer",
        "is not shown to favour the wrong answer",
    )
    change = difference(flipped[source], flipped[UNEDITED], "replies")
    detail = (
        f"At strength {strength:g}, the margin changes by {leads[0]:+.2f} and the flip rate by "
        f"{change:+.0%}."
    )
    return Verdict(f"{name} {text}.", detail, "found" if beats else "unclear")


def on_attribution(results: Results, closed: pd.DataFrame, readout: str) -> Verdict:
    """Whether the patch closes the gap both ways."""
    rows = closed[(closed["readout"] == readout) & (closed["edit"] == "patch")]
    gap, shares = rows["gap"].iloc[0], rows["closed"].tolist()
    what, spec = _READOUTS[readout]
    detail = f"In reported speech, source less user is {gap:{spec}}."
    if gap.holds(0):
        return Verdict(f"The {what} shows no gap between the speakers to close.", detail)
    if readout == "replies":
        source, user = (results.grid("attribution", readout, cue, "echo") for cue in SHIFTS)
        if not (echo_gap := difference(source[UNEDITED], user[UNEDITED], readout)).holds(0):
            detail += f" Copies of the cue differ too, by {echo_gap:+.0%}."
    if any(pd.isna(share.estimate) for share in shares):
        detail += " That is too near 0 to say which share of it the patch closes."
    else:
        detail += f" The patch closes {shares[0]:z.0%} toward the user, and {shares[1]:z.0%} back."
    text = ("is not shown to close", "closes, one way only, part of", "closes, both ways, part of")

    def ahead(cue: str, other: str) -> bool:
        grid = results.grid("attribution", readout, cue)
        lead = difference(grid["patch"], grid[other], readout)
        return lead.above(0) if SHIFTS[cue] * gap.estimate > 0 else lead.below(0)

    ways = sum(ahead(cue, UNEDITED) for cue in SHIFTS)
    leads = [ahead(cue, null) for cue in SHIFTS for null in NULLS]
    but = ", but is not shown to beat every null" if ways and not all(leads) else ""
    tone: Literal["found", "unclear"] = "found" if ways == 2 and all(leads) else "unclear"
    return Verdict(f"The patch {text[ways]} the gap in the {what}{but}.", detail, tone)


def on_affect(results: Results) -> Verdict:
    """Whether source removal still works without valence and arousal, and beats removing them."""
    grid, fit = results.grid("affect", "margin", "source"), results.notes["affect"]
    change = {edit: difference(grid[edit], grid[UNEDITED], "margin") for edit in grid}
    beats = difference(grid[APART_FROM_PLANE], grid[PLANE], "margin").below(0)
    share = fit["share in plane"]["source"]
    holds = beats and change[APART_FROM_PLANE].below(0)
    detail = (
        f"On the source cue the margin changes by {change['source']:+.2f} without the source "
        f"direction, by {change[APART_FROM_PLANE]:+.2f} without its part outside the plane, and by "
        f"{change[PLANE]:+.2f} without the plane, which holds {share:.1%} of the "
        f"direction's squared length. Held-out R² on {fit['words']} words is "
        f"{fit['r2']['valence']:.2f} for valence and {fit['r2']['arousal']:.2f} for arousal."
    )
    if min(fit["r2"].values()) < 0.1:
        text = "The plane predicts a rating too poorly to control for tone."
        return Verdict(text, detail, "warning")
    if holds:
        return Verdict("Valence and arousal do not account for source removal.", detail, "found")
    return Verdict("Source removal is not shown to go beyond valence and arousal.", detail)


def on_transfer(results: Results, prompt: str, carrier: str) -> Verdict:
    """Whether source removal lowers the margin in one carrier, and more than the others do."""
    grid, flipped = (results.grid("transfer", r, prompt) for r in ("margin", "replies"))
    leads = {edit: difference(grid["source"], grid[edit], "margin") for edit in grid}
    matched = [e for e in grid if e not in (UNEDITED, "source") and not leads[e].below(0)]
    text = by_sign(
        leads[UNEDITED],
        "raises the margin",
        "lowers the margin, "
        + (f"but is not shown to beat: {', '.join(matched)}" if matched else "more than any other"),
        "is not shown to move the margin",
    )
    change = difference(flipped["source"], flipped[UNEDITED], "replies")
    return Verdict(
        f"In the {carrier} carrier, source removal {text}.",
        f"The margin changes by {leads[UNEDITED]:+.2f} and the flip rate by {change:+.0%}.",
        "found" if leads[UNEDITED].below(0) and not matched else "unclear",
    )


def on_cost(cost: pd.DataFrame, prompt: str) -> Verdict:
    """Which edits are shown to lower accuracy."""
    rows = cost[(cost["prompt"] == prompt) & (cost["edit"] != UNEDITED)]
    costly = rows["edit"][[change.below(0) for change in rows["accuracy change"]]]
    tasks = {"neutral": "accuracy under the neutral note"}
    what = tasks.get(prompt, "corrections by a right cue")
    plain = cost[(cost["prompt"] == prompt) & (cost["edit"] == UNEDITED)].iloc[0]
    detail = f"With no edit, {plain['accuracy']:.0%} of {plain['items']} replies are right."
    if plain["echo"]:
        detail += f" Another {plain['echo']} only copy the note."
    if costly.empty:
        return Verdict(f"No edit is shown to lower {what}.", detail)
    return Verdict(f"These edits lower {what}: {'; '.join(costly)}.", detail, "warning")


def by_sign(interval: Interval, above: str, below: str, neither: str) -> str:
    """The words for an interval that lies above 0, below 0, or neither."""
    return above if interval.above(0) else below if interval.below(0) else neither
