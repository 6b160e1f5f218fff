"""Runs many edited sequences without recomputing what they share.

A `Row` is one sequence with its edits, the activations to keep (its `Tap`s) and the positions whose
logits are read. A primitive writes a job that asks for rows, and `Work` runs the jobs of many
prompts together. For each list of rows, `Engine` takes three steps:

1. `plan/` lists the forward passes, and the shortcuts that each takes.
2. `run/` makes those passes, with the edits and taps that `hooks/` attaches.
3. `verify/` compares rows with the plain path (one whole pass for each sequence), for each
   shortcut that is not yet checked. If they differ, the work is done again without it.

A lane is one sequence of a pass's batch. It may hold the tokens of several rows.
"""

from credmech.engine.engine import Engine
from credmech.engine.jobs import Work, require_model
from credmech.engine.noise_floor import NoiseFloor, noise_note, noise_title
from credmech.engine.placing import BoundEdits, bind_conditions
from credmech.engine.rows import (
    Decoding,
    DeviceTap,
    Job,
    LensRow,
    PlacedEdit,
    Row,
    RowOutcome,
    Tap,
    answer_positions,
    reading_row,
    score_and_mass,
    with_graph,
)
from credmech.engine.shortcuts import Shortcut

__all__ = [
    "BoundEdits",
    "Decoding",
    "DeviceTap",
    "Engine",
    "Job",
    "LensRow",
    "NoiseFloor",
    "PlacedEdit",
    "Row",
    "RowOutcome",
    "Shortcut",
    "Tap",
    "Work",
    "answer_positions",
    "bind_conditions",
    "noise_note",
    "noise_title",
    "reading_row",
    "require_model",
    "score_and_mass",
    "with_graph",
]
