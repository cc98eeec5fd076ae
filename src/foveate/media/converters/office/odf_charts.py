"""Converts an OpenDocument chart to a caption and a data table."""

import re

from foveate.media.converters.office.charts import format_chart_number
from foveate.media.converters.office.markdown import format_table, join_blocks
from foveate.media.converters.office.odf_styles import get_attribute
from foveate.media.converters.office.package import Element, get_local_name, parse_integer

_MAX_REPEAT_COUNT = 1024
_LOCAL_COLUMN = re.compile(r"local-table\.\$?([A-Z])\$?\d")


def format_odf_chart(root: Element) -> str:
    """Return the chart in the content part `root` as Markdown, or "" if it has no chart."""
    if (chart := root.find("{*}body/{*}chart/{*}chart")) is None:
        return ""
    elements = [*chart.iter("{*}series")] or [chart]
    classes = (get_attribute(e, "class") or get_attribute(chart, "class") for e in elements)
    types = ", ".join(dict.fromkeys(c.rpartition(":")[2].replace("circle", "pie") for c in classes))
    lines = [f"Chart ({types}): {_read_text(chart.find('{*}title'))}".rstrip(": ")]
    lines += [_read_text(chart.find("{*}" + name)) for name in ("subtitle", "footer")]
    date_format = "General"
    for axis in chart.iter("{*}axis"):
        if title := _read_text(axis.find("{*}title")):
            lines.append(f"{get_attribute(axis, 'dimension').upper()} axis: {title}")
        if get_attribute(axis, "dimension") == "x" and _has_date_format(root, axis):
            date_format = "yyyy-mm-dd"
    for label in chart.iter("{*}data-label", "{*}custom-shape", "{*}text-box"):
        if text := _read_text(label):
            lines.append(f"Text on the chart: {text}")
    roles = _get_column_roles(chart)
    key_indexes = [index for index, (role, _) in roles.items() if role == "X"] or [0]
    rows = []
    for row in chart.iter("{*}table-row"):
        cells: list[str] = []
        for cell in row:
            value = get_attribute(cell, "date-value") or get_attribute(cell, "value")
            value = format_chart_number(value, date_format if len(cells) in key_indexes else "")
            count = parse_integer(get_attribute(cell, "number-columns-repeated"), 1)
            text = "" if value == "NaN" else value or _read_text(cell)
            cells += [text] * min(count, _MAX_REPEAT_COUNT)
        rows.append(cells)
    for header in rows[:1]:
        names = dict(enumerate(header))
        for index, (role, series_index) in roles.items():
            if index in names:
                header[index] = f"{names.get(series_index, '')} {role}".strip()
    if not any(row[0] for row in rows if row):
        rows = [row[1:] for row in rows]
    return join_blocks([join_blocks(lines, "\n"), format_table(rows)])


def _get_column_roles(chart: Element) -> dict[int, tuple[str, int]]:
    """Return the role of each column of a scatter or bubble chart, and its series' value column."""
    # In a spreadsheet, the first cell of each column names the range that the column copies.
    indexes = {
        description.text: index
        for row in chart.iter("{*}table-row")
        for index, cell in enumerate(row)
        for description in cell.iter("{*}desc")
    }

    def get_index(address: str) -> int:
        match = _LOCAL_COLUMN.match(address)
        return indexes.get(address, ord(match[1]) - ord("A") if match else -1)

    roles: dict[int, tuple[str, int]] = {}
    for series in chart.iterfind(".//{*}series[{*}domain]"):
        value_index = get_index(get_attribute(series, "values-cell-range-address"))
        domains = [
            get_index(get_attribute(d, "cell-range-address")) for d in series.iter("{*}domain")
        ]
        names = ("size", "Y", "X") if len(domains) > 1 else ("Y", "X")
        for index, role in zip((value_index, *domains), names, strict=False):
            # A column that several series share is named after none of them.
            roles[index] = role, -1 if index in roles else value_index
    return roles


def _has_date_format(root: Element, axis: Element) -> bool:
    styles = {
        get_attribute(style, "name"): style for style in root.iterfind("{*}automatic-styles/*")
    }
    style = styles.get(get_attribute(axis, "style-name"), axis)
    data_style = styles.get(get_attribute(style, "data-style-name"), style)
    return get_local_name(data_style) == "date-style" or get_attribute(axis, "axis-type") == "date"


def _read_text(element: Element | None) -> str:
    paragraphs = () if element is None else element.iter("{*}p")
    return " ".join(" ".join("".join(map(str, p.itertext())) for p in paragraphs).split())
