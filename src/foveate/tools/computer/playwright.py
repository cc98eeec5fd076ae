"""A `Computer` for one Playwright page."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from foveate.core.computer import Button, Point

if TYPE_CHECKING:
    from playwright.async_api import Page

# Drag-and-drop libraries ignore a pointer that arrives in a single event.
_DRAG_STEPS = 5


class PlaywrightComputer:
    """Controls one page, in CSS pixels. It implements `Computer` and all its optional methods.

    Args:
        page: A page from Playwright's async API, which the `playwright` extra installs.

    Attributes:
        page: The page. Assign another one to follow a popup or a new tab.
    """

    def __init__(self, page: "Page") -> None:
        self.page = page

    async def get_size(self) -> tuple[int, int]:
        """Return the size of the viewport."""
        if size := self.page.viewport_size:
            return size["width"], size["height"]
        width, height = await self.page.evaluate("[innerWidth, innerHeight]")
        return width, height

    async def take_screenshot(self) -> bytes:
        """Return a PNG of the viewport in device pixels, once the document has been parsed."""
        await self.page.wait_for_load_state("domcontentloaded")
        return await self.page.screenshot()

    async def click_button(self, x: float, y: float, button: Button, count: int) -> None:
        """Click `button` at a point, `count` times.

        Args:
            x: The distance from the left edge.
            y: The distance from the top edge.
            button: "left", "right" or "middle".
            count: The number of clicks.
        """
        await self.page.mouse.click(x, y, button=button, click_count=count)

    async def move_pointer(self, x: float, y: float) -> None:
        """Move the pointer to a point.

        Args:
            x: The distance from the left edge.
            y: The distance from the top edge.
        """
        await self.page.mouse.move(x, y)

    async def drag_pointer(self, path: Sequence[Point]) -> None:
        """Drag with the left button along `path`.

        Args:
            path: At least two `(x, y)` points.
        """
        await self.move_pointer(*path[0])
        await self.hold_button("left")
        try:
            for x, y in path[1:]:
                await self.page.mouse.move(x, y, steps=_DRAG_STEPS)
        finally:
            await self.release_button("left")

    async def scroll_content(self, x: float, y: float, dx: float, dy: float) -> None:
        """Turn the wheel at a point.

        Args:
            x: The distance from the left edge.
            y: The distance from the top edge.
            dx: The distance to the right.
            dy: The distance downward.
        """
        await self.move_pointer(x, y)
        await self.page.mouse.wheel(dx, dy)

    async def type_text(self, text: str) -> None:
        """Type `text`.

        Args:
            text: The characters.
        """
        await self.page.keyboard.type(text)

    async def press_keys(self, keys: Sequence[str]) -> None:
        """Press `keys` as one combination.

        Args:
            keys: W3C key values, with the modifiers first.
        """
        pressed: list[str] = []
        try:
            for key in keys:
                await self.hold_key(key)
                pressed.append(key)
        finally:
            # Playwright's own `press` leaves the modifiers down if a later name is unknown.
            for key in reversed(pressed):
                await self.release_key(key)

    async def hold_button(self, button: Button) -> None:
        """Press `button` and hold it.

        Args:
            button: "left", "right" or "middle".
        """
        await self.page.mouse.down(button=button)

    async def release_button(self, button: Button) -> None:
        """Release `button`.

        Args:
            button: "left", "right" or "middle".
        """
        await self.page.mouse.up(button=button)

    async def hold_key(self, key: str) -> None:
        """Press `key` and hold it.

        Args:
            key: A W3C key value.
        """
        await self.page.keyboard.down(key)

    async def release_key(self, key: str) -> None:
        """Release `key`.

        Args:
            key: A W3C key value.
        """
        await self.page.keyboard.up(key)

    async def open_url(self, url: str) -> None:
        """Open `url`.

        Args:
            url: An HTTP or HTTPS URL.
        """
        await self.page.goto(url)

    async def go_back(self) -> None:
        """Open the previous page of the history."""
        await self.page.go_back()

    async def go_forward(self) -> None:
        """Open the next page of the history."""
        await self.page.go_forward()

    async def get_url(self) -> str:
        """Return the page's URL."""
        return self.page.url
