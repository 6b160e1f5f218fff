"""`credmech check`."""

from pathlib import Path
from typing import Annotated

import typer

import credmech as cm
from credmech.study.command import ModelChoice, with_options


@with_options
def check(
    model: ModelChoice,
    answers: Annotated[tuple[str, str], typer.Option(help="Two answers to try.")] = ("Yes", "No"),
    image: Annotated[Path | None, typer.Option(help="An image to try, of your own size.")] = None,
) -> None:
    """Show a model's sites, answer tokens and shortcuts; fail if a result would be wrong."""
    report = cm.check(model.load(), answers=answers, image=image)
    typer.echo(str(report))
    raise typer.Exit(0 if report.ok else 1)
