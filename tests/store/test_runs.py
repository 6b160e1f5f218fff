import json
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

from credmech.errors import CredmechError
from credmech.store.runs import open_run, read_run

SETTINGS = {"model": {"name": "tiny", "dtype": "float32"}, "seed": 0}


def squares(items):
    return pd.DataFrame({"item": items, "square": [item**2 for item in items]})


def never(*_):
    raise AssertionError("finished work was done again")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def stop_at_six(folder):
    def compute(items):
        if 6 in items:
            raise KeyboardInterrupt
        return squares(items)

    with pytest.raises(KeyboardInterrupt), open_run(folder, "sweep", SETTINGS) as run:
        run.rows("squares", range(10), compute, chunk_size=3)


def test_a_stopped_run_keeps_its_chunks_even_with_another_chunk_size(tmp_path):
    stop_at_six(tmp_path)
    seen = []
    with open_run(tmp_path, "sweep", SETTINGS) as run:
        rows = run.rows("squares", range(10), lambda c: seen.append(c) or squares(c), chunk_size=4)
    assert seen == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9]]
    pd.testing.assert_frame_equal(rows, squares(list(range(10))))


def test_rows_read_back_exactly(tmp_path):
    table = pd.DataFrame(
        {
            "text": ["None", "NA", "007", "", "null", "=1+1\r\n", None, None],
            "double": [0.1 + 0.2, 5e-324, np.nan, np.inf, -0.0, 1 / 3, 1e300, 2.0],
            "single": np.linspace(0, 1, 8, dtype=np.float32),
            "whole": [2**62 + n for n in range(8)],
            "flag": [True, False] * 4,
        }
    )
    with open_run(tmp_path, "sweep", SETTINGS) as run:
        run.rows("all", range(8), lambda chunk: table.iloc[chunk], chunk_size=3)
    pd.testing.assert_frame_equal(read_run(tmp_path).read_rows("all"), table, check_exact=True)


def test_chunks_without_rows_do_not_change_the_types(tmp_path):
    with open_run(tmp_path, "sweep", SETTINGS) as run:
        rows = run.rows("few", range(4), lambda c: squares([i for i in c if i > 1]), chunk_size=2)
        assert run.rows("none", [], never).empty
    pd.testing.assert_frame_equal(rows, squares([2, 3]))


def test_tensors_and_notes_with_depends_on_are_computed_once(tmp_path):
    whole = torch.randn(5, 3, generator=torch.Generator().manual_seed(0))
    first = (lambda chunk: {"x": whole[chunk]}), (lambda: {"layers": (1, np.int64(2))})
    for tensors, note in [first, (never, never)]:
        with open_run(tmp_path, "sweep", SETTINGS) as run:
            saved = run.tensors("acts/last", range(5), tensors, 2, depends_on=())
            assert torch.equal(saved["x"], whole)
            assert run.note("choice", note, depends_on=()) == {"layers": [1, 2]}
    assert read_run(tmp_path).stages == ["acts/last"]


def test_the_manifest_shows_settings_and_versions(tmp_path):
    with open_run(tmp_path, "sweep", SETTINGS):
        manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert (manifest["format_version"], manifest["command"]) == (3, "sweep")
    assert manifest["settings"] == SETTINGS
    assert manifest["versions"]["pandas"] == pd.__version__


@pytest.mark.parametrize(
    "command, change, message",
    [
        ("sweep", {"seed": 1}, "seed was 0 and is now 1"),
        ("sweep", {"model": {"name": "tiny", "dtype": "bfloat16"}}, 'model.dtype was "float32"'),
        ("sweep", {"quick": None}, "quick was not set and is now null"),
        ("other", {}, 'the command was "sweep" and is now "other"'),
    ],
)
def test_another_run_is_refused_by_name_and_nothing_changes(tmp_path, command, change, message):
    stop_at_six(tmp_path)
    before = contents(tmp_path)
    with (
        pytest.raises(CredmechError, match=message),
        open_run(tmp_path, command, SETTINGS | change),
    ):
        pass
    assert contents(tmp_path) == before


