"""Digests of content: equal for equal data, in any process and on any machine."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping, Set
from numbers import Integral, Real
from typing import Any

from credmech.errors import CredmechError

_FUNCTION = b"function"


def digest(value: Any) -> str:
    """The SHA-256 of plain data, tensors, arrays and dataclasses, nested in any way.

    A class whose fields are not its content, such as a prompt that names an image file, gives
    that content from a method `content()`. All functions count as the same: see `holds_function`.
    """
    found = hashlib.sha256()
    for part in _parts(value):
        found.update(len(part).to_bytes(8, "little"))
        found.update(part)
    return found.hexdigest()


def holds_function(value: Any) -> bool:
    """Whether a value holds a function, so that an equal digest does not prove equal behaviour."""
    return any(part is _FUNCTION for part in _parts(value))


def _parts(value: Any) -> Iterator[bytes]:
    if value is None or isinstance(value, bool | slice):
        yield repr(value).encode()
    elif isinstance(value, str):
        yield b"text " + value.encode(errors="surrogatepass")
    elif isinstance(value, bytes):
        yield b"bytes " + value
    elif isinstance(value, Integral):
        yield f"integer {int(value)}".encode()
    elif isinstance(value, Real):
        yield f"real {float(value)!r}".encode()
    elif callable(getattr(type(value), "content", None)):
        yield type(value).__name__.encode()
        yield from _parts(value.content())
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield type(value).__name__.encode()
        fields = [field.name for field in dataclasses.fields(value) if field.init]
        yield from _parts({name: getattr(value, name) for name in fields})
    elif isinstance(value, Mapping):
        yield f"mapping {len(value)}".encode()
        for key in sorted(value, key=digest):
            yield from _parts((key, value[key]))
    elif isinstance(value, list | tuple | range | Set):
        yield f"sequence {len(value)}".encode()
        for item in sorted(value, key=digest) if isinstance(value, Set) else value:
            yield from _parts(item)
    elif hasattr(value, "detach"):
        tensor = value.detach().cpu()
        yield from _parts((tensor.float() if tensor.dtype.itemsize < 4 else tensor).numpy())
    elif hasattr(value, "tobytes") and hasattr(value, "dtype"):
        if value.dtype.kind in "biuf":
            yield f"array {value.dtype} {value.shape}".encode()
            yield value.tobytes()
        else:
            yield from _parts(value.tolist())
    elif callable(value):
        yield _FUNCTION
    else:
        raise CredmechError(f"A {type(value).__name__} has no digest: {value!r:.80}")
