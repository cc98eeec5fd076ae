"""Stream framing: splits a response body into JSON events, whatever the chunk boundaries."""

import json
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import msgspec
import pybase64

from foveate.llm.error_classification import AttemptError, classify_error

JsonObject = dict[str, Any]


class Framing(ABC):
    """An incremental parser for one response body. Call `feed` for each chunk, then `close`.

    Attributes:
        is_stream: Whether the objects are stream events, as opposed to complete responses.
        has_end_marker: Whether the framing's own end marker has arrived.
    """

    is_stream = True
    has_end_marker = False

    @abstractmethod
    def feed(self, chunk: bytes) -> Iterator[JsonObject]:
        """Yield the objects that `chunk` completes."""

    def close(self) -> Iterator[JsonObject]:
        """Yield the objects that the end of the body completes."""
        return iter(())


class TextFraming(Framing):
    """Parses server-sent events or one JSON document.

    The first byte selects the format, because servers send the wrong Content-Type for both.
    """

    def __init__(self) -> None:
        self._has_started = self._has_events = self._after_cr = False
        self._buffer = bytearray()
        self._data_lines: list[bytes] = []

    def feed(self, chunk: bytes) -> Iterator[JsonObject]:
        if not self._has_started:
            if not (chunk := chunk.lstrip(b" \t\r\n\xef\xbb\xbf")):
                return
            self._has_started, self.is_stream = True, chunk[0] not in b"{["
        if self.is_stream:
            yield from self._read_lines(chunk)
        else:
            self._buffer += chunk

    def close(self) -> Iterator[JsonObject]:
        if not self.is_stream:
            body = decode_json(bytes(self._buffer))
            yield from body if isinstance(body, list) else [body]
        elif self._has_started:
            yield from self._read_lines(b"\n\n\n")
            if not self._has_events:
                text = "the response is neither JSON nor an event stream. Check base_url."
                raise AttemptError(text, transient=True)

    def _read_lines(self, chunk: bytes) -> Iterator[JsonObject]:
        if self._after_cr and chunk:
            chunk, self._after_cr = chunk.removeprefix(b"\n"), False
        end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
        if not end:
            self._buffer += chunk
            return
        lines = b"".join((self._buffer, chunk[:end])).splitlines()
        self._buffer, self._after_cr = bytearray(chunk[end:]), chunk.endswith(b"\r")
        for line in lines:
            if line.startswith(b"data:"):
                self._data_lines.append(line[5:])
            elif not line and self._data_lines:
                data = b"\n".join(self._data_lines).strip()
                self._data_lines.clear()
                if data == b"[DONE]":
                    self.has_end_marker = True
                elif data and not self.has_end_marker:
                    self._has_events = True
                    yield decode_json(data)


class AwsEventStreamFraming(Framing):
    """Parses AWS's binary event stream.

    A `chunk` event yields the model's own event that it wraps. Any other event yields
    `{event_type: payload}`.
    """

    def __init__(self) -> None:
        from botocore.eventstream import EventStreamBuffer  # type: ignore[import-untyped]

        self._buffer = EventStreamBuffer()

    def feed(self, chunk: bytes) -> Iterator[JsonObject]:
        from botocore.eventstream import ParserError

        self._buffer.add_data(chunk)
        try:
            for message in self._buffer:
                yield _parse_aws_message(message.headers, message.payload)
        except (ParserError, struct.error):
            raise ValueError from None


def _parse_aws_message(headers: dict[str, str], payload: bytes) -> JsonObject:
    if headers[":message-type"] != "event":
        code = headers.get(":exception-type") or headers.get(":error-code") or ""
        body = headers.get(":error-message") or parse_error_body(payload)
        raise classify_error(body, headers={"x-amzn-errortype": code})
    event = decode_json(payload)
    if headers[":event-type"] == "chunk":
        return decode_json(pybase64.b64decode(event["bytes"]))  # type: ignore[no-any-return]
    return {headers[":event-type"]: event}


def decode_json(data: bytes | str) -> Any:
    """Parse JSON, accepting lone surrogates and invalid UTF-8."""
    try:
        return msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeError):
        # A delta can end in a lone surrogate, which only the standard library's parser accepts.
        text = data if isinstance(data, str) else data.decode(errors="replace")
        return json.loads(text, parse_constant=int)


def parse_error_body(data: bytes) -> Any:
    """Return an error response's JSON (plain or in a `data:` line), or its text if it has none."""
    text = data.decode(errors="replace")
    for candidate in (text, text.partition("data:")[2].partition("\n")[0]):
        try:
            return decode_json(candidate)
        except (ValueError, RecursionError):
            continue
    return text
