"""An outline has the tokens and the errors of the whole encoding, without its cost."""

import pytest
from PIL import Image, ImageFile

import credmech as cm
from credmech.model.text.encoding import tensor_bytes
from tests.reference import picture
from tests.support import NOTE, TEXTS, fresh, ragged, shared
from tests.tiny import FAMILIES, UNSEEN

SEEING = [name for name, family in (FAMILIES | UNSEEN).items() if family.vision]


def tokens_of(encoded):
    return encoded.label, encoded.ids, encoded.spans, encoded.tail, encoded.lead, encoded.prefill


@pytest.mark.parametrize("name", [*SEEING, "llama"])
def test_an_outline_has_the_tokens_of_the_encoding(name, tmp_path):
    model = shared(name)
    prompts = [*ragged(model), *ragged(model, seed=5), cm.Prompt("Hi", prefill="It is")]
    if model.sees_images:
        exif = Image.Exif()
        exif[0x0112] = 6
        for suffix in ("jpg", "png", "tif"):
            picture(0, (200, 48)).save(tmp_path / f"turned.{suffix}", exif=exif)
            images = [tmp_path / f"turned.{suffix}", picture(1)]
            prompts.append(cm.Prompt(TEXTS[0], images, spans={"cue": NOTE}))
    for prompt in prompts:
        outline = model.prompt_encoder.outline(prompt, 3, "donor")
        assert tokens_of(outline) == tokens_of(model.prompt_encoder.encode(prompt, 3, "donor"))
        assert tensor_bytes(outline.visual) == 0


def test_images_of_one_size_are_preprocessed_once_and_never_decoded(tmp_path, monkeypatch):
    model, calls = fresh("smolvlm"), []
    kind = type(model.processor.image_processor)
    preprocess = kind.preprocess
    for seed in range(4):
        picture(seed).save(tmp_path / f"{seed}.png")
    monkeypatch.setattr(kind, "preprocess", lambda *a, **k: calls.append(1) or preprocess(*a, **k))
    monkeypatch.delattr(ImageFile.ImageFile, "load_prepare")
    for seed in range(4):
        model.prompt_encoder.outline(cm.Prompt(TEXTS[seed % 3], tmp_path / f"{seed}.png"))
    assert len(calls) == 1


def test_an_outline_follows_a_change_to_the_processor():
    model, page = fresh("smolvlm"), cm.Prompt("Hi", picture(0, (200, 120)))
    tiled = model.prompt_encoder.outline(page).ids
    model.processor.image_processor.do_image_splitting = False
    assert tiled != model.prompt_encoder.outline(page).ids == model.prompt_encoder.encode(page).ids


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (cm.Prompt(" Yes" * 2030, picture(0)), "context of 2048 tokens: prompt 7"),
        (cm.Prompt("Hi", picture(0), spans={"cue": "Ho"}), "missing from prompt 7"),
        (cm.Prompt("<image>", picture(0)), "control token"),
        (cm.Prompt("Hi", "missing.png"), "Cannot read the image missing.png"),
    ],
)
def test_an_outline_refuses_what_the_encoding_would(prompt, message):
    with pytest.raises(cm.CredmechError, match=message):
        shared("smolvlm").prompt_encoder.outline(prompt, 7)
