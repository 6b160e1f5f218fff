"""The number that is read from a model for each prompt."""

from credmech.readouts.answers import Choice, LogitDiff, LogProb, require_fit
from credmech.readouts.metric import Function, Metric
from credmech.readouts.over_positions import KL, Loss

__all__ = [
    "KL",
    "Choice",
    "Function",
    "LogProb",
    "LogitDiff",
    "Loss",
    "Metric",
    "Readout",
    "require_fit",
]

Readout = LogitDiff | LogProb | Choice | Loss | KL | Metric | Function
