"""Every primitive on SmolLM2-135M, beside a loop of plain transformers and beside its floor.

    python experiments/benchmarks/api.py [PRIMITIVE ...] [--sizes 1x16 64x1000] [--dtypes bfloat16]

It prints the docs' table. Both sides start from text and end with numbers on the CPU, and their
results must agree. A floor is the bare passes that no exact method can avoid. A first call is on a
newly wrapped model, so it pays for the engine's probes and checks. `--profile` shows where later
calls spend their time.
"""

import argparse
import cProfile
import gc
import pstats
import random
import statistics
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from plain_loops import Loops
from timing import same_kernels, timed
from torch import Tensor

import credmech as cm
from credmech.model.text.chat.template import TurnEnds

NAME, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 16
SIZES = ["1x16", "64x16", "1x1000", "64x1000"]
WORDS = ["the", "of", "city", "river", "said", "new", "bridge", "council", "met", "on", "to", "a"]
READOUT = cm.LogitDiff(" yes", " no")
CPU_TOKENS, CPU_BLOCKS = 20_000, 3
"""On a CPU, a case with more tokens than this runs on the first few blocks only."""
SECONDS, MOST_ROUNDS = 3.0, 15
"""Later calls are repeated for about this long, in turns with the loop and the floor."""


@dataclass(frozen=True)
class Case:
    """Three ways to do one job. credmech's is given a model, and the others are given nothing."""

    ours: Callable[[cm.Model], Any]
    loop: Callable[[], Tensor]
    floor: Callable[[], Any]


