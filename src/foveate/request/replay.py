"""Rebuilds a past request with the parts of `RequestBuilder`, from the decisions that it recorded.

It needs no provider, guardrail or hook. The request's digest shows whether the result is exact.
"""

from collections.abc import Sequence
from typing import NamedTuple

from foveate.attachments.occurrence import list_occurrences
from foveate.core.entry_buffer import EntryBuffer
from foveate.core.messages import Message
from foveate.core.request_details import BuildOptions, Declarations, Mask, Prompt
from foveate.core.state import ConversationState
from foveate.request.header import encode_header
from foveate.request.history import History
from foveate.request.layout import MessageLayout, lay_out_messages
from foveate.request.part_loader import BlobReader, PartLoader, RequestParts
from foveate.request.server_tools import adapt_reply
from foveate.request.turn_builder import BuiltPart, TurnBuilder

# Format version 1 recorded no options, and a deleted run's are lost. These apply any masks that
# remain, and truncate nothing.
_UNKNOWN_OPTIONS = BuildOptions(text_bytes=2**40, has_text_guardrails=True)


class ReplayedRequest(NamedTuple):
    layout: MessageLayout
    parts: list[BuiltPart]
    """The source of each part of the turns, in order."""
    prefix_digest: str


async def replay_request(
    state: ConversationState, messages: Sequence[Message], profile_key: str, blobs: BlobReader
) -> ReplayedRequest:
    """Rebuild the request for which `state` has the details.

    Args:
        state: The fold of the entries before the reply. It must not be used for a run afterwards.
        messages: `state.messages`, or the result of `before_model`.
        profile_key: The model that received the request.
        blobs: The source of the renditions.
    """
    details, started = state.request_details, state.run.started
    options = details.options or _UNKNOWN_OPTIONS
    layout = lay_out_messages(state, messages, profile_key, options.can_look)
    history = History(options.text_bytes, started.input.id)
    loader = PartLoader(blobs, can_look=options.can_look, include_names=False)
    loaded: dict[str, RequestParts] = {}
    for message in layout.messages:
        for _, added in history.add_message(adapt_reply(message, profile_key)):
            for occurrence in list_occurrences(added):
                if resolution := state.resolved_attachments[profile_key].get(occurrence.id):
                    loaded[occurrence.id] = await loader.load_parts(
                        resolution, prefer_original=occurrence.is_embedded
                    )

    async def get_masks(text: str, turn_key: str, ordinal: int) -> tuple[Mask, ...]:
        if turn_key == "first" and details.options is None and not started.stable_context:
            turn_key = f"user:{started.input.id}"  # It followed turns that have been deleted.
        return details.masks.get(turn_key, {}).get(ordinal, ())

    parts: list[BuiltPart] = []
    builder = TurnBuilder(
        state=state,
        entries=EntryBuffer(state),
        history=history,
        find_masks=get_masks if options.has_text_guardrails else None,
        profile_key=profile_key,
        header_json=encode_header(
            details.prompt or Prompt(""), details.declarations or Declarations()
        ),
        has_computer=options.has_computer,
        get_parts=lambda occurrence_id: loaded.get(occurrence_id, ()),
        on_part=parts.append,
    )
    await builder.build_turns()
    return ReplayedRequest(layout, parts, builder.prefix_digest)
