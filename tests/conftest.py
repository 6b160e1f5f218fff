import logging
import os

import pytest

# Workers share the cores, and the tests' subprocesses inherit this.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def no_unasked_fallback(request):
    """A fallback gives the right numbers slowly, so it would hide a bug in a shortcut."""
    fallbacks = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: fallbacks.append(record.getMessage())
    logging.getLogger("credmech.engine").addHandler(handler)
    yield
    logging.getLogger("credmech.engine").removeHandler(handler)
    assert bool(fallbacks) == bool(request.node.get_closest_marker("falls_back")), fallbacks
