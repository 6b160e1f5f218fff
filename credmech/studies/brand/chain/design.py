"""The study's pages and questions, fixed before the model sees any."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle

import pandas as pd

import credmech as cm
from credmech.arguments import as_flag, as_real, as_seed, as_whole
from credmech.studies.brand import sets
from credmech.studies.brand.materials import NO_MEANING_IN_TEXT, Materials, paper_materials
from credmech.studies.brand.measures.questions import CRED, Question
from credmech.studies.brand.stimuli import StimulusSet, main_set
from credmech.study import Skip

QUICK_ARTICLES = 3  # The fewest that the probes can work with.
QUICK_STAGES = ("pages", "reading", "prior", "states", "probes", "patching")
PAPER_PAIR = ("Daily Mail", "National Enquirer")
STREAM = ("resid_pre", "resid_mid", "resid_post")
SITES = (*STREAM, "attn_out", "mlp_out")
# The pages of one article in one skin differ in the masthead or the sourcing only.
BLOCK = ["article", "skin"]
NEEDS_WEIGHTS = "It looks inside the model, which an endpoint does not allow."
_STAGES_THAT_NEED_WEIGHTS = (
    *("states", "probes", "patching", "axes", "sites", "cue_patching", "cue_blocking"),
    *("sae", "causes", "signed", "steering", "held_out"),
)
_SET_OF_STAGE = {"battery": "battery", "logos": "logo", "screenshots": "screenshots"}

Pair = tuple[str, str]
"""A donor outlet and a recipient."""


@dataclass(frozen=True)
class BrandSettings:
    """The arguments of `run_study`. Those that are wrong for any model are refused here."""

    materials: Materials = field(default_factory=paper_materials)
    quick: bool = False
    layer: int | None = None
    seed: int = 0
    min_mass: float = 0.01
    question: Question = CRED
    site: str = "resid_post"

    def __post_init__(self) -> None:
        vars(self).update(
            quick=as_flag(self.quick, "quick"),
            layer=None if self.layer is None else as_whole(self.layer, "layer"),
            seed=as_seed(self.seed),
            min_mass=as_real(self.min_mass, "min_mass", 0, 1),
        )
        if self.quick and self.layer is not None:
            raise cm.CredmechError(
                "--layer is for the SAE and the steering, which --quick leaves out."
            )
        if (n := len(self.materials.article_ids)) < QUICK_ARTICLES:
            raise cm.CredmechError(f"The probes need at least {QUICK_ARTICLES} articles, not {n}.")
        if self.site not in SITES:
            raise cm.CredmechError(f"The site is one of {', '.join(SITES)}, not {self.site!r}.")


class BrandDesign:
    """The `sets` of pages that the materials allow, and why the others are `missing`."""

    def __init__(self, settings: BrandSettings) -> None:
        materials = settings.materials
        self.materials = materials.first(QUICK_ARTICLES) if settings.quick else materials
        self.choosing_articles, self.reported_articles = split_articles(self.materials.article_ids)
        makers = {} if settings.quick else self._makers()
        self.missing = {name: reason for name in makers if (reason := materials.lacks(name))}
        self.main = main_set(self.materials)
        self.sets = {name: make() for name, make in makers.items() if name not in self.missing}

    @property
    def tier_pairs(self) -> list[Pair]:
        """Each high-tier outlet with the low-tier one that the materials pair it with."""
        return [(high.name, low.name) for high, low in self.materials.pairs]

    @property
    def pairs(self) -> list[Pair]:
        """The paper's pair if both outlets are there, then `tier_pairs`."""
        names = {outlet.name for outlet in self.materials.outlets}
        paper_pair = [PAPER_PAIR] if names.issuperset(PAPER_PAIR) else []
        return list(dict.fromkeys(paper_pair + self.tier_pairs))

    @property
    def named(self) -> pd.DataFrame:
        """The main set's pages that name an outlet."""
        return self.main.table[self.main.table["level"] == "name"]

    def pages(self, name: str) -> pd.DataFrame:
        """A set's table. If the materials do not allow the set, the stage is skipped."""
        if name in self.missing:
            raise Skip(self.missing[name])
        table = self.sets[name].table
        return by_block(table) if name == "content" else table

    def set_of(self, image: str) -> StimulusSet:
        """The first set that has this page."""
        return next(stimuli for stimuli in (self.main, *self.sets.values()) if image in stimuli)

    def with_content(self, pages: pd.DataFrame) -> pd.DataFrame:
        """`pages`, and any well-sourced and red-flag versions, each article in one skin."""
        if "content" in self.missing:
            return pages
        return by_block(pd.concat([pages, self.in_one_skin(self.pages("content"))]))

    def in_one_skin(self, pages: pd.DataFrame) -> pd.DataFrame:
        """Each article in one skin, for the analyses that take one. The skins alternate."""
        skins = dict(zip(self.materials.article_ids, cycle(self.materials.skins), strict=False))
        return pages[pages["skin"] == pages["article"].map(skins)]

    def choosing(self, pages: pd.DataFrame) -> pd.DataFrame:
        """The pages on which the layer, the features and the strength are chosen."""
        return pages[pages["article"].isin(self.choosing_articles)]

    def reported(self, pages: pd.DataFrame) -> pd.DataFrame:
        """The pages of the other articles, on which results are reported."""
        return pages[pages["article"].isin(self.reported_articles)]

    def _makers(self) -> dict[str, Callable[[], StimulusSet]]:
        materials = self.materials
        reported = [a for a in materials.versions() if a.id in self.reported_articles]
        held_out = sets.outlet_pages(materials, reported, both_skins=True, held_out=True)
        return {
            "battery": partial(sets.battery_set, materials),
            "content": partial(sets.content_set, materials, both_skins=True),
            "logo": partial(sets.logo_set, materials, both_skins=True),
            "held-out": lambda: StimulusSet(held_out),
            "es": partial(sets.language_set, materials, "es"),
            "zh": partial(sets.language_set, materials, "zh"),
            "screenshots": partial(sets.screenshot_set, materials),
        }


def impossible(stage: str, medium: str | None, is_local: bool) -> str | None:
    """Why a stage cannot run in this medium or at an endpoint, or None if it can."""
    if medium == "text" and stage in _SET_OF_STAGE:
        return NO_MEANING_IN_TEXT[_SET_OF_STAGE[stage]]
    return NEEDS_WEIGHTS if stage in _STAGES_THAT_NEED_WEIGHTS and not is_local else None


def split_articles(ids: list[str]) -> tuple[list[str], list[str]]:
    """The first half, rounded up, is for making choices, and the rest for reporting results."""
    half = (len(ids) + 1) // 2
    return ids[:half], ids[half:]


def by_block(pages: pd.DataFrame) -> pd.DataFrame:
    """The same pages, with those of each article and skin together."""
    blocks = pages.groupby(BLOCK, sort=False).ngroup().to_numpy()
    return pages.iloc[blocks.argsort(kind="stable")]
