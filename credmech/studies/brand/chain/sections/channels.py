"""What each part of the masthead adds: the paper's Table 5, Appendix I and Figure 3b."""

import pandas as pd
import plotly.graph_objects as go

from credmech import plots
from credmech.report import Verdict
from credmech.report.builders import side_by_side
from credmech.studies.brand import published
from credmech.studies.brand.chain.results import BrandResults
from credmech.studies.brand.chain.sections.common import cred_title, drawn_outlets, prose
from credmech.studies.brand.chain.stages import channels
from credmech.studies.brand.chain.stages.prior import by_outlet
from credmech.studies.brand.chain.stages.robustness import variant

PROSE = prose(__name__)
_STAGE_OF_LEVEL = {"name": "prior", "logo": "logos"}


def level_table(results: BrandResults) -> pd.DataFrame:
    """Mean credibility for each skin and kind of masthead, with names and logos by tier."""
    rows = results.rows
    pages = [rows["controls"].sort_values("level", ascending=False), rows["social"]]
    for level, stage in _STAGE_OF_LEVEL.items():
        if stage in rows:
            pages.append(rows[stage].assign(level=f"{level}, " + rows[stage]["tier"] + " tier"))
    table = pd.concat(pages).pivot_table(index="skin", columns="level", values="cred", sort=False)
    return table.rename_axis(columns=None).reset_index().rename(columns=str.capitalize)


def step_table(results: BrandResults) -> pd.DataFrame:
    """For each outlet: what a masthead adds to none, its name to that, and its logo to its name."""
    rows = results.rows
    levels = channels.by_level(rows["prior"], rows["controls"], rows.get("logos"))
    table = pd.DataFrame.from_dict(channels.decomposition(levels), orient="index")
    return table.reset_index(names="outlet").rename(columns=str.capitalize)


def logo_table(results: BrandResults) -> pd.DataFrame:
    """Each outlet's credibility by name and by logo."""
    names, logos = (by_outlet(results.rows[stage], "cred") for stage in ("prior", "logos"))
    columns: dict[str, dict] = {
        "Name": {outlet: names[outlet] for outlet in logos},
        "Logo": logos,
        "The paper's name": published.PRIORS,
        "The paper's logo": published.LOGOS,
    }
    return side_by_side("Outlet", columns)


def logo_figure(results: BrandResults) -> go.Figure:
    """Each outlet's credibility by name and by logo."""
    drawn = drawn_outlets(results.rows["logos"])
    means = {
        (outlet, level): mean
        for level, stage in _STAGE_OF_LEVEL.items()
        for outlet, mean in by_outlet(results.rows[stage], "cred").items()
        if outlet in drawn
    }
    return plots.intervals(means, cred_title(results), reference=None)


def verdict(results: BrandResults) -> Verdict:
    """Whether logos alone set the tiers apart."""
    logos = variant(results.rows["logos"], results.rows["prior"])
    return results.floor.qualify(PROSE.verdict("finding", results.words.unit, logos), [logos.gap])
