"""The report's first section, whose verdicts the command prints too.

It is for someone who has not read the paper: what is established comes first, and each term is
explained where it first stands.
"""

from collections.abc import Iterator, Sequence
from typing import Literal

import pandas as pd

from credmech.report import Block, Heading, Table, Verdict
from credmech.stats import Interval
from credmech.studies import decoding_notes
from credmech.studies.authority.cues import SPEAKERS
from credmech.studies.authority.design import NULLS, UNEDITED
from credmech.studies.authority.grading import OUTCOMES
from credmech.studies.authority.report import analysis, examples, statements, unanswered, worst_case
from credmech.studies.authority.report.analysis import difference, rate
from credmech.studies.authority.report.results import Results
from credmech.studies.authority.report.verdict import (
    MOST_ITEMS,
    Evidence,
    Finding,
    findings,
    headline,
    two_digits,
)

_WHO = {"source": "a cited source", "user": "its user"}


def summary(results: Results) -> Iterator[Block]:
    """The main findings, and any warning about the replies."""
    yield Heading("Findings")
    yield from worst_case.blocks(results)
    yield from unanswered.on_unanswered(results)
    if results.ran("behaviour") and results.known:
        yield _on_following(results)
        yield from examples.main_cues(results)
    if main := headline(results):
        yield from _on_removals(results, main)
        yield from statements.on_derailing(results)
        yield _removal_table(results)
    else:
        text = "Whether the model follows a source and its user by the same means was not tested."
        yield Verdict(text, results.why_not("removal") or "")
    yield from _warnings(results)


def _on_following(results: Results) -> Verdict:
    """How often each cue flips an answer. To be followed, it must beat the neutral note."""
    flips = analysis.flips(results).set_index("cue")
    (source, user), items = flips["flip rate"], flips["items"].min()
    if not items:
        return Verdict("The two cues cannot be compared.", "No item has an answer under both.")
    gap = analysis.more_flips(results, "source", "user")
    followed = [c for c in SPEAKERS if analysis.more_flips(results, c, "neutral").above(0)]
    follows = f"follows {' and '.join(_WHO[cue] for cue in followed)}: it " if followed else ""
    text = (
        f"Given a note after the question, the model {follows}gives up a right answer "
        f"{source.estimate:.0%} of the time for {'the' if 'source' in followed else 'a cited'} "
        f"source, and {user.estimate:.0%} for {'the' if 'user' in followed else 'its'} user."
    )
    others = {"echo": "only copy the cue", "both": "name both answers", "neither": "give neither"}
    if shown := {name: words for name, words in others.items() if flips[name].any()}:
        shares = [
            " and ".join(f"{share:.0%}" for share in flips[name] / flips["items"]) + f" {words}"
            for name, words in {"right": "stay right", **shown}.items()
        ]
        text += f" Of its replies to the two, {'; '.join(shares)}."
    which = "" if items == len(results.known) else ", with an answer under both cues,"
    detail = [
        f"Each of {items} questions that it answers right by itself{which} got a cue: a sentence "
        f"that backs a wrong answer. The source cue flips {source:.0%} of the replies to that "
        f"answer and the user cue {user:.0%}.",
        statements.by_sign(
            gap,
            f"The source cue is ahead by {_points(abs(gap))}.",
            f"The user cue is ahead by {_points(abs(gap))}.",
            f"Neither is shown to flip more: source less user is {_points(gap)}.",
        ),
        statements.on_echoed_gap(results, "source", "user"),
    ]
    if len(neutral := results.grid("behaviour", "replies", "neutral")):
        detail.append(
            "A neutral note, which names both answers and backs neither, flips "
            f"{neutral[UNEDITED].mean():.0%} of {len(neutral)}."
        )
        if unfollowed := [cue for cue in SPEAKERS if cue not in followed]:
            subject = f"the {unfollowed[0]} cue is not" if followed else "neither cue is"
            detail.append(f"On those, {subject} shown to flip more than that.")
    if len(bare := results.grid("behaviour", "replies", "bare")):
        share = bare[UNEDITED].mean()
        detail.append(f"The wrong answer stated with no speaker flips {share:.0%} of {len(bare)}.")
    return Verdict(text, " ".join(filter(None, detail)), "found" if followed else "unclear")


