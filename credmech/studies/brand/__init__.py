"""The brand study: does a vision-language model trust a news page for its masthead?

results = brand.run_study(model, "out", quick=True)
results.finding, results.prior.gap, results.curves[0].crossing
"""

from credmech.studies.brand.inputs import load_materials
from credmech.studies.brand.materials import (
    Article,
    Materials,
    Outlet,
    neutral_articles,
    paper_materials,
    paper_outlets,
)
from credmech.studies.brand.pages import Page
from credmech.studies.brand.report import rebuild_report
from credmech.studies.brand.results import Results, read_results
from credmech.studies.brand.stimuli import StimulusSet, main_set
from credmech.studies.brand.study import run_study

__all__ = [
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
