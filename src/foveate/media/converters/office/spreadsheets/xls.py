"""Reads Excel 97-2003 workbooks with xlrd, and the records that xlrd skips."""

import contextlib
import io
import struct
from collections.abc import Iterator
from functools import partial
from typing import Any

import xlrd
from xlrd.biffh import XLRDError, unpack_unicode
from xlrd.formula import FMLA_TYPE_CELL, decompile_formula

from foveate.media.converters.office.spreadsheets.number_formats import (
    BUILTIN_FORMATS,
    NumberFormat,
)
from foveate.media.converters.office.spreadsheets.workbook import (
    ERROR_TEXTS,
    PLAIN_STYLE,
    CellRange,
    CellStyle,
    Font,
    Rendered,
    Row,
    Sheet,
    Workbook,
    format_address,
    format_header_footer,
    mark_runs,
)
from foveate.media.document_types import make_encrypted_error

# The record types and object types are those of the [MS-XLS] specification.
_FORMULA, _EOF, _HEADER, _FOOTER, _CONTINUE, _OBJECT = 0x06, 0x0A, 0x14, 0x15, 0x3C, 0x5D
_BOUND_SHEET, _DRAWING_GROUP, _DRAWING, _TEXT_OBJECT, _BOF = 0x85, 0xEB, 0xEC, 0x1B6, 0x809
_CHART, _IMAGE, _CHECK_BOX, _OPTION_BUTTON, _COMMENT = 5, 8, 11, 12, 25
_LIST_OBJECTS = (18, 20)
_CHECK_STATE, _OBJECT_FORMULA = 0x12, 0x09
_BLIP_STORE_ENTRY, _CLIENT_ANCHOR = 0xF007, 0xF010
_EMPTY_RESULT = b"\x03\0\0\0\0\0\xff\xff"


def read_xls(data: bytes) -> Workbook:
    """Read an xls file.

    Raises:
        InvalidMediaError: If the file is encrypted.
    """
    try:
        book = _open_book(data)
    except XLRDError as error:
        if "encrypted" in str(error) or "EncryptedPackage".encode("utf-16-le") in data:
            raise make_encrypted_error() from None
        raise
    workbook = Workbook()
    # xlrd's own codes for the built-in formats are those of the United States.
    codes = {key: item.format_str or "" for key, item in book.format_map.items()}
    codes |= {
        key: BUILTIN_FORMATS[key]
        for key in BUILTIN_FORMATS
        if key in (14, 22) or not codes.get(key)
    }
    formats = {key: NumberFormat(code, bool(book.datemode)) for key, code in codes.items()}
    styles = [
        CellStyle(
            formats.get(xf.format_key, PLAIN_STYLE.number_format),
            xf.font_index < len(book.font_list) and bool(book.font_list[xf.font_index].struck_out),
        )
        for xf in book.xf_list
    ]
    for index in range(book.nsheets):
        source = book.sheet_by_index(index)
        sheet = Sheet(source.name, bool(source.visibility))
        workbook.sheets.append(sheet)
        _read_cells(workbook, sheet, source, dict(enumerate(styles)))
        if book.biff_version >= 80:
            _read_sheet_records(workbook, sheet, book, book._sh_abs_posn[index])
            book.unload_sheet(index)
    if book.biff_version >= 80:
        _read_global_records(workbook, book)
    for name in book.name_obj_list:
        if not (name.builtin or name.hidden or name.macro):
            workbook.add_defined_name(name.name, (name.result and name.result.text) or None)
    return workbook


def _open_book(data: bytes) -> Any:
    open_book = partial(
        xlrd.open_workbook,
        file_contents=data,
        logfile=io.StringIO(),
        formatting_info=True,
        on_demand=True,
        ragged_rows=True,
        ignore_workbook_corruption=True,
    )
    try:
        return open_book()
    except LookupError:
        # xlrd rejects an unknown code page even from Excel 97 on, whose strings do not use it.
        if (book := open_book(encoding_override="latin-1")).biff_version < 80:
            raise
        return book


def _read_cells(
    workbook: Workbook, sheet: Sheet, source: Any, styles: dict[int, CellStyle]
) -> None:
    fonts = [Font(font.struck_out, font.escapement) for font in source.book.font_list]
    for index in range(source.nrows):
        row = Row([], [], [])
        cells = zip(source.row_types(index), source.row_values(index), strict=True)
        for column, (cell_type, value) in enumerate(cells):
            if value == "":
                continue
            if cell_type == xlrd.XL_CELL_BOOLEAN:
                value = bool(value)
            elif cell_type == xlrd.XL_CELL_ERROR:
                value = Rendered(ERROR_TEXTS.get(value, "#N/A"), None)
            elif cell_type != xlrd.XL_CELL_TEXT:
                value = float(value)
            elif runs := source.rich_text_runlist_map.get((index, column)):
                value = mark_runs(value, runs, fonts)
            row.columns.append(column + 1)
            row.values.append(value)
            row.styles.append(styles.get(source.cell_xf_index(index, column), PLAIN_STYLE))
        if row.columns:
            sheet.rows[index + 1] = row
            workbook.add_cell_count(sheet, len(row.columns))
    sheet.hidden_rows = {index + 1 for index, info in source.rowinfo_map.items() if info.hidden}
    sheet.hidden_columns = {index + 1 for index, info in source.colinfo_map.items() if info.hidden}
    for top, bottom, left, right in source.merged_cells:
        sheet.merged_ranges.append(CellRange(top + 1, left + 1, bottom, right))
    for link in source.hyperlink_list:
        url = link.url_or_path
        url = url.decode(errors="replace") if isinstance(url, bytes) else url
        target = "#".join(filter(None, [url, link.textmark]))
        sheet.add_link(format_address(link.frowx + 1, link.fcolx + 1), target, link.quicktip or "")
    for (index, column), note in sorted(source.cell_note_map.items()):
        sheet.add_comment(format_address(index + 1, column + 1), note.text, note.author)


