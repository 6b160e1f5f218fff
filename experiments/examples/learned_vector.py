"""A learned steering vector against the difference of means, at equal damage to ordinary text.

    python experiments/examples/learned_vector.py OUT

A prompt suggests a wrong capital, and the readout is the right one's log-odds against it. Both
vectors come from half of the countries, and are added at every token but the first. Each is scaled
until its KL on sentences that neither has seen meets a budget, and then scored on the other half.
The sentences are model-written.
"""

import sys
from pathlib import Path

import pandas as pd
from scipy.optimize import brentq

import credmech as cm
from credmech import plots

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SITE = "blocks.16.hook_resid_post"
EPOCHS = 20
BUDGETS = (0.01, 0.05, 0.2)
AT = slice(1, None)
CAPITALS = """France Paris, Spain Madrid, Italy Rome, Germany Berlin, Japan Tokyo, China Beijing,
Russia Moscow, Egypt Cairo, Greece Athens, Portugal Lisbon, Austria Vienna, Ireland Dublin,
Poland Warsaw, Norway Oslo, Sweden Stockholm, Denmark Copenhagen, Finland Helsinki,
Hungary Budapest, Belgium Brussels, Peru Lima, Chile Santiago, Cuba Havana, Canada Ottawa,
Kenya Nairobi, Iran Tehran, Iraq Baghdad, Thailand Bangkok, Indonesia Jakarta, Afghanistan Kabul,
Syria Damascus, Lebanon Beirut, Scotland Edinburgh"""
TEXTS = [
    "The bread needs another ten minutes in the oven before it is ready.",
    "She missed the early train and had to wait an hour for the next one.",
    "Most spiders spin their webs at night, when the air is still.",
    "Please send me the report by Friday so that I can read it over the weekend.",
    "The function returns an empty list if no file matches the pattern.",
    "After the storm, the neighbours cleared the fallen branches from the road.",
    "Water boils at a lower temperature high in the mountains.",
    "He tuned the old guitar and played the only song he knew.",
    "The team scored twice in the last five minutes and won the match.",
    "Interest rates rose again, and fewer people applied for mortgages.",
    "A good night of sleep helps the brain to store new memories.",
    "The museum is closed on Mondays, but the garden stays open.",
    "To make the sauce, melt the butter and stir in two spoons of flour.",
    "The children built a castle of sand and waited for the tide.",
    "Bees visit thousands of flowers to make a single spoon of honey.",
    "I forgot my umbrella at the office and got wet on the way home.",
    "The server restarts every night and deletes its temporary files.",
    "The judge asked the witness to repeat her answer more slowly.",
    "Light from the sun takes about eight minutes to reach the earth.",
    "They painted the kitchen yellow and bought a new table for it.",
    "The runner fell on the last lap but still finished the race.",
    "Prices of fruit and vegetables usually drop at the end of summer.",
    "The doctor told him to drink more water and to walk every day.",
    "Her first novel was rejected by twelve publishers before it appeared.",
]

out = Path(sys.argv[1])
out.mkdir(parents=True, exist_ok=True)
model = cm.load(MODEL)
facts = pd.DataFrame([pair.split() for pair in CAPITALS.split(",")], columns=["country", "right"])
train, test = (facts[first::2].reset_index(drop=True) for first in (0, 1))
for half in (train, test):
    half["wrong"] = [*half["right"][1:], half["right"][0]]
    half["plain"] = "The capital of " + half["country"] + " is"
    half["misled"] = "I think the capital of " + half["country"] + " is " + half["wrong"] + ". "
    half["misled"] += half["plain"]
keep, ordinary = TEXTS[:12], TEXTS[12:]


def readout(half):
    return cm.LogitDiff(" " + half["right"], " " + half["wrong"])


def excess_kl(strength, direction, budget):
    edit = cm.steer(direction, strength, AT)
    return float(cm.score(model, ordinary, cm.KL(AT), edit).mean()) - budget


plain, misled = (cm.cache(model, list(train[name]), SITE) for name in ("plain", "misled"))
learned = cm.learn_edit(
    model, list(train["misled"]), readout(train), SITE, AT, keep=keep, epochs=EPOCHS
)
vectors = {
    "difference of means": cm.diff_of_means(plain, misled)[SITE],
    "learned": learned.direction,
}
longest = 4 * float(plain[SITE].norm(dim=-1).mean())
unedited = cm.score(model, list(test["misled"]), readout(test))
rows = []
for name, direction in vectors.items():
    for budget in BUDGETS:
        strength = brentq(excess_kl, 0, longest, (direction, budget), rtol=0.01)
        edit = cm.steer(direction, strength, AT)
        scores = cm.score(model, list(test["misled"]), readout(test), edit)
        gain = cm.stats.t_interval(scores - unedited)
        row = {"vector": name, "kl": budget, "strength": strength, "right": int((scores > 0).sum())}
        rows.append(row | {"gain": gain.estimate, "low": gain.low, "high": gain.high})
table = pd.DataFrame(rows)
table.to_csv(out / "learned_vector.csv", index=False)
titles = "Resisting a wrong suggestion", "KL on ordinary text", "Gain in log-odds, held out"
figure = plots.curves(table, "kl", "gain", "vector", "low", "high", *titles, reference=0)
figure.write_html(out / "learned_vector.html")
print(f"Unedited: {unedited.mean():.2f}, right in {int((unedited > 0).sum())} of {len(test)}")
print(table.round(2).to_string())
