"""The layers that have softmax attention. In a hybrid model, not all do."""

from credmech.arguments import Indices, is_all
from credmech.engine import require_model
from credmech.model.core import Model
from credmech.sites import Site


def attending(model: Model, kind: str, layers: Indices) -> list[Site]:
    """The sites of a kind in `layers`, or by default in every layer that has one."""
    require_model(model)
    if layers is None or is_all(layers):
        with model.anatomy.turn():
            layers = model.anatomy.layers_with(kind) or None
    return model.sites(kind, layers)
