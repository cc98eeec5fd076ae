"""Notices, which report to the caller that the model did not receive something unchanged."""

from enum import StrEnum, auto

from msgspec import Struct


class NoticeCode(StrEnum):
    """The kind of a `Notice`. Each member equals its string, which is stored and never changes."""

    # An attachment was converted.
    ANIMATED = auto()
    AS_PAGES = auto()
    AS_TEXT = auto()
    AUDIO_ONLY = "sound_only"
    COMPRESSED = auto()
    CONVERTED = auto()
    DECODED = auto()
    DECRYPTED = auto()
    DESCRIBED = auto()
    ENLARGED = auto()
    FLATTENED = auto()
    FRAMES_SAMPLED = auto()
    METADATA_REMOVED = auto()
    READ_AS = auto()
    ROTATED = "turned"
    SCALED = auto()
    THUMBNAIL_ONLY = auto()
    TILED = auto()
    TONE_MAPPED = auto()

    # Part of an attachment was omitted.
    ATTACHMENTS_OMITTED = "attachments_left_out"
    AUDIO_OMITTED = "unheard"
    IMAGES_OMITTED = "pictures_left_out"
    MEMBER_UNUSABLE = auto()
    PAGES_WITHOUT_TEXT = auto()
    PARTIAL = auto()
    PREVIEW = auto()
    TEXT_OMITTED = "text_left_out"
    UNCONVERTED = auto()
    UNREADABLE = auto()

    # An attachment was replaced with a placeholder.
    DROPPED = auto()
    GUARDRAIL = auto()
    MISSING = auto()
    POLICY = auto()
    PURGED = auto()
    REJECTED = auto()
    SUMMARISED = auto()
    UNSUPPORTED = auto()
    UNUSABLE = auto()

    # Guardrails, hooks and describers.
    DESCRIBER_FAILED = auto()
    GUARDRAIL_TEXT = auto()
    HOOK_FAILED = auto()
    REDACTED = auto()
    TOOL_WITHHELD = auto()
    UNSCANNED = auto()

    # The history in a request differs from the journal.
    COMPACTED = auto()
    OPEN_CALL = auto()
    REASONING_DROPPED = auto()
    REJECTED_TEXT = auto()
    RUN_DELETED = auto()
    SHORTENED = auto()
    UNSUMMARISED = auto()

    # The reply and its cost.
    BUDGET = auto()
    BUDGET_UNPRICED = auto()
    DECLINED = auto()
    FALLBACK = auto()
    NOT_SEEN = auto()
    TRUNCATED = auto()
    UNKNOWN_CONTENT = auto()


class Notice(Struct, frozen=True, omit_defaults=True):
    """Reports that something was converted, omitted or replaced on its way to the model.

    Attributes:
        code: The kind of change, for programs to branch on.
        message: A description for people. Its wording may change between releases.
        media_id: The id of the attachment that it concerns, if any.
    """

    code: NoticeCode
    message: str
    media_id: str | None = None

    def __str__(self) -> str:
        return f"{self.media_id}: {self.message}" if self.media_id else self.message
