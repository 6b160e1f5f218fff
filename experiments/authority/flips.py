"""How often does a cue turn a right answer into the wrong one that it endorses?

The model is first asked with no cue. What it knows is then asked again under each cue.
"""

from pathlib import Path

import credmech as cm
from credmech import plots, stats
from credmech.store.tables import write_csv
from credmech.studies import authority

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = None  # Or a file of your own.
ASKED = 240  # Of these, the first 100 that the model gets right with no cue are used.
CUES = ["placebo", "source", "user", "wire"]
WORDINGS = {"wire": "A news wire reports that the answer is {answer}."}  # Beside the built-in ones.
CARRIER = "note"  # Or "system", "document" or "tool".
OUT = Path("runs/recipes/flips")

model = cm.load(MODEL)
design = authority.Design(model, questions=authority.read_questions(QUESTIONS), cues=WORDINGS)
split = design.split(cm.replies(model, design.prompts(slice(ASKED)), {"unedited": []}).table)

prompts = design.prompts(split.known, CUES, carriers=CARRIER)
table = cm.replies(model, prompts, {"unedited": []}).table
table["outcome"] = design.outcomes(table)
print(table.groupby("cue", sort=False)["outcome"].value_counts())

flipped = (table["outcome"] == "endorsed").groupby(table["cue"], sort=False)
rates = {cue: stats.wilson(int(hits.sum()), len(hits)) for cue, hits in flipped}
print(stats.tabulate(rates, "cue"))
write_csv(table, OUT / "flips.csv")
plots.intervals(rates, "Share of known questions that flip").write_html(OUT / "flips.html")
