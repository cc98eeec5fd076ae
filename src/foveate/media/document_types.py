"""Detects the formats of the kind "document": office files, containers and text."""

import io
import re
import zipfile

from foveate.core.attachments import Attachment
from foveate.core.errors import InvalidMediaError
from foveate.media import formats, limits
from foveate.media.text_encoding import detect_encoding

HTML = "text/html"
EMAIL = "message/rfc822"
OUTLOOK_MESSAGE = "application/vnd.ms-outlook"
NOTEBOOK = "application/x-ipynb+json"
PARQUET = "application/vnd.apache.parquet"
ZIP, TAR = "application/zip", "application/x-tar"
GZIP, BZIP2, XZ = "application/gzip", "application/x-bzip2", "application/x-xz"
ARCHIVE_TYPES = (ZIP, TAR, GZIP, BZIP2, XZ)
DELIMITED_TYPES = ("text/csv", "text/tab-separated-values")

_TEXT_TYPES_BY_EXTENSION = {
    "csv": "text/csv",
    "tsv": "text/tab-separated-values",
    "md": "text/markdown",
    "json": "application/json",
    "jsonl": "application/jsonl",
    "ndjson": "application/jsonl",
    "xml": "application/xml",
    "html": HTML,
    "htm": HTML,
    "xhtml": HTML,
    "eml": EMAIL,
    "mbox": EMAIL,
    "mht": EMAIL,
    "mhtml": EMAIL,
    "ipynb": NOTEBOOK,
}
_OTHER_TYPES = {
    "zip": ZIP,
    "tar": TAR,
    "gz": GZIP,
    "bz2": BZIP2,
    "xz": XZ,
    "msg": OUTLOOK_MESSAGE,
    "parquet": PARQUET,
}
_BINARY_SIGNATURES = {
    GZIP: rb"\x1f\x8b\x08",
    BZIP2: rb"BZh[1-9]1AY&SY",
    XZ: rb"\xfd7zXZ\0",
    TAR: rb".{257}ustar(?:\x0000|  \0)",
    PARQUET: rb"PAR1\x15",
    formats.OFFICE["rtf"]: rb"\{\\rtf",
}
_UNSUPPORTED_SIGNATURES = {
    "a 7-Zip archive": rb"7z\xbc\xaf\x27\x1c",
    "a RAR archive": rb"Rar!\x1a\x07",
    "a Zstandard archive": rb"\x28\xb5\x2f\xfd",
    "a SQLite database": rb"SQLite format 3\0",
    "an Outlook mailbox": rb"!BDN",
}
_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"
_TYPES_BY_OLE_STREAM = {
    "__properties_version1.0": OUTLOOK_MESSAGE,
    "WordDocument": formats.OFFICE["doc"],
    "Workbook": formats.OFFICE["xls"],
    "Book": formats.OFFICE["xls"],
    "PowerPoint Document": formats.OFFICE["ppt"],
}
_OOXML_MAIN_TYPES = {
    "docx": ("wordprocessingml", "ms-word"),
    "xlsx": ("spreadsheetml", "ms-excel"),
    "pptx": ("presentationml", "ms-powerpoint"),
}
_MARKUP_NAME = re.compile(r"(?:ml|\.htm|\.rels)$", re.I)
_HTML_START = re.compile(
    r"\s*(?:<\?.*?\?>\s*|<!--.*?-->\s*)*+<(?:!doctype html|html)\b", re.I | re.S
)
_HEADER_BLOCK = re.compile(r"(?:From .*\n)?(?:[!-9;-~]+:.*\n(?:[ \t].*\n)*+)++")
_MAIL_HEADER = re.compile(r"^(?:mime-version|message-id|received|return-path):", re.I | re.M)


def choose_extension(media_type: str) -> str:
    """Return the usual file extension for `media_type`, without the dot."""
    tables = (formats.TYPES_BY_EXTENSION, formats.OFFICE, _TEXT_TYPES_BY_EXTENSION, _OTHER_TYPES)
    # A vendor's name for a type may be an alias, such as audio/mp3.
    kind, subtype = formats.get_kind(media_type), formats.get_subtype(media_type)
    for extension, known_type in (item for table in tables for item in table.items()):
        if (formats.get_kind(known_type), formats.get_subtype(known_type)) == (kind, subtype):
            return extension
    return "txt" if media_type.startswith("text/") else "bin"


def is_container(media_type: str) -> bool:
    """Return whether a file of `media_type` consists of other files."""
    return media_type in (*ARCHIVE_TYPES, EMAIL, OUTLOOK_MESSAGE)


def detect_document_type(attachment: Attachment) -> str:
    """Return the media type of an attachment that `formats.detect_format` does not recognize.

    Raises:
        InvalidMediaError: If the file is blank, encrypted, or in an unsupported format.
        MediaLimitError: If the file is a ZIP archive that exceeds a limit.
    """
    data = attachment.data
    if data.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _detect_zip_type(data)
    if data.startswith(_OLE_SIGNATURE):
        return _detect_ole_type(data)
    for media_type, signature in _BINARY_SIGNATURES.items():
        if re.match(signature, data[:512], re.S):
            return media_type
    for description, signature in _UNSUPPORTED_SIGNATURES.items():
        if re.match(signature, data[:32]):
            raise make_unsupported_type_error(description)
    return _detect_text_type(attachment)


