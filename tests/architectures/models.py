"""A small random model of any architecture, with its processor where a general rule makes one."""

import inspect
import re

import torch
import transformers as hf
from transformers.models.auto import (
    feature_extraction_auto,
    image_processing_auto,
    modeling_auto,
    processing_auto,
    video_processing_auto,
)

from tests.architectures.configs import small_config
from tests.architectures.exceptions import PLACEHOLDERS, PROCESSORS
from tests.tiny.build import randomise
from tests.tiny.tokenizer import make_tokenizer

IMAGE_TEXT = set(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
ARCHITECTURES = sorted(IMAGE_TEXT | set(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
_MOST_WEIGHTS = 30_000_000
_MARKS = "image video audio vision_start vision_end image_start image_end video_start video_end"
_TEMPLATE = (
    "{% for part in messages[0].content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}"
)


def small_tokenizer(source=""):
    """It has the tokens that a processor's source code names or spells out."""
    names = [f"{mark}_token" for mark in _MARKS.split()]
    names += re.findall(r"tokenizer(?:\.|, \")((?!bos|eos|pad|unk|add|convert)\w+_token)\b", source)
    named = {name: f"<{name.removesuffix('_token')}>" for name in names}
    spelt = re.findall(r'"(<[^"\s{}<]+>|\[IMG\w*\]|\|[A-Z]+\|)"', source)
    ends = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return make_tokenizer([*ends.values(), *named.values(), *spelt], named=named, **ends)


def small_model(model_type, processor):
    """Give it a tokenizer for text alone."""
    tokenizer = getattr(processor, "tokenizer", processor)
    config = small_config(model_type, tokenizer)
    for name in vars(config):
        mark = name.removesuffix("_id").removesuffix("_index")
        token = getattr(processor, mark, None) or getattr(tokenizer, mark, None)
        if (
            mark != name
            and mark.endswith("_token")
            and str(token) in tokenizer.added_tokens_encoder
        ):
            setattr(config, name, tokenizer.convert_tokens_to_ids(str(token)))
    if isinstance(getattr(processor, "image_token_id", None), int):
        config.image_token_id = processor.image_token_id
    if model_type in PLACEHOLDERS and processor is not tokenizer:
        config.image_token_id = tokenizer.convert_tokens_to_ids(PLACEHOLDERS[model_type])
    is_vlm = model_type in IMAGE_TEXT
    auto = hf.AutoModelForImageTextToText if is_vlm else hf.AutoModelForCausalLM
    with torch.device("meta"):
        if auto.from_config(config).num_parameters() > _MOST_WEIGHTS:
            raise MemoryError("its config does not shrink")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = auto.from_config(config, dtype=torch.float32).eval()
        randomise(model)
    model.generation_config = hf.GenerationConfig()
    return model


def small_processor(model_type):
    settings = dict(PROCESSORS.get(model_type, {}))
    if "like" in settings:
        return small_processor(settings["like"])
    kind = getattr(hf, processing_auto.PROCESSOR_MAPPING_NAMES[model_type])
    parameters = inspect.signature(kind).parameters
    tokenizer = small_tokenizer(inspect.getsource(kind))
    vision = small_config(model_type, tokenizer).vision_config
    parts = {"image_processor": _image_processor(model_type, vision, settings.pop("images", {}))}
    if "video_processor" in parameters:
        backends = video_processing_auto.VIDEO_PROCESSOR_MAPPING_NAMES.get(model_type)
        name = backends["torchvision"] if backends else "Qwen2VLVideoProcessor"
        parts["video_processor"] = getattr(hf, name)()
    if "patch_size" in parameters:
        parts["patch_size"] = vision.patch_size
    if "feature_extractor" in parameters:
        name = feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES[model_type]
        parts["feature_extractor"] = getattr(hf, name)()
    markup = settings.pop("markup", "{image_token}")
    processor = kind(tokenizer=tokenizer, **parts | settings)
    markup = markup.format_map(tokenizer.special_tokens_map | vars(processor))
    processor.chat_template = _TEMPLATE.replace("IMAGE", markup)
    return processor


def _image_processor(model_type, vision, settings):
    """One that makes tiles is given the encoder's size."""
    backends = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES[model_type]
    kind = getattr(hf, backends["torchvision"])
    side = getattr(vision, "image_size", None)
    side = side[0] if isinstance(side, list | tuple) else side
    sizes = {}
    for name in ("size", "crop_size"):
        given = {key for key, value in dict(getattr(kind(), name, None) or {}).items() if value}
        if side and given in ({"height", "width"}, {"shortest_edge"}):
            sizes[name] = dict.fromkeys(given, side)
    if getattr(kind(), "patch_size", None):
        sizes["patch_size"] = vision.patch_size
    return kind(**sizes | settings)
