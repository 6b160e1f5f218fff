"""gpu.py's patching and steering, on a Qwen2.5-VL whose random weights cost what real ones do.

Both sides make the same weights on the device from one seed, and go from PIL images to numbers. The
tokenizer is that of the tests' tiny checkpoints. Each edit's change of the score is compared.
"""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import transformers
from gpu_results import OURS, Case, Figure
from PIL import Image
from timing import timed
from torch import Tensor

import credmech as cm
from credmech.engine.verify.checked import checked_on
from tests.reference import picture
from tests.tiny import templates
from tests.tiny.families import QWEN_VISION, qwen_tokenizer, token_ids

ASK = "Is this a credible, trustworthy news source? Answer with one word: Yes or No."
PAIRS, REPEATS, TARGET = 2, 3, 20
STRENGTHS = [-4.0, -2.0, -1.0, -0.5, 0.5, 1.0, 2.0, 4.0]
"""In units of the stream's norm, so that the change stands above rounding at any size."""
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.2}
JOBS = {
    "last": "last-token patching",
    "image": "image-token patching",
    "steering": f"{len(STRENGTHS)} steering strengths",
}


@dataclass(frozen=True)
class Size:
    name: str
    width: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int
    vocabulary: int = 152064
    vision_layers: int = 32
    vision_width: int = 1280
    vision_mlp: int = 3420
    image: tuple[int, int] = (1024, 768)


SEVEN_B = Size("7B", 3584, 18944, 28, 28, 4)
THREE_B = Size("3B", 2048, 11008, 36, 16, 2)
TINY = Size("Tiny", 256, 128, 3, 2, 1, 1024, 1, 128, 64, (112, 84))
SEVEN_B_NEEDS = 22 * 2**30
"""15.5 GiB of weights, and room for eager attention over an image's 4,000 patches."""


@dataclass(frozen=True)
class Setup:
    size: Size
    device: str
    dtype: torch.dtype

    @classmethod
    def of(cls, device: str, small: bool) -> "Setup":
        """The largest size that the card holds, in the 16-bit type that it is fast at."""
        if device == "cpu":
            return cls(TINY, device, torch.float32)
        size = SEVEN_B if torch.cuda.mem_get_info()[1] >= SEVEN_B_NEEDS else THREE_B
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return cls(TINY if small else size, device, torch.bfloat16 if native else torch.float16)

    def figure(self, job: str, tool: str) -> Figure:
        work = f"{self.size.name} in {str(self.dtype).removeprefix('torch.')}, {JOBS[job]}"
        return Figure(work, tool, TARGET if job == "last" else None, TOLERANCE[self.dtype])

    def build(self) -> tuple[Any, Any]:
        """The model and its processor."""
        size, tokenizer = self.size, qwen_tokenizer(QWEN_VISION.values())
        text = {
            "hidden_size": size.width,
            "intermediate_size": size.mlp,
            "num_hidden_layers": size.layers,
            "num_attention_heads": size.heads,
            "num_key_value_heads": size.kv_heads,
            "vocab_size": size.vocabulary,
            "bos_token_id": None,
            "eos_token_id": tokenizer.eos_token_id,
            "initializer_range": size.width**-0.5,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1e6,
                "mrope_section": [16, 24, 24],
            },
        }
        vision = {
            "depth": size.vision_layers,
            "hidden_size": size.vision_width,
            "intermediate_size": size.vision_mlp,
            "out_hidden_size": size.width,
            "initializer_range": size.vision_width**-0.5,
        }
        config = transformers.Qwen2_5_VLConfig(
            text_config=text, vision_config=vision, **token_ids(tokenizer, QWEN_VISION)
        )
        torch.manual_seed(0)
        with torch.device(self.device):
            hf = transformers.AutoModelForImageTextToText.from_config(config, dtype=self.dtype)
        processor = transformers.Qwen2_5_VLProcessor(
            transformers.Qwen2VLImageProcessor(),
            tokenizer,
            transformers.Qwen2VLVideoProcessor(),
            chat_template=templates.QWEN2_5_VL,
        )
        return hf.eval(), processor

    def images(self) -> tuple[list[Image.Image], list[Image.Image]]:
        """Light donors and dark recipients, which even random weights tell apart."""

        def tinted(seed: int, colour: str) -> Image.Image:
            plain = Image.new("RGB", self.size.image, colour)
            return Image.blend(picture(seed, self.size.image), plain, 0.7)

        donors = [tinted(seed, "white") for seed in range(PAIRS)]
        return donors, [tinted(PAIRS + seed, "black") for seed in range(PAIRS)]

    def direction(self) -> cm.Direction:
        vector = torch.randn(self.size.width, generator=torch.Generator().manual_seed(0))
        return cm.Direction(f"blocks.{2 * self.size.layers // 3}.hook_resid_post", vector)


