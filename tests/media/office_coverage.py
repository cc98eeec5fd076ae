"""Lists the words and numbers of an office file that are missing from its converted text.

It shares no code with the converters: it reads the package with the standard library, and the
cells of a workbook with openpyxl.
"""

import io
import re
import unicodedata
import zipfile
from datetime import date, datetime, timedelta
from xml.etree import ElementTree

import openpyxl
from pypdf._codecs import charset_encoding

_TOKEN = re.compile(r"(?:(?<![\w)%])-)?\d+(?:,\d{3}(?!\d))*(?:\.\d+)?(?:[eE][+-]\d+)?|[^\W\d_]+")
_CONTENT_PART = re.compile(
    r"word/(document|header|footer|footnotes|endnotes|comments)\d*\.xml"
    r"|ppt/(slides|notesSlides|comments)/[^/]+\.xml"
    r"|xl/(drawings|threadedComments)/[^/]+\.xml"
    r"|\w+/(charts/chart(Ex)?|diagrams/data)\d*\.xml"
    r"|(Object \d+/)?content\.xml"
)
# The parts whose content a notice of each kind accounts for.
_NOTICE_PARTS = {"chart": "charts/|Object ", "embedded object": "Object "}
_TEXT_TAGS = {"t", "delText", "text", "v", "pt"}
_SEPARATORS = {"p", "h", "br", "cr", "tab", "ins", "del", "moveFrom", "moveTo", "rt", "sdt"}
_SEPARATORS |= {"v", "pt", "text", "drawing", "pict", "hyperlink", "fldChar", "footnoteReference"}
_ODF_TEXT = "{urn:oasis:names:tc:opendocument:xmlns:text:1.0}"


def split_tokens(text):
    """Return the set of words, in lower case, and of signed numbers in `text`."""
    text = unicodedata.normalize("NFKC", text).replace("−", "-").lower()
    return {
        token if token[0].isalpha() else _round_number(token.replace(",", ""))
        for token in _TOKEN.findall(text)
    }


def find_missing_tokens(data, content):
    """Return the tokens of the package `data` that `content` neither contains nor reports."""
    output, missing = split_tokens(content.text), set()
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for name in filter(_CONTENT_PART.fullmatch, archive.namelist()):
            patterns = [
                _NOTICE_PARTS[kind] for kind in content.unconverted if kind in _NOTICE_PARTS
            ]
            if any(re.search(pattern, name) for pattern in patterns):
                continue
            root = ElementTree.fromstring(archive.read(name))
            text = _read_odf(root) if name.endswith("content.xml") else _read_ooxml(root, name)
            absent = split_tokens(text) - output
            if re.search("charts/|Object ", name):
                absent = {token for token in absent if not _is_reformatted(token, content)}
            missing |= absent
        if "xl/workbook.xml" in archive.namelist():
            missing |= _find_missing_cells(data, content, output)
    return missing


def _round_number(number):
    return float(f"{float(number):.14g}")


def _is_reformatted(token, content):
    """Return whether a number appears as a percentage or as a date."""
    if isinstance(token, str):
        return False
    if f"{_round_number(token * 100):g}%" in content.text:
        return True
    epochs = (date(1899, 12, 30), date(1904, 1, 1))
    return 0 < token < 1e5 and any(str(e + timedelta(int(token))) in content.text for e in epochs)


def _read_ooxml(element, part_name):
    name = element.tag.rpartition("}")[2]
    properties = element.find("{*}rPr")
    settings = "" if properties is None else ElementTree.tostring(properties, "unicode")
    is_notes_number = "notesSlides" in part_name and element.get("type") == "slidenum"
    # The letters of a symbol font are not what it displays.
    if name == "Fallback" or is_notes_number or re.search('"(Symbol|W..?.dings)', settings):
        return " "
    if name == "sym":
        values = {key.rpartition("}")[2]: value for key, value in element.items()}
        is_symbol = values.get("font") == "Symbol"
        return charset_encoding["/Symbol"][int(values["char"][-2:], 16)] if is_symbol else " "
    text = (element.text or "") * (name in _TEXT_TAGS) + "-" * (name == "noBreakHyphen")
    text += "".join(_read_ooxml(child, part_name) for child in element)
    is_marked = re.search('vertAlign|strike(?!="no)|vanish|baseline="-?[1-9]|hlinkClick', settings)
    return f" {text} " if name in _SEPARATORS or is_marked or "/math}" in element.tag else text


def _read_odf(element, is_in_paragraph=False):
    name = element.tag.rpartition("}")[2]
    if name in ("date", "page-number", "annotation-xml", "binary-data", "desc"):
        return " "
    is_in_paragraph |= element.tag in (_ODF_TEXT + "p", _ODF_TEXT + "h")
    parts = [element.text or ""] * is_in_paragraph
    for child in element:
        parts += [_read_odf(child, is_in_paragraph), *[child.tail or ""] * is_in_paragraph]
    return " ".join(parts)


def _find_missing_cells(data, content, output):
    values, formulas = (
        openpyxl.load_workbook(io.BytesIO(data), data_only=f) for f in (True, False)
    )
    missing = set()
    for sheet in values.worksheets:
        missing |= split_tokens(sheet.title) - output
        for cell in (cell for row in sheet.iter_rows() for cell in row):
            value, formula = cell.value, formulas[sheet.title][cell.coordinate].value
            # Excel stores a threaded comment again as a note, inside a message for old versions.
            if cell.comment and not cell.comment.text.startswith("[Threaded comment]"):
                missing |= split_tokens(cell.comment.text) - output
            if not value and str(formula).startswith("=") and formula in content.text:
                continue
            if isinstance(value, datetime):
                unsigned = {abs(token) for token in output if isinstance(token, float)}
                if value.day not in unsigned or not {value.year, value.year % 100} & unsigned:
                    missing.add(value.isoformat())
            elif value is not None or formula is not None:
                absent = split_tokens(str(formula if value is None else value)) - output
                is_percent = "%" in cell.number_format and isinstance(value, int | float)
                missing |= set() if is_percent and _round_number(value * 100) in output else absent
    return missing
