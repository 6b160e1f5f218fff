"""Train SAEs for several sites straight from the model, through a shuffle buffer, with no store.

The data is first read with no model, for each prompt's number of rows. That fixes which rows every
step gets, so a resumed run computes only the buffer that it stopped in, and needs none saved.
"""

import contextlib
import itertools
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float, Int
from PIL import Image
from torch import Tensor

from credmech.activations.entries import group_of, prompt_digest
from credmech.activations.shuffling import RowNumbers
from credmech.activations.store import ActivationStore
from credmech.activations.streaming import iter_cache
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.text.special_tokens import token_info
from credmech.positions import At
from credmech.prompts import Prompt
from credmech.sae.rows import Mask, as_rows, hold_out
from credmech.sae.saving import has_sae
from credmech.sae.training import job as jobs
from credmech.sae.training.job import Job, TrainingData
from credmech.sae.training.overlap import count_seen
from credmech.sae.training.settings import Training
from credmech.sites import VISION, Site
from credmech.store import files
from credmech.store.runs.progress import progress

# A buffer has at least this many batches, and up to `_BUFFER_ROWS`, this many prompts.
_BUFFER_BATCHES, _BUFFER_PROMPTS, _BUFFER_ROWS = 32, 256, 2**18
# Data is often sorted by topic, so this many prompts are mixed before they are run.
_MIXED_PROMPTS, _MIXED_IF_IMAGES_IN_MEMORY = 100_000, 1000

Buffer = dict[str, Float[Tensor, "row d"]]


@dataclass(frozen=True)
class Survey:
    """The data, and what is known of each of its prompts before the model runs."""

    prompts: Iterable[Prompt]
    at: At
    lengths: Int[np.ndarray, " prompt"]
    digests: Int[np.ndarray, " prompt"]
    held_out: Mask
    n_mixed: int
    model: Model
    site: Site

    @classmethod
    def of(
        cls, model: Model, prompts: Iterable[Prompt], site: Site, at: At, held_out: float
    ) -> "Survey":
        """Read the data once. The same prompts are held out as from a store."""
        n_mixed = _MIXED_PROMPTS

        def described() -> Iterator[tuple[int, int, int]]:
            nonlocal n_mixed
            with progress("counting", None, "prompts") as shown:
                for number, prompt in enumerate(prompts):
                    if any(isinstance(image, Image.Image) for image in prompt.images()):
                        n_mixed = _MIXED_IF_IMAGES_IN_MEMORY
                    positions = model.encoder.outline(prompt, number).positions_in(site, at)
                    yield len(positions), prompt_digest(prompt), group_of(prompt)
                    shown.advance(1)

        lengths, digests, groups = np.fromiter(described(), np.dtype((np.int64, 3))).T
        mask = hold_out(groups, int(lengths.sum()), held_out)
        return cls(prompts, at, lengths, digests, mask, n_mixed, model, site)

    @property
    def n_rows(self) -> int:
        """How many there are to train on."""
        return int(self.lengths[~self.held_out].sum())

    @cached_property
    def n_seen(self) -> Int[np.ndarray, " held_out"]:
        """`count_seen` for the held-out prompts. It reads the data again."""

        def ids_of(prompts: Mask) -> Iterator[np.ndarray]:
            for number, prompt in self._numbered():
                if prompts[number]:
                    tokens = self.model.encoder.outline(prompt, number)
                    yield np.take(tokens.ids, tokens.positions(self.at))

        if self.site.kind.startswith(VISION):
            return np.zeros(self.held_out.sum(), dtype=np.int64)
        info = token_info(self.model.encoder, self.at)
        return count_seen(ids_of(self.held_out), ids_of(~self.held_out), info)

    def held_out_prompts(self) -> Iterator[Prompt]:
        """In the data's order."""
        return (prompt for number, prompt in self._numbered() if self.held_out[number])

    def shuffled(self) -> Iterator[tuple[int, Prompt]]:
        """The training prompts with their numbers, pass after pass."""
        random = np.random.default_rng(0)
        while True:
            training = (each for each in self._numbered() if not self.held_out[each[0]])
            while some := list(itertools.islice(training, self.n_mixed)):
                yield from (some[place] for place in random.permutation(len(some)))

    def _numbered(self) -> Iterator[tuple[int, Prompt]]:
        for number, (prompt, digest) in enumerate(
            itertools.zip_longest(self.prompts, self.digests)
        ):
            if prompt is None or prompt_digest(prompt) != digest:
                raise CredmechError(
                    f"Prompt {number} of the data has changed since it was counted. With no store "
                    "the data is read several times, and must come in the same order each time."
                )
            yield number, prompt


