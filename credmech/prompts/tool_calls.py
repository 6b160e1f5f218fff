"""A tool call has its `name` and `arguments` under "function", as OpenAI's do, or in itself."""

from collections.abc import Mapping
from typing import Any


def function_of(call: Any) -> Mapping[str, Any]:
    """The mapping with a tool call's name and arguments, or {} if `call` is not a tool call."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    return function if isinstance(function, Mapping) else {}


def with_function(call: Mapping[str, Any], **fields: Any) -> dict[str, Any]:
    """A copy of a call in the same form, with another name or other arguments."""
    changed = {**function_of(call), **fields}
    return {**call, "function": changed} if "function" in call else changed
