"""Reads OpenDocument spreadsheets, which store both the value and the displayed text of a cell."""

import re
from contextlib import suppress
from datetime import datetime, timedelta

from lxml import etree

from foveate.media.converters.office.odf_charts import format_odf_chart
from foveate.media.converters.office.odf_controls import format_control
from foveate.media.converters.office.package import Element, get_local_name, parse_integer
from foveate.media.converters.office.spreadsheets.number_formats import (
    add_value,
    format_general,
    format_temporal,
    is_same_number,
)
from foveate.media.converters.office.spreadsheets.streaming import StreamingPackage
from foveate.media.converters.office.spreadsheets.workbook import (
    MAX_COLUMN,
    PLAIN_STYLE,
    CellRange,
    Rendered,
    Row,
    Sheet,
    Value,
    Workbook,
    format_address,
    mark_run,
)
from foveate.media.document_types import make_encrypted_error

_OFFICE, _TABLE, _TEXT, _STYLE, _DRAW, _FORM = (
    f"{{urn:oasis:names:tc:opendocument:xmlns:{name}:1.0}}"
    for name in ("office", "table", "text", "style", "drawing", "form")
)
_XML_ID = "{http://www.w3.org/XML/1998/namespace}id"
_HREF = "{http://www.w3.org/1999/xlink}href"
_EXTENDED_TYPE = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}value-type"
_NUMBER = re.compile(r"([^\d(]*?)((?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?(?:E[+-]?\d+)?)(\D*)")
_DURATION = re.compile(r"(-?)P(?:(\d+)D)?T?(?:(\d+)H)?(?:(\d+)M)?(?:([\d.]+)S)?")
_FIELDS = {"tab": "\t", "line-break": "\n", "sheet-name": "[sheet]", "page-number": "[page]"}
_STRUCK_STYLE = PLAIN_STYLE._replace(is_struck=True)


def read_ods(data: bytes) -> Workbook:
    """Read an ods or ots file.

    Raises:
        InvalidMediaError: If the file is encrypted.
    """
    package = StreamingPackage(data)
    manifest = package.read_xml("META-INF/manifest.xml")
    if manifest is not None and manifest.find(".//{*}encryption-data") is not None:
        raise make_encrypted_error()
    return _OdsReader(package).read_sheets()


