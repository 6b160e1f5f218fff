"""What pandas 2 and 3 do differently. `.ci/floors` runs these under pandas 2."""

import datetime
from math import nan

import pandas as pd

from credmech import plots
from credmech.report import Table
from credmech.store.digests import digest
from credmech.store.tables.csv_files import write_csv
from credmech.studies.brand.override import estimate_override
from tests.studies.brand.test_override import planted


def test_missing_text_and_times_have_one_digest():
    assert digest(pd.Series(["a", None])) == digest(["a", nan])
    assert digest(pd.to_datetime(["2020-01-02"])) == digest([datetime.datetime(2020, 1, 2)])
    assert digest(pd.to_timedelta(["2h"])) == digest([datetime.timedelta(hours=2)])
    a, b = (pd.to_datetime([f"2020-01-02 00:00:00.00000000{n}"]) for n in (1, 2))
    assert digest(a) != digest(b)


def test_a_number_as_a_header_stays_whole_above_floats(tmp_path):
    write_csv(pd.DataFrame({7: [0.5]}), tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_text() == "7\n0.5\n"


def test_an_unused_category_is_not_drawn():
    tier = pd.Categorical(["low"], ["high", "low"])
    figure = plots.bars(pd.DataFrame({"x": ["a"], "y": [1.0], "tier": tier}), "x", "y", "tier")
    assert [trace.name for trace in figure.data] == ["low"]


def test_a_table_in_a_report_does_not_follow_later_changes_to_its_frame():
    rows = pd.DataFrame({"score": [1.0]})
    table = Table(rows)
    rows.loc[0, "score"] = 2.0
    assert table.rows["score"].tolist() == [1.0]


def test_an_override_is_the_same_for_categorical_columns():
    rows = planted(2, 1)
    kinds = dict.fromkeys(["tier", "outlet", "article", "content"], "category")
    assert estimate_override(rows.astype(kinds)).beta_cue == estimate_override(rows).beta_cue
