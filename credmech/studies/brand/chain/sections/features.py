"""The SAE's credibility features: the paper's Table 7 and Figures 5 and 10."""

from collections.abc import Iterator

import pandas as pd
import plotly.graph_objects as go

from credmech import plots, stats
from credmech.report import Block, Figure, Heading, Paragraph, Table, Verdict
from credmech.studies.brand import published
from credmech.studies.brand.chain.results import Results
from credmech.studies.brand.chain.sections.common import STRENGTH, signed
from credmech.studies.brand.chain.stages import features, steering
from credmech.studies.brand.chain.stages.steering_effects import before_and_after, shift

_WHERE = {"r_chosen": "chosen on", "r": "other articles", "r_new": "other outlets"}
_RULES = {pole: f"the paper's rule, {pole}" for pole in features.POLES} | {"removal": "removal"}
_SIGNED = {steering.FEATURE: "high", steering.POSITIVE: "low"}


def sae_table(results: Results) -> pd.DataFrame:
    """Each seed's SAE on the reported articles."""
    names = {"seed": "Seed", "fvu": "FVU", "unused": "Latents unused", "r2": "R²"}
    names |= {f"{pole}_cosine": f"{pole.capitalize()} feature's cosine" for pole in features.POLES}
    return results.rows["sae"][list(names)].rename(columns=names)


def pole_table(results: Results) -> pd.DataFrame:
    """Each seed's two features, where they were chosen and where they were not."""
    names = {"seed": "Seed", "pole": "Pole", "feature": "Feature"}
    names |= {column: f"r, {where}" for column, where in _WHERE.items()}
    names |= {"p": "p", "leader": "Most active on"}
    return _poles(results)[list(names)].rename(columns=names)


def stability_figure(results: Results) -> go.Figure:
    """Each seed's correlations, where the features were chosen and where they were not."""
    table = _poles(results).rename(columns=_WHERE).sort_values(["pole", "seed"])
    table["name"] = table["pole"] + ", seed " + table["seed"].astype(str)
    long = table.melt("name", list(_WHERE.values()), "pages", "r")
    return plots.dots(long, "name", "r", "pages", x_title="correlation with the name's effect")


def signed_shifts(results: Results) -> dict[tuple[str, float], stats.Interval]:
    """The negative feature in high-tier pages and the positive in low-tier ones, by strength."""
    rows = results.rows["signed"]
    return {
        (f"{name} into the {tier} tier", strength): shift(
            before_and_after(rows[rows["tier"] == tier], name, strength)
        )
        for name, tier in _SIGNED.items()
        for strength in results.settings["chain"]["strengths"]
    }


def signed_table(results: Results) -> pd.DataFrame:
    """`signed_shifts`, with a row for each strength."""
    shifts = pd.Series(signed_shifts(results)).unstack(0)
    return shifts.reset_index(names="strength").rename(columns=str.capitalize)


def signed_figure(results: Results) -> go.Figure:
    """`signed_shifts` as curves."""
    return plots.curves(
        stats.tabulate(signed_shifts(results), "steered", "strength"),
        *("strength", "estimate", "steered", "low", "high"),
        x_title=STRENGTH,
        y_title="change in credibility (log-odds)",
        reference=0,
    )


def cause_table(results: Results) -> pd.DataFrame:
    """What removing each feature does to the tier gap on the reported articles."""
    rows, rules = results.rows["causes"], results.notes["cause_rules"]
    table = []
    for rule, feature in zip(rules["rule"], rules["feature"], strict=True):
        own = rows[rows["feature"] == feature]
        table.append(
            {"Chosen by": _RULES[rule], "Feature": feature, "Fires on": own["fires"].mean()}
            | {"Change in the gap": _gap(own, "effect")}
        )
    return pd.DataFrame(table)


