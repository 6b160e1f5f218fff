"""Every stimulus set by name, written out with its table, hash and contact sheet."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import pandas as pd
from PIL import Image, ImageDraw, ImageFont

from credmech import CredmechError
from credmech.store.files import PathLike, write_bytes
from credmech.store.outputs import writing_outputs
from credmech.store.runs import open_run
from credmech.store.tables import write_csv
from credmech.studies.brand import sets
from credmech.studies.brand.cues import cue_set
from credmech.studies.brand.materials import Materials
from credmech.studies.brand.pages.render import FONTS, HEIGHT, WIDTH, as_png
from credmech.studies.brand.stimuli import StimulusSet, main_set

SETS: dict[str, Callable[[Materials], StimulusSet]] = {
    "main": main_set,
    "battery": sets.battery_set,
    "logo": sets.logo_set,
    "content": sets.content_set,
    "held-out": sets.held_out_set,
    "es": partial(sets.language_set, language="es"),
    "zh": partial(sets.language_set, language="zh"),
    "screenshots": sets.screenshot_set,
    "cuetrust": cue_set,
    "cuetrust-paper": partial(cue_set, paper_exemplars=True),
    "figure2": sets.design_sample,
    "figure7": sets.outlet_sample,
    "figure13": sets.language_sample,
}

_GAP, _CAPTION = 8, 22


def make_sets(materials: Materials, names: Sequence[str] = ()) -> dict[str, StimulusSet]:
    """Draw the sets called `names`, or else every set that the materials allow."""
    if unknown := [name for name in names if name not in SETS]:
        raise CredmechError(f"There is no set {unknown[0]!r}: choose from {', '.join(SETS)}.")
    names = names or [name for name in SETS if not materials.lacks(name)]
    return {name: SETS[name](materials) for name in names}


def write_sets(stimulus_sets: dict[str, StimulusSet], out: PathLike) -> pd.DataFrame:
    """Give each set a folder in `out`, and save and return `set, pages, hash` as `sets.csv`.

    A folder holds `pages/`, `stimuli.csv`, `contact-sheet.png` unless the pages are text, and
    the hash in `manifest.json`. One that holds anything else is refused.
    """
    for name, stimuli in stimulus_sets.items():
        with open_run(Path(out) / name, "stimuli", {"set": name, "hash": stimuli.hash}) as run:
            run.once(partial(_write, stimuli, run.folder))
    rows = [(name, len(stimuli.table), stimuli.hash) for name, stimuli in stimulus_sets.items()]
    table = pd.DataFrame(rows, columns=["set", "pages", "hash"])
    with writing_outputs(Path(out)) as drafts:
        write_csv(table, drafts / "sets.csv")
    return table


def contact_sheet(stimuli: StimulusSet) -> Image.Image:
    """The pages in a grid over their file names: a few at half size, and more at a quarter."""
    images = stimuli.table["image"].tolist()
    captions = [Path(image).stem for image in images]
    columns, shrink = (8, 4) if len(images) > 8 else (max(3, math.ceil(len(images) / 2)), 2)
    width, height = WIDTH // shrink + _GAP, HEIGHT // shrink + _CAPTION + _GAP
    size = (min(columns, len(images)) * width, math.ceil(len(images) / columns) * height)
    sheet = Image.new("RGB", (size[0] + _GAP, size[1] + _GAP), "#d8d8d8")
    font = ImageFont.truetype(FONTS["Page Sans", 400], 11 if shrink > 2 else 17)
    for index, (image, caption) in enumerate(zip(images, captions, strict=True)):
        cell = Image.new("RGB", (width - _GAP, height - _GAP), "#d8d8d8")
        cell.paste(stimuli.picture(image).reduce(shrink))
        ImageDraw.Draw(cell).text((0, cell.height - _CAPTION), caption, "black", font)
        sheet.paste(cell, (_GAP + index % columns * width, _GAP + index // columns * height))
    return sheet


def _write(stimuli: StimulusSet, folder: Path) -> None:
    stimuli.write(folder)
    if stimuli.medium != "text":
        with writing_outputs(folder) as drafts:
            write_bytes(drafts / "contact-sheet.png", as_png(contact_sheet(stimuli)))
