"""Bring 16-bit, 32-bit and float images to 8 bits. Pillow would clip them, not scale them.

Such an image rarely says which value is white: cameras write 10, 12 or 14 bits into 16, and floats
run to 1 or to 255. A range is used only if the file states it or the values leave no doubt.
"""

import re
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from PIL import ExifTags, Image

_WHITE_16 = 2**16 - 1
_14_BITS = 1 / 4  # As a share of the 16-bit range.


class Storage(NamedTuple):
    """What a file's header says of samples wider than 8 bits."""

    white: int | None = None
    is_16_bit: bool = False
    signed: bool = False
    inverted: bool = False


def storage_of(image: Image.Image) -> Storage:
    """What the header says. It is stored on the image, since Pillow drops it on decoding."""
    if "_credmech_storage" not in vars(image):
        note_storage(image, _from_header(image))
    return vars(image)["_credmech_storage"]


def note_storage(image: Image.Image, storage: Storage) -> None:
    """Set what `storage_of` returns for this image. Copies of the image do not inherit it."""
    vars(image)["_credmech_storage"] = storage


def to_8_bits(image: Image.Image) -> Image.Image:
    """Scale an image to 8 bits, or raise a ValueError if its range is unknown."""
    storage = storage_of(image)
    if not _is_wide(image):
        # Of 16-bit colour, Pillow keeps the upper 8 bits.
        if storage.is_16_bit and np.asarray(image.convert("RGB")).max() < 256 * _14_BITS:
            raise _unknown_range("its 16-bit values use 14 bits at most")
        return image
    values = np.asarray(image).astype(np.float64)
    if not np.isfinite(values).all():
        raise ValueError("it holds NaN or infinite values")
    levels = (values * (255 / (storage.white or _white_level(values, image.mode, storage)))).round()
    grey = Image.fromarray((255 - levels if storage.inverted else levels).astype(np.uint8))
    if (transparent := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(values != transparent))
    return grey


def _is_wide(image: Image.Image) -> bool:
    """Whether Pillow holds its samples in more than 8 bits."""
    return image.mode in ("I", "F") or image.mode.startswith("I;16")


def _from_header(image: Image.Image) -> Storage:
    if (tags := getattr(image, "tag_v2", None)) is not None:
        bits = max(tags.get(ExifTags.Base.BitsPerSample, (1,)))
        return Storage(
            white=2**12 - 1 if bits == 12 else None,
            is_16_bit=bits == 16,
            signed=bits == 16 and image.mode == "I",
            # Pillow inverts an 8-bit TIFF whose 0 is white, but not a deeper one.
            inverted=_is_wide(image) and tags.get(ExifTags.Base.PhotometricInterpretation) == 0,
        )
    decoding = next((args for *_, args in getattr(image, "tile", ())), None)
    if image.format == "PPM" and image.mode in ("I", "RGB"):
        stated = decoding[-1] if isinstance(decoding, tuple) else None
        if stated not in (None, _WHITE_16):  # Pillow has scaled that value to its own white.
            return Storage(white=_WHITE_16) if image.mode == "I" else Storage()
        return Storage(is_16_bit=image.mode == "I" or stated == _WHITE_16)
    return Storage(is_16_bit=re.search(";16[BLN]", str(decoding)) is not None)


def _white_level(values: Float[np.ndarray, "y x"], mode: str, storage: Storage) -> int:
    """The value that stands for white."""
    low, high = values.min(), values.max()
    rounding = 0.5 / 255
    if low == high == 0 or (mode == "F" and -rounding < low and high < 1 + rounding):
        return 1
    if low >= 0 and not storage.signed:
        is_16_bit = storage.is_16_bit or mode.startswith("I;16")
        if not is_16_bit and 255 * _14_BITS < high < 255.5:
            return 255
        # A dead or masked pixel is often set to 65,535, whatever the range of the others.
        uses_16_bits = values.max(where=values < _WHITE_16, initial=0) > _WHITE_16 * _14_BITS
        widened_from_8_bits = not (values % 257).any()
        if high <= _WHITE_16 and (uses_16_bits or widened_from_8_bits):
            return _WHITE_16
    raise _unknown_range(f"its values run from {low:g} to {high:g}")


def _unknown_range(reason: str) -> ValueError:
    return ValueError(
        f"{reason}, so it is unclear what is black and what is white. Scale it to 8 bits "
        "yourself, as in Image.fromarray((values / white * 255).round().astype('uint8'))."
    )
