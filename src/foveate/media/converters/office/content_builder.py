"""Collects the images and the unconverted content of a document while it is read."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, compress

from foveate.media import formats
from foveate.media.document_content import DocumentContent
from foveate.media.formats import is_bitmap

_MAX_EMBEDDING_DEPTH = 3
_IMAGE_MARKER = re.compile(r"\[image \d+\]")


class ContentBuilder:
    """Builds a `DocumentContent`. Each `add_` method returns the text that marks the item.

    Attributes:
        unconverted: The count of each kind of content that was not converted.
    """

    def __init__(self) -> None:
        self.unconverted = Counter[str]()
        self._image_numbers: dict[bytes, int] = {}
        self._embedding_depth = 0

    def add_unconverted(self, kind: str, description: str = "") -> str:
        """Count one item of `kind`, which is a singular noun phrase."""
        self.unconverted[kind] += 1
        return _format_marker(f"{kind} not converted", description)

    def add_image(self, data: bytes | None, description: str = "") -> str:
        """Add a bitmap. Any other image, or a linked one (`data` is None), is unconverted."""
        if not data:
            return self.add_unconverted("linked or missing image", description)
        if not is_bitmap(data):
            return self.add_unconverted("vector image", description)
        number = self._image_numbers.setdefault(data, len(self._image_numbers) + 1)
        return _format_marker(f"image {number}", description)

    def add_content(self, content: DocumentContent) -> str:
        """Add the result of another reader, and return its text with the images renumbered."""
        self.unconverted.update(content.unconverted)
        markers = [self.add_image(data) for data in content.files]
        bitmap_markers = compress(markers, map(is_bitmap, content.files))
        replacements = {f"[image {n}]": marker for n, marker in enumerate(bitmap_markers, 1)}
        text = _IMAGE_MARKER.sub(lambda match: replacements.get(match[0], match[0]), content.text)
        present = set(_IMAGE_MARKER.findall(text))
        return " ".join([text.strip(), *(m for m in markers if m not in present)]).strip()

    def read_embedded_document(self, data: bytes | None, extension: str) -> str:
        """Return the text of an embedded office file, or "" if it cannot be read."""
        from foveate.media.converters.office import read_pages

        # Macro-enabled variants such as "xlsm" have the structure of the base format.
        media_type = formats.OFFICE.get(extension) or formats.OFFICE.get(extension[:3] + "x")
        if not data or not media_type or self._embedding_depth >= _MAX_EMBEDDING_DEPTH:
            return ""
        self._embedding_depth += 1
        try:
            return "\n\n".join(read_pages(data, media_type, self))
        except Exception:  # The caller reports the object, and the rest of the document is read.
            return ""
        finally:
            self._embedding_depth -= 1

    def build_content(self, pages: Sequence[str]) -> DocumentContent:
        """Return the content, with a page start at each of `pages` after the first."""
        page_starts = list(accumulate(len(page) + 2 for page in pages[:-1]))
        files = list(self._image_numbers)
        return DocumentContent("\n\n".join(pages), files, +self.unconverted, page_starts)


def _format_marker(name: str, description: str) -> str:
    description = " ".join(description.split())
    return f"[{name}: {description}]" if description else f"[{name}]"
