"""One SAE in training: its initialisation, steps, checkpoints and export."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from credmech.errors import CredmechError
from credmech.sae.coder import SAE, BriefOrigin, Coder
from credmech.sae.quality import measure_quality
from credmech.sae.rows import PromptMask, SiteRows, Spread
from credmech.sae.saving import (
    CONFIG_NAME,
    FORMAT_VERSION,
    WEIGHTS_NAME,
    has_sae,
    read_sae,
    write_sae,
)
from credmech.sae.tokens import RowFilter
from credmech.sae.training.gradients import SAEWeights
from credmech.sae.training.settings import Training
from credmech.sae.training.trainer import Trainer
from credmech.store import files, processes
from credmech.store.runs import Run, SavedRun, open_run
from credmech.store.seals import Seal

# The version of the training method. A run cannot be resumed under another.
TRAINING_VERSION = 1
CHECKPOINT_SECONDS = 120
INIT_ROWS = 256
_STATE_NAME = "trainer.safetensors"
_CHECKPOINT_GLOB = "checkpoint-" + "[0-9]" * 9
# SAELens's default, for rows whose prompts' lengths are not known.
_CONTEXT_SIZE = 128


@dataclass(frozen=True)
class TrainingData:
    """What training needs of its data beside the batches.

    Quality is measured on the `held_out` prompts of `rows`, except the first `n_seen` rows of each,
    which a training prompt shares. The other fields describe the training rows.
    """

    rows: SiteRows
    held_out: PromptMask
    n_seen: Int[np.ndarray, " held_out"]
    spread: Spread
    sample: Float[Tensor, "n d"]
    n_rows: int
    longest: int


class SAEJob:
    """Trains one SAE from step 0, or from the newest checkpoint of its `run`.

    The trainer sees rows centred, and scaled to unit variance.
    """

    def __init__(
        self,
        data: TrainingData,
        training: Training,
        seed: int,
        device: torch.device,
        run: SavedRun | None,
    ) -> None:
        self.data, self.training, self.seed, self.run = data, training, seed, run
        self._saved_at = time.monotonic()
        self.scale = math.sqrt(data.rows.width) / data.spread.radius
        self.mean = data.spread.mean.to(device)
        saved = sorted(filter(has_sae, run.folder.glob(_CHECKPOINT_GLOB))) if run else []
        if run and saved:
            sae = load_from_run(run, saved[-1]).requires_grad_(False)
            weights = SAEWeights(sae.W_enc.T, sae.W_dec, sae.b_enc, sae.b_dec)
        else:
            weights = self._first_weights()
        self.trainer = Trainer(
            SAEWeights(*(w.to(device, copy=True).contiguous() for w in weights)),
            k=training.k,
            dead_after=training.dead_after,
            aux_weight=training.aux_weight,
        )
        if run and saved:
            state = _state_seal(run, saved[-1]).read_tensors()
            for name, tensor in self.trainer.state().items():
                tensor.copy_(state[name])
            self.trainer.steps = sae.cfg.metadata.step

    @property
    def steps(self) -> int:
        """The number of steps taken so far."""
        return self.trainer.steps

    def step(self, batch: Float[Tensor, "batch d"]) -> None:
        """Train on raw rows. Those in 16 bits stay so until they are on the device."""
        centred = batch.to(self.mean.device) - self.mean
        # Outliers are learnt too, since the model needs them, but do not swamp the loss.
        row_weights = (self.data.spread.limit / centred.norm(dim=1)).clamp(max=1).square()
        rate = self.training.learning_rate(self.steps)
        loss = self.trainer.step(centred.mul_(self.scale), row_weights, rate)
        if not loss.isfinite():
            raise CredmechError(
                f"The loss is {float(loss)} at step {self.steps - 1}. Try a lower lr."
            )

    def checkpoint_if_due(self, every: int | None, with_quality: bool = True) -> None:
        """Replace the run's checkpoint after `every` steps, or by default after two minutes."""
        is_late = time.monotonic() - self._saved_at > CHECKPOINT_SECONDS
        is_due = (self.steps % every == 0 if every else is_late) and processes.is_writer()
        if is_due and self.run is not None and self.steps < self.training.steps:
            folder = self.run.folder / f"checkpoint-{self.steps:09d}"
            _state_seal(self.run, folder).write_tensors(self.trainer.state())
            save_in_run(self.export(with_quality), self.run, folder)
            remove_checkpoints(self.run.folder, keep=folder)
            processes.stop_if_another_failed()
            self._saved_at = time.monotonic()

    def export(self, with_quality: bool = True) -> SAE:
        """The SAE for raw activations. Centring and scaling fold into the two biases alone."""
        from sae_lens import TopKSAE, TopKSAEConfig
        from sae_lens.saes.sae import SAEMetadata

        trainer, data, rows = self.trainer, self.data, self.data.rows
        W_enc, W_dec, b_enc, b_dec = trainer.weights
        metadata = SAEMetadata(
            model_name=rows.origin and rows.origin.name,
            hook_name=rows.site,
            prepend_bos=bool(rows.bos),
            context_size=data.longest if data.longest > 1 else _CONTEXT_SIZE,
            model_from_pretrained_kwargs={},
            credmech_version=FORMAT_VERSION,
            credmech_origin=rows.origin and BriefOrigin(rows.origin.to_dict()),
            credmech_at=rows.token_info["at"] if rows.token_info else None,
            training={**dataclasses.asdict(self.training), "seed": self.seed},
            training_rows=data.n_rows,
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
            reshape_activations="hook_z" if str(rows.site).endswith("hook_z") else "none",
            metadata=metadata,
        )
        sae = TopKSAE(config)
        state = {
            "W_enc": W_enc.T.contiguous(),
            "W_dec": W_dec.clone(),
            "b_enc": b_enc / self.scale,
            "b_dec": b_dec / self.scale + self.mean,
        }
        sae.load_state_dict(state, assign=True)
        if with_quality and data.held_out.any():
            coder, tokens = Coder(sae.to(b_dec.device)), RowFilter(metadata, rows, None)
            quality = measure_quality(coder, rows, tokens, data.held_out, data.spread, data.n_seen)
            measures = dataclasses.asdict(quality).items()
            metadata.held_out = {name: None if math.isnan(v) else v for name, v in measures}
        return sae.to("cpu")

    def _first_weights(self) -> SAEWeights:
        """Random unit decoder rows, and a tied encoder scaled for the best reconstruction."""
        d_in, d_sae = self.data.rows.width, self.data.rows.width * self.training.expansion
        generator = torch.Generator().manual_seed(self.seed)
        W_dec = normalize(torch.randn(d_sae, d_in, generator=generator, dtype=torch.float32))
        sample = normalize(self.data.sample - self.data.spread.mean)
        values, indices = (sample @ W_dec.T).topk(self.training.k)
        guess = embedding_bag(indices, W_dec, mode="sum", per_sample_weights=values.relu())
        gain = (guess * sample).sum() / guess.square().sum().clamp(min=1e-12)
        return SAEWeights(W_dec * gain, W_dec, W_dec.new_zeros(d_sae), W_dec.new_zeros(d_in))


