"""The converter for the kind "document". It selects the reader for each format."""

from foveate.core.attachments import Attachment, MediaRef
from foveate.core.notices import NoticeCode
from foveate.core.renditions import RenditionChange
from foveate.media import document_types, formats, limits
from foveate.media.converters import text
from foveate.media.document_content import DocumentContent
from foveate.media.rendition_builder import RenditionBuilder


def read_properties(attachment: Attachment, ref: MediaRef) -> MediaRef:
    """Check the size of HTML markup, and return `ref` unchanged."""
    if ref.media_type == document_types.HTML:
        limits.check_limit("source_bytes", ref.size, limits.MAX_MARKUP_BYTES, "bytes of markup")
    return ref


def add_renditions(builder: RenditionBuilder) -> None:
    """Add the document's text, images and members to `builder`."""
    from foveate.media.converters.document_pages import add_document

    ref = builder.ref
    if builder.fit:
        content = read_document(builder.data, ref)
    elif _is_binary(ref.media_type) or document_types.is_container(ref.media_type):
        message = f"does not accept {ref.media_type}. Pass fit=True to convert the file."
        raise builder.make_unsupported_error("document", message)
    else:
        content = text.extract_embedded_files(text.read_text(builder.data, ref.encoding))
    add_document(builder, content)


def read_document(data: bytes, ref: MediaRef) -> DocumentContent:
    """Read any file of the kind "document". The readers are imported on first use."""
    media_type = ref.media_type
    if media_type in formats.OFFICE.values():
        from foveate.media.converters.office import read_office_document

        content = read_office_document(data, media_type)
        message = "The document was sent as text, without its layout."
        content.changes.append(RenditionChange(NoticeCode.AS_TEXT, message))
        return content
    if media_type in document_types.ARCHIVE_TYPES:
        from foveate.media.converters.containers.archives import read_archive

        return read_archive(data, ref)
    if media_type == document_types.EMAIL:
        from foveate.media.converters.containers.mail import read_email

        return read_email(data)
    if media_type == document_types.OUTLOOK_MESSAGE:
        from foveate.media.converters.containers.outlook import read_outlook_message

        return read_outlook_message(data)
    if media_type == document_types.PARQUET:
        from foveate.media.tables import read_parquet_document

        return read_parquet_document(data)
    return _read_text_format(text.read_text(data, ref.encoding), media_type)


def _read_text_format(source: DocumentContent, media_type: str) -> DocumentContent:
    content = None
    if media_type == document_types.HTML:
        from foveate.media.converters.html import read_html

        content = read_html(source.text)
    elif media_type == document_types.NOTEBOOK:
        from foveate.media.converters.containers.notebooks import read_notebook

        content = read_notebook(source.text)
    # A page that a script draws, or an invalid notebook, is most useful as source text.
    if content is None or not content.text.strip():
        return text.extract_embedded_files(source)
    message = "The file was sent as Markdown, without its layout, scripts or styles."
    content.changes += [*source.changes, RenditionChange(NoticeCode.AS_TEXT, message)]
    return content


def _is_binary(media_type: str) -> bool:
    return media_type in formats.OFFICE.values() or media_type == document_types.PARQUET
