"""The converter registry. Each converter is a module that handles one family of file formats.

To add a file format:

1. Add its signature to `_SIGNED_FORMATS` in `foveate.media.formats`. That is sufficient for a
   format that Pillow or FFmpeg decodes. Text and office formats are detected in
   `foveate.media.document_types`, and `documents.read_document` selects their reader.
2. If it needs its own converter, write a module here with the two functions of `Converter`, and
   register a loader for it in `_LOADERS_BY_MEDIA_TYPE`.

Loaders import their module on first use, because the decoding libraries are slow to import.
"""

from collections.abc import Callable
from typing import Protocol

from foveate.core.attachments import Attachment, Kind, MediaRef
from foveate.media import formats
from foveate.media.rendition_builder import RenditionBuilder


class Converter(Protocol):
    """The functions that a converter module defines. Both must be thread-safe."""

    def read_properties(self, attachment: Attachment, ref: MediaRef) -> MediaRef:
        """Check the source limits, and return `ref` with the size, page count or duration."""

    def add_renditions(self, builder: RenditionBuilder) -> None:
        """Convert `builder.data`, and add the resulting renditions to `builder`."""


def _load_images() -> Converter:
    from foveate.media.converters import images

    return images


def _load_svg() -> Converter:
    from foveate.media.converters import svg

    return svg


def _load_pdf() -> Converter:
    from foveate.media.converters import pdf

    return pdf


def _load_documents() -> Converter:
    from foveate.media.converters import documents

    return documents


def _load_audio_video() -> Converter:
    from foveate.media.converters import audio_video

    return audio_video


_LOADERS_BY_MEDIA_TYPE: dict[str, Callable[[], Converter]] = {formats.SVG: _load_svg}
_LOADERS_BY_KIND: dict[Kind, Callable[[], Converter]] = {
    "image": _load_images,
    "pdf": _load_pdf,
    "document": _load_documents,
    "audio": _load_audio_video,
    "video": _load_audio_video,
}


def load_converter(ref: MediaRef) -> Converter:
    """Import and return the converter for `ref.media_type`, or else the one for `ref.kind`."""
    return _LOADERS_BY_MEDIA_TYPE.get(ref.media_type, _LOADERS_BY_KIND[ref.kind])()
