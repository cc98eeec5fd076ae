"""Describes a computer call and the screenshot that it refers to, for the viewer's page."""

from collections.abc import Iterable, Mapping
from typing import Any

from foveate.core.attachments import MediaRef
from foveate.core.computer import returns_screenshot
from foveate.core.messages import Message, ToolCall
from foveate.tools.computer.actions import parse_actions
from foveate.tools.signature import InvalidArgumentsError

# A point outside the screenshot is listed too, because it explains why the call failed.
_UNBOUNDED_SIZE = (2**31, 2**31)
_ASPECT_RATIO_TOLERANCE = 0.01


def find_screenshots(messages: Iterable[Message]) -> dict[str, MediaRef]:
    """Return the latest screenshot before each computer call in `messages`, by call id."""
    screenshots: dict[str, MediaRef] = {}
    capturing_call_ids: set[str] = set()
    latest: MediaRef | None = None
    other_images: list[MediaRef] = []
    for message in messages:
        images = [ref for ref in message.media if ref.kind == "image"]
        if message.call_id in capturing_call_ids:
            latest = images[-1] if images else latest
        elif message.role == "user":
            other_images += images
        for call in message.calls:
            if not (size := call.screenshot_size):
                continue
            # The application may have supplied the first screenshot with the task.
            supplied = (ref for ref in reversed(other_images) if _has_aspect_ratio(ref, size))
            if screenshot := latest or next(supplied, None):
                screenshots[call.id] = screenshot
            if returns_screenshot(call.params):
                capturing_call_ids.add(call.id)
    return screenshots


def serialize_computer_action(
    call: ToolCall, screenshots: Mapping[str, MediaRef], run_ids_by_digest: Mapping[str, str]
) -> dict[str, Any] | None:
    """Return the input of `renderComputerAction`, or None unless `call` is a valid computer call.

    Args:
        call: Any tool call.
        screenshots: The result of `find_screenshots`.
        run_ids_by_digest: The run through which each original can be read.
    """
    if not call.screenshot_size:
        return None
    try:
        actions = parse_actions(call.params, _UNBOUNDED_SIZE)
    except InvalidArgumentsError:
        return None
    ref = screenshots.get(call.id)
    screenshot = ref and {"id": ref.id, "ref": ref, "run": run_ids_by_digest.get(ref.sha256)}
    return {"actions": actions, "size": call.screenshot_size, "screenshot": screenshot}


def _has_aspect_ratio(ref: MediaRef, size: tuple[int, int]) -> bool:
    ratio = (ref.width or 0) / (ref.height or 1)
    return abs(ratio * size[1] / size[0] - 1) < _ASPECT_RATIO_TOLERANCE
