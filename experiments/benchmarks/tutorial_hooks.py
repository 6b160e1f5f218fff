"""Hook functions that do what those of TransformerLens's demo notebooks do."""

from typing import Any

import credmech as cm


def tutorial_hooks(model: cm.Model, prompt: str, layer: int) -> dict[str, list[Any]]:
    """Each one's `fwd_hooks`. What they patch in comes from the prompt read backwards."""
    ids = model.tokenizer(prompt, return_tensors="pt")["input_ids"]
    _, donor = model.run_with_cache(ids.flip(1), lambda name: name.startswith(f"blocks.{layer}."))

    def ablate_values(v: Any, hook: Any) -> Any:
        v[:, :, 0] = 0
        return v

    def patch_last_position(stream: Any, hook: Any) -> Any:
        stream[:, -1] = donor["resid_pre", layer][:, -1]
        return stream

    def ablate_heads_at_the_end(z: Any, hook: Any) -> Any:
        z[:, -1, :3] = 0
        return z

    def patch_prompts_pattern(pattern: Any, hook: Any) -> Any:
        is_prompt = pattern.shape[2] == ids.shape[1]
        return donor["pattern", layer].to(pattern) if is_prompt else pattern

    def write_into_prompt(stream: Any, hook: Any) -> Any:
        if stream.shape[1] > 1:
            stream[:, -2] = donor["resid_post", layer][:, 3]
        return stream

    hooks = {
        "head ablation (main demo)": ("v", ablate_values),
        "residual patching (main demo)": ("resid_pre", patch_last_position),
        "last-token head ablation (exploratory analysis)": ("z", ablate_heads_at_the_end),
        "pattern patching (exploratory analysis)": ("pattern", patch_prompts_pattern),
        "a state written into the prompt (Patchscopes)": ("resid_post", write_into_prompt),
    }
    return {name: [(cm.Site(kind, layer).name, hook)] for name, (kind, hook) in hooks.items()}
