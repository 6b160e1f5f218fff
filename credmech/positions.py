"""What `at=` means. Every function resolves it here."""

import base64
import hashlib
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from functools import cached_property, partial
from numbers import Real
from typing import Any, Literal, TypeAlias

import numpy as np
from jaxtyping import Bool, Float
from PIL import Image

from credmech.arguments import as_list, as_reals, as_slice, as_whole
from credmech.errors import CredmechError
from credmech.images import freeze
from credmech.store.images import to_base64


@dataclass(frozen=True, eq=False, repr=False)
class Region:
    """The image tokens, or the encoder's patches, whose centres lie in a part of an image.

    Args:
        box: `(left, top, right, bottom)` in pixels of the image as you gave it, turned upright.
            As in PIL's `crop`, the right and bottom edges are outside.
        mask: In place of a box, a boolean array, tensor or PIL image of that image's height and
            width.
        image: Which of a prompt's images, from 0. Alone, it names all of that image's tokens.
    """

    digest_tag = "Region"

    box: tuple[float, float, float, float] | None = None
    mask: Any = None
    image: int | None = None

    def __post_init__(self) -> None:
        if self.box is None and self.mask is None and self.image is None:
            raise CredmechError("A Region needs a box, mask= or image=.")
        if self.box is not None and self.mask is not None:
            raise CredmechError("A Region takes a box or a mask, not both.")
        if self.box is not None:
            object.__setattr__(self, "box", _as_box(self.box))
        if self.mask is not None:
            object.__setattr__(self, "mask", _as_mask(self.mask))
        if self.image is not None:
            object.__setattr__(self, "image", as_whole(self.image, "image", 0))

    def content(self) -> tuple[Any, ...]:
        """The plain data that identifies it, for equality and digests."""
        return self.box, self._mask_content, self.image

    def which_image(self, count: int, label: str) -> int:
        """The index of its image, in a prompt that has `count` of them."""
        if not count:
            raise CredmechError(f"at={self} needs an image, and {label} has none.")
        if self.image is None and count > 1:
            raise CredmechError(f"There are {count} images in {label}: give {self} an image=.")
        if (self.image or 0) >= count:
            raise CredmechError(f"at={self}: the images of {label} are 0 to {count - 1}.")
        return self.image or 0

    def require_within(self, size: tuple[int, int], label: str) -> None:
        """Raise unless it fits an image of this width and height."""
        width, height = size
        image = f"the image of {label}, which is {width} wide and {height} high"
        if self.mask is not None and self.mask.shape != (height, width):
            raise CredmechError(
                f"A mask {self.mask.shape[1]} wide and {self.mask.shape[0]} high does not fit "
                f"{image}. Masks are [height, width]."
            )
        if self.box is not None:
            left, top, right, bottom = self.box
            if left >= width or top >= height or right <= 0 or bottom <= 0:
                raise CredmechError(f"at={self} lies outside {image}.")

    def holds(self, boxes: Float[np.ndarray, "n 4"]) -> Bool[np.ndarray, " n"]:
        """For each of `boxes`, whether its centre lies in this region."""
        x, y = ((boxes[:, :2] + boxes[:, 2:]) / 2).T
        if self.box is None:
            return self.mask[y.astype(int), x.astype(int)]
        left, top, right, bottom = self.box
        return (left <= x) & (x < right) & (top <= y) & (y < bottom)

    @cached_property
    def _mask_content(self) -> tuple[int, int, str] | None:
        if self.mask is None:
            return None
        height, width = self.mask.shape
        return width, height, hashlib.sha256(np.packbits(self.mask).tobytes()).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Region) and self.content() == other.content()

    def __hash__(self) -> int:
        return hash(self.content())

    def __reduce__(self) -> tuple[Any, ...]:
        return Region, (self.box, self.mask, self.image)

    def __repr__(self) -> str:
        arguments = [] if self.box is None else [repr(self.box)]
        if self._mask_content is not None:
            width, height, digest = self._mask_content
            arguments.append(f"mask=<{width}×{height} {digest[:16]}>")
        if self.image is not None:
            arguments.append(f"image={self.image}")
        return f"Region({', '.join(arguments)})"


@dataclass(frozen=True, repr=False)
class Turn:
    """The tokens of a message's content, without the template's markup: `Turn("tool", -1)`.

    Args:
        index: Which of the messages of that role, from 0 or from the end; all by default.
        part: `"thinking"` for the message's thought, and `"arguments"` for those of its tool calls.
        text: Only this piece, which must occur there exactly once.
    """

    digest_tag = "Turn"

    role: str
    index: int | None = None
    _: KW_ONLY
    part: Literal["content", "thinking", "arguments"] = "content"
    text: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.role, str):
            raise CredmechError(f"A Turn takes a role such as 'tool', not {self.role!r:.80}.")
        if self.index is not None:
            object.__setattr__(self, "index", as_whole(self.index, "index"))
        if self.part not in ("content", "thinking", "arguments"):
            raise CredmechError(
                f'part is "content", "thinking" or "arguments", not {self.part!r:.80}.'
            )
        if self.text is not None and not (isinstance(self.text, str) and self.text.strip()):
            raise CredmechError(f"A Turn's text is a piece of its message, not {self.text!r:.80}.")

    def __repr__(self) -> str:
        arguments = [repr(self.role)] if self.index is None else [repr(self.role), str(self.index)]
        if self.part != "content":
            arguments.append(f"part={self.part!r}")
        if self.text is not None:
            arguments.append(f"text={self.text!r}")
        return f"Turn({', '.join(arguments)})"


