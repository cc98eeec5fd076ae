"""Finds the steps of one run that contain a text."""

from collections.abc import Iterator

from foveate.core.attachments import MediaRef
from foveate.core.entries import MessagesEdited
from foveate.core.messages import Message, Part, ServerToolCall, SourceCitation, ToolCall
from foveate.core.request_details import RequestDetails
from foveate.request.part_loader import BlobReader
from foveate.serve.viewer.text_changes import format_call
from foveate.serve.viewer.timeline import Step, Timeline


async def find_steps(timeline: Timeline, query: str, blobs: BlobReader) -> list[int]:
    """Search what is new in each step, and its reply, ignoring case. Steps count from 1."""
    query, numbers = query.casefold(), []
    for number, step in enumerate(timeline.steps, 1):
        texts = list(_iter_step_texts(step))
        for resolution in step.list_resolutions():
            renditions = resolution.rendition_set.renditions if resolution.rendition_set else ()
            for rendition in (r for r in renditions if r.kind == "text"):
                texts.append(await blobs.read_text(resolution.ref.sha256, rendition.sha256))
        if any(query in text.casefold() for text in texts):
            numbers.append(number)
    return numbers


def _iter_step_texts(step: Step) -> Iterator[str]:
    messages = step.list_new_messages() + ([step.reply.message] if step.reply else [])
    for entry in step.entries:
        if isinstance(entry, MessagesEdited):
            messages += (item for item in entry.items or () if isinstance(item, Message))
    for message in messages:
        yield from map(_format_part, message.parts)
    yield from step.list_notes()
    yield from (failure.text for failure in step.failures)
    for _, attempt in step.list_attempts():
        details = attempt.details or RequestDetails()
        yield details.prompt.text if details.prompt else ""
        for turn_masks in details.masks.values():
            yield from (mask.text for masks in turn_masks.values() for mask in masks)


def _format_part(part: Part) -> str:
    match part:
        case str():
            return part
        case MediaRef():
            return f"{part.id} {part.name or ''}"
        case ToolCall() | ServerToolCall():
            return format_call(part)
        case SourceCitation():
            return f"{part.title or ''} {part.url or ''}"
    return part.text
