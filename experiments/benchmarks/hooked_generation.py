"""Generate 32 tokens after 360 under a hook, on SmolLM2-135M-Instruct.

python experiments/benchmarks/hooked_generation.py [DTYPE]
"""

import sys
import tomllib
from importlib.resources import files
from typing import Any

import torch
from timing import race, same_kernels
from transformer_lens.model_bridge import TransformerBridge
from tutorial_hooks import tutorial_hooks

import credmech as cm

NAME, LAYER, PROMPT_TOKENS, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 12, 360, 32
ARTICLES = tomllib.loads(
    (files("credmech.studies.brand") / "data/articles.toml").read_text("utf-8")
)
NEWS = " ".join(paragraph for article in ARTICLES.values() for paragraph in article["body"])
model = cm.load(NAME, dtype=sys.argv[1] if sys.argv[1:] else "float32")
same_kernels(model)
ids = torch.tensor([model.tokenizer.encode(NEWS)[:PROMPT_TOKENS]])
prompt, site = model.tokenizer.decode(ids[0]), cm.Site("resid_post", LAYER).name
wedding, other = (cm.cache(model, text, site)[site][0] for text in ("a wedding", "one of the"))
bridge = TransformerBridge.boot_transformers(NAME, device=model.device, dtype=model.dtype)


def steer(stream: Any, hook: Any = None) -> Any:
    stream[:, -1] += 0.5 * (wedding - other).to(stream)
    return stream


def credmech(fwd_hooks: list[Any]) -> list[int]:
    with model.hooks(fwd_hooks):
        return list(cm.replies(model, prompt, {0: []}, max_new_tokens=NEW_TOKENS)[0][0].token_ids)


def transformer_lens(fwd_hooks: list[Any]) -> list[int]:
    with bridge.hooks(fwd_hooks):
        options = {"do_sample": False, "stop_at_eos": False, "verbose": False}
        return bridge.generate(ids, NEW_TOKENS, **options)[0, PROMPT_TOKENS:].tolist()


def transformers() -> list[int]:
    block = model.hf.model.layers[LAYER]
    with block.register_forward_hook(lambda module, args, stream: steer(stream)):
        options = {"max_new_tokens": NEW_TOKENS, "do_sample": False}
        return model.hf.generate(ids.to(model.device), **options)[0, PROMPT_TOKENS:].tolist()


print(model)
steering = [(site, steer)]
jobs = {
    "transformers, under a torch hook": transformers,
    "credmech, under a hook function": lambda: credmech(steering),
    "TransformerLens": lambda: transformer_lens(steering),
}
plain_seconds, hooked_seconds, _ = race(jobs).values()
assert len(credmech(steering)) == len(transformers()) == NEW_TOKENS
is_same = credmech(steering) == transformers()
print(f"{hooked_seconds / plain_seconds:.2f}x transformers' time; same tokens: {is_same}")
unhooked = credmech([])
for name, hooks in {"steering": steering, **tutorial_hooks(model, prompt, LAYER)}.items():
    reply, expected = credmech(hooks), transformer_lens(hooks)
    same = sum(a == b for a, b in zip(reply, expected, strict=False))
    print(f"  {name}: {same} of {len(reply)} as in TransformerLens; changed: {reply != unhooked}")
