"""Reads the parts of a package that are too large to parse as a whole."""

import io
from collections.abc import Iterator
from typing import IO
from xml.etree.ElementTree import Element, TreeBuilder, XMLParser

from foveate.media.converters.office.package import Package, _normalize_name

# Elements that are freed soon after they are built are never scanned by the garbage collector.
_CHUNK_BYTES = 8192


class StreamingPackage(Package):
    """A package whose parts can be read incrementally."""

    def open_part(self, part_name: str) -> IO[bytes]:
        """Return a stream of the content of a part, which is empty if the part is missing."""
        entry = self._entries.get(_normalize_name(part_name))
        return self._archive.open(entry) if entry else io.BytesIO()

    def get_part_size(self, part_name: str) -> int:
        """Return the unpacked size of a part in bytes, or 0 if it is missing."""
        entry = self._entries.get(_normalize_name(part_name))
        return entry.file_size if entry else 0


class ElementStream:
    """Iterates over the children of one element, and then discards them.

    It uses the standard library's tree, whose attribute access is faster than lxml's.

    Attributes:
        document: The parent of the root. After iteration it contains all other elements.
    """

    def __init__(self, stream: IO[bytes], parent_path: str) -> None:
        self._stream, self._parent_path = stream, parent_path
        self._builder = TreeBuilder()
        self.document = self._builder.start("document", {})

    def __iter__(self) -> Iterator[Element]:
        parser, parent = XMLParser(target=self._builder), None
        while chunk := self._stream.read(_CHUNK_BYTES):
            parser.feed(chunk)
            if parent is None:
                parent = self.document.find(self._parent_path)
            if parent is not None:
                # The last child may be incomplete.
                yield from parent[:-1]
                del parent[:-1]
        parser.close()
        if (parent := self.document.find(self._parent_path)) is not None:
            yield from parent
            del parent[:]
