"""Reads the cells of an Office Open XML workbook."""

import re
from bisect import bisect_left, bisect_right
from contextlib import suppress
from datetime import datetime
from functools import partial
from xml.etree.ElementTree import Element

from foveate.media.converters.office.package import R, find_attribute, parse_integer
from foveate.media.converters.office.spreadsheets import workbook as model
from foveate.media.converters.office.spreadsheets.number_formats import (
    BUILTIN_FORMATS,
    NumberFormat,
    format_temporal,
)
from foveate.media.converters.office.spreadsheets.streaming import ElementStream, StreamingPackage
from foveate.media.converters.office.spreadsheets.workbook import (
    MAX_COLUMN,
    PLAIN_STYLE,
    CellRange,
    CellStyle,
    Rendered,
    Row,
    Sheet,
    Value,
    Workbook,
    format_column,
    format_header_footer,
    mark_run,
    parse_column,
    parse_range,
)
from foveate.media.converters.office.spreadsheets.xlsb import read_xlsb
from foveate.media.converters.office.spreadsheets.xlsx_notes import NoteReader, decode_escapes
from foveate.media.document_types import make_missing_part_error

_TRUE = ("1", "true")
_MIN_CELL_BYTES = len("<c><v>1</v></c>")
# The first alternative skips strings, quoted sheet names and structured references.
_REFERENCE = re.compile(
    r"""("[^"]*"|'[^']*'|\[[^\]]*\])|(?<![\w.$])"""
    r"(?:\$?[A-Z]{1,3}\$?\d+|\$?[A-Z]{1,3}:\$?[A-Z]{1,3}|\$?\d+:\$?\d+)(?![\w(!])"
)


def read_xlsx(data: bytes) -> Workbook:
    """Read an xlsx, xlsm, xltx, xltm or xlsb file."""
    package = StreamingPackage(data)
    part_name = next(iter(package.find_targets("", "officeDocument")), "xl/workbook.xml")
    if part_name.endswith(".bin"):
        return read_xlsb(package, part_name)
    return _WorkbookReader(package, part_name).read_sheets()


def shift_formula(formula: str, row_offset: int, column_offset: int) -> str:
    """Return `formula` as it is after being copied by the given offsets."""

    def shift_coordinate(match: re.Match[str]) -> str:
        if match[0][0] == "$":
            return match[0]
        if match[0].isdigit():
            return str(int(match[0]) + row_offset)
        return format_column(parse_column(match[0]) + column_offset)

    return _REFERENCE.sub(
        lambda match: match[1] or re.sub(r"\$?(?:[A-Z]+|\d+)", shift_coordinate, match[0]), formula
    )


