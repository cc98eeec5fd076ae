"""Reads the labels and data of an XFA form, which are stored as XML outside the pages."""

import ctypes
from collections import Counter
from collections.abc import Iterator
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import pypdfium2 as pdfium
from pypdfium2 import raw

from foveate.core.errors import InvalidMediaError

_DYNAMIC_FORM_NOTE = (
    "[This PDF is a dynamic XFA form. Its pages may be only a placeholder. Its layout and "
    "calculated values were not converted; its text and saved data follow.]"
)


def is_dynamic_form(document: pdfium.PdfDocument) -> bool:
    """Return whether a viewer replaces the pages of `document` with an XFA form."""
    return bool(document.get_formtype() == raw.FORMTYPE_XFA_FULL)


def read_form_text(document: pdfium.PdfDocument) -> str:
    """Return the XFA form of `document` as text, or "" if its pages contain everything.

    Raises:
        InvalidMediaError: If the form is dynamic and has neither readable text nor data.
    """
    root, is_dynamic = _parse_packets(document), is_dynamic_form(document)
    captions = {
        field.get("name", ""): _get_text(field.find("{*}caption"))
        for field in root.iterfind(".//{*}template//{*}field")
    }
    # A static form has its text on its pages.
    drawn = root.findall(".//{*}template//{*}draw/{*}value") if is_dynamic else []
    lines = [_get_text(value) for value in drawn if value.find("{*}image") is None]
    for data in root.iterfind(".//{*}datasets/{*}data"):
        lines += _iter_values(data, "", captions, includes_empty=is_dynamic)
    text = "\n".join(filter(None, lines))
    if is_dynamic and not text:
        raise InvalidMediaError(
            "The PDF is a dynamic XFA form without readable text or data. "
            "Open it in Adobe Reader and print it to a new PDF.",
            reason="unsupported_type",
        )
    return f"{_DYNAMIC_FORM_NOTE}\n{text}" if is_dynamic else text


def _parse_packets(document: pdfium.PdfDocument) -> Element:
    packets, size = [], ctypes.c_ulong()
    for index in range(raw.FPDF_GetXFAPacketCount(document)):
        raw.FPDF_GetXFAPacketContent(document, index, None, 0, size)
        buffer = ctypes.create_string_buffer(size.value)
        raw.FPDF_GetXFAPacketContent(document, index, buffer, size.value, size)
        packets.append(buffer.raw)
    root = Element("packets")
    # The packets are consecutive parts of one document, but some writers omit the enclosing ones.
    for candidates in ([b"".join(packets)], packets):
        for source in candidates:
            try:
                root.append(ElementTree.fromstring(source))
            except ElementTree.ParseError:
                continue
        if len(root):
            break
    return root


def _get_text(element: Element | None) -> str:
    return "" if element is None else " ".join(" ".join(element.itertext()).split())


def _iter_values(
    parent: Element, path: str, captions: dict[str, str], includes_empty: bool
) -> Iterator[str]:
    """Yield "path (caption): value" for each leaf and attribute below `parent`."""
    totals, seen = Counter(child.tag for child in parent), Counter[str]()
    for child in parent:
        seen[child.tag] += 1
        name = child.tag.rpartition("}")[2]
        child_path = path + name + (f"[{seen[child.tag]}]" if totals[child.tag] > 1 else "")
        label = f"{child_path} ({captions[name]})" if captions.get(name) else child_path
        for key, value in child.attrib.items():
            if not key.startswith("{") and key != "href":
                yield f"{child_path}.{key}: {value}"
        content_type = next((v for k, v in child.attrib.items() if k.endswith("contentType")), "")
        is_rich_text = child.find("{http://www.w3.org/1999/xhtml}body") is not None
        if content_type.startswith("image/"):
            yield f"{label}: [an image, which was not converted]"
        elif len(child) and not is_rich_text:
            yield from _iter_values(child, f"{child_path}.", captions, includes_empty)
        elif (value := _get_text(child)) or includes_empty:
            yield f"{label}: {value}".rstrip()
