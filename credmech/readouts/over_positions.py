"""Readouts that are means over a prompt's own positions."""

from dataclasses import dataclass

from credmech.positions import At, as_at
from credmech.store.digests import digest


@dataclass(frozen=True)
class _PositionsReadout:
    """A readout that is a mean over some of a prompt's own positions."""

    at: At

    def __post_init__(self) -> None:
        object.__setattr__(self, "at", as_at(self.at))

    @property
    def digest(self) -> str:
        """The SHA-256 of the readout's content."""
        return digest(self)


@dataclass(frozen=True)
class Loss(_PositionsReadout):
    """The mean cross-entropy of the prompt's tokens at `at`, each given those before it, in nats.

    The first token and image tokens are not predicted, and do not count.
    """

    digest_tag = "Loss"

    at: At = "all"


@dataclass(frozen=True)
class KL(_PositionsReadout):
    """KL(unedited ‖ edited) of the token that follows `at`, in nats: the mean over its positions.

    The reference is the same prompt with no edits, whose own score is exactly 0. In `patch` it is
    the recipient, and a donor's score is its KL from that.
    """

    digest_tag = "KL"

    at: At = "last"

    def content(self) -> dict[str, At]:
        """For a digest, in which the default does not show."""
        return {} if self.at == "last" else {"at": self.at}
