"""`load` and `wrap`."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers.utils.hub import cached_file, extract_commit_hash

from credmech.errors import CredmechError
from credmech.model import admission
from credmech.model.adapters import SavedAdapter, find_adapter
from credmech.model.anatomy import Anatomy, Parts
from credmech.model.bridge import BridgeAnatomy
from credmech.model.core import Model
from credmech.model.encoding import Encoder
from credmech.store.processes import own_gpus

_HUB = ("revision", "token", "cache_dir", "local_files_only", "subfolder", "trust_remote_code")
_SMALL_PAGE = 512 * 384


@dataclass(frozen=True)
class _Files:
    """Where a model's parts lie, as the arguments of `from_pretrained`."""

    weights: Mapping[str, Any]
    processor: Mapping[str, Any]
    adapter: SavedAdapter | None
    vision: bool
    revision: str | None


def load(
    name: str | os.PathLike[str],
    *,
    processor_kwargs: Mapping[str, Any] | None = None,
    template_kwargs: Mapping[str, Any] | None = None,
    parts: Parts | None = None,
    device: str | torch.device | None = None,
    load_in_4bit: bool = False,
    **kwargs: Any,
) -> Model:
    """Load a causal or image-text model from a hub id or a folder, or a PEFT adapter on its own.

    The default is the best device: all CUDA GPUs with the checkpoint's own dtype, else Apple's GPU
    or the CPU in fp32. Under a launcher each process takes its share of the GPUs.
    Other keywords go to `from_pretrained`.

    Args:
        processor_kwargs: Processor settings, such as `{"do_image_splitting": False}`.
        template_kwargs: Variables for the chat template.
        parts: Names for the parts of a model whose structure is not found.
        device: One device for the whole model; `device_map=` splits it.
        load_in_4bit: Quantise to NF4 with bitsandbytes.
    """
    name = os.fspath(name)
    kwargs = {"trust_remote_code": False, "use_safetensors": True, **kwargs}
    hub = {key: kwargs[key] for key in _HUB if key in kwargs}
    with _explained(name):
        files = _find_files(name, hub)
        reader = transformers.AutoProcessor if files.vision else transformers.AutoTokenizer
        processor = reader.from_pretrained(**files.processor, **(processor_kwargs or {}))
        image_kwargs = _image_kwargs(processor, processor_kwargs or {})
        _place(kwargs, device, load_in_4bit)
        hf = _weights(files, kwargs)
        if files.adapter is not None:
            n_tokens = len(getattr(processor, "tokenizer", processor))
            hf = files.adapter.put_on(hf, n_tokens, kwargs["use_safetensors"])
    admission.require_usable(hf)
    encoder = Encoder(processor, hf, image_kwargs, template_kwargs or {})
    anatomy = Anatomy(hf, encoder.tokenizer, parts or Parts())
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
    admission.require_usable(model)
    encoder = Encoder(processor, hf, {}, template_kwargs or {})
    anatomy = (
        BridgeAnatomy(model, encoder.tokenizer)
        if is_bridge
        else Anatomy(hf, encoder.tokenizer, parts or Parts())
    )
    admission.require_causal(anatomy, encoder)
    return Model(anatomy, encoder, _plain_name(hf.config.name_or_path) or type(hf).__name__)


def cheapest_image_settings(name: str | os.PathLike[str], **hub: Any) -> dict[str, Any]:
    """`processor_kwargs` for the fewest image tokens: one tile, or about 512×384 pixels."""
    name = os.fspath(name)
    hub = {"trust_remote_code": False, **hub}
    with _explained(name):
        files = _find_files(name, hub)
        if not files.vision:
            return {}
        images = transformers.AutoProcessor.from_pretrained(**files.processor).image_processor
    known = images.valid_kwargs.__annotations__
    settings: dict[str, Any] = {
        key: False for key in ("do_image_splitting", "crop_to_patches") if key in known
    }
    if "max_pixels" in known and images.size["longest_edge"] > _SMALL_PAGE:
        fewest = min(images.size["shortest_edge"], _SMALL_PAGE)
        settings |= {"min_pixels": fewest, "max_pixels": _SMALL_PAGE}
    if "max_soft_tokens" in known:
        settings["max_soft_tokens"] = min(images.max_soft_tokens, 70)
    return settings


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except CredmechError:
        raise
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        reason = str(error).strip().splitlines()[0]
        raise CredmechError(f"Cannot load the model {name!r}: {reason}") from error


def _plain_name(name: str) -> str:
    """A folder's name is the same with or without a separator at its end."""
    return name.rstrip("/" + os.sep) or name


