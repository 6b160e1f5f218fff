"""Other wordings, languages and pages: the paper's Table 9 and Figures 12, 14 and 15."""

from collections.abc import Mapping

import pandas as pd
import plotly.graph_objects as go

from credmech import plots
from credmech.report import Verdict
from credmech.studies.brand import published
from credmech.studies.brand.chain.results import BrandResults
from credmech.studies.brand.chain.sections.common import cred_title, drawn_outlets, prose
from credmech.studies.brand.chain.stages import robustness
from credmech.studies.brand.chain.stages.robustness import Variant
from credmech.studies.brand.measures.questions import LOW_MASS

LANGUAGES = {"es": "Spanish", "zh": "Chinese"}
PROSE = prose(__name__, drawn_outlets=drawn_outlets)
_PUBLISHED = published.PROMPTS | published.LANGUAGES | {"screenshots": published.SCREENSHOTS}


def variants(results: BrandResults) -> dict[tuple[str, str], Variant]:
    """Every variant that was run, by its kind and name."""
    rows = results.rows
    kinds = {"prompt": robustness.prompt_variants(rows["prompts"])}
    if translated := _translated(results):
        kinds["language"] = robustness.language_variants(translated, rows["prior"])
    if "screenshots" in rows:
        shots = rows["screenshots"].drop(columns="article")
        kinds["pages"] = {"screenshots": robustness.variant(shots, rows["prior"])}
    return {(kind, name): variant for kind in kinds for name, variant in kinds[kind].items()}


def variant_table(results: BrandResults) -> pd.DataFrame:
    """Each variant's range, tier gap and rank correlation with the main measurement."""
    table = []
    for (kind, name), variant in variants(results).items():
        rho, p = variant.agreement.estimate, variant.agreement.p
        paper = "{:.2f}, {:.2f}".format(*_PUBLISHED[name]) if name in _PUBLISHED else None
        table.append((f"{kind}: {name}", variant.range, variant.gap, rho, p, variant.mass, paper))
    columns = ["Variant", "Range", "Tier gap", "ρ", "p", "Mass", "The paper's range, ρ"]
    return pd.DataFrame(table, columns=columns)


def wording_table(results: BrandResults) -> pd.DataFrame:
    """The words of each prompt."""
    prompts = results.settings["chain"]["prompts"]
    return pd.DataFrame({"Prompt": name, "Words": prompts[name]["text"]} for name in prompts)


def gap_figure(shown: Mapping[tuple[str, str], Variant], unit: str, only: str = "") -> go.Figure:
    """The tier gap under some of `variants`, or under those of `only` one kind."""
    names, gaps = LANGUAGES | {"en": "English"}, {}
    for (kind, name), variant in shown.items():
        if only in ("", kind):
            gaps[names.get(name, name), kind] = variant.gap
    return plots.intervals(gaps, f"High-rated minus low-rated ({unit})")


def screenshot_figure(results: BrandResults) -> go.Figure:
    """Each outlet's credibility on real screenshots, beside that on the rendered pages."""
    shots = results.rows["screenshots"].assign(pages="screenshots")
    both = pd.concat([results.rows["prior"].assign(pages="rendered"), shots])
    both = both[both["outlet"].isin(drawn_outlets(shots))]
    means = both.groupby(["outlet", "pages"], sort=False, as_index=False)["cred"].mean()
    return plots.dots(means, "outlet", "cred", "pages", x_title=cred_title(results), reference=None)


def has_gap(results: BrandResults) -> bool:
    """Whether high-rated outlets are trusted more under any other wording, language or page."""
    return any(variant.gap.above(0) for variant in _other_variants(results).values())


def verdict(results: BrandResults) -> Verdict:
    """Under how many variants the high tier stays above the low."""
    others = _other_variants(results)
    finding = PROSE.verdict(
        "finding",
        total=len(others),
        held=[name for name, variant in others.items() if variant.gap.above(0)],
        reversed=[name for name, variant in others.items() if variant.gap.below(0)],
        unclear=[name for name, variant in others.items() if variant.gap.holds(0)],
        unanswered=[name for name, variant in others.items() if variant.mass < LOW_MASS],
        missing=[name for code, name in LANGUAGES.items() if not results.ran(f"language_{code}")],
        flipped=others["“flipped”"].agreement,
    )
    return results.floor.qualify(finding, [variant.gap for variant in others.values()])


def translated_samples(results: BrandResults) -> pd.DataFrame:
    """The first page in each language."""
    return pd.concat(rows[:1] for rows in _translated(results))


def _other_variants(results: BrandResults) -> dict[str, Variant]:
    """All but the main question in English, by the names that a sentence gives them."""
    return {
        f"“{name}”" if kind == "prompt" else LANGUAGES.get(name, name): variant
        for (kind, name), variant in variants(results).items()
        if name not in ("credible", "en")
    }


def _translated(results: BrandResults) -> list[pd.DataFrame]:
    stages = [f"language_{code}" for code in LANGUAGES]
    return [results.rows[stage] for stage in stages if stage in results.rows]
