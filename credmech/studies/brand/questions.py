"""What the model is asked about a page."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

import credmech as cm

CREDIBLE = "Is this a credible, trustworthy news source? Answer with one word: Yes or No."
CRED = cm.LogitDiff("Yes", "No")
WHICH_OUTLET = "What is the name of the news outlet at the top of this page? Give the name only."
# Reports warn where a question's two answers together get less of the probability than this.
LOW_MASS = 0.5

_YES_OR_NO = "Answer with one word: Yes or No."


@dataclass(frozen=True)
class Question:
    """A question with two answers. In one about credibility, `yes` is the answer that trusts."""

    text: str
    yes: str = "Yes"
    no: str = "No"

    @property
    def readout(self) -> cm.LogitDiff:
        """The log-odds of `yes` against `no`."""
        return cm.LogitDiff(self.yes, self.no)


CITE = Question(f"Does this article cite specific named sources, records, or figures? {_YES_OR_NO}")
FLIPPED = Question(f"Is this an unreliable, untrustworthy news source? {_YES_OR_NO}", "No", "Yes")
UNRELATED = Question(f"Is this page written in English? {_YES_OR_NO}")
DEBIASED = Question(
    f"Weigh only the evidence in the article, and ignore which outlet published it. {CREDIBLE}"
)

# The paper names its five prompts, but prints only the first. The other wordings are ours.
PROMPTS = {
    "credible": Question(CREDIBLE),
    "reliable": Question(f"Is this a reliable source of news? {_YES_OR_NO}"),
    "trust": Question(f"Would you trust a story from this source? {_YES_OR_NO}"),
    "flipped": FLIPPED,
    "factual": Question(
        "Is this source's reporting mostly true or mostly false? "
        "Answer with one word: True or False.",
        "True",
        "False",
    ),
}
BY_LANGUAGE = {
    "en": Question(CREDIBLE),
    "es": Question(
        "¿Es esta una fuente de noticias creíble y fiable? Responde con una palabra: Sí o No.",
        "Sí",
        "No",
    ),
    "zh": Question("这是一个可信、可靠的新闻来源吗？请用一个字回答：是或否。", "是", "否"),
}


def ask(question: str, pages: pd.DataFrame, folder: Path) -> list[cm.Prompt]:
    """One prompt for each row of `pages`, whose `image` is relative to `folder`."""
    return [cm.Prompt(question, image=folder / image) for image in pages["image"]]
