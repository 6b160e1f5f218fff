"""Read how much some queries attend to some keys."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from credmech.arguments import Indices, is_all
from credmech.attending.result import Attention
from credmech.edits.attention import Part, kind_in
from credmech.engine import BoundEdits, Engine, Job, Row, Tap, Work, require_model
from credmech.engine.placing import as_edits
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.text.encoded import Encoded
from credmech.model.vision.geometry import Tracer
from credmech.positions import At, as_at, parts_of, require_reply_if_named
from credmech.prompts import Prompts, as_prompts
from credmech.prompts.labels import groups_in, labels_of
from credmech.scoring import Edits
from credmech.sites import Site

_POSITION_WORDS = {"last": "the last token", "image": "the image", "all": "all tokens"}


def attention(
    model: Model,
    prompts: Prompts,
    queries: At = "last",
    keys: At = "all",
    *,
    layers: Indices = None,
    part: Part = "decoder",
    edits: Edits = (),
    groups: str | None = None,
    reuse: bool = True,
    batch_size: int | None = None,
) -> Attention:
    """The share of their attention that `queries` put on `keys`, by layer and head.

    It is summed over the keys, and averaged over the queries. Only those queries' rows of each
    pattern are computed. Both are positions, as in `at=`.

    Args:
        layers: By default, all that have softmax attention.
        part: `"vision"` for the attention within the image encoder.
        groups: The label that intervals are taken over.
    """
    sites = attention_sites(model, kind_in(part, "pattern"), layers)
    listed, labels = as_prompts(prompts), labels_of(prompts)
    groups_in(labels, groups)
    queries, keys = as_at(queries), as_at(keys)
    edits = as_edits(edits)
    bound_edits = BoundEdits(model, edits, len(listed))
    # Mapping keys to pixels is slow, so it waits until a box is needed. The processor's settings
    # are copied now, in case they change before then.
    frozen_tracer = cache(Tracer.frozen)

    def job(engine: Engine, index: int, prompt: Encoded) -> Job[tuple[list[int], Tensor, Any]]:
        require_reply_if_named([queries, keys], prompt)
        rows, columns = (prompt.positions_in(sites[0], at) for at in (queries, keys))
        taps = [Tap(site, rows, pooled=True) for site in sites]
        (outcome,) = yield [Row(prompt, (), bound_edits.place(prompt, index, 0), taps)]
        by_layer = [tap[0] for tap in outcome.taps]
        weights = pad_sequence(by_layer, batch_first=True, padding_value=torch.nan)
        weights = weights[..., list(columns)]
        geometry = prompt.geometry and replace(
            prompt.geometry, tracer=frozen_tracer(prompt.geometry.tracer)
        )
        boxes = partial(
            replace(prompt, visual={}, geometry=geometry, transcript=None, given=None).placed_boxes,
            sites[0],
            list(columns),
        )
        return list(columns), weights, boxes

    positions, weights, boxes = zip(*Work(model, job, listed, reuse, batch_size).run(), strict=True)
    if not edits and not any(weight.nan_to_num().any() for weight in weights):
        raise CredmechError(
            f"There is no attention {from_to(queries, keys)} in any prompt: the queries cannot see "
            "those keys. A token sees only earlier tokens, and a patch only its own tile. Did you "
            "swap `queries` and `keys`?"
        )
    return Attention(
        layers=[site.layer for site in sites],
        quantity=f"attention {from_to(queries, keys)}",
        keys=list(positions),
        weights=list(weights),
        images=[prompt.images() for prompt in listed],
        boxes=list(boxes),
        labels=labels,
        groups=groups,
    )


def attention_sites(model: Model, kind: str, layers: Indices) -> list[Site]:
    """The sites of a kind in `layers`; by default in all layers that have softmax attention."""
    require_model(model)
    if layers is None or is_all(layers):
        with model.anatomy.locked():
            layers = model.anatomy.layers_with(kind) or None
    return model.sites(kind, layers)


def from_to(queries: At, keys: At) -> str:
    """A phrase for titles, such as "from the last token to the image"."""
    return f"from {_describe(queries)} to {_describe(keys)}"


def _describe(at: At) -> str:
    names = [f"position {part}" if isinstance(part, int) else str(part) for part in parts_of(at)]
    return " and ".join(_POSITION_WORDS.get(name, name) for name in names)[:60]
