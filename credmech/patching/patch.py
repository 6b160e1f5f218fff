"""Patch activations from donors into recipients."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from credmech.arguments import Indices, as_list
from credmech.engine import (
    BoundEdits,
    require_model,
)
from credmech.engine.relatives import Relatives
from credmech.model.core import Model
from credmech.patching.axes import each_position, image_regions
from credmech.patching.grid import (
    PatchGrid,
    PatchMethod,
    first_site,
    is_each,
)
from credmech.patching.pairs import Pairs, run_grid
from credmech.patching.result import PatchResult
from credmech.patching.subspace import Directions, PatchSubspace
from credmech.positions import At, as_at
from credmech.prompts import Prompts
from credmech.readouts import Readout
from credmech.scoring import Edits
from credmech.sites import Site


def patch(
    model: Model,
    donors: Prompts,
    recipients: Prompts,
    readout: Readout,
    site: str | None = None,
    at: At = "last",
    *,
    within: At = "all",
    layers: Indices = None,
    window: int = 1,
    from_layer: int | None = None,
    heads: Indices = None,
    neurons: Indices = None,
    subspace: Directions | None = None,
    donor_model: Model | None = None,
    edits: Edits = (),
    method: PatchMethod = "exact",
    groups: str | None = None,
    reuse: bool = True,
    batch_size: int | None = None,
) -> PatchResult:
    """Write each donor's activations into its recipient, one layer at a time, and read the score.

    `transfer` is `[layer]`; `at="each"` adds an axis of positions, and a site with heads, such as
    `"z"`, one of heads. At a site of the image encoder, layers and positions are the encoder's.

    Args:
        site: A kind of site, or a full name. The default is `"resid_post"`, or a subspace's own.
        at: The positions that are patched together, or `"each"` for one at a time.
        within: With `at="each"`, the positions to go through.
        layers: The layers to patch; all by default, or a subspace's own.
        window: How many neighbouring layers are patched together. An even one reaches further up.
        from_layer: Read the donor at this layer, whichever is written. A prompt may then be its
            own donor.
        heads: Patch just these heads, together, so that there is no axis of heads.
        neurons: Patch just these neurons, together; or `"each"` for an axis of neurons, best with
            `method="gradient"`.
        subspace: Directions. Only the components in their span come from the donor.
        donor_model: A relative of `model` that runs the donors, such as a fine-tune. With the same
            prompts on both sides, this finds where the two models differ.
        edits: Applied to the recipients, with and without a patch, and never in the donors.
        method: `"gradient"` estimates the whole grid from one backward pass. This is
            attribution patching: use it to screen cells, and confirm them exactly.
        groups: The label that intervals are taken over: the recipients', or `donor_<name>`.
        reuse: False runs a whole forward pass for each cell.
        batch_size: The most sequences in a pass.
    """
    require_model(model)
    relatives = _relatives(model, donor_model)
    pairs = Pairs.of(donors, recipients, readout, groups)
    at, within = as_at(at), as_at(within)
    span = None if subspace is None else PatchSubspace.of(subspace, model, donor_model)
    site, layers = _locate(span, site, layers, "resid_post")
    axis = None
    if is_each(at, within):
        axis = each_position(model, first_site(site), pairs.recipients[0], "recipient", within)
        at = within
    grid = PatchGrid.of(model, site, layers, window, method, heads, neurons, span)
    return run_grid(
        model, pairs, readout, grid, at, axis, from_layer, edits, reuse, batch_size, relatives
    )


def patch_both(
    model: Model,
    a: Prompts,
    b: Prompts,
    readout: Readout,
    site: str | None = None,
    at: At = "last",
    *,
    within: At = "all",
    layers: Indices = None,
    window: int = 1,
    from_layer: int | None = None,
    heads: Indices = None,
    neurons: Indices = None,
    subspace: Directions | None = None,
    donor_model: Model | None = None,
    edits: Edits = (),
    method: PatchMethod = "exact",
    groups: str | None = None,
    reuse: bool = True,
    batch_size: int | None = None,
) -> tuple[PatchResult, PatchResult]:
    """`patch` from `a` into `b`, and from `b` into `a`, with each image encoded once.

    Patching from the prompt that has an effect shows what suffices for it (denoising), and
    patching into that prompt shows what is necessary (noising). A `donor_model` runs `a`, and
    `model` runs `b`, in both directions.
    """
    require_model(model)
    a, b, edits = _reusable(a), _reusable(b), _reusable(edits)
    run = partial(
        patch,
        readout=readout,
        site=site,
        at=as_at(at),
        within=as_at(within),
        layers=_reusable(layers),
        window=window,
        from_layer=from_layer,
        heads=_reusable(heads),
        neurons=_reusable(neurons),
        subspace=_reusable(subspace),
        edits=edits,
        method=method,
        groups=groups,
        reuse=reuse,
        batch_size=batch_size,
    )
    # Check the second direction now, so that it cannot fail after the first has run.
    pairs, model_of_a = Pairs.of(b, a, readout, groups), model
    if relatives := _relatives(model, donor_model):
        model_of_a = relatives.other
        BoundEdits(model_of_a, edits, len(pairs.recipients))
    with model.remember(), model_of_a.remember():
        return run(model, a, b, donor_model=model_of_a), run(model_of_a, b, a, donor_model=model)


def _locate(
    span: PatchSubspace | None, site: str | None, layers: Indices, default: str
) -> tuple[str, Indices]:
    """The site and layers to patch, where the caller may have left them out."""
    if span:
        return span.locate(site, layers)
    return default if site is None else site, layers


def _relatives(model: Model, donor_model: Model | None) -> Relatives | None:
    return None if donor_model is None or donor_model is model else Relatives(model, donor_model)


def _reusable(value: Any) -> Any:
    """An iterator as a list, since it would be empty the second time."""
    return as_list(value, "An iterator") if isinstance(value, Iterator) else value


def patch_image(
    model: Model,
    donors: Prompts,
    recipients: Prompts,
    readout: Readout,
    site: str | None = None,
    *,
    grid: tuple[int, int] = (4, 4),
    layers: Indices = None,
    window: int = 1,
    from_layer: int | None = None,
    heads: Indices = None,
    neurons: Indices = None,
    subspace: Directions | None = None,
    donor_model: Model | None = None,
    edits: Edits = (),
    method: PatchMethod = "exact",
    groups: str | None = None,
    reuse: bool = True,
    batch_size: int | None = None,
) -> PatchResult:
    """Patch the image's tokens one region at a time; `.overlay()` draws the result on the page.

    `grid` is (rows, columns), and `transfer` is `[layer, region]`, row by row. A token, or in the
    image encoder a patch, belongs to the region that holds its centre. The other options are
    `patch`'s, but the default site is `"resid_pre"`, and for a kind of site `layers` is 0.
    """
    require_model(model)
    relatives = _relatives(model, donor_model)
    pairs = Pairs.of(donors, recipients, readout, groups)
    span = None if subspace is None else PatchSubspace.of(subspace, model, donor_model)
    site, layers = _locate(span, site, layers, "resid_pre")
    axis = image_regions(first_site(site), pairs.donors, pairs.recipients, grid)
    if layers is None and not Site.is_name(site):
        layers = 0
    cells = PatchGrid.of(model, site, layers, window, method, heads, neurons, span)
    return run_grid(
        model, pairs, readout, cells, "image", axis, from_layer, edits, reuse, batch_size, relatives
    )
