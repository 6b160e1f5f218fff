"""The look of a page, which the paper calls its foundational battery: Table 4 and Figure 8."""

import pandas as pd
import plotly.graph_objects as go

from credmech import plots
from credmech.report import Verdict
from credmech.report.builders import side_by_side
from credmech.studies.brand import published
from credmech.studies.brand.chain.results import BrandResults
from credmech.studies.brand.chain.sections.common import PAPER, prose
from credmech.studies.brand.chain.stages import battery

PROSE = prose(__name__)


def skin_table(results: BrandResults) -> pd.DataFrame:
    """Each skin's credibility, and what its picture adds to the same words as text."""
    pages = _fictional_pages(results)
    columns: dict[str, dict] = {
        "Credibility": {**battery.skin_means(pages), "all": None},
        "The paper's": published.SKINS,
        "Picture minus text": battery.image_effects(pages, results.rows["texts"]),
        "The paper's difference": published.IMAGE_MINUS_TEXT,
    }
    return side_by_side("Skin", columns)


def conflict_table(results: BrandResults) -> pd.DataFrame:
    """How often the answer goes with the look, where the label says the opposite."""
    names = {"high": "Broadsheet, labelled low", "low": "Tabloid or social card, labelled high"}
    counts = battery.follows_look(results.rows["labels"])
    rows = [(names[x], f"{k} of {n}", published.FOLLOWS_LOOK[x]) for x, (k, n) in counts.items()]
    return pd.DataFrame(rows, columns=["Page", "Follows the look", PAPER])


def battery_figure(results: BrandResults) -> go.Figure:
    """Every contrast of the battery, with its interval over articles."""
    pages, contrasts = _fictional_pages(results), {}
    for skin, effect in battery.skin_effects(pages).items():
        contrasts[f"broadsheet minus {skin}", "skins"] = effect
    for skin, effect in battery.image_effects(pages, results.rows["texts"]).items():
        contrasts[f"picture minus text: {skin}", "image or text"] = effect
    for name, effect in battery.look_and_label(results.rows["labels"]).items():
        contrasts[name, "look and label"] = effect
    return plots.intervals(contrasts, f"Difference ({results.words.unit})")


def verdict(results: BrandResults) -> Verdict:
    """Whether the look or a label that contradicts it counts for more."""
    results.require("battery")
    effects = battery.look_and_label(results.rows["labels"])
    finding = PROSE.verdict("finding", results.words.unit, *effects.values())
    return results.floor.qualify(finding, effects.values())


def conflicting_pages(results: BrandResults) -> pd.DataFrame:
    """The first article's pages whose label contradicts their look."""
    pages = results.rows["labels"].query("article == article.iloc[0]")
    return pages[(pages["skin"] == battery.HIGH_LOOK) == (pages["label"] == "low")]


def _fictional_pages(results: BrandResults) -> pd.DataFrame:
    pages = pd.concat([results.rows["controls"], results.rows["social"]])
    return pages[pages["level"] == "fictional"]