@pytest.mark.parametrize("items", [range(11), range(1, 11), range(9, -1, -1), np.arange(1, 11)])
def test_other_items_are_not_answered_from_old_rows(tmp_path, items):
    stop_at_six(tmp_path)
    with open_run(tmp_path, "sweep", SETTINGS) as run, pytest.raises(CredmechError, match="items"):
        run.rows("squares", items, squares)


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json"])
def test_a_folder_with_foreign_files_is_left_as_it_is(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(CredmechError, match=name), open_run(tmp_path, "sweep", SETTINGS):
        pass
    assert contents(tmp_path) == {tmp_path / name: b"{}"}


def test_a_file_is_not_a_run_folder(tmp_path):
    (tmp_path / "a").touch()
    with pytest.raises(CredmechError, match="Cannot use"), open_run(tmp_path / "a", "sweep", {}):
        pass


def test_a_run_has_one_writer_and_any_number_of_readers(tmp_path):
    with open_run(tmp_path, "sweep", SETTINGS) as run:
        with (
            pytest.raises(CredmechError, match="Another run"),
            open_run(tmp_path, "sweep", SETTINGS),
        ):
            pass
        assert read_run(tmp_path).settings == SETTINGS
    with pytest.raises(CredmechError, match="only inside"):
        run.write_note("late", 1)


def test_an_unfinished_stage_is_never_read_as_whole(tmp_path):
    stop_at_six(tmp_path)
    run = read_run(tmp_path)
    assert not run.has("squares")
    with pytest.raises(CredmechError, match="2 of its 4 chunks"):
        run.read_rows("squares")


def test_a_damaged_chunk_is_named_and_can_be_redone(tmp_path):
    stop_at_six(tmp_path)
    chunk = tmp_path / "chunks" / "squares" / "00000003.parquet"
    chunk.write_bytes(chunk.read_bytes()[:100])
    with open_run(tmp_path, "sweep", SETTINGS) as run:
        with pytest.raises(CredmechError, match="00000003.parquet is damaged"):
            run.rows("squares", range(10), squares)
        chunk.unlink()
        assert run.rows("squares", range(10), squares)["item"].tolist() == list(range(10))


def test_a_column_of_mixed_types_is_refused(tmp_path):
    with open_run(tmp_path, "sweep", {}) as run, pytest.raises(CredmechError, match="one plain"):
        run.rows("mixed", [1, "all"], lambda chunk: pd.DataFrame({"layer": chunk}))


def edit_manifest(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_newer_format_is_refused(tmp_path):
    stop_at_six(tmp_path)
    edit_manifest(tmp_path, format_version=4)
    with pytest.raises(CredmechError, match="version 4.*Upgrade"):
        read_run(tmp_path)


def test_going_on_with_other_library_versions_warns_and_records_both(tmp_path):
    stop_at_six(tmp_path)
    edit_manifest(tmp_path, versions={"torch": "0.4"})
    with pytest.warns(UserWarning, match="torch 0.4"), open_run(tmp_path, "sweep", SETTINGS):
        pass
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert manifest["versions"] == {"torch": "0.4"}
    assert [versions["pandas"] for versions in manifest["resumed_with"]] == [pd.__version__]


KILLED_RUN = """
import os, signal, sys
import pandas as pd
from credmech.store.runs import open_run

writes = iter(range(int(sys.argv[2]), -1, -1))
os.fsync = lambda descriptor: next(writes) or os.kill(os.getpid(), signal.SIGKILL)
with open_run(sys.argv[1], "sweep", {}) as run:
    run.rows("items", range(6), lambda chunk: pd.DataFrame({"item": chunk}), 2, depends_on=())
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "writes, left",
    [(0, [0, 2, 4]), (1, [0, 2, 4]), (3, [2, 4])],
    ids=["manifest", "stage", "second chunk"],
)
def test_a_run_killed_while_writing_resumes(tmp_path, writes, left):
    killed = subprocess.run([sys.executable, "-c", KILLED_RUN, tmp_path, str(writes)])
    assert killed.returncode == -signal.SIGKILL
    assert list(tmp_path.rglob("*partial"))
    seen = []

    def compute(chunk):
        seen.append(chunk[0])
        return pd.DataFrame({"item": chunk})

    with open_run(tmp_path, "sweep", {}) as run:
        rows = run.rows("items", range(6), compute, 2, depends_on=())
    assert (seen, rows["item"].tolist()) == (left, list(range(6)))
    assert not list(tmp_path.rglob("*partial"))
