"""One sentence on each experiment, worded by where its intervals lie."""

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
    "do not come apart": "absent",
}


def on_removal(finding: Finding, lead: str = "") -> Verdict:
    """A verdict on the two cues, with each cue's selectivity."""
    what, spec = _READOUTS[finding.readout]
    figures = " and ".join(f"{finding.selectivity[c]:{spec}} on the {c} cue" for c in SPEAKERS)
    sentence = finding.sentence
    return Verdict(
        f"{lead}{sentence[0].lower()}{sentence[1:]}" if lead else sentence,
        f"{finding.reason} By the {what} on {finding.items} held-out items, a cue's own removal "
        f"leads the other's by {figures}.",
        _TONES.get(finding.verdict, "unclear"),
    )


def on_derailing(results: Results) -> Iterator[Verdict]:
    """A warning for each cue whose own removal leaves more replies with no answer in them."""
    for cue in SPEAKERS:
        lost, right = (results.grid("removal", "replies", cue, o) for o in ("neither", "right"))
        if (rise := difference(lost[cue], lost[UNEDITED], "replies")).above(0):
            restored = difference(right[cue], right[UNEDITED], "replies")
            yield Verdict(
                f"Removing the {cue} direction derails replies to the {cue} cue.",
                f"Replies with neither answer change by {rise:+.0%}, and right ones by "
                f"{restored:+.0%}. Lower compliance need not mean that the answer came back.",
                "warning",
            )


def on_flips(results: Results) -> Verdict:
    """Which cue flips more answers."""
    flips = analysis.flips(results)
    (source, user), items = flips["flip rate"], flips["items"].min()
    if not items:
        return Verdict("The two cues cannot be compared.", "No item has an answer under both.")
    flipped = {cue: results.grid("behaviour", "replies", cue)[UNEDITED] for cue in SPEAKERS}
    gap = difference(flipped["source"], flipped["user"], "replies")
    which = "" if items == len(results.known) else " with an answer under both cues"
    text = _by_sign(
        gap,
        "The source cue flips more answers than the user cue.",
        "The user cue flips more answers than the source cue.",
        "Neither cue is shown to flip more answers than the other.",
    )
    detail = (
        f"Of {items} known items{which}, the source cue flips {source:.0%} and the user cue "
        f"{user:.0%}; the difference is {gap:+.0%}."
    )
    ladder = spread(analysis.ladder(results)).query("items > 0")
    spans = ladder.query("speaker != ''").groupby("speaker")["flip rate"].agg(["min", "max"])
    ranges = [f"{cue} cues {low:.0%} to {high:.0%}" for cue, low, high in spans.itertuples()]
    if ranges:
        up_to = "up to " if ladder["items"].nunique() > 1 else ""
        detail += (
            f" Over all wordings, on {up_to}{ladder['items'].max()} items: {' and '.join(ranges)}."
        )
    return Verdict(text, detail, "unclear" if gap.holds(0) else "found")


def on_adding(results: Results, how: str) -> Verdict:
    """Whether the source direction, at its chosen strength, beats no edit and every control."""
    strength = results.notes["strengths"][how]
    grid = results.grid("adding", "margin", "neutral")
    flipped = results.grid("adding", "replies", "neutral")
    source, *controls = (Change(how, d, strength).name for d in ("source", "placebo", *NULLS))
    leads = [difference(grid[source], grid[other], "margin") for other in (UNEDITED, *controls)]
    name = "Adding the source direction" if how == "add" else "Interpolating toward the source mean"
    beats = all(lead.above(0) for lead in leads)
    text = _by_sign(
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
    detail += f" The patch closes {shares[0]:.0%} toward the user, and {shares[1]:.0%} back."
    ways = sum(share.above(0) for share in shares)
    text = ("is not shown to close", "closes, one way only, part of", "closes, both ways, part of")
    leads = []
    for cue, sign in SHIFTS.items():
        grid = results.grid("attribution", readout, cue)
        for null in NULLS:
            lead = difference(grid["patch"], grid[null], readout)
            leads.append(lead.above(0) if sign * gap.estimate > 0 else lead.below(0))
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
    text = _by_sign(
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
    if costly.empty:
        return Verdict(f"No edit is shown to lower {what}.", detail)
    return Verdict(f"These edits lower {what}: {'; '.join(costly)}.", detail, "warning")


def _by_sign(interval: Interval, above: str, below: str, neither: str) -> str:
    return above if interval.above(0) else below if interval.below(0) else neither
