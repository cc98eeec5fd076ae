"""Reads a PowerPoint 97 to 2003 presentation, as [MS-PPT] defines it."""

import struct
from collections.abc import Iterator, Sequence
from enum import IntEnum

from foveate.media.converters.office import binary_records as records
from foveate.media.converters.office.binary_records import (
    Record,
    decode_utf16,
    iter_records,
    read_integer,
)
from foveate.media.converters.office.content_builder import ContentBuilder
from foveate.media.converters.office.markdown import (
    Style,
    format_comment,
    format_labelled,
    format_spans,
    join_blocks,
)
from foveate.media.converters.office.slide_layout import Box, Shape, arrange_shapes, format_slide
from foveate.media.converters.office.symbols import decode_symbols
from foveate.media.document_types import make_encrypted_error


class _Type(IntEnum):
    SLIDE_PROPERTIES = 1007
    SLIDE_ENTRY = 1011
    SLIDE_SHOW_PROPERTIES = 1017
    DRAWING = 1036
    OBJECT_REFERENCE = 3009
    PLACEHOLDER = 3011
    TEXT_REFERENCE = 3998
    TEXT_HEADER = 3999
    WIDE_TEXT = 4000
    TEXT_STYLES = 4001
    NARROW_TEXT = 4008
    LIST_STYLES = 4012
    FONT = 4023
    STRING = 4026
    HYPERLINK = 4055
    FOOTERS = 4057
    SLIDE_LIST = 4080
    ACTION = 4083
    EXTENSION = 5003
    COMMENT = 12000
    CHILD_ANCHOR = 0xF00F
    ANCHOR = 0xF010


_TEXT_TYPES = (_Type.TEXT_HEADER, _Type.WIDE_TEXT, _Type.NARROW_TEXT, _Type.TEXT_STYLES)
_ENCRYPTED_TOKEN = 0xF3D1C4DF
_SLIDES, _MASTERS, _NOTES = range(3)
_TITLE_TEXT_TYPES, _BULLETED_TEXT_TYPES = (0, 6), (1, 7, 8)
# The mask and the size of each optional field of a paragraph run and a character run, in order.
_BULLET, _TABS = 0xF, 0x100000
_PARAGRAPH_FIELDS = (
    *((_BULLET, 2), (0x80, 2), (0x10, 2), (0x40, 2), (0x20, 4), (0x800, 2), (0x1000, 2)),
    *((0x2000, 2), (0x4000, 2), (0x100, 2), (0x400, 2), (0x8000, 2), (_TABS, 2), (0x10000, 2)),
    *((0xE0000, 2), (0x200000, 2)),
)
_FONT, _SYMBOL_FONT, _BASELINE = 0x10000, 0x800000, 0x80000
_CHARACTER_FIELDS = (
    *((0xFFFF, 2), (_FONT, 2), (0x200000, 2), (0x400000, 2), (_SYMBOL_FONT, 2), (0x20000, 2)),
    *((0x40000, 4), (_BASELINE, 2)),
)


def read_binary_presentation(data: bytes, builder: ContentBuilder) -> list[str]:
    """Return the Markdown of each slide of a .ppt file.

    Raises:
        InvalidMediaError: If the file is encrypted.
    """
    return _PresentationReader(data, builder).format_slides()


