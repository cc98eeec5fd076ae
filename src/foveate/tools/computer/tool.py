"""The tool through which a model controls a `Computer`.

The description and schema are part of every portable request, so rewording them invalidates prompt
caches.
"""

import asyncio
import hashlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from foveate.core.attachments import Image
from foveate.core.computer import (
    COMPUTER_TOOL_NAME,
    MAX_WAIT_SECONDS,
    Action,
    returns_screenshot,
)
from foveate.core.messages import ToolOutput
from foveate.core.request import NativeToolSpec
from foveate.core.sanitize import scrub_error_text
from foveate.tools.computer.actions import (
    OPTIONAL_METHODS,
    REQUIRED_METHODS,
    ActionPerformer,
    parse_actions,
)
from foveate.tools.computer.protocol import Computer
from foveate.tools.computer.screenshots import (
    crop_screenshot,
    fit_screenshot_size,
    scale_screenshot,
)
from foveate.tools.context import ToolCallContext
from foveate.tools.tool import DEFAULT_SEQUENCE, Tool

_PASSIVE_ACTIONS = ("screenshot", "zoom", "wait", "cursor_position")
_MAX_REPORTED_LENGTH = 1000
_DESCRIPTION = (
    "Control a computer's mouse and keyboard. The actions are performed in order, and the result "
    "is a new screenshot. Coordinates are pixels of the latest screenshot, from its top left "
    "corner. Start with a screenshot action."
)
_NUMBERS = {"type": "array", "items": {"type": "number"}}
_ACTION_PROPERTIES: dict[str, Any] = {
    "x": {"type": "number", "description": "For click, move and scroll."},
    "y": {"type": "number"},
    "button": {"type": "string", "enum": ["left", "right", "middle"]},
    "count": {"type": "integer", "description": "2 for a double click, or repetitions of keys."},
    "text": {"type": "string", "description": "For type."},
    "keys": {
        "type": "array",
        "items": {"type": "string"},
        "description": 'One combination, such as ["Control", "a"]. A mouse action holds them.',
    },
    "dx": {"type": "number", "description": "For scroll: pixels to the right."},
    "dy": {"type": "number", "description": "For scroll: pixels downward."},
    "path": {"type": "array", "items": _NUMBERS, "description": "For drag: [x, y] points."},
    "region": _NUMBERS | {"description": "For zoom, as the last action: left, top, right, bottom."},
    "seconds": {"type": "number", "description": "For wait."},
    "url": {"type": "string", "description": "For navigate."},
}


