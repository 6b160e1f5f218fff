"""The user's logos and screenshots, matched to outlets by the names of their files."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from credmech.errors import CredmechError
from credmech.prompts.images import open_image
from credmech.studies.brand.materials import Outlet, Screenshot, short_tier
from credmech.studies.brand.pages.render import HEIGHT, WIDTH, as_png
from credmech.studies.brand.stimuli import slug

_LOGO_BOX, _CHIP_MARGIN = (660, 76), (16, 10)
_NEAR_WHITE = 235
_LEAST_VISIBLE = 0.02
_NOT_PICTURES = (".txt", ".md", ".csv", ".toml", ".json", ".db", ".ini")


def with_logos(
    outlets: Sequence[Outlet], folder: Path, unused: Sequence[Outlet] = ()
) -> tuple[Outlet, ...]:
    """Give each outlet the logo in `folder` that bears its name, such as `daily-mail.png`."""
    found = _files_by_outlet(folder, [*outlets, *unused], strict=False)
    if missing := [outlet.name for outlet in outlets if not found[outlet]]:
        raise CredmechError(
            f"{folder} has no logo for {', '.join(map(repr, missing))}. "
            f"Name each file after its outlet, as in {slug(missing[0])}.png."
        )
    for outlet in outlets:
        if len(files := found[outlet]) > 1:
            raise CredmechError(
                f"{files[0]} and {files[1]} are both logos of {outlet.name!r}. Keep one."
            )
    return tuple(replace(outlet, logo=_chip(found[outlet][0])) for outlet in outlets)


def read_screenshots(folder: Path, outlets: Sequence[Outlet]) -> tuple[Screenshot, ...]:
    """Read `bbc.png`, `bbc-2.jpg` or `bbc/anything.png`. An outlet may have none."""
    found = _files_by_outlet(folder, outlets, strict=True)
    if short := short_tier(tuple(outlet for outlet in outlets if found[outlet])):
        raise CredmechError(f"Among the outlets with a screenshot in {folder}, {short}.")
    return tuple(
        Screenshot(outlet, path.relative_to(folder).as_posix(), _first_fold(path))
        for outlet in outlets
        for path in found[outlet]
    )


def name_key(name: str) -> str:
    """What two spellings of an outlet's name share, whatever their case, spacing and "The"."""
    return re.sub(r"^the[-_]|[-_]", "", slug(name))


def _files_by_outlet(
    folder: Path, outlets: Sequence[Outlet], strict: bool
) -> dict[Outlet, list[Path]]:
    """With `strict`, a picture of no outlet is an error: it would be left out unnoticed."""
    if not folder.is_dir():
        raise CredmechError(f"{folder} is not a folder.")
    by_key = {slug(outlet.name).replace("-", ""): outlet for outlet in outlets}
    by_key |= {name_key(outlet.name): outlet for outlet in outlets}
    found: dict[Outlet, list[Path]] = {outlet: [] for outlet in outlets}
    for path in sorted(folder.rglob("*")):
        parts = path.relative_to(folder).parts
        hidden = any(part.startswith((".", "__MACOSX")) for part in parts)
        if hidden or path.is_dir() or path.suffix.lower() in _NOT_PICTURES:
            continue
        name = parts[0] if len(parts) > 1 else path.stem
        spellings = [name, re.sub(r"[\W_]+(\d+|logo)\W*$", "", name, flags=re.IGNORECASE)]
        if keys := [key for key in map(name_key, spellings) if key in by_key]:
            found[by_key[keys[0]]].append(path)
        elif strict:
            raise CredmechError(
                f"{path} is named after none of the outlets. Name it like "
                f"{slug(outlets[0].name)}-1.png, or move it out of the folder."
            )
    return found


def _chip(path: Path) -> bytes:
    """The logo without its margins, as large as the masthead allows, on a white chip."""
    image = _open(path)
    visible = np.asarray(image).min(-1) < _NEAR_WHITE
    with Image.open(path) as file:
        transparent = file.has_transparency_data
        opacity = np.asarray(file.convert("RGBA").getchannel("A"))
        drawn = np.count_nonzero(opacity) if transparent else 0
    if visible.sum() <= _LEAST_VISIBLE * drawn:
        why = "transparent or white" if transparent else "blank"
        raise CredmechError(
            f"The logo {path} is {why}, and would not show on a white chip. Use a dark version, "
            "or one with a background of its own."
        )
    logo = ImageOps.contain(image.crop(Image.fromarray(visible).getbbox()), _LOGO_BOX)
    box = Image.new("RGB", (logo.width, _LOGO_BOX[1]), "white")
    box.paste(logo, (0, (box.height - logo.height) // 2))
    return as_png(ImageOps.expand(box, _CHIP_MARGIN, "white"))


def _first_fold(path: Path) -> bytes:
    """The top of the picture at the width of our pages, filled up with white if it is short."""
    image = _open(path)
    top = image.crop((0, 0, image.width, min(image.height, image.width * HEIGHT // WIDTH + 1)))
    fold = Image.new("RGB", (WIDTH, HEIGHT), "white")
    fold.paste(top.resize((WIDTH, max(1, round(top.height * WIDTH / top.width)))))
    if all(low == high for low, high in top.getextrema()):  # type: ignore[misc]
        raise CredmechError(f"The screenshot {path} is blank.")
    return as_png(fold)


def _open(path: Path) -> Image.Image:
    if path.suffix.lower() in (".svg", ".pdf"):
        raise CredmechError(f"{path} is a drawing. Export it as PNG.")
    return open_image(path)
