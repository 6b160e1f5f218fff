"""Train a TopK SAE on a tensor, a cache or a store."""

import contextlib
import dataclasses
import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from numpy.typing import ArrayLike
from torch.nn.functional import embedding_bag, normalize

from credmech.errors import CredmechError
from credmech.sae.coder import Coder
from credmech.sae.devices import training_device
from credmech.sae.gradients import Weights
from credmech.sae.quality import quality_on
from credmech.sae.rows import Data, Mask, Rows, Spread, as_rows
from credmech.sae.saving import (
    CONFIG_NAME,
    FORMAT_VERSION,
    WEIGHTS_NAME,
    has_sae,
    read_sae,
    write_sae,
)
from credmech.sae.settings import Training
from credmech.sae.trainer import Trainer
from credmech.store import files, processes
from credmech.store.progress import progress
from credmech.store.runs import SavedRun, open_run
from credmech.store.seals import Seal

if TYPE_CHECKING:
    from sae_lens import SAE

# Of the method: a run cannot go on under another. The files have `FORMAT_VERSION`.
TRAINING_VERSION = 1
CHECKPOINT_SECONDS = 120
_STATE_NAME = "trainer.safetensors"
_CHECKPOINTS = "checkpoint-" + "[0-9]" * 9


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
    if seed < 0:
        raise CredmechError(f"seed must be 0 or more, not {seed}.")
    if checkpoint_every is not None and (out is None or checkpoint_every < 1):
        raise CredmechError("checkpoint_every takes a number of steps from 1 up, and needs out=.")
    rows = as_rows(x, site, groups)
    held_out = rows.held_out(asked.held_out)
    training = asked.fitted(rows.count(~held_out), rows.width)
    where = training_device(device)

    def train(run: SavedRun | None) -> "SAE":
        # The caller's modes would change the arithmetic, or forbid the one autograd call.
        with torch.inference_mode(False), torch.autocast(where.type, enabled=False):
            job = _Job(rows, held_out, rows.spread(~held_out), training, int(seed))
            trainer = job.start(where, run)
            job.run(trainer, run, checkpoint_every)
            return job.export(trainer)

    def finish(run: SavedRun) -> None:
        if not has_sae(run.folder):
            save_in_run(train(run), run, run.folder)
        _remove_checkpoints(run.folder)

    if out is None:
        return train(None)
    settings = {
        "sae_version": TRAINING_VERSION,
        "model": rows.origin and rows.origin.name,
        "site": rows.site,
        "data": files.json_digest([rows.fingerprint(), held_out.nonzero()[0]]),
        "seed": seed,
        **dataclasses.asdict(training),
    }
    with open_run(out, "train_sae", settings) as run:
        run.once(lambda: finish(run))
    return load_from_run(run, run.folder)


def save_in_run(sae: "SAE", run: SavedRun, folder: Path) -> None:
    """Save an SAE in `folder`, and tie it to that place in the run."""
    write_sae(sae, folder, _place(run, folder))


def load_from_run(run: SavedRun, folder: Path) -> "SAE":
    """Load what `save_in_run` saved there, and no other SAE."""
    return read_sae(folder, _place(run, folder), sealed=run.manifest.begun_in_version > 1)


