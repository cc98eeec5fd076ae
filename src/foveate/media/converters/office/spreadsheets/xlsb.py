"""Reads Excel binary workbooks, whose records are specified in [MS-XLSB].

The available libraries omit number formats, so a percentage or a unit would be lost.
"""

from collections.abc import Iterator
from struct import iter_unpack, pack, unpack, unpack_from

from foveate.media.converters.office.package import Package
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
    Value,
    Workbook,
    format_header_footer,
    mark_runs,
)
from foveate.media.converters.office.spreadsheets.xlsb_formulas import (
    format_formula,
    format_sheet_prefix,
)
from foveate.media.converters.office.spreadsheets.xlsx_notes import NoteReader

_ROW, _BLANK, _PACKED_NUMBER, _ERROR, _BOOLEAN, _NUMBER, _STRING, _SHARED_STRING = range(8)
_FORMULA_RESULTS = {8: _STRING, 9: _NUMBER, 10: _BOOLEAN, 11: _ERROR}
_SHORT_CELLS = range(12, 19)  # Types 1 to 7 without the column, which is the next one.
_STRING_ITEM, _FONT, _FORMAT, _STYLE, _COLUMN, _RICH_STRING = 19, 43, 44, 47, 60, 62
_PROPERTIES, _SHEET, _MERGED_RANGE, _HEADER_FOOTER, _LINK = 153, 156, 176, 479, 494
_CELL_STYLES, _AUTHOR, _COMMENT, _COMMENT_TEXT = 617, 632, 635, 637
_NAME, _OWN_WORKBOOK_LINK, _SHEET_REFERENCES = 39, 357, 362
_WORKBOOK_LINKS = (355, _OWN_WORKBOOK_LINK, 358, 667)
_VALIDATION, _CONDITIONAL_RULE, _CONDITIONAL_STYLE, _SPARKLINE = 64, 463, 507, 1043
_UNLISTED_NAME_FLAGS = 0x2B  # The name is hidden, a function, a macro or built in.
_STRIKE_PROPERTY, _FORMAT_PROPERTIES = 29, (38, 41)


def read_xlsb(package: Package, part_name: str) -> Workbook:
    """Read the binary workbook at `part_name`."""
    return _BinaryReader(package, part_name).read_sheets()


