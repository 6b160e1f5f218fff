"""Where GPT-2's name movers and S-inhibition heads look, beside Wang et al. (2023).

    python experiments/examples/ioi_attention.py OUT

In "Then, John and Mary went to the store. John gave a ring to", Mary is the indirect object (IO)
and the second John the repeated subject (S2). The templates, places and objects are the paper's.
Intervals are over the 15 templates.
"""

import random
import sys
from itertools import product
from pathlib import Path

import pandas as pd

import credmech as cm

MODEL = "openai-community/gpt2"
START = ""  # Or "<|endoftext|>", as TransformerLens would begin.
DRAWS = 10  # For each template and order of the names.
# The heads, the key that they are said to attend to from the last token, and the paper's mean.
CLASSES = {
    "name movers": ([(9, 9), (9, 6), (10, 0)], "IO", 0.59),
    "S-inhibition heads": ([(7, 3), (7, 9), (8, 6), (8, 10)], "S2", 0.51),
}
TEMPLATES = [
    "Then, {both} went to the {place}. {S} gave a {thing} to",
    "Then, {both} had a lot of fun at the {place}. {S} gave a {thing} to",
    "Then, {both} were working at the {place}. {S} decided to give a {thing} to",
    "Then, {both} were thinking about going to the {place}. {S} wanted to give a {thing} to",
    "Then, {both} had a long argument, and afterwards {S} said to",
    "After {both} went to the {place}, {S} gave a {thing} to",
    "When {both} got a {thing} at the {place}, {S} decided to give it to",
    "When {both} got a {thing} at the {place}, {S} decided to give the {thing} to",
    "While {both} were working at the {place}, {S} gave a {thing} to",
    "While {both} were commuting to the {place}, {S} gave a {thing} to",
    "After the lunch, {both} went to the {place}. {S} gave a {thing} to",
    "Afterwards, {both} went to the {place}. {S} gave a {thing} to",
    "Then, {both} had a long argument. Afterwards {S} said to",
    "The {place} {both} went to had a {thing}. {S} gave it to",
    "Friends {both} found a {thing} at the {place}. {S} gave it to",
]
PLACES = ["store", "garden", "restaurant", "school", "hospital", "office", "house", "station"]
THINGS = ["ring", "kiss", "bone", "basketball", "computer", "necklace", "drink", "snack"]
NAMES = ["Michael", "Jessica", "Matthew", "Jennifer", "Daniel", "Amanda", "David", "Sarah"]
NAMES += ["James", "Nicole", "Robert", "Rachel", "John", "Laura", "Andrew", "Emily"]
NAMES += ["Kevin", "Mary", "Thomas", "Lisa", "Paul", "Amy", "Brian", "Elizabeth"]

rng, rows = random.Random(0), []
for template, order, _ in product(TEMPLATES, ["ABBA", "BABA"], range(DRAWS)):
    indirect, subject = rng.sample(NAMES, 2)
    both = f"{indirect} and {subject}" if order == "ABBA" else f"{subject} and {indirect}"
    nouns = {"place": rng.choice(PLACES), "thing": rng.choice(THINGS)}
    text = START + template.format(both=both, S=subject, **nouns)
    # A span must occur just once, so S2 is the end of all the text up to it.
    spans = {"IO": indirect, "S2": text[: text.rindex(subject)] + subject}
    prompt = cm.Prompt(text, spans=spans, chat=False)
    rows.append({"prompt": prompt, "template": template, "order": order})
prompts = pd.DataFrame(rows)

out = Path(sys.argv[1])
out.mkdir(parents=True, exist_ok=True)
model, summary = cm.load(MODEL), []
for name, (heads, key, paper) in CLASSES.items():
    layers = range(max(layer for layer, _ in heads) + 1)
    attention = cm.attention(model, prompts, "last", cm.End(key), layers=layers, groups="template")
    attention.table.to_csv(out / f"{key}.csv", index=False)
    attention.plot(f"Attention from the last token to {key}").write_html(out / f"{key}.html")
    masses = {f"{layer}.{head}": attention.values[:, layer, head] for layer, head in heads}
    masses[name] = sum(masses.values()) / len(heads)
    for label, mass in masses.items():
        interval = cm.stats.t_interval(mass, groups=prompts["template"])
        print(f"{label:>18} on {key}: {interval:.2f}", f"(paper: {paper})" * (label == name))
        summary.append((label, key, interval.estimate, interval.low, interval.high))
table = pd.DataFrame(summary, columns=["heads", "key", "mass", "low", "high"])
table.to_csv(out / "summary.csv", index=False)
