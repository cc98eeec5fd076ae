"""Converts DrawingML text, tables, images, SmartArt and embedded objects."""

import re
from collections import defaultdict
from collections.abc import Sequence

from foveate.media import formats
from foveate.media.converters.office.charts import format_chart
from foveate.media.converters.office.content_builder import ContentBuilder
from foveate.media.converters.office.equations import format_omml
from foveate.media.converters.office.list_numbers import format_bullet, format_list_number
from foveate.media.converters.office.markdown import (
    PLAIN,
    Cell,
    Span,
    Style,
    format_cells,
    format_labelled,
    format_spans,
    join_blocks,
)
from foveate.media.converters.office.package import (
    A,
    Element,
    M,
    Package,
    R,
    find_attribute,
    get_local_name,
    is_true,
    parse_integer,
)
from foveate.media.converters.office.symbols import decode_symbols
from foveate.media.formats import is_bitmap

_BULLET_TAGS = (A + "buNone", A + "buAutoNum", A + "buChar", A + "buBlip")
_NUMBER_FORMATS = {
    "alphaLc": "lowerLetter",
    "alphaUc": "upperLetter",
    "romanLc": "lowerRoman",
    "romanUc": "upperRoman",
    "circleN": "decimalEnclosedCircle",
}
_NUMBER_PUNCTUATION = {"ParenBoth": "({})", "ParenR": "{})", "Period": "{}.", "Minus": "{}-"}
_PRIVATE_USE_CHARACTERS = re.compile("[\uf020-\uf0ff]+")


