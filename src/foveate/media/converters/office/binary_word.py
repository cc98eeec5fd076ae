"""Reads a Word 97 to 2003 document."""

import re
import struct
from itertools import pairwise

from foveate.media.converters.office import binary_records as records
from foveate.media.converters.office.binary_records import read_integer
from foveate.media.converters.office.binary_word_file import (
    FibEntry,
    Properties,
    Sprm,
    WordFile,
    read_strings,
)
from foveate.media.converters.office.content_builder import ContentBuilder
from foveate.media.converters.office.markdown import (
    Style,
    format_comment,
    format_labelled,
    join_blocks,
)
from foveate.media.converters.office.symbols import decode_symbols
from foveate.media.converters.office.text_flow import FlatTextFlow
from foveate.media.converters.office.word_fields import FieldFilter, format_form_value
from foveate.media.converters.office.word_styles import Numbering

_TOKEN = re.compile(r"[\0-\x1f]|[^\0-\x1f]+")
_CHARACTERS = {"\t": "\t", "\x0b": "\n", "\x0e": "\n", "\x1e": "-"}
_STORY_INDEXES = {
    FibEntry.FOOTNOTES: 1,
    FibEntry.HEADERS: 2,
    FibEntry.COMMENTS: 4,
    FibEntry.ENDNOTES: 5,
    FibEntry.TEXT_BOXES: 6,
    FibEntry.HEADER_TEXT_BOXES: 7,
}
_MARGIN_LABELS = (
    *("Page header (even pages)", "Page header", "Page footer (even pages)", "Page footer"),
    *("Page header (first page)", "Page footer (first page)"),
)
_TEXT_BOX_PROPERTY = 0x80
_UNSET_FORM_VALUE = 25
_MAX_STRING_COUNT = 0x7FFF


def read_binary_document(data: bytes, builder: ContentBuilder) -> list[str]:
    """Return the Markdown of a .doc file as one page."""
    return [_BinaryDocumentReader(WordFile(data), builder).format_document()]


