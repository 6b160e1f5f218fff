"""Which SAE features follow the masthead? The paper's Table 7, and the stage `sae`."""

from pathlib import Path

import pandas as pd

import credmech as cm
from credmech.store.tables import write_csv
from credmech.studies import brand
from credmech.studies.brand.chain.stages.features import OTHER_QUESTIONS

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Is this a credible, trustworthy news source? Answer with one word: Yes or No."
READOUT = cm.LogitDiff("Yes", "No")
SITE = "blocks.19.hook_resid_post"
TRAINING = {"k": 32, "expansion": 8, "steps": 300, "seed": 0}
MATERIALS = brand.paper_materials().first(3)
OUT = Path("runs/recipes")

model = cm.load(MODEL, processor_kwargs=cm.cheapest_image_settings(MODEL))
stimuli, held_out = brand.main_set(MATERIALS), MATERIALS.article_ids[-1:]
pages = stimuli.prompts(model, QUESTION).query("level == 'name'")

# With one question the SAE would have fewer rows than latents.
prompts = pd.concat(stimuli.prompts(model, text) for text in (QUESTION, *OTHER_QUESTIONS))
training = prompts.query("level == 'name' and article not in @held_out").sort_index(kind="stable")
with model.remember():
    rows = cm.measure(model, pages, READOUT)
    acts = cm.cache(model, pages, SITE, at="last")
    sae = cm.train_sae(cm.cache(model, training, SITE, at="last"), held_out=0, **TRAINING)

# Features are ranked on the first articles, and their fit is judged on the last.
added = rows["score"] - rows.groupby(["article", "skin"])["score"].transform("mean")
ranking = cm.rank_features(sae, acts, added, "article", top=20, held_out=held_out)
print(f"R² of the top features on the held-out article: {ranking.r2_held_out:.2f}")

write_csv(ranking.table, OUT / "features.csv")
ranking.plot().write_html(OUT / "features.html")
