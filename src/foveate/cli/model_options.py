"""The options that select a model and override its profile."""

import json
import os
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import typer

from foveate.core.policy import MediaPolicy, UrlPolicy
from foveate.core.profile import Profile
from foveate.llm import default_model

# `--set` accepts these strings without quotes, and parses every other value as JSON.
_UNQUOTED_VALUES = ("yes", "no", "unknown")

ModelOption = Annotated[
    str | None,
    typer.Option(
        "--model",
        "-m",
        metavar="VENDOR:MODEL",
        help="The model. Defaults to FOVEATE_MODEL, then to the first vendor whose API key is "
        "set, then to the local model.",
    ),
]
OverridesOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="FIELD=VALUE",
        help="Override a field of the model's profile, such as pdf=false. Repeatable.",
    ),
]


def resolve_model_name(*candidates: str | None) -> str:
    """Return the first non-empty candidate, else `FOVEATE_MODEL`, else the default model."""
    names = filter(None, (*candidates, os.environ.get("FOVEATE_MODEL")))
    return next(names, None) or default_model()


def parse_overrides(assignments: Sequence[str] | None) -> dict[str, Any]:
    """Parse the `FIELD=VALUE` arguments of `--set` into values of `Profile` fields.

    Raises:
        ValueError: A field does not exist, or its value has the wrong type.
    """
    field_types = {field.name: field.type for field in msgspec.structs.fields(Profile)}
    overrides: dict[str, Any] = {}
    for assignment in assignments or ():
        name, _, text = assignment.partition("=")
        if name not in field_types:
            raise ValueError(f"--set has no field {name!r}. Use one of {', '.join(field_types)}.")
        try:
            value = text if text in _UNQUOTED_VALUES else json.loads(text)
            overrides[name] = msgspec.convert(value, field_types[name])
        except ValueError as error:
            raise ValueError(f"--set {name} cannot be {text!r}. {error}.") from None
    return overrides


def build_media_policy(
    profile: Profile, overrides: dict[str, Any], allow_private: bool
) -> MediaPolicy:
    """Return the policy that applies `overrides` to `profile`, and `--allow-private` to URLs."""
    any_url = UrlPolicy(True, ("http", "https"), range(1, 2**16), allow_private_networks=True)
    return MediaPolicy(
        capability_overrides={profile.model: overrides},
        urls=any_url if allow_private else UrlPolicy(),
    )
