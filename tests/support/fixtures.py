"""Generated images, tools and request accessors that many tests use."""

import io
import random

from PIL import Image as Pillow
from PIL import ImageDraw

from foveate import Image, ToolCall, ToolOutput, tool
from tests.support.fake_server import ScriptedReply


def make_png(seed=0, size=(320, 200), noise=0):
    """Return a PNG that is distinct for each `seed`, with about `noise` incompressible bytes."""
    rng = random.Random(seed)
    image = Pillow.new("RGB", size, tuple(rng.choices(range(128, 256), k=3)))
    ImageDraw.Draw(image).text((10, 10), f"picture {seed}", fill="black")
    if noise_rows := noise // (3 * size[0]):
        noise_image = Pillow.frombytes(
            "RGB", (size[0], noise_rows), rng.randbytes(3 * size[0] * noise_rows)
        )
        image.paste(noise_image, (0, size[1] - noise_rows))
    image.save(buffer := io.BytesIO(), "PNG", compress_level=1)
    return buffer.getvalue()


def make_image(seed=0, **options):
    return Image.from_bytes(make_png(seed, **options))


def make_screenshot_tool(**options):
    @tool()
    def shoot(n: int) -> ToolOutput:
        """Take a screenshot."""
        return ToolOutput("Captured.", parts=[make_image(n, **options)])

    return shoot


def make_call(name, /, **params):
    return ToolCall(name, params)


def get_tool_results(request):
    """Return the tool results in a `MockLLM` request as (success, text) pairs."""
    outcomes = [part for turn in request.turns if turn.role == "tool" for part in turn.parts]
    return [(o.success, "\n".join(p for p in o.parts if isinstance(p, str))) for o in outcomes]


def get_media(request):
    return [part for turn in request.turns for part in turn.media]


def get_text(request):
    return "\n".join(turn.text for turn in request.turns)


def make_screenshot_script(steps):
    """Return a `FakeServer` script that calls `shoot` `steps` times and then answers "done"."""
    numbers = iter(range(steps))
    return lambda request: next(
        (ScriptedReply(calls=[("shoot", {"n": n})]) for n in numbers), "done"
    )
