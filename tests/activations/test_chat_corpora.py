"""Corpora of chats, and blank records, in every format."""

import base64
import io
import json

import datasets
import pandas as pd
import pytest
from PIL import Image

import credmech as cm
from tests.support import shared

pytestmark = pytest.mark.filterwarnings("ignore:.* is empty")


def say(role, content, **more):
    return {"role": role, "content": content, **more}


CHATS = [
    [say("system", "Be brief."), say("user", 'Où est "it"?\nIt\'s {1}'), say("assistant", "NA")],
    [say("user", "[1, 2]"), say("assistant", "No."), say("user", "Why?")],
]
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
SHAREGPT = [[{"from": SPEAKERS[m["role"]], "value": m["content"]} for m in chat] for chat in CHATS]


def as_json(frame):
    return frame.map(lambda cell: json.dumps(cell) if isinstance(cell, list) else cell)


def as_set(frame):
    return datasets.Dataset.from_pandas(frame)


def bare(frame):
    return frame.iloc[:, 1].tolist()


WRITERS = {
    "a.jsonl.gz": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "records.txt": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "list.json": lambda frame, path: frame.to_json(path, orient="records", indent=2),
    "columns.json": pd.DataFrame.to_json,
    "bare.json": lambda frame, path: path.write_text(json.dumps(bare(frame))),
    "bare.jsonl": lambda frame, path: path.write_text("\n".join(map(json.dumps, bare(frame)))),
    "python.csv": pd.DataFrame.to_csv,
    "json.tsv": lambda frame, path: as_json(frame).to_csv(path, sep="\t"),
    "json.xlsx": lambda frame, path: as_json(frame).to_excel(path),
    "a.parquet": pd.DataFrame.to_parquet,
    "json.parquet": lambda frame, path: as_json(frame).to_parquet(path),
    "a.feather": pd.DataFrame.to_feather,
    "saved": lambda frame, path: as_set(frame).save_to_disk(path),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(
    ("column", "given"), [("messages", CHATS), ("Conversations", SHAREGPT), ("chosen", CHATS)]
)
def test_chats_read_alike_in_every_format_and_blank_ones_are_skipped(tmp_path, name, column, given):
    blank = [{key: " " if key in ("content", "value") else v for key, v in given[1][0].items()}]
    rows = [[], given[0], None, blank, given[1]]
    WRITERS[name](pd.DataFrame({"id": list("abcde"), column: rows}), tmp_path / name)
    for text_column in {column, "chosen" if column == "chosen" else "text"}:
        source = cm.Source(tmp_path / name, text_column=text_column)
        assert list(source) == list(map(cm.Prompt, CHATS))


@pytest.mark.parametrize("column", ["messages", "chosen"])
def test_chats_that_numpy_printed_into_a_csv_are_refused_with_the_cause(tmp_path, column):
    as_set(pd.DataFrame({column: CHATS})).to_csv(tmp_path / "a.csv")
    with pytest.raises(cm.CredmechError, match="row 2: .*NumPy array.*to_json"):
        list(cm.Source(tmp_path / "a.csv", text_column=column))


@pytest.mark.parametrize("name", [*WRITERS, "datasets.csv"])
def test_blank_texts_are_skipped_in_every_format(tmp_path, name):
    frame = pd.DataFrame({"id": list("abcde"), "text": ["", "one", None, " \n", "two"]})
    WRITERS.get(name, lambda frame, path: as_set(frame).to_csv(path))(frame, tmp_path / name)
    assert [prompt.text for prompt in cm.Source(tmp_path / name)] == ["one", "two"]


def test_a_blank_item_is_named_and_hides_no_mistyped_column():
    with pytest.warns(UserWarning, match="Item 0 is empty"):
        assert [prompt.text for prompt in cm.Source(["", None, {}, "a"])] == ["a"]
    with pytest.raises(cm.CredmechError, match="Item 1: .*no column 'typo'"):
        list(cm.Source([None, {"text": "a"}], image_column="typo"))


def test_a_file_may_be_one_chat_and_a_text_that_spells_one_stays_text(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"system": "Be brief.", "messages": CHATS[0][1:]}))
    (tmp_path / "b.json").write_text(json.dumps(SHAREGPT[1], indent=2))
    assert list(cm.Source(tmp_path)) == list(map(cm.Prompt, CHATS))
    (raw,) = cm.Source([{"text": json.dumps(CHATS[0]), "messages": CHATS[1]}])
    assert raw == cm.Prompt(json.dumps(CHATS[0]), chat=False)


