"""Prompts from a corpus, a folder of images or a `datasets` set, read as they are needed."""

import contextlib
import io
import itertools
import json
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from credmech.activations import chats
from credmech.arguments import as_whole
from credmech.errors import CredmechError
from credmech.images import ImageLike
from credmech.prompts import Prompt, Reply, as_prompts
from credmech.store import tables
from credmech.store.files import IMAGE_SUFFIXES
from credmech.store.tables import records, sheets, user_files

_TABLE_SUFFIXES = (*sheets.DELIMITED, *sheets.WORKBOOKS)
_CORPUS_SUFFIXES = (".txt", *_TABLE_SUFFIXES, *records.JSON, *records.COLUMNAR)
_HUB_PREFIX = "hf:"
_RECORDS_TO_FIND_A_COLUMN = 100


class _Item(NamedTuple):
    """A prompt, text, chat or record. `location` is for errors; image paths start at `folder`."""

    value: Any
    location: str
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
            os.fspath(self.data).startswith(_HUB_PREFIX) or os.path.exists(self.data)
        ):
            raise CredmechError(f"There is no file or folder {os.fspath(self.data)!r:.200}.")

    def __iter__(self) -> Iterator[Prompt]:
        prompts = self._prompts()
        if self.words is not None:
            prompts = _split_by_words(prompts, self.words)
        for prompt in itertools.islice(prompts, self.limit):
            yield Prompt(prompt, chat=False) if isinstance(prompt, str) else prompt

    def count(self) -> int | None:
        """Roughly how many prompts there are, or None. Only local files are read to count them."""
        if isinstance(self.data, str | os.PathLike):
            is_on_disk = os.path.isfile(self.data) or os.path.isdir(self.data)
            return sum(1 for _ in self) if is_on_disk else self.limit
        if isinstance(self.data, list | tuple | pd.DataFrame) and self.words is None:
            return min(len(self.data), self.limit or len(self.data))
        return self.limit

    @cached_property
    def _columns(self) -> dict[str, list[str]]:
        """The column names for a record's text, image and chat, in order of preference."""
        columns = {"text": [self.text_column], "image": [], "chat": []}
        if self.text_column == "text":
            columns["chat"] = chats.COLUMNS
            if _is_frame_of_prompts(self.data):
                columns["text"] = ["prompt", "text"]
        if self.image_column == "image":
            columns["image"] = ["image", "images", "image_path"]
        elif self.image_column:
            columns["image"] = [self.image_column]
        return columns

    def _prompts(self) -> Iterator[Prompt | str]:
        warned = False
        for item in self._require_columns(iter(self._items())):
            try:
                prompt = self._to_prompt(item)
            except CredmechError as error:
                raise CredmechError(f"{item.location}: {error}") from error
            if prompt:
                yield prompt
            elif not warned:
                warned = True
                warnings.warn(f"{item.location} is empty. Empty records are skipped.", stacklevel=2)

    def _require_columns(self, items: Iterator[_Item]) -> Iterator[_Item]:
        """Refuse a mistyped column, which would leave each record without its text or image."""
        missing = {self.text_column, self.image_column or "image"} - {"text", "image"}
        head: list[_Item] = []
        while missing and len(head) < _RECORDS_TO_FIND_A_COLUMN and (item := next(items, None)):
            head.append(item)
            if isinstance(item.value, Mapping):
                missing = {name for name in missing if not _matching_keys(item.value, [name])}
            elif not _is_empty(item.value):
                missing = set()
        if missing and (first := next((item for item in head if not _is_empty(item.value)), None)):
            raise CredmechError(f"{first.location}: {_no_column(first.value, sorted(missing))}")
        return itertools.chain(head, items)

    def _items(self) -> Iterable[_Item]:
        data: Any = [self.data] if isinstance(self.data, Prompt) else self.data
        if isinstance(data, pd.DataFrame):
            if not data.columns.is_unique:
                raise CredmechError(f"The DataFrame has a column twice: {list(data.columns)}.")
            data = data.to_dict("records")
        if not isinstance(data, str | os.PathLike):
            is_arrow = type(data).__module__.startswith("datasets.")
            return (_Item(value, f"Item {n}", from_arrow=is_arrow) for n, value in enumerate(data))
        name, path = os.fspath(data), Path(data)
        is_saved_dataset = (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()
        if name.startswith(_HUB_PREFIX) or is_saved_dataset:
            return _read_dataset(name)
        paths = _corpus_files(path) if path.is_dir() else [path]
        return itertools.chain.from_iterable(map(self._read_file, paths))

    def _read_file(self, path: Path) -> Iterator[_Item]:
        suffix = user_files.format_of(path)
        rows: Iterable[tuple[int, Any]]
        if suffix in IMAGE_SUFFIXES:
            rows = [(1, Prompt(self.ask, path))]
        elif suffix in records.COLUMNAR:
            rows = records.columnar_records(path, whole=False)
        elif suffix in _TABLE_SUFFIXES:
            rows = self._read_table(path)
        elif suffix == ".tar" or path.suffix.lower() == ".tgz":
            raise CredmechError(f"{path} is an archive. Unpack it, and give a file or the folder.")
        else:
            rows = self._read_text(path, suffix in records.JSON)
        is_arrow = suffix in records.COLUMNAR
        return (_Item(value, f"{path}, row {row}", path.parent, is_arrow) for row, value in rows)

    def _read_table(self, path: Path) -> Iterable[tuple[int, Any]]:
        columns = {names[0]: names[1:] for names in self._columns.values() if names}
        table = tables.read_table(path, [], columns | {"system": [], "tools": []}, totals="keep")
        return table[table.attrs["found"]].to_dict("index").items()

    def _read_text(self, path: Path, is_json: bool) -> Iterable[tuple[int, Any]]:
        """Lines of text, unless the first is a JSON record or a tab-separated header."""
        lines, lookahead = itertools.tee(user_files.read_lines(path))
        first = next(filter(str.strip, lookahead), "")
        names = [name for names in self._columns.values() for name in names]
        if not is_json and first.startswith(("{", "[")):
            with contextlib.suppress(ValueError, RecursionError):
                value = json.loads(first)
                is_json = chats.is_chat(value) or bool(
                    first[0] == "{" and _matching_keys(value, names)
                )
        if is_json:
            return records.json_records(lines, path, json.loads, self._is_one_chat)
        # Excel saves "Unicode text" as .txt.
        if "\t" in first and _matching_keys(first.split("\t"), names):
            return self._read_table(path)
        return ((row, line.rstrip("\n")) for row, line in enumerate(lines, 1) if line.strip())

    def _is_one_chat(self, document: Any) -> bool:
        """Whether a JSON document is a chat or a record with one, and not a list of records."""
        if isinstance(document, dict):
            keys = _matching_keys(document, [self.text_column, *self._columns["chat"]])
            return any(chats.is_chat(document[key]) for key in keys)
        return chats.is_chat(document) and not _matching_keys(document[0], [self.text_column])

    def _to_prompt(self, item: _Item) -> Prompt | str | None:
        """A prompt, raw text, or None for an empty record."""
        record, columns = item.value, self._columns
        if _is_empty(record):
            return None
        if isinstance(record, str):
            return record
        if isinstance(record, Prompt | Reply):
            return as_prompts(record)[0]
        if chats.is_chat(record):
            return _chat_prompt(record, [], item._replace(value={}))
        if not isinstance(record, Mapping):
            kind = type(record).__name__
            raise CredmechError(f"give a Prompt, a str, a chat or a record, not a {kind}.")
        if not any(_matching_keys(record, names) for names in columns.values()):
            raise _no_column(record, [names[0] for names in columns.values() if names])
        column, text = self.text_column, _lookup(record, columns["text"])
        if isinstance(text, Prompt | Reply):
            return as_prompts(text)[0]
        if text is None and (text := _lookup(record, columns["chat"])) is not None:
            column = _matching_keys(record, columns["chat"])[0]
        if isinstance(text, str) and column != "text":
            text = chats.parse_cell(text, column)
        images = _open_images(_lookup(record, columns["image"]), item.folder)
        if chats.is_chat(text):
            return _chat_prompt(text, images, item)
        if not isinstance(text, str | None):
            raise CredmechError(f"{column!r} is not text or a chat: {text!r:.80}")
        return chats.with_images(text or self.ask, images) if images else text


def _is_frame_of_prompts(data: Any) -> bool:
    """Whether to read a `prompt` column. Beside chats, a str there is only their first question."""
    if not isinstance(data, pd.DataFrame):
        return False
    has_chats = _matching_keys(data.columns, chats.COLUMNS)
    return not has_chats or any(isinstance(cell, Prompt | Reply) for cell in data.get("prompt", ()))


def _chat_prompt(turns: Any, images: list[ImageLike], item: _Item) -> Prompt | None:
    system, tools = _lookup(item.value, ["system"]), _lookup(item.value, ["tools"])
    if item.from_arrow or isinstance(turns, np.ndarray):
        turns, tools = chats.without_nulls(turns), chats.without_nulls(tools)
    prompt = chats.chat_prompt(turns, system, images, partial(_open_images, folder=item.folder))
    return prompt if prompt is None or tools is None else chats.with_tools(prompt, tools)


def _matching_keys(keys: Iterable[Any], names: Sequence[str]) -> list[Any]:
    """The keys that match the first name to have a match, in any case; the exact one first."""
    for name in names:
        wanted = tables.column_key(name)
        if matches := [key for key in keys if tables.column_key(str(key)) == wanted]:
            return sorted(matches, key=lambda key: key != name)
    return []


def _lookup(record: Mapping[Any, Any], names: Sequence[str]) -> Any:
    values = (record[key] for key in _matching_keys(record, names))
    return next((value for value in values if not _is_empty(value)), None)


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, list | tuple | Mapping | np.ndarray):
        return not (value.size if isinstance(value, np.ndarray) else len(value))
    return pd.api.types.is_scalar(value) and pd.isna(value)


