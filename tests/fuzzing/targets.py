"""A fuzz target for each parser that foveate implements itself.

Each target calls its parser below `translate_errors`, which would report a bug in the parser as a
corrupt file. It suppresses only the errors that are correct for its input.
"""

import json
import struct
import traceback
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from lzma import LZMAError
from tarfile import TarError
from typing import NamedTuple
from unittest.mock import patch
from xml.etree.ElementTree import ParseError

import msgspec
import pypdfium2
from fastapi import HTTPException
from lxml.etree import XMLSyntaxError

from foveate import File, FoveateError, StoreError, ToolCall, media
from foveate.attachments.page_ranges import parse_page_ranges
from foveate.core.attachments import MediaRef
from foveate.core.entries import decode_entry, encode_entry
from foveate.core.messages import Message, ServerPart
from foveate.core.renditions import RenderConstraints
from foveate.llm.codecs.anthropic import MessagesDecoder
from foveate.llm.codecs.chat import ChatDecoder
from foveate.llm.codecs.converse import ConverseDecoder
from foveate.llm.codecs.framing import AwsEventStreamFraming, parse_error_body
from foveate.llm.codecs.gemini import GeminiDecoder
from foveate.llm.codecs.native import computer_calls
from foveate.llm.codecs.responses import ResponsesDecoder
from foveate.llm.error_classification import AttemptError, classify_error
from foveate.media import document_types, formats
from foveate.media.base64_files import find_embedded_files
from foveate.media.converters.documents import read_document
from foveate.media.converters.office.spreadsheets import workbook
from foveate.media.converters.office.spreadsheets.number_formats import NumberFormat
from foveate.media.converters.pdf.xfa import read_form_text
from foveate.media.search.index import build_index, search_pages, select_passages
from foveate.media.search.tokens import find_quote
from foveate.media.tables import sources, storage
from foveate.serve import chat_requests
from tests.fuzzing import seeds
from tests.fuzzing.mutations import mutate_bytes, mutate_file, mutate_text
from tests.llm.common import decode_body
from tests.media import samples
from tests.media.test_pdf import make_xfa_form
from tests.support.fake_server.bedrock import encode_frame

_DECODERS = MessagesDecoder, ChatDecoder, ResponsesDecoder, GeminiDecoder, ConverseDecoder
_CELL_VALUES = (0.0, 0.075, -1234.5, 59.0, 45293.75, 2958465.9999999, 1e15, 1e308, -5e-324)
# A binary file is corrupt if a record is too short, or refers to one that does not exist.
_RECORD_ERRORS = (struct.error, LookupError, StopIteration)
# An empty or malformed XML part is corrupt, and office applications reject it too.
_PACKAGE_ERRORS = (XMLSyntaxError, ParseError, zipfile.BadZipFile)
_ARCHIVE_ERRORS = (
    zipfile.BadZipFile,
    TarError,
    zlib.error,
    LZMAError,
    EOFError,
    OSError,
    NotImplementedError,
    UnicodeDecodeError,
)


class Target(NamedTuple):
    parse: Callable
    make_seeds: Callable
    mutate: Callable = mutate_file


def _make_ref(data, media_type):
    return MediaRef("0" * 64, media_type, len(data), "document")


def parse_document(media_type, expected_errors, data):
    # `translate_errors` reports a `RecursionError` as the limit on nesting.
    with suppress(FoveateError, RecursionError, *expected_errors):
        read_document(data, _make_ref(data, media_type)).text.encode(errors="replace")


@patch.object(workbook, "MAX_CELLS", 20_000)  # A few repeat counts can reach the real limit.
def parse_workbook(media_type, expected_errors, data):
    try:
        parse_document(media_type, expected_errors, data)
        with suppress(FoveateError, *expected_errors):
            sources.read_tables(data, _make_ref(data, media_type))
    except Exception as error:
        # xlrd raises any type of error for a corrupt record, and it is not under test.
        if not any("xlrd" in frame.filename for frame in traceback.extract_tb(error.__traceback__)):
            raise


def parse_archive(data):
    media_type = document_types.ZIP
    with suppress(FoveateError, *_ARCHIVE_ERRORS):
        if not data.startswith(b"PK"):
            media_type = document_types.detect_document_type(File(data))
    parse_document(media_type, _ARCHIVE_ERRORS, data)


def parse_table(data):
    media_type = "application/jsonl" if data.startswith(b"{") else "text/csv"
    with suppress(FoveateError):
        storage.encode_tables(sources.read_tables(data, _make_ref(data, media_type)))


def parse_number_format(data):
    number_format = NumberFormat(data.decode(errors="replace"), len(data) % 2 == 0)
    number_format.render_text("a")
    for value in _CELL_VALUES:
        number_format.render_number(value)


def parse_xfa(data):
    document = pypdfium2.PdfDocument(make_xfa_form(data.decode(errors="replace")))
    with suppress(FoveateError):
        read_form_text(document)
    document.close()


def parse_base64(data):
    position = 0
    for start, end, _ in find_embedded_files(data.decode(errors="replace")):
        assert position <= start < end
        position = end


def parse_pages(data):
    try:
        assert min(parse_page_ranges(data.decode(errors="replace"))) >= 1
    except ValueError as error:
        assert str(error).startswith("pages must be")


def parse_query(data):
    query = data.decode(errors="replace")
    pages = ["Net loss -300 (5%)", query or "a"]
    search_pages(build_index(pages), query, 5), select_passages(pages, query)
    find_quote(pages, query, 1)


