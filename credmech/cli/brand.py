"""`credmech brand`."""

from typing import Annotated

import typer

from credmech.cli.materials import AnswerPair, MaterialsChoice, MinMass, QuestionText
from credmech.study.command import EndpointChoice, ModelChoice, Only, Out, with_options

_QUICK = "Only the prior, probes and patching, on three articles at the cheapest resolution."
_LAYER = "The layer (from 0) for the SAE and the steering, instead of the one that patching finds."
_SITE = "To probe, patch and steer: resid_pre, resid_mid, resid_post, attn_out or mlp_out."


@with_options
def brand(
    model: ModelChoice,
    materials: MaterialsChoice,
    endpoint_options: EndpointChoice,
    out: Out,
    only: Only = None,
    quick: Annotated[bool, typer.Option("--quick", help=_QUICK)] = False,
    layer: Annotated[int | None, typer.Option(min=0, help=_LAYER)] = None,
    seed: Annotated[int, typer.Option(min=0, help="For --sample, resampling and the SAEs.")] = 0,
    min_mass: MinMass = 0.01,
    question: QuestionText = None,
    answers: AnswerPair = ("Yes", "No"),
    site: Annotated[str, typer.Option(help=_SITE)] = "resid_post",
) -> None:
    """Measure, localize and steer a model's trust in a news outlet's name, on pages or in text.

    Stages: pages, reading, prior, states, probes, patching, prompts, override, axes, sites,
    cue_patching, cue_blocking, sae, causes, signed, steering, held_out, battery, logos,
    language_es, language_zh, screenshots.
    """
    from credmech.studies.brand.chain.study import STUDY, BrandSettings, select
    from credmech.studies.brand.measures.questions import CREDIBLE, Question

    trust_question = Question(CREDIBLE if question is None else question, *answers)
    endpoint = endpoint_options.open(model)
    loaded = materials.load(seed, [endpoint or model])
    settings = BrandSettings(loaded, quick, layer, seed, min_mass, trust_question, site)
    stages = select(settings, only, is_local=endpoint is None)
    subject = endpoint or model.resuming(out).load(cheapest_images=quick)
    results = STUDY.run(subject, out, settings, stages)
    typer.echo(STUDY.summarize(results))
