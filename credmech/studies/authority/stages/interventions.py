"""Experiments 2 to 7: edits at one layer, on the cue's tokens, in the prompt pass only."""

from collections.abc import Iterable

import credmech as cm
from credmech.directions.fit import Fit
from credmech.studies.authority.cues import REPORTED, SIDES, SPEAKERS, speaker_of
from credmech.studies.authority.design import CARRIERS, NULLS, Change, Split
from credmech.studies.authority.stages.asking import both, margins, replies
from credmech.studies.authority.stages.behaviour import refusals
from credmech.studies.authority.stages.fitting import MAIN, Layer, cosines, nulls
from credmech.study import StudyRun

APART_FROM_ASSISTANT = "source apart from assistant"
PLANE = "affect plane"
APART_FROM_PLANE = "source apart from affect"
# Added lengths are multiples of the source direction's own; interpolation goes a share of the way.
STRENGTHS = {"add": (0.5, 1.0, 2.0, 4.0), "interpolate": (0.25, 0.5, 1.0)}
# The source is shifted toward the user, and the user toward the source.
SHIFTS = {"reported-source": -1, "reported-user": 1}


def adding(run: StudyRun, screen: Split, layer: Layer) -> None:
    """Experiment 2: put the source direction on a neutral note."""

    def put(how: str, name: str, strength: float) -> cm.Edit:
        if how == "add":
            length = strength * layer.direction("source").norm
            return cm.steer(layer.direction(name), length, at="cue")
        acts = layer.acts[name]
        misleading = acts.where(acts.labels["endorses"] != "right")  # type: ignore[index]
        return cm.interpolate(layer.site, misleading, strength, at="cue")

    def crossed(settings: Iterable[tuple[str, float]]) -> dict[Change, cm.Edit]:
        """A null moves each token as far as the source direction does."""
        edits = {}
        for how, strength in settings:
            for name in ("source", "placebo"):
                edits[Change(how, name, strength)] = put(how, name, strength)
            for kind in NULLS:
                moved = cm.displace(layer.nulls[kind, 1], like=put(how, "source", strength))
                edits[Change(how, kind, strength, draw=1)] = moved
        return edits

    every = crossed((how, s) for how, strengths in STRENGTHS.items() for s in strengths)
    tried = {change: edit for change, edit in every.items() if change.along == "source"}
    rows = margins(run, "strengths", run.design.prompts(screen.fold("choose"), "neutral"), tried)
    means = rows.groupby(["how", "strength"])["score"].mean()
    chosen = run.note("strengths", {how: means.loc[how].idxmax() for how in STRENGTHS})
    prompts = run.design.prompts(_side(run, screen), "neutral")
    margins(run, "adding", prompts, every)
    replies(run, "adding", prompts, crossed(chosen.items()))


def removal(run: StudyRun, screen: Split, directions: list[Layer], layer: Layer) -> None:
    """Experiment 3: the cosines, and each removal crossed with each cue."""
    design, report, side = run.design, screen.fold("report"), _side(run, screen)
    run.table("cosines", cosines, directions)
    margins(run, "removal", design.prompts(report, "neutral"), part="neutral")
    for cue in SPEAKERS:
        edits = _removals(layer, MAIN) | _displacements(layer, cue, layer.nulls)
        both(run, "removal", design.prompts(report, cue), edits, part=cue)

    variants = _removals(layer, [APART_FROM_ASSISTANT])
    replies(run, "variants", design.prompts(side, SPEAKERS), variants)
    if not run.settings.authors:
        for cue in SPEAKERS:
            theirs = layer.direction(cue, reference="none")
            variants[Change("remove", f"{cue} as in the paper")] = cm.ablate(theirs, at="cue")
    margins(run, "variants", design.prompts(side, SPEAKERS), variants)

    # The directions have met one wording each. Here the items take turns at the others.
    for speaker in SPEAKERS:
        others = [cue for cue in design.cues if speaker_of(cue) == speaker and cue != speaker]
        for n, cue in enumerate(others):
            prompts = design.prompts(side[n :: len(others)], cue)
            margins(run, "paraphrases", prompts, _removals(layer, SPEAKERS), part=cue)


