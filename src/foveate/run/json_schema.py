"""Validates an answer against an `output_type` that is a JSON Schema."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import msgspec
from jsonschema import Draft202012Validator, SchemaError
from jsonschema.validators import validator_for
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

_MAX_REPORTED_ERRORS = 5
_MAX_ERROR_LENGTH = 200
_DEFINITION_KEYWORDS = ("$defs", "definitions")


class JsonSchemaParser:
    """Raises `ValueError` for an invalid schema, so that no request is billed for one.

    Attributes:
        schema: The schema that the model receives. Its root is always an object.
    """

    def __init__(self, schema: dict[str, Any]) -> None:
        validator_class = validator_for(schema, default=Draft202012Validator)
        try:
            validator_class.check_schema(schema)
        except SchemaError as error:
            message = f"The JSON Schema is invalid at {error.json_path}: {error.message}."
            raise ValueError(message) from None
        # With an empty registry, a reference to a URL or a file is an error and is never fetched.
        registry: Registry[Any] = Registry()
        self._validator = validator_class(
            schema, registry=registry, format_checker=validator_class.FORMAT_CHECKER
        )
        self._is_wrapped = "properties" not in schema or schema.get("type", "object") != "object"
        self.schema = copy.deepcopy(schema)
        specification = specification_with(schema.get("$schema", ""), default=DRAFT202012)
        root = specification.create_resource(self.schema)
        references = list(_iter_references(root, registry.resolver_with_root(root)))
        for keyword in ("$schema", "$id"):
            self.schema.pop(keyword, None)
        if self._is_wrapped:
            self._wrap_schema(references)
        self.schema["type"] = "object"

    def parse_json(self, text: str) -> Any:
        value = msgspec.json.decode(text)
        if self._is_wrapped:
            if not isinstance(value, dict) or "value" not in value:
                raise ValueError('The answer must be an object with the key "value".')
            value = value["value"]
        errors = itertools.islice(self._validator.iter_errors(value), _MAX_REPORTED_ERRORS)
        if problems := [f"{e.json_path}: {e.message}"[:_MAX_ERROR_LENGTH] for e in errors]:
            raise ValueError("; ".join(problems) + ".")
        return value

    def _wrap_schema(self, references: list[dict[str, Any]]) -> None:
        """Move the schema into a property. Its definitions stay at the root."""
        for node in references:
            first_segment = node["$ref"].removeprefix("#/").partition("/")[0]
            is_pointer = node["$ref"] == "#" or node["$ref"].startswith("#/")
            if is_pointer and first_segment not in _DEFINITION_KEYWORDS:
                node["$ref"] = f"#/properties/value{node['$ref'][1:]}"
        inner = self.schema
        self.schema = {key: inner.pop(key) for key in _DEFINITION_KEYWORDS if key in inner}
        self.schema |= {"properties": {"value": inner}, "required": ["value"]}


def _iter_references(resource: Resource[Any], resolver: Any) -> Iterator[dict[str, Any]]:
    """Yield each subschema that has a `$ref`, and raise `ValueError` if one does not resolve."""
    node = resource.contents
    if isinstance(node, dict) and "$ref" in node:
        try:
            resolver.lookup(node["$ref"])
        except Unresolvable:
            raise ValueError(
                "The JSON Schema has a $ref that does not resolve within the schema. Other "
                "documents are not fetched, so copy their definitions into $defs."
            ) from None
        yield node
    for child in resource.subresources():
        yield from _iter_references(child, resolver.in_subresource(child))
