"""Converts the paragraphs, lists, tables and shapes of an OpenDocument file."""

import base64
import posixpath
import re

from foveate.media import limits
from foveate.media.converters.office.content_builder import ContentBuilder
from foveate.media.converters.office.equations import format_mathml
from foveate.media.converters.office.markdown import (
    PLAIN,
    Cell,
    Style,
    format_comment,
    format_labelled,
)
from foveate.media.converters.office.odf_charts import format_odf_chart
from foveate.media.converters.office.odf_controls import format_control, format_fieldmark
from foveate.media.converters.office.odf_styles import OdfStyleSheet, get_attribute
from foveate.media.converters.office.package import (
    Element,
    Package,
    get_local_name,
    get_tag,
    is_true,
    parse_integer,
)
from foveate.media.converters.office.symbols import decode_symbols
from foveate.media.converters.office.text_flow import TextFlow
from foveate.media.formats import is_bitmap

_DRAW = "{urn:oasis:names:tc:opendocument:xmlns:drawing:1.0}"
_WHITESPACE = re.compile(r"[ \t\r\n]+")
_MAX_REPEAT_COUNT = 1024
_CELL_MARKUP_BYTES = len("<table:table-cell/>")
_MAX_OUTLINE_LEVEL = 10
_CHARACTERS = {"tab": "\t", "line-break": "\n", "s": " "}
_CHANGES = {"insertion": "inserted", "deletion": "deleted"}
# Declarations, templates and metadata, which are not displayed where they occur.
_SKIPPED_NAMES = {"tracked-changes", "forms", "change-info", "number", "script", "page-thumbnail"}
_SKIPPED_SUFFIXES = ("-decls", "-source", "-listeners", "enhanced-geometry")
_UNCONVERTED_KINDS = {
    "plugin": "audio or video clip",
    "sound": "audio or video clip",
    "applet": "embedded object",
    "floating-frame": "linked document",
    "scene": "textless shape",
}


