from .endpoint import Endpoint as Endpoint
from .results import Outcome as Outcome
from .results import Record as Record
from .results import Results as Results
from .results import Skip as Skip
from .run import StudyRun as StudyRun
from .study import Study as Study
