"""Reads word processor, presentation, spreadsheet and e-book files as Markdown."""

from foveate.media import formats
from foveate.media.converters.office.content_builder import ContentBuilder
from foveate.media.document_content import DocumentContent

_FORMAT_NAMES = {media_type: name for name, media_type in formats.OFFICE.items()}


def read_office_document(data: bytes, media_type: str) -> DocumentContent:
    """Read an office file with the reader for `media_type`.

    Raises:
        InvalidMediaError: If the file is encrypted.
    """
    if _is_spreadsheet(media_type):
        from foveate.media.converters.office.spreadsheets import read_spreadsheet

        return read_spreadsheet(data, media_type)
    builder = ContentBuilder()
    return builder.build_content(read_pages(data, media_type, builder))


def read_pages(data: bytes, media_type: str, builder: ContentBuilder) -> list[str]:
    """Return the Markdown of each page of an office file, and add its images to `builder`."""
    if _is_spreadsheet(media_type):
        return [builder.add_content(read_office_document(data, media_type))]
    match _FORMAT_NAMES.get(media_type):
        case "docx":
            from foveate.media.converters.office.word import read_word_document

            return read_word_document(data, builder)
        case "pptx":
            from foveate.media.converters.office.presentations import read_presentation

            return read_presentation(data, builder)
        case "odt" | "odp":
            from foveate.media.converters.office.odf import read_odf_document

            return read_odf_document(data, builder)
        case "rtf":
            from foveate.media.converters.office.rtf import read_rtf_document

            return read_rtf_document(data, builder)
        case "doc":
            from foveate.media.converters.office.binary_word import read_binary_document

            return read_binary_document(data, builder)
        case "ppt":
            from foveate.media.converters.office.binary_slides import read_binary_presentation

            return read_binary_presentation(data, builder)
        case "epub":
            from foveate.media.converters.office.epub import read_epub

            return read_epub(data, builder)
    raise ValueError(f"{media_type} is not an office format.")


def _is_spreadsheet(media_type: str) -> bool:
    return "spreadsheet" in media_type or "ms-excel" in media_type
