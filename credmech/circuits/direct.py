"""Split a readout into what each head, MLP or neuron writes straight to it.

With the final norm's scale frozen, a difference of logits is u · stream + a constant, and the
residual stream is a sum of parts. A norm after attention or an MLP is frozen in the same way.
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

from credmech.circuits.admission import decoder_of, final_stream, not_a_sum
from credmech.circuits.effects import DirectEffects
from credmech.circuits.norms import FrozenNorm, StreamVectors
from credmech.engine import Engine, Job, Row, Tap, Work, require_model
from credmech.engine.run.head import can_unembed, unembed
from credmech.engine.run.logits import needed_columns
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.hooks.computed import agrees
from credmech.model.hooks.torch_hooks import Stop
from credmech.model.sites.flow import scale_of
from credmech.model.text.encoded import Encoded
from credmech.prompts import Prompts, as_prompts
from credmech.prompts.labels import groups_in, labels_of
from credmech.readouts import KL, Choice, LogProb, Loss, Readout, require_fit
from credmech.readouts.readings import Reading
from credmech.sites import Site

_BRANCHES = {"z": "attn_out", "attn_out": "attn_out", "post": "mlp_out", "mlp_out": "mlp_out"}
_PART_NAMES = {"attn_out": "attention", "mlp_out": "mlp"}
_PROMPTS_AT_ONCE = 64
_TOLERANCE, _ROUNDINGS = 1e-4, 2
"""The parts may miss the score by (_TOLERANCE + _ROUNDINGS × eps) times the size of its terms."""
_SUM_TOLERANCE = 1e-3
_ADVICE = "Use a LogitDiff of two answers of one token, or another linear function of the logits."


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
    listed, labels = as_prompts(prompts), labels_of(prompts)
    groups_in(labels, groups)
    require_fit(readout, prompts)
    if not isinstance(site, str) or site not in _BRANCHES:
        raise CredmechError(
            f"direct_effects takes one of the sites {list(_BRANCHES)}, not {site!r}."
        )
    if isinstance(readout, LogProb | Choice | Loss | KL):
        name = type(readout).__name__
        raise CredmechError(f"A {name} is not linear in the logits. {_ADVICE}")
    with model.anatomy.locked():
        decoder_of(model, "direct_effects")
        if not can_unembed(model):
            raise CredmechError(
                f"The logits of {model.name} need more than its last block's output."
            )
        sites = [Site("resid_pre", 0), *model.sites(["resid_post", *_PART_NAMES, site])]

        def job(engine: Engine, index: int, prompt: Encoded) -> Job[_PromptRun]:
            readings = engine.readings(readout, prompt, index, len(listed))
            reading, *more_readings = engine.without_mass(readings)
            if more_readings:
                raise _not_linear(prompt.label)
            reads = reading.reads(len(prompt.ids))
            taps = [Tap(tapped, reads) for tapped in sites]
            (outcome,) = yield [Row(prompt, reading.reply, taps=taps)]
            activations = dict(zip(sites, outcome.taps, strict=True))
            return _PromptRun(index, prompt.label, reading, activations)

        runs = (run for _, run in Work(model, job, listed, reuse, batch_size).stream())
        by_prompt: dict[int, dict[str, Tensor]] = {}
        while batch := list(islice(runs, _PROMPTS_AT_ONCE)):
            with torch.inference_mode(False), torch.no_grad():
                by_prompt |= _decompose(model, site, batch)
    in_order = [by_prompt[index] for index in sorted(by_prompt)]
    parts = {name: torch.stack([prompt[name] for prompt in in_order]) for name in in_order[0]}
    return DirectEffects(site, parts.pop(site), parts.pop("score"), parts, labels, groups)


@dataclass(frozen=True)
class _PromptRun:
    """One prompt's activations at the positions whose logits are read."""

    index: int
    label: str
    reading: Reading
    activations: Mapping[Site, Tensor]

    @property
    def n_positions(self) -> int:
        return len(self.reading.reply) + 1