def cause_blocks(results: Results) -> Iterator[Block]:
    """The features that the paper's rule chooses, beside those that removal does."""
    if not results.ran("sae"):
        return
    yield Heading("Which features cause the gap?", 2)
    results.require("causes")
    rows = results.rows["causes"]
    gap = _gap(rows[rows["feature"] == rows["feature"].iloc[0]], "cred")
    yield Paragraph(
        "A feature can go with the name's effect and play no part in it. So each is also set to 0 "
        "at the last token, with all else kept. A negative change narrows the gap between the "
        f"tiers, which on these pages is {gap:+.2f} log-odds."
    )
    yield Table(
        cause_table(results),
        "The first seed's features, on the reported articles in one layout or skin each. Removal "
        "chose the features that changed the gap most on the other articles. Intervals are over "
        "outlets and articles, and are not corrected for the number of features.",
        {"Fires on": ".0%", "Change in the gap": "+.3f"},
        name="feature-removal",
    )


def verdict(results: Results) -> Verdict:
    """In how many seeds both features hold up on outlets that had no say."""
    poles = _poles(results)
    holds = (poles["p"] < 0.05).groupby(poles["seed"]).all()
    led = poles.groupby("seed")["led_rightly"].all()
    largest = poles["r"].abs().fillna(0).groupby(poles["seed"]).max().mean()
    detail = (
        f"On other articles, a seed's larger |r| averages {largest:.2f} (the paper's: "
        f"{published.LARGEST_R}), and outlets of the matching tier lead both features in "
        f"{led.sum()} of {len(led)} seeds (the paper: 5 of 5)."
    )
    if results.finding != "prior":
        detail += " No prior was established, so they follow these names, not credibility."
    if not results.rows["features"]["held_out"].any():
        return Verdict("There were no held-out outlets to test the SAE's features on.", detail)
    return Verdict(
        f"{holds.sum()} of {len(holds)} sparse autoencoders find a trust and a distrust feature "
        "that hold up on held-out outlets.",
        "A sparse autoencoder (SAE) splits the model's state into features; each was trained from "
        "another seed. A feature holds up if its correlation r with the name's effect keeps its "
        f"sign on outlets that had no say in choosing it, at p < 0.05. {detail}",
        "found" if holds.all() and results.finding == "prior" else "unclear",
    )


def blocks(results: Results) -> Iterator[Block]:
    """The section."""
    sae, first = results.settings["chain"]["sae"], results.rows["sae"].iloc[0]
    quality = sae_table(results)
    yield Paragraph(
        f"{results.choice.describe()} There, a sparse autoencoder (SAE) with "
        f"{sae['expansion']} latents a dimension and {sae['k']} active ones was trained from "
        f"each of {len(quality)} seeds, on {first['training_rows']:,.0f} last-token states: "
        f"{len(sae['questions'])} questions about each page. Its positive and negative "
        "features are those that correlate most with and against what the name adds to "
        "credibility."
    )
    yield verdict(results)
    yield Figure(
        stability_figure(results),
        "Among thousands of features some correlate by chance: believe the other dots. A "
        "missing one is a feature that does not vary there.",
        "figure10",
    )
    yield Table(
        pole_table(results),
        "Each seed's features. p is one-sided, and permutes the other outlets.",
        {f"r, {where}": "+.2f" for where in _WHERE.values()} | {"p": ".2g"},
        name="table7-seeds",
    )
    yield Table(
        quality,
        f"The SAEs on {first['held_out_rows']:,.0f} states of the other articles. FVU is the "
        "share of variance that is not reconstructed. R² is for the name's effect, from "
        f"the top {features.RANKED} features. Cosines are with the first seed's feature. The "
        f"paper gives an FVU of {published.FVU} and an R² of 1.0, and names no held-out set.",
        dict.fromkeys(quality.columns[1:], ".2f") | {"FVU": ".3f", "Latents unused": ".0%"},
        name="figure10",
    )
    yield Heading("Signed steering", 2)
    caption = (
        "The first seed's features, added at the last token of the reported articles' neutral "
        "pages. Intervals are over outlets and articles."
    )
    yield Figure(signed_figure(results), caption, "figure5a")
    table = signed_table(results)
    formats = signed(table) | {"Strength": "g"}
    yield Table(table, "The same in numbers", formats, folded=True, name="table7-steering")


def _poles(results: Results) -> pd.DataFrame:
    results.require("sae")
    return features.pole_summary(results.rows["features"], results.choice.reported_articles)


def _gap(rows: pd.DataFrame, column: str) -> stats.Interval:
    is_high = rows["tier"] == "high"
    return stats.gap_interval(rows[column], is_high, groups=rows["outlet"], crossed=rows["article"])
