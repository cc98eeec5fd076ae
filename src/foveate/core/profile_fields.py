"""Validates values that a caller supplies for the attributes of a `Profile`."""

from collections.abc import Mapping
from typing import Any

import msgspec

from foveate.core.profile import Profile


def parse_profile_fields(values: Mapping[str, Any], parameter_name: str) -> dict[str, Any]:
    """Return `values` converted to the attributes' types, or raise `ValueError`."""
    types = {field.name: field.type for field in msgspec.structs.fields(Profile)} if values else {}
    parsed = {}
    for name, value in values.items():
        if name not in types:
            raise ValueError(
                f"{parameter_name} has the unknown field {name!r}. "
                f"The fields are {', '.join(types)}."
            )
        # A whole number is often written as a float, such as 2e5.
        value = int(value) if isinstance(value, float) and value.is_integer() else value
        try:
            parsed[name] = msgspec.convert(value, types[name])
        except msgspec.ValidationError as error:
            raise ValueError(f"{parameter_name} cannot set {name} to {value!r}: {error}.") from None
    return parsed
