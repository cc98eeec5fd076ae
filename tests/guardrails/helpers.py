import io

from PIL import Image

from foveate import Finding
from tests.media.samples import encode_image


def make_square(colour):
    return encode_image(Image.new("RGB", (60, 60), colour))


GREEN_PNG = make_square("green")


class RedPixelGuardrail:
    """An image guardrail that flags any image with a red pixel, and records each scan."""

    def __init__(self, action="redact", version="1"):
        self.action, self.guardrail_version, self.scanned = action, version, []

    def scan_image(self, image):
        self.scanned.append(image)
        colours = Image.open(io.BytesIO(image.data)).convert("RGB").getcolors(2**24)
        return [Finding("RED")] if any(r > 200 > 50 > g + b for _, (r, g, b) in colours) else []


def dump_requests(model):
    """Return the repr of every request that `model` received."""
    return repr(model.requests)


def get_sent_media(model):
    return [part for request in model.requests for turn in request.turns for part in turn.media]


def get_notice_codes(result):
    return {notice.code for notice in result.notices}