def _no_column(record: Mapping[Any, Any], names: Sequence[str]) -> CredmechError:
    wanted = " or ".join(map(repr, names))
    return CredmechError(f"the record has no column {wanted}; it has {list(record)!r:.300}.")


def _open_images(value: Any, folder: Path) -> list[ImageLike]:
    """A record's images, from paths, PIL images, bytes, or Parquet's `bytes` and `path`."""
    if isinstance(value, Mapping) and value.keys() & {"bytes", "path"}:
        value = value.get("bytes") or value.get("path")
    if isinstance(value, str) and (paths := tables.parse_list(value)) is not None:
        value = paths
    if _is_empty(value):
        return []
    if isinstance(value, list | tuple) or getattr(value, "dtype", None) == "O":
        return [image for source in value for image in _open_images(source, folder)]
    if isinstance(value, Image.Image):
        return [value]
    if isinstance(value, bytes):
        try:
            return [Image.open(io.BytesIO(value))]
        except (OSError, Image.DecompressionBombError) as error:
            raise CredmechError(f"cannot read its image: {error}") from error
    if isinstance(value, str | os.PathLike):
        value = folder / os.path.expanduser(value).replace("\\", "/")
        if os.path.isfile(value):
            return [value]
    raise CredmechError(
        f"there is no image file {str(value)!r:.200}. A path in a file starts from that file's "
        "folder. To leave images out, give image_column=None, or --image-column ''."
    )


