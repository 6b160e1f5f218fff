"""Whether a model reads a cue, without which finding no effect of that cue would mean nothing.

It is asked what the cue says. If too few replies are right, a forced choice serves a model that
reads, but is too small to obey.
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
from credmech.store.runs import Run
from credmech.studies.brand.measures.questions import WHICH_OUTLET
from credmech.studies.brand.pages.render import HEIGHT, WIDTH
from credmech.study import Endpoint

NEEDED_SHARE = 0.75
# Among few candidates, that share is raised until guessing reaches it no more often than this.
MOST_CHANCE = 0.05
# A reply has the tokens of the longest candidate, and these for a "The" or "https://www.".
SPARE_TOKENS = 6
# About a picture, SmolVLM often begins "The name of the news outlet at the top of this page is".
SPARE_TOKENS_A_PICTURE = 15
# An endpoint's tokenizer is not known, and it has no forced choice to fall back on.
ENDPOINT_TOKENS = 64

WHICH_ADDRESS = "What web address is written at the top of this page? Give the address only."
WHICH_SOURCE = (
    "What is the name of the news outlet that this text gives as its source? Give the name only."
)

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
        """How many one of the two checks must get right."""
        counts = range(math.ceil(NEEDED_SHARE * self.checked), self.checked)
        return next((n for n in counts if self._by_guessing(n) <= MOST_CHANCE), self.checked)

    @property
    def readable(self) -> bool:
        """Whether either check did."""
        return max(self.named, self.chosen or 0) >= self.needed

    @property
    def chance(self) -> float:
        """How often guessing among the candidates would get that many, with one guess a name."""
        return self._by_guessing(self.needed)

    @property
    def counts(self) -> str:
        """The outcome in a few words."""
        choice = "" if self.chosen is None else f", and {self.chosen} in a forced choice"
        return f"{self.named} of {self.checked} right{choice} ({self.needed} are needed)"

    def _by_guessing(self, count: int) -> float:
        return float(scipy.stats.binom.sf(count - 1, self.checked, 1 / self.candidates))


@dataclass(frozen=True)
class Check:
    """The `candidates` for the right answer, and the columns by which pages are graded.

    `answer` has each page's right one, and pages of one `unit` count together. Those that are
    `alike` differ only in the cue.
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
            usual = rows.groupby([*self.alike, "candidate"])["log_prob"].transform("mean")
            rows = rows.loc[(rows["log_prob"] - usual).groupby(rows["image"], sort=False).idxmax()]
        spelled, answers = [_words(name) for name in self.candidates], rows[self.answer]
        replies = zip(rows["reply"].fillna(""), answers, strict=True)
        pages = rows[list(dict.fromkeys([self.unit, self.answer, "article", "skin", "reply"]))]
        pages = pages.assign(named=[_names_only(said, right, spelled) for said, right in replies])
        if forced:
            pages = pages.assign(choice=rows["candidate"], chosen=rows["candidate"] == answers)
        right = pages.groupby(self.unit)[["named", "chosen"] if forced else ["named"]].all()
        named, chosen = int(right["named"].sum()), int(right["chosen"].sum()) if forced else None
        return Legibility(pages.reset_index(drop=True), len(right), len(spelled), named, chosen)


def which_outlet(medium: str, names: Sequence[str]) -> str:
    """The question for these outlets. On a page, a domain does not look like an outlet's name."""
    if medium == "text":
        return WHICH_SOURCE
    domains = sum(bool(_DOMAIN.fullmatch(name)) for name in names)
    return WHICH_ADDRESS if domains > len(names) / 2 else WHICH_OUTLET


def spread(pages: pd.DataFrame, name: str, by: Sequence[str], most: int) -> list[str]:
    """At most `most` of the column `name`: evenly from each group, at even steps through it."""
    groups = pages.groupby(list(by), sort=False, dropna=False)[name]
    lists = sorted((names.unique().tolist() for _, names in groups), key=len)
    taken: list[str] = []
    for done, names in enumerate(lists):
        count = min(len(names), (most - len(taken)) // (len(lists) - done))
        taken += [names[n] for n in np.linspace(0, len(names) - 1, count).round().astype(int)]
    return list(dict.fromkeys(taken))


def reading_rows(
    model: cm.Model | Endpoint, pages: pd.DataFrame, check: Check, saved: Run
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
    spare = SPARE_TOKENS_A_PICTURE if pages["prompt"].iloc[0].images() else SPARE_TOKENS
    room = _longest(model, candidates) + spare
    return pages.assign(reply=cm.generate(model, pages, max_new_tokens=room))


def with_choices(model: cm.Model, pages: pd.DataFrame, candidates: Sequence[str]) -> pd.DataFrame:
    """A row for each page and `candidate`, with that answer's `log_prob`."""
    rows = pages.merge(pd.DataFrame({"candidate": candidates}), how="cross")
    lead = "" if pages["prompt"].iloc[0].chat else " "
    return rows.assign(log_prob=cm.score(model, rows, cm.LogProb(lead + rows["candidate"])).numpy())


def what_to_try(model: Mapping[str, Any], medium: str) -> str:
    """Advice after a failed check, for a model as a run's settings describe it."""
    ways = []
    if medium == "pages":
        if option := _more_pixels(model.get("processor", {})):
            ways.append(f"a higher resolution, with --processor {option}")
        ways.append("the same words as text, with --medium text")
    follows = "template" not in model or model["template"]["example"]
    ways.append("a larger model" if follows else "a larger or an instruction-tuned model")
    return f"Try {'; or '.join(ways)}. Give it a new --out folder."


def _more_pixels(processor: Mapping[str, Any]) -> str | None:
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


def _longest(model: cm.Model, candidates: Sequence[str]) -> int:
    spellings = [lead + name for name in candidates for lead in ("", " ")]
    ids = model.tokenizer(spellings, add_special_tokens=False)["input_ids"]
    return max(map(len, ids))


def _names_only(reply: str, right: str, spelled: list[str]) -> bool:
    """Say whether `reply` has the right name, and no other that is not a part of it."""
    said, own = _words(reply), _words(right)
    # "Daily Buzz" names dailybuzz.com, and "Daily Buzz News" dailybuzz.news.
    spelled_out = {_letters(right), _letters(right.rpartition(".")[0])} - {""}
    if _DOMAIN.fullmatch(right) and _letters(reply) in spelled_out:
        return True
    return bool(own.strip()) and own in said and all(n in own for n in spelled if n in said)


def _letters(text: str) -> str:
    return "".join(_WORD.findall(text.casefold())).removeprefix("the")


def _words(text: str) -> str:
    """Lower-case words without fillers, spaced so that only whole words match."""
    words = [word for word in _WORD.findall(text.casefold()) if word not in _FILLERS]
    return f" {' '.join(words)} "