class _BinaryDocumentReader:
    def __init__(self, file: WordFile, builder: ContentBuilder) -> None:
        self._file = file
        self._builder = builder
        try:
            self._numbering = Numbering(file.read_numbering())
        except (IndexError, struct.error):
            self._numbering = Numbering(None)
            builder.add_unconverted("corrupt table of list numbers")
        self._authors = read_strings(
            file.get_table(FibEntry.REVISION_AUTHORS), _MAX_STRING_COUNT, 6
        )
        # By position in the body.
        self._note_markers: dict[int, str] = {}
        self._anchor_starts: dict[int, list[str]] = {}
        self._comments: dict[int, tuple[str, str, str]] = {}

    def format_document(self) -> str:
        notes = []
        for references, table, prefix in (
            (FibEntry.FOOTNOTE_REFERENCES, FibEntry.FOOTNOTES, ""),
            (FibEntry.ENDNOTE_REFERENCES, FibEntry.ENDNOTES, "endnote-"),
        ):
            positions = self._file.read_positions(references, 2)[0][:-1]
            for number, (position, text) in enumerate(
                zip(positions, self._format_stories(table), strict=False), 1
            ):
                self._note_markers[position] = f"[^{prefix}{number}]"
                notes.append(f"[^{prefix}{number}]: {text}")
        self._read_comments()
        body = self._format_story(0, self._file.story_lengths[0])
        boxes = self._format_stories(FibEntry.TEXT_BOXES, 22) + self._format_stories(
            FibEntry.HEADER_TEXT_BOXES, 22
        )
        # The first six stories are the separators of notes.
        margins = dict.fromkeys(
            format_labelled(_MARGIN_LABELS[index % 6], text)
            for index, text in enumerate(self._format_stories(FibEntry.HEADERS)[6:])
        )
        return join_blocks(
            [
                *(text for text in margins if text.startswith("[Page header")),
                body,
                *(format_labelled("Text box", text) for text in boxes),
                *self._format_drawings(),
                *notes,
                *(text for text in margins if text.startswith("[Page footer")),
            ]
        )

    def _read_comments(self) -> None:
        file = self._file
        authors = read_strings(file.get_table(FibEntry.COMMENT_AUTHORS), _MAX_STRING_COUNT)
        tags = file.get_table(FibEntry.COMMENT_RANGE_TAGS)
        for index, position in enumerate(
            file.read_positions(FibEntry.COMMENT_RANGE_STARTS, 4)[0][:-1]
        ):
            self._anchor_starts.setdefault(position, []).append(
                str(read_integer(tags, 10 + 12 * index))
            )
        references = file.read_positions(FibEntry.COMMENT_REFERENCES, 30)
        for position, item, text in zip(
            *references, self._format_stories(FibEntry.COMMENTS), strict=False
        ):
            author = "".join(authors[read_integer(item, 20, 2) :][:1])
            self._comments[position] = text, author, str(read_integer(item, 26))

    def _format_stories(self, table: FibEntry, item_size: int = 0) -> list[str]:
        lengths, index = self._file.story_lengths, _STORY_INDEXES[table]
        base = sum(lengths[:index])
        return [
            self._format_story(base + start, base + min(end, lengths[index]))
            for start, end in pairwise(self._file.read_positions(table, item_size)[0])
        ]

    def _format_story(self, start: int, end: int) -> str:
        flow = FlatTextFlow()
        fields = FieldFilter(flow, self._builder)
        positions = {*self._note_markers, *self._anchor_starts, *self._comments}
        for left, right in pairwise(
            sorted({start, end, *(p for p in positions if start < p < end)})
        ):
            if left in self._note_markers:
                fields.add_text(self._note_markers[left], Style())
            for name in self._anchor_starts.get(left, ()):
                flow.start_anchor(name)
            if left in self._comments:
                text, author, name = self._comments[left]
                flow.add_anchored_block(
                    format_comment(text, author, None, anchor=flow.end_anchor(name))
                )
            for text, characters, paragraph in self._file.iter_runs(left, right):
                for token in _TOKEN.findall(text):
                    if token in ("\r", "\x07", "\x0c"):
                        self._end_paragraph(flow, token, paragraph, characters)
                    else:
                        self._add_token(fields, token, characters, paragraph)
        return flow.finish_story() if start < end else ""

    def _add_token(
        self, fields: FieldFilter, token: str, characters: Properties, paragraph: Properties
    ) -> None:
        values = paragraph | characters
        style = self._get_style(values, characters)
        if token == "\x13":
            fields.begin_field()
        elif token == "\x14":
            fields.begin_result()
        elif token == "\x15":
            if fields.end_field(style) in ("EMBED", "CONTROL"):
                fields.add_text(self._builder.add_unconverted("embedded object"), Style())
        elif token == "\x01" and Sprm.DATA_OFFSET in values:
            stream, offset = self._file.data_stream, read_integer(values[Sprm.DATA_OFFSET])
            data = stream[
                offset + read_integer(stream, offset + 4, 2) : offset + read_integer(stream, offset)
            ]
            if not _is_set(values, Sprm.IS_FORM_DATA):
                fields.add_text(self._format_inline_image(data), Style(style.labels))
            elif data.startswith(b"\xff\xff\xff\xff"):
                fields.set_form_value(_read_form_value(data))
        elif token < " ":
            fields.add_text(_CHARACTERS.get(token, ""), style)
        else:
            symbol = values.get(Sprm.SYMBOL)
            font = "".join(
                self._file.fonts[read_integer(symbol or values.get(Sprm.FONT, b""), 0, 2) :][:1]
            )
            text = records.decode_utf16(symbol[2:]) * len(token) if symbol else token
            fields.add_text(decode_symbols(text, font, self._builder.unconverted), style)

    def _format_inline_image(self, data: bytes) -> str:
        """Add the image whose shape record and image entry are in `data`."""
        description = ""
        for record in records.iter_records(data):
            if record.type == records.IMAGE_ENTRY:
                return self._builder.add_image(records.read_image(record, b""), description)
            if record.type == records.SHAPE:
                properties = records.read_shape_properties(record)
                description = str(properties.get(records.DESCRIPTION_PROPERTY, ""))
        return self._builder.add_image(None, description)

    def _get_style(self, values: Properties, characters: Properties) -> Style:
        style = Style(
            ("hidden",) * _is_set(values, Sprm.HIDDEN),
            strike="~~" * (_is_set(values, Sprm.STRIKE) or _is_set(values, Sprm.DOUBLE_STRIKE)),
            highlight="==" * any(values.get(Sprm.HIGHLIGHT, b"")),
            emphasis="**" * _is_set(characters, Sprm.BOLD) + "*" * _is_set(characters, Sprm.ITALIC),
            script={b"\x01": "^", b"\x02": "_"}.get(values.get(Sprm.SCRIPT, b""), ""),
        )
        for flag, author, action in (
            (Sprm.INSERTED, Sprm.INSERTION_AUTHOR, "inserted"),
            (Sprm.DELETED, Sprm.DELETION_AUTHOR, "deleted"),
        ):
            if _is_set(values, flag):
                index = read_integer(values.get(author, values.get(Sprm.INSERTION_AUTHOR, b"")))
                style = style.add_revision(action, "".join(self._authors[index:][:1]))
        return style

    def _end_paragraph(
        self, flow: FlatTextFlow, mark: str, values: Properties, characters: Properties
    ) -> None:
        if _is_set(values, Sprm.ROW_END) or _is_set(values, Sprm.NESTED_ROW_END):
            flow.end_row(_read_row_layout(values.get(Sprm.ROW_LAYOUT, b"\0")))
            return
        marker = ""
        list_id = read_integer(values.get(Sprm.LIST_ID, b""))
        if list_id and mark != "\x0c" and not _is_set(characters, Sprm.DELETED):
            level = read_integer(values.get(Sprm.LIST_LEVEL, b""))
            marker, level = self._numbering.advance_list(str(list_id), level, "")
            marker = marker and "  " * level + marker
        depth = read_integer(values.get(Sprm.TABLE_DEPTH, values.get(Sprm.IN_TABLE, b"")))
        heading_level = (read_integer(values.get(Sprm.OUTLINE_LEVEL, b"\x09")) + 1) % 10
        flow.end_paragraph_at(depth, heading_level, marker)
        if mark == "\x07" or _is_set(values, Sprm.NESTED_CELL_END):
            flow.end_cell()

    def _format_drawings(self) -> list[str]:
        """Return the floating images and WordArt, and count the other floating shapes."""
        data, offset, blocks = self._file.get_table(FibEntry.DRAWINGS), 0, []
        images: list[records.Record] = []
        while container := next(records.iter_records(data, offset), None):
            offset += 9 + len(container.data)  # One byte precedes each later container.
            images += container.find_all(records.IMAGE_ENTRY)
            for shape in container.find_all(records.SHAPE):
                properties = records.read_shape_properties(shape)
                if text := properties.get(records.WORD_ART_PROPERTY):
                    blocks.append(format_labelled("WordArt", str(text)))
                elif isinstance(number := properties.get(records.IMAGE_INDEX_PROPERTY), int):
                    for entry in images[number - 1 : number]:
                        blocks.append(
                            self._builder.add_image(
                                records.read_image(entry, self._file.main_stream)
                            )
                        )
                elif _TEXT_BOX_PROPERTY not in properties and records.is_drawn_shape(shape):
                    self._builder.add_unconverted("textless shape")
        return blocks


def _is_set(properties: Properties, code: Sprm) -> bool:
    # 0x81 inverts the value of the style, which is nearly always off.
    return bool(read_integer(properties.get(code, b"")) & 1)


def _read_row_layout(data: bytes) -> list[tuple[int, str]]:
    count = data[0]
    edges = struct.unpack_from(f"<{count}h", data, 3) if count else ()
    merge_flags = (read_integer(data, 3 + 2 * count + 20 * index, 2) for index in range(count))
    return [
        (edge, "above" * (flags >> 5 & 3 == 1))
        for edge, flags in zip(edges, merge_flags, strict=True)
    ]


def _read_form_value(data: bytes) -> str:
    flags = read_integer(data, 4, 2)
    kind, value = flags & 3, flags >> 2 & 31
    if not kind:
        return ""
    offset = 14 + 2 * read_integer(data, 10, 2)  # After the name.
    value = read_integer(data, offset, 2) if value == _UNSET_FORM_VALUE else value
    offset += 2
    for _ in range(5):  # The format, the help and status texts, and the entry and exit macros.
        offset += 4 + 2 * read_integer(data, offset, 2)
    return format_form_value(
        kind == 1, value, read_strings(data, read_integer(data, offset + 2, 2), offset + 6)
    )
