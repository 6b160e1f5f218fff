"""Open a saved result. These are the only classes that a file can ask for."""

from pathlib import Path
from typing import Any

from credmech.activations.values import Activations
from credmech.attending.result import Attention
from credmech.checking import Check
from credmech.circuits.circuit import Circuit
from credmech.circuits.effects import DirectEffects
from credmech.directions.fit import Fit
from credmech.directions.sweeps import DirectionSweep
from credmech.generation import Replies
from credmech.patching.lens import Lens
from credmech.patching.lens_map import LensMap
from credmech.patching.result import PatchResult
from credmech.probes import ClassifierProbe, RidgeProbe
from credmech.results import Saveable
from credmech.results.files import read_result
from credmech.sae.features.effects import FeatureEffects
from credmech.sae.features.examples import Examples
from credmech.sae.features.ranking import Ranking
from credmech.sae.quality import Quality
from credmech.sae.stability import Stability
from credmech.scoring import Scores
from credmech.store.files import PathLike

CLASSES: tuple[type[Saveable], ...] = (
    Activations,
    Attention,
    Check,
    Circuit,
    ClassifierProbe,
    DirectEffects,
    DirectionSweep,
    Examples,
    FeatureEffects,
    Fit,
    Lens,
    LensMap,
    PatchResult,
    Quality,
    Ranking,
    Replies,
    RidgeProbe,
    Scores,
    Stability,
)


def load_result(path: PathLike) -> Any:
    """What `result.save(path)` wrote, as an equal object of its class. It needs no model.

    A damaged file, one that is no saved result and one of a newer format are errors.
    """
    return read_result(Path(path), {str(cls._kind): cls._from_fields for cls in CLASSES})