class _WorkbookReader:
    def __init__(self, package: StreamingPackage, part_name: str) -> None:
        root = package.read_xml(part_name)
        if root is None:
            raise make_missing_part_error("workbook part")
        self._package, self._part_name, self._root = package, part_name, root
        self._workbook = Workbook()
        self._needs_calculation = find_attribute(root, "{*}calcPr", "fullCalcOnLoad") in _TRUE
        self._significant_conditional_styles: set[str] = set()
        self._styles = self._read_styles(find_attribute(root, "{*}workbookPr", "date1904") in _TRUE)
        self._strings: list[Value] = []
        self._shared_formulas: dict[str | None, tuple[str, int, int]] = {}
        self._uncalculated_arrays: list[tuple[CellRange, str]] = []

    def read_sheets(self) -> Workbook:
        package, workbook = self._package, self._workbook
        parts = []
        for element in self._root.iterfind("{*}sheets/{*}sheet"):
            name = decode_escapes(element.get("name", ""))
            sheet = Sheet(name, element.get("state", "visible") != "visible")
            workbook.sheets.append(sheet)
            parts.append((sheet, package.get_target(self._part_name, element.get(R + "id"))))
        self._check_cell_count(parts)
        # Some writers omit the relationship, and readers then use the conventional part name.
        string_parts = package.find_targets(self._part_name, "sharedStrings")
        for part_name in string_parts or ["xl/sharedStrings.xml"]:
            if package.get_part_size(part_name):
                self._strings += map(_read_string, ElementStream(package.open_part(part_name), "*"))
        names = {}
        for element in self._root.iterfind("{*}definedNames/{*}definedName"):
            name = element.get("name", "")
            names[name] = element.text or ""
            if not name.startswith("_xl") and element.get("hidden") not in _TRUE:
                workbook.add_defined_name(name, element.text)
        for sheet, part_name in parts:
            if package.get_part_size(part_name):
                self._read_sheet(sheet, part_name)
            else:
                workbook.unconverted["missing sheet"] += 1
        # A chart can refer to the cells of a later sheet.
        notes = NoteReader(package, self._part_name, workbook, names)
        for sheet, part_name in parts:
            notes.read_notes(sheet, part_name)
        return workbook

    def _check_cell_count(self, parts: list[tuple[Sheet, str]]) -> None:
        """Reject an oversized workbook by counting end tags, which is far faster than parsing."""
        size = sum(self._package.get_part_size(part_name) for _, part_name in parts)
        count = 0
        for sheet, part_name in parts if size > model.MAX_CELLS * _MIN_CELL_BYTES else ():
            for chunk in iter(partial(self._package.open_part(part_name).read, 2**22), b""):
                count += chunk.count(b"</v>") + chunk.count(b"</is>")
            model.check_size(sheet, count, model.MAX_CELLS, "cells")

    def _read_styles(self, is_1904: bool) -> dict[str | None, CellStyle]:
        root = self._package.read_related_xml(self._part_name, "styles")
        if root is None:
            return {}
        codes = BUILTIN_FORMATS | {
            parse_integer(element.get("numFmtId")): element.get("formatCode", "")
            for element in root.iterfind("{*}numFmts/{*}numFmt")
        }
        struck_fonts = {
            index
            for index, font in enumerate(root.iterfind("{*}fonts/{*}font"))
            if (strike := font.find("{*}strike")) is not None and strike.get("val", "1") in _TRUE
        }
        self._significant_conditional_styles = {
            str(index)
            for index, element in enumerate(root.iterfind("{*}dxfs/{*}dxf"))
            if element.find("{*}numFmt") is not None
            or (
                (strike := element.find("{*}font/{*}strike")) is not None
                and strike.get("val", "1") in _TRUE
            )
        }
        formats: dict[str, NumberFormat] = {}
        styles: dict[str | None, CellStyle] = {}
        for index, element in enumerate(root.iterfind("{*}cellXfs/{*}xf")):
            code = codes.get(parse_integer(element.get("numFmtId")), "General")
            if code not in formats:
                formats[code] = NumberFormat(code, is_1904)
            is_struck = parse_integer(element.get("fontId")) in struck_fonts
            styles[str(index)] = CellStyle(formats[code], is_struck)
        return styles | {None: styles.get("0", PLAIN_STYLE)}

    def _read_sheet(self, sheet: Sheet, part_name: str) -> None:
        self._shared_formulas.clear()
        self._uncalculated_arrays.clear()
        stream = ElementStream(self._package.open_part(part_name), "*/{*}sheetData")
        number = 0
        for element in stream:
            number = parse_integer(element.get("r"), number + 1)
            row = self._read_row(sheet, number, element)
            if not row.columns:
                continue
            self._workbook.add_cell_count(sheet, len(row.columns))
            if (existing := sheet.rows.setdefault(number, row)) is not row:
                existing.columns.extend(row.columns)
                existing.values.extend(row.values)
                existing.styles.extend(row.styles)
            if element.get("hidden") in _TRUE or element.get("ht") == "0":
                sheet.hidden_rows.add(number)
        numbers = sorted(sheet.rows) if self._uncalculated_arrays else []
        for (top, left, bottom, right), text in self._uncalculated_arrays:
            for number in numbers[bisect_left(numbers, top) : bisect_right(numbers, bottom)]:
                for column in sheet.rows[number].columns:
                    if left <= column <= right and (number, column) != (top, left):
                        sheet.set_cell(number, column, Rendered(text, None))
        self._read_sheet_properties(sheet, part_name, stream.document[0])

    def _read_row(self, sheet: Sheet, number: int, element: Element) -> Row:
        # This loop runs for each cell, so the common cases make no call to a Python function.
        columns, values, styles = row = Row([], [], [])
        strings, get_style = self._strings, self._styles.get
        namespace = element.tag[:-3]
        value_tag, formula_tag = namespace + "v", namespace + "f"
        column = 0
        value: Value
        for cell in element:
            address = cell.get("r")
            column = parse_column(address.rstrip("0123456789")) if address else column + 1
            if not len(cell):
                continue
            cell_type, text = cell.get("t"), cell.findtext(value_tag)
            if text and (cell_type is None or cell_type == "n"):
                try:
                    value = float(text)
                except ValueError:
                    value = text
            elif text and cell_type == "s":
                try:
                    # A negative index must not count from the end.
                    value = strings[len(strings) if "-" in text else int(text)]
                except (IndexError, ValueError):
                    value = self._workbook.add_missing_string()
            else:
                value = _read_uncommon_value(cell, cell_type, text)
            if (formula := cell.find(formula_tag)) is not None:
                is_missing = text is None or (not text and cell_type != "str")
                if is_missing and value == "":
                    value = self._format_uncalculated(formula, number, column)
                else:
                    value = self._check_result(sheet, number, column, formula, value)
            if value != "":
                columns.append(column)
                values.append(value)
                styles.append(get_style(cell.get("s"), PLAIN_STYLE))
        return row

    def _check_result(
        self, sheet: Sheet, number: int, column: int, formula: Element, result: Value
    ) -> Value:
        """Return the saved `result` of a formula, or the formula if `result` is a placeholder."""
        if formula.text and formula.get("t") == "shared":
            self._shared_formulas[formula.get("si")] = (formula.text, number, column)
        if result not in (0, "", "0"):
            self._workbook.has_computed_results = True
        elif self._needs_calculation:
            return self._format_uncalculated(formula, number, column)
        elif type(result) is float and not self._workbook.has_computed_results:
            text = self._format_formula(formula, number, column)
            self._workbook.zero_results.append((sheet, number, column, text))
        return result

    def _format_uncalculated(self, formula: Element, number: int, column: int) -> Rendered:
        text = self._format_formula(formula, number, column)
        if formula.get("t") == "array" and ":" in (reference := formula.get("ref", "")):
            remark = f"[part of the array formula in {reference}]"
            self._uncalculated_arrays.append((parse_range(reference), remark))
            text += f" [fills {reference}]"
        return Rendered(text, None)

    def _format_formula(self, formula: Element, number: int, column: int) -> str:
        text = formula.text or ""
        if formula.get("t") == "shared":
            if text:
                self._shared_formulas[formula.get("si")] = (text, number, column)
            text, top, left = self._shared_formulas.get(formula.get("si"), ("", number, column))
            text = shift_formula(text, number - top, column - left)
        text = "=" + re.sub(r"_xl(?:fn|ws|pm)\.", "", text.removeprefix("="))
        return f"{{{text}}}" if formula.get("t") == "array" else text

    def _read_sheet_properties(self, sheet: Sheet, part_name: str, root: Element) -> None:
        for element in root.iterfind("{*}cols/{*}col"):
            if element.get("hidden") in _TRUE or element.get("width") == "0":
                first, last = (parse_integer(element.get(name)) for name in ("min", "max"))
                sheet.hidden_columns.update(range(max(first, 1), min(last, MAX_COLUMN) + 1))
        for element in root.iterfind("{*}mergeCells/{*}mergeCell"):
            sheet.merged_ranges.append(parse_range(element.get("ref", "")))
        relationships = self._package.get_relationships(part_name)
        for element in root.iterfind("{*}hyperlinks/{*}hyperlink"):
            link_id = next((value for key, value in element.items() if key.endswith("}id")), "")
            url = relationships[link_id].target if link_id in relationships else ""
            target = "#".join(filter(None, [url, element.get("location")]))
            sheet.add_link(element.get("ref", ""), target, element.get("tooltip", ""))
        for element in root.iterfind("{*}headerFooter/*"):
            label = "Page header" if element.tag.endswith("Header") else "Page footer"
            sheet.add_note(label, format_header_footer(decode_escapes(element.text or "")))
        for element in root.iterfind("{*}dataValidations/{*}dataValidation[@prompt]"):
            text = f"{element.get('promptTitle', '')} {element.get('prompt')}"
            sheet.add_note("Input message", decode_escapes(text), element.get("sqref", ""))
        counts = {
            "sparkline": len(root.findall(".//{*}sparkline")),
            "conditional number format or strikethrough": sum(
                rule.get("dxfId") in self._significant_conditional_styles
                for rule in root.iterfind("{*}conditionalFormatting/{*}cfRule")
            ),
        }
        self._workbook.unconverted.update({kind: n for kind, n in counts.items() if n})


