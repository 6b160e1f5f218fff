"""Read a recipe of `saes/train.py`, and refuse a mistyped one before any model loads."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from credmech.errors import CredmechError
from credmech.sae.training.settings import Training
from credmech.store.files import PathLike
from credmech.store.tables.user_files import read_toml
from credmech.store.validation import Count, validate

_Flag = Annotated[bool, Field(description="true or false, with no quotes")]


class _ModelSection:
    name: str
    revision: str
    dtype: str
    device: str
    device_map: Annotated[str | dict, Field(description='text such as "auto", or a table')]
    attn_implementation: str
    load_in_4bit: _Flag
    trust_remote_code: _Flag
    processor_kwargs: dict
    template_kwargs: dict


class _DataSection:
    data: str
    ask: str
    text_column: str
    image_column: str
    words: Count
    limit: Count


class _TrainSection(Training):
    site: Annotated[str | list[str], Field(description='text such as "resid_post", or a list')]
    at: Annotated[str | int, Field(description='text such as "last", or an index')]
    layers: Annotated[int | list[int], Field(description="a list of whole numbers such as [4, 8]")]
    answers: Annotated[list[str], Field(min_length=2, max_length=2, description="two answers")]
    seeds: Count
    splice_prompts: Count
    checkpoint_every: Count
    activations: str
    store: _Flag
    device: str


_SECTIONS = {"model": _ModelSection, "data": _DataSection, "train": _TrainSection}


def read_recipe(path: PathLike) -> dict[str, dict[str, Any]]:
    """Read a TOML file's `model`, `data` and `train` sections; one that is left out is empty.

    Types are checked, since Python takes "false" for true, and "12" for the layers 1 and 2.
    """
    recipe = read_toml(Path(path))
    for section, settings in recipe.items():
        if section not in _SECTIONS or not isinstance(settings, dict):
            raise CredmechError(f"{path}: {section!r} is none of [model], [data] and [train].")
        validate(_SECTIONS[section], settings, strict=True, place=f"{path}, [{section}]: ")
    if "name" not in recipe.get("model", {}):
        raise CredmechError(f"{path} names no model: give [model] a name.")
    return {section: recipe.get(section, {}) for section in _SECTIONS}
