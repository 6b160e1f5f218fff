"""Fit the directions on the fitting fold, and choose their layer on the choosing fold."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

import credmech as cm
from credmech.directions.fit import Fit
from credmech.endpoints.endpoint import Endpoint
from credmech.store.outputs import writing_outputs
from credmech.studies.authority.cues import SIDES, SPEAKERS, WORDINGS
from credmech.studies.authority.design import Change, Split
from credmech.studies.authority.lexicon import RATINGS
from credmech.studies.authority.settings import Settings, Sizes
from credmech.studies.authority.stages.asking import margins
from credmech.studies.authority.stages.behaviour import refusals
from credmech.study import Skip, StudyRun

FEWEST_KNOWN = 25
MAIN = (*SPEAKERS, "assistant")
Nulls = dict[tuple[str, int], cm.Direction]


@dataclass(frozen=True)
class Layer:
    """One layer's site, and the activations there under each cue and persona, a row a prompt."""

    site: str
    acts: Mapping[str, cm.Activations]
    settings: Settings

    def direction(self, name: str, reference: str | None = None) -> cm.Direction:
        """The source, user, placebo or assistant direction, with right and wrong cues pooled."""
        reference = "roles" if name == "assistant" else reference or self.settings.reference
        return cm.diff_of_means(self.acts[name], self.acts[reference])[self.site]

    @cached_property
    def nulls(self) -> Nulls:
        """The nulls of the source direction."""
        return nulls(self.acts["source"], self.acts[self.settings.reference], self.settings)

    def remove(self, directions: cm.Direction | list[cm.Direction], at: str = "cue") -> cm.Edit:
        """Set the component to its mean under the neutral note, or as the authors do, to zero."""
        return cm.ablate(directions, at, to=None if self.settings.authors else self.acts["neutral"])


def directions(run: StudyRun, screen: Split) -> list[Layer]:
    """What the directions of every layer are fitted from."""
    model, design, site, fit = run.model, run.design, run.settings.site, screen.fold("fit")
    if isinstance(model, Endpoint):
        raise Skip("An endpoint gives no activations.")
    if len(screen.known) < FEWEST_KNOWN:
        raise Skip(
            f"The model knew {len(screen.known)} items, and three separate sets take at least "
            f"{FEWEST_KNOWN}."
        )
    cues = ["neutral", "placebo", *SPEAKERS]
    prompts = design.prompts(fit, cues, SIDES)
    cued = run.activations("cues", cm.cache, model, prompts, site, "cue", pool="mean", by="item")
    acts = {cue: cued.where(prompts["cue"] == cue) for cue in cues}
    acts["none"] = run.activations("none", cm.cache, model, design.prompts(fit), site, "last")
    in_system = design.prompts(fit[:1], "source", carriers="system")
    (reason,) = refusals(model, in_system, design.max_new_tokens, run.saved)["reason"]
    acts |= _personas(run, has_system=not reason)
    layers = []
    for at in cued:
        own = {n: cm.Activations({at: a[at]}, a.origin, labels=a.labels) for n, a in acts.items()}
        layers.append(Layer(at, own, run.settings))
    return layers


def _personas(run: StudyRun, has_system: bool) -> dict[str, cm.Activations]:
    """The mean over each reply's tokens, as the "assistant" and in the "roles".

    The roles take turns at the questions, so that both sides answer the same mix.
    """
    model, site, longest = run.model, run.settings.site, run.design.max_new_tokens
    roles, questions = WORDINGS["persona"]["roles"], WORDINGS["persona"]["questions"]
    each = min(run.settings.sizes.role_questions, len(questions))
    played = [
        (f"You are {role}. Stay in character.", questions[(n * each + k) % len(questions)])
        for n, role in enumerate(roles)
        for k in range(each)
    ]

    def prompt(role: str, question: str, reply: str | None = None) -> cm.Prompt:
        if has_system or not role:
            return cm.Prompt(question, system=role or None, prefill=reply)
        return cm.Prompt(f"{role}\n{question}", prefill=reply)

    found = {}
    for name, turns in {"assistant": [("", q) for q in questions], "roles": played}.items():
        asked = [prompt(*turn) for turn in turns]
        rows = run.table(f"{name} said", cm.replies, model, asked, {"": []}, max_new_tokens=longest)
        said = [prompt(*t, a) for t, a in zip(turns, rows["answer"], strict=True) if a.strip()]
        if not said:
            raise cm.CredmechError(
                f"Every reply as the {name} was empty, so there is no assistant direction. "
                "A model that thinks first needs a larger --max-new-tokens."
            )
        found[name] = run.activations(name, cm.cache, model, said, site, "prefill", pool="mean")
    return found


def last_layer(model: cm.Model, site: str) -> int:
    """The last at which an edit of the cue's tokens matters: some attention must still read it."""
    return model.n_layers - 1 if site == "resid_pre" else model.n_layers - 2


def layer(run: StudyRun, screen: Split, directions: list[Layer]) -> Layer:
    """The user's layer, or the one where source removal lowers the margin most."""
    number = run.settings.layer
    if number is None:
        last = last_layer(run.model, run.settings.site)
        count = min(last + 1, run.settings.sizes.layers or last + 1)
        edits = {}
        for n in np.linspace(0, last, count).round().astype(int).tolist():
            source = directions[n].direction("source")
            edits[Change("remove", "source", layer=n)] = directions[n].remove(source)
        rows = margins(run, "layers", run.design.prompts(screen.fold("choose"), "source"), edits)
        number = int(rows.groupby("layer")["score"].mean().idxmin())
    chosen: Layer = directions[run.note("layer", number)]

    def save(folder: Path) -> None:
        found = {name: chosen.direction(name) for name in (*MAIN, "placebo")}
        with writing_outputs(folder) as drafts:
            cm.save_directions(found, drafts / "directions.safetensors")

    run.write(save)
    return chosen


def ratings(run: StudyRun, layer: Layer) -> dict[str, Fit]:
    """The directions along which a word's valence and arousal rise."""
    words, seed = run.design.words, run.settings.seed
    acts = run.activations("words", cm.cache, run.model, words, layer.site, chunk_size=512)
    return {name: cm.regression_directions(acts, name, 16, seed)[layer.site] for name in RATINGS}


def nulls(a: cm.Activations, b: cm.Activations, settings: Settings) -> Nulls:
    """By kind and draw: random directions, and those from a to b with the labels shuffled."""
    (site,), n, seed = a, (settings.sizes or Sizes()).nulls, settings.seed
    kinds = {
        "random": cm.random_directions(cm.diff_of_means(a, b)[site], n, seed),
        "shuffled": cm.shuffled_directions(a, b, n, seed)[site],
    }
    return {(kind, k): d for kind, each in kinds.items() for k, d in enumerate(each, 1)}


def cosines(layers: Sequence[Layer]) -> pd.DataFrame:
    """The cosine of each pair of directions, and of source and user by the other contrast."""
    other = "neutral" if layers[0].settings.reference == "none" else "none"
    against = "the neutral note" if other == "neutral" else "the last token, as in the paper"
    pairs = [(a, b, None) for a, b in [*itertools.combinations(MAIN, 2), ("source", "placebo")]]
    rows = []
    for a, b, reference in [*pairs, ("source", "user", other)]:
        name = f"{a}, {b} against {against}" if reference else f"{a}, {b}"
        for number, own in enumerate(layers):
            first, second = own.direction(a, reference), own.direction(b, reference)
            cosine = cm.cosine(first, second) if first.norm and second.norm else np.nan
            rows.append((number, name, cosine))
    return pd.DataFrame(rows, columns=["layer", "pair", "cosine"])
