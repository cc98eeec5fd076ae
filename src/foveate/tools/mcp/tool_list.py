"""Repairs a server's tool list, so that one malformed definition does not invalidate the rest."""

import logging
from typing import Any

logger = logging.getLogger("foveate")


def repair_tool_list(result: Any) -> None:
    """Repair or remove the malformed tools of a raw JSON-RPC result, in place."""
    if isinstance(result, dict) and isinstance(tools := result.get("tools"), list):
        result["tools"] = [tool for tool in map(_repair_tool, tools) if tool]


def is_visible_to_model(definition: Any) -> bool:
    """Whether a model may call the tool. The MCP Apps extension reserves some tools for its UI."""
    match definition.meta:
        case {"ui": {"visibility": list(audiences)}}:
            return "model" in audiences
    return True


def _repair_tool(tool: Any) -> dict[str, Any] | None:
    """Return the fields that foveate uses, in a valid form, or None if the tool has no name."""
    if not isinstance(tool, dict) or not isinstance(tool.get("name"), str):
        logger.warning("An MCP server listed a tool without a name. The tool is ignored.")
        return None
    field_types = {"name": str, "title": str, "description": str, "_meta": dict}
    fields = {key: tool[key] for key, cls in field_types.items() if isinstance(tool.get(key), cls)}
    return fields | {"inputSchema": _repair_schema(tool.get("inputSchema"))}


def _repair_schema(schema: Any) -> dict[str, Any]:
    # The arguments of a call are always an object, whatever the schema declares.
    repaired: dict[str, Any] = (schema if isinstance(schema, dict) else {}) | {"type": "object"}
    for key, cls in {"$schema": str, "properties": dict, "required": list}.items():
        if not isinstance(repaired.get(key), cls):
            repaired.pop(key, None)
    for name, value in repaired.get("properties", {}).items():
        if not isinstance(value, dict | bool):
            repaired["properties"][name] = {}
    if "required" in repaired:
        repaired["required"] = [name for name in repaired["required"] if isinstance(name, str)]
    return repaired
