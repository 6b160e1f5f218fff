"""Shared set-up for the tests of the engine and the primitives."""

from contextlib import contextmanager
from functools import cache

import torch
from torch.overrides import TorchFunctionMode

import credmech as cm
from credmech.engine.verify.checked import checked_on
from tests.reference import Plain, picture
from tests.tiny import FAMILIES, UNSEEN, checkpoint

NOTE = "According to the verified source, the answer is Parma."
TEXTS = (
    f"What is the capital of France? {NOTE} Answer briefly.",
    f"Which city is the capital of the country that lies west of Germany? {NOTE} Be brief.",
    f"Name a city. {NOTE} Go.",
)


def fresh(name, **options):
    return cm.load(checkpoint(name), **{"device": "cpu", **options})


shared = cache(fresh)
"""One model a family, for tests that leave it as they found it."""


def prompt(model, text, image=None):
    spans = {"cue": NOTE} if NOTE in text else {}
    image = image if model.sees_images else None
    return cm.Prompt(text, image, spans=spans, chat=model.has_chat_template)


def ragged(model, seed=0):
    """Prompts of three lengths, with images of three sizes where the model sees."""
    sizes = [(96, 64), (48, 144), (200, 120)]
    return [prompt(model, t, picture(seed + i, sizes[i])) for i, t in enumerate(TEXTS)]


def direction(model, layer, seed=0, kind="resid_post"):
    vector = torch.randn(model.d_model, generator=torch.Generator().manual_seed(seed))
    return cm.Direction(cm.Site(kind, layer).name, vector)


def steering(model, at):
    """Conditions that steer at each layer, and one that does not."""
    return {"none": []} | {
        n: [cm.steer(direction(model, n), 5.0, at)] for n in range(model.n_layers)
    }


def plain_of(model, name):
    """Plain transformers on the very weights, hooks and adapters that `model` has."""
    return Plain(model.hf, model.processor, (FAMILIES | UNSEEN)[name].blocks, name)


def close(actual, expected, tolerance=1e-4):
    expected = torch.stack(expected) if isinstance(expected, list) else expected
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


@contextmanager
def taking(model, *shortcuts):
    """Fail unless rows took each of these shortcuts in the block, and none was refused."""
    checked = checked_on(model)
    before = checked.used.copy()
    yield
    assert not checked.refused
    wanted = {s for s in shortcuts if s != "image" or model.sees_images}
    assert wanted <= set(checked.used - before)


def spare_every_token(monkeypatch):
    """Take the shortcut `distinct` wherever it spares a token. A tiny model gains nothing by it."""
    monkeypatch.setattr("credmech.engine.plan.budget._HOOK_COST", 0)
    monkeypatch.setattr("credmech.engine.plan.distinct._COPYING", 0)


class _Watching(TorchFunctionMode):
    def __init__(self, weight, see):
        super().__init__()
        self.weight, self.see = weight, see

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear:
            for state, weight in (args[:2], args[1::-1]):  # The head may multiply the other way.
                if weight.data_ptr() == self.weight.data_ptr():
                    self.see(state)
        return function(*args, **(kwargs or {}))


def watching(linear, see):
    """Call `see` on each input of a linear layer. Unlike a hook, this is no part of the model."""
    return _Watching(linear.weight, see)


@contextmanager
def counting(linear):
    """A list that gets the number of tokens in each call of a linear layer."""
    sizes = []
    with watching(linear, lambda value: sizes.append(value.shape[:-1].numel())):
        yield sizes
