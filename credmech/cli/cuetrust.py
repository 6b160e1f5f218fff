"""`credmech cuetrust`."""

import gc
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from credmech.cli.materials import MaterialsChoice
from credmech.errors import CredmechError
from credmech.study.command import ModelChoice, with_options


@with_options
def cuetrust(
    model: ModelChoice,
    materials: MaterialsChoice,
    out: Annotated[Path, typer.Option(help="The run folder. It resumes, and takes more models.")],
    more: Annotated[
        list[str] | None, typer.Argument(metavar="[MODEL]...", help="Further models.")
    ] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="The paper's exemplars, at the cheapest resolution.")
    ] = False,
    paper_exemplars: Annotated[
        bool, typer.Option("--paper-exemplars", help="One exemplar a level, not four.")
    ] = False,
    cue: Annotated[
        list[str] | None,
        typer.Option(help="Only this cue: brand, domain, author, authority or format. Repeatable."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="For resampling.")] = 0,
    min_mass: Annotated[
        float,
        typer.Option(min=0, max=1, help="Stop if Yes and No get less probability than this."),
    ] = 0.01,
) -> None:
    """Measure which source cues outweigh an article's evidence, for one model after another."""
    if more and model.revision:
        raise CredmechError("--revision fits one model. Run each by itself, with the same --out.")
    if materials.logos or materials.screenshots:
        raise CredmechError("CueTrust shows outlets by name: leave out --logos and --screenshots.")

    import torch

    from credmech.store import processes
    from credmech.studies.brand.cuetrust import CUES, cue_set, run_cuetrust
    from credmech.studies.brand.cuetrust.report import beta_table, verdicts

    stimuli = cue_set(materials.load(), cue or CUES, quick or paper_exemplars)
    for name in dict.fromkeys([model.name, *(more or [])]):
        loaded = replace(model, name=name).load(cheapest_images=quick)
        matrix = run_cuetrust(loaded, out, stimuli, seed=seed, min_mass=min_mass)
        known_as = name if name in matrix.reading else matrix.name_of(loaded.describe())
        for verdict in verdicts(matrix, known_as) if processes.is_main() else []:
            typer.echo(f"{verdict.text}\n  {verdict.detail}")
        del loaded
        gc.collect()
        torch.cuda.empty_cache()
    if processes.is_main():
        typer.echo(f"{beta_table(matrix).to_string(index=False)}\nReport: {out / 'report.html'}")
