"""Reads the files that are embedded in a PDF."""

import contextlib
from collections.abc import Iterator

import pypdfium2 as pdfium
from pypdfium2 import raw

from foveate.media.converters.pdf.annotations import iter_annotations
from foveate.media.converters.pdf.document import open_page, read_string


def iter_embedded_files(document: pdfium.PdfDocument) -> Iterator[tuple[str, bytes]]:
    """Yield the name and bytes of the files of `document` and its annotations, once each.

    The bytes are empty for a reference to an external file.
    """
    seen = set()
    for attachment in _iter_attachments(document):
        data = b""
        with contextlib.suppress(pdfium.PdfiumError):
            data = bytes(attachment.get_data())
        name = read_string(raw.FPDFAttachment_GetName, attachment)
        if (key := (name, hash(data))) not in seen:
            seen.add(key)
            yield name, data


def _iter_attachments(document: pdfium.PdfDocument) -> Iterator[pdfium.PdfAttachment]:
    yield from map(document.get_attachment, range(document.count_attachments()))
    for number in range(1, len(document) + 1):
        with open_page(document, number) as page:
            for subtype, handle in iter_annotations(page):
                if subtype == raw.FPDF_ANNOT_FILEATTACHMENT and (
                    attachment := raw.FPDFAnnot_GetFileAttachment(handle)
                ):
                    yield pdfium.PdfAttachment(attachment, document)
