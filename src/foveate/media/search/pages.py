"""Extracts the text of each page of a file, numbered as `look` numbers them."""

import re
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from foveate.core.attachments import MediaRef, Selection
from foveate.core.errors import FoveateError
from foveate.core.profile import WEB_IMAGE_TYPES, Sizing
from foveate.core.renditions import RenderConstraints
from foveate.media import ocr
from foveate.media.dispatch import convert_attachment, translate_errors
from foveate.media.document_content import FilePages
from foveate.media.rendition_builder import RenditionBuilder

_HEADING = re.compile(r"^(#{1,3}) +(\S.*)", re.M)
_PLAIN_TYPES = ("text/plain", "text/csv", "text/tab-separated-values")


@translate_errors
def extract_pages(data: bytes, ref: MediaRef, constraints: RenderConstraints) -> FilePages:
    """Return the text and the outline of a file. `constraints` determine the size of a page."""
    from foveate.media.converters.document_pages import DocumentPages, read_media_pages
    from foveate.media.converters.documents import read_document

    builder = RenditionBuilder(data, ref, constraints)
    if ref.kind == "pdf":
        from foveate.media.converters import pdf

        result = read_media_pages(data, ref)
        pdf.read_appendices(builder).append_texts_to(result)
        result.outline = pdf.read_outline(data)
    elif ref.kind == "document":
        pages, result = DocumentPages(builder), FilePages()
        pages.append_content(read_document(data, ref), ref)
        pages.append_texts_to(result)
        # In source code and logs, "#" starts a comment.
        for number, text in enumerate(
            result.texts if ref.media_type not in _PLAIN_TYPES else (), 1
        ):
            headings = _HEADING.findall(text or "")
            result.outline += [(len(marks) - 1, title, number) for marks, title in headings]
    else:
        result = read_media_pages(data, ref)
    return result


def recognize_pages(
    data: bytes, ref: MediaRef, constraints: RenderConstraints, numbers: Sequence[int]
) -> dict[int, str]:
    """Return the OCR text of the pages in `numbers`, except those that cannot be rendered."""
    profile = replace(
        constraints.profile,
        vision="yes",
        image_types=WEB_IMAGE_TYPES,
        sizing=Sizing(long_side=2000),
        max_images=20,
    )
    constraints, texts = replace(constraints, profile=profile, pdf_as="pages"), {}
    for number in numbers:
        with suppress(FoveateError):
            page_ref = replace(ref, selection=Selection(pages=(number,)))
            converted, blobs = convert_attachment(data, page_ref, constraints)
            if images := [blobs[r.sha256] for r in converted.renditions if r.kind == "image"]:
                texts[number] = "\n".join(map(ocr.recognize_text, images))
    return texts
