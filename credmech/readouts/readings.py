"""How a readout is read: the sequences that it needs, and how their values make its score."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from credmech.errors import CredmechError
from credmech.readouts import Choice, LogitDiff, LogProb, Metric, Readout
from credmech.readouts.reductions import Apply, LogProbs, Margins, Reduce

Ids = tuple[int, ...]
Values = Float[Tensor, "*rows read answer"]


@dataclass(frozen=True, eq=False)
class Reading:
    """One sequence that a readout needs: the prompt, then `reply`, read from its last token on.

    The reduction has a column for each answer. `counted` marks an answer's own tokens, and
    `mass` weighs its probability.
    """

    digest_tag = "Reading"

    reply: Ids
    reduce: Reduce
    counted: Bool[Tensor, "read answer"]
    signs: Float[Tensor, " answer"]
    mass: Float[Tensor, " answer"]

    @classmethod
    def at_start(cls, reduce: Reduce) -> "Reading":
        """For a score that is one number from the logits at the answer's start, with no mass."""
        one = torch.ones(1)
        return cls((), reduce, one[None].bool(), one, one * math.nan)

    def reads(self, n_prompt: int) -> Sequence[int]:
        """The positions whose logits are read, after a prompt of this length."""
        return range(n_prompt - 1, n_prompt + len(self.reply))

    def without_mass(self) -> "Reading":
        """The same score, and no mass where that spares the head all but the answers' logits."""
        if not (self._normaliser_cancels and isinstance(self.reduce, LogProbs)):
            return self
        return replace(self, reduce=Margins(self.reduce.tokens), mass=self.mass * math.nan)

    def combine(
        self, log_p: Float[Tensor, "*rows answer"], signs: Float[Tensor, " answer"]
    ) -> Float[Tensor, "*rows"]:
        """The score, from the answers of all of a prompt's sequences."""
        # No matrix product, which autocast would round to 16 bits.
        return (log_p * signs).sum(-1)

    def total(self, values: Values) -> Float[Tensor, "*rows 2"]:
        """This sequence's share of (score, mass). A prompt's shares add up."""
        return totals([self], [values])

    def score(self, values: Float[Tensor, "read answer"]) -> Float[Tensor, ""]:
        """This sequence's share of the score, for its gradient."""
        return self.total(values)[0]

    @property
    def _normaliser_cancels(self) -> bool:
        return not (self.counted * self.signs).sum(-1).any()


@dataclass(frozen=True, eq=False)
class MeanReading(Reading):
    """The mean of one number at each of some `positions` of the prompt."""

    digest_tag = "MeanReading"

    positions: Sequence[int]

    @classmethod
    def over(cls, positions: Sequence[int], reduce: Reduce, sign: int = 1) -> "MeanReading":
        counted = torch.ones(len(positions), 1, dtype=torch.bool)
        weight, no_mass = torch.tensor([sign / len(positions)]), torch.tensor([math.nan])
        return cls((), reduce, counted, weight, no_mass, positions)

    def reads(self, n_prompt: int) -> Sequence[int]:
        return self.positions


@dataclass(frozen=True, eq=False)
class ChoiceReading(Reading):
    """Some of a `Choice`'s options, or with `has_all` all. The correct one has the sign 1."""

    digest_tag = "ChoiceReading"

    has_all: bool
    is_accuracy: bool

    def combine(
        self, log_p: Float[Tensor, "*rows answer"], signs: Float[Tensor, " answer"]
    ) -> Float[Tensor, "*rows"]:
        correct = log_p[..., int(signs.argmax())]
        if self.is_accuracy:
            return (correct > log_p[..., signs == 0].amax(-1)).float()
        return correct - log_p.logsumexp(-1)

    def total(self, values: Values) -> Float[Tensor, "*rows 2"]:
        if not self.has_all:
            raise CredmechError(
                "Gradients and paths need a Choice whose options differ only in their last token, "
                "as letters do. Use letters, or a LogitDiff of two options."
            )
        return super().total(values)

    def score(self, values: Float[Tensor, "read answer"]) -> Float[Tensor, ""]:
        if self.is_accuracy:
            raise CredmechError('An accuracy has no gradient. Use Choice(..., score="log_prob").')
        return super().score(values)

    @property
    def _normaliser_cancels(self) -> bool:
        return self.has_all and bool((self.counted == self.counted[:, :1]).all())


