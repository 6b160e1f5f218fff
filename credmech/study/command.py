"""What every study's command has: the model's options, `--out`, `--only`, and plain errors.

Nothing heavy is imported until a command runs.
"""

import contextlib
import functools
import inspect
import io
import json
import re
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import credmech as cm
from credmech.errors import CredmechError
from credmech.store import processes

if TYPE_CHECKING:
    from credmech.endpoints.endpoint import Endpoint
    from credmech.model.core import Model

# These may differ from one command on a folder to the next.
# The manifest holds all others, so --api-key-env must stay here: a user may give it the key itself.
_FREE_OPTIONS = (
    "--out",
    "--only",
    "--report",
    "--device-map",
    "--tensor-parallel",
    "--concurrency",
    "--min-mass",
    "--api-key-env",
)

Out = Annotated[Path, typer.Option(help="The run folder. The same command resumes it.")]
Only = Annotated[
    list[str] | None,
    typer.Option(metavar="STAGE", help="Run this stage and what it needs. Repeatable."),
]


def panel(title: str) -> Callable[..., Any]:
    """Return a function that declares options under one title of the help."""

    def option(text: str, *names: str, metavar: str | None = None, min: int | None = None) -> Any:
        return typer.Option(*names, help=text, rich_help_panel=title, metavar=metavar, min=min)

    return option


_option, _api = panel("Model"), panel("Closed models")


@dataclass(frozen=True)
class ModelChoice:
    """The command line's model options. Nothing is loaded before `load`."""

    name: Annotated[str, typer.Argument(metavar="MODEL", help="A hub id or a folder.")]
    revision: Annotated[str | None, _option("A branch, tag or commit on the hub.")] = None
    dtype: Annotated[
        str | None, _option("float32, bfloat16 or float16. A resumed run keeps its own.")
    ] = None
    device_map: Annotated[
        str | None, _option("cpu, cuda:1, auto, or JSON from module names to devices.")
    ] = None
    tensor_parallel: Annotated[
        bool, _option("Shard the model over torchrun's processes.", "--tensor-parallel")
    ] = False
    load_in_4bit: Annotated[
        bool, _option("Quantise to NF4 with bitsandbytes.", "--load-in-4bit")
    ] = False
    processor: Annotated[
        list[str] | None,
        _option("A processor setting, such as do_image_splitting=false.", metavar="KEY=VALUE"),
    ] = None
    template: Annotated[
        list[str] | None,
        _option("A chat template variable, such as reasoning_effort=low.", metavar="KEY=VALUE"),
    ] = None
    trust_remote_code: Annotated[
        bool, _option("Run code that comes with the model.", "--trust-remote-code")
    ] = False

    def resuming(self, *folders: Path) -> "ModelChoice":
        """These options, completed from the first run among `folders` that has this model.

        Two defaults could differ on a resume, so they come from that run: the precision, which
        depends on the machine, and the date, where a chat template writes one.
        """
        from credmech.study.resuming import recorded_model

        recorded = next(filter(None, (recorded_model(path, self.name) for path in folders)), None)
        if recorded is None:
            return self
        day = recorded["template"]["variables"].get("today")
        template = [f"today={day}", *(self.template or [])] if day else self.template
        return replace(self, dtype=self.dtype or recorded["dtype"], template=template)

    def sees_images(self) -> bool:
        """Whether it is a vision-language model, by its config alone."""
        from credmech.model.loading.load import sees_images

        return sees_images(self.name, **self._hub_options)

    @property
    def _hub_options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    def load(self, *, cheapest_images: bool = False) -> "Model":
        """Load the model. The user's own processor settings win over `cheapest_images`."""
        from transformers.utils import logging

        from credmech.model.loading.load import sharding_config

        logging.set_verbosity_error()
        logging.disable_progress_bar()
        settings = pairs(self.processor)
        if cheapest_images and not settings:
            settings = cm.cheapest_image_settings(self.name, **self._hub_options)
        placement: dict[str, Any] = {
            "dtype": self.dtype,
            "device_map": self.device_map and _parse_value(self.device_map),
        }
        if self.tensor_parallel:
            placement["distributed_config"] = sharding_config(self.name, **self._hub_options)
        return cm.load(
            self.name,
            processor_kwargs=settings,
            template_kwargs=pairs(self.template),
            load_in_4bit=self.load_in_4bit,
            **self._hub_options,
            **{key: value for key, value in placement.items() if value is not None},
        )


