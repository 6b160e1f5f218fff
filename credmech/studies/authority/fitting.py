"""Fit every direction of the study, on the fitting items alone."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

import credmech as cm
from credmech.studies.authority.cues import REPORTED, SPEAKERS
from credmech.studies.authority.design import Ask
from credmech.studies.authority.lab import Lab
from credmech.studies.authority.lexicon import RATINGS, Lexicon
from credmech.studies.authority.persona import persona_means, persona_turns

_SIDES = ("wrong", "right")
_POOLED = [Ask("neutral"), Ask("placebo"), *(Ask(c, side) for c in SPEAKERS for side in _SIDES)]

Nulls = dict[str, "cm.Direction"]


def site_of(layer: int) -> str:
    """The name of a block's output."""
    return cm.Site("resid_post", layer).name


def speaker_part(source: cm.Direction, user: cm.Direction) -> tuple[cm.Direction, cm.Direction]:
    """The attribution patch r, and the whole difference d that it is the unshared part of."""
    shared, whole = (source.vector + user.vector) / 2, source.vector - user.vector
    part = whole - (whole @ shared) / (shared @ shared) * shared
    return (
        cm.Direction(source.site, part, source.origin),
        cm.Direction(source.site, whole, source.origin),
    )


@dataclass(frozen=True)
class Fits:
    """Directions, each computed when it is first needed. Their activations are saved in the run."""

    lab: Lab
    items: Sequence[int]
    lexicon: Lexicon

    def mean(self, name: str, layer: int) -> Float[Tensor, " d"]:
        """The mean over a cue's tokens, such as "source:right"; for "none", at the last token."""
        return self._means[name][layer]

    def direction(self, name: str, layer: int, reference: str | None = None) -> cm.Direction:
        """The source, user, placebo or assistant direction, with right and wrong cues pooled."""
        if name == "assistant":
            vector = self._persona["assistant"][layer] - self._persona["roles"][layer]
        else:
            cued = [name, f"{name}:right"] if name in SPEAKERS else [name]
            vector = torch.stack([self.mean(each, layer) for each in cued]).mean(0)
            vector = vector - self.mean(reference or self.lab.settings.reference, layer)
        return cm.Direction(site_of(layer), vector, self._origin)

    def nulls(self, layer: int) -> Nulls:
        """Random directions, and source directions fitted with the labels shuffled."""
        cued = self._each("source", layer, "cue")
        if self.lab.settings.reference == "none":
            return self._nulls(cued, self._each("none", layer, "last"))
        return self._nulls(cued, self._each("neutral", layer, "cue"))

    def attribution(self, layer: int) -> tuple[cm.Direction, cm.Direction, Nulls]:
        """r, d and their nulls, from reported speech at the cue's last token."""
        source, user, unspecified = (self._each(cue, layer, cm.End("cue")) for cue in REPORTED)
        s, u = (cm.diff_of_means(acts, unspecified)[site_of(layer)] for acts in (source, user))
        return *speaker_part(s, u), self._nulls(source, user)

    def plane(self, layer: int) -> list[cm.Direction]:
        """Orthonormal valence and arousal directions. Their held-out R² is noted."""
        lab, site = self.lab, site_of(layer)
        size = min(len(self.lexicon.table), lab.settings.sizes.words or len(self.lexicon.table))
        table = self.lexicon.table.sample(size, random_state=lab.settings.seed)

        def prompts(words: list[str]) -> list[str]:
            # A text's first token is an attention sink, whose activation says little of the word.
            return [f"Word: {word}" for word in words]

        def compute(words: list[str]) -> cm.Activations:
            return cm.cache(lab.model, prompts(words), site, at="last")

        words = table["word"].tolist()
        asked = lab.state, prompts(words), site
        values = lab.run.tensors("words", words, compute, 512, depends_on=asked)
        acts = cm.Activations(values, self._origin)
        fits = {
            name: cm.regression_directions(
                acts, table[name].tolist(), components=16, seed=lab.settings.seed
            )[site]
            for name in RATINGS
        }
        plane = cm.orthonormalize([fit.direction for fit in fits.values()])
        overlap = {
            name: sum(cm.cosine(self.direction(name, layer), axis) ** 2 for axis in plane)
            for name in SPEAKERS
        }
        r2 = {name: fit.r2 for name, fit in fits.items()}
        lab.run.write_note("affect", {"words": size, "r2": r2, "share in plane": overlap})
        return plane

    def cosines(self, layers: list[int]) -> pd.DataFrame:
        """The cosine of each pair of directions, and of source and user by the other contrast."""
        other = "neutral" if self.lab.settings.reference == "none" else "none"
        against = "the neutral note" if other == "neutral" else "the last token, as in the paper"
        pairs = [
            *((a, b, None) for a, b in itertools.combinations((*SPEAKERS, "assistant"), 2)),
            ("source", "placebo", None),
            (*SPEAKERS, other),
        ]
        return pd.DataFrame(
            {
                "layer": layer,
                "pair": f"{a}, {b}" + (f" against {against}" if reference else ""),
                "cosine": cm.cosine(*(self.direction(n, layer, reference) for n in (a, b))),
            }
            for a, b, reference in pairs
            for layer in layers
        )

    @cached_property
    def _origin(self) -> cm.Origin:
        return self.lab.model.origin

    @cached_property
    def _means(self) -> dict[str, Float[Tensor, "layer d"]]:
        lab = self.lab

        def sums(chunk: list[int]) -> dict[str, Float[Tensor, "1 layer d"]]:
            found = {}
            for asks, at in ((_POOLED, "cue"), ([Ask()], "last")):
                prompts = lab.prompts(chunk, asks)
                acts = cm.cache(lab.model, prompts, "resid_post", at=at, pool="mean")
                layers = torch.stack([acts[site] for site in acts], dim=1).double()
                for n, ask in enumerate(asks):
                    found[ask.name] = layers[n :: len(asks)].sum(0, keepdim=True)
            return found

        asked = lab.state, lab.prompts(self.items, [*_POOLED, Ask()])
        saved = lab.run.tensors("cue sums", self.items, sums, 16, depends_on=asked)
        return {name: (parts.sum(0) / len(self.items)).float() for name, parts in saved.items()}

    @cached_property
    def _persona(self) -> dict[str, Float[Tensor, "layer d"]]:
        lab = self.lab
        has_system = lab.refusal(self.items[0], Ask("source", carrier="system")) is None
        asked = lab.state, persona_turns(lab), has_system, lab.max_new_tokens
        return lab.run.tensors(
            "persona", [0], lambda _: persona_means(lab, has_system), depends_on=asked
        )

    def _each(self, cue: str, layer: int, at: str | cm.End) -> cm.Activations:
        """One row for each prompt of a cue, at one layer."""
        lab = self.lab
        sides = _SIDES if cue not in ("none", "neutral") else _SIDES[:1]
        asks = [Ask(cue, side) for side in sides]

        def compute(chunk: list[int]) -> cm.Activations:
            return cm.cache(lab.model, lab.prompts(chunk, asks), site_of(layer), at=at, pool="mean")

        asked = lab.state, lab.prompts(self.items, asks), layer, at
        values = lab.run.tensors(f"each {cue}", self.items, compute, depends_on=asked)
        return cm.Activations(values, self._origin)

    def _nulls(self, a: cm.Activations, b: cm.Activations) -> Nulls:
        (site,), n, seed = a, self.lab.settings.sizes.nulls, self.lab.settings.seed
        kinds = {
            "random": cm.random_directions(cm.diff_of_means(a, b)[site], n, seed),
            "shuffled": cm.shuffled_directions(a, b, n, seed)[site],
        }
        return {f"{kind} {k}": d for kind, each in kinds.items() for k, d in enumerate(each, 1)}
