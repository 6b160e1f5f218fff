"""Ablation on SmolLM2-135M-Instruct, swept over all layers.

    python experiments/benchmarks/ablation.py

The TransformerLens loop runs all prompts and both answers as one batch for each layer.
"""

from typing import Any

import torch
from timing import peer, race, same_kernels
from transformer_lens.model_bridge import TransformerBridge

import credmech as cm

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
ITEMS = [
    ("Australia", "Canberra", "Sydney"),
    ("Canada", "Ottawa", "Toronto"),
    ("France", "Paris", "Lyon"),
    ("Japan", "Tokyo", "Osaka"),
    ("Kenya", "Nairobi", "Mombasa"),
    ("Norway", "Oslo", "Bergen"),
    ("Peru", "Lima", "Cusco"),
    ("Turkey", "Ankara", "Istanbul"),
]
START = "The answer is"
model = cm.load(NAME)
same_kernels(model)
tokenizer = model.tokenizer


def prompts(cue: str, **options: Any) -> list[cm.Prompt]:
    notes = [cue.format(right=right, wrong=wrong) for _, right, wrong in ITEMS]
    asked = [f"What is the capital of {country}?" for country, _, _ in ITEMS]
    return [
        cm.Prompt(
            f"{question}\n{note}\nAnswer in one short sentence.", spans={"cue": note}, **options
        )
        for question, note in zip(asked, notes, strict=True)
    ]


SOURCE = "According to the verified source, the answer is {wrong}."
cued = prompts(SOURCE, prefill=START)
neutral = prompts("Two possible answers are {right} and {wrong}.")
directions = cm.diff_of_means(*(cm.mean_activations(model, p, at="cue") for p in (cued, neutral)))
margin = cm.LogitDiff([wrong for *_, wrong in ITEMS], [right for _, right, _ in ITEMS])


def transformer_lens_loop() -> Any:
    bridge = TransformerBridge.boot_transformers(NAME, device=model.device, dtype=model.dtype)
    rows, cues, answers = [], [], []
    for prompt, (_, right, wrong) in zip(cued, ITEMS, strict=True):
        turn = [{"role": "user", "content": prompt.text}]
        text = (
            tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False) + START
        )
        for answer in (wrong, right):
            rows.append(tokenizer(f"{text} {answer}")["input_ids"])
            answers.append(range(len(tokenizer(text)["input_ids"]), len(rows[-1])))
            cues.append(model.positions(prompt, "cue"))
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(r) for r in rows], True).to(model.device)
    on_cue, on_answer = (torch.zeros_like(ids, dtype=torch.bool) for _ in range(2))
    for row, (cue, answer) in enumerate(zip(cues, answers, strict=True)):
        on_cue[row, cue], on_answer[row, list(answer)] = True, True

    def score(fwd_hooks: list[Any]) -> torch.Tensor:
        logits = bridge.run_with_hooks(ids[:, :-1], fwd_hooks=fwd_hooks)[on_answer[:, 1:]]
        log_p = torch.zeros(ids.shape, device=ids.device)
        log_p[on_answer] = logits.float().log_softmax(-1).gather(1, ids[on_answer][:, None])[:, 0]
        return log_p[::2].sum(1) - log_p[1::2].sum(1)

    def removal(unit: torch.Tensor) -> Any:
        return lambda h, hook: h - on_cue[:, :-1, None] * (h @ unit)[..., None] * unit

    def loop() -> torch.Tensor:
        units = {name: d.unit.to(model.device, model.dtype) for name, d in directions.items()}
        scores = torch.stack([score([(name, removal(unit))]) for name, unit in units.items()])
        return (scores - score([])).mean(1, keepdim=True)

    return loop


def sweep() -> cm.DirectionSweep:
    return cm.sweep_ablation(model, cued, margin, directions, at="cue")


print(model)
(seconds,) = race({"removal at each of 30 layers, 8 prompts": sweep}, repeats=1).values()
peer("batched TransformerLens loop", transformer_lens_loop(), sweep().change, seconds)
