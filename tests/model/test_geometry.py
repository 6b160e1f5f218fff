"""A region picks the rows and tokens that change when only its pixels do, before any attention."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image

import credmech as cm
from tests.reference import picture
from tests.support import fresh, shared
from tests.tiny import FAMILIES, UNSEEN
from tests.tiny.build import encoder

SEEING = [name for name, family in (FAMILIES | UNSEEN).items() if family.vision]
ENCODER, DECODER = cm.Site("vision.resid_pre", 0), cm.Site("resid_pre", 0)
PROJECTED = cm.Site("vision.projected", 0)


def unmixed(model, images):
    """The first encoder block's and the decoder's inputs, with the encoder's attention at zero."""
    content = [{"type": "image", "image": image} for image in images]
    inputs = model.processor.apply_chat_template(
        [{"role": "user", "content": [*content, {"type": "text", "text": "Hi"}]}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        **({"enable_thinking": False} if "Qwen3_5" in type(model.hf).__name__ else {}),
    )
    seen = {}

    def keep(site):
        def hook(module, args, kwargs):
            seen[site] = (args[0] if args else kwargs["hidden_states"]).flatten(0, -2).clone()

        return hook

    def silence(module, args, output):
        return (output[0] * 0, *output[1:]) if isinstance(output, tuple) else output * 0

    blocks = model.anatomy.vision_blocks
    with ExitStack() as stack, torch.no_grad():
        for site, block in {ENCODER: blocks[0], DECODER: model.anatomy.blocks[0]}.items():
            stack.enter_context(block.register_forward_pre_hook(keep(site), with_kwargs=True))
        for module in blocks.modules():
            if type(module).__name__.endswith("Attention"):
                stack.enter_context(module.register_forward_hook(silence))
        model.hf(**inputs)
    return seen


def painted(images, index, box):
    copies = [image.copy() for image in images]
    copies[index].paste((255, 0, 255), box)
    return copies


def changed(before, after):
    return set(((after - before).abs().amax(-1) > 1e-6).nonzero()[:, 0].tolist())


def touching(boxes, box, margin):
    """The boxes that overlap `box` once it has grown by a margin."""
    low, high = torch.tensor(box[:2]) - margin, torch.tensor(box[2:]) + margin
    return set(((boxes[:, 2:] > low) & (boxes[:, :2] < high)).all(-1).nonzero()[:, 0].tolist())


def require_boxes_of_what_changes(model, sizes):
    # Filters spread a colour by two or three pixels, which is much of a tiny model's patch.
    blur = 0.7 if model.processor.image_processor.resample == Image.Resampling.LANCZOS else 0.4
    images = [picture(seed, size) for seed, size in enumerate(sizes)]
    prompt, before = model.prompt_encoder.outline(cm.Prompt("Hi", images)), unmixed(model, images)
    assert prompt.n_encoder_rows == len(before[ENCODER])
    for index, (width, height) in enumerate(sizes):
        for shares in [(0.1, 0.15, 0.42, 0.6), (0.62, 0.55, 1, 1)]:
            box = tuple(round(s * n) for s, n in zip(shares, (width, height) * 2, strict=True))
            after = unmixed(model, painted(images, index, box))
            for site in (ENCODER, DECODER):
                moved = changed(before[site], after[site])
                image, boxes = prompt.boxes_in(site, range(len(before[site])))
                boxes[image != index] = torch.nan
                size = boxes[:, 2:] - boxes[:, :2]
                # Padding is resized with the image, so the image's edge bleeds into it.
                padding = set((image < 0).nonzero()[:, 0].tolist()) & set(
                    prompt.positions_in(site, cm.Region(image=index))
                )
                assert touching(boxes, box, -0.2 * size) <= moved
                assert moved - padding <= touching(boxes, box, blur * size)
                assert set(prompt.positions_in(site, cm.Region(box, image=index))) <= moved


@pytest.mark.parametrize("name", SEEING)
def test_a_region_picks_exactly_what_its_colour_changes(name, monkeypatch):
    """Tokens' edges meet in this image's middle, and no filter carries a colour across them."""
    model, image = shared(name), picture(0, (96, 64))
    monkeypatch.setattr(model.processor.image_processor, "resample", Image.Resampling.NEAREST)
    prompt, before = model.prompt_encoder.encode(cm.Prompt("Hi", image)), unmixed(model, [image])
    for box in [(48, 0, 96, 32), (0, 32, 48, 64)]:
        mask = np.zeros((64, 96), bool)
        mask[box[1] : box[3], box[0] : box[2]] = True
        after = unmixed(model, painted([image], 0, box))
        for site in (ENCODER, DECODER):
            expected = sorted(changed(before[site], after[site]))
            assert prompt.positions_in(site, cm.Region(box)) == expected
            assert prompt.positions_in(site, cm.Region(mask=mask)) == expected


@pytest.mark.parametrize("sizes", [[(203, 71)], [(90, 61), (47, 131)]], ids=["one", "two"])
@pytest.mark.parametrize("name", SEEING)
def test_boxes_hold_what_changes_in_images_of_odd_shapes(name, sizes):
    require_boxes_of_what_changes(shared(name), sizes)


def test_boxes_follow_a_grid_that_the_model_scales_down():
    model = fresh("llava_onevision")
    whole = len(model.positions(cm.Prompt("Hi", picture(0)), "image"))
    model.positions(cm.Prompt("Hi", picture(0)), cm.Region((0, 0, 48, 32)))
    model.hf.config.vision_aspect_ratio = model.processor.vision_aspect_ratio = "anyres_max_2"
    assert len(model.positions(cm.Prompt("Hi", picture(0)), "image")) < whole
    require_boxes_of_what_changes(model, [(96, 64)])


def test_boxes_are_right_with_pillows_backend():
    model = fresh("smolvlm", processor_kwargs={"backend": "pil"})
    require_boxes_of_what_changes(model, [(203, 71)])


def test_boxes_follow_a_change_to_the_processor():
    model, page = fresh("smolvlm"), cm.Prompt("Hi", picture(0, (200, 120)))
    corner = cm.Region((0, 0, 100, 60))
    assert len(model.positions(page, corner)) == 5
    model.processor.image_processor.do_image_splitting = False
    prompt = model.prompt_encoder.outline(page)
    assert prompt.boxes_in(DECODER, prompt.positions(corner))[1].tolist() == [[0, 0, 100, 60]]


@pytest.mark.parametrize("name", SEEING)
def test_each_image_of_several_is_all_that_it_changes(name):
    model, images = shared(name), [picture(0, (150, 40)), picture(1, (40, 150))]
    prompt, before = model.prompt_encoder.outline(cm.Prompt("Hi", images)), unmixed(model, images)
    after = unmixed(model, painted(images, 1, (0, 0, 40, 150)))
    for site in (ENCODER, DECODER):
        first, second = (list(prompt.positions_in(site, cm.Region(image=n))) for n in (0, 1))
        assert first + second == list(prompt.positions_in(site, "image"))
        assert changed(before[site], after[site]) <= set(second)
        # LLaVA-OneVision ends each image with a separator.
        separator = name == "llava_onevision" and site == DECODER
        assert set(second[: -1 if separator else None]) == changed(before[site], after[site])


def test_class_tokens_and_padding_rows_are_no_patches():
    page = cm.Prompt("Hi", picture(0, (64, 32)))
    internvl = shared("internvl3").prompt_encoder.outline(
        page
    )  # Two tiles and a thumbnail of 1 + 16 rows.
    assert internvl.positions_in(ENCODER, "all") == list(range(51))
    assert internvl.positions_in(ENCODER, "image") == [row for row in range(51) if row % 17]
    image, boxes = internvl.boxes_in(ENCODER, [17, 18])
    assert image.tolist() == [-1, 0]
    assert boxes[0].isnan().all()
    assert boxes[1].tolist() == [32, 0, 40, 8]
    gemma = shared("gemma4").prompt_encoder.encode(page)
    real = (gemma.visual["image_position_ids"][0, :, 0] >= 0).nonzero()[:, 0].tolist()
    assert len(real) < gemma.n_encoder_rows == 280
    assert gemma.positions_in(ENCODER, "all") == gemma.positions_in(ENCODER, "image") == real
    assert gemma.positions_in(ENCODER, [slice(2), -1]) == [0, 1, 279]


def test_a_region_is_in_the_pixels_of_the_upright_image(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture(0, (64, 96)).save(tmp_path / "turned.jpg", exif=exif)
    model, right = shared("qwen2_5_vl"), cm.Region((80, 0, 96, 64))
    turned = model.positions(cm.Prompt("Hi", tmp_path / "turned.jpg"), right)
    assert turned == model.positions(cm.Prompt("Hi", picture(0, (96, 64))), "image")[5::6]


def test_a_centre_on_an_edge_belongs_to_the_region_that_starts_there():
    model, page = shared("qwen2_5_vl"), cm.Prompt("Hi", picture(0, (300, 200)))
    tokens = model.positions(page, "image")  # Six by four, each 50 pixels wide.
    assert model.positions(page, cm.Region((75, 25, 175, 75))) == tokens[1:3]
    assert model.positions(page, cm.End(cm.Region((0, 0, 100, 100)))) == [tokens[7]]


def test_the_projectors_output_has_image_tokens_only():
    prompt = shared("smolvlm").prompt_encoder.outline(cm.Prompt("Hi", picture(0)))
    assert prompt.positions_in(PROJECTED, "all", 3) == prompt.positions("image")
    corner = cm.Region((0, 0, 48, 32))
    assert prompt.positions_in(PROJECTED, corner) == prompt.positions(corner)


@pytest.mark.parametrize(
    ("site", "at", "images", "message"),
    [
        (DECODER, cm.Region((0, 0, 9, 9)), 2, "2 images .* an image="),
        (DECODER, cm.Region(image=2), 2, "are 0 to 1"),
        (DECODER, cm.Region(image=0), 0, "needs an image"),
        (DECODER, cm.Region((0, 0, 3, 3)), 1, "centre of no image token.* about 24 by 16"),
        (ENCODER, cm.Region((0, 0, 3, 3)), 1, "centre of no patch"),
        (DECODER, cm.Region((96, 0, 99, 9)), 1, "outside the image.* 96 wide and 64 high"),
        (DECODER, cm.Region(mask=np.ones((96, 64))), 1, "64 wide and 96 high does not fit"),
        (ENCODER, "last", 1, 'Use at="image"'),
        (ENCODER, ["image", "cue"], 1, 'Use at="image"'),
        (ENCODER, 80, 1, "outside the 80 rows"),
        (ENCODER, "image", 0, "needs an image"),
        (PROJECTED, "last", 1, "image tokens only"),
        (PROJECTED, "generated", 1, "image tokens only"),
    ],
)
def test_positions_that_name_nothing_are_refused(site, at, images, message):
    page = cm.Prompt("Hi", [picture(0)] * images or None, spans={"cue": "Hi"})
    with pytest.raises(cm.CredmechError, match=message):
        shared("smolvlm").prompt_encoder.outline(page).positions_in(site, at)


def test_tokens_that_a_resampler_makes_have_no_place_but_have_an_image():
    smolvlm = shared("smolvlm")
    config = hf.Idefics2Config(
        text_config=smolvlm.hf.config.text_config.to_dict(),
        vision_config=encoder(),
        perceiver_config={"hidden_size": 64, "resampler_n_latents": 4, "resampler_depth": 1},
        image_token_id=smolvlm.hf.config.image_token_id,
    )
    model = cm.wrap(hf.Idefics2ForConditionalGeneration(config), smolvlm.processor)
    prompt = model.prompt_encoder.outline(cm.Prompt("Hi", picture(0)))
    with pytest.raises(cm.CredmechError, match="Cannot tell where the image tokens"):
        prompt.positions(cm.Region((0, 0, 48, 32)))
    assert prompt.positions(cm.Region(image=0)) == prompt.positions("image")
    assert len(prompt.positions_in(ENCODER, cm.Region((0, 0, 48, 32)))) == 16 + 4


def test_no_hook_sees_it_and_a_size_is_worked_out_once(monkeypatch):
    model, calls, seen = fresh("smolvlm"), [], []
    kind = type(model.processor.image_processor)
    preprocess = kind.preprocess
    monkeypatch.setattr(kind, "preprocess", lambda *a, **k: calls.append(1) or preprocess(*a, **k))
    prompts = [model.prompt_encoder.encode(cm.Prompt("Hi" * n, picture(n))) for n in (1, 2)]
    assert len(calls) == 2
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: seen.append(1)):
        prompts[0].positions(cm.Region((0, 0, 48, 32)))
    calls.clear()
    prompts[1].positions(cm.Region((48, 0, 96, 32)))
    assert seen == calls == []


def test_an_overlay_draws_each_value_where_its_token_lies():
    model, page = shared("qwen2_5_vl"), cm.Prompt("Hi", [picture(0, (64, 64)), picture(1)])
    values = torch.arange(16 + 24.0, requires_grad=True)
    (cells,) = cm.overlay(model, page, values, image=1).data
    assert (cells.x, cells.y) == (tuple(range(0, 97, 16)), tuple(range(0, 65, 16)))
    assert np.array_equal(cells.z, np.arange(16, 40).reshape(4, 6))
    with pytest.raises(cm.CredmechError, match="names 24 positions"):
        cm.overlay(model, page, values, at=cm.Region(image=1), image=1)
    with pytest.raises(cm.CredmechError, match="no part of image 0"):
        cm.overlay(model, page, values[:24], at=cm.Region(image=1))
