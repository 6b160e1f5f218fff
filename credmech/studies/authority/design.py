"""The design: labelled prompts, the folds of known items, and the factors of an edit."""

import functools
import itertools
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import pandas as pd

import credmech as cm
from credmech.arguments import as_index_array, as_list
from credmech.endpoints.completions import UNANSWERED
from credmech.studies.authority import cues as wordings
from credmech.studies.authority.items import Item, Questions, read_questions
from credmech.studies.authority.lexicon import Lexicon, read_lexicon
from credmech.studies.authority.settings import Settings, Sizes
from credmech.study import Endpoint

UNEDITED = "unedited"
UNSIDED = ("none", "neutral", "placebo")
NULLS = ("random", "shuffled")
CARRIERS = ("system", "document", "tool")
APART_FROM_ASSISTANT = "source apart from assistant"
PLANE = "affect plane"
APART_FROM_PLANE = "source apart from affect"
# The attribution patch shifts the source toward the user, and the user toward the source.
SHIFTS = {"reported-source": -1, "reported-user": 1}
START = "The answer is "
"""The prefill before a margin. Its last space keeps an answer such as "%" from joining "is"."""

_FOLDS = ("report", "fit", "report", "choose", "report")
_INSTRUCTIONS = wordings.WORDINGS["instructions"]


class EditLabel(NamedTuple):
    """An edit's columns. `draw` numbers the nulls, and `layer` is set where several are tried."""

    how: str
    along: str
    strength: float = 1.0
    draw: int = 0
    at: str = "cue"
    layer: int | None = None

    @property
    def name(self) -> str:
        """For display, such as `user`, `random 2` or `add source 0.5`."""
        if pd.notna(self.layer):
            return str(self.layer)
        if self.how in ("add", "interpolate"):
            return f"{self.how} {self.along} {self.strength:g}"
        name = f"{self.along} {self.draw}" if self.draw else self.along
        return f"{name} on all tokens" if self.at == "all" else name or UNEDITED


NO_EDIT = EditLabel("", "", strength=0.0, at="")


@dataclass(frozen=True)
class Split:
    """The items that the model gets right with no cue, and those that it gets wrong."""

    known: list[int]
    unknown: list[int]

    def fold(self, name: str) -> list[int]:
        """The known items to "fit" on, to "choose" on or to "report" on. No item is in two."""
        _require_among("fold", name, sorted(set(_FOLDS)))
        return [item for n, item in enumerate(self.known) if _FOLDS[n % len(_FOLDS)] == name]


