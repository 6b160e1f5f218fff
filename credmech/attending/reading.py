"""Read how much some queries attend to some keys."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from credmech.arguments import Indices
from credmech.attending.layers import attending
from credmech.attending.result import Attention
from credmech.edits import Edit
from credmech.edits.attention import Part, kind_in
from credmech.engine import BoundEdits, Engine, Job, Row, Tap, Work
from credmech.engine.placing import as_edits
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.text.encoded import Encoded
from credmech.model.vision.geometry import Tracer
from credmech.positions import At, frozen, parts_of, require_in_prompt
from credmech.prompts import Prompts, as_prompts
from credmech.prompts.labels import groups_in, labels_of


def attention(
    model: Model,
    prompts: Prompts,
    queries: At = "last",
    keys: At = "all",
    *,
    layers: Indices = None,
    part: Part = "decoder",
    edits: Edit | Iterable[Edit] = (),
    groups: str | None = None,
    reuse: bool = True,
    batch_size: int | None = None,
) -> Attention:
    """The share of their attention that `queries` put on `keys`, by layer and head.

    It is summed over the keys, and averaged over the queries. Only those queries' rows of each
    pattern are computed. Both are positions, as in `at=`; give a reply as a `prefill`.

    Args:
        layers: By default, all that have softmax attention.
        part: `"vision"` for the attention within the image encoder.
        groups: The label that intervals are taken over.
    """
    sites = attending(model, kind_in(part, "pattern"), layers)
    given, labels = as_prompts(prompts), labels_of(prompts)
    groups_in(labels, groups)
    queries, keys = frozen(queries), frozen(keys)
    require_in_prompt([queries, keys], "attention")
    edits = as_edits(edits)
    bound = BoundEdits(model, edits, len(given))
    # Boxes take a while, so they are worked out when needed, with the settings as they are now.
    frozen_tracer = cache(Tracer.frozen)

    def job(engine: Engine, index: int, prompt: Encoded) -> Job[tuple[list[int], Tensor, Any]]:
        rows, columns = (prompt.positions_in(sites[0], at) for at in (queries, keys))
        taps = [Tap(site, rows, pooled=True) for site in sites]
        (outcome,) = yield [Row(prompt, (), bound.place(prompt, index, 0), taps)]
        by_layer = [tap[0, :, list(columns)] for tap in outcome.taps]
        weights = pad_sequence(by_layer, batch_first=True, padding_value=torch.nan)
        geometry = prompt.geometry and replace(
            prompt.geometry, tracer=frozen_tracer(prompt.geometry.tracer)
        )
        boxes = partial(
            replace(prompt, visual={}, geometry=geometry).placed_boxes, sites[0], list(columns)
        )
        return list(columns), weights, boxes

    positions, weights, boxes = zip(*Work(model, job, given, reuse, batch_size).run(), strict=True)
    if not edits and not any(own.nan_to_num().any() for own in weights):
        raise CredmechError(
            f"There is no attention {between(queries, keys)} in any prompt: the queries cannot see "
            "those keys. A token sees earlier ones, and a patch only those of its own tile."
        )
    return Attention(
        layers=[site.layer for site in sites],
        quantity=f"attention {between(queries, keys)}",
        keys=list(positions),
        weights=list(weights),
        images=[prompt.images() for prompt in given],
        boxes=list(boxes),
        labels=labels,
        groups=groups,
    )


def between(queries: At, keys: At) -> str:
    """In words, for a figure."""
    source, target = (" and ".join(map(str, parts_of(at)))[:60] for at in (queries, keys))
    return f"from {source} to {target}"
