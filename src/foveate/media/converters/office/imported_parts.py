"""Converts the HTML, text and other files that a package contains as parts."""

import email
import email.policy

from foveate.media import formats
from foveate.media.converters.office.content_builder import ContentBuilder
from foveate.media.converters.office.markdown import join_blocks
from foveate.media.converters.office.package import Package
from foveate.media.document_content import DocumentContent
from foveate.media.text_encoding import decode_text


def format_alt_chunk(package: Package, part_name: str, builder: ContentBuilder) -> str:
    """Return the Markdown of an imported DOCX, RTF, HTML, MHTML or plain text part."""
    data = package.read_bytes(part_name) or b""
    media_type = _get_content_type(package, part_name)
    if data.startswith((b"PK", b"{\\rtf")):
        text = builder.read_embedded_document(data, "docx" if data.startswith(b"PK") else "rtf")
    elif media_type in ("message/rfc822", "multipart/related"):
        text = _format_mhtml(data, builder)
    elif "html" in media_type:
        text = format_html(decode_text(data).text, builder)
    else:
        text = decode_text(data).text.strip() if media_type == "text/plain" else ""
    return text or builder.add_unconverted("imported document")


def _get_content_type(package: Package, part_name: str) -> str:
    if (root := package.read_xml("[Content_Types].xml")) is None:
        return ""
    types = {
        (entry.get("PartName") or entry.get("Extension", "")).lower(): entry.get("ContentType")
        for entry in root
    }
    media_type = types.get(f"/{part_name.lower()}") or types.get(formats.get_extension(part_name))
    return formats.normalize_media_type(media_type)


def format_html(source: str, builder: ContentBuilder, has_image_parts: bool = False) -> str:
    """Return the Markdown of an HTML part. With `has_image_parts`, the caller adds its images."""
    from foveate.media.converters.html import read_html

    content = read_html(source) or DocumentContent("")
    if has_image_parts:
        del content.unconverted["linked image"]
    return builder.add_content(content)


def _format_mhtml(data: bytes, builder: ContentBuilder) -> str:
    blocks = []
    for part in email.message_from_bytes(data.lstrip(), policy=email.policy.default).walk():
        if not isinstance(payload := part.get_payload(decode=True), bytes):
            continue
        if part.get_content_maintype() == "image":
            blocks.append(builder.add_image(payload))
        elif part.get_content_subtype() in ("html", "plain"):
            source = decode_text(payload, part.get_content_charset()).text
            blocks.append(format_html(source, builder, has_image_parts=True))
        elif part.get_content_subtype() not in ("css", "xml"):
            blocks.append(builder.add_unconverted("embedded object"))
    return join_blocks(blocks)
