"""Load a model from a checkpoint, or wrap one that is already in memory."""

import copy
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers.utils.hub import cached_file, extract_commit_hash

from credmech.arguments import as_flag
from credmech.errors import CredmechError
from credmech.model import admission
from credmech.model.adapters import SavedAdapter, find_adapter
from credmech.model.core import Model
from credmech.model.devices import is_out_of_memory, unusable_gpu
from credmech.model.loading.bridge import BridgeAnatomy
from credmech.model.loading.placement import Placement, place
from credmech.model.loading.weight_sizes import WeightSizes
from credmech.model.sharding import is_sharded
from credmech.model.sites.anatomy import Anatomy
from credmech.model.sites.structure import Parts
from credmech.model.text.encoding import PromptEncoder
from credmech.model.vision.encoder import fewest_tokens
from credmech.store import processes

_HUB = ("revision", "token", "cache_dir", "local_files_only", "subfolder", "trust_remote_code")
# Where mistral-common is installed, transformers would take its tokenizer, which has no template.
_NO_MISTRAL = {"mistral_format": False}
_NOT_CONFIG = ("dtype", "torch_dtype", "quantization_config", "attn_implementation", "config")


@dataclass(frozen=True)
class _CheckpointFiles:
    """Where a model's weights and processor are, as arguments of `from_pretrained`."""

    weights: Mapping[str, Any]
    processor: Mapping[str, Any]
    adapter: SavedAdapter | None
    vision: bool
    revision: str | None

    @property
    def auto(self) -> Any:
        if self.vision:
            return transformers.AutoModelForImageTextToText
        return transformers.AutoModelForCausalLM


def load(
    name: str | os.PathLike[str],
    *,
    processor_kwargs: Mapping[str, Any] | None = None,
    template_kwargs: Mapping[str, Any] | None = None,
    parts: Parts | None = None,
    device: str | int | torch.device | None = None,
    load_in_4bit: bool = False,
    **kwargs: Any,
) -> Model:
    """Load a causal or image-text model from a hub id or a folder, or a PEFT adapter on its own.

    By default it goes to one CUDA GPU, or over all if it needs them; else to Apple's GPU or the
    CPU. It is in fp32, unless that would take over half of a CUDA GPU: then it keeps the
    checkpoint's dtype. Flash attention gets 16 bits. Under a launcher each process takes its share
    of the GPUs, unless `distributed_config={"tp_plan": "auto"}` shards one model over them all.
    Other keywords go to `from_pretrained`.

    Args:
        processor_kwargs: Processor settings, such as `{"do_image_splitting": False}`.
        template_kwargs: Variables for the chat template.
        parts: Names for the parts of a model whose structure is not found.
        device: One device for the whole model; `device_map=` splits it.
        load_in_4bit: Quantise to NF4 with bitsandbytes.
    """
    name, load_in_4bit = os.fspath(name), as_flag(load_in_4bit, "load_in_4bit")
    kwargs = {"trust_remote_code": False, "use_safetensors": True, **kwargs}
    hub = {key: kwargs[key] for key in _HUB if key in kwargs}
    if device is not None:
        if "device_map" in kwargs:
            raise CredmechError("Give device= or device_map=, not both.")
        kwargs["device_map"] = device if isinstance(device, int) else str(device)
    with _load_errors(name):
        files = _find_files(name, hub)
        auto_processor = transformers.AutoProcessor if files.vision else transformers.AutoTokenizer
        # A copy, since transformers writes the checkpoint's settings into a dict among them.
        settings = copy.deepcopy(dict(processor_kwargs or {}))
        processor = auto_processor.from_pretrained(**files.processor, **_NO_MISTRAL | settings)
        image_kwargs = _image_kwargs(processor, processor_kwargs or {})
        placement = place(name, _weight_sizes(files, kwargs), kwargs, load_in_4bit)
    with _device_errors(name, placement):
        with _load_errors(name):
            hf = _weights(files, placement.options)
            if files.adapter is not None:
                n_tokens = len(getattr(processor, "tokenizer", processor))
                hf = files.adapter.put_on(hf, n_tokens, kwargs["use_safetensors"])
        admission.require_usable(hf)
        encoder = PromptEncoder(processor, hf, image_kwargs, template_kwargs or {})
        anatomy = Anatomy(hf, processor, parts or Parts())
        admission.require_causal(anatomy, encoder)
    return Model(anatomy, encoder, _plain_name(name), files.revision)


