"""One SAE in training: its first weights, its steps, its checkpoints and its result."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from credmech.errors import CredmechError
from credmech.sae.coder import BriefOrigin, Coder
from credmech.sae.quality import quality_on
from credmech.sae.rows import Mask, Rows, Spread
from credmech.sae.saving import (
    CONFIG_NAME,
    FORMAT_VERSION,
    WEIGHTS_NAME,
    has_sae,
    read_sae,
    write_sae,
)
from credmech.sae.tokens import RowFilter
from credmech.sae.training.gradients import Weights
from credmech.sae.training.settings import Training
from credmech.sae.training.trainer import Trainer
from credmech.store import files, processes
from credmech.store.runs import Run, SavedRun, open_run
from credmech.store.seals import Seal

if TYPE_CHECKING:
    from sae_lens import SAE

# Of the method: a run cannot go on under another. The files have `FORMAT_VERSION`.
TRAINING_VERSION = 1
CHECKPOINT_SECONDS = 120
FIRST_WEIGHTS_ROWS = 256
_STATE_NAME = "trainer.safetensors"
_CHECKPOINTS = "checkpoint-" + "[0-9]" * 9
# SAELens's default, for rows whose prompts' lengths are not known.
_CONTEXT_SIZE = 128


@dataclass(frozen=True)
class TrainingData:
    """What a job knows of its data beside the batches.

    The `held_out` prompts of `rows` are measured on, each without its first `n_seen` rows, which
    a training prompt has too. The rest describes the training rows.
    """

    rows: Rows
    held_out: Mask
    n_seen: Int[np.ndarray, " held_out"]
    spread: Spread
    sample: Float[Tensor, "n d"]
    n_rows: int
    longest: int


class Job:
    """It begins at step 0, or at the newest checkpoint of its `run`.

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
        self.scale = math.sqrt(data.rows.width) / data.spread.radius
        self.mean = data.spread.mean.to(device)
        saved = sorted(filter(has_sae, run.folder.glob(_CHECKPOINTS))) if run else []
        if run and saved:
            sae = load_from_run(run, saved[-1]).requires_grad_(False)
            weights = Weights(sae.W_enc.T, sae.W_dec, sae.b_enc, sae.b_dec)
        else:
            weights = self._first_weights()
        self.trainer = Trainer(
            Weights(*(w.to(device, copy=True).contiguous() for w in weights)),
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
        """How many it has taken."""
        return self.trainer.steps

    def step(self, batch: Float[Tensor, "batch d"]) -> None:
        """Train on raw rows. Those in 16 bits stay so until they are on the device."""
        centred = batch.to(self.mean.device) - self.mean
        # Outliers are learnt too, since the model needs them, but do not swamp the loss.
        row_weights = (self.data.spread.limit / centred.norm(dim=1)).clamp(max=1).square()
        rate = self.training.rate(self.steps)
        loss = self.trainer.step(centred.mul_(self.scale), row_weights, rate)
        if not loss.isfinite():
            raise CredmechError(
                f"The loss is {float(loss)} at step {self.steps - 1}. Try a lower lr."
            )

    def checkpoint(self, measured: bool = True) -> None:
        """Save the present state in the run, in place of any earlier one."""
        if self.run is not None and self.steps < self.training.steps:
            folder = self.run.folder / f"checkpoint-{self.steps:09d}"
            _state_seal(self.run, folder).write_tensors(self.trainer.state())
            save_in_run(self.export(measured), self.run, folder)
            remove_checkpoints(self.run.folder, keep=folder)
            processes.stop_if_another_failed()

    def export(self, measured: bool = True) -> "SAE":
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
        if measured and data.held_out.any():
            coder, wanted = Coder(sae.to(b_dec.device)), RowFilter(metadata, rows, None)
            quality = quality_on(coder, rows, wanted, data.held_out, data.spread, data.n_seen)
            found = dataclasses.asdict(quality).items()
            metadata.held_out = {name: None if math.isnan(v) else v for name, v in found}
        return sae.to("cpu")

    def _first_weights(self) -> Weights:
        """Random decoder rows, and the same as the encoder, scaled to reconstruct best."""
        d_in, d_sae = self.data.rows.width, self.data.rows.width * self.training.expansion
        generator = torch.Generator().manual_seed(self.seed)
        W_dec = normalize(torch.randn(d_sae, d_in, generator=generator, dtype=torch.float32))
        sample = normalize(self.data.sample - self.data.spread.mean)
        values, indices = (sample @ W_dec.T).topk(self.training.k)
        guess = embedding_bag(indices, W_dec, mode="sum", per_sample_weights=values.relu())
        gain = (guess * sample).sum() / guess.square().sum().clamp(min=1e-12)
        return Weights(W_dec * gain, W_dec, W_dec.new_zeros(d_sae), W_dec.new_zeros(d_in))


@contextlib.contextmanager
def plain_arithmetic(device: torch.device) -> Iterator[None]:
    """The caller's modes would change a job's arithmetic, or forbid its one autograd call."""
    with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
        yield


def open_sae_run(
    out: files.PathLike, rows: Rows, data: str, training: Training, seed: int
) -> contextlib.AbstractContextManager[Run]:
    """The folder of one SAE. `data` is a digest of what it is trained on."""
    settings = {
        "sae_version": TRAINING_VERSION,
        "model": rows.origin and rows.origin.name,
        "site": rows.site,
        "data": data,
        "seed": seed,
        **dataclasses.asdict(training),
    }
    return open_run(out, "train_sae", settings)


def save_in_run(sae: "SAE", run: SavedRun, folder: Path) -> None:
    """Save an SAE in `folder`, and tie it to that place in the run."""
    write_sae(sae, folder, _place(run, folder))


def load_from_run(run: SavedRun, folder: Path) -> "SAE":
    """Load what `save_in_run` saved there, and no other SAE."""
    return read_sae(folder, _place(run, folder), sealed=run.manifest.begun_in_version > 1)


def _place(run: SavedRun, path: Path) -> str:
    return files.json_digest([run.manifest.id, path.relative_to(run.folder).parts])


def _state_seal(run: SavedRun, checkpoint: Path) -> Seal:
    path, advice = checkpoint / _STATE_NAME, "Delete its folder, and training begins again."
    return Seal(path, _place(run, path), run.manifest.begun_in_version > 1, advice)


def remove_checkpoints(folder: Path, keep: Path | None = None) -> None:
    """Only our own files go: a checkpoint's folder stays if the user has put anything in it."""
    for checkpoint in list(folder.glob(_CHECKPOINTS)):
        if checkpoint != keep and checkpoint.is_dir():
            for name in (CONFIG_NAME, WEIGHTS_NAME, _STATE_NAME):
                (checkpoint / name).unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                checkpoint.rmdir()
