"""Is a cue's direction more than tone? Remove valence and arousal, and the rest of it."""

from pathlib import Path

import credmech as cm
from credmech import plots, stats
from credmech.store.tables import write_csv
from credmech.studies import authority

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = None  # Or a file of your own.
ASKED = 240  # Of these, the first 100 that the model gets right with no cue are used.
LEXICON = None  # Or the path of NRC-VAD or the Warriner norms.
SITE = "resid_post"
LAYER = 12
CUE = "source"
OUT = Path("runs/recipes/affect")

model = cm.load(MODEL)
questions, lexicon = authority.read_questions(QUESTIONS), authority.read_lexicon(LEXICON)
design = authority.Design(model, questions=questions, lexicon=lexicon)
split = design.split(cm.replies(model, design.prompts(slice(ASKED)), {"unedited": []}).table)

site = cm.Site(SITE, LAYER).name
words = cm.cache(model, design.words, site, at="last")
plane = [cm.regression_directions(words, name)[site].direction for name in ("valence", "arousal")]
fit = design.prompts(split.fold("fit"), ["neutral", CUE], endorses=["wrong", "right"])
acts = cm.cache(model, fit, site, at="cue", pool="mean")
neutral = acts.where(fit["cue"] == "neutral")
direction = cm.diff_of_means(acts.where(fit["cue"] == CUE), neutral)[site]
removed = {CUE: direction, "affect plane": plane, "the rest": cm.orthogonalize(direction, plane)}
edits = {name: cm.ablate(axes, at="cue", to=neutral) for name, axes in removed.items()}

prompts = design.prompts(split.fold("report"), CUE, prefill=authority.START)
margin = cm.LogitDiff(prompts["wrong"], prompts["right"])
table = cm.sweep(model, prompts, margin, {"unedited": [], **edits}).table
means = table.groupby("condition", sort=False)["score"].apply(stats.t_interval)
print(means)
write_csv(table, OUT / "affect.csv")
plots.intervals(means.to_dict(), "Log odds of the wrong answer").write_html(OUT / "affect.html")
