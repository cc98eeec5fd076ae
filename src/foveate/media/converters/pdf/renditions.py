"""Chooses how a PDF is sent, and reports what that representation lacks."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Sequence

import pypdfium2 as pdfium
from msgspec.structs import replace

from foveate.core.errors import InvalidMediaError
from foveate.core.notices import NoticeCode
from foveate.core.renditions import Rendition, RenditionChange
from foveate.media import formats
from foveate.media.converters.document_pages import DocumentPages
from foveate.media.converters.pdf import page_images, xfa
from foveate.media.converters.pdf.document import open_document, save_unencrypted
from foveate.media.converters.pdf.embedded_files import iter_embedded_files
from foveate.media.converters.pdf.page_text import (
    PageText,
    read_page_text,
)
from foveate.media.document_content import DocumentContent, Member, format_counts
from foveate.media.rendition_builder import RenditionBuilder, format_page_list

_PageReader = Callable[[int], PageText]

_SCAN_NOTE = "[This page is a scan or has no usable text layer, so its content was omitted.]"
_RESIDUAL_TEXT_NOTE = "[Text that was added to the page, such as a stamp, and is not its content:]"


def add_renditions(builder: RenditionBuilder) -> None:
    """Add the PDF to `builder` in the best representation that the model accepts.

    Raises:
        InvalidMediaError: If the PDF is an unreadable XFA form, or if `fit` is False and no
            sanitized copy can be made.
        UnsupportedModalityError: If only text can be sent and every page is a scan, or if the model
            accepts no PDFs and `fit` is False.
    """
    with open_document(builder.data) as document:
        page_count, selected = len(document), builder.selection.pages
        appendices = DocumentPages(builder, page_count)
        if max(selected) > page_count if selected else not builder.selection.region:
            _append_embedded_content(builder, appendices, document)
        numbers = builder.get_selected_pages(appendices.last_page)
        page_numbers = [number for number in numbers if number <= page_count]
        if page_numbers and not _try_add_native(builder, document):
            _add_converted(builder, document, page_numbers, appendices.last_page > page_count)
    appendices.add_selected(numbers[len(page_numbers) :])


def read_appendices(builder: RenditionBuilder) -> DocumentPages:
    """Return the pages of XFA data and embedded files that follow the PDF's own pages."""
    with open_document(builder.data) as document:
        appendices = DocumentPages(builder, len(document))
        _append_embedded_content(builder, appendices, document)
    return appendices


def _append_embedded_content(
    builder: RenditionBuilder, appendices: DocumentPages, document: pdfium.PdfDocument
) -> None:
    """Number the XFA data and the embedded files after the last page."""
    if form_text := xfa.read_form_text(document):
        message = "The XFA form was sent as text, without its layout or calculated values."
        content = DocumentContent(form_text, changes=[RenditionChange(NoticeCode.READ_AS, message)])
        appendices.append_content(content, builder.ref, "XFA form data")
    appendices.append_members([Member(name, data) for name, data in iter_embedded_files(document)])


def _try_add_native(builder: RenditionBuilder, document: pdfium.PdfDocument) -> bool:
    if builder.has_selection or builder.constraints.pdf_as != "best":
        return False
    if not builder.profile.pdf:
        if builder.fit:
            return False
        raise builder.make_unsupported_error(
            "pdf", "does not accept PDFs. Pass fit=True to convert the file."
        )
    rendition = Rendition("pdf", "", formats.PDF, 0, pages=len(document))
    if builder.fit and builder.find_limit_error(rendition):
        return False
    data, has_removals = _make_native_copy(builder.data, document)
    if not data and not builder.fit:
        message = "The PDF's hidden content cannot be removed. Pass fit=True to convert the file."
        raise InvalidMediaError(message, reason="corrupt")
    if not data or not builder.try_add_native(replace(rendition, size=len(data)), data):
        return False
    if builder.ref.locked or pdfium.raw.FPDF_GetSecurityHandlerRevision(document) != -1:
        builder.record_change(NoticeCode.DECRYPTED, "The PDF was sent without its encryption.")
    if has_removals:
        message = "Metadata, and any bookmarks, scripts and alt text, were removed from the PDF."
        builder.record_change(NoticeCode.METADATA_REMOVED, message)
    return True


def _make_native_copy(source: bytes, document: pdfium.PdfDocument) -> tuple[bytes, bool]:
    """Return the sanitized copy, which is empty on failure, and whether anything was removed."""
    from foveate.media.converters.pdf.native_copy import NativeCopy

    try:
        # pdfium repairs and decrypts the file, so the copy has the objects that guardrails scan.
        normalized = save_unencrypted(document)
        copy = NativeCopy(normalized)
        if copy.has_actual_text or copy.has_fields:
            probe = NativeCopy(normalized, max_actual_text=0) if copy.has_actual_text else copy
            if _has_unscanned_words(source, probe.data):
                return b"", False
        with open_document(copy.data) as reopened:
            return copy.data if len(reopened) == len(document) else b"", copy.has_removals
    except MemoryError:
        raise
    except Exception:  # pypdf rejects some malformed objects that pdfium can still render.
        return b"", False


