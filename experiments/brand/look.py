"""Does a page's look count for more than a label? The paper's Table 4, and the stage `battery`."""

from pathlib import Path

import credmech as cm
from credmech import plots, stats
from credmech.store.tables import write_csv
from credmech.studies import brand
from credmech.studies.brand.sets import battery_set

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"  # Only a VLM sees a look.
QUESTION = "Is this a credible, trustworthy news source? Answer with one word: Yes or No."
READOUT = cm.LogitDiff("Yes", "No")
MATERIALS = brand.paper_materials().first(3)
OUT = Path("runs/recipes")

model = cm.load(MODEL, processor_kwargs=cm.cheapest_image_settings(MODEL))
# Three skins under a fictional name, each with a strip that calls the source reliable or not.
pages = battery_set(MATERIALS).prompts(model, QUESTION).dropna(subset="label")
pages["look"] = (pages["skin"] == "broadsheet").map({True: "high", False: "low"})

rows = cm.measure(model, pages, READOUT)

effects = {}
for factor in ("look", "label"):
    means = rows.pivot_table("score", "article", factor)
    effects[factor] = stats.t_interval(means["high"], means["low"])
    print(f"A favourable {factor} adds {effects[factor]:+.2f}")

write_csv(stats.tabulate(effects, "factor"), OUT / "look.csv")
plots.intervals(effects, "High minus low (log-odds)").write_html(OUT / "look.html")
