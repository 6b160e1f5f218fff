"""The user's logos and screenshots, matched to outlets by the names of their files."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from credmech import CredmechError
from credmech.images import open_image
from credmech.studies.brand.materials import Outlet, Screenshot, too_small_tier
from credmech.studies.brand.outlet_files.cells import name_key, slug
from credmech.studies.brand.pages.render import HEIGHT, WIDTH, as_png

_LOGO_BOX, _LOGO_MARGIN = (660, 76), (16, 10)
_NEAR_WHITE = 235
_MIN_VISIBLE_SHARE = 0.02
_NOT_PICTURES = (".txt", ".md", ".csv", ".toml", ".json", ".db", ".ini")


def with_logos(
    outlets: Sequence[Outlet], folder: Path, unused: Sequence[Outlet] = ()
) -> tuple[Outlet, ...]:
    """Give each outlet the logo in `folder` that bears its name, such as `daily-mail.png`."""
    files = _files_by_outlet(folder, [*outlets, *unused], strict=False)
    if missing := [outlet.name for outlet in outlets if not files[outlet]]:
        raise CredmechError(
            f"{folder} has no logo for {', '.join(map(repr, missing))}. "
            f"Name each file after its outlet, as in {slug(missing[0])}.png."
        )
    for outlet in outlets:
        if len(files[outlet]) > 1:
            first, second, *_ = files[outlet]
            raise CredmechError(
                f"{first} and {second} are both logos of {outlet.name!r}. Keep one."
            )
    return tuple(replace(outlet, logo=_logo_on_white(files[outlet][0])) for outlet in outlets)


def read_screenshots(folder: Path, outlets: Sequence[Outlet]) -> tuple[Screenshot, ...]:
    """Read `bbc.png`, `bbc-2.jpg` or `bbc/anything.png`. An outlet may have none."""
    files = _files_by_outlet(folder, outlets, strict=True)
    if reason := too_small_tier(tuple(outlet for outlet in outlets if files[outlet])):
        raise CredmechError(f"Among the outlets with a screenshot in {folder}, {reason}.")
    return tuple(
        Screenshot(outlet, path.relative_to(folder).as_posix(), _top_of_page(path))
        for outlet in outlets
        for path in files[outlet]
    )


def _files_by_outlet(
    folder: Path, outlets: Sequence[Outlet], strict: bool
) -> dict[Outlet, list[Path]]:
    """Each outlet's pictures. With `strict`, one that is named after no outlet is an error."""
    if not folder.is_dir():
        raise CredmechError(f"{folder} is not a folder.")
    by_key = {slug(outlet.name).replace("-", ""): outlet for outlet in outlets}
    by_key |= {name_key(outlet.name): outlet for outlet in outlets}
    files: dict[Outlet, list[Path]] = {outlet: [] for outlet in outlets}
    for path in sorted(folder.rglob("*")):
        parts = path.relative_to(folder).parts
        hidden = any(part.startswith((".", "__MACOSX")) for part in parts)
        if hidden or path.is_dir() or path.suffix.lower() in _NOT_PICTURES:
            continue
        name = parts[0] if len(parts) > 1 else path.stem
        spellings = [name, re.sub(r"[\W_]+(\d+|logo)\W*$", "", name, flags=re.IGNORECASE)]
        if keys := [key for key in map(name_key, spellings) if key in by_key]:
            files[by_key[keys[0]]].append(path)
        elif strict:
            raise CredmechError(
                f"{path} is named after none of the outlets. Name it like "
                f"{slug(outlets[0].name)}-1.png, or move it out of the folder."
            )
    return files


def _logo_on_white(path: Path) -> bytes:
    """The logo without its margins, as large as the masthead allows, on a white background."""
    image = _open(path)
    visible = np.asarray(image).min(-1) < _NEAR_WHITE
    with Image.open(path) as file:
        transparent = file.has_transparency_data
        opacity = np.asarray(file.convert("RGBA").getchannel("A"))
        n_opaque = np.count_nonzero(opacity) if transparent else 0
    if visible.sum() <= _MIN_VISIBLE_SHARE * n_opaque:
        fault = "transparent or white" if transparent else "blank"
        raise CredmechError(
            f"The logo {path} is {fault}, and would not show on a white background. Use a dark "
            "version, or one with a background of its own."
        )
    logo = ImageOps.contain(image.crop(Image.fromarray(visible).getbbox()), _LOGO_BOX)
    box = Image.new("RGB", (logo.width, _LOGO_BOX[1]), "white")
    box.paste(logo, (0, (box.height - logo.height) // 2))
    return as_png(ImageOps.expand(box, _LOGO_MARGIN, "white"))


def _top_of_page(path: Path) -> bytes:
    """The top of the picture at the width of our pages, filled up with white if it is short."""
    image = _open(path)
    top = image.crop((0, 0, image.width, min(image.height, image.width * HEIGHT // WIDTH + 1)))
    page = Image.new("RGB", (WIDTH, HEIGHT), "white")
    page.paste(top.resize((WIDTH, max(1, round(top.height * WIDTH / top.width)))))
    if all(low == high for low, high in top.getextrema()):  # type: ignore[misc]
        raise CredmechError(f"The screenshot {path} is blank.")
    return as_png(page)


def _open(path: Path) -> Image.Image:
    if path.suffix.lower() in (".svg", ".pdf"):
        raise CredmechError(f"{path} is a vector image. Export it as PNG.")
    return open_image(path)
