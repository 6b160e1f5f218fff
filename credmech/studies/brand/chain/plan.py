"""The pages and questions of the full study, fixed before the model sees any."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import pandas as pd

from credmech.studies.brand import sets
from credmech.studies.brand.chain import features, steering
from credmech.studies.brand.chain.choice import split_articles
from credmech.studies.brand.materials import Materials
from credmech.studies.brand.pages import SKINS
from credmech.studies.brand.patching import Pair
from credmech.studies.brand.questions import BY_LANGUAGE, CITE, DEBIASED, PROMPTS
from credmech.studies.brand.stimuli import StimulusSet

LANGUAGES = ("es", "zh")
OVERRIDE = {"cred": PROMPTS["credible"], "cite": CITE, "debiased": DEBIASED}


@dataclass(frozen=True, eq=False)
class Plan:
    """The `sets` that the materials allow beside the main one, and why the others are `missing`."""

    materials: Materials
    sets: dict[str, StimulusSet]
    missing: dict[str, str]

    @classmethod
    def of(cls, materials: Materials) -> Self:
        """Draw the pages."""
        reported = split_articles(materials.article_ids)[1]
        later = [article for article in materials.versions() if article.id in reported]
        makers: dict[str, Callable[[], StimulusSet]] = {
            "content": lambda: sets.content_set(materials, both_skins=True),
            "logo": lambda: sets.logo_set(materials, both_skins=True),
            "held-out": lambda: StimulusSet(
                sets.outlet_pages(materials.held_out, later, "name", both_skins=True)
            ),
            **{code: partial(sets.language_set, materials, code) for code in LANGUAGES},
            "screenshots": lambda: sets.screenshot_set(materials),
        }
        missing = {name: reason for name in makers if (reason := materials.lacks(name))}
        drawn = {name: make() for name, make in makers.items() if name not in missing}
        return cls(materials, {"battery": sets.battery_set(materials), **drawn}, missing)

    @property
    def pairs(self) -> list[Pair]:
        """Each high-tier outlet with the low-tier one that the materials pair it with."""
        return [(high.name, low.name) for high, low in self.materials.pairs]

    @property
    def settings(self) -> dict[str, Any]:
        """What the manifest and the report show of the plan. Each stage has a key of its own."""
        asked = {"prompts": PROMPTS, "languages": BY_LANGUAGE, "override": OVERRIDE}
        asked["controls"] = steering.QUESTIONS
        return {
            "sets": {name: each.hash for name, each in self.sets.items()},
            **{kind: {n: asdict(q) for n, q in own.items()} for kind, own in asked.items()},
            "site_pair": self.pairs[0],
            "sae": {**features.TRAINING, "seeds": features.SEEDS, "questions": features.QUESTIONS},
            "least_articles_a_feature": features.LEAST_ARTICLES,
            "strengths": steering.STRENGTHS,
            "random_directions": steering.RANDOM,
        }

    def write(self, folder: Path) -> None:
        """Save every set's pages and table."""
        for name, each in self.sets.items():
            each.write(folder, f"stimuli-{name}")

    def leads(self, article: str, skin: str) -> bool:
        """Say whether this is the article's skin for the analyses that take one; they alternate."""
        return SKINS[self.materials.article_ids.index(article) % len(SKINS)] == skin

    def pages(self, name: str, article: str, skin: str) -> pd.DataFrame:
        """A set's pages of one article in one skin; none if the set is missing."""
        if name not in self.sets:
            return pd.DataFrame()
        table = self.sets[name].table
        return table[(table["article"] == article) & (table["skin"] == skin)]
