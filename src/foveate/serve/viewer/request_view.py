"""Describes one step for the viewer: the request as `replay_request` rebuilds it, and its reply."""

import asyncio
from itertools import groupby

from msgspec.structs import replace

from foveate.core import entries as e
from foveate.core.attachments import MediaRef
from foveate.core.errors import BlobIntegrityError, BlobNotFoundError
from foveate.core.messages import Message, Part, Reasoning, ServerPart, ServerToolResult, ToolCall
from foveate.core.request import Media, ServerBlock
from foveate.core.request_details import RequestDetails, apply_masks
from foveate.core.state import ConversationState
from foveate.request.replay import replay_request
from foveate.request.turn_builder import BuiltPart, TextEdit
from foveate.serve.viewer.attachments import serialize_attachment, serialize_embedded_file
from foveate.serve.viewer.computer import find_screenshots, serialize_computer_action
from foveate.serve.viewer.text_changes import compare_texts, describe_edit, format_call
from foveate.serve.viewer.timeline import JsonObject, Step, Timeline
from foveate.store import RunStore


class TextReader:
    """Reads text renditions. The page fetches the other renditions itself."""

    def __init__(self, store: RunStore, tenant_id: str | None) -> None:
        self._blobs, self._tenant_id = store.blobs, tenant_id

    async def read_text(self, original_sha256: str, sha256: str) -> str:
        try:
            return (await self._blobs.read_blob(self._tenant_id, original_sha256, sha256)).decode()
        except (BlobNotFoundError, BlobIntegrityError):
            return ""

    async def read_base64(self, original_sha256: str, sha256: str) -> bytes:
        return b""