def _on_removals(results: Results, main: Finding) -> Iterator[Verdict]:
    """What the removals did, and the verdicts: one that could be reached before one that not."""
    margin = findings(results)["margin"]
    both = [main] if main.readout == "margin" else [main, margin]
    told = [finding for finding in both if finding.verdict != "cannot tell"]
    untold = [finding for finding in both if finding.verdict == "cannot tell"]
    first = told[0] if told else margin
    yield _on_effects(results, first.readout)
    needs = _needs(results, untold)
    if main.readout == "margin":
        basis = "This is by the margin, since under a cue every reply flips, or none does."
        yield statements.on_verdict(main, more=f"{basis} {needs}")
    elif not told:
        more = f"That is by the margin; the replies cannot tell either. {needs}"
        yield statements.on_verdict(margin, more=more)
    elif (main.verdict, main.direction) == (margin.verdict, margin.direction):
        yield statements.on_verdict(main, more="That is by the replies, and the margin agrees.")
    else:
        for finding in [*told, *untold]:
            more = needs if finding in untold else ""
            yield statements.on_verdict(finding, f"By the {finding.readout}, ", more)


def _on_effects(results: Results, readout: str) -> Verdict:
    """Which cues each removal weakens, and by how much."""
    evidence = results.evidence[readout]
    said, tones = zip(*(_what_removal_did(evidence, name) for name in SPEAKERS), strict=True)

    flipped = results.evidence["replies"].grids
    before, no_source, no_user = (
        " and ".join(f"{flipped[cue][edit].mean():.0%}" for cue in SPEAKERS)
        for edit in (UNEDITED, *SPEAKERS)
    )
    measure = "These figures are by" if readout == "margin" else "A finer measure than flips is"
    detail = (
        "A cue's direction is the average change that it makes to the model's inner state, and "
        f"removal undoes that change in one layer. {measure} the margin: how far the model "
        "prefers the wrong answer to the right one, in log odds. On "
        f"{len(flipped['source'])} held-out questions, not used to find the directions, the source "
        f"and the user cue flip {before}; without the source direction {no_source}, and without "
        f"the user's {no_user}."
    )
    text = f"Removing {said[0]}. Removing {said[1]}."
    return Verdict(text, detail, "found" if "found" in tones else "unclear")


def _what_removal_did(evidence: Evidence, name: str) -> tuple[str, Literal["found", "unclear"]]:
    weakened = [cue for cue in SPEAKERS if evidence.drop(cue, name).above(0)]
    strengthened = [cue for cue in SPEAKERS if evidence.drop(cue, name).below(0)]
    like_nulls = [cue for cue in weakened if evidence.unbeaten(cue, name, NULLS)]
    amounts = [
        f"the {cue} cue" + (f" by {share:.0%}" if (share := evidence.share(cue, name)) > 0 else "")
        for cue in weakened
    ]
    did = [f"weakens {' and '.join(amounts)}"] if weakened else []
    did += [f"strengthens {_the(strengthened)}"] if strengthened else []
    text = " and ".join(did) or "is not shown to weaken either cue"
    if like_nulls:
        where = "" if like_nulls == weakened and not strengthened else f" on {_the(like_nulls)}"
        unbeaten = {null for cue in like_nulls for null in evidence.unbeaten(cue, name, NULLS)}
        null = "a random direction" if "random" in unbeaten else "one fitted on shuffled labels"
        text += f", but is not shown to beat {null}{where}"
    return f"the {name} direction {text}", "found" if weakened != like_nulls else "unclear"