@contextlib.contextmanager
def default_torch_modes(device: torch.device) -> Iterator[None]:
    """Turn off the caller's autocast and inference mode, which would change or break training."""
    with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
        yield


def open_sae_run(
    out: files.PathLike, rows: SiteRows, data: str, training: Training, seed: int
) -> contextlib.AbstractContextManager[Run]:
    """Open the run folder of one SAE. `data` is a digest of what it is trained on."""
    settings = {
        "sae_version": TRAINING_VERSION,
        "model": rows.origin and rows.origin.name,
        "site": rows.site,
        "data": data,
        "seed": seed,
        **dataclasses.asdict(training),
    }
    return open_run(out, "train_sae", settings)


def save_in_run(sae: SAE, run: SavedRun, folder: Path) -> None:
    """Save an SAE in `folder`, and tie it to that place in the run."""
    write_sae(sae, folder, _place(run, folder))


def load_from_run(run: SavedRun, folder: Path) -> SAE:
    """Load what `save_in_run` saved there, and no other SAE."""
    return read_sae(folder, _place(run, folder), sealed=run.manifest.begun_in_version > 1)


def _place(run: SavedRun, path: Path) -> str:
    return files.json_digest([run.manifest.id, path.relative_to(run.folder).parts])


def _state_seal(run: SavedRun, checkpoint: Path) -> Seal:
    path, advice = checkpoint / _STATE_NAME, "Delete its folder, and training begins again."
    return Seal(path, _place(run, path), run.manifest.begun_in_version > 1, advice)


def remove_checkpoints(folder: Path, keep: Path | None = None) -> None:
    """Delete checkpoints' files. A folder stays if the user has put anything else in it."""
    for checkpoint in list(folder.glob(_CHECKPOINT_GLOB)):
        if checkpoint != keep and checkpoint.is_dir():
            for name in (CONFIG_NAME, WEIGHTS_NAME, _STATE_NAME):
                (checkpoint / name).unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                checkpoint.rmdir()
