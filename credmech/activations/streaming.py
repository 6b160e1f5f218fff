"""Stream activations one prompt at a time, in bounded memory, to fill caches and stores."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from jaxtyping import Float
from torch import Tensor

from credmech.activation_cache import outsize_share
from credmech.arguments import Indices
from credmech.edits import Edit
from credmech.engine import (
    BoundEdits,
    Engine,
    Job,
    Row,
    Tap,
    Work,
    reading_row,
    require_model,
    score_and_mass,
)
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.text.encoded import Encoded
from credmech.positions import At, as_at, require_reply_if_named
from credmech.prompts import Prompts, as_prompts
from credmech.readouts import Readout, require_fit
from credmech.sites import Site

Sites = str | Site | Iterable[str | Site]


@dataclass(frozen=True)
class Cached:
    """One prompt's activations by site, with the prompt's index and the tokens that they are at.

    In the image encoder, `positions` are patch indices, and their `token_ids` are -1. If the sites'
    positions differ, those two are for the deepest site, and `positions_at` has every site's.
    `scored` is a readout's score and mass, if one was given. `bos` is as in `Activations`.
    """

    index: int
    positions: list[int]
    token_ids: list[int]
    values: dict[str, Float[Tensor, "position *d"]]
    positions_at: dict[str, list[int]]
    scored: Float[Tensor, "2"] | None = None
    bos: bool | None = None

    def first_token(self, name: str) -> Tensor | None:
        """What an outsize first token adds to the mean of a site's rows."""
        return outsize_share(name, self.values[name], self.positions_at[name][0])


def iter_cache(
    model: Model,
    prompts: Prompts,
    site: Sites = "resid_post",
    at: At = "last",
    *,
    layers: Indices = None,
    edits: Edit | Iterable[Edit] = (),
    readout: Readout | None = None,
    reuse: bool = True,
    batch_size: int | None = None,
) -> Iterator[Cached]:
    """Yield each prompt's activations, in any order. The arguments are those of `cache`."""
    require_model(model)
    prompt_list = as_prompts(prompts)
    sites = model.sites(site, layers)
    bound = BoundEdits(model, edits, len(prompt_list))
    at, deepest = as_at(at), max(sites, key=lambda site: site.order)
    require_fit(readout, prompts)
    if readout is not None and any(site.spec.by_key for site in sites):
        raise CredmechError(
            "Attention patterns cannot be cached with readout=, since the answer's tokens would be "
            "among their keys. Call cache and score separately."
        )
    site_by_kind = {site.kind: site for site in sites}

    def job(engine: Engine, index: int, prompt: Encoded) -> Job[Cached]:
        require_reply_if_named(at, prompt)
        by_kind = {kind: list(prompt.positions_in(site, at)) for kind, site in site_by_kind.items()}
        taps = [Tap(site, by_kind[site.kind]) for site in sites]
        if readout is None:
            outcomes, scored = (yield [Row(prompt, (), bound.place(prompt, index, 0), taps)]), None
        else:
            readings = engine.readings(readout, prompt, index, len(prompt_list))
            rows = [
                reading_row(prompt, reading, bound.place(prompt, index, len(reading.reply)))
                for reading in readings
            ]
            outcomes = yield [replace(rows[0], taps=taps), *rows[1:]]
            scored = score_and_mass(readings, outcomes)[0]
        values = {site.name: tap for site, tap in zip(sites, outcomes[0].taps, strict=True)}
        positions = by_kind[deepest.kind]
        token_ids = [-1 if deepest.in_encoder else prompt.ids[p] for p in positions]
        positions_at = {site.name: by_kind[site.kind] for site in sites}
        return Cached(index, positions, token_ids, values, positions_at, scored, prompt.bos)

    # The values are views, which would keep their whole batch in memory.
    return (
        replace(cached, values={name: rows.clone() for name, rows in cached.values.items()})
        for _, cached in Work(model, job, prompt_list, reuse, batch_size).stream()
    )
