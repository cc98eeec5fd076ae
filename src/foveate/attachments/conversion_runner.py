"""Runs each conversion on a thread if it is certain to be cheap, and otherwise in a worker."""

import asyncio
import re
from collections.abc import Callable
from typing import Any, TypeVar

from foveate import media
from foveate.core.attachments import Attachment, MediaRef
from foveate.core.policy import MediaPolicy
from foveate.core.renditions import RenderConstraints, RenditionSet
from foveate.media import formats
from foveate.media.worker_pool import WorkerLimits, get_worker_pool

T = TypeVar("T")

# The limits on bytes and pixels for a thread. Pillow's PNG and JPEG codecs release the GIL, so
# screenshots and ordinary photos never start the pool.
_THREAD_IMAGE_LIMITS = {
    "image/png": (16 * 2**20, 17_000_000),
    "image/jpeg": (16 * 2**20, 25_000_000),
    "image/gif": (2**17, 300_000),
    "image/webp": (2**17, 300_000),
}
_THREAD_TEXT_TYPES = (
    "text/plain",
    "text/markdown",
    "text/csv",
    "text/tab-separated-values",
    "application/json",
)
_MAX_THREAD_TEXT_BYTES = 2**16
# Binary content, or text that may embed another file.
_NOT_PLAIN_TEXT = re.compile(rb"\0|^\{\\rtf|(?i:base64|content-type:)|[A-Za-z0-9+/]{60}")

# Estimates of a conversion's peak memory, for admission control.
_BYTES_PER_PIXEL = 5
_BYTES_PER_SOURCE_BYTE = {"document": 24}
_DEFAULT_BYTES_PER_SOURCE_BYTE = 4
# Transcoding takes time in proportion to duration, so the time limit grows by this fraction of it.
_DURATION_FRACTION = 0.05


class ConversionRunner:
    """The asynchronous interface to `foveate.media`, under one policy's limits.

    Attributes:
        limits: The time and memory limits of one call.
    """

    def __init__(self, policy: MediaPolicy, tenant_id: str | None) -> None:
        self.limits = WorkerLimits(
            policy.max_conversion_seconds, policy.max_conversion_memory_bytes
        )
        self._tenant_id = tenant_id

    async def inspect_attachment(self, attachment: Attachment) -> MediaRef:
        data = attachment.data
        if file_format := formats.detect_format(data):
            is_cheap = len(data) <= _THREAD_IMAGE_LIMITS.get(file_format.media_type, (0, 0))[0]
        else:
            is_cheap = _is_short_plain_text(data)
        if is_cheap:
            return await asyncio.to_thread(media.inspect_attachment, attachment)
        return await get_worker_pool().run_function(
            media.inspect_attachment,
            attachment,
            limits=self.limits,
            estimated_bytes=len(data) * _DEFAULT_BYTES_PER_SOURCE_BYTE,
            tenant_id=self._tenant_id,
        )

    async def convert_attachment(
        self, data: bytes, ref: MediaRef, constraints: RenderConstraints
    ) -> tuple[RenditionSet, dict[str, bytes]]:
        return await self.run_function(ref, media.convert_attachment, data, ref, constraints)

    async def run_function(
        self, ref: MediaRef, function: Callable[..., T], data: bytes, *arguments: Any
    ) -> T:
        """Call `function(data, *arguments)`, whose cost is that of decoding the file `ref`."""
        if ref.media_type in _THREAD_IMAGE_LIMITS:
            max_bytes, max_pixels = _THREAD_IMAGE_LIMITS[ref.media_type]
            is_cheap = ref.size <= max_bytes and _count_pixels(ref) <= max_pixels
        else:
            is_cheap = ref.media_type in _THREAD_TEXT_TYPES and _is_short_plain_text(data)
        if is_cheap and not ref.pages:
            return await asyncio.to_thread(function, data, *arguments)
        return await self.run_in_worker(ref, function, data, *arguments)

    async def run_in_worker(self, ref: MediaRef, function: Callable[..., T], *arguments: Any) -> T:
        expansion = _BYTES_PER_SOURCE_BYTE.get(ref.kind, _DEFAULT_BYTES_PER_SOURCE_BYTE)
        duration = (ref.seconds or 0) if ref.kind in ("audio", "video") else 0
        seconds = self.limits.seconds + int(duration * _DURATION_FRACTION)
        return await get_worker_pool().run_function(
            function,
            *arguments,
            limits=self.limits._replace(seconds=seconds),
            estimated_bytes=ref.size * expansion + _count_pixels(ref) * _BYTES_PER_PIXEL,
            tenant_id=self._tenant_id,
        )


def _count_pixels(ref: MediaRef) -> int:
    return 0 if ref.kind == "pdf" else (ref.width or 0) * (ref.height or 0)


def _is_short_plain_text(data: bytes) -> bool:
    return len(data) <= _MAX_THREAD_TEXT_BYTES and not _NOT_PLAIN_TEXT.search(data)
