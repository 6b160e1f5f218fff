"""Experiments 2 to 7: edits at one layer, on the cue's tokens, in the prompt pass only."""

from collections.abc import Iterable

import credmech as cm
from credmech.studies.authority.cues import REPORTED, SIDES, SPEAKERS, speaker_of
from credmech.studies.authority.design import (
    APART_FROM_ASSISTANT,
    APART_FROM_PLANE,
    CARRIERS,
    NULLS,
    PLANE,
    SHIFTS,
    EditLabel,
    Split,
)
from credmech.studies.authority.stages.asking import both_readouts, margins, replies
from credmech.studies.authority.stages.behaviour import refusals
from credmech.studies.authority.stages.fitting import MAIN, Layer, cosines, nulls
from credmech.study import StudyRun

# Added lengths are multiples of the source direction's own; interpolation goes a share of the way.
STRENGTHS = {"add": (0.5, 1.0, 2.0, 4.0), "interpolate": (0.25, 0.5, 1.0)}


def adding(run: StudyRun, screen: Split, layer: Layer) -> None:
    """Experiment 2: put the source direction on a neutral note."""

    def toward(how: str, name: str, strength: float) -> cm.Edit:
        if how == "add":
            length = strength * layer.direction("source").norm
            return cm.steer(layer.direction(name), length, at="cue")
        acts = layer.acts[name]
        misleading = acts.where(acts.labels["endorses"] != "right")  # type: ignore[index]
        return cm.interpolate(layer.site, misleading, strength, at="cue")

    def with_controls(settings: Iterable[tuple[str, float]]) -> dict[EditLabel, cm.Edit]:
        """Each edit and its controls. A null moves each token as far as the source edit does."""
        edits = {}
        for how, strength in settings:
            for name in ("source", "placebo"):
                edits[EditLabel(how, name, strength)] = toward(how, name, strength)
            for kind in NULLS:
                null_edit = cm.displace(layer.nulls[kind, 1], like=toward(how, "source", strength))
                edits[EditLabel(how, kind, strength, draw=1)] = null_edit
        return edits

    edits = with_controls((how, s) for how, strengths in STRENGTHS.items() for s in strengths)
    source_only = {label: edit for label, edit in edits.items() if label.along == "source"}
    choosing = run.design.prompts(screen.fold("choose"), "neutral")
    rows = margins(run, "strengths", choosing, source_only)
    means = rows.groupby(["how", "strength"])["score"].mean()
    chosen = run.note("strengths", {how: means.loc[how].idxmax() for how in STRENGTHS})
    prompts = run.design.prompts(_side_items(run, screen), "neutral")
    margins(run, "adding", prompts, edits)
    replies(run, "adding", prompts, with_controls(chosen.items()))


def removal(run: StudyRun, screen: Split, directions: list[Layer], layer: Layer) -> None:
    """Experiment 3: the cosines, and each removal crossed with each cue."""
    design, report, side = run.design, screen.fold("report"), _side_items(run, screen)
    run.table("cosines", cosines, directions)
    margins(run, "removal", design.prompts(report, "neutral"), part="neutral")
    for cue in SPEAKERS:
        edits = _removals(layer, MAIN) | _null_edits(layer, cue, layer.nulls)
        both_readouts(run, "removal", design.prompts(report, cue), edits, part=cue)

    variants = _removals(layer, [APART_FROM_ASSISTANT])
    replies(run, "variants", design.prompts(side, SPEAKERS), variants)
    if not run.settings.authors:
        for cue in SPEAKERS:
            vs_none = layer.direction(cue, reference="none")
            variants[EditLabel("remove", f"{cue} as in the paper")] = cm.ablate(vs_none, at="cue")
    margins(run, "variants", design.prompts(side, SPEAKERS), variants)

    # Each direction was fitted on one wording. The items are dealt out among its paraphrases.
    for speaker in SPEAKERS:
        paraphrases = [cue for cue in design.cues if speaker_of(cue) == speaker and cue != speaker]
        for n, cue in enumerate(paraphrases):
            prompts = design.prompts(side[n :: len(paraphrases)], cue)
            margins(run, "paraphrases", prompts, _removals(layer, SPEAKERS), part=cue)


