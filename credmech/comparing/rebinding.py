"""Move what was fitted on one model to a relative."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from credmech.edits import Direction, Edit
from credmech.edits.monitor import Gate, Monitor
from credmech.edits.ops import squeezed
from credmech.engine import BoundEdits, require_model
from credmech.engine.placing import sites_of
from credmech.engine.rows import require_shape
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.sae.coder import SAE, Coder, bind_sae
from credmech.sae.copying import copy_sae
from credmech.sites import Site

Value = TypeVar("Value")


def rebind(value: Value, model: Model) -> Value:
    """A copy of a direction, probe, edit or SAE that belongs to `model`. Nothing changes in place.

    A list, tuple or dict of them gives the same. Sites and widths are checked. Whether it means the
    same in the other model is for you to measure, as `evaluate_splice` does for an SAE.
    """
    require_model(model)
    with model.anatomy.locked():
        return _rebound(value, model)


def _rebound(value: Any, model: Model) -> Any:
    if isinstance(value, Mapping):
        return {key: _rebound(item, model) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_rebound(item, model) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, Direction):
        _require_fit(model, value.site, squeezed(value.vector))
        return replace(value, origin=model.origin)
    if isinstance(value, Monitor):
        _require_fit(model, value.site, value.shape)
        monitor = copy.copy(value)
        object.__setattr__(monitor, "origin", model.origin)
        return monitor
    if isinstance(value, Gate):
        return replace(value, monitor=_rebound(value.monitor, model))
    if isinstance(value, Edit):
        gate = value.when and _rebound(value.when, model)
        edit = replace(value, origin=model.origin, when=gate)
        BoundEdits(model, edit, edit.prompts or 1)
        if edit.shape:
            for site in sites_of(model, edit, edit.prompts or 1):
                _require_fit(model, site, edit.shape)
        return edit
    if hasattr(value, "W_dec"):
        return _rebound_sae(value, model)
    raise CredmechError(
        "rebind takes a Direction, a Probe, an Edit or an SAE, or a list or dict of them, not a "
        f"{type(value).__name__}."
    )


def _rebound_sae(sae: SAE, model: Model) -> SAE:
    coder = Coder(sae)
    _require_fit(model, coder.require_site(), (coder.d_in,))
    if not coder.is_stock:
        raise CredmechError(
            "This SAE has your own hooks, classes or activation, so it cannot be copied. "
            "bind_sae(sae, model) binds it in place."
        )
    return bind_sae(copy_sae(type(sae), sae.cfg, sae.state_dict(), coder.device), model)


def _require_fit(model: Model, name: str | Site, shape: tuple[int, ...]) -> None:
    (site,) = model.sites(name)
    if not site.spec.by_key:  # Its width depends on the prompt.
        require_shape(site, shape, tuple(model.anatomy.example(site).shape[1:]))
