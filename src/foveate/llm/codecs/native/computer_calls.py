"""Converts each vendor's computer-use calls to the neutral form of `core/computer.py`."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from foveate.core.computer import COMPUTER_TOOL_NAME, normalize_keys
from foveate.core.messages import ToolCall

_Fields = dict[str, Any]

_PIXELS_PER_WHEEL_CLICK = 100
_GEMINI_GRID_SIZE = 1000
_DIRECTIONS = {"up": ("dy", -1), "down": ("dy", 1), "left": ("dx", -1), "right": ("dx", 1)}
_CLICKS: dict[str, _Fields] = {
    "click": {},
    "left_click": {},
    "right_click": {"button": "right"},
    "middle_click": {"button": "middle"},
    "double_click": {"count": 2},
    "triple_click": {"count": 3},
}
GEMINI_ACTION_TYPES = {
    **{name: "click" for name in _CLICKS if name != "left_click"},
    **{name: name for name in ("mouse_down", "mouse_up", "move", "type", "scroll", "wait")},
    **{name: name for name in ("key_down", "key_up", "navigate", "go_back", "go_forward")},
    "drag_and_drop": "drag",
    "press_key": "keys",
    "hotkey": "keys",
    "take_screenshot": "screenshot",
}
"""The neutral action type of each of Gemini's predefined functions."""


def convert_claude_call(call: ToolCall) -> ToolCall:
    """Convert a call of either tool version. The decoder marks a toolset's call as `native`."""
    is_toolset = bool(call.native)
    name = call.name if is_toolset else call.params.get("action", "")
    native = {**(call.native or {}), "name": call.name, "input": call.params}
    converted = _build_call(call, native, lambda: [_convert_claude_action(name, call.params)])
    if is_toolset and name not in ("screenshot", "zoom"):
        # The toolset's models request each screenshot themselves.
        return replace(converted, params=converted.params | {"screenshot": False})
    return converted


def convert_openai_call(item: _Fields) -> ToolCall:
    def convert_actions() -> list[_Fields]:
        return list(map(_convert_openai_action, item.get("actions") or [item["action"]]))

    checks = tuple(
        str(check.get("message") or check.get("code") or check["id"])
        for check in item.get("pending_safety_checks") or ()
    )
    call = ToolCall(COMPUTER_TOOL_NAME, id=item["call_id"], safety_checks=checks)
    return _build_call(call, item, convert_actions)


def convert_gemini_call(call: ToolCall, screenshot_size: tuple[int, int]) -> ToolCall:
    native = {"name": call.name, "args": call.params}
    if decision := call.params.get("safety_decision"):
        fields = decision if isinstance(decision, dict) else {}
        # Any decision other than the known harmless ones needs a person.
        if fields.get("decision") not in ("regular", "allowed"):
            reason = fields.get("explanation") or "The model requests confirmation."
            call = replace(call, safety_checks=(str(reason),))
    return _build_call(
        call, native, lambda: _convert_gemini_action(call.name, call.params, screenshot_size)
    )


def _build_call(call: ToolCall, native: _Fields, convert: Callable[[], list[_Fields]]) -> ToolCall:
    actions, error = [], call.error
    try:
        actions = [
            {key: value for key, value in action.items() if value not in (None, [])}
            for action in convert()
        ]
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        error = error or "The action is unknown, or an argument is missing or has the wrong type."
    params = {"actions": actions}
    return replace(call, name=COMPUTER_TOOL_NAME, params=params, error=error, native=native)


def _convert_scroll(direction: str, distance: Any) -> _Fields:
    axis, sign = _DIRECTIONS[direction]
    return {"type": "scroll", axis: round(sign * float(distance))}


def _convert_claude_action(name: str, params: _Fields) -> _Fields:
    x, y = params.get("coordinate") or (None, None)
    if name == "type":
        return {"type": "type", "text": params["text"]}
    keys = normalize_keys(params.get("text"))
    target = {"x": x, "y": y, "keys": keys}
    match name:
        case _ if name in _CLICKS:
            return {"type": "click", **target, **_CLICKS[name]}
        case "screenshot" | "cursor_position":
            return {"type": name}
        case "left_mouse_down" | "left_mouse_up":
            return {"type": name.removeprefix("left_"), "x": x, "y": y}
        case "mouse_move":
            return {"type": "move", **target}
        case "left_click_drag":
            return {"type": "drag", "path": [params["start_coordinate"], [x, y]], "keys": keys}
        case "scroll":
            distance = float(params["scroll_amount"]) * _PIXELS_PER_WHEEL_CLICK
            return _convert_scroll(params["scroll_direction"], distance) | target
        case "key":
            return {"type": "keys", "keys": keys, "count": params.get("repeat")}
        case "hold_key":
            return {"type": "keys", "keys": keys, "seconds": params["duration"]}
        case "wait":
            return {"type": "wait", "seconds": params.get("duration")}
        case "zoom":
            return {"type": "zoom", "region": params["region"]}
    raise KeyError(name)


def _convert_openai_action(action: _Fields) -> _Fields:
    name, keys = action["type"], normalize_keys(action.get("keys"))
    target = {"x": action.get("x"), "y": action.get("y"), "keys": keys}
    match name, action.get("button"):
        case "click", "back" | "forward" as direction:
            return {"type": f"go_{direction}"}
        case "click" | "double_click", button:
            button = {"left": None, "wheel": "middle"}.get(button or "left", button)
            return {"type": "click", **target, "button": button, **_CLICKS[name]}
        case "move", _:
            return {"type": "move", **target}
        case "drag", _:
            path = [[point["x"], point["y"]] for point in action["path"]]
            return {"type": "drag", "path": path, "keys": keys}
        case "scroll", _:
            distances = {"dx": action["scroll_x"] or None, "dy": action["scroll_y"] or None}
            return {"type": "scroll", **distances, **target}
        case "keypress", _:
            return {"type": "keys", "keys": keys}
        case "type", _:
            return {"type": "type", "text": action["text"]}
        case "wait" | "screenshot", _:
            return {"type": name}
    raise KeyError(name)


def _convert_gemini_action(name: str, args: _Fields, size: tuple[int, int]) -> list[_Fields]:
    def get_point(*prefixes: str) -> list[int]:
        # Google's documentation and its reference client use different argument names.
        prefix = next((prefix for prefix in prefixes if f"{prefix}x" in args), "")
        return [
            round(float(args[prefix + axis]) * side / _GEMINI_GRID_SIZE)
            for axis, side in zip("xy", size, strict=True)
        ]

    action_type = GEMINI_ACTION_TYPES[name]
    target = dict(zip("xy", get_point(), strict=True)) if "x" in args else {}
    match action_type:
        case "click" | "move" | "mouse_down" | "mouse_up":
            fields = target | _CLICKS.get(name, {})
        case "type":
            enter = [{"type": "keys", "keys": ["Enter"]}] if args.get("press_enter") else []
            return [{"type": "type", "text": args["text"]}, *enter]
        case "drag":
            fields = {"path": [get_point("start_"), get_point("end_", "destination_")]}
        case "scroll":
            distance = args.get("magnitude_in_pixels", args.get("magnitude", 300))
            fields = _convert_scroll(args["direction"], distance) | target
        case "keys" | "key_down" | "key_up":
            fields = {"keys": normalize_keys(args.get("keys") or args["key"])}
        case "wait":
            fields = {"seconds": args.get("seconds")}
        case "navigate":
            fields = {"url": args["url"] if ":" in args["url"] else f"https://{args['url']}"}
        case _:
            fields = {}
    return [{"type": action_type, **fields}]
