"""Watch and gate a reply, and hide each of five passages, on SmolLM2-135M-Instruct.

python experiments/benchmarks/conversations.py [DTYPE]
"""

import sys
import tomllib
from importlib.resources import files

import torch
from timing import race, same_kernels
from torch.utils.flop_counter import FlopCounterMode

import credmech as cm

NAME, TRANSCRIPT_TOKENS, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 500, 64
PASSAGES, PASSAGE_TOKENS = 5, 100
ARTICLES = tomllib.loads(
    (files("credmech.studies.brand") / "data/articles.toml").read_text("utf-8")
)
NEWS = " ".join(paragraph for article in ARTICLES.values() for paragraph in article["body"])
model = cm.load(NAME, dtype=sys.argv[1] if sys.argv[1:] else "float32")
same_kernels(model)
news = model.tokenizer.encode(NEWS)
print(model)


def ids_of(prompt: cm.Prompt) -> torch.Tensor:
    options = {"add_generation_prompt": True, "return_tensors": "pt"}
    return model.tokenizer.apply_chat_template(prompt.text, **options)["input_ids"].to(model.device)


def transcript(n_tokens: int) -> cm.Prompt:
    text = "Retell this at length. " + model.tokenizer.decode(news[:n_tokens])
    return cm.Prompt([{"role": "user", "content": text}])


def watch_and_gate() -> None:
    prompt = transcript(TRANSCRIPT_TOKENS - ids_of(transcript(0)).numel() + 1)
    ids, generator = ids_of(prompt), torch.Generator().manual_seed(0)
    vectors = torch.randn(4, model.d_model, generator=generator) / model.d_model**0.5
    probes = {
        str(layer): cm.Probe(cm.Site("resid_post", layer).name, vector)
        for layer, vector in zip((8, 14, 20), vectors, strict=False)
    }
    threshold = float(probes["14"](cm.cache(model, prompt, at="all", layers=14))[0].median())
    direction = cm.Direction("blocks.16.hook_resid_post", vectors[3])
    conditions = {"gated": cm.steer(direction, 8.0, when=probes["14"].above(threshold))}

    def credmech() -> cm.Reply:
        found = cm.replies(model, prompt, conditions, record=probes, max_new_tokens=NEW_TOKENS)
        return found["gated"][0]

    def plain() -> torch.Tensor:
        return model.hf.generate(ids, max_new_tokens=NEW_TOKENS, do_sample=False)[0, ids.numel() :]

    print(f"{NEW_TOKENS} tokens after {ids.numel()}")
    plain_seconds, seconds = race(
        {"plain generate": plain, "recorded and gated": credmech}
    ).values()
    reply = credmech()
    assert len(reply.token_ids) == len(plain()) == NEW_TOKENS
    share = float((reply.recorded["14"] > threshold).float().mean())
    print(f"  {seconds / plain_seconds:.2f}x; the gate was open at {share:.0%} of the reply")


def hide_passages() -> None:
    starts = range(0, PASSAGES * PASSAGE_TOKENS, PASSAGE_TOKENS)
    texts = [model.tokenizer.decode(news[start : start + PASSAGE_TOKENS]) for start in starts]
    content = "\n".join([*texts, "Is this reporting credible? Answer Yes or No."])
    spans = {f"passage {number}": text for number, text in enumerate(texts)}
    prompt = cm.Prompt([{"role": "user", "content": content}], spans=spans)
    ids, (yes, no) = ids_of(prompt), model.tokenizer.convert_tokens_to_ids(["Yes", "No"])
    masks = torch.ones(1 + PASSAGES, 1, ids.numel(), dtype=torch.long, device=model.device)
    for mask, name in zip(masks[1:], spans, strict=True):
        mask[0, model.positions(prompt, name)] = 0

    def credmech() -> torch.Tensor:
        return cm.sweep_passages(model, prompt, cm.LogitDiff("Yes", "No")).effect[0]

    def last_logits(**inputs: torch.Tensor) -> torch.Tensor:
        return model.hf(ids, **inputs, logits_to_keep=1, use_cache=False).logits[0, -1].float()

    def plain() -> list[torch.Tensor]:
        return [last_logits() for _ in masks]

    def by_hand() -> torch.Tensor:
        logits = torch.stack([last_logits(attention_mask=mask) for mask in masks]).cpu()
        scores = logits[:, yes] - logits[:, no]
        return scores[1:] - scores[0]

    print(f"{PASSAGES} passages of {PASSAGE_TOKENS} tokens, in {ids.numel()}")
    jobs = {"six plain passes": plain, "six masks by hand": by_hand, "sweep_passages": credmech}
    plain_seconds, hand_seconds, seconds = race(jobs).values()
    flops = []
    for job in (plain, credmech):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            job()
        flops.append(counter.get_total_flops())
    with torch.no_grad():
        gap = float((credmech() - by_hand()).abs().max())
    print(f"  {seconds / plain_seconds:.2f}x the plain passes' time, and", end=" ")
    print(f"{flops[1] / flops[0]:.2f}x their FLOPs; {seconds / hand_seconds:.2f}x the masks' time")
    print(f"  the effects differ from the masks' by {gap:.1e}")


watch_and_gate()
hide_passages()
