"""Reads the comments, drawings and form controls of an Office Open XML workbook."""

import re

from lxml import etree

from foveate.media.converters.office.charts import format_chart
from foveate.media.converters.office.package import (
    Element,
    Package,
    R,
    find_attribute,
    get_local_name,
    parse_integer,
)
from foveate.media.converters.office.spreadsheets.rendering import render_cell
from foveate.media.converters.office.spreadsheets.workbook import (
    MAX_ROW,
    Sheet,
    Workbook,
    format_address,
    mark_run,
    parse_range,
)

_ESCAPE = re.compile(r"_x([0-9A-Fa-f]{4})_")
_UNCONVERTED_RELATIONSHIPS = {
    "oleObject": "embedded object",
    "package": "embedded object",
    "control": "ActiveX control",
}
_CONTROL_LABELS = {"Checkbox": "Check box", "Radio": "Option button", "Drop": "Drop-down list"}


def decode_escapes(text: str) -> str:
    """Decode the `_x000D_` escapes of characters that XML cannot contain."""
    if "_x" not in text:
        return text
    decoded = _ESCAPE.sub(lambda match: chr(int(match[1], 16) or 32), text)
    return decoded.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class NoteReader:
    """Adds the content outside the cells to the notes of each sheet."""

    def __init__(
        self, package: Package, part_name: str, workbook: Workbook, names: dict[str, str]
    ) -> None:
        """Prepare to read the workbook at `part_name`, whose defined names are `names`."""
        self._package, self._workbook, self._names = package, workbook, names
        people = package.read_related_xml(part_name, "person")
        self._people = {
            person.get("id"): person.get("displayName", "")
            for person in (() if people is None else people)
        }
        for rich_value_part in package.find_targets(part_name, "richValueRel"):
            for image_part in package.find_targets(rich_value_part, "image"):
                workbook.add_image(package.read_bytes(image_part))

    def read_notes(self, sheet: Sheet, part_name: str) -> None:
        """Read the comments and drawings of the sheet at `part_name`."""
        self._read_comments(sheet, part_name)
        self.read_drawings(sheet, part_name)

    def read_threads(self, sheet: Sheet, part_name: str) -> set[str]:
        """Read the threaded comments of a sheet, and return the addresses that have one."""
        threads = self._package.read_related_xml(part_name, "threadedComment")
        addresses = set()
        for comment in () if threads is None else threads.iterfind("{*}threadedComment"):
            addresses.add(address := comment.get("ref", ""))
            label = "Resolved comment" if comment.get("done") in ("1", "true") else "Comment"
            sheet.add_note(
                "Reply" if comment.get("parentId") else label,
                comment.findtext("{*}text") or "",
                address,
                self._people.get(comment.get("personId"), ""),
            )
        return addresses

    def read_drawings(self, sheet: Sheet, part_name: str) -> None:
        """Read the charts, images, text boxes and controls of the sheet at `part_name`."""
        package = self._package
        for relationship in package.get_relationships(part_name).values():
            if kind := _UNCONVERTED_RELATIONSHIPS.get(relationship.type):
                self._workbook.unconverted[kind] += 1
        for drawing_part in package.find_targets(part_name, "drawing"):
            root = package.read_xml(drawing_part)
            for anchor in () if root is None else root:
                self._read_anchor(sheet, drawing_part, anchor)
        for vml_part in package.find_targets(part_name, "vmlDrawing"):
            self._read_controls(sheet, vml_part)

    def _read_comments(self, sheet: Sheet, part_name: str) -> None:
        threaded_addresses = self.read_threads(sheet, part_name)
        root = self._package.read_related_xml(part_name, "comments")
        if root is None:
            return
        authors = dict(enumerate(author.text or "" for author in root.iter("{*}author")))
        for comment in root.iter("{*}comment"):
            if (address := comment.get("ref", "")) not in threaded_addresses:
                text = "".join(run.text or "" for run in comment.iter("{*}t"))
                author = authors.get(parse_integer(comment.get("authorId")), "")
                sheet.add_comment(address, decode_escapes(text), author)

    def _read_anchor(self, sheet: Sheet, part_name: str, anchor: Element) -> None:
        package, workbook = self._package, self._workbook
        row, column = (anchor.findtext(f"{{*}}from/{{*}}{name}") for name in ("row", "col"))
        address = format_address(parse_integer(row) + 1, parse_integer(column) + 1) if row else ""
        for element in anchor.iter("{*}sp", "{*}pic", "{*}graphicFrame", "{*}contentPart"):
            description = find_attribute(element, "*/{*}cNvPr", "descr") or ""
            if get_local_name(element) == "sp":
                # A form control has a copy of its label here, and its state in the VML part.
                if element.find(".//{*}compatExt") is None:
                    sheet.add_note("Text box", _read_paragraphs(element) or description, address)
            elif get_local_name(element) == "pic":
                image_id = find_attribute(element, ".//{*}blip", R + "embed")
                label = workbook.add_image(
                    package.read_bytes(package.get_target(part_name, image_id))
                )
                sheet.add_note("Image", f"{label} {description}", address)
            elif chart_id := find_attribute(element, ".//{*}chart", R + "id"):
                chart_part = package.get_target(part_name, chart_id)
                chart = format_chart(package, chart_part, workbook.unconverted, self._read_cells)
                sheet.add_note("Drawing", f"{description}\n{chart}", address)
            elif diagram_id := find_attribute(element, ".//{*}relIds", R + "dm"):
                diagram = package.read_xml(package.get_target(part_name, diagram_id))
                if diagram is not None:
                    sheet.add_note("Diagram", _read_paragraphs(diagram), address)
            else:
                workbook.unconverted["drawing"] += 1

    def _read_controls(self, sheet: Sheet, part_name: str) -> None:
        # Excel writes unclosed <br> tags in VML, so the part may not be well-formed.
        parser = etree.XMLParser(recover=True, resolve_entities=False)
        data = (self._package.read_bytes(part_name) or b"<xml/>").replace(b"<br>", b" ")
        root = etree.fromstring(data, parser)
        for shape in () if root is None else root.iter("{*}shape"):
            control = shape.find("{*}ClientData")
            if control is None:
                # A shape without client data is an image in the page header or footer.
                if shape.find("{*}imagedata") is not None:
                    self._workbook.unconverted["header or footer image"] += 1
                continue
            kind = control.get("ObjectType", "")
            if kind in ("Note", "Pict"):
                continue
            words = "".join(map(str, shape.xpath("*[local-name()='textbox']//text()"))).split()
            if kind in ("Checkbox", "Radio"):
                state = (control.findtext("{*}Checked") or "").strip()
                words.insert(0, {"1": "☑", "2": "[mixed]"}.get(state, "☐"))
            elif kind in ("Drop", "List"):
                items = self._read_cells(control.findtext("{*}FmlaRange") or "", sheet) or []
                index = parse_integer(control.findtext("{*}Sel"))
                selected = items[index - 1] if 0 < index <= len(items) else f"item {index}"
                words.append(f"{selected} is selected" if index else "nothing is selected")
            elif kind in ("Spin", "Scroll"):
                words.append(f"value {control.findtext('{*}Val') or 0}")
            offsets = [parse_integer(n) for n in (control.findtext("{*}Anchor") or "").split(",")]
            address = format_address(offsets[2] + 1, offsets[0] + 1) if len(offsets) > 2 else ""
            sheet.add_note(_CONTROL_LABELS.get(kind, "Form control"), " ".join(words), address)

    def _read_cells(self, reference: str, default_sheet: Sheet | None = None) -> list[str] | None:
        """Return the text of each cell of a range, or None if it is too large or not one range."""
        reference = self._names.get(reference, reference).strip()
        name, _, cells = reference.rpartition("!")
        name = name.strip("'").replace("''", "'").lower()
        sheets = (sheet for sheet in self._workbook.sheets if sheet.name.lower() == name)
        sheet = next(sheets, None) if name else default_sheet
        if not sheet or not re.fullmatch(r"(?:\$?[A-Z]{1,3}\$?\d+:?){1,2}", cells):
            return None
        top, left, bottom, right = parse_range(cells)
        bottom = min(bottom, max(sheet.rows, default=0))
        if (bottom - top + 1) * (right - left + 1) > MAX_ROW:
            return None
        return [
            render_cell(*cell) if (cell := sheet.get_cell(row, column)) else ""
            for row in range(top, bottom + 1)
            for column in range(left, right + 1)
        ]


def _read_paragraphs(element: Element) -> str:
    """Return the DrawingML text under `element`, with a line for each paragraph."""
    lines = []
    for paragraph in element.iter("{*}p"):
        runs = []
        for run in paragraph.iter("{*}r", "{*}fld", "{*}br"):
            baseline = parse_integer(find_attribute(run, "{*}rPr", "baseline"))
            alignment = ("subscript", "superscript")[baseline > 0] if baseline else None
            is_struck = find_attribute(run, "{*}rPr", "strike") not in (None, "noStrike")
            text = "\n" if get_local_name(run) == "br" else run.findtext("{*}t") or ""
            runs.append(mark_run(text, is_struck, alignment))
        lines.append("".join(runs))
    return "\n".join(filter(None, lines))
