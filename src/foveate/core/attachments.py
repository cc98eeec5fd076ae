"""Attachments as callers supply them, and the references by which the journal identifies them."""

import io
import os
import re
import stat
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import IO, Any, Literal, NamedTuple, Self, TypedDict, Unpack
from urllib.parse import unquote_to_bytes

import pybase64
from msgspec import Struct, convert, to_builtins

from foveate.core.errors import InvalidMediaError, MediaLimitError
from foveate.core.sanitize import replace_surrogates

MAX_FILE_BYTES = 256 * 2**20
MAX_SELECTED_PAGES = 100_000
MEDIA_ID = re.compile(r"\b(?:img|doc|aud)_[0-9a-f]{12}\b")

Kind = Literal["image", "pdf", "audio", "video", "document"]
Detail = Literal["auto", "low", "high"]
Origin = Literal["user", "tool", "client_tool", "mcp", "model"]


class Selection(Struct, frozen=True, omit_defaults=True):
    """The part of an attachment that was requested.

    Attributes:
        region: Left, top, right and bottom, as fractions of the upright image or page.
        pages: Page numbers, starting at 1.
        text_only: Whether a page that has text is sent without its image.
        result: The hash of a search or query result, which is sent instead of the file.
    """

    region: tuple[float, float, float, float] | None = None
    pages: tuple[int, ...] | None = None
    text_only: bool = False
    result: str | None = None


class MediaRef(Struct, frozen=True, omit_defaults=True, tag="media"):
    """A reference to a stored attachment. It contains no bytes, so it is safe to log.

    Attributes:
        sha256: The hash of the original bytes.
        media_type: The type detected from the bytes.
        size: The length of the original, in bytes.
        kind: "image", "pdf", "audio", "video" or "document".
        name: The file name, without a directory.
        width: The width in pixels, after EXIF or container rotation.
        height: The height in pixels, after EXIF or container rotation.
        pages: The page count, for a file that has pages.
        seconds: The duration of audio or video.
        detail: The image detail that the caller requested.
        locked: Whether it is a PDF that requires a password. Its decrypted copy is a derived blob.
        selection: The pages or region to send, or None for the whole file.
        encoding: The character encoding that the caller stated for a text file.
    """

    sha256: str
    media_type: str
    size: int
    kind: Kind
    name: str | None = None
    width: int | None = None
    height: int | None = None
    pages: int | None = None
    seconds: float | None = None
    detail: Detail | None = None
    locked: bool = False
    selection: Selection | None = None
    encoding: str | None = None

    @property
    def id(self) -> str:
        """The short id by which the model refers to it, such as `img_0a1b2c3d4e5f`."""
        prefix = {"image": "img", "audio": "aud"}.get(self.kind, "doc")
        return f"{prefix}_{self.sha256[:12]}"

    def to_dict(self) -> dict[str, Any]:
        """Serialise the reference, so that an application can store it.

        Returns:
            JSON-compatible data that `from_dict` accepts.
        """
        return dict(to_builtins(self))

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        """Restore a reference.

        Args:
            fields: The result of `to_dict`.

        Returns:
            An equal `MediaRef`.

        Raises:
            ValueError: If a field is missing or has the wrong type.
        """
        return convert(fields, cls)


class AttachmentOptions(TypedDict, total=False):
    """The keyword arguments of `attach` and of the `from_*` methods. See `Attachment`."""

    media_type: str | None
    name: str | None
    max_part_bytes: int | None
    detail: Detail | None
    password: str | None
    pages: Sequence[int] | None
    encoding: str | None