class _BinaryReader:
    def __init__(self, package: Package, part_name: str) -> None:
        self._package, self._part_name, self._workbook = package, part_name, Workbook()
        self._fonts: list[Font] = []
        self._styles: dict[int, CellStyle] = {}
        self._strings: list[str] = []
        self._is_significant_by_conditional_style: dict[int, bool] = {}

    def read_sheets(self) -> Workbook:
        parts, is_1904 = [], False
        for record_type, record in _iterate_records(self._package.read_bytes(self._part_name)):
            if record_type == _PROPERTIES:
                is_1904 = bool(record[0] & 1)
            elif record_type == _SHEET:
                relationship_id, name = _read_strings(record, 8, 2)
                target = self._package.get_target(self._part_name, relationship_id)
                parts.append((Sheet(name, bool(record[0])), target))
        self._read_styles(is_1904)
        for record_type, record in self._iterate_related(self._part_name, "sharedStrings"):
            if record_type == _STRING_ITEM:
                self._strings.append(self._read_rich_string(record, 0))
        for sheet, part_name in parts:
            self._workbook.sheets.append(sheet)
            self._read_sheet(sheet, part_name)
            if part_name not in self._package:
                self._workbook.unconverted["missing sheet"] += 1
        notes = NoteReader(self._package, self._part_name, self._workbook, self._read_names())
        for sheet, part_name in parts:
            self._read_comments(sheet, part_name, notes.read_threads(sheet, part_name))
            notes.read_drawings(sheet, part_name)
        return self._workbook

    def _read_names(self) -> dict[str, str]:
        """Add the defined names to the workbook, and return the formula of each."""
        sheet_names = [sheet.name for sheet in self._workbook.sheets]
        link_types: dict[int, int] = {}
        prefixes: list[str | None] = []
        records = []
        for record_type, record in _iterate_records(self._package.read_bytes(self._part_name)):
            if record_type in _WORKBOOK_LINKS:
                link_types[len(link_types)] = record_type
            elif record_type == _SHEET_REFERENCES:
                for link, first, last in iter_unpack("<Iii", record[4:]):
                    sheets = sheet_names[first : last + 1] if first >= 0 else []
                    is_own = sheets and link_types.get(link) == _OWN_WORKBOOK_LINK
                    prefixes.append(format_sheet_prefix(sheets) if is_own else None)
            elif record_type == _NAME:
                records.append(record)
        names, formulas = [_read_strings(record, 9)[0] for record in records], {}
        for name, record in zip(names, records, strict=True):
            offset = _find_string_end(record, 9)
            tokens = record[offset + 4 :][: unpack_from("<I", record, offset)[0]]
            if formula := format_formula(tokens, prefixes, names):
                formulas[name] = formula
            if not record[0] & _UNLISTED_NAME_FLAGS and not name.startswith("_xl"):
                self._workbook.add_defined_name(name, formula)
        return formulas

    def _iterate_related(self, part_name: str, relationship: str) -> Iterator[tuple[int, bytes]]:
        for target in self._package.find_targets(part_name, relationship):
            yield from _iterate_records(self._package.read_bytes(target))

    def _read_styles(self, is_1904: bool) -> None:
        codes, is_cell_style = dict(BUILTIN_FORMATS), False
        for record_type, record in self._iterate_related(self._part_name, "styles"):
            is_cell_style |= record_type == _CELL_STYLES
            if record_type == _FORMAT:
                codes[unpack_from("<H", record)[0]] = _read_strings(record, 2)[0]
            elif record_type == _FONT:
                self._fonts.append(Font(bool(record[2] & 8), record[6]))
            elif record_type == _CONDITIONAL_STYLE:
                styles = self._is_significant_by_conditional_style
                styles[len(styles)] = _changes_cell_text(record)
            elif record_type == _STYLE and is_cell_style:
                format_id, font = unpack_from("<2xHH", record)
                self._styles[len(self._styles)] = CellStyle(
                    NumberFormat(codes.get(format_id, "General"), is_1904),
                    font < len(self._fonts) and self._fonts[font].is_struck,
                )

    def _read_sheet(self, sheet: Sheet, part_name: str) -> None:
        number = column = 0
        for record_type, record in _iterate_records(self._package.read_bytes(part_name)):
            if record_type in _SHORT_CELLS:
                record_type, record = record_type - 11, pack("<I", column) + record
            if record_type == _ROW:
                number, column = unpack_from("<I", record)[0] + 1, 0
                if record[11] & 0x10:
                    sheet.hidden_rows.add(number)
            elif record_type < _SHORT_CELLS.start or record_type == _RICH_STRING:
                column, style = unpack_from("<IH", record)
                column += 1
                value = self._read_value(_FORMULA_RESULTS.get(record_type, record_type), record)
                if value != "":
                    row = sheet.rows.get(number) or sheet.rows.setdefault(number, Row([], [], []))
                    row.columns.append(column)
                    row.values.append(value)
                    row.styles.append(self._styles.get(style, PLAIN_STYLE))
                    self._workbook.add_cell_count(sheet, 1)
            elif record_type == _COLUMN and record[16] & 1:
                first, last = unpack_from("<H2xH", record)
                sheet.hidden_columns.update(range(first + 1, last + 2))
            elif record_type == _MERGED_RANGE:
                sheet.merged_ranges.append(_read_range(record, 0))
            elif record_type == _LINK:
                link_id, location, tooltip = _read_strings(record, 16, 3)
                link = self._package.get_relationships(part_name).get(link_id)
                target = "#".join(filter(None, [link.target if link else "", location]))
                sheet.add_link(str(_read_range(record, 0)), target, tooltip)
            elif record_type == _HEADER_FOOTER:
                for index, code in enumerate(_read_strings(record, 2, 6)):
                    label = "Page footer" if index % 2 else "Page header"
                    sheet.add_note(label, format_header_footer(code))
            elif record_type == _VALIDATION:
                _read_input_message(sheet, record)
            elif record_type == _SPARKLINE:
                self._workbook.unconverted["sparkline"] += 1
            elif record_type == _CONDITIONAL_RULE:
                (style,) = unpack_from("<I", record, 8)
                if self._is_significant_by_conditional_style.get(style):
                    self._workbook.unconverted["conditional number format or strikethrough"] += 1

    def _read_value(self, record_type: int, record: bytes) -> Value:
        if record_type == _PACKED_NUMBER:
            (bits,) = unpack_from("<i", record, 8)
            number = bits >> 2 if bits & 2 else unpack("<d", pack("<4xi", bits & ~3))[0]
            return float(number) / (100 if bits & 1 else 1)
        if record_type == _NUMBER:
            return float(unpack_from("<d", record, 8)[0])
        if record_type == _SHARED_STRING:
            if (index := int.from_bytes(record[8:12], "little")) < len(self._strings):
                return self._strings[index]
            return self._workbook.add_missing_string()
        if record_type == _STRING:
            return _read_strings(record, 8)[0]
        if record_type == _RICH_STRING:
            return self._read_rich_string(record, 8)
        if record_type == _ERROR:
            return Rendered(ERROR_TEXTS.get(record[8], "#N/A"), None)
        return bool(record[8]) if record_type == _BOOLEAN else ""

    def _read_rich_string(self, record: bytes, offset: int) -> str:
        (text,) = _read_strings(record, offset + 1)
        if not record[offset] & 1:
            return text
        offset += 5 + 2 * unpack_from("<I", record, offset + 1)[0]
        (count,) = unpack_from("<I", record, offset)
        runs = [unpack_from("<HH", record, offset + 4 + 4 * index) for index in range(count)]
        return mark_runs(text, runs, self._fonts)

    def _read_comments(self, sheet: Sheet, part_name: str, threaded_addresses: set[str]) -> None:
        authors: dict[int, str] = {}
        address = author = ""
        for record_type, record in self._iterate_related(part_name, "comments"):
            if record_type == _AUTHOR:
                authors[len(authors)] = _read_strings(record, 0)[0]
            elif record_type == _COMMENT:
                author = authors.get(unpack_from("<I", record)[0], "")
                address = str(_read_range(record, 4))
            elif record_type == _COMMENT_TEXT and address not in threaded_addresses:
                sheet.add_comment(address, _read_strings(record, 1)[0], author)