def _read_uncommon_value(cell: Element, cell_type: str | None, text: str | None) -> Value:
    if cell_type == "inlineStr" and (string := cell.find(cell.tag[:-1] + "is")) is not None:
        return _read_string(string)
    if not text:
        return ""
    if cell_type == "b":
        return text in _TRUE
    if cell_type == "e":
        return Rendered("[image in cell]" if cell.get("vm") and text == "#VALUE!" else text, None)
    if cell_type == "d" and text[4:5] == "-":
        with suppress(ValueError):  # XML Schema also allows the year 0 and the hour 24.
            date = datetime.fromisoformat(text).replace(tzinfo=None)
            return Rendered(format_temporal(date), date)
    return decode_escapes(text)


def _read_string(element: Element) -> Value:
    """Return a shared or inline string. Phonetic guides repeat the text, and are left out."""
    if len(element) == 1 and element[0].tag[-1] == "t":
        return decode_escapes(element[0].text or "")
    marked = element.findtext("{*}t") or ""
    for run in element.iterfind("{*}r"):
        text = run.findtext("{*}t") or ""
        strike, alignment = run.find("{*}rPr/{*}strike"), run.find("{*}rPr/{*}vertAlign")
        is_struck = strike is not None and strike.get("val", "1") in _TRUE
        marked += mark_run(text, is_struck, None if alignment is None else alignment.get("val"))
    return decode_escapes(marked)
