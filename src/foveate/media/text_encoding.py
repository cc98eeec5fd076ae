"""Decodes text files."""

import codecs
from typing import NamedTuple

from foveate.core.attachments import is_text_encoding

_MAX_DETECTION_BYTES = 4 * 2**20
_BYTE_ORDER_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


class DecodedText(NamedTuple):
    text: str
    encoding: str
    is_guessed: bool


def detect_encoding(data: bytes) -> str | None:
    """Return the name of the character encoding of `data`, or None if it is not text."""
    import chardet

    era = chardet.EncodingEra.MODERN_WEB
    detection = chardet.detect(
        data, encoding_era=era, max_bytes=_MAX_DETECTION_BYTES, compat_names=False
    )
    return "utf-8" if detection["encoding"] == "ascii" else detection["encoding"]


def decode_text(data: bytes, declared_encoding: str | None = None) -> DecodedText:
    """Decode `data`, with U+FFFD for each invalid sequence. An unknown encoding is detected."""
    if declared_encoding and is_text_encoding(declared_encoding):
        encoding, is_guessed = declared_encoding, False
    else:
        encoding = detect_encoding(data) or "utf-8"
        is_guessed = not encoding.startswith("utf-8") and not data.startswith(_BYTE_ORDER_MARKS)
    return DecodedText(
        data.decode(encoding, "replace").removeprefix("\ufeff"), encoding, is_guessed
    )
