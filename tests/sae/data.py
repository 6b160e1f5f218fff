"""Planted data and hand-made SAEs for the SAE tests."""

import functools
from os.path import commonprefix

import torch
from sae_lens import SAE
from torch.nn.functional import normalize

import credmech as cm
from tests.tiny import checkpoint

SITE = "blocks.1.hook_resid_post"
TEXT = "the cat sat on a mat while two dogs ran past our old red house in May"
WORDS = TEXT.split()


def planted(n, directions=256, d=64, active=4):
    """Rows that are each a sum of a few of some unit directions, and those directions."""
    generator = torch.Generator().manual_seed(1234)
    dictionary = normalize(torch.randn(directions, d, generator=generator))
    chosen = torch.rand(n, directions, generator=generator).topk(active).indices
    sizes = torch.rand(n, active, 1, generator=generator) + 0.5
    return (dictionary[chosen] * sizes).sum(1), dictionary


def fvu(x, reconstruction):
    return float((reconstruction - x).detach().square().sum() / (x - x.mean(0)).square().sum())


def sentences(n):
    generator = torch.Generator().manual_seed(0)
    picks = torch.randint(len(WORDS), (n, 8), generator=generator).tolist()
    return [" ".join(WORDS[w] for w in row[: 4 + i % 5]) for i, row in enumerate(picks)]


@functools.cache
def tiny(family="gpt2"):
    return cm.load(checkpoint(family))


def foreign(d_in, architecture="topk", metadata=None, **config):
    """An SAE built by SAELens alone, with random weights, non-zero biases and uneven norms."""
    torch.manual_seed(0)
    given = {"d_in": d_in, "d_sae": 2 * d_in, "k": 5, "architecture": architecture, **config}
    sae = SAE.from_dict({**given, "metadata": {"hook_name": SITE, **(metadata or {})}})
    for parameter in sae.parameters():
        parameter.data = 0.1 * torch.randn_like(parameter)
    return sae.requires_grad_(False)


def identity(d):
    """An SAE whose feature i is the positive part of input i."""
    sae = foreign(d, "standard", d_sae=d)
    state = {"W_enc": torch.eye(d), "W_dec": torch.eye(d)}
    sae.load_state_dict({**state, "b_enc": torch.zeros(d), "b_dec": torch.zeros(d)})
    return sae


def hooked(model, text, change=None, layer=1):
    """Plain GPT-2 under a torch hook on one block: its logits and loss, and that block's output."""
    seen = []

    def hook(module, inputs, output):
        seen.append(output[0].clone())
        return output if change is None else change(output[0])[None]

    ids = model.tokenizer(text, return_tensors="pt")["input_ids"]
    with model.hf.transformer.h[layer].register_forward_hook(hook), torch.no_grad():
        return model.hf(ids, labels=ids), seen[0]


def new_rows(model, held_out, training):
    """Plain transformers' rows of some texts, less each start that a training text has too."""
    ours, theirs = (model.tokenizer(texts)["input_ids"] for texts in (held_out, training))
    seen = [max(len(commonprefix([ids, other])) for other in theirs) for ids in ours]
    return torch.cat([hooked(model, text)[1][n:] for text, n in zip(held_out, seen, strict=True)])
