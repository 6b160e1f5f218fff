"""Count a model's passes from outside, since a hook on it would switch the engine cache off."""

import contextlib
from unittest import mock

from credmech.model.sites.anatomy import Anatomy


@contextlib.contextmanager
def counting_passes():
    """A mock whose `call_count` is the number of passes in the block."""
    with mock.patch.object(Anatomy, "forward", autospec=True, side_effect=Anatomy.forward) as seen:
        yield seen


@contextlib.contextmanager
def no_pass():
    with counting_passes() as seen:
        yield
    assert seen.call_count == 0
