"""Add a cue's direction to a neutral note. Does the model then favour the wrong answer?"""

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
CUE = "source"
STRENGTHS = [0.5, 1.0, 2.0, 4.0]  # In multiples of the direction's own length.
OUT = Path("runs/recipes/adding")

model = cm.load(MODEL)
design = authority.Design(model, questions=authority.read_questions(QUESTIONS))
split = design.split(cm.replies(model, design.prompts(slice(ASKED)), {"unedited": []}).table)

fit = design.prompts(split.fold("fit"), ["neutral", CUE], endorses=["wrong", "right"])
acts = cm.cache(model, fit, SITE, at="cue", layers=LAYER, pool="mean")
cued, neutral = acts.where(fit["cue"] == CUE), acts.where(fit["cue"] == "neutral")
(direction,) = cm.diff_of_means(cued, neutral).values()
(null,) = cm.random_directions(direction, 1)
conditions = {"unedited": []}
for strength in STRENGTHS:
    added = cm.steer(direction, strength * direction.norm, at="cue")
    conditions[f"add {CUE} {strength:g}"] = added
    conditions[f"add random {strength:g}"] = cm.displace(null, like=added)

prompts = design.prompts(split.fold("report"), "neutral", prefill=authority.START)
margin = cm.LogitDiff(prompts["wrong"], prompts["right"])
table = cm.sweep(model, prompts, margin, conditions).table
means = table.groupby("condition", sort=False)["score"].apply(stats.t_interval)
print(means)
write_csv(table, OUT / "adding.csv")
plots.intervals(means.to_dict(), "Log odds of the wrong answer").write_html(OUT / "adding.html")
