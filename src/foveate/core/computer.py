"""The vendor-neutral form of a computer-use call, which the journal stores.

A call is a `ToolCall` named "computer". Its `params` have a list of "actions", each with the fields
of `Action`. The result ends with a screenshot, unless "screenshot" is false.
"""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from foveate.core.request import Media, NativeToolSpec, Outcome, Request

COMPUTER_TOOL_NAME = "computer"
MAX_WAIT_SECONDS = 300

Point = tuple[float, float]
Button = Literal["left", "right", "middle"]
ActionType = Literal[
    "screenshot",
    "click",
    "move",
    "drag",
    "scroll",
    "type",
    "keys",
    "wait",
    "zoom",
    "cursor_position",
    "mouse_down",
    "mouse_up",
    "key_down",
    "key_up",
    "navigate",
    "go_back",
    "go_forward",
]

# Each W3C key value, with its other names in xdotool, in pyautogui and in the vendors' models.
_KEY_ALIASES = {
    "Control": "ctrl ctl controll controlr ctrlleft ctrlright controlleft controlright",
    "Alt": "option opt altl altr altleft altright",
    "Shift": "shiftl shiftr shiftleft shiftright",
    "Meta": "cmd command super win windows superl superr metal metar",
    "Enter": "return kpenter",
    "Escape": "esc",
    "Backspace": "",
    "Delete": "del",
    "Insert": "ins",
    "Tab": "",
    "Home": "",
    "End": "",
    "PageUp": "pgup prior",
    "PageDown": "pgdn next",
    "ArrowUp": "up",
    "ArrowDown": "down",
    "ArrowLeft": "left",
    "ArrowRight": "right",
    "CapsLock": "",
    "NumLock": "",
    "PrintScreen": "print",
    "ContextMenu": "menu",
    " ": "space spacebar",
    "+": "plus add kpadd",
    "-": "minus subtract kpsubtract",
    "=": "equal equals",
    ",": "comma",
    ".": "period",
    "/": "slash divide",
    "\\": "backslash",
    ";": "semicolon",
    "'": "apostrophe quote",
    "`": "grave backquote",
    "[": "bracketleft",
    "]": "bracketright",
} | {f"F{number}": "" for number in range(1, 25)}
_KEYS_BY_ALIAS = {
    alias: key for key, aliases in _KEY_ALIASES.items() for alias in (key.lower(), *aliases.split())
}
_ASPECT_RATIO_TOLERANCE = 0.01


class Action(Struct, frozen=True, forbid_unknown_fields=True):
    """One action. Coordinates and distances are pixels of the screenshot that the model saw."""

    type: ActionType
    x: float | None = None
    y: float | None = None
    button: Button = "left"
    count: Annotated[int, Meta(ge=1, le=100)] = 1
    keys: tuple[str, ...] = ()
    text: str = ""
    dx: float = 0
    dy: float = 0
    path: tuple[Point, ...] = ()
    region: tuple[float, float, float, float] | None = None
    seconds: Annotated[float, Meta(ge=0, le=MAX_WAIT_SECONDS)] | None = None
    url: str = ""


def normalize_keys(names: str | Iterable[str] | None) -> list[str]:
    """Return the W3C key values of one combination, such as "ctrl+s" or `["CTRL", "S"]`."""
    keys = [
        key if len(key) == 1 else _KEYS_BY_ALIAS.get(re.sub(r"[\s_-]", "", key.lower()), key)
        for name in ([names] if isinstance(names, str) else names or ())
        # A plus sign is a separator only between two names, so "ctrl++" ends with the plus key.
        for key in re.split(r"(?<=[^+])\+(?=.)", name)
        if key
    ]
    if len(keys) == 1:
        return keys
    # Models write the letter of a shortcut in either case.
    convert_case = str.upper if "Shift" in keys else str.lower
    return [convert_case(key) if len(key) == 1 else key for key in keys]


def returns_screenshot(params: dict[str, Any]) -> bool:
    """Return whether the result of a call with `params` ends with an image of the whole screen."""
    match params:
        case {"actions": [*_, {"type": "screenshot" | "zoom" as last_type}]}:
            return bool(last_type == "screenshot")
    return params.get("screenshot") is not False


def find_computer_spec(request: Request) -> NativeToolSpec | None:
    specs = (spec for spec in request.tools if isinstance(spec, NativeToolSpec))
    return next((spec for spec in specs if spec.name == COMPUTER_TOOL_NAME), None)


def find_screenshot_size(request: Request, spec: NativeToolSpec) -> tuple[int, int]:
    """Return the size, as sent, of the image that the model's next coordinates refer to."""
    width, height = spec.screenshot_size
    user_images: list[Media] = []
    for turn in reversed(request.turns):
        for part in reversed(turn.parts):
            if isinstance(part, Outcome) and part.call and returns_screenshot(part.call.params):
                for image in reversed(part.parts):
                    if isinstance(image, Media):
                        return image.width, image.height
            elif isinstance(part, Media) and part.height:
                user_images.append(part)
    # The application may have supplied the first screenshot with the task.
    for image in user_images:
        if abs(image.width / image.height * height / width - 1) < _ASPECT_RATIO_TOLERANCE:
            return image.width, image.height
    return width, height
