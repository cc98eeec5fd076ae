"""Decodes the text and the formatting of a Word 97 to 2003 file, as [MS-DOC] defines them."""

import re
import struct
from bisect import bisect_right
from collections.abc import Iterator
from enum import IntEnum
from itertools import pairwise
from typing import TypeAlias

from lxml import etree

from foveate.core.errors import InvalidMediaError
from foveate.media.converters.office.binary_records import decode_utf16, read_integer, read_streams
from foveate.media.converters.office.package import Element, W
from foveate.media.document_types import make_encrypted_error, make_missing_part_error

# The operand of each property modifier (sprm), by its code.
Properties: TypeAlias = dict[int, bytes]

_WORD_97_VERSION = 0xC0
_PAGE_SIZE = 512
_OPERAND_SIZES = (1, 1, 2, 4, 2, 2, 0, 3)
_NUMBER_FORMATS = {
    1: "upperRoman",
    2: "lowerRoman",
    3: "upperLetter",
    4: "lowerLetter",
    5: "ordinal",
    6: "cardinalText",
    7: "ordinalText",
    22: "decimalZero",
    23: "bullet",
    255: "none",
}


class FibEntry(IntEnum):
    """The index of a structure in the file information block."""

    STYLES = 1
    FOOTNOTE_REFERENCES = 2
    FOOTNOTES = 3
    COMMENT_REFERENCES = 4
    COMMENTS = 5
    HEADERS = 11
    CHARACTER_PAGES = 12
    PARAGRAPH_PAGES = 13
    FONTS = 15
    PIECES = 33
    COMMENT_AUTHORS = 36
    COMMENT_RANGE_TAGS = 37
    COMMENT_RANGE_STARTS = 42
    ENDNOTE_REFERENCES = 46
    ENDNOTES = 47
    DRAWINGS = 50
    REVISION_AUTHORS = 51
    TEXT_BOXES = 56
    HEADER_TEXT_BOXES = 58
    LISTS = 73
    LIST_INSTANCES = 74


class Sprm(IntEnum):
    """The code of a character, paragraph or table property."""

    DELETED = 0x0800
    INSERTED = 0x0801
    IS_FORM_DATA = 0x0806
    BOLD = 0x0835
    ITALIC = 0x0836
    STRIKE = 0x0837
    HIDDEN = 0x083C
    IN_TABLE = 0x2416
    ROW_END = 0x2417
    NESTED_CELL_END = 0x244B
    NESTED_ROW_END = 0x244C
    LIST_LEVEL = 0x260A
    OUTLINE_LEVEL = 0x2640
    HIGHLIGHT = 0x2A0C
    SCRIPT = 0x2A48
    DOUBLE_STRIKE = 0x2A53
    PARAGRAPH_STYLE = 0x4600
    LIST_ID = 0x460B
    INSERTION_AUTHOR = 0x4804
    DELETION_AUTHOR = 0x4863
    CHARACTER_STYLE = 0x4A30
    FONT = 0x4A4F
    EXTERNAL_PROPERTIES = 0x6646
    TABLE_DEPTH = 0x6649
    DATA_OFFSET = 0x6A03
    SYMBOL = 0x6A09
    ROW_LAYOUT = 0xD608


# A fast save records a one-byte property on a piece with a short code.
_SHORT_CODES = {
    0x18: Sprm.IN_TABLE,
    0x19: Sprm.ROW_END,
    0x41: Sprm.DELETED,
    0x42: Sprm.INSERTED,
    0x57: Sprm.STRIKE,
    0x5C: Sprm.HIDDEN,
    0x68: Sprm.SCRIPT,
}


