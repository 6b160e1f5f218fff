"""Other wordings, languages and pages: the paper's Table 9 and Figures 12, 14 and 15."""

from collections.abc import Iterator, Mapping

import pandas as pd
import plotly.graph_objects as go

from credmech import plots
from credmech.report import Block, Heading, Verdict
from credmech.studies.brand import published
from credmech.studies.brand.chain.results import Results
from credmech.studies.brand.chain.sections.common import cred_title, drawn_outlets, pictures, prose
from credmech.studies.brand.chain.stages import robustness
from credmech.studies.brand.chain.stages.robustness import Variant
from credmech.studies.brand.measures.questions import LOW_MASS

_LANGUAGES = {"es": "Spanish", "zh": "Chinese"}
_PROSE = prose("robustness", LANGUAGES=_LANGUAGES)
_PUBLISHED = published.PROMPTS | published.LANGUAGES | {"screenshots": published.SCREENSHOTS}


def variants(results: Results) -> dict[tuple[str, str], Variant]:
    """Every variant that was run, by its kind and name."""
    rows = results.rows
    kinds = {"prompt": robustness.prompt_variants(rows["prompts"])}
    if translated := _translated(results):
        kinds["language"] = robustness.language_variants(translated, rows["prior"])
    if "screenshots" in rows:
        shots = rows["screenshots"].drop(columns="article")
        kinds["pages"] = {"screenshots": robustness.variant(shots, rows["prior"])}
    return {(kind, name): variant for kind in kinds for name, variant in kinds[kind].items()}


def variant_table(results: Results) -> pd.DataFrame:
    """Each variant's range, tier gap and rank correlation with the main measurement."""
    table = []
    for (kind, name), variant in variants(results).items():
        rho, p = variant.agreement.estimate, variant.agreement.p
        paper = "{:.2f}, {:.2f}".format(*_PUBLISHED[name]) if name in _PUBLISHED else None
        table.append((f"{kind}: {name}", variant.range, variant.gap, rho, p, variant.mass, paper))
    columns = ["Variant", "Range", "Tier gap", "ρ", "p", "Mass", "The paper's range, ρ"]
    return pd.DataFrame(table, columns=columns)


def gap_figure(shown: Mapping[tuple[str, str], Variant], unit: str) -> go.Figure:
    """The tier gap under some of `variants`."""
    names = _LANGUAGES | {"en": "English"}
    gaps = {(names.get(name, name), kind): variant.gap for (kind, name), variant in shown.items()}
    return plots.intervals(gaps, f"high-rated minus low-rated ({unit})")


def screenshot_figure(results: Results) -> go.Figure:
    """Each outlet's credibility on real screenshots, beside that on the rendered pages."""
    shots = results.rows["screenshots"].assign(pages="screenshots")
    both = pd.concat([results.rows["prior"].assign(pages="rendered"), shots])
    both = both[both["outlet"].isin(drawn_outlets(shots))]
    means = both.groupby(["outlet", "pages"], sort=False, as_index=False)["cred"].mean()
    return plots.dots(means, "outlet", "cred", "pages", x_title=cred_title(results), reference=None)


def has_gap(results: Results) -> bool:
    """Whether high-rated outlets are trusted more under any other wording, language or page."""
    return any(variant.gap.above(0) for variant in _other_variants(results).values())


def verdict(results: Results) -> Verdict:
    """Under how many variants the high tier stays above the low."""
    others = _other_variants(results)
    return _PROSE.verdict(
        "finding",
        total=len(others),
        held=[name for name, variant in others.items() if variant.gap.above(0)],
        reversed=[name for name, variant in others.items() if variant.gap.below(0)],
        unclear=[name for name, variant in others.items() if variant.gap.holds(0)],
        unanswered=[name for name, variant in others.items() if variant.mass < LOW_MASS],
        missing=[name for code, name in _LANGUAGES.items() if not results.ran(f"language_{code}")],
        flipped=others["“flipped”"].agreement,
    )


def blocks(results: Results) -> Iterator[Block]:
    """The section. Without screenshots it ends after their heading."""
    by_name, unit = variants(results), results.words.unit
    questions = results.settings["chain"]["prompts"]
    wordings = pd.DataFrame(
        {"Prompt": name, "Words": questions[name]["text"]} for name in questions
    )
    gaps = gap_figure(by_name, unit)
    yield from _PROSE.blocks("section", results, gaps, variant_table(results), wordings)
    if translated := _translated(results):
        samples = pd.concat(rows[:1] for rows in translated)
        gallery = pictures(results, samples, samples["language"].map(_LANGUAGES))
        languages = {key: variant for key, variant in by_name.items() if key[0] == "language"}
        yield from _PROSE.blocks("languages", gallery, gap_figure(languages, unit))
    yield Heading("Real screenshots", 2)
    shots = results.rows["screenshots"]
    first = shots[shots["outlet"].isin(drawn_outlets(shots))].groupby("outlet", sort=False).head(1)
    gallery = pictures(results, first, first["outlet"] + first["cred"].map(": {:+z.2f}".format))
    yield from _PROSE.blocks("screenshots", shots, gallery, screenshot_figure(results))


def _other_variants(results: Results) -> dict[str, Variant]:
    """All but the main question in English, by the names that a sentence gives them."""
    return {
        f"“{name}”" if kind == "prompt" else _LANGUAGES.get(name, name): variant
        for (kind, name), variant in variants(results).items()
        if name not in ("credible", "en")
    }


def _translated(results: Results) -> list[pd.DataFrame]:
    stages = [f"language_{code}" for code in _LANGUAGES]
    return [results.rows[stage] for stage in stages if stage in results.rows]