def cases(model: cm.Model, n_prompts: int, n_tokens: int) -> dict[str, Case]:
    """The prompts are random words, so that they share no prefix."""
    rng, tokenizer = random.Random(0), model.tokenizer
    texts, donors = (
        ["".join(f" {w}" for w in rng.choices(WORDS, k=n_tokens)) for _ in range(n_prompts)]
        for _ in range(2)
    )
    layers = [model.n_layers * sixths // 6 for sixths in (1, 3, 5)]
    loops = Loops(model.hf, tokenizer(" yes no")["input_ids"], layers)
    vector = torch.randn(model.d_model, generator=torch.Generator().manual_seed(0))
    steering = {
        n: cm.steer(cm.Direction(cm.Site("resid_post", n).name, vector), 4.0, "last")
        for n in layers
    }
    step = (4 * vector / vector.norm()).to(model.device, model.dtype)
    tokens_a_batch = 2048 if model.device.type == "cpu" else 16384

    def over(method: Any, *roles: list[str], tokens: int = tokens_a_batch, **options: Any) -> Any:
        def loop() -> Tensor:
            ids = [torch.tensor(tokenizer(role)["input_ids"]).to(model.device) for role in roles]
            batches = zip(*(role.split(max(1, tokens // n_tokens)) for role in ids), strict=True)
            with loops.head_in_fp32():
                return torch.cat([method(*batch, **options) for batch in batches]).cpu()

        return loop

    def reply_ids(model: cm.Model) -> Tensor:
        model.prompt_encoder.template.turn_ends = TurnEnds()  # Neither side may stop early.
        replies = cm.replies(model, texts, {0: []}, max_new_tokens=NEW_TOKENS)[0]
        return torch.tensor([reply.token_ids for reply in replies])

    one_pass, two_passes = over(loops.blocks_only, texts), over(loops.blocks_only, texts + donors)
    replying = {"n_tokens": NEW_TOKENS, "tokens": 4 * tokens_a_batch}
    return {
        "score": Case(lambda m: cm.score(m, texts, READOUT), over(loops.score, texts), one_pass),
        "token_loss": Case(
            lambda m: torch.stack(cm.token_loss(m, texts)),
            over(loops.token_loss, texts),
            over(lambda ids: model.hf(input_ids=ids, use_cache=False).logits[:, 0, 0], texts),
        ),
        "cache": Case(
            lambda m: torch.stack(list(cm.cache(m, texts).values()), 1),
            over(loops.cache, texts),
            one_pass,
        ),
        "attention": Case(
            lambda m: torch.stack(cm.attention(m, texts).weights),
            over(loops.attention, texts),
            one_pass,
        ),
        "logit_lens": Case(
            lambda m: cm.logit_lens(m, texts, READOUT).values.T,
            over(loops.logit_lens, texts),
            one_pass,
        ),
        "direct_effects": Case(
            lambda m: cm.direct_effects(m, texts, READOUT, "mlp_out").values,
            over(loops.direct_effects, texts),
            one_pass,
        ),
        "sweep": Case(
            lambda m: cm.sweep(m, texts, READOUT, {"none": []} | steering).values.T,
            over(loops.sweep, texts, vector=step),
            one_pass,
        ),
        "knock_out": Case(
            lambda m: effects(cm.knock_out(m, texts, READOUT, "mlp_out", to="zero", layers=layers)),
            over(loops.knock_out, texts),
            one_pass,
        ),
        "patch": Case(
            lambda m: effects(cm.patch(m, donors, texts, READOUT, layers=layers)),
            over(loops.patch, texts, donors),
            two_passes,
        ),
        "patch_by_gradient": Case(
            lambda m: effects(
                cm.patch(m, donors, texts, READOUT, layers=layers, method="gradient")
            ),
            over(loops.patch_by_gradient, texts, donors),
            two_passes,
        ),
        "generate": Case(
            reply_ids,
            over(loops.generate, texts, **replying),
            over(loops.steps_only, texts, **replying),
        ),
    }


def effects(result: cm.PatchResult) -> Tensor:
    return result.patched - result.recipient[:, None]


def require_agreement(ours: Tensor, expected: Tensor, is_low: bool) -> None:
    """In 16 bits both sides round, and two replies may part at a close choice."""
    if not expected.is_floating_point():
        assert (ours == expected).float().mean() > (0.4 if is_low else 0.99)
        return
    allowed = (
        0.1 * expected.norm() + 0.2 * expected.numel() ** 0.5 if is_low else 1e-3 * expected.norm()
    )
    assert (ours - expected).norm() <= allowed, (ours, expected)


def measure(case: Case, loaded: cm.Model, is_profiled: bool) -> list[str]:
    """The loop's seconds, our first and later calls over those, and later calls over the floor."""
    model = cm.wrap(loaded.hf, loaded.tokenizer)
    first, ours = timed(lambda: case.ours(model))
    rounds: list[list[float]] = []
    while len(rounds) < MOST_ROUNDS and sum(map(sum, rounds)) < SECONDS:
        loop_seconds, expected = timed(case.loop)
        rounds.append([loop_seconds, timed(lambda: case.ours(model))[0], timed(case.floor)[0]])
    require_agreement(ours, expected, model.in_low_precision)
    if is_profiled:
        with cProfile.Profile() as profile:
            timed(lambda: case.ours(model))
        pstats.Stats(profile).sort_stats("cumulative").print_stats(r"credmech/|built-in", 45)
    loop, later, floor = map(statistics.median, zip(*rounds, strict=True))
    return [
        f"{loop:.3g}",
        *(f"{ratio:.2f}" for ratio in (first / loop, later / loop, later / floor)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("primitives", nargs="*")
    parser.add_argument("--sizes", nargs="+", default=SIZES, help="prompts x tokens")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--profile", action="store_true")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "transfer is undefined")
    columns = [
        f"{d}: {c}" for d in args.dtypes for c in ("loop, s", "first", "later", "over floor")
    ]
    print("| Primitive | Prompts × tokens |", " | ".join(columns), "|")
    print("|---" * (2 + len(columns)) + "|")
    for size in args.sizes:
        n_prompts, n_tokens = map(int, size.split("x"))
        is_cut = n_prompts * n_tokens > CPU_TOKENS and not torch.cuda.is_available()
        options = {"num_hidden_layers": CPU_BLOCKS} if is_cut else {}
        models = [cm.load(NAME, dtype=dtype, **options) for dtype in args.dtypes]
        for model in models:
            model.hf.requires_grad_(False)
            model.tokenizer.eos_token = model.hf.generation_config.eos_token_id = None
        gc.collect()
        gc.freeze()  # Or a collection of the libraries' objects would land in some timing.
        by_dtype = [cases(model, n_prompts, n_tokens) for model in models]
        for name in args.primitives or by_dtype[0]:
            cells = []
            for model, by_name in zip(models, by_dtype, strict=True):
                same_kernels(model)
                cells += measure(by_name[name], model, args.profile)
            print(f"| `{name}` | {n_prompts} × {n_tokens:,} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