class _OdsReader:
    def __init__(self, package: StreamingPackage) -> None:
        self._package, self._workbook = package, Workbook()
        self._styles: dict[str | None, Element] = {}
        self._struck_styles: set[str | None] = set()
        self._controls: dict[str | None, Element] = {}
        self._sheet = Sheet("")
        self._column_styles: list[str | None] = []
        self._row_number = 1

    def read_sheets(self) -> Workbook:
        shared_styles = self._package.read_xml("styles.xml")
        for style in () if shared_styles is None else shared_styles.iter(_STYLE + "style"):
            self._add_style(style)
        names = ("table", "table-column", "table-row", "shapes", "named-range", "named-expression")
        for event, element in etree.iterparse(
            self._package.open_part("content.xml"),
            events=("start", "end"),
            tag=[_STYLE + "style", _OFFICE + "forms", *(_TABLE + name for name in names)],
            resolve_entities=False,
            remove_comments=True,
        ):
            name = get_local_name(element)
            if event == "start":
                if name == "table":
                    self._start_sheet(element)
            elif name == "table-row":
                self._read_row(element)
                element.clear()
            elif name == "table-column":
                self._read_column(element)
            elif name == "style":
                self._add_style(element)
            elif name == "forms":
                self._controls |= {c.get(_FORM + "id") or c.get(_XML_ID): c for c in element.iter()}
            elif name == "shapes":
                for shape in element:
                    self._read_shape(shape, "")
            elif name == "table":
                self._read_page_style(element, shared_styles)
            else:
                target = element.get(_TABLE + "cell-range-address")
                target = target or element.get(_TABLE + "expression")
                self._workbook.add_defined_name(element.get(_TABLE + "name", ""), target)
        return self._workbook

    def _add_style(self, style: Element) -> None:
        name = style.get(_STYLE + "name")
        self._styles[name] = style
        line = self._get_property(name, _STYLE + "text-line-through-style")
        inherits_line = not line and style.get(_STYLE + "parent-style-name") in self._struck_styles
        if inherits_line or line not in ("", "none"):
            self._struck_styles.add(name)

    def _get_property(self, style_name: str | None, attribute: str) -> str:
        properties = self._styles.get(style_name, ())
        return next(filter(None, (element.get(attribute) for element in properties)), "")

    def _start_sheet(self, table: Element) -> None:
        display = self._get_property(table.get(_TABLE + "style-name"), _TABLE + "display")
        self._sheet = Sheet(table.get(_TABLE + "name", ""), display == "false")
        self._workbook.sheets.append(self._sheet)
        self._column_styles, self._row_number = [], 1

    def _read_page_style(self, table: Element, shared_styles: Element | None) -> None:
        style = self._styles.get(table.get(_TABLE + "style-name"))
        if style is None or shared_styles is None:
            return
        for page in shared_styles.iter(_STYLE + "master-page"):
            if page.get(_STYLE + "name") == style.get(_STYLE + "master-page-name"):
                for area in page:
                    if area.get(_STYLE + "display") != "false":
                        text = " ".join(map(self._read_text, area.iter(_TEXT + "p")))
                        # The default header and footer have only the sheet name and page number.
                        if text.strip() not in ("[sheet]", "Page [page]"):
                            self._sheet.add_note(f"Page {get_local_name(area)[:6]}", text)

    def _read_column(self, column: Element) -> None:
        first = len(self._column_styles) + 1
        count = _parse_count(column.get(_TABLE + "number-columns-repeated"))
        count = min(count, MAX_COLUMN + 1 - first)
        self._column_styles += [column.get(_TABLE + "default-cell-style-name")] * count
        if column.get(_TABLE + "visibility", "visible") != "visible":
            self._sheet.hidden_columns.update(range(first, first + count))

    def _read_row(self, element: Element) -> None:
        sheet, number = self._sheet, self._row_number
        row_count = _parse_count(element.get(_TABLE + "number-rows-repeated"))
        row, column = Row([], [], []), 1
        for cell in element:
            attributes: dict[str, str] = dict(cell.items())
            count = _parse_count(attributes.get(_TABLE + "number-columns-repeated"))
            if (value := self._read_cell(cell, attributes, column)) != "":
                self._workbook.add_cell_count(sheet, count * row_count)
                style = attributes.get(_TABLE + "style-name")
                if not style and column <= len(self._column_styles):
                    style = self._column_styles[column - 1]
                row.columns.extend(range(column, column + count))
                row.values.extend([value] * count)
                row.styles.extend(
                    [_STRUCK_STYLE if style in self._struck_styles else PLAIN_STYLE] * count
                )
            height = _parse_count(attributes.get(_TABLE + "number-rows-spanned"))
            width = _parse_count(attributes.get(_TABLE + "number-columns-spanned"))
            if height * width > 1:
                merged = CellRange(number, column, number + height - 1, column + width - 1)
                sheet.merged_ranges.append(merged)
            column += count
        for repeated_number in range(number, number + row_count) if row.columns else ():
            sheet.rows[repeated_number] = Row(row.columns[:], row.values[:], row.styles[:])
            if element.get(_TABLE + "visibility", "visible") != "visible":
                sheet.hidden_rows.add(repeated_number)
        self._row_number += row_count

    def _read_cell(self, cell: Element, attributes: dict[str, str], column: int) -> Value:
        paragraphs = []
        for child in cell:
            if child.tag in (_TEXT + "p", _TEXT + "h", _TEXT + "list"):
                paragraphs.append(self._read_text(child))
            else:
                self._read_shape(child, format_address(self._row_number, column))
        display = "\n".join(paragraphs)
        value = _read_value(attributes, display)
        if formula := attributes.get(_TABLE + "formula"):
            if value == "" and not paragraphs and _OFFICE + "string-value" not in attributes:
                return Rendered(_format_formula(formula), None)
            if attributes.get(_OFFICE + "value") != "0":
                self._workbook.has_computed_results = True
            elif not self._workbook.has_computed_results:
                result = (self._sheet, self._row_number, column, _format_formula(formula))
                self._workbook.zero_results.append(result)
        return value

    def _read_text(self, element: Element) -> str:
        parts = [element.text or ""]
        for child in element:
            name = get_local_name(child)
            text = _FIELDS.get(name) or self._read_text(child)
            if name == "s":
                text = " " * min(parse_integer(child.get(_TEXT + "c"), 1), 100)
            elif name == "a" and (url := child.get(_HREF, text)) != text:
                text = f"[{text}]({url})"
            elif name == "span":
                style = child.get(_TEXT + "style-name")
                position = self._get_property(style, _STYLE + "text-position").partition(" ")[0]
                alignment = "subscript" if position.startswith(("sub", "-")) else "superscript"
                is_shifted = position not in ("", "0%")
                text = mark_run(text, style in self._struck_styles, alignment * is_shifted)
            parts += [text, "\n" * (name == "p"), child.tail or ""]
        return "".join(parts)

    def _read_shape(self, shape: Element, address: str) -> None:
        sheet, workbook, package = self._sheet, self._workbook, self._package
        name = get_local_name(shape)
        if name in ("g", "a"):
            for child in shape:
                self._read_shape(child, address)
            return
        text = "\n".join(map(self._read_text, shape.iter(_TEXT + "p"))).strip()
        description = shape.findtext("{*}desc") or ""
        if name == "annotation":
            sheet.add_comment(address, text, shape.findtext("{*}creator") or "")
        elif name == "control":
            if (control := self._controls.get(shape.get(_DRAW + "control"))) is None:
                workbook.unconverted["form control"] += 1
            else:
                sheet.add_note("Form control", format_control(control), address)
        elif (embedded := shape.find(_DRAW + "object")) is not None:
            root = package.read_xml(f"{embedded.get(_HREF, '').removeprefix('./')}/content.xml")
            if root is not None and root.find(".//{*}chart") is not None:
                sheet.add_note("Drawing", f"{description}\n{format_odf_chart(root)}", address)
            else:
                workbook.unconverted["embedded object"] += 1
        elif shape.find(_DRAW + "object-ole") is not None:
            workbook.unconverted["embedded object"] += 1
        elif images := shape.findall(_DRAW + "image"):
            # The last image is the bitmap that stands for a vector image.
            label = workbook.add_image(package.read_bytes(images[-1].get(_HREF, "")))
            sheet.add_note("Image", f"{label} {description} {text}", address)
        else:
            sheet.add_note("Text box", text or description, address)