Named: TypeAlias = str | Region | Turn
"""Positions that are looked up in each prompt."""
Lookup: TypeAlias = Callable[[Named], Sequence[int]]


@dataclass(frozen=True)
class End:
    """The last token of a span, a turn, the thoughts, the image or a region: `End("cue")`."""

    digest_tag = "End"

    of: Named


Position: TypeAlias = Named | int | slice | End
At: TypeAlias = Position | Sequence["At"]
"""A list of positions is their union."""


@dataclass(frozen=True, eq=False)
class Tokens:
    """A tokenized prompt: its ids, and where its spans and image tokens lie."""

    label: str
    ids: tuple[int, ...]
    spans: Mapping[str, Sequence[int]]

    def positions(self, at: At, reply: int = 0) -> Sequence[int]:
        """The ascending positions that `at` names when a reply of `reply` tokens follows.

        Indices and slices count the prompt's own tokens. Only `"generated"` can be empty, and
        `"thinking"` before a reply.
        """
        named = partial(self._named, reply)
        return resolve(at, len(self.ids), f"tokens of {self.label}", named, self._ended)

    @property
    def n_given(self) -> int:
        """How many of its tokens come before any that a model generated."""
        return len(self.ids) - len(self.spans.get("generated", ()))

    def _ended(self, at: Named) -> Sequence[int]:
        """The positions whose last is an `End`."""
        return self._named(0, at)

    def _named(self, reply: int, at: Named) -> Sequence[int]:
        if not isinstance(at, str):
            needed = "an image" if isinstance(at, Region) else "messages"
            raise CredmechError(f"at={at} needs {needed}, and {self.label} has none.")
        n = len(self.ids)
        generated = range(self.n_given, n + reply)
        named = {"last": [n - 1], "all": range(n + reply), "generated": generated}
        if at in named:
            return named[at]
        if at in self.spans:
            return self.spans[at]
        if at == "each":
            raise CredmechError('at="each" is for patch alone; use at="all".')
        if at == "image":
            raise CredmechError(f'at="image" found no image tokens in {self.label}.')
        raise CredmechError(
            f"There is no span {at!r} in {self.label}; it has {sorted(self.spans) or 'none'}."
        )


def resolve(at: At, n: int, what: str, named: Lookup, ended: Lookup | None = None) -> Sequence[int]:
    """The ascending indices that `at` selects among `n` positions.

    `named` looks up names, turns and regions, and `ended` those in an `End`, if that differs.
    `what` describes the positions in errors.
    """
    at = as_at(at)
    if isinstance(at, Named):
        return named(at)
    if isinstance(at, End):
        return (ended or named)(at.of)[-1:]
    if isinstance(at, slice):
        if not range(n)[at]:
            raise CredmechError(f"at={at} selects none of the {n} {what}.")
        return sorted(range(n)[at])
    if isinstance(at, Sequence):
        return sorted({index for part in at for index in resolve(part, n, what, named, ended)})
    if not -n <= at < n:
        raise CredmechError(f"at={at} is outside the {n} {what}.")
    return [at % n]


class _FrozenUnion(tuple[Position, ...]):
    """A flat tuple of positions that `frozen` has already checked."""


def as_at(at: Any) -> At:
    """Check `at`, and return it as an immutable value: any collection becomes a flat tuple."""
    if isinstance(at, Named | _FrozenUnion) or type(at) is int:
        return at
    if isinstance(at, End):
        if not isinstance(at.of, Named) or at.of in ("all", "generated"):
            raise CredmechError(
                f"End takes a span's name, 'image', a Turn or a Region, not {at.of!r}."
            )
        return at
    if isinstance(at, slice):
        return as_slice(at, "at=")
    if hasattr(at, "tolist"):
        if np.ndim(at) > 1:
            raise CredmechError(
                f"at= takes indices along one axis, not of shape {tuple(at.shape)}. For a mask "
                "over the image, use Region(mask=...)."
            )
        return as_at(at.tolist())
    if isinstance(at, bool):
        raise CredmechError(
            "at= takes indices, not True or False. For a mask, give np.flatnonzero(mask)."
        )
    if isinstance(at, Real):
        return as_whole(at, "An index in at=")
    if _looks_like_a_box(at):
        raise CredmechError(
            f"at={at} looks like a box: write Region({tuple(at)}). For the tokens at those "
            "indices, give a list with no repeats."
        )
    if not isinstance(at, Iterable) or isinstance(at, bytes):
        raise CredmechError(
            "at= takes a name, an index, a slice, a Turn, a Region or a list of them, not "
            f"{at!r:.80}."
        )
    union = [position for part in as_list(at, "at=") for position in parts_of(part)]
    if not union:
        raise CredmechError("at= is an empty list, which names no position.")
    if "each" in union:
        raise CredmechError('"each" cannot be part of a list of positions.')
    return _FrozenUnion(union)