def totals(readings: Sequence[Reading], values: Sequence[Values]) -> Float[Tensor, "*rows 2"]:
    """A prompt's (score, mass), from what each of its sequences gave."""
    pairs = zip(readings, values, strict=True)
    log_p = torch.cat([value.where(reading.counted, 0).sum(-2) for reading, value in pairs], -1)
    score = readings[0].combine(log_p, torch.cat([reading.signs for reading in readings]))
    mass = log_p.detach().exp() * torch.cat([reading.mass for reading in readings])
    return torch.stack([score, mass.sum(-1)], -1)


def signed_answers(readout: Readout, index: int, count: int) -> list[tuple[str, int]]:
    """The answers for prompt `index` of `count`, each with the sign that it has in the score."""
    if isinstance(readout, Choice):
        options, correct = readout.for_prompt(index, count)
        return [(option, int(place == correct)) for place, option in enumerate(options)]
    if isinstance(readout, LogitDiff):
        terms = [(readout.positive, 1), (readout.negative, -1)]
    elif isinstance(readout, LogProb):
        terms = [(readout.answer, 1)]
    else:
        raise CredmechError(
            "A readout is a LogitDiff(a, b), a LogProb(a), a Choice(options, correct), a Loss(), a "
            f"KL(), a Metric(function, labels) or a function, not {readout!r}."
        )
    for answers, _ in terms:
        if not isinstance(answers, str) and len(answers) != count:
            raise CredmechError(f"The readout has {len(answers)} answers for {count} prompts.")
    return [
        (answers if isinstance(answers, str) else answers[index], sign) for answers, sign in terms
    ]


def readings(
    readout: Readout,
    index: int,
    count: int,
    tokenize: Callable[[str], Ids],
    room: float,
    free_prefix: Ids,
) -> list[Reading]:
    """The fewest sequences that give the readout of prompt `index`.

    An answer is read from a longer answer's sequence only if that reply has at most `room` tokens:
    the caller knows how many can follow the prompt without changing what comes before them.
    The tokens of `free_prefix` are not scored, if every answer starts with them.
    """
    if isinstance(readout, Metric):
        return [Reading.at_start(Apply(readout.for_prompt(index, count)))]
    if callable(readout) and not isinstance(readout, type):
        return [Reading.at_start(Apply(readout))]
    answers = signed_answers(readout, index, count)
    terms = [(tokenize(answer), sign) for answer, sign in answers]
    texts: dict[Ids, str] = {}
    for (answer, _), (ids, _) in zip(answers, terms, strict=True):
        if ids in texts:
            raise CredmechError(
                f"The answers {texts[ids]!r} and {answer!r} of prompt {index} are the same "
                "tokens, so their difference is always 0."
            )
        texts[ids] = answer
    by_reply: dict[Ids, list[tuple[Ids, int, bool]]] = {}
    for ids, sign in sorted(terms, key=lambda term: -len(term[0])):
        longer = (r for r in by_reply if len(r) <= room and r[: len(ids) - 1] == ids[:-1])
        # An answer that extends the other lies inside the other's probability already.
        has_mass = not any(other != ids and ids[: len(other)] == other for other, _ in terms)
        by_reply.setdefault(next(longer, ids[:-1]), []).append((ids, sign, has_mass))
    is_given = all(
        ids[: len(free_prefix)] == free_prefix and ids != free_prefix for ids, _ in terms
    )
    by_sequence = [
        _reading(reply, group, len(free_prefix) if is_given else 0)
        for reply, group in by_reply.items()
    ]
    if not isinstance(readout, Choice):
        return by_sequence
    has_all, is_accuracy = len(by_sequence) == 1, readout.score == "accuracy"
    if is_accuracy:
        _require_rivals(texts, next(ids for ids, is_correct in terms if is_correct), index)
    return [ChoiceReading(**vars(r), has_all=has_all, is_accuracy=is_accuracy) for r in by_sequence]


def _require_rivals(options: dict[Ids, str], correct: Ids, index: int) -> None:
    """An option is never likelier than one whose tokens it begins with, whatever the model."""
    for ids, text in options.items():
        shorter, longer = sorted([ids, correct], key=len)
        if ids != correct and longer[: len(shorter)] == shorter:
            raise CredmechError(
                f"Of the options {options[correct]!r} and {text!r} of prompt {index}, one begins "
                "with the other, and so can never win. End every option with '.', or use letters."
            )


def _reading(reply: Ids, terms: list[tuple[Ids, int, bool]], n_free: int) -> Reading:
    answers, signs, has_mass = zip(*terms, strict=True)
    padded = torch.tensor([[*ids, *[-1] * (len(reply) + 1 - len(ids))] for ids in answers]).T
    weights = torch.tensor([signs, has_mass], dtype=torch.float32)
    counted = padded >= 0
    counted[:n_free] = False
    return Reading(reply, LogProbs(padded.clamp(min=0)), counted, *weights)
