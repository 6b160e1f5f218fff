"""Prompts from a corpus, a folder of images or a `datasets` set, read as they are needed."""

import contextlib
import io
import itertools
import json
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from credmech.activations import chats
from credmech.arguments import as_whole
from credmech.errors import CredmechError
from credmech.prompts import Prompt
from credmech.prompts.images import ImageLike
from credmech.store import tables
from credmech.store.files import IMAGE_SUFFIXES
from credmech.store.tables import records, sheets, user_files

_TABLES = (*sheets.DELIMITED, *sheets.WORKBOOKS)
_CORPORA = (".txt", *_TABLES, *records.JSON, *records.COLUMNAR)
_HUB = "hf:"
_COLUMN_WITHIN = 100


class _Item(NamedTuple):
    """A prompt, text or record; its place, for a message; and where its images' paths start.

    Arrow pads a record with nulls for the fields that only others have.
    """

    value: Any
    place: str
    folder: Path = Path()
    from_arrow: bool = False


@dataclass(frozen=True)
class Source:
    """Data as prompts: `for prompt in Source("corpus.txt", limit=1000)`. It can be read again.

    Args:
        data: A text file, one raw prompt a line; a JSON Lines, JSON, Parquet, Arrow, CSV, TSV or
            `.xlsx` file; any of these compressed; a folder of such files, or of images; a folder
            from `save_to_disk`; `"hf:owner/name"` to stream a set's train split; a `datasets`
            set; a DataFrame; or any iterable of prompts, strings, chats or records.
        ask: The question that goes with an image that has no text of its own.
        text_column: The column of a record's text or chat, in any letter case. By default a record
            with no text gives the chat in its `messages`, `conversations` or `conversation`.
        image_column: The column of a record's image, or None to leave images out. A path in a
            file starts from that file's folder.
        words: Join and cut raw text into pieces of at most this many words, for text whose lines
            are very short or longer than the model's context.
        limit: Stop after this many prompts.
    """

    data: str | os.PathLike[str] | Iterable[Any]
    _: KW_ONLY
    ask: str = "Describe this image."
    text_column: str = "text"
    image_column: str | None = "image"
    words: int | None = None
    limit: int | None = None

    def __post_init__(self) -> None:
        for name in ("words", "limit"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, as_whole(value, name, 1))
        if isinstance(self.data, Mapping):
            raise CredmechError(f"The data has the parts {list(self.data)}; pick one of them.")
        if isinstance(self.data, str | os.PathLike) and not (
            os.fspath(self.data).startswith(_HUB) or os.path.exists(self.data)
        ):
            raise CredmechError(f"There is no file or folder {os.fspath(self.data)!r:.200}.")

    def __iter__(self) -> Iterator[Prompt]:
        prompts = self._prompts()
        if self.words is not None:
            prompts = _pieces(prompts, self.words)
        for prompt in itertools.islice(prompts, self.limit):
            yield Prompt(prompt, chat=False) if isinstance(prompt, str) else prompt

    def count(self) -> int | None:
        """About how many prompts there are, or None. Only what lies on disk is read to tell."""
        if isinstance(self.data, str | os.PathLike):
            is_on_disk = os.path.isfile(self.data) or os.path.isdir(self.data)
            return sum(1 for _ in self) if is_on_disk else self.limit
        if isinstance(self.data, list | tuple | pd.DataFrame) and self.words is None:
            return min(len(self.data), self.limit or len(self.data))
        return self.limit

    @property
    def _columns(self) -> dict[str, list[str]]:
        """The names that a record's text, image and chat may go by, best first."""
        labelled = self.text_column == "text" and _is_frame_of_prompts(self.data)
        images = ["image", "images", "image_path"] if self.image_column == "image" else []
        return {
            "text": ["prompt", "text"] if labelled else [self.text_column],
            "image": images or ([self.image_column] if self.image_column else []),
            "chat": chats.COLUMNS if self.text_column == "text" else [],
        }

    def _prompts(self) -> Iterator[Prompt | str]:
        columns, warned = self._columns, False
        for item in self._with_named_columns(iter(self._items())):
            if prompt := self._prompt(item, columns):
                yield prompt
            elif not warned:
                warned = True
                warnings.warn(f"{item.place} is empty. All such records are skipped.", stacklevel=2)

    def _with_named_columns(self, items: Iterator[_Item]) -> Iterator[_Item]:
        """Refuse a mistyped column, which would leave each record without its text or image."""
        named = {self.text_column, self.image_column or "image"} - {"text", "image"}
        head: list[_Item] = []
        while named and len(head) < _COLUMN_WITHIN and (item := next(items, None)):
            head.append(item)
            if isinstance(item.value, Mapping):
                named = {name for name in named if not _fields(item.value, [name])}
            elif not _is_empty(item.value):
                named = set()
        if named and (first := next((item for item in head if not _is_empty(item.value)), None)):
            raise _no_column(first, sorted(named))
        return itertools.chain(head, items)

    def _items(self) -> Iterable[_Item]:
        data: Any = [self.data] if isinstance(self.data, Prompt) else self.data
        if isinstance(data, pd.DataFrame):
            if not data.columns.is_unique:
                raise CredmechError(f"The DataFrame has a column twice: {list(data.columns)}.")
            data = data.to_dict("records")
        if not isinstance(data, str | os.PathLike):
            is_set = type(data).__module__.startswith("datasets.")
            return (_Item(value, f"Item {n}", from_arrow=is_set) for n, value in enumerate(data))
        name, path = os.fspath(data), Path(data)
        if name.startswith(_HUB) or _is_saved_set(path):
            return _data_set(name)
        files = _files(path) if path.is_dir() else [path]
        return itertools.chain.from_iterable(map(self._file, files))

    def _file(self, path: Path) -> Iterator[_Item]:
        kind = user_files.format_of(path)
        found: Iterable[tuple[int, Any]]
        if kind in IMAGE_SUFFIXES:
            found = [(1, Prompt(self.ask, path))]
        elif kind in records.COLUMNAR:
            found = records.columnar_records(path, whole=False)
        elif kind in _TABLES:
            found = self._table(path)
        elif kind == ".tar" or path.suffix.lower() == ".tgz":
            raise CredmechError(f"{path} is an archive. Unpack it, and give a file or the folder.")
        else:
            found = self._text(path, kind in records.JSON)
        is_arrow = kind in records.COLUMNAR
        return (_Item(value, f"{path}, row {row}", path.parent, is_arrow) for row, value in found)

    def _table(self, path: Path) -> Iterable[tuple[int, Any]]:
        columns = {names[0]: names[1:] for names in self._columns.values() if names}
        table = tables.read_table(path, [], columns | {"system": [], "tools": []}, totals="keep")
        return table[table.attrs["found"]].to_dict("index").items()

    def _text(self, path: Path, is_json: bool) -> Iterable[tuple[int, Any]]:
        """Lines of text, unless the first shows records or a table under another suffix."""
        lines = user_files.read_lines(path)
        head = []
        for line in lines:
            head.append(line)
            if line.strip():
                break
        first, lines = "".join(head[-1:]), itertools.chain(head, lines)
        names = [name for names in self._columns.values() for name in names]
        with contextlib.suppress(ValueError, RecursionError):
            if not is_json and first[:1] in ("{", "["):
                value = json.loads(first)
                is_json = bool(_fields(value, names)) if first[0] == "{" else chats.is_chat(value)
        if is_json:
            return records.json_records(lines, path, json.loads, self._is_one_chat)
        # Excel saves "Unicode text" as .txt.
        if "\t" in first and _fields(dict.fromkeys(first.split("\t")), names):
            return self._table(path)
        return ((row, line.rstrip("\n")) for row, line in enumerate(lines, 1) if line.strip())

    def _is_one_chat(self, value: Any) -> bool:
        """Whether a JSON document is a chat or a record with one, and no list of records."""
        if isinstance(value, dict):
            fields = _fields(value, [self.text_column, *self._columns["chat"]])
            return any(chats.is_chat(value[field]) for field in fields)
        return chats.is_chat(value) and not _fields(value[0], [self.text_column])

    def _prompt(self, item: _Item, columns: Mapping[str, Sequence[str]]) -> Prompt | str | None:
        """None for an empty record."""
        if _is_empty(item.value):
            return None
        if isinstance(item.value, Prompt | str):
            return item.value
        if chats.is_chat(item.value):
            return _chat(item.value, [], item._replace(value={}))
        if not isinstance(item.value, Mapping):
            kind = type(item.value).__name__
            raise CredmechError(
                f"{item.place} is a {kind}; give a Prompt, a str, a chat or a record."
            )
        if not any(_fields(item.value, names) for names in columns.values()):
            raise _no_column(item, [names[0] for names in columns.values() if names])
        text, image = _value(item, columns["text"]), _value(item, columns["image"])
        if isinstance(text, Prompt):
            return text
        column = self.text_column
        if text is None and (text := _value(item, columns["chat"])) is not None:
            column = _fields(item.value, columns["chat"])[0]
        if isinstance(text, str) and column != "text":
            text = _cell(text, column, item)
        images = _images(image, item)
        if chats.is_chat(text):
            return _chat(text, images, item)
        if not isinstance(text, str | None):
            raise CredmechError(f"{item.place}: {column!r} is not text or a chat: {text!r:.80}")
        if images:
            return Prompt(text or self.ask, images if len(images) > 1 else images[0])
        return text


