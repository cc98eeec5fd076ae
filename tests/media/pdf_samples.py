"""Generated PDFs with positioned text, scans, forms and edited objects."""

import io

import pypdf
from PIL import Image, ImageDraw, ImageFont
from pypdf import generic
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

SCANNED_LINES = [f"Clause {n}: the tenant pays {n * 37} euros on the first day" for n in range(25)]


def draw_pdf(*page_painters):
    """Return a PDF with one 600x800 page for each function, which receives the canvas."""
    canvas = Canvas(buffer := io.BytesIO(), pagesize=(600, 800), invariant=True)
    for paint_page in page_painters:
        paint_page(canvas)
        canvas.showPage()
    canvas.save()
    return buffer.getvalue()


def place_text(*items):
    """Return a page painter that draws each `(x, y, text)` in order."""

    def paint_page(canvas):
        for x, y, text in items:
            canvas.drawString(x, y, text)

    return paint_page


def draw_scan(canvas, lines=SCANNED_LINES):
    """Fill the page with an image of `lines`, whose baselines are at y = 680, 660 and so on."""
    image, font = Image.new("L", (600, 800), 255), ImageFont.load_default(12)
    for index, line in enumerate(lines):
        ImageDraw.Draw(image).text((70, 120 + 20 * index), line, 0, font, anchor="ls")
    canvas.drawImage(ImageReader(image), 0, 0, 600, 800)


def to_pdf_object(writer, value):
    """Convert Python values. A string that starts with "/" is a name, and a tuple is a stream."""
    match value:
        case generic.PdfObject():
            return value
        case (dict() as entries, bytes() as data) if isinstance(value, tuple):
            stream = generic.DecodedStreamObject()
            stream.update(to_pdf_object(writer, entries))
            stream.set_data(data)
            return writer._add_object(stream)
        case dict():
            return generic.DictionaryObject(
                {generic.NameObject(f"/{k}"): to_pdf_object(writer, v) for k, v in value.items()}
            )
        case list():
            return generic.ArrayObject(to_pdf_object(writer, item) for item in value)
        case bool():
            return generic.BooleanObject(value)
        case int():
            return generic.NumberObject(value)
    return (generic.NameObject if value.startswith("/") else generic.TextStringObject)(value)


def edit_pdf(data, *, catalog=None, page=None, resources=None, annotations=(), content=b""):
    """Add entries to the catalog, and entries, annotations and `content` to the first page."""
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(data))
    first_page = writer.pages[0]
    page = dict(page or {})
    if content:
        page["Contents"] = ({}, first_page.get_contents().get_data() + b"\n" + content)
    if annotations:
        page["Annots"] = [
            writer._add_object(to_pdf_object(writer, {"Rect": [72, 500, 300, 520]} | annotation))
            for annotation in annotations
        ]
    writer.root_object.update(to_pdf_object(writer, catalog or {}))
    first_page.update(to_pdf_object(writer, page))
    first_page["/Resources"].update(to_pdf_object(writer, resources or {}))
    writer.write(buffer := io.BytesIO())
    return buffer.getvalue()


def make_form_xobject(text):
    font = {"Type": "/Font", "Subtype": "/Type1", "BaseFont": "/Helvetica"}
    entries = {"Subtype": "/Form", "BBox": [0, 0, 228, 20], "Resources": {"Font": {"F": font}}}
    return entries, b"BT/F 10 Tf 2 5 Td(%s)Tj ET" % text.encode()


def embed_files(data, files):
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(data))
    for name, content in files.items():
        writer.add_attachment(name, content)
    writer.write(buffer := io.BytesIO())
    return buffer.getvalue()


def dump_objects(data):
    """Return the file's bytes, followed by every object's strings and decoded stream data."""
    reader, parts = pypdf.PdfReader(io.BytesIO(data)), [data]
    for number in reader.xref[0]:
        value = reader.get_object(number)
        parts.append(repr(value).encode())
        if isinstance(value, generic.StreamObject):
            parts.append(value.get_data())
            if value.get("/Subtype") != "/Image" and b"BT" in value.get_data():
                parts.append(repr(generic.ContentStream(value, reader).operations).encode())
    return b"\n".join(parts)
