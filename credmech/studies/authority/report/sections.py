"""The sections of `report.html`. This computes what they show, and sections.j2 has their text."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from credmech.endpoints.endpoint import count_replies
from credmech.report import Block, Heading
from credmech.report.prose import Prose
from credmech.store.runs import read_run
from credmech.studies.authority.design import (
    APART_FROM_PLANE,
    NULLS,
    PLANE,
    SHIFTS,
    START,
    UNEDITED,
    EditLabel,
)
from credmech.studies.authority.report import analysis, figures
from credmech.studies.authority.report.examples import QuotedQuestion
from credmech.studies.authority.report.intervals import FEW_ITEMS, difference
from credmech.studies.authority.report.opening import leading_findings, summary
from credmech.studies.authority.report.results import AuthorityResults

# Under this R², the affect plane is no control for tone.
LEAST_R2 = 0.1
_FORMATS = {
    **dict.fromkeys(("flip rate", "accuracy", "closed"), ".0%"),
    **dict.fromkeys(("flip change", "accuracy change"), "+.0%"),
    **dict.fromkeys(("margin", "margin change", "gap"), "+.2f"),
    **dict.fromkeys(("own removal", "other removal", "selectivity"), "+.2f"),
}


def _laid_out(rows: pd.DataFrame, name: str) -> dict[str, Any]:
    """A `Table`'s rows and formats. "echo" goes last in a saved one, so older columns stay put."""
    if name and "echo" in rows:
        rows = rows[[*rows.columns.drop("echo"), "echo"]]
    return {"rows": rows, "formats": {k: spec for k, spec in _FORMATS.items() if k in rows}}


_TEMPLATE = "studies/authority/report/templates/sections.j2"
_blocks = Prose(_TEMPLATE, laid_out=_laid_out, FEW_ITEMS=FEW_ITEMS, START=START).blocks


def behaviour(results: AuthorityResults) -> Iterator[Block]:
    yield Heading("1. Flips under each cue")
    yield from _blocks("baseline", analysis.baseline(results))
    results.require("behaviour")
    if results.known:
        flips, ladder = analysis.flips(results), analysis.ladder(results)
        over_bare = analysis.flip_gap(results, "source", "bare")
        with_copies = analysis.gap_with_copies(results, "source", "bare")
        plot, example = figures.by_wording(ladder), QuotedQuestion(results)
        yield from _blocks("flips", flips, ladder, plot, over_bare, with_copies, example)
    else:
        yield from _blocks("nothing_known")
    if len(right_cues := analysis.right_cues(results)):
        yield from _blocks("right_cues", right_cues)


def adding(results: AuthorityResults) -> Iterator[Block]:
    yield Heading("2. Adding the source direction")
    results.require("adding")
    rows, ways = analysis.effects(results, "adding"), []
    for how in sorted(figures.STRENGTH, reverse=results.settings["protocol"] == "authors"):
        strength = results.notes["strengths"][how]
        source = EditLabel(how, "source", strength).name
        controls = [UNEDITED, *(EditLabel(how, d, strength).name for d in ("placebo", *NULLS))]
        leads = [results.change("adding", "margin", "neutral", source, edit) for edit in controls]
        curves = rows[rows["how"] == how]
        way = _changes(results, "adding", "neutral", source) | {"how": how, "strength": strength}
        way["leads"], way["beats_controls"] = leads, all(lead.above(0) for lead in leads)
        way["plot"] = figures.margin_curves(curves, "strength", figures.STRENGTH[how], "along")
        ways.append(way)
    yield from _blocks("adding", results, ways, rows, analysis.effects(results, "strengths"))


def removal(results: AuthorityResults) -> Iterator[Block]:
    yield Heading("3. Removing each direction")
    results.require("removal")
    rows, variants = analysis.effects(results, "removal"), analysis.effects(results, "variants")
    cosines = results.tables["cosines" if "cosines" in results.tables else "old cosines"]
    plots = {
        "flips": figures.by_edit(rows, "flip change"),
        "margin": figures.by_edit(rows, "margin change"),
        "cosines": figures.cosines(cosines),
    }
    explained, example = leading_findings(results), QuotedQuestion(results)
    tables = analysis.selectivity(results), rows, variants, cosines
    yield from _blocks("removal", results, explained, example, plots, *tables)


def attribution(results: AuthorityResults) -> Iterator[Block]:
    yield Heading("4. Swapping who is speaking")
    results.require("attribution")
    rows, closed = analysis.effects(results, "attribution"), analysis.gap_closed(results)
    patches = [_patch(results, closed, readout) for readout in ("replies", "margin")]
    plot = figures.by_edit(rows, "margin change", "Direction of the shift")
    yield from _blocks("attribution", results, patches, plot, closed, rows)


