"""Conversion of a tool's parameter schema to the subset of JSON Schema that vendors accept.

A schema that is already valid is unchanged. The conversion only widens a schema, and the tool
still validates its arguments.
"""

from typing import Any

from foveate.llm.codecs.decoding import JsonObject

_COMBINATORS = ("allOf", "anyOf", "oneOf")
_KEYWORDS_REJECTED_AT_ROOT = (*_COMBINATORS, "$ref", "enum", "const", "not")
_SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMA_KEYWORDS = (*_COMBINATORS, "items", "prefixItems", "additionalProperties", "not")


def normalize_tool_schema(schema: JsonObject) -> JsonObject:
    """Return `schema` with an object at its root and `items` in every array.

    Vendors reject combinators at the root, so their branches are merged into one object, and the
    description lists the valid combinations of required properties.
    """
    try:
        normalized: JsonObject = _normalize_node(schema)
        flattened = _flatten_object(normalized, normalized, ())
    except (AttributeError, LookupError, TypeError, RecursionError):
        # The schema is malformed. If the vendor rejects it, the provider withholds the tool.
        flattened = schema
    return {"type": "object", "properties": {}, **flattened} | {"type": "object"}


def _normalize_node(node: Any) -> Any:
    if isinstance(node, list):
        return [_normalize_node(item) for item in node]
    if not isinstance(node, dict):
        return node
    normalized: JsonObject = {}
    for key, value in node.items():
        if key in _SCHEMA_MAP_KEYWORDS:
            normalized[key] = {name: _normalize_node(item) for name, item in (value or {}).items()}
        elif key in _SCHEMA_KEYWORDS:
            normalized[key] = _normalize_node(value)
        elif key != "required" or isinstance(value, list):  # Draft 3 used a boolean.
            normalized[key] = value
    if isinstance(normalized.get("items"), list):  # This is a tuple before draft 2020-12.
        normalized["prefixItems"] = normalized.pop("items")
    if "array" in (normalized.get("type") or ()) and not isinstance(normalized.get("items"), dict):
        normalized["items"] = {}
    return normalized


def _flatten_object(node: JsonObject, root: JsonObject, references: tuple[str, ...]) -> JsonObject:
    """Merge the `$ref` and combinators of `node`. `references` contains the enclosing `$ref`s."""
    flattened = {key: value for key, value in node.items() if key not in _KEYWORDS_REJECTED_AT_ROOT}
    # Every group applies, and one branch of each group must match.
    groups = [[branch] for branch in node.get("allOf", ())]
    groups += [node[key] for key in ("anyOf", "oneOf") if node.get(key)]
    if (reference := node.get("$ref")) and reference not in references:
        target = root
        for key in reference.split("/")[1:]:
            target = target[key.replace("~1", "/").replace("~0", "~")]
        groups.append([target])
        references += (reference,)
    for group in groups:
        branches = [
            _flatten_object(branch, root, references)
            for branch in group
            if isinstance(branch, dict) and "object" in branch.get("type", "object")
        ]
        if branches:
            _merge_branches(flattened, branches)
    return flattened


def _merge_branches(target: JsonObject, branches: list[JsonObject]) -> None:
    variants: dict[str, list[Any]] = {}
    for branch in branches:
        for name, subschema in branch.get("properties", {}).items():
            if subschema not in variants.setdefault(name, []):
                variants[name].append(subschema)
    properties = dict(target.get("properties", {}))
    for name, subschemas in variants.items():
        merged = subschemas[0] if len(subschemas) == 1 else {"anyOf": subschemas}
        declared = properties.get(name)
        properties[name] = {**merged, **declared} if isinstance(declared, dict) else merged
    target["properties"] = properties
    required_lists = [branch.get("required", []) for branch in branches]
    common = [name for name in required_lists[0] if all(name in names for names in required_lists)]
    if required := list(dict.fromkeys([*target.get("required", ()), *common])):
        target["required"] = required
    descriptions = [target.get("description"), *(branch.get("description") for branch in branches)]
    if all(required_lists) and any(len(names) > len(common) for names in required_lists):
        combinations = " or ".join(f"({', '.join(names)})" for names in required_lists)
        descriptions.append(f"Provide {combinations}.")
    if description := " ".join(filter(None, descriptions)):
        target["description"] = description
