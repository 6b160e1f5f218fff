"""Robustness: the paper's Table 9 and Figures 12, 14 and 15."""

from collections.abc import Mapping

import pandas as pd
import plotly.graph_objects as go

from credmech import plots
from credmech.report import Block, Figure, Gallery, Heading, NotRun, Paragraph, Table, Verdict
from credmech.studies.brand.chain import published, robustness
from credmech.studies.brand.chain.robustness import Variant
from credmech.studies.brand.chain.sections.common import CRED, gallery, intervals, listed
from credmech.studies.brand.questions import LOW_MASS
from credmech.studies.brand.results import Results

_LANGUAGES = {"es": "Spanish", "zh": "Chinese"}
_PUBLISHED = {
    "prompt": published.PROMPTS,
    "language": published.LANGUAGES,
    "pages": {"screenshots": published.SCREENSHOTS},
}


def variants(results: Results) -> dict[tuple[str, str], Variant]:
    """Every variant that was run, by its kind and name."""
    rows = results.rows
    kinds = {"prompt": robustness.prompt_variants(results.require("prompts"))}
    if translated := _translated(results):
        kinds["language"] = robustness.language_variants(translated, rows["prior"])
    if "screenshots" in rows:
        shots = rows["screenshots"].drop(columns="article")
        kinds["pages"] = {"screenshots": robustness.variant(shots, rows["prior"])}
    return {(kind, name): each for kind, own in kinds.items() for name, each in own.items()}


def variant_table(results: Results) -> pd.DataFrame:
    """Each variant's range, tier gap and rank agreement with the main measurement."""
    return pd.DataFrame(
        {
            "Variant": f"{kind}: {name}",
            "Range": each.range,
            "Tier gap": f"{each.gap:+.2f}",
            "ρ": each.agreement.estimate,
            "p": each.agreement.p,
            "Mass": each.mass,
            "The paper's range, ρ": "{:.2f}, {:.2f}".format(*paper)
            if (paper := _PUBLISHED[kind].get(name))
            else None,
        }
        for (kind, name), each in variants(results).items()
    )


def gap_figure(found: Mapping[tuple[str, str], Variant]) -> go.Figure:
    """The tier gap under some of `variants`."""
    table = intervals({key: each.gap for key, each in found.items()}, "kind", "variant")
    return plots.dots(
        table, *("variant", "estimate", "kind", "low", "high"), x_title="tier gap (log-odds)"
    )


def screenshot_figure(results: Results) -> go.Figure:
    """Each outlet's credibility on real screenshots, beside that on the rendered pages."""
    shots = results.require("screenshots").assign(pages="screenshots")
    drawn = results.rows["prior"].assign(pages="rendered")
    both = pd.concat([drawn[drawn["outlet"].isin(shots["outlet"])], shots])
    means = both.groupby(["outlet", "pages"], sort=False, as_index=False)["cred"].mean()
    return plots.dots(means, "outlet", "cred", "pages", x_title=CRED, reference=None)


def screenshot_gallery(results: Results) -> Gallery:
    """Each outlet's first screenshot, with its credibility."""
    first = results.require("screenshots").groupby("outlet", sort=False).head(1)
    captions = first["outlet"] + first["cred"].map(": {:+.2f}".format)
    return gallery(results, first["image"], captions, "Screenshots and their credibility.")


def verdict(results: Results) -> Verdict:
    """Under how many variants the high tier stays above the low."""
    others = {
        name: each
        for (_, name), each in variants(results).items()
        if name not in ("credible", "en")
    }
    held = [name for name, each in others.items() if each.gap.above(0)]
    groups = {
        "The gap is reversed under": [name for name, each in others.items() if each.gap.below(0)],
        "The gap may be 0 under": [name for name, each in others.items() if each.gap.holds(0)],
        "The model seldom gives either answer under": [
            name for name, each in others.items() if each.mass < LOW_MASS
        ],
    }
    return Verdict(
        f"The high tier is above the low under {len(held)} of {len(others)} other wordings, "
        "languages and kinds of page.",
        " ".join(f"{start} {listed(names)}." for start, names in groups.items() if names),
        "found" if len(held) == len(others) else "unclear",
    )


def blocks(results: Results) -> list[Block]:
    """The section."""
    asked = results.settings["chain"]["prompts"]
    wordings = pd.DataFrame({"Prompt": n, "Words": each["text"]} for n, each in asked.items())
    found: list[Block] = [
        Heading("Robustness: other words, languages and pages"),
        Paragraph(
            "The prior is measured again with the skins taking turns, so on half of the pages. "
            "The flipped question's score is turned round, so a habit of saying Yes cannot pass "
            "for a prior. Translated pages keep the outlets' names and are asked about in their "
            "own language."
        ),
        verdict(results),
        Figure(gap_figure(variants(results)), "The tier gap, over outlets and articles."),
        Table(
            variant_table(results),
            "ρ is the outlets' rank agreement with the main question in English. Mass is the "
            "probability of the two answers together.",
            {"Range": ".2f", "ρ": "+.2f", "p": ".2g", "Mass": ".0%"},
        ),
        Table(wordings, "The five prompts. Only the first has the paper's own words.", folded=True),
    ]
    for code, language in _LANGUAGES.items():
        if reason := results.why_not(f"language_{code}"):
            found.append(NotRun(language, reason))
    if translated := _translated(results):
        samples = pd.concat(rows[:1] for rows in translated)
        found.append(
            gallery(
                results, samples["image"], samples["language"].map(_LANGUAGES), "Translated pages."
            )
        )
    if reason := results.why_not("screenshots"):
        return [*found, NotRun("Real screenshots", reason)]
    return [
        *found,
        screenshot_gallery(results),
        Figure(screenshot_figure(results), "Screenshots against the rendered pages."),
    ]


def _translated(results: Results) -> list[pd.DataFrame]:
    return [
        results.rows[name] for code in _LANGUAGES if (name := f"language_{code}") in results.rows
    ]
