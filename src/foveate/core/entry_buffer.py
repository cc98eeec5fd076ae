"""Collects new journal entries in memory, for whoever owns the buffer to commit or discard."""

import logging

from foveate.core.entries import Entry, NoticeAdded, ScanResult, validate_entry
from foveate.core.notices import Notice, NoticeCode
from foveate.core.state import ConversationState

logger = logging.getLogger("foveate")


class EntryBuffer:
    """Entries that have been applied to `state` and are not yet in the journal."""

    def __init__(self, state: ConversationState) -> None:
        self.state = state
        self.entries: list[Entry] = []

    def add(self, entry: Entry) -> None:
        validate_entry(entry)
        self.state.apply(entry)
        self.entries.append(entry)

    def add_notice(
        self, code: NoticeCode, message: str, media_id: str | None = None, *, warn: bool = False
    ) -> None:
        """Add a notice, unless the run has an equal one. `warn` logs the first of each code."""
        notice, existing = Notice(code, message, media_id), self.state.run.notices
        if notice not in existing:
            if warn and all(earlier.code != code for earlier in existing):
                logger.warning("%s", notice)
            self.add(NoticeAdded(notice))

    def add_scan_result(self, result: ScanResult) -> None:
        """Add `result`, unless the conversation has an equal one."""
        existing = self.state.scan_results.get(result.content_id, {})
        if existing.get((result.guardrail, result.rendition_sha256)) != result:
            self.add(result)

    def drain_entries(self) -> list[Entry]:
        """Remove and return every entry."""
        entries, self.entries = self.entries, []
        return entries
