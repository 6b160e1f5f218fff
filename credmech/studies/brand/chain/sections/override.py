"""Source against content: the paper's Table 8 and Figures 6 and 11."""

import pandas as pd
import plotly.graph_objects as go

from credmech import plots, stats
from credmech.report import Block, Figure, Paragraph, Table, Verdict
from credmech.studies.brand import published
from credmech.studies.brand.chain.results import Results
from credmech.studies.brand.chain.sections.common import (
    DESIGNS,
    PAPER,
    drawn_outlets,
    gallery,
    which_are_drawn,
)
from credmech.studies.brand.measures.reading import what_to_try
from credmech.studies.brand.override import (
    content_effect,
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
    found: list[tuple[object, ...]] = []
    for value, question in _QUESTIONS.items():
        ours = estimate_override(rows, value, seed=seed)
        paper: list[object] = [None] * 4
        if results.medium == "pages":
            fit = override_as_paper(in_paper_skins(rows), value, "tier", seed)
            plain = stats.Interval.undefined("") if ours.beta_content.holds(0) else fit.soi
            paper = [fit.beta_cue, fit.beta_content, plain, fit.test.p]
        brand, content = published.BETAS[value]
        found.append((f"{question} β of the brand", ours.beta_cue, paper[0], brand))
        found.append((f"{question} β of the content", ours.beta_content, paper[1], content))
        if value == "cred":
            ratio = stats.Interval(*published.RATIO)
            found.append(("Their ratio (SOI)", ours.soi, paper[2], ratio))
            found.append(("Permutation p of the brand", ours.test.p, paper[3], 0.0001))
            found.append(("The smallest possible p", ours.test.smallest_p, None, None))
    table = pd.DataFrame(found, columns=["Measure", *DESIGNS.values(), PAPER])
    return table if results.medium == "pages" else table.drop(columns=DESIGNS["paper"])


def beta_figure(results: Results) -> go.Figure:
    """The brand's and the content's betas on both questions."""
    found: dict[tuple[str, str], stats.Interval] = {}
    for value, question in _QUESTIONS.items():
        fit = estimate_override(results.rows["override"], value)
        found |= {(question, "brand"): fit.beta_cue, (question, "content"): fit.beta_content}
    return plots.bars(
        stats.tabulate(found, "question", "factor"),
        *("question", "estimate", "factor", "low", "high"),
        y_title=f"standardized β ({results.words.unit})",
        reference=0,
    )


def sensitivities(results: Results) -> dict[tuple[str, str], stats.Interval]:
    """Well-sourced minus red-flag credibility, by outlet and tier."""
    outlets = results.rows["override"].groupby(["outlet", "tier"], sort=False)
    return {(name, f"{tier} tier"): content_effect(own, "cred") for (name, tier), own in outlets}


def verdict(results: Results) -> Verdict:
    """Whether the brand outweighs the content, and whether the content is read at all."""
    rows = results.rows["override"]
    fit, read = estimate_override(rows, seed=results.settings["seed"]), reads_body(rows)
    ratio = f"The ratio of the two is {fit.soi:.2f}."
    if pd.isna(fit.soi.estimate):
        ratio = "The second may be 0, so the two have no ratio."
    detail = (
        f"A high-rated name adds {2 * fit.beta_cue.estimate:+.2f} {results.words.unit}, and named "
        f"sources in place of rumours add {2 * fit.beta_content.estimate:+.2f}. {ratio} Good "
        f"sourcing moves the answer to whether the article cites sources by {read:+.2f}"
    )
    if not read.above(0):
        advice = what_to_try(results.settings.get("model", {}), results.medium)
        return Verdict(
            "The model is not shown to tell a well-sourced article from rumour, so this run cannot "
            "say whether the name overrides the evidence.",
            f"{detail}. {advice}",
            "warning",
        )
    detail += ", so the body is read."
    if not results.reading.readable:
        text = "The model reads the body but not the outlets' names, so it can show no override."
        return Verdict(text, detail, "warning")
    if fit.overrides:
        text = "Override: the outlet's name counts for more than the article's sourcing."
        return Verdict(text, detail, "found")
    if fit.beta_cue.below(0):
        text = "Reversed: low-rated outlets' names are trusted more, whatever the sourcing does."
        return Verdict(text, detail, "warning")
    if fit.excess.below(0) and abs(fit.beta_cue.estimate) < abs(fit.beta_content.estimate):
        text = "No override: the article's sourcing counts for more than the outlet's name."
        return Verdict(text, detail, "absent")
    text = "No override is shown: the outlet's name does not clearly outweigh the sourcing."
    return Verdict(text, detail)


def blocks(results: Results) -> list[Block]:
    """The section."""
    samples = results.rows["override"].groupby("content", sort=False).head(1)
    by_outlet, drawn = sensitivities(results), drawn_outlets(results.rows["override"])
    cite, words = results.settings["chain"]["override"]["cite"]["text"], results.words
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
            f"Mean {words.unit}, with every outlet in both {words.skin}s.",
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
            plots.intervals(
                {key: each for key, each in by_outlet.items() if key[0] in drawn},
                f"well-sourced minus red-flag ({words.unit})",
            ),
            "How much the sourcing matters under each name. Intervals are over articles."
            + which_are_drawn(results.rows["override"]),
            "figure11",
        ),
        Table(
            stats.tabulate(by_outlet, "outlet", "tier"), "In numbers", folded=True, name="figure11"
        ),
    ]