@dataclass(frozen=True)
class EndpointChoice:
    """The command line's endpoint options."""

    endpoint: Annotated[
        str | None,
        _api("Ask MODEL at this OpenAI-compatible API.", metavar="URL"),
    ] = None
    concurrency: Annotated[int, _api("Requests in flight at once.")] = 4
    request: Annotated[
        list[str] | None,
        _api("A field of each request; null takes one out.", metavar="KEY=VALUE"),
    ] = None
    api_key_env: Annotated[
        str | None,
        _api(
            "The environment variable with the server's key. By default, OPENAI_API_KEY is sent "
            "only to OpenAI or OPENAI_BASE_URL.",
            metavar="NAME",
        ),
    ] = None

    def open(self, model: ModelChoice) -> "Endpoint | None":
        """The endpoint that serves `model`, or None for a local model. No request is sent yet."""
        if self.endpoint is None:
            if self.request or self.api_key_env:
                option = "--request" if self.request else "--api-key-env"
                raise CredmechError(f"{option} needs an --endpoint.")
            return None
        if model != ModelChoice(model.name):
            raise CredmechError(
                "The Model options, such as --dtype, do not apply to an --endpoint."
            )

        from credmech.endpoints.endpoint import Endpoint

        options: dict[str, Any] = {"request": pairs(self.request), "api_key_env": self.api_key_env}
        return Endpoint(self.endpoint, model.name, self.concurrency, **options)


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Spread each of a command's parameters that is a dataclass into an option for each field."""
    declared = inspect.signature(command).parameters
    fields = {
        name: inspect.signature(parameter.annotation, eval_str=True).parameters
        for name, parameter in declared.items()
        if isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation)
    }

    @functools.wraps(command)
    def run(_context: typer.Context, **values: Any) -> None:
        from credmech.store.manifest import command_options

        groups = {
            name: declared[name].annotation(**{field: values.pop(field) for field in names})
            for name, names in fields.items()
        }
        token = command_options.set(_options_as_typed(_context))
        try:
            command(**groups, **values)
        except KeyboardInterrupt:
            if "model" in groups and "out" in values and processes.is_main():
                out = values["out"]
                message = f"Stopped. Finished work is in {out}: the same command resumes it."
                print(f"\n{message}", file=sys.stderr)
            raise
        finally:
            command_options.reset(token)

    spread: list[inspect.Parameter] = []
    for name, param in declared.items():
        spread += fields[name].values() if name in fields else [param]
    names = [param.name for param in spread]
    if taken := [name for name in names if names.count(name) > 1]:
        raise CredmechError(f"A setting cannot be called {taken[0]!r}: the command has that name.")
    parameters = [param.replace(kind=param.KEYWORD_ONLY) for param in spread]
    parameters.append(inspect.Parameter("_context", parameters[0].kind, annotation=typer.Context))
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {param.name: param.annotation for param in parameters}
    return run


def run_app(app: typer.Typer) -> None:
    """Run a command. Bad input ends it with one line and status 1.

    Of several processes only the main one prints results. Any of them may print an error.
    """
    try:
        with contextlib.redirect_stdout(sys.stdout if processes.is_main() else io.StringIO()):
            app()
    except CredmechError as error:
        print("Error:", " ".join(str(error).split()), file=sys.stderr)
        sys.exit(1)


def study_app(
    description: str,
    settings_class: type,
    run: Callable[[ModelChoice, Path, Any, list[str] | None], str],
    write_report: Callable[[Path], str],
) -> typer.Typer:
    """A study's command, with an option for each setting. It prints what the functions return."""

    def report_and_exit(folder: Path | None) -> None:
        if folder:
            typer.echo(write_report(folder))
            raise typer.Exit

    text = "Only write this folder's report again, with no model."
    report_option = typer.Option(metavar="DIR", help=text, callback=report_and_exit, is_eager=True)

    def main(
        model: ModelChoice,
        out: Out,
        settings: settings_class,  # type: ignore[valid-type]
        only: Only = None,
        report: Annotated[Path | None, report_option] = None,
    ) -> None:
        typer.echo(run(model, out, settings, only))

    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command(help=description)(with_options(main))
    return app


def pairs(options: list[str] | None) -> dict[str, Any]:
    """KEY=VALUE options as a dict."""
    values = {}
    for item in options or []:
        key, equals, value = item.partition("=")
        if not equals:
            raise CredmechError(f"Expected KEY=VALUE, got {item!r}.")
        values[key] = _parse_value(value)
    return values


def parse_layers(text: str) -> list[int] | None:
    """The layers in text such as `2,8-11`, both ends included; None for `all`."""
    if text == "all":
        return None
    layers: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", part.strip())
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise CredmechError(f"--layers takes layers such as 8-23 or 4,8,12, not {text!r}.")
        layers += range(int(match[1]), int(match[2] or match[1]) + 1)
    return layers


def _options_as_typed(context: typer.Context) -> dict[str, str]:
    """Each option that is not at its default, as it would be typed, by its flag."""
    options = {}
    for option in context.command.params:
        flag, value = option.opts[0], context.params.get(option.name or "")
        if not flag.startswith("--") or flag in _FREE_OPTIONS or value in (option.default, ()):
            continue
        if isinstance(value, bool):
            options[flag] = flag if value else option.secondary_opts[0]
        else:
            values = value if isinstance(value, list | tuple) else [value]
            options[flag] = " ".join(f"{flag} {shlex.quote(str(item))}" for item in values)
    return options


def _parse_value(text: str) -> Any:
    """JSON where the text is JSON, with `False` read as `false`; otherwise the text itself."""
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except json.JSONDecodeError:
        return text
