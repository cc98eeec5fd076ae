"""The caller's input to a new run, and the fingerprint that recognises it when it is repeated."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from foveate.core.attachments import Attachment, MediaRef, Selection
from foveate.core.input_limits import check_text_size
from foveate.core.messages import ChatMessage, Content, ContextBlock, Message, Reasoning, ToolCall
from foveate.store.database import validate_id

# The fingerprint is stored, so these names and field lists are frozen. A new field is excluded.
_FINGERPRINT_FORMATS: dict[type, tuple[str, str]] = {
    MediaRef: (
        "MediaRef",
        "sha256 media_type size kind name width height pages seconds detail locked selection",
    ),
    Selection: ("Selection", "region pages"),
    ToolCall: ("ToolCall", "name params id error"),
    Reasoning: ("Reasoning", "text data"),
}


@dataclass(frozen=True, slots=True)
class RunInput:
    contents: tuple[Content, ...]
    history: Sequence[ChatMessage | Message] = ()
    runs: Sequence[str] = ()
    context: Sequence[ContextBlock] = ()
    metadata: Mapping[str, Any] | None = None
    conversation_id: str | None = None
    replaces_run_id: str | None = None

    def __post_init__(self) -> None:
        if not any(part.strip() if isinstance(part, str) else True for part in self.contents):
            raise ValueError("user_input is empty. Provide text or an attachment.")
        # A long conversation passes thousands of ids, so they are checked without a Python loop.
        has_only_ids = all(issubclass(id_type, str) for id_type in set(map(type, self.runs)))
        if isinstance(self.runs, str) or not has_only_ids or len(set(self.runs)) < len(self.runs):
            raise ValueError(
                "runs must be a list of run ids without duplicates, as in result.runs."
            )
        if self.conversation_id is not None:
            validate_id("conversation_id", self.conversation_id)
        if self.replaces_run_id is not None and self.conversation_id is None:
            raise ValueError("replaces_run_id requires the conversation_id of the run to replace.")
        if not all(isinstance(block, ContextBlock) for block in self.context):
            raise TypeError("context must be a list of ContextBlock objects.")
        if not all(isinstance(message, ChatMessage | Message) for message in self.history):
            raise TypeError("history must be a list of ChatMessage or Message objects.")
        check_text_size((block.content for block in self.context), "context")
        for message in self.history:
            check_text_size(message.parts, "A message in history")

    def compute_fingerprint(self) -> str:
        turns = [self.contents, *(message.parts for message in self.history)]
        described_turns = [[_describe_part(part) for part in parts] for parts in turns]
        inputs = (described_turns, list(self.runs), [block.content for block in self.context])
        return hashlib.sha256(ascii(inputs).encode()).hexdigest()[:32]


def _describe_part(part: Any) -> str:
    if isinstance(part, Attachment):
        digest = hashlib.sha256(part.data or (part.url or "").encode()).hexdigest()
        return f"{digest} {part.pages} {part.encoding}" if part.pages or part.encoding else digest
    if type(part) not in _FINGERPRINT_FORMATS:
        return repr(part)
    name, fields = _FINGERPRINT_FORMATS[type(part)]
    values = (f"{field}={_describe_part(getattr(part, field))}" for field in fields.split())
    return f"{name}({', '.join(values)})"
