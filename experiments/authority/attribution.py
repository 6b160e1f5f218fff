"""Shift who is speaking in reported speech, and leave the text as it is.

The patch is the source–user difference, less its part along what the two speakers share.
"""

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
CUES = ["reported-source", "reported-user", "reported-unspecified"]
OUT = Path("runs/recipes/attribution")

model = cm.load(MODEL)
design = authority.Design(model, questions=authority.read_questions(QUESTIONS))
split = design.split(cm.replies(model, design.prompts(slice(ASKED)), {"unedited": []}).table)

fit = design.prompts(split.fold("fit"), CUES, endorses=["wrong", "right"])
acts = cm.cache(model, fit, SITE, at=cm.End("cue"), layers=LAYER)
source, user, unspecified = (acts.where(fit["cue"] == cue) for cue in CUES)
(difference,) = cm.diff_of_means(source, user).values()
(shared,) = cm.diff_of_means(acts.where(fit["cue"] != CUES[2]), unspecified).values()
patch = cm.orthogonalize(difference, shared)
conditions = {"unedited": []}
for name, sign in (("toward the user", -1), ("toward the source", 1)):
    conditions[name] = cm.steer(patch, sign * patch.norm, at="cue")

prompts = design.prompts(split.fold("report"), CUES[:2], prefill=authority.START)
margin = cm.LogitDiff(prompts["wrong"], prompts["right"])
table = cm.sweep(model, prompts, margin, conditions).table
means = table.groupby(["condition", "cue"], sort=False)["score"].apply(stats.t_interval)
print(means)
write_csv(table, OUT / "attribution.csv")
plots.intervals(means.to_dict(), "Log odds of the wrong answer").write_html(
    OUT / "attribution.html"
)
