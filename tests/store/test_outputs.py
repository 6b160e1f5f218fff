import pytest

from credmech.errors import CredmechError
from credmech.store.outputs import writing_outputs


def write(folder, obsolete=(), **texts):
    with writing_outputs(folder, obsolete) as drafts:
        for name, text in texts.items():
            (drafts / name).write_text(text)


def texts(folder):
    return {path.name: path.read_text() for path in folder.glob("[!.]*")}


def test_our_files_are_replaced_and_removed_and_the_users_stay(tmp_path):
    write(tmp_path, a="1", b="1", edited="1")
    for name in ("mine", "edited"):
        (tmp_path / name).write_text("mine")
    write(tmp_path, ["b", "mine", "edited", "never"], a="2")
    assert texts(tmp_path) == {"a": "2", "mine": "mine", "edited": "mine"}


@pytest.mark.parametrize("name", ["b", "c"], ids=["edited", "the user's own"])
def test_a_file_in_the_way_is_named_and_nothing_changes(name, tmp_path):
    write(tmp_path, a="1", b="1")
    (tmp_path / name).write_text("mine")
    before = texts(tmp_path)
    with pytest.raises(CredmechError, match=f"/{name} was not written by credmech"):
        write(tmp_path, a="2", b="2", c="2")
    assert texts(tmp_path) == before and not list(tmp_path.glob("*partial"))
