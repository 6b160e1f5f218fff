"""The options that put the user's own outlets, articles, pictures and question into a study."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from credmech.errors import CredmechError
from credmech.study.command import ModelChoice, panel

if TYPE_CHECKING:
    from credmech.studies.brand.materials import Materials
    from credmech.study import Endpoint

_option = panel("Your own materials")


@dataclass(frozen=True)
class MaterialsChoice:
    """The command line's options for materials. Nothing is read before `load`."""

    outlets: Annotated[
        Path | None,
        _option("A table of names or domains, with a rating, a tier (high or low) or both."),
    ] = None
    sample: Annotated[
        int | None, _option("Draw this many of --outlets across the range of the rating.")
    ] = None
    name_column: Annotated[str | None, _option("The column of --outlets to show.")] = None
    rating_column: Annotated[str | None, _option("The column of --outlets that rates them.")] = None
    better: Annotated[
        str | None, _option("Which rating marks the more credible outlet: higher or lower.")
    ] = None
    levels: Annotated[
        str | None, _option("The rating's words from worst to best, such as poor,fair,good.")
    ] = None
    articles: Annotated[
        Path | None, _option("CSV or TOML with headline, body and perhaps id, content, language.")
    ] = None
    logos: Annotated[Path | None, _option("A folder of logos, named after their outlets.")] = None
    screenshots: Annotated[
        Path | None, _option("A folder of screenshots, named after their outlets.")
    ] = None
    first_articles: Annotated[int | None, _option("Use only this many articles.", min=2)] = None
    medium: Annotated[
        str | None, _option("pages or text. By default pages, if the model is known to see them.")
    ] = None

    def load(self, seed: int, models: Sequence["ModelChoice | Endpoint"] = ()) -> "Materials":
        """Read and check everything, for `models` that are yet to be loaded."""
        from credmech.studies.brand.inputs import load_materials

        medium = self.medium
        sees_images = (isinstance(m, ModelChoice) and m.sees_images() for m in models)
        with suppress(CredmechError):  # Loading raises it again, after the files are checked.
            if medium is None and not all(sees_images):
                medium = "text"
        levels = None if self.levels is None else [w.strip() for w in self.levels.split(",")]
        options: dict[str, Any] = asdict(self) | {"medium": medium, "levels": levels}
        return load_materials(**options, seed=seed)


QuestionText = Annotated[
    str | None, typer.Option(help="Ask this, not whether the source is credible.")
]
AnswerPair = Annotated[tuple[str, str], typer.Option(help="The trusting answer, then the other.")]
MinMass = Annotated[
    float, typer.Option(min=0, max=1, help="Stop if the answers get less probability than this.")
]