def _iterate_records(stream: bytes, offset: int) -> Iterator[tuple[int, bytes]]:
    """Yield the type and content of each record of a substream, without its embedded charts."""
    depth = 0
    while offset + 4 <= len(stream):
        record_type, size = struct.unpack_from("<HH", stream, offset)
        offset += 4 + size
        depth += (record_type == _BOF) - (record_type == _EOF)
        if depth == 1:
            yield record_type, stream[offset - size : offset]
        elif depth == 0:
            return


def _read_sheet_records(workbook: Workbook, sheet: Sheet, book: Any, offset: int) -> None:
    address, label, text, remaining_characters = "", "", "", 0
    for record_type, record in _iterate_records(book.mem, offset):
        if record_type == _FORMULA:
            _read_formula(workbook, sheet, book, record)
        elif record_type in (_HEADER, _FOOTER) and len(record) > 2:
            kind = "Page header" if record_type == _HEADER else "Page footer"
            sheet.add_note(kind, format_header_footer(unpack_unicode(record, 0)))
        elif record_type == _DRAWING:
            for drawing_type, anchor in _iterate_drawing_records(record):
                if drawing_type == _CLIENT_ANCHOR and len(anchor) >= 8:
                    column, row = struct.unpack_from("<2xH2xH", anchor)
                    address = format_address(row + 1, column + 1)
        elif record_type == _OBJECT and len(record) >= 22:
            label, text = _read_object(workbook, record)
        elif record_type == _TEXT_OBJECT and label:
            if not (remaining_characters := struct.unpack_from("<H", record, 10)[0]):
                sheet.add_note(label, text, address)
        elif record_type == _CONTINUE and remaining_characters > 0:
            chunk = record[1:].decode("utf-16-le" if record[0] else "latin-1", "replace")
            text += chunk
            remaining_characters -= (len(record) - 1) // (2 if record[0] else 1)
            if remaining_characters <= 0:
                sheet.add_note(label, text, address)


def _read_formula(workbook: Workbook, sheet: Sheet, book: Any, record: bytes) -> None:
    row, column, result, size = struct.unpack_from("<HH2x8s6xH", record)
    is_empty = result == _EMPTY_RESULT
    if not is_empty and result != bytes(8):
        workbook.has_computed_results = True
    if workbook.has_computed_results:
        return
    formula = None
    # xlrd raises several kinds of error for tokens that it does not implement.
    with contextlib.suppress(Exception):
        formula = decompile_formula(book, record[22:], size, FMLA_TYPE_CELL, row, column)
    workbook.zero_results.append((sheet, row + 1, column + 1, f"={formula or '(formula)'}"))


def _read_object(workbook: Workbook, record: bytes) -> tuple[str, str]:
    """Return the label and the start of the text for an object, or count it as unconverted."""
    object_type, flags = struct.unpack_from("<H2xH", record, 4)
    fields, offset = {}, 0
    while offset + 4 <= len(record):
        field_type, size = struct.unpack_from("<HH", record, offset)
        fields[field_type] = record[offset + 4 : offset + 4 + size]
        offset += 4 + size
    if object_type in (_CHECK_BOX, _OPTION_BUTTON):
        label = "Check box" if object_type == _CHECK_BOX else "Option button"
        return label, "☑ " if fields.get(_CHECK_STATE, b"")[:1] == b"\x01" else "☐ "
    if object_type == _CHART:
        workbook.unconverted["chart"] += 1
    elif object_type == _IMAGE and _OBJECT_FORMULA in fields:
        workbook.unconverted["embedded object"] += 1
    elif object_type in _LIST_OBJECTS and not flags & 0x100:  # That flag marks a filter button.
        workbook.unconverted["list control"] += 1
    return "" if object_type == _COMMENT else "Text box", ""


def _read_global_records(workbook: Workbook, book: Any) -> None:
    chunks, last_type = [], 0
    for record_type, record in _iterate_records(book.mem, book.base):
        last_type = last_type if record_type == _CONTINUE else record_type
        if last_type == _DRAWING_GROUP:
            chunks.append(record)
        elif record_type == _BOUND_SHEET and record[5] in (1, 2):
            workbook.unconverted["chart" if record[5] == 2 else "macro sheet"] += 1
    for drawing_type, entry in _iterate_drawing_records(b"".join(chunks)):
        if drawing_type == _BLIP_STORE_ENTRY and len(entry) > 44:
            # The image follows the entry, a record header, one or two 16-byte ids and a tag.
            blip = entry[36 + entry[33] :]
            workbook.add_image(blip[25 + 16 * (blip[0] >> 4 & 1) :])


def _iterate_drawing_records(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the type and content of each Office Drawing record that is not a container."""
    offset = 0
    while offset + 8 <= len(data):
        version, record_type, size = struct.unpack_from("<HHI", data, offset)
        offset += 8
        if version & 0xF != 0xF:
            yield record_type, data[offset : offset + size]
            offset += size
