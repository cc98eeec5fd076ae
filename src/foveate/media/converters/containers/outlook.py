"""Reads Outlook .msg files, which store MAPI properties in an OLE compound file (MS-OXMSG)."""

import io
import struct
from datetime import UTC, datetime, timedelta

import olefile

from foveate.media import formats
from foveate.media.converters import text
from foveate.media.converters.containers.mail import build_message, read_body
from foveate.media.document_content import DocumentContent, Member
from foveate.media.text_encoding import decode_text

# MAPI property ids.
_SUBJECT, _SUBMIT_TIME, _DELIVERY_TIME = 0x0037, 0x0039, 0x0E06
_START_TIME, _END_TIME = 0x0060, 0x0061
_SENDER_NAME, _SENDER_ADDRESS, _SENDER_SMTP_ADDRESS = 0x0C1A, 0x0C1F, 0x5D01
_RECIPIENT_TYPE, _DISPLAY_NAME, _ADDRESS, _SMTP_ADDRESS = 0x0C15, 0x3001, 0x3003, 0x39FE
_PLAIN_BODY, _RTF_BODY, _HTML_BODY = 0x1000, 0x1009, 0x1013
_ATTACHMENT_DATA, _SHORT_FILE_NAME, _LONG_FILE_NAME = 0x3701, 0x3704, 0x3707
_INTERNET_CODE_PAGE, _MESSAGE_CODE_PAGE = 0x3FDE, 0x3FFD

_RECIPIENT_HEADERS = {1: "To", 2: "Cc", 3: "Bcc"}
_CODE_PAGE_NAMES = {20127: None, 20866: "koi8-r", 28591: "cp1252", 50220: "iso2022_jp"}
# The size of the property stream's header, for each kind of storage.
_ROOT_HEADER_BYTES, _EMBEDDED_HEADER_BYTES, _ITEM_HEADER_BYTES = 32, 24, 8
_MAX_EMBEDDING_DEPTH = 3
_MAX_TICKS = (datetime.max - datetime(1601, 1, 1)) // timedelta(microseconds=1) * 10


def read_outlook_message(data: bytes) -> DocumentContent:
    with olefile.OleFileIO(io.BytesIO(data)) as file:
        return _read_message(_Storage(file, [], _ROOT_HEADER_BYTES))


