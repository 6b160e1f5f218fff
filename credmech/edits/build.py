"""The edits that users build."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from credmech.activation_cache import Activations, site_named
from credmech.arguments import Indices, as_flag, as_layers, as_real, as_seed, as_whole
from credmech.edits import ops
from credmech.edits.direction import Direction, as_directions, wants_gradient
from credmech.edits.edit import Edit
from credmech.edits.monitor import Gate
from credmech.edits.selection import Selection
from credmech.edits.valued import MapWithValues, values_by_prompt
from credmech.errors import CredmechError
from credmech.positions import At
from credmech.sites import Site
from credmech.store.digests import digest
from credmech.store.origin import Origin, common_origin

Mean = Float[Tensor, "*d"] | Activations


def steer(
    direction: Direction,
    alpha: float,
    at: At = "all",
    *,
    relative: bool = False,
    layers: Indices = None,
    heads: Indices = None,
    neurons: Indices = None,
    when: Gate | None = None,
) -> Edit:
    """Add `alpha` times the unit direction, or with `relative`, `alpha` times each token's norm.

    `layers` applies it at the same kind of site in those layers, instead of the direction's own.
    With `heads` or `neurons`, those get their part of that step, and the others stay as they are.
    With `when=probe.above(0.5)`, this and any other edit acts only where that probe fires.
    """
    (direction,) = as_directions([direction])
    edit = _noting_gradients(
        _along([direction], at, layers, heads, neurons, when), direction, alpha
    )
    step = ops.Add(direction.unit.flatten(), as_real(alpha, "alpha"), as_flag(relative, "relative"))
    return _with_ops(edit, [step])


def ablate(
    directions: Direction | Sequence[Direction],
    at: At = "all",
    *,
    to: Mean | None = None,
    everywhere: bool = False,
    layers: Indices = None,
    heads: Indices = None,
    neurons: Indices = None,
    when: Gate | None = None,
) -> Edit:
    """Remove a direction, or the span of several: set the component to 0, or to that of `to`.

    `to` is a mean vector, or activations, whose mean at each edited site is used. `layers="all"`
    ablates at the same kind of site in every layer. With `heads` or `neurons`, each direction is
    first cut down to its part within those. Ablations that follow one another in a list of edits
    remove their joint span wherever they meet.

    `everywhere` removes it from the first block's input and from all that any branch adds, so that
    the residual stream never holds it. `save_model` can write that into the weights.
    """
    removed = as_directions(directions)
    if as_flag(everywhere, "everywhere"):
        edit = _everywhere(removed, at, when, to=to, layers=layers, heads=heads, neurons=neurons)
    else:
        edit = _along(removed, at, layers, heads, neurons, when)
    edit = _noting_gradients(edit, removed, to)
    units = torch.stack([_unit(direction, edit.selection).flatten() for direction in removed])
    if to is None:
        return dataclasses.replace(edit, ops=(ops.Project(units, torch.zeros(len(units))),))

    def to_mean(site: Site) -> ops.Op:
        mean = _mean(to, site).flatten()
        if len(mean) != units.shape[1]:
            raise CredmechError(
                f"The mean has width {len(mean)} and the direction {units.shape[1]}."
            )
        return ops.Project(units, units.double() @ mean.double())

    origin = common_origin(edit.origin, getattr(to, "origin", None))
    sites, op_layers = _sources(edit, to, by_layer=layers is not None)
    return dataclasses.replace(
        edit, ops=tuple(map(to_mean, sites)), op_layers=op_layers, origin=origin
    )


def interpolate(
    site: str,
    mean: Mean,
    alpha: float,
    at: At = "all",
    *,
    layers: Indices = None,
    heads: Indices = None,
    neurons: Indices = None,
    when: Gate | None = None,
) -> Edit:
    """Move part of the way to a mean: h + alpha (mean − h).

    The mean is that of the whole site, also with `heads` or `neurons`. `site` and `layers` are as
    in `replace`.
    """
    edit = _noting_gradients(_at_site(site, at, layers, heads, neurons, when), mean, alpha)
    sites, op_layers = _sources(edit, mean, by_layer=not Site.is_name(site))
    targets = [_mean(mean, source) for source in sites]
    return _with_ops(
        dataclasses.replace(
            edit,
            origin=getattr(mean, "origin", None),
            shape=_one_shape(targets, edit.site),
            op_layers=op_layers,
        ),
        [ops.Interpolate(target.flatten(), as_real(alpha, "alpha")) for target in targets],
    )


def replace(
    site: str,
    values: Tensor | Sequence[Tensor] | Activations,
    at: At = "all",
    *,
    layers: Indices = None,
    heads: Indices = None,
    neurons: Indices = None,
    when: Gate | None = None,
) -> Edit:
    """Overwrite activations with `values`, in any form that `cache` returns.

    That is one vector for all prompts, `[prompt, d]`, or one `[position, d]` for each prompt. At
    `z` a vector is `[head, d_head]`. With `heads` or `neurons` only those are overwritten, and a
    vector holds either all of them or just those, in that order.

    With a site's full name, `layers` writes that site's values into those layers instead. With a
    kind of site, each of `layers` gets its own values from a cache.
    """
    edit = _noting_gradients(_at_site(site, at, layers, heads, neurons, when), values)
    sites, op_layers = _sources(edit, values, by_layer=not Site.is_name(site))
    by_layer = [_by_prompt(values, source) for source in sites]
    all_values = [value for by_prompt, _ in by_layer for value in by_prompt]
    counts = {count for _, count in by_layer}
    if len(counts) > 1:
        raise CredmechError(f"The layers' values for {site} are for different numbers of prompts.")
    # Values may be as wide as a selection or as their prompt, so there the operation checks them.
    is_fixed = edit.selection is None and not edit.site.spec.by_key
    firsts = [value[0] for value in all_values if len(value)]
    shape = _one_shape(firsts, edit.site) if is_fixed or not firsts else None
    origin = getattr(values, "origin", None)
    has_one_head = heads is not None and edit.selection and len(edit.selection.indices) == 1
    if has_one_head and not isinstance(values, Mapping):
        tensors = [values] if hasattr(values, "ndim") else values
        rows = [len(t) for t in tensors if getattr(t, "ndim", 0) == 2 and len(t) > 1]
        edit = dataclasses.replace(edit, unclear_rows=next(iter(rows), None))
    return _with_ops(
        dataclasses.replace(
            edit, origin=origin, shape=shape, op_layers=op_layers, prompts=counts.pop()
        ),
        map(ops.Replace, all_values),
    )


def zero(
    site: str,
    at: At = "all",
    *,
    layers: Indices = None,
    heads: Indices = None,
    neurons: Indices = None,
    when: Gate | None = None,
) -> Edit:
    """Set activations to 0, or only some `heads` or `neurons`.

    `site` is a full name, or a kind such as `"z"` with `layers`.
    """
    return _with_ops(_at_site(site, at, layers, heads, neurons, when), [ops.Zero()])


def add_noise(
    site: str,
    std: float = 0.1,
    at: At = "all",
    seed: int = 0,
    *,
    layers: Indices = None,
    heads: Indices = None,
    neurons: Indices = None,
    when: Gate | None = None,
) -> Edit:
    """Add Gaussian noise of standard deviation `std`, in the activation's own units.

    Tokens, sites, seeds and values of `at` have independent draws. Prompts do not: the n-th token
    that `at` names gets the same noise in every prompt, condition and call, on any device. `site`
    is a full name, or a kind with `layers`.
    """
    edit = _noting_gradients(_at_site(site, at, layers, heads, neurons, when), std)
    noise = ops.AddNoise(as_real(std, "std", 0), as_seed(seed), stream=digest(edit.at))
    return _with_ops(edit, [noise])


def displace(direction: Direction, like: Edit) -> Edit:
    """A control for `like`: move the same tokens equally far, but along `direction`.

    Ablating a random direction hardly moves the activations, so it controls for little. This
    matches the length token by token. The sign follows `like`'s move along its own direction, or
    along the first of several. If `like` selects heads or neurons, the move stays within them.
    """
    unit = direction.unit.flatten()
    if like.shape is not None and math.prod(like.shape) != len(unit):
        raise CredmechError(
            f"The direction has width {len(unit)} and the edit {math.prod(like.shape)}."
        )
    like, origin = _noting_gradients(like, direction), common_origin(like.origin, direction.origin)
    return _with_ops(
        dataclasses.replace(like, origin=origin, shape=ops.squeezed(direction.vector)),
        [ops.Displace(unit, op.without_selection) for op in like.ops],
    )


def transform(
    site: str,
    function: Callable[..., Float[Tensor, "n *d"]],
    at: At = "all",
    *,
    values: Tensor | Sequence[Tensor] | None = None,
    layers: Indices = None,
    heads: Indices = None,
    neurons: Indices = None,
    when: Gate | None = None,
    origin: Origin | None = None,
    width: int | None = None,
) -> Edit:
    """Apply your own function to each selected token's activation, with full reuse.

    It gets fp32 rows in the site's shape, `[n, d]` or `[n, head, d_head]`, on the activation's
    device, from any prompts in any order. With `heads` or `neurons` it gets only those, in that
    order. It is tried on a few rows first: one that mixes rows is an error, and a random one draws
    anew for each sequence. For a function of whole sequences, use `model.hooks`.

    With `values`, it is called as `function(rows, values)`, with a value for each row. Give
    `[prompt, ...]`, or a list with a `[position, ...]` for each prompt. Gradients reach them.
    """
    if not callable(function):
        raise CredmechError(f"transform takes a function, not a {type(function).__name__}.")
    edit = _at_site(site, at, layers, heads, neurons, when)
    shape = None if width is None else (as_whole(width, "width", 1),)
    edit = dataclasses.replace(edit, origin=origin, shape=shape)
    if values is None:
        return dataclasses.replace(edit, ops=(ops.Map(function, edit.selection),))
    by_prompt = tuple(MapWithValues(function, v, edit.selection) for v in values_by_prompt(values))
    return dataclasses.replace(edit, ops=by_prompt, prompts=len(by_prompt))


def _at_site(
    site: str | Site, at: At, layers: Indices, heads: Indices, neurons: Indices, when: Gate | None
) -> Edit:
    """Where an edit acts. It has no operations yet."""
    chosen = as_layers(layers)
    if Site.is_name(site):
        parsed = Site.parse(site)
    elif chosen is None:
        raise CredmechError(
            f"{site!r} is not a site's full name, such as 'blocks.3.hook_resid_post'. With a kind "
            'of site, give layers=: a list, or "all".'
        )
    else:
        parsed = Site.of(str(site), 0 if isinstance(chosen, str) else max(chosen[0], 0))
    return Edit(parsed, at, (), chosen, selection=Selection.at(parsed, heads, neurons), when=when)


def _along(
    directions: list[Direction],
    at: At,
    layers: Indices,
    heads: Indices,
    neurons: Indices,
    when: Gate | None,
) -> Edit:
    """Where an edit along some directions acts."""
    sites = [Site.parse(site) for site in sorted({direction.site for direction in directions})]
    if len(sites) > 1 and (layers is None or len({site.kind for site in sites}) > 1):
        raise CredmechError(
            f"These directions lie at different sites, {sites[0]} and {sites[-1]}: make one edit "
            "for each site, or, for one kind of site, say with layers= where to remove their span."
        )
    return dataclasses.replace(
        _at_site(sites[0], at, layers, heads, neurons, when),
        origin=common_origin(*(direction.origin for direction in directions)),
        shape=ops.squeezed(directions[0].vector),
    )


def _everywhere(directions: list[Direction], at: At, when: Gate | None, **unfit: object) -> Edit:
    """Where an ablation everywhere acts. None of the `unfit` arguments may be given."""
    if given := [name for name, value in unfit.items() if value is not None]:
        raise CredmechError(
            f"everywhere=True sets the component to 0 in the whole output of every layer, so it "
            f"takes no {given[0]}=. Give one or the other."
        )
    for site in (Site.parse(direction.site) for direction in directions):
        if not site.spec.in_stream or site.in_encoder:
            raise CredmechError(
                "everywhere=True needs a direction in the decoder's residual stream, and this one "
                f"lies at {site}."
            )
    origin = common_origin(*(direction.origin for direction in directions))
    shape = ops.squeezed(directions[0].vector)
    return Edit(
        Site("resid_pre", 0), at, (), origin=origin, shape=shape, when=when, everywhere=True
    )


def _noting_gradients(edit: Edit, *arguments: object) -> Edit:
    """The edit, marked `detached` if one of the tensors that it copies requires a gradient."""
    # Cached activations have no graph, and a store's would have to be loaded.
    tensors = [value for value in arguments if not isinstance(value, Activations)]
    return dataclasses.replace(edit, detached=edit.detached or wants_gradient(tensors))


def _with_ops(edit: Edit, whole: Iterable[ops.Op]) -> Edit:
    return dataclasses.replace(edit, ops=tuple(ops.selected(op, edit.selection) for op in whole))


def _sources(
    edit: Edit, values: object, by_layer: bool
) -> tuple[list[Site], tuple[int, ...] | None]:
    """The sites to take an edit's values from, and their layers if each layer gets its own."""
    if not by_layer or not isinstance(values, Mapping):
        return [edit.site], None
    held = [site for site in map(site_named, values) if site and site.kind == edit.site.kind]
    sites = held or [edit.site]
    return sites, tuple(site.layer for site in sites)


