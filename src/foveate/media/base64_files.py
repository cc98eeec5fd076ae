"""Finds the files that are embedded in text. A model cannot read them, and they have metadata."""

import html
import re
import string
from collections.abc import Callable, Iterator
from urllib.parse import unquote_to_bytes

from foveate.core.attachments import Attachment
from foveate.core.errors import InvalidMediaError

# The encoded signatures of JPEG, PNG, GIF, RIFF, TIFF, ISO media (HEIF, AVIF and MP4), JPEG XL,
# JPEG 2000, Photoshop, PDF, ZIP, OLE, MP3, Ogg, FLAC and Matroska.
_SIGNATURES = (
    r"/9j/|\\/9j\\/|%2[Ff]9j%2[Ff]|_9j_|iVBORw0KGg|R0lGOD|UklGR|SUkqA|TU0AK|AAAA.[GWm2]Z0eX"
    r"|AAAADEpYTC|AAAADGpQ|OEJQUw|JVBERi0|UEsDB|0M8R4K|SUQz[AB]|T2dnUw|ZkxhQw|GkXfo"
)
_FILE_START = re.compile(
    r"(?P<url>(?i:data:)[\w.+\\/-]{0,100}(?:; ?[\w=.+-]{1,100}){0,4}; ?(?i:base64),\s{0,80})"
    r"|(?P<percent_encoded>(?i:data:image/(?!svg))[\w.+-]{1,40},(?=%)[^\s\"'<>]++)"
    rf"|(?=[/\\%_iRUSTAOJ0ZG])(?:(?<![A-Za-z0-9+/])|(?<=\\n)|(?<=%2C))(?={_SIGNATURES})"
)
_ESCAPED_CHARACTER = (
    r"\\/|\\u00(?:2[bBfF]|3[dD])|%(?:2[bBfF]|3[dD])|&#(?:4[37]|61|x2[bBfF]|x3[dD]);"
)
_SEGMENT = re.compile(rf"(?:[A-Za-z0-9+/_-]++|{_ESCAPED_CHARACTER})++={{0,2}}")
# A line break that is literal, escaped, or between the strings of a JSON array.
_LINE_BREAK = re.compile(
    r"(?:\r?\n|(?:\\r)?\\n(?:\",\s*+\")?|(?:&#(?:13|x[dD]);)?(?:&#(?:10|x[aA]);|\n)|(?:%0D)?%0A)"
    r"[ \t]*+"
)
_WINDOW_CHARS = 8000
_MAX_PREFIX_CHARS = 1000
_MAX_WRAPPED_LINE_CHARS = 1000
_MIN_SECOND_LINE_CHARS = 32
# A shorter payload is a sample in documentation or source code, and is too short for metadata.
_MIN_PAYLOAD_CHARS = 64
# Maps the characters of base64 and of its escapes to 1, and all other characters to 0.
_PAYLOAD_MASK = bytes(
    chr(code) in f"{string.ascii_letters}{string.digits}+/_-=\\%&#;" for code in range(256)
)


def replace_embedded_files(text: str, make_marker: Callable[[bytes], str]) -> str:
    """Replace each `data:` URL, and bare base64 that starts with the signature of a file format.

    Args:
        text: Any text, such as HTML, JSON or an email message.
        make_marker: Returns the replacement for a file's content. The content is empty if its
            encoding is invalid.
    """
    chunks, position = [], 0
    for start, end, data in find_embedded_files(text):
        chunks += [text[position:start], make_marker(data)]
        position = end
    return "".join(chunks) + text[position:]


def find_embedded_files(text: str) -> Iterator[tuple[int, int, bytes]]:
    """Yield the start offset, end offset and content of each file."""
    position = 0
    while start := _search_file_start(text, position):
        if start["percent_encoded"]:
            position = start.end()
            yield start.start(), position, unquote_to_bytes(start[0].partition(",")[2])
            continue
        payload, end = _read_payload(text, start.end())
        position = max(end, start.start() + 1)
        if len(payload) >= _MIN_PAYLOAD_CHARS:
            yield start.start(), end, _decode_base64(payload)


def parse_encoded_file(text: str) -> str | None:
    """Return `text` without line breaks and escapes if it is one base64 file, or else None."""
    start = _FILE_START.match(text)
    if not start or start["percent_encoded"]:
        return None
    payload, end = _read_payload(text, start.end())
    is_file = end == len(text) and (start["url"] or len(payload) >= _MIN_PAYLOAD_CHARS)
    return start[0] + payload if is_file else None


def _search_file_start(text: str, position: int) -> re.Match[str] | None:
    """Search in windows, because one search holds the GIL and would stall the event loop."""
    for start in range(position, len(text), _WINDOW_CHARS):
        end = start + _WINDOW_CHARS + _MAX_PREFIX_CHARS
        match = _may_contain_file(text[start:end]) and _FILE_START.search(text, start, end)
        if match and match.start() < start + _WINDOW_CHARS:
            return _FILE_START.match(text, match.start())
    return None


def _may_contain_file(window: str) -> bool:
    """Rule out ordinary text, which is much faster than a search for `_FILE_START`.

    The first or the second line of every base64 payload has `_MIN_SECOND_LINE_CHARS` or more.
    """
    mask = window.encode("ascii", "replace").translate(_PAYLOAD_MASK)
    return b"\1" * _MIN_SECOND_LINE_CHARS in mask or ("%" in window and ",%" in window)


def _read_payload(text: str, start: int) -> tuple[str, int]:
    """Return the base64 at `start`, without line breaks and escapes, and its end offset."""
    lines: list[str] = []
    position = end = start
    while segment := _SEGMENT.match(text, position):
        line = re.sub(_ESCAPED_CHARACTER, _decode_character, segment[0])
        if len(lines) == 1 and len(line) < _MIN_SECOND_LINE_CHARS and not line.endswith("="):
            break  # The payload is not wrapped, and this is the first word of the next line.
        end = segment.end()
        # Wrapped lines have one length, except that the first and the last may be shorter.
        is_last = line.endswith("=") or (len(lines) > 1 and len(line) < len(lines[-1]))
        lines.append(line)
        line_break = _LINE_BREAK.match(text, end)
        if is_last or not line_break or len(line) > _MAX_WRAPPED_LINE_CHARS:
            break
        position = line_break.end()
    return "".join(lines), end


def _decode_character(match: re.Match[str]) -> str:
    escape = match[0]
    if escape[0] == "&":
        return html.unescape(escape)
    return "/" if escape == "\\/" else chr(int(escape[-2:], 16))


def _decode_base64(payload: str) -> bytes:
    try:
        return Attachment.from_base64(payload).data
    except InvalidMediaError:
        return b""
