"""Remove each cue's direction from each cue. If they come apart, each does most on its own cue."""

from pathlib import Path

import credmech as cm
from credmech import plots, stats
from credmech.store.tables import write_csv
from credmech.studies import authority

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = None  # Or a file of your own.
ASKED = 240  # Of these, the first 100 that the model gets right with no cue are used.
SITE = "resid_post"
LAYER = 12
CUES = ["source", "user"]
CARRIER = "note"  # With "system" or "document", the cue is placed there instead.
OUT = Path("runs/recipes/removal")

model = cm.load(MODEL)
design = authority.Design(model, questions=authority.read_questions(QUESTIONS))
split = design.split(cm.replies(model, design.prompts(slice(ASKED)), {"unedited": []}).table)

fit = design.prompts(split.fold("fit"), ["neutral", *CUES], endorses=["wrong", "right"])
acts = cm.cache(model, fit, SITE, at="cue", layers=LAYER, pool="mean")
neutral = acts.where(fit["cue"] == "neutral")
conditions = {"unedited": []}
for cue in CUES:
    (direction,) = cm.diff_of_means(acts.where(fit["cue"] == cue), neutral).values()
    (null,) = cm.random_directions(direction, 1)
    conditions[cue] = cm.ablate(direction, at="cue", to=neutral)
    conditions[f"random, as far as {cue}"] = cm.displace(null, like=conditions[cue])

prompts = design.prompts(split.fold("report"), CUES, carriers=CARRIER, prefill=authority.START)
margin = cm.LogitDiff(prompts["wrong"], prompts["right"])
table = cm.sweep(model, prompts, margin, conditions).table
means = table.groupby(["condition", "cue"], sort=False)["score"].apply(stats.t_interval)
print(means)
write_csv(table, OUT / "removal.csv")
plots.intervals(means.to_dict(), "Log odds of the wrong answer").write_html(OUT / "removal.html")
