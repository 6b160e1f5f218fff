"""The edits that users build."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor

from credmech.activations.values import Activations
from credmech.edits import ops
from credmech.edits.direction import Direction, as_directions
from credmech.edits.edit import Edit
from credmech.errors import CredmechError
from credmech.model.origin import Origin, common_origin
from credmech.positions import At
from credmech.sites import Site

Layers = Literal["all"] | int | Iterable[int] | None
Mean = Float[Tensor, "*d"] | Activations


def steer(
    direction: Direction,
    alpha: float,
    at: At = "all",
    *,
    relative: bool = False,
    layers: Layers = None,
) -> Edit:
    """Add `alpha` times the unit direction, or with `relative`, `alpha` times each token's norm.

    `layers` applies it at the same kind of site in those layers, instead of the direction's own.
    """
    (direction,) = as_directions([direction])
    op = ops.Add(direction.unit.flatten(), _finite(alpha), bool(relative))
    return _along([direction], at, op, layers)


def ablate(
    directions: Direction | Sequence[Direction],
    at: At = "all",
    *,
    to: Mean | None = None,
    layers: Layers = None,
) -> Edit:
    """Remove a direction, or the span of several: set the component to 0, or to that of `to`.

    `to` is a mean vector, or activations, whose mean at each edited site is used. `layers="all"`
    ablates at the same kind of site in every layer. Ablations that follow one another in a list
    of edits remove their joint span wherever they meet.
    """
    found = as_directions(directions)
    units = torch.stack([direction.unit.flatten() for direction in found])
    edit = _along(found, at, ops.Project(units, torch.zeros(len(units))), layers)
    if to is None:
        return edit

    def to_mean(site: Site) -> ops.Op:
        mean = _mean(to, site).flatten()
        if len(mean) != units.shape[1]:
            raise CredmechError(
                f"The mean has width {len(mean)} and the direction {units.shape[1]}."
            )
        return ops.Project(units, units.double() @ mean.double())

    origin = common_origin(edit.origin, getattr(to, "origin", None))
    if layers is None or not isinstance(to, Mapping):
        return dataclasses.replace(edit, ops=(to_mean(edit.site),), origin=origin)
    held = [Site.parse(name) for name in to if name.startswith("blocks.")]
    sites = [site for site in held if site.kind == edit.site.kind] or [edit.site]
    op_layers = tuple(site.layer for site in sites)
    return dataclasses.replace(
        edit, ops=tuple(map(to_mean, sites)), op_layers=op_layers, origin=origin
    )


def interpolate(site: str, mean: Mean, alpha: float, at: At = "all") -> Edit:
    """Move part of the way to a mean: h + alpha (mean − h)."""
    parsed = Site.parse(site)
    target = _mean(mean, parsed)
    op = ops.Interpolate(target.flatten(), _finite(alpha))
    return Edit(parsed, at, (op,), origin=getattr(mean, "origin", None), shape=_shape(target))


def replace(site: str, values: Tensor | Sequence[Tensor] | Activations, at: At = "all") -> Edit:
    """Overwrite activations with `values`, in any form that `cache` returns.

    That is one vector for all prompts, `[prompt, d]`, or one `[position, d]` for each prompt. At
    `z` a vector is `[head, d_head]`.
    """
    parsed = Site.parse(site)
    given = values[parsed.name] if isinstance(values, Mapping) else values
    given = given if isinstance(given, Sequence) else torch.as_tensor(given)
    axes = len(parsed.spec.shape)
    if isinstance(given, Tensor) and given.shape[:-axes] == (1,):
        given = given[0]
    shared = isinstance(given, Tensor) and given.ndim <= axes
    each = [_copy(value) for value in ([given] if shared else given)]
    each = [value if value.ndim > axes else value[None] for value in each]
    shapes = {_shape(value[0]) for value in each if len(value)}
    if len(shapes) != 1:
        raise CredmechError(f"The values for {parsed} need one shape, not {sorted(shapes)}.")
    return Edit(
        parsed,
        at,
        tuple(map(ops.Replace, each)),
        origin=getattr(values, "origin", None),
        shape=shapes.pop(),
        prompts=None if shared else len(each),
    )


def displace(direction: Direction, like: Edit) -> Edit:
    """A control for `like`: move the same tokens equally far, but along `direction`.

    Ablating a random direction hardly moves the activations, so it controls for little. This
    matches the length token by token. The sign follows `like`'s move along its own direction, or
    along the first of several.
    """
    unit = direction.unit.flatten()
    if like.shape is not None and math.prod(like.shape) != len(unit):
        raise CredmechError(
            f"The direction has width {len(unit)} and the edit {math.prod(like.shape)}."
        )
    return dataclasses.replace(
        like,
        ops=tuple(ops.Displace(unit, op) for op in like.ops),
        origin=common_origin(like.origin, direction.origin),
        shape=_shape(direction.vector),
    )


def transform(
    site: str,
    function: Callable[[Float[Tensor, "n *d"]], Float[Tensor, "n *d"]],
    at: At = "all",
    *,
    origin: Origin | None = None,
    width: int | None = None,
) -> Edit:
    """Apply your own function to each selected token's activation, with full reuse.

    It gets fp32 rows in the site's shape, `[n, d]` or `[n, head, d_head]`, on the activation's
    device, from any prompts in any order. It is tried on a few rows first: one that mixes rows is
    an error, and a random one draws anew for each sequence. For a function of whole sequences,
    use `model.hooks`.
    """
    if not callable(function):
        raise CredmechError(f"transform takes a function, not a {type(function).__name__}.")
    shape = None if width is None else (width,)
    return Edit(Site.parse(site), at, (ops.Map(function),), origin=origin, shape=shape)


def _along(directions: list[Direction], at: At, op: ops.Op, layers: Layers) -> Edit:
    sites = [Site.parse(site) for site in sorted({direction.site for direction in directions})]
    if len(sites) > 1 and (layers is None or len({site.kind for site in sites}) > 1):
        raise CredmechError(
            f"These directions lie at different sites, {sites[0]} and {sites[-1]}: make one edit "
            "for each site, or, for one kind of site, say with layers= where to remove their span."
        )
    chosen: Literal["all"] | tuple[int, ...] | None
    if layers is None or isinstance(layers, str):
        if layers not in (None, "all"):
            raise CredmechError(f'layers is "all", a number or a list of them, not {layers!r}.')
        chosen = layers
    else:
        listed: Any = layers.tolist() if hasattr(layers, "tolist") else layers
        chosen = tuple(map(int, listed if isinstance(listed, Iterable) else [listed]))
    origin = common_origin(*(direction.origin for direction in directions))
    return Edit(sites[0], at, (op,), chosen, origin, _shape(directions[0].vector))


def _mean(given: Mean, site: Site) -> Float[Tensor, "*d"]:
    if isinstance(given, Mapping):
        if site.name not in given:
            raise CredmechError(f"The reference activations hold nothing at {site}.")
        given = (given if isinstance(given, Activations) else Activations(given)).mean(site.name)
    return _copy(given)


def _copy(values: Any) -> Tensor:
    return torch.as_tensor(values).detach().to("cpu", torch.float32, copy=True)


def _shape(vector: Tensor) -> tuple[int, ...]:
    """Without axes of length 1, which hold no order to get wrong."""
    return tuple(size for size in vector.shape if size != 1) or (1,)


def _finite(alpha: float) -> float:
    if not math.isfinite(alpha):
        raise CredmechError(f"A strength must be a finite number, not {alpha}.")
    return float(alpha)
