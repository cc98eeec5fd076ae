"""Converts a story of a Word document: the body, a header, a footer, a note or a comment."""

from collections.abc import Iterator
from typing import Protocol

from foveate.media.converters.office.content_builder import ContentBuilder
from foveate.media.converters.office.drawings import DrawingReader
from foveate.media.converters.office.equations import decode_sym_element, format_omml
from foveate.media.converters.office.imported_parts import format_alt_chunk
from foveate.media.converters.office.markdown import (
    PLAIN,
    Cell,
    Style,
    format_labelled,
)
from foveate.media.converters.office.package import (
    A,
    Element,
    M,
    Package,
    R,
    W,
    find_attribute,
    get_local_name,
    is_true,
    parse_integer,
)
from foveate.media.converters.office.symbols import decode_symbols
from foveate.media.converters.office.text_flow import TextFlow
from foveate.media.converters.office.word_fields import (
    FieldFilter,
    read_bound_value,
    read_form_value,
)
from foveate.media.converters.office.word_styles import Numbering, StyleSheet, get_value, is_enabled

_MAX_COLUMN_SPAN = 64
_CHARACTERS = {
    "tab": "\t",
    "ptab": "\t",
    "br": "\n",
    "cr": "\n",
    "noBreakHyphen": "-",
    "pgNum": "[page number]",
    **dict.fromkeys(("dayShort", "dayLong"), "[current day]"),
    **dict.fromkeys(("monthShort", "monthLong"), "[current month]"),
    **dict.fromkeys(("yearShort", "yearLong"), "[current year]"),
}
_REVISIONS = {
    "ins": "inserted",
    "del": "deleted",
    "moveFrom": "moved away",
    "moveTo": "moved here",
    "cellIns": "inserted",
    "cellDel": "deleted",
    "conflictIns": "inserted",
    "conflictDel": "deleted",
}
_REVISION_TAGS = [W + name for name in _REVISIONS]
_SHAPE_CONTAINERS = ("pic", "wsp", "wgp", "wpc", "lockedCanvas")
_VML_SHAPES = ("shape", "rect", "roundrect", "oval", "polyline", "arc", "curve")


class Annotations(Protocol):
    """Formats the notes and comments that a story references."""

    def format_note_reference(self, reference: Element) -> str:
        """Return the marker for a w:footnoteReference or w:endnoteReference element."""

    def format_comment(self, comment_id: str, anchor: str) -> str:
        """Return a comment on the text `anchor`, or "" if it was already formatted."""


