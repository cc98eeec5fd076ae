"""Reads an EPUB book in the order of its spine."""

import posixpath
from urllib.parse import unquote

from lxml import etree

from foveate.media.converters.office.content_builder import ContentBuilder
from foveate.media.converters.office.imported_parts import format_html
from foveate.media.converters.office.markdown import join_blocks
from foveate.media.converters.office.package import Package, find_attribute
from foveate.media.document_types import make_encrypted_error, make_missing_part_error
from foveate.media.text_encoding import decode_text


def read_epub(data: bytes, builder: ContentBuilder) -> list[str]:
    """Return the Markdown of the title, the authors and the chapters as one page.

    Raises:
        InvalidMediaError: If a chapter is encrypted, or the package document is missing.
    """
    package = Package(data)
    container = package.read_xml("META-INF/container.xml")
    root_name = find_attribute(container, ".//{*}rootfile", "full-path") or ""
    if (root := package.read_xml(root_name)) is None:
        raise make_missing_part_error("package document")
    encryption = package.read_xml("META-INF/encryption.xml")
    references = () if encryption is None else encryption.iter("{*}CipherReference")
    encrypted_names = {unquote(reference.get("URI", "")) for reference in references}
    items = {item.get("id"): item for item in root.iterfind("{*}manifest/{*}item")}
    blocks = [
        f"{label}: {element.text.strip()}"
        for name, label in (("title", "Title"), ("creator", "Author"))
        for element in root.iterfind("{*}metadata/{*}" + name)
        if element.text
    ]
    for reference in root.iterfind("{*}spine/{*}itemref"):
        item = items.get(reference.get("idref"), reference)
        part_name = _resolve_path(root_name, item.get("href", ""))
        if part_name in encrypted_names:
            raise make_encrypted_error()
        chapter = package.read_bytes(part_name)
        if not chapter:
            blocks.append(builder.add_unconverted("missing chapter"))
        elif item.get("media-type", "").startswith("image/"):
            blocks.append(builder.add_image(chapter))
        else:
            blocks.append(format_html(decode_text(chapter).text, builder, has_image_parts=True))
            document = etree.fromstring(chapter, etree.HTMLParser())
            for image in () if document is None else document.iter("img", "image"):
                source = image.get("src") or image.get("xlink:href") or image.get("href", "")
                if not source.startswith("data:"):
                    image_data = package.read_bytes(_resolve_path(part_name, source))
                    blocks.append(builder.add_image(image_data, source))
    return [join_blocks(blocks)]


def _resolve_path(part_name: str, reference: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(part_name), unquote(reference)))
