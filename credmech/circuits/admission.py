"""Refuse the models and parts for which a graph of heads and MLPs would not be exact."""

from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.sites.graph import Graph
from credmech.model.sites.tower import Tower
from credmech.model.survey import find_opaque
from credmech.sites import Site


def tower_of(model: Model, what: str) -> Tower:
    """The decoder's blocks, if all that runs in them can be seen. Call it within a turn."""
    if not model.anatomy.has_shortcuts:
        raise CredmechError(f"{what} takes a model from cm.load, not a TransformerBridge.")
    opaque = find_opaque(model.anatomy)
    if own := [*opaque.decoder, *opaque.outer]:
        raise CredmechError(
            f"{what} must tell what each head and MLP reads and writes, and cannot see into your "
            f"own code on the model: {own[0]}. Remove it first."
        )
    model.anatomy.decoder_tower.forget_flows()
    return model.anatomy.decoder_tower


def require_sum(model: Model, tower: Tower, what: str) -> None:
    """Raise unless the stream is the sum of the embedding, attention and the MLPs."""
    for kind in ("attn_out", "mlp_out"):
        model.sites(kind)
    for layer, flow in enumerate(tower.flows):
        if not flow.is_sum:
            raise CredmechError(
                f"{what} needs a stream that is the sum of its parts. Block {layer} of "
                f"{model.name} does more than add attention and an MLP: it scales the stream, or "
                "has a further branch. patch_paths can follow that."
            )


def graph_of(model: Model, what: str) -> Graph:
    """The model's graph, if every edge of it can be cut exactly. Call it within a turn."""
    tower = tower_of(model, what)
    require_sum(model, tower, what)
    heads = [model.n_heads(site) for site in model.sites("z")]
    for layer, flow in enumerate(tower.flows):
        if not flow.heads_add_up:
            raise CredmechError(
                f"{what} needs heads that each add to the stream. Block {layer} of {model.name} "
                "normalises their sum, so what one adds depends on the others. direct_effects and "
                "patch_paths can follow that."
            )
    for layer, entries in enumerate(tower.entries):
        for entry in (entries.each_head, entries.mlp):
            if isinstance(entry, str):
                raise CredmechError(
                    f"{what} cannot give the parts of block {layer} of {model.name} inputs of "
                    f"their own: {entry}."
                )
    return Graph(tuple(heads), tuple(flow.is_parallel for flow in tower.flows))


def last_stream(model: Model) -> Site:
    """What the final norm reads."""
    return Site("resid_post", model.n_layers - 1)