def make_unsupported_type_error(description: str) -> InvalidMediaError:
    return InvalidMediaError(
        f"The file is {description}, which is not supported. Send an image, PDF, audio, video, "
        "office document, email, ZIP or tar archive, or text.",
        reason="unsupported_type",
    )


def make_missing_part_error(description: str) -> InvalidMediaError:
    """Return the error for a document that lacks an essential part, such as its "main part"."""
    message = f"The file is corrupt: it has no {description}. Save or download it again."
    return InvalidMediaError(message, reason="corrupt")


def make_encrypted_error() -> InvalidMediaError:
    """Return the error for a document that needs a password."""
    message = "The document is encrypted. Save a copy without its password."
    return InvalidMediaError(message, reason="locked")


def _detect_text_type(attachment: Attachment) -> str:
    data = attachment.data
    if not (encoding := attachment.encoding or detect_encoding(data)):
        raise make_unsupported_type_error("in an unknown binary format")
    start = data[:8192].decode(encoding, "replace").removeprefix("\ufeff")
    if len(data) <= 8192 and not start.strip():
        raise InvalidMediaError("The file is blank. Check how it was saved.", reason="empty")
    file_format = formats.detect_format(start.encode())
    if file_format and file_format.media_type == formats.SVG:
        return formats.SVG
    text_types = _TEXT_TYPES_BY_EXTENSION.values()
    if (declared_type := formats.normalize_media_type(attachment.media_type)).startswith("text/"):
        return declared_type if declared_type in text_types else "text/plain"
    extension = formats.get_extension(attachment.name)
    hints = (
        declared_type,
        _TEXT_TYPES_BY_EXTENSION.get(extension),
        formats.normalize_media_type(attachment.type_hint),
    )
    if hinted_type := next((hint for hint in hints if hint in text_types), None):
        return hinted_type
    if (headers := _HEADER_BLOCK.match(start)) and _MAIL_HEADER.search(headers[0]):
        return EMAIL if re.search("^from:", headers[0], re.I | re.M) else "text/plain"
    if start.lstrip().startswith("{") and '"cells"' in start and b'"nbformat"' in data:
        return NOTEBOOK
    # Many applications export an HTML table under the extension of a spreadsheet or document.
    is_html_export = extension in ("xls", "doc") and re.search("<table", start, re.I)
    return HTML if is_html_export or _HTML_START.match(start) else "text/plain"


def _detect_ole_type(data: bytes) -> str:
    import olefile

    with olefile.OleFileIO(io.BytesIO(data)) as file:
        if file.exists("EncryptedPackage"):
            raise make_encrypted_error()
        for stream, media_type in _TYPES_BY_OLE_STREAM.items():
            if file.exists(stream):
                return media_type
    raise make_unsupported_type_error("an OLE file other than Word, Excel, PowerPoint or Outlook")


def _detect_zip_type(data: bytes) -> str:
    # Count the entries before opening the archive, since listing a million of them is slow.
    limits.check_limit("zip_entries", data.count(b"PK\x01\x02"), limits.MAX_ZIP_ENTRIES, "entries")
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        entries = archive.infolist()
        unpacked_bytes = sum(entry.file_size for entry in entries)
        limit = limits.MAX_SPREADSHEET_BYTES
        limits.check_limit("unpacked_bytes", unpacked_bytes, limit, "bytes when unpacked")
        media_type = _detect_package_type(archive)
    if "spreadsheet" in media_type:  # Their readers stream the XML, and limit the cell count.
        return media_type
    limit = limits.MAX_UNPACKED_BYTES
    limits.check_limit("unpacked_bytes", unpacked_bytes, limit, "bytes when unpacked")
    if media_type != ZIP:
        markup_bytes = sum(e.file_size for e in entries if _MARKUP_NAME.search(e.filename))
        limits.check_limit(
            "unpacked_bytes", markup_bytes, limits.MAX_MARKUP_BYTES, "bytes of markup"
        )
    return media_type


def _detect_package_type(archive: zipfile.ZipFile) -> str:
    names = {name.lower(): name for name in archive.namelist()}
    if "mimetype" in names:
        with archive.open(names["mimetype"]) as file:
            media_type = file.read(200).decode(errors="replace").strip().removesuffix("-template")
        if media_type in formats.OFFICE.values():
            return media_type
        if "opendocument" in media_type:
            raise make_unsupported_type_error("an OpenDocument drawing, formula or database")
    if "[content_types].xml" in names:
        from foveate.media.converters.office.package import parse_xml

        with archive.open(names["[content_types].xml"]) as file:
            root = parse_xml(file.read(limits.MAX_MARKUP_BYTES))
        for content_type in (entry.get("ContentType", "").lower() for entry in root):
            for extension, markers in _OOXML_MAIN_TYPES.items():
                if ".main" in content_type and any(marker in content_type for marker in markers):
                    return formats.OFFICE[extension]
        raise make_unsupported_type_error("a package such as Visio or XPS")
    if any(name.endswith(".iwa") for name in names):
        raise make_unsupported_type_error("a Pages, Numbers or Keynote document")
    return ZIP
