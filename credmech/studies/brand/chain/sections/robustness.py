"""Robustness: the paper's Table 9 and Figures 12, 14 and 15."""

from collections.abc import Iterator, Mapping

import pandas as pd
import plotly.graph_objects as go

from credmech import plots
from credmech.report import Block, Figure, Heading, NotRun, Paragraph, Table, Verdict
from credmech.studies.brand import published
from credmech.studies.brand.chain.results import Results
from credmech.studies.brand.chain.sections.common import (
    cred_title,
    drawn_outlets,
    gallery,
    listed,
    which_are_drawn,
)
from credmech.studies.brand.chain.stages import robustness
from credmech.studies.brand.chain.stages.robustness import Variant
from credmech.studies.brand.measures.questions import LOW_MASS

_LANGUAGES = {"es": "Spanish", "zh": "Chinese"}
_PUBLISHED = {
    "prompt": published.PROMPTS,
    "language": published.LANGUAGES,
    "pages": {"screenshots": published.SCREENSHOTS},
}


def variants(results: Results) -> dict[tuple[str, str], Variant]:
    """Every variant that was run, by its kind and name."""
    rows = results.rows
    kinds = {"prompt": robustness.prompt_variants(results.rows["prompts"])}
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
            "Tier gap": each.gap,
            "ρ": each.agreement.estimate,
            "p": each.agreement.p,
            "Mass": each.mass,
            "The paper's range, ρ": "{:.2f}, {:.2f}".format(*paper)
            if (paper := _PUBLISHED[kind].get(name))
            else None,
        }
        for (kind, name), each in variants(results).items()
    )


def gap_figure(found: Mapping[tuple[str, str], Variant], unit: str) -> go.Figure:
    """The tier gap under some of `variants`."""
    gaps = {(name, kind): each.gap for (kind, name), each in found.items()}
    return plots.intervals(gaps, f"tier gap ({unit})")


def screenshot_figure(results: Results) -> go.Figure:
    """Each outlet's credibility on real screenshots, beside that on the rendered pages."""
    shots = results.rows["screenshots"].assign(pages="screenshots")
    drawn = results.rows["prior"].assign(pages="rendered")
    both = pd.concat([drawn, shots])
    both = both[both["outlet"].isin(drawn_outlets(shots))]
    means = both.groupby(["outlet", "pages"], sort=False, as_index=False)["cred"].mean()
    return plots.dots(means, "outlet", "cred", "pages", x_title=cred_title(results), reference=None)


def has_gap(results: Results) -> bool:
    """Whether high-rated outlets are trusted more under any other wording, language or page."""
    return any(variant.gap.above(0) for variant in _other_variants(results).values())


def verdict(results: Results) -> Verdict:
    """Under how many variants the high tier stays above the low."""
    others = _other_variants(results)
    held = [name for name, each in others.items() if each.gap.above(0)]
    groups = {
        "They are trusted more under": held if len(held) < len(others) else [],
        "The gap is reversed under": [name for name, each in others.items() if each.gap.below(0)],
        "The gap may be 0 under": [name for name, each in others.items() if each.gap.holds(0)],
        "The model mostly gives neither answer under": [
            name for name, each in others.items() if each.mass < LOW_MASS
        ],
        "There are no scores in": [
            n for c, n in _LANGUAGES.items() if not results.ran(f"language_{c}")
        ],
    }
    detail = [f"{start} {listed(names)}." for start, names in groups.items() if names]
    flipped = others["“flipped”"].agreement
    if flipped.estimate < 0 and flipped.p < 0.05:
        detail.append(
            "The names that draw Yes when it is asked whether a source is credible also draw Yes "
            f"when it is asked the opposite (rank correlation {-flipped.estimate:+.2f}), so they "
            "may move its readiness to say Yes, not its trust."
        )
    kinds = f"{len(others)} other wordings, languages and kinds of page"
    text = f"High-rated outlets are clearly trusted more under {len(held)} of {kinds}."
    if not held:
        text = f"None of {kinds} shows that high-rated outlets are trusted more."
    return Verdict(text, " ".join(detail), "found" if len(held) == len(others) else "unclear")


def blocks(results: Results) -> Iterator[Block]:
    """The section."""
    asked, found = results.settings["chain"]["prompts"], variants(results)
    words = results.words
    yield Paragraph(
        f"The prior is measured again with the {words.skin}s in turns, on half of the pages. The "
        "flipped question's score is turned round, so a habit of saying Yes cannot pass for a "
        "prior. Translated pages keep the outlets' names and are asked about in their own language."
    )
    yield verdict(results)
    yield Figure(
        gap_figure(found, words.unit), "The tier gap, over outlets and articles.", "figure12a"
    )
    yield Table(
        variant_table(results),
        "ρ is the outlets' rank agreement with the main question in English. Mass is the "
        "probability of the two answers together.",
        {"Range": ".2f", "Tier gap": "+.2f", "ρ": "+.2f", "p": ".2g", "Mass": ".0%"},
        name="table9",
    )
    wordings = pd.DataFrame({"Prompt": n, "Words": each["text"]} for n, each in asked.items())
    yield Table(wordings, "The five prompts. The last four are not the paper's words.", folded=True)
    for code, language in _LANGUAGES.items():
        if reason := results.why_not(f"language_{code}"):
            yield NotRun(language, reason)
    if translated := _translated(results):
        samples = pd.concat(rows[:1] for rows in translated)
        captions = samples["language"].map(_LANGUAGES)
        yield gallery(results, samples["image"], captions, "Translated pages.")
        languages = {key: each for key, each in found.items() if key[0] == "language"}
        yield Figure(gap_figure(languages, words.unit), "The tier gap by language.", "figure15")
    yield Heading("Real screenshots", 2)
    shots = results.rows["screenshots"]
    first = shots[shots["outlet"].isin(drawn_outlets(shots))].groupby("outlet", sort=False).head(1)
    captions = first["outlet"] + first["cred"].map(": {:+.2f}".format)
    yield gallery(results, first["image"], captions, "Screenshots and their credibility.")
    caption = "Screenshots against the rendered pages." + which_are_drawn(shots)
    yield Figure(screenshot_figure(results), caption, "figure12b")


def _other_variants(results: Results) -> dict[str, Variant]:
    return {
        f"“{name}”" if kind == "prompt" else _LANGUAGES.get(name, name): variant
        for (kind, name), variant in variants(results).items()
        if name not in ("credible", "en")
    }


def _translated(results: Results) -> list[pd.DataFrame]:
    return [
        results.rows[name] for code in _LANGUAGES if (name := f"language_{code}") in results.rows
    ]
