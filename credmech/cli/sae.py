"""`credmech sae`."""

import re
from pathlib import Path
from typing import Annotated

import typer

import credmech as cm
from credmech.study.command import ModelChoice, Only, Out, panel, parse_layers, with_options

_data, _training = panel("Data"), panel("Training")


@with_options
def sae(
    model: ModelChoice,
    data: Annotated[
        str,
        typer.Option(
            metavar="PATH",
            help="A text file with a prompt a line, a folder of images, a table or records (JSON, "
            "CSV, Parquet, Arrow, xlsx), a saved data set, or hf:OWNER/NAME.",
        ),
    ],
    out: Out,
    only: Only = None,
    layers: Annotated[str, typer.Option(help="Counted from 0, such as 8-23 or 4,8,12.")] = "all",
    seeds: Annotated[int, typer.Option(min=1, help="SAEs for each layer.")] = 1,
    site: Annotated[
        str, typer.Option(help="The kind of site, such as mlp_out or vision.resid_post.")
    ] = "resid_post",
    at: Annotated[str, typer.Option(help="Positions: all, last, image or an index.")] = "all",
    answers: Annotated[
        tuple[str, str] | None,
        typer.Option(help="Two answers whose log-odds splicing should keep."),
    ] = None,
    ask: Annotated[str, _data("The question for each image.")] = "Describe this image.",
    text_column: Annotated[str, _data("A data set's column of text.")] = "text",
    image_column: Annotated[str, _data("A data set's column of images.")] = "image",
    words: Annotated[int | None, _data("Cut running text into prompts of this many words.")] = None,
    limit: Annotated[int | None, _data("Use only this many prompts.")] = None,
    activations: Annotated[Path | None, _data("Keep the stores here, to share them.")] = None,
    store: Annotated[
        bool, _data("Keep the rows on disk. Without, all SAEs train from one pass of the model.")
    ] = True,
    k: Annotated[int, _training("Active latents in a row.", "--k")] = 32,
    expansion: Annotated[int, _training("Latents for each input dimension.")] = 8,
    steps: Annotated[int | None, _training("By default two passes, and at least 300.")] = None,
    batch_size: Annotated[int | None, _training("By default 256 to 4,096 rows.")] = None,
    lr: Annotated[float | None, _training("By default from the width and the steps.")] = None,
    held_out: Annotated[float, _training("The share of prompts to measure on.")] = 0.05,
    checkpoint_every: Annotated[int | None, _training("Steps; by default two minutes.")] = None,
) -> None:
    """Train TopK SAEs for many layers from one pass over the data, and report on them.

    Stages: collect, train, splice, features.
    """
    from credmech.studies.sae.study import STUDY

    STUDY.select(only)
    layer_indices = parse_layers(layers)
    source = cm.Source(
        data, ask=ask, text_column=text_column, image_column=image_column, words=words, limit=limit
    )
    shared = [activations, *sorted(activations.glob("*"))] if activations else []
    table = cm.train_layers(
        model.resuming(out, *shared).load(),
        source,
        out,
        site,
        layers=layer_indices,
        at=int(at) if re.fullmatch(r"-?\d+", at) else at,
        seeds=seeds,
        readout=cm.LogitDiff(*answers) if answers else None,
        activations=activations,
        store=store,
        checkpoint_every=checkpoint_every,
        only=only,
        k=k,
        expansion=expansion,
        steps=steps,
        batch_size=batch_size,
        lr=lr,
        held_out=held_out,
    )
    summary = table.filter(["site", "seed", "fvu", "dead", "loss_kept", "kl_kept", "readout_kept"])
    if len(summary):
        typer.echo(summary.to_string(index=False, float_format="{:.3f}".format))
    typer.echo(f"Report: {out / 'report.html'}")
