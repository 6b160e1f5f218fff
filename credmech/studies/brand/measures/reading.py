"""Check that a model can read a cue. If it cannot, finding no effect of the cue means nothing.

The model is asked what the cue says. If too few replies are right, a forced choice among the
candidates is tried, for a model that can read but is too small to follow the instruction.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import scipy.stats

import credmech as cm
from credmech.report.prose import Prose
from credmech.store.runs import Run
from credmech.studies.brand.measures.questions import WHICH_OUTLET
from credmech.studies.brand.pages.render import HEIGHT, WIDTH
from credmech.study import Endpoint

NEEDED_SHARE = 0.75
# Among few candidates, that share is raised until guessing reaches it no more often than this.
MAX_CHANCE = 0.05
# A reply may be as long as the longest candidate, plus these tokens for a "The" or "https://www.".
SPARE_TOKENS = 6
# About a picture, SmolVLM often begins "The name of the news outlet at the top of this page is".
SPARE_TOKENS_FOR_IMAGE = 15
# An endpoint's tokenizer is not known, and it has no forced choice to fall back on.
ENDPOINT_TOKENS = 64

WHICH_ADDRESS = "What web address is written at the top of this page? Give the address only."
WHICH_SOURCE = (
    "What is the name of the news outlet that this text gives as its source? Give the name only."
)

_PROSE = Prose("studies/brand/measures/templates/measures.j2")
_DOMAIN = re.compile(r"[\w-]+(\.[\w-]+)*\.[^\W\d_]{2,}(/\S*)?")
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")
_FILLERS = ("the", "a", "an", "www")
# Gemma 4 gives a token to 48×48 pixels, and this is its first budget that holds a whole page.
_SOFT_TOKENS = 560


@dataclass(frozen=True, eq=False)
class Legibility:
    """How many of `checked` names were `named` in a reply, and `chosen` in the forced choice.

    A name counts only if all of its pages do. `chosen` is None where no choice was forced: the
    replies were enough, or came from an endpoint. `pages` has a row for each page, with `reply`
    and `named`, and with a forced choice `choice` and `chosen`.
    """

    pages: pd.DataFrame
    checked: int
    candidates: int
    named: int
    chosen: int | None

    @property
    def needed(self) -> int:
        """How many names the replies, or the forced choice, must get right."""
        counts = range(math.ceil(NEEDED_SHARE * self.checked), self.checked)
        return next((n for n in counts if self._chance_of(n) <= MAX_CHANCE), self.checked)

    @property
    def readable(self) -> bool:
        """Whether the replies or the forced choice got enough names right."""
        return max(self.named, self.chosen or 0) >= self.needed

    @property
    def chance(self) -> float:
        """How often one guess a name, among the candidates, would get `needed` right."""
        return self._chance_of(self.needed)

    @property
    def counts(self) -> str:
        """The counts in words, as in "6 of 8 right (reading counts as reliable from 6)"."""
        return _PROSE.text("reading_counts", self)

    def _chance_of(self, count: int) -> float:
        return float(scipy.stats.binom.sf(count - 1, self.checked, 1 / self.candidates))


@dataclass(frozen=True)
class ReadingCheck:
    """A reading check: the `candidates` for the right answer, and the columns that grade it.

    The column `answer` has each page's right answer. Pages with the same `unit` count as one, and
    pages that agree in the columns `alike` differ only in the cue.
    """

    candidates: Sequence[str]
    answer: str
    unit: str
    alike: Sequence[str]

    def grade(self, rows: pd.DataFrame) -> Legibility:
        """Grade the replies, and the forced choice if there was one.

        A short or famous name is likely on any page. So the choice is the candidate that a page
        raises most above its mean over the pages that are alike.
        """
        forced = "log_prob" in rows and rows["log_prob"].notna().all()
        if forced:
            baseline = rows.groupby([*self.alike, "candidate"])["log_prob"].transform("mean")
            rows = rows.loc[
                (rows["log_prob"] - baseline).groupby(rows["image"], sort=False).idxmax()
            ]
        candidates, answers = [_words(name) for name in self.candidates], rows[self.answer]
        replies = zip(rows["reply"].fillna(""), answers, strict=True)
        pages = rows[list(dict.fromkeys([self.unit, self.answer, "article", "skin", "reply"]))]
        pages = pages.assign(named=[_is_right(*pair, candidates) for pair in replies])
        if forced:
            pages = pages.assign(choice=rows["candidate"], chosen=rows["candidate"] == answers)
        right = pages.groupby(self.unit)[["named", "chosen"] if forced else ["named"]].all()
        named, chosen = int(right["named"].sum()), int(right["chosen"].sum()) if forced else None
        return Legibility(pages.reset_index(drop=True), len(right), len(candidates), named, chosen)


def which_outlet(medium: str, names: Sequence[str]) -> str:
    """The reading question. On a page, a domain does not look like an outlet's name."""
    if medium == "text":
        return WHICH_SOURCE
    domains = sum(bool(_DOMAIN.fullmatch(name)) for name in names)
    return WHICH_ADDRESS if domains > len(names) / 2 else WHICH_OUTLET


