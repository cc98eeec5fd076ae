"""A model's capabilities and limits, as data."""

import math
from typing import Literal

from msgspec import Struct

from foveate.core.attachments import Detail

Support = Literal["yes", "no", "unknown"]

WEB_IMAGE_TYPES = ("image/png", "image/jpeg", "image/webp", "image/gif")
"""The raster formats that browsers display and that most vendors accept."""


class Sizing(Struct, frozen=True):
    """A vendor's rule for downscaling an image, and for the tokens that the image costs.

    Attributes:
        long_side: The limit on the longer side, in pixels.
        short_side: The limit on the shorter side, in pixels.
        cell: The side of one billed patch or tile. With neither `cell` nor `base`, the token
            formula is unknown.
        max_cells: The limit on cells in one image.
        per_cell: The tokens for each cell.
        base: The tokens for each image, in addition to its cells.
        low: The rule for `detail="low"`, if the vendor has one.
    """

    long_side: int = 2000
    short_side: int | None = None
    cell: int | None = None
    max_cells: int | None = None
    per_cell: float = 1.0
    base: int = 0
    low: "Sizing | None" = None

    def for_detail(self, detail: Detail | None) -> "Sizing":
        """Return the rule that applies to an image with this `detail`.

        Args:
            detail: The requested image detail.
        """
        return self.low if detail == "low" and self.low else self

    def fit_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the largest size within `width` and `height` that the vendor does not resize.

        Args:
            width: The image's width in pixels.
            height: The image's height in pixels.
        """
        long, short = max(width, height), min(width, height)
        side = min(long, self.long_side, long * (self.short_side or short) // short)
        if self.cell and self.max_cells:
            side = min(side, int(self.cell * math.sqrt(self.max_cells * long / short)) + 1)
            while self._count_cells(side, round(side * short / long)) > self.max_cells:
                side -= 1
        other_side = max(1, round(side * short / long))
        return (side, other_side) if width >= height else (other_side, side)

    def count_tokens(self, width: int, height: int) -> int | None:
        """Return the tokens for an image of this size, or None if the formula is unknown.

        Args:
            width: The image's width in pixels.
            height: The image's height in pixels.
        """
        if not self.cell and not self.base:
            return None
        cell_count = self._count_cells(*self.fit_size(width, height))
        return self.base + math.ceil(cell_count * self.per_cell)

    def _count_cells(self, width: int, height: int) -> int:
        return math.ceil(width / self.cell) * math.ceil(height / self.cell) if self.cell else 0


class Profile(Struct, frozen=True, kw_only=True):
    """The capabilities of one model at one endpoint. The defaults describe a text-only model.

    Attributes:
        vendor: The vendor's name, such as "anthropic".
        model: The model's name.
        endpoint: Distinguishes servers or API formats that offer the same model name. It is
            stored, so it must not contain a secret.
        vision: Whether the model accepts images: "yes", "no" or "unknown".
        tools: Whether the model can call tools.
        image_types: The accepted image media types.
        audio_types: The accepted audio media types.
        video_types: The accepted video media types.
        pdf: Whether the model accepts PDF files natively.
        sizing: The vendor's rule for image size and tokens.
        min_side: Smaller images are enlarged to this many pixels, because servers disagree on the
            minimum and few document it.
        max_side: The limit on an image's side, in pixels.
        max_part_bytes: The limit on one image, counted as base64.
        max_file_bytes: The limit on one PDF, audio or video file, counted as base64.
        max_request_bytes: The limit on the request body.
        max_images: The limit on images in a request.
        many_images: The image count above which `many_image_side` applies.
        many_image_side: The limit on every image's side in a request with over `many_images`.
        max_documents: The limit on native PDF files in a request, if there is one.
        max_pages: The limit on native PDF pages in a request.
        max_audio_seconds: The limit on audio in a request.
        page_tokens: The estimated tokens for one native PDF page.
        audio_tokens_per_second: The estimated tokens for a second of audio.
        video_tokens_per_second: The estimated tokens for a second of video.
        context_window: The input tokens that fit with the reply. If it is None, the limit is
            unknown until a provider error states it.
    """

    vendor: str
    model: str
    endpoint: str = ""
    vision: Support = "no"
    tools: bool = True
    image_types: tuple[str, ...] = ("image/png", "image/jpeg")
    audio_types: tuple[str, ...] = ()
    video_types: tuple[str, ...] = ()
    pdf: bool = False
    sizing: Sizing = Sizing()
    min_side: int = 28
    max_side: int = 8000
    max_part_bytes: int = 5 * 2**20
    max_file_bytes: int = 20 * 2**20
    max_request_bytes: int = 20 * 2**20
    max_images: int = 100
    many_images: int | None = None
    many_image_side: int | None = None
    max_documents: int | None = None
    max_pages: int = 100
    max_audio_seconds: float | None = None
    page_tokens: int = 2300
    audio_tokens_per_second: int = 32
    video_tokens_per_second: int = 300
    context_window: int | None = None

    @property
    def key(self) -> str:
        """The stored key of this model's renditions, summaries, rejections and reasoning."""
        return f"{self.vendor}:{self.model}" + (f"@{self.endpoint}" if self.endpoint else "")