def _read_dataset(name: str) -> Iterator[_Item]:
    import datasets

    try:
        if name.startswith(_HUB_PREFIX):
            repo = name.removeprefix(_HUB_PREFIX)
            data = datasets.load_dataset(repo, split="train", streaming=True)
        else:
            data = datasets.load_from_disk(name)
        for row, record in enumerate(data["train"] if isinstance(data, Mapping) else data, 1):
            yield _Item(record, f"{name}, row {row}", from_arrow=True)
    except (OSError, ValueError, KeyError) as error:
        raise CredmechError(f"Cannot read the data set {name}: {error}") from error


def _corpus_files(folder: Path) -> list[Path]:
    """A folder's images or, if it has none, its corpus files, which must be of one format."""
    paths = sorted(
        path
        for path in folder.rglob("*")
        if not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and not path.is_dir()
    )
    if images := [path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES]:
        return images
    parts = {
        path: kind for path in paths if (kind := user_files.format_of(path)) in _CORPUS_SUFFIXES
    }
    if len(kinds := sorted(set(parts.values()))) != 1:
        contents = f"files of several kinds: {', '.join(kinds)}" if kinds else "no text or tables"
        raise CredmechError(f"{folder} holds no images, and {contents}.")
    return list(parts)


def _split_by_words(items: Iterable[Prompt | str], size: int) -> Iterator[str]:
    """Cut running text after every `size` words. Where two items meet, a line break stays."""

    def words() -> Iterator[str]:
        for item in items:
            if not isinstance(item, str):
                raise CredmechError("words= cuts raw text; this data has chats or images.")
            yield from (("\n" if at == 0 else " ") + word for at, word in enumerate(item.split()))

    stream = words()
    while piece := "".join(itertools.islice(stream, size)):
        yield piece[1:]