def train_in_one_pass(
    model: Model,
    survey: Survey,
    held_out: Mapping[str, ActivationStore],
    folders: Mapping[tuple[str, int], Path],
    asked: Training,
    device: torch.device,
    checkpoint_every: int | None = None,
) -> None:
    """Train an SAE into the folder of each (site, seed) that has none yet.

    `held_out` has each site's rows of the survey's held-out prompts.
    """
    with contextlib.ExitStack() as stack:
        waiting = {}
        for (site, seed), folder in folders.items():
            rows = as_rows(held_out[site], site)
            training = asked.fitted(survey.n_rows, rows.width, passes=1)
            data = files.json_digest(["no store", rows.fingerprint(), survey.digests])
            run = stack.enter_context(jobs.open_sae_run(folder, rows, data, training, seed))
            if has_sae(folder):
                jobs.remove_checkpoints(folder)
            else:
                waiting[site, seed] = rows, training, run
        if not waiting:
            return
        buffers = _Buffers(model, survey, list(dict.fromkeys(s for s, _ in waiting)), training)
        first, started = dict(buffers.fill(*next(buffers.plans()))), []
        everything, longest = np.ones(survey.held_out.sum(), dtype=bool), int(survey.lengths.max())
        for (site, seed), (rows, training, run) in waiting.items():
            seen = as_rows(first[site], site)
            whole = np.ones(len(seen.groups), dtype=bool)
            sample = seen.read(seen.sample(whole, jobs.FIRST_WEIGHTS_ROWS))
            known = TrainingData(
                rows, everything, survey.n_seen, seen.spread(whole), sample, survey.n_rows, longest
            )
            with jobs.plain_arithmetic(device):
                started.append(Job(known, training, seed, device, run))
        del first, seen
        _take_steps(started, buffers, device, checkpoint_every)
        for job in started:
            assert job.run
            with jobs.plain_arithmetic(device):
                jobs.save_in_run(job.export(), job.run, job.run.folder)
            jobs.remove_checkpoints(job.run.folder)


def _take_steps(
    started: list[Job], buffers: "_Buffers", device: torch.device, every: int | None
) -> None:
    """After a kill between two checkpoints, some jobs are further than others."""
    size, done, saved_at = buffers.batch_size, min(job.steps for job in started), time.monotonic()
    with progress("training", buffers.steps, "steps", done=done) as shown:
        for steps, prompts in buffers.plans():
            if steps.stop <= done:
                continue
            buffer = buffers.fill(steps, prompts)
            with jobs.plain_arithmetic(device):
                for job in started:
                    random = np.random.default_rng([job.seed, steps.start])
                    order = torch.from_numpy(random.permutation(len(steps) * size)).view(-1, size)
                    while job.steps < steps.stop:
                        job.step(buffer[str(job.data.rows.site)][order[job.steps - steps.start]])
                        if every and job.steps % every == 0:
                            job.checkpoint(measured=False)
                if not every and time.monotonic() - saved_at > jobs.CHECKPOINT_SECONDS:
                    for job in started:
                        job.checkpoint(measured=False)
                    saved_at = time.monotonic()
            shown.advance(steps.stop - shown.done)


class _Buffers:
    """Cuts the stream of shuffled prompts' rows into buffers of whole batches."""

    def __init__(self, model: Model, survey: Survey, sites: list[str], training: Training) -> None:
        self.model, self.survey, self.sites = model, survey, sites
        self.batch_size, self.steps = training.batch_size, training.steps
        rows = min(_BUFFER_PROMPTS * survey.lengths.mean(), _BUFFER_ROWS)
        self.n_batches = max(_BUFFER_BATCHES, math.ceil(rows / self.batch_size))
        self._filled: tuple[range, Buffer] = range(0), {}

    def plans(self) -> Iterator[tuple[range, list[tuple[Prompt, RowNumbers]]]]:
        """Each buffer's steps, and its prompts with their rows' places in it or outside of it."""
        stream, end = self.survey.shuffled(), 0
        prompts: list[tuple[Prompt, int, int]] = []
        for first in range(0, self.steps, self.n_batches):
            steps = range(first, min(first + self.n_batches, self.steps))
            begin = first * self.batch_size
            prompts = [each for each in prompts[-1:] if end > begin]
            while end < steps.stop * self.batch_size:
                number, prompt = next(stream)
                prompts.append((prompt, end, end := end + int(self.survey.lengths[number])))
            yield steps, [(prompt, np.arange(a - begin, b - begin)) for prompt, a, b in prompts]

    def fill(self, steps: range, prompts: list[tuple[Prompt, RowNumbers]]) -> Buffer:
        """Run those prompts, into the memory of the last buffer."""
        (last, buffer), size = self._filled, len(steps) * self.batch_size
        if steps != last:
            given = [prompt for prompt, _ in prompts]
            for found in iter_cache(self.model, given, self.sites, self.survey.at):
                places = torch.from_numpy(prompts[found.index][1])
                inside = (places >= 0) & (places < size)
                for site, values in found.values.items():
                    if site not in buffer:
                        buffer[site] = values.new_empty(size, values[0].numel())
                    buffer[site][places[inside]] = values.flatten(1)[inside]
            self._filled = steps, buffer
        return buffer