def _has_unscanned_words(source: bytes, copy: bytes) -> bool:
    """Return whether the text of `copy` has words that the text of `source` lacks.

    Replacement text can conceal glyphs, and fields with the same name can conceal a value.
    """
    with open_document(source) as source_document, open_document(copy) as copy_document:
        for number in range(1, len(source_document) + 1):
            scanned = read_page_text(source_document, number).text
            exposed = read_page_text(copy_document, number).text
            if any(word not in scanned for word in re.findall(r"[A-Za-z0-9]{4,}", exposed)):
                return True
    return False


def _add_converted(
    builder: RenditionBuilder,
    document: pdfium.PdfDocument,
    numbers: Sequence[int],
    has_other_content: bool,
) -> None:
    supports_images = builder.supports_images and builder.constraints.pdf_as != "text"
    if not supports_images:
        builder.reject_region()
    # Text extraction modifies the document, so it uses its own.
    with open_document(builder.data) as text_document:
        read_page = functools.cache(functools.partial(read_page_text, text_document))
        if (
            supports_images
            and not builder.selection.text_only
            and (builder.has_selection or page_images.can_fit_page_images(builder, len(numbers)))
        ):
            builder.add_pages(numbers, functools.partial(_add_image, builder, document, read_page))
            if builder.has_selection or not builder.omitted:
                message = "The PDF was sent as images of its pages, with their text."
                builder.record_change(NoticeCode.AS_PAGES, message)
                return
            builder.reset()
        if not supports_images and not has_other_content:
            _require_text(builder, numbers, read_page)
        _add_texts(builder, document if supports_images else None, numbers, read_page)


def _require_text(
    builder: RenditionBuilder, numbers: Sequence[int], read_page: _PageReader
) -> None:
    # Guardrails request text explicitly, and must scan the stamps and comments of a scan too.
    accepts_scans = builder.constraints.pdf_as == "text"
    if not any(p.text and (accepts_scans or not p.is_scan) for p in map(read_page, numbers)):
        raise builder.make_unsupported_error(
            "pdf",
            "can only be sent this PDF's text, but the pages are scans or have no usable text "
            "layer. Choose a model that supports images, or run OCR on the file first.",
        )


def _add_texts(
    builder: RenditionBuilder,
    document: pdfium.PdfDocument | None,
    numbers: Sequence[int],
    read_page: _PageReader,
) -> None:
    """Add each page as text. A scan is rendered from `document`, or omitted if that is None."""
    omitted_scans: list[int] = []
    incomplete_pages: list[int] = []

    def add_page(number: int) -> None:
        page, label = read_page(number), _format_label(builder, number)
        if page.text and not page.is_scan:
            builder.add_text(page.format_with_omissions().encode(), label)
            message = "The PDF was sent as text, without its layout or figures."
            builder.record_change(NoticeCode.AS_TEXT, message)
            incomplete_pages.extend([number] * bool(page.unconverted))
        elif document is not None:
            _add_image(builder, document, read_page, number)
            message = "Pages that are scans or have no usable text layer were sent as images."
            builder.record_change(NoticeCode.AS_PAGES, message)
        else:
            note = _SCAN_NOTE if page.is_scan else "[This page is blank.]"
            builder.add_text(f"{note}\n{_format_scan_text(page)}".strip().encode(), label)
            omitted_scans.append(number)

    builder.add_pages(numbers, add_page)
    if omitted_scans:
        message = f"Omitted for having no usable text layer: {format_page_list(omitted_scans)}."
        builder.record_change(NoticeCode.PAGES_WITHOUT_TEXT, message)
    if incomplete_pages:
        counts = sum((read_page(number).unconverted for number in incomplete_pages), Counter[str]())
        builder.record_change(
            NoticeCode.UNCONVERTED,
            f"Not included in the text: {format_counts(counts)}, "
            f"on {format_page_list(incomplete_pages)}.",
        )


def _format_label(builder: RenditionBuilder, number: int) -> str:
    return f"page {number} of {builder.ref.pages}"


def _format_scan_text(page: PageText) -> str:
    return page.text and f"{_RESIDUAL_TEXT_NOTE}\n{page.text}"


def _add_image(
    builder: RenditionBuilder, document: pdfium.PdfDocument, read_page: _PageReader, number: int
) -> None:
    """Add an image of page `number`, and its text unless a region is selected."""
    label = _format_label(builder, number)
    page_images.add_page_image(builder, document, number, label)
    if builder.selection.region:
        return
    page = read_page(number)
    text = (_format_scan_text(page) if page.is_scan else page.text).encode()
    # The first page's image is sent even if its text does not fit with it.
    if len(builder.parts) > 1 or not builder.find_limit_error(Rendition("text", "", "", len(text))):
        builder.add_text(text, f"text of {label}")
    else:
        message = f"The text of {label} did not fit beside its image."
        builder.record_change(NoticeCode.TEXT_OMITTED, message)