def wrap(
    model: Any,
    processor: Any = None,
    *,
    template_kwargs: Mapping[str, Any] | None = None,
    parts: Parts | None = None,
) -> Model:
    """Use a model that you already hold, with its processor or tokenizer.

    A TransformerLens `TransformerBridge` brings its own tokenizer, and runs on the plain path.
    """
    is_bridge = hasattr(type(model), "original_model") and hasattr(type(model), "hook_dict")
    hf = model.original_model if is_bridge else model
    if processor is None and is_bridge:
        processor = getattr(model, "processor", None) or model.tokenizer
    if processor is None:
        raise CredmechError("wrap needs the model's processor or tokenizer too.")
    if not hasattr(hf, "config") or getattr(hf.config, "is_encoder_decoder", False):
        raise CredmechError(
            f"{type(hf).__name__} is not a causal or image-text transformers model."
        )
    candidates = (processor, getattr(processor, "tokenizer", None))
    if any(type(candidate).__name__ == "MistralCommonBackend" for candidate in candidates):
        raise CredmechError(
            "mistral-common's tokenizer has no chat template and no offsets. Load the tokenizer "
            "or processor with from_pretrained(..., mistral_format=False)."
        )
    if is_bridge and is_sharded(hf):
        raise CredmechError("A TransformerBridge cannot be sharded. Wrap the model without it.")
    admission.require_usable(model)
    encoder = PromptEncoder(processor, hf, {}, template_kwargs or {})
    if is_bridge:
        anatomy: Anatomy = BridgeAnatomy(model, processor)
    else:
        anatomy = Anatomy(hf, processor, parts or Parts())
    admission.require_causal(anatomy, encoder)
    return Model(anatomy, encoder, _plain_name(hf.config.name_or_path) or type(hf).__name__)


def sees_images(name: str | os.PathLike[str], **hub: Any) -> bool:
    """Whether a checkpoint is a vision-language model's. No weights are read."""
    name = os.fspath(name)
    with _load_errors(name):
        return _find_files(name, {"trust_remote_code": False, **hub}).vision


def sharding_config(name: str, **hub: Any) -> dict[str, int]:
    """The `distributed_config` that shards a model over all processes. No weights are read."""
    if (size := processes.count()) == 1:
        raise CredmechError("--tensor-parallel needs several processes: start it with torchrun.")
    with _load_errors(name):
        weights = _find_files(name, hub).weights
        config = transformers.AutoConfig.from_pretrained(**weights).get_text_config()
    has_only_expert_plan = config.base_model_ep_plan and not config.base_model_tp_plan
    return {"tp_size": size, "ep_size": size if has_only_expert_plan else 1}


def cheapest_image_settings(name: str | os.PathLike[str], **hub: Any) -> dict[str, Any]:
    """`processor_kwargs` for the fewest image tokens: one tile, or about 512×384 pixels."""
    name = os.fspath(name)
    hub = {"trust_remote_code": False, **hub}
    with _load_errors(name):
        files = _find_files(name, hub)
        if not files.vision:
            return {}
        processor = transformers.AutoProcessor.from_pretrained(**files.processor, **_NO_MISTRAL)
    return fewest_tokens(processor.image_processor)


@contextmanager
def _load_errors(name: str) -> Iterator[None]:
    try:
        yield
    except CredmechError:
        raise
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise CredmechError(f"Cannot load the model {name!r}: {reason}") from error


@contextmanager
def _device_errors(name: str, placement: Placement) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "no kernel image" in str(error):
            raise unusable_gpu(error) from error
        if is_out_of_memory(error):
            raise placement.too_large(name) from None
        raise


def _plain_name(name: str) -> str:
    """A folder's name is the same with or without a separator at its end."""
    return name.rstrip("/" + os.sep) or name


