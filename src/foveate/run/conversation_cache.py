"""Retains the state of recent conversations, so that the next turn processes only what is new."""

from dataclasses import dataclass

from foveate.concurrency.lru_cache import LruCache
from foveate.core.state import ConversationState
from foveate.request.builder import RequestSnapshot
from foveate.store.journal import RunVersion

_CAPACITY_BYTES = 128 * 2**20
# The approximate memory of a message's objects, excluding its text.
_MESSAGE_OVERHEAD = 1500


@dataclass(frozen=True, slots=True, repr=False)
class CachedConversation:
    """The state after one run and the runs that it replays.

    Attributes:
        state: The folded journals.
        version: The state is current only while the store reports this version for the run.
        request: The built turns, if the next run can extend them.
    """

    state: ConversationState
    version: RunVersion
    request: RequestSnapshot | None

    def estimate_bytes(self) -> int:
        state_bytes = self.state.text_length + _MESSAGE_OVERHEAD * len(self.state.messages)
        return state_bytes + (self.request.size if self.request else 0)


ConversationCache = LruCache[tuple[str | None, str], CachedConversation]
"""Keyed by tenant and last run. A run removes the value that it uses, because it modifies it."""


def create_conversation_cache() -> ConversationCache:
    return LruCache(_CAPACITY_BYTES, CachedConversation.estimate_bytes)
