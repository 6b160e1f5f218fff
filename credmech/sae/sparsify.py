"""SAEs in the format of EleutherAI's sparsify, whose folder is named for the module it reads."""

import re
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from credmech.errors import CredmechError
from credmech.sae.coder import DECODER_BLOCK, SAE, Coder
from credmech.store import files

CONFIG_NAME, WEIGHTS_NAME = "cfg.json", "sae.safetensors"
_FIELD = "credmech"
_METADATA = ["hook_name", "prepend_bos", "context_size", "model_name"]
_METADATA += ["credmech_origin", "credmech_module", "credmech_at"]
_METADATA += ["seqpos_slice", "exclude_special_tokens"]
_BLOCK = re.compile(DECODER_BLOCK + r"(?:\.(mlp|attn|self_attn|attention))?")
_KINDS = {None: "resid_post", "mlp": "mlp_out"}


def read(folder: Path, device: str) -> SAE:
    """Load a sparsify SAE as a SAELens `TopKSAE`.

    SAELens's own converter rounds to bfloat16, assumes a BOS, and accepts only some folder names.
    """
    from sae_lens import TopKSAE, TopKSAEConfig
    from sae_lens.saes.sae import SAEMetadata

    folder = folder.absolute()
    config = files.read_json(folder / CONFIG_NAME)
    run_path = folder.parent / "config.json"
    run = files.read_json(run_path) if run_path.is_file() else {}
    if config.get("transcode") or config.get("skip_connection") or run.get("transcode"):
        raise CredmechError(f"{folder} holds a transcoder, which maps one site to another.")
    if (activation := config.get("activation", "topk")) != "topk":
        raise CredmechError(f"{folder} holds a {activation} SAE, which SAELens cannot represent.")
    block = _BLOCK.fullmatch(folder.name)
    metadata = {
        "model_name": run.get("model"),
        "dataset_path": run.get("dataset"),
        "context_size": run.get("ctx_len"),
        "hook_name": _hook_name(folder.name) or folder.name,
        "prepend_bos": False,
        "credmech_module": block and block[2],
    }
    try:
        sae = TopKSAE(
            TopKSAEConfig(
                d_in=config["d_in"],
                d_sae=config.get("num_latents") or config["d_in"] * config["expansion_factor"],
                k=config["k"],
                device="meta",
                apply_b_dec_to_input=True,
                rescale_acts_by_decoder_norm=False,
                metadata=SAEMetadata(**metadata | config.get(_FIELD, {})),
            )
        )
        weights = load_file(folder / WEIGHTS_NAME)
        W_enc, b_enc = weights["encoder.weight"].T.contiguous(), weights["encoder.bias"]
        state = {"W_enc": W_enc, "b_enc": b_enc, "W_dec": weights["W_dec"]}
        sae.load_state_dict(state | {"b_dec": weights["b_dec"]}, assign=True)
    except (OSError, SafetensorError, ValueError, KeyError, RuntimeError) as error:
        raise CredmechError(f"Cannot read {folder} as an SAE of sparsify: {error!r}") from error
    return sae.to(device=device, dtype=torch.float32)


def write(sae: SAE, folder: Path) -> None:
    """Save a TopK SAE for sparsify. The config goes last, so an interruption leaves no SAE."""
    cfg = sae.cfg
    if cfg.architecture() != "topk" or cfg.normalize_activations != "none":
        raise CredmechError("sparsify has only TopK SAEs that take their input unscaled.")
    if (cfg.metadata.model_from_pretrained_kwargs or {}).get("center_writing_weights"):
        raise CredmechError("sparsify cannot hold an SAE trained with center_writing_weights.")
    if (folder / CONFIG_NAME).exists():
        raise CredmechError(f"{folder} holds an SAE, which is left as it is. Choose another.")
    site, folder_site = Coder(sae).site, _hook_name(folder.absolute().name)
    if site and folder_site and site != folder_site:
        raise CredmechError(f"In sparsify, {folder.name} is {folder_site}, not the SAE's {site}.")
    W_enc, W_dec, b_enc, b_dec = sae.W_enc.T, sae.W_dec, sae.b_enc, sae.b_dec
    if not cfg.apply_b_dec_to_input:
        b_enc = b_enc + W_enc @ b_dec
    if cfg.rescale_acts_by_decoder_norm:
        norms = W_dec.norm(dim=1, keepdim=True)
        W_enc, b_enc, W_dec = W_enc * norms, b_enc * norms[:, 0], W_dec / norms
    weights = {"encoder.weight": W_enc, "encoder.bias": b_enc, "W_dec": W_dec, "b_dec": b_dec}
    files.write_tensors(folder / WEIGHTS_NAME, weights)
    config = {"activation": "topk", "d_in": cfg.d_in, "num_latents": cfg.d_sae, "k": cfg.k}
    # sparsify ignores fields that it does not know.
    metadata = {key: cfg.metadata[key] for key in _METADATA if cfg.metadata.get(key) is not None}
    files.write_json(folder / CONFIG_NAME, config | {"normalize_decoder": False, _FIELD: metadata})


def _hook_name(module: str) -> str | None:
    """The hook name of a module's output, or None if the module's name is not recognised."""
    if module in ("embed_tokens", "embed_in", "wte"):
        return "hook_embed"
    if block := _BLOCK.fullmatch(module):
        return f"blocks.{block[1]}.hook_{_KINDS.get(block[2], 'attn_out')}"
    return None
