"""Check settings against their annotations with pydantic, and name each one that is wrong."""

from collections.abc import Mapping
from typing import Annotated, Any, get_type_hints

import pydantic
from pydantic import BeforeValidator, Field

from credmech.arguments import as_real, as_whole
from credmech.errors import CredmechError

# pydantic's own number parsers would take "12" and True, and refuse a tensor.
Whole = Annotated[int, BeforeValidator(lambda value, info: as_whole(value, info.field_name))]
Real = Annotated[float, BeforeValidator(lambda value, info: as_real(value, info.field_name))]
Count = Annotated[Whole, Field(ge=1, description="a whole number from 1 up")]


def validate(
    schema: type, values: Mapping[str, Any], *, strict: bool = False, place: str = ""
) -> dict[str, Any]:
    """Convert `values` to the types that the class `schema` annotates. Any may be left out.

    With `strict`, "12" is not a number. An error begins with `place`, and uses a field's
    description to say what the value must be.
    """
    annotations = get_type_hints(schema, include_extras=True)
    fields: dict[str, Any] = {name: (kind, None) for name, kind in annotations.items()}
    config = pydantic.ConfigDict(extra="forbid")
    model = pydantic.create_model(schema.__name__, __config__=config, **fields)
    try:
        checked = model.model_validate(dict(values), strict=strict)
    except pydantic.ValidationError as error:
        faults = {}
        for fault in error.errors():
            name = str(fault["loc"][0])
            if field := model.model_fields.get(name):
                needs = field.description or fault["msg"].removeprefix("Input should be ")
                faults[name] = f"{name} must be {needs}, not {values[name]!r:.80}."
            else:
                faults[name] = f"There is no setting {name!r}, only {', '.join(fields)}."
        raise CredmechError(place + " ".join(faults.values())) from None
    return {name: getattr(checked, name) for name in values}
