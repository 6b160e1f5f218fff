"""CueTrust: which source cues outweigh an article's own evidence, for which models?

stimuli = cue_set(paper_materials())
matrix = run_cuetrust(model, "out", stimuli)  # call it again to add another model
matrix.table, matrix.overrides[model.name, "domain"].soi
"""

from credmech.store.files import PathLike
from credmech.studies.brand.cues import CUES, cue_set
from credmech.studies.brand.cuetrust.matrix import Matrix
from credmech.studies.brand.cuetrust.study import STUDY, run_cuetrust

__all__ = ["CUES", "STUDY", "Matrix", "cue_set", "read_matrix", "rebuild_report", "run_cuetrust"]


def read_matrix(folder: PathLike) -> Matrix:
    """Read the finished models of a `credmech cuetrust` folder, in the order of their runs."""
    return STUDY.read(folder).matrix


def rebuild_report(folder: PathLike) -> Matrix:
    """Write `report.html` and the CSVs from the saved rows, with no model."""
    return STUDY.write_report(folder).matrix
