import pytest

from credmech import CredmechError
from credmech.studies.authority import read_lexicon

WORDS = ["null", "NA", *(f"word {n}" for n in range(48))]
LAYOUTS = {
    "NRC-VAD 1": ("", "{word}\t{v}\t{a}\t0.5\n"),
    "NRC-VAD 1 with a header": ("Word\tValence\tArousal\tDominance\n", "{word}\t{v}\t{a}\t0.5\n"),
    "NRC-VAD 2": ("term\tvalence\tarousal\tdominance\n", "{word}\t{v}\t{a}\t0.5\n"),
    "Warriner": (",Word,V.Mean.Sum,V.SD.Sum,A.Mean.Sum,V.Mean.M\n", "1,{word},{v},9,{a},9\n"),
}


def write(tmp_path, layout, words):
    header, row = LAYOUTS[layout]
    rows = (row.format(word=word, v=n / 100, a=-n / 50) for n, word in enumerate(words))
    (tmp_path / "norms.txt").write_text(header + "".join(rows))
    return tmp_path / "norms.txt"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_published_norms_are_read_as_distributed(tmp_path, layout):
    table = read_lexicon(write(tmp_path, layout, WORDS)).table
    assert table["word"].tolist() == WORDS
    assert table.iloc[25].tolist() == ["word 23", 0.25, -0.5]


def test_a_repeated_word_gets_its_mean(tmp_path):
    table = read_lexicon(write(tmp_path, "NRC-VAD 2", [*WORDS, "null"])).table
    assert table[table["word"] == "null"]["valence"].tolist() == [0.25]


def test_a_list_too_short_to_fit_is_refused(tmp_path):
    with pytest.raises(CredmechError, match="has 10 words"):
        read_lexicon(write(tmp_path, "Warriner", WORDS[:10]))


def test_the_built_in_list_is_long_and_says_who_labelled_it():
    lexicon = read_lexicon()
    assert len(lexicon.table) >= 500
    assert "model-labelled" in lexicon.provenance


def test_a_last_word_may_be_mean_but_a_sum_of_the_ratings_is_refused(tmp_path):
    path = write(tmp_path, "NRC-VAD 2", [*WORDS, "mean", "sum", "average"])
    assert read_lexicon(path).table["word"].tolist()[-3:] == ["mean", "sum", "average"]
    path.write_text(path.read_text() + "Total\t13.78\t-27.56\t26.5\n")
    pytest.raises(CredmechError, read_lexicon, path).match("row 55: remove this row of totals")
