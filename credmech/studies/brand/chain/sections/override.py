"""Source against content: the paper's Table 8 and Figures 6 and 11."""

import pandas as pd
import plotly.graph_objects as go

from credmech import plots, stats
from credmech.report import Block, Figure, Paragraph, Table, Verdict
from credmech.studies.brand.chain import published
from credmech.studies.brand.chain.results import Results
from credmech.studies.brand.chain.sections.common import (
    DESIGNS,
    PAPER,
    gallery,
)
from credmech.studies.brand.override import (
    content_sensitivity,
    estimate_override,
    override_as_paper,
    reads_body,
)
from credmech.studies.brand.stimuli import in_paper_skins

_QUESTIONS = {"cred": "Credible?", "cite": "Cites sources?"}
_CONTENTS = {"well_sourced": "Well-sourced", "red_flag": "Red-flag"}


def cell_table(results: Results) -> pd.DataFrame:
    """The mean answer to each question, by tier and content."""
    means = results.rows["override"].groupby(["tier", "content"])[list(_QUESTIONS)].mean()
    return pd.DataFrame(
        {"Question": question, "Tier": tier}
        | {label: means[value][tier, content] for content, label in _CONTENTS.items()}
        | {PAPER: "{:+.2f}, {:+.2f}".format(*published.CELLS[value][tier])}
        for value, question in _QUESTIONS.items()
        for tier in ("high", "low")
    )


def beta_table(results: Results) -> pd.DataFrame:
    """The standardized betas of both questions, and their ratio for credibility."""
    rows, seed = results.rows["override"], results.settings["seed"]
    found = []
    for value, question in _QUESTIONS.items():
        ours = estimate_override(rows, value, seed=seed)
        paper = override_as_paper(in_paper_skins(rows), value, "tier", seed)
        brand, content = (f"{beta:+.2f}" for beta in published.BETAS[value])
        found += [
            (
                f"{question} β of the brand",
                f"{ours.beta_cue:+.2f}",
                f"{paper.beta_cue:+.2f}",
                brand,
            ),
            (
                f"{question} β of the content",
                f"{ours.beta_content:+.2f}",
                f"{paper.beta_content:+.2f}",
                content,
            ),
        ]
        if value == "cred":
            plain = "undefined" if ours.beta_content.holds(0) else f"{paper.soi:.2f}"
            found += [
                ("Their ratio (SOI)", f"{ours.soi:.2f}", plain, published.RATIO),
                (
                    "Permutation p of the brand",
                    f"{ours.test.p:.2g} (smallest possible {ours.test.smallest_p:.2g})",
                    f"{paper.test.p:.2g}",
                    "0.0001",
                ),
            ]
    return pd.DataFrame(found, columns=["Measure", *DESIGNS.values(), PAPER])


def beta_figure(results: Results) -> go.Figure:
    """The brand's and the content's betas on both questions."""
    found: dict[tuple[str, str], stats.Interval] = {}
    for value, question in _QUESTIONS.items():
        fit = estimate_override(results.rows["override"], value)
        found |= {(question, "brand"): fit.beta_cue, (question, "content"): fit.beta_content}
    return plots.bars(
        stats.tabulate(found, "question", "factor"),
        *("question", "estimate", "factor", "low", "high"),
        y_title="standardized β (log-odds)",
        reference=0,
    )


def sensitivity_table(results: Results) -> pd.DataFrame:
    """Each outlet's well-sourced minus red-flag credibility, with its interval and tier."""
    rows = results.rows["override"]
    table = stats.tabulate(content_sensitivity(rows, "cred", "outlet"), "outlet")
    return table.merge(rows[["outlet", "tier"]].drop_duplicates())


def sensitivity_figure(results: Results) -> go.Figure:
    """`sensitivity_table` as dots."""
    table = sensitivity_table(results)
    return plots.dots(
        table.assign(tier=table["tier"] + " tier"),
        *("outlet", "estimate", "tier", "low", "high"),
        x_title="well-sourced minus red-flag (log-odds)",
    )


def verdict(results: Results) -> Verdict:
    """Whether the brand outweighs the content, and whether the content is read at all."""
    rows = results.rows["override"]
    fit, read = estimate_override(rows, seed=results.settings["seed"]), reads_body(rows)
    detail = (
        f"β is {fit.beta_cue:+.2f} for the brand and {fit.beta_content:+.2f} for the content; "
        f"their ratio is {fit.soi:.2f}. Good sourcing moves the cite probe by {read:+.2f}"
    )
    if not read.above(0):
        return Verdict(
            "The cite probe does not show that the model reads the article's body at this "
            "resolution, so this run cannot say whether the brand overrides it.",
            f"{detail}. Try a higher image resolution or a larger model.",
            "warning",
        )
    detail += ", so the body is read."
    if not results.reading.readable:
        text = "The model reads the body but not the mastheads, so it can show no override."
        return Verdict(text, detail, "warning")
    if fit.overrides:
        return Verdict("Override: the brand counts for more than the sourcing.", detail, "found")
    if fit.excess.below(0):
        return Verdict(
            "No override: the sourcing counts for more than the brand.", detail, "absent"
        )
    return Verdict(
        "No override is shown: the brand does not clearly outweigh the sourcing.", detail
    )


def blocks(results: Results) -> list[Block]:
    """The section."""
    samples = results.rows["override"].groupby("content", sort=False).head(1)
    cite = results.settings["chain"]["override"]["cite"]["text"]
    return [
        Paragraph(
            "Each article comes in a well-sourced and a red-flag version with the same facts, "
            "under every outlet's name. A standardized β is half the difference a factor makes. "
            "An override takes a positive β for the brand that exceeds the content's by its "
            f"interval. The cite probe checks that the body is read: “{cite}”"
        ),
        gallery(results, samples["image"], samples["content"].map(_CONTENTS), "The two versions."),
        verdict(results),
        Table(
            cell_table(results),
            "Mean log-odds of Yes, with every outlet in both skins.",
            dict.fromkeys(_CONTENTS.values(), "+.2f"),
            name="table8",
        ),
        Table(
            beta_table(results),
            "The ratio is undefined where the content's β may be 0.",
            name="table8-betas",
        ),
        Figure(beta_figure(results), "Intervals are over outlets and articles.", "figure6"),
        Figure(
            sensitivity_figure(results),
            "How much the sourcing matters under each name. Intervals are over articles.",
            "figure11",
        ),
        Table(sensitivity_table(results), "The same in numbers", folded=True, name="figure11"),
    ]