def _is_frame_of_prompts(data: Any) -> bool:
    """Beside a column of chats, a `prompt` of plain text is their first question, as in a file."""
    if not isinstance(data, pd.DataFrame):
        return False
    has_chats = _fields(dict.fromkeys(data.columns), chats.COLUMNS)
    return not has_chats or any(isinstance(cell, Prompt) for cell in data.get("prompt", ()))


def _cell(text: str, column: str, item: _Item) -> Any:
    """The chat that a table's cell spells, None for `[]`, or else its text."""
    value = chats.from_cell(text)
    if value == [] or chats.is_chat(value):
        return value or None
    is_meant = tables.column_key(column) in chats.COLUMNS or chats.MESSAGE_KEY.search(text)
    if is_meant and chats.LIST_OF_OBJECTS.match(text):
        raise CredmechError(
            f"{item.place}: {column!r} is no whole list of messages: {text!r:.80}. It may be cut "
            "off, or a NumPy array as it prints, with no commas, which is what a data set's to_csv "
            "writes. Save it with to_json or to_parquet."
        )
    return text


def _chat(turns: Any, images: list[ImageLike], item: _Item) -> Prompt | None:
    if item.from_arrow or isinstance(turns, np.ndarray):
        turns = chats.without_padding(turns)
    tools = _value(item, ["tools"])
    try:
        if tools is not None and not (isinstance(tools, str) and tools == "[]"):
            raise CredmechError(
                "a chat cannot have 'tools' of its own. Remove that column, and load the model "
                'with template_kwargs={"tools": ...} for all chats.'
            )
        return chats.chat_prompt(
            turns, _value(item, ["system"]), images, lambda source: _images(source, item)
        )
    except CredmechError as error:
        reason = str(error).removeprefix(f"{item.place}: ")
        raise CredmechError(f"{item.place}: {reason}") from error


