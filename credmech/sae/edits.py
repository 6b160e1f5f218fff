"""An SAE's features as directions, monitors and edits."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from credmech.arguments import as_real
from credmech.edits import Direction, Edit
from credmech.edits.monitor import Gate, Monitor
from credmech.edits.ops import Map, Op, Ranks, Vectors
from credmech.errors import CredmechError
from credmech.positions import At
from credmech.sae.coder import ROWS_AT_ONCE, SAE, Coder
from credmech.sae.frozen import FrozenCoder
from credmech.sae.tokens import skipped_ids, trained_at
from credmech.sites import Site


@dataclass(frozen=True, eq=False, repr=False)
class Splice(Op):
    """Replaces activations by the SAE's reconstruction."""

    digest_tag = "Splice"

    sae: Coder

    def flat(self, rows: Vectors, ranks: Ranks) -> Vectors:
        coder = self.sae.on_gpu_if_room(rows.device)
        return torch.cat([coder.reconstruct(part)[0] for part in rows.split(ROWS_AT_ONCE)])


@dataclass(frozen=True, eq=False, repr=False)
class Clamp(Op):
    """Adds the change in the reconstruction that setting some features to `values` causes."""

    digest_tag = "Clamp"

    sae: Coder
    values: tuple[tuple[int, float], ...]

    def flat(self, rows: Vectors, ranks: Ranks) -> Vectors:
        coder, values = self.sae.on_gpu_if_room(rows.device), dict(self.values)
        return rows + torch.cat([coder.change(part, values) for part in rows.split(ROWS_AT_ONCE)])


class FeatureProbe(Monitor):
    """The activation of one of an SAE's features."""

    digest_tag = "FeatureProbe"

    def __init__(self, coder: FrozenCoder, feature: int) -> None:
        self._coder, self.feature = coder, coder.require_feature(feature)
        self.site, self.origin = coder.require_site(), coder.origin
        self.needs_bos, self.module = coder.needs_bos, coder.module

    @property
    def shape(self) -> tuple[int, ...]:
        return (self._coder.d_in,)

    def values(self, rows: Vectors) -> Float[Tensor, " n"]:
        coder = self._coder.on_gpu_if_room(rows.device)
        codes = (coder.encode(part).select([self.feature]) for part in rows.split(ROWS_AT_ONCE))
        return torch.cat([part.values[:, 0] for part in codes]).to(rows)

    def content(self) -> tuple[FrozenCoder, int]:
        """For a digest."""
        return self._coder, self.feature

    def __repr__(self) -> str:
        return f"FeatureProbe({self.site!r}, feature {self.feature})"


def feature_probe(sae: SAE, feature: int) -> FeatureProbe:
    """A feature's activation, to use as a `Probe` is: in `record=`, or with `.above` in `when=`."""
    if not isinstance(coder := frozen_coder(sae), FrozenCoder):
        raise CredmechError(
            "This SAE has your own hooks, classes or activation, so it cannot be copied. Call its "
            "encode on a cache instead."
        )
    return FeatureProbe(coder, feature)


def feature_direction(sae: SAE, feature: int) -> Direction:
    """A feature's decoder row, for `steer` and `ablate`."""
    coder = Coder(sae)
    vector = sae.W_dec[coder.require_feature(feature)]
    direction = Direction(coder.require_site(), vector, coder.origin)
    if getattr(sae.cfg, "rescale_acts_by_decoder_norm", False):
        return Direction(direction.site, direction.unit, direction.origin)
    return direction


def splice(sae: SAE, at: At | None = None, *, when: Gate | None = None) -> Edit:
    """Replace activations by the SAE's reconstruction of them. It runs where the model is.

    With no `at`, it acts on the SAE's own tokens: the positions that it was trained at, except
    special tokens such as the BOS, and a first token with an outsize norm (an attention sink).
    """
    coder = frozen_coder(sae)
    return edit_for(coder, Splice(coder), at, when)


def clamp(
    sae: SAE, values: Mapping[int, float], at: At | None = None, *, when: Gate | None = None
) -> Edit:
    """Hold features at fixed values, as in `clamp(sae, {17: 0.0, 204: 8.0})`.

    What the SAE fails to reconstruct is kept, so nothing else about the activation changes.
    With no `at`, it acts on the SAE's own tokens, as `splice` does.
    """
    coder = frozen_coder(sae)
    if not isinstance(values, Mapping | pd.Series) or not len(values):
        raise CredmechError(
            f"values must give a number for each feature, as in {{17: 0}}, not {values!r:.80}."
        )
    fixed = {
        coder.require_feature(feature): as_real(value, f"The value of feature {feature}")
        for feature, value in values.items()
    }
    if len(fixed) < len(values):
        raise CredmechError("values has a feature more than once.")
    return edit_for(coder, Clamp(coder, tuple(sorted(fixed.items()))), at, when)


def edit_for(coder: Coder, op: Op, at: At | None, when: Gate | None = None) -> Edit:
    """An edit at the SAE's site. If the SAE could not be copied, the op counts as user code."""
    if isinstance(op, Splice | Clamp) and not isinstance(coder, FrozenCoder):
        op = Map(partial(op, ranks=torch.empty(0)))
    site = Site.parse(coder.require_site())
    return Edit(
        site,
        trained_at(coder.metadata) if at is None else at,
        (op,),
        origin=coder.origin,
        shape=(coder.d_in,),
        needs_bos=coder.needs_bos,
        module=coder.module,
        skipped_ids=skipped_ids(coder.metadata) if at is None else None,
        when=when,
    )


def frozen_coder(sae: SAE) -> Coder:
    """A frozen copy of the SAE, or the SAE itself if it has the user's hooks, classes or k."""
    coder = Coder(sae)
    return FrozenCoder.of(coder) if coder.is_stock else coder
