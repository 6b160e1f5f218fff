"""HTML to pixels, with no browser, no system font and no network."""

import base64
import io
import os
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from importlib.resources import files
from pathlib import Path

import plutoprint
from fontTools.ttLib import TTFont
from PIL import Image, ImageFont

from credmech import CredmechError
from credmech.studies.brand.materials import CHINESE_FONTS, DATA, NO_CHINESE_FONT, has_chinese_font

WIDTH, HEIGHT = 1024, 768

_SANS = Path(str(files("font_source_sans_pro"))) / "files"
_SERIF = Path(str(files("font_source_serif_pro"))) / "files"
FONTS = {
    ("Page Sans", 400): _SANS / "SourceSansPro-Regular.ttf",
    ("Page Sans", 700): _SANS / "SourceSansPro-Bold.ttf",
    ("Page Sans", 900): _SANS / "SourceSansPro-Black.ttf",
    ("Page Serif", 400): _SERIF / "SourceSerifPro-Regular.ttf",
    ("Page Serif", 700): _SERIF / "SourceSerifPro-Bold.ttf",
}


@lru_cache(maxsize=1024)
def render_png(html: str, label: str) -> bytes:
    """Draw `html` as a 1024×768 PNG. Anything that overflows it is an error that names `label`.

    The page may use the families "Page Sans", "Page Serif" and "Page Chinese", and data URLs;
    nothing is fetched.
    """
    size = plutoprint.PageSize(WIDTH * plutoprint.UNITS_PX, HEIGHT * plutoprint.UNITS_PX)
    canvas = plutoprint.ImageCanvas(WIDTH, HEIGHT)
    canvas.clear_surface(1, 1, 1)
    with _no_system_fonts():
        book = plutoprint.Book(size, plutoprint.PAGE_MARGINS_NONE, plutoprint.MEDIA_TYPE_SCREEN)
        book.custom_resource_fetcher = _FontFetcher()
        book.load_html(html, user_style=_font_faces(html))
        width, height = book.get_document_width(), book.get_document_height()
        if round(width) > WIDTH or round(height) > HEIGHT:
            raise CredmechError(
                f"{label} needs {width:.0f}×{height:.0f} pixels and would be cut off at "
                f"{WIDTH}×{HEIGHT}: shorten the {'masthead' if round(width) > WIDTH else 'text'}."
            )
        book.render_document(canvas)
    pixels = bytes(canvas.get_data())
    image = Image.frombytes("RGB", (WIDTH, HEIGHT), pixels, "raw", "BGRX", canvas.get_stride())
    return as_png(image)


def as_png(image: Image.Image) -> bytes:
    """The content of a PNG file."""
    png = io.BytesIO()
    image.save(png, "PNG", compress_level=3)
    return png.getvalue()


def require_glyphs(text: str, label: str) -> None:
    """Refuse text that the fonts cannot draw, as typed or in a skin's capitals."""
    for character in dict.fromkeys(text):
        missing = set(character + character.upper()) - _glyphs(*FONTS.values()) - set("\t\n\r")
        if missing and not (_is_wide(character) and missing <= _glyphs(*_chinese_fonts().values())):
            name = unicodedata.name(character, "unnamed")
            hint = f" {NO_CHINESE_FONT}." if "CJK" in name and not has_chinese_font() else ""
            raise CredmechError(
                f"{label} has the character {character!r} (U+{ord(character):04X} {name}), "
                f"which the page fonts lack.{hint}"
            )


@cache
def text_width(text: str) -> float:
    """The width of a masthead in its widest font, in units of the font's size."""
    narrow = "".join(character for character in text if not _is_wide(character))
    fonts = [FONTS["Page Serif", 700], FONTS["Page Sans", 900]]
    widest = max(ImageFont.truetype(font, 1000).getlength(narrow) for font in fonts)
    return widest / 1000 + len(text) - len(narrow)


def data_url(content: bytes, mime_type: str) -> str:
    """A file's content as a URL that a page may use."""
    return f"data:{mime_type};base64,{base64.b64encode(content).decode()}"


class _FontFetcher(plutoprint.ResourceFetcher):
    """Answers with our fonts or with nothing. plutoprint decodes data URLs without a fetcher."""

    def fetch_url(self, url: str) -> plutoprint.ResourceData:
        fonts = [*FONTS.values(), *_chinese_fonts().values()]
        path = {_font_url(font): font for font in fonts}.get(url)
        return plutoprint.ResourceData(path.read_bytes() if path else b"")


@contextmanager
def _no_system_fonts() -> Iterator[None]:
    """Use the empty font configuration, and keep it from programs that the user starts later."""
    plutoprint.plutobook_set_fontconfig_path(DATA)
    try:
        yield
    finally:
        # plutoprint sets the variable in C, so os.environ still has the user's own value.
        if "FONTCONFIG_PATH" in os.environ:
            os.putenv("FONTCONFIG_PATH", os.environ["FONTCONFIG_PATH"])
        else:
            os.unsetenv("FONTCONFIG_PATH")


def _font_faces(html: str) -> str:
    """The page's @font-face rules. The large Chinese fonts are added only where needed."""
    chinese = _chinese_fonts() if any(map(_is_wide, set(html))) else {}
    return "".join(
        f'@font-face {{ font-family: "{family}"; font-weight: {weight}; '
        f'src: url("{_font_url(path)}"); }}'
        for (family, weight), path in (FONTS | chinese).items()
    )


def _font_url(path: Path) -> str:
    return f"font:{path.name}"


def _chinese_fonts() -> dict[tuple[str, int], Path]:
    return {
        ("Page Chinese", weight): next(Path(str(files(package))).glob("*.otf"))
        for weight, package in CHINESE_FONTS.items()
        if has_chinese_font()
    }


def _is_wide(character: str) -> bool:
    return unicodedata.east_asian_width(character) in "WF"


@cache
def _glyphs(*fonts: Path) -> set[str]:
    """The characters that every one of the fonts has."""
    tables = []
    for path in fonts:
        with TTFont(path) as font:
            tables.append(set(map(chr, font.getBestCmap())))
    return set.intersection(*tables) if tables else set()
