"""The logit lens: what the model would say if it stopped after each layer."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from credmech import plots, stats
from credmech.arguments import Indices, as_list, as_whole
from credmech.edits import Direction
from credmech.edits.probe import Probe
from credmech.engine import (
    BoundEdits,
    Engine,
    Job,
    LensRow,
    NoiseFloor,
    Row,
    Tap,
    Work,
    answer_positions,
    noise_title,
    require_model,
    score_and_mass,
)
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.text.encoded import Encoded
from credmech.patching.lens_map import LensMap
from credmech.patching.words import Words, words_of
from credmech.positions import At, as_at, is_single, require_reply_if_named
from credmech.prompts import Prompt, Prompts, as_prompts
from credmech.prompts.labels import groups_in, labels_of, with_labels
from credmech.readouts import KL, Loss, Readout, require_fit
from credmech.readouts.readings import Ids, Reading
from credmech.readouts.reductions import LogProbs, Reduce, SideBySide, TopTokens
from credmech.results import Result
from credmech.scoring import Edits, Scores
from credmech.sites import Site

_DEFAULT_TOP = 5


@dataclass(frozen=True, eq=False)
class Lens(Result, kind="lens"):
    """The readout at each layer's `resid_post`, through the model's own final norm and head.

    In low precision, rounding can move a difference of two means at a layer by its `noise_floor`.
    """

    layers: list[int]
    n_layers: int
    values: Float[Tensor, "layer prompt"]
    mass: Float[Tensor, "layer prompt"]
    labels: pd.DataFrame | None = None
    groups: str | None = None
    noise_floor: Float[Tensor, " layer"] | None = None
    quantity = "score through the logit lens"

    @property
    def table(self) -> pd.DataFrame:
        """A row for each layer and prompt, with its `score`, `mass` and labels."""
        table = Scores(list(self.layers), self.values, self.mass).table
        return with_labels(table.rename(columns={"condition": "layer"}), self.labels, "prompt")

    def curve(self) -> pd.DataFrame:
        """`layer`, fractional `depth`, the mean `value`, and its t interval over prompts.

        With `groups`, the mean and the interval are over the groups' means. In low precision
        it has the `noise_floor` too.
        """
        band = stats.t_band(self.values.T.numpy(), groups=groups_in(self.labels, self.groups))
        layers = np.array(self.layers)
        columns = {"layer": layers, "depth": (layers + 1) / self.n_layers}
        value = band.estimate.astype(np.float32)
        curve = pd.DataFrame({**columns, "value": value, "low": band.low, "high": band.high})
        return curve if self.noise_floor is None else curve.assign(noise_floor=self.noise_floor)

    def plot(self, title: str | None = None) -> go.Figure:
        """The curve over layers."""
        curve, title = self.curve(), title or "Logit lens: the score after each layer"
        if self.noise_floor is not None:
            title = noise_title(title, float(self.noise_floor.max())).replace("±", "up to ±")
        return plots.curves(curve, "layer", "value", None, "low", "high", title, "Layer", "Score")


def logit_lens(
    model: Model,
    prompts: Prompts | Direction | Probe,
    readout: Readout | None = None,
    *,
    at: At = "last",
    top: int | None = None,
    words: str | Iterable[str] = (),
    layers: Indices = None,
    edits: Edits = (),
    groups: str | None = None,
    reuse: bool = True,
    batch_size: int | None = None,
) -> Lens | LensMap | Words:
    """Put each layer's output at `at` through the model's own final norm and head.

    A readout at one position gives a `Lens`, a curve over layers. Anything else gives a `LensMap`:
    the likeliest words by layer and position, with any readout's score beside them.
    A direction or a probe in place of the prompts gives `Words`: the `top` that it promotes.

    Args:
        readout: An answer of several tokens is read only in a `Lens` of the last position. `KL()`
            is from the unedited model's own prediction at the same position.
        top: How many words to keep; 5 by default.
        words: Tokens whose probability to keep too, spelt exactly, as in `" red"`.
        groups: The label that a `Lens`'s intervals are taken over.
    """
    require_model(model)
    if isinstance(prompts, Mapping) and any(
        isinstance(v, Direction | Probe) for v in prompts.values()
    ):
        raise CredmechError(
            f"Pick one site's direction or probe, such as [{next(iter(prompts))!r}]."
        )
    if isinstance(prompts, Direction | Probe):
        if (readout, layers, groups) != (None, None, None) or words or edits or as_at(at) != "last":
            raise CredmechError("The lens of a direction or a probe takes only top=.")
        direction = prompts.direction if isinstance(prompts, Probe) else prompts
        return words_of(model, direction, _DEFAULT_TOP if top is None else top)
    if isinstance(readout, Loss) or (isinstance(readout, KL) and readout.at != "last"):
        raise CredmechError(f"The lens reads at its own at=, and cannot take {readout}.")
    listed, labels = as_prompts(prompts), labels_of(prompts)
    groups_in(labels, groups)
    require_fit(readout, prompts)
    words = [] if words is None else list(dict.fromkeys(map(str, as_list(words, "words"))))
    at = as_at(at)
    sites, bound_edits = model.sites("resid_post", layers), BoundEdits(model, edits, len(listed))
    reader = _LensReader(model, listed, labels, at, sites, bound_edits, reuse, batch_size)
    if readout is not None and is_single(at) and top is None and not words:
        return reader.curve(readout, groups)
    if groups is not None:
        raise CredmechError("A lens by position has no intervals. Leave out groups=.")
    return reader.map(readout, _DEFAULT_TOP if top is None else top, words)


@dataclass(frozen=True)
class _LensReader:
    """The arguments of `logit_lens` that a `Lens` and a `LensMap` share."""

    model: Model
    prompts: list[Prompt]
    labels: pd.DataFrame | None
    at: At
    sites: list[Site]
    edits: BoundEdits
    reuse: bool
    batch_size: int | None

    def curve(self, readout: Readout, groups: str | None) -> Lens:
        floor = NoiseFloor(readout)

        def job(engine: Engine, index: int, prompt: Encoded) -> Job[Float[Tensor, "layer 2"]]:
            require_reply_if_named(self.at, prompt)
            readings = engine.readings(readout, prompt, index, len(self.prompts))
            if list(prompt.positions(self.at)) != [len(prompt.ids) - 1]:
                _require_one_token(readings, prompt)
            rows: list[Row] = [self._row(prompt, index, r.reduce, r.reply) for r in readings]
            totals = score_and_mass(
                readings, (yield from floor.run_with_draws(rows, readings, rows))
            )
            floor.add_scores(readings, totals[..., 0].mean(1), lambda _: rows)
            return totals[0]

        values, mass = torch.stack(self._run(job, floor), 1).movedim(-1, 0).clone()
        by_layer = floor.of_mean(floor.n_prompts)
        by_layer = None if by_layer is None else by_layer.expand(len(values)).clone()
        return Lens(self._layers, self.model.n_layers, values, mass, self.labels, groups, by_layer)

    def map(self, readout: Readout | None, top: int, words: list[str]) -> LensMap:
        model = self.model
        top = as_whole(top, "top", 1, model.anatomy.config.vocab_size)
        word_ids = torch.tensor([[_token_of(model, word) for word in words]], dtype=torch.long)
        reductions = [TopTokens(top), *([LogProbs(word_ids)] if words else [])]

        def job(engine: Engine, index: int, prompt: Encoded) -> Job[dict[str, Any]]:
            require_reply_if_named(self.at, prompt)
            count = len(self.prompts)
            readings = [] if readout is None else engine.readings(readout, prompt, index, count)
            _require_one_token(readings, prompt)
            scored = [reading.reduce for reading in readings]
            # A KL needs the unedited logits too, so the engine computes it in a separate row.
            beside, apart = ([], scored) if isinstance(readout, KL) else (scored, [])
            by_row = [SideBySide([*reductions, *beside]), *apart]
            outcomes = yield [self._row(prompt, index, reduce) for reduce in by_row]
            value = torch.cat([outcome.value for outcome in outcomes], -1)
            ends = [top, 2 * top, 2 * top + len(words)]
            probabilities, ids, log_p, answers = value.tensor_split(ends, -1)
            positions = list(prompt.positions(self.at))
            fields = {
                "positions": positions,
                "tokens": model.spell(prompt.ids[position] for position in positions),
                "top_ids": ids.long(),
                "top_probabilities": probabilities.clone(),
                "word_probabilities": log_p.exp(),
            }
            for reading in readings:
                fields["values"], fields["mass"] = reading.total(answers[:, :, None]).movedim(-1, 0)
            return fields | self._overlay_fields(prompt, index, positions)

        by_prompt = self._run(job)
        lists = {name: [fields[name] for fields in by_prompt] for name in by_prompt[0]}
        no_overlay = next(filter(None, lists.pop("no_overlay")), None)
        ids = torch.cat([top_ids.flatten() for top_ids in lists["top_ids"]]).unique().tolist()
        return LensMap(
            self._layers,
            model.n_layers,
            spelling=dict(zip(ids, model.spell(ids), strict=True)),
            words=words,
            labels=self.labels,
            no_overlay=no_overlay,
            **lists,
        )

    @property
    def _layers(self) -> list[int]:
        return [site.layer for site in self.sites]

    def _row(self, prompt: Encoded, index: int, reduce: Reduce, reply: Ids = ()) -> LensRow:
        reads = answer_positions(prompt, reply) if reply else prompt.positions(self.at)
        taps = [Tap(site, reads) for site in self.sites]
        edits = self.edits.place(prompt, index, len(reply))
        return LensRow(prompt, reply, edits, taps, reads, reduce)

    def _run(
        self, job: Callable[[Engine, int, Encoded], Job[Any]], floor: NoiseFloor | None = None
    ) -> list[Any]:
        work = Work(
            self.model,
            job,
            self.prompts,
            self.reuse,
            self.batch_size,
            rows_per_unit=len(self.sites),
        )
        return work.run(floor)

    def _overlay_fields(self, prompt: Encoded, index: int, positions: list[int]) -> dict[str, Any]:
        """Each position's image and box, or in `no_overlay` why this model cannot give them."""
        image_of = torch.full([len(positions)], -1)
        boxes, why_not = torch.full([len(positions), 4], torch.nan), None
        if not set(positions).isdisjoint(prompt.spans.get("image", ())):
            try:
                image_of, boxes = prompt.boxes_in(self.sites[0], positions)
            except CredmechError as error:
                why_not = str(error)
        images = list(self.prompts[index].images()) if (image_of >= 0).any() else []
        return {"images": images, "image_of": image_of, "boxes": boxes, "no_overlay": why_not}


def _require_one_token(readings: Sequence[Reading], prompt: Encoded) -> None:
    if any(reading.reply for reading in readings):
        raise CredmechError(
            f"An answer for {prompt.label} has several tokens, and the lens reads only the next "
            'one from each position. Choose answers of one token, or read at="last" with no top= '
            "or words=."
        )


def _token_of(model: Model, word: str) -> int:
    ids = model.tokenizer(word, add_special_tokens=False)["input_ids"]
    if len(ids) != 1:
        raise CredmechError(
            f"Each of words= must be one token, and {word!r} is {len(ids)}: {model.spell(ids)}. "
            "Try it with or without a space in front."
        )
    return ids[0]
