"""Open a saved result."""

from pathlib import Path
from typing import Any

from credmech.results.files import read_result
from credmech.store.files import PathLike

CLASSES = {
    "activations": "credmech.activation_cache:Activations",
    "attention": "credmech.attending.result:Attention",
    "check": "credmech.checking:Check",
    "circuit": "credmech.circuits.circuit:Circuit",
    "classifier_probe": "credmech.probes.classifier:ClassifierProbe",
    "direct_effects": "credmech.circuits.effects:DirectEffects",
    "direction_sweep": "credmech.directions.sweeps:DirectionSweep",
    "examples": "credmech.sae.features.examples:Examples",
    "feature_effects": "credmech.sae.features.effects:FeatureEffects",
    "fit": "credmech.directions.fit:Fit",
    "learned_edit": "credmech.learning.edits:LearnedEdit",
    "lens": "credmech.patching.lens:Lens",
    "lens_map": "credmech.patching.lens_map:LensMap",
    "passage_effects": "credmech.attending.passages:PassageEffects",
    "patch": "credmech.patching.result:PatchResult",
    "probe": "credmech.edits.probe:Probe",
    "probes": "credmech.probes.calibrated:Probes",
    "quality": "credmech.sae.quality:Quality",
    "ranking": "credmech.sae.features.ranking:Ranking",
    "replies": "credmech.generation.result:Replies",
    "ridge_probe": "credmech.probes.ridge:RidgeProbe",
    "scores": "credmech.scoring:Scores",
    "stability": "credmech.sae.stability:Stability",
    "subspace": "credmech.learning.subspace:Subspace",
    "words": "credmech.patching.words:Words",
}
"""The only classes that a file can ask for, by kind. Each is imported when a file needs it."""


def load_result(path: PathLike) -> Any:
    """What `result.save(path)` wrote, as an equal object of its class. It needs no model.

    A damaged file, one that is not a saved result and one of a newer format are errors.
    """
    return read_result(Path(path), CLASSES)
