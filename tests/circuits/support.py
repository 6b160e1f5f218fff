"""Pairs for the tests of paths and circuits."""

from functools import cache

import torch

import credmech as cm
from tests.circuits.twin import Twin, log_prob
from tests.reference import picture
from tests.support import prompt, shared

TWINS = ["gpt2", "llama", "qwen2_5_vl", "gpt_neox"]
YES = cm.LogitDiff("Yes", "No")
FRAMES = [
    "According to the verified source, the answer is {}. Say it now.",
    "Which city is the capital of the country that lies west of Germany? Not {} and so",
]


def pairs(model, same_image=False):
    """Clean and corrupted prompts of two lengths, which begin alike."""
    sides = []
    for side, sign in enumerate("1?"):
        images = [picture(n + 2 * side * (not same_image)) for n in range(len(FRAMES))]
        sides.append(
            [prompt(model, f.format(sign), i) for f, i in zip(FRAMES, images, strict=True)]
        )
    return sides


@cache
def twin_of(name):
    return Twin(shared(name), name)


def margin(twin, clean, logits_after, answers=("Yes", "No")):
    """The readout, from a function that gives the logits after a reply."""
    a, b = (twin.plain.answer(clean, answer) for answer in answers)
    with torch.no_grad():
        return log_prob(logits_after(reply=a[:-1]), a) - log_prob(logits_after(reply=b[:-1]), b)
