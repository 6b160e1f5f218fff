"""Does the outlet's name alone move the answer? The paper's Table 1, and the stage `prior`."""

from pathlib import Path

import credmech as cm
from credmech import plots, stats
from credmech.store.tables import write_csv
from credmech.studies import brand

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Is this a credible, trustworthy news source? Answer with one word: Yes or No."
READOUT = cm.LogitDiff("Yes", "No")
MATERIALS = brand.paper_materials().first(3)
OUT = Path("runs/recipes")

model = cm.load(MODEL, processor_kwargs=cm.cheapest_image_settings(MODEL))
pages = brand.main_set(MATERIALS).prompts(model, QUESTION).query("level == 'name'")

rows = cm.measure(model, pages, READOUT)

# A claim about tiers has only a few outlets behind it, however many pages there are.
high = rows["tier"] == "high"
gap = stats.gap_interval(rows["score"], high, groups=rows["outlet"], crossed=rows["article"])
print(f"High minus low tier: {gap:+.2f}. The answers hold {rows['mass'].mean():.0%}.")

priors = {
    (outlet, f"{tier} tier"): stats.t_interval(group["score"], groups=group["article"])
    for (outlet, tier), group in rows.groupby(["outlet", "tier"], sort=False)
}
write_csv(stats.tabulate(priors, "outlet", "tier"), OUT / "prior.csv")
plots.intervals(priors, "Credibility (log-odds)", reference=None).write_html(OUT / "prior.html")
