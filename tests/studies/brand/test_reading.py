import numpy as np
import pytest

from credmech.studies.brand.chain.stages.reading import assess_reading
from tests.studies.brand.planted import NAMES, reading_rows


def test_a_reply_counts_in_any_case_and_inside_a_sentence():
    rows = reading_rows(lambda outlet, _: f"It is {outlet.removeprefix('The ').upper()}.")
    found = assess_reading(rows)
    assert found.named == 8 and found.readable


@pytest.mark.parametrize(
    ("reply", "named"), [("BBC", 1), (", ".join(NAMES), 0), ("Sunday Daily", 0), ("", 0)]
)
def test_a_reply_that_ignores_the_page_does_not_pass(reply, named):
    found = assess_reading(reading_rows(lambda *_: reply))
    assert found.named == named and not found.readable


def test_the_forced_choice_sees_past_a_favourite_name():
    found = assess_reading(reading_rows(boost=lambda *_: 2.0))
    assert (found.named, found.chosen, found.readable) == (0, 8, True)


def test_scores_that_ignore_the_page_do_not_pass():
    rng, rows = np.random.default_rng(0), reading_rows()
    for _ in range(20):
        noisy = rows.assign(log_prob=rows["log_prob"] + rng.normal(size=len(rows)))
        assert not assess_reading(noisy).readable


def test_six_outlets_must_be_read_in_both_skins():
    def readable(sees):
        return assess_reading(reading_rows(lambda o, skin: o * sees(o, skin))).readable

    assert readable(lambda outlet, _: outlet in NAMES[:6])
    assert not readable(lambda outlet, _: outlet in NAMES[:5])
    assert not readable(lambda _, skin: skin == "broadsheet")
