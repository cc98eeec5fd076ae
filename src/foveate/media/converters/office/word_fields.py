"""Computes the displayed value of Word fields, form fields and data-bound content controls."""

import re
from contextlib import suppress
from dataclasses import dataclass

from lxml import etree

from foveate.media.converters.office.content_builder import ContentBuilder
from foveate.media.converters.office.markdown import Style
from foveate.media.converters.office.package import Element, Package, W, parse_integer
from foveate.media.converters.office.symbols import decode_symbols
from foveate.media.converters.office.text_flow import TextFlow
from foveate.media.converters.office.word_styles import get_value, is_enabled

_ARGUMENT = re.compile(r'"([^"]*)"|(\S+)')
_PREFIX_MAPPING = re.compile(r"""xmlns:(\w+)=['"]([^'"]+)['"]""")
_INVISIBLE_FIELDS = {
    "",
    "XE",
    "TC",
    "TA",
    "RD",
    "SET",
    "ASK",
    "ADDIN",
    "PRIVATE",
    "ADVANCE",
    "IF",
    "FORMTEXT",
    "SHAPE",
    "EMBED",
}
_PAGE_FIELDS = {"PAGE": "[page number]", "NUMPAGES": "[page count]", "SECTIONPAGES": "[page count]"}
_PROPERTY_STORES = {
    "{6C3C8BC8-F283-45AE-878A-BAB7291924A1}": "core-properties",
    "{6668398D-A668-4E3E-A5EB-62B293D839F1}": "extended-properties",
}


@dataclass(slots=True)
class _Field:
    instruction: str = ""
    form_value: str | None = None
    is_in_result: bool = False
    has_result: bool = False
    url: str = ""


class FieldFilter:
    """Passes text to `flow`, without field codes and with the results that Word computes."""

    def __init__(self, flow: TextFlow, builder: ContentBuilder) -> None:
        self._flow = flow
        self._builder = builder
        self._fields: list[_Field] = []

    def add_text(self, text: str, style: Style) -> None:
        """Add text to the code of an open field, or else to the flow."""
        for field in reversed(self._fields):
            if not field.is_in_result:
                field.instruction += text  # The result of a nested field is an argument.
                return
            field.has_result |= bool(text.strip())
            if field.url:
                style = style._replace(link=field.url)
        self._flow.add_text(text, style)

    def begin_field(self, instruction: str = "") -> None:
        """Open a field. Text is part of its code until `begin_result`."""
        self._fields.append(_Field(instruction))

    def set_form_value(self, value: str) -> None:
        """Set the text that the innermost field, a form field, displays without a stored result."""
        for field in self._fields[-1:]:
            field.form_value = value

    def begin_result(self) -> None:
        """Record that the code of the innermost field is complete."""
        for field in self._fields[-1:]:
            field.is_in_result = True
            name, arguments = _split_instruction(field.instruction)
            if name == "HYPERLINK" and arguments and not arguments[0].startswith("\\"):
                field.url = arguments[0]

    def end_field(self, style: Style) -> str:
        """Close the innermost field and return its name, such as "REF"."""
        if not self._fields:
            return ""
        field = self._fields.pop()
        if not field.has_result and all(outer.is_in_result for outer in self._fields):
            self.add_text(self._format_missing_result(field), style)
        return _split_instruction(field.instruction)[0]

    def _format_missing_result(self, field: _Field) -> str:
        name, arguments = _split_instruction(field.instruction)
        if field.form_value is not None or name in _INVISIBLE_FIELDS:
            return field.form_value or ""
        if name == "SEQ" and "\\h" in arguments:
            return ""
        if name in ("MACROBUTTON", "GOTOBUTTON"):
            return " ".join(arguments[1:])
        if name == "SYMBOL":
            with suppress(ValueError, IndexError, OverflowError):
                code = int(arguments[0], 16 if arguments[0].lower().startswith("0x") else 10)
                font = arguments[arguments.index("\\f") + 1] if "\\f" in arguments else ""
                return decode_symbols(chr(code).encode().decode(), font, self._builder.unconverted)
        if name == "EQ":
            return f"[equation field: {field.instruction.strip()[2:].strip()}]"
        return (
            field.url
            or _PAGE_FIELDS.get(name)
            # The arguments are omitted, since they can be local paths or connection strings.
            or self._builder.add_unconverted("field without a stored result", name)
        )


def format_form_value(is_check_box: bool, value: int, entries: list[str]) -> str:
    """Return the state of a check box, or the entry of a drop-down list at the index `value`."""
    return "☐☑"[bool(value)] if is_check_box else "".join(entries[value:][:1])


def read_form_value(form_data: Element) -> str:
    """Return the value of the legacy form field that a w:ffData element describes."""
    if (box := form_data.find(W + "checkBox")) is not None:
        state = box.find(W + "checked")
        return "☑" if is_enabled(box.find(W + "default") if state is None else state) else "☐"
    entries = [entry.get(W + "val", "") for entry in form_data.iter(W + "listEntry")]
    index = get_value(form_data, "ddList", "result") or get_value(form_data, "ddList", "default")
    return format_form_value(False, parse_integer(index), entries)


def _split_instruction(instruction: str) -> tuple[str, list[str]]:
    name, *arguments = [quoted or bare for quoted, bare in _ARGUMENT.findall(instruction)] or [""]
    return name.upper(), arguments


def read_bound_value(package: Package, main_part_name: str, properties: Element) -> str:
    """Return the custom XML value that Word displays in a plain text content control, or ""."""
    binding = properties.find(W + "dataBinding")
    if binding is None or properties.find(W + "text") is None:
        return ""
    store_id = binding.get(W + "storeItemID", "").upper()
    part_names = package.find_targets("", _PROPERTY_STORES.get(store_id, "unknown"))
    for part_name in package.find_targets(main_part_name, "customXml"):
        item = package.read_related_xml(part_name, "customXmlProps")
        if item is not None and store_id in map(str.upper, item.values()):
            part_names.append(part_name)
    namespaces = dict(_PREFIX_MAPPING.findall(binding.get(W + "prefixMappings", "")))
    for part_name in part_names:
        with suppress(etree.LxmlError):
            if (root := package.read_xml(part_name)) is not None:
                return str(root.xpath(f"string({binding.get(W + 'xpath')})", namespaces=namespaces))
    return ""
