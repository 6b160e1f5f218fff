"""The full study's stages, in an order in which no image is needed after it is forgotten.

The choosing articles come first, and their images are kept until the layer, the features and the
strength have been chosen on them. Each block of the other articles is then measured in one go.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

import credmech as cm
from credmech.sae.saving import has_sae, weights_checksum
from credmech.sae.training import load_from_run, save_in_run
from credmech.studies.brand.blocks import (
    Bench,
    Block,
    joined_rows,
    joined_states,
    measure_block,
    named_states,
)
from credmech.studies.brand.chain import axes, battery, features, steering
from credmech.studies.brand.chain.asking import answer_columns, answer_rows
from credmech.studies.brand.chain.choice import Choice, find_layer, split_articles
from credmech.studies.brand.chain.plan import LANGUAGES, OVERRIDE, Plan
from credmech.studies.brand.patching import Pair
from credmech.studies.brand.prior import cred_rows
from credmech.studies.brand.probing import last_states
from credmech.studies.brand.questions import BY_LANGUAGE, CREDIBLE, PROMPTS

if TYPE_CHECKING:
    from sae_lens import SAE

IMAGE_BYTES = 2**32
Directions = Mapping[str, "cm.Direction"]


@dataclass(frozen=True, eq=False)
class Chain:
    """Call `choose` inside a `model.remember` scope, and `measure` after leaving it."""

    bench: Bench
    plan: Plan
    blocks: Sequence[Block]
    pairs: Sequence[Pair]
    seed: int

    def choose(self, given_layer: int | None) -> tuple[Choice, Directions]:
        """Measure the choosing articles, and find the layer and the directions to steer along."""
        bench = self.bench
        choosing, reported = split_articles(self.plan.materials.article_ids)
        blocks = self._of(choosing)
        self._warn_if_images_will_not_fit(blocks)
        bench.share(blocks, self._measure_block, "choosing articles")
        found = find_layer(joined_rows(bench.run, "patching", blocks))
        choice = Choice(choosing, reported, found, given_layer)
        if choice.layer is None:
            return choice, {}
        bench.share(blocks, partial(self._collect, choice), "rows for the SAE")
        bench.run.share(self._seeds, partial(self._train, choice))
        directions = self._directions(choice)
        if directions and "content" in self.plan.sets:
            bench.share(blocks, partial(self._try_strengths, choice, directions), "strengths")
        return choice, directions

    def measure(self, choice: Choice, directions: Directions) -> None:
        """Measure the reported articles, and the sets that no choice depends on."""
        bench = self.bench

        def measure_and_steer(block: Block) -> None:
            with bench.model.remember(IMAGE_BYTES):
                self._measure_block(block)
                if directions:
                    self._steer(choice, directions, block)

        bench.share(self._of(choice.reported_articles), measure_and_steer, "reported articles")
        if directions:
            folders = [self._sae_folder(choice, seed) for seed in self._seeds]
            weights = [weights_checksum(folder) for folder in folders]
            inputs = weights, self._pages(choice, self.blocks)
            for name, assess in [("features", self._feature_rows), ("sae", self._quality_row)]:
                compute = partial(assess, choice)
                bench.run.rows(choice.stage(name), self._seeds, compute, 1, depends_on=inputs)
        self._measure_other_sets()

    def outcome(self, choice: Choice, directions: Directions) -> dict[str, object]:
        """What a finished run notes: the choice, and why any analysis was not run."""
        missing = self.plan.missing
        no_features = None
        if choice.layer is None:
            no_features = f"There was no layer to work at. {choice.describe()}"
        elif not directions:
            no_features = "No feature of the SAE goes with what the masthead adds."
        no_steering = no_features or missing.get("content")
        reasons = {
            **dict.fromkeys(["override", "axes"], missing.get("content")),
            **dict.fromkeys(["sae", "features", "signed"], no_features),
            **dict.fromkeys(["strength", "steering"], no_steering),
            "held_out": no_steering or missing.get("held-out"),
            "logos": missing.get("logo"),
            "screenshots": missing.get("screenshots"),
            **{f"language_{code}": missing.get(code) for code in LANGUAGES},
        }
        return {"choice": asdict(choice), "not_run": {n: r for n, r in reasons.items() if r}}

    @property
    def _seeds(self) -> range:
        return range(self.seed, self.seed + features.SEEDS)

    def _of(self, articles: Sequence[str]) -> list[Block]:
        return [block for block in self.blocks if block.article in articles]

    def _crossed(self, block: Block) -> pd.DataFrame:
        return self.plan.pages("content", block.article, block.skin)

    def _leads(self, block: Block) -> bool:
        return self.plan.leads(block.article, block.skin)

    def _measure_block(self, block: Block) -> None:
        bench, crossed, pairs = self.bench, self._crossed(block), self.plan.pairs
        measure_block(bench, block, self.pairs)
        if len(crossed):
            bench.rows(
                block.stage("override"), partial(answer_columns, questions=OVERRIDE), crossed
            )
        if not self._leads(block):
            return
        bench.rows(block.stage("prompts"), partial(answer_rows, questions=PROMPTS), block.named)
        if len(crossed):
            bench.rows(
                block.stage("axes"), partial(axes.axis_rows, pairs=pairs), crossed, whole=True
            )
        both = pd.concat([block.named, crossed])
        bench.rows(block.stage("sites"), partial(axes.site_rows, pair=pairs[0]), both, whole=True)

    def _collect(self, choice: Choice, block: Block) -> None:
        pages = block.named
        if self._leads(block) and block.article in choice.choosing_articles:
            pages = pd.concat([pages, self._crossed(block)])
        assert choice.layer is not None
        measure = partial(features.question_states, layer=choice.layer)
        self.bench.tensors(block.stage(choice.stage("questions")), measure, pages)

    def _question_states(self, choice: Choice, blocks: Sequence[Block]) -> features.Stream:
        return joined_states(self.bench.run, choice.stage("questions"), blocks)[_site(choice)]

    def _pages(
        self, choice: Choice, blocks: Sequence[Block]
    ) -> tuple[features.Stream, pd.DataFrame]:
        rows, states = named_states(self.bench.run, blocks)
        return states[_site(choice)], rows

    def _sae_folder(self, choice: Choice, seed: int) -> Path:
        return self.bench.run.folder / "saes" / f"layer{choice.layer}-seed{seed}"

    def _train(self, choice: Choice, seed: int) -> None:
        if not has_sae(folder := self._sae_folder(choice, seed)):
            states = self._question_states(choice, self._of(choice.choosing_articles))
            sae = features.train(self.bench.model, states, _site(choice), seed)
            save_in_run(sae, self.bench.run, folder)

    def _load(self, choice: Choice, seed: int) -> tuple[SAE, dict[str, int]]:
        sae = load_from_run(self.bench.run, self._sae_folder(choice, seed))
        return sae, features.find_poles(
            sae, *self._pages(choice, self._of(choice.choosing_articles))
        )

    def _directions(self, choice: Choice) -> Directions:
        sae, poles = self._load(choice, self.seed)
        if not poles:
            return {}
        states, rows = self._pages(choice, self._of(choice.choosing_articles))
        high = rows["tier"] == "high"
        return steering.steering_directions(self.bench.model, sae, poles, states, high, self.seed)

    def _try_strengths(self, choice: Choice, directions: Directions, block: Block) -> None:
        if self._leads(block):
            feature = {steering.FEATURE: directions[steering.FEATURE]}
            measure = partial(steering.steering_rows, directions=feature)
            self.bench.rows(block.stage(choice.stage("strength")), measure, self._crossed(block))

    def _steer(self, choice: Choice, directions: Directions, block: Block) -> None:
        def steer(name: str, pages: pd.DataFrame, controls: bool = False) -> None:
            measure = partial(steering.steering_rows, directions=directions, controls=controls)
            if len(pages):
                self.bench.rows(block.stage(choice.stage(name)), measure, pages)

        if self._leads(block):
            self._collect(choice, block)
        steer("signed", block.named)
        if len(new := self.plan.pages("held-out", block.article, block.skin)):
            self.bench.rows(block.stage("new_cred"), cred_rows, new)
            self.bench.tensors(block.stage("new_states"), last_states, new)
        if len(crossed := self._crossed(block)):
            steer("steering", crossed, controls=True)
            steer("held_out", new)

    def _feature_rows(self, choice: Choice, seeds: list[int]) -> pd.DataFrame:
        sae, poles = self._load(choice, *seeds)
        parts = [
            features.feature_rows(sae, *self._pages(choice, self.blocks), poles).assign(
                held_out=False
            )
        ]
        if "held-out" in self.plan.sets:
            run, blocks = self.bench.run, self._of(choice.reported_articles)
            states, rows = (
                joined_states(run, "new_states", blocks),
                joined_rows(run, "new_cred", blocks),
            )
            parts.append(
                features.feature_rows(sae, states[_site(choice)], rows, poles).assign(held_out=True)
            )
        return pd.concat(parts).assign(seed=seeds[0])

    def _quality_row(self, choice: Choice, seeds: list[int]) -> pd.DataFrame:
        (sae, poles), (first, its_poles) = self._load(choice, *seeds), self._load(choice, self.seed)
        unseen = [block for block in self._of(choice.reported_articles) if self._leads(block)]
        quality = cm.evaluate_sae(sae, self._question_states(choice, unseen))
        row = {
            "seed": seeds[0],
            "training_rows": sae.cfg.metadata.training_rows,
            "held_out_rows": quality.rows,
            "fvu": quality.fvu,
            "unused": quality.unused,
            "r2": features.held_out_r2(
                sae, *self._pages(choice, self.blocks), choice.reported_articles
            ),
        }
        for pole, feature in poles.items():
            ours, theirs = (
                cm.feature_direction(sae, feature),
                cm.feature_direction(first, its_poles[pole]),
            )
            row[f"{pole}_cosine"] = float(cm.cosine(ours, theirs))
        return pd.DataFrame([row])

    def _measure_other_sets(self) -> None:
        bench, tables = self.bench, {name: each.table for name, each in self.plan.sets.items()}
        pages = tables["battery"]
        bench.rows("social", cred_rows, pages[pages["label"].isna() & (pages["skin"] == "social")])
        bench.rows("labels", cred_rows, pages[pages["label"].notna()])
        plain = battery.text_pages(self.plan.materials)
        asked = bench.state, battery.text_rows, [battery.as_text(page) for page in plain]
        bench.run.rows("texts", plain, partial(battery.text_rows, bench.model), depends_on=asked)
        for name, analysis in [("logo", "logos"), ("screenshots", "screenshots")]:
            if name in tables:
                bench.rows(analysis, cred_rows, tables[name])
        for code in LANGUAGES:
            if code in tables:
                measure = partial(answer_columns, questions={"cred": BY_LANGUAGE[code]})
                bench.rows(f"language_{code}", measure, tables[code])

    def _warn_if_images_will_not_fit(self, blocks: Sequence[Block]) -> None:
        model, count = self.bench.model, sum(len(b.pages) + len(self._crossed(b)) for b in blocks)
        page = cm.Prompt(CREDIBLE, self.bench.run.folder / blocks[0].pages["image"].iloc[0])
        needed = count * len(model.positions(page, "image")) * model.d_model * model.dtype.itemsize
        if needed > IMAGE_BYTES:
            warnings.warn(
                f"The {count} pages of the choosing articles take {needed / 2**30:.1f} GiB once "
                f"encoded, and a process keeps {IMAGE_BYTES / 2**30:g} GiB: some may be encoded "
                "again. That costs time and changes no result.",
                stacklevel=2,
            )


def _site(choice: Choice) -> str:
    return f"blocks.{choice.layer}.hook_resid_post"