def _fields(record: Mapping[Any, Any], names: Sequence[str]) -> list[Any]:
    """The fields that have the first of `names` to be there, its exact spelling first."""
    for name in names:
        key = tables.column_key(name)
        if found := [field for field in record if tables.column_key(str(field)) == key]:
            return sorted(found, key=lambda field: field != name)
    return []


def _value(item: _Item, names: Sequence[str]) -> Any:
    values = (item.value[field] for field in _fields(item.value, names))
    return next((value for value in values if not _is_empty(value)), None)


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, list | tuple | Mapping | np.ndarray):
        return not (value.size if isinstance(value, np.ndarray) else len(value))
    return pd.api.types.is_scalar(value) and pd.isna(value)


def _no_column(item: _Item, names: Sequence[str]) -> CredmechError:
    wanted = " or ".join(map(repr, names))
    return CredmechError(f"{item.place} has no column {wanted}; it has {list(item.value)!r:.300}.")


def _images(value: Any, item: _Item) -> list[ImageLike]:
    """A record's images, from paths, PIL images, bytes, or Parquet's `bytes` and `path`."""
    if isinstance(value, Mapping) and value.keys() & {"bytes", "path"}:
        value = value.get("bytes") or value.get("path")
    if isinstance(value, str) and (listed := tables.parse_list(value)) is not None:
        value = listed
    if _is_empty(value):
        return []
    if isinstance(value, list | tuple) or getattr(value, "dtype", None) == "O":
        return [image for each in value for image in _images(each, item)]
    if isinstance(value, Image.Image):
        return [value]
    if isinstance(value, bytes):
        try:
            return [Image.open(io.BytesIO(value))]
        except (OSError, Image.DecompressionBombError) as error:
            raise CredmechError(f"{item.place}: cannot read its image: {error}") from error
    if isinstance(value, str | os.PathLike):
        value = item.folder / os.path.expanduser(value).replace("\\", "/")
        if os.path.isfile(value):
            return [value]
    raise CredmechError(
        f"{item.place}: there is no image file {str(value)!r:.200}. A path in a file starts from "
        "that file's folder. To leave images out, give image_column=None, or --image-column ''."
    )


def _is_saved_set(path: Path) -> bool:
    return (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()


def _data_set(name: str) -> Iterator[_Item]:
    import datasets

    try:
        if name.startswith(_HUB):
            found = datasets.load_dataset(name.removeprefix(_HUB), split="train", streaming=True)
        else:
            found = datasets.load_from_disk(name)
        for row, record in enumerate(found["train"] if isinstance(found, Mapping) else found, 1):
            yield _Item(record, f"{name}, row {row}", from_arrow=True)
    except (OSError, ValueError, KeyError) as error:
        raise CredmechError(f"Cannot read the data set {name}: {error}") from error


def _files(folder: Path) -> list[Path]:
    """A folder's images or, if it has none, the parts of its corpus."""
    shown = sorted(
        path
        for path in folder.rglob("*")
        if not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and not path.is_dir()
    )
    if images := [path for path in shown if path.suffix.lower() in IMAGE_SUFFIXES]:
        return images
    parts = {path: kind for path in shown if (kind := user_files.format_of(path)) in _CORPORA}
    if len(kinds := sorted(set(parts.values()))) != 1:
        has = f"files of several kinds: {', '.join(kinds)}" if kinds else "no text or tables"
        raise CredmechError(f"{folder} holds no images ({', '.join(IMAGE_SUFFIXES)}), and {has}.")
    return list(parts)


def _pieces(items: Iterable[Prompt | str], size: int) -> Iterator[str]:
    """Cut running text after every `size` words. Where two items meet, a line break stays."""

    def words() -> Iterator[str]:
        for item in items:
            if not isinstance(item, str):
                raise CredmechError("words= cuts raw text; this data has chats or images.")
            yield from (("\n" if at == 0 else " ") + word for at, word in enumerate(item.split()))

    stream = words()
    while piece := "".join(itertools.islice(stream, size)):
        yield piece[1:]