def test_each_chat_keeps_its_own_tools(tmp_path):
    tools = [[{"name": "f", "parameters": {"a": {"type": "string"}}}], [{"name": "g"}], []]
    records = [{"messages": CHATS[0], "tools": own} for own in tools]
    datasets.Dataset.from_list(records).to_parquet(tmp_path / "chats.parquet")
    as_text = [record | {"tools": json.dumps(record["tools"])} for record in records]
    for source in (records, as_text, tmp_path / "chats.parquet"):
        assert [prompt.tools for prompt in cm.Source(source)] == [*tools[:2], None]


def calling(arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return [say("user", "Go"), say("assistant", "", tool_calls=[call]), say("tool", "7")]


def test_tool_calls_reach_the_template_with_their_own_arguments_as_a_dict(tmp_path):
    arguments = [{"n": 1}, {"city": "Rome"}]
    frame = pd.DataFrame({"messages": [calling(each) for each in arguments]})
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    openai = [[m | {"weight": 1} for m in calling(json.dumps(each))] for each in arguments]
    speakers = ["human", "function_call", "observation"]
    values = [["Go", json.dumps({"name": "f", "arguments": each}), "7"] for each in arguments]
    sharegpt = [
        [{"from": s, "value": v} for s, v in zip(speakers, row, strict=True)] for row in values
    ]
    files = [tmp_path / "a.parquet", tmp_path / "a.jsonl"]
    for data in (*files, openai, sharegpt):
        texts = [json.dumps(prompt.text, sort_keys=True) for prompt in cm.Source(data)]
        assert texts == [json.dumps(calling(each), sort_keys=True) for each in arguments]
    assert list(cm.Source(pd.read_parquet(files[0]))) == list(cm.Source(openai))


def test_a_chats_images_go_where_it_marks_them():
    red = Image.new("RGB", (8, 8), "red")
    red.save(file := io.BytesIO(), "PNG")
    url = {"url": "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()}
    ask = {"type": "text", "text": "Who?"}
    records = [
        {"conversations": [{"from": "human", "value": "Who?\n<image>"}], "image": red},
        {"messages": [say("user", [ask, {"type": "image", "text": None}])], "images": [red]},
        {"messages": [say("user", [ask, {"type": "image_url", "image_url": url}])]},
    ]
    expected = cm.Prompt([say("user", [ask, {"type": "image", "image": red}])])
    assert list(cm.Source(records)) == [expected] * 3
    (unmarked,) = cm.Source([{"messages": [say("user", "Who?")], "image": red}])
    assert unmarked == cm.Prompt("Who?", red)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"conversations": [{"from": "narrator", "value": "a"}]}, "'from' one of"),
        ({"messages": json.dumps(CHATS[0])[:-9]}, "not a complete list"),
        ({"messages": calling('{"n": ')}, "cannot read a tool call's arguments"),
        ({"messages": CHATS[0], "tools": "[{"}, "cannot read tools as JSON"),
        ({"messages": [say("user", [{"type": "image"}])]}, "1 placeholders for 0 images"),
        (
            {"messages": [say("user", [{"type": "image", "url": "https://a.invalid"}])]},
            "downloaded",
        ),
        ({"messages": ["a", "b"]}, "not text or a chat"),
    ],
)
def test_a_chat_that_cannot_be_read_whole_is_named(record, message):
    with pytest.raises(cm.CredmechError, match=f"Item 0: .*{message}"):
        list(cm.Source([record]))


def test_a_store_of_chats_has_the_templates_tokens(tmp_path):
    model, chat = shared("olmo2"), CHATS[1]
    (tmp_path / "a.jsonl").write_text(json.dumps({"conversations": SHAREGPT[1]}))
    store = cm.collect(model, tmp_path / "a.jsonl", layers=0, out=tmp_path / "store")
    expected = model.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert store.provenance()["token_id"].tolist() == expected


def test_a_frame_gives_its_chats_as_its_file_does_unless_it_holds_prompts(tmp_path):
    frame = pd.DataFrame({"prompt": ["a", "b"], "messages": CHATS})
    frame.to_parquet(path := tmp_path / "a.parquet")
    assert list(cm.Source(frame)) == list(cm.Source(path)) == list(map(cm.Prompt, CHATS))
    assert [prompt.text for prompt in cm.Source(frame, text_column="prompt")] == ["a", "b"]
    assert list(cm.Source(frame.assign(prompt=cm.Prompt("c")))) == [cm.Prompt("c")] * 2
