import gzip
import json

import datasets
import pandas as pd
import pytest
from PIL import Image

import credmech as cm
from credmech.images import open_image


def texts(data, **options):
    return [prompt.text for prompt in cm.Source(data, **options)]


def test_a_text_file_gives_a_raw_prompt_for_each_line_that_has_text(tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeffNA\r\n\r\n  é \u2028b\r\nc d e".encode())
    assert texts(tmp_path / "a.txt") == ["NA", "  é \u2028b", "c d e"]
    assert texts(str(tmp_path / "a.txt"), limit=1) == ["NA"]
    assert not any(prompt.chat for prompt in cm.Source(tmp_path / "a.txt"))


def test_running_text_is_cut_into_pieces_without_losing_a_word():
    assert texts(["a b", "c d e f g", "h"], words=3) == ["a b\nc", "d e f", "g\nh"]


def test_a_folder_gives_its_images_in_order_without_hidden_or_other_files(tmp_path):
    (tmp_path / "sub").mkdir()
    for name in ("b.PNG", "a.jpg", "sub/c.png", "._a.jpg", "notes.txt"):
        (tmp_path / name).touch()
    found = list(cm.Source(tmp_path, ask="Who?"))
    assert [(p.text, p.image.name) for p in found] == [
        ("Who?", n) for n in ("a.jpg", "b.PNG", "c.png")
    ]


@pytest.mark.filterwarnings("ignore:.* is empty")
def test_a_data_set_is_read_from_memory_a_folder_or_a_file(tmp_path):
    data = datasets.Dataset.from_dict({"body": ["one", "", None, "two"]})
    data.save_to_disk(tmp_path / "saved")
    datasets.DatasetDict(train=data).save_to_disk(tmp_path / "splits")
    data.to_json(tmp_path / "a.jsonl")
    data.to_parquet(tmp_path / "repo" / "train.parquet")
    paths = [tmp_path / name for name in ("saved", "splits", "a.jsonl", "repo/train.parquet")]
    for given in (data, data.to_iterable_dataset(), *paths, f"hf:{tmp_path / 'repo'}"):
        assert texts(given, text_column="body") == ["one", "two"]


def test_a_records_image_goes_with_its_text_or_with_the_question():
    images = [Image.new("RGB", (8, 8), color) for color in ("red", "blue")]
    data = datasets.Dataset.from_dict({"image": images, "text": ["Mine?", None]})
    found = [(p.text, p.image.getpixel((0, 0))) for p in cm.Source(data, ask="Who?")]
    assert found == [("Mine?", (255, 0, 0)), ("Who?", (0, 0, 255))]


def test_unusable_data_is_named(tmp_path):
    (tmp_path / "a.pkl").write_bytes(b"\x80\x04\x95\x00")
    (tmp_path / "a.tar.gz").touch()
    (tmp_path / "empty").mkdir()
    (tmp_path / "bad.jsonl").write_text("{not json")
    for data, message in [
        (tmp_path / "missing.txt", "no file or folder"),
        (tmp_path / "a.pkl", "not UTF-8"),
        (tmp_path / "a.tar.gz", "Unpack it"),
        (tmp_path / "bad.jsonl", "row 1 is not one JSON object"),
        (tmp_path / "empty", "holds no images"),
        ([{"body": "a"}], r"it has \['body'\]"),
        ([{"text": 3}], "is not text"),
        ([3], "Item 0: .*not a int"),
        ({"train": [], "test": []}, "pick one"),
    ]:
        with pytest.raises(cm.CredmechError, match=message):
            texts(data)


LINES = ["Où est-il, à 5 €?", '"Here," she said.', "NA"]
FRAME = pd.DataFrame({"id": ["a", "b", "c"], "Text": LINES})
WRITERS = {
    "a.ndjson": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "a.jsonl.gz": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "a.json.xz": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "records.txt": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "list.json": lambda path: FRAME.to_json(path, orient="records", indent=2),
    "columns.json": FRAME.to_json,
    "strings.json": lambda path: path.write_text(json.dumps(LINES)),
    "a.csv.zip": FRAME.to_csv,
    "a.tsv.bz2": lambda path: FRAME.to_csv(path, sep="\t"),
    "unicode.txt": lambda path: FRAME.to_csv(path, sep="\t", encoding="utf-16"),
    "a.xlsx": FRAME.to_excel,
    "a.parquet": FRAME.to_parquet,
    "a.feather": FRAME.to_feather,
    "a.txt.gz": lambda path: path.write_bytes(gzip.compress("\n".join(LINES).encode())),
    "utf-16.txt": lambda path: path.write_text("\n".join(LINES), "utf-16"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_corpus_reads_the_same_in_every_form_and_under_any_name(tmp_path, name):
    (tmp_path / f"d1{name}").write_text('{"text": "Another file."}\n')
    WRITERS[name](tmp_path / name)
    assert texts((tmp_path / name).rename(tmp_path / f"d[1]{name}")) == LINES


def test_a_saved_set_and_its_arrow_file_are_read_under_any_name(tmp_path):
    datasets.Dataset.from_pandas(FRAME).save_to_disk(tmp_path / "saved")
    folder = (tmp_path / "saved").rename(tmp_path / "d[1]")
    assert texts(folder) == texts(next(folder.glob("*.arrow"))) == LINES


def test_a_legacy_encoding_is_named(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(LINES), "cp1252")
    with pytest.warns(UserWarning, match="Windows-1252"):
        assert texts(tmp_path / "a.txt") == LINES


def test_a_folder_gives_the_parts_of_a_corpus_in_order(tmp_path):
    for number, line in enumerate(LINES):
        (tmp_path / f"part-{number}.jsonl").write_text(json.dumps({"text": line}))
    (tmp_path / "README.md").write_text("About")
    assert texts(tmp_path) == LINES
    (tmp_path / "LICENSE.txt").write_text("Terms")
    with pytest.raises(cm.CredmechError, match="several kinds: .jsonl, .txt"):
        texts(tmp_path)


def colours(data, **options):
    return [
        (prompt.text, [open_image(image).getpixel((0, 0)) for image in prompt.images()])
        for prompt in cm.Source(data, ask="Who?", **options)
    ]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx", "jsonl", "parquet"])
def test_images_are_kept_and_found_from_the_file_s_folder(tmp_path, suffix, monkeypatch):
    for folder, colour in [("corpus/img", "red"), ("img", "blue")]:
        (tmp_path / folder).mkdir(parents=True)
        Image.new("RGB", (8, 8), colour).save(tmp_path / folder / "a.png")
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame({"text": ["Mine?", None, "Bare"], "Image": ["img/a.png"] * 2 + [None]})
    path = f"corpus/a.{suffix}"
    {
        "csv": frame.to_csv,
        "tsv": lambda path: frame.to_csv(path, sep="\t"),
        "xlsx": frame.to_excel,
        "jsonl": lambda path: frame.to_json(path, orient="records", lines=True),
        "parquet": frame.to_parquet,
    }[suffix](path)
    assert colours(path) == [("Mine?", [(255, 0, 0)]), ("Who?", [(255, 0, 0)]), ("Bare", [])]
    assert colours(frame)[0] == ("Mine?", [(0, 0, 255)])
    with pytest.warns(UserWarning, match="is empty"):
        assert colours(path, image_column=None) == [("Mine?", []), ("Bare", [])]
    (tmp_path / "corpus/img/a.png").unlink()
    with pytest.raises(cm.CredmechError, match=r"row \d: there is no image file"):
        colours(path)


def test_images_inside_a_parquet_file_are_decoded(tmp_path):
    red, blue = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    datasets.Dataset.from_dict({"images": [[red], [blue, red]]}).to_parquet(tmp_path / "a.parquet")
    found = [pixels for _, pixels in colours(tmp_path / "a.parquet")]
    assert found == [[(255, 0, 0)], [(0, 0, 255), (255, 0, 0)]]


def test_a_data_frame_gives_its_text_or_its_prompts():
    assert texts(FRAME) == LINES
    chat = cm.Prompt("Why?")
    first, second = cm.Source(pd.DataFrame({"prompt": [chat, "raw"], "text": "a label"}))
    assert first is chat and (second.text, second.chat) == ("raw", False)


@pytest.mark.parametrize(
    "line, message",
    [
        ('{"body": "b"}', r": .*no column 'text'.*\['body'\]"),
        ('{"text": 5}', ": 'text' is not text"),
        ('{"text": "cut', " is not one JSON object"),
        ('{"text": "half \\ud83d"}', " is not one JSON object.*surrogates"),
        ("[1]", ": .*not a list"),
    ],
)
def test_a_bad_record_is_named_by_its_line(tmp_path, line, message):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n\n' + line)
    with pytest.raises(cm.CredmechError, match=f"a.jsonl, row 3{message}"):
        texts(tmp_path / "a.jsonl")


def test_records_may_differ_in_case_and_an_empty_one_is_named(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"text": null}\n{"TEXT": "b"}\n')
    with pytest.warns(UserWarning, match="row 2 is empty"):
        assert texts(tmp_path / "a.jsonl") == ["a", "b"]


@pytest.mark.parametrize("option", ["text_column", "image_column"])
def test_a_mistyped_column_is_refused_though_the_other_is_there(option):
    record = {"text": "Mine?", "image": Image.new("RGB", (8, 8))}
    with pytest.raises(cm.CredmechError, match="no column 'typo'"):
        texts([record], **{option: "typo"})
