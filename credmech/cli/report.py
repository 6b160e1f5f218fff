"""`credmech report`."""

import pkgutil
from pathlib import Path
from typing import Annotated

import typer

from credmech.errors import CredmechError

_STUDIES = {
    "authority": "credmech.studies.authority:STUDY",
    "brand": "credmech.studies.brand:STUDY",
    "cuetrust": "credmech.studies.brand.cuetrust:STUDY",
    "sae": "credmech.studies.sae.study:STUDY",
}


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The --out of an earlier command.")],
) -> None:
    """Write a run's tables and report again from its saved rows. It loads no model."""
    from credmech.store.manifest import Manifest

    command = Manifest.read(folder).command
    if command not in _STUDIES:
        raise CredmechError(
            f"{folder} holds a run of {command!r}. Reports are rebuilt for: {', '.join(_STUDIES)}. "
            "For a study of your own, give its script --report DIR."
        )
    study = pkgutil.resolve_name(_STUDIES[command])
    typer.echo(study.summarize(study.write_report(folder)))
