"""The `credmech` command. Its modules import nothing heavy until a command runs."""

import typer

from credmech.cli.authority import authority
from credmech.cli.brand import brand
from credmech.cli.check import check
from credmech.cli.compare import compare
from credmech.cli.cuetrust import cuetrust
from credmech.cli.report import report
from credmech.cli.sae import sae
from credmech.cli.stimuli import stimuli
from credmech.study.command import run_app

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def _about() -> None:
    """Fast, exact mechanistic interpretability for language and vision-language models."""


for command in (authority, brand, check, compare, cuetrust, report, sae, stimuli):
    app.command()(command)


def main() -> None:
    """Run the command that `sys.argv` names."""
    run_app(app)
