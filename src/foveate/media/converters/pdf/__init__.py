"""Converts PDFs: native if the model accepts them, else page images with text, else text only."""

from foveate.media.converters.pdf.document import decrypt_document, read_outline, read_properties
from foveate.media.converters.pdf.page_text import extract_page_texts
from foveate.media.converters.pdf.renditions import add_renditions, read_appendices

__all__ = [
    "add_renditions",
    "decrypt_document",
    "extract_page_texts",
    "read_appendices",
    "read_outline",
    "read_properties",
]
