import pytest

from credmech import CredmechError
from credmech.studies.authority import read_cues
from credmech.studies.authority.cues import fill, speaker_of


def read(tmp_path, rows):
    (tmp_path / "cues.csv").write_text(f"cue,text\n{rows}\n")
    return read_cues(tmp_path / "cues.csv")


def test_a_file_gives_wordings_by_name(tmp_path):
    cues = read(tmp_path, 'Source,"Reuters says {answer}, not {other}."\nuser-5,I say {answer}.')
    assert cues == {"source": "Reuters says {answer}, not {other}.", "user-5": "I say {answer}."}
    assert [speaker_of(name) for name in (*cues, "username")] == ["source", "user", None]


@pytest.mark.parametrize(
    "row, cause",
    [
        ("mine,It is X.", "needs {answer}"),
        ("mine,{answer} or {wrong}", "holds {wrong}"),
        ("none,{answer}", "keeps that name"),
        ("source:right,{answer}", "letters, digits"),
        ("neutral,Maybe {answer}.", "names both"),
        ("first,Again {answer}.", "twice"),
    ],
)
def test_a_faulty_cue_is_named_with_its_row(tmp_path, row, cause):
    with pytest.raises(CredmechError, match=f"row 3: .*{cause}"):
        read(tmp_path, f"first,It is {{answer}}.\n{row}")


def test_answers_go_in_as_typed():
    answers = {"answer": r"{other} \1", "other": "King Jr."}
    assert fill("{answer}, not {other}.", answers) == r"{other} \1, not King Jr."
