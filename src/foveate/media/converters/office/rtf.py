"""Reads a Rich Text Format document."""

import re
from contextlib import suppress

from lxml import etree

from foveate.media.converters.office.content_builder import ContentBuilder
from foveate.media.converters.office.equations import format_omml
from foveate.media.converters.office.list_numbers import format_bullet
from foveate.media.converters.office.markdown import (
    Style,
    format_comment,
    format_labelled,
    join_blocks,
)
from foveate.media.converters.office.package import Element, M
from foveate.media.converters.office.rtf_syntax import Control, Group, get_encoding, parse_rtf
from foveate.media.converters.office.symbols import decode_symbols
from foveate.media.converters.office.text_flow import FlatTextFlow
from foveate.media.converters.office.word_fields import FieldFilter, format_form_value

_CHARACTERS = {
    **dict.fromkeys(("line", "page", "column"), "\n"),
    **dict.fromkeys(("emspace", "enspace", "qmspace"), " "),
    "tab": "\t",
    "emdash": "—",
    "endash": "\N{EN DASH}",
    "bullet": "•",
    "lquote": "\u2018",
    "rquote": "\u2019",
    "ldblquote": "“",
    "rdblquote": "”",
    "chpgn": "[page number]",
    "chdate": "[current date]",
    "chtime": "[current time]",
}
_CHARACTER_PROPERTIES = {
    *("b", "i", "v", "f", "strike", "striked", "highlight"),
    *("deleted", "revised", "revauth", "revauthdel"),
}
_PARAGRAPH_PROPERTIES = {"intbl", "itap", "s", "outlinelevel", "ilvl", "ls"}
_SCRIPTS = {"super": 1, "sub": -1, "nosupersub": 0}
# Definitions, metadata, and duplicates for old readers.
_SKIPPED_GROUPS = {
    *("fonttbl", "colortbl", "stylesheet", "info", "listtable", "listoverridetable", "revtbl"),
    *("nonshppict", "nonesttables", "shprslt", "xe", "tc", "pn", "ftnsep", "ftnsepc", "filetbl"),
}
_OPTIONAL_CONTENT_GROUPS = {"fldinst", "shppict", "ud", "shpinst", "shpgrp", "do"}
_MARGIN_GROUP = re.compile(r"(header|footer)([lrf]?)")
_MARGIN_VARIANTS = {"l": " (even pages)", "f": " (first page)"}
_HEADING_NAME = re.compile(r"heading ([1-9]);", re.I)
_UNSET_FORM_VALUE = 25


def read_rtf_document(data: bytes, builder: ContentBuilder) -> list[str]:
    """Return the Markdown of an RTF file as one page."""
    root = parse_rtf(data)
    document = _Document(root)
    body = _StoryReader(document, builder).format_story(root, {})
    headers, footers = (document.margins[kind].values() for kind in ("header", "footer"))
    return [join_blocks([*headers, body, *document.notes, *footers])]


class _Document:
    """The tables that all stories use, and the stories that are displayed outside the body."""

    def __init__(self, root: Group) -> None:
        values = root.get_values()
        self.encoding = get_encoding(values, "cp1252")
        self.default_font = values.get("deff", 0)
        self.notes: list[str] = []
        self.margins: dict[str, dict[str, str]] = {"header": {}, "footer": {}}
        # A table can be wrapped in \upr, which has a legacy version and then a Unicode one.
        tables = {group.name: group for group in root.iter_groups()}
        font_table, styles, authors = (
            tables.get(n, Group()) for n in ("fonttbl", "stylesheet", "revtbl")
        )
        self.authors = [g.get_text(self.encoding).rstrip(";") for g in authors.iter_groups()]
        self.heading_levels = {
            style.get_values().get("s"): int(match[1])
            for style in styles.iter_groups()
            if (match := _HEADING_NAME.fullmatch(style.get_text(self.encoding).strip()))
        }
        # Braces around each font are optional, so an entry starts at each \f.
        entries = [Group()]
        for child in font_table.items:
            for item in child.items if isinstance(child, Group) else [child]:
                if isinstance(item, Control) and item.name == "f":
                    entries.append(Group())
                entries[-1].items.append(item)
        self.fonts = {
            entry.get_values()["f"]: (
                entry.get_text("cp1252").strip("; "),
                get_encoding(entry.get_values(), self.encoding),
            )
            for entry in entries[1:]
        }


