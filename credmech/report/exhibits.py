"""Save a report's named tables and figures as files of their own."""

import re
from collections.abc import Iterable
from pathlib import Path

from credmech.errors import CredmechError
from credmech.report.blocks import Block, Figure, Table
from credmech.stats import spread
from credmech.store.files import PLAIN_NAME
from credmech.store.tables import write_csv


def write_tables_and_figures(folder: Path, blocks: Iterable[Block]) -> None:
    """Write `tables/<name>.csv`, with each interval as three numbers, and `figures/<name>.html`."""
    for block in blocks:
        if not isinstance(block, Table | Figure) or not block.name:
            continue
        is_table = isinstance(block, Table)
        path = folder / (f"tables/{block.name}.csv" if is_table else f"figures/{block.name}.html")
        if not re.fullmatch(PLAIN_NAME, block.name) or path.exists():
            raise CredmechError(
                f"{block.name!r} cannot name a table or figure: each needs a name of its own, of "
                "letters, digits, spaces, - and _."
            )
        if isinstance(block, Table):
            write_csv(spread(block.rows), path)
        else:
            path.parent.mkdir(exist_ok=True)
            block.figure.write_html(path, include_plotlyjs="directory", div_id="figure")
