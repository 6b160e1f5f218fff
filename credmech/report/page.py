"""Turn blocks into one HTML page that holds its own styles, scripts and images."""

import functools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jinja2
import pandas as pd
import plotly.graph_objects as go
from PIL import Image
from plotly.offline import get_plotlyjs

from credmech.errors import CredmechError
from credmech.report.blocks import Block, Figure, Heading, Picture, Table
from credmech.report.formatting import format_number, is_number
from credmech.store.files import PathLike, write_text
from credmech.store.images import to_base64


def write_report(
    path: PathLike,
    title: str,
    blocks: Iterable[Block],
    subtitle: str = "",
    settings: Mapping[str, Any] | None = None,
) -> None:
    """Write a report atomically. `settings`, which may be nested, are listed in its footer."""
    write_text(path, render_report(title, blocks, subtitle, settings))


def render_report(
    title: str,
    blocks: Iterable[Block],
    subtitle: str = "",
    settings: Mapping[str, Any] | None = None,
) -> str:
    """The HTML of a report. The same blocks always give the same text."""
    blocks = list(blocks)
    for block in blocks:
        if not isinstance(block, Block):
            raise CredmechError(f"A report is made of blocks, not of a {type(block).__name__}.")
    return _template().render(
        title=title,
        subtitle=subtitle,
        blocks=[(type(block).__name__, block) for block in blocks],
        contents=[
            (index, block.text)
            for index, block in enumerate(blocks)
            if isinstance(block, Heading) and block.level == 1
        ],
        settings=list(_flatten(settings or {})),
        plotly_js=get_plotlyjs() if any(isinstance(block, Figure) for block in blocks) else "",
    )


def html_templates(package: str) -> jinja2.Environment:
    """A package's templates. They escape all text, and a missing value is an error."""
    return jinja2.Environment(
        loader=jinja2.PackageLoader(package),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )


@functools.cache
def _template() -> jinja2.Template:
    environment = html_templates("credmech.report")
    environment.filters.update(cells=_cells, data_url=_data_url, figure_data=_figure_data)
    return environment.get_template("report.html.j2")


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            yield from _flatten(value, f"{prefix}{key}.")
        elif isinstance(value, str):
            yield f"{prefix}{key}", value
        else:
            yield f"{prefix}{key}", json.dumps(value, ensure_ascii=False, default=str)


def _cells(table: Table) -> dict[str, Any]:
    """A table's text, and which of its columns hold numbers, which are aligned right."""
    if unknown := [name for name in table.formats if name not in table.rows]:
        raise CredmechError(f"formats names {unknown[0]!r}; the table has {list(table.rows)}.")
    columns = [(name, column.tolist()) for name, column in table.rows.items()]
    text = []
    for name, values in columns:
        text.append([_text(value, table.formats.get(name, "")) for value in values])
    return {
        "header": [name for name, _ in columns],
        "rows": list(zip(*text, strict=True)),
        "numeric": [
            any(map(is_number, values)) and not any(isinstance(value, str) for value in values)
            for _, values in columns
        ],
    }


def _text(value: Any, spec: str) -> str:
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return "–"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return format_number(value, spec) if is_number(value) else str(value)


def _figure_data(figure: go.Figure) -> Any:
    return json.loads(figure.to_json())


def _data_url(picture: Picture, max_side: int) -> str:
    source = picture.image
    try:
        image = (source if isinstance(source, Image.Image) else Image.open(source)).convert("RGBA")
    except OSError as error:
        raise CredmechError(f"Cannot read the image {source}: {error}") from error
    image.thumbnail((max_side, max_side))
    return f"data:image/png;base64,{to_base64(image)}"
