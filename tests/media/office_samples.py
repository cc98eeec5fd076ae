"""Builds small Word, PowerPoint and OpenDocument packages from XML fragments."""

import io
import zipfile

from foveate.media import formats
from foveate.media.converters.office import read_office_document

OOXML = "http://schemas.openxmlformats.org/"
MICROSOFT = "http://schemas.microsoft.com/office/"
NAMESPACES = " ".join(
    f'xmlns:{prefix}="{uri}"'
    for prefix, uri in {
        "a": OOXML + "drawingml/2006/main",
        "c": OOXML + "drawingml/2006/chart",
        "cx": MICROSOFT + "drawing/2014/chartex",
        "dgm": OOXML + "drawingml/2006/diagram",
        "m": OOXML + "officeDocument/2006/math",
        "mc": OOXML + "markup-compatibility/2006",
        "o": "urn:schemas-microsoft-com:office:office",
        "p": OOXML + "presentationml/2006/main",
        "r": OOXML + "officeDocument/2006/relationships",
        "v": "urn:schemas-microsoft-com:vml",
        "w": OOXML + "wordprocessingml/2006/main",
        "w14": MICROSOFT + "word/2010/wordml",
        "w15": MICROSOFT + "word/2012/wordml",
        "wp": OOXML + "drawingml/2006/wordprocessingDrawing",
        "wps": MICROSOFT + "word/2010/wordprocessingShape",
        "x": "urn:example:unknown",
    }.items()
)
ODF_NAMESPACES = 'xmlns:dc="http://purl.org/dc/elements/1.1/" ' + " ".join(
    f'xmlns:{name.partition("ing")[0]}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
    for name in ("office", "text", "table", "style", "drawing", "chart", "form", "presentation")
)
_WORD_TYPE = "application/vnd.openxmlformats-officedocument.wordprocessingml."
_EXTENSION_TYPES = {
    "rels": "application/vnd.openxmlformats-package.relationships+xml",
    "xml": "application/xml",
    "html": "text/html",
    "mht": "message/rfc822",
    "txt": "text/plain",
}


def make_zip(parts):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def make_xml(tag, content, attributes=""):
    return f"<{tag} {NAMESPACES} {attributes}>{content}</{tag}>"


def make_relationships(entries):
    items = "".join(
        f'<Relationship Id="{key}" Type="{OOXML}officeDocument/2006/relationships/{kind}" '
        f'Target="{target}"' + (' TargetMode="External"/>' if "://" in target else "/>")
        for key, kind, target in entries
    )
    return f'<Relationships xmlns="{OOXML}package/2006/relationships">{items}</Relationships>'


def make_docx(body, **related):
    """Each keyword is a relationship id. Its value is (type, target, content) or, for a
    WordprocessingML part whose type is the id, the XML inside the root."""
    parts, entries = {"word/document.xml": make_xml("w:document", f"<w:body>{body}</w:body>")}, []
    types = {"document.xml": "document.main"}
    for key, value in related.items():
        if isinstance(value, str):
            root = {"header": "hdr", "footer": "ftr"}.get(key, key)
            value, types[f"{key}.xml"] = (key, f"{key}.xml", make_xml(f"w:{root}", value)), key
        entries.append((key, *value[:2]))
        if value[2:]:
            parts[f"word/{value[1]}"] = value[2]
    content_types = [
        *(f'<Default Extension="{e}" ContentType="{t}"/>' for e, t in _EXTENSION_TYPES.items()),
        *(
            f'<Override PartName="/word/{name}" ContentType="{_WORD_TYPE}{kind}+xml"/>'
            for name, kind in types.items()
        ),
    ]
    return make_zip(
        {
            "[Content_Types].xml": f'<Types xmlns="{OOXML}package/2006/content-types">'
            f"{''.join(content_types)}</Types>",
            "_rels/.rels": make_relationships([("main", "officeDocument", "word/document.xml")]),
            "word/_rels/document.xml.rels": make_relationships(entries),
            **parts,
        }
    )


def make_odf(kind, body, styles="", parts=None):
    content = (
        f'<office:document-content {ODF_NAMESPACES} xmlns:xlink="http://www.w3.org/1999/xlink">'
        f"<office:automatic-styles>{styles}</office:automatic-styles>"
        f"<office:body><office:{kind}>{body}</office:{kind}></office:body>"
        "</office:document-content>"
    )
    media_type = f"application/vnd.oasis.opendocument.{kind}"
    return make_zip({"mimetype": media_type, "content.xml": content, **(parts or {})})


def make_run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def make_paragraph(content, properties=""):
    content = content if content.startswith("<") else make_run(content)
    return f"<w:p><w:pPr>{properties}</w:pPr>{content}</w:p>"


def make_cell(content, properties=""):
    content = content if content.startswith("<") else make_paragraph(content)
    return f"<w:tc><w:tcPr>{properties}</w:tcPr>{content}</w:tc>"


def make_table(*rows):
    return "<w:tbl>" + "".join(f"<w:tr>{''.join(row)}</w:tr>" for row in rows) + "</w:tbl>"


def make_field(instruction, result=None, form_data=""):
    form_data = form_data and f"<w:ffData>{form_data}</w:ffData>"
    separator = '<w:r><w:fldChar w:fldCharType="separate"/></w:r>'
    return (
        f'<w:r><w:fldChar w:fldCharType="begin">{form_data}</w:fldChar></w:r>'
        f'<w:r><w:instrText xml:space="preserve">{instruction}</w:instrText></w:r>'
        + ("" if result is None else separator + make_run(result))
        + '<w:r><w:fldChar w:fldCharType="end"/></w:r>'
    )


def make_drawing(content):
    graphic = f"<a:graphic><a:graphicData>{content}</a:graphicData></a:graphic>"
    return f"<w:r><w:drawing><wp:inline>{graphic}</wp:inline></w:drawing></w:r>"


def save_document(document):
    document.save(buffer := io.BytesIO())
    return buffer.getvalue()


def read_document(data, extension="docx"):
    return read_office_document(data, formats.OFFICE[extension])
