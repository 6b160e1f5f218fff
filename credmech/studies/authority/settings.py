"""What a run of the study does, and on how many items."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, InstanceOf, ValidationInfo

from credmech import CredmechError
from credmech.arguments import as_seed, as_whole
from credmech.sites import KINDS, NATIVE
from credmech.store.validation import validate

EXPERIMENTS = ("behaviour", "adding", "removal", "attribution", "affect", "transfer", "cost")
SITES = [kind for kind in NATIVE if KINDS[kind].in_stream]


def _optional_int(least: int | None) -> BeforeValidator:
    """A validator for None or a whole number of at least `least`."""

    def parse(value: Any, field: ValidationInfo) -> int | None:
        return None if value is None else as_whole(value, str(field.field_name), least)

    return BeforeValidator(parse)


@dataclass(frozen=True)
class Sizes:
    """Caps on the work; None lifts one. The defaults are those for a CPU or an endpoint.

    Args:
        items: Questions to ask with no cue.
        known: Asking stops at this many right answers. A fifth of them fit directions, a fifth
            choose the layer and strength, and three fifths are reported.
        ladder: Known items that are asked with every wording of the cues.
        side: Reported items in each experiment but the removal matrix.
        layers: Evenly spaced layers to choose among.
        words: Words of the lexicon.
        nulls: Random directions, and as many from shuffled labels.
        role_questions: Questions that each played role answers, of six.
    """

    items: int | None = None
    known: int | None = 100
    ladder: int | None = 24
    side: int | None = 16
    layers: int | None = 10
    words: int | None = 600
    nulls: int = 2
    role_questions: int = 2

    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            if size is not None or name in ("nulls", "role_questions"):
                vars(self)[name] = as_whole(size, f"Among the sizes, {name}", 1)


QUICK = Sizes(items=120, known=50, ladder=9, side=9, layers=8, nulls=1)
# 600 reported items put a rate within 4 points, and 200 within 7.
GPU = Sizes(known=1000, ladder=200, side=200, layers=20, words=2000, nulls=4, role_questions=6)
UNCAPPED = Sizes(None, None, None, None, None, None, nulls=8, role_questions=6)


@dataclass(frozen=True)
class Settings:
    """Everything but the model and the data that can change a result.

    Args:
        protocol: "authors" selects the paper's prompt, its contrast, and removal to zero.
        form: "open", or "options" to list both answers. By default, options for multiple-choice
            questions and where the answers are sentences.
        contrast: What a cue's mean activation is compared with: the "neutral" note, or the
            "last-token" of the prompt with no cue. By default, that of the protocol.
        layer: The block that is edited, from 0. By default it is chosen on its own items.
        max_new_tokens: The longest reply. By default 24, 48 with options, 256 at an endpoint.
        seed: Orders the items, and with that the three folds; draws the nulls.
        sizes: By default those of the run that is resumed, or else `GPU` or `Sizes()` by device.
        site: Where in a block directions are fitted and edited: any kind as wide as the residual
            stream.
    """

    protocol: Literal["default", "authors"] = "default"
    form: Literal["open", "options"] | None = None
    contrast: Literal["neutral", "last-token"] | None = None
    layer: Annotated[int | None, _optional_int(None)] = None
    max_new_tokens: Annotated[int | None, _optional_int(1)] = None
    seed: Annotated[int, BeforeValidator(lambda seed: as_seed(seed))] = 0
    sizes: InstanceOf[Sizes] | None = None
    site: str = "resid_post"

    def __post_init__(self) -> None:
        vars(self).update(validate(Settings, vars(self)))
        if self.site not in SITES:
            raise CredmechError(f"The site must be one of {', '.join(SITES)}, not {self.site!r}.")
        if self.authors and self.form == "open":
            raise CredmechError("The authors' prompt lists options, so its form cannot be open.")

    @property
    def authors(self) -> bool:
        """Whether the paper's own protocol is followed."""
        return self.protocol == "authors"

    @property
    def reference(self) -> str:
        """The cue whose mean activation is subtracted to give each direction."""
        last_token = self.contrast == "last-token" if self.contrast else self.authors
        return "none" if last_token else "neutral"
