"""An in-memory computer, and scripted models that use each vendor's computer tool."""

import io

from PIL import Image, ImageChops, ImageDraw

from tests.support.fake_server import ScriptedReply

MODELS = {
    "toolset": "anthropic:claude-opus-5",
    "claude": "anthropic:claude-sonnet-4-6",
    "openai": "openai:gpt-5.4",
    "gemini": "gemini:gemini-3.5-flash",
    "portable": "openai:gpt-4o",
}
INPUT_METHODS = {
    "click_button",
    "move_pointer",
    "drag_pointer",
    "scroll_content",
    "type_text",
    "press_keys",
}
WARNING = "This action buys something."


class FakeComputer:
    """Shows a red square whose position depends on the number of clicks, and records its input."""

    def __init__(self, size=(320, 200), pixel_ratio=1):
        self.size, self.pixel_ratio, self.calls = size, pixel_ratio, []

    def get_target(self):
        count = len(self.calls)
        return 20 + count * 37 % (self.size[0] - 40), 20 + count * 23 % (self.size[1] - 41)

    async def get_size(self):
        return self.size

    async def take_screenshot(self):
        image = Image.new("RGB", [side * self.pixel_ratio for side in self.size], "white")
        x, y = self.get_target()
        box = [value * self.pixel_ratio for value in (x - 6, y - 6, x + 6, y + 6)]
        ImageDraw.Draw(image).rectangle(box, "red")
        image.save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()

    def __getattr__(self, name):
        if name not in INPUT_METHODS:
            raise AttributeError(name)

        async def record_call(*args):
            self.calls.append((name, *args))

        return record_call


def locate_target(image):
    """Return the centre of the red pixels of a received image."""
    red, green, _ = image.open().convert("RGB").split()
    left, top, right, bottom = ImageChops.subtract(red, green).point(lambda v: v > 128).getbbox()
    return (left + right) // 2, (top + bottom) // 2


def make_screenshot_reply(dialect):
    call = {
        "toolset": ("computer.screenshot", {}),
        "claude": ("computer", {"action": "screenshot"}),
        "openai": ("computer_call", {"actions": [{"type": "screenshot"}]}),
        "gemini": ("take_screenshot", {}),
        "portable": ("computer", {"actions": [{"type": "screenshot"}]}),
    }[dialect]
    return ScriptedReply(calls=[call], reasoning="I need to see the screen.")


def make_click_reply(dialect, image, flagged=False):
    """Click the target that `image` shows. With `flagged`, the vendor adds a safety check."""
    (x, y), (width, height) = locate_target(image), image.size
    click = {"actions": [{"type": "click", "button": "left", "x": x, "y": y}]}
    checks = [{"id": "cu_sc_1", "code": "sensitive_domain", "message": WARNING}] * flagged
    decision = {"safety_decision": {"decision": "require_confirmation", "explanation": WARNING}}
    grid_point = {"x": x * 1000 // width, "y": y * 1000 // height, "intent": "Hit the target."}
    calls = {
        "toolset": [("computer.left_click", {"coordinate": [x, y]}), ("computer.screenshot", {})],
        "claude": [("computer", {"action": "left_click", "coordinate": [x, y]})],
        "openai": [("computer_call", click | {"pending_safety_checks": checks})],
        "gemini": [("click", grid_point | (decision if flagged else {}))],
        "portable": [("computer", click)],
    }[dialect]
    return ScriptedReply(calls=calls, reasoning="The target is red.")


def script_clicks(dialect, click_count, flagged=False):
    """Return a model that takes a screenshot and then clicks the target `click_count` times."""

    def make_reply(request):
        if request.step == 0:
            return make_screenshot_reply(dialect)
        if request.step > click_count:
            return "Done."
        return make_click_reply(dialect, request.images[-1], flagged)

    return make_reply
