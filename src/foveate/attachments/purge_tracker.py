"""Detects that an original in use has been purged or lost, without a query for each request."""

from collections.abc import Iterable

from foveate.core.notices import NoticeCode
from foveate.store import Blobs


class PurgeTracker:
    """Tracks the availability of one conversation's originals.

    Every commit returns the store's total purge count. The tracked originals are queried again
    only when that count has changed.

    Attributes:
        unavailable: `PURGED` or `MISSING`, by the sha256 of each original that cannot be read.
    """

    def __init__(self, blobs: Blobs | None, tenant_id: str | None) -> None:
        self._blobs, self._tenant_id = blobs, tenant_id
        self.unavailable: dict[str, NoticeCode] = {}
        self._tracked: set[str] = set()
        self._uncommitted: set[str] = set()
        self._latest_purge_count: int | None = None
        self._checked_purge_count: int | None = None

    @property
    def is_stale(self) -> bool:
        """Whether the store has had a purge since every tracked original was last checked."""
        if self._latest_purge_count is None or not self._tracked:
            return False
        checked = self._checked_purge_count
        return checked is None or checked < self._latest_purge_count

    def record_staged_original(self, sha256: str) -> None:
        self._tracked.add(sha256)
        self._uncommitted.add(sha256)
        if self.unavailable.get(sha256) is NoticeCode.MISSING:
            del self.unavailable[sha256]

    def record_commit(self, committed_originals: Iterable[str], purge_count: int) -> None:
        self._uncommitted.difference_update(committed_originals)
        self._latest_purge_count = purge_count

    def record_purged(self, sha256: str) -> None:
        self.unavailable[sha256] = NoticeCode.PURGED

    async def check_originals(self, originals: Iterable[str] = (), *, force: bool = False) -> None:
        """Update `unavailable` for new `originals` and, if stale, for every tracked original.

        `force` also queries those of `originals` that are already tracked.
        """
        to_check = set(originals) if force else set(originals) - self._tracked
        self._tracked |= to_check
        if self.is_stale:
            to_check = set(self._tracked)
        if not to_check or self._blobs is None:
            return
        uncommitted = set(self._uncommitted)
        purge_count, reasons = await self._blobs.find_unavailable(self._tenant_id, list(to_check))
        if len(to_check) == len(self._tracked):
            self._checked_purge_count = purge_count
        for sha256, reason in reasons.items():
            if reason == NoticeCode.PURGED or sha256 not in uncommitted:
                self.unavailable[sha256] = NoticeCode(reason)
