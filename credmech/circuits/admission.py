"""Refuse the models and parts for which a graph of heads and MLPs would not be exact."""

from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.sites.graph import Graph
from credmech.model.sites.tower import Tower
from credmech.model.survey import find_opaque
from credmech.sites import Site


def decoder_of(model: Model, caller: str) -> Tower:
    """The decoder's blocks, unless users' code runs in them. Call it with the model locked."""
    if model.anatomy.is_bridge:
        raise CredmechError(f"{caller} takes a model from cm.load, not a TransformerBridge.")
    opaque = find_opaque(model.anatomy)
    if user_code := [*opaque.decoder, *opaque.outer]:
        raise CredmechError(
            f"{caller} needs to know what each head and MLP reads and writes, and cannot analyse "
            f"your own code on the model: {user_code[0]}. Remove it first."
        )
    model.anatomy.decoder_tower.forget_flows()
    return model.anatomy.decoder_tower


def not_a_sum(model: Model, layer: int, caller: str) -> CredmechError:
    """The error for a block whose output is not its input plus attention and the MLP."""
    return CredmechError(
        f"{caller} needs a stream that is the sum of its parts. Block {layer} of {model.name} does "
        "more than add attention and an MLP: it scales the stream, or has a further branch. Use "
        "patch_paths, which allows that."
    )


def graph_of(model: Model, caller: str) -> Graph:
    """The model's graph, if each edge can be cut exactly. Call it with the model locked."""
    tower = decoder_of(model, caller)
    model.sites(["attn_out", "mlp_out"])
    for layer, flow in enumerate(tower.flows):
        if not flow.is_sum:
            raise not_a_sum(model, layer, caller)
    heads = [model.n_heads(site) for site in model.sites("z")]
    for layer, flow in enumerate(tower.flows):
        if not flow.heads_add_up:
            raise CredmechError(
                f"{caller} needs heads that each add to the stream. Block {layer} of {model.name} "
                "normalises their sum, so what one adds depends on the others. Use "
                "direct_effects or patch_paths, which allow that."
            )
    for layer, entries in enumerate(tower.entries):
        for entry in (entries.each_head, entries.mlp):
            if isinstance(entry, str):
                raise CredmechError(
                    f"{caller} cannot give the parts of block {layer} of {model.name} inputs of "
                    f"their own: {entry}."
                )
    return Graph(tuple(heads), tuple(flow.is_parallel for flow in tower.flows))


def final_stream(model: Model) -> Site:
    """The residual stream that the final norm reads."""
    return Site("resid_post", model.n_layers - 1)
