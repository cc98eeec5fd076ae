"""Removes an image's metadata without re-encoding its pixels.

Only the blocks that rendering requires are retained, so private vendor blocks and trailing data are
removed too.
"""

import itertools
import re
import struct
import zlib
from collections.abc import Iterator

_PNG_REQUIRED_CHUNKS = b"IHDR PLTE IDAT IEND tRNS acTL fcTL fdAT".split()
_PNG_RETAINED_CHUNKS = _PNG_REQUIRED_CHUNKS + b"gAMA cHRM sRGB iCCP cICP sBIT pHYs".split()
_WEBP_RETAINED_CHUNKS = (b"VP8 ", b"VP8L", b"VP8X", b"ALPH", b"ANIM", b"ANMF", b"ICCP")
_WEBP_EXIF_AND_XMP_FLAGS = 0x0C
# In entropy-coded data, FF is followed by 00 or a restart marker. Any other byte ends the scan.
_JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_JPEG_RETAINED_SEGMENTS = {0xE0: b"JFIF\0", 0xE2: b"ICC_PROFILE\0", 0xEE: b"Adobe"}
_JFIF_WITHOUT_THUMBNAIL = 18


def strip_metadata(data: bytes, media_type: str) -> bytes | None:
    """Remove the metadata from an image of `media_type`.

    Returns:
        The stripped file, the same `data` object if it has no metadata, or None if the format must
        be re-encoded to remove metadata.
    """
    filters = {
        "image/jpeg": _filter_jpeg,
        "image/png": _filter_png,
        "image/webp": _filter_webp,
        "image/gif": _filter_gif,
    }
    if media_type not in filters:
        return None
    retained = list(filters[media_type](memoryview(data)))
    return data if sum(map(len, retained)) == len(data) else b"".join(retained)


def iter_png_chunks(data: bytes | memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """Yield each PNG chunk's name and its bytes, from the length field to the checksum.

    Raises:
        EOFError: If a chunk is truncated.
    """
    view, offset, name = memoryview(data), 8, b""
    while name != b"IEND":
        length, name = struct.unpack_from(">I4s", view, offset)
        if offset + length + 12 > len(view):
            raise EOFError
        yield name, view[offset : (offset := offset + length + 12)]


def repair_png(data: bytes) -> bytes:
    """Remove corrupt optional chunks from a PNG. Browsers skip them, but Pillow raises."""
    retained = [
        chunk
        for name, chunk in iter_png_chunks(data)
        if name in _PNG_REQUIRED_CHUNKS or _has_valid_checksum(chunk)
    ]
    return data if 8 + sum(map(len, retained)) == len(data) else b"".join([data[:8], *retained])


def _has_valid_checksum(chunk: memoryview) -> bool:
    return zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])


def _filter_png(data: memoryview) -> Iterator[memoryview]:
    yield data[:8]
    for name, chunk in iter_png_chunks(data):
        if name in _PNG_RETAINED_CHUNKS and _has_valid_checksum(chunk):
            yield chunk
        elif name in _PNG_REQUIRED_CHUNKS:
            raise ValueError("checksum")


def iter_jpeg_segments(
    data: bytes | memoryview, offset: int = 0
) -> Iterator[tuple[int, int, bool]]:
    """Yield `(start, end, is_required)` for each segment of the JPEG that starts at `offset`."""
    yield offset, (offset := offset + 2), True
    while marker := _JPEG_MARKER.search(data, offset):
        start, code = marker.start(), data[marker.start() + 1]
        if code == 0xD9:
            yield start, start + 2, True
            return
        offset = start + 2 + max(2, int.from_bytes(data[start + 2 : start + 4]))
        if code == 0xDA:
            offset = end.start() if (end := _JPEG_MARKER.search(data, offset)) else len(data)
        is_required = code < 0xE0
        if name := _JPEG_RETAINED_SEGMENTS.get(code):
            is_required = data[start + 4 : start + 4 + len(name)] == name
            is_required &= code != 0xE0 or offset - start <= _JFIF_WITHOUT_THUMBNAIL
        yield start, min(offset, len(data)), is_required


def _filter_jpeg(data: memoryview) -> Iterator[memoryview]:
    return (data[start:end] for start, end, is_required in iter_jpeg_segments(data) if is_required)


def _filter_webp(data: memoryview) -> Iterator[bytes | memoryview]:
    retained: list[bytes | memoryview] = []
    offset, end = 12, 8 + int.from_bytes(data[4:8], "little")
    while offset < end:
        name, length = struct.unpack_from("<4sI", data, offset)
        chunk = data[offset : (offset := offset + 8 + length + length % 2)]
        if name == b"VP8X":
            retained += [chunk[:8], bytes([chunk[8] & ~_WEBP_EXIF_AND_XMP_FLAGS]), chunk[9:]]
        elif name in _WEBP_RETAINED_CHUNKS:
            retained.append(chunk)
    yield struct.pack("<4sI4s", b"RIFF", 4 + sum(map(len, retained)), b"WEBP")
    yield from retained


def count_gif_frames(data: bytes, max_count: int) -> int:
    """Count a GIF's frames, stopping soon after `max_count`. Pillow would count millions."""
    blocks = itertools.islice(_filter_gif(memoryview(data)), 2 * max_count + 4)
    return sum(bytes(block[:1]) == b"," for block in blocks)


def _filter_gif(data: memoryview) -> Iterator[memoryview]:
    def get_palette_size(flags: int) -> int:
        return 6 << (flags & 7) if flags & 0x80 else 0

    yield data[: (offset := 13 + get_palette_size(data[10]))]
    while offset < len(data) and data[offset] != ord(";"):
        start, is_frame = offset, data[offset] == ord(",")
        if not is_frame and data[offset] != ord("!"):
            offset += 1
            continue
        offset += 11 + get_palette_size(data[offset + 9]) if is_frame else 2
        while data[offset]:
            offset += data[offset] + 1
        block = data[start : (offset := offset + 1)]
        if is_frame or block[1] == 0xF9 or bytes(block[3:14]) == b"NETSCAPE2.0":
            yield block
    yield data[offset : offset + 1]