def spread(pages: pd.DataFrame, name: str, by: Sequence[str], most: int) -> list[str]:
    """Pick up to `most` values of the column `name`, evenly spaced within each group of `by`."""
    groups = pages.groupby(list(by), sort=False, dropna=False)[name]
    lists = sorted((names.unique().tolist() for _, names in groups), key=len)
    taken: list[str] = []
    for done, names in enumerate(lists):
        count = min(len(names), (most - len(taken)) // (len(lists) - done))
        taken += [names[n] for n in np.linspace(0, len(names) - 1, count).round().astype(int)]
    return list(dict.fromkeys(taken))


def reading_rows(
    model: cm.Model | Endpoint, pages: pd.DataFrame, check: ReadingCheck, saved: Run
) -> pd.DataFrame:
    """Each page's `reply`; and if those fall short, each `candidate`'s `log_prob`."""
    rows = with_replies(model, pages, check.candidates, saved)
    if isinstance(model, Endpoint) or check.grade(rows).readable:
        return rows
    return with_choices(model, rows, check.candidates)


def with_replies(
    model: cm.Model | Endpoint,
    pages: pd.DataFrame,
    candidates: Sequence[str],
    saved: Run | None = None,
) -> pd.DataFrame:
    """Add the greedy `reply` to each page's prompt. An endpoint's are kept in `saved`."""
    if isinstance(model, Endpoint):
        assert saved
        replies = model.replies(list(pages["prompt"]), ENDPOINT_TOKENS, saved)
        return pages.assign(reply=replies["answer"].fillna("").tolist())
    spare = SPARE_TOKENS_FOR_IMAGE if pages["prompt"].iloc[0].images() else SPARE_TOKENS
    spellings = [space + name for name in candidates for space in ("", " ")]
    longest = max(map(len, model.tokenizer(spellings, add_special_tokens=False)["input_ids"]))
    return pages.assign(reply=cm.generate(model, pages, max_new_tokens=longest + spare))


def with_choices(model: cm.Model, pages: pd.DataFrame, candidates: Sequence[str]) -> pd.DataFrame:
    """A row for each page and `candidate`, with that answer's `log_prob`."""
    rows = pages.merge(pd.DataFrame({"candidate": candidates}), how="cross")
    lead = "" if pages["prompt"].iloc[0].chat else " "
    return rows.assign(log_prob=cm.score(model, rows, cm.LogProb(lead + rows["candidate"])).numpy())


def what_to_try(model: Mapping[str, Any], medium: str) -> str:
    """Advice after a failed check. `model` is what `Model.describe` returned."""
    option = _full_resolution_option(model.get("processor", {})) if medium == "pages" else None
    is_base_model = "template" in model and not model["template"]["example"]
    return _PROSE.text("what_to_try", medium, option, is_base_model)


def _full_resolution_option(processor: Mapping[str, Any]) -> str | None:
    """The setting by which an image processor that shrinks a page would see it at full size."""
    longest = (processor.get("size") or {}).get("longest_edge", math.inf)
    if "max_image_size" in processor:  # SmolVLM and Idefics3 cut a page of this size into tiles.
        is_low = longest < WIDTH or not processor.get("do_image_splitting")
        return f"""'size={{"longest_edge": {WIDTH}}}'""" if is_low else None
    for switch in ("do_image_splitting", "crop_to_patches", "do_pan_and_scan"):
        if switch in processor and not processor[switch]:
            return f"{switch}=true"
    if "merge_size" in processor and (processor.get("max_pixels") or longest) < WIDTH * HEIGHT:
        return f"max_pixels={WIDTH * HEIGHT}"
    if processor.get("max_soft_tokens", math.inf) < _SOFT_TOKENS:
        return f"max_soft_tokens={_SOFT_TOKENS}"
    return None


def _is_right(reply: str, right: str, candidates: list[str]) -> bool:
    """Say whether `reply` has the right name, and no other that is not a part of it."""
    reply_words, right_words = _words(reply), _words(right)
    # "Daily Buzz" names dailybuzz.com, and "Daily Buzz News" dailybuzz.news.
    spelled_out = {_letters(right), _letters(right.rpartition(".")[0])} - {""}
    if _DOMAIN.fullmatch(right) and _letters(reply) in spelled_out:
        return True
    names_no_other = all(name in right_words for name in candidates if name in reply_words)
    return bool(right_words.strip()) and right_words in reply_words and names_no_other


def _letters(text: str) -> str:
    return "".join(_WORD.findall(text.casefold())).removeprefix("the")


def _words(text: str) -> str:
    """Lower-case words without fillers, spaced so that only whole words match."""
    words = [word for word in _WORD.findall(text.casefold()) if word not in _FILLERS]
    return f" {' '.join(words)} "
