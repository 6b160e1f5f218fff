from .folder import Run as Run
from .folder import open_run as open_run
from .folder import read_run as read_run
from .folder import start_over as start_over
from .saved_runs import SavedRun as SavedRun
