"""SAEs in the format of EleutherAI's sparsify, whose folder is named for the module it reads."""

import re
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError

from credmech.errors import CredmechError
from credmech.sae.coder import DECODER_BLOCK, Coder
from credmech.store import files

if TYPE_CHECKING:
    from sae_lens import SAE

CONFIG_NAME, WEIGHTS_NAME = "cfg.json", "sae.safetensors"
_FIELD = "credmech"
_METADATA = ["hook_name", "prepend_bos", "context_size", "model_name"]
_METADATA += ["credmech_origin", "credmech_module"]
_RUN_CONFIG = "config.json"
_BLOCK = re.compile(DECODER_BLOCK + r"(?:\.(mlp|attn|self_attn|attention))?")
_KINDS = {None: "resid_post", "mlp": "mlp_out"}


def read(folder: Path, device: str) -> "SAE":
    """Through SAELens's converter, which by itself rounds to bfloat16 and claims a BOS."""
    from sae_lens import SAE
    from sae_lens.loading.pretrained_sae_loaders import sparsify_disk_loader

    folder = folder.absolute()
    config = files.read_json(folder / CONFIG_NAME)
    if config.get("transcode") or config.get("skip_connection"):
        raise CredmechError(f"{folder} holds a transcoder, which maps one site to another.")
    if (activation := config.get("activation", "topk")) != "topk":
        raise CredmechError(f"{folder} holds a {activation} SAE, which SAELens cannot represent.")
    # The converter takes only some names of folders.
    with tempfile.TemporaryDirectory() as name:
        stand_in = Path(name) / "layers.0"
        stand_in.symlink_to(folder, target_is_directory=True)
        if (folder.parent / _RUN_CONFIG).is_file():
            shutil.copy(folder.parent / _RUN_CONFIG, name)
        try:
            sae = SAE.load_from_disk(stand_in, device, "float32", sparsify_disk_loader)
        except (OSError, SafetensorError, ValueError, KeyError, RuntimeError) as error:
            raise CredmechError(f"Cannot read {folder} as an SAE of sparsify: {error!r}") from error
    if not (folder.parent / _RUN_CONFIG).is_file():  # The converter makes these up.
        for key in ("model_name", "dataset_path", "context_size"):
            sae.cfg.metadata[key] = None
    block = _BLOCK.fullmatch(folder.name)
    known = {"hook_name": _hook_name(folder.name) or folder.name, "prepend_bos": False}
    known |= {"credmech_module": block and block[2]} | config.get(_FIELD, {})
    for key, value in known.items():
        sae.cfg.metadata[key] = value
    return sae


def write(sae: "SAE", folder: Path) -> None:
    """Its config goes last, so that a kill leaves no SAE."""
    cfg = sae.cfg
    if cfg.architecture() != "topk" or cfg.normalize_activations != "none":
        raise CredmechError("sparsify has only TopK SAEs that take their input unscaled.")
    if (cfg.metadata.model_from_pretrained_kwargs or {}).get("center_writing_weights"):
        raise CredmechError("This SAE reads a stream that TransformerLens has centred.")
    if (folder / CONFIG_NAME).exists():
        raise CredmechError(f"{folder / CONFIG_NAME} is left as it is. Choose another folder.")
    site, named = Coder(sae).site, _hook_name(folder.absolute().name)
    if site and named and site != named:
        raise CredmechError(f"In sparsify, {folder.name} is {named}, and this SAE reads {site}.")
    W_enc, W_dec, b_enc, b_dec = sae.W_enc.T, sae.W_dec, sae.b_enc, sae.b_dec
    if not cfg.apply_b_dec_to_input:
        b_enc = b_enc + W_enc @ b_dec
    if cfg.rescale_acts_by_decoder_norm:
        norms = W_dec.norm(dim=1, keepdim=True)
        W_enc, b_enc, W_dec = W_enc * norms, b_enc * norms[:, 0], W_dec / norms
    weights = {"encoder.weight": W_enc, "encoder.bias": b_enc, "W_dec": W_dec, "b_dec": b_dec}
    files.write_tensors(folder / WEIGHTS_NAME, weights)
    config = {"activation": "topk", "d_in": cfg.d_in, "num_latents": cfg.d_sae, "k": cfg.k}
    # sparsify passes over a field that it does not know.
    own = {key: cfg.metadata.get(key) for key in _METADATA}
    own = {key: value for key, value in own.items() if value is not None}
    files.write_json(folder / CONFIG_NAME, config | {"normalize_decoder": False, _FIELD: own})


def _hook_name(module: str) -> str | None:
    """The site that a module's output is, if its name tells."""
    if module in ("embed_tokens", "embed_in", "wte"):
        return "hook_embed"
    if found := _BLOCK.fullmatch(module):
        return f"blocks.{found[1]}.hook_{_KINDS.get(found[2], 'attn_out')}"
    return None
