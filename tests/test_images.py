"""An image is read as a viewer shows it, or refused where that is in doubt."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import credmech as cm
from credmech.images import open_image
from tests.reference import picture

GREY = np.arange(256).reshape(16, 16)
DARK = GREY // 8


def saved(dtype, values, **options):
    return lambda path: Image.fromarray(values.astype(dtype)).save(path, **options)


def pnm(kind, white, values):
    header = f"{kind} 16 16 {white}\n".encode()
    return lambda path: path.write_bytes(header + values.round().astype(">u2").tobytes())


def tiff(bits, data, photometric=1, sample_format=1):
    tags = {256: 16, 257: 16, 258: bits, 262: photometric, 273: 98, 279: len(data)}
    tags[339] = sample_format
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    header = b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)
    return lambda path: path.write_bytes(header + data)


def packed_in_12_bits(values):
    return bytes.fromhex("".join(f"{round(value):03x}" for value in values.flat))


def colour_png(values):
    rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"]
    body = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    data = b"\x89PNG\r\n\x1a\n" + b"".join(body)
    return lambda path: path.write_bytes(data)


def each_way(path):
    """As a file, and twice through a prompt, since the first makes Pillow drop the header."""
    with Image.open(path) as image:
        return [path, cm.Prompt("Hi", image).image, cm.Prompt("Hi", image).image]


@pytest.mark.parametrize(
    ("name", "write", "twin"),
    [
        ("16.png", saved("u2", GREY * 257), GREY),
        ("dark.png", saved("u2", DARK * 257), DARK),
        ("noisy.png", saved("u2", np.maximum(GREY * 257 - 100, 0)), GREY),
        ("colour.png", colour_png(GREY * 257), GREY),
        ("clear.png", saved("u2", GREY * 257, transparency=257), np.where(GREY == 1, 255, GREY)),
        ("16.pgm", pnm("P5", 65535, GREY * 257), GREY),
        ("12.pgm", pnm("P5", 4095, DARK / 255 * 4095), DARK),
        ("12.ppm", pnm("P6", 4095, DARK.repeat(3) / 255 * 4095), DARK),
        ("big-endian.tif", saved(">u2", GREY * 257), GREY),
        ("12.tif", tiff(12, packed_in_12_bits(GREY / 255 * 4095)), GREY),
        ("inverted.tif", tiff(16, (GREY * 257).astype("<u2").tobytes(), 0), 255 - GREY),
        ("8-in-32.tif", saved("i4", GREY), GREY),
        ("16-in-32.tif", saved("i4", GREY * 257), GREY),
        ("unit.tif", saved("f4", GREY / 255), GREY),
        ("dark-unit.tif", saved("f4", DARK / 255), DARK),
        ("levels.tif", saved("f4", GREY), GREY),
        ("black.tif", saved("i4", GREY * 0), GREY * 0),
    ],
)
def test_a_deep_image_is_its_8_bit_twin(name, write, twin, tmp_path):
    write(tmp_path / name)
    for source in each_way(tmp_path / name):
        assert np.array_equal(open_image(source), np.dstack([twin] * 3))


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("8-in-16.png", saved("u2", GREY)),
        ("8-in-16.pgm", pnm("P5", 65535, GREY)),
        ("12-in-16.png", saved("u2", GREY * 16)),
        ("14-in-16.tif", saved(">u2", GREY * 64)),
        ("hot-pixel.tif", saved("u2", np.where(GREY == 9, 65535, GREY * 16))),
        ("12-in-colour.png", colour_png(GREY * 16)),
        ("12-in-colour.ppm", pnm("P6", 65535, GREY.repeat(3) * 16)),
        ("signed.tif", tiff(16, (GREY * 128).astype("<i2").tobytes(), sample_format=2)),
        ("mask.tif", saved("i4", GREY % 2)),
        ("24-in-32.tif", saved("i4", GREY * 65793)),
        ("centred.tif", saved("f4", GREY / 127.5 - 1)),
        ("bright.tif", saved("f4", GREY / 100)),
        ("nan.tif", saved("f4", np.where(GREY == 9, np.nan, GREY / 255))),
    ],
)
def test_a_range_that_is_in_doubt_is_an_error(name, write, tmp_path):
    write(tmp_path / name)
    for source in each_way(tmp_path / name):
        with pytest.raises(cm.CredmechError, match=r"what is white|NaN"):
            open_image(source)


def test_an_image_is_read_as_a_viewer_shows_it(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    for name in ("turned.png", "turned.tif"):
        picture(0, (40, 20)).save(tmp_path / name, exif=exif)
        for source in each_way(tmp_path / name):
            assert np.array_equal(open_image(source), np.rot90(picture(0, (40, 20)), -1))
    assert open_image(Image.new("RGBA", (2, 2), (0, 0, 0, 0))).getpixel((0, 0)) == (255, 255, 255)


def test_an_image_past_the_limit_is_refused_before_it_is_decoded(tmp_path):
    Image.new("1", (12000, 12000)).save(tmp_path / "huge.png")
    with pytest.raises(cm.CredmechError, match=r"huge\.png: 12000×12000 is over the limit"):
        open_image(tmp_path / "huge.png")
