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
    from credmech.study.study import Study

# They may differ from one command on a folder to the next.
# The manifest holds all others, so --api-key-env must stay here: a user may give it the key itself.
_FREE_OPTIONS = (
    "--out",
    "--only",
    "--report",
    "--device-map",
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
    """Give a function that declares options under one title of the help."""

    def option(text: str, *names: str, **more: Any) -> Any:
        return typer.Option(*names, help=text, rich_help_panel=title, **more)

    return option


_option, _closed = panel("Model"), panel("Closed models")


@dataclass(frozen=True)
class ModelChoice:
    """What the user said about the model. Nothing is loaded before `load`."""

    name: Annotated[str, typer.Argument(metavar="MODEL", help="A hub id or a folder.")]
    revision: Annotated[str | None, _option("A branch, tag or commit on the hub.")] = None
    dtype: Annotated[
        str | None, _option("float32, bfloat16 or float16. A resumed run keeps its own.")
    ] = None
    device_map: Annotated[
        str | None, _option("cpu, cuda:1, auto, or JSON from module names to devices.")
    ] = None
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
        """The choice that goes on with the first run among `folders` that has this model.

        What the user left open is as that run began: the precision, whose default follows the
        machine, and the date, where a chat template writes one.
        """
        from credmech.study.resuming import recorded_model

        begun = next(filter(None, (recorded_model(each, self.name) for each in folders)), None)
        if begun is None:
            return self
        day = begun["template"]["variables"].get("today")
        template = [f"today={day}", *(self.template or [])] if day else self.template
        return replace(self, dtype=self.dtype or begun["dtype"], template=template)

    def sees_images(self) -> bool:
        """Whether it is a vision-language model, by its config alone."""
        from credmech.model.loading.load import sees_images

        hub = {"revision": self.revision, "trust_remote_code": self.trust_remote_code}
        return sees_images(self.name, **hub)

    def load(self, *, cheapest_images: bool = False) -> "Model":
        """Load the model. The user's own processor settings win over `cheapest_images`."""
        from transformers.utils import logging

        logging.set_verbosity_error()
        logging.disable_progress_bar()
        hub: dict[str, Any] = {
            "revision": self.revision,
            "trust_remote_code": self.trust_remote_code,
        }
        settings = pairs(self.processor)
        if cheapest_images and not settings:
            settings = cm.cheapest_image_settings(self.name, **hub)
        placing: dict[str, Any] = {
            "dtype": self.dtype,
            "device_map": self.device_map and _value(self.device_map),
        }
        return cm.load(
            self.name,
            processor_kwargs=settings,
            template_kwargs=pairs(self.template),
            load_in_4bit=self.load_in_4bit,
            **hub,
            **{key: value for key, value in placing.items() if value is not None},
        )


@dataclass(frozen=True)
class EndpointChoice:
    """What the user said about an endpoint."""

    endpoint: Annotated[
        str | None,
        _closed("Ask MODEL at this OpenAI-compatible API.", metavar="URL"),
    ] = None
    concurrency: Annotated[int, _closed("Requests in flight at once.")] = 4
    request: Annotated[
        list[str] | None,
        _closed("A field of each request; null takes one out.", metavar="KEY=VALUE"),
    ] = None
    api_key_env: Annotated[
        str | None,
        _closed(
            "The environment variable with the server's key. By default, OPENAI_API_KEY is sent "
            "only to OpenAI or OPENAI_BASE_URL.",
            metavar="NAME",
        ),
    ] = None

    def open(self, model: ModelChoice) -> "Endpoint | None":
        """The endpoint that serves `model`, or None for a local model. Nothing is asked yet."""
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
    own = inspect.signature(command).parameters
    fields = {
        name: inspect.signature(parameter.annotation, eval_str=True).parameters
        for name, parameter in own.items()
        if isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation)
    }

    @functools.wraps(command)
    def run(_context: typer.Context, **given: Any) -> None:
        from credmech.store.manifest import command_options

        chosen = {
            name: own[name].annotation(**{field: given.pop(field) for field in names})
            for name, names in fields.items()
        }
        token = command_options.set(_given_options(_context))
        try:
            command(**chosen, **given)
        except KeyboardInterrupt:
            if "model" in chosen and "out" in given and processes.is_main():
                said = f"Stopped. Finished work is in {given['out']}: the same command resumes it."
                print(f"\n{said}", file=sys.stderr)
            raise
        finally:
            command_options.reset(token)

    spread = [each for name in own for each in fields.get(name, {name: own[name]}).values()]
    names = [each.name for each in spread]
    if taken := [name for name in names if names.count(name) > 1]:
        raise CredmechError(f"A setting cannot be called {taken[0]!r}: the command has that name.")
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in spread]
    parameters.append(inspect.Parameter("_context", parameters[0].kind, annotation=typer.Context))
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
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


def run_study(study: "Study") -> None:
    """Run the command of a study whose settings are its options."""

    def rewrite(folder: Path | None) -> None:
        if folder:
            typer.echo(study.summarize(study.write_report(folder)))
            raise typer.Exit

    text = "Only write this folder's report again, with no model."
    again = typer.Option(metavar="DIR", help=text, callback=rewrite, is_eager=True)

    def main(
        model: ModelChoice,
        out: Out,
        settings: study.settings,  # type: ignore[name-defined]
        only: Only = None,
        report: Annotated[Path | None, again] = None,
    ) -> None:
        study.select(only)
        typer.echo(study.summarize(study.run(model.resuming(out).load(), out, settings, only)))

    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command(help=f"{study.title}\n\nStages: {', '.join(study.select())}.")(with_options(main))
    run_app(app)


def pairs(given: list[str] | None) -> dict[str, Any]:
    """KEY=VALUE options as a dict."""
    found = {}
    for item in given or []:
        key, equals, value = item.partition("=")
        if not equals:
            raise CredmechError(f"Expected KEY=VALUE, got {item!r}.")
        found[key] = _value(value)
    return found


def parse_layers(text: str) -> list[int] | None:
    """The layers in text such as `2,8-11`, both ends included; None for `all`."""
    if text == "all":
        return None
    layers: list[int] = []
    for part in text.split(","):
        found = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", part.strip())
        if not found or int(found[1]) > int(found[2] or found[1]):
            raise CredmechError(f"--layers takes layers such as 8-23 or 4,8,12, not {text!r}.")
        layers += range(int(found[1]), int(found[2] or found[1]) + 1)
    return layers


def _given_options(context: typer.Context) -> dict[str, str]:
    """The words of each option that is not at its default, by its flag."""
    options = {}
    for option in context.command.params:
        flag, value = option.opts[0], context.params.get(option.name or "")
        if not flag.startswith("--") or flag in _FREE_OPTIONS or value in (option.default, ()):
            continue
        if isinstance(value, bool):
            options[flag] = flag if value else option.secondary_opts[0]
        else:
            values = value if isinstance(value, list | tuple) else [value]
            options[flag] = " ".join(f"{flag} {shlex.quote(str(each))}" for each in values)
    return options


def _value(text: str) -> Any:
    """JSON where the text is JSON, with `False` read as `false`; otherwise the text itself."""
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except json.JSONDecodeError:
        return text
