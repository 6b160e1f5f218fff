"""In which layers can credibility be read? The paper's Figure 9, and the stage `probes`."""

from pathlib import Path

import credmech as cm
from credmech.store.tables import write_csv
from credmech.studies import brand

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Is this a credible, trustworthy news source? Answer with one word: Yes or No."
READOUT = cm.LogitDiff("Yes", "No")
SITE = "resid_post"
MATERIALS = brand.paper_materials().first(3)
OUT = Path("runs/recipes")

model = cm.load(MODEL, processor_kwargs=cm.cheapest_image_settings(MODEL))
pages = brand.main_set(MATERIALS).prompts(model, QUESTION).query("level == 'name'")

with model.remember():  # Each picture is encoded once for both calls.
    rows = cm.measure(model, pages, READOUT)
    acts = cm.cache(model, pages, SITE, at="last")

# The target is what the masthead adds, so that knowing the article or the skin earns nothing.
added = rows["score"] - rows.groupby(["article", "skin"])["score"].transform("mean")
ridge = cm.ridge_probe(acts, added, groups="outlet")
tiers = cm.classifier_probe(acts, "tier", groups="outlet", folds="article")

table = ridge.table.merge(tiers.table, on=["site", "layer"])
print(table[["layer", "r2", "accuracy", "control_accuracy"]].to_string(index=False))
write_csv(table, OUT / "probes.csv")
ridge.plot().write_html(OUT / "probes.html")
tiers.plot().write_html(OUT / "probes-tier.html")
