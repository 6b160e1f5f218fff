"""The tokens whose logits a direction raises and lowers most, by its direct effect."""

from dataclasses import dataclass

import pandas as pd
import plotly.graph_objects as go
import torch

from credmech import plots
from credmech.arguments import as_whole
from credmech.edits import Direction
from credmech.engine.run.head import can_unembed, direct_logits
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.results import Result
from credmech.sites import Site


@dataclass(frozen=True, eq=False)
class Words(Result, kind="words"):
    """The logit lens of a direction. `table` has `effect`, `rank`, `word` and `logit`.

    A `logit` is the word's for a stream that points along the direction, less the mean word's.
    `effect` is "promotes" for the highest, and "suppresses" for the lowest.
    """

    site: str
    table: pd.DataFrame

    @property
    def promotes(self) -> list[str]:
        """The words that it raises most, from the first."""
        return self.table.loc[self.table["effect"] == "promotes", "word"].tolist()

    @property
    def suppresses(self) -> list[str]:
        """The words that it lowers most, from the first."""
        return self.table.loc[self.table["effect"] == "suppresses", "word"].tolist()

    def plot(self) -> go.Figure:
        """Each word's logit, from the highest down."""
        table = self.table.sort_values("logit", ascending=False)
        # Different tokens can be spelled alike, as parts of characters are.
        repeats = table.groupby("word").cumcount()
        labels = [f"{word!r}{' ' * n}" for word, n in zip(table["word"], repeats, strict=True)]
        title = f"Logit lens of the direction at {self.site}"
        return plots.dots(
            table.assign(label=labels), "label", "logit", title=title, x_title="Logit less the mean"
        )


def words_of(model: Model, direction: Direction, top: int) -> Words:
    """The `top` words that a direction promotes, and those that it suppresses."""
    site, unit = Site.parse(direction.site), direction.unit.flatten()
    if site.in_encoder or not site.spec.in_stream:
        raise CredmechError(f"{site} is no part of the decoder's stream, so it has no logits.")
    model.require(direction.origin, len(unit), "the direction")
    with model.anatomy.locked(), torch.no_grad():
        if not can_unembed(model):
            raise CredmechError(f"The logits of {model.name} need more than its residual stream.")
        logits = direct_logits(model, unit[None])[0].cpu()
    is_usable = logits.isfinite()  # A model may rule tokens out with −inf.
    top = as_whole(top, "top", 1, int(is_usable.sum()))
    logits = logits - logits[is_usable].mean()
    tables = []
    for effect, sign in (("promotes", 1), ("suppresses", -1)):
        ids = (sign * logits).where(is_usable, -torch.inf).topk(top).indices
        columns = {"rank": range(top), "word": model.spell(ids), "logit": logits[ids].numpy()}
        tables.append(pd.DataFrame({"effect": effect, **columns}))
    return Words(site.name, pd.concat(tables, ignore_index=True))