def _decompose(
    model: Model, site: str, runs: Sequence[_PromptRun]
) -> Iterator[tuple[int, dict[str, Tensor]]]:
    """Yield each prompt's parts: the `site`'s, the embedding, the other branch and all biases."""
    sites = runs[0].activations
    activations = {name: torch.cat([run.activations[name] for run in runs]) for name in sites}
    final, eps = activations[final_stream(model)], model.anatomy.precision.eps
    written = {
        kind: torch.stack([activations[Site(kind, n)] for n in range(model.n_layers)], 1)
        for kind in _PART_NAMES
    }
    _require_sum(model, activations, written)
    norm = FrozenNorm.of(lambda states: _apply_final_norm(model, states), final, eps)
    if norm is None:
        raise CredmechError(f"The final norm of {model.name} is not a layer norm or RMS norm.")
    after_norm, constants, scores = _linear_readout(model, runs, final)
    direction, bias = norm.pull_back(after_norm), (after_norm * norm.bias).sum(-1)
    by_layer = {kind: (values * direction[:, None]).sum(-1) for kind, values in written.items()}
    at_site = by_layer.pop(_BRANCHES[site])
    if site not in _PART_NAMES:
        by_unit = [Site(site, layer) for layer in range(model.n_layers)]
        units = [_unit_effects(model, unit_site, activations, direction) for unit_site in by_unit]
        width = max(values.shape[1] for values, _ in units)
        at_site = torch.stack(
            [functional.pad(x, (0, width - x.shape[1]), value=math.nan) for x, _ in units], 1
        )
        bias = bias + torch.stack([unit_bias for _, unit_bias in units]).sum(0)
    parts = {site: at_site, "embedding": (activations[Site("resid_pre", 0)] * direction).sum(-1)}
    parts |= {_PART_NAMES[kind]: values.sum(1) for kind, values in by_layer.items()}
    parts["biases"] = bias
    sizes = (direction * final).abs().sum(-1) + (after_norm * norm.bias).abs().sum(-1)
    start = 0
    for run, constant, score in zip(runs, constants, scores, strict=True):
        reads = slice(start, start + run.n_positions)
        start = reads.stop
        prompt_parts = {name: values[reads].sum(0) for name, values in parts.items()}
        prompt_parts["biases"] += constant
        total = sum(float(values.nansum()) for values in prompt_parts.values())
        size = float(sizes[reads].sum()) + abs(score)
        if not abs(total - score) <= (_TOLERANCE + _ROUNDINGS * eps) * size:
            raise CredmechError(
                f"The parts of {run.label} sum to {total:.6g}, and it scores {score:.6g}: "
                f"{model.name} adds more than attention and MLP outputs to the stream there."
            )
        yield run.index, prompt_parts | {"score": torch.tensor(score)}


def _require_sum(
    model: Model, activations: Mapping[Site, Tensor], written: Mapping[str, Tensor]
) -> None:
    """Raise unless each block's output is its input plus its branches, to rounding."""
    sites = [Site("resid_pre", 0), *(Site("resid_post", n) for n in range(model.n_layers))]
    streams = torch.stack([activations[site] for site in sites], 1)
    terms = [streams[:, :-1], *written.values()]
    errors = (streams[:, 1:] - sum(terms)).norm(dim=-1)
    sizes = sum(term.norm(dim=-1) for term in terms)
    is_off = (errors > (_SUM_TOLERANCE + model.anatomy.precision.eps) * sizes).any(0)
    if is_off.any():
        raise not_a_sum(model, int(is_off.nonzero()[0]), "direct_effects")


def _apply_final_norm(model: Model, states: StreamVectors) -> StreamVectors:
    """The unembedding's input for these outputs of the last block."""
    normed = []

    def keep(value: Tensor) -> Tensor:
        normed.append(value.detach()[:, 0].to("cpu", torch.float32))
        raise Stop

    with suppress(Stop):
        unembed(model, states, keep)
    return normed[0]


