"""Split a readout into what each head, MLP or neuron writes straight to it.

With the final norm's scale held at the run's own, a difference of logits is u · stream + a
constant, and the stream is a sum of parts. A norm after a branch is held in the same way.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from credmech.circuits.admission import last_stream, require_sum, tower_of
from credmech.circuits.effects import DirectEffects
from credmech.circuits.norms import HeldNorm, Vectors
from credmech.engine import Engine, Job, Tap, Work, answer_positions, reading_row, require_model
from credmech.engine.run.head import can_unembed, unembed
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.hooks.computed import agrees
from credmech.model.hooks.torch_hooks import Stop
from credmech.model.sites.flow import scale_of
from credmech.model.text.encoded import Encoded
from credmech.prompts import Prompts, as_prompts
from credmech.prompts.labels import groups_in, labels_of
from credmech.readouts import KL, LogProb, Readout, require_fit
from credmech.readouts.readings import Reading
from credmech.sites import Site

_BRANCHES = {"z": "attn_out", "attn_out": "attn_out", "post": "mlp_out", "mlp_out": "mlp_out"}
_NAMES = {"attn_out": "attention", "mlp_out": "mlp"}
_PROMPTS_AT_ONCE = 64
_TOLERANCE, _ROUNDINGS = 1e-4, 2
"""Of the size of a sum's terms: a share, and so many times the format's eps."""
_LINEAR = "Use a LogitDiff of two answers of one token, or another linear function of the logits."


def direct_effects(
    model: Model,
    prompts: Prompts,
    readout: Readout,
    site: str = "z",
    *,
    groups: str | None = None,
    reuse: bool = True,
    batch_size: int | None = None,
) -> DirectEffects:
    """What each head, MLP or neuron adds to the readout through the final norm, and no other way.

    `effect` is `[layer, head]` at `"z"`, `[layer, neuron]` at `"post"`, and `[layer]` at
    `"attn_out"` and `"mlp_out"`. With the `parts` beside them they sum to the score, for every
    prompt. A readout that is not linear in the logits, such as a `LogProb`, is an error.
    """
    require_model(model)
    given, labels = as_prompts(prompts), labels_of(prompts)
    groups_in(labels, groups)
    require_fit(readout, prompts)
    if not isinstance(site, str) or site not in _BRANCHES:
        raise CredmechError(
            f"direct_effects takes one of the sites {list(_BRANCHES)}, not {site!r}."
        )
    if isinstance(readout, LogProb | KL):
        name = type(readout).__name__
        raise CredmechError(f"A {name} is not linear in the logits, so it has no parts. {_LINEAR}")
    with model.anatomy.turn():
        require_sum(model, tower_of(model, "direct_effects"), "direct_effects")
        if not can_unembed(model):
            raise CredmechError(
                f"The logits of {model.name} need more than its last block's output."
            )
        sites = [Site("resid_pre", 0), last_stream(model), *model.sites([*_NAMES, site])]

        def job(engine: Engine, index: int, prompt: Encoded) -> Job[_Run]:
            reading, *others = engine.readings(readout, prompt, index, len(given))
            if others:
                raise _not_linear(prompt.label)
            taps = [Tap(each, answer_positions(prompt, reading.reply)) for each in sites]
            (outcome,) = yield [reading_row(prompt, reading, taps=taps)]
            seen = dict(zip(sites, outcome.taps, strict=True))
            return _Run(index, prompt.label, reading, float(reading.score(outcome.value)), seen)

        runs = (run for _, run in Work(model, job, given, reuse, batch_size).stream())
        found: dict[int, dict[str, Tensor]] = {}
        while some := list(islice(runs, _PROMPTS_AT_ONCE)):
            with torch.inference_mode(False), torch.no_grad():
                found |= _split(model, site, some)
    parts = {name: torch.stack([found[n][name] for n in sorted(found)]) for name in found[0]}
    return DirectEffects(site, parts.pop(site), parts.pop("score"), parts, labels, groups)


@dataclass(frozen=True)
class _Run:
    """One prompt, with what was `seen` at the positions whose logits are read."""

    index: int
    label: str
    reading: Reading
    score: float
    seen: Mapping[Site, Tensor]

    @property
    def reads(self) -> int:
        return len(self.reading.reply) + 1


def _split(
    model: Model, site: str, runs: Sequence[_Run]
) -> Iterator[tuple[int, dict[str, Tensor]]]:
    """Each prompt's parts: at the `site`, and the embedding, the other branch and all biases."""
    seen = {each: torch.cat([run.seen[each] for run in runs]) for each in runs[0].seen}
    final, eps = seen[last_stream(model)], model.anatomy.precision.eps
    norm = HeldNorm.of(lambda states: _normed(model, states), final, eps)
    if norm is None:
        raise CredmechError(f"The final norm of {model.name} is no layer norm or RMS norm.")
    after_norm, constants = _direction(model, runs, final)
    direction, bias = norm.before(after_norm), (after_norm * norm.bias).sum(-1)
    written = {
        kind: torch.stack([seen[Site(kind, n)] for n in range(model.n_layers)], 1)
        for kind in _NAMES
    }
    by_layer = {kind: (values * direction[:, None]).sum(-1) for kind, values in written.items()}
    own = by_layer.pop(_BRANCHES[site])
    if site not in _NAMES:
        units = [_units(model, Site(site, n), seen, direction) for n in range(model.n_layers)]
        width = max(values.shape[1] for values, _ in units)
        own = torch.stack(
            [functional.pad(x, (0, width - x.shape[1]), value=math.nan) for x, _ in units], 1
        )
        bias = bias + torch.stack([each for _, each in units]).sum(0)
    parts = {site: own, "embedding": (seen[Site("resid_pre", 0)] * direction).sum(-1)}
    parts |= {_NAMES[kind]: values.sum(1) for kind, values in by_layer.items()} | {"biases": bias}
    sizes = (direction * final).abs().sum(-1) + (after_norm * norm.bias).abs().sum(-1)
    start = 0
    for run, constant in zip(runs, constants, strict=True):
        reads = slice(start, start := start + run.reads)
        found = {name: values[reads].sum(0) for name, values in parts.items()}
        found["biases"] += constant
        total = sum(float(values.nansum()) for values in found.values())
        size = float(sizes[reads].sum()) + abs(run.score)
        if not abs(total - run.score) <= (_TOLERANCE + _ROUNDINGS * eps) * size:
            raise CredmechError(
                f"The parts of {run.label} sum to {total:.6g}, and it scores {run.score:.6g}: "
                f"{model.name} adds something else to the stream there than attention and MLPs."
            )
        yield run.index, found | {"score": torch.tensor(run.score)}


