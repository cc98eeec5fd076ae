"""Makes text from users, tools and models safe to store, to frame in a prompt and to print."""

import hashlib
import re
from typing import Any

_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_FRAME_TAGS = re.compile(r"<(?=\s*/?\s*(?:attachment|tool_output|context|summary)\b)", re.I)
_URL = re.compile(r"""(\w://)(?:[^\s/"']*@)?([^\s/?#"']*)[^\s"']*""")
_PAYLOAD = re.compile(r"""[A-Za-z0-9+/_-]{100,}={0,2}|\bb(['"])(?=\S{0,200}\\x).*""")


def scrub_urls(text: str) -> str:
    """Reduce each URL to its scheme and host, since credentials, paths and queries are secret."""
    return _URL.sub(r"\1\2", text)


def scrub_error_text(text: str) -> str:
    """Remove URL paths, bytes literals and base64 from a third party's error message."""
    return _PAYLOAD.sub("[data]", scrub_urls(text))


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates, which UTF-8 cannot encode, with U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def replace_surrogates_in_json(value: Any) -> Any:
    """Apply `replace_surrogates` to every key and string in JSON-like data."""
    if isinstance(value, str):
        return replace_surrogates(value)
    if isinstance(value, dict):
        return {
            replace_surrogates_in_json(key): replace_surrogates_in_json(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [replace_surrogates_in_json(item) for item in value]
    return value


def make_printable(text: str) -> str:
    """Replace terminal control characters and direction overrides, except tabs and newlines."""
    return _CONTROL_CHARACTERS.sub("\ufffd", replace_surrogates(text).replace("\r\n", "\n"))


def escape_frame_tags(text: str) -> str:
    """Escape a label or a note, so that it can neither open nor close a prompt frame."""
    return _FRAME_TAGS.sub("&lt;", text)


def quote_attribute(value: str) -> str:
    """Format `value` as one short quoted line, for a label or a frame attribute."""
    return '"' + re.sub(r'["<>\[\]\s]', " ", make_printable(value[:200])) + '"'


def wrap_in_frame(tag: str, text: str, **attributes: str) -> str:
    """Enclose untrusted `text`, unchanged, in an XML-like prompt frame that it cannot close.

    If `text` contains the frame's end tag, the tag gets a suffix that `text` cannot contain.
    """
    if re.search(rf"<\s*/\s*{tag}\b", text, re.I):
        tag += "-" + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
    opening = "".join(f" {key}={quote_attribute(value)}" for key, value in attributes.items())
    return f"<{tag}{opening}>\n{text}\n</{tag}>"