class StoryReader:
    """Walks the elements of one story in document order."""

    def __init__(
        self,
        package: Package,
        part_name: str,
        builder: ContentBuilder,
        styles: StyleSheet,
        numbering: Numbering,
        annotations: Annotations,
    ) -> None:
        self._package = package
        self._part_name = part_name
        self._builder = builder
        self._styles = styles
        self._numbering = numbering
        self._annotations = annotations
        self._drawings = DrawingReader(package, part_name, builder)
        self._flow = TextFlow()
        self._fields = FieldFilter(self._flow, builder)
        self._add_text = self._fields.add_text
        self._paragraph_style_id = ""

    def format_blocks(self, container: Element, style: Style = PLAIN) -> str:
        """Return the Markdown of the children of `container`, whose text inherits `style`."""
        style_id = self._paragraph_style_id
        text = self._flow.capture_blocks(lambda: self._read_children(container, style))
        self._paragraph_style_id = style_id
        return text

    def _read_children(self, parent: Element, style: Style, font: str = "") -> None:
        for element in parent:
            name = get_local_name(element)
            if name in ("t", "delText", "instrText", "delInstrText"):
                text = decode_symbols(element.text or "", font, self._builder.unconverted)
                self._add_text(text, style)
            elif name == "r":
                run_format = self._styles.resolve_run(element, self._paragraph_style_id, style)
                self._read_children(element, *run_format)
            elif name == "p":
                self._read_paragraph(element, style)
            elif name in _CHARACTERS:
                self._add_text(_CHARACTERS[name], style)
            elif not name.endswith("Pr"):
                self._read_element(element, name, style)

    def _read_element(self, element: Element, name: str, style: Style) -> None:
        # Markers are not raised or emphasized with the run that contains them.
        marker_style = Style(style.labels)
        match name:
            case "tbl":
                rows = self._iter_children(element, W + "tr")
                self._flow.add_table(lambda: [self._read_row(row, style) for row in rows])
            case "sym":
                self._add_text(decode_sym_element(element, self._builder.unconverted), style)
            case "hyperlink":
                url = self._drawings.get_url(element)
                if url and (fragment := element.get(W + "anchor")):
                    url += f"#{fragment}"
                self._read_children(element, style._replace(link=url))
            case "sdt":
                self._read_content_control(element, style)
            case "fldChar":
                self._read_field_character(element, style)
            case "fldSimple":
                self._fields.begin_field(element.get(W + "instr", ""))
                self._fields.begin_result()
                self._read_children(element, style)
                self._fields.end_field(style)
            case "footnoteReference" | "endnoteReference":
                self._add_text(self._annotations.format_note_reference(element), marker_style)
            case "commentRangeStart":
                self._flow.start_anchor(element.get(W + "id", ""))
            case "commentRangeEnd" | "commentReference":
                anchor = self._flow.end_anchor(comment_id := element.get(W + "id", ""))
                self._flow.add_anchored_block(self._annotations.format_comment(comment_id, anchor))
            case "oMath":
                self._add_text(f"${format_omml(element, self._builder.unconverted)}$", marker_style)
            case "oMathPara":
                for index, equation in enumerate(element.iter(M + "oMath")):
                    self._add_text("\n" * bool(index), marker_style)
                    self._read_element(equation, "oMath", style)
            case "ruby":
                for base in element.iterfind(W + "rubyBase"):
                    self._read_children(base, style)
                for guide in element.iterfind(W + "rt"):
                    self._add_text(f"({self.format_blocks(guide)})", style)
            case "drawing" | "pict" | "object":
                self._read_drawing(element, marker_style, "")
            case "altChunk":
                target = self._package.get_target(self._part_name, element.get(R + "id"))
                self._flow.add_anchored_block(
                    format_alt_chunk(self._package, target, self._builder)
                )
            case "contentPart" | "subDoc":
                kind = "ink drawing" if name == "contentPart" else "linked document"
                self._add_text(self._builder.add_unconverted(kind), marker_style)
            case "background" | "fldData":
                pass
            case _ if name in _REVISIONS:
                self._read_children(element, _add_revision_label(style, element))
            case _:
                # Wrappers such as w:smartTag are transparent. Content of any other kind is counted.
                texts = [element.text, *(child.tail for child in element)]
                has_target = any(key.startswith(R) for key in element.attrib)
                if has_target or any(text and text.strip() for text in texts):
                    self._add_text(self._builder.add_unconverted("unknown element"), marker_style)
                self._read_children(element, style)

    def _read_paragraph(self, paragraph: Element, style: Style) -> None:
        self._flow.end_paragraph()
        properties = paragraph.find(W + "pPr")
        style_id = self._paragraph_style_id = get_value(properties, "pStyle") or ""
        heading_level, list_id, list_level = self._styles.resolve_paragraph(properties, style_id)
        marker, depth = "", 0
        if list_id and _is_counted(paragraph):
            marker, depth = self._numbering.advance_list(list_id, list_level, style_id)
        self._read_children(paragraph, style)
        self._flow.end_paragraph(heading_level, marker and "  " * depth + marker)

    def _read_field_character(self, element: Element, style: Style) -> None:
        match element.get(W + "fldCharType"):
            case "begin":
                self._fields.begin_field()
                for form_data in element.iterfind(W + "ffData"):
                    self._fields.set_form_value(read_form_value(form_data))
            case "separate":
                self._fields.begin_result()
            case "end":
                self._fields.end_field(style)

    def _read_content_control(self, control: Element, style: Style) -> None:
        properties, content = control.find(W + "sdtPr"), control.find(W + "sdtContent")
        texts = [] if content is None else list(content.iter(W + "t"))
        if properties is not None:
            main_part_name, _ = self._package.read_main_part()
            value = read_bound_value(self._package, main_part_name, properties)
            if value and not texts:
                self._add_text(value, style)
            elif value and value != "".join(text.text or "" for text in texts):
                for index, text in enumerate(texts):
                    text.text = "" if index else value
            elif is_enabled(properties.find(W + "showingPlcHdr")):
                style = style.add_label("placeholder")
            state = properties.find("{*}checkbox/{*}checked")
            if state is not None and not texts and control.find(f".//{W}sym") is None:
                self._add_text("☑" if any(map(is_true, state.values())) else "☐", style)
        if content is not None:
            self._read_children(content, style)

    def _read_row(self, row: Element, style: Style) -> list[Cell]:
        style = _add_revision_labels(style, row.find(W + "trPr"))
        cells = [Cell()] * min(
            parse_integer(get_value(row, "trPr", "gridBefore")), _MAX_COLUMN_SPAN
        )
        for cell in self._iter_children(row, W + "tc"):
            properties = cell.find(W + "tcPr")
            merged_with, fill, span = "", "", 1
            for child in () if properties is None else properties:
                name, value = get_local_name(child), child.get(W + "val")
                if name in ("vMerge", "hMerge") and value != "restart":
                    merged_with = "above" if name == "vMerge" else "left"
                elif name == "gridSpan":
                    span = min(parse_integer(value, 1), _MAX_COLUMN_SPAN)
                elif name == "shd" and child.get(W + "fill", "auto").lower() not in (
                    "auto",
                    "ffffff",
                ):
                    fill = child.get(W + "fill", "")
            text = self.format_blocks(cell, _add_revision_labels(style, properties))
            cells += [Cell(text, merged_with, fill)]
            cells += [Cell(merged_with="left")] * (span - 1)
        return cells

    def _iter_children(self, parent: Element, tag: str) -> Iterator[Element]:
        """Yield the rows of a table or the cells of a row, including those inside wrappers."""
        for child in parent:
            name = get_local_name(child)
            if child.tag == tag:
                yield child
            elif next(child.iter(tag), None) is not None:
                yield from self._iter_children(child, tag)
            elif not name.endswith(("Pr", "PrEx", "Grid")):
                self._read_element(child, name, PLAIN)

    def _read_drawing(self, element: Element, style: Style, description: str) -> None:
        """Read the images, text boxes and graphics under a DrawingML or VML element."""
        name = get_local_name(element)
        description = (
            find_attribute(element, "{*}docPr", "descr") or element.get("alt") or description
        )
        if name == "txbxContent":
            text = self.format_blocks(element, style)
            self._flow.add_anchored_block(format_labelled("Text box", text))
        elif name == "txBody":
            text = self._drawings.format_text(element)
            self._flow.add_anchored_block(format_labelled("Text box", text))
        elif name == "textpath":
            self._add_text(format_labelled("WordArt", element.get("string", "")), style)
        elif name == "blip" or (name == "imagedata" and element.get(R + "id")):
            self._add_text(self._drawings.format_image(element, description), style)
        elif name == "graphicData" and not any(
            get_local_name(child) in _SHAPE_CONTAINERS for child in element
        ):
            text = self._drawings.format_graphic(element, description)
            self._flow.add_anchored_block(
                format_labelled(", ".join(style.labels), text) if style.labels else text
            )
        elif element.find(W + "control") is not None:
            self._add_text(self._builder.add_unconverted("ActiveX control"), style)
        elif (embedded := _find_embedded_object(element)) is not None:
            preview = next(element.iter("{*}imagedata", A + "blip"), None)
            text = self._drawings.format_object(embedded, preview)
            if "\n" in text:
                self._flow.add_anchored_block(text)
            else:
                self._add_text(text, style)
        elif name == "contentPart":
            self._add_text(self._builder.add_unconverted("ink drawing"), style)
        elif (name == "wsp" or name in _VML_SHAPES) and _is_textless_shape(element):
            self._add_text(self._builder.add_unconverted("textless shape", description), style)
        elif name != "shapetype":
            for child in element:
                self._read_drawing(child, style, description)


