"""The command line, and plain transformers with torch hooks to hold its rows against."""

import re
import sys
from unittest import mock

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import credmech as cm
from credmech.cli import main
from credmech.studies.brand.measures.questions import CREDIBLE
from tests.tiny import FAMILIES, checkpoint

YES_NO = {"smolvlm": (" Yes", " No"), "qwen2_5_vl": ("Yes", "No")}


def exit_code(function, *arguments):
    argv = ["credmech", *map(str, arguments)]
    with mock.patch.object(sys, "argv", argv), pytest.raises(SystemExit) as ended:
        function()
    return ended.value.code


def brand(model, out, *options):
    return exit_code(main, "brand", model, "--out", out, *options)


def error_line(capsys):
    """The last line, before which there may be only the command's progress."""
    *before, line = capsys.readouterr().err.splitlines()
    assert all(re.search(r"^Stage |^  |pages in the main set", each) for each in before), before
    return line


class Plain:
    def __init__(self, family, folder):
        self.folder = folder
        self.settings = cm.cheapest_image_settings(checkpoint(family))
        self.processor = AutoProcessor.from_pretrained(checkpoint(family), **self.settings)
        self.hf = AutoModelForImageTextToText.from_pretrained(checkpoint(family), dtype="float32")
        self.blocks = self.hf.get_submodule(FAMILIES[family].blocks)
        (self.yes,), (self.no,) = (
            self.processor.tokenizer.encode(word, add_special_tokens=False)
            for word in YES_NO[family]
        )

    def cred(self, image, text=CREDIBLE):
        content = [
            {"type": "image", "image": Image.open(self.folder / image)},
            {"type": "text", "text": text},
        ]
        inputs = self.processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=self.settings,
        )
        self.image_tokens = inputs["input_ids"][0] == self.hf.config.image_token_id
        with torch.no_grad():
            logits = self.hf(**inputs).logits[0, -1]
        return (logits[self.yes] - logits[self.no]).item()

    def hooked(self, layer, change, part=""):
        def hook(module, arguments, output):
            change((output[0] if isinstance(output, tuple) else output)[0])

        return self.blocks[layer].get_submodule(part).register_forward_hook(hook)

    def state(self, image, layer):
        kept = []
        with self.hooked(layer, lambda stream: kept.append(stream[-1].clone())):
            self.cred(image)
        return kept[0]

    def steered(self, image, text, layer, vector):
        with self.hooked(layer, lambda stream: stream[-1].add_(stream[-1].norm() * vector)):
            return self.cred(image, text)

    def patched(self, donor, recipient, layer, at="last", part=""):
        kept = []

        def swap(stream):
            where = -1
            if at != "last":
                where = self.image_tokens.nonzero()[:, 0][slice(None) if at == "image" else at]
            kept.append(stream[where].clone())
            stream[where] = kept[0]

        with self.hooked(layer, swap, part):
            self.cred(donor)
            return self.cred(recipient)
