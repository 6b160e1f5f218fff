"""Train SAEs for several sites straight from the model, through a shuffle buffer, with no store.

The data is first read with no model, for each prompt's number of rows. That fixes which rows every
step gets, so a resumed run computes only the buffer that it stopped in, and no buffer is saved.
"""

import contextlib
import itertools
import math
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
from credmech.positions import At
from credmech.prompts import Prompt
from credmech.sae.rows import PromptMask, as_rows, hold_out
from credmech.sae.saving import has_sae
from credmech.sae.training import job as jobs
from credmech.sae.training.job import SAEJob, TrainingData
from credmech.sae.training.overlap import count_seen
from credmech.sae.training.settings import Training
from credmech.sites import VISION, Site
from credmech.special_tokens import token_info
from credmech.store import files, processes
from credmech.store.runs.progress import progress

# A buffer has at least this many batches, and up to `_BUFFER_ROWS`, this many prompts.
_BUFFER_BATCHES, _BUFFER_PROMPTS, _BUFFER_ROWS = 32, 256, 2**18
# Data is often sorted by topic, so this many prompts are shuffled; fewer if images are loaded.
_SHUFFLE_WINDOW, _SHUFFLE_WINDOW_WITH_IMAGES = 100_000, 1000

Buffer = dict[str, Float[Tensor, "row d"]]


@dataclass(frozen=True)
class DataSurvey:
    """The prompts, with each one's row count and digest, and whether it is held out."""

    prompts: Iterable[Prompt]
    at: At
    lengths: Int[np.ndarray, " prompt"]
    digests: Int[np.ndarray, " prompt"]
    held_out: PromptMask
    shuffle_window: int
    model: Model
    site: Site

    @classmethod
    def of(
        cls, model: Model, prompts: Iterable[Prompt], site: Site, at: At, held_out: float
    ) -> "DataSurvey":
        """Read the data once. The same prompts are held out as from a store."""
        shuffle_window = _SHUFFLE_WINDOW

        def described() -> Iterator[tuple[int, int, int]]:
            nonlocal shuffle_window
            with progress("counting", None, "prompts") as bar:
                for number, prompt in enumerate(prompts):
                    if any(isinstance(image, Image.Image) for image in prompt.images()):
                        shuffle_window = _SHUFFLE_WINDOW_WITH_IMAGES
                    positions = model.prompt_encoder.outline(prompt, number).positions_in(site, at)
                    yield len(positions), prompt_digest(prompt), group_of(prompt)
                    bar.advance(1)

        lengths, digests, groups = np.fromiter(described(), np.dtype((np.int64, 3))).T
        mask = hold_out(groups, int(lengths.sum()), held_out)
        return cls(prompts, at, lengths, digests, mask, shuffle_window, model, site)

    @property
    def n_rows(self) -> int:
        """The number of training rows."""
        return int(self.lengths[~self.held_out].sum())

    @cached_property
    def n_seen(self) -> Int[np.ndarray, " held_out"]:
        """`count_seen` for the held-out prompts. It reads the data again."""

        def ids_of(prompts: PromptMask) -> Iterator[np.ndarray]:
            for number, prompt in self._numbered():
                if prompts[number]:
                    tokens = self.model.prompt_encoder.outline(prompt, number)
                    yield np.take(tokens.ids, tokens.positions(self.at))

        if self.site.kind.startswith(VISION):
            return np.zeros(self.held_out.sum(), dtype=np.int64)
        info = token_info(self.model.prompt_encoder, self.at)
        return count_seen(ids_of(self.held_out), ids_of(~self.held_out), info)

    def held_out_prompts(self) -> Iterator[Prompt]:
        """The held-out prompts, in the data's order."""
        return (prompt for number, prompt in self._numbered() if self.held_out[number])

    def shuffled(self) -> Iterator[tuple[int, Prompt]]:
        """The training prompts with their numbers, pass after pass."""
        rng = np.random.default_rng(0)
        while True:
            training = (pair for pair in self._numbered() if not self.held_out[pair[0]])
            while window := list(itertools.islice(training, self.shuffle_window)):
                yield from (window[index] for index in rng.permutation(len(window)))

    def _numbered(self) -> Iterator[tuple[int, Prompt]]:
        pairs = itertools.zip_longest(self.prompts, self.digests)
        for number, (prompt, digest) in enumerate(pairs):
            if prompt is None or prompt_digest(prompt) != digest:
                raise CredmechError(
                    f"Prompt {number} of the data has changed since it was counted. With no store "
                    "the data is read several times, and must come in the same order each time."
                )
            yield number, prompt


