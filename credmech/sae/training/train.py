"""Train a TopK SAE on a tensor, a cache or a store."""

import contextlib
import time
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import ArrayLike

from credmech.activations.shuffling import prefetched
from credmech.arguments import as_seed, as_whole
from credmech.errors import CredmechError
from credmech.sae.devices import training_device
from credmech.sae.rows import Data, as_rows
from credmech.sae.saving import has_sae
from credmech.sae.training import job as jobs
from credmech.sae.training.job import Job, TrainingData
from credmech.sae.training.overlap import seen_in
from credmech.sae.training.settings import Training
from credmech.store import files
from credmech.store.runs import SavedRun
from credmech.store.runs.progress import progress

if TYPE_CHECKING:
    from sae_lens import SAE


def train_sae(
    x: Data,
    site: str | None = None,
    *,
    k: int = Training.k,
    expansion: int = Training.expansion,
    seed: int = 0,
    batch_size: int | None = None,
    steps: int | None = None,
    groups: ArrayLike | str | None = None,
    device: str | torch.device | None = None,
    out: files.PathLike | None = None,
    checkpoint_every: int | None = None,
    **more: float | None,
) -> "SAE":
    """Train a TopK SAE, and return it as SAELens's `SAE` on the CPU, ready for raw activations.

    `sae.cfg.metadata.held_out` has the `Quality` on rows kept from training, `.dead` the share of
    dead latents, and `.training` the settings.

    Args:
        x: `[row, d]`, what `cache` returns, or a store. Whole prompts are held out.
        site: Which site of a cache or a store; for a tensor, the hook name to record.
        groups: A label for each prompt, or each row of a tensor, to hold out whole groups;
            or the name of one of a cache's labels.
        device: Where to train; by default a CUDA GPU or Apple's, if there is one.
        out: A folder for checkpoints and the result. The same call resumes it exactly.
        checkpoint_every: Steps between checkpoints, instead of two minutes.
        more: `lr`, `held_out`, `aux_weight` and `dead_after`; see `Training`.
    """
    asked = Training.of(k=k, expansion=expansion, batch_size=batch_size, steps=steps, **more)
    seed = as_seed(seed)
    if checkpoint_every is not None:
        checkpoint_every = as_whole(checkpoint_every, "checkpoint_every", 1)
        if out is None:
            raise CredmechError("checkpoint_every needs out=, a folder for the checkpoints.")
    rows = as_rows(x, site, groups)
    held_out = rows.held_out(asked.held_out)
    training = asked.fitted(rows.count(~held_out), rows.width)
    where = training_device(device)

    def train(run: SavedRun | None) -> "SAE":
        with jobs.plain_arithmetic(where):
            sample = rows.read(rows.sample(~held_out, jobs.FIRST_WEIGHTS_ROWS))
            counts = rows.count(~held_out), int(np.diff(rows.starts).max())
            n_seen = seen_in(rows, held_out)
            data = TrainingData(rows, held_out, n_seen, rows.spread(~held_out), sample, *counts)
            job = Job(data, training, seed, where, run)
            _take_steps(job, checkpoint_every)
            return job.export()

    def finish(run: SavedRun) -> None:
        if not has_sae(run.folder):
            jobs.save_in_run(train(run), run, run.folder)
        jobs.remove_checkpoints(run.folder)

    if out is None:
        return train(None)
    digest = files.json_digest([rows.fingerprint(), held_out.nonzero()[0]])
    with jobs.open_sae_run(out, rows, digest, training, seed) as run:
        run.once(lambda: finish(run))
    return jobs.load_from_run(run, run.folder)


def _take_steps(job: Job, every: int | None) -> None:
    """Those that are left."""
    rows, training, saved_at = job.data.rows, job.training, time.monotonic()
    batches = rows.batches(~job.data.held_out, training.batch_size, job.seed, skip=job.steps)
    with (
        contextlib.closing(prefetched(batches)) as ready,
        progress(rows.site or "training", training.steps, "steps", done=job.steps) as shown,
    ):
        while job.steps < training.steps:
            job.step(next(ready))
            is_late = time.monotonic() - saved_at > jobs.CHECKPOINT_SECONDS
            if job.steps % every == 0 if every else is_late:
                job.checkpoint()
                saved_at = time.monotonic()
            shown.advance(1)
