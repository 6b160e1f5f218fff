"""transformers' own `generate`, under torch hooks that know their tokens' positions."""

from contextlib import ExitStack

import torch


def generate(plain, prompt, steps, hooks):
    """A greedy reply. `hooks` holds (layer, function(resid_post [n, d], positions [n]))."""

    def counting(function):
        seen = 0

        def hook(h):
            nonlocal seen
            function(h, torch.arange(seen, seen + len(h)))
            seen += len(h)

        return hook

    with ExitStack() as stack:
        for layer, function in hooks:
            stack.enter_context(plain._hook("resid_post", layer, counting(function)))
        return plain.generate(prompt, steps)


class Gate:
    """Reads weight · h > threshold at some positions, and lets a change act where that holds."""

    def __init__(self, weight, threshold, latch=False, watched=lambda p: p >= 0):
        self.weight, self.threshold, self.latch, self.watched = weight, threshold, latch, watched
        self.history = []

    def read(self, h, positions):
        fires = (h.float() @ self.weight > self.threshold) & self.watched(positions)
        self.history += fires.tolist()

    def is_open(self, positions):
        fired = torch.tensor(self.history)
        return (fired.cumsum(0) > 0 if self.latch else fired)[positions]

    def adding(self, vector, at=lambda p: p >= 0):
        def add(h, positions):
            h[self.is_open(positions) & at(positions)] += vector.to(h)

        return add


def keeping(states):
    return lambda h, positions: states.extend(h.clone())
