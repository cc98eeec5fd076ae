"""Validates a provider's reply, and adds it to the conversation."""

from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from foveate.attachments.ingest import Ingestor
from foveate.core.attachments import Attachment, MediaRef
from foveate.core.computer import COMPUTER_TOOL_NAME, find_computer_spec, find_screenshot_size
from foveate.core.entries import CitationCheck, MessageAdded, ModelReplied, UsageRecorded
from foveate.core.entry_buffer import EntryBuffer
from foveate.core.errors import OutputError
from foveate.core.messages import (
    DECLINED_STOP_REASONS,
    INCOMPLETE_STOP_REASONS,
    Message,
    Part,
    Reasoning,
    ServerPart,
    ServerToolCall,
    ServerToolResult,
    SourceCitation,
    ToolCall,
    generate_id,
)
from foveate.core.notices import NoticeCode
from foveate.core.request import Reply, Request, ServerToolFiles
from foveate.core.sanitize import replace_surrogates, replace_surrogates_in_json
from foveate.core.state import ConversationState
from foveate.core.usage import UsageRecord
from foveate.guardrails.redaction import Redactor
from foveate.run.citation_checks import CitationChecker
from foveate.run.event_dispatch import EventEmitter
from foveate.run.request_log import record_failure, record_request
from foveate.run.request_preparation import PreparedRequest
from foveate.run.structured_output import StructuredOutput

_MAX_OUTPUT_CORRECTIONS = 2


@dataclass(slots=True, kw_only=True, repr=False, eq=False)
class ReplyRecorder:
    output: StructuredOutput | None
    citations: CitationChecker
    state: ConversationState
    entries: EntryBuffer
    emitter: EventEmitter
    ingestor: Ingestor
    redactor: Redactor

    async def record_reply(
        self, reply: Reply, usage_record: UsageRecord, prepared: PreparedRequest
    ) -> Message:
        request, stop_reason, output_error = prepared.summary, reply.stop_reason, None
        checks: tuple[CitationCheck, ...] = ()
        try:
            message = await self._convert_reply(reply, prepared.request)
            if self.output and not message.calls and stop_reason not in INCOMPLETE_STOP_REASONS:
                checks = await self.citations.check_citations(self.output.parse(message.text))
        except OutputError as error:
            output_error = error
        except BaseException as error:
            # The reply was paid for, but it must not count as a checked answer.
            record_failure(self.entries, prepared, error)
            self.entries.add(UsageRecorded(usage_record, "unchecked"))
            raise
        if any(map(_is_vendor_specific, message.parts)):
            message = replace(message, issuer=request.profile, prefix=request.prefix)
        details = record_request(self.entries, prepared)
        self.entries.add(ModelReplied(message, stop_reason, usage_record, request, checks, details))
        self.emitter.clear_deltas()
        for reported in reply.notices:
            self.entries.add_notice(reported.code, reported.message, reported.media_id, warn=True)
        if stop_reason == "max_tokens" and not message.calls:
            notice = "The answer was truncated at max_tokens."
            self.entries.add_notice(NoticeCode.TRUNCATED, notice, warn=True)
        if stop_reason == "other" and not message.calls:
            notice = "The answer may be truncated: the vendor reported an unknown stop reason."
            self.entries.add_notice(NoticeCode.TRUNCATED, notice, warn=True)
        if stop_reason in DECLINED_STOP_REASONS:
            notice = f"The model declined to answer, with the stop reason {stop_reason}."
            self.entries.add_notice(NoticeCode.DECLINED, notice, warn=True)
        if output_error:
            self._request_correction(output_error)
        return message

    def _request_correction(self, error: OutputError) -> None:
        """Ask the model to correct an invalid answer, or raise `error` if it cannot."""
        if self.state.run.correction_count >= _MAX_OUTPUT_CORRECTIONS:
            raise error
        correction = Message(
            "user", (f"{error} Answer again, with the JSON alone.",), generate_id()
        )
        self.entries.add(MessageAdded(correction, is_correction=True))

    async def _convert_reply(self, reply: Reply, request: Request) -> Message:
        parts: list[Part] = []
        call_ids: set[str] = set()
        for part in reply.parts:
            match part:
                case str():
                    text = replace_surrogates(part)
                    parts.append(self.redactor.restore_values(text, escape=bool(self.output)))
                case ToolCall():
                    parts.append(self._convert_call(part, call_ids, request))
                case Reasoning():
                    data = replace_surrogates_in_json(msgspec.to_builtins(part.data))
                    parts.append(Reasoning(replace_surrogates(part.text), data))
                case Attachment():
                    ingested = await self._ingest_file(part)
                    # A placeholder would shift the spans of the citations.
                    if isinstance(ingested, MediaRef) or not _has_citations(reply):
                        parts.append(ingested)
                case ServerToolCall() | ServerToolResult():
                    parts.append(part)
                case SourceCitation():
                    parts.append(self._convert_citation(part, reply))
                case ServerToolFiles():
                    files = [await self._ingest_file(file) for file in part.files]
                    ids = tuple(file.id if isinstance(file, MediaRef) else "" for file in files)
                    parts.append(replace(part.result, file_ids=ids))
                    parts += [file for file in files if isinstance(file, MediaRef)]
        message = Message("assistant", tuple(parts), generate_id(), "model")
        return self.redactor.annotate_message(message)

    async def _ingest_file(self, file: Attachment) -> str | MediaRef:
        [ingested], errors = await self.ingestor.ingest_with_placeholders([file], "model")
        for error in errors:
            notice = f"The model generated a file that is unusable. {error}"
            self.entries.add_notice(NoticeCode.UNUSABLE, notice)
        return ingested

    def _convert_citation(self, citation: SourceCitation, reply: Reply) -> SourceCitation:
        """Move the span to the answer in which a guardrail's placeholders are restored."""
        if not self.redactor.text_guardrails:
            return citation
        start, end = (
            len(self.redactor.restore_values(reply.text[:index], escape=bool(self.output)))
            for index in (citation.start, citation.end)
        )
        return replace(citation, start=start, end=end)

    def _convert_call(self, call: ToolCall, reply_call_ids: set[str], request: Request) -> ToolCall:
        if call.name == COMPUTER_TOOL_NAME and (spec := find_computer_spec(request)):
            call = replace(call, screenshot_size=find_screenshot_size(request, spec))
        if call.native:
            call = replace(call, native=self.redactor.restore_values(call.native))
        call_id = call.id
        is_duplicate = call_id in reply_call_ids or call_id in self.state.call_ids
        # A slash is reserved for the ids of a sub-agent's calls.
        if not call_id or "/" in call_id or is_duplicate:
            call_id = f"call_{generate_id()}"
        reply_call_ids.add(call_id)
        params = self.redactor.restore_values(replace_surrogates_in_json(call.params))
        return replace(call, id=call_id, name=replace_surrogates(call.name), params=params)


def _is_vendor_specific(part: Part) -> bool:
    if isinstance(part, ToolCall):
        return part.native is not None
    return isinstance(part, Reasoning | ServerPart)


def _has_citations(reply: Reply) -> bool:
    return any(isinstance(part, SourceCitation) for part in reply.parts)
