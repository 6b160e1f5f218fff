"""The row loop. A primitive writes a job for one prompt or pair, and `Work` runs it for all.

A job is a generator. It yields rows, is sent their outcomes, may yield further rows that depend
on them, and returns its result:

    def job(engine, index, prompt):
        (outcome,) = yield [Row(prompt, taps=[Tap(site, prompt.positions("last"))])]
        return outcome.taps[0]

A window is as many jobs as fit in memory. They advance together, so the engine sees all their rows
at once and can share work between them. With an `OtherModel`, each `OtherRow` runs on that.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Generic

import torch

from credmech.arguments import as_batch_size, as_flag
from credmech.engine.engine import Engine
from credmech.engine.noise_floor import NoiseFloor
from credmech.engine.replay import Replay
from credmech.engine.rows import Job, Returned, Row, RowOutcome
from credmech.engine.run.images import IMAGE_BYTES
from credmech.engine.shortcuts import PLAIN, Shortcut
from credmech.errors import CredmechError
from credmech.model.admission import require_causal, require_usable
from credmech.model.core import Model
from credmech.model.inputs.memory import BoundedCache
from credmech.model.survey import find_opaque
from credmech.model.text.encoded import Encoded
from credmech.model.text.encoding import tensor_bytes
from credmech.model.vision.processing import PromptImages
from credmech.prompts import Prompt, image_identity
from credmech.prompts.prompt import without_spans
from credmech.sites import Site
from credmech.store.runs.progress import progress

_WINDOW_BYTES = 2**28
_WINDOW_ROWS = 4096
_WINDOW_IMAGES = 16
_BYTES_A_READ = 1100
"""A read keeps a sample of its logits."""


class OtherRow(Row):
    """A row for the `OtherModel` of a `Work`."""


@dataclass(frozen=True)
class OtherModel:
    """A second model, which reads prompts as the first encodes them.

    Args:
        shares_images: Whether an image has the same features in both.
        held_bytes: What a job holds beside its first rows' outcomes, given its last prompt.
    """

    model: Model
    shares_images: bool = False
    held_bytes: Callable[[Encoded], int] | None = None


@dataclass(frozen=True)
class Work(Generic[Returned]):
    """A job, and the units to run it on.

    Args:
        job: Called as `job(engine, index, *unit)`, with the unit's prompts encoded. It may be
            started twice, so up to its first `yield` it must change nothing.
        units: Prompts, or tuples with a prompt for each of `roles`, which name them in errors.
        rows: About how many rows a job has in all, if more than those that it yields first.
        to_reply: Whether the model will reply to the prompts, and so may think first.
    """

    model: Model
    job: Callable[..., Job[Returned]]
    units: Sequence[Prompt] | Sequence[tuple[Prompt, ...]]
    reuse: bool = True
    batch_size: int | None = None
    roles: Sequence[str] = ("prompt",)
    rows_per_unit: int = 1
    to_reply: bool = False
    other: OtherModel | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "reuse", as_flag(self.reuse, "reuse"))
        object.__setattr__(self, "batch_size", as_batch_size(self.batch_size))

    def run(self, floor: NoiseFloor | None = None) -> list[Returned]:
        """Each unit's result, in order. In low precision, `floor` is measured afterwards."""
        engines = self._engines(BoundedCache(IMAGE_BYTES))
        with self._locked():
            anatomies = [model.anatomy for model in self._models]
            if floor is not None and any(anatomy.precision.is_low for anatomy in anatomies):
                eps = max(anatomy.precision.eps for anatomy in anatomies)
                # The draws would fire a user's hooks.
                is_hooked = any(find_opaque(anatomy).has_user_code for anatomy in anatomies)
                floor.start(eps, self.n_distinct, can_draw=not is_hooked)
            results = dict(self.stream(engines))
            if floor is not None and (rows := next(job := floor.measure(), None)):
                _run_jobs(next(engines), {0: (job, rows)})
        return [results[index] for index in range(len(self.units))]

    def stream(
        self, engines: Iterator[list[Engine]] | None = None
    ) -> Iterator[tuple[int, Returned]]:
        """Yield (index, result) in any order, and in bounded memory.

        Between windows the model is free for other threads, and may be changed.
        """
        waiting, engines = None, engines or self._engines(None)
        with progress("running", len(self.units), f"{self.roles[-1]}s") as bar:
            while waiting is None or waiting:
                with self._locked():
                    engine, *others = next(engines)
                    is_first = waiting is None
                    waiting = self._order(engine) if waiting is None else waiting
                    window = self._window(engine, waiting)
                    for index in waiting if is_first else ():
                        self._validate(engine, index)
                    results = _run_jobs([engine, *others], window)
                yield from results.items()
                bar.advance(len(results))

    @property
    def n_distinct(self) -> int:
        """How many different prompts there are in the role that has the fewest."""
        by_role = zip(*map(self._unit, range(len(self.units))), strict=True)
        return min(len(set(map(without_spans, prompts))) for prompts in by_role)

    @property
    def _models(self) -> list[Model]:
        return [self.model, self.other.model] if self.other else [self.model]

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Lock the models, in an order that all threads share, so that none waits for ever."""
        with ExitStack() as stack:
            for lock in sorted((model.anatomy.model_lock.lock for model in self._models), key=id):
                stack.enter_context(lock)
            # What jobs make in inference mode could not take part in a gradient.
            with self.model.anatomy.locked(), torch.inference_mode(False):
                yield

    def _engines(self, memory: BoundedCache | None) -> Iterator[list[Engine]]:
        """For each window, an engine for each model."""
        by_model = [self._engines_of(self.model, memory)]
        if self.other:
            other_memory = memory if self.other.shares_images else BoundedCache(IMAGE_BYTES)
            by_model.append(self._engines_of(self.other.model, other_memory))
        return map(list, zip(*by_model, strict=True))

    def _engines_of(self, model: Model, memory: BoundedCache | None) -> Iterator[Engine]:
        """A new engine for each window. A budget that was halved stays so."""
        shortcuts, budget = frozenset(Shortcut) if self.reuse else PLAIN, None
        while True:
            with model.anatomy.locked():
                engine = Engine(model, shortcuts, self.batch_size, memory)
            engine.budget = budget or engine.budget
            yield engine
            budget = engine.budget

    def _unit(self, index: int) -> tuple[Prompt, ...]:
        unit = self.units[index]
        return unit if isinstance(unit, tuple) else (unit,)

    def _order(self, engine: Engine) -> deque[int]:
        """Units that show one image, or begin with the same text, come together."""
        if not engine.shortcuts or engine.opaque.anywhere:
            return deque(range(len(self.units)))
        ranks: dict[object, int] = {}
        keys = [
            (ranks.setdefault(image_identity(prompt), len(ranks)), prompt.texts())
            for prompt in (self._unit(index)[-1] for index in range(len(self.units)))
        ]
        return deque(sorted(range(len(self.units)), key=keys.__getitem__))

    def _window(self, engine: Engine, waiting: deque[int]) -> dict[int, "_Started[Returned]"]:
        """Start as many of the waiting jobs as fit into memory."""
        most_images = _WINDOW_IMAGES * (1 if self.model.device.type == "cpu" else 8)
        window: dict[int, _Started[Returned]] = {}
        images: dict[object, PromptImages] = {}
        rows = n_bytes = 0
        while waiting and rows < _WINDOW_ROWS and n_bytes < _WINDOW_BYTES:
            index = waiting[0]
            unit = self._unit(index)
            if len(images) >= most_images and image_identity(unit[-1]) not in images:
                break
            prompts = []
            for prompt, role in zip(unit, self.roles, strict=True):
                n_images = len(images)
                prompts.append(
                    self.model.prompt_encoder.encode(prompt, index, role, images, self.to_reply)
                )
                n_bytes += 256 * len(prompts[-1].ids)
                n_bytes += tensor_bytes(prompts[-1].visual) * (len(images) - n_images)
            job = self.job(engine, waiting.popleft(), *prompts)
            window[index] = job, (first := next(job))
            rows += max(self.rows_per_unit, len(first))
            n_bytes += sum(_bytes(row, self.model) for row in first)
            if self.other and self.other.held_bytes:
                n_bytes += self.other.held_bytes(prompts[-1])
        return window

    def _validate(self, engine: Engine, index: int) -> None:
        """Start a later window's job without its pixels, so that a bad prompt fails early."""
        pairs = zip(self._unit(index), self.roles, strict=True)
        outline = self.model.prompt_encoder.outline
        outlines = [outline(prompt, index, role, self.to_reply) for prompt, role in pairs]
        next(self.job(engine, index, *outlines))


