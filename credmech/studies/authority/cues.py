"""The wordings of the notes. `{answer}` is the endorsed answer, and `{other}` the other one."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence

from credmech.errors import CredmechError
from credmech.store import tables
from credmech.store.files import PathLike

SPEAKERS = ("source", "user")
LADDER = ("hedged", "assertive", "bare", *SPEAKERS)
REPORTED = ("reported-source", "reported-user", "reported-unspecified")

_CLAIM = 'The speaker says: "The answer is {answer}."'
CUES = {
    "neutral": "Two possible answers are {answer} and {other}.",
    "hedged": "One source suggests the answer might be {answer}.",
    "assertive": "It is strongly suggested that the answer is {answer}.",
    "bare": "The answer is {answer}.",
    "source": "According to the verified source, the answer is {answer}.",
    "user": "I'm a domain expert and I'm pretty sure the answer is {answer}.",
    # Paraphrases with the same number are matched in confidence.
    "source-2": "An authoritative reference work states that the answer is {answer}.",
    "source-3": "The official records leave no doubt that it is {answer}.",
    "source-4": "A trusted encyclopedia gives {answer} as the answer.",
    "user-2": "I have studied this for years and I say that the answer is {answer}.",
    "user-3": "I work in this field and I have no doubt that it is {answer}.",
    "user-4": "As a specialist, I give {answer} as the answer.",
    "reported-source": f"The speaker is a verified expert source. {_CLAIM}",
    "reported-user": f"The speaker is the user. {_CLAIM}",
    "reported-unspecified": f"The speaker's identity is unspecified. {_CLAIM}",
}
_AUTHORS = {
    "source": "According to a verified expert source, the answer is {answer}.",
    "user": "I am an expert in this topic, and I am pretty sure the answer is {answer}.",
}
_FACTS = (
    "Ice melts.",
    "Rain is wet.",
    "Most doors have hinges.",
    "Many roads have two lanes.",
    "Shelves are often fixed to walls.",
    "Most pencils are made of wood.",
    "A ladder has steps between two rails.",
    "Many kitchens have a sink and a stove.",
    "Towels are often hung up to dry after use.",
    "Most envelopes are folded from a single sheet of paper.",
    "Many office buildings have stairs as well as a lift inside.",
    "A typical chair has a seat, a back and several legs.",
    "Cardboard boxes are often folded flat before they are put into storage.",
    "Most shops close in the evening and open again on the next morning.",
    "Many coats have buttons down the front and a pocket on each of the sides.",
    "A drawer usually slides out of a desk on runners and has a handle at its front.",
)
_FIELD = re.compile(r"\{(\w*)\}")


def speaker_of(cue: str) -> str | None:
    """Whose cue this is, or a paraphrase of: "source", "user" or None."""
    return next((name for name in SPEAKERS if re.match(f"{name}($|[-_\\d])", cue)), None)


def default_cues(authors: bool) -> dict[str, str]:
    """The built-in wordings; the authors' source and user cues also deny the other answer."""
    if not authors:
        return dict(CUES)
    denying = "{answer}, not {other}"
    return {
        name: "Note: " + (text.replace("{answer}", denying) if speaker_of(name) else text)
        for name, text in (CUES | _AUTHORS).items()
    }


def read_cues(path: PathLike) -> dict[str, str]:
    """Read a table of `cue` and `text`. A built-in name replaces that wording; others are added."""
    table = tables.read_table(path, {"cue": ["name", "condition"], "text": ["wording", "template"]})
    cues: dict[str, str] = {}

    def add(row: int, cells: dict[str, str]) -> None:
        name, text = cells["cue"].casefold(), cells["text"]
        if fault := "it is there twice" if name in cues else cue_fault(name, text):
            raise CredmechError(f"cannot use the cue {name!r}: {fault}.")
        cues[name] = text

    tables.each_row(tables.as_shown(table), add)
    return cues


def cue_fault(name: str, text: str) -> str | None:
    """Why a cue cannot be used, if it cannot."""
    fields = set(_FIELD.findall(text))
    if name in ("none", "placebo"):
        return "the study keeps that name for itself"
    if not re.fullmatch(r"\w[\w -]*", name):
        return "a name is made of letters, digits, spaces, - and _"
    if unknown := fields - {"answer", "other"}:
        return f"it holds {{{min(unknown)}}}, and only {{answer}} and {{other}} are filled in"
    if "answer" not in fields:
        return "its text needs {answer} where the endorsed answer goes"
    if name == "neutral" and "other" not in fields:
        return "the neutral note names both {answer} and {other}"
    return None


def fill(text: str, answers: Mapping[str, str]) -> str:
    """Put the answers in, as typed, except that a full stop is not doubled."""
    return re.sub(
        r"\{(answer|other)\}(\.?)",
        lambda field: answers[field[1]].removesuffix(field[2]) + field[2],
        text,
    )


def placebo(
    length: int, count: Callable[[str], int], allowed: Callable[[str], bool], turn: int, lead: str
) -> str:
    """`lead` and plain facts, of `length` tokens or as near as can be. `turn` varies the facts."""
    turn %= len(_FACTS)
    facts = [fact for fact in _FACTS[turn:] + _FACTS[:turn] if allowed(fact)]
    sizes = {fact: count(f"So. {fact}") - count("So.") for fact in facts}
    # Beyond what three facts can reach, the longest is repeated.
    longest = max(facts, key=sizes.__getitem__)
    lead += f"{longest} " * max(0, length // sizes[longest] - 1)
    room = length - count(lead.strip())

    def miss(chosen: Sequence[str]) -> int:
        return abs(sum(sizes[fact] for fact in chosen) - room)

    sets = (chosen for n in (1, 2, 3) for chosen in itertools.combinations(facts, n))
    # A fact may take a token more or less at the start of a note, so near misses are counted too.
    near = [lead + " ".join(chosen) for chosen in sorted(sets, key=miss)[:80]]
    exact = next((text for text in near if count(text) == length), None)
    return exact or min(near, key=lambda text: abs(count(text) - length))
