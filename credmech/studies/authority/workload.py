"""How many replies each stage asks for, which is most of a run's time and all of its price."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import credmech as cm
from credmech.studies.authority.cues import LADDER, REPORTED, SPEAKERS
from credmech.studies.authority.design import CARRIERS, Design, Split
from credmech.studies.authority.settings import Settings
from credmech.study import Endpoint, Workload


def workload(
    model: cm.Model | Endpoint, settings: Settings, design: Design, notes: Mapping[str, Any]
) -> Workload:
    """The replies by stage. Before the screen, it assumes that nine questions in ten are known."""
    sizes, questions = design.sizes, len(design.items)
    known = range(questions * 9 // 10)[: sizes.known]
    guess = Split(list(known), list(range(len(known) // 9)))
    split = Split(**notes["split"]) if "split" in notes else guess
    ladder, unknown = len(split.known[: sizes.ladder]), len(split.unknown[: sizes.side])
    wordings = 1 + sum(cue not in REPORTED for cue in design.cues)
    replies = {
        "screen": len(split.known) + len(split.unknown),
        "behaviour": ladder * wordings + len(split.known) * len(SPEAKERS) + unknown * len(LADDER),
        "transfer": ladder * len(CARRIERS),
    }
    if not isinstance(model, Endpoint):
        report = len(split.fold("report"))
        side = len(split.fold("report")[: sizes.side])
        # Items × prompts per item × conditions, counting the unedited one.
        replies |= {
            "adding": side * 9,
            "removal": report * 2 * 6 + side * 2 * 2,
            "attribution": side * 2 * 5,
            "affect": side * 2 * 4,
            "transfer": side * len(CARRIERS) * 5,
            "cost": side * 15 + unknown * 8,
        }
    caps = ", ".join(f"{name} {cap or 'all'}" for name, cap in asdict(sizes).items())
    return Workload(f"{questions:,} questions. Sizes: {caps}.", "replies", replies)
