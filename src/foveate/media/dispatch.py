"""The entry points of the package. Each calls a converter and translates its exceptions."""

import dataclasses
import functools
import hashlib
import io
import os
import sys
from collections.abc import Callable
from typing import IO, TYPE_CHECKING, ParamSpec, TypeVar, Unpack, cast

from msgspec.structs import replace

from foveate.core.attachments import (
    Attachment,
    AttachmentOptions,
    Audio,
    File,
    Image,
    MediaRef,
    Selection,
    get_attachment_class,
)
from foveate.core.errors import FoveateError, InvalidMediaError, MediaLimitError
from foveate.core.renditions import RenderConstraints, RenditionSet
from foveate.media import formats
from foveate.media.converters import load_converter
from foveate.media.rendition_builder import RenditionBuilder

if TYPE_CHECKING:
    import PIL.Image

P = ParamSpec("P")
T = TypeVar("T")

# The limit scope and message for each exception. Keys are class names, to avoid importing Pillow.
_LIMIT_ERRORS = {
    "DecompressionBombError": ("image_pixels", "has too many pixels"),
    "DecompressionBombWarning": ("image_pixels", "has more pixels than Pillow is set to allow"),
    "MemoryError": ("unpacked_bytes", "needs more memory than is available"),
    "RecursionError": ("nesting_depth", "has content that is nested too deeply"),
}


def preload_image_support() -> None:
    """Import the image converter and Pillow now.

    Otherwise the first image imports them on a worker thread, which holds the GIL for long enough
    to stall the event loop.
    """
    from foveate.media.converters import images  # noqa: F401