class WordFile:
    """A binary Word file. A position is an index into the text of all its stories.

    Attributes:
        main_stream: The stream that contains the text and the floating images.
        data_stream: The stream that contains inline images and form field data.
        story_lengths: The lengths of the body, footnotes, headers, macros (unused), comments,
            endnotes, text boxes and header text boxes, which are stored in this order.
        fonts: The font names.

    Raises:
        InvalidMediaError: If the file is encrypted or older than Word 97.
    """

    def __init__(self, data: bytes) -> None:
        self.main_stream, self.data_stream, *tables = read_streams(
            data, "WordDocument", "Data", "0Table", "1Table"
        )
        version, flags = struct.unpack_from("<2xH6xH", self.main_stream)
        if flags & 0x100:
            raise make_encrypted_error()
        if version < _WORD_97_VERSION:
            message = "The document is in a format older than Word 97. Save it as .docx."
            raise InvalidMediaError(message, reason="unsupported_type")
        self._table_stream = tables[bool(flags & 0x200)]
        self.story_lengths = struct.unpack_from("<8I", self.main_stream, 0x4C)
        self.fonts, fonts, offset = list[str](), self.get_table(FibEntry.FONTS), 4
        while offset < len(fonts):
            self.fonts.append(decode_utf16(fonts[offset + 40 : offset + 1 + fonts[offset]]))
            offset += 1 + fonts[offset]
        self._styles = self._read_styles()
        self._pieces = self._read_pieces()
        self._character_runs = self._read_pages(FibEntry.CHARACTER_PAGES)
        self._paragraph_runs = self._read_pages(FibEntry.PARAGRAPH_PAGES)

    def get_table(self, table: FibEntry) -> bytes:
        """Return a structure of the table stream."""
        offset, size = struct.unpack_from("<II", self.main_stream, 0x9A + 8 * table)
        return self._table_stream[offset : offset + size]

    def read_positions(self, table: FibEntry, item_size: int = 0) -> tuple[list[int], list[bytes]]:
        """Return the positions of a PLC structure, and the item that starts at each."""
        return _split_positions(self.get_table(table), item_size)

    def iter_runs(self, start: int, end: int) -> Iterator[tuple[str, Properties, Properties]]:
        """Yield the text, character properties and paragraph properties of each run in a range."""
        for piece_start, piece_end, offset, width, changes in self._pieces:
            position = max(start, piece_start)
            while position < min(end, piece_end):
                run_offset = offset + (position - piece_start) * width
                characters, characters_end = _find_run(self._character_runs, run_offset)
                paragraph, paragraph_end = _find_run(self._paragraph_runs, run_offset)
                length = max((min(characters_end, paragraph_end) - run_offset) // width, 1)
                length = min(length, end - position, piece_end - position)
                if not (raw := self.main_stream[run_offset : run_offset + length * width]):
                    raise make_missing_part_error("complete text")
                text = raw.decode("cp1252" if width == 1 else "utf-16-le", "replace")
                paragraph = self._apply_style(Sprm.PARAGRAPH_STYLE, paragraph | changes)
                characters = self._apply_style(Sprm.CHARACTER_STYLE, characters | changes)
                yield text, characters, paragraph
                position += length

    def read_numbering(self) -> Element:
        """Return the list definitions as the root of a WordprocessingML numbering part."""
        root, lists = etree.Element(W + "numbering"), self.get_table(FibEntry.LISTS)
        count = read_integer(lists, 0, 2)
        # The levels follow the list headers, and are not included in the size of the structure.
        offset = read_integer(self.main_stream, 0x9A + 8 * FibEntry.LISTS) + 2 + 28 * count
        for header in (lists[2 + 28 * i : 30 + 28 * i] for i in range(count)):
            definition = _add_element(root, "abstractNum", abstractNumId=read_integer(header))
            for index in range(1 if header[26] & 1 else 9):
                offset = self._read_level(definition, index, self._table_stream, offset)
        data = self.get_table(FibEntry.LIST_INSTANCES)
        count = min(read_integer(data), len(data) // 16)
        offset = 4 + 16 * count
        for number in range(count):
            instance = _add_element(root, "num", numId=number + 1)
            _add_element(instance, "abstractNumId", val=read_integer(data, 4 + 16 * number))
            offset += 4
            for _ in range(read_integer(data, 16 + 16 * number, 1)):
                start, flags = read_integer(data, offset), read_integer(data, offset + 4)
                override = _add_element(instance, "lvlOverride", ilvl=flags & 15)
                offset += 8
                if flags & 0x20:
                    start = read_integer(data, offset)
                    offset = self._read_level(override, flags & 15, data, offset)
                if flags & 0x10:
                    _add_element(override, "startOverride", val=start)
        return root

    def _read_level(self, parent: Element, index: int, data: bytes, offset: int) -> int:
        start, kind, flags, character_size, paragraph_size = struct.unpack_from(
            "<iBB18xBB", data, offset
        )
        offset += 28 + paragraph_size + character_size
        font_index = read_integer(
            self._parse(data[offset - character_size : offset]).get(Sprm.FONT, b"")
        )
        end = offset + 2 + 2 * read_integer(data, offset, 2)
        # The characters 0 to 8 stand for the number of that level.
        characters = data[offset + 2 : end].decode("utf-16-le", "replace")
        template = "".join(f"%{ord(c) + 1}" if c < "\t" else c for c in characters)
        level = _add_element(parent, "lvl", ilvl=index)
        _add_element(level, "start", val=start)
        _add_element(level, "numFmt", val=_NUMBER_FORMATS.get(kind, "decimal"))
        _add_element(level, "lvlText", val=template)
        _add_element(level, "isLgl", val=flags >> 2 & 1)
        _add_element(
            _add_element(level, "rPr"), "rFonts", ascii="".join(self.fonts[font_index:][:1])
        )
        return int(end)

    def _apply_style(self, style_key: Sprm, properties: Properties) -> Properties:
        index, visited = read_integer(properties.get(style_key, b"\xff\xff")), set()
        while index in self._styles and index not in visited:
            visited.add(index)
            index, inherited = self._styles[index]
            properties = inherited | properties
        return properties

    def _read_styles(self) -> dict[int, tuple[int, Properties]]:
        """Return the index of the base style and the properties of each style."""
        data, styles = self.get_table(FibEntry.STYLES), {}
        offset, header_size = 2 + read_integer(data, 0, 2), read_integer(data, 4, 2)
        for index in range(read_integer(data, 2, 2)):
            style = data[offset + 2 : offset + 2 + read_integer(data, offset, 2)]
            offset += 2 + len(style) + len(style) % 2
            base_index, kind = divmod(read_integer(style, 2, 2), 16)
            cursor = header_size + 4 + 2 * read_integer(style, header_size, 2)
            properties: Properties = {}
            # A paragraph style has paragraph properties after a style index, then character ones.
            for prefix_size in {1: (2, 0), 2: (0,)}.get(kind, ()):
                size = read_integer(style, cursor, 2)
                properties |= self._parse(style[cursor + 2 + prefix_size : cursor + 2 + size])
                cursor += 2 + size + size % 2
            if 1 <= (builtin_id := read_integer(style, 0, 2) & 0xFFF) <= 9:
                properties[Sprm.OUTLINE_LEVEL] = bytes([builtin_id - 1])
            styles[index] = base_index, properties
        return styles

    def _read_pieces(self) -> list[tuple[int, int, int, int, Properties]]:
        """Return the range, stream offset, character width and properties of each text piece."""
        data, changes, pieces = self.get_table(FibEntry.PIECES), [], []
        while data[0] == 1:
            size = read_integer(data, 1, 2)
            changes.append(self._parse(data[3 : 3 + size]))
            data = data[3 + size :]
        positions, items = _split_positions(data[5:], 8)
        for (start, end), item in zip(pairwise(positions), items, strict=True):
            offset, modifier = struct.unpack("<2xIH", item)
            code = _SHORT_CODES.get(modifier >> 1 & 0x7F, 0)
            properties = changes[modifier >> 1] if modifier & 1 else {code: item[7:]}
            is_narrow = bool(offset & 0x40000000)
            pieces.append(
                (start, end, (offset & 0x3FFFFFFF) >> is_narrow, 2 - is_narrow, properties)
            )
        return pieces

    def _read_pages(self, table: FibEntry) -> tuple[list[int], list[Properties]]:
        """Return the end offset and the properties of each run of characters or paragraph."""
        ends, runs = list[int](), list[Properties]()
        for item in self.read_positions(table, 4)[1]:
            start = (read_integer(item) & 0x3FFFFF) * _PAGE_SIZE
            page = self.main_stream[start : start + _PAGE_SIZE]
            is_paragraph, count = table is FibEntry.PARAGRAPH_PAGES, page[-1]
            for index in range(count):
                ends.append(read_integer(page, 4 * index + 4))
                offset = 2 * page[4 * count + 4 + index * (13 if is_paragraph else 1)]
                if not offset:
                    runs.append({})
                elif not is_paragraph:
                    runs.append(self._parse(page[offset + 1 : offset + 1 + page[offset]]))
                else:
                    size = 2 * page[offset] - 1 if page[offset] else 2 * page[offset + 1]
                    data = page[offset + (1 if page[offset] else 2) :][:size]
                    properties: Properties = {Sprm.PARAGRAPH_STYLE: data[:2]}
                    properties |= self._parse(data[2:])
                    if operand := properties.get(Sprm.EXTERNAL_PROPERTIES):
                        offset = read_integer(operand) + 2
                        size = read_integer(self.data_stream, offset - 2, 2)
                        properties |= self._parse(self.data_stream[offset : offset + size])
                    runs.append(properties)
        return ends, runs

    @staticmethod
    def _parse(data: bytes) -> Properties:
        properties, offset = {}, 0
        while offset + 2 < len(data):
            code, offset = read_integer(data, offset, 2), offset + 2
            if code == Sprm.ROW_LAYOUT:
                size, offset = max(read_integer(data, offset, 2) - 1, 0), offset + 2
            elif not (size := _OPERAND_SIZES[code >> 13]):
                size, offset = data[offset], offset + 1
            properties[code] = data[offset : offset + size]
            offset += size
        return properties


def read_strings(data: bytes, count: int, offset: int = 0) -> list[str]:
    """Return up to `count` UTF-16 strings from `offset`, each of which follows its length."""
    strings: list[str] = []
    while offset < len(data) and len(strings) < count:
        start, offset = offset + 2, offset + 2 + 2 * read_integer(data, offset, 2)
        strings.append(decode_utf16(data[start:offset]))
    return strings


def _split_positions(data: bytes, item_size: int) -> tuple[list[int], list[bytes]]:
    count = (len(data) - 4) // (4 + item_size)
    items = [data[4 * count + 4 + index * item_size :][:item_size] for index in range(count)]
    return list(struct.unpack_from(f"<{count + 1}I", data)), items


def _find_run(runs: tuple[list[int], list[Properties]], offset: int) -> tuple[Properties, int]:
    ends, properties = runs
    index = bisect_right(ends, offset)
    return (properties[index], ends[index]) if index < len(ends) else ({}, 1 << 32)


def _add_element(parent: Element, name: str, **attributes: int | str) -> Element:
    # XML cannot contain control characters.
    values = {W + key: re.sub("[\0-\x1f\ufffe\uffff]", "", str(v)) for key, v in attributes.items()}
    return etree.SubElement(parent, W + name, values)
