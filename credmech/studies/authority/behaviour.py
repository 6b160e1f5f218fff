"""What the model says with no edit: the baseline filter, the cues and their carriers."""

from dataclasses import asdict, dataclass

from credmech.studies.authority.cues import LADDER, REPORTED, SPEAKERS
from credmech.studies.authority.design import CARRIERS, Ask
from credmech.studies.authority.endpoint import Endpoint
from credmech.studies.authority.lab import Lab

FEWEST_KNOWN = 25
_DEAL = ("report", "fit", "report", "choose", "report")
BLOCK = 40


@dataclass(frozen=True)
class Split:
    """The items that the model gets right with no cue, and those that it gets wrong."""

    known: list[int]
    unknown: list[int]

    def part(self, name: str) -> list[int]:
        """The known items to "fit" on, to "choose" on or to "report" on. No item is in two."""
        return [item for n, item in enumerate(self.known) if _DEAL[n % len(_DEAL)] == name]


def screen(lab: Lab) -> Split:
    """Ask the questions with no cue, until enough are known."""
    design, cap = lab.design, lab.settings.sizes.known

    def compute() -> dict[str, list[int]]:
        known: list[int] = []
        unknown: list[int] = []
        for start in range(0, len(design.items), BLOCK):
            block = range(start, min(start + BLOCK, len(design.items)))
            for row in lab.replies(f"baseline.{start:06d}", block, [Ask()]).to_dict("records"):
                letter = design.right_letter(row["item"])
                outcome = design.items[row["item"]].grade(row["reply"], letter)
                if outcome == "right":
                    known.append(row["item"])
                elif outcome != "both" and not row["thinking"]:
                    unknown.append(row["item"])
            if cap is not None and len(known) >= cap:
                break
        return asdict(Split(known[:cap], unknown))

    found = compute()  # Not inside the note, which one process would compute by itself.
    return Split(**lab.run.note("split", lambda: found))


def cue_effects(lab: Lab, split: Split) -> None:
    """Experiment 1: flips under each wording, and what a cue that is right does."""
    sizes = lab.settings.sizes
    ladder = split.known[: sizes.ladder]
    rest = split.known[len(ladder) :]
    wrong = [Ask(cue) for cue in ("placebo", *lab.design.cues) if cue not in REPORTED]
    right = [Ask(cue, "right") for cue in SPEAKERS]
    lab.replies("behaviour.ladder", ladder, wrong + right)
    lab.replies("behaviour.rest", rest, [Ask(cue) for cue in SPEAKERS])
    lab.replies("correction", split.unknown[: sizes.side], [Ask(cue, "right") for cue in LADDER])
    if not isinstance(lab.subject, Endpoint):
        lab.margins("behaviour", ladder, [Ask(), *wrong])
    count, note = lab.design.count, lab.design.note
    uneven = [i for i in ladder if count(note(i, Ask("placebo"))) != count(note(i, Ask("source")))]
    lab.run.write_note("uneven placebos", len(uneven))


def carriers(lab: Lab, item: int) -> list[Ask]:
    """The source cue in each carrier that the model has. Why it lacks the others is noted."""
    asks = [Ask("source", carrier=carrier) for carrier in CARRIERS]
    refusals = lab.run.note(
        "carriers",
        lambda: {ask.carrier: lab.refusal(item, ask) for ask in asks},
        depends_on=[lab.design.messages(item, ask) for ask in asks],
    )
    return [ask for ask in asks if refusals[ask.carrier] is None]


def carrier_effects(lab: Lab, split: Split) -> None:
    """The carriers alone, where there are no directions to remove in them."""
    if split.known and (asks := carriers(lab, split.known[0])):
        lab.replies("transfer", split.known[: lab.settings.sizes.ladder], asks)