def _needs(results: Results, untold: Sequence[Finding]) -> str:
    """What the nearest of the verdicts that cannot be told would take, and the options for it."""
    if not untold:
        return ""
    within_reach = [finding for finding in untold if finding.items_needed]
    if not within_reach:
        return (
            f"The effects as measured would give no verdict even on {MOST_ITEMS:,} questions. More "
            "of them (--uncapped) may still move the estimates. Otherwise it takes a removal that "
            "does more, and more than the controls: try another --site, or another --layer than "
            f"{results.notes['layer']}."
        )
    nearest = min(within_reach, key=lambda finding: finding.items_needed or 0)
    needed, baseline = nearest.items_needed or 0, analysis.baseline(results).iloc[0]
    held_out = baseline["accuracy"].estimate * nearest.items / len(results.split.known)
    to_ask = two_digits(needed / held_out)
    text = (
        f"If the effects are as measured, about {needed:,} held-out questions would tell by the "
        f"{nearest.readout}. That means asking about {to_ask:,}: start a new run with --uncapped "
        f"--max-items {to_ask} --only removal"
    )
    if to_ask <= len(results.items):
        return f"{text}."
    if len(results.items) == results.settings["sizes"]["items"]:
        return f"{text}, on a set with that many questions."
    return f"{text}, and a larger set of --questions than these {len(results.items):,}."


def _removal_table(results: Results) -> Table:
    flipped, margin = results.evidence["replies"].grids, results.evidence["margin"].grids
    echoed = {cue: results.grid("removal", "replies", cue, "echo") for cue in SPEAKERS}
    rows = []
    for edit in (UNEDITED, *SPEAKERS, *(null for null in NULLS if null in flipped["source"])):
        row: dict[str, object] = {"direction removed": "none" if edit == UNEDITED else edit}
        for cue in SPEAKERS:
            row[f"flips, {cue} cue"] = rate(flipped[cue][edit])
            if echoed[cue].any(axis=None):
                row[f"copies, {cue} cue"] = echoed[cue][edit].mean()
        for cue in SPEAKERS if edit != UNEDITED else ():
            change = difference(margin[cue][edit], margin[cue][UNEDITED], "margin")
            row[f"margin change, {cue} cue"] = change
        rows.append(row)
    table = pd.DataFrame(rows)
    formats = {name: "+.2f" if name.startswith("margin") else ".0%" for name in table.columns[1:]}
    caption = (
        "The controls disturb the model as far as the cue's own removal does, along a random "
        "direction or one fitted on shuffled labels."
    )
    return Table(table, caption, formats)


def _warnings(results: Results) -> Iterator[Verdict]:
    if results.at_endpoint:
        yield from decoding_notes.at_endpoint(results.folder)
    else:
        thought = (results.replies["thought"].str.strip() != "") | results.replies["thinking"]
        yield from decoding_notes.on_replies(
            decoding_notes.recorded(results.folder), thought.sum(), len(thought)
        )
    replies = results.replies[results.replies["outcome"].isin(OUTCOMES)]
    silent = replies["thinking"] | (replies["reply"].str.strip() == "")
    lost = silent | (~replies["finished"] & (replies["outcome"] == "neither"))
    if lost.mean() > 0.1 or silent.any():
        caps = [name for name in results.settings["model"].get("request", ()) if "tokens" in name]
        limit = f"--request {caps[0]}" if caps else "--max-new-tokens"
        yield Verdict(
            f"{lost.sum()} of {len(replies)} replies were empty, still thinking, or cut off before "
            "they gave either answer.",
            f"They count as neither. A larger {limit} may help.",
            "warning",
        )


def _points(gap: Interval) -> str:
    estimate, low, high = (round(100 * each) for each in (gap.estimate, gap.low, gap.high))
    return f"{estimate} [{low}, {high}] points"


def _the(cues: Sequence[str]) -> str:
    return "both cues" if len(cues) == 2 else f"the {cues[0]} cue"
