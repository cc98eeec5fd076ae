"""Sends a request, and emits the reply's deltas as the guardrails release them."""

from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from foveate.attachments.purge_tracker import PurgeTracker
from foveate.core.entries import UsageRecorded
from foveate.core.entry_buffer import EntryBuffer
from foveate.core.errors import ProviderError
from foveate.core.messages import ServerToolCall, ServerToolResult, ToolCall
from foveate.core.request import Reply, ServerToolFiles
from foveate.core.sanitize import replace_surrogates
from foveate.core.usage import UsageRecord
from foveate.guardrails.redaction import Redactor
from foveate.guardrails.stream_filter import StreamFilter
from foveate.guardrails.types import GuardrailBlocked
from foveate.run.budget import BudgetTracker
from foveate.run.event_dispatch import EventEmitter
from foveate.run.journal_writer import JournalWriter
from foveate.run.model_router import ModelRouter
from foveate.run.request_log import record_failure
from foveate.run.request_preparation import PreparedRequest


def _list_server_parts(reply: Reply) -> list[ServerToolCall | ServerToolResult]:
    parts = (part.result if isinstance(part, ServerToolFiles) else part for part in reply.parts)
    return [part for part in parts if isinstance(part, ServerToolCall | ServerToolResult)]


class RequestPurgedError(Exception):
    """The provider was about to resend a request that includes a file purged in the meantime."""


@dataclass(slots=True, kw_only=True, repr=False, eq=False)
class ReplyStreamer:
    router: ModelRouter
    is_json: bool
    """Whether the answer is JSON, in which restored values must be escaped."""
    entries: EntryBuffer
    writer: JournalWriter
    emitter: EventEmitter
    purge_tracker: PurgeTracker
    redactor: Redactor
    budget: BudgetTracker

    async def stream_reply(self, prepared: PreparedRequest) -> tuple[Reply, UsageRecord]:
        filters: dict[str, StreamFilter] = {}
        reply, streamed_part_count = None, 0
        if self.emitter.has_unrecorded_deltas:
            self.emitter.emit_progress("retry", "The reply was discarded, and the request rebuilt.")
        self.emitter.emit_progress("model_request", entry=prepared.summary)
        async with aclosing(self.router.provider.stream(prepared.request)) as events:
            async for event in events:
                if isinstance(event, Reply):
                    reply = event
                elif event.type == "retry":
                    filters.clear()
                    streamed_part_count = 0
                    self.emitter.emit_progress("retry", event.text)
                    record_failure(self.entries, prepared, replace_surrogates(event.text))
                    await self._raise_if_purged()
                elif event.part:
                    # A guardrail may still block the reply, so its parts wait for the scan.
                    if not self.redactor.text_guardrails:
                        self.emitter.emit_server_part(replace(event.part, data=None))
                        streamed_part_count += 1
                else:
                    if event.type not in filters:
                        is_json = self.is_json and event.type == "text_delta"
                        filters[event.type] = StreamFilter(self.redactor, is_json=is_json)
                    text = await filters[event.type].feed(replace_surrogates(event.text))
                    self._emit_delta(event.type, text)
        if reply is None:
            raise ProviderError("The provider's stream ended without a reply.")
        usage_record = self.budget.price_usage(
            self.budget.measure_reply(reply, self.router.model.profile)
        )
        try:
            await self._scan_reply(reply)
            for delta_type, stream_filter in filters.items():
                self._emit_delta(delta_type, await stream_filter.flush())
        except GuardrailBlocked:
            self.entries.add(UsageRecorded(usage_record, "blocked"))
            raise
        for part in _list_server_parts(reply)[streamed_part_count:]:
            self.emitter.emit_server_part(replace(part, data=None))
        if "text_delta" not in filters:
            # A consumer that reads only deltas must also receive a reply that was not streamed.
            text = replace_surrogates(reply.text)
            self._emit_delta("text_delta", self.redactor.restore_values(text, escape=self.is_json))
        return reply, usage_record

    def _emit_delta(self, delta_type: str, text: str) -> None:
        if text:
            self.emitter.emit_progress(delta_type, text)

    async def _raise_if_purged(self) -> None:
        unavailable_count = len(self.purge_tracker.unavailable)
        await self.writer.commit_before_request()
        await self.purge_tracker.check_originals()
        if len(self.purge_tracker.unavailable) > unavailable_count:
            raise RequestPurgedError

    async def _scan_reply(self, reply: Reply) -> None:
        if not self.redactor.text_guardrails:
            return
        arguments = [
            part.params for part in reply.parts if isinstance(part, ToolCall | ServerToolCall)
        ]
        for text in (reply.text, "\n".join(_format_arguments(arguments))):
            for result in await self.redactor.scan_text("output", replace_surrogates(text)):
                if result.action == "block":
                    raise GuardrailBlocked(result)
                if result.action == "warn":
                    self.entries.add_scan_result(result)


def _format_arguments(value: Any, label: str = "") -> list[str]:
    """Return each scalar after its key, since a key such as "api_key" identifies it."""
    if isinstance(value, dict):
        lines = [line for key, item in value.items() for line in _format_arguments(item, key)]
        return [label, *lines]
    if isinstance(value, list):
        return [line for item in value or [""] for line in _format_arguments(item, label)]
    # The value starts a line, so that a pattern which is anchored there still matches.
    return [f"{label}:\n{value}"]