def translate_errors(function: Callable[P, T]) -> Callable[P, T]:
    """Make `function` raise only foveate errors, with no chained cause.

    Decoders raise arbitrary exceptions on a corrupt file, and often quote its bytes in them.
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except FoveateError as error:
            error.__context__ = None
            raise
        except BaseException as error:
            error_name = type(error).__name__
            # A panic in a Rust extension derives from BaseException, not from Exception.
            if not isinstance(error, Exception) and error_name != "PanicException":
                raise
        scope, problem = _LIMIT_ERRORS.get(error_name, (None, None))
        if scope:
            message = f"The file {problem}. Send a smaller file, or a part of it."
            raise MediaLimitError(message, scope=scope)
        message = f"The file is corrupt or truncated ({error_name}). Save or download it again."
        raise InvalidMediaError(message, reason="corrupt")

    return wrapper


def attach(
    source: "str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | PIL.Image.Image",
    **options: Unpack[AttachmentOptions],
) -> Image | Audio | File:
    """Create an attachment, choosing its class from its content.

    A local file is read immediately, and a file object is left open. A web URL is fetched when a
    run ingests the attachment.

    Args:
        source: A path, bytes, a binary file object, a PIL image, a `data:` URL or a web URL.
        **options: `name`, `media_type`, `detail`, `password`, `pages`, `encoding` and
            `max_part_bytes`. They set the `Attachment` attributes of the same names.

    Returns:
        An `Image`, an `Audio`, or a `File` for other content and for web URLs.

    Raises:
        InvalidMediaError: If the path cannot be read or the base64 data is invalid.
        MediaLimitError: If the source exceeds a size limit.
    """
    if isinstance(source, str) and source[:8].lower().startswith(("http://", "https://")):
        return File.from_url(source, **options)
    if isinstance(source, str) and source[:5].lower() == "data:":
        file = File.from_base64(source, **options)
    elif isinstance(source, str | os.PathLike):
        file = File.from_path(source, **options)
    elif (pillow := sys.modules.get("PIL.Image")) and isinstance(source, pillow.Image):
        file = File.from_bytes(_encode_pil_image(source), **options)
    else:
        file = File.from_bytes(cast(bytes, source), **options)
    file_format = formats.detect_format(file.data)
    kind = formats.get_kind(file_format.media_type) if file_format else "document"
    # A container may list its tracks only at its end, so trust an audio file extension here.
    # `inspect_attachment` reads the actual tracks.
    if kind == "video" and formats.get_kind(formats.get_type_from_name(file.name)) == "audio":
        kind = "audio"
    fields = {field.name: getattr(file, field.name) for field in dataclasses.fields(file)}
    attachment = get_attachment_class(kind)(**fields)
    return cast(Image | Audio | File, attachment)


@translate_errors
def _encode_pil_image(image: "PIL.Image.Image") -> bytes:
    from PIL import ImageOps

    from foveate.media import pixels

    upright = pixels.convert_to_8_bit(ImageOps.exif_transpose(image))
    if upright.mode == "CMYK":
        upright = pixels.convert_to_srgb(upright, image.info.get("icc_profile"))
        upright.info.clear()
    upright.save(buffer := io.BytesIO(), "PNG", compress_level=1)
    return buffer.getvalue()


@translate_errors
def inspect_attachment(attachment: Attachment) -> MediaRef:
    """Detect an attachment's format and check it against the source limits.

    Args:
        attachment: An attachment that contains bytes rather than a URL.

    Returns:
        A reference with the file's hash, type and dimensions.

    Raises:
        InvalidMediaError: If the file is empty, corrupt, encrypted, unsupported or not of its
            declared type.
        MediaLimitError: If the file exceeds a limit in `foveate.media.limits`.
        MissingExtraError: If the format needs an extra that is not installed.
    """
    data = attachment.data
    if not data:
        raise InvalidMediaError("The file is empty. Check how it was saved.", reason="empty")
    media_type = _detect_media_type(attachment)
    declared_type = formats.normalize_media_type(attachment.media_type)
    if declared_type and not formats.is_compatible_type(declared_type, media_type):
        raise InvalidMediaError(
            f"The bytes are {media_type}, which is not the declared type. "
            "Correct media_type, or leave it out.",
            reason="type_mismatch",
        )
    kind = formats.get_kind(media_type)
    if kind == "document" and media_type not in formats.OFFICE.values():
        _reject_unexpected_text(attachment, media_type)
    digest = hashlib.sha256(data).hexdigest()
    ref = MediaRef(digest, media_type, len(data), kind, attachment.name, detail=attachment.detail)
    if attachment.pages:
        ref = replace(ref, selection=Selection(pages=tuple(attachment.pages)))
    if attachment.encoding and (kind == "document" or media_type == formats.SVG):
        ref = replace(ref, encoding=attachment.encoding)
    return load_converter(ref).read_properties(attachment, ref)


def _detect_media_type(attachment: Attachment) -> str:
    data = attachment.data
    if file_format := formats.detect_format(data):
        return file_format.media_type
    formats.reject_unsupported_format(data)
    # A recording of a broadcast starts within a frame, so it has no signature. Frame headers have
    # the byte FF, which UTF-8 text never has.
    hints = attachment.media_type, attachment.type_hint, formats.get_type_from_name(attachment.name)
    is_audio = isinstance(attachment, Audio) or any(
        formats.get_kind(hint or "") == "audio" for hint in hints
    )
    if is_audio and b"\xff" in data:
        from foveate.media.converters import ffmpeg

        if media_type := ffmpeg.get_probed_type(ffmpeg.identify_stream(data) or ""):
            return media_type
    from foveate.media.document_types import detect_document_type

    return detect_document_type(attachment)


def _reject_unexpected_text(attachment: Attachment, detected_type: str) -> None:
    """Reject text that was labelled as a binary format. It is usually an HTTP error page."""
    hints = (
        formats.get_type_from_name(attachment.name),
        formats.normalize_media_type(attachment.type_hint),
    )
    if isinstance(attachment, Image | Audio) or any(map(formats.has_signature, hints)):
        raise InvalidMediaError(
            f"The file contains {detected_type}, which contradicts its name or type. "
            "It may be an error page: download it again, "
            "or attach it as a File with a matching name.",
            reason="unsupported_type",
        )


@translate_errors
def convert_attachment(
    data: bytes, ref: MediaRef, constraints: RenderConstraints
) -> tuple[RenditionSet, dict[str, bytes]]:
    """Convert a file to the renditions that one model accepts.

    Args:
        data: The file's bytes, already decrypted if `ref.locked` is set.
        ref: The result of `inspect_attachment`, optionally with a selection.
        constraints: The model's profile and the conversion options.

    Returns:
        The rendition set, and the bytes of each rendition by SHA-256.

    Raises:
        InvalidMediaError: If the file is corrupt or the selection is invalid.
        MediaLimitError: If no representation fits the limits.
        UnsupportedModalityError: If the model accepts no representation of the file.
    """
    builder = RenditionBuilder(data, ref, constraints)
    load_converter(ref).add_renditions(builder)
    return builder.build_rendition_set()


@translate_errors
def decrypt_pdf(data: bytes, password: str | None) -> bytes:
    """Return an unencrypted copy of the PDF in `data`.

    Raises:
        InvalidMediaError: If `password` is wrong or the file is corrupt.
    """
    from foveate.media.converters import pdf

    return pdf.decrypt_document(data, password)


@translate_errors
def extract_audio(data: bytes, ref: MediaRef) -> bytes | None:
    """Return the mixed audio tracks of `data` as MP3 without metadata, or None if it has none.

    Raises:
        InvalidMediaError: If the audio is corrupt.
    """
    from foveate.media.converters import ffmpeg

    return ffmpeg.encode_audio(data, "mpeg", 48) if ref.kind in ("audio", "video") else None


@translate_errors
def decode_pcm(data: bytes, rate: int = 16000) -> bytes:
    """Mix the audio tracks of `data` to mono float32 samples at `rate` Hz.

    Raises:
        InvalidMediaError: If the audio is corrupt.
    """
    from foveate.media.converters import ffmpeg

    return b"".join(block.tobytes() for block in ffmpeg.iter_mono_audio(data, rate))
