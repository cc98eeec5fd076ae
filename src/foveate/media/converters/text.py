"""Reads text files, and the files that are embedded in them as base64."""

from foveate.core.notices import NoticeCode
from foveate.core.renditions import RenditionChange
from foveate.media.base64_files import replace_embedded_files
from foveate.media.document_content import DocumentContent
from foveate.media.formats import is_bitmap
from foveate.media.text_encoding import decode_text


def read_text(data: bytes, declared_encoding: str | None = None) -> DocumentContent:
    """Decode `data` and report any doubt about the result. Embedded files remain in the text."""
    text, encoding, is_guessed = decode_text(data, declared_encoding)
    content = DocumentContent(text)
    if is_guessed:
        message = (
            f"The text is not UTF-8, and its encoding was guessed to be {encoding}. If symbols or "
            "accented letters are wrong, attach the file with the correct encoding=."
        )
        content.changes.append(RenditionChange(NoticeCode.DECODED, message, notifies_model=True))
    if "\ufffd" in text:
        message = f"Bytes that are not valid {encoding} appear as U+FFFD. Check encoding=."
        content.changes.append(RenditionChange(NoticeCode.UNREADABLE, message, notifies_model=True))
    return content


def extract_embedded_files(content: DocumentContent) -> DocumentContent:
    """Move base64 files from the text to `content.files`, leaving a marker for each.

    A model cannot read base64, and a photo's metadata would reach the vendor in it.
    """
    numbers: dict[bytes, int] = {}
    other_numbers: dict[bytes, int] = {}
    for data in content.files:
        known = numbers if is_bitmap(data) else other_numbers
        known.setdefault(data, len(known) + 1)
    file_count = len(content.files)

    def make_marker(data: bytes) -> str:
        if not data:
            content.unconverted["invalid base64 value"] += 1
            return "[invalid base64]"
        known, noun = (numbers, "image") if is_bitmap(data) else (other_numbers, "embedded file")
        if data not in known:
            known[data] = len(known) + 1
            content.files.append(data)
        return f"[{noun} {known[data]}]"

    content.text = replace_embedded_files(content.text, make_marker)
    if len(content.files) > file_count:
        message = "Base64 files in the text were sent separately, without their metadata."
        content.changes.append(RenditionChange(NoticeCode.CONVERTED, message))
    return content
