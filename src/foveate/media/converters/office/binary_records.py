"""Reads the compound file, records and OfficeArt drawings of the Office 97 to 2003 formats."""

import io
import struct
from collections.abc import Iterator
from typing import NamedTuple

import olefile

SHAPE_GROUP, SHAPE, IMAGE_ENTRY = 0xF003, 0xF004, 0xF007
IMAGE_INDEX_PROPERTY, WORD_ART_PROPERTY, DESCRIPTION_PROPERTY = 0x104, 0xC0, 0x381
_SHAPE_HEADER, _SHAPE_PROPERTIES = 0xF00A, 0xF00B
_BITMAP_TYPES = (0xF01D, 0xF01E, 0xF029, 0xF02A)
_METAFILE_TYPES = (0xF01A, 0xF01B, 0xF01C, 0xF01F)


class Record(NamedTuple):
    """A record of PowerPoint or OfficeArt. The `data` of a container is a sequence of records."""

    type: int
    instance: int
    is_container: bool
    data: memoryview

    def find_all(self, *types: int) -> Iterator["Record"]:
        """Yield the outermost descendants that have one of `types`."""
        for child in iter_records(self.data):
            if child.type in types:
                yield child
            elif child.is_container:
                yield from child.find_all(*types)


def read_streams(data: bytes, *names: str) -> list[bytes]:
    """Return the streams `names` of a compound file. A missing stream is empty."""
    with olefile.OleFileIO(io.BytesIO(data)) as file:
        return [file.openstream(name).read() if file.exists(name) else b"" for name in names]


def read_integer(data: bytes | memoryview, offset: int = 0, size: int = 4) -> int:
    """Return the unsigned little-endian integer of `size` bytes at `offset`."""
    return int.from_bytes(data[offset : offset + size], "little")


def decode_utf16(data: bytes | memoryview) -> str:
    """Decode a UTF-16 string up to its terminator, if it has one."""
    return str(data, "utf-16-le", "replace").partition("\0")[0]


def iter_records(data: bytes | memoryview, offset: int = 0) -> Iterator[Record]:
    """Yield the consecutive records of `data` from `offset`."""
    view = memoryview(data)
    while offset + 8 <= len(view):
        flags, record_type, size = struct.unpack_from("<HHI", view, offset)
        yield Record(
            record_type, flags >> 4, flags & 15 == 15, view[offset + 8 : offset + 8 + size]
        )
        offset += 8 + size


def read_image(entry: Record, delay_stream: bytes) -> bytes | None:
    """Return the data of an image entry, which embeds it or references `delay_stream`."""
    embedded = iter_records(entry.data, 36 + read_integer(entry.data, 33, 1))
    image = next(embedded, None) or next(
        iter_records(delay_stream, read_integer(entry.data, 28)), None
    )
    if image is None or image.type not in _BITMAP_TYPES + _METAFILE_TYPES:
        return None
    # An odd instance has two 16-byte identifiers. A tag byte follows.
    return bytes(image.data[(33 if image.instance & 1 else 17) :])


def read_shape_properties(shape: Record) -> dict[int, int | str]:
    """Return the properties of a shape by id. Those with variable length are decoded as text."""
    properties: dict[int, int | str] = {}
    for table in shape.find_all(_SHAPE_PROPERTIES):
        offset = 6 * min(table.instance, len(table.data) // 6)
        for key, value in struct.iter_unpack("<HI", table.data[:offset]):
            properties[key & 0x3FFF] = value
            if key & 0x8000:
                properties[key & 0x3FFF] = decode_utf16(table.data[offset : offset + value])
                offset += value
    return properties


def is_drawn_shape(shape: Record) -> bool:
    """Return whether a shape is neither a group, a background, a line nor a text box."""
    return any(
        header.instance not in (20, 202) and not read_integer(header.data, 4) & 0x40D
        for header in shape.find_all(_SHAPE_HEADER)
    )
