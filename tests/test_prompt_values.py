"""A prompt is a value, and only a sequence of prompts is taken for one."""

import copy
import dataclasses
import io
import pickle
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageDraw

import credmech as cm
from credmech.images import open_image
from credmech.prompts import as_prompts
from credmech.store.digests import digest
from tests.reference import picture
from tests.tiny.tokenizer import make_tokenizer

TEXTS = ["One", "Two"]


def conversation():
    call = {"function": {"name": "search", "arguments": {"query": "cats"}}}
    parts = [{"type": "image", "image": picture(0)}, {"type": "text", "text": "Is it?"}]
    return [
        {"role": "user", "content": parts},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]


def test_later_changes_to_what_a_prompt_was_given_do_not_reach_it():
    messages, images, spans = conversation(), [picture(1)], {"cue": "it"}
    prompt = cm.Prompt(messages, images, spans=spans)
    messages[0]["content"][0]["image"].paste("red", (0, 0, 9, 9))
    messages[0]["content"][1]["text"] = "Is it not?"
    messages[1]["tool_calls"][0]["function"]["arguments"]["query"] = "dogs"
    messages.append({"role": "user", "content": "More"})
    images[0].putpixel((0, 0), (1, 2, 3))
    images.append(picture(2))
    spans["cue"] = "Is"
    twin = cm.Prompt(conversation(), [picture(1)], spans={"cue": "it"})
    assert prompt == twin and prompt.digest == twin.digest == digest(prompt)
    assert [open_image(image) for image in prompt.images()] == [picture(1), picture(0)]


def test_prompts_share_one_copy_of_an_image_until_it_changes():
    image = picture(0)
    before = [cm.Prompt(f"Question {n}", image) for n in range(20)]
    image.putpixel((5, 5), (1, 2, 3))
    after = cm.Prompt("Question 0", image)
    assert len({id(prompt.image) for prompt in before}) == 1
    assert (before[0].image, after.image) == (picture(0), image)


@pytest.mark.parametrize(
    "change",
    [
        lambda image: image.paste(0, (0, 0, 9, 9)),
        lambda image: image.thumbnail((8, 8)),
        lambda image: image.putpalette(bytes(768)),
        lambda image: ImageDraw.Draw(image).line((0, 0, 9, 9)),
    ],
)
def test_the_shared_copy_cannot_be_changed(change):
    prompt = cm.Prompt("Is it?", picture(0).convert("P"))
    with pytest.raises(cm.CredmechError, match="cannot be changed"):
        change(prompt.image)
    change(prompt.image.copy())
    prompt.image.save(io.BytesIO(), "PNG")
    assert open_image(prompt.image).tobytes() == picture(0).convert("P").convert("RGB").tobytes()


def test_prompts_that_differ_in_anything_differ_in_their_digests():
    recoloured, clear = picture(0).convert("P"), picture(0).convert("P")
    recoloured.putpalette(bytes(768))
    clear.info["transparency"] = 0
    images = [picture(0), picture(1), [picture(0), picture(1)], [picture(1), picture(0)]]
    images += [picture(0).convert("P"), recoloured, clear]
    prompts = [
        cm.Prompt("Is it?"),
        cm.Prompt("Is it!"),
        cm.Prompt("Is it?", chat=False),
        cm.Prompt("Is it?", system="Yes"),
        cm.Prompt("Is it?", prefill="Yes"),
        cm.Prompt("Is it?", spans={"cue": "it"}),
        cm.Prompt("Is it?", spans={"cue": "Is"}),
        *(cm.Prompt("Is it?", image) for image in images),
    ]
    assert len(set(prompts)) == len({prompt.digest for prompt in prompts}) == len(prompts)
    for prompt in prompts:
        twins = copy.deepcopy(prompt), pickle.loads(pickle.dumps(prompt))
        for twin in (*twins, dataclasses.replace(prompt)):
            assert (twin, hash(twin), twin.digest) == (prompt, hash(prompt), prompt.digest)
    assert prompts[0] == cm.Prompt([{"role": "user", "content": "Is it?"}])


