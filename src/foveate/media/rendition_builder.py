"""Builds the renditions of one attachment and tracks the request capacity that remains."""

import hashlib
import math
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from foveate.core.attachments import MediaRef, Selection
from foveate.core.errors import InvalidMediaError, MediaLimitError, UnsupportedModalityError
from foveate.core.notices import NoticeCode
from foveate.core.renditions import (
    RenderConstraints,
    Rendition,
    RenditionChange,
    RenditionSet,
    get_base64_size,
)

Box = tuple[float, float, float, float]
Size = tuple[int, int]

# The fraction of a request that one attachment may use. The prompt, tools and labels need the rest.
REQUEST_FRACTION = 0.9
_MAX_CHANGE_LENGTH = 1000


class RenditionBuilder:
    """Collects the renditions that a converter produces and enforces the limits on them.

    Attributes:
        data: The bytes of the source file.
        ref: The source file's properties.
        constraints: The limits and options of the conversion.
        depth: The number of containers around the source file.
        profile: The profile of the model that receives the renditions.
        selection: The requested pages and region.
        has_selection: Whether only part of the file was requested.
        fit: Whether the file may be converted to fit the limits.
        supports_images: Whether the model may be sent images.
    """

    def __init__(
        self, data: bytes, ref: MediaRef, constraints: RenderConstraints, depth: int = 0
    ) -> None:
        self.data, self.ref, self.depth = data, ref, depth
        self.constraints, self.profile = constraints, constraints.profile
        self.selection = ref.selection or Selection()
        self.has_selection = self.selection != Selection()
        # Extracting pages or a region requires conversion, even when `fit` is False.
        self.fit = constraints.fit or self.has_selection
        self.supports_images = self.profile.vision != "no" and self.profile.max_images > 0
        self.reset()

    def reset(self) -> None:
        """Discard all renditions and changes, so that another representation can be tried."""
        self.parts: list[tuple[Rendition, bytes]] = []
        self.changes: dict[NoticeCode, RenditionChange] = {}
        self.omitted: str | None = None
        self.omitted_pages: Sequence[int] = ()
        self.audio_omitted = False
        self.remaining_bytes = int(self.profile.max_request_bytes * REQUEST_FRACTION)
        self.remaining_tokens = (
            math.inf if self.constraints.max_tokens is None else self.constraints.max_tokens
        )
        self.remaining_images = self.profile.max_images

    def build_rendition_set(self) -> tuple[RenditionSet, dict[str, bytes]]:
        """Hash the renditions and assemble the result.

        Returns:
            The rendition set, and the bytes of each rendition by SHA-256.

        Raises:
            InvalidMediaError: If no rendition was added.
        """
        renditions, blobs = [], {}
        for rendition, data in self.parts:
            is_original = data is self.data and not self.ref.locked
            digest = self.ref.sha256 if is_original else hashlib.sha256(data).hexdigest()
            renditions.append(replace(rendition, sha256=digest))
            blobs[digest] = data
        if not renditions:
            raise InvalidMediaError("The file has no content that can be sent.", reason="empty")
        changes = tuple(self.changes.values())
        return RenditionSet(tuple(renditions), changes, self.omitted, self.audio_omitted), blobs

    def record_change(self, code: NoticeCode, message: str, *, notify_model: bool = False) -> None:
        """Record a change. Only the first `message` for a `code` is retained, for all pages."""
        self.changes.setdefault(code, RenditionChange(code, message, notify_model))

    def append_change(self, code: NoticeCode, message: str, *, notify_model: bool = False) -> None:
        """Record a change, after any earlier message for the same `code`."""
        if earlier := self.changes.get(code):
            is_full = len(earlier.message) > _MAX_CHANGE_LENGTH
            message = earlier.message.removesuffix(" …") + (" …" if is_full else f" {message}")
            notify_model |= earlier.notifies_model
        self.changes[code] = RenditionChange(code, message, notify_model)

    def create_member_builder(self, data: bytes, ref: MediaRef, depth: int) -> "RenditionBuilder":
        """Return a builder for a file inside this one, limited to the remaining capacity."""
        profile = self.profile
        audio_seconds = profile.max_audio_seconds
        if audio_seconds:
            used_seconds = sum(r.seconds for r, _ in self.parts if r.kind == "audio")
            audio_seconds = max(1, audio_seconds - used_seconds)
        profile = replace(
            profile,
            pdf=False,  # Page images and text can be selected and omitted page by page.
            max_images=self.remaining_images,
            max_request_bytes=self.remaining_bytes,
            max_audio_seconds=audio_seconds,
        )
        max_tokens = None if math.isinf(self.remaining_tokens) else int(self.remaining_tokens)
        constraints = replace(self.constraints, profile=profile, fit=True, max_tokens=max_tokens)
        return RenditionBuilder(data, replace(ref, detail=self.ref.detail), constraints, depth)

    def make_unsupported_error(self, modality: str, message: str) -> UnsupportedModalityError:
        """Return an error for `modality` whose text is the model name followed by `message`."""
        model = self.profile.model
        return UnsupportedModalityError(f"{model} {message}", modality=modality, model=model)

    # Capacity

    def get_max_part_bytes(self, kind: str) -> float:
        """Return the maximum decoded size of any one rendition of `kind`."""
        limits = [self.constraints.max_part_bytes or math.inf]
        if kind == "image":
            limits += [self.constraints.max_image_bytes, self.profile.max_part_bytes // 4 * 3]
        elif kind != "text":
            limits.append(self.profile.max_file_bytes // 4 * 3)
        return min(limits)

    def get_available_bytes(self, kind: str) -> int:
        """Return the maximum decoded size of the next rendition of `kind`."""
        return int(min(self.get_max_part_bytes(kind), self.remaining_bytes // 4 * 3))

    def find_limit_error(
        self, rendition: Rendition, share_count: int | None = 1
    ) -> MediaLimitError | None:
        """Find the first limit that a rendition exceeds.

        Args:
            rendition: The rendition to check.
            share_count: The number of renditions that divide the remaining capacity equally, or
                None to check only the limits on a single rendition.

        Returns:
            An error for the caller to raise, or None if the rendition fits.
        """
        profile = self.profile
        scope = "image_bytes" if rendition.kind == "image" else "part_bytes"
        if rendition.size > (self.constraints.max_part_bytes or math.inf):
            scope = "part_bytes"
        limits: list[tuple[str, float, float, str]] = [
            (scope, rendition.size, self.get_max_part_bytes(rendition.kind), "bytes"),
            ("pages", rendition.pages, profile.max_pages, "pages"),
            ("seconds", rendition.seconds, profile.max_audio_seconds or math.inf, "seconds"),
            (
                "image_side",
                max(rendition.width, rendition.height),
                profile.max_side,
                "pixels on a side",
            ),
            (
                "image_pixels",
                rendition.width * rendition.height,
                self.constraints.max_pixels,
                "pixels",
            ),
        ]
        if share_count:
            tokens = rendition.estimate_tokens(profile, self.ref.detail)
            limits += [
                ("request_count", rendition.kind == "image", self.remaining_images, "images"),
                (
                    "request_bytes",
                    get_base64_size(rendition.size),
                    self.remaining_bytes / share_count,
                    "bytes",
                ),
                ("context_window", tokens, self.remaining_tokens / share_count, "tokens"),
            ]
        for scope, actual, limit, unit in limits:
            if actual > limit:
                remedy = "raise the limit" if self.fit else "pass fit=True"
                return MediaLimitError(
                    f"The attachment needs {actual:,.0f} {unit}; the limit for {profile.model} is "
                    f"{limit:,.0f}. Send a smaller file, or {remedy}.",
                    scope=scope,
                    limit=limit,
                    actual=actual,
                )
        return None

    def add(self, rendition: Rendition, data: bytes) -> None:
        """Add `rendition` with its `data`. `build_rendition_set` fills in its hash.

        Raises:
            MediaLimitError: If the rendition exceeds a limit.
        """
        if error := self.find_limit_error(rendition):
            raise error
        self.parts.append((rendition, data))
        self._consume_capacity(rendition, 1)

    def remove_parts_after(self, part_count: int) -> None:
        """Undo every `add` after the first `part_count`."""
        while len(self.parts) > part_count:
            self._consume_capacity(self.parts.pop()[0], -1)

    def _consume_capacity(self, rendition: Rendition, sign: int) -> None:
        self.remaining_bytes -= sign * get_base64_size(rendition.size)
        self.remaining_tokens -= sign * rendition.estimate_tokens(self.profile, self.ref.detail)
        self.remaining_images -= sign * (rendition.kind == "image")

    def add_text(self, text: bytes, label: str = "") -> None:
        """Add UTF-8 `text` as a rendition with `label`, unless the text is blank."""
        if text.decode().strip():
            self.add(Rendition("text", "", "text/plain", len(text), label), text)

    def try_add_native(self, rendition: Rendition, data: bytes) -> bool:
        """Add a file in its original format if it fits.

        Returns:
            Whether the rendition was added.

        Raises:
            MediaLimitError: If the rendition exceeds a limit and `fit` is False.
        """
        if self.fit and self.find_limit_error(rendition):
            return False
        self.add(rendition, data)
        return True

    # Selections

    def get_selected_pages(self, count: int) -> Sequence[int]:
        """Return the selected page numbers in ascending order, or all of 1 to `count`.

        Raises:
            InvalidMediaError: If the selection is empty or outside that range.
        """
        if (pages := self.selection.pages) is None:
            return range(1, count + 1)
        if not pages or min(pages) < 1 or max(pages) > count:
            page_list = format_page_list(range(1, count + 1))
            message = f"This file has {page_list}. Select pages in that range."
            raise InvalidMediaError(message, reason="selection")
        return sorted(set(pages))

    def get_selected_region(self, width: float, height: float) -> Box:
        """Return the selected region of a `width` by `height` image or page, or its whole area.

        Raises:
            InvalidMediaError: If the region is empty or outside the range 0 to 1.
        """
        left, top, right, bottom = self.selection.region or (0, 0, 1, 1)
        if not (0 <= left < right <= 1 and 0 <= top < bottom <= 1):
            raise InvalidMediaError(
                "A region is [left, top, right, bottom] in fractions from 0 to 1, "
                "with left below right and top below bottom.",
                reason="selection",
            )
        return left * width, top * height, right * width, bottom * height

    def reject_region(self) -> None:
        """Raise `InvalidMediaError` if a region is selected. Call it when no image can be sent."""
        if self.selection.region:
            message = (
                "These pages are not sent as images, so they have no regions. Select pages only."
            )
            raise InvalidMediaError(message, reason="selection")

    def add_pages(
        self, numbers: Sequence[int], add_page: Callable[[int], None], page_description: str = ""
    ) -> None:
        """Add pages until one exceeds a limit, and record the remaining pages as omitted.

        Args:
            numbers: The page numbers, in ascending order.
            add_page: Adds the renditions of one page.
            page_description: What a page means for a format without real pages.

        Raises:
            MediaLimitError: If a page does not fit and the builder has no earlier rendition.
        """
        for index, number in enumerate(numbers):
            part_count = len(self.parts)
            try:
                add_page(number)
            except MediaLimitError:
                if not part_count:
                    raise
                self.remove_parts_after(part_count)
                self.omit_pages(numbers[index:], page_description)
                return

    def omit_pages(self, numbers: Sequence[int], page_description: str = "") -> None:
        """Record the pages in `numbers` as omitted, so that the model can request them."""
        if numbers:
            self.omitted_pages = numbers = sorted({*self.omitted_pages, *numbers})
            self.omitted = format_page_list(numbers) + (
                f" (a page is {page_description})" if page_description else ""
            )


def group_consecutive(numbers: Sequence[int]) -> list[tuple[int, int]]:
    """Return the first and last value of each consecutive range in ascending `numbers`."""
    ranges: list[tuple[int, int]] = []
    for number in numbers:
        first = ranges.pop()[0] if ranges and ranges[-1][1] == number - 1 else number
        ranges.append((first, number))
    return ranges


def format_page_list(numbers: Sequence[int]) -> str:
    """Format ascending page `numbers`, for example as "pages 1 to 3, 7"."""
    spans = (
        f"{first} to {last}" if last > first else str(first)
        for first, last in group_consecutive(numbers)
    )
    return ("page " if len(numbers) == 1 else "pages ") + ", ".join(spans)