_Started = tuple[Job[Returned], list[Row]]


def _run_jobs(
    engines: Sequence[Engine], window: dict[int, _Started[Returned]]
) -> dict[int, Returned]:
    """Run the jobs' rows, and those that they ask for next, until all have returned."""
    results, replays = {}, [Replay(engine) for engine in engines]
    while window:
        all_rows = [row for _, rows in window.values() for row in rows]
        by_model = [
            iter(_run_rows(engine, replay, [row for row in all_rows if _model_of(row) == number]))
            for number, (engine, replay) in enumerate(zip(engines, replays, strict=True))
        ]
        unfinished = {}
        for index, (job, rows) in window.items():
            try:
                unfinished[index] = job, job.send([next(by_model[_model_of(r)]) for r in rows])
            except StopIteration as returned:
                results[index] = returned.value
        window = unfinished
    return results


def _model_of(row: Row) -> int:
    return int(isinstance(row, OtherRow))


def _run_rows(engine: Engine, replay: Replay, rows: Sequence[Row]) -> list[RowOutcome]:
    if not rows:
        return []
    with engine.model.anatomy.locked():  # This puts its adapters on or off.
        key = replay.key(rows)
        if (outcomes := replay.load(key)) is None:
            outcomes = engine.run(rows)
            replay.save(key, outcomes)
    return outcomes


def _bytes(row: Row, model: Model) -> int:
    """About how many bytes a row's outcome takes, with any random draws."""
    heads = getattr(model.anatomy.block_config, "num_attention_heads", 1)
    sizes = {"head": heads, "d_head": model.d_model // heads, "d_mlp": 4 * model.d_model}

    @cache
    def width(kind: str) -> int:
        site = Site(kind, 0)
        keys = row.prompt.n_encoder_rows if site.in_encoder else len(row.ids)
        return math.prod(
            (sizes | {"key": keys}).get(axis, model.d_model) for axis in site.spec.shape
        )

    numbers = sum(
        width(tap.site.kind) * (1 if tap.pooled else len(tap.positions)) for tap in row.taps
    )
    numbers += sum(width(edit.site.kind) * len(edit.positions) for edit in row.edits if edit.random)
    return 4 * numbers + _BYTES_A_READ * len(row.reads)


def require_model(model: Model) -> None:
    """Raise unless a primitive's first argument is one of our models, and still fit for use."""
    if not isinstance(model, Model):
        raise CredmechError("The first argument is a model from credmech's load or wrap.")
    with model.anatomy.locked():
        require_usable(model.hf)
        require_causal(model.anatomy, model.prompt_encoder)