class _Storage:
    """The properties of a message, a recipient or an attachment."""

    def __init__(
        self,
        file: "olefile.OleFileIO[str]",
        path: list[str],
        header_bytes: int,
        encoding: str | None = None,
    ) -> None:
        self._file, self.path = file, path
        table = self.read_stream("__properties_version1.0")[header_bytes:]
        records = struct.iter_unpack("<HHIQ", table[: len(table) // 16 * 16])
        self.numbers = {property_id: value for _, property_id, _, value in records}
        self._encoding = self.get_encoding(_MESSAGE_CODE_PAGE) or encoding

    def read_stream(self, name: str) -> bytes:
        path = [*self.path, name]
        is_stream = self._file.get_type(path) == olefile.STGTY_STREAM
        return self._file.openstream(path).read() if is_stream else b""

    def read_bytes(self, property_id: int) -> bytes:
        return self.read_stream(f"__substg1.0_{property_id:04X}0102")

    def read_string(self, *property_ids: int) -> str:
        """Return the first of the properties that is set."""
        for property_id in property_ids:
            if data := self.read_stream(f"__substg1.0_{property_id:04X}001F"):
                return data.decode("utf-16-le", "replace").rstrip("\0")
            if data := self.read_stream(f"__substg1.0_{property_id:04X}001E").rstrip(b"\0"):
                return decode_text(data, self._encoding).text
        return ""

    def read_time(self, property_id: int) -> str:
        # Some clients write the largest 64-bit value for a time that is not set.
        if not 0 < (ticks := self.numbers.get(property_id, 0)) < _MAX_TICKS:
            return ""
        moment = datetime(1601, 1, 1, tzinfo=UTC) + timedelta(microseconds=ticks // 10)
        return f"{moment:%Y-%m-%d %H:%M:%S} UTC"

    def get_encoding(self, property_id: int) -> str | None:
        if not (code_page := self.numbers.get(property_id, 0) & 0xFFFFFFFF):
            return None
        if 28592 <= code_page <= 28606:
            return f"iso8859-{code_page - 28590}"
        return _CODE_PAGE_NAMES.get(code_page, f"cp{code_page}")

    def list_children(self, prefix: str, header_bytes: int) -> list["_Storage"]:
        paths = self._file.listdir(streams=False, storages=True)
        return [
            _Storage(self._file, path, header_bytes, self._encoding)
            for path in sorted(paths)
            if path[:-1] == self.path and path[-1].startswith(prefix)
        ]


def _read_message(message: _Storage) -> DocumentContent:
    sender_address = message.read_string(_SENDER_SMTP_ADDRESS, _SENDER_ADDRESS)
    headers = [("From", _format_address(message.read_string(_SENDER_NAME), sender_address))]
    recipients: dict[str, list[str]] = {}
    for recipient in message.list_children("__recip_", _ITEM_HEADER_BYTES):
        header = _RECIPIENT_HEADERS.get(recipient.numbers.get(_RECIPIENT_TYPE, 1) & 0xF, "To")
        name, address = (
            recipient.read_string(_DISPLAY_NAME),
            recipient.read_string(_SMTP_ADDRESS, _ADDRESS),
        )
        recipients.setdefault(header, []).append(_format_address(name, address))
    headers += [(header, ", ".join(addresses)) for header, addresses in recipients.items()]
    headers += [
        ("Date", message.read_time(_SUBMIT_TIME) or message.read_time(_DELIVERY_TIME)),
        ("Subject", message.read_string(_SUBJECT)),
        ("Start", message.read_time(_START_TIME)),
        ("End", message.read_time(_END_TIME)),
    ]
    bodies, members = [_read_message_body(message)], []
    for attachment in message.list_children("__attach_", _ITEM_HEADER_BYTES):
        name = (
            attachment.read_string(_LONG_FILE_NAME, _SHORT_FILE_NAME, _DISPLAY_NAME) or "attachment"
        )
        embedded = attachment.list_children("__substg1.0_3701000D", _EMBEDDED_HEADER_BYTES)
        if data := attachment.read_bytes(_ATTACHMENT_DATA):
            members.append(Member(name, data))
        elif embedded and embedded[0].numbers and len(message.path) < 2 * _MAX_EMBEDDING_DEPTH:
            attached = _read_message(embedded[0])
            attached.text = f"[Attached message]\n\n{attached.text}\n\n[End of attached message]"
            bodies.append(attached)
            members += attached.members
        else:
            members.append(Member(name, problem="It is a link or an OLE object, not a file."))
    return build_message(headers, bodies, members)


def _read_message_body(message: _Storage) -> DocumentContent:
    """Prefer HTML and RTF, because the plain body has no tables or strikethrough."""
    if data := message.read_bytes(_HTML_BODY):
        return read_body(text.read_text(data, message.get_encoding(_INTERNET_CODE_PAGE)), True)
    if source := message.read_string(_HTML_BODY):
        return read_body(DocumentContent(source), True)
    plain_body = DocumentContent(message.read_string(_PLAIN_BODY))
    if data := message.read_bytes(_RTF_BODY):
        import compressed_rtf

        from foveate.media.converters.office import read_office_document

        try:
            data = compressed_rtf.decompress(data)
        except Exception:  # The library raises no narrower type.
            plain_body.unconverted["corrupt formatted body"] += 1
            return plain_body
        if (body := read_office_document(data, formats.OFFICE["rtf"])).text.strip():
            return body
    return plain_body


def _format_address(name: str, address: str) -> str:
    # An Exchange address, such as /O=ORG/CN=USER, means nothing to a reader.
    if "@" not in address or name == address:
        return name or address
    return f"{name} <{address}>".strip()