class _PresentationReader:
    def __init__(self, data: bytes, builder: ContentBuilder) -> None:
        self._builder = builder
        stream, user, self._image_stream = records.read_streams(
            data, "PowerPoint Document", "Current User", "Pictures"
        )
        if read_integer(user, 12) == _ENCRYPTED_TOKEN:
            raise make_encrypted_error()
        edit_offset = read_integer(user, 16)
        self._objects = _read_objects(stream, edit_offset)
        self._document = document = self._objects[read_integer(stream, edit_offset + 24)]
        self._images = list(document.find_all(records.IMAGE_ENTRY))
        self._fonts = {f.instance: decode_utf16(f.data[:64]) for f in document.find_all(_Type.FONT)}
        self._urls = {
            read_integer(link.data, 8): _get_string(link, 1)
            for link in document.find_all(_Type.HYPERLINK)
        }

    def format_slides(self) -> list[str]:
        masters, notes = self._read_slide_list(_MASTERS), self._read_slide_list(_NOTES)
        pages, master_texts = [], dict[int, str]()
        for number, (slide, texts) in enumerate(self._read_slide_list(_SLIDES).values(), 1):
            blocks = self._format_drawing(slide, texts)
            properties = b"".join(r.data for r in slide.find_all(_Type.SLIDE_PROPERTIES))
            master_id, notes_id, flags = (read_integer(properties, i) for i in (12, 16, 20))
            if flags & 1 and master_id in masters:
                if master_id not in master_texts:
                    master_texts[master_id] = join_blocks(
                        self._format_drawing(masters[master_id][0], None)
                    )
                blocks.append(format_labelled("Slide layout", master_texts[master_id]))
            for footers in [*slide.find_all(_Type.FOOTERS)] or self._document.find_all(
                _Type.FOOTERS
            ):
                if footers.instance != 4 and read_integer(footers.data, 10, 2) & 0x20:
                    blocks.append(format_labelled("Footer", _get_string(footers, 2)))
            if notes_id in notes:
                blocks.append(
                    format_labelled(
                        "Speaker notes", join_blocks(self._format_drawing(*notes[notes_id]))
                    )
                )
            for extension in slide.find_all(_Type.EXTENSION):
                for comment in extension.find_all(_Type.COMMENT):
                    blocks.append(
                        format_comment(_get_string(comment, 1), _get_string(comment, 0), None)
                    )
            is_hidden = any(
                read_integer(r.data, 10, 2) & 4 for r in slide.find_all(_Type.SLIDE_SHOW_PROPERTIES)
            )
            pages.append(format_slide(number, is_hidden, blocks))
        for extension in self._document.find_all(_Type.EXTENSION):
            self._count_numbered_lists(extension)
        return pages

    def _read_slide_list(self, kind: int) -> dict[int, tuple[Record, list[list[Record]]]]:
        """Return each slide by id, with the records of each text that is stored in the outline."""
        slides, texts = {}, list[list[Record]]()
        for container in self._document.find_all(_Type.SLIDE_LIST):
            for record in iter_records(container.data) if container.instance == kind else ():
                if record.type == _Type.SLIDE_ENTRY:
                    texts = []
                    if (slide := self._objects.get(read_integer(record.data))) is None:
                        self._builder.add_unconverted("missing slide")
                        slide = Record(0, 0, False, memoryview(b""))  # It retains its number.
                    slides[read_integer(record.data, 12)] = slide, texts
                elif record.type == _Type.TEXT_HEADER:
                    texts.append([record])
                elif texts:
                    texts[-1].append(record)
        return slides

    def _format_drawing(self, slide: Record, texts: list[list[Record]] | None) -> list[str]:
        """Return the shapes of a slide. `texts` is None for a master, whose prompts are omitted."""
        groups = (g for d in slide.find_all(_Type.DRAWING) for g in d.find_all(records.SHAPE_GROUP))
        return [block for group in groups for block in self._format_group(group, texts)]

    def _format_group(self, group: Record, texts: list[list[Record]] | None) -> list[str]:
        shapes = []
        for child in iter_records(group.data):
            if child.type == records.SHAPE_GROUP:
                shapes.append(
                    Shape(join_blocks(self._format_group(child, texts)), _read_box(child))
                )
            elif texts is not None or not any(child.find_all(_Type.PLACEHOLDER)):
                shapes.append(self._read_shape(child, texts or []))
        return arrange_shapes(shapes)

    def _read_shape(self, shape: Record, texts: list[list[Record]]) -> Shape:
        text_records = list(shape.find_all(*_TEXT_TYPES))
        for reference in shape.find_all(_Type.TEXT_REFERENCE):
            text_records = next(iter(texts[read_integer(reference.data) :]), [])
        by_type = {record.type: record.data for record in text_records}
        text_type = read_integer(by_type.get(_Type.TEXT_HEADER, b"\x04"))
        properties = records.read_shape_properties(shape)
        text = self._format_text(by_type, text_type) or str(
            properties.get(records.WORD_ART_PROPERTY, "")
        )
        if text == "*":  # The character that stands for a slide number, date or footer field.
            return Shape("", None)
        if text and text_type in _TITLE_TEXT_TYPES:
            return Shape("### " + " ".join(text.split()), None, is_title=True)
        actions = [
            a for r in (shape, *text_records) if r.is_container for a in r.find_all(_Type.ACTION)
        ]
        urls = (self._urls.get(read_integer(action.data, 4)) for action in actions)
        blocks = [text, *(f"({url})" for url in dict.fromkeys(urls) if url and "://" in url)]
        for extension in shape.find_all(_Type.EXTENSION):
            self._count_numbered_lists(extension)
        if any(shape.find_all(_Type.OBJECT_REFERENCE)):
            blocks.append(self._builder.add_unconverted("embedded object"))
        elif isinstance(number := properties.get(records.IMAGE_INDEX_PROPERTY), int):
            description = str(properties.get(records.DESCRIPTION_PROPERTY, ""))
            for entry in self._images[number - 1 : number]:
                blocks.append(
                    self._builder.add_image(
                        records.read_image(entry, self._image_stream), description
                    )
                )
        elif (
            not by_type
            and not any(shape.find_all(_Type.PLACEHOLDER))
            and records.is_drawn_shape(shape)
        ):
            self._builder.add_unconverted("textless shape")
        # An empty text shape is retained, since it can be a cell of a table.
        box = _read_box(shape) if by_type or any(blocks) else None
        return Shape(join_blocks(blocks, " "), box, is_text=bool(by_type))

    def _count_numbered_lists(self, extension: Record) -> None:
        for styles in extension.find_all(_Type.LIST_STYLES):
            # The mask bits for a numbering scheme and its flag, in any entry of the record.
            if b"\x00\x00\x03" in (data := bytes(styles.data)) or b"\x00\x80\x03" in data:
                self._builder.add_unconverted("automatic list numbering")

    def _format_text(self, by_type: dict[int, memoryview], text_type: int) -> str:
        text = decode_utf16(by_type.get(_Type.WIDE_TEXT, b"")) or str(
            by_type.get(_Type.NARROW_TEXT, b""), "latin-1"
        )
        # Run lengths count UTF-16 code units.
        units = text.encode("utf-16-le")
        styles, length = by_type.get(_Type.TEXT_STYLES, memoryview(b"")), len(units) // 2
        paragraph_runs, offset = _read_runs(styles, 0, length, _PARAGRAPH_FIELDS)
        lines: list[tuple[int, list[tuple[str, Style]]]] = [(0, [])]
        for start, end, values in _read_runs(styles, offset, length, _CHARACTER_FIELDS)[0]:
            baseline = values.get(_BASELINE, 0)
            style = Style(script="" if not baseline else "^" if baseline < 0x8000 else "_")
            for index, part in enumerate(decode_utf16(units[2 * start : 2 * end]).split("\r")):
                if index:
                    lines.append((start, []))
                start += len(part.encode("utf-16-le")) // 2 + 1
                lines[-1][1].append(
                    (self._decode_symbols(part.replace("\x0b", "\n"), values), style)
                )
        output = []
        for start, spans in lines:
            values = next((values for _, end, values in paragraph_runs if start < end), {})
            has_bullet = values.get(_BULLET, text_type in _BULLETED_TEXT_TYPES) & 1
            if line := format_spans(spans).strip():
                output.append("  " * min(values.get(0, 0), 8) + "- " * has_bullet + line)
        return "\n".join(output)

    def _decode_symbols(self, text: str, values: dict[int, int]) -> str:
        font, symbol_font = (
            self._fonts.get(values.get(key, -1), "") for key in (_FONT, _SYMBOL_FONT)
        )
        return "".join(
            decode_symbols(
                c, symbol_font or font if c >= "\uf020" else font, self._builder.unconverted
            )
            for c in text
        )


