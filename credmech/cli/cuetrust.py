"""`credmech cuetrust`."""

import gc
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from credmech.cli.materials import AnswerPair, MaterialsChoice, MinMass, QuestionText
from credmech.errors import CredmechError
from credmech.study.command import EndpointChoice, ModelChoice, Only, with_options


@with_options
def cuetrust(
    model: ModelChoice,
    materials: MaterialsChoice,
    endpoint_options: EndpointChoice,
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
    seed: Annotated[int, typer.Option(min=0, help="For --sample and resampling.")] = 0,
    min_mass: MinMass = 0.01,
    question: QuestionText = None,
    answers: AnswerPair = ("Yes", "No"),
    only: Only = None,
) -> None:
    """Measure which source cues outweigh an article's evidence, for one model after another.

    Its one stage is scores, which first checks that each cue is read.
    """
    if more and model.revision:
        raise CredmechError("--revision fits one model. Run each by itself, with the same --out.")
    if more and endpoint_options.endpoint:
        raise CredmechError(
            "At an --endpoint, a folder takes one model. Give each its own --out, and join them "
            "with credmech compare."
        )
    if materials.logos or materials.screenshots:
        raise CredmechError("CueTrust shows outlets by name: leave out --logos and --screenshots.")

    import torch

    from credmech.store.runs.progress import say
    from credmech.studies.brand.cuetrust import cue_set
    from credmech.studies.brand.cuetrust.findings import effects_as_text
    from credmech.studies.brand.cuetrust.study import STUDY, CueTrustSettings
    from credmech.studies.brand.measures.questions import CREDIBLE, Question

    STUDY.select(only)
    trust_question = Question(CREDIBLE if question is None else question, *answers)
    endpoint = endpoint_options.open(model)
    models = [replace(model, name=name) for name in dict.fromkeys([model.name, *(more or [])])]
    inputs = materials.load(seed, [endpoint] if endpoint else models)
    cues = cue_set(inputs, cue or None, quick or paper_exemplars)
    settings = CueTrustSettings(cues, trust_question, seed, min_mass, inputs.selection)
    for number, choice in enumerate(models, 1):
        if len(models) > 1:
            say(f"Model {number} of {len(models)}.")
        loaded = endpoint or choice.resuming(out).load(cheapest_images=quick)
        results = STUDY.run(loaded, out, settings, only)
        del loaded
        gc.collect()
        torch.cuda.empty_cache()
    *verdicts, report = STUDY.summarize(results).splitlines()
    typer.echo("\n".join([*verdicts, effects_as_text(results.matrix), report]))
