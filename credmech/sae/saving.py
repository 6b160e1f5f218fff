"""Save and load SAEs in SAELens's format, through its own API.

`cfg.json` gets two more fields, with checksums of the weights and of itself. SAELens ignores them
and does not write them back, so an SAE that it saves again loads like any of its own.
"""

import json
import shutil
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError

from credmech.errors import CredmechError
from credmech.sae import sparsify
from credmech.sae.coder import SAE, BriefOrigin
from credmech.sae.devices import usable_device
from credmech.store import files, seals

FORMAT_VERSION = 2
CONFIG_NAME, WEIGHTS_NAME = "cfg.json", "sae_weights.safetensors"
_FIELD = "credmech"
_ADVICE = "Restore it from a copy, or delete the SAE's folder to train it again."


def save_sae(
    sae: SAE, folder: files.PathLike, format: Literal["sae_lens", "sparsify"] = "sae_lens"
) -> None:
    """Save for `load_sae` or `sae_lens.SAE.load_from_disk`. It never leaves half an SAE.

    It replaces an SAE that credmech saved in `folder`, and no other. `format="sparsify"` writes a
    TopK SAE for EleutherAI's `Sae.load_from_disk` instead, into a folder that holds no SAE.
    """
    if format == "sparsify":
        sparsify.write(sae, Path(folder))
    elif format == "sae_lens":
        write_sae(sae, Path(folder), None)
    else:
        raise CredmechError(f'format is "sae_lens" or "sparsify", not {format!r}.')


def load_sae(folder: files.PathLike, device: str = "cpu") -> SAE:
    """Load an SAE that credmech, SAELens or EleutherAI's sparsify saved."""
    usable_device(device)
    folder = Path(folder)
    if (folder / sparsify.WEIGHTS_NAME).is_file() and not (folder / WEIGHTS_NAME).is_file():
        return _with_brief_origin(sparsify.read(folder, device))
    return read_sae(folder, None, device=device)


def has_sae(folder: files.PathLike) -> bool:
    """Whether `folder` holds a finished SAE."""
    return (Path(folder) / CONFIG_NAME).is_file()


def write_sae(sae: SAE, folder: Path, place: str | None) -> None:
    """Save in SAELens's format. `place` is a digest that ties the SAE to a folder of a run."""
    if has_sae(folder) and not _written_by_credmech(folder / CONFIG_NAME):
        raise CredmechError(
            f"{folder / CONFIG_NAME} was not written by credmech, and is left as it is. Choose "
            "another folder, or delete it."
        )
    try:
        with files.scratch_folder(folder) as drafts:
            sae.save_model(drafts)
            # safetensors makes a file that only its owner can read.
            shutil.copymode(drafts / CONFIG_NAME, drafts / WEIGHTS_NAME)
            weights = seals.file_checksum(drafts / WEIGHTS_NAME)
            record = {"format_version": FORMAT_VERSION, "weights": weights, "place": place}
            config = files.read_json(drafts / CONFIG_NAME) | {_FIELD: record}
            # The config marks a finished SAE, so it is removed first and written last.
            (folder / CONFIG_NAME).unlink(missing_ok=True)
            files.move(drafts / WEIGHTS_NAME, folder / WEIGHTS_NAME)
            _config_seal(folder).write_json(config)
    except (OSError, SafetensorError) as error:
        raise CredmechError(
            f"Cannot save the SAE in {folder}: {error}. Finished work is kept; if the disk is "
            "full, free some space and run again."
        ) from error


def read_sae(folder: Path, place: str | None, *, device: str = "cpu", sealed: bool = False) -> SAE:
    """Load what `write_sae` saved for `place`. With `sealed`, it must have checksums."""
    if not has_sae(folder):
        subfolders = sorted(path.parent.name for path in folder.glob(f"*/{CONFIG_NAME}"))
        hint = f" Give a folder within it, such as {subfolders[0]}." if subfolders else ""
        raise CredmechError(f"{folder} holds no finished SAE: it has no {CONFIG_NAME}.{hint}")
    record = _credmech_record(folder)
    if (record and place not in (None, record["place"])) or (sealed and not record):
        raise CredmechError(
            f"{folder / CONFIG_NAME} and its {WEIGHTS_NAME} do not belong here: they were saved "
            f"for other work. {_ADVICE}"
        )
    weights = folder / WEIGHTS_NAME
    if record and not (weights.is_file() and seals.file_checksum(weights) == record["weights"]):
        raise CredmechError(
            f"{weights} is missing or damaged, or is not the one that its {CONFIG_NAME} was saved "
            f"with. {_ADVICE}"
        )
    import sae_lens

    try:
        return _with_brief_origin(sae_lens.SAE.load_from_disk(folder, device=device))
    except (OSError, SafetensorError, ValueError, KeyError, RuntimeError) as error:
        raise CredmechError(
            f"{weights} or its {CONFIG_NAME} is damaged, or not in SAELens's format ({error!r}). "
            f"{_ADVICE}"
        ) from error


def _with_brief_origin(sae: SAE) -> SAE:
    if origin := sae.cfg.metadata.credmech_origin:
        sae.cfg.metadata.credmech_origin = BriefOrigin(origin)
    return sae


def _config_seal(folder: Path) -> seals.Seal:
    return seals.Seal(folder / CONFIG_NAME, "an SAE's config", required=False, advice=_ADVICE)


def _credmech_record(folder: Path) -> dict[str, Any] | None:
    """The field that credmech added to the config, verified. Version 1 added none."""
    seal = _config_seal(folder)
    if not isinstance(config := files.read_json(seal.path), dict):
        raise seal.damaged("it does not describe an SAE")
    record = config.get(_FIELD)
    if isinstance(record, dict) and record.get("format_version", 0) > FORMAT_VERSION:
        raise CredmechError(
            f"{seal.path} has format version {record['format_version']}. Upgrade credmech."
        )
    seal.required = record is not None
    seal.read_json()
    return record


def _written_by_credmech(path: Path) -> bool:
    try:
        config = json.loads(path.read_bytes())
        return _FIELD in config or config["metadata"]["credmech_version"] == 1
    except (ValueError, KeyError, TypeError):
        return False
