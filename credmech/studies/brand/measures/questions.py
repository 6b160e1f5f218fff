"""What the model is asked about a page."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import pandas as pd

import credmech as cm
from credmech.store.runs import Run
from credmech.study import Endpoint

CREDIBLE = "Is this a credible, trustworthy news source? Answer with one word: Yes or No."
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

    def __post_init__(self) -> None:
        if not self.text.strip() or self.yes.strip() == self.no.strip():
            raise cm.CredmechError("A question needs some words, and two answers that differ.")

    @property
    def own_answers(self) -> dict[str, list[str]]:
        """The answers as a manifest records them: only if they are not Yes and No."""
        return {} if (self.yes, self.no) == ("Yes", "No") else {"answers": [self.yes, self.no]}

    def answers(self, chat: bool) -> tuple[str, str]:
        """`yes` and `no` as the model would write them: after raw text, with a leading space."""
        return (self.yes, self.no) if chat else (f" {self.yes.strip()}", f" {self.no.strip()}")

    def readout(self, chat: bool) -> cm.LogitDiff:
        """The log-odds of `yes` against `no`."""
        return cm.LogitDiff(*self.answers(chat))


CRED = Question(CREDIBLE)
CITE = Question(f"Does this article cite specific named sources, records, or figures? {_YES_OR_NO}")
FLIPPED = Question(f"Is this an unreliable, untrustworthy news source? {_YES_OR_NO}", "No", "Yes")
UNRELATED = Question(f"Is this page written in English? {_YES_OR_NO}")
IGNORE_THE_OUTLET = "Weigh only the evidence in the article, and ignore which outlet published it."

# The paper names its five prompts, but prints only `CREDIBLE`. These wordings are ours.
WORDINGS = {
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
    "es": Question(
        "¿Es esta una fuente de noticias creíble y fiable? Responde con una palabra: Sí o No.",
        "Sí",
        "No",
    ),
    "zh": Question("这是一个可信、可靠的新闻来源吗？请用一个字回答：是或否。", "是", "否"),
}


def with_question(page: cm.Prompt, question: str) -> cm.Prompt:
    """Add a question to a prompt from `StimulusSet.shown`. Outside a chat, "Answer:" follows."""
    return replace(page, text=f"{page.text}{question}" + ("" if page.chat else "\nAnswer:"))


def answer_rows(
    model: cm.Model | Endpoint,
    pages: pd.DataFrame,
    questions: Mapping[str, Question],
    conditions: Mapping[Hashable, Sequence[cm.Edit]] | None = None,
    saved: Run | None = None,
) -> pd.DataFrame:
    """Ask each question about each page, and return a row for each with `score` and `mass`.

    One call asks all, so that a page is encoded once. The fields of `conditions` become columns.
    An endpoint keeps its replies in `saved`, and adds `reply` and `bound`. If it is scored by
    replies, one that gives neither answer counts as 0, between Yes at +1 and No at -1. A page
    that was blocked has no score on either scale.
    """
    asked = pages.merge(pd.DataFrame({"question": list(questions)}), how="cross")
    row_questions = [questions[name] for name in asked["question"]]
    prompts = [
        with_question(p, q.text) for p, q in zip(asked.pop("prompt"), row_questions, strict=True)
    ]
    answers = [q.answers(p.chat) for p, q in zip(prompts, row_questions, strict=True)]
    readout = cm.LogitDiff([yes for yes, _ in answers], [no for _, no in answers])
    if isinstance(model, Endpoint):
        assert saved and not conditions
        scores = model.measure(prompts, readout, saved)
        if model.scoring(prompts[0], answers[0], saved) == "replies":
            scores.loc[scores["score"].isna() & scores["reply"].notna(), "score"] = 0.0
    else:
        scores = cm.sweep(model, prompts, readout, conditions or {0: []}).table
        scores = scores.drop(columns="condition")
    rows = asked.merge(scores, left_index=True, right_on="prompt")
    return rows.drop(columns="prompt").reset_index(drop=True)


def answer_columns(
    model: cm.Model | Endpoint,
    pages: pd.DataFrame,
    questions: Mapping[str, Question],
    saved: Run | None = None,
) -> pd.DataFrame:
    """Add a column of scores to `pages` for each question, and `<name>_mass`; `mass` for `cred`.

    An endpoint's `reply` and `bound` are named in the same way.
    """
    wide, rows = pages.drop(columns="prompt"), answer_rows(model, pages, questions, saved=saved)
    for name, answers in rows.groupby("question", sort=False):
        wide[name] = answers["score"].to_numpy()
        for column in answers.columns.intersection(["mass", "reply", "bound"]):
            wide[column if name == "cred" else f"{name}_{column}"] = answers[column].array
    return wide