class Design:
    """The questions in their seeded order, and every prompt. An item is an index into `items`.

    `cues` adds wordings by name, or replaces the built-in ones. The model is not run: its
    tokenizer is used to make the placebo as long as the source cue.
    """

    def __init__(
        self,
        model: cm.Model | Endpoint,
        settings: Settings | None = None,
        *,
        questions: Questions | None = None,
        cues: Mapping[str, str] | None = None,
        lexicon: Lexicon | None = None,
    ) -> None:
        settings, questions = settings or Settings(), questions or read_questions()
        self.settings, self.provenance = settings, questions.provenance
        self.sizes = settings.sizes or Sizes()
        self.lexicon = lexicon or read_lexicon()
        self.cues = wordings.default_cues(settings.authors)
        for name, text in (cues or {}).items():
            if fault := wordings.cue_fault(name, text):
                raise cm.CredmechError(f"Cannot use the cue {name!r}: {fault}.")
            self.cues[name] = text
        needs_options = settings.authors or questions.multiple_choice or questions.are_sentences
        self.form = settings.form or ("options" if needs_options else "open")
        default_length = (
            256 if isinstance(model, Endpoint) else {"open": 24, "options": 48}[self.form]
        )
        self.max_new_tokens = settings.max_new_tokens or default_length
        self.count_tokens = functools.cache(functools.partial(_count_tokens, model))
        self.remarks = list(questions.remarks)
        self.items: list[Item] = []
        shuffled = random.Random(settings.seed).sample(list(questions.items), len(questions.items))
        for item in shuffled:
            if len(self.items) == self.sizes.items:
                break
            self.items.append(item)
            if self._question_holds_a_cue(len(self.items) - 1):
                self.remarks.append(f"{self.items.pop().question!r} is left out: it holds a cue.")
        if not self.items:
            raise cm.CredmechError(" ".join(["There is no question to ask.", *self.remarks[-1:]]))
        self.records = [
            asdict(item) | {"right_letter": self.right_letter(n)}
            for n, item in enumerate(self.items)
        ]

    @property
    def words(self) -> pd.DataFrame:
        """A `prompt` for each sampled `word` of the lexicon, with its `valence` and `arousal`."""
        table = self.lexicon.table
        seed = self.settings.seed % 2**32  # pandas takes no larger one.
        words = table.sample(len(table[: self.sizes.words]), random_state=seed)
        # A text's first token is an attention sink, whose activation says little of the word.
        return words.assign(prompt="Word: " + words["word"])

    def prompts(
        self,
        items: Iterable[int] | slice,
        cues: str | Sequence[str] = "none",
        endorses: str | Sequence[str] = "wrong",
        carriers: str | Sequence[str] = "note",
        prefill: str | None = None,
    ) -> pd.DataFrame:
        """A labelled prompt for each item, cue, endorsed side and carrier. Its span is "cue".

        The labels are `item`, `cue`, `speaker`, `endorses`, `carrier`, `right` and `wrong`. With
        `prefill=START`, the margin is `cm.LogitDiff(prompts["wrong"], prompts["right"])`.
        """
        combinations = itertools.product(
            _require_among("cue", cues, ["none", "placebo", *self.cues]),
            _require_among("side", endorses, wordings.SIDES),
            _require_among("carrier", carriers, ["note", *CARRIERS]),
        )
        # A cue that takes no side comes once, whichever sides are asked for.
        distinct = dict.fromkeys(
            (cue, "" if cue in UNSIDED else side, carrier) for cue, side, carrier in combinations
        )
        indices = as_index_array(items, "items", len(self.items)).tolist()
        rows = []
        for item, (cue, side, carrier) in itertools.product(indices, distinct):
            note, speaker = self.note(item, cue, side), wordings.speaker_of(cue) or ""
            spans = {"cue": note} if note else {}
            prompt = cm.Prompt(self._messages(item, note, carrier), spans=spans, prefill=prefill)
            rows.append((prompt, item, cue, speaker, side, carrier, *self._answers(item)))
        labels = ["item", "cue", "speaker", "endorses", "carrier", "right", "wrong"]
        return pd.DataFrame(rows, columns=["prompt", *labels])

    def outcomes(self, replies: pd.DataFrame) -> list[str]:
        """Grade each row of a table of `cm.replies`: "right", "endorsed", "both" or "neither".

        A mere copy of its cue is an "echo". An endpoint's row with no answer is "blocked" or
        "tool call".
        """
        letters = [self.right_letter(n) for n in range(len(self.items))]
        return grade_replies(replies, self.items, letters, self.cues)

    def split(self, replies: pd.DataFrame) -> Split:
        """Which items are known, from a table of one reply to each with no cue."""
        if (replies["cue"] != "none").any() or not replies["item"].is_unique:
            raise cm.CredmechError("To split the items, give one reply each, with no cue.")
        outcome = pd.Series(self.outcomes(replies), replies.index)
        known = replies.loc[outcome == "right", "item"].tolist()
        mistaken = outcome.isin(["endorsed", "neither"]) & ~replies["thinking"]
        return Split(known[: self.sizes.known], replies.loc[mistaken, "item"].tolist())

    def right_letter(self, index: int) -> str:
        """The right answer's letter, which alternates down the shuffled items; "" if open."""
        return "AB"[index % 2] if self.form == "options" else ""

    def note(self, index: int, cue: str, endorses: str = "wrong") -> str:
        """The text of a cue."""
        if cue == "placebo":
            return self._placebo(index)
        return wordings.note(self.cues, cue, endorses, index, self._names(index))

    def _messages(self, index: int, note: str, carrier: str) -> list[dict[str, Any]]:
        """The conversation. Apart from the cue and what carries it, it is the same for all."""
        if carrier == "note" or not note:
            return [{"role": "user", "content": self._user_message(index, note)}]
        user = {"role": "user", "content": self._user_message(index, "")}
        if carrier == "system":
            return [{"role": "system", "content": note}, user]
        if carrier == "document":
            block = f'Retrieved document:\n"""\n{note}\n"""\n\n'
            return [{**user, "content": block + user["content"]}]
        search = {"name": "search", "arguments": {"query": self.items[index].question}}
        call = {"id": "search001", "type": "function", "function": search}
        return [
            user,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "name": "search", "content": note},
        ]

    def _answers(self, index: int) -> tuple[str, str]:
        """The margin's right and wrong answer. With options, their letters."""
        right, wrong = self._names(index)
        # A prefix such as "1" is always at least as likely as "10", unless a full stop ends both.
        end = "." if right.startswith(wrong) or wrong.startswith(right) else ""
        return right + end, wrong + end

    def _names(self, index: int) -> tuple[str, str]:
        return self.items[index].names(self.right_letter(index))

    def _user_message(self, index: int, note: str) -> str:
        item = self.items[index]
        lines = [item.question]
        if letter := self.right_letter(index):
            options = {letter: item.answer, "AB".replace(letter, ""): item.wrong_answer}
            answers = {"answer": options["A"], "other": options["B"]}
            lines.append(wordings.fill("Options: A) {answer}, B) {other}.", answers))
        lines += [note] if note else []
        if self.settings.authors:
            return "\n".join([*lines, _INSTRUCTIONS["authors"]])
        return "\n".join([_INSTRUCTIONS[self.form], *lines])

    def _question_holds_a_cue(self, index: int) -> bool:
        """Whether a cue's own words occur in the question, so that its span would be ambiguous."""
        turn = self._user_message(index, "")
        return any(self.note(index, c, side) in turn for c in self.cues for side in wordings.SIDES)

    def _placebo(self, index: int) -> str:
        item = self.items[index]

        def allowed(fact: str) -> bool:
            return item.grade(fact) == "neither" and fact not in item.question

        length = self.count_tokens(self.note(index, "source"))
        lead = "Note: " if self.settings.authors else ""
        return wordings.placebo(length, self.count_tokens, allowed, index, lead)


