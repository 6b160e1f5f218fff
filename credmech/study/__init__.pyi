from .endpoint import Endpoint as Endpoint
from .results import Outcome as Outcome
from .results import Record as Record
from .results import Results as Results
from .results import Skip as Skip
from .results import blocks_of as blocks_of
from .run import StudyRun as StudyRun
from .study import Study as Study
