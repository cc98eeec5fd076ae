"""Parses Rich Text Format into groups, and decodes their text."""

import codecs
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

_TOKEN = re.compile(
    rb"\\([a-zA-Z]+)(-?\d{1,10})? ?|\\'([0-9a-fA-F]{2})|\\(.)|([{}])|([^\\{}\r\n]+)", re.DOTALL
)
_SYMBOLS = {b"~": "\xa0", b"_": "-", b"-": ""}
_CHARSET_ENCODINGS = {
    0: "cp1252",
    2: "latin-1",
    77: "mac-roman",
    128: "cp932",
    129: "cp949",
    134: "gbk",
    136: "cp950",
    161: "cp1253",
    162: "cp1254",
    163: "cp1258",
    177: "cp1255",
    178: "cp1256",
    186: "cp1257",
    204: "cp1251",
    222: "cp874",
    238: "cp1250",
    254: "cp437",
    255: "cp850",
}


class Control(NamedTuple):
    """A control word. `value` is 1 if the word has no parameter, and `data` is for \\bin."""

    name: str
    value: int = 1
    data: bytes = b""


@dataclass(slots=True)
class Group:
    """The content of a pair of braces. Bytes are in the font's encoding, and strings are decoded.

    Attributes:
        name: The control word that starts the group, or "".
        is_optional: Whether the group starts with \\*, so that a reader may ignore it.
    """

    name: str = ""
    is_optional: bool = False
    items: list["Group | Control | bytearray | str"] = field(default_factory=list)

    def iter_groups(self, name: str | None = None) -> Iterator["Group"]:
        """Yield the descendants that are called `name`, or all of them."""
        # Nested generators would pass each group through all of its ancestors.
        pending = self.items[::-1]
        while pending:
            if isinstance(item := pending.pop(), Group):
                if name in (None, item.name):
                    yield item
                pending += reversed(item.items)

    def get_values(self) -> dict[str, int]:
        """Return the value of each control word that is directly in the group."""
        return {item.name: item.value for item in self.items if isinstance(item, Control)}

    def get_text(self, encoding: str) -> str:
        """Return the text that is directly in the group."""
        items = (i for i in self.items if isinstance(i, str | bytearray))
        return "".join(i if isinstance(i, str) else i.decode(encoding, "replace") for i in items)


def parse_rtf(data: bytes) -> Group:
    """Return the outermost group of `data`."""
    stack, fallback_lengths = [root := Group()], [1]
    position = skip_count = 0
    while match := _TOKEN.search(data, position):
        position, group = match.end(), stack[-1]
        word, parameter, hex_digits, symbol, brace, text = match.groups()
        if brace == b"{":
            stack.append(child := Group())
            group.items.append(child)
            fallback_lengths.append(fallback_lengths[-1])
        elif brace and len(stack) > 1:
            del stack[-1], fallback_lengths[-1]
        elif word == b"u":
            _append_code_unit(group, int(parameter or 0) & 0xFFFF)
        elif word == b"uc":
            fallback_lengths[-1] = max(int(parameter or 0), 0)
        elif word == b"bin":
            start, position = position, position + max(int(parameter or 0), 0)
            group.items.append(Control("bin", data=data[start:position]))
        elif word or symbol in (b"\r", b"\n"):
            control = Control(word.decode() if word else "par", int(parameter or 1))
            group.name = group.name if group.items else control.name
            group.items.append(control)
        elif symbol == b"*":
            group.is_optional |= not group.items
        elif symbol in _SYMBOLS:
            group.items.append("" if skip_count else _SYMBOLS[symbol])
        elif not brace:
            # Each \u is followed by a fallback for readers that do not support Unicode.
            raw = bytes.fromhex(hex_digits.decode()) if hex_digits else symbol or text
            if raw[skip_count:] and group.items and isinstance(group.items[-1], bytearray):
                group.items[-1] += raw[skip_count:]
            elif raw[skip_count:]:
                group.items.append(bytearray(raw[skip_count:]))
            skip_count = max(skip_count - len(raw), 0)
            continue
        skip_count = fallback_lengths[-1] if word == b"u" else 0
    return next(root.iter_groups(), root)


def get_encoding(values: dict[str, int], default: str) -> str:
    """Return the encoding that the control words of the document or of a font select."""
    if code_page := values.get("ansicpg") or values.get("cpg"):
        with suppress(LookupError):
            return codecs.lookup(f"cp{code_page}").name
    return (
        "mac-roman"
        if "mac" in values
        else _CHARSET_ENCODINGS.get(values.get("fcharset", 1), default)
    )


def _append_code_unit(group: Group, code: int) -> None:
    """Append a UTF-16 code unit. A high surrogate is a `Control` until the low one follows."""
    previous = group.items[-1] if group.items else None
    if 0xD800 <= code < 0xDC00:
        group.items.append(Control("surrogate", code))
    elif not 0xDC00 <= code < 0xE000:
        group.items.append(chr(code))
    elif isinstance(previous, Control) and previous.name == "surrogate":
        group.items[-1] = chr(0x10000 + ((previous.value & 0x3FF) << 10) + (code & 0x3FF))
