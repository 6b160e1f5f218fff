"""The prompts on which a feature fires most."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
from PIL import Image

from credmech import plots, report
from credmech.activations.shuffling import prompt_of
from credmech.activations.store import ActivationStore
from credmech.errors import CredmechError
from credmech.prompts import Prompts, as_prompts
from credmech.prompts.images import open_image
from credmech.prompts.labels import labels_of, with_labels
from credmech.results import Result
from credmech.sae.coder import Coder
from credmech.sae.rows import Data
from credmech.store.files import PathLike

if TYPE_CHECKING:
    from sae_lens import SAE

_BEFORE, _AFTER, _SIDE = 16, 6, 256


@dataclass(frozen=True, eq=False)
class Examples(Result, kind="examples"):
    """A `table` of feature, activation, prompt, row and text, and `pictures` by prompt.

    From a store the table also has the token's `position`, and `text` marks it ⟦so⟧. The
    prompts' labels follow.
    """

    table: pd.DataFrame
    pictures: Mapping[int, Image.Image]

    def plot(self) -> go.Figure:
        """Each feature's activation in its examples, from the highest down."""
        ranked = self.table.assign(rank=self.table.groupby("feature").cumcount() + 1)
        return plots.curves(ranked, "rank", "activation", "feature")

    def blocks(self) -> list[report.Block]:
        """The examples as part of a report: a table for each feature, and its thumbnails."""
        blocks: list[report.Block] = []
        for feature, rows in self.table.groupby("feature", sort=False):
            blocks += [
                report.Heading(f"Feature {feature}", level=2),
                report.Table(rows.drop(columns=["feature", "row"])),
            ]
            if shown := [
                report.Picture(self.pictures[prompt], f"prompt {prompt}: {value:.3g}")
                for prompt, value in zip(rows["prompt"], rows["activation"], strict=True)
                if prompt in self.pictures
            ]:
                blocks.append(report.Gallery(shown, columns=5, max_side=_SIDE))
        return blocks or [report.Paragraph("These features fire on none of the prompts.")]

    def save(self, path: PathLike) -> None:
        """Write the examples as a page if `path` ends in `.html`, and otherwise as a result."""
        if Path(path).suffix.lower() in (".html", ".htm"):
            report.write_report(path, "Top examples", self.blocks())
        else:
            super().save(path)


def top_examples(
    sae: "SAE",
    x: Data,
    features: int | Iterable[int],
    n: int = 10,
    *,
    prompts: Prompts | None = None,
) -> Examples:
    """The `n` prompts in which each feature reaches its highest activation, in one pass over `x`.

    A store knows its text and images. With a tensor or a cache, pass the `prompts` behind it.
    """
    coder = Coder(sae)
    rows = coder.rows(x)
    listed: Any = features.tolist() if isinstance(features, torch.Tensor) else features
    listed = listed if isinstance(listed, Iterable) else [listed]
    wanted = list(dict.fromkeys(map(coder.require_feature, listed)))
    given = None if prompts is None else as_prompts(prompts)
    if given is not None and len(given) != len(rows.groups):
        raise CredmechError(f"{len(given)} prompts were given for {len(rows.groups)} cached ones.")
    if n < 1 or not wanted:
        raise CredmechError("Ask for at least one feature and one example.")

    best: list[pd.DataFrame] = []
    for numbers, values in rows.chunks():
        acts = coder.encode(values)[:, wanted].cpu()
        row, column = (index.numpy() for index in torch.where(acts > 0))
        found = {
            "feature": np.array(wanted)[column],
            "activation": acts.numpy()[row, column],
            "prompt": prompt_of(rows.starts, numbers[row]),
            "row": numbers[row],
        }
        table = pd.concat([*best, pd.DataFrame(found)])
        table = table.sort_values("activation", ascending=False, kind="stable")
        best = [table.drop_duplicates(["feature", "prompt"]).groupby("feature").head(n)]
    table = best[0].sort_values(
        "feature", key=lambda column: column.map(wanted.index), kind="stable"
    )
    table = table.reset_index(drop=True)

    pictures: dict[int, Image.Image] = {}
    if isinstance(x, ActivationStore):
        table["position"] = x.provenance(table["row"])["position"].to_numpy()
        table["text"] = [_in_context(x, p, r) for p, r in table[["prompt", "row"]].to_numpy()]
        thumbnails = {number: x.prompt(number).thumbnail for number in set(table["prompt"])}
        pictures = {number: image for number, image in thumbnails.items() if image}
    elif given is not None:
        table["text"] = ["\n".join(given[number].texts()) for number in table["prompt"]]
        for number in set(table["prompt"]):
            for image in given[number].images()[:1]:
                pictures[number] = open_image(image)
                pictures[number].thumbnail((_SIDE, _SIDE))
    labels = labels_of(prompts)
    if labels is None:
        labels = getattr(x, "labels", None)
    return Examples(with_labels(table, labels, "prompt"), pictures)


def _in_context(store: ActivationStore, prompt: int, row: int) -> str:
    stored = store.prompt(prompt)
    if len(stored.tokens) < 2:
        return stored.text
    at, tokens = row - store.starts[prompt], stored.tokens
    # A character that takes several tokens is stored with the last of them.
    at = next((i for i in range(at, len(tokens)) if tokens[i]), at)
    # An image is a long run of one placeholder token, which would crowd out the rest.
    before, after = (
        "".join(token for i, token in enumerate(part) if part[i : i + 3] != [token] * 3)
        for part in (tokens[max(at - _BEFORE, 0) : at], tokens[at + 1 : at + 1 + _AFTER])
    )
    return f"{before}⟦{tokens[at]}⟧{after}"