@dataclass(frozen=True)
class _Job:
    """A run's fixed parts. The trainer sees rows centred, and scaled to unit variance."""

    rows: Rows
    held_out: Mask
    spread: Spread
    training: Training
    seed: int

    @property
    def scale(self) -> float:
        return math.sqrt(self.rows.width) / self.spread.radius

    def start(self, device: torch.device, run: SavedRun | None) -> Trainer:
        """A trainer at step 0, or at the run's newest checkpoint."""
        saved = sorted(filter(has_sae, run.folder.glob(_CHECKPOINTS))) if run else []
        if run and saved:
            sae = load_from_run(run, saved[-1]).requires_grad_(False)
            weights = Weights(sae.W_enc.T, sae.W_dec, sae.b_enc, sae.b_dec)
        else:
            weights = self._first_weights()
        trainer = Trainer(
            Weights(*(w.to(device, copy=True).contiguous() for w in weights)),
            k=self.training.k,
            dead_after=self.training.dead_after,
            aux_weight=self.training.aux_weight,
        )
        if run and saved:
            state = _state_seal(run, saved[-1]).read_tensors()
            for name, tensor in trainer.state().items():
                tensor.copy_(state[name])
            trainer.steps = sae.cfg.metadata.step
        return trainer

    def run(self, trainer: Trainer, run: SavedRun | None, every: int | None) -> None:
        """Take the steps that are left."""
        training, first, saved_at = self.training, trainer.steps, time.monotonic()
        mean = self.spread.mean.to(trainer.idle.device)
        batches = self.rows.batches(~self.held_out, training.batch_size, self.seed, skip=first)
        label = self.rows.site or "training"
        with progress(label, training.steps, "steps", done=first) as shown:
            for step in range(first, training.steps):
                centred = next(batches).to(mean.device) - mean
                # Outliers are learnt too, since the model needs them, but do not swamp the loss.
                row_weights = (self.spread.limit / centred.norm(dim=1)).clamp(max=1).square()
                loss = trainer.step(centred.mul_(self.scale), row_weights, training.rate(step))
                if not loss.isfinite():
                    raise CredmechError(
                        f"The loss is {float(loss)} at step {step}. Try a lower lr."
                    )
                late = time.monotonic() - saved_at > CHECKPOINT_SECONDS
                due = trainer.steps % every == 0 if every else late
                if run is not None and due and trainer.steps < training.steps:
                    checkpoint = run.folder / f"checkpoint-{trainer.steps:09d}"
                    _state_seal(run, checkpoint).write_tensors(trainer.state())
                    save_in_run(self.export(trainer), run, checkpoint)
                    _remove_checkpoints(run.folder, keep=checkpoint)
                    saved_at = time.monotonic()
                    processes.stop_if_another_failed()
                shown.advance(1)

    def export(self, trainer: Trainer) -> "SAE":
        """The SAE for raw activations. Centring and scaling fold into the two biases alone."""
        from sae_lens import TopKSAE, TopKSAEConfig
        from sae_lens.saes.sae import SAEMetadata

        W_enc, W_dec, b_enc, b_dec = trainer.weights
        origin = self.rows.origin
        metadata = SAEMetadata(
            model_name=origin and origin.name,
            hook_name=self.rows.site,
            credmech_version=FORMAT_VERSION,
            credmech_origin=origin and origin.to_dict(),
            training={**dataclasses.asdict(self.training), "seed": self.seed},
            training_rows=self.rows.count(~self.held_out),
            step=trainer.steps,
            dead=int((trainer.idle >= trainer.dead_after).sum()) / len(W_dec),
        )
        config = TopKSAEConfig(
            d_in=W_dec.shape[1],
            d_sae=len(W_dec),
            k=trainer.k,
            device="meta",
            apply_b_dec_to_input=True,
            rescale_acts_by_decoder_norm=False,
            reshape_activations="hook_z" if str(self.rows.site).endswith("hook_z") else "none",
            metadata=metadata,
        )
        sae = TopKSAE(config)
        state = {
            "W_enc": W_enc.T.contiguous(),
            "W_dec": W_dec.clone(),
            "b_enc": b_enc / self.scale,
            "b_dec": b_dec / self.scale + self.spread.mean.to(b_dec.device),
        }
        sae.load_state_dict(state, assign=True)
        if self.held_out.any():
            quality = quality_on(Coder(sae.to(b_dec.device)), self.rows, self.held_out, self.spread)
            found = dataclasses.asdict(quality).items()
            metadata.held_out = {name: None if math.isnan(v) else v for name, v in found}
        return sae.to("cpu")

    def _first_weights(self) -> Weights:
        """Random decoder rows, and the same as the encoder, scaled to reconstruct best."""
        d_in, d_sae = self.rows.width, self.rows.width * self.training.expansion
        generator = torch.Generator().manual_seed(self.seed)
        W_dec = normalize(torch.randn(d_sae, d_in, generator=generator, dtype=torch.float32))
        sample = normalize(self.rows.sample(~self.held_out, 256) - self.spread.mean)
        values, indices = (sample @ W_dec.T).topk(self.training.k)
        guess = embedding_bag(indices, W_dec, mode="sum", per_sample_weights=values.relu())
        gain = (guess * sample).sum() / guess.square().sum().clamp(min=1e-12)
        return Weights(W_dec * gain, W_dec, W_dec.new_zeros(d_sae), W_dec.new_zeros(d_in))


def _place(run: SavedRun, path: Path) -> str:
    return files.json_digest([run.manifest.id, path.relative_to(run.folder).parts])


def _state_seal(run: SavedRun, checkpoint: Path) -> Seal:
    path, advice = checkpoint / _STATE_NAME, "Delete its folder, and training begins again."
    return Seal(path, _place(run, path), run.manifest.begun_in_version > 1, advice)


def _remove_checkpoints(folder: Path, keep: Path | None = None) -> None:
    """Only our own files go: a checkpoint's folder stays if the user has put anything in it."""
    for checkpoint in list(folder.glob(_CHECKPOINTS)):
        if checkpoint != keep and checkpoint.is_dir():
            for name in (CONFIG_NAME, WEIGHTS_NAME, _STATE_NAME):
                (checkpoint / name).unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                checkpoint.rmdir()
