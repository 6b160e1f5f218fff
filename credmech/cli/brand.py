"""`credmech brand`."""

from pathlib import Path
from typing import Annotated

import typer

from credmech.cli.materials import MaterialsChoice
from credmech.study.command import ModelChoice, with_options

_QUICK = "Only the prior, probes and patching, on three articles at the cheapest resolution."
_LAYER = "The layer (from 0) for the SAE and the steering, instead of the one that patching finds."


@with_options
def brand(
    model: ModelChoice,
    materials: MaterialsChoice,
    out: Annotated[Path, typer.Option(help="The run folder. The same command resumes it.")],
    quick: Annotated[bool, typer.Option("--quick", help=_QUICK)] = False,
    layer: Annotated[int | None, typer.Option(min=0, help=_LAYER)] = None,
    seed: Annotated[int, typer.Option(min=0, help="For resampling, controls and the SAEs.")] = 0,
    min_mass: Annotated[
        float,
        typer.Option(min=0, max=1, help="Stop if Yes and No get less probability than this."),
    ] = 0.01,
) -> None:
    """Measure, localize and steer a vision-language model's trust in a news page's masthead."""
    from credmech.report import NotRun, Verdict
    from credmech.store import processes
    from credmech.studies.brand.report import findings
    from credmech.studies.brand.study import check_request, run_study

    chosen = materials.load()
    check_request(chosen, quick=quick, layer=layer, seed=seed)
    loaded = model.load(cheapest_images=quick)
    results = run_study(
        loaded, out, materials=chosen, quick=quick, layer=layer, seed=seed, min_mass=min_mass
    )
    if not processes.is_main():
        return
    for each in findings(results):
        if isinstance(each, Verdict):
            typer.echo(f"{each.text}\n  {each.detail}")
        elif isinstance(each, NotRun):
            typer.echo(f"Not run: {each.what}. {each.reason}")
    typer.echo(f"Report: {out / 'report.html'}")