def parts_of(at: At) -> tuple[Any, ...]:
    """The positions of which `at` is the union: itself, unless it is a list."""
    at = as_at(at)
    return at if isinstance(at, tuple) else (at,)


def at_to_json(at: At) -> Any:
    """Positions as plain data, which `at_from_json` reads. A mask becomes a PNG in base64."""
    match at := as_at(at):
        case tuple():
            return [at_to_json(part) for part in at]
        case slice():
            return {"slice": [at.start, at.stop, at.step]}
        case End():
            return {"end": at_to_json(at.of)}
        case Turn():
            return {"turn": asdict(at)}
        case Region(mask=None):
            return {"box": at.box and list(at.box), "image": at.image}
        case Region():
            return {"mask": to_base64(Image.fromarray(at.mask)), "image": at.image}
    return at


def at_from_json(data: Any) -> At:
    """The frozen positions that `at_to_json` wrote."""
    match data:
        case list():
            return _FrozenUnion(part for item in data for part in parts_of(at_from_json(item)))
        case {"slice": bounds}:
            return slice(*bounds)
        case {"end": named}:
            return End(at_from_json(named))  # type: ignore[arg-type]
        case {"turn": fields}:
            return Turn(**fields)
        case {"box": box, "image": image}:
            return Region(box, image=image)
        case {"mask": png, "image": image}:
            return Region(
                mask=Image.open(io.BytesIO(base64.b64decode(png)), formats=["PNG"]), image=image
            )
    return as_at(data)


def require_reply_if_named(at: At, prompt: Tokens) -> None:
    """Raise if `at` names generated tokens, and a prompt that is run alone has none."""
    if "generated" in parts_of(at) and not prompt.spans.get("generated"):
        if "generated" in prompt.spans:
            advice = "Its reply is empty: keep those with `if reply.token_ids`."
        else:
            advice = 'Give a Reply from `replies`, or a Prompt(prefill=...) with at="prefill".'
        raise CredmechError(f'There is no reply for at="generated" in {prompt.label}. {advice}')


def is_single(at: At) -> bool:
    """Whether `at` names exactly one position in any prompt. A list never counts as one."""
    at = as_at(at)
    return at == "last" or isinstance(at, int | End)


def _looks_like_a_box(at: Any) -> bool:
    """Whether four numbers read as a PIL box: ordered as one, and a tuple or with a repeat."""
    if not isinstance(at, list | tuple) or len(at) != 4 or not all(isinstance(e, Real) for e in at):
        return False
    left, top, right, bottom = at
    return 0 <= left < right and 0 <= top < bottom and (isinstance(at, tuple) or len(set(at)) < 4)


def _as_box(value: Any) -> tuple[float, ...]:
    """Whole numbers become ints, so that equal boxes print alike."""
    edges = as_list(value, "box", ordered=True)
    if len(edges) != 4 or any(isinstance(edge, list) for edge in edges):
        raise CredmechError(
            f"A Region's box is four numbers, (left, top, right, bottom), not {value!r:.80}. "
            "Give a mask as mask=."
        )
    box = tuple(int(edge) if edge.is_integer() else edge for edge in as_reals(edges, "box"))
    left, top, right, bottom = box
    if left >= right or top >= bottom:
        raise CredmechError(f"The box {box} is empty: it is (left, top, right, bottom).")
    return box


def _as_mask(value: Any) -> Bool[np.ndarray, "height width"]:
    """A copy that cannot be written to. Two values, such as 0 and 255, count as a boolean mask."""
    if isinstance(value, Image.Image):
        upright = freeze(value)
        value = upright.convert("L") if upright.mode == "RGB" else upright
    elif hasattr(value, "detach"):
        value = value.detach().cpu().float().numpy()
    values = np.asarray(value)
    if values.ndim != 2 or values.dtype.kind not in "biuf":
        raise CredmechError(
            f"A mask is a boolean [height, width], not {values.dtype} of shape {values.shape}."
        )
    mask = values != 0
    if not mask.any():
        raise CredmechError("The mask is empty: it has no true pixel.")
    if (values[mask] != values.max()).any():
        raise CredmechError(
            "The mask has several values besides 0. Say which are inside, as with `mask > 0.5` "
            "or `mask == label`."
        )
    return np.frombuffer(mask.tobytes(), bool).reshape(mask.shape)