class OdfTextReader:
    """Walks the elements of the part `root` in document order."""

    def __init__(
        self,
        package: Package,
        root: Element,
        styles: OdfStyleSheet,
        builder: ContentBuilder,
        is_presentation: bool,
    ) -> None:
        self._notes: list[str] = []
        self._package = package
        self._styles = styles
        self._builder = builder
        self._flow = TextFlow()
        self._is_presentation = is_presentation
        self._changes = {
            get_attribute(e, "id"): e[0] for e in root.iter("{*}changed-region") if len(e)
        }
        self._controls = {get_attribute(e, "id"): e for e in root.iterfind(".//{*}form/*")}
        self._range_names = {get_attribute(e, "name") for e in root.iter("{*}annotation-end")}
        self._open_changes: dict[str, str] = {}
        self._open_comments: dict[str, Element] = {}
        self._list_counters: dict[str, dict[int, int]] = {}
        self._list_marker = ""
        self._repeated_bytes = 0

    def format_blocks(self, container: Element, style: Style = PLAIN) -> str:
        """Return the Markdown of the children of `container`, whose text inherits `style`."""
        return self._flow.capture_blocks(lambda: self._read_children(container, style, ""))

    def format_element(self, element: Element) -> str:
        """Return the Markdown of a shape or a comment."""
        return self._flow.capture_blocks(lambda: self._read_element(element, PLAIN, ""))

    def pop_notes(self) -> list[str]:
        """Return the footnotes and endnotes that were referenced since the previous call."""
        notes, self._notes = self._notes, []
        return notes

    def _read_children(self, parent: Element, style: Style, font: str) -> None:
        self._add_character_data(parent.text, style, font)
        for child in parent:
            self._read_element(child, style, font)
            self._add_character_data(child.tail, style, font)

    def _add_character_data(self, text: str | None, style: Style, font: str) -> None:
        if text:
            text = _WHITESPACE.sub(" ", text)
            self._add_text(decode_symbols(text, font, self._builder.unconverted), style)

    def _add_text(self, text: str, style: Style) -> None:
        for label in self._open_changes.values():
            style = style.add_label(label)
        self._flow.add_text(text, style)

    def _read_element(self, element: Element, style: Style, font: str) -> None:
        match name := get_local_name(element):
            case "p" | "h":
                self._read_paragraph(element, style, font)
            case "span":
                style_name = get_attribute(element, "style-name")
                self._read_children(
                    element, *self._styles.resolve_text("text", style_name, style, font)
                )
            case "a":
                url = get_attribute(element, "href")
                self._read_children(element, style._replace(link=url * (url[:1] != "#")), font)
            case "list":
                self._read_list(element, style, 1, "", self._get_list_counters(element))
            case "table":
                self._flow.add_table(lambda: self._read_rows(element, style))
            case "note":
                kind = "endnote-" * (get_attribute(element, "note-class") == "endnote")
                marker = f"[^{kind}{element.findtext('{*}note-citation')}]"
                self._add_text(marker, Style(style.labels))
                for body in element.iterfind("{*}note-body"):
                    self._notes.append(f"{marker}: {self.format_blocks(body)}")
            case "annotation" | "annotation-end":
                self._read_comment(element, name == "annotation-end")
            case "change" | "change-start" | "change-end":
                self._read_change(element, name, style)
            case "ruby-text":
                self._add_text(f"({self.format_blocks(element)})", style)
            case "fieldmark":
                self._add_text(format_fieldmark(element), style)
            case "control" if get_attribute(element, "control") in self._controls:
                self._add_text(
                    format_control(self._controls[get_attribute(element, "control")]), style
                )
            case "hidden-text" if is_true(get_attribute(element, "is-hidden")):
                text = element.text or get_attribute(element, "string-value")
                self._add_text(text, style.add_label("hidden"))
            case "section" if get_attribute(element, "display") == "none" or is_true(
                get_attribute(element, "is-hidden")
            ):
                self._read_children(element, style.add_label("hidden"), font)
            case "placeholder":
                self._read_children(element, style.add_label("placeholder"), font)
            case "content-control" if is_true(get_attribute(element, "showing-place-holder")):
                self._read_children(element, style.add_label("placeholder"), font)
            case "page-number" if self._is_presentation:
                pass  # The element stores a prompt, and the page heading has the number.
            case "creator" | "date" | "date-string" | "creator-initials" | "sender-initials" if (
                get_local_name(next(element.iterancestors())) == "annotation"
            ):
                pass
            case _ if name in _CHARACTERS:
                self._add_text(_CHARACTERS[name], style)
            case _ if name in _UNCONVERTED_KINDS:
                self._add_text(self._builder.add_unconverted(_UNCONVERTED_KINDS[name]), style)
            case _ if name in _SKIPPED_NAMES or name.endswith(_SKIPPED_SUFFIXES):
                pass
            case _ if get_tag(element).startswith(_DRAW) and name != "g":
                self._read_shape(element, Style(style.labels))
            case _:
                # Fields, sections and indexes store the text that they display.
                self._read_children(element, style, font)

    def _read_paragraph(self, paragraph: Element, style: Style, font: str) -> None:
        self._flow.end_paragraph()
        marker, self._list_marker = self._list_marker, ""
        style_name, level = get_attribute(paragraph, "style-name"), 0
        if get_local_name(paragraph) == "h":
            level = max(parse_integer(get_attribute(paragraph, "outline-level")), 1)
            level = min(level, _MAX_OUTLINE_LEVEL)
            is_unnumbered = is_true(get_attribute(paragraph, "is-list-header")) or (
                self._styles.get_properties("paragraph", style_name).get("list-style-name") == ""
            )
            if not marker and not is_unnumbered:
                counters = self._list_counters.setdefault("outline", {})
                start = get_attribute(paragraph, "start-value")
                marker = self._styles.advance_list(None, counters, level, start)
        self._read_children(
            paragraph, *self._styles.resolve_text("paragraph", style_name, style, font)
        )
        self._flow.end_paragraph(level, marker)

    def _get_list_counters(self, element: Element) -> dict[int, int]:
        style_key = "style " + get_attribute(element, "style-name")
        previous = get_attribute(element, "continue-list")
        if not previous and is_true(get_attribute(element, "continue-numbering")):
            previous = style_key
        counters = self._list_counters.get(previous, {}) if previous else {}
        self._list_counters[style_key] = self._list_counters[get_attribute(element, "id")] = (
            counters
        )
        return counters

    def _read_list(
        self, element: Element, style: Style, level: int, style_name: str, counters: dict[int, int]
    ) -> None:
        style_name = get_attribute(element, "style-name") or style_name
        for item in element:
            for index, child in enumerate(item):
                if get_local_name(child) == "list":
                    self._read_list(child, style, level + 1, style_name, counters)
                    continue
                is_first = not any(get_local_name(e) in ("p", "h") for e in item[:index])
                if (
                    is_first
                    and get_local_name(child) in ("p", "h")
                    and get_local_name(item) == "list-item"
                ):
                    paragraph_style = get_attribute(child, "style-name")
                    values = self._styles.get_properties("paragraph", paragraph_style)
                    marker = self._styles.advance_list(
                        style_name or values.get("list-style-name", ""),
                        counters,
                        level,
                        get_attribute(item, "start-value"),
                    )
                    self._list_marker = marker and "  " * (level - 1) + marker
                self._read_element(child, style, "")

    def _read_rows(self, parent: Element, style: Style) -> list[list[Cell]]:
        rows = []
        for child in parent:
            if get_local_name(child) != "table-row":
                rows += self._read_rows(child, style)
                continue
            cells: list[Cell] = []
            span_end = 0
            for cell in child:
                text = self.format_blocks(cell, style)
                values = self._styles.get_properties(
                    "table-cell", get_attribute(cell, "style-name")
                )
                fill = values.get("background-color", "").removeprefix("#")
                if get_local_name(cell) == "covered-table-cell":
                    direction = "left" if len(cells) < span_end else "above"
                    result = Cell(format_labelled("hidden", text), direction)
                else:
                    span_end = len(cells) + _get_count(cell, "number-columns-spanned")
                    text = text or get_attribute(cell, "value")
                    result = Cell(text, fill=fill * (fill not in ("transparent", "ffffff")))
                cells += [result] * self._count_repeats([result], cell, "number-columns-repeated")
            rows += [cells] * self._count_repeats(cells, child, "number-rows-repeated")
        return rows

    def _count_repeats(self, cells: list[Cell], element: Element, attribute: str) -> int:
        """Return a repeat count. The copies of `cells` count towards the limit on markup."""
        if (count := _get_count(element, attribute)) > 1:
            size = sum(len(cell.text) + _CELL_MARKUP_BYTES for cell in cells)
            self._repeated_bytes += (count - 1) * size
            unit = "bytes or more of repeated table cells"
            limits.check_limit(
                "unpacked_bytes", self._repeated_bytes, limits.MAX_MARKUP_BYTES, unit
            )
        return count

    def _read_comment(self, element: Element, is_range_end: bool) -> None:
        name = get_attribute(element, "name")
        if not is_range_end and name in self._range_names:
            self._open_comments[name] = element
            self._flow.start_anchor(name)
        elif (
            comment := self._open_comments.pop(name, None) if is_range_end else element
        ) is not None:
            anchor = self._flow.end_anchor(name)
            self._flow.add_anchored_block(
                format_comment(
                    self.format_blocks(comment),
                    comment.findtext("{*}creator"),
                    comment.findtext("{*}date"),
                    anchor=anchor,
                    is_reply=bool(get_attribute(comment, "parent-name")),
                    is_resolved=is_true(get_attribute(comment, "resolved")),
                )
            )

    def _read_change(self, element: Element, name: str, style: Style) -> None:
        change = self._changes.get(change_id := get_attribute(element, "change-id"))
        if change is None or not (label := _CHANGES.get(get_local_name(change))):
            return
        if author := change.findtext("{*}change-info/{*}creator"):
            label += f" by {author}"
        if name == "change-start":
            self._open_changes[change_id] = label
        elif name == "change-end":
            self._open_changes.pop(change_id, None)
        else:
            del self._changes[change_id]  # Otherwise a deletion that refers to itself never ends.
            self._add_text(self.format_blocks(change), Style(style.labels).add_label(label))

    def _read_shape(self, shape: Element, style: Style) -> None:
        if is_true(get_attribute(shape, "placeholder")):
            return
        if get_attribute(shape, "display") == "none":
            style = style.add_label("hidden")
        description = shape.findtext("{*}desc") or shape.findtext("{*}title") or ""
        images = [self._read_image(image) for image in shape.iterfind(_DRAW + "image")]
        # The children of a frame are alternatives. An image after an object is only its preview.
        bitmap = next((image for image in images if image and is_bitmap(image)), None)
        embedded = next(shape.iterchildren(_DRAW + "object", _DRAW + "object-ole"), None)
        if embedded is not None:
            if (text := self._format_object(embedded)).startswith("$"):
                self._add_text(text, style)
            elif text:
                self._flow.add_anchored_block(text)
            else:
                self._add_text(self._builder.add_unconverted("embedded object", description), style)
                self._add_text(self._builder.add_image(bitmap) if bitmap else "", style)
            return
        if images and shape.find("{*}table") is None:
            self._add_text(self._builder.add_image(bitmap or images[0], description), style)

        def read_content() -> None:
            for child in shape:
                if child.tag in (_DRAW + "text-box", _DRAW + "image"):
                    for block in child:
                        if get_local_name(block) != "binary-data":
                            self._read_element(block, style, "")
                elif not get_tag(child).endswith(("}title", "}desc", "-point", "contour-polygon")):
                    self._read_element(child, style, "")

        if text := self._flow.capture_blocks(read_content):
            self._flow.add_anchored_block(
                text if self._is_presentation else format_labelled("Text box", text)
            )
        elif get_local_name(shape) not in ("frame", "line"):
            marker = self._builder.add_unconverted("textless shape", description)
            self._add_text(marker * bool(description), style)

    def _read_image(self, image: Element) -> bytes | None:
        if encoded := image.findtext("{*}binary-data"):
            try:
                return base64.b64decode(encoded)
            except ValueError:
                return None
        return self._package.read_bytes(posixpath.normpath(get_attribute(image, "href")))

    def _format_object(self, element: Element) -> str:
        directory = posixpath.normpath(get_attribute(element, "href"))
        if (root := next(element.iterchildren("{*}math", "{*}document"), None)) is None:
            root = self._package.read_xml(f"{directory}/content.xml")
        if root is None:
            return ""
        if get_local_name(root) == "math":
            return f"${format_mathml(root)}$"
        return format_odf_chart(root)


def _get_count(element: Element, attribute: str) -> int:
    return max(1, min(parse_integer(get_attribute(element, attribute)), _MAX_REPEAT_COUNT))
