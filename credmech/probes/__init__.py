"""Linear probes by layer, scored only on rows that took no part in fitting them.

acts = cm.cache(model, frame, "resid_post", at="last")
ridge_probe(acts, "rating", groups="outlet").plot()
classifier_probe(acts, "tier", groups="outlet", folds="article").plot()

`fit_probe` gives the probes themselves.
"""

from credmech.probes.calibrated import Probes, fit_probe
from credmech.probes.classifier import ClassifierProbe, classifier_probe
from credmech.probes.ridge import RidgeProbe, ridge_probe

__all__ = [
    "ClassifierProbe",
    "Probes",
    "RidgeProbe",
    "classifier_probe",
    "fit_probe",
    "ridge_probe",
]
