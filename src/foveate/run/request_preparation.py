"""Produces a run's next request: apply `before_model`, summarise, build, and check for purges."""

import copy
import inspect
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, NamedTuple

from msgspec.structs import replace

from foveate.attachments.ingest import Ingestor
from foveate.attachments.purge_tracker import PurgeTracker
from foveate.concurrency.calls import call_function
from foveate.core.entries import RequestSummary
from foveate.core.messages import ChatMessage, Message
from foveate.core.request import Request
from foveate.core.request_details import RequestDetails
from foveate.core.state import ConversationState
from foveate.request.builder import RequestBuilder
from foveate.run.compaction import Compactor
from foveate.run.journal_writer import JournalWriter
from foveate.run.model_router import ModelRouter
from foveate.run.session import RunSession
from foveate.tools.context import Deps


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelCallContext(Generic[Deps]):
    """The second argument of a `before_model` hook that requires two.

    Attributes:
        run_id: The id of the run that makes the request.
        tenant_id: The tenant that owns the run.
        deps: The agent's `deps`.
        metadata: The run's metadata. In a sub-agent, that of the top-level run.
    """

    run_id: str
    tenant_id: str | None
    deps: Deps = field(repr=False)
    metadata: dict[str, Any]


def bind_hook_context(
    hook: Callable[..., Any], session: RunSession
) -> Callable[[list[Message]], Any]:
    """Bind a `ModelCallContext` to `hook`, unless it can be called with the messages alone."""
    try:
        inspect.signature(hook).bind([])
    except ValueError:  # A built-in function may have no signature.
        return hook
    except TypeError:
        return partial(_call_with_context, hook, session)
    return hook


async def _call_with_context(
    hook: Callable[..., Any], session: RunSession, messages: list[Message]
) -> Any:
    metadata = session.parent.metadata if session.parent else session.run.started.metadata
    context = ModelCallContext(
        run_id=session.run_id,
        tenant_id=session.tenant_id,
        deps=session.config.deps,
        metadata=copy.deepcopy(metadata),
    )
    return await call_function(hook, messages, context)


class PreparedRequest(NamedTuple):
    request: Request
    summary: RequestSummary
    body_id: str
    """Differs between two attempts at one step exactly when their request bodies differ."""
    details: RequestDetails
    edited_messages: list[Message] | None


@dataclass(slots=True, kw_only=True, repr=False, eq=False)
class RequestPreparer:
    before_model: Callable[[list[Message]], Any] | None
    state: ConversationState
    writer: JournalWriter
    purge_tracker: PurgeTracker
    router: ModelRouter
    builder: RequestBuilder
    ingestor: Ingestor
    compactor: Compactor | None

    async def prepare_request(self, *, is_retry: bool) -> PreparedRequest:
        """After a rejection, `is_retry` evicts no more than the corrected limits require."""
        builder, edited_messages = self.builder, await self._apply_hook()
        while True:
            if await self.router.select_model():
                builder.reset()
            with self.writer.collect_entries(builder):
                await builder.update_history(edited_messages)
            if self.compactor and await self.compactor.compact_if_needed():
                continue
            with self.writer.collect_entries(builder):
                request = await builder.build_request(minimal_eviction=is_retry)
            await self.writer.commit_before_request()
            if not self.purge_tracker.is_stale:
                dropped_count = len(self.state.dropped_reasoning_ids)
                body_id = f"{self.router.model.profile_key}:{builder.prefix_digest}:{dropped_count}"
                summary, details = self._summarize_request(), builder.collect_details()
                return PreparedRequest(request, summary, body_id, details, edited_messages)

    def _summarize_request(self) -> RequestSummary:
        size, profile = self.builder.attachment_size, self.router.model.profile
        image_tokens = int(size.estimated_tokens) or (None if size.request_count else 0)
        return RequestSummary(
            profile.key,
            profile.vendor,
            profile.model,
            time.time(),
            images=int(size.request_count),
            attachments=len(self.builder.list_candidates()),
            media_bytes=int(size.request_bytes),
            estimated_tokens=self.builder.text_tokens + int(size.context_window),
            estimated_image_tokens=image_tokens,
            prefix=self.builder.prefix_digest,
        )

    async def _apply_hook(self) -> list[Message] | None:
        """Return the messages from `before_model`, or None if there is no edit."""
        if self.before_model is None:
            return None
        original = self.state.messages
        returned = await call_function(self.before_model, argument := list(original))
        returned = argument if returned is None else list(returned)
        if returned == original:
            return None
        edited: dict[str, Message] = {}
        for index, item in enumerate(returned):
            message = await self._convert_hook_item(item)
            if not message.id or message.id in edited:
                message = replace(message, id=f"edit{index}")
            edited[message.id] = message
        original_ids = Counter(ref.id for message in original for ref in message.media)
        edited_ids = Counter(ref.id for message in edited.values() for ref in message.media)
        if removed_ids := original_ids - edited_ids:
            raise TypeError(
                f"before_model removed the attachments {', '.join(removed_ids)}. "
                "Return every attachment, and use a DropPolicy to send fewer."
            )
        return list(edited.values())

    async def _convert_hook_item(self, item: object) -> Message:
        if isinstance(item, ChatMessage):
            parts, errors = await self.ingestor.ingest_with_placeholders(item.parts, "user")
            if errors:
                raise errors[0]
            return Message(item.role, parts)
        if not isinstance(item, Message):
            raise TypeError(
                "before_model must return None or a list of Message and ChatMessage objects, "
                f"got an item of type {type(item).__name__}."
            )
        return item
