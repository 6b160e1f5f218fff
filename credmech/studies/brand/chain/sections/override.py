"""The outlet's name against the article's evidence: the paper's Table 8 and Figures 6 and 11."""

import pandas as pd
import plotly.graph_objects as go

from credmech import plots, stats
from credmech.report import Verdict
from credmech.studies.brand import published
from credmech.studies.brand.chain.results import BrandResults
from credmech.studies.brand.chain.sections.common import (
    OUR_DESIGN,
    PAPER,
    PAPER_DESIGN,
    drawn_outlets,
    prose,
)
from credmech.studies.brand.override import (
    content_effect,
    estimate_override,
    override_as_paper,
    reads_body,
)
from credmech.studies.brand.stimuli import in_paper_skins

PROSE = prose(__name__, tabulate=stats.tabulate)
_QUESTIONS = {"cred": "Credible?", "cite": "Cites sources?"}
CONTENTS = {"well_sourced": "Well-sourced", "red_flag": "Red-flag"}


def cell_table(results: BrandResults) -> pd.DataFrame:
    """The mean answer to each question, by tier and content."""
    means = results.rows["override"].groupby(["tier", "content"])[list(_QUESTIONS)].mean()
    table = []
    for column, question in _QUESTIONS.items():
        for tier in ("high", "low"):
            paper = "{:+.2f}, {:+.2f}".format(*published.CELLS[column][tier])
            table.append((question, tier, *means[column][tier][list(CONTENTS)], paper))
    return pd.DataFrame(table, columns=["Question", "Tier", *CONTENTS.values(), PAPER])


def beta_table(results: BrandResults) -> pd.DataFrame:
    """The standardized betas of both questions, and their ratio for credibility."""
    rows, seed = results.rows["override"], results.settings["seed"]
    measures: list[tuple[object, ...]] = []
    for column, question in _QUESTIONS.items():
        fit = estimate_override(rows, column, seed=seed)
        as_paper: list[object] = [None] * 4
        if results.medium == "pages":
            paper_fit = override_as_paper(in_paper_skins(rows), column, "tier", seed)
            soi = stats.Interval.undefined("") if fit.beta_content.holds(0) else paper_fit.soi
            as_paper = [paper_fit.beta_cue, paper_fit.beta_content, soi, paper_fit.test.p]
        brand, content = published.BETAS[column]
        measures.append((f"{question} β of the brand", fit.beta_cue, as_paper[0], brand))
        measures.append((f"{question} β of the content", fit.beta_content, as_paper[1], content))
        if column == "cred":
            ratio = stats.Interval(*published.RATIO)
            measures.append(("Their ratio (SOI)", fit.soi, as_paper[2], ratio))
            measures.append(("Permutation p of the brand", fit.test.p, as_paper[3], 0.0001))
            measures.append(("The smallest possible p", fit.test.smallest_p, None, None))
    table = pd.DataFrame(measures, columns=["Measure", OUR_DESIGN, PAPER_DESIGN, PAPER])
    return table if results.medium == "pages" else table.drop(columns=PAPER_DESIGN)


def beta_figure(results: BrandResults) -> go.Figure:
    """The brand's and the content's betas on both questions."""
    betas = {}
    for column, question in _QUESTIONS.items():
        fit = estimate_override(results.rows["override"], column)
        betas[question, "outlet's name"] = fit.beta_cue
        betas[question, "article's evidence"] = fit.beta_content
    return plots.bars(
        stats.tabulate(betas, "question", "factor"),
        *("question", "estimate", "factor", "low", "high"),
        y_title=f"Half of the effect, β ({results.words.unit})",
        reference=0,
    )


def sensitivities(results: BrandResults) -> dict[tuple[str, str], stats.Interval]:
    """Well-sourced minus red-flag credibility, by outlet and tier."""
    outlets = results.rows["override"].groupby(["outlet", "tier"], sort=False)
    return {(name, f"{tier} tier"): content_effect(rows, "cred") for (name, tier), rows in outlets}


def sensitivity_figure(results: BrandResults) -> go.Figure:
    """`sensitivities` as dots."""
    outlets = drawn_outlets(results.rows["override"])
    drawn = {key: effect for key, effect in sensitivities(results).items() if key[0] in outlets}
    return plots.intervals(drawn, f"Effect of the evidence ({results.words.unit})")


def verdict(results: BrandResults) -> Verdict:
    """Whether the name outweighs the evidence, and whether the article is read at all."""
    rows = results.rows["override"]
    fit = estimate_override(rows, seed=results.settings["seed"])
    reads = reads_body(rows)
    finding = PROSE.verdict("finding", results, fit, reads)
    is_read = reads.above(0) and results.reading.readable
    return results.floor.qualify(finding, [*fit.differences, reads] if is_read else [])
