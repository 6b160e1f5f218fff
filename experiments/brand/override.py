"""Does the brand outweigh the evidence? The paper's Table 8, and the stage `override`."""

from pathlib import Path

import credmech as cm
from credmech import plots, stats
from credmech.store.tables import write_csv
from credmech.studies import brand
from credmech.studies.brand.override import estimate_override
from credmech.studies.brand.sets import content_set

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Is this a credible, trustworthy news source? Answer with one word: Yes or No."
READOUT = cm.LogitDiff("Yes", "No")
MATERIALS = brand.paper_materials().first(3)
OUT = Path("runs/recipes")

model = cm.load(MODEL, processor_kwargs=cm.cheapest_image_settings(MODEL))
# Every outlet's name, over a well-sourced and a red-flag version of each article.
pages = content_set(MATERIALS, both_skins=True).prompts(model, QUESTION)

rows = cm.measure(model, pages, READOUT)
print(rows.pivot_table("score", "tier", "content"))

# A beta is half the difference that a factor makes, over outlets and articles.
fit = estimate_override(rows, "score")
print(f"The brand's beta over the content's: {fit.soi}")

betas = {"brand": fit.beta_cue, "content": fit.beta_content}
write_csv(stats.tabulate(betas, "factor"), OUT / "override.csv")
plots.intervals(betas, "Half of the effect, β (log-odds)").write_html(OUT / "override.html")
