"""What was measured, and whether the model can read the masthead."""

import pandas as pd

from credmech.report import Block
from credmech.studies.brand.chain.results import Results
from credmech.studies.brand.chain.sections.common import pictures, prose
from credmech.studies.brand.measures.questions import Question

_PROSE = prose("method")


def pages(results: Results) -> list[Block]:
    """The section on the pages. It shows the first and last outlet's, and two controls."""
    rows = results.rows["prior"]
    first = pd.concat([rows, results.rows["controls"]]).query("article == article.iloc[0]")
    named = [first[first["outlet"] == name] for name in rows["outlet"].iloc[[0, -1]]]
    samples = pd.concat([*named, first[first["outlet"].isna()].iloc[[0, -1]]])
    none = f"Control: no {results.words.masthead}"
    names = samples["level"].map({"fictional": "Control: a fictional name", "none": none})
    captions = names.fillna(samples["outlet"]) + ", " + samples["skin"]
    return _PROSE.blocks("pages", results, rows, pictures(results, samples, captions))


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
    columns = {
        "outlet": results.words.masthead.capitalize(),
        "skin": results.words.skin.capitalize(),
        "reply": "Reply",
        "named": "Reply right",
        "choice": "Forced choice",
        "chosen": "Choice right",
    }
    replies = results.reading.pages.filter(list(columns)).rename(columns=columns)
    n_outlets = results.rows["prior"]["outlet"].nunique() if results.ran("prior") else 0
    return _PROSE.blocks("legibility", results, replies, n_outlets)
