"""Tools, and calls of them.

A call has its `name` and `arguments` under "function", as OpenAI's do, or in itself.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from credmech.errors import CredmechError


def as_tools(tools: Any) -> list[dict[str, Any]]:
    """Copies of JSON schemas, and the schemas of functions: plain data, which can be saved."""
    is_list = isinstance(tools, Sequence) and not isinstance(tools, str)
    if not is_list or not all(isinstance(tool, Mapping) or callable(tool) for tool in tools):
        raise CredmechError(f"tools is a list of JSON schemas or functions, not {tools!r:.80}.")
    return [_schema_of(tool) if callable(tool) else copy.deepcopy(dict(tool)) for tool in tools]


def _schema_of(function: Any) -> dict[str, Any]:
    from transformers import utils

    try:
        return utils.get_json_schema(function)
    except (utils.DocstringParsingException, utils.TypeHintParsingException) as error:
        raise CredmechError(f"Cannot describe a tool to the model: {error}") from error


def function_of(call: Any) -> Mapping[str, Any]:
    """The mapping with a tool call's name and arguments, or {} if `call` is not a tool call."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    return function if isinstance(function, Mapping) else {}


def with_function(call: Mapping[str, Any], **fields: Any) -> dict[str, Any]:
    """A copy of a call in the same form, with another name or other arguments."""
    changed = {**function_of(call), **fields}
    return {**call, "function": changed} if "function" in call else changed
