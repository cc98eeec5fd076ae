"""Removes the metadata of the JPEG and JPEG 2000 files that a PDF stores as images."""

import struct
from collections.abc import Iterator
from typing import Any

from pypdf.generic import ArrayObject, EncodedStreamObject, NameObject, StreamObject

from foveate.media import metadata

_JPEG_FILTER, _JPEG_2000_FILTER = "/DCTDecode", "/JPXDecode"
_FULL_FILTER_NAMES = {
    "/AHx": "/ASCIIHexDecode",
    "/A85": "/ASCII85Decode",
    "/LZW": "/LZWDecode",
    "/Fl": "/FlateDecode",
    "/RL": "/RunLengthDecode",
    "/DCT": _JPEG_FILTER,
}
_RETAINED_BOXES = (b"jP  ", b"ftyp", b"rreq", b"jp2h", b"jp2c")
_START_OF_CODESTREAM, _COMMENT, _START_OF_TILE = b"\xff\x4f", b"\xff\x64", b"\xff\x90"


def strip_image_stream(stream: StreamObject) -> StreamObject | None:
    """Return a copy of `stream` without metadata, or None if its data contains none.

    The copy has only the image filter, whichever filters enclosed it.
    """
    filters = [_FULL_FILTER_NAMES.get(name, str(name)) for name in _get_list(stream, "/Filter")]
    if not (image_filters := [f for f in filters if f in (_JPEG_FILTER, _JPEG_2000_FILTER)]):
        return None
    stream[NameObject("/Filter")] = ArrayObject(map(NameObject, filters))
    data = stream.get_data()  # This decodes the enclosing filters only.
    if image_filters[0] == _JPEG_FILTER:
        stripped = metadata.strip_metadata(data[data.index(b"\xff\xd8") :], "image/jpeg") or b""
    elif data.startswith(_START_OF_CODESTREAM):
        stripped = _strip_codestream(data)
    else:
        stripped = b"".join(_filter_boxes(data))
    if len(stripped) == len(data.rstrip(b"\r\n")) or stripped == data:
        return None
    copy = EncodedStreamObject()
    copy.update(stream)
    StreamObject.set_data(copy, stripped)
    copy[NameObject("/Filter")] = ArrayObject([NameObject(image_filters[0])])
    parameters = _get_list(stream, "/DecodeParms")[filters.index(image_filters[0]) :][:1]
    copy.pop("/DecodeParms", None)
    if parameters:
        copy[NameObject("/DecodeParms")] = ArrayObject(parameters)
    return copy


def _get_list(stream: StreamObject, key: str) -> list[Any]:
    # `stream.get` does not resolve an indirect object.
    value: Any = stream[key] if key in stream else []
    return [item.get_object() for item in value] if isinstance(value, list) else [value]


def _filter_boxes(data: bytes) -> Iterator[bytes]:
    offset = 0
    while offset + 8 <= len(data):
        length, name = struct.unpack_from(">I4s", data, offset)
        start = offset + 8
        if length == 1:  # A 64-bit length follows. A length of 0 extends to the end of the file.
            length, start = int.from_bytes(data[start : start + 8]), start + 8
        offset = max(offset + length, start) if length else len(data)
        if name in _RETAINED_BOXES:
            body = data[start:offset]
            body = _strip_codestream(body) if name == b"jp2c" else body
            yield struct.pack(">I4s", len(body) + 8, name) + body


def _strip_codestream(data: bytes) -> bytes:
    """Remove the comment segments from the main header of a JPEG 2000 codestream."""
    retained, offset = [data[:2]], 2
    while offset < len(data) and (marker := data[offset : offset + 2]) != _START_OF_TILE:
        end = offset + 2 + int.from_bytes(data[offset + 2 : offset + 4])
        if marker != _COMMENT:
            retained.append(data[offset:end])
        offset = end
    return b"".join(retained) + data[offset:]
