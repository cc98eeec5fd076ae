"""Reads MIME messages: .eml files, mbox mailboxes, and web pages saved as .mht."""

import codecs
import email
import email.policy
import mimetypes
import re
from collections.abc import Iterable, Iterator
from email.errors import InvalidBase64LengthDefect
from email.headerregistry import HeaderRegistry, UnstructuredHeader
from email.message import EmailMessage

from foveate.core.attachments import is_text_encoding
from foveate.core.notices import NoticeCode
from foveate.core.renditions import RenditionChange
from foveate.media.converters import text
from foveate.media.converters.html import read_html
from foveate.media.document_content import DocumentContent, Member

_HEADERS = ("From", "To", "Cc", "Bcc", "Reply-To", "Date", "Subject")
_SIGNATURE_TYPES = (
    "application/pkcs7-signature",
    "application/x-pkcs7-signature",
    "application/pgp-signature",
)
# Mail clients write each superset under the name of its subset, and anything under the name ASCII.
_CHARSET_SUPERSETS = {
    "us-ascii": None,
    "iso-8859-1": "cp1252",
    "gb2312": "gb18030",
    "gbk": "gb18030",
    "big5": "cp950",
    "shift_jis": "cp932",
    "euc-kr": "cp949",
    "ks_c_5601-1987": "cp949",
}
_MAILBOX_SEPARATOR = re.compile(rb"^From \S+ .*\d:\d\d.*\n(?=[!-9;-~]+:)", re.M)
_SOFT_LINE_BREAK = re.compile(r"(?<!^--) \r?\n>* ?", re.M)
_MAX_EMPTY_HTML_BYTES = 2000


def _make_policy() -> "email.policy.EmailPolicy[EmailMessage]":
    """The address parser drops recipients after a semicolon, and raises on a malformed header."""
    registry = HeaderRegistry()
    for name in (*_HEADERS, "Sender", "Message-ID"):
        registry.map_to_type(name, UnstructuredHeader)  # type: ignore[arg-type]
    return email.policy.default.clone(header_factory=registry, refold_source="none")


def read_email(data: bytes) -> DocumentContent:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # A text editor saved it.
        data = data.decode("utf-16", "replace").encode()
    source = data.removeprefix(b"\xef\xbb\xbf").lstrip()
    if source.startswith(b"From ") and len(messages := _MAILBOX_SEPARATOR.split(source)[1:]) > 1:
        return DocumentContent("", members=[Member("message.eml", item) for item in messages])
    message = email.message_from_bytes(source, policy=_make_policy())
    headers = [(name, str(value)) for name in _HEADERS for value in message.get_all(name, ())]
    bodies, members, member_numbers = [], [], {}
    for part in _iter_parts(message):
        content_type, charset = part.get_content_type(), _get_charset(part)
        payload = part.get_payload(decode=True)
        if part.is_multipart():  # It is an attached message or a delivery report.
            attached = (item for item in part.get_payload() if isinstance(item, EmailMessage))
            payload = b"".join(item.as_bytes() for item in attached)
        if not isinstance(payload, bytes) or content_type in _SIGNATURE_TYPES:
            continue
        name = part.get_filename()
        if any(isinstance(defect, InvalidBase64LengthDefect) for defect in part.defects):
            members.append(Member(name or "part", problem="Its base64 is corrupt or truncated."))
        elif content_type in ("text/plain", "text/html") and not name and not part.is_attachment():
            body = text.read_text(payload, charset)
            if str(part.get_param("delsp")).lower() == "yes":  # RFC 3676 wraps inside words.
                body.text = _SOFT_LINE_BREAK.sub("", body.text)
            bodies.append(read_body(body, content_type == "text/html"))
        elif name or content_type != "text/css":
            name = name or f"part{mimetypes.guess_extension(content_type) or ''}"
            members.append(Member(name, payload, encoding=charset))
            member_numbers[str(part.get("Content-ID", "")).strip("<> ")] = len(members)
    for body in bodies:
        for content_id, number in member_numbers.items():
            body.text = body.text.replace(f"](cid:{content_id})", f"](member {number})")
    return build_message(headers, bodies, members)


def read_body(source: DocumentContent, is_html: bool) -> DocumentContent:
    if not is_html:
        return source
    # `build_message` extracts the files, so that all bodies share one numbering.
    body = read_html(source.text, extract_files=False) or source
    body.changes = source.changes
    return body


def build_message(
    headers: Iterable[tuple[str, str]], bodies: list[DocumentContent], members: list[Member]
) -> DocumentContent:
    """Combine a message's headers, body parts and attachments."""
    header_text = "\n".join(
        f"{name}: {' '.join(value.split())}" for name, value in headers if value
    )
    texts = [header_text, *(body.text.replace("\r\n", "\n").strip() for body in bodies)]
    content = DocumentContent("\n\n".join(filter(None, texts)), members=members)
    for body in bodies:
        content.files += body.files
        content.unconverted += body.unconverted
        content.changes += body.changes
    message = "The message was sent as its main headers, its body and its attachments."
    content.changes.append(RenditionChange(NoticeCode.AS_TEXT, message))
    return text.extract_embedded_files(content)


def _iter_parts(part: EmailMessage) -> Iterator[EmailMessage]:
    """Yield the leaf parts. Of equivalent bodies, yield the one that a mail client displays."""
    if part.get_content_maintype() != "multipart":
        yield part
        return
    children = [child for child in part.iter_parts() if isinstance(child, EmailMessage)]
    if part.get_content_subtype() == "alternative":
        bodies = [child for child in children if child.get_body(("html", "plain")) is not None]
        displayed = [body for body in bodies if body.is_multipart() or _has_text(body)][-1:]
        children = [child for child in children if child not in bodies or child in displayed]
    if not children and not part.is_multipart():  # The boundary is missing, so it is one text.
        part.replace_header("Content-Type", "text/plain")
        yield part
    for child in children:
        yield from _iter_parts(child)


def _has_text(part: EmailMessage) -> bool:
    source = str(part.get_payload())
    if part.get_content_type() == "text/html" and len(source) <= _MAX_EMPTY_HTML_BYTES:
        page = read_html(source)
        return bool(page and page.text)
    return bool(source.strip())


def _get_charset(part: EmailMessage) -> str | None:
    charset = part.get_content_charset()
    charset = _CHARSET_SUPERSETS.get(charset or "", charset)
    return charset if charset and is_text_encoding(charset) else None