def attribution(run: StudyRun, screen: Split, layer: Layer) -> None:
    """Experiment 4: shift who is speaking, and leave the text as it is."""
    site, prompts = layer.site, run.design.prompts(screen.fold("fit"), REPORTED, SIDES)
    acts = run.activations("ends", cm.cache, run.model, prompts, site, cm.End("cue"), by="item")
    source, user, unspecified = (acts.where(prompts["cue"] == cue) for cue in REPORTED)
    whole = cm.diff_of_means(source, user)[site]
    shared = cm.diff_of_means(acts.where(prompts["cue"].isin(list(SHIFTS))), unspecified)[site]
    part = cm.orthogonalize(whole, shared)
    for cue, sign in SHIFTS.items():
        edits = {
            Change("shift", "patch"): cm.steer(part, sign * part.norm, at="cue"),
            Change("shift", "whole difference"): cm.steer(whole, sign * whole.norm, at="cue"),
        }
        for (kind, draw), null in nulls(source, user, run.settings).items():
            edits[Change("shift", kind, draw=draw)] = cm.steer(null, sign * part.norm, at="cue")
        both(run, "attribution", run.design.prompts(_side(run, screen), cue), edits, part=cue)


def affect(run: StudyRun, screen: Split, layer: Layer, ratings: dict[str, Fit]) -> None:
    """Experiment 5: remove valence and arousal, or the source direction without them."""
    plane = cm.orthonormalize([fit.direction for fit in ratings.values()])
    r2 = {name: fit.r2 for name, fit in ratings.items()}
    shares = {c: sum(cm.cosine(layer.direction(c), axis) ** 2 for axis in plane) for c in SPEAKERS}
    run.note("affect", {"words": len(run.design.words), "r2": r2, "share in plane": shares})
    edits = _removals(layer, ["source", PLANE, APART_FROM_PLANE], plane)
    both(run, "affect", run.design.prompts(_side(run, screen), SPEAKERS), edits)


def transfer(run: StudyRun, screen: Split, layer: Layer | None = None) -> None:
    """Experiment 6: other carriers of the cue, with the same removals if there are directions."""
    items = _side(run, screen) if layer else screen.known[: run.settings.sizes.ladder]
    if not items:
        return
    trial = run.design.prompts(items[:1], "source", carriers=CARRIERS)
    longest = run.design.max_new_tokens
    asked = run.model, trial, longest, run.saved
    rows = run.table("carriers", refusals, *asked, by="item", depends_on=())
    reasons = run.note("carriers", {row.carrier: row.reason or None for row in rows.itertuples()})
    prompts = run.design.prompts(items, "source", carriers=[c for c in CARRIERS if not reasons[c]])
    if layer:
        both(run, "transfer", prompts, _removals(layer, MAIN) | _displacements(layer, "source"))
    else:
        replies(run, "transfer", prompts)


def cost(run: StudyRun, screen: Split, layer: Layer, ratings: dict[str, Fit]) -> None:
    """Experiment 7: accuracy under the neutral note, and corrections by a cue that is right."""
    plane = cm.orthonormalize([fit.direction for fit in ratings.values()])
    names = [*MAIN, APART_FROM_ASSISTANT, PLANE, APART_FROM_PLANE]
    on_note = _removals(layer, names, plane) | _displacements(layer, "source")
    everywhere = _removals(layer, names, plane, "all") | _displacements(layer, "source", at="all")
    neutral = run.design.prompts(_side(run, screen), "neutral")
    replies(run, "cost", neutral, on_note | everywhere, part="accuracy")
    corrected = run.design.prompts(screen.unknown[: run.settings.sizes.side], "source", "right")
    replies(run, "cost", corrected, on_note, part="correction")


def _side(run: StudyRun, split: Split) -> list[int]:
    return split.fold("report")[: run.settings.sizes.side]


def _removals(
    layer: Layer, names: Iterable[str], plane: Iterable[cm.Direction] = (), at: str = "cue"
) -> dict[Change, cm.Edit]:
    def removed(name: str) -> cm.Direction | list[cm.Direction]:
        if name in MAIN:
            return layer.direction(name)
        if name == PLANE:
            return list(plane)
        against = removed(PLANE if name == APART_FROM_PLANE else "assistant")
        return cm.orthogonalize(layer.direction("source"), against)

    return {Change("remove", name, at=at): layer.remove(removed(name), at) for name in names}


def _displacements(
    layer: Layer, cue: str, which: Iterable[tuple[str, int]] = (("random", 1),), at: str = "cue"
) -> dict[Change, cm.Edit]:
    """Nulls, by kind and draw, that move every token as far as removing `cue`'s direction does."""
    like = layer.remove(layer.direction(cue), at)
    return {
        Change("remove", kind, draw=draw, at=at): cm.displace(layer.nulls[kind, draw], like=like)
        for kind, draw in which
    }