class ComputerTool:
    """Lets a model control a computer. Pass it in an agent's `tools`.

    It is declared as the vendor's computer-use tool where the model has one, and otherwise as a
    function. Its calls are sequential, and are never repeated after a crash.

    Args:
        computer: The screen, mouse and keyboard. Concurrent runs must not share one.
        approval: Whether every call waits for `submit_approval`. A call that the vendor's safety
            check flags always waits.
        settle_seconds: The delay between an action and the next screenshot, for the screen to
            update.

    Raises:
        TypeError: If `computer` lacks a method of `Computer`.
        ValueError: If `settle_seconds` is negative.
    """

    def __init__(
        self, computer: Computer, *, approval: bool = False, settle_seconds: float = 0.3
    ) -> None:
        required_names = ("get_size", *REQUIRED_METHODS.values())
        if missing := [n for n in required_names if not hasattr(computer, n)]:
            raise TypeError(
                f"computer must implement Computer, but {type(computer).__name__} lacks "
                f"{', '.join(missing)}. Wrap a Playwright page in PlaywrightComputer."
            )
        if not settle_seconds >= 0:
            raise ValueError(f"settle_seconds must be at least 0, got {settle_seconds}.")
        self._computer, self._approval, self._settle_seconds = computer, approval, settle_seconds
        self._performer = ActionPerformer(computer)
        self._needs_settling = False
        self._last_capture: tuple[str, bytes] | None = None
        """The last screenshot's attachment id and original, until an action outdates them."""

    async def list_tools(self) -> Sequence[Tool]:
        """Return the tool named "computer", for the current size of the screen."""
        optional_actions = [
            action for action, name in OPTIONAL_METHODS.items() if hasattr(self._computer, name)
        ]
        action_types = (*REQUIRED_METHODS, "wait", "zoom", *optional_actions)
        action_schema = {
            "type": "object",
            "properties": {"type": {"type": "string", "enum": action_types}, **_ACTION_PROPERTIES},
            "required": ["type"],
        }
        schema = {
            "type": "object",
            "properties": {"actions": {"type": "array", "items": action_schema}},
            "required": ["actions"],
        }
        size = fit_screenshot_size(*await self._performer.call_method("get_size"))
        tool = Tool(
            spec=NativeToolSpec(COMPUTER_TOOL_NAME, _DESCRIPTION, schema, size, action_types),
            function=self._execute_call,
            approval=self._approval,
            timeout_seconds=MAX_WAIT_SECONDS + 60,
            sequence=DEFAULT_SEQUENCE,
        )
        return [tool]

    async def aclose(self) -> None:
        """Do nothing, because the caller owns the computer."""

    async def _execute_call(self, context: ToolCallContext) -> ToolOutput:
        performer = self._performer
        screen_size = await performer.call_method("get_size")
        seen_size = context.screenshot_size or fit_screenshot_size(*screen_size)
        actions = parse_actions(context.params, seen_size)
        result: dict[str, Any] = {}
        for index, action in enumerate(actions):
            self._needs_settling |= action.type not in _PASSIVE_ACTIONS
            if action.type not in ("zoom", "cursor_position"):
                self._last_capture = None
            try:
                await performer.perform_action(action, seen_size, screen_size)
                if action.type == "cursor_position":
                    x, y = performer.get_pointer()
                    result |= {"x": round(x * seen_size[0]), "y": round(y * seen_size[1])}
            except Exception as error:
                reason = scrub_error_text(str(error)[:_MAX_REPORTED_LENGTH]) or type(error).__name__
                result["error"] = f"Stopped at actions[{index}] ({action.type}): {reason}"
                break
        success = "error" not in result
        images = []
        if returns_screenshot(context.params):
            # A larger image could be split into slices, each with its own coordinates.
            size = context.attachments.fit_image_size(*fit_screenshot_size(*screen_size))
            original = await self._capture_screen()
            images.append(scaled := await asyncio.to_thread(scale_screenshot, original, size))
            self._last_capture = f"img_{hashlib.sha256(scaled).hexdigest()[:12]}", original
        elif success and actions and actions[-1].type == "zoom":
            images.append(await self._zoom_region(context, actions[-1], seen_size))
        if hasattr(self._computer, "get_url"):
            result["url"] = (await performer.call_method("get_url"))[:_MAX_REPORTED_LENGTH]
        return ToolOutput(result or "OK", list(map(Image.from_bytes, images)), success)

    async def _capture_screen(self) -> bytes:
        if self._needs_settling:
            await asyncio.sleep(self._settle_seconds)
            self._needs_settling = False
        return bytes(await self._performer.call_method("take_screenshot"))

    async def _get_zoom_source(self, context: ToolCallContext) -> bytes:
        if self._last_capture:
            attachment_id, original = self._last_capture
            # The lookup fails if the screenshot is purged, blocked or in another conversation.
            with suppress(LookupError):
                await context.attachments.resolve_ref(attachment_id)
                return original
            self._last_capture = None
        return await self._capture_screen()

    async def _zoom_region(
        self, context: ToolCallContext, action: Action, seen_size: tuple[int, int]
    ) -> bytes:
        assert action.region is not None
        (left, top, right, bottom), (width, height) = action.region, seen_size
        fractions = (left / width, top / height, right / width, bottom / height)
        original = await self._get_zoom_source(context)
        return await asyncio.to_thread(crop_screenshot, original, fractions)
