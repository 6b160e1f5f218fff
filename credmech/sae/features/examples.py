"""What a feature fires on."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from PIL import Image

from credmech import plots, report
from credmech.activations.entries import THUMBNAIL_SIDE, form_digest, prompt_digest, thumbnail
from credmech.activations.store import ActivationStore
from credmech.arguments import Indices, as_indices, as_whole
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.prompts import Prompt, Prompts, as_prompts
from credmech.prompts.labels import labels_of, with_labels
from credmech.results import Result
from credmech.sae.coder import Coder
from credmech.sae.features import contexts, pages
from credmech.sae.features.scanning import scan
from credmech.sae.features.words import direct_words
from credmech.sae.rows import Data
from credmech.sae.tokens import RowFilter, Which
from credmech.store import files

if TYPE_CHECKING:
    from sae_lens import SAE


@dataclass(frozen=True, eq=False)
class Examples(Result, kind="examples"):
    """Features with their examples. `examples[17]` is one of them; a notebook shows them as pages.

    Attributes:
        table: The top examples: feature, activation, prompt, row and text. From a store it also
            has the token's `position`, and `text` marks it ⟦so⟧. The prompts' labels follow.
        pictures: Each prompt's first image, small. `other_pictures` has any further ones.
        features: A row for each `feature`: the shares of the rows (`fires`) and of the `prompts` on
            which it is active, its `max`, and with a model the words that it `promotes` and
            `suppresses`.
        weaker: Like `table`, for examples near some lower `quantile` of those where it fires.
        marks: From a store, the active tokens and patches of all examples. A token has its `start`
            and `end` in `text`; a patch has its `image` and its box, in shares of that image.
    """

    table: pd.DataFrame
    pictures: Mapping[int, Image.Image]
    features: pd.DataFrame | None = None
    weaker: pd.DataFrame | None = None
    marks: pd.DataFrame | None = None
    other_pictures: Mapping[int, list[Image.Image]] = field(default_factory=dict)
    about: str = ""

    def __getitem__(self, features: Indices) -> "Examples":
        wanted = as_indices(features, "features", from_end=False)
        known = pages.features_of(self).set_index("feature", drop=False)
        if unknown := [number for number in wanted if number not in known.index]:
            raise CredmechError(f"These examples are not of feature {unknown[0]}.")
        parts = {
            name: table[table["feature"].isin(wanted)].reset_index(drop=True)
            for name in ("table", "weaker", "marks")
            if (table := getattr(self, name)) is not None
        }
        shown = {prompt for table in parts.values() for prompt in table["prompt"]}
        return replace(
            self,
            features=known.loc[wanted].reset_index(drop=True),
            pictures={n: own for n, own in self.pictures.items() if n in shown},
            other_pictures={n: own for n, own in self.other_pictures.items() if n in shown},
            **parts,
        )

    __iter__ = None

    def __repr__(self) -> str:
        return f"Examples({len(pages.features_of(self))} features, {len(self.table)} top examples)"

    def plot(self) -> go.Figure:
        """Each feature's activation in its examples, from the highest down."""
        ranked = self.table.assign(rank=self.table.groupby("feature").cumcount() + 1)
        return plots.curves(ranked, "rank", "activation", "feature")

    def blocks(self) -> list[report.Block]:
        """The examples as part of a report: a table for each feature, and its marked pictures."""
        blocks: list[report.Block] = []
        cards = pages.Cards(self)
        for feature, rows in self.table.groupby("feature", sort=False):
            blocks += [
                report.Heading(f"Feature {feature}", level=2),
                report.Table(rows.drop(columns=["feature", "row"])),
            ]
            if shown := [
                report.Picture(picture, f"prompt {prompt}: {value:.3g}")
                for prompt, value in zip(rows["prompt"], rows["activation"], strict=True)
                for picture in cards.marked_pictures(feature, prompt)
            ]:
                blocks.append(report.Gallery(shown, columns=5, max_side=THUMBNAIL_SIDE))
        return blocks or [report.Paragraph("These features fire on none of the prompts.")]

    def save(self, path: files.PathLike) -> None:
        """Write the feature page if `path` ends in `.html`, and otherwise a result."""
        if Path(path).suffix.lower() in (".html", ".htm"):
            files.write_text(path, pages.whole_page(self))
        else:
            super().save(path)

    def _ipython_display_(self) -> None:
        from IPython.display import HTML, display

        display(HTML(pages.for_notebook(self)))


def top_examples(
    sae: "SAE",
    x: Data,
    features: Indices = None,
    n: int = 10,
    *,
    prompts: Prompts | None = None,
    model: Model | None = None,
    at: Which = None,
) -> Examples:
    """The `n` prompts in which each feature peaks highest, and some weaker ones, in one pass.

    A store knows its text and images, and gives marked tokens and patches. With a tensor or a
    cache, pass the `prompts` behind it.

    Args:
        features: By default all of the SAE's.
        model: For the words that each feature promotes and suppresses.
        at: Only the SAE's own tokens count, as in `splice`, unless this is "all".
    """
    coder = Coder(sae)
    rows = coder.rows(x)
    wanted = list(range(coder.d_sae)) if features is None else coder.require_features(features)
    given = None if prompts is None else as_prompts(prompts)
    if given is not None and len(given) != len(rows.groups):
        raise CredmechError(f"{len(given)} prompts were given for {len(rows.groups)} cached ones.")
    if given is not None and isinstance(x, ActivationStore):
        forms = x.digests ^ list(map(prompt_digest, given))
        others = np.flatnonzero((forms != 0) & (forms != list(map(form_digest, given))))
        if len(others):
            raise CredmechError(f"Prompt {others[0]} is not the store's. Give them in its order.")
    n = as_whole(n, "n", 1)
    words = None if model is None else direct_words(model, coder, wanted)

    def has_patches(prompt: int) -> bool:
        return isinstance(x, ActivationStore) and bool((x.boxes(prompt)[:, 0] >= 0).any())

    found = scan(coder, rows, RowFilter(coder.metadata, rows, at), wanted, n, has_patches)
    both = pd.concat([found.top, found.weaker.drop(columns="quantile")], ignore_index=True)
    marks: pd.DataFrame | None = None
    pictures: contexts.Pictures = {}
    if isinstance(x, ActivationStore):
        both, marks, pictures = contexts.in_store(x, both, found.firings)
    elif given is not None:
        both["text"] = ["\n".join(given[number].texts()) for number in both["prompt"]]
        pictures = _pictures_of({number: given[number] for number in both["prompt"]})
    labels = labels_of(prompts)
    labels = getattr(x, "labels", None) if labels is None else labels
    top, weaker = both[: len(found.top)], both[len(found.top) :].reset_index(drop=True)
    name = " · ".join(filter(None, [rows.origin.name if rows.origin else None, rows.site]))
    return Examples(
        table=with_labels(top, labels, "prompt"),
        pictures={number: own[0] for number, own in pictures.items()},
        features=pd.concat([found.features, words], axis=1),
        weaker=with_labels(weaker.assign(quantile=found.weaker["quantile"]), labels, "prompt"),
        marks=marks,
        other_pictures={number: list(own[1:]) for number, own in pictures.items() if own[1:]},
        about=f"{name} · {found.n_rows:,} rows of {len(rows.groups):,} prompts".lstrip(" ·"),
    )


def _pictures_of(prompts: Mapping[int, Prompt]) -> contexts.Pictures:
    side = contexts.picture_side(len(prompts))
    return {
        number: [thumbnail(image, side) for image in prompt.images()]
        for number, prompt in prompts.items()
        if prompt.images()
    }