class DrawingReader:
    """Converts the DrawingML elements of one part, whose relationships they use."""

    def __init__(self, package: Package, part_name: str, builder: ContentBuilder) -> None:
        self._package = package
        self._part_name = part_name
        self._builder = builder

    def format_text(self, body: Element | None, list_styles: Sequence[Element] = ()) -> str:
        """Return the paragraphs of a text body, one a line.

        Args:
            body: The element that contains the a:p elements.
            list_styles: The list styles that the body inherits, the nearest first.
        """
        if body is None:
            return ""
        list_styles = [*body.iterfind(A + "lstStyle"), *list_styles]
        lines = []
        counters: dict[int, tuple[tuple[str, int], int]] = {}
        for paragraph in body.iterfind(A + "p"):
            if not (text := format_spans(self._read_spans(paragraph)).strip()):
                continue
            level = min(parse_integer(find_attribute(paragraph, A + "pPr", "lvl")), 8)
            properties = paragraph.findall(A + "pPr")
            properties += [p for s in list_styles for p in s.iterfind(f"{A}lvl{level + 1}pPr")]
            bullet = next((b for p in properties for b in p.iterchildren(*_BULLET_TAGS)), None)
            previous = counters.get(level)
            counters = {depth: state for depth, state in counters.items() if depth < level}
            if bullet is None or bullet.tag == A + "buNone":
                marker = ""
            elif bullet.tag == A + "buAutoNum":
                scheme = bullet.get("type", ""), parse_integer(bullet.get("startAt"), 1)
                number = previous[1] + 1 if previous and previous[0] == scheme else scheme[1]
                counters[level] = scheme, number
                marker = _format_auto_number(number, scheme[0]) + " "
            else:
                fonts = (find_attribute(p, A + "buFont", "typeface") for p in properties)
                marker = format_bullet(bullet.get("char", ""), next(filter(None, fonts), "")) + " "
            lines.append("  " * level + marker + text)
        return "\n".join(lines)

    def format_image(self, element: Element, description: str = "") -> str:
        """Add the image of an a:blip or v:imagedata element, and return its marker."""
        return self._builder.add_image(self._read_target(element), description)

    def format_graphic(self, graphic_data: Element, description: str = "") -> str:
        """Convert an a:graphicData element that has a table, a chart, SmartArt or an object."""
        for child in graphic_data:
            match get_local_name(child):
                case "tbl":
                    return format_cells(
                        [
                            [self._read_cell(cell) for cell in row.iterfind(A + "tc")]
                            for row in child.iterfind(A + "tr")
                        ]
                    )
                case "chart":
                    target = self._package.get_target(self._part_name, child.get(R + "id"))
                    return format_chart(self._package, target, self._builder.unconverted)
                case "relIds":
                    return self.format_diagram(child)
                case "oleObj":
                    return self.format_object(child, child.find(f".//{A}blip"))
        return self._builder.add_unconverted("graphic", description)

    def format_object(self, element: Element, preview: Element | None) -> str:
        """Convert an OLE object if it is an office file, or else report it and add `preview`."""
        target = self._package.get_target(self._part_name, element.get(R + "id"))
        data, extension = self._package.read_bytes(target), formats.get_extension(target)
        if text := self._builder.read_embedded_document(data, extension):
            return format_labelled("Embedded document", text)
        program = element.get("progId") or element.get("ProgID") or ""
        kind = "legacy equation" if program.startswith("Equation") else "embedded object"
        marker = self._builder.add_unconverted(kind, program)
        image = None if preview is None else self._read_target(preview)
        return marker + (self._builder.add_image(image) if image and is_bitmap(image) else "")

    def format_diagram(self, relationship_ids: Element) -> str:
        """Convert the SmartArt that a dgm:relIds element references to a nested list."""
        target = self._package.get_target(self._part_name, relationship_ids.get(R + "dm"))
        if (root := self._package.read_xml(target)) is None:
            return self._builder.add_unconverted("SmartArt diagram")
        reader = DrawingReader(self._package, target, self._builder)
        texts = {
            point.get("modelId"): " ".join(reader.format_text(point.find("{*}t")).splitlines())
            for point in root.iterfind("{*}ptLst/{*}pt")
        }
        children = defaultdict[str | None, list[str | None]](list)
        connections = root.findall("{*}cxnLst/{*}cxn")
        for connection in sorted(connections, key=lambda c: parse_integer(c.get("srcOrd"))):
            if connection.get("type", "parOf") == "parOf":
                names = ("parTransId", "destId", "sibTransId")
                children[connection.get("srcId")] += map(connection.get, names)
        child_ids = {point_id for ids in children.values() for point_id in ids}
        # Roots come first. The other points follow so that a cycle cannot hide their text.
        stack = [(point_id, 0) for point_id in sorted(texts, key=child_ids.__contains__)][::-1]
        lines = []
        while stack:
            point_id, depth = stack.pop()
            if (text := texts.pop(point_id, None)) is not None:
                lines += [f"{'  ' * depth}- {text}"] if text else []
                stack += [(child, depth + bool(text)) for child in reversed(children[point_id])]
        lines += map(reader.format_image, root.iter(A + "blip"))
        if not lines:
            return self._builder.add_unconverted("SmartArt diagram")
        return format_labelled("Diagram", "\n".join(lines))

    def get_url(self, element: Element | None) -> str:
        """Return the URL that the r:id of a hyperlink element references, or ""."""
        relationship_id = "" if element is None else element.get(R + "id", "")
        relationship = self._package.get_relationships(self._part_name).get(relationship_id)
        return relationship.target if relationship and relationship.is_external else ""

    def _read_target(self, element: Element) -> bytes | None:
        relationship_id = element.get(R + "embed") or element.get(R + "id")
        return self._package.read_bytes(self._package.get_target(self._part_name, relationship_id))

    def _read_cell(self, cell: Element) -> Cell:
        for attribute, direction in (("hMerge", "left"), ("vMerge", "above")):
            if is_true(cell.get(attribute)):
                hidden_text = self.format_text(cell.find(A + "txBody"))
                return Cell(format_labelled("hidden", hidden_text), direction)
        images = map(self.format_image, cell.iter(A + "blip"))
        text = join_blocks([self.format_text(cell.find(A + "txBody")), *images], "\n")
        return Cell(text, fill=find_attribute(cell, f"{A}tcPr/{A}solidFill/*") or "")

    def _read_spans(self, paragraph: Element) -> list[Span]:
        spans, unconverted = [], self._builder.unconverted
        for child in paragraph:
            if child.tag in (A + "r", A + "fld"):
                spans.append(self._read_run(child))
            elif child.tag == A + "br":
                spans.append(("\n", PLAIN))
            elif equations := list(child.iter(M + "oMath")):
                spans += [(f"${format_omml(e, unconverted)}$", PLAIN) for e in equations]
            elif "".join(map(str, child.itertext())).strip():
                spans.append((self._builder.add_unconverted("unknown element"), PLAIN))
        return spans

    def _read_run(self, run: Element) -> Span:
        text, unconverted = run.findtext(A + "t") or "", self._builder.unconverted
        if (properties := run.find(A + "rPr")) is None:
            return decode_symbols(text, "", unconverted), PLAIN
        if font := find_attribute(properties, A + "sym", "typeface"):
            text = _PRIVATE_USE_CHARACTERS.sub(
                lambda match: decode_symbols(match[0], font, unconverted), text
            )
        latin_font = find_attribute(properties, A + "latin", "typeface") or ""
        # Strict files write the baseline as a percentage, such as "30%".
        baseline = parse_integer(properties.get("baseline", "").rstrip("%").partition(".")[0])
        return decode_symbols(text, latin_font, unconverted), Style(
            link=self.get_url(properties.find(A + "hlinkClick")),
            strike="~~" * (properties.get("strike", "noStrike") != "noStrike"),
            highlight="==" * (properties.find(A + "highlight") is not None),
            emphasis="**" * is_true(properties.get("b")) + "*" * is_true(properties.get("i")),
            script="^" if baseline > 0 else "_" if baseline < 0 else "",
        )


def _format_auto_number(number: int, scheme: str) -> str:
    text = format_list_number(number, _NUMBER_FORMATS.get(scheme[:7], "decimal"))
    template = next((t for end, t in _NUMBER_PUNCTUATION.items() if scheme.endswith(end)), "{}")
    return template.format(text)
