"""Experiments 2 to 7: edits at one layer, on the cue's tokens, in the prompt pass only."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

import credmech as cm
from credmech.studies.authority.behaviour import Split, carriers
from credmech.studies.authority.cues import REPORTED, SPEAKERS, speaker_of
from credmech.studies.authority.design import Ask
from credmech.studies.authority.fitting import Fits, Nulls, site_of
from credmech.studies.authority.lab import UNEDITED, Edits, Lab

MAIN = (*SPEAKERS, "assistant")
APART_FROM_ASSISTANT = "source apart from assistant"
PLANE = "affect plane"
APART_FROM_PLANE = "source apart from affect"
# Added lengths are multiples of the source direction's own; interpolation goes a share of the way.
STRENGTHS = {"add": (0.5, 1.0, 2.0, 4.0), "interpolate": (0.25, 0.5, 1.0)}


@dataclass(frozen=True)
class Interventions:
    """The experiments that edit activations, each a method that saves its rows."""

    lab: Lab
    split: Split
    fits: Fits

    @cached_property
    def layer(self) -> int:
        """The user's layer, or the one where source removal lowers the margin most."""
        lab = self.lab

        def choose() -> int:
            # No later block reads the cue's tokens after the last one, so an edit there is inert.
            top = lab.model.n_layers - 2
            count = min(top + 1, lab.settings.sizes.layers or top + 1)
            layers = np.linspace(0, top, count).round().astype(int).tolist()
            edits = {str(n): [self._remove(self.fits.direction("source", n), n)] for n in layers}
            rows = lab.margins("layers", self.split.part("choose"), [Ask("source")], edits)
            return int(rows.groupby("edit", sort=False)["margin"].mean().drop(UNEDITED).idxmin())

        layer = choose() if lab.settings.layer is None else lab.settings.layer
        return lab.run.note("layer", lambda: layer, depends_on=layer)

    def adding(self) -> None:
        """Experiment 2: put the source direction on a neutral note."""
        lab, neutral = self.lab, [Ask("neutral")]
        controls = ["placebo", *self._first(self._nulls)]
        tried = {
            f"{how} source {strength:g}": [self._put(how, "source", strength)]
            for how, strengths in STRENGTHS.items()
            for strength in strengths
        }
        rows = lab.margins("strengths", self.split.part("choose"), neutral, tried)
        means = rows.groupby("edit")["margin"].mean()
        chosen = {
            how: strengths[int(np.argmax([means[f"{how} source {s:g}"] for s in strengths]))]
            for how, strengths in STRENGTHS.items()
        }
        lab.run.write_note("strengths", chosen)

        def cross(settings: Iterable[tuple[str, float]]) -> Edits:
            return {
                f"{how} {name.removesuffix(' 1')} {strength:g}": [self._put(how, name, strength)]
                for how, strength in settings
                for name in ("source", *controls)
            }

        every = [(how, s) for how, strengths in STRENGTHS.items() for s in strengths]
        lab.margins("adding", self._side, neutral, cross(every))
        lab.replies("adding", self._side, neutral, cross(chosen.items()))

    def removal(self) -> None:
        """Experiment 3: the cosines, and each removal crossed with each cue."""
        lab, report = self.lab, self.split.part("report")
        layers = range(lab.model.n_layers)
        cosines = self.fits.cosines(list(layers))  # Outside the stage, so that all share the fits.
        lab.run.rows("cosines", layers, lambda _: cosines, len(layers), depends_on=cosines)
        lab.margins("removal.neutral", report, [Ask("neutral")])
        for cue in SPEAKERS:
            self._both(f"removal.{cue}", report, [Ask(cue)], self._removals(MAIN), own=cue)
        cued = [Ask(cue) for cue in SPEAKERS]
        variants = self._removals([APART_FROM_ASSISTANT])
        lab.replies("variants", self._side, cued, variants)
        if not lab.settings.authors:
            for cue in SPEAKERS:
                theirs = self.fits.direction(cue, self.layer, reference="none")
                variants[f"{cue} as in the paper"] = [cm.ablate(theirs, at="cue")]
        lab.margins("variants", self._side, cued, variants)
        # The directions have met one wording each. Here the items take turns at the others.
        for cue in SPEAKERS:
            others = [name for name in lab.design.cues if name != cue == speaker_of(name)]
            for n, name in enumerate(others):
                items = self._side[n :: len(others)]
                lab.margins(f"paraphrases.{name}", items, [Ask(name)], self._removals(SPEAKERS))

    def attribution(self) -> None:
        """Experiment 4: shift who is speaking, and leave the text as it is."""
        part, whole, nulls = self.fits.attribution(self.layer)
        for cue, sign in zip(REPORTED, (-1, 1), strict=False):
            edits = {
                "patch": [cm.steer(part, sign * part.norm, at="cue")],
                "whole difference": [cm.steer(whole, sign * whole.norm, at="cue")],
                **{name: [cm.steer(d, sign * part.norm, at="cue")] for name, d in nulls.items()},
            }
            self._both(f"attribution.{cue}", self._side, [Ask(cue)], edits)

    def affect(self) -> None:
        """Experiment 5: remove valence and arousal, or the source direction without them."""
        edits = self._removals(["source", PLANE, APART_FROM_PLANE])
        self._both("affect", self._side, [Ask(cue) for cue in SPEAKERS], edits)

    def transfer(self) -> None:
        """Experiment 6: the same removals, not refitted, where something else carries the cue."""
        if asks := carriers(self.lab, self._side[0]):
            edits = self._removals(MAIN) | self._displacements("source", ["random 1"])
            self._both("transfer", self._side, asks, edits)

    def cost(self) -> None:
        """Experiment 7: accuracy under the neutral note, and corrections by a cue that is right."""
        names = [*MAIN, APART_FROM_ASSISTANT, PLANE, APART_FROM_PLANE]
        on_note, everywhere = (
            self._removals(names, at) | self._displacements("source", ["random 1"], at)
            for at in ("cue", "all")
        )
        both = on_note | {f"{name} on all tokens": edit for name, edit in everywhere.items()}
        self.lab.replies("cost.accuracy", self._side, [Ask("neutral")], both)
        unknown = self.split.unknown[: self.lab.settings.sizes.side]
        self.lab.replies("cost.correction", unknown, [Ask("source", "right")], on_note)

    def directions(self) -> dict[str, cm.Direction]:
        """The main directions at the study's layer, to save."""
        return {name: self.fits.direction(name, self.layer) for name in (*MAIN, "placebo")}

    @property
    def _side(self) -> list[int]:
        return self.split.part("report")[: self.lab.settings.sizes.side]

    @cached_property
    def _nulls(self) -> Nulls:
        return self.fits.nulls(self.layer)

    @cached_property
    def _plane(self) -> list[cm.Direction]:
        return self.fits.plane(self.layer)

    @staticmethod
    def _first(names: Iterable[str]) -> list[str]:
        """All but the second and later nulls of each kind."""
        return [name for name in names if name.endswith(" 1") or not name[-1].isdigit()]

    def _both(
        self,
        stage: str,
        items: Sequence[int],
        asks: Sequence[Ask],
        edits: Edits,
        own: str | None = None,
    ) -> None:
        """Both readouts, beside nulls that move as far as removing `own`. Replies cost more, so
        they meet one null of each kind."""
        edits = {**edits, **(self._displacements(own, self._nulls) if own else {})}
        self.lab.margins(stage, items, asks, edits)
        self.lab.replies(stage, items, asks, {name: edits[name] for name in self._first(edits)})

    def _remove(
        self, directions: cm.Direction | list[cm.Direction], layer: int, at: str = "cue"
    ) -> cm.Edit:
        level = None if self.lab.settings.authors else self.fits.mean("neutral", layer)
        return cm.ablate(directions, at=at, to=level)

    def _removals(self, names: Iterable[str], at: str = "cue") -> dict[str, list[cm.Edit]]:
        return {name: [self._remove(self._removed(name), self.layer, at)] for name in names}

    def _removed(self, name: str) -> cm.Direction | list[cm.Direction]:
        if name == PLANE:
            return self._plane
        if name in MAIN:
            return self.fits.direction(name, self.layer)
        against = self._removed(PLANE if name == APART_FROM_PLANE else "assistant")
        return cm.orthogonalize(self.fits.direction("source", self.layer), against)

    def _displacements(
        self, own: str, nulls: Iterable[str], at: str = "cue"
    ) -> dict[str, list[cm.Edit]]:
        (like,) = self._removals([own], at)[own]
        return {name: [cm.displace(self._nulls[name], like=like)] for name in nulls}

    def _put(self, how: str, name: str, strength: float) -> cm.Edit:
        """Add or interpolate. A null moves each token as far as the source direction would."""
        if name in self._nulls:
            return cm.displace(self._nulls[name], like=self._put(how, "source", strength))
        if how == "interpolate":
            mean = self.fits.mean(name, self.layer)
            return cm.interpolate(site_of(self.layer), mean, strength, at="cue")
        length = strength * self.fits.direction("source", self.layer).norm
        return cm.steer(self.fits.direction(name, self.layer), length, at="cue")