@dataclass(frozen=True, slots=True, repr=False)
class Attachment:
    """A file's bytes, or a URL to fetch them from. The content is validated at ingestion.

    Create one with `attach`, or with a `from_*` method of `Image`, `Audio` or `File`.

    Attributes:
        data: The file's bytes. Empty for a URL that has not been fetched.
        url: The URL to fetch at ingestion. It is never stored.
        media_type: The type that the caller declared. The bytes must match it.
        type_hint: The type from a `data:` header or an HTTP response. It is used only for text
            formats, which have no signature.
        name: The file name that the model receives. Any directory is removed.
        detail: "low" selects a cheaper image size on models that offer one.
        password: The password of an encrypted PDF.
        max_part_bytes: A size limit for this file.
        ref: The stored reference. It is set on an attachment that a tool receives as an argument.
        pages: The pages to send, counted from 1, such as `[2, 5]` or `range(1, 11)`.
        encoding: The character encoding of a text file. By default it is detected.

    Raises:
        ValueError: If `detail`, `pages` or `encoding` is invalid.
        MediaLimitError: If `data` exceeds `max_part_bytes` or 256 MiB.
    """

    data: bytes = b""
    url: str | None = None
    media_type: str | None = None
    type_hint: str | None = None
    name: str | None = None
    detail: Detail | None = None
    password: str | None = None
    max_part_bytes: int | None = None
    ref: MediaRef | None = field(default=None, compare=False)
    pages: Sequence[int] | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        if self.detail not in (None, "auto", "low", "high"):
            raise ValueError(f"detail must be 'auto', 'low' or 'high', got {self.detail!r}.")
        if self.name is not None:
            # An upload's name is often the sender's full path.
            base_name = re.split(r"[/\\]", replace_surrogates(self.name))[-1]
            object.__setattr__(self, "name", base_name[:255])
        if self.pages is not None:
            object.__setattr__(self, "pages", _normalize_pages(self.pages))
        if self.encoding is not None and not is_text_encoding(self.encoding):
            raise ValueError(f"encoding must be a name such as 'cp1252', got {self.encoding!r}.")
        check_size(len(self.data), self.max_part_bytes)

    def __repr__(self) -> str:
        source = "from a URL" if self.url else f"{len(self.data):,} bytes"
        return f"<{type(self).__name__} {source}>"

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        """In a tool's arguments, an attachment is an id that the validation context resolves."""
        from pydantic_core import core_schema

        def resolve_id(value: Any, info: core_schema.ValidationInfo) -> Any:
            if isinstance(value, str) and callable(info.context):
                return info.context(cls, value)
            if isinstance(value, cls):
                return value
            raise ValueError("expected the id of an attachment")

        return core_schema.with_info_plain_validator_function(resolve_id)

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: Any) -> dict[str, str]:
        prefix = {"Image": "img", "Audio": "aud"}.get(cls.__name__, "doc")
        return {
            "type": "string",
            "description": f"An attachment's id, such as {prefix}_0a1b2c3d4e5f",
        }

    @classmethod
    def from_bytes(
        cls,
        data: bytes | bytearray | memoryview | IO[bytes],
        **options: Unpack[AttachmentOptions],
    ) -> Self:
        """Create an attachment from bytes.

        Args:
            data: Bytes, or a binary file object, which is read immediately and left open.
            **options: Values for the attributes of the same names.

        Returns:
            The attachment.

        Raises:
            TypeError: If `data` is neither bytes nor a binary file object.
            MediaLimitError: If `data` exceeds `max_part_bytes` or 256 MiB.
        """
        if not isinstance(data, bytes | bytearray | memoryview):
            if isinstance(file_name := getattr(data, "name", None), str):
                options["name"] = options.get("name") or file_name
            data = _read_file_object(data)
        return cls(bytes(data), **options)

    @classmethod
    def from_path(
        cls,
        path: str | os.PathLike[str],
        **options: Unpack[AttachmentOptions],
    ) -> Self:
        """Read a file immediately.

        Args:
            path: The path of a regular file. Only its base name is retained.
            **options: Values for the attributes of the same names.

        Returns:
            The attachment.

        Raises:
            InvalidMediaError: If the file cannot be read, with `reason="path"`.
            MediaLimitError: If the file exceeds `max_part_bytes` or 256 MiB.
        """
        path = os.path.expanduser(path)
        problem = "it is not a regular file"
        try:
            if stat.S_ISREG((file_stat := os.stat(path)).st_mode):
                check_size(file_stat.st_size, options.get("max_part_bytes"))
                with open(path, "rb") as file:
                    data = file.read()
                options["name"] = options.get("name") or os.path.basename(path)
                return cls(data, **options)
        except OSError as error:
            problem = (error.strerror or "it cannot be opened").lower()
        # Raised outside the handler, so that the OSError and its path are not chained.
        base_name = os.path.basename(path)[:100]
        raise InvalidMediaError(f"Cannot read {base_name!r}: {problem}.", reason="path")

    @classmethod
    def from_base64(
        cls,
        data: str | bytes,
        **options: Unpack[AttachmentOptions],
    ) -> Self:
        """Decode an attachment.

        Args:
            data: Base64, which may be line-wrapped, unpadded or URL-safe, or a `data:` URL.
            **options: Values for the attributes of the same names.

        Returns:
            The attachment.

        Raises:
            InvalidMediaError: If `data` is not valid base64, with `reason="bad_base64"`.
            MediaLimitError: If the decoded bytes exceed `max_part_bytes` or 256 MiB.
        """
        raw = data.encode(errors="replace") if isinstance(data, str) else data
        hint, is_base64 = None, True
        if raw[:5].lower() == b"data:":
            header, _, raw = raw[5:].partition(b",")
            hint = header.split(b";")[0].decode(errors="replace") or None
            is_base64 = header.lower().endswith(b";base64")
            raw = unquote_to_bytes(raw)
        if is_base64:
            raw = _decode_base64(raw)
        return cls(raw, type_hint=hint, **options)

    @classmethod
    def from_url(
        cls,
        url: str,
        **options: Unpack[AttachmentOptions],
    ) -> Self:
        """Refer to a remote file.

        Args:
            url: Fetched once, at ingestion, subject to `UrlPolicy`. It is never stored.
            **options: Values for the attributes of the same names.

        Returns:
            The attachment.
        """
        return cls(url=url, **options)


