import bz2
import gzip
import lzma
import warnings
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from credmech.errors import CredmechError
from credmech.sae.training.recipes import read_recipe
from credmech.store.tables import read_table, user_files
from credmech.store.tables.user_files import read_lines
from credmech.studies.brand.inputs import read_articles
from credmech.studies.brand.outlet_table import read_outlets

PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
}
TEXT = "".join(f"Line {n}, café\n" for n in range(5000))


def lines_of(tmp_path, data, name="a.txt"):
    (tmp_path / name).write_bytes(data)
    return "".join(read_lines(tmp_path / name))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text", ["€", "½\n北京", "What is it?,€\nñ", '<meta charset="windows-1252">é', "😀😀", "abc"]
)
def test_unicode_is_never_taken_for_a_legacy_encoding(tmp_path, text, encoding):
    with warnings.catch_warnings(action="error"):
        assert lines_of(tmp_path, text.encode(encoding)) == text


@pytest.mark.parametrize("text", ["a,b\n£5", "What’s São Paulo?", "«\xa0café\xa0»", "„Fuß“", "é"])
def test_windows_1252_is_read_and_named(tmp_path, text):
    with pytest.warns(UserWarning, match="a.txt is not UTF-8, and is read as Windows-1252"):
        assert lines_of(tmp_path, text.encode("cp1252")) == text


@pytest.mark.parametrize(
    "data",
    [
        ("Столица Франции?,Париж,Лион\n" * 9).encode("cp1251"),
        ("中国的首都是哪里?,北京,上海\n" * 9).encode("gbk"),
        "Zürich\n".encode() + "Genève\n".encode("cp1252"),
        "plain words\n".encode("utf-16-le"),
        gzip.compress(b"packed, with no suffix to say so"),
    ],
    ids=["Cyrillic", "Chinese", "mixed", "no byte-order mark", "binary"],
)
def test_what_would_be_garbled_is_refused(tmp_path, data):
    with pytest.raises(CredmechError, match="not UTF-8, UTF-16 or Windows-1252"):
        lines_of(tmp_path, data)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("suffix", PACKERS)
def test_a_packed_file_is_read_whole_or_not_at_all(tmp_path, suffix, streamed, monkeypatch):
    if streamed:
        monkeypatch.setattr(user_files, "_ANY_ENCODING_BYTES", 100)
    one = PACKERS[suffix](TEXT.encode())
    assert lines_of(tmp_path, one + one, f"a.txt.{suffix}") == TEXT + TEXT
    for damaged in (one[: len(one) // 2], b"not packed at all"):
        with pytest.raises(CredmechError, match=f"Cannot read .*a.txt.{suffix}"):
            lines_of(tmp_path, damaged, f"a.txt.{suffix}")


def test_a_zip_is_read_if_it_holds_one_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("rows.jsonl", '{"a": "x"}\n')
        archive.writestr("__MACOSX/._rows.jsonl", "")
    assert read_table(tmp_path / "a.zip", ["a"])["a"].tolist() == ["x"]
    with zipfile.ZipFile(tmp_path / "a.zip", "a") as archive:
        archive.writestr("more.jsonl", '{"a": "y"}\n')
    with pytest.raises(CredmechError, match="holds 2 files"):
        read_table(tmp_path / "a.zip", ["a"])


def test_a_streamed_file_must_be_utf_8_and_have_lines_that_fit(tmp_path, monkeypatch):
    monkeypatch.setattr(user_files, "_ANY_ENCODING_BYTES", 100)
    monkeypatch.setattr(user_files, "MAX_BYTES", 1000)
    with pytest.raises(CredmechError, match="is not UTF-8, as a file over"):
        lines_of(tmp_path, TEXT.encode("cp1252"))
    with pytest.raises(CredmechError, match="A line of .* is too large"):
        lines_of(tmp_path, b"x" * 1001)


def any_table(path):
    return read_table(path, ["a"])


@pytest.mark.parametrize(
    ("read", "name"),
    [
        *((read, "a.toml") for read in (read_recipe, read_outlets, read_articles)),
        *((any_table, f"a.{suffix}") for suffix in ("csv", "jsonl", "xlsx", "parquet")),
    ],
)
def test_a_file_over_the_limit_is_refused(tmp_path, read, name):
    with open(tmp_path / name, "wb") as file:
        file.truncate(256 * 2**20 + 1)
    with pytest.raises(CredmechError, match="too large.* 256 MiB"):
        read(tmp_path / name)


def test_the_limit_holds_for_the_unpacked_size(tmp_path, monkeypatch):
    monkeypatch.setattr(user_files, "MAX_BYTES", 10_000)
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"a\n" + b"x\n" * 10_000))
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", " " * 20_000)
    pq.write_table(pa.table({"a": ["x" * 100] * 1000}), tmp_path / "a.parquet")
    for name in ("a.csv.gz", "a.xlsx", "a.parquet"):
        assert (tmp_path / name).stat().st_size < 10_000
        with pytest.raises(CredmechError, match="too large"):
            any_table(tmp_path / name)
