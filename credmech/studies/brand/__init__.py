"""The brand study: does a vision-language model trust a news page for its masthead?

results = brand.run_study(model, "out", quick=True)
results.finding, results.prior.gap, results.curves[0].crossing
"""

from credmech.studies.brand.chain.results import BrandResults as BrandResults
from credmech.studies.brand.chain.study import STUDY as STUDY
from credmech.studies.brand.chain.study import run_study as run_study
from credmech.studies.brand.inputs import load_materials as load_materials
from credmech.studies.brand.materials import Article as Article
from credmech.studies.brand.materials import Materials as Materials
from credmech.studies.brand.materials import Outlet as Outlet
from credmech.studies.brand.materials import neutral_articles as neutral_articles
from credmech.studies.brand.materials import paper_materials as paper_materials
from credmech.studies.brand.materials import paper_outlets as paper_outlets
from credmech.studies.brand.measures.questions import CREDIBLE as CREDIBLE
from credmech.studies.brand.pages.page import Page as Page
from credmech.studies.brand.stimuli import StimulusSet as StimulusSet
from credmech.studies.brand.stimuli import main_set as main_set

read_results, rebuild_report = STUDY.read, STUDY.write_report
