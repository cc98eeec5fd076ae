"""Validates a call's actions, and performs them in the computer's own coordinates."""

import asyncio
import math
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import msgspec

from foveate.concurrency.calls import call_function
from foveate.core.computer import Action, Point, normalize_keys
from foveate.tools.computer.protocol import Computer
from foveate.tools.signature import InvalidArgumentsError

# The `Computer` method of each action type.
REQUIRED_METHODS = {
    "screenshot": "take_screenshot",
    "click": "click_button",
    "move": "move_pointer",
    "drag": "drag_pointer",
    "scroll": "scroll_content",
    "type": "type_text",
    "keys": "press_keys",
}
OPTIONAL_METHODS = {
    "mouse_down": "hold_button",
    "mouse_up": "release_button",
    "key_down": "hold_key",
    "key_up": "release_key",
    "navigate": "open_url",
    "go_back": "go_back",
    "go_forward": "go_forward",
}


def parse_actions(params: dict[str, Any], size: tuple[int, int]) -> list[Action]:
    """Check every action before any is performed. `size` is that of the model's screenshot."""
    items = params.get("actions")
    if isinstance(items, list):
        # Some models fill the fields that do not apply with null.
        items = [
            {k: v for k, v in item.items() if v is not None} if isinstance(item, dict) else item
            for item in items
        ]
    try:
        actions = msgspec.convert(items, list[Action], strict=False)
    except msgspec.ValidationError as error:
        raise InvalidArgumentsError(f"actions is invalid: {error}.") from None
    for index, action in enumerate(actions):
        if problem := _find_problem(action, size, is_last=index == len(actions) - 1):
            raise InvalidArgumentsError(f"No action was performed. In actions[{index}], {problem}.")
    return actions


def _find_problem(action: Action, size: tuple[int, int], is_last: bool) -> str | None:
    points = list(action.path)
    if action.x is not None and action.y is not None:
        points.append((action.x, action.y))
    elif action.type == "move" or (action.x, action.y) != (None, None):
        return "x and y are both required"
    if action.region:
        points += [action.region[:2], action.region[2:]]
    for x, y in points:
        if not (0 <= x <= size[0] and 0 <= y <= size[1]):
            return f"the point ({x:g}, {y:g}) is outside the {size[0]}x{size[1]} screenshot"
    if not math.isfinite(action.dx + action.dy):
        return "dx and dy must be finite"
    match action.type:
        case "drag" if len(action.path) < 2:
            return "path must have at least 2 points"
        case "keys" | "key_down" | "key_up" if not action.keys:
            return "keys is required"
        case "navigate" if not re.match(r"https?://", action.url, re.I):
            return "url must start with http:// or https://"
        case "zoom":
            left, top, right, bottom = action.region or (0, 0, 0, 0)
            if not (is_last and left < right and top < bottom):
                return "zoom must be the last action, with the region [left, top, right, bottom]"
    return None


class ActionPerformer:
    """Drives one computer.

    Attributes:
        pointer: The last position of the pointer as fractions of the screen, if it is known.
    """

    def __init__(self, computer: Computer) -> None:
        self._computer = computer
        self.pointer: Point | None = None

    async def call_method(self, name: str, *args: Any) -> Any:
        if (method := getattr(self._computer, name, None)) is None:
            raise InvalidArgumentsError(f"This computer does not support {name}.")
        return await call_function(method, *args)

    def get_pointer(self) -> Point:
        if self.pointer is None:
            raise InvalidArgumentsError("The pointer's position is unknown. Give coordinates.")
        return self.pointer

    async def perform_action(
        self, action: Action, screenshot_size: tuple[int, int], screen_size: tuple[int, int]
    ) -> None:
        (width, height), (screen_width, screen_height) = screenshot_size, screen_size

        def to_screen(point: Point) -> Point:
            x, y = round(point[0] * screen_width), round(point[1] * screen_height)
            return min(x, screen_width - 1), min(y, screen_height - 1)

        if has_point := action.x is not None:
            self.pointer = ((action.x or 0) / width, (action.y or 0) / height)
        keys, call_method = normalize_keys(action.keys), self.call_method
        match action.type:
            case "click":
                async with self._hold_keys(keys):
                    x, y = to_screen(self.get_pointer())
                    await call_method("click_button", x, y, action.button, action.count)
            case "move":
                async with self._hold_keys(keys):
                    await call_method("move_pointer", *to_screen(self.get_pointer()))
            case "drag":
                path = [(x / width, y / height) for x, y in action.path]
                self.pointer = path[-1]
                async with self._hold_keys(keys):
                    await call_method("drag_pointer", list(map(to_screen, path)))
            case "scroll":
                self.pointer = self.pointer or (0.5, 0.5)
                dx, dy = action.dx * screen_width / width, action.dy * screen_height / height
                async with self._hold_keys(keys):
                    await call_method(
                        "scroll_content", *to_screen(self.pointer), round(dx), round(dy)
                    )
            case "type":
                await call_method("type_text", action.text)
            case "keys" if action.seconds:
                async with self._hold_keys(keys):
                    await asyncio.sleep(action.seconds)
            case "keys":
                for _ in range(action.count):
                    await call_method("press_keys", keys)
            case "wait":
                await asyncio.sleep(1 if action.seconds is None else action.seconds)
            case "mouse_down" | "mouse_up":
                if has_point:
                    await call_method("move_pointer", *to_screen(self.get_pointer()))
                await call_method(OPTIONAL_METHODS[action.type], action.button)
            case "key_down" | "key_up":
                for key in keys:
                    await call_method(OPTIONAL_METHODS[action.type], key)
            case "navigate":
                await call_method("open_url", action.url)
            case "go_back" | "go_forward":
                await call_method(OPTIONAL_METHODS[action.type])

    @asynccontextmanager
    async def _hold_keys(self, keys: Sequence[str]) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            for key in keys:
                await self.call_method("hold_key", key)
                stack.push_async_callback(self.call_method, "release_key", key)
            yield