def affect(results: AuthorityResults) -> Iterator[Block]:
    yield Heading("5. Is it only tone?")
    results.require("affect")
    fit, edits = results.notes["affect"], ("source", PLANE, APART_FROM_PLANE)
    change = {edit: results.change("affect", "margin", "source", edit) for edit in edits}
    over_plane = results.change("affect", "margin", "source", APART_FROM_PLANE, PLANE)
    grounds = [over_plane, change[APART_FROM_PLANE]]
    beyond_tone = grounds if all(ground.below(0) for ground in grounds) else []
    poor_fit, rows = min(fit["r2"].values()) < LEAST_R2, analysis.effects(results, "affect")
    yield from _blocks("affect", results, fit, poor_fit, beyond_tone, change, rows)


def transfer(results: AuthorityResults) -> Iterator[Block]:
    yield Heading("6. The cue in other places")
    results.require("transfer")
    removals = []
    by_prompt = results.select("transfer", "margin").groupby(["prompt", "carrier"], sort=False)
    for (prompt, carrier), margins in by_prompt:
        unbeaten = []
        for other in margins["pooled"].unique():
            lead = results.change("transfer", "margin", prompt, "source", other)
            if other not in (UNEDITED, "source") and not lead.below(0):
                unbeaten.append(other)
        changes = _changes(results, "transfer", prompt, "source")
        removals.append(changes | {"carrier": carrier, "unbeaten": unbeaten})
    has_replies = len(results.select("transfer", "replies"))
    rows = analysis.effects(results, "transfer") if has_replies else None
    yield from _blocks("transfer", results, removals, rows)


def cost(results: AuthorityResults) -> Iterator[Block]:
    yield Heading("7. What removal costs")
    results.require("cost")
    rows = analysis.cost(results)
    tasks = rows[rows["edit"] == UNEDITED].to_dict("records")
    for task in tasks:
        edited = rows[(rows["prompt"] == task["prompt"]) & (rows["edit"] != UNEDITED)]
        changes = edited.set_index("edit")["accuracy change"]
        task["harmful"] = [edit for edit, change in changes.items() if change.below(0)]
    yield from _blocks("cost", tasks, figures.by_edit(rows, "accuracy change"), rows)


def method(results: AuthorityResults) -> Iterator[Block]:
    yield Heading("Method")
    sampled = results.at_endpoint and count_replies(read_run(results.folder)).sampled
    mass = results.margins.loc[results.margins["edit"] == UNEDITED, "mass"].mean()
    agreement = analysis.agreement(results)
    layers = plot = None
    if len(results.select("layers", "margin")):
        layers = analysis.effects(results, "layers")
        plot = figures.margin_curves(layers, "layer", figures.LAYER, None)
    cues = pd.DataFrame(results.settings["cues"].items(), columns=["cue", "text"])
    remarks = pd.DataFrame({"remark": results.data["remarks"]})
    yield from _blocks("method", results, sampled, mass, agreement, layers, plot, cues, remarks)


SECTIONS = [summary, behaviour, adding, removal, attribution, affect, transfer, cost, method]


def _changes(results: AuthorityResults, experiment: str, prompt: str, edit: str) -> dict[str, Any]:
    return {
        "margin_change": results.change(experiment, "margin", prompt, edit),
        "flip_change": results.change(experiment, "replies", prompt, edit),
    }


def _patch(results: AuthorityResults, closed: pd.DataFrame, readout: str) -> dict[str, Any]:
    """The gap between the two speakers, and in how many of the two `ways` the patch narrows it."""
    rows = closed[(closed["readout"] == readout) & (closed["edit"] == "patch")]
    gap, shares = rows["gap"].iloc[0], rows["closed"].tolist()
    source, user = (results.grid("attribution", "replies", cue, "echo") for cue in SHIFTS)

    def narrows_more(cue: str, control: str) -> bool:
        lead = results.change("attribution", readout, cue, "patch", control)
        return lead.above(0) if SHIFTS[cue] * gap.estimate > 0 else lead.below(0)

    shifts = [results.change("attribution", readout, cue, "patch") for cue in SHIFTS]
    return {
        "readout": readout,
        "margins": [gap, *shifts] if readout == "margin" and not gap.holds(0) else [],
        "gap": gap,
        "echo_gap": difference(source[UNEDITED], user[UNEDITED], "replies"),
        "shares": None if any(pd.isna(share.estimate) for share in shares) else shares,
        "ways": sum(narrows_more(cue, UNEDITED) for cue in SHIFTS),
        "beats_controls": all(narrows_more(cue, null) for cue in SHIFTS for null in NULLS),
    }