def _decode_reply(decoder_class, body, **options):
    """Check that a reply which decodes can be read again from the journal."""
    with suppress(AttemptError):
        reply = decode_body(decoder_class, body, [len(body) // 3], **options)[-1]
        _assert_storable(p for p in reply.parts if isinstance(p, str | ToolCall | ServerPart))


def _assert_storable(parts):
    message = Message("assistant", tuple(parts), "id", "model")
    msgspec.json.decode(msgspec.json.encode(message), type=Message)


def parse_reply(data):
    """Decode the JSON array `data` as events, as a whole body and as an error, in each format."""
    bodies = [data]
    with suppress(ValueError, TypeError, RecursionError):
        bodies.append("".join(f"data: {json.dumps(e)}\n\n" for e in json.loads(data)).encode())
    for body in bodies:
        for decoder_class in _DECODERS:
            _decode_reply(decoder_class, body)
    classify_error(parse_error_body(data[1:-1]), 400, {}).to_provider_error("m", (), {"image"})


def parse_bedrock_stream(data):
    """Decode the frames that `data` lists. They have valid checksums, unlike mutated bytes."""
    with suppress(ValueError, TypeError, AttributeError, struct.error, RecursionError):
        data = b"".join(encode_frame(body, name, kind) for name, body, kind in json.loads(data))
    for decoder_class in ConverseDecoder, MessagesDecoder:
        _decode_reply(decoder_class, data, framing_class=AwsEventStreamFraming)


def parse_computer_call(data):
    # The decoders replace lone surrogates, and reject arguments that are not an object.
    try:
        fields = msgspec.json.decode(data, type=dict)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return
    call = ToolCall(str(fields.get("action")), fields, "id")
    gemini_call = computer_calls.convert_gemini_call(call, (1280, 800))
    _assert_storable([computer_calls.convert_claude_call(call), gemini_call])
    body = {"status": "completed", "output": [{"type": "computer_call", **fields}]}
    _decode_reply(ResponsesDecoder, json.dumps(body).encode())


def parse_chat_request(data):
    with suppress(HTTPException, FoveateError):
        chat_requests._convert_parts(chat_requests.parse_request(data).message.parts, ())


def parse_entry(data):
    with suppress(StoreError):
        entry = decode_entry(data)
        assert decode_entry(encode_entry(entry)) == entry


def parse_metadata(data):
    """Inspect and convert an image that needs only metadata removal."""
    with suppress(FoveateError):
        ref = media.inspect_attachment(media.attach(data))
        if ref.media_type in samples.MULTIMODAL.image_types and ref.width * ref.height < 10**6:
            media.convert_attachment(data, ref, RenderConstraints(profile=samples.MULTIMODAL))


def _make_office_target(extension, expected_errors=()):
    media_type = formats.OFFICE["xlsx" if extension == "xlsb" else extension]
    parse = parse_workbook if extension.startswith(("xls", "ods")) else parse_document
    make_seeds = partial(seeds.make_office_seeds, extension)
    return Target(partial(parse, media_type, (*_PACKAGE_ERRORS, *expected_errors)), make_seeds)


def _make_document_target(media_type, make_seeds, mutate=mutate_file):
    return Target(partial(parse_document, media_type, ()), make_seeds, mutate)


def _encode_json(*values):
    return [json.dumps(value).encode() for value in values]


TARGETS = {
    **{
        extension: _make_office_target(extension)
        for extension in ("docx", "xlsx", "pptx", "odt", "odp", "ods", "rtf", "epub")
    },
    **{
        extension: _make_office_target(extension, _RECORD_ERRORS)
        for extension in ("doc", "ppt", "xls", "xlsb")
    },
    "number_formats": Target(
        parse_number_format, lambda: map(str.encode, seeds.NUMBER_FORMATS), mutate_text
    ),
    "mail": _make_document_target(document_types.EMAIL, seeds.make_mail_seeds),
    "msg": _make_document_target(document_types.OUTLOOK_MESSAGE, partial(seeds.load_files, "msg")),
    "notebooks": _make_document_target(document_types.NOTEBOOK, seeds.make_notebook_seeds),
    "archives": Target(parse_archive, seeds.make_archive_seeds, mutate_bytes),
    "html": _make_document_target(document_types.HTML, lambda: [seeds.HTML], mutate_text),
    "xfa": Target(parse_xfa, lambda: [b"<root>%b</root>" % seeds.XFA]),
    "tables": Target(parse_table, lambda: seeds.TABLES),
    "base64": Target(parse_base64, seeds.make_base64_seeds, mutate_text),
    "pages": Target(parse_pages, lambda: [b"2, 5-7,10 - 12"], mutate_text),
    "queries": Target(
        parse_query, lambda: ['page 2 "net-\nloss" ~~$1,200.5~~ 漢字 ø'.encode()], mutate_text
    ),
    "replies": Target(parse_reply, seeds.make_reply_seeds),
    "bedrock": Target(parse_bedrock_stream, seeds.make_bedrock_seeds),
    "computer_calls": Target(parse_computer_call, lambda: _encode_json(*seeds.COMPUTER_ACTIONS)),
    "chat_requests": Target(
        parse_chat_request,
        lambda: _encode_json(
            {"id": "c", "messages": [{"id": "m", "role": "user", "parts": seeds.CHAT_PARTS}]}
        ),
    ),
    "entries": Target(parse_entry, seeds.make_entry_seeds),
    "metadata": Target(parse_metadata, seeds.make_metadata_seeds, mutate_bytes),
}
