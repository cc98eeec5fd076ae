"""One use of an attachment in a conversation."""

from dataclasses import dataclass

from foveate.core.attachments import MediaRef, Origin
from foveate.core.messages import Message


@dataclass(frozen=True, slots=True)
class AttachmentOccurrence:
    """An attachment at one position in one message. The same file may occur several times.

    Attributes:
        id: The message's id and the attachment's index within it, joined by a dot.
        ref: The attachment.
        origin: The message's origin.
        tool_name: The tool that returned it, if any.
        is_unanswered: Whether no reply follows it yet. Other occurrences are history, and a
            failure to send them gives a placeholder instead of an error.
        preceding_image_count: The number of images before it in its message.
        message_refs: Every attachment of its message.
        is_embedded: Whether it is part of a server tool's block that returns to its issuer.
    """

    id: str
    ref: MediaRef
    origin: Origin
    tool_name: str | None = None
    is_unanswered: bool = False
    preceding_image_count: int = 0
    message_refs: tuple[MediaRef, ...] = ()
    is_embedded: bool = False

    @property
    def message_id(self) -> str:
        return self.id.rpartition(".")[0]

    @property
    def is_from_tool(self) -> bool:
        return self.origin not in ("user", "model")


def make_occurrence_id(message: Message, index: int) -> str:
    return f"{message.id}.{index}"


def list_occurrences(message: Message) -> list[AttachmentOccurrence]:
    occurrences, image_count = [], 0
    is_embedded = message.role == "assistant"  # `History` moves every other file to a user turn.
    for index, ref in enumerate(refs := message.media):
        occurrence_id, tool_name = make_occurrence_id(message, index), message.name or None
        occurrences.append(
            AttachmentOccurrence(
                occurrence_id, ref, message.origin, tool_name, False, image_count, refs, is_embedded
            )
        )
        image_count += ref.kind == "image"
    return occurrences
