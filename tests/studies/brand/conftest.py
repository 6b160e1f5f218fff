import pytest

from credmech.studies.brand import main_set, paper_materials


@pytest.fixture(scope="session")
def stimuli():
    return main_set(paper_materials().first(3))