class StepView:
    """Create one for each response, because `build_view` consumes its state."""

    def __init__(
        self, store: RunStore, tenant_id: str | None, timeline: Timeline, step: Step
    ) -> None:
        self._store, self._tenant_id = store, tenant_id
        self._timeline, self._step = timeline, step
        self._state = ConversationState()
        self._run_ids: dict[str, str] = {}
        """A blob can be read only through a run that references it, which may be a replayed run."""
        self._unavailable: dict[str, str] = {}
        self._screenshots: dict[str, MediaRef] = {}
        self._resolutions: dict[str, e.AttachmentResolved] = {}
        self._embedded_files: dict[tuple[str, str], Media | TextEdit] = {}
        self._changed_ids = {resolution.occurrence_id for resolution in step.list_resolutions()}

    async def build_view(self, attempt_number: int | None) -> JsonObject:
        """Describe the attempt with that number, counted from 1, or by default the last one."""
        step, attempts = self._step, self._step.list_attempts()
        attempt_number = min(attempt_number or len(attempts), len(attempts))
        end, attempt = attempts[attempt_number - 1] if attempts else (None, None)
        deleted_ids = await self._load_state(end)
        view: JsonObject = {
            "outcome": self._timeline.get_outcome(step),
            "attempts": [{"is_failed": entry is not step.reply} for _, entry in attempts],
            "attempt": attempt_number,
            "failures": [failure._asdict() for failure in step.failures],
            "notes": step.list_notes(),
            "deleted_runs": deleted_ids,
            "unavailable": self._unavailable,
        }
        if attempt is None or end is None:
            return view | {"unsent": [self._serialize_stored(m) for m in step.list_new_messages()]}
        view |= await self._serialize_request(attempt, self._timeline.entries[end - 1])
        if isinstance(attempt, e.RequestFailed):
            return view | {"error": attempt.error}
        return view | {
            "reply": self._serialize_stored(attempt.message),
            "citations": [
                {"check": check, "ref": ref, "run": self._get_run_id(ref)}
                for check in attempt.citation_checks
                if (ref := self._state.refs.get(check.media_id))
            ],
        }

    async def _load_state(self, end: int | None) -> list[str]:
        """Apply the entries before the index `end`. Return the ids of the deleted earlier runs."""
        store, timeline, run_ids = self._store, self._timeline, self._timeline.run.started.runs
        journals = await store.journal.load_entries(self._tenant_id, run_ids, expand_runs=False)
        journals[timeline.run_id] = timeline.entries[:end]

        def apply_entries() -> None:
            for run_id in (*run_ids, timeline.run_id):
                for entry in journals.get(run_id, ()):
                    self._state.apply(entry)
                    self._run_ids |= {ref.sha256: run_id for ref in e.get_media_refs(entry)}

        await asyncio.to_thread(apply_entries)
        replies = [self._step.reply.message] if self._step.reply else []
        self._screenshots = find_screenshots([*self._state.messages, *replies])
        digests = [*self._run_ids, *(ref.sha256 for reply in replies for ref in reply.media)]
        _, self._unavailable = await store.blobs.find_unavailable(self._tenant_id, digests)
        return [run_id for run_id in run_ids if run_id not in journals]

    async def _serialize_request(
        self, attempt: e.ModelReplied | e.RequestFailed, preceding: e.Entry
    ) -> JsonObject:
        state, details, profile = self._state, self._state.request_details, attempt.request.profile
        details.apply_changes(changes := attempt.details or RequestDetails())
        messages, is_recorded = state.messages, details.options is not None
        if isinstance(preceding, e.MessagesEdited):
            if preceding.items is None:
                # The offsets of the masks refer to the edited text, which has been erased.
                details.masks, is_recorded = {}, False
            else:
                messages = state.edited_messages
        self._resolutions = state.resolved_attachments[profile]
        reader = TextReader(self._store, self._tenant_id)
        request = await replay_request(state, messages, profile, reader)
        self._embedded_files = _find_embedded_files(request.parts)
        edited, prompt = {message.id: message for message in messages}, details.prompt
        retained_ids = [message.id for message in state.messages if message.id in edited]
        return {
            "size": attempt.request,
            "is_exact": request.prefix_digest == attempt.request.prefix,
            "is_recorded": is_recorded,
            "prompt": prompt and prompt.text and describe_edit(TextEdit(prompt.text, prompt.masks)),
            "declarations": details.declarations,
            "is_header_new": bool(changes.prompt or changes.declarations),
            "messages": self._serialize_messages(request.parts, edited),
            "summarised": list(map(self._serialize_stored, request.layout.summarised_messages)),
            "replaced_by_hook": [
                self._serialize_stored(m) for m in state.messages if edited.get(m.id) != m
            ],
            "is_reordered": retained_ids != list(filter(set(retained_ids).__contains__, edited)),
        }

    def _serialize_messages(
        self, built_parts: list[BuiltPart], edited: dict[str, Message]
    ) -> list[JsonObject]:
        """`edited` has the messages that the builder received, by id."""
        run, serialized = self._state.run, []
        stored_by_id = {message.id: message for message in self._state.messages}
        new_ids = {m.id for m in self._step.list_new_messages()}
        new_ids -= {m.id for m in run.started.history}
        for _, group in groupby(built_parts, lambda part: id(part.message)):
            parts = list(group)
            message = parts[0].message
            source, stored = edited.get(message.id), stored_by_id.get(message.id)
            name, hook, is_new = message.name, None, message.id in new_ids
            if message.role == "user" and message.origin == "model":
                # The files that a model generated return in a user message with its reply's id.
                is_new = bool(run.last_reply and message.id.startswith(run.last_reply.message.id))
            elif message.id == "summary":
                name = "summary"
                is_new = any(isinstance(x, e.HistorySummarised) for x in self._step.entries)
            elif message.id == run.started.input.id and message is not source:
                name = "context"
            elif source and source != stored:
                hook = "edited" if stored else "added"
            originals = _pair_parts(message, stored) if hook and stored else {}
            values = (self._serialize_built(p, originals.get(id(p.source))) for p in parts)
            fields = {"name": name, "hook": hook, "new": is_new or hook == "added"}
            serialized.append(_describe_message(message, list(filter(None, values))) | fields)
        return serialized

    def _serialize_built(self, part: BuiltPart, stored: Part | None) -> JsonObject | None:
        """`stored` is the counterpart of `part.source` before `before_model` changed it."""
        if isinstance(part.source, MediaRef):
            return self._serialize_sent_attachment(part, part.source)
        match value := part.values[0] if part.values else None:
            case str():
                edit = part.edits[0] if part.edits else TextEdit(value, ())
                return {"text": describe_edit(edit, stored if isinstance(stored, str) else None)}
            case ToolCall() if isinstance(part.source, ToolCall):
                original = stored if isinstance(stored, ToolCall) else part.source
                texts = format_call(original), format_call(value)
                sent = compare_texts(*texts, "edited" if stored else "masked")
                return self._serialize_part(replace(value, id=part.source.id)) | {"call": sent}
            case Reasoning() if part.group and part.group.turn:
                if value not in part.group.turn.parts:  # It was dropped after it was built.
                    return None
        return self._serialize_part(part.source) if value and part.source else None

    def _serialize_sent_attachment(self, part: BuiltPart, ref: MediaRef) -> JsonObject | None:
        resolution = self._resolutions.get(part.occurrence_id)
        fields = {"run": self._get_run_id(ref), "changed": part.occurrence_id in self._changed_ids}
        if part.group and part.group.role == "assistant":
            file = self._embedded_files.get((part.message.id, ref.id))
            return serialize_embedded_file(ref, resolution, file) | fields if file else None
        attachment = serialize_attachment(ref, resolution)
        renditions = attachment["renditions"]
        # Each rendition has one text: its content or its label. Notes follow them.
        for rendition, edit in zip(renditions, part.edits, strict=False):
            if ref.sha256 not in self._unavailable or rendition["rendition"].kind != "text":
                rendition["sent"] = describe_edit(edit)
        notes = [describe_edit(edit) for edit in part.edits[len(renditions) :]]
        return attachment | fields | {"sent_notes": notes}

    def _serialize_stored(self, message: Message) -> JsonObject:
        return _describe_message(message, [self._serialize_part(part) for part in message.parts])

    def _serialize_part(self, part: Part) -> JsonObject:
        if isinstance(part, MediaRef):
            return serialize_attachment(part, None) | {"run": self._get_run_id(part)}
        if isinstance(part, ServerPart):
            return {"server": replace(part, data=None)}
        if isinstance(part, Reasoning):
            return {"reasoning": part.text}
        if isinstance(part, str):
            return {"text": compare_texts(part, part)}
        action = serialize_computer_action(part, self._screenshots, self._run_ids)
        return {"call": compare_texts(text := format_call(part), text), "computer": action}

    def _get_run_id(self, ref: MediaRef) -> str:
        return self._run_ids.get(ref.sha256, self._timeline.run_id)


