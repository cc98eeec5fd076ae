"""Conversion of an output schema to the subset of JSON Schema that vendors enforce."""

import re
from graphlib import TopologicalSorter
from typing import Any

from foveate.core.request import Request
from foveate.llm.codecs.decoding import JsonObject
from foveate.llm.codecs.encoding import encode_json

_REFERENCE_PATTERN = r'"\$ref":"#/\$defs/([^"]+)"'
_COPIED_KEYWORDS = ("type", "enum", "title", "description", "required")
# OpenAI, Anthropic and Google all enforce these formats.
_ENFORCED_FORMATS = ("date", "time", "date-time")
_DROPPED_KEYWORDS = ("default", "discriminator", "additionalProperties")


def build_strict_schema(
    schema: JsonObject, *, all_required: bool = False, allow_recursion: bool = True
) -> JsonObject | None:
    """Convert `schema` to a strict schema, in which no object allows additional properties.

    Bounds, patterns and other formats move into descriptions. The agent still validates the answer
    against the original schema.

    Args:
        schema: The JSON Schema of the output type.
        all_required: Whether to list every property as required.
        allow_recursion: Whether the vendor accepts recursive definitions.

    Returns:
        The strict schema, or None if the subset cannot express `schema`.
    """
    definitions = schema.get("$defs", {})
    try:
        if not allow_recursion:
            bodies = {
                name: encode_json(subschema).decode() for name, subschema in definitions.items()
            }
            TopologicalSorter(
                {name: re.findall(_REFERENCE_PATTERN, body) for name, body in bodies.items()}
            ).prepare()
        # The root of a recursive model is a $ref, but vendors require an object.
        if "$ref" in schema:
            schema = {**definitions[schema["$ref"].rpartition("/")[2]], "$defs": definitions}
        return _convert_node(schema, all_required)
    except (ValueError, KeyError):
        return None


def count_complex_properties(node: Any) -> tuple[int, int]:
    """Return the counts of union-typed and of optional properties in a strict schema."""
    if not isinstance(node, dict):
        return 0, 0
    properties = node.get("properties", {})
    union_count = sum(
        "anyOf" in item or isinstance(item.get("type"), list) for item in properties.values()
    )
    optional_count = len(properties.keys() - set(node.get("required", ())))
    children = (*properties.values(), *node.get("$defs", {}).values(), *node.get("anyOf", ()))
    for unions, optionals in map(count_complex_properties, (*children, node.get("items"))):
        union_count, optional_count = union_count + unions, optional_count + optionals
    return union_count, optional_count


def build_system_prompt_with_schema(request: Request) -> str:
    """Return the system prompt, followed by the output schema as an instruction if there is one."""
    if request.output_schema is None:
        return request.system
    instruction = (
        "Give your final answer as one JSON object that fits this JSON Schema, with no code fence "
        f"and no other text:\n{encode_json(request.output_schema).decode()}"
    )
    return f"{request.system}\n\n{instruction}".lstrip()


def _convert_node(node: Any, all_required: bool) -> JsonObject:
    """Convert one subschema. Raise `ValueError` if the strict subset cannot express it."""
    type_keywords = ("type", "$ref", "anyOf", "oneOf", "enum", "const")
    if not isinstance(node, dict) or not any(key in node for key in type_keywords):
        raise ValueError
    if node.get("additionalProperties") or "prefixItems" in node or "allOf" in node:
        raise ValueError
    if "$ref" in node:  # Vendors reject other keywords next to $ref.
        if not node["$ref"].startswith("#/$defs/"):
            raise ValueError
        reference = {"$ref": node["$ref"]}
        if "description" in node:
            return {"anyOf": [reference], "description": node["description"]}
        return reference
    converted: JsonObject = {}
    constraints = []
    for key, value in node.items():
        if key in ("properties", "$defs"):
            converted[key] = {
                name: _convert_node(subschema, all_required) for name, subschema in value.items()
            }
        elif key in ("anyOf", "oneOf"):
            converted["anyOf"] = [_convert_node(subschema, all_required) for subschema in value]
        elif key == "items":
            converted[key] = _convert_node(value, all_required)
        elif key == "const":
            converted["enum"] = [value]
        elif key in _COPIED_KEYWORDS or (key == "format" and value in _ENFORCED_FORMATS):
            converted[key] = value
        elif key not in _DROPPED_KEYWORDS:
            constraints.append(f"{key}: {encode_json(value).decode()}")
    if constraints:
        converted["description"] = (
            f"{converted.get('description', '')} ({', '.join(constraints)})".lstrip()
        )
    if "object" in converted.get("type", ""):  # The type is a name, or a list of names.
        if "properties" not in converted:
            raise ValueError
        converted["additionalProperties"] = False
        if all_required:
            if any(map(_is_omittable_scalar, _get_optional_properties(node))):
                raise ValueError  # Requiring it would force the model to invent a value.
            converted["required"] = list(converted["properties"])
    return converted


def _get_optional_properties(node: JsonObject) -> list[JsonObject]:
    required_names = node.get("required", ())
    return [value for name, value in node["properties"].items() if name not in required_names]


def _is_omittable_scalar(node: JsonObject) -> bool:
    """Return whether omission is the only way to express that the value is absent."""
    return "default" not in node and node.get("type") in ("string", "number", "integer", "boolean")
