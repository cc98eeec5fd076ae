"""Which models have which of the vendors' own tools, and how each is declared.

Every function returns None for a tool that the model lacks.
"""

import re
from collections.abc import Collection
from typing import Any

from foveate.core.request import NativeToolSpec
from foveate.llm.codecs.native.computer_calls import GEMINI_ACTION_TYPES
from foveate.llm.model_profiles import (
    is_gemini_image_model,
    normalize_model_name,
    parse_claude_version,
    parse_gemini_version,
    parse_gpt_version,
)

_Declaration = dict[str, Any]

CLAUDE_COMPUTER_TYPE, CLAUDE_COMPUTER_BETA = "computer_20251124", "computer-use-2025-11-24"
# The version of each tool before Claude 4.6, and from Claude 4.6.
_CLAUDE_VERSIONS = {
    "web_search": ("20250305", "20260318"),
    "web_fetch": ("20250910", "20260318"),
    "code_execution": ("20250825", "20260521"),
}
_GEMINI_FIELDS = {
    "web_search": "googleSearch",
    "web_fetch": "urlContext",
    "code_execution": "codeExecution",
}


def declare_claude_tool(spec: NativeToolSpec, model: str, vendor: str) -> _Declaration | None:
    version, is_opus = parse_claude_version(model) or (0, 0), "opus" in model
    if not spec.is_server_tool:
        if version >= ((4, 8) if is_opus else (5, 0)) and vendor not in ("bedrock", "azure"):
            return {"type": "computer_toolset_20260801"}
        if version < ((4, 5) if is_opus else (4, 6)):
            return None
        width, height = spec.screenshot_size
        display = {"display_width_px": width, "display_height_px": height, "enable_zoom": True}
        return {"type": CLAUDE_COMPUTER_TYPE, "name": spec.name, **display}
    is_on_platform = vendor != "bedrock" and (vendor != "vertex" or spec.name == "web_search")
    if version < (3, 7) or not is_on_platform:
        return None
    is_current = version >= (4, 6) and vendor != "vertex"
    declaration: _Declaration = {
        "type": f"{spec.name}_{_CLAUDE_VERSIONS[spec.name][is_current]}",
        "name": spec.name,
    }
    if is_current and spec.name != "code_execution":
        # By default these versions start a code sandbox, which the application did not request.
        declaration["allowed_callers"] = ["direct"]
    return declaration


def declare_openai_tool(spec: NativeToolSpec, model: str) -> _Declaration | None:
    name, version = normalize_model_name(model), parse_gpt_version(model) or (0, 0)
    if not spec.is_server_tool:
        if name.startswith("computer-use-preview"):
            width, height = spec.screenshot_size
            return {
                "type": "computer_use_preview",
                "environment": "browser" if "navigate" in spec.action_types else "linux",
                "display_width": width,
                "display_height": height,
            }
        has_tool = version >= (5, 4) and not re.search("nano|chat|codex", name)
        return {"type": "computer"} if has_tool else None
    if version < (4, 1) and not re.match(r"gpt-4o(?!.*(audio|search))|o3(?!-mini)|o4", name):
        return None
    if spec.name == "code_execution":
        return {"type": "code_interpreter", "container": {"type": "auto"}}
    has_search = spec.name == "web_search" and not name.startswith("gpt-4.1-nano")
    return {"type": "web_search"} if has_search else None


def declare_gemini_tool(
    spec: NativeToolSpec, model: str, function_names: Collection[str]
) -> _Declaration | None:
    if spec.is_server_tool:
        # Before Gemini 3, the API rejects these tools together with functions.
        min_version = 3 if function_names else 2
        if (parse_gemini_version(model) or 0) < min_version or is_gemini_image_model(model):
            return None
        return {_GEMINI_FIELDS[spec.name]: {}}
    if not re.match(r"gemini-(3\.[5-9]|[4-9][\d.]*)-flash(?!-lite)", normalize_model_name(model)):
        return None
    is_browser = "navigate" in spec.action_types
    excluded = [
        name
        for name, action_type in GEMINI_ACTION_TYPES.items()
        if (action_type not in spec.action_types or name in function_names)
        and (is_browser or name not in ("navigate", "go_back", "go_forward"))
    ]
    settings: _Declaration = {
        "environment": "ENVIRONMENT_BROWSER" if is_browser else "ENVIRONMENT_DESKTOP"
    }
    return {
        "computerUse": settings | ({"excludedPredefinedFunctions": excluded} if excluded else {})
    }
