"""Reads the colour encoding that an image declares, as code points of ITU-T H.273 (CICP)."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

PQ, HLG = 16, 18
_UNSPECIFIED = 2


class ColourEncoding(NamedTuple):
    """The H.273 codes of an image's colour primaries and transfer function."""

    primaries: int = _UNSPECIFIED
    transfer: int = _UNSPECIFIED

    @property
    def is_hdr(self) -> bool:
        return self.transfer in (PQ, HLG)

    def describe_tone_mapping(self) -> str:
        """Return the change message for tone-mapping an image of this HDR encoding."""
        return f"It was tone-mapped from HDR ({'PQ' if self.transfer == PQ else 'HLG'}) to sRGB."


def read_icc_encoding(profile: bytes | None) -> ColourEncoding:
    """Return the encoding in the `cicp` tag of an ICC `profile`, which HDR profiles have."""
    _, _, value = (profile or b"").partition(b"cicp\0\0\0\0")
    return ColourEncoding(*value[:2])


def read_avif_encoding(data: bytes) -> ColourEncoding:
    """Return the encoding of the primary image of an AVIF file, which Pillow does not expose.

    Other items have their own: the gain map of an SDR image declares PQ.
    """
    meta = dict(iter_boxes(dict(iter_boxes(memoryview(data))).get(b"meta", memoryview(b""))[4:]))
    if b"pitm" not in meta:
        return ColourEncoding()
    boxes = dict(iter_boxes(meta[b"iprp"]))
    properties, associations = list(iter_boxes(boxes[b"ipco"])), boxes[b"ipma"]
    id_size, index_size = 4 if associations[0] else 2, 1 + (associations[3] & 1)
    offset = 8
    while offset < len(associations):
        item_id = int.from_bytes(associations[offset : offset + id_size])
        start = offset + id_size + 1
        offset = start + associations[start - 1] * index_size
        if item_id != int.from_bytes(meta[b"pitm"][4:]):
            continue
        for entry in range(start, offset, index_size):
            # The top bit marks an essential property, and the index counts from 1.
            index = int.from_bytes(associations[entry : entry + index_size])
            name, body = properties[index % 2 ** (8 * index_size - 1) - 1]
            if name == b"colr" and body[:4] == b"nclx":
                return ColourEncoding(*struct.unpack_from(">HH", body, 4))
    return ColourEncoding()


def iter_boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """Yield the type and body of each ISO base media box in `data`."""
    while len(data) >= 8:
        size, name = struct.unpack_from(">I4s", data)
        start, end = (16, int.from_bytes(data[8:16])) if size == 1 else (8, size or len(data))
        yield name, data[start:end]
        data = data[max(start, end) :]
