import numpy as np
import pytest

from credmech import CredmechError
from credmech.studies.authority import Design, Settings, Sizes


@pytest.mark.parametrize(
    "kind, given, message",
    [
        (Settings, {"protocol": "mine"}, "protocol must be 'default' or 'authors', not 'mine'"),
        (Settings, {"seed": True}, "seed must be a whole number"),
        (Settings, {"max_new_tokens": "12"}, "max_new_tokens must be a whole number"),
        (Settings, {"layer": 1.5}, "layer must be a whole number"),
        (Settings, {"sizes": {"known": 5}}, "sizes must be an instance of Sizes"),
        (Settings, {"protocol": "authors", "form": "open"}, "cannot be open"),
        (Settings, {"site": "blocks.0.hook_resid_post"}, "site must be one of resid_pre, attn_out"),
        (Sizes, {"known": 0}, "known must be a whole number of at least 1, not 0"),
        (Sizes, {"nulls": None}, "nulls must be a whole number"),
    ],
)
def test_a_bad_setting_is_named(kind, given, message):
    with pytest.raises(CredmechError, match=message):
        kind(**given)


def test_a_numpy_integer_becomes_a_plain_one():
    assert type(Settings(seed=np.int64(3)).seed) is int


def test_the_largest_seed_draws_words():
    assert len(Design(None, Settings(seed=2**64 - 1, sizes=Sizes(items=1, words=5))).words) == 5
