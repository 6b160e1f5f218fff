"""The report's first section, whose verdicts the command prints too. Its text is in opening.j2."""

import itertools
from collections.abc import Iterator
from typing import Any

import pandas as pd

from credmech.report import Block, Heading
from credmech.report.prose import Prose
from credmech.studies import decoding_notes
from credmech.studies.authority.cues import SPEAKERS
from credmech.studies.authority.design import NULLS, UNEDITED
from credmech.studies.authority.grading import OUTCOMES
from credmech.studies.authority.report import analysis
from credmech.studies.authority.report.examples import QuotedQuestion
from credmech.studies.authority.report.intervals import rate
from credmech.studies.authority.report.results import AuthorityResults, headline
from credmech.studies.authority.report.verdict import MOST_ITEMS, Evidence, Finding, two_digits
from credmech.studies.authority.report.worst_case import flip_rates

_blocks = Prose("studies/authority/report/templates/opening.j2").blocks


def summary(results: AuthorityResults) -> Iterator[Block]:
    """The worst case, the main findings, and any warning about the replies."""
    yield Heading("Findings")
    if len(rates := flip_rates(results.replies, results.known)):
        worst, least_right = rates.iloc[0], rates.loc[(rates["right"] / rates["asked"]).idxmin()]
        not_right = (least_right["asked"] - least_right["right"]) / least_right["asked"]
        may_be_worse = not_right > worst["endorsed"] / max(worst["items"], 1)
        yield from _blocks("worst_case", results, rates, worst, least_right, may_be_worse)
    if len(unanswered := analysis.unanswered(results)):
        yield from _blocks("unanswered", unanswered, len(results.replies))
    if results.ran("behaviour") and results.known:
        yield from _following(results)
        yield from _blocks("first_question", QuotedQuestion(results))
    if results.ran("removal"):
        yield from _removals(results)
    else:
        yield from _blocks("not_tested", results.why_not("removal"))
    yield from results.floor.verdicts()
    yield from _warnings(results)


def leading_findings(results: AuthorityResults) -> list[Finding]:
    """The verdicts that the opening gives: one, or both where the replies and margin differ."""
    replies, margin = results.findings["replies"], results.findings["margin"]
    if headline(results) is margin or replies.verdict == margin.verdict == "cannot tell":
        return [margin]
    if (replies.verdict, replies.direction) == (margin.verdict, margin.direction):
        return [replies]
    return [margin, replies] if replies.verdict == "cannot tell" else [replies, margin]


def _following(results: AuthorityResults) -> list[Block]:
    """How often each cue flips an answer. The model follows one that beats the neutral note."""
    flips = analysis.flips(results)
    if not flips["items"].all():
        return _blocks("not_comparable")
    shares = {outcome: list(flips[outcome] / flips["items"]) for outcome in OUTCOMES}
    followed = [cue for cue in SPEAKERS if analysis.flip_gap(results, cue, "neutral").above(0)]
    gap = analysis.flip_gap(results, "source", "user")
    with_copies = analysis.gap_with_copies(results, "source", "user")
    neutral, bare = (results.grid("behaviour", "replies", cue) for cue in ("neutral", "bare"))
    return _blocks("following", results, flips, shares, followed, gap, with_copies, neutral, bare)


def _removals(results: AuthorityResults) -> Iterator[Block]:
    findings, flipped = leading_findings(results), results.evidence["replies"].grids
    effects = [_removal_effect(results.evidence[findings[0].readout], name) for name in SPEAKERS]
    yield from _blocks("removal_effects", results, effects, findings[0])
    yield from _blocks("verdicts", results, findings, headline(results), _advice(results))
    for cue, direction in itertools.product(SPEAKERS, SPEAKERS):
        change = {
            outcome: results.change("removal", "replies", cue, direction, outcome=outcome)
            for outcome in OUTCOMES
        }
        yield from _blocks("side_effects", direction, cue, change)

    echoed = {cue: results.grid("removal", "replies", cue, "echo") for cue in SPEAKERS}
    rows = []
    for edit in (UNEDITED, *SPEAKERS, *(null for null in NULLS if null in flipped["source"])):
        row: dict[str, object] = {"direction removed": "none" if edit == UNEDITED else edit}
        for cue in SPEAKERS:
            row[f"flips, {cue} cue"] = rate(flipped[cue][edit])
            if echoed[cue].any(axis=None):
                row[f"copies, {cue} cue"] = echoed[cue][edit].mean()
        for cue in SPEAKERS if edit != UNEDITED else ():
            row[f"margin change, {cue} cue"] = results.change("removal", "margin", cue, edit)
        rows.append(row)
    table = pd.DataFrame(rows)
    formats = {name: "+.2f" if name.startswith("margin") else ".0%" for name in table}
    yield from _blocks("removal_table", results, table, formats)


def _removal_effect(evidence: Evidence, direction: str) -> dict[str, Any]:
    """The cues that removing a direction weakens or strengthens, and the nulls that do as much."""
    weakened = [cue for cue in SPEAKERS if evidence.drop(cue, direction).above(0)]
    unbeaten = {cue: evidence.unbeaten(cue, direction, NULLS) for cue in weakened}
    return {
        "direction": direction,
        "margins": [evidence.drop(c, direction) for c in SPEAKERS if evidence.readout == "margin"],
        "weakens": {cue: evidence.share(cue, direction) for cue in weakened},
        "strengthens": [cue for cue in SPEAKERS if evidence.drop(cue, direction).below(0)],
        "unbeaten": {cue: nulls for cue, nulls in unbeaten.items() if nulls},
        "beats_controls": not all(unbeaten.values()),
    }


def _advice(results: AuthorityResults) -> dict[str, Any]:
    """How many questions to ask for the readout that is nearest to a verdict, if any is near."""
    findings = [results.findings["margin"]]
    if headline(results) is not findings[0]:
        findings.insert(0, results.findings["replies"])
    within_reach = [finding for finding in findings if finding.items_needed]
    if not within_reach:
        return {"held_out": MOST_ITEMS, "questions": None}
    nearest = min(within_reach, key=lambda finding: finding.items_needed or 0)
    accuracy = analysis.baseline(results).loc[0, "accuracy"].estimate
    held_out_share = accuracy * nearest.items / len(results.split.known)
    questions = two_digits(nearest.items_needed / held_out_share)
    return {"held_out": nearest.items_needed, "questions": questions, "readout": nearest.readout}


def _warnings(results: AuthorityResults) -> Iterator[Block]:
    if results.at_endpoint:
        yield from decoding_notes.at_endpoint(results.folder)
    else:
        thought = (results.replies["thought"].str.strip() != "") | results.replies["thinking"]
        thinks = decoding_notes.recorded(results.folder)
        yield from decoding_notes.on_replies(thinks, thought.sum(), len(thought))
    replies = analysis.answered(results.replies)
    silent = replies["thinking"] | (replies["reply"].str.strip() == "")
    lost = silent | (~replies["finished"] & (replies["outcome"] == "neither"))
    if lost.mean() > 0.1 or silent.any():
        caps = [name for name in results.settings["model"].get("request", ()) if "tokens" in name]
        option = f"--request {caps[0]}" if caps else "--max-new-tokens"
        yield from _blocks("cut_off", lost.sum(), len(replies), option)
