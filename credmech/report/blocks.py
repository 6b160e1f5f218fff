"""The blocks that a report is made of. Their text is plain text, never markup."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import pandas as pd
import plotly.graph_objects as go
from PIL import Image

from credmech.store.files import PathLike
from credmech.store.tables.row_names import with_row_names

MOST_OPEN_ROWS = 40


@dataclass(frozen=True)
class Heading:
    """A section (level 1, listed in the contents) or a subsection (level 2)."""

    text: str
    level: Literal[1, 2] = 1


@dataclass(frozen=True)
class Paragraph:
    """A paragraph of prose."""

    text: str


@dataclass(frozen=True)
class Bullets:
    """A bulleted list."""

    items: Sequence[str]


@dataclass(frozen=True)
class Links:
    """Links to files beside the report, as `{text: path from the report's folder}`."""

    paths: Mapping[str, str]


@dataclass(frozen=True)
class Verdict:
    """A finding in one sentence, set off from the prose, with the figures behind it as `detail`.

    The tone sets its colour and mark: the effect was found, was ruled out, cannot be told from
    these data, or the reader must beware.
    """

    text: str
    detail: str = ""
    tone: Literal["found", "absent", "unclear", "warning"] = "unclear"

    def __str__(self) -> str:
        return f"{self.text}\n  {self.detail}" if self.detail else self.text


@dataclass(frozen=True)
class NotRun:
    """A note that an analysis was left out, and why."""

    what: str
    reason: str

    @property
    def title(self) -> str:
        """Its first sentence."""
        return f"Not run: {self.what}" + ("" if self.what.endswith((".", "?")) else ".")

    def __str__(self) -> str:
        return f"{self.title} {self.reason}"


@dataclass(frozen=True, eq=False)
class Table:
    """A DataFrame. Cells may hold `Interval`s, and missing ones show a dash.

    Its index is shown if that has a name or is text.
    `formats` maps a column to a format such as "+.2f" or ".0%". A `folded` table opens on a click,
    as does any long one. One with a `name` is also saved as `tables/<name>.csv` beside a study's
    report.
    """

    rows: pd.DataFrame
    caption: str = ""
    formats: Mapping[str, str] = field(default_factory=dict)
    folded: bool = False
    name: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "rows", with_row_names(self.rows))
        object.__setattr__(self, "folded", self.folded or len(self.rows) > MOST_OPEN_ROWS)


@dataclass(frozen=True, eq=False)
class Figure:
    """A plotly figure with a caption.

    One with a `name` is also saved as `figures/<name>.html` beside a study's report.
    """

    figure: go.Figure
    caption: str = ""
    name: str = ""


@dataclass(frozen=True, eq=False)
class Picture:
    """One image of a gallery: a path or a PIL image."""

    image: PathLike | Image.Image
    caption: str = ""


@dataclass(frozen=True)
class Excerpt:
    """One text of a gallery, such as a prompt, with its line breaks."""

    text: str
    caption: str = ""


@dataclass(frozen=True, eq=False)
class Gallery:
    """Images or texts side by side. Images are embedded at up to `max_side` pixels a side."""

    pictures: Sequence[Picture | Excerpt]
    caption: str = ""
    columns: int = 2
    max_side: int = 1024


Block = Heading | Paragraph | Bullets | Links | Verdict | NotRun | Table | Figure | Gallery
