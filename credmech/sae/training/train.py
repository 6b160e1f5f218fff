"""Train a TopK SAE on a tensor, a cache or a store."""

import contextlib

import numpy as np
import torch
from numpy.typing import ArrayLike

from credmech.activations.shuffling import prefetched, shuffled_batches
from credmech.arguments import as_seed, as_whole
from credmech.errors import CredmechError
from credmech.sae.coder import SAE
from credmech.sae.devices import training_device
from credmech.sae.rows import ActivationData, as_rows
from credmech.sae.saving import has_sae
from credmech.sae.training import job as jobs
from credmech.sae.training.job import SAEJob, TrainingData
from credmech.sae.training.overlap import seen_in
from credmech.sae.training.settings import Training
from credmech.store import files
from credmech.store.runs import SavedRun
from credmech.store.runs.progress import progress


def train_sae(
    x: ActivationData,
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
    lr: float | None = None,
    held_out: float = Training.held_out,
    aux_weight: float = Training.aux_weight,
    dead_after: int | None = None,
) -> SAE:
    """Train a TopK SAE, and return it as SAELens's `SAE` on the CPU, ready for raw activations.

    `sae.cfg.metadata.held_out` has the `Quality` on rows kept from training, `.dead` the share of
    dead latents, and `.training` the settings.

    Args:
        x: `[row, d]`, what `cache` returns, or a store. Whole prompts are held out.
        site: Which site of a cache or a store; for a tensor, the hook name to record.
        k: The number of active latents per token.
        expansion: Latents per input dimension.
        batch_size: By default from 256 for few rows to 4,096 for many millions.
        steps: By default two passes over the rows, and at least 300.
        groups: A label for each prompt, or each row of a tensor, to hold out whole groups;
            or the name of one of a cache's labels.
        device: Where to train; by default a CUDA GPU or Apple's, if there is one.
        out: A folder for checkpoints and the result. The same call resumes it exactly.
        checkpoint_every: Steps between checkpoints, instead of two minutes.
        lr: The decoder's peak learning rate; by default lower for wider inputs and longer runs.
        held_out: The share of prompts to keep from training and measure on, up to 100,000 rows.
        aux_weight: The weight of the AuxK loss, which revives dead latents; 0 turns it off.
        dead_after: Rows without firing that make a latent dead; by default a tenth of the run.
    """
    training = Training.of(
        k=k, expansion=expansion, batch_size=batch_size, steps=steps, lr=lr, held_out=held_out,
        aux_weight=aux_weight, dead_after=dead_after,
    )  # fmt: skip
    seed = as_seed(seed)
    if checkpoint_every is not None:
        checkpoint_every = as_whole(checkpoint_every, "checkpoint_every", 1)
        if out is None:
            raise CredmechError("checkpoint_every needs out=, a folder for the checkpoints.")
    rows = as_rows(x, site, groups)
    is_held_out = rows.held_out(training.held_out)
    n_rows = rows.count(~is_held_out)
    training, device = training.fitted(n_rows, rows.width), training_device(device)

    def train(run: SavedRun | None) -> SAE:
        with jobs.default_torch_modes(device):
            data = TrainingData(
                rows, is_held_out, seen_in(rows, is_held_out), rows.spread(~is_held_out),
                sample=rows.read(rows.sample(~is_held_out, jobs.INIT_ROWS)),
                n_rows=n_rows, longest=int(np.diff(rows.starts).max()),
            )  # fmt: skip
            job = SAEJob(data, training, seed, device, run)
            _train_to_the_end(job, checkpoint_every)
            return job.export()

    def finish(run: SavedRun) -> None:
        if not has_sae(run.folder):
            jobs.save_in_run(train(run), run, run.folder)
        jobs.remove_checkpoints(run.folder)

    if out is None:
        return train(None)
    digest = files.json_digest([rows.fingerprint(), is_held_out.nonzero()[0]])
    with jobs.open_sae_run(out, rows, digest, training, seed) as run:
        run.once(lambda: finish(run))
    return jobs.load_from_run(run, run.folder)


def _train_to_the_end(job: SAEJob, checkpoint_every: int | None) -> None:
    rows, training = job.data.rows, job.training
    batches = shuffled_batches(
        rows.read_stored, rows.starts, ~job.data.held_out, training.batch_size,
        seed=job.seed, epochs=None, skip=job.steps,
    )  # fmt: skip
    with (
        contextlib.closing(prefetched(batches)) as ready,
        progress(rows.site or "training", training.steps, "steps", done=job.steps) as bar,
    ):
        while job.steps < training.steps:
            job.step(next(ready))
            job.checkpoint_if_due(checkpoint_every)
            bar.advance(1)