def _add_revision_label(style: Style, revision: Element) -> Style:
    return style.add_revision(_REVISIONS[get_local_name(revision)], revision.get(W + "author"))


def _add_revision_labels(style: Style, properties: Element | None) -> Style:
    for revision in () if properties is None else properties.iterchildren(*_REVISION_TAGS):
        style = _add_revision_label(style, revision)
    return style


def _is_counted(paragraph: Element) -> bool:
    """Return whether a list paragraph has a number once the tracked changes are accepted."""
    if paragraph.find(f"{W}pPr/{W}sectPr") is not None and paragraph.find(f".//{W}r") is None:
        return False
    if (mark := paragraph.find(f"{W}pPr/{W}rPr")) is None:
        return True
    is_removed = next(mark.iterchildren(W + "del", W + "moveFrom"), None) is not None
    return not is_removed and not is_enabled(mark.find(W + "vanish"))


def _find_embedded_object(element: Element) -> Element | None:
    return next(element.iterchildren("{*}OLEObject", W + "objectEmbed", W + "objectLink"), None)


def _is_textless_shape(shape: Element) -> bool:
    """Return whether `shape` has neither text nor an image, and is not a horizontal rule."""
    is_rule = find_attribute(shape, f"*/{A}prstGeom", "prst") == "line" or any(
        key.endswith("}hr") for key in shape.attrib
    )
    content = shape.iter(W + "txbxContent", A + "blip", "{*}imagedata", "{*}textpath")
    return not is_rule and next(content, None) is None
