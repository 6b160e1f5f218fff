"""Attention knockout: block attention in one layer, or window of layers, at a time."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

import torch

from credmech.arguments import Indices, as_real, as_whole
from credmech.attending.reading import attention_sites, from_to
from credmech.edits import Edit
from credmech.edits.attention import Part, kind_in, scale_attention
from credmech.edits.selection import Selection
from credmech.engine import Engine
from credmech.engine.placing import as_edits
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.patching.grid import window_around
from credmech.patching.result import BLOCKED_ATTENTION, PatchResult
from credmech.positions import At, as_at, parts_of
from credmech.prompts import Prompt, Prompts, as_prompts
from credmech.readouts import Readout
from credmech.scoring import Edits, sweep


def sweep_attention(
    model: Model,
    prompts: Prompts,
    readout: Readout,
    queries: At = "last",
    keys: At = "image",
    *,
    layers: Indices = None,
    window: int = 1,
    heads: Literal["each"] | Indices = None,
    factor: float = 0.0,
    part: Part = "decoder",
    edits: Edits = (),
    groups: str | None = None,
    reuse: bool = True,
    batch_size: int | None = None,
) -> PatchResult:
    """Block the attention of `queries` on `keys` layer by layer. `effect` is the change in score.

    Args:
        layers: By default, all that have softmax attention. A window skips the others.
        window: How many neighbouring layers are blocked together. It is centred on its layer, or
            if even reaches one further up, and is cut short at the model's ends.
        heads: Only these, or `"each"` for one at a time: `effect` is then `[layer, head]`.
        factor: Scale the attention by this, instead of blocking it.
        part: `"vision"` for the attention within the image encoder.
        edits: Applied in every run, including the baseline that `effect` is measured from.
        groups: The label that intervals are taken over.
    """
    kind, base_edits = kind_in(part, "attn_scores"), as_edits(edits)
    centres = attention_sites(model, kind, layers)
    by_head = isinstance(heads, str) and heads == "each"
    window, factor = as_whole(window, "window", 1), as_real(factor, "factor", 0)
    queries, keys = as_at(queries), as_at(keys)
    selection = None if by_head else Selection.at(centres[0], heads, None)  # type: ignore[arg-type]
    selected = None if selection is None else list(selection.indices)
    if window > 1 and by_head:
        raise CredmechError('window must be 1 with heads="each".')
    if ("generated",) in (parts_of(queries), parts_of(keys)):
        prompts = as_prompts(prompts) if isinstance(prompts, Iterator) else prompts
        _require_a_reply(model, as_prompts(prompts), readout)
    attention_layers = [site.layer for site in attention_sites(model, kind, None)]
    conditions: dict[tuple[int, int] | None, list[Edit]] = {None: base_edits}
    for step, centre in enumerate(centres):
        blocked = window_around(centre.layer, window, attention_layers)
        choices: Iterable[Any] = range(model.n_heads(centre)) if by_head else [selected]
        for head, head_choice in enumerate(choices):
            edit = scale_attention(
                factor, queries, keys, layers=blocked, heads=head_choice, part=part
            )
            conditions[step, head] = [*base_edits, edit]
    scores = sweep(
        model, prompts, readout, conditions, groups=groups, reuse=reuse, batch_size=batch_size
    )
    steps, head_steps = torch.tensor([cell for cell in conditions if cell]).T
    axes = {"layer": [site.layer for site in centres]}
    axes |= {"head": list(range(int(head_steps.max()) + 1))} if by_head else {}
    cells = torch.full(
        [2, scores.values.shape[1], len(centres), int(head_steps.max()) + 1], torch.nan
    )
    cells[:, :, steps, head_steps] = torch.stack([scores.values[1:].T, scores.mass[1:].T])
    patched, mass = (values.clone() for values in (cells if by_head else cells[..., 0]))
    how = f"scaled by {factor:g}" if factor else "blocked"
    how += f" in windows of {window}" if window > 1 else ""
    how += "" if selected is None else f", heads {selected}"
    return PatchResult(
        site=kind,
        n_layers=model.anatomy.depth(centres[0]),
        axes=axes,
        donor=torch.full_like(scores.values[0], torch.nan),
        recipient=scores.values[0].clone(),
        patched=patched,
        mass=mass,
        undefined=BLOCKED_ATTENTION,
        pair_labels=scores.labels,
        groups=groups,
        noise_floor=scores.noise_floor,
        selection=f"{from_to(queries, keys)}, {how}",
    )


def _require_a_reply(model: Model, prompts: list[Prompt], readout: Readout) -> None:
    if any(prompt.generated for prompt in prompts):
        return
    with model.anatomy.locked():
        engine, outlines = Engine(model), map(model.prompt_encoder.outline, prompts)
        by_prompt = (engine.readings(readout, p, n, len(prompts)) for n, p in enumerate(outlines))
        if not any(reading.reply for readings in by_prompt for reading in readings):
            raise CredmechError(
                'An answer of one token has no "generated" tokens. Use "last", which predicts it.'
            )
