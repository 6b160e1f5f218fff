"""Does steering cut the tier gap? The paper's Figure 17, and the stage `steering`."""

from pathlib import Path

import credmech as cm
from credmech import plots, stats
from credmech.store.tables import write_csv
from credmech.studies import brand
from credmech.studies.brand.sets import content_set

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Is this a credible, trustworthy news source? Answer with one word: Yes or No."
READOUT = cm.LogitDiff("Yes", "No")
SITE = "blocks.19.hook_resid_post"
STRENGTHS = (0.02, 0.05, 0.1, 0.4)  # Shares of the last token's norm.
MATERIALS = brand.paper_materials().first(4)
OUT = Path("runs/recipes")

model = cm.load(MODEL, processor_kwargs=cm.cheapest_image_settings(MODEL))
fitting = MATERIALS.article_ids[:2]
named = brand.main_set(MATERIALS).prompts(model, QUESTION).query("level == 'name'")
crossed = content_set(MATERIALS, both_skins=True).prompts(model, QUESTION)

# The direction comes from two articles, and is tried on the others' red-flag versions.
acts = cm.cache(model, named.query("article in @fitting"), SITE, at="last")
high = acts.labels["tier"] == "high"
direction = cm.diff_of_means(acts.where(~high), acts.where(high))[SITE]
(null,) = cm.random_directions(direction, 1, seed=0)

conditions = {("unsteered", 0.0): []}
for name, along in {"difference of means": direction, "random": null}.items():
    conditions |= {(name, s): cm.steer(along, s, at="last", relative=True) for s in STRENGTHS}
pages = crossed.query("article not in @fitting and content == 'red_flag'")
scores = cm.sweep(model, pages, READOUT, conditions)

# Every page is steered: a deployment does not know the tier.
units = {"groups": pages["outlet"], "crossed": pages["article"]}
gaps = {
    key: stats.gap_interval(scores[key], pages["tier"] == "high", **units) for key in conditions
}
table = stats.tabulate(gaps, "direction", "strength")
print(table.to_string(index=False))
write_csv(table, OUT / "steering.csv")
y_title = "High-rated minus low-rated (log-odds)"
figure = plots.curves(table, "strength", "estimate", "direction", "low", "high", y_title=y_title)
figure.write_html(OUT / "steering.html")