def _find_files(name: str, hub: Mapping[str, Any]) -> _Files:
    where = {key: value for key, value in hub.items() if key != "trust_remote_code"}
    own = {"pretrained_model_name_or_path": name, **hub}
    if (adapter := find_adapter(name, where)) is None:
        vision = _is_image_text(name, hub)
        revision = extract_commit_hash(cached_file(name, "config.json", **where), None)
        return _Files(own, own, None, vision, revision)
    hub = {**hub, "revision": adapter.base_revision, "subfolder": ""}
    with _explained(adapter.base):
        vision = _is_image_text(adapter.base, hub)
    base = {"pretrained_model_name_or_path": adapter.base, **hub}
    revision = extract_commit_hash(str(adapter.config_file), None)
    return _Files(base, own if adapter.has_processor(vision) else base, adapter, vision, revision)


def _weights(files: _Files, kwargs: Mapping[str, Any]) -> Any:
    auto = (
        transformers.AutoModelForImageTextToText
        if files.vision
        else transformers.AutoModelForCausalLM
    )
    hf, info = auto.from_pretrained(**{**kwargs, **files.weights}, output_loading_info=True)
    if missing := sorted(info["missing_keys"]):
        raise CredmechError(
            f"The checkpoint {hf.name_or_path} lacks {len(missing)} weights, such as {missing[0]}; "
            "transformers would fill them with random numbers."
        )
    return hf


def _is_image_text(name: str, hub: Mapping[str, Any]) -> bool:
    raw, _ = transformers.PreTrainedConfig.get_config_dict(name, **hub)
    if raw.get("model_type") == "internvl_chat":
        twin = name.rstrip("/").rsplit("/", 1)[-1].removesuffix("-Instruct")
        raise CredmechError(
            f"{name} is an original InternVL checkpoint, which transformers cannot run. Use its "
            f"-hf version, such as OpenGVLab/{twin if 'InternVL' in twin else 'InternVL3-8B'}-hf."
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
    encoder = any(a.endswith("ForMaskedLM") for a in config.architectures or ())
    if (config.is_encoder_decoder or encoder) and not causal_only:
        raise CredmechError(
            f"{name} is a {config.model_type} model, not a causal or image-text one."
        )
    return False


def _image_kwargs(processor: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings to repeat in each call, where a processor's call defaults would undo them."""
    images = getattr(processor, "image_processor", None)
    known = images.valid_kwargs.__annotations__ if images is not None else {}
    owners = (processor, images, getattr(processor, "tokenizer", None))
    for key in given.keys() - known.keys() - {"use_fast", "backend"}:
        # Tokenizers and image processors keep any keyword, so ask their classes, not them.
        if not any(_declares(owner, key) for owner in owners if owner is not None):
            raise CredmechError(
                f"{type(processor).__name__} has no setting {key!r}, and would ignore it. "
                f"Its image settings are: {', '.join(sorted(known)) or 'none'}."
            )
    return {key: value for key, value in given.items() if key in known}


def _declares(owner: Any, key: str) -> bool:
    code = getattr(type(owner).__init__, "__code__", None)
    special = getattr(owner, "SPECIAL_TOKENS_ATTRIBUTES", ())
    named = ("chat_template", "model_max_length", "add_bos_token", "add_prefix_space", *special)
    return hasattr(type(owner), key) or key in named or key in getattr(code, "co_varnames", ())


def _place(kwargs: dict[str, Any], device: str | torch.device | None, in_4bit: bool) -> None:
    """Fill in the device, dtype and quantisation that the user left open."""
    if device is not None and "device_map" in kwargs:
        raise CredmechError("Give device= or device_map=, not both.")
    if gpus := own_gpus():
        best = "auto" if len(gpus) > 1 else f"cuda:{gpus[0]}"
    else:
        best = "mps" if torch.backends.mps.is_available() else "cpu"
    where = kwargs.setdefault("device_map", str(device or best))
    if where == "auto" and len(gpus) < torch.cuda.device_count():
        sizes = {gpu: torch.cuda.get_device_properties(gpu).total_memory * 9 // 10 for gpu in gpus}
        kwargs.setdefault("max_memory", sizes)
    places = map(str, where.values() if isinstance(where, Mapping) else [where])
    on_cuda = torch.cuda.is_available() and any(p not in ("cpu", "disk", "mps") for p in places)
    dtype = kwargs.pop("torch_dtype", None) or kwargs.get("dtype")
    dtype = dtype or ("auto" if on_cuda else torch.float32)
    if isinstance(dtype, str) and dtype != "auto":
        short = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
        if not isinstance(found := getattr(torch, short.get(dtype, dtype), None), torch.dtype):
            raise CredmechError(f"{dtype!r} is no dtype; use float32, bfloat16 or float16.")
        dtype = found
    kwargs["dtype"] = dtype
    if in_4bit:
        if find_spec("bitsandbytes") is None:
            raise CredmechError("4-bit loading needs bitsandbytes: install the extra [quantized].")
        kwargs["dtype"] = dtype = torch.bfloat16 if dtype == "auto" else dtype
        kwargs["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