def _find_files(name: str, hub: Mapping[str, Any]) -> _CheckpointFiles:
    download = {key: value for key, value in hub.items() if key != "trust_remote_code"}
    checkpoint = {"pretrained_model_name_or_path": name, **hub}
    if (adapter := find_adapter(name, download)) is None:
        vision = _is_image_text(name, hub)
        revision = extract_commit_hash(cached_file(name, "config.json", **download), None)
        return _CheckpointFiles(checkpoint, checkpoint, None, vision, revision)
    hub = {**hub, "revision": adapter.base_revision, "subfolder": ""}
    with _load_errors(adapter.base):
        vision = _is_image_text(adapter.base, hub)
    base = {"pretrained_model_name_or_path": adapter.base, **hub}
    revision = extract_commit_hash(str(adapter.config_file), None)
    processor = checkpoint if adapter.has_processor(vision) else base
    return _CheckpointFiles(base, processor, adapter, vision, revision)


def _weight_sizes(files: _CheckpointFiles, kwargs: Mapping[str, Any]) -> WeightSizes:
    """Count the weights, with the config changes in `kwargs` such as `num_hidden_layers=`."""
    trusted = kwargs["trust_remote_code"]
    if isinstance(config := kwargs.get("config"), transformers.PreTrainedConfig):
        return WeightSizes.of(files.auto, copy.deepcopy(config), trusted)
    changes = {key: value for key, value in kwargs.items() if key not in _NOT_CONFIG}
    config, _ = transformers.AutoConfig.from_pretrained(
        **{**changes, **files.weights}, return_unused_kwargs=True
    )
    return WeightSizes.of(files.auto, config, trusted)


def _weights(files: _CheckpointFiles, kwargs: Mapping[str, Any]) -> Any:
    hf, info = files.auto.from_pretrained(**{**kwargs, **files.weights}, output_loading_info=True)
    if missing := sorted(info["missing_keys"]):
        raise CredmechError(
            f"The checkpoint {hf.name_or_path} lacks {len(missing)} weights, such as {missing[0]}; "
            "transformers would fill them with random numbers."
        )
    return hf


def _is_image_text(name: str, hub: Mapping[str, Any]) -> bool:
    raw, _ = transformers.PreTrainedConfig.get_config_dict(name, **hub)
    if raw.get("model_type") == "internvl_chat":
        stem = name.rstrip("/").rsplit("/", 1)[-1].removesuffix("-Instruct")
        raise CredmechError(
            f"{name} is an original InternVL checkpoint, which transformers cannot run. Use its "
            f"-hf version, such as OpenGVLab/{stem if 'InternVL' in stem else 'InternVL3-8B'}-hf."
        )
    config = transformers.AutoConfig.from_pretrained(name, **hub)
    causal_only = any(a.endswith("ForCausalLM") for a in config.architectures or ())
    if "AutoModelForImageTextToText" in raw.get("auto_map", {}):
        return True
    if (
        type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        and not config.is_encoder_decoder
    ):
        return True
    is_encoder = any(a.endswith("ForMaskedLM") for a in config.architectures or ())
    if (config.is_encoder_decoder or is_encoder) and not causal_only:
        raise CredmechError(
            f"{name} is a {config.model_type} model, not a causal or image-text one."
        )
    return False


def _image_kwargs(processor: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Check a processor's `settings`, and return those that each call must repeat."""
    image_processor: Any = getattr(processor, "image_processor", None)
    known = image_processor.valid_kwargs.__annotations__ if image_processor is not None else {}
    owners = (processor, image_processor, getattr(processor, "tokenizer", None))
    for key in settings.keys() - known.keys() - {"use_fast", "backend"}:
        # Tokenizers and image processors keep any keyword, so ask their classes, not them.
        if not any(_declares(owner, key) for owner in owners if owner is not None):
            raise CredmechError(
                f"{type(processor).__name__} has no setting {key!r}, and would ignore it. "
                f"Its image settings are: {', '.join(sorted(known)) or 'none'}."
            )
    repeated = {key: copy.deepcopy(settings[key]) for key in settings if key in known}
    if "max_pixels" in known and isinstance(settings.get("size"), Mapping):
        # The checkpoint's min_pixels and max_pixels have won over the size that was asked for.
        repeated["size"] = {**dict(image_processor.size), **settings["size"]}
    return repeated


def _declares(owner: Any, key: str) -> bool:
    """Whether a processor's or tokenizer's class takes the setting `key`."""
    code = getattr(type(owner).__init__, "__code__", None)
    special = getattr(owner, "SPECIAL_TOKENS_ATTRIBUTES", ())
    named = ("chat_template", "model_max_length", "add_bos_token", "add_prefix_space", *special)
    return hasattr(type(owner), key) or key in named or key in getattr(code, "co_varnames", ())
