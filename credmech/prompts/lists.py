"""The forms in which a function takes its prompts."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any, TypeAlias

import pandas as pd

from credmech.errors import CredmechError
from credmech.prompts.prompt import Prompt
from credmech.prompts.reply import Reply

Prompts: TypeAlias = Prompt | Reply | str | Iterable[Prompt | Reply | str] | pd.DataFrame


def as_prompts(prompts: Prompts) -> list[Prompt]:
    """A list of prompts from one or many; a plain str is raw text."""
    parsed = [_as_prompt(index, item) for index, item in enumerate(_iter_prompts(prompts))]
    if not parsed:
        raise CredmechError("No prompts were given.")
    return parsed


def _iter_prompts(prompts: Any) -> Iterator[Any]:
    if isinstance(prompts, Prompt | Reply | str):
        return iter([prompts])
    if isinstance(prompts, pd.DataFrame):
        if list(prompts.columns).count("prompt") != 1:
            raise CredmechError(
                f"A DataFrame of prompts needs one column 'prompt', and this has "
                f"{list(prompts.columns)}. Pass the column that holds them, as in frame['text']."
            )
        return iter(prompts["prompt"])
    if isinstance(prompts, Mapping) and "input_ids" in prompts:
        advice = "Pass the texts themselves, not the tokenizer's output."
    elif isinstance(prompts, Mapping):
        advice = "Pass a list, such as list(prompts.values()) or the entry that holds them."
    elif isinstance(prompts, Set):
        advice = "Results follow the order of the prompts, so pass a list, such as sorted(prompts)."
    elif isinstance(prompts, bytes | bytearray | memoryview):
        advice = "Decode it to a str."
    elif isinstance(prompts, os.PathLike | io.IOBase):
        advice = "cm.Source(path) reads the prompts in a file."
    else:
        try:
            return iter(prompts)
        except TypeError:
            advice = "Pass a Prompt, a str, or a list of them."
    raise CredmechError(f"A {type(prompts).__name__} is not a sequence of prompts. {advice}")


def _as_prompt(index: int, item: Any) -> Prompt:
    if isinstance(item, Prompt):
        return item
    if isinstance(item, Reply):
        return item.cut(len(item.token_ids))
    if isinstance(item, str):
        return Prompt(item, chat=False)
    advice = "give a Prompt or a str"
    if isinstance(item, Mapping) and "role" in item:
        advice += ". A conversation is one prompt: Prompt(messages)"
    elif isinstance(item, Mapping):
        advice += f". Of records with {list(item)}, pass one column, or cm.Source(records)"
    raise CredmechError(f"Prompt {index} is a {type(item).__name__}; {advice}.")