def train_in_one_pass(
    model: Model,
    survey: DataSurvey,
    held_out: Mapping[str, ActivationStore],
    folders: Mapping[tuple[str, int], Path],
    settings: Training,
    device: torch.device,
    checkpoint_every: int | None = None,
) -> None:
    """Train an SAE into the folder of each (site, seed) that has none yet.

    `held_out` has each site's rows of the survey's held-out prompts.
    """
    with contextlib.ExitStack() as stack:
        untrained = {}
        for (site, seed), folder in folders.items():
            rows = as_rows(held_out[site], site)
            training = settings.fitted(survey.n_rows, rows.width, passes=1)
            data = files.json_digest(["no store", rows.fingerprint(), survey.digests])
            run = stack.enter_context(jobs.open_sae_run(folder, rows, data, training, seed))
            if has_sae(folder):
                jobs.remove_checkpoints(folder)
            else:
                untrained[site, seed] = rows, training, run
        if not untrained:
            return
        sites = list(dict.fromkeys(site for site, _ in untrained))
        buffers = _Buffers(model, survey, sites, training)
        first_buffer, started = buffers.fill(*next(buffers.plans())), []
        for (site, seed), (rows, training, run) in untrained.items():
            first = as_rows(first_buffer[site], site)
            training_data = TrainingData(
                rows, rows.all_prompts, survey.n_seen, first.spread(first.all_prompts),
                sample=first.read(first.sample(first.all_prompts, jobs.INIT_ROWS)),
                n_rows=survey.n_rows, longest=int(survey.lengths.max()),
            )  # fmt: skip
            with jobs.default_torch_modes(device):
                started.append(SAEJob(training_data, training, seed, device, run))
        # With a sharded model, all processes have read the checkpoints before one replaces them.
        with processes.together("training SAEs"):
            _train_to_the_end(started, buffers, device, checkpoint_every)
        for job in started if processes.is_writer() else ():
            assert job.run
            with jobs.default_torch_modes(device):
                jobs.save_in_run(job.export(), job.run, job.run.folder)
            jobs.remove_checkpoints(job.run.folder)


def _train_to_the_end(
    started: list[SAEJob], buffers: "_Buffers", device: torch.device, every: int | None
) -> None:
    """Run the remaining steps. After an interruption, some jobs may be ahead of others."""
    size, done = buffers.batch_size, min(job.steps for job in started)
    with progress("training", buffers.steps, "steps", done=done) as bar:
        for steps, prompts in buffers.plans():
            if steps.stop <= done:
                continue
            buffer = buffers.fill(steps, prompts)
            with jobs.default_torch_modes(device):
                for job in started:
                    rng = np.random.default_rng([job.seed, steps.start])
                    order = torch.from_numpy(rng.permutation(len(steps) * size)).view(-1, size)
                    while job.steps < steps.stop:
                        job.step(buffer[str(job.data.rows.site)][order[job.steps - steps.start]])
                        job.checkpoint_if_due(every, with_quality=False)
            bar.advance(steps.stop - bar.done)


class _Buffers:
    """Cuts the stream of shuffled prompts' rows into buffers of whole batches."""

    def __init__(
        self, model: Model, survey: DataSurvey, sites: list[str], training: Training
    ) -> None:
        self.model, self.survey, self.sites = model, survey, sites
        self.batch_size, self.steps = training.batch_size, training.steps
        rows = min(_BUFFER_PROMPTS * survey.lengths.mean(), _BUFFER_ROWS)
        self.n_batches = max(_BUFFER_BATCHES, math.ceil(rows / self.batch_size))
        self._filled: tuple[range, Buffer] = range(0), {}

    def plans(self) -> Iterator[tuple[range, list[tuple[Prompt, RowNumbers]]]]:
        """Each buffer's steps, and its prompts with their rows' indices, which may overhang it."""
        stream, end = self.survey.shuffled(), 0
        prompts: list[tuple[Prompt, int, int]] = []
        for first in range(0, self.steps, self.n_batches):
            steps = range(first, min(first + self.n_batches, self.steps))
            begin = first * self.batch_size
            prompts = prompts[-1:] if end > begin else []
            while end < steps.stop * self.batch_size:
                number, prompt = next(stream)
                prompts.append((prompt, end, end := end + int(self.survey.lengths[number])))
            yield steps, [(prompt, np.arange(a - begin, b - begin)) for prompt, a, b in prompts]

    def fill(self, steps: range, prompts: list[tuple[Prompt, RowNumbers]]) -> Buffer:
        """Run the prompts, and write their rows over the previous buffer."""
        (last, buffer), size = self._filled, len(steps) * self.batch_size
        if steps != last:
            to_run = [prompt for prompt, _ in prompts]
            for cached in iter_cache(self.model, to_run, self.sites, self.survey.at):
                indices = torch.from_numpy(prompts[cached.index][1])
                inside = (indices >= 0) & (indices < size)
                for site, values in cached.values.items():
                    if site not in buffer:
                        buffer[site] = values.new_empty(size, values[0].numel())
                    buffer[site][indices[inside]] = values.flatten(1)[inside]
            self._filled = steps, buffer
        return buffer