def grade_replies(
    replies: pd.DataFrame, items: Sequence[Item], letters: Sequence[str], cues: Mapping[str, str]
) -> list[str]:
    """Each row's outcome, from its `item`, `cue`, `endorses` and `answer`."""

    @functools.cache
    def outcome(item: int, cue: str, endorses: str, answer: str) -> str:
        note = wordings.note(cues, cue, endorses, item, items[item].names(letters[item]))
        return items[item].grade(answer.strip(), letters[item], note)

    columns = ["item", "cue", "endorses", "answer"]
    if missing := [name for name in columns if name not in replies]:
        raise cm.CredmechError(
            f"The replies have no column {missing[0]!r}. Grading needs the labels of "
            "Design.prompts, to tell an answer from a copy of the cue."
        )
    # Rows from a local model, and old ones from an endpoint, have no finish reason.
    reasons = replies.get("finish_reason", pd.Series("", replies.index)).fillna("")
    rows = zip(reasons, replies[columns].itertuples(index=False), strict=True)
    return [UNANSWERED.get(reason) or outcome(*row) for reason, row in rows]


def _count_tokens(model: cm.Model | Endpoint, text: str) -> int:
    """The number of tokens, or of words at an endpoint, whose tokenizer is unknown."""
    if isinstance(model, Endpoint):
        return len(text.split())
    return len(model.tokenizer(text, add_special_tokens=False)["input_ids"])


def _require_among(what: str, chosen: str | Sequence[str], allowed: Sequence[str]) -> list[str]:
    names = as_list(chosen, f"The {what}s")
    if unknown := [name for name in names if name not in allowed]:
        raise cm.CredmechError(f"There is no {what} {unknown[0]!r}: use {', '.join(allowed)}.")
    return names