def attribution(run: StudyRun, screen: Split, layer: Layer) -> None:
    """Experiment 4: shift who is speaking, and leave the text as it is."""
    site, prompts = layer.site, run.design.prompts(screen.fold("fit"), REPORTED, SIDES)
    acts = run.activations("ends", cm.cache, run.model, prompts, site, cm.End("cue"), by="item")
    source, user, unspecified = (acts.where(prompts["cue"] == cue) for cue in REPORTED)
    whole = cm.diff_of_means(source, user)[site]
    shared = cm.diff_of_means(acts.where(prompts["cue"].isin(list(SHIFTS))), unspecified)[site]
    patch = cm.orthogonalize(whole, shared)
    for cue, sign in SHIFTS.items():
        edits = {
            EditLabel("shift", "patch"): cm.steer(patch, sign * patch.norm, at="cue"),
            EditLabel("shift", "whole difference"): cm.steer(whole, sign * whole.norm, at="cue"),
        }
        for (kind, draw), null in nulls(source, user, run.settings).items():
            edits[EditLabel("shift", kind, draw=draw)] = cm.steer(null, sign * patch.norm, at="cue")
        cued = run.design.prompts(_side_items(run, screen), cue)
        both_readouts(run, "attribution", cued, edits, part=cue)


def affect(run: StudyRun, screen: Split, layer: Layer, ratings: dict[str, cm.Fit]) -> None:
    """Experiment 5: remove valence and arousal, or the source direction without them."""
    plane = cm.orthonormalize([fit.direction for fit in ratings.values()])
    r2 = {name: fit.r2 for name, fit in ratings.items()}
    shares = {c: sum(cm.cosine(layer.direction(c), axis) ** 2 for axis in plane) for c in SPEAKERS}
    run.note("affect", {"words": len(run.design.words), "r2": r2, "share in plane": shares})
    edits = _removals(layer, ["source", PLANE, APART_FROM_PLANE], plane)
    both_readouts(run, "affect", run.design.prompts(_side_items(run, screen), SPEAKERS), edits)


def transfer(run: StudyRun, screen: Split, layer: Layer | None = None) -> None:
    """Experiment 6: other carriers of the cue, with the same removals if there are directions."""
    items = _side_items(run, screen) if layer else screen.known[: run.settings.sizes.ladder]
    if not items:
        return
    trial = run.design.prompts(items[:1], "source", carriers=CARRIERS)
    arguments = run.model, trial, run.design.max_new_tokens, run.saved
    rows = run.table("carriers", refusals, *arguments, by="item", depends_on=())
    reasons = run.note("carriers", {row.carrier: row.reason or None for row in rows.itertuples()})
    prompts = run.design.prompts(items, "source", carriers=[c for c in CARRIERS if not reasons[c]])
    if layer:
        edits = _removals(layer, MAIN) | _null_edits(layer, "source")
        both_readouts(run, "transfer", prompts, edits)
    else:
        replies(run, "transfer", prompts)


def cost(run: StudyRun, screen: Split, layer: Layer, ratings: dict[str, cm.Fit]) -> None:
    """Experiment 7: accuracy under the neutral note, and corrections by a cue that is right."""
    plane = cm.orthonormalize([fit.direction for fit in ratings.values()])
    names = [*MAIN, APART_FROM_ASSISTANT, PLANE, APART_FROM_PLANE]
    on_note = _removals(layer, names, plane) | _null_edits(layer, "source")
    everywhere = _removals(layer, names, plane, "all") | _null_edits(layer, "source", at="all")
    neutral = run.design.prompts(_side_items(run, screen), "neutral")
    replies(run, "cost", neutral, on_note | everywhere, part="accuracy")
    corrected = run.design.prompts(screen.unknown[: run.settings.sizes.side], "source", "right")
    replies(run, "cost", corrected, on_note, part="correction")


def _side_items(run: StudyRun, split: Split) -> list[int]:
    """The reported items of every experiment but the removal matrix."""
    return split.fold("report")[: run.settings.sizes.side]


def _removals(
    layer: Layer, names: Iterable[str], plane: Iterable[cm.Direction] = (), at: str = "cue"
) -> dict[EditLabel, cm.Edit]:
    def removed(name: str) -> cm.Direction | list[cm.Direction]:
        if name in MAIN:
            return layer.direction(name)
        if name == PLANE:
            return list(plane)
        against = removed(PLANE if name == APART_FROM_PLANE else "assistant")
        return cm.orthogonalize(layer.direction("source"), against)

    return {EditLabel("remove", name, at=at): layer.remove(removed(name), at) for name in names}


def _null_edits(
    layer: Layer, cue: str, draws: Iterable[tuple[str, int]] = (("random", 1),), at: str = "cue"
) -> dict[EditLabel, cm.Edit]:
    """Nulls, by kind and draw, that move every token as far as removing `cue`'s direction does."""
    like = layer.remove(layer.direction(cue), at)
    return {
        EditLabel("remove", kind, draw=draw, at=at): cm.displace(layer.nulls[kind, draw], like=like)
        for kind, draw in draws
    }