def _describe_message(message: Message, parts: list[JsonObject]) -> JsonObject:
    return {
        "role": message.role,
        "name": message.name,
        "failed": not message.success,
        "parts": parts,
    }


def _find_embedded_files(parts: list[BuiltPart]) -> dict[tuple[str, str], Media | TextEdit]:
    """Return what the server tools' blocks contain for each file, by message id and file id."""
    files = {}
    for part in parts:
        match part.source, part.values:
            case ServerToolResult(file_ids=file_ids), [ServerBlock(files=values)]:
                edits = {apply_masks(edit.original, edit.masks): edit for edit in part.edits}
                for file_id, file in zip(file_ids, values, strict=False):
                    files[part.message.id, file_id] = (
                        edits.get(file, TextEdit(file, ())) if isinstance(file, str) else file
                    )
    return files


def _pair_parts(edited: Message, stored: Message) -> dict[int, Part]:
    """Map the `id` of each text and call that a hook changed to the part that it replaced."""
    pairs: dict[int, Part] = {}
    for part_type in (str, ToolCall):
        removed = (p for p in stored.parts if isinstance(p, part_type) and p not in edited.parts)
        added = (p for p in edited.parts if isinstance(p, part_type) and p not in stored.parts)
        pairs |= {id(part): next(removed, "") for part in added}
    return pairs