def _normed(model: Model, states: Vectors) -> Vectors:
    """What the head is given for some outputs of the last block."""
    seen = []

    def keep(value: Tensor) -> Tensor:
        seen.append(value.detach()[:, 0].to("cpu", torch.float32))
        raise Stop

    with suppress(Stop):
        unembed(model, states, keep)
    return seen[0]


def _direction(model: Model, runs: Sequence[_Run], final: Vectors) -> tuple[Vectors, list[float]]:
    """The w and c for which each prompt's score is w · (the head's input) + c."""
    given: list[Tensor] = []

    def track(value: Tensor) -> Tensor:
        given.append(value.detach().float().clone())
        given[0][-1] = 0
        return given[0].requires_grad_()

    def score(run: _Run, logits: Tensor) -> Tensor:
        return run.reading.score(run.reading.reduce(logits, slice(None)).cpu())

    logits, reads = unembed(model, torch.cat([final, final[:1]]), track), [r.reads for r in runs]
    with torch.enable_grad():
        scores = torch.stack(list(map(score, runs, logits[:-1].split(reads))))
        if not scores.requires_grad:
            raise CredmechError("direct_effects needs a readout that torch can differentiate.")
        with torch.autocast(logits.device.type, enabled=False):
            direction = torch.autograd.grad(scores.sum(), given)[0][:-1, 0].cpu()
    at_zero, terms = logits[-1:], (direction * given[0][:-1, 0].cpu()).split(reads)
    constants = [float(score(run, at_zero.expand(run.reads, -1))) for run in runs]
    for run, own, seen, constant in zip(
        runs, terms, logits[:-1].split(reads), constants, strict=True
    ):
        # A maximum or an absolute value is linear on the way from 0, but not past it.
        there, mirrored = score(run, seen) - constant, score(run, 2 * at_zero - seen) - constant
        error = (there - own.sum()).abs() + (there + mirrored).abs()
        if not error <= _TOLERANCE * (own.abs().sum() + abs(constant)):
            raise _not_linear(run.label)
    return direction, constants


def _units(
    model: Model, site: Site, seen: Mapping[Site, Tensor], direction: Vectors
) -> tuple[Float[Tensor, "n unit"], Float[Tensor, " n"]]:
    """The parts of one branch's heads or neurons, and that of its biases."""
    tower, branch = model.anatomy.decoder_tower, Site(_BRANCHES[site.kind], site.layer)
    projection, last = (tower.module(each.kind, site.layer) for each in (site, branch))
    point, eps = tower.usable(branch.kind, site.layer), model.anatomy.precision.eps
    device, bias = tower.device(site.layer), torch.zeros(len(direction))

    def norm_of(states: Vectors) -> Vectors:
        return last(states[None].to(device, model.dtype))[0].to("cpu", torch.float32)

    with model.anatomy.undisturbed():
        scale = scale_of(tower.blocks[site.layer], point, direction)
        direction, given = direction * scale, seen[site].flatten(1).to(device, model.dtype)
        with torch.enable_grad():
            made = projection(given.requires_grad_()[None])[0].to("cpu", torch.float32)
        if not agrees(made * scale, seen[branch], eps):
            is_norm = all(weight.ndim == 1 for weight in last.parameters())
            norm = HeldNorm.of(norm_of, made.detach(), eps) if is_norm else None
            if norm is None or not agrees(norm_of(made) * scale, seen[branch], eps):
                raise CredmechError(
                    f"{branch} is no sum over {site}, with or without a norm after it. Use "
                    f'site="{branch.kind}".'
                )
            direction, bias = norm.before(direction), (direction * norm.bias).sum(-1)
        (gradient,) = torch.autograd.grad(made, given, direction)
        bias = bias + (direction * projection(torch.zeros_like(given[None, :1]))[0].cpu()).sum(-1)
    parts = gradient.to("cpu", torch.float32).view_as(seen[site]) * seen[site]
    return parts.sum(-1) if site.spec.by_head else parts, bias


def _not_linear(label: str) -> CredmechError:
    return CredmechError(
        f"The score of {label} is not linear in the final state, so no parts sum to it. That comes "
        "from answers that differ in more than their last token, from a softmax in your function, "
        f"or from a soft cap on the model's logits. {_LINEAR} patch_paths takes any readout."
    )