def _format_formula(formula: str) -> str:
    """Convert `of:=SUM([.B2:.B3])` to `=SUM(B2:B3)`."""

    def format_reference(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0]
        return re.sub(r"(^|:)\.", r"\1", match[1]).removeprefix("$").replace(".", "!", 1)

    return "=" + re.sub(r'"[^"]*"|\[([^\]]*)\]', format_reference, formula.partition("=")[2])


def _parse_count(text: str | None) -> int:
    return max(parse_integer(text), 1) if text else 1


def _read_value(attributes: dict[str, str], display: str) -> Value:
    """Return the typed value of a cell, or its text if Python has no such number, date or time."""
    with suppress(ValueError, OverflowError):
        if (value := _read_typed_value(attributes, display)) is not None:
            return value
    if display:
        return display
    names = ("string-value", "value", "date-value", "time-value")
    return next(filter(None, (attributes.get(_OFFICE + name) for name in names)), "")


def _read_typed_value(attributes: dict[str, str], display: str) -> Value | None:
    value_type = attributes.get(_OFFICE + "value-type")
    if attributes.get(_EXTENDED_TYPE) == "error":
        return Rendered(display, None)
    if value_type in ("float", "percentage", "currency") and _OFFICE + "value" in attributes:
        number = float(attributes[_OFFICE + "value"])
        text = _render_number(display, number)
        if value_type == "currency" and not display:
            text += " " + attributes.get(_OFFICE + "currency", "")
        return number if text == format_general(number) else Rendered(text, number)
    if value_type == "boolean":
        return attributes.get(_OFFICE + "boolean-value") == "true"
    if value_type == "date":
        date = datetime.fromisoformat(attributes.get(_OFFICE + "date-value", "")).replace(
            tzinfo=None
        )
        exact = format_temporal(date)
        is_exact = exact in (display, f"{display}:00") or not display
        return Rendered(exact if is_exact else add_value(display, exact), date)
    if match := _DURATION.fullmatch(attributes.get(_OFFICE + "time-value", "")):
        days, hours, minutes, seconds = (float(part or 0) for part in match.groups()[1:])
        duration = timedelta(days, round(seconds, 3), hours=hours, minutes=minutes)
        duration *= -1 if match[1] else 1
        exact = format_temporal(duration)
        is_exact = exact.lstrip("0") in (display.lstrip("0"), f"{display.lstrip('0')}:00")
        text = (display or exact) if is_exact or not display else add_value(display, exact)
        return Rendered(text, duration if duration.days else (datetime.min + duration).time())
    return None


def _render_number(display: str, number: float) -> str:
    """Return `display`, followed by `number` unless `display` carries its sign and its digits."""
    if not display:
        return format_general(number)
    if match := _NUMBER.fullmatch(display.strip()):
        affixes = match[1] + match[3]
        magnitude = float(match[2].replace(",", "")) / (100 if "%" in affixes else 1)
        if is_same_number(magnitude, abs(number)):
            if (number < 0) == bool(re.search("[-\u2212]", affixes)):
                return display.strip()
            if number < 0 and not re.search(r"[+\w]", affixes):
                return f"-{display.strip()}"
    return add_value(display.strip(), format_general(number))