def _read_input_message(sheet: Sheet, record: bytes) -> None:
    """Read a data validation, which has its ranges, two error texts, a title and a message."""
    end = 8 + 16 * unpack_from("<I", record, 4)[0]
    _, _, title, message = _read_strings(record, end, 4)
    if message:
        ranges = " ".join(str(_read_range(record, offset)) for offset in range(8, end, 16))
        sheet.add_note("Input message", f"{title} {message}", ranges)


def _changes_cell_text(style: bytes) -> bool:
    """Return whether a conditional style has a number format or strikethrough."""
    offset = 6
    while offset + 4 < len(style):
        property_type, size, value = unpack_from("<HHB", style, offset)
        if property_type in _FORMAT_PROPERTIES or (property_type == _STRIKE_PROPERTY and value):
            return True
        offset += max(size, 4)
    return False


def _iterate_records(data: bytes | None) -> Iterator[tuple[int, bytes]]:
    """Yield each record's type and content. The type and the size are base-128 integers."""
    offset = 0
    while data and offset < len(data):
        header = [0, 0]
        for index in (0, 1):
            for shift in (0, 7, 14, 21):
                header[index] |= (data[offset] & 0x7F) << shift
                offset += 1
                if data[offset - 1] < 0x80:
                    break
        yield header[0], data[offset : (offset := offset + header[1])]


def _read_strings(record: bytes, offset: int, count: int = 1) -> list[str]:
    """Read consecutive UTF-16 strings, each after its length. A length of -1 means no string."""
    strings = []
    for _ in range(count):
        end = _find_string_end(record, offset)
        strings.append(record[offset + 4 : end].decode("utf-16-le", "replace"))
        offset = end
    return strings


def _find_string_end(record: bytes, offset: int) -> int:
    return offset + 4 + 2 * max(0, int(unpack_from("<i", record, offset)[0]))


def _read_range(record: bytes, offset: int) -> CellRange:
    top, bottom, left, right = unpack_from("<4I", record, offset)
    return CellRange(top + 1, left + 1, bottom + 1, right + 1)
