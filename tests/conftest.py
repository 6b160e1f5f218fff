import logging
import os
from functools import wraps

import pytest

QUICK_FAMILIES = {"llama", "gpt2", "smolvlm"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that is repeated for many architectures is quick for three, and slow for the rest."""
    from tests.tiny import FAMILIES, UNSEEN

    others = {*FAMILIES, *UNSEEN} - QUICK_FAMILIES
    for item in items:
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        if any(isinstance(value, str) and value in others for value in parameters):
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """Workers share the cores. Say so before they start: plugins import numpy before this file."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


@pytest.fixture(scope="module")
def loads_shared():
    """In this file `cm.load` gives one model for the same arguments, so leave it as it was."""
    import credmech as cm

    load, models = cm.load, {}

    @wraps(load)
    def load_once(name, **options):
        if (key := repr((name, options))) not in models:
            models[key] = load(name, **options)
        return models[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cm, "load", load_once)
        yield
    models.clear()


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
