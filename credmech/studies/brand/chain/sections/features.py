"""The SAE's credibility features: the paper's Table 7 and Figures 5 and 10."""

from collections.abc import Iterator

import pandas as pd
import plotly.graph_objects as go

from credmech import plots, stats
from credmech.report import Block, Heading, Verdict
from credmech.report.builders import interval_curves
from credmech.studies.brand.chain.results import BrandResults
from credmech.studies.brand.chain.sections.common import STRENGTH, prose
from credmech.studies.brand.chain.stages import features, steering
from credmech.studies.brand.chain.stages.steering_effects import before_and_after, shift

PROSE = prose(__name__, RANKED=features.RANKED)
_WHERE = {"r_chosen": "chosen on", "r": "other articles", "r_new": "other outlets"}
_RULES = {pole: f"the paper's rule, {pole}" for pole in features.POLES} | {"removal": "removal"}
_STEERED_TIER = {steering.FEATURE: "high", steering.POSITIVE: "low"}


def sae_table(results: BrandResults) -> pd.DataFrame:
    """Each seed's SAE on the reported articles."""
    names = {"seed": "Seed", "fvu": "FVU", "unused": "Latents unused", "r2": "R²"}
    names |= {f"{pole}_cosine": f"{pole.capitalize()} feature's cosine" for pole in features.POLES}
    return results.rows["sae"][list(names)].rename(columns=names)


def pole_table(results: BrandResults) -> pd.DataFrame:
    """Each seed's two features, on the pages that chose them and on others."""
    names = {"seed": "Seed", "pole": "Pole", "feature": "Feature"}
    names |= {column: f"r, {where}" for column, where in _WHERE.items()}
    names |= {"p": "p", "leader": "Most active on"}
    return _poles(results)[list(names)].rename(columns=names)


def stability_figure(results: BrandResults) -> go.Figure:
    """Each seed's correlations, on the pages that chose the features and on others."""
    table = _poles(results).rename(columns=_WHERE).sort_values(["pole", "seed"])
    table["name"] = table["pole"] + ", seed " + table["seed"].astype(str)
    long = table.melt("name", list(_WHERE.values()), "pages", "r")
    return plots.dots(long, "name", "r", "pages", x_title="Correlation with the name's effect")


def signed_shifts(results: BrandResults) -> dict[tuple[str, float], stats.Interval]:
    """The negative feature in high-tier pages and the positive in low-tier ones, by strength."""
    rows, shifts = results.rows["signed"], {}
    for name, tier in _STEERED_TIER.items():
        for strength in results.settings["chain"]["strengths"]:
            pages = before_and_after(rows[rows["tier"] == tier], name, strength)
            shifts[f"{name} into the {tier} tier", strength] = shift(pages)
    return shifts


def signed_table(results: BrandResults) -> pd.DataFrame:
    """`signed_shifts`, with a row for each strength."""
    shifts = pd.Series(signed_shifts(results)).unstack(0)
    return shifts.reset_index(names="strength").rename(columns=str.capitalize)


def signed_figure(results: BrandResults) -> go.Figure:
    """`signed_shifts` as curves."""
    return interval_curves(signed_shifts(results), STRENGTH, "Change in credibility (log-odds)")


def cause_table(results: BrandResults) -> pd.DataFrame:
    """What removing each feature does to the tier gap on the reported articles."""
    rows, rules = results.rows["causes"], results.notes["cause_rules"]
    table = []
    for rule, feature in zip(rules["rule"], rules["feature"], strict=True):
        pages = rows[rows["feature"] == feature]
        table.append((_RULES[rule], feature, pages["fires"].mean(), _gap(pages, "effect")))
    return pd.DataFrame(table, columns=["Chosen by", "Feature", "Fires on", "Change in the gap"])


def cause_blocks(results: BrandResults) -> Iterator[Block]:
    """The features that the paper's rule chooses, beside those that removal does."""
    if results.ran("sae"):
        yield Heading("Which features cause the gap?", 2)
        results.require("causes")
        gap = _gap(results.rows["causes"].query("feature == feature.iloc[0]"), "cred")
        yield from PROSE.blocks("causes", gap, cause_table(results))


def verdict(results: BrandResults) -> Verdict:
    """In how many seeds both features hold up on held-out outlets."""
    poles = _poles(results)
    finding = PROSE.verdict(
        "finding",
        results,
        holds=(poles["p"] < 0.05).groupby(poles["seed"]).all(),
        leader_matches=poles.groupby("seed")["leader_matches"].all(),
        largest_r=poles["r"].abs().fillna(0).groupby(poles["seed"]).max().mean(),
    )
    return results.floor.qualify(finding, [results.prior.gap] if results.ran("prior") else [])


def _poles(results: BrandResults) -> pd.DataFrame:
    results.require("sae")
    return features.pole_summary(results.rows["features"], results.choice.reported_articles)


def _gap(rows: pd.DataFrame, column: str) -> stats.Interval:
    is_high = rows["tier"] == "high"
    return stats.gap_interval(rows[column], is_high, groups=rows["outlet"], crossed=rows["article"])
