"""The result of converting an attachment for one model. These values refer to bytes by hash."""

import hashlib
import math
from functools import cached_property
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from foveate.core.attachments import Detail, MediaRef
from foveate.core.notices import NoticeCode
from foveate.core.profile import Profile

CONVERTER_VERSION = 2
"""Increment this when a converter's output changes, so that cached files are converted again."""

# The highest token count of a fitted image in any known model family (Claude 4.7 and later).
_MAX_IMAGE_TOKENS = 4784


class RenderConstraints(Struct, frozen=True, kw_only=True, dict=True):
    """Every input, other than the attachment, that determines a conversion's result."""

    profile: Profile
    """Narrowed by the policy and by provider errors. Unknown image support counts as support."""
    fit: bool = True
    allow_animated: bool = True
    max_pixels: int = 64_000_000
    max_image_bytes: int = 5 * 2**20
    """The limit on one image, before base64 encoding."""
    max_part_bytes: int | None = None
    """The limit on any one rendition, before base64 encoding."""
    max_tokens: int | None = None
    """The limit on the context window tokens that one attachment may use."""
    pdf_as: Literal["best", "pages", "text"] = "best"
    """Guardrails restrict this, because they cannot scan or redact a native PDF."""
    label_pages: bool = False
    """Whether a long text is sent as numbered pages even if it fits whole, for citations."""

    def get_cache_key(self, ref: MediaRef) -> str:
        """Identify the result of converting `ref` under these constraints.

        The key is stored. It hashes values by position, so renaming a field does not change it.
        """
        if ref.selection and ref.selection.result:
            return get_result_key(ref.selection.result)
        inputs = [CONVERTER_VERSION, self._encoded_values, ref.media_type, ref.detail]
        inputs += [ref.encoding] if ref.encoding else []
        return hashlib.sha256(
            msgspec.json.encode([*inputs, _get_values(ref.selection)])
        ).hexdigest()[:16]

    @cached_property
    def _encoded_values(self) -> msgspec.Raw:
        return msgspec.Raw(msgspec.json.encode(_get_values(self)))


def get_result_key(sha256: str) -> str:
    """Return the cache key of a search or query result, which is the same for every model."""
    return f"result:{sha256}"


def _get_values(value: Any) -> Any:
    if not isinstance(value, Struct):
        return value
    items = msgspec.structs.astuple(value)
    return [_get_values(item) if isinstance(item, Struct) else item for item in items]


class Rendition(Struct, frozen=True, omit_defaults=True):
    """One content block of a request: the original's bytes, or a blob derived from them."""

    kind: Literal["image", "pdf", "audio", "video", "text"]
    sha256: str
    media_type: str
    size: int
    label: str = ""
    """Its position in the file, such as "page 2 of 9". It never contains the file's content."""
    width: int = 0
    height: int = 0
    box: tuple[float, float, float, float] | None = None
    """For an image, the left, top, right and bottom that it covers in the upright original."""
    pages: int = 0
    seconds: float = 0.0

    def estimate_tokens(self, profile: Profile, detail: Detail | None = None) -> int:
        """Use the vendor's formula where it is known, and otherwise a non-zero approximation."""
        match self.kind:
            case "image":
                exact = profile.sizing.for_detail(detail).count_tokens(self.width, self.height)
                return exact or min(max(85, self.size // 750), _MAX_IMAGE_TOKENS)
            case "pdf":
                return self.pages * profile.page_tokens
            case "audio":
                return math.ceil(self.seconds * profile.audio_tokens_per_second)
            case "video":
                return math.ceil(self.seconds * profile.video_tokens_per_second)
            case "text":
                return estimate_text_tokens(self.size)


class RenditionChange(Struct, frozen=True, omit_defaults=True):
    """One way in which the renditions differ from the original. Each becomes a `Notice`."""

    code: NoticeCode
    message: str
    notifies_model: bool = False
    """Whether the model receives `message` too, after the renditions."""


class RenditionSet(Struct, frozen=True, omit_defaults=True):
    """Everything that one model receives for one attachment."""

    renditions: tuple[Rendition, ...] = field(name="pieces")
    changes: tuple[RenditionChange, ...] = ()
    omitted: str | None = None
    """What did not fit, such as "pages 101 to 900". The model can reach it through `look`."""
    audio_omitted: bool = field(default=False, name="unheard")
    """Whether it is a video whose audio track the model does not support."""

    def list_changes(self) -> list[RenditionChange]:
        """Return `changes`, followed by one change for each kind of omission."""
        changes = list(self.changes)
        if self.omitted:
            message = f"Only part of the file was sent. Omitted: {self.omitted}."
            changes.append(RenditionChange(NoticeCode.PARTIAL, message))
        if self.audio_omitted:
            message = "The audio track was omitted, because the model does not support audio."
            changes.append(RenditionChange(NoticeCode.AUDIO_OMITTED, message))
        return changes


def estimate_text_tokens(size: int) -> int:
    """Estimate the tokens in `size` bytes of UTF-8. A provider error corrects an underestimate."""
    return size // 4 + 1


def get_base64_size(size: int) -> int:
    return (size + 2) // 3 * 4