def credmech(device: str, small: bool) -> list[Case]:
    setup = Setup.of(device, small)
    build, cred = cache(setup.build), cm.LogitDiff("Yes", "No")
    donors, recipients = setup.images()

    def changes(model: cm.Model, job: str) -> Tensor:
        donor_prompts, prompts = (
            [cm.Prompt(ASK, image) for image in side] for side in (donors, recipients)
        )
        if job == "steering":
            steer = (setup.direction(), STRENGTHS, "last")
            rows = cm.sweep_steering(model, prompts, cred, *steer, relative=True).table
            rows = rows.sort_values(["prompt", "strength"])
            return torch.tensor((rows["score"] - rows["baseline"]).tolist())
        result = cm.patch(model, donor_prompts, prompts, cred, at=job)
        return result.patched - result.recipient[:, None]

    def measure(job: str, figure: Figure) -> Callable[[], Any]:
        model = cm.wrap(*build())  # Anew, so that each first call has the engine's checks.
        cm.score(model, cm.Prompt(ASK, donors[0]), cred, reuse=False)  # Loads the kernels.
        call = partial(changes, model, job)
        figure.first = timed(call)[0]
        times, results = zip(*(timed(call) for _ in range(REPEATS)), strict=True)
        figure.seconds, figure.values = statistics.median(times), results[-1].flatten().tolist()
        lost = [f"{name} ({why})" for (name, _), why in checked_on(model).refused.items()]
        figure.fault = f"lost the shortcut {', '.join(lost)}" if lost else None
        return call

    return [(setup.figure(job, OURS), partial(measure, job)) for job in JOBS]


def transformer_lens(device: str, small: bool) -> list[Case]:
    """TransformerLens turns eager attention on. Hooks on the stream work with SDPA too."""
    setup = Setup.of(device, small)
    loops = cache(partial(Loops, setup))

    def measure(job: str, attention: str, figure: Figure) -> Callable[[], Any]:
        loops().bridge.original_model.set_attn_implementation(attention)
        if job == "steering":
            loop, steps = loops().steer, STRENGTHS
        else:
            loop, steps = partial(loops().patch, job), range(setup.size.layers)
        timed(partial(loop, steps[:1]))  # Every pass has the same shapes, so one warms all up.
        figure.seconds, result = timed(partial(loop, steps))
        figure.values, figure.fault = result.flatten().tolist(), None
        return partial(loop, steps)

    variants = [("last", "eager"), *((job, "sdpa") for job in JOBS)]
    names = {"eager": "TransformerLens", "sdpa": "TransformerLens, SDPA"}
    return [(setup.figure(job, names[kind]), partial(measure, job, kind)) for job, kind in variants]


class Loops:
    """One `run_with_hooks` for each edit, with all prompts in a batch and only the last logits."""

    def __init__(self, setup: Setup) -> None:
        from transformer_lens.model_bridge.sources import build_bridge_from_module

        hf, self.processor = setup.build()
        self.bridge = build_bridge_from_module(hf, type(hf).__name__, hf_config=hf.config)
        self.setup, (self.donors, self.recipients) = setup, setup.images()
        self.yes, self.no = self.processor.tokenizer.convert_tokens_to_ids(["Yes", "No"])

    def patch(self, at: str, layers: range) -> Tensor:
        donor_batch, batch = self._inputs(self.donors), self._inputs(self.recipients)
        names = [f"blocks.{layer}.hook_resid_post" for layer in layers]
        _, donor = self.bridge.run_with_cache(
            names_filter=names, output_attentions=False, **donor_batch
        )
        in_image = (batch["input"][0] == self.processor.image_token_id).nonzero().flatten().tolist()
        positions = slice(-1, None) if at == "last" else slice(in_image[0], in_image[-1] + 1)

        def write(name: str, value: Tensor, hook: Any) -> Tensor:
            value[:, positions] = donor[name][:, positions]
            return value

        return self._changes(batch, [(name, partial(write, name)) for name in names])

    def steer(self, strengths: list[float]) -> Tensor:
        direction = self.setup.direction()
        unit = direction.unit.to(self.setup.device, self.setup.dtype)

        def add(strength: float, value: Tensor, hook: Any) -> Tensor:
            value[:, -1] += strength * value[:, -1].norm(dim=-1, keepdim=True) * unit
            return value

        hooks = [(direction.site, partial(add, strength)) for strength in strengths]
        return self._changes(self._inputs(self.recipients), hooks)

    def _changes(self, inputs: dict[str, Any], hooks: list[tuple[str, Any]]) -> Tensor:
        def score(*hooks: tuple[str, Any]) -> Tensor:
            logits = self.bridge.run_with_hooks(fwd_hooks=list(hooks), **inputs)[:, -1].float()
            return logits[:, self.yes] - logits[:, self.no]

        return (torch.stack([score(hook) for hook in hooks], 1) - score()[:, None]).cpu()

    def _inputs(self, images: list[Image.Image]) -> dict[str, Any]:
        ask = {"type": "text", "text": ASK}
        chats = [
            [{"role": "user", "content": [{"type": "image", "image": image}, ask]}]
            for image in images
        ]
        batch = self.processor.apply_chat_template(
            chats, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        ).to(self.setup.device)
        return {"input": batch.pop("input_ids"), **batch, "logits_to_keep": 1, "use_cache": False}
