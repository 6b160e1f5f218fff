"""`credmech compare`."""

from pathlib import Path
from typing import Annotated

import typer


def compare(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Finished brand or cuetrust runs.")
    ],
    out: Annotated[Path, typer.Option(help="The folder to write.")] = Path("comparison"),
) -> None:
    """Compare finished runs: trust in names by model size and depth, and CueTrust."""
    from credmech.studies.brand.compare import compare_runs, write_comparison
    from credmech.studies.brand.compare.report import brand_verdicts
    from credmech.studies.brand.cuetrust.findings import effects_as_text

    comparison = compare_runs(folders)
    write_comparison(comparison, out)
    for warning in comparison.warnings:
        typer.echo(warning)
    if comparison.runs:
        for verdict in brand_verdicts(comparison):
            typer.echo(str(verdict))
    if comparison.matrix:
        typer.echo(effects_as_text(comparison.matrix))
    typer.echo(f"Report: {out / 'report.html'}")