def _unit(direction: Direction, selection: Selection | None) -> Float[Tensor, "*d"]:
    if selection is None:
        return direction.unit
    if direction.vector.ndim != len(Site.parse(direction.site).spec.shape):
        raise CredmechError(
            f"The direction at {direction.site} has the shape {list(direction.vector.shape)}, "
            f"which has no axis for {selection}. Reshape its vector to that of the site."
        )
    return selection.unit(direction.unit)


def _by_prompt(values: Any, site: Site) -> tuple[list[Float[Tensor, "position *d"]], int | None]:
    """Each prompt's values and the number of prompts, or one value for all and None."""
    at_site = values[site.name] if isinstance(values, Mapping) else values
    at_site = at_site if isinstance(at_site, Sequence) else torch.as_tensor(at_site)
    axes = len(site.spec.shape)
    if isinstance(at_site, Tensor) and at_site.shape[:-axes] == (1,):
        at_site = at_site[0]
    shared = isinstance(at_site, Tensor) and at_site.ndim <= axes
    by_prompt = [_copy(value) for value in ([at_site] if shared else at_site)]
    by_prompt = [value if value.ndim > axes else value[None] for value in by_prompt]
    return by_prompt, None if shared else len(by_prompt)


def _one_shape(vectors: list[Tensor], site: Site) -> tuple[int, ...]:
    shapes = set(map(ops.squeezed, vectors))
    if len(shapes) != 1:
        raise CredmechError(f"The values for {site} need one shape, not {sorted(shapes)}.")
    return shapes.pop()


def _mean(mean: Mean, site: Site) -> Float[Tensor, "*d"]:
    if isinstance(mean, Mapping):
        if site.name not in mean:
            raise CredmechError(f"The reference activations hold nothing at {site}.")
        mean = (mean if isinstance(mean, Activations) else Activations(mean)).mean(site.name)
    return _copy(mean)


def _copy(values: Any) -> Tensor:
    return torch.as_tensor(values).detach().to("cpu", torch.float32, copy=True)
