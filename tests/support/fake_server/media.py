"""Decodes the attachments of a request. Each payload is decoded once and its metadata cached."""

import hashlib
import io
from dataclasses import dataclass, field, replace

import pybase64
from PIL import Image

# FFmpeg's name for a container, and the media types that may be declared for it.
CONTAINERS = {
    "wav": ("audio/wav", "audio/x-wav"),
    "mp3": ("audio/mpeg", "audio/mp3"),
    "aiff": ("audio/aiff", "audio/x-aiff"),
    "aac": ("audio/aac",),
    "ogg": ("audio/ogg",),
    "flac": ("audio/flac",),
    "mov": ("audio/mp4", "audio/m4a", "video/mp4", "video/quicktime", "video/mov", "video/3gpp"),
    "matroska": ("audio/webm", "video/webm"),
    "avi": ("video/avi", "video/x-msvideo"),
    "mpeg": ("video/mpeg", "video/mpg"),
}


@dataclass
class Part:
    """An image, PDF, audio or video part of a received request."""

    sha256: str
    media_type: str = ""
    """The media type that the request declared."""
    matching_types: tuple[str, ...] = ()
    """The media types that match the bytes. It is empty if the bytes cannot be decoded."""
    size: tuple[int, int] = (0, 0)
    animated: bool = False
    pages: int = 0
    encrypted: bool = False
    seconds: float = 0
    in_tool_result: bool = False
    detail: str | None = None
    base64: str = field(default="", repr=False)

    @property
    def bytes(self):
        return decode(self.base64)

    data = bytes

    def open(self):
        return Image.open(io.BytesIO(self.bytes))


def decode(text):
    return pybase64.b64decode(text, validate=True)


_digests = {}
_parts = {}


def hash_text(text):
    """Return the SHA-256 of `text`, cached by Python's faster but process-specific hash."""
    key = len(text), hash(text)
    if key not in _digests:
        _digests[key] = hashlib.sha256(text.encode()).hexdigest()
    return _digests[key]


def inspect_part(reader, base64, **declared):
    """Return a `Part` with the metadata that `reader` finds and the `declared` fields."""
    key = reader, hash_text(base64)
    if key not in _parts:
        try:
            data = decode(base64)
            _parts[key] = Part(hashlib.sha256(data).hexdigest(), **reader(data))
        except ImportError:
            raise
        except Exception:  # Each decoder raises its own exception types for corrupt data.
            _parts[key] = Part("")
    return replace(_parts[key], base64=base64, **declared)


def read_image(data):
    if data[4:8] == b"ftyp" and data[8:11] != b"avi":
        import pillow_heif

        size = pillow_heif.open_heif(data).to_pillow().size
        return {"matching_types": ("image/heic", "image/heif"), "size": size}
    with Image.open(io.BytesIO(data)) as image:
        image.load()
        media_type = "image/jpeg" if image.format == "MPO" else Image.MIME[image.format]
        animated = image.format in ("GIF", "WEBP") and image.is_animated
        return {"matching_types": (media_type,), "size": image.size, "animated": animated}


def read_pdf(data):
    # pdfium is not thread-safe and the code under test uses it in this process, so use pypdf.
    import pypdf

    reader = pypdf.PdfReader(io.BytesIO(data))
    pages = 0 if reader.is_encrypted else len(reader.pages)
    return {
        "matching_types": ("application/pdf",),
        "pages": pages,
        "encrypted": reader.is_encrypted,
    }


def read_audio_or_video(data):
    import av

    with av.open(io.BytesIO(data)) as container:
        next(container.decode((container.streams.audio or container.streams.video)[0]))
        matching_types = CONTAINERS[container.format.name.split(",")[0]]
        return {
            "matching_types": matching_types,
            "seconds": (container.duration or 0) / av.time_base,
        }