def _linear_readout(
    model: Model, runs: Sequence[_PromptRun], final: StreamVectors
) -> tuple[StreamVectors, list[float], list[float]]:
    """For each prompt w, c and its score, which is w · (the unembedding's input) + c."""
    head_inputs: list[Tensor] = []

    def track(value: Tensor) -> Tensor:
        head_inputs.append(value.detach().float().clone())
        head_inputs[0][-1] = 0
        return head_inputs[0].requires_grad_()

    reads = [run.n_positions for run in runs]

    def scores_of(logits: Tensor) -> Float[Tensor, " prompt"]:
        reductions = [(run.reading.reduce, slice(0, run.n_positions)) for run in runs]
        values = zip(runs, runs[0].reading.reduce.together(reductions, logits), strict=True)
        return torch.stack([run.reading.score(value) for run, value in values])

    columns = needed_columns(model.anatomy, (run.reading.reduce for run in runs))
    logits = unembed(model, torch.cat([final, final[:1]]), track, columns)
    with torch.enable_grad():
        scores = scores_of(logits[:-1])
        if not scores.requires_grad:
            raise CredmechError("direct_effects needs a readout that torch can differentiate.")
        with torch.autocast(logits.device.type, enabled=False):
            direction = torch.autograd.grad(scores.sum(), head_inputs)[0][:-1, 0].cpu()
    logits, scores = logits.detach(), scores.detach()
    at_zero, terms = logits[-1:], (direction * head_inputs[0][:-1, 0].cpu()).split(reads)
    constants = scores_of(at_zero.expand(len(final), -1)).tolist()
    # A maximum or an absolute value is linear along a ray from 0, so test the opposite ray too.
    mirrored_scores = scores_of(2 * at_zero - logits[:-1])
    for run, run_terms, score, mirrored_score, constant in zip(
        runs, terms, scores, mirrored_scores, constants, strict=True
    ):
        at_logits, mirrored = score - constant, mirrored_score - constant
        error = (at_logits - run_terms.sum()).abs() + (at_logits + mirrored).abs()
        if not error <= _TOLERANCE * (run_terms.abs().sum() + abs(constant)):
            raise _not_linear(run.label)
    return direction, constants, scores.tolist()


def _unit_effects(
    model: Model, site: Site, activations: Mapping[Site, Tensor], direction: StreamVectors
) -> tuple[Float[Tensor, "n unit"], Float[Tensor, " n"]]:
    """The direct effects of one layer's heads or neurons, and that of its biases."""
    tower, branch = model.anatomy.decoder_tower, Site(_BRANCHES[site.kind], site.layer)
    projection, last = (tower.module(part.kind, site.layer) for part in (site, branch))
    point, eps = tower.usable(branch.kind, site.layer), model.anatomy.precision.eps
    device, bias = tower.device(site.layer), torch.zeros(len(direction))

    def norm_of(states: StreamVectors) -> StreamVectors:
        return last(states[None].to(device, model.dtype))[0].to("cpu", torch.float32)

    with model.anatomy.without_user_hooks():
        scale = scale_of(tower.blocks[site.layer], point, direction)
        direction, inputs = direction * scale, activations[site].flatten(1).to(device, model.dtype)
        with torch.enable_grad():
            outputs = projection(inputs.requires_grad_()[None])[0].to("cpu", torch.float32)
        if not agrees(outputs * scale, activations[branch], eps):
            is_norm = all(weight.ndim == 1 for weight in last.parameters())
            norm = FrozenNorm.of(norm_of, outputs.detach(), eps) if is_norm else None
            if norm is None or not agrees(norm_of(outputs) * scale, activations[branch], eps):
                raise CredmechError(
                    f"{branch} is not a sum over {site}, with or without a norm after it. Use "
                    f'site="{branch.kind}".'
                )
            direction, bias = norm.pull_back(direction), (direction * norm.bias).sum(-1)
        (gradient,) = torch.autograd.grad(outputs, inputs, direction)
        bias = bias + (direction * projection(torch.zeros_like(inputs[None, :1]))[0].cpu()).sum(-1)
    parts = gradient.to("cpu", torch.float32).view_as(activations[site]) * activations[site]
    return parts.sum(-1) if site.spec.by_head else parts, bias


def _not_linear(label: str) -> CredmechError:
    return CredmechError(
        f"The score of {label} is not linear in the final state, so no parts sum to it. That comes "
        "from answers that differ in more than their last token, from a softmax in your function, "
        f"or from a soft cap on the model's logits. {_ADVICE} patch_paths takes any readout."
    )
