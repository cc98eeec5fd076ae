"""Converts a DrawingML chart, classic or extended (chartEx), to a caption and data tables."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from decimal import Decimal
from typing import TypeAlias

from lxml import etree

from foveate.media.converters.office.markdown import format_table
from foveate.media.converters.office.package import (
    A,
    Element,
    Package,
    find_attribute,
    get_local_name,
    parse_integer,
)

# Returns the text of each cell of a reference such as "Sheet1!$A$2:$A$9" or a defined name.
CellReader: TypeAlias = Callable[[str], Sequence[str] | None]
_Column: TypeAlias = dict[int, str]

_FORMAT_LITERALS = re.compile(r'"[^"]*"|[\\_*].|\[(?![hms]+\])[^\]]*\]|general|e[+-]', re.I)
_AXIS_NAMES = {"catAx": "Category", "dateAx": "Date", "valAx": "Value", "serAx": "Series"}
_TYPE_NAMES = {"boxWhisker": "box and whisker", "regionMap": "map", "ofPie": "pie of pie"}


@dataclass(slots=True)
class _Series:
    """The columns of one series. Series with equal `keys` share a table."""

    key_name: str
    keys: _Column
    columns: list[tuple[str, _Column]] = field(default_factory=list)


def format_chart(
    package: Package,
    part_name: str,
    unconverted: Counter[str],
    read_cells: CellReader | None = None,
) -> str:
    """Return the type, title, axes and data of a chart as Markdown.

    Args:
        package: The package that contains the chart.
        part_name: The chart part.
        unconverted: Incremented for a missing or corrupt chart, and each range without values.
        read_cells: Supplies the values of a range that the chart does not cache.
    """
    try:
        root = package.read_xml(part_name)
    except etree.XMLSyntaxError:
        root = None
    if root is None or root.find("{*}chart") is None:
        unconverted["chart"] += 1
        return ""
    return _ChartReader(root, unconverted, read_cells).format_chart(
        package.read_related_xml(part_name, "chartUserShapes")
    )


def format_chart_number(text: str, format_code: str, is_1904: bool = False) -> str:
    """Return a cached number as a date, time or percentage if `format_code` displays it as one."""
    tokens = _FORMAT_LITERALS.sub("", format_code).partition(";")[0].lower()
    try:
        number = float(text)
        if "%" in tokens:
            return f"{(Decimal(f'{number:.15g}') * 100).normalize():f}%"
        if not set(tokens) & set("ymdhs") or number < 0:
            # A cache has 17 digits (4.4000000000000004), of which a spreadsheet retains 15.
            return f"{number:.15g}" if len(text) > 15 and "." in text else text
        seconds = round(number * 86400)
        has_time = bool(set(tokens) & set("hs"))
        if has_time and not set(tokens) & set("yd") and ("[" in tokens or number < 1):
            return f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"
        # The 1900 date system counts a nonexistent 29 February 1900 as day 60.
        epoch = datetime(1904, 1, 1) if is_1904 else datetime(1899, 12, 30 + (number < 60))
        return (epoch + timedelta(seconds=seconds)).isoformat(" ").removesuffix(" 00:00:00")
    except (ValueError, ArithmeticError):
        return text


class _ChartReader:
    def __init__(
        self, root: Element, unconverted: Counter[str], read_cells: CellReader | None
    ) -> None:
        self._root = root
        self._unconverted = unconverted
        self._read_cells = read_cells
        date_system = root.find("{*}date1904")
        self._is_1904 = date_system is not None and date_system.get("val") not in ("0", "false")
        self._axes = [e for e in root.iterfind("{*}chart/{*}plotArea/*") if _is_axis(e)]

    def format_chart(self, user_shapes: Element | None) -> str:
        elements = list(self._root.iter("{*}ser", "{*}series"))
        types = [_get_chart_type(element) for element in elements]
        title = self._read_text(self._root.find("{*}chart/{*}title"))
        lines = [f"Chart ({', '.join(dict.fromkeys(types)) or 'empty'}): {title}".rstrip(": ")]
        lines += filter(None, map(self._describe_axis, self._axes))
        all_series = []
        for number, (element, chart_type) in enumerate(zip(elements, types, strict=True), 1):
            name = self._read_text(element) or f"Series {number}"
            if len(set(types)) > 1:
                name += f" ({chart_type})"
            is_extended = get_local_name(element) == "series"
            read_series = self._read_extended_series if is_extended else self._read_series
            all_series.append(read_series(element, name))
            for trendline in element.iterfind("{*}trendline"):
                kind = find_attribute(trendline, "{*}trendlineType") or "linear"
                label = trendline.findtext("{*}name") or ""
                text = self._read_text(trendline.find("{*}trendlineLbl"))
                lines.append(f"Trendline of {name}: {kind} {label} {text}".rstrip())
        if user_shapes is not None and (text := _join_paragraphs(user_shapes)):
            lines.append(f"Text on the chart: {text}")
        return "\n\n".join(["\n".join(lines), *_format_series(all_series)])

    def _describe_axis(self, axis: Element) -> str:
        title = self._read_text(axis.find("{*}title"))
        unit = (
            find_attribute(axis, "{*}dispUnits/{*}builtInUnit")
            or find_attribute(axis, "{*}dispUnits/{*}custUnit")
            or find_attribute(axis, "{*}units", "unit")
        )
        details = [title] if title else []
        if unit:
            label = self._read_text(axis.find("{*}dispUnits/{*}dispUnitsLbl"))
            details.append(f"displayed in {unit} {label}".rstrip())
        if base := find_attribute(axis, "{*}scaling/{*}logBase"):
            details.append(f"logarithmic with base {base}")
        for tag, label in (("min", "minimum"), ("max", "maximum")):
            if bound := find_attribute(axis, "{*}scaling/{*}" + tag):
                details.append(f"{label} {self._format_number(bound, _get_axis_format(axis))}")
        format_code = find_attribute(axis, "{*}numFmt", "formatCode") or ""
        if get_local_name(axis) == "valAx" and _has_unit(format_code):
            details.append(f"number format {format_code}")
        name = _AXIS_NAMES.get(get_local_name(axis), "Value")
        if axis.find("{*}catScaling") is not None:
            name = "Category"
        if self._root.find(".//{*}xVal") is not None:
            name = "X" if axis is self._get_key_axis_of(axis) else "Y"
        return f"{name} axis: {'; '.join(details)}" if details else ""

    def _get_key_axis_of(self, axis: Element) -> Element | None:
        """Return the category or X axis of the plot that uses `axis`."""
        axis_id = find_attribute(axis, "{*}axId")
        for plot in self._root.iterfind("{*}chart/{*}plotArea/*[{*}ser]"):
            if axis_id in [element.get("val") for element in plot.iterfind("{*}axId")]:
                return self._get_key_axis(plot)
        return None

    def _get_key_axis(self, plot: Element | None) -> Element | None:
        axis_id = find_attribute(plot, "{*}axId")
        return next((a for a in self._axes if find_attribute(a, "{*}axId") == axis_id), None)

    def _read_series(self, element: Element, name: str) -> _Series:
        is_xy = element.find("{*}yVal") is not None
        axis = self._get_key_axis(element.getparent())
        keys = self._read_column(
            element.find("{*}xVal" if is_xy else "{*}cat"),
            "" if axis is None else _get_axis_format(axis),
        )
        series = _Series("X" if is_xy else "Category", keys)
        values = element.find("{*}yVal" if is_xy else "{*}val")
        series.columns.append((name, self._read_column(values)))
        labels = self._read_column(element.find(".//{*}datalabelsRange"))
        for label in element.iterfind("{*}dLbls/{*}dLbl"):
            index = parse_integer(find_attribute(label, "{*}idx"))
            if text := self._read_text(label):
                labels[index] = text.replace("[CELLRANGE]", labels.get(index, ""))
        details = [("size", self._read_column(element.find("{*}bubbleSize"))), ("label", labels)]
        for bars in element.iterfind("{*}errBars"):
            prefix = "X error" if find_attribute(bars, "{*}errDir") == "x" else "error"
            kind = find_attribute(bars, "{*}errValType")
            if kind == "cust":
                for side in ("plus", "minus"):
                    details.append((f"{prefix} {side}", self._read_column(bars.find("{*}" + side))))
            else:
                amount = f"{find_attribute(bars, '{*}val') or ''} ({kind})".lstrip()
                details.append((prefix, dict.fromkeys(series.columns[0][1], amount)))
        series.columns += [(f"{name} {suffix}", column) for suffix, column in details if column]
        return series

    def _read_extended_series(self, element: Element, name: str) -> _Series:
        series, data_id = _Series("Category", {}), find_attribute(element, "{*}dataId")
        for data in self._root.iterfind("{*}chartData/{*}data"):
            for dimension in data.iterfind("*[@type]") if data.get("id") == data_id else ():
                if dimension.get("type") == "cat":
                    series.keys = self._read_column(dimension)
                else:
                    series.columns.append((name, self._read_column(dimension)))
        if totals := element.findall("{*}layoutPr/{*}subtotals/{*}idx"):
            column = {parse_integer(total.get("val")): "yes" for total in totals}
            series.columns.append(("Is a total", column))
        return series

    def _read_column(self, source: Element | None, axis_format: str = "") -> _Column:
        """Return the points of a data source by index. Category levels are joined with " / "."""
        if source is None:
            return {}
        levels = []
        for level in source.findall(".//{*}lvl") or [source]:
            code = level.get("formatCode") or level.findtext(".//{*}formatCode") or ""
            is_numeric = get_local_name(source) == "numDim" or any(
                get_local_name(child) in ("numRef", "numLit") for child in source
            )
            points = {}
            for point in level.iter("{*}pt"):
                text = point.findtext("{*}v") or (point.text or "").strip()
                if is_numeric:
                    text = self._format_number(text, point.get("formatCode", code), axis_format)
                points[parse_integer(point.get("idx"))] = text
            levels.append(points)
        if not any(levels):
            return self._read_reference(source)
        column, parents = {}, [""] * len(levels)
        for index in sorted(set[int]().union(*levels)):
            # An outer level has a point only at the first index of each group.
            parents = [level.get(index, p) for level, p in zip(levels, parents, strict=True)]
            path = [*reversed(parents[1:]), levels[0].get(index, "")]
            column[index] = " / ".join(filter(None, path))
        return column

    def _read_reference(self, source: Element) -> _Column:
        if not (reference := source.findtext(".//{*}f")):
            return {}
        if self._read_cells and (cells := self._read_cells(reference)) is not None:
            return dict(enumerate(cells))
        if source.find(".//{*}ptCount") is not None:
            return {}  # The cache exists, and the cells are empty.
        self._unconverted["chart range without stored values"] += 1
        return {0: f"[cells {reference}]"}

    def _format_number(self, text: str, *format_codes: str) -> str:
        results = [format_chart_number(text, code, self._is_1904) for code in ("", *format_codes)]
        return next((result for result in results if result != results[0]), results[0])

    def _read_text(self, parent: Element | None) -> str:
        """Return the text of a title, a label or a series name."""
        if parent is None:
            return ""
        if (source := parent.find("{*}tx")) is None:
            return ""
        return (
            _join_paragraphs(source)
            or " ".join(value.text or "" for value in source.iter("{*}v"))
            or " ".join(self._read_reference(source).values())
        )


def _is_axis(element: Element) -> bool:
    return get_local_name(element) in (*_AXIS_NAMES, "axis")


def _has_unit(format_code: str) -> bool:
    return bool(re.search(r'[$€£¥]|"[^"]*\w', format_code.replace("[$-", "")))


def _get_axis_format(axis: Element) -> str:
    format_code = find_attribute(axis, "{*}numFmt", "formatCode") or "General"
    is_date = get_local_name(axis) == "dateAx" and format_code == "General"
    return "yyyy-mm-dd" if is_date else format_code


def _get_chart_type(series: Element) -> str:
    plot = series.getparent()
    name = series.get("layoutId") or ("" if plot is None else get_local_name(plot))
    name = name.removesuffix("Chart").removesuffix("3D")
    if name == "bar" and find_attribute(plot, "{*}barDir") == "col":
        name = "column"
    if series.find("{*}layoutPr/{*}binning") is not None:
        name = "histogram"
    grouping = find_attribute(plot, "{*}grouping") or ""
    prefix = {"stacked": "stacked ", "percentStacked": "100% stacked "}.get(grouping, "")
    return prefix + _TYPE_NAMES.get(name, name)


def _join_paragraphs(element: Element) -> str:
    paragraphs = (
        "".join(text.text or " " for text in paragraph.iter(A + "t", A + "br"))
        for paragraph in element.iter(A + "p")
    )
    return " ".join(filter(None, paragraphs)).strip()


def _format_series(all_series: list[_Series]) -> list[str]:
    groups: list[_Series] = []
    for series in all_series:
        # A series without categories is plotted against those of the first series.
        inherits_keys = not series.keys and series.key_name == "Category"
        if group := next((g for g in groups if inherits_keys or g.keys == series.keys), None):
            group.columns += series.columns
        else:
            groups.append(series)
    tables = []
    for group in groups:
        names, columns = [n for n, _ in group.columns], [c for _, c in group.columns]
        rows = [
            [
                group.keys.get(index, "") if group.keys else str(index + 1),
                *(column.get(index, "") for column in columns),
            ]
            for index in sorted(set(group.keys).union(*columns))
        ]
        if rows:
            tables.append(format_table([[group.key_name, *names], *rows]))
    return tables