def test_the_digest_follows_a_file_and_not_its_name(tmp_path):
    prompt, other = (cm.Prompt("Is it?", tmp_path / name) for name in ("a.png", "b.png"))
    assert prompt == cm.Prompt("Is it?", str(tmp_path / "a.png")) != other
    with pytest.raises(cm.CredmechError, match=r"Cannot read the image .*a\.png"):
        digest(prompt)
    picture(0).save(prompt.image)
    picture(0).save(other.image)
    assert prompt.digest == other.digest
    picture(1).save(prompt.image)
    assert prompt.digest != other.digest


def test_a_prompt_prints_what_it_was_given():
    assert repr(cm.Prompt(np.str_("Hi"), "a.png", prefill="(")) == (
        "Prompt('Hi', image='a.png', prefill='(')"
    )
    assert repr(cm.Prompt("Hi", picture(0))).startswith("Prompt('Hi', image=<RGB image 96×64 ")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"text": None}, "text must be a str"),
        ({"text": b"Hi"}, "text must be a str"),
        ({"text": TEXTS}, "text must be a str"),
        ({"text": {"role": "user", "content": "Hi"}}, "text must be a str"),
        ({"text": [{"role": "user", "content": 3}]}, "content must be"),
        ({"text": [{"role": "user", "content": [{"type": "text", "text": 3}]}]}, "text must be"),
        ({"text": [{"role": "user", "content": [{"type": "video"}]}]}, "message part"),
        ({"text": [{"role": "system", "content": "Hi"}], "image": "a.png"}, "needs a user"),
        ({"image": np.zeros((2, 2))}, "image must be a path or a PIL image"),
        ({"system": float("nan")}, "system must be a str"),
        ({"prefill": ["It", "is"]}, "prefill must be a str"),
        ({"spans": ["Hi"]}, "spans must be a dict"),
        ({"spans": {"cue": (0, 2)}}, "span 'cue' must be a str"),
        ({"spans": {0: "Hi"}}, "span name must be a str"),
        ({"chat": "false"}, "chat must be True or False"),
    ],
)
def test_a_field_of_the_wrong_type_is_refused(fields, message):
    with pytest.raises(cm.CredmechError, match=message):
        cm.Prompt(**{"text": "Hi", **fields})


def test_an_image_whose_file_was_closed_is_refused(tmp_path):
    picture(0).save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as image:
        pass
    with pytest.raises(cm.CredmechError, match="Cannot read the image"):
        cm.Prompt("Hi", image)


@pytest.mark.parametrize(
    "given",
    [
        pd.Series(TEXTS, index=[9, 4]),
        np.array(TEXTS),
        (text for text in TEXTS),
        dict(zip("ab", TEXTS, strict=True)).values(),
        pd.DataFrame({"tier": ["high", "low"], "prompt": TEXTS}),
        datasets.Dataset.from_dict({"text": TEXTS})["text"],
    ],
)
def test_any_sequence_of_texts_is_prompts(given):
    assert as_prompts(given) == [cm.Prompt(text, chat=False) for text in TEXTS]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"a": "One"}, r"list\(prompts.values\(\)\)"),
        (make_tokenizer()(TEXTS), "texts themselves"),
        (set(TEXTS), "order"),
        (b"One", "Decode"),
        (datasets.Dataset.from_dict({"text": TEXTS}), r"\['text'\], pass one column"),
        (pd.DataFrame({"text": TEXTS}), r"column 'prompt', and this has \['text'\]"),
        (pd.Series(["One", None]), "Prompt 1 is a"),
        ([{"role": "user", "content": "Hi"}], r"Prompt\(messages\)"),
        (torch.tensor([[1, 2]]), "Prompt 0 is a Tensor"),
        (Path("corpus.txt"), "cm.Source"),
        (io.StringIO("One\nTwo\n"), "cm.Source"),
        (None, "Pass a Prompt"),
    ],
)
def test_what_is_no_sequence_of_prompts_is_refused_with_what_to_pass(given, message):
    with pytest.raises(cm.CredmechError, match=message):
        as_prompts(given)
