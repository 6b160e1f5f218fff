"""The study's unit of work: the pages of one article in one skin.

All that needs a block's images is done together, by one process, so each is encoded once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
import torch
from tqdm.auto import tqdm

import credmech as cm
from credmech.store.requests import ModelState
from credmech.store.runs import Run, SavedRun
from credmech.studies.brand.pages import SKINS
from credmech.studies.brand.patching import Pair, patching_rows
from credmech.studies.brand.prior import cred_rows
from credmech.studies.brand.probing import States, last_states
from credmech.studies.brand.reading import reading_rows
from credmech.studies.brand.stimuli import pixel_digest

# A masthead's pixels are the same above every article, so the first is enough to check reading.
READING_BLOCKS = len(SKINS)
CHUNK_PAGES = 16

Result = TypeVar("Result")
Measure = Callable[["cm.Model", pd.DataFrame, Path], Result]


@dataclass(frozen=True, eq=False)
class Block:
    """The main set's `pages` of one article in one skin."""

    index: int
    article: str
    skin: str
    pages: pd.DataFrame

    @property
    def named(self) -> pd.DataFrame:
        """The pages that name an outlet."""
        return self.pages[self.pages["level"] == "name"]

    def stage(self, analysis: str) -> str:
        """The stage that holds an analysis of this block."""
        return f"{analysis}-{self.index:03d}"


@dataclass(frozen=True, eq=False)
class Bench:
    """A model and the run that keeps what is measured on it. Finished chunks are not redone."""

    run: Run
    model: cm.Model

    @cached_property
    def state(self) -> ModelState:
        """What stages know the model by."""
        return ModelState.of(self.model)

    def rows(
        self, stage: str, measure: Measure[pd.DataFrame], pages: pd.DataFrame, whole: bool = False
    ) -> None:
        """Save `measure`'s rows, a few pages at a time unless it needs the `whole` table."""
        self._save(self.run.rows, stage, measure, pages, len(pages) if whole else CHUNK_PAGES)

    def tensors(self, stage: str, measure: Measure[States], pages: pd.DataFrame) -> None:
        """Save `measure`'s activations."""
        self._save(self.run.tensors, stage, measure, pages, CHUNK_PAGES)

    def share(self, blocks: Sequence[Block], work: Callable[[Block], None], label: str) -> None:
        """Share blocks among the processes. The same list gives each process the same blocks."""
        hidden = None if self.run.is_main else True
        self.run.share(tqdm(blocks, desc=label, unit="block", disable=hidden), work)

    def _save(
        self,
        save: Callable[..., Any],
        stage: str,
        measure: Measure[Any],
        pages: pd.DataFrame,
        size: int,
    ) -> None:
        def compute(images: list[str]) -> Any:
            return measure(self.model, pages[pages["image"].isin(images)], self.run.folder)

        images = pages["image"].tolist()
        pixels = [pixel_digest((self.run.folder / image).read_bytes()) for image in images]
        save(stage, images, compute, size, depends_on=(self.state, measure, pages, pixels))


def blocks_of(pages: pd.DataFrame) -> list[Block]:
    """Cut the main set's table into blocks."""
    cells = pages.groupby(["article", "skin"], sort=False)
    return [
        Block(i, str(article), str(skin), own) for i, ((article, skin), own) in enumerate(cells)
    ]


def measure_block(bench: Bench, block: Block, pairs: Sequence[Pair]) -> None:
    """The analyses of `--quick`: the prior, the reading check, the probes' states and patching."""
    bench.rows(block.stage("cred"), cred_rows, block.pages)
    if block.index < READING_BLOCKS:
        bench.rows(block.stage("reading"), reading_rows, block.named, whole=True)
    bench.tensors(block.stage("states"), last_states, block.named)
    bench.rows(
        block.stage("patching"), partial(patching_rows, pairs=pairs), block.named, whole=True
    )


def joined_rows(run: SavedRun, analysis: str, blocks: Sequence[Block]) -> pd.DataFrame:
    """An analysis's rows for some blocks."""
    return pd.concat([run.read_rows(block.stage(analysis)) for block in blocks], ignore_index=True)


def joined_states(run: SavedRun, analysis: str, blocks: Sequence[Block]) -> States:
    """An analysis's activations for some blocks."""
    parts = [run.read_tensors(block.stage(analysis)) for block in blocks]
    return {site: torch.cat([part[site] for part in parts]) for site in parts[0]}


def named_states(run: SavedRun, blocks: Sequence[Block]) -> tuple[pd.DataFrame, States]:
    """The scored pages that name an outlet, and their last-token states."""
    rows = joined_rows(run, "cred", blocks)
    named = rows[rows["level"] == "name"].reset_index(drop=True)
    return named, joined_states(run, "states", blocks)
