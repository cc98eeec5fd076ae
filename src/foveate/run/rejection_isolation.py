"""Bisects a rejected request with small probes, when the error does not identify the cause."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from foveate.core.entries import ContentRejected
from foveate.core.entry_buffer import EntryBuffer
from foveate.core.errors import ProviderError
from foveate.core.messages import DECLINED_STOP_REASONS, ToolCall
from foveate.core.request import Media, Reply, Request, Turn, request_reply
from foveate.core.state import ConversationState
from foveate.request.builder import RequestBuilder
from foveate.run.budget import BudgetTracker
from foveate.run.model_router import ModelRouter

_Candidates = list[tuple[str, Sequence[str | Media]]]
"""Content ids, each with the parts that a probe sends for it."""
_BAD_REQUEST_STATUSES = (400, 415, 422)


def is_empty_refusal(reply: Reply) -> bool:
    """Return whether the model declined without any text or tool call."""
    if reply.stop_reason not in DECLINED_STOP_REASONS:
        return False
    return not reply.text.strip() and not any(isinstance(p, ToolCall) for p in reply.parts)


@dataclass(slots=True, kw_only=True, repr=False, eq=False)
class RejectionIsolator:
    router: ModelRouter
    state: ConversationState
    entries: EntryBuffer
    builder: RequestBuilder
    budget: BudgetTracker

    async def isolate_rejected_content(self, error: ProviderError) -> bool:
        """Mark the content that caused `error` as rejected. Return whether to retry the step."""
        refusal, state = error.refusal, self.state
        is_moderation = refusal is not None and refusal.kind == "moderated"
        # Moderation can be caused by text too, while any other rejection is caused by media.
        suspects = [
            (occurrence, relevant)
            for occurrence, parts in self.builder.list_included()
            if (relevant := [part for part in parts if is_moderation or isinstance(part, Media)])
        ]
        unanswered = [o for o, _ in suspects if state.is_unanswered(o.message_id)]
        if refusal is None:
            # The cause may be anything, so probe only for a file that the caller cannot withdraw.
            can_withdraw_all = len(suspects) == sum(o.origin == "user" for o in unanswered)
            if can_withdraw_all or error.status_code not in _BAD_REQUEST_STATUSES:
                return False
        # If the prompt and tools are rejected without any file, no file is the cause.
        is_certain = refusal is not None and not refusal.guessed
        if not is_certain and await self._is_probe_rejected(error, [], self.builder.header):
            return False

        files: _Candidates = list({o.ref.sha256: parts for o, parts in suspects}.items())
        if is_certain and not is_moderation and len(files) == 1:
            rejected_ids = [files[0][0]]
        else:
            rejected_ids = await self._bisect_candidates(error, files)
        if is_moderation and not rejected_ids:
            rejected_ids = await self._bisect_candidates(error, await self._list_older_texts())
        should_retry = bool(rejected_ids)
        if refusal and not rejected_ids:
            # No item is rejected alone. Mark the newest content, so that the next turn can work.
            occurrences = unanswered if unanswered or is_moderation else [o for o, _ in suspects]
            messages = [
                m for m in state.run.messages if is_moderation and state.is_unanswered(m.id)
            ]
            rejected_ids = [o.id for o in occurrences] + [message.id for message in messages]
            should_retry = bool(rejected_ids) and all(m.origin != "user" for m in messages)
        for content_id in rejected_ids:
            self.entries.add(ContentRejected(self.router.model.profile_key, content_id, str(error)))
        return should_retry

    async def _list_older_texts(self) -> _Candidates:
        rejections = self.state.rejections[self.router.model.profile_key]
        return [
            (message.id, [await self.builder.prepare_text(group, message)])
            for group in self.builder.history.groups
            for message in group.messages
            if message.text.strip()
            and not self.state.is_unanswered(message.id)
            and message.id not in rejections
        ]

    async def _bisect_candidates(self, error: ProviderError, candidates: _Candidates) -> list[str]:
        if not candidates or not await self._is_probe_rejected(error, candidates, Request(())):
            return []
        if len(candidates) == 1:
            return [candidates[0][0]]
        middle = len(candidates) // 2
        first_half = await self._bisect_candidates(error, candidates[:middle])
        return first_half + await self._bisect_candidates(error, candidates[middle:])

    async def _is_probe_rejected(
        self, original_error: ProviderError, candidates: _Candidates, header: Request
    ) -> bool:
        parts = [part for _, candidate_parts in candidates for part in candidate_parts]
        probe = replace(
            header,
            turns=[Turn("user", (*parts, "Reply with OK."))],
            max_tokens=16,
            minimal_reasoning=True,
        )
        try:
            reply = await request_reply(self.router.provider, probe)
        except ProviderError as error:
            if error.refusal and error.refusal.kind in ("bad_media", "moderated"):
                return True
            is_same_status = error.status_code == original_error.status_code
            if not error.refusal and is_same_status and error.status_code in _BAD_REQUEST_STATUSES:
                return True
            raise
        self.budget.record_usage(
            self.budget.measure_reply(reply, self.router.model.profile), "probe"
        )
        return is_empty_refusal(reply)