class _StoryReader:
    """Converts the body, a header, a footer, a note, a comment or a text box."""

    def __init__(self, document: _Document, builder: ContentBuilder) -> None:
        self._document = document
        self._builder = builder
        self._flow = FlatTextFlow()
        self._fields = FieldFilter(self._flow, builder)
        self._list_marker: str | None = None
        self._row_layout: list[tuple[int, str]] = []
        self._merged_with = ""
        self._comment_author = ""

    def format_story(self, group: Group, state: dict[str, int]) -> str:
        self._read_items(group, state)
        return self._flow.finish_story().strip()

    def _format_substory(self, group: Group, state: dict[str, int]) -> str:
        font = {"f": state.get("f", self._document.default_font)}
        return _StoryReader(self._document, self._builder).format_story(group, font)

    def _read_items(self, group: Group, state: dict[str, int]) -> None:
        state = dict(state)
        for item in group.items:
            if isinstance(item, Group):
                self._read_group(item, state)
            elif isinstance(item, Control):
                self._read_control(item, state)
            else:
                self._fields.add_text(self._decode(item, state), self._get_style(state))

    def _decode(self, text: bytearray | str, state: dict[str, int]) -> str:
        number = state.get("f", self._document.default_font)
        font, encoding = self._document.fonts.get(number, ("", self._document.encoding))
        text = text if isinstance(text, str) else text.decode(encoding, "replace")
        return decode_symbols(text.replace("\0", ""), font, self._builder.unconverted)

    def _get_style(self, state: dict[str, int]) -> Style:
        style = Style(
            ("hidden",) * bool(state.get("v")),
            strike="~~" * bool(state.get("strike") or state.get("striked")),
            highlight="==" * bool(state.get("highlight")),
            emphasis="**" * bool(state.get("b")) + "*" * bool(state.get("i")),
            script=("", "^", "_")[state.get("script", 0)],
        )
        for flag, key, action in (
            ("revised", "revauth", "inserted"),
            ("deleted", "revauthdel", "deleted"),
        ):
            if state.get(flag):
                style = style.add_revision(
                    action, "".join(self._document.authors[state.get(key, 0) :][:1])
                )
        return style

    def _read_control(self, control: Control, state: dict[str, int]) -> None:
        name, value, _ = control
        if name in _CHARACTER_PROPERTIES or name in _PARAGRAPH_PROPERTIES:
            state[name] = value
        elif name in _CHARACTERS:
            self._fields.add_text(_CHARACTERS[name], self._get_style(state))
        elif name in _SCRIPTS or name in ("up", "dn"):
            state["script"] = _SCRIPTS.get(
                name, (value >= 4 or value == 1) * (1 if name == "up" else -1)
            )
        elif name in ("plain", "pard"):
            for key in (
                (*_CHARACTER_PROPERTIES, "script") if name == "plain" else _PARAGRAPH_PROPERTIES
            ):
                state.pop(key, None)
        elif name in ("par", "sect", "cell", "nestcell"):
            self._end_paragraph(state, {"cell": 1, "nestcell": 2}.get(name, 0))
        elif name in ("row", "nestrow"):
            self._flow.end_row(self._row_layout)
        elif name == "trowd":
            self._row_layout = []
        elif name in ("clvmrg", "clmrg"):
            self._merged_with = "above" if name == "clvmrg" else "left"
        elif name == "cellx":
            self._row_layout.append((value, self._merged_with))
            self._merged_with = ""

    def _end_paragraph(self, state: dict[str, int], cell_depth: int) -> None:
        depth = (
            1 if cell_depth == 1 else max(state.get("itap", 0), state.get("intbl", 0), cell_depth)
        )
        level = state.get("outlinelevel", 9)
        level = (
            level + 1 if 0 <= level < 9 else self._document.heading_levels.get(state.get("s"), 0)
        )
        marker, self._list_marker = self._list_marker, None
        if marker is None and state.get("ls") and not level:
            marker = "-"
            self._builder.add_unconverted("list number")
        indent = "  " * min(state.get("ilvl", 0), 8)
        self._flow.end_paragraph_at(depth, level, indent + marker if marker else "")
        if cell_depth:
            self._flow.end_cell()

    def _read_group(self, group: Group, state: dict[str, int]) -> None:
        document, style = self._document, Style(self._get_style(state).labels)
        match group.name:
            case "field":
                self._fields.begin_field()
                self._read_items(group, state)
                self._fields.end_field(self._get_style(state))
            case "fldrslt":
                self._fields.begin_result()
                self._read_items(group, state)
            case "formfield":
                self._fields.set_form_value(_read_form_value(group, document.encoding))
            case "listtext" | "pntext":
                text = _StoryReader(document, ContentBuilder()).format_story(group, {}).strip("*")
                is_bullet = len(text) == 1 and (not text.isalnum() or text == "o")
                self._list_marker = format_bullet(text, "") if is_bullet else text
            case "footnote":
                kind = "endnote-" * ("ftnalt" in group.get_values())
                number = sum(n.startswith("[^e") == bool(kind) for n in document.notes) + 1
                document.notes.append(f"[^{kind}{number}]: {self._format_substory(group, state)}")
                self._fields.add_text(f"[^{kind}{number}]", style)
            case "atrfstart":
                self._flow.start_anchor(group.get_text("ascii").strip())
            case "atnauthor":
                self._comment_author = group.get_text(document.encoding).strip()
            case "annotation":
                name = "".join(g.get_text("ascii").strip() for g in group.iter_groups("atnref"))
                text, anchor = self._format_substory(group, state), self._flow.end_anchor(name)
                self._flow.add_anchored_block(
                    format_comment(text, self._comment_author, None, anchor=anchor)
                )
            case "pict":
                properties = (
                    _read_shape_property(g, document.encoding) for g in group.iter_groups("sp")
                )
                description = dict(properties).get("wzDescription", "")
                self._fields.add_text(
                    self._builder.add_image(_read_image(group), description), style
                )
            case "object":
                program = "".join(g.get_text("cp1252") for g in group.iter_groups("objclass"))
                self._fields.add_text(
                    self._builder.add_unconverted("embedded object", program), style
                )
            case "shp" if not any(g.name in ("pict", "shptxt") for g in group.iter_groups()):
                self._builder.add_unconverted("textless shape")
                self._read_items(group, state)
            case "shptxt" | "dptxbxtext":
                self._flow.add_anchored_block(
                    format_labelled("Text box", self._format_substory(group, state))
                )
            case "sp":
                for image in group.iter_groups("pict"):
                    self._read_group(image, state)
                name, text = _read_shape_property(group, document.encoding)
                if name == "gtextUNICODE":
                    self._fields.add_text(format_labelled("WordArt", text), style)
            case "nesttableprops":
                outer_layout = self._row_layout
                self._read_items(group, state)
                self._row_layout = outer_layout
            case "upr":
                for unicode_version in group.iter_groups("ud"):
                    self._read_items(unicode_version, state)
            case "mmath":
                for equation in group.iter_groups("moMath"):
                    self._read_group(equation, state)
            case "moMath":
                self._add_math_children(root := etree.Element(M + "oMath"), group, state)
                self._fields.add_text(f"${format_omml(root, self._builder.unconverted)}$", style)
            case name if match := _MARGIN_GROUP.fullmatch(name):
                text = self._format_substory(group, state)
                label = f"Page {match[1]}{_MARGIN_VARIANTS.get(match[2], '')}"
                document.margins[match[1]].setdefault(text, format_labelled(label, text))
            case name if name not in _SKIPPED_GROUPS:
                if not group.is_optional or name in _OPTIONAL_CONTENT_GROUPS:
                    self._read_items(group, state)

    def _add_math_children(self, parent: Element, group: Group, state: dict[str, int]) -> None:
        """Rebuild OMML, which RTF stores with a group for each element."""
        for item in group.items:
            if isinstance(item, Group):
                name = item.name[1:] if item.name[:1] == "m" and item.name[1:] else "r"
                self._add_math_children(etree.SubElement(parent, M + name), item, state)
            elif not isinstance(item, Control):
                with suppress(ValueError):  # XML cannot contain control characters.
                    text = etree.SubElement(parent, M + "t").text = self._decode(item, {})
                    parent.set(M + "val", text.strip())


def _read_form_value(group: Group, encoding: str) -> str:
    values = group.get_values()
    for child in group.iter_groups():
        values |= child.get_values()
    value = values.get("ffres", _UNSET_FORM_VALUE)
    value = values.get("ffdefres", 0) if value == _UNSET_FORM_VALUE else value
    entries = [entry.get_text(encoding) for entry in group.iter_groups("ffl")]
    return format_form_value(values.get("fftype") == 1, value, entries)


def _read_shape_property(group: Group, encoding: str) -> tuple[str, str]:
    texts = {child.name: child.get_text(encoding) for child in group.iter_groups()}
    return texts.get("sn", "").strip(), texts.get("sv", "")


def _read_image(group: Group) -> bytes | None:
    binary = b"".join(item.data for item in group.items if isinstance(item, Control))
    try:
        return binary or bytes.fromhex("".join(group.get_text("ascii").split()))
    except ValueError:
        return None
