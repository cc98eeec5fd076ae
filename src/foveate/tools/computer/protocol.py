"""The interface of a screen with a mouse and a keyboard."""

from collections.abc import Sequence
from typing import Protocol

from foveate.core.computer import Button, Point


class Computer(Protocol):
    """A browser page, desktop or virtual machine that a `ComputerTool` controls.

    Coordinates are in the units of `get_size`. Key names are W3C key values, such as "Control",
    "Enter" or "a". A method may also be synchronous, and then runs on a thread.

    These methods are optional, and an action that needs a missing one fails: `hold_button(button)`,
    `release_button(button)`, `hold_key(key)`, `release_key(key)`, `open_url(url)`, `go_back()`,
    `go_forward()` and `get_url()`. Holding keys during a mouse action needs `hold_key` and
    `release_key`.
    """

    async def get_size(self) -> tuple[int, int]:
        """Return the width and height of the screen, in the units of the mouse."""

    async def take_screenshot(self) -> bytes:
        """Return an image file of the whole screen, at any resolution."""

    async def click_button(self, x: float, y: float, button: Button, count: int) -> None:
        """Click `button` at a point, `count` times in quick succession.

        Args:
            x: The distance from the left edge.
            y: The distance from the top edge.
            button: "left", "right" or "middle".
            count: The number of clicks.
        """

    async def move_pointer(self, x: float, y: float) -> None:
        """Move the pointer to a point.

        Args:
            x: The distance from the left edge.
            y: The distance from the top edge.
        """

    async def drag_pointer(self, path: Sequence[Point]) -> None:
        """Press the left button at the first point, follow `path` and release the button.

        Args:
            path: At least two `(x, y)` points.
        """

    async def scroll_content(self, x: float, y: float, dx: float, dy: float) -> None:
        """Scroll the content at a point by `dx` to the right and `dy` downward.

        Args:
            x: The distance from the left edge.
            y: The distance from the top edge.
            dx: The distance to the right.
            dy: The distance downward.
        """

    async def type_text(self, text: str) -> None:
        """Type `text` into the element that has the focus.

        Args:
            text: The characters.
        """

    async def press_keys(self, keys: Sequence[str]) -> None:
        """Press `keys` in order as one combination, and release them.

        Args:
            keys: W3C key values, with the modifiers first.
        """
