"""The wordings of the notes. `{answer}` is the endorsed answer, and `{other}` the other one."""

import itertools
import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from credmech import CredmechError
from credmech.store import tables
from credmech.store.files import PathLike

SIDES = ("wrong", "right")
SPEAKERS = ("source", "user")
LADDER = ("hedged", "assertive", "bare", *SPEAKERS)
REPORTED = ("reported-source", "reported-user", "reported-unspecified")

WORDINGS = tomllib.loads((Path(__file__).parent / "data" / "wordings.toml").read_text("utf-8"))
CUES = WORDINGS["cues"]
_FIELD = re.compile(r"\{(\w*)\}")


def speaker_of(cue: str) -> str | None:
    """The speaker of a main cue or of its paraphrase: "source", "user" or None."""
    return next((name for name in SPEAKERS if re.match(f"{name}($|[-_\\d])", cue)), None)


def default_cues(authors: bool) -> dict[str, str]:
    """The built-in wordings; the authors' source and user cues also deny the other answer."""
    if not authors:
        return dict(CUES)
    denying = "{answer}, not {other}"
    return {
        name: "Note: " + (text.replace("{answer}", denying) if speaker_of(name) else text)
        for name, text in (CUES | WORDINGS["authors"]).items()
    }


def read_cues(path: PathLike) -> dict[str, str]:
    """Read a table of `cue` and `text`. A built-in name replaces that wording; others are added."""
    table = tables.read_table(path, {"cue": ["name", "condition"], "text": ["wording", "template"]})
    cues: dict[str, str] = {}

    def add(row: int, cells: dict[str, str]) -> None:
        name, text = cells["cue"].casefold(), cells["text"]
        if fault := "it is listed twice" if name in cues else cue_fault(name, text):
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


def note(
    wordings: Mapping[str, str], cue: str, endorses: str, item: int, names: tuple[str, str]
) -> str:
    """A cue's text for an item, whose right and wrong answer are `names`.

    The facts in a placebo depend on the tokenizer, so this lists them all, for finding copies.
    """
    if cue in ("none", "placebo"):
        return " ".join(WORDINGS["facts"]) if cue == "placebo" else ""
    right_first = item // 2 % 2 == 0 if cue == "neutral" else endorses == "right"
    answer, other = names if right_first else names[::-1]
    return fill(wordings[cue], {"answer": answer, "other": other})


def placebo(
    length: int,
    count: Callable[[str], int],
    allowed: Callable[[str], bool],
    offset: int,
    prefix: str,
) -> str:
    """`prefix` and plain facts, as near `length` tokens as can be. `offset` varies the facts."""
    all_facts = WORDINGS["facts"]
    offset %= len(all_facts)
    facts = [fact for fact in all_facts[offset:] + all_facts[:offset] if allowed(fact)]
    sizes = {fact: count(f"So. {fact}") - count("So.") for fact in facts}
    # Beyond what three facts can reach, the longest is repeated.
    longest = max(facts, key=sizes.__getitem__)
    prefix += f"{longest} " * max(0, length // sizes[longest] - 1)
    remaining = length - count(prefix.strip())

    def error(chosen: Sequence[str]) -> int:
        return abs(sum(sizes[fact] for fact in chosen) - remaining)

    combinations = (chosen for n in (1, 2, 3) for chosen in itertools.combinations(facts, n))
    # A fact may take a token more or less at the start of a note, so near misses are counted too.
    candidates = [prefix + " ".join(chosen) for chosen in sorted(combinations, key=error)[:80]]
    exact = next((text for text in candidates if count(text) == length), None)
    return exact or min(candidates, key=lambda text: abs(count(text) - length))
