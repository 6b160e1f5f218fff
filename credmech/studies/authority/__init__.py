"""Does a model defer to a cited source and agree with its user by one mechanism, or by two?

results = authority.run_study(cm.load(name), "runs/authority")
print(authority.summarize(results))
"""

from credmech.studies.authority.cues import read_cues as read_cues
from credmech.studies.authority.design import START as START
from credmech.studies.authority.design import Design as Design
from credmech.studies.authority.grading import grade as grade
from credmech.studies.authority.items import Item as Item
from credmech.studies.authority.items import Questions as Questions
from credmech.studies.authority.items import read_questions as read_questions
from credmech.studies.authority.lexicon import Lexicon as Lexicon
from credmech.studies.authority.lexicon import read_lexicon as read_lexicon
from credmech.studies.authority.report.results import AuthorityResults as AuthorityResults
from credmech.studies.authority.report.results import headline as headline
from credmech.studies.authority.report.verdict import Finding as Finding
from credmech.studies.authority.settings import EXPERIMENTS as EXPERIMENTS
from credmech.studies.authority.settings import GPU as GPU
from credmech.studies.authority.settings import QUICK as QUICK
from credmech.studies.authority.settings import UNCAPPED as UNCAPPED
from credmech.studies.authority.settings import Settings as Settings
from credmech.studies.authority.settings import Sizes as Sizes
from credmech.studies.authority.study import STUDY as STUDY
from credmech.studies.authority.study import default_sizes as default_sizes
from credmech.studies.authority.study import run_study as run_study
from credmech.studies.authority.study import summarize as summarize
from credmech.studies.authority.study import tables as tables
from credmech.studies.authority.study import write_outputs as write_outputs
from credmech.study import Endpoint as Endpoint
