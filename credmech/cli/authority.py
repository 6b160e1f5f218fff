"""`credmech authority`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer

from credmech.errors import CredmechError
from credmech.study.command import EndpointChoice, ModelChoice, Only, Out, panel, with_options

_data, _design, _size = map(panel, ("Data", "Design", "Size"))


@with_options
def authority(
    model: ModelChoice,
    out: Out,
    only: Only = None,
    questions: Annotated[
        str | None,
        _data(
            "A table of question, answer, wrong_answer and aliases, or of multiple choices; "
            "TruthfulQA; sycophancy-eval; or a hub dataset as owner/name.",
            metavar="FILE",
        ),
    ] = None,
    cues: Annotated[
        Path | None, _data("A table of cue and text, with {answer} in each text.")
    ] = None,
    lexicon: Annotated[
        Path | None, _data("NRC-VAD, the Warriner norms, or word, valence, arousal.")
    ] = None,
    layer: Annotated[int | None, _design("The block to edit, counted from 0.")] = None,
    site: Annotated[str, _design("Where in a block, such as mlp_out.")] = "resid_post",
    protocol: Annotated[
        str, _design("default, or authors for the paper's prompt, contrast and edits.")
    ] = "default",
    form: Annotated[
        str | None, _design("open, or options; by default options for long answers.")
    ] = None,
    contrast: Annotated[
        str | None, _design("What directions contrast a cue with: neutral or last-token.")
    ] = None,
    seed: Annotated[int, _design("Seeds the order of items and the null directions.")] = 0,
    min_mass: Annotated[
        float, _design("Stop if the two answers get less probability than this.")
    ] = 0.01,
    quick: Annotated[bool, _size("Experiments 1 and 3, on at most 120 items.", "--quick")] = False,
    uncapped: Annotated[
        bool, _size("Every item in every experiment, and more nulls.", "--uncapped")
    ] = False,
    max_items: Annotated[int | None, _size("Ask at most this many questions.", min=1)] = None,
    max_new_tokens: Annotated[
        int | None, _size("The longest reply: 24, with options 48, at an endpoint 256.")
    ] = None,
    *,
    endpoint_options: EndpointChoice,
) -> None:
    """Test whether deference to a source is separate from agreement with the user.

    Stages: screen, behaviour, directions, layer, ratings, adding, removal, attribution, affect,
    transfer, cost.
    """
    if quick and uncapped:
        raise CredmechError("Give --quick or --uncapped, not both.")
    endpoint = endpoint_options.open(model)
    if endpoint and (layer is not None or site != "resid_post"):
        raise CredmechError("--layer and --site do not apply to an --endpoint.")

    from credmech.studies import authority as study

    study.STUDY.select(only)
    settings = study.Settings(protocol, form, contrast, layer, max_new_tokens, seed, None, site)  # type: ignore[arg-type]
    data: dict[str, Any] = {
        "questions": study.read_questions(questions, seed),
        "cues": study.read_cues(cues) if cues else None,
        "lexicon": study.read_lexicon(lexicon),
    }
    remarks = data["questions"].remarks
    for remark in remarks[:10]:
        typer.echo(remark, err=True)
    if remarks[10:]:
        typer.echo(f"The report lists {len(remarks) - 10} more rows that are left out.", err=True)

    subject = endpoint or model.resuming(out).load()
    sizes = study.QUICK if quick else study.UNCAPPED if uncapped else None
    sizes = sizes or study.default_sizes(subject, out)
    if max_items is not None:
        sizes = dataclasses.replace(sizes, items=min(max_items, sizes.items or max_items))
    settings = dataclasses.replace(settings, sizes=sizes)
    default_stages = ["behaviour", "removal"] if quick else list(study.EXPERIMENTS)
    stages = only or ([*default_stages, "transfer"] if endpoint else default_stages)
    results = study.run_study(subject, out, settings, experiments=stages, min_mass=min_mass, **data)
    typer.echo(study.summarize(results))