def _read_objects(stream: bytes, edit_offset: int) -> dict[int, Record]:
    """Return the latest version of each persistent object, following the chain of edits."""
    objects: dict[int, Record] = {}
    while edit_offset:
        previous_offset, directory_offset = struct.unpack_from("<II", stream, edit_offset + 16)
        directory = next(iter_records(stream, directory_offset)).data
        values: Iterator[int] = (value for (value,) in struct.iter_unpack("<I", directory))
        for header in values:
            count, first_id = divmod(header, 1 << 20)
            for object_id, offset in zip(range(first_id, first_id + count), values, strict=False):
                if record := next(iter_records(stream, offset), None):
                    objects.setdefault(object_id, record)
        edit_offset = previous_offset if previous_offset < edit_offset else 0
    return objects


def _read_runs(
    data: memoryview, offset: int, length: int, fields: Sequence[tuple[int, int]]
) -> tuple[list[tuple[int, int, dict[int, int]]], int]:
    """Return the range and the values by mask of each run, and the offset after the last run.

    The value with key 0 is the indent level of a paragraph. Text beyond the runs gets an empty run.
    """
    runs, start = [], 0
    while start <= length:
        count, values = read_integer(data, offset) or length + 1, {}
        if fields is _PARAGRAPH_FIELDS:
            values[0] = read_integer(data, offset + 4, 2)
            offset += 2
        mask, offset = read_integer(data, offset + 4), offset + 8
        for field_mask, size in fields:
            if mask & field_mask:
                value = read_integer(data, offset, size)
                offset += size + (4 * value if field_mask == _TABS else 0)
                if field_mask != _BULLET or mask & 1:
                    values[field_mask] = value
        runs.append((start, start + count, values))
        start += count
    return runs, offset


def _read_box(shape: Record) -> Box | None:
    for anchor in shape.find_all(_Type.ANCHOR, _Type.CHILD_ANCHOR):
        if len(anchor.data) == 8:
            top, left, right, bottom = struct.unpack("<4h", anchor.data)
        elif len(anchor.data) >= 16:
            left, top, right, bottom = struct.unpack_from("<4i", anchor.data)
        else:
            continue
        return Box(left, top, right - left, bottom - top)
    return None


def _get_string(container: Record, instance: int) -> str:
    strings = container.find_all(_Type.STRING)
    return "".join(decode_utf16(s.data) for s in strings if s.instance == instance)
