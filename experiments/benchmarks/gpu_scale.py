"""The engine on a GPU at the size of Qwen2.5-VL-7B, with random bf16 weights and a 1024×768 image.

    PYTHONPATH=. python experiments/benchmarks/gpu_scale.py

Random weights cost what real ones do. The tokenizer and template are those of the tests' tiny
checkpoint, so nothing is downloaded. A loop is one whole pass for each condition, `reuse=False`.
"""

from functools import partial

import torch
from timing import race
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

import credmech as cm
from credmech.engine.checked import checked_on
from tests.reference import picture
from tests.tiny import checkpoint

folder = checkpoint("qwen2_5_vl")
tiny = AutoConfig.from_pretrained(folder)
text = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
text |= {"num_attention_heads": 28, "num_key_value_heads": 4, "vocab_size": 152064}
text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
vision = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584}
ids = {key: value for key, value in vars(tiny).items() if key.endswith("_token_id")}
config = type(tiny)(text_config=text, vision_config=vision, **ids)
torch.manual_seed(0)
with torch.device("cuda"):
    hf = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
model = cm.wrap(hf, AutoProcessor.from_pretrained(folder, min_pixels=2**12, max_pixels=2**24))

ask = "Is this a credible, trustworthy news source? Answer with one word: Yes or No."
donors, recipients = (
    [cm.Prompt(ask, picture(seed, (1024, 768))) for seed in range(start, start + 4)]
    for start in (0, 4)
)
cred = cm.LogitDiff("Yes", "No")
direction = cm.Direction("blocks.19.hook_resid_post", torch.ones(model.d_model))
jobs = {
    "last-token patching, 4 pairs": partial(cm.patch, model, donors, recipients, cred),
    "image-token patching, 4 pairs": partial(cm.patch, model, donors, recipients, cred, at="image"),
    "8 strengths, 4 pages": partial(
        cm.sweep_steering, model, donors, cred, direction, range(1, 9), "last"
    ),
}
print(torch.cuda.get_device_name(), len(model.tokens(donors[0])), "tokens a prompt")
for name, job in jobs.items():
    loop = partial(job, reuse=False)
    fast, slow = race({name: job, "the same as a loop": loop}, repeats=2).values()
    print(f"{slow / fast:.1f}x the loop's speed")
print("Shortcuts that failed their check:", checked_on(model).refused or "none")
