"""`credmech stimuli`."""

from pathlib import Path
from typing import Annotated

import typer

from credmech.cli.materials import MaterialsChoice
from credmech.study.command import with_options

_SETS = (
    "main, battery, logo, content, held-out, es, zh, screenshots, cuetrust, cuetrust-paper, "
    "figure2, figure7, figure13"
)


@with_options
def stimuli(
    materials: MaterialsChoice,
    out: Annotated[Path, typer.Option(help="Each set gets a folder in this one.")],
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SET]...", help=f"Any of {_SETS}. By default, all that can be."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="For --sample.")] = 0,
) -> None:
    """Draw the brand study's pages, each set with its table, hash and contact sheet."""
    from credmech.studies.brand.catalog import SETS, make_sets, write_sets

    loaded = materials.load(seed)
    made = make_sets(loaded, names or ())
    typer.echo(write_sets(made, out).to_string(index=False))
    for name in SETS:
        if not names and name not in made:
            typer.echo(f"Not made: {name}. {loaded.lacks(name)}")
    typer.echo(f"Written to {out}")
