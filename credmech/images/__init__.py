"""Images as a viewer shows them, from a file or from PIL."""

import hashlib
import os
import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from PIL import ExifTags, Image, ImageOps

from credmech.errors import CredmechError
from credmech.images import bit_depth

ImageLike = str | os.PathLike[str] | Image.Image
MAX_PIXELS = 2**27
_SIDEWAYS = (5, 6, 7, 8)  # The EXIF orientations that swap width and height.


class FrozenImage(Image.Image):
    """A copy of a PIL image that cannot change, so that prompts can share it. See `freeze`."""

    digest: str

    def __setattr__(self, name: str, value: Any) -> None:
        # Pillow changes a read-only image by giving it a new `im`.
        if name in ("im", "palette") and hasattr(self, "digest"):
            raise CredmechError("A prompt's image cannot be changed; change its .copy().")
        super().__setattr__(name, value)

    def save(self, *arguments: Any, **options: Any) -> None:
        """Save a copy: an older Pillow would first make this image writable."""
        self.copy().save(*arguments, **options)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, FrozenImage):
            return self.digest == other.digest
        return self.copy() == other

    def __hash__(self) -> int:
        return hash(self.digest)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FrozenImage":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _intern, (self.copy(), bit_depth.storage_of(self))

    def __repr__(self) -> str:
        return f"<{self.mode} image {self.width}×{self.height} {self.digest[:8]}>"


_FROZEN: weakref.WeakValueDictionary[str, FrozenImage] = weakref.WeakValueDictionary()


def freeze(source: Image.Image) -> FrozenImage:
    """An immutable, upright copy of an image. Equal images share one copy."""
    if isinstance(source, FrozenImage):
        return source
    with _opened(source) as image:
        return _intern(_upright_copy(image), bit_depth.storage_of(image))


def _intern(copy: Image.Image, storage: bit_depth.Storage) -> FrozenImage:
    display_settings = (copy.info.get("transparency"), *storage)
    header = (copy.mode, copy.size, copy.getpalette(None), display_settings)
    digest = hashlib.sha256(repr(header).encode())
    digest.update(copy.tobytes())
    frozen = FrozenImage()
    vars(frozen).update(vars(copy))
    bit_depth.note_storage(frozen, storage)
    frozen.readonly = 1
    frozen.digest = digest.hexdigest()
    return _FROZEN.setdefault(frozen.digest, frozen)


def open_image(source: ImageLike) -> Image.Image:
    """An image as a viewer shows it: upright, in 8-bit RGB, transparent parts on white."""
    with _opened(source) as image:
        image = bit_depth.to_8_bits(_upright_copy(image))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")


def image_size(source: ImageLike) -> tuple[int, int]:
    """The width and height that `open_image` gives, from a file's header alone."""
    with _opened(source) as image:
        # A PNG's own getexif would decode the pixels, and a TIFF states its size as turned.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        sideways = orientation in _SIDEWAYS and image.format != "TIFF"
        return (image.height, image.width) if sideways else image.size


def image_digest(images: Sequence[Image.Image]) -> str:
    """A key that is equal only for the same pixels in the same order."""
    digest = hashlib.sha256()
    for image in images:
        digest.update(repr(image.size).encode())
        digest.update(image.tobytes())
    return digest.hexdigest()


def content_digest(source: ImageLike) -> str:
    """The SHA-256 of a PIL image's content, or of a file as it is now."""
    if isinstance(source, Image.Image):
        return freeze(source).digest
    with _read_errors(source), open(source, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def _read_errors(source: ImageLike) -> Iterator[None]:
    try:
        yield
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise CredmechError(f"Cannot read the image {source}: {error}") from error


@contextmanager
def _opened(source: ImageLike) -> Iterator[Image.Image]:
    with _read_errors(source):
        if isinstance(source, Image.Image):
            yield _checked_size(source)
            return
        # Pillow warns of large images from a lower limit than ours.
        quiet = warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)
        with quiet, Image.open(source) as image:
            yield _checked_size(image)


def _checked_size(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise OSError(f"{image.width}×{image.height} is over the limit of {MAX_PIXELS:,} pixels")
    if not image.width * image.height:
        raise OSError("it has no pixels")
    return image


def _upright_copy(image: Image.Image) -> Image.Image:
    storage = bit_depth.storage_of(image)
    try:
        copy = ImageOps.exif_transpose(image)
    except (AssertionError, AttributeError) as error:  # Pillow raises these for a closed file.
        raise OSError("its file was closed before its pixels were loaded") from error
    bit_depth.note_storage(copy, storage)
    return copy
