"""Loads a resolved attachment's blobs as the labelled parts of a request."""

from typing import Protocol

from foveate.attachments import labels
from foveate.core.attachments import MediaRef
from foveate.core.entries import AttachmentResolved
from foveate.core.renditions import Rendition
from foveate.core.request import Media

RequestParts = tuple[str | Media, ...]

# The planner counted the rendition's size, so a much larger original could exceed a request limit.
_MAX_SIZE_RATIO, _MAX_EXTRA_BYTES = 1.1, 64 * 1024


def _is_equivalent(ref: MediaRef, rendition: Rendition) -> bool:
    if rendition.media_type != ref.media_type or ref.locked:
        return False
    if ref.size > rendition.size * _MAX_SIZE_RATIO + _MAX_EXTRA_BYTES:
        return False
    if rendition.kind == "pdf":
        return rendition.pages == ref.pages
    return (rendition.width, rendition.height) == (ref.width, ref.height)


class BlobReader(Protocol):
    async def read_text(self, original_sha256: str, sha256: str) -> str: ...

    async def read_base64(self, original_sha256: str, sha256: str) -> bytes: ...


class PartLoader:
    """Reads renditions.

    Args:
        blobs: The source of the bytes.
        can_look: Whether the model has the `look` tool.
        include_names: Whether `Media.name` is set. A codec may send it as a file name, where text
            guardrails could not mask it.
    """

    def __init__(self, blobs: BlobReader, *, can_look: bool, include_names: bool) -> None:
        self._blobs = blobs
        self._can_look, self._include_names = can_look, include_names

    async def load_parts(
        self, resolution: AttachmentResolved, *, prefer_original: bool = False
    ) -> RequestParts:
        """With `prefer_original`, a file that only lost its metadata is sent unchanged."""
        ref, rendition_set = resolution.ref, resolution.rendition_set
        if rendition_set is None:
            return (resolution.placeholder or "",)
        parts: list[str | Media] = []
        for rendition in rendition_set.renditions:
            if rendition.kind == "text":
                text = await self._blobs.read_text(ref.sha256, rendition.sha256)
                parts.append(labels.format_text_frame(ref, rendition, text))
                continue
            is_original = prefer_original and _is_equivalent(ref, rendition)
            sha256 = ref.sha256 if is_original else rendition.sha256
            media = Media(
                rendition.kind,
                rendition.media_type,
                await self._blobs.read_base64(ref.sha256, sha256),
                ref.id,
                sha256,
                ref.name if self._include_names else None,
                ref.detail,
                rendition.width,
                rendition.height,
            )
            parts += [labels.format_label(ref, rendition_set, rendition), media]
        return (*parts, *labels.format_omissions(ref, rendition_set, self._can_look))