class Image(Attachment):
    """An image. See `Attachment` for its attributes and constructors."""

    __slots__ = ()


class Audio(Attachment):
    """An audio file. See `Attachment` for its attributes and constructors."""

    __slots__ = ()


class File(Attachment):
    """A PDF, video, office or text file. See `Attachment` for its attributes and constructors."""

    __slots__ = ()


class ExportedAttachment(NamedTuple):
    """An attachment in the form in which it may leave for a third party.

    Attributes:
        parts: The renditions, each after its label if it has one.
        changes: How the parts differ from the original.
    """

    parts: list[str | File]
    changes: list[str]


def get_attachment_class(kind: Kind) -> type[Attachment]:
    return Image if kind == "image" else Audio if kind == "audio" else File


def check_size(
    size: int, max_part_bytes: int | None, max_source_bytes: int = MAX_FILE_BYTES
) -> None:
    for scope, limit in (("part_bytes", max_part_bytes), ("source_bytes", max_source_bytes)):
        if limit is not None and size > limit:
            raise MediaLimitError(
                f"The file has {size:,} bytes; the limit is {limit:,} (max_{scope}). "
                "Send a smaller file.",
                scope=scope,
                limit=limit,
                actual=size,
            )


def is_text_encoding(name: str) -> bool:
    try:
        b"a".decode(name, "replace")
    except (LookupError, TypeError, ValueError):
        return False
    return True


def _normalize_pages(pages: Any) -> tuple[int, ...]:
    numbers = [pages] if type(pages) is int else pages
    numbers = list(islice(numbers, MAX_SELECTED_PAGES + 1)) if isinstance(numbers, Iterable) else []
    is_valid = all(type(number) is int and 0 < number < 2**31 for number in numbers)
    if not is_valid or not 0 < len(numbers) <= MAX_SELECTED_PAGES:
        raise ValueError(
            f"pages must be from 1 to {MAX_SELECTED_PAGES:,} page numbers, counted from 1, such "
            f"as [2, 5] or range(1, 11), got {repr(pages)[:60]}."
        )
    return tuple(sorted(set(numbers)))


def _read_file_object(file: IO[bytes]) -> bytes:
    if not hasattr(file, "read"):
        raise TypeError(f"data must be bytes or a binary file object, got {type(file).__name__}.")
    if isinstance(file, io.TextIOBase):
        raise TypeError("The file is open in text mode. Open it with 'rb'.")
    chunks, size = [], 0
    # A pipe or socket may return short reads, and may never reach end of file.
    while chunk := file.read(2**20):
        chunks.append(chunk)
        check_size(size := size + len(chunk), None)
    return b"".join(chunks)


def _decode_base64(text: bytes) -> bytes:
    text = text.translate(bytes.maketrans(b"-_", b"+/"), b" \t\r\n")
    try:
        return pybase64.b64decode(text + b"=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise InvalidMediaError("The data is not valid base64.", reason="bad_base64") from None
