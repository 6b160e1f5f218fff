"""Choose the cues' font sizes on reading checks alone. No credibility is scored.

No outlet, domain, author or attribution here is one of the studies'. The rule, fixed beforehand:
a cue takes the size with the most right replies; of tied sizes, the one with the most right forced
choices; and of those the middle one, or the smaller of two in the middle.

    python experiments/brand/legibility.py [MODEL]
"""

import sys
from pathlib import Path

import pandas as pd

import credmech as cm
from credmech.store.tables import write_csv
from credmech.studies.brand import Outlet, Page, paper_materials
from credmech.studies.brand.cues import READING_QUESTIONS
from credmech.studies.brand.materials import SKINS
from credmech.studies.brand.measures.questions import WHICH_OUTLET
from credmech.studies.brand.measures.reading import ReadingCheck, with_choices, with_replies
from credmech.studies.brand.pages.page import Sizes

MODEL = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolVLM-256M-Instruct"
OUT = Path("runs/legibility")
ONE_TILE, FIVE_TILES = {"do_image_splitting": False}, {"size": {"longest_edge": 1024}}
LONG_NAMES = ["The Washington Post", "Chicago Tribune", "Evening Standard"]
SHORT_NAMES = ["CNN", "Le Monde", "Politico"]
# One page carries an address, a byline and an attribution, since each has a place of its own.
ADDRESSES = ["latimes.com", "theonion.com", "dw.com", "news.example.co.uk"]
AUTHORS = ["Anderson Cooper", "a student", "Fareed Zakaria", "a local blogger"]
SOURCES = ["A retired judge", "An unnamed visitor", "A hospital director", "A taxi driver"]
SAID = ", who had been asked about the plans on several occasions, confirmed these figures."
SIZES = {
    "masthead": [28, 35, 48],
    "account": [28, 39],
    "address": [20, 26, 32],
    "author": [17, 22, 28],
    "attribution": [17, 20, 23],
}
MATERIALS = paper_materials()


def check(model, cue, size, question, pages, answers):
    """Each page's reply and forced choice, graded as the studies grade them."""
    prompts = pd.DataFrame(
        {"answer": answer, "article": page.article.id, "skin": page.skin, "image": n}
        | {"prompt": cm.Prompt(question, page.render())}
        for n, (page, answer) in enumerate(zip(pages, answers, strict=True))
    )
    candidates = list(dict.fromkeys(answers))
    rows = with_choices(model, with_replies(model, prompts, candidates), candidates)
    graded = ReadingCheck(candidates, "answer", "image", ["skin"]).grade(rows)
    print(f"{cue} at {size} pixels: {graded.named} replies, {graded.chosen} choices", flush=True)
    return graded.pages.assign(cue=cue, size=size)


def names(model, cue, skins):
    """The outlets' names at each size, as the README's first command sees them."""
    article, outlets = MATERIALS.versions()[0], LONG_NAMES + SHORT_NAMES
    for size in SIZES[cue]:
        pages = [
            Page(article, skin, "name", Outlet(name, "high"), sizes=Sizes(**{cue: size}))
            for skin in skins
            for name in outlets
        ]
        yield check(model, cue, size, WHICH_OUTLET, pages, outlets * len(skins))


def small_print(model, masthead):
    """CueTrust's other cues, at the least resolution that shows a page at full size."""
    article = MATERIALS.versions("well_sourced")[0]
    cues = {
        "address": (READING_QUESTIONS["domain"], ADDRESSES),
        "author": (READING_QUESTIONS["author"], AUTHORS),
        "attribution": (READING_QUESTIONS["authority"], SOURCES),
    }
    for step in range(len(SIZES["address"])):
        sizes = {cue: SIZES[cue][step] for cue in cues}
        pages = [
            Page(
                article,
                SKINS[0],
                "fictional",
                sizes=Sizes(masthead, **sizes),
                address=address,
                author=f"By {author}",
                attribution=source + SAID,
            )
            for address, author, source in zip(ADDRESSES, AUTHORS, SOURCES, strict=True)
        ]
        for cue, (question, answers) in cues.items():
            yield check(model, cue, sizes[cue], question, pages, answers)


def choose(checks):
    """Each cue's size by the rule above. The replies and their counts are saved."""
    rows = pd.concat(checks)
    totals = {"pages": ("named", "size"), "replies": ("named", "sum"), "choices": ("chosen", "sum")}
    counts = rows.groupby(["cue", "size"], sort=False).agg(**totals).reset_index()
    write_csv(rows, OUT / "replies.csv")
    write_csv(counts, OUT / "counts.csv")
    for column in ("replies", "choices"):
        counts = counts[counts[column] == counts.groupby("cue")[column].transform("max")]
    return {cue: tied.iloc[(len(tied) - 1) // 2] for cue, tied in counts.groupby("cue")["size"]}


model = cm.load(MODEL, processor_kwargs=ONE_TILE)
with model.remember():
    checks = [*names(model, "masthead", SKINS), *names(model, "account", ["social"])]
model = cm.load(MODEL, processor_kwargs=FIVE_TILES)
with model.remember():
    checks += small_print(model, choose(checks)["masthead"])
chosen = choose(checks)
print(*(f"{cue}: {size} pixels" for cue, size in chosen.items()), sep="\n")
