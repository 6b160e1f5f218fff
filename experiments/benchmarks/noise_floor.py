"""Hold the noise floor of patching curves in bf16 against their distance from the fp32 curves.

Usage: python experiments/benchmarks/noise_floor.py [MODEL]
"""

import sys

import pandas as pd
from PIL import Image

import credmech as cm

MODEL = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
ASK = "Is this review positive? Answer Yes or No.\n"
THINGS = ["film", "book", "meal", "hotel", "play", "song", "show", "trip", "game", "room"]
NAMES = "When John and Mary went to the shops, {} gave the bag to"
CODE = "The code word is {}. " + "The council met on Monday to discuss the new bridge. " * 10

settings = cm.cheapest_image_settings(MODEL)
low, exact = (cm.load(MODEL, dtype=dtype, processor_kwargs=settings) for dtype in ("bf16", "fp32"))
chat = exact.has_chat_template
yes = cm.LogitDiff("Yes", "No") if chat else cm.LogitDiff(" Yes", " No")


def reviews(*texts: str) -> list[cm.Prompt]:
    return [cm.Prompt(ASK + text, chat=chat) for text in texts]


names = NAMES.format("John"), NAMES.format("Mary"), cm.LogitDiff(" Mary", " John")
codes = [CODE.format(word) + "The code word is" for word in ("red", "blue")]
towers = "The Eiffel Tower is in", "The Empire State Building is in"
presidents = [f"The president of the United States was {name}" for name in ("Barack", "George")]
obama = exact.tokenizer(" Obama", add_special_tokens=False)["input_ids"][0]
good = reviews("A wonderful film.", "I loved it.")
bad = reviews("A dreadful film.", "I hated it.")
many = [reviews(*(f"A {word} {thing}." for thing in THINGS)) for word in ("wonderful", "dreadful")]
cases = {
    "2 reviews": (good, bad, yes),
    "10 reviews": (*many, yes),
    "names": names,
    "names, MLPs at all tokens": (*names, "mlp_out", "all"),
    "a word 110 tokens back": (*codes, cm.LogitDiff(" red", " blue")),
    "an answer of 4 tokens": (*towers, cm.LogProb(" the city of Paris")),
    "a confident donor": (*presidents, cm.LogProb(" Obama")),
    "a probability": (*presidents, lambda logits: logits.softmax(-1)[:, obama]),
}
if exact.sees_images:
    pictures = [Image.new("RGB", (256, 256), color) for color in ("red", "blue")]
    asked = [cm.Prompt("Is this red? Answer Yes or No.", picture) for picture in pictures]
    cases = {"a colour": (*asked, yes)}

rows = []
for name, case in cases.items():
    rounded, truth = (cm.patch(model, *case) for model in (low, exact))
    off = (rounded.transfer - truth.transfer).abs()
    rows.append(
        {
            "curve": name,
            "largest error": float(off.max()),
            "largest floor": float(rounded.transfer_floor.max()),
            "layers covered": f"{int((off <= rounded.transfer_floor).sum())} of {len(off)}",
            "in effect": int(((rounded.effect - truth.effect).abs() <= rounded.noise_floor).sum()),
        }
    )
print(pd.DataFrame(rows).round(3).to_string(index=False))
