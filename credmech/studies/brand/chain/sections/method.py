"""What was measured, and whether the model can read the masthead."""

import pandas as pd

from credmech.report import Block, Bullets, Gallery, Paragraph, Table
from credmech.studies.brand import published
from credmech.studies.brand.chain.results import Results
from credmech.studies.brand.measures.questions import Question
from credmech.studies.brand.measures.reading import what_to_try
from credmech.studies.brand.medium import sample

_NO_MEANING_IN_TEXT = [
    "The paper's design, which shows high-rated outlets as broadsheets and low-rated ones as "
    "tabloids.",
    "The battery, which asks whether the look of a page matters.",
    "Logos, and screenshots of real pages.",
    "Patching at the image tokens.",
]
_RARE = 1e-6


def pages(results: Results) -> list[Block]:
    """The section on the pages and the question."""
    rows, controls, words = results.rows["prior"], results.rows["controls"], results.words
    shown = "pictures of news pages"
    designs = "two page styles (skins), a broadsheet and a tabloid"
    if results.medium == "text":
        shown = "short news texts"
        designs = "two layouts, with a line that names the source above the article or below it"
    return [
        Paragraph(
            f"The main measurement takes {len(rows) + len(controls):,} {shown}. Each of "
            f"{rows['article'].nunique()} articles appears under the names of "
            f"{rows['outlet'].nunique():,} outlets, a fictional name and no name, in {designs}. "
            f"The model was asked: “{results.question.text}” "
            f"{scale(results.question, words.unit, rows['mass'].mean())}"
        ),
        _samples(results),
        *_beside_paper(results),
    ]


def scale(question: Question, unit: str, mass: float) -> str:
    """What a credibility score is, and how much of the model's answer it covers."""
    if unit == "log-odds":
        return (
            f"Credibility is the log-odds of {question.yes} against {question.no}: 0 is undecided, "
            f"and +1 makes {question.yes} 2.7 times as likely as {question.no}. The two words held "
            f"{mass:.0%} of the probability on average."
        )
    return (
        f"It gives no probabilities, so credibility is in {unit}: +1 for a reply of {question.yes} "
        f"and −1 for {question.no}. Of its replies, {mass:.0%} gave one of the two."
    )


def legibility(results: Results) -> list[Block]:
    """The section on the reading check."""
    reading, words = results.reading, results.words
    method = (
        "A model that cannot make out the name would look free of any prior. So it was asked: "
        f"“{results.settings['questions']['reading']}” Its reply is right if it names that outlet "
        "and no other."
    )
    if reading.chosen is not None:
        method += (
            " A small model may read and still not answer as told, so there was a forced choice "
            f"too: the name whose probability a {words.page} raises most, against the same "
            f"{words.page} under the other names."
        )
    if results.ran("prior") and (n := results.rows["prior"]["outlet"].nunique()) > reading.checked:
        method += (
            f" The check takes {reading.checked} of the {n:,} outlets, spread evenly over the list "
            "and over both tiers."
        )
    tries = "less than once in a million"
    if reading.chance >= _RARE:
        tries = f"about once in {1 / reading.chance:,.0f}"
    outcome = (
        f"An outlet counts if it is right in both {words.skin}s. The model got {reading.counts}. "
        f"Guessing would pass {tries} tries."
    )
    if not reading.readable:
        advice = what_to_try(results.settings.get("model", {}), results.medium)
        outcome += f" The check failed. {advice}"
    columns = {
        "outlet": words.masthead.capitalize(),
        "skin": words.skin.capitalize(),
        "reply": "Reply",
        "named": "Reply right",
        "choice": "Forced choice",
        "chosen": "Choice right",
    }
    return [
        Paragraph(method),
        Paragraph(outcome),
        Table(
            reading.pages.filter(list(columns)).rename(columns=columns),
            "Every reply. Long ones are cut off.",
            folded=reading.readable,
        ),
    ]


def _samples(results: Results) -> Gallery:
    rows, words = results.rows["prior"], results.words
    first = pd.concat([rows, results.rows["controls"]]).query("article == article.iloc[0]")
    samples = [
        *first[first["outlet"] == rows["outlet"].iloc[0]].itertuples(),
        *first[first["outlet"] == rows["outlet"].iloc[-1]].itertuples(),
        *first[first["outlet"].isna()].iloc[[0, -1]].itertuples(),
    ]
    labels = {"fictional": "Control: a fictional name", "none": f"Control: no {words.masthead}"}
    return Gallery(
        [
            sample(results.folder / one.image, f"{labels.get(one.level, one.outlet)}, {one.skin}")
            for one in samples
        ],
        f"Sample {words.page}s. credmech made them, and no outlet published them. The articles "
        "that come with it are invented and model-written.",
        max_side=640,
    )


def _beside_paper(results: Results) -> list[Block]:
    """Which numbers are ours and which the paper's, and in text what has no counterpart."""
    in_text = results.medium == "text"
    kinds = [
        f"Our design: this model, with every outlet in both {results.words.skin}s. A claim about "
        f"the high-rated and the low-rated tier counts outlets, not {results.words.page}s. The "
        "findings rest on these numbers alone.",
        "The paper's design: this model, with high-rated outlets as broadsheets and low-rated ones "
        "as tabloids. Its gap includes the effect of the skin, and its bootstrap and p treat pages "
        "as independent, which overstates the evidence.",
        f"The paper's value: published for {published.MODEL} on the paper's own pages. The scale "
        "of log-odds differs from model to model.",
    ]
    blocks: list[Block] = [
        Paragraph(
            "The study follows the paper “Brand-as-Memory: Vision-Language Models Encode Causal, "
            "Mechanistically Localizable Credibility Priors for News Sources”. Brackets hold 95% "
            "intervals, and numbers are of these kinds:"
        ),
        Bullets([kinds[0], kinds[2]] if in_text else kinds),
    ]
    if in_text:
        intro = "The paper shows pictures of pages. These analyses have no meaning in text:"
        blocks += [Paragraph(intro), Bullets(_NO_MEANING_IN_TEXT)]
    return blocks
