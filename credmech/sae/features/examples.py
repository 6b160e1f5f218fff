"""The prompts and tokens on which features fire most."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd
import plotly.graph_objects as go
import torch
from PIL import Image

from credmech import plots, report
from credmech.activations.entries import THUMBNAIL_SIDE, matches_digest, thumbnail
from credmech.activations.store import ActivationStore
from credmech.arguments import Indices, as_indices, as_whole
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.prompts import Prompt, Prompts, as_prompts
from credmech.prompts.labels import labels_of, with_labels
from credmech.results import Result
from credmech.sae.coder import SAE, Coder
from credmech.sae.features import contexts
from credmech.sae.features.pages import Cards
from credmech.sae.features.scanning import scan
from credmech.sae.features.words import direct_words
from credmech.sae.rows import ActivationData, SiteRows
from credmech.sae.tokens import RowFilter, RowsAt
from credmech.store import files

_FEATURES_IN_A_NOTEBOOK = 20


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
        numbers = as_indices(features, "features", from_end=False)
        known = self._feature_table().set_index("feature", drop=False)
        if unknown := [number for number in numbers if number not in known.index]:
            raise CredmechError(f"Feature {unknown[0]} is not among these examples' features.")
        parts = {
            name: table[table["feature"].isin(numbers)].reset_index(drop=True)
            for name in ("table", "weaker", "marks")
            if (table := getattr(self, name)) is not None
        }
        prompts = {prompt for table in parts.values() for prompt in table["prompt"]}
        return replace(
            self,
            features=known.loc[numbers].reset_index(drop=True),
            pictures={n: image for n, image in self.pictures.items() if n in prompts},
            other_pictures={n: more for n, more in self.other_pictures.items() if n in prompts},
            **parts,
        )

    __iter__ = None

    def __repr__(self) -> str:
        return f"Examples({len(self._feature_table())} features, {len(self.table)} top examples)"

    def plot(self) -> go.Figure:
        """Each feature's activation in its examples, from the highest down."""
        ranked = self.table.assign(rank=self.table.groupby("feature").cumcount() + 1)
        ranked["feature"] = [f"feature {number}" for number in ranked["feature"]]
        return plots.curves(ranked, "rank", "activation", "feature", x_title="Example's rank")

    def blocks(self) -> list[report.Block]:
        """The examples as part of a report: a table for each feature, and its marked pictures."""
        blocks: list[report.Block] = []
        cards = self._cards()
        for feature, rows in self.table.groupby("feature", sort=False):
            blocks += [
                report.Heading(f"Feature {feature}", level=2),
                report.Table(rows.drop(columns=["feature", "row"])),
            ]
            if pictures := [
                report.Picture(picture, f"prompt {example['prompt']}: {example['activation']:.3g}")
                for example in cards.top[feature]
                for picture in cards.marked_pictures(example)
            ]:
                blocks.append(report.Gallery(pictures, columns=5, max_side=THUMBNAIL_SIDE))
        return blocks or [report.Paragraph("These features fire on none of the prompts.")]

    def save(self, path: files.PathLike) -> None:
        """Write the feature page if `path` ends in `.html`, and otherwise a result."""
        if Path(path).suffix.lower() in (".html", ".htm"):
            files.write_text(path, self._cards().page(self.about))
        else:
            super().save(path)

    def _ipython_display_(self) -> None:
        from IPython.display import HTML, display

        numbers = self._feature_table()["feature"]
        first = numbers[:_FEATURES_IN_A_NOTEBOOK]
        display(HTML(self[first]._cards().notebook(n_hidden=len(numbers) - len(first))))

    def _feature_table(self) -> pd.DataFrame:
        """`features`. Examples that were saved before that field existed get only the `max`."""
        if self.features is not None:
            return self.features
        return self.table.groupby("feature", sort=False)["activation"].max().reset_index(name="max")

    def _cards(self) -> Cards:
        others = self.other_pictures
        pictures = {n: [first, *others.get(n, [])] for n, first in self.pictures.items()}
        return Cards(self._feature_table(), self.table, self.weaker, self.marks, pictures)


def top_examples(
    sae: SAE,
    x: ActivationData,
    features: Indices = None,
    n: int = 10,
    *,
    prompts: Prompts | None = None,
    model: Model | None = None,
    at: RowsAt = None,
    device: str | torch.device | None = None,
) -> Examples:
    """The `n` prompts in which each feature peaks highest, and some weaker ones, in one pass.

    A store knows its text and images, and gives marked tokens and patches. With a tensor or a
    cache, pass the `prompts` behind it.

    Args:
        features: By default all of the SAE's.
        model: For the words that each feature promotes and suppresses.
        at: Only the SAE's own tokens count, as in `splice`, unless this is "all".
        device: Where to encode the rows; by default a GPU if there is one.
    """
    coder = Coder(sae)
    rows = coder.rows(x)
    numbers = list(range(coder.d_sae)) if features is None else coder.require_features(features)
    prompt_list = None if prompts is None else _require_same_prompts(as_prompts(prompts), x, rows)
    n = as_whole(n, "n", 1)
    words = None if model is None else direct_words(model, coder, numbers)

    def has_patches(prompt: int) -> bool:
        return isinstance(x, ActivationStore) and bool((x.boxes(prompt)[:, 0] >= 0).any())

    row_filter = RowFilter(coder.metadata, rows, at)
    scanned = scan(coder.on(device), rows, row_filter, numbers, n, has_patches)
    table = pd.concat([scanned.top, scanned.weaker.drop(columns="quantile")], ignore_index=True)
    marks: pd.DataFrame | None = None
    pictures: contexts.Pictures = {}
    if isinstance(x, ActivationStore):
        table, marks, pictures = contexts.add_contexts(x, table, scanned.firings)
    elif prompt_list is not None:
        table["text"] = ["\n".join(prompt_list[index].texts()) for index in table["prompt"]]
        pictures = _thumbnails({index: prompt_list[index] for index in table["prompt"]})
    labels = labels_of(prompts)
    labels = getattr(x, "labels", None) if labels is None else labels
    top, weaker = table[: len(scanned.top)], table[len(scanned.top) :].reset_index(drop=True)
    model_name = rows.origin.name if rows.origin else None
    counts = f"{scanned.n_rows:,} activations from {len(rows.groups):,} prompts"
    return Examples(
        table=with_labels(top, labels, "prompt"),
        pictures={index: images[0] for index, images in pictures.items()},
        features=pd.concat([scanned.features, words], axis=1),
        weaker=with_labels(weaker.assign(quantile=scanned.weaker["quantile"]), labels, "prompt"),
        marks=marks,
        other_pictures={index: rest for index, (_, *rest) in pictures.items() if rest},
        about=" · ".join(filter(None, [model_name, rows.site, counts])),
    )


def _require_same_prompts(prompts: list[Prompt], x: ActivationData, rows: SiteRows) -> list[Prompt]:
    if len(prompts) != len(rows.groups):
        raise CredmechError(f"{len(prompts)} prompts were given for {len(rows.groups)} cached.")
    for index, digest in enumerate(x.digests if isinstance(x, ActivationStore) else []):
        if not matches_digest(prompts[index], digest):
            raise CredmechError(f"Prompt {index} is not the store's. Give them in its order.")
    return prompts


def _thumbnails(prompts: Mapping[int, Prompt]) -> contexts.Pictures:
    side = contexts.picture_side(len(prompts))
    return {
        index: [thumbnail(image, side) for image in prompt.images()]
        for index, prompt in prompts.items()
        if prompt.images()
    }
