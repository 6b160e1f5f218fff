"""What a TopK SAE is trained with, and the defaults that follow from the data's size."""

import math
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from credmech.errors import CredmechError
from credmech.store.validation import Count, Real, Whole, validate

WARM_UP, DECAY = 0.05, 0.3


@dataclass(frozen=True)
class Training:
    """The settings that `train_sae` documents. A 0 is filled in from the data by `fitted`."""

    k: Count = 32
    expansion: Annotated[
        Whole, Field(ge=1, le=4096, description="a whole number from 1 to 4,096")
    ] = 8
    batch_size: Count = 0
    steps: Count = 0
    lr: Annotated[Real, Field(gt=0, description="above 0")] = 0.0
    held_out: Annotated[Real, Field(ge=0, lt=1, description="a share from 0 to under 1")] = 0.05
    aux_weight: Annotated[Real, Field(ge=0, description="0 or more")] = 1 / 32
    dead_after: Count = 0

    @classmethod
    def of(cls, **settings: float | None) -> "Training":
        """Validate a user's settings. None stands for the default."""
        explicit = {name: value for name, value in settings.items() if value is not None}
        return cls(**validate(cls, explicit))

    def require_width(self, d_in: int) -> None:
        """Raise if there would be fewer latents than `k`."""
        if self.k > d_in * self.expansion:
            raise CredmechError(
                f"k={self.k} is above the SAE's width of {d_in * self.expansion} latents "
                f"({d_in} inputs × expansion {self.expansion})."
            )

    def fitted(self, n_rows: int, d_in: int, passes: int = 2) -> "Training":
        """These settings with every default filled in for that many training rows."""
        self.require_width(d_in)
        default_batch = min(max(2 ** int(math.log2(n_rows / 1000)), 256), 4096)
        batch_size = min(self.batch_size or int(default_batch), n_rows)
        steps = self.steps or max(math.ceil(passes * n_rows / batch_size), 300)
        # Adam moves each number by about lr, and a unit row's numbers are about d_in**-0.5.
        lr = self.lr or 0.25 / math.sqrt(d_in) * min(math.sqrt(200 / steps), 1.0)
        # In a short run, a tenth is too few rows for an average latent to fire.
        total, rows_per_firing = steps * batch_size, d_in * self.expansion // self.k
        window = min(max(total // 10, 20 * rows_per_firing), max(total // 2, 1), 10_000_000)
        dead_after = self.dead_after or window
        return replace(self, batch_size=batch_size, steps=steps, lr=lr, dead_after=dead_after)

    def learning_rate(self, step: int) -> float:
        """The learning rate of a step: a linear rise, a plateau, and a linear fall to 0."""
        rise, fall = (step + 1) / (WARM_UP * self.steps), (self.steps - step) / (DECAY * self.steps)
        return self.lr * min(rise, 1.0, fall)
