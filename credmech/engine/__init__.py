"""Runs many edited sequences without recomputing what they share.

A primitive writes a job that asks for `rows`, and `jobs` runs those a window at a time. For each
lot of rows, `engine` takes three steps:

1. `planner` makes a `plan`: a value that lists the passes, and the `shortcuts` that each takes.
2. `execute` runs the plan, each pass through `forward`.
3. `verify` compares a row with the plain path, for each shortcut that is not yet checked.
"""

from credmech.engine.engine import Engine
from credmech.engine.jobs import Work, require_model
from credmech.engine.noise_floor import NoiseFloor, noise_note, noise_title
from credmech.engine.placing import BoundEdits, bind_conditions
from credmech.engine.rows import (
    Decoding,
    Job,
    LensRow,
    Placed,
    Row,
    RowOutcome,
    Tap,
    answer_positions,
    reading_row,
    total_of,
)
from credmech.engine.shortcuts import Shortcut

__all__ = [
    "BoundEdits",
    "Decoding",
    "Engine",
    "Job",
    "LensRow",
    "NoiseFloor",
    "Placed",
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
    "total_of",
]
