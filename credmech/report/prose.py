"""Report sections from Jinja templates, so that their prose is not in Python strings.

A template is a file of macros. Python computes the numbers, tables and figures; a macro says them:

    {% macro section(gap, rows, curve) %}
    {{ heading("The gap") }}

    A blank line ends a paragraph. The gap is {{ gap|num("+.2f") }}.

    {% call verdict("found") %}
    The first paragraph is the finding.

    The others are its detail.
    {% endcall %}
    {% call table(rows, name="gaps") %}The caption.{% endcall %}
    {% call figure(curve) %}The caption.{% endcall %}
    {% endmacro %}

`bullets()` makes an item of each paragraph, `not_run(what)` takes the reason, `gallery(pictures)`
takes a caption, and `show(blocks)` places blocks that Python made. `table` takes the fields of a
`Table`, and `default_format` for the columns that `formats` leaves out. `verdict(tone, detail)`
ends with a detail that several verdicts share. With `floor=` and `effects=`, it is replaced by
`floor.qualify(verdict, effects)`.

The filters are `num(spec)`, `signed` for "+.2f", `percent` for ".0%", and `listed` for "a, b and
c". None writes "-0.00". `x is nan` tests for NaN. Values are plain text: none can start a
paragraph or a block.
"""

import math
import re
import uuid
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any, cast

import jinja2
from jinja2.ext import Extension

from credmech.report.blocks import (
    Block,
    Bullets,
    Figure,
    Gallery,
    Heading,
    NotRun,
    Paragraph,
    Table,
    Verdict,
)
from credmech.report.formatting import format_number, listed

Body = Callable[[], str]
"""The text between `{% call %}` and `{% endcall %}`."""

# Random, so that no user's text holds them.
_BREAK, _BLOCK = uuid.uuid4().hex, uuid.uuid4().hex
_placed: ContextVar[dict[str, Block]] = ContextVar("placed")


class Prose:
    """The macros of one template, named by its path from `credmech/`. All see the `constants`."""

    def __init__(self, template: str, **constants: Any) -> None:
        self._template, self._constants = template, constants

    def blocks(self, macro: str, *args: Any, **kwargs: Any) -> list[Block]:
        """The blocks that a macro gives for these arguments."""
        placed: dict[str, Block] = {}
        token = _placed.set(placed)
        try:
            paragraphs = _paragraphs(getattr(self._macros, macro)(*args, **kwargs))
        finally:
            _placed.reset(token)
        return [placed[text] if text in placed else Paragraph(text) for text in paragraphs]

    def verdicts(self, macro: str, *args: Any, **kwargs: Any) -> list[Verdict]:
        """The blocks of a macro that gives only verdicts."""
        return cast(list[Verdict], self.blocks(macro, *args, **kwargs))

    def verdict(self, macro: str, *args: Any, **kwargs: Any) -> Verdict:
        """The verdict of a macro that gives exactly one."""
        (verdict,) = self.verdicts(macro, *args, **kwargs)
        return verdict

    def text(self, macro: str, *args: Any, **kwargs: Any) -> str:
        """The text of a macro that places no block, on one line."""
        return _line(getattr(self._macros, macro)(*args, **kwargs))

    @cached_property
    def _macros(self) -> jinja2.environment.TemplateModule:
        return _ENVIRONMENT.get_template(self._template).make_module(self._constants)


class _MarkBlankLines(Extension):
    def preprocess(self, source: str, name: str | None, filename: str | None = None) -> str:
        return re.sub(r"(?m)^[ \t]*$", _BREAK, source)


def _paragraphs(text: str) -> list[str]:
    lines = (re.sub(r"[ \n]+", " ", part).strip() for part in text.split(_BREAK))
    return [line for line in lines if line]


def _line(text: str) -> str:
    return " ".join(_paragraphs(text))


def _show(blocks: Block | Iterable[Block]) -> str:
    if not isinstance(blocks, Block):
        return "".join(map(_show, blocks))
    placed = _placed.get()
    marker = f"{_BLOCK}{len(placed)}"
    placed[marker] = blocks
    return _BREAK + marker + _BREAK


def _heading(text: str, level: Any = 1) -> str:
    return _show(Heading(text, level))


def _verdict(
    tone: Any = "unclear", detail: str = "", *, caller: Body, floor: Any = None, effects: Any = ()
) -> str:
    finding, *rest = _paragraphs(caller())
    verdict = Verdict(finding, " ".join(rest + _paragraphs(detail)), tone)
    return _show(floor.qualify(verdict, effects) if floor else verdict)


def _bullets(*, caller: Body) -> str:
    return _show(Bullets(_paragraphs(caller())))


def _not_run(what: str, *, caller: Body) -> str:
    return _show(NotRun(what, _line(caller())))


def _table(rows: Any, *, caller: Body = str, default_format: str = "", **fields: Any) -> str:
    if default_format:
        fields["formats"] = dict.fromkeys(rows, default_format) | fields.get("formats", {})
    return _show(Table(rows, _line(caller()), **fields))


def _gallery(pictures: Any, *, caller: Body, **fields: Any) -> str:
    return _show(Gallery(pictures, _line(caller()), **fields))


def _figure(figure: Any, name: str = "", *, caller: Body) -> str:
    return _show(Figure(figure, _line(caller()), name))


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("credmech", "."),
    extensions=[_MarkBlankLines],
    undefined=jinja2.StrictUndefined,
    auto_reload=False,
)
_ENVIRONMENT.filters.update(
    num=format_number,
    signed=partial(format_number, spec="+.2f"),
    percent=partial(format_number, spec=".0%"),
    listed=listed,
)
_ENVIRONMENT.tests.update(nan=math.isnan)
_ENVIRONMENT.globals.update(
    show=_show,
    heading=_heading,
    verdict=_verdict,
    bullets=_bullets,
    not_run=_not_run,
    table=_table,
    figure=_figure,
    gallery=_gallery,
)
