"""Write an ordinary transformers checkpoint that has edits in its weights."""

from collections.abc import Iterable
from contextlib import ExitStack, suppress
from os import PathLike
from pathlib import Path

import torch
from torch import nn

from credmech.edits import Edit
from credmech.engine.placing import as_edits
from credmech.errors import CredmechError
from credmech.exporting.affine import affine_maps
from credmech.exporting.folding import EditedWeights, plan_folds
from credmech.exporting.verify import verify
from credmech.model.adapters import adapter_state
from credmech.model.core import Model
from credmech.model.hooks.torch_hooks import evaluating
from credmech.store import files
from credmech.store.outputs import is_as_written, writing_outputs, written_outputs

_SHARD_SIZE = "5GB"


def save_model(model: Model, edits: Edit | Iterable[Edit], folder: str | PathLike[str]) -> Path:
    """Write a checkpoint with the edits in its weights, for plain transformers or vLLM.

    Weights can hold `ablate(d, everywhere=True)`, affine edits of heads, neurons and a branch's
    output, and steering where the architecture has a bias for it, each at all positions. Any other
    edit is refused: keep it with `save_edits`. The checkpoint is loaded again, on the CPU, and is
    kept only if it agrees with the edits at run time. `model` stays as it is.

    `folder` must be new, empty, or one that `save_model` wrote. It is returned.
    """
    edits, folder = as_edits(edits), _as_own_folder(folder)
    with (
        model.anatomy.locked(),
        evaluating(model.hf),
        torch.inference_mode(False),
        torch.no_grad(),
        ExitStack() as stack,
    ):
        _require_plain(model)
        maps = affine_maps(model, edits)
        folds = plan_folds(model, maps)
        weights = EditedWeights(model.hf)
        for fold in folds:
            weights.fold(fold)
        if not folder.exists():
            stack.callback(_remove_if_empty, folder)
        with writing_outputs(folder, obsolete=written_outputs(folder)) as draft:
            with files.explain_write_errors(folder):
                weights.as_model().save_pretrained(draft, max_shard_size=_SHARD_SIZE)
                model.processor.save_pretrained(draft)
            verify(model, maps, folds, weights.state, draft)
    return folder


def _as_own_folder(given: str | PathLike[str]) -> Path:
    if not isinstance(given, str | PathLike):
        raise CredmechError(f"folder is a path, not {given!r:.80}.")
    folder = Path(given).expanduser()
    is_empty = folder.is_dir() and all(map(files.is_scratch, folder.iterdir()))
    if folder.exists() and not is_empty and "config.json" not in written_outputs(folder):
        raise CredmechError(
            f"{folder} was not written by save_model, and is left as it is. Name a new or an "
            "empty folder."
        )
    # transformers would load these in place of the new weights, or on top of them.
    rivals = [*folder.glob("model*.safetensors*"), *folder.glob("adapter_config.json")]
    for name in dict.fromkeys([*(path.name for path in rivals), *written_outputs(folder)]):
        if (folder / name).exists() and not is_as_written(folder, name):
            raise CredmechError(
                f"{folder / name} was not written by save_model, or was changed since, and is left "
                "as it is. Name a new folder."
            )
    return folder


def _require_plain(model: Model) -> None:
    """Raise unless the model is all in its weights, and those are whole, plain tensors."""
    hf, anatomy = model.hf, model.anatomy
    if anatomy.is_bridge:
        problem = "is a TransformerBridge. Load it with cm.load"
    elif anatomy.core is not hf or adapter_state(hf):
        problem = (
            "has a PEFT adapter. Merge that first, as in "
            "cm.wrap(model.hf.merge_and_unload(), model.processor)"
        )
    elif anatomy.shards:
        problem = "is sharded over processes. Load it in one"
    elif any(weight.is_meta for weight in hf.parameters()):
        problem = 'has offloaded weights. Load it whole, with device="cpu" if need be'
    elif getattr(hf.config, "quantization_config", None) or not all(
        type(weight) is nn.Parameter and weight.is_floating_point() and weight.itemsize > 1
        for weight in hf.parameters()
    ):
        problem = "is quantised. Load it in 16 or 32 bits, and quantise the saved checkpoint"
    elif opaque := model.opaque():
        problem = f"runs code that no checkpoint holds: {opaque[0]}. Remove that"
    else:
        return
    raise CredmechError(f"save_model cannot write {model.name}, which {problem}.")


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
