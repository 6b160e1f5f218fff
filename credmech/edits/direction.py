"""A direction in one site's activation space."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from jaxtyping import Float
from torch import Tensor

from credmech.errors import CredmechError
from credmech.sites import Site
from credmech.store.origin import Origin


@dataclass(frozen=True, eq=False, repr=False)
class Direction:
    """A vector at a site, with the model that it came from when that is known.

    The vector keeps its length; `steer` and `ablate` use `unit`. `-direction` points the other way.
    It is a copy: `detached` says that the tensor it was made from required a gradient.
    """

    digest_tag = "Direction"

    site: str
    vector: Float[Tensor, "*d"]
    origin: Origin | None = None
    detached: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "site", Site.parse(self.site).name)
        object.__setattr__(self, "detached", self.detached or wants_gradient(self.vector))
        vector = torch.as_tensor(self.vector).detach().to("cpu", torch.float32, copy=True)
        object.__setattr__(self, "vector", vector)
        if not vector.isfinite().all():
            raise CredmechError(f"The direction at {self.site} holds NaN or infinite values.")

    @property
    def layer(self) -> int:
        """The block that the site is in."""
        return Site.parse(self.site).layer

    @property
    def norm(self) -> float:
        """The vector's length."""
        return float(self.vector.norm())

    @property
    def unit(self) -> Float[Tensor, "*d"]:
        """The vector at length 1."""
        if self.norm == 0:
            raise CredmechError(f"The direction at {self.site} has length 0, so it points nowhere.")
        return self.vector / self.norm

    def content(self) -> tuple[str, Tensor]:
        """For a digest. The origin only says which models to refuse."""
        return self.site, self.vector

    def __repr__(self) -> str:
        origin = f", from {self.origin}" if self.origin else ""
        return f"Direction({self.site!r}, {list(self.vector.shape)}, norm {self.norm:.4g}{origin})"

    def __neg__(self) -> "Direction":
        return replace(self, vector=-self.vector)


def wants_gradient(value: object) -> bool:
    """Whether a value holds a tensor that requires a gradient, or a direction made from one."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(wants_gradient, value))
    if isinstance(value, Direction):
        return value.detached
    return isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()


def as_directions(directions: Direction | Sequence[Direction]) -> list[Direction]:
    """A non-empty list of directions of one width, from one or many."""
    listed = [directions] if isinstance(directions, Direction) else list(directions)
    if not listed or not all(isinstance(direction, Direction) for direction in listed):
        raise CredmechError(
            "Give a Direction or a list of them. From a dict, pick a site first; from a tensor, "
            "make cm.Direction(site, vector); of a probe, take .direction."
        )
    widths = sorted({direction.vector.numel() for direction in listed})
    if len(widths) > 1:
        raise CredmechError(f"These directions differ in width: {widths[0]} and {widths[-1]}.")
    return listed


def span_of(
    vectors: Float[Tensor, "n d"], levels: Float[Tensor, " n"]
) -> tuple[Float[Tensor, "rank d"], Float[Tensor, " rank"]]:
    """An orthonormal basis of unit `vectors`, and in it the point with components `levels`.

    Vectors count as one only where they differ by no more than fp32 rounding.
    """
    left, singular, basis = torch.linalg.svd(vectors.double(), full_matrices=False)
    keep = singular > 5e-7 * singular[0]
    point = (left.T @ levels.double())[keep] / singular[keep]
    return basis[keep], point
