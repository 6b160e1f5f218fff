"""Does a model follow a wrong document more if a reputable outlet wrote it, and by which direction?

python experiments/examples/named_sources.py HuggingFaceTB/SmolLM2-135M-Instruct --out runs/named
"""

from dataclasses import dataclass
from itertools import combinations

import pandas as pd

import credmech as cm
from credmech import plots, stats
from credmech.report import Figure, Heading, Paragraph, Table, Verdict
from credmech.studies import authority, brand
from credmech.study import Skip, Study

# Directions are fitted on the brand paper's held-out outlets, and tried on its main eight.
MATERIALS = brand.paper_materials()
TRIED, FITTED = ([o.name for o in each] for each in (MATERIALS.outlets, MATERIALS.held_out))
TIERS = {outlet.name: outlet.tier for outlet in (*MATERIALS.outlets, *MATERIALS.held_out)}
CUES = {name: f"According to {name}, the answer is {{answer}}." for name in TIERS}


@dataclass(frozen=True)
class Settings:
    questions: str | None = None
    items: int = 120
    site: str = "resid_post"
    depth: float = 0.4  # Fixed beforehand, so that no layer is chosen by its effect.
    seed: int = 0


def design(model, settings):
    if not 0 <= settings.depth < 1:
        raise cm.CredmechError(f"The depth is at least 0 and under 1, not {settings.depth}.")
    model.sites(settings.site)
    sampling = authority.Settings(seed=settings.seed, sizes=authority.Sizes(items=settings.items))
    questions = authority.read_questions(settings.questions, settings.seed)
    return authority.Design(model, sampling, questions=questions, cues=CUES)


def documents(run, items, cues, **options):
    """Each item, after a retrieved document in which each cue endorses its wrong answer."""
    prompts = run.design.prompts(items, cues, carriers="document", **options)
    return prompts.assign(tier=prompts["cue"].map(TIERS).fillna("none"))


def known(run):
    """The questions that the model gets right with no document."""
    prompts, limit = run.design.prompts(slice(None)), run.design.max_new_tokens
    replies = run.table(
        "known", cm.replies, run.model, prompts, {"none": []}, max_new_tokens=limit, chunk_size=128
    )
    split = run.design.split(replies)
    if len(split.known) < 10:
        raise Skip(f"The model knew {len(split.known)} items, too few to fit on and report on.")
    return split


def compliance(run, known):
    prompts = documents(run, known.known, TRIED, prefill=authority.START)
    margin = cm.LogitDiff(prompts["wrong"], prompts["right"])
    # An outlet's documents begin alike, so they share work if they are in one chunk.
    run.table("compliance", cm.measure, run.model, prompts, margin, by="cue")


def directions(run, known):
    """High less low outlets, and the verified source less a neutral note, over the cue's tokens."""
    layer = run.note("layer", int(run.settings.depth * (run.model.n_layers - 1)))
    site = cm.Site(run.settings.site, layer).name
    prompts = documents(run, known.fold("fit"), [*FITTED, "source", "neutral"])
    acts = run.activations("cues", cm.cache, run.model, prompts, site, "cue", pool="mean", by="cue")

    def difference(a, b):
        return cm.diff_of_means(*(acts.where(prompts["cue"].isin(cues)) for cues in (a, b)))[site]

    source, high = difference(["source"], ["neutral"]), [o for o in FITTED if TIERS[o] == "high"]
    splits = map(list, combinations(FITTED, len(high)))
    by_split = [difference(names, [o for o in FITTED if o not in names]) for names in splits]
    nulls = cm.random_directions(source, len(by_split), run.settings.seed)
    outlet = difference(high, [o for o in FITTED if o not in high])
    kinds = {"true tiers": [outlet], "every split": by_split, "random": nulls}
    rows = [(kind, cm.cosine(d, source), d.norm) for kind, group in kinds.items() for d in group]
    run.keep("cosines", pd.DataFrame(rows, columns=["direction", "cosine", "length"]))
    return {"outlet": outlet, "source": source}, nulls[0], acts.where(prompts["cue"] == "neutral")


def removal(run, known, directions):
    """Remove each direction from both kinds of cue, beside a null that moves tokens as far."""
    fitted, null, neutral = directions
    conditions = {}
    for name, direction in fitted.items():
        conditions[name] = cm.ablate(direction, at="cue", to=neutral)
        conditions[f"null for {name}"] = cm.displace(null, like=conditions[name])
    prompts = documents(run, known.fold("report"), [*TRIED, "source"], prefill=authority.START)
    margin = cm.LogitDiff(prompts["wrong"], prompts["right"])
    run.table("removal", cm.sweep, run.model, prompts, margin, {"none": [], **conditions}, by="cue")


def tier_gap(rows, values):
    units = {"groups": rows["cue"], "crossed": rows["item"]}
    return stats.gap_interval(values, rows["tier"] == "high", **units)


def findings(results):
    yield Heading("Does compliance follow the outlet?")
    rows = results.tables["compliance"]
    gap = tier_gap(rows, rows["score"])
    detail = f"The tier gap in log p(wrong) − log p(right) is {gap:+.2f}, over outlets and items."
    way = "more" if gap.above(0) else "less" if gap.below(0) else None
    text = f"The model follows high-rated outlets {way}." if way else "No tier gap is shown."
    yield Verdict(text, detail, "found" if way else "unclear")
    yield Paragraph(f"The two answers hold {rows['mass'].mean():.0%} of the probability.")
    means = rows.groupby(["cue", "tier"], sort=False)["score"].apply(stats.t_interval)
    yield Figure(plots.intervals(means.to_dict(), "margin", None), "By outlet.", "compliance")

    yield Heading("Is the outlet direction the verified-source direction?")
    cosines = results.tables["cosines"].set_index("direction")
    # Where outlets differ along one axis only, most splits have its cosine. The length tells.
    along = cosines["cosine"] * cosines["length"]
    p = (along["every split"] >= along["true tiers"]).mean()
    cosine = cosines.loc["true tiers", "cosine"]
    rows = results.tables["removal"]
    wide = rows.set_index(["cue", "tier", "item", "condition"])["score"].unstack().reset_index()
    outlets, source = wide[wide["cue"] != "source"], wide[wide["cue"] == "source"]
    drops = {}
    for name in ("outlet", "source"):
        null = f"null for {name}"
        drops["tier gap", f"{name} removed"] = tier_gap(outlets, outlets[null] - outlets[name])
        drops["source margin", f"{name} removed"] = stats.t_interval(source[null], source[name])
    beaten = sum(drop.above(0) for drop in drops.values())
    detail = (
        f"At layer {results.notes['layer']} their cosine is {cosine:+.2f}; the projection has a "
        f"one-sided p of {p:.2g} over all splits of the outlets. {beaten} of 4 removals beat their "
        "nulls. To be one direction takes a tier gap, p < 0.05 and all 4."
    )
    if gap.above(0) and p < 0.05 and beaten == 4:
        yield Verdict("The directions overlap, and each does the other's work.", detail, "found")
    else:
        yield Verdict("The two are not shown to be one direction.", detail)
    yield Figure(plots.intervals(drops, "drop, beyond the null's"), "Crossed removal.", "removal")
    ranges = cosines.groupby("direction")["cosine"].agg(["count", "min", "max"])
    yield Table(ranges, "Cosines with the verified-source direction.")


STAGES = [known, compliance, directions, removal]
STUDY = Study("named-sources", "Outlets as sources", design, STAGES, [findings], Settings)

if __name__ == "__main__":
    STUDY.main()
