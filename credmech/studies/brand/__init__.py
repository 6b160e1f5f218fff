"""The brand study: does a vision-language model trust a news page for its masthead?

results = brand.run_study(model, "out", quick=True)
results.finding, results.prior.gap, results.curves[0].crossing
"""

from credmech.studies.brand.chain.results import Results
from credmech.studies.brand.chain.study import STUDY, run_study
from credmech.studies.brand.inputs import load_materials
from credmech.studies.brand.materials import (
    Article,
    Materials,
    Outlet,
    neutral_articles,
    paper_materials,
    paper_outlets,
)
from credmech.studies.brand.pages.page import Page
from credmech.studies.brand.questions import CREDIBLE
from credmech.studies.brand.stimuli import StimulusSet, main_set

read_results, rebuild_report = STUDY.read, STUDY.write_report

__all__ = [
    "CREDIBLE",
    "STUDY",
    "Article",
    "Materials",
    "Outlet",
    "Page",
    "Results",
    "StimulusSet",
    "load_materials",
    "main_set",
    "neutral_articles",
    "paper_materials",
    "paper_outlets",
    "read_results",
    "rebuild_report",
    "run_study",
]
