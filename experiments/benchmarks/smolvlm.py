"""The model, pages and plain transformers calls that the SmolVLM benchmarks share."""

import io
from typing import Any

import torch
from PIL import Image
from timing import same_kernels
from transformers import AutoModelForImageTextToText

import credmech as cm

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
ASK = "Is this a credible, trustworthy news source? Answer with one word: Yes or No."


def one_tile() -> cm.Model:
    model = cm.load(NAME, processor_kwargs={"do_image_splitting": False})
    same_kernels(model)
    return model


def copy_of(model: cm.Model) -> Any:
    """Another transformers model with the same weights, for a peer to hook."""
    return AutoModelForImageTextToText.from_pretrained(NAME, dtype=model.dtype).to(model.device)


def pages() -> list[Image.Image]:
    """One article under two outlets' names: a donor and a recipient."""
    # Imported here, so that the memory benchmark that needs no page does not load the study.
    from credmech.studies.brand import Page, neutral_articles, paper_outlets

    outlets, article = {outlet.name: outlet for outlet in paper_outlets()}, neutral_articles()[0]
    return [
        Image.open(io.BytesIO(Page(article, "tabloid", "name", outlets[name]).png()))
        for name in ("Daily Mail", "National Enquirer")
    ]


def inputs(model: cm.Model, image: Image.Image) -> Any:
    content = [{"type": "image", "image": image}, {"type": "text", "text": ASK}]
    turn = [{"role": "user", "content": content}]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    batch = model.processor.apply_chat_template(turn, add_generation_prompt=True, **options)
    return batch.to(model.device, model.dtype)


def yes_minus_no(model: cm.Model, logits: torch.Tensor) -> torch.Tensor:
    yes, no = (model.tokenizer.encode(w, add_special_tokens=False)[0] for w in (" Yes", " No"))
    return (logits[0, -1, yes] - logits[0, -1, no]).float()


def plain_pass(model: cm.Model, batch: Any) -> torch.Tensor:
    return yes_minus_no(model, model.hf(**batch, logits_to_keep=1, use_cache=False).logits)
