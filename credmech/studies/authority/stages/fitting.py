"""Fit the directions on the fitting fold, and choose their layer on the choosing fold."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

import credmech as cm
from credmech.store.outputs import writing_outputs
from credmech.studies.authority.cues import SIDES, SPEAKERS, WORDINGS
from credmech.studies.authority.design import EditLabel, Split
from credmech.studies.authority.lexicon import RATINGS
from credmech.studies.authority.settings import Settings, Sizes
from credmech.studies.authority.stages.asking import margins
from credmech.studies.authority.stages.behaviour import refusals
from credmech.study import Endpoint, Skip, StudyRun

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
    """Cache the activations that directions are fitted on, at every layer."""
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
    for layer_site in cued:
        layer_acts = {
            name: cm.Activations({layer_site: a[layer_site]}, a.origin, labels=a.labels)
            for name, a in acts.items()
        }
        layers.append(Layer(layer_site, layer_acts, run.settings))
    return layers


def _personas(run: StudyRun, has_system: bool) -> dict[str, cm.Activations]:
    """The mean over each reply's tokens, as the "assistant" and in the "roles".

    The roles take turns at the questions, so that both sides answer the same mix.
    """
    model, site, max_tokens = run.model, run.settings.site, run.design.max_new_tokens
    roles, questions = WORDINGS["persona"]["roles"], WORDINGS["persona"]["questions"]
    per_role = min(run.settings.sizes.role_questions, len(questions))
    next_question = itertools.cycle(questions)
    played = [
        (f"You are {role}. Stay in character.", next(next_question))
        for role in roles
        for _ in range(per_role)
    ]

    def prompt(role: str, question: str, reply: str | None = None) -> cm.Prompt:
        if has_system or not role:
            return cm.Prompt(question, system=role or None, prefill=reply)
        return cm.Prompt(f"{role}\n{question}", prefill=reply)

    acts = {}
    for name, turns in {"assistant": [("", q) for q in questions], "roles": played}.items():
        prompts = [prompt(*turn) for turn in turns]
        rows = run.table(
            f"{name} said", cm.replies, model, prompts, {"": []}, max_new_tokens=max_tokens
        )
        answered = [prompt(*t, a) for t, a in zip(turns, rows["answer"], strict=True) if a.strip()]
        if not answered:
            raise cm.CredmechError(
                f"Every reply as the {name} was empty, so there is no assistant direction. "
                "A model that thinks first needs a larger --max-new-tokens."
            )
        acts[name] = run.activations(name, cm.cache, model, answered, site, "prefill", pool="mean")
    return acts


def last_layer(model: cm.Model, site: str) -> int:
    """The last layer at which a later attention block still reads an edit of the cue's tokens."""
    return model.n_layers - 1 if site == "resid_pre" else model.n_layers - 2


def layer(run: StudyRun, screen: Split, directions: list[Layer]) -> Layer:
    """The layer in the settings, or where removing the source direction lowers the margin most."""
    number = run.settings.layer
    if number is None:
        last = last_layer(run.model, run.settings.site)
        count = min(last + 1, run.settings.sizes.layers or last + 1)
        edits = {}
        for n in np.linspace(0, last, count).round().astype(int).tolist():
            source = directions[n].direction("source")
            edits[EditLabel("remove", "source", layer=n)] = directions[n].remove(source)
        rows = margins(run, "layers", run.design.prompts(screen.fold("choose"), "source"), edits)
        number = int(rows.groupby("layer")["score"].mean().idxmin())
    chosen: Layer = directions[run.note("layer", number)]

    def save(folder: Path) -> None:
        fitted = {name: chosen.direction(name) for name in (*MAIN, "placebo")}
        with writing_outputs(folder) as drafts:
            cm.save_directions(fitted, drafts / "directions.safetensors")

    run.write(save)
    return chosen


def ratings(run: StudyRun, layer: Layer) -> dict[str, cm.Fit]:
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
    return {(kind, k): d for kind, draws in kinds.items() for k, d in enumerate(draws, 1)}


def cosines(layers: Sequence[Layer]) -> pd.DataFrame:
    """By layer, each pair of directions' cosine; for source and user, under both contrasts."""
    other = "neutral" if layers[0].settings.reference == "none" else "none"
    against = "the neutral note" if other == "neutral" else "the last token, as in the paper"
    pairs = [(a, b, None) for a, b in [*itertools.combinations(MAIN, 2), ("source", "placebo")]]
    rows = []
    for a, b, reference in [*pairs, ("source", "user", other)]:
        name = f"{a}, {b} against {against}" if reference else f"{a}, {b}"
        for number, fitted in enumerate(layers):
            first, second = fitted.direction(a, reference), fitted.direction(b, reference)
            cosine = cm.cosine(first, second) if first.norm and second.norm else np.nan
            rows.append((number, name, cosine))
    return pd.DataFrame(rows, columns=["layer", "pair", "cosine"])
