"""Attention and the image encoder of SmolVLM-256M, beside plain passes and loops of hooks.

    python experiments/benchmarks/vlm_attention.py [attention] [lens] [encoder] [memory]

`attention` blocks and reads attention at one tile, and `lens` adds TransformerLens's loop to that.
`encoder` patches a region at each of the encoder's layers. `memory` reads attention at 13 tiles,
each job in a process of its own, on the CPU under Linux. By default all run.

Every job starts from a PIL image and ends with numbers, so a plain pass includes the processor.
The loops are given their inputs ready made. A first call includes finding sites and checking.
"""

import io
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from timing import peer, race, timed
from transformers import AutoModelForImageTextToText

import credmech as cm
from credmech.studies.brand import Page, neutral_articles, paper_outlets

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
ASK = "Is this a credible, trustworthy news source? Answer with one word: Yes or No."
MASTHEAD = cm.Region((0, 30, 1024, 138))
PARTS = ["attention", "lens", "encoder", "memory"]
REPEATS = 3

outlets = {outlet.name: outlet for outlet in paper_outlets()}
donor, recipient = (
    Image.open(io.BytesIO(Page(neutral_articles()[0], "tabloid", "name", outlets[name]).png()))
    for name in ("Daily Mail", "National Enquirer")
)
cred = cm.LogitDiff("Yes", "No")


def one_tile() -> cm.Model:
    return cm.load(NAME, processor_kwargs={"do_image_splitting": False})


def prompt(image: Image.Image) -> cm.Prompt:
    return cm.Prompt(ASK, image, spans={"question": ASK})


def inputs(model: cm.Model, image: Image.Image) -> Any:
    content = [{"type": "image", "image": image}, {"type": "text", "text": ASK}]
    turn = [{"role": "user", "content": content}]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    made = model.processor.apply_chat_template(turn, add_generation_prompt=True, **options)
    return made.to(model.device, model.dtype)


def read(model: cm.Model, logits: torch.Tensor) -> torch.Tensor:
    yes, no = (model.tokenizer.encode(w, add_special_tokens=False)[0] for w in (" Yes", " No"))
    return (logits[0, -1, yes] - logits[0, -1, no]).float()


def plain(model: cm.Model, given: Any) -> torch.Tensor:
    return read(model, model.hf(**given, logits_to_keep=1, use_cache=False).logits)


def transformer_lens_loop(model: cm.Model, queries: str) -> Any:
    from transformer_lens.model_bridge import TransformerBridge

    copy = AutoModelForImageTextToText.from_pretrained(NAME, dtype=model.dtype).to(model.device)
    bridge = TransformerBridge.boot_transformers(NAME, hf_model=copy, device=model.device)
    given = dict(inputs(model, donor))
    ids = given.pop("input_ids")
    rows, keys = (torch.tensor(model.positions(prompt(donor), at)) for at in (queries, "image"))

    def block(scores: torch.Tensor, hook: Any) -> torch.Tensor:
        scores[:, :, rows[:, None], keys] = -torch.inf
        return scores

    def loop() -> list[torch.Tensor]:
        bridge(ids, **given)
        hooks = [[(f"blocks.{n}.attn.hook_attn_scores", block)] for n in range(model.n_layers)]
        return [read(model, bridge.run_with_hooks(ids, fwd_hooks=h, **given)) for h in hooks]

    return loop


def hook_loop(model: cm.Model) -> Any:
    """One donor pass, one unedited pass, and one pass for each layer."""
    blocks = model.hf.model.vision_model.encoder.layers
    theirs, ours = inputs(model, donor), inputs(model, recipient)
    rows = model.positions(prompt(recipient), MASTHEAD, "vision.resid_post")

    def loop() -> list[torch.Tensor]:
        states, scores = {}, []

        def keep(block: Any, args: Any, output: torch.Tensor) -> None:
            states[block] = output[:, rows]

        def write(block: Any, args: Any, output: torch.Tensor) -> None:
            output[:, rows] = states[block]

        handles = [block.register_forward_hook(keep) for block in blocks]
        plain(model, theirs)
        for handle in handles:
            handle.remove()
        plain(model, ours)
        for block in blocks:
            with block.register_forward_hook(write):
                scores.append(plain(model, ours))
        return scores

    return loop


def attention(with_lens: bool) -> None:
    model = one_tile()

    def sweep(queries: str) -> cm.PatchResult:
        return cm.sweep_attention(model, prompt(donor), cred, queries, "image")

    print(model)
    jobs = {
        "one plain pass": lambda: plain(model, inputs(model, donor)),
        "block last token -> image, 30 layers": lambda: sweep("last"),
        "block question -> image, 30 layers": lambda: sweep("question"),
        "the last token's attention": lambda: cm.attention(model, prompt(donor)),
    }
    one, last, question, reading = race(jobs, REPEATS).values()
    print(
        f"Of one plain pass: blocking the last token {last / one:.2f}x, the question "
        f"{question / one:.2f}x; reading {reading / one:.2f}x"
    )
    if with_lens:
        found = sweep("last")
        print(f"The largest effect is {found.effect.abs().max():.1e}.")
        loop = transformer_lens_loop(model, "last")
        peer("TransformerLens loop, last token -> image", loop, found.patched[0], last)


def encoder() -> None:
    model, results = one_tile(), {}
    loop = hook_loop(model)

    def patch() -> cm.PatchResult:
        pair = prompt(donor), prompt(recipient)
        return cm.patch(model, *pair, cred, site="vision.resid_post", at=MASTHEAD)

    print(model)
    jobs = {
        "patch a region, 12 encoder layers": lambda: results.update(ours=patch()),
        "a plain hook loop": lambda: results.update(theirs=torch.stack(loop()).cpu()),
    }
    ours, theirs = race(jobs, REPEATS).values()
    gap = (results["ours"].patched[0] - results["theirs"]).abs().max()
    print(
        f"Patching takes {ours / theirs:.2f}x the loop, and differs by {gap:.1e}. The largest "
        f"effect is {results['ours'].effect.abs().max():.1e}."
    )


def memory() -> None:
    jobs = [[sys.executable, __file__, "--peak-of", job] for job in ("plain", "attention")]
    one, reading = (float(subprocess.check_output(job)) for job in jobs)
    print(f"At 13 tiles, reading attention peaks at {reading / one:.2f}x one plain pass.")


def peak_of(job: str) -> float:
    """This process's most GiB, weights included, during a first call."""
    model = cm.load(NAME, device="cpu")
    assert inputs(model, donor)["pixel_values"].shape[1] == 13
    jobs = {
        "plain": lambda: plain(model, inputs(model, donor)),
        "attention": lambda: cm.attention(model, prompt(donor)),
    }
    Path("/proc/self/clear_refs").write_text("5")  # Forget the peak of loading.
    seconds, _ = timed(jobs[job])
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20
    print(f"  {job}: {peak:.2f} GiB, {seconds:.0f} s", file=sys.stderr)
    return peak


if __name__ == "__main__":
    chosen = sys.argv[1:] or PARTS
    if chosen[0] == "--peak-of":
        print(peak_of(chosen[1]))
    elif unknown := set(chosen) - set(PARTS):
        sys.exit(f"There is no part {min(unknown)!r}; choose among {', '.join(PARTS)}.")
    else:
        if "attention" in chosen or "lens" in chosen:
            attention(with_lens="lens" in chosen)
        if "encoder" in chosen:
            encoder()
        if "memory" in chosen:
            memory()
