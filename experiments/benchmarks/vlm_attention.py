"""Attention and the image encoder of SmolVLM-256M, beside plain passes and loops of hooks.

    python experiments/benchmarks/vlm_attention.py [attention] [lens] [encoder] [memory]

`attention` blocks and reads attention at one tile, and `lens` adds TransformerLens's loop to that.
`encoder` patches a region at each of the encoder's layers. `memory` reads attention at 13 tiles,
each job in a process of its own, on the CPU under Linux. By default all run.

Every job starts from a PIL image and ends with numbers, so a plain pass includes the processor.
The loops are given their inputs ready made. A first call includes finding sites and checking.
"""

import subprocess
import sys
from typing import Any

import torch
from PIL import Image
from smolvlm import ASK, NAME, copy_of, inputs, one_tile, pages, plain_pass, yes_minus_no
from timing import peak_mib, peer, race, reset_peak_memory, timed

import credmech as cm

MASTHEAD = cm.Region((0, 30, 1024, 138))
PARTS = ["attention", "lens", "encoder", "memory"]
REPEATS = 3

donor, recipient = pages()
cred = cm.LogitDiff("Yes", "No")


def prompt(image: Image.Image) -> cm.Prompt:
    return cm.Prompt(ASK, image, spans={"question": ASK})


def transformer_lens_loop(model: cm.Model, queries: str) -> Any:
    from transformer_lens.model_bridge import TransformerBridge

    bridge = TransformerBridge.boot_transformers(NAME, hf_model=copy_of(model), device=model.device)
    batch = dict(inputs(model, donor))
    ids = batch.pop("input_ids")
    rows, keys = (torch.tensor(model.positions(prompt(donor), at)) for at in (queries, "image"))

    def block(scores: torch.Tensor, hook: Any) -> torch.Tensor:
        scores[:, :, rows[:, None], keys] = -torch.inf
        return scores

    def loop() -> list[torch.Tensor]:
        bridge(ids, **batch)
        hooks = [[(f"blocks.{n}.attn.hook_attn_scores", block)] for n in range(model.n_layers)]
        return [
            yes_minus_no(model, bridge.run_with_hooks(ids, fwd_hooks=h, **batch)) for h in hooks
        ]

    return loop


def hook_loop(model: cm.Model) -> Any:
    """One donor pass, one unedited pass, and one pass for each layer."""
    blocks = model.hf.model.vision_model.encoder.layers
    donor_batch, recipient_batch = inputs(model, donor), inputs(model, recipient)
    rows = model.positions(prompt(recipient), MASTHEAD, "vision.resid_post")

    def loop() -> list[torch.Tensor]:
        states, scores = {}, []

        def keep(block: Any, args: Any, output: torch.Tensor) -> None:
            states[block] = output[:, rows]

        def write(block: Any, args: Any, output: torch.Tensor) -> None:
            output[:, rows] = states[block]

        handles = [block.register_forward_hook(keep) for block in blocks]
        plain_pass(model, donor_batch)
        for handle in handles:
            handle.remove()
        plain_pass(model, recipient_batch)
        for block in blocks:
            with block.register_forward_hook(write):
                scores.append(plain_pass(model, recipient_batch))
        return scores

    return loop


def attention(with_lens: bool) -> None:
    model = one_tile()

    def sweep(queries: str) -> cm.PatchResult:
        return cm.sweep_attention(model, prompt(donor), cred, queries, "image")

    print(model)
    jobs = {
        "one plain pass": lambda: plain_pass(model, inputs(model, donor)),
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
        result = sweep("last")
        print(f"The largest effect is {result.effect.abs().max():.1e}.")
        loop = transformer_lens_loop(model, "last")
        peer("TransformerLens loop, last token -> image", loop, result.patched[0], last)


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
    patch_seconds, loop_seconds = race(jobs, REPEATS).values()
    gap = (results["ours"].patched[0] - results["theirs"]).abs().max()
    print(
        f"Patching takes {patch_seconds / loop_seconds:.2f}x the loop, and differs by {gap:.1e}. "
        f"The largest effect is {results['ours'].effect.abs().max():.1e}."
    )


def memory() -> None:
    jobs = [[sys.executable, __file__, "--peak-of", job] for job in ("plain", "attention")]
    one, reading = (float(subprocess.check_output(job)) for job in jobs)
    print(f"At 13 tiles, reading attention peaks at {reading / one:.2f}x one plain pass.")


def peak_of(job: str) -> float:
    """This process's peak memory in GiB, weights included, during a first call."""
    model = cm.load(NAME, device="cpu")
    assert inputs(model, donor)["pixel_values"].shape[1] == 13
    jobs = {
        "plain": lambda: plain_pass(model, inputs(model, donor)),
        "attention": lambda: cm.attention(model, prompt(donor)),
    }
    reset_peak_memory()
    seconds, _ = timed(jobs[job])
    peak = peak_mib() / 2**10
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
