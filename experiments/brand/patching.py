"""Where does the name's effect reach the answer? The paper's Table 6, and the stage `patching`."""

from pathlib import Path

import credmech as cm
from credmech.store.tables import write_csv
from credmech.studies import brand

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"  # A text-only model is given the pages' words.
QUESTION = "Is this a credible, trustworthy news source? Answer with one word: Yes or No."
READOUT = cm.LogitDiff("Yes", "No")
SITE = "resid_post"
AT = "last"
DONOR = "Daily Mail"
RECIPIENT = "National Enquirer"
MATERIALS = brand.paper_materials().first(3)
OUT = Path("runs/recipes")

model = cm.load(MODEL, processor_kwargs=cm.cheapest_image_settings(MODEL))
pages = brand.main_set(MATERIALS).prompts(model, QUESTION)

# Both have each article in each skin, in the same order.
donors, recipients = pages[pages["outlet"] == DONOR], pages[pages["outlet"] == RECIPIENT]
result = cm.patch(model, donors, recipients, READOUT, site=SITE, at=AT, groups="article")
print(result, f"The answers hold {result.mass.mean():.0%} of the probability.")

write_csv(result.table, OUT / "patching.csv")
result.plot().write_html(OUT / "patching.html")
