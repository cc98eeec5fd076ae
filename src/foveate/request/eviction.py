"""A pure planner that selects the attachments to evict so that a request meets every limit."""

from collections.abc import Sequence
from itertools import groupby
from operator import add, gt, sub
from typing import NamedTuple

from foveate.core.errors import MediaLimitError
from foveate.core.policy import DropPolicy

# An eviction invalidates the vendor's prompt cache from that point on. Evicting down to this
# fraction of a limit makes evictions rare, and leaves less to write to the cache again.
_LOW_WATER_MARK = 0.25
_TOLERANCE = 1e-6


class RequestSize(NamedTuple):
    """The size of attachments, or the limits on it. Each field is a `MediaLimitError` scope."""

    request_count: float = 0
    request_bytes: float = 0
    request_pages: float = 0
    audio_seconds: float = 0
    context_window: float = 0
    estimated_tokens: float = 0
    request_documents: float = 0


class EvictionCandidate(NamedTuple):
    """The planner's input for one occurrence that has renditions."""

    occurrence_id: str
    turn_index: int
    size: RequestSize
    is_image: bool = True
    is_from_tool: bool = False
    is_required: bool = False
    """Whether it is a new user attachment, for which an error is better than an eviction."""
    is_oversize: bool = False
    """Whether it has an image that is valid only while the request has few images."""


def sum_sizes(candidates: Sequence[EvictionCandidate]) -> RequestSize:
    return RequestSize(*map(sum, zip(*(c.size for c in candidates), strict=True)))


def plan_evictions(
    candidates: Sequence[EvictionCandidate],
    limits: RequestSize,
    *,
    current_turn_index: int,
    many_images: int | None = None,
    drop: DropPolicy | None = None,
    minimal: bool = False,
) -> list[str]:
    """Return the ids of the occurrences to evict from `candidates`, which are in turn order.

    Turns are admitted one at a time, so a history that is planned whole has the same prefix as it
    had one turn earlier. With `minimal`, no more is evicted than the limits require.

    Raises:
        MediaLimitError: If the required candidates alone exceed a limit.
    """
    if not candidates:
        return []
    retained = _apply_drop_policy(candidates, drop, current_turn_index) if drop else candidates
    if any(c.is_oversize for c in retained) or any(map(gt, sum_sizes(retained), limits)):
        window = _SlidingWindow(limits, many_images)
        for turn_index, turn in groupby(retained, key=lambda c: c.turn_index):
            window.admit_turn(list(turn), turn_index, 1.0 if minimal else _LOW_WATER_MARK)
        window.raise_if_exceeded()
        retained = window.candidates
    retained_ids = {c.occurrence_id for c in retained}
    return [c.occurrence_id for c in candidates if c.occurrence_id not in retained_ids]


def _apply_drop_policy(
    candidates: Sequence[EvictionCandidate], drop: DropPolicy, current_turn_index: int
) -> Sequence[EvictionCandidate]:
    eligible_ids = [
        c.occurrence_id
        for c in candidates
        if c.is_image
        and c.turn_index < current_turn_index
        and (c.is_from_tool or drop.scope == "all")
    ]
    evicted_count = max(0, len(eligible_ids) - drop.keep_recent) // drop.interval * drop.interval
    evicted_ids = set(eligible_ids[:evicted_count])
    return [c for c in candidates if c.occurrence_id not in evicted_ids]


class _SlidingWindow:
    def __init__(self, limits: RequestSize, many_images: int | None) -> None:
        self.candidates: list[EvictionCandidate] = []
        self._base_limits, self._many_images = limits, many_images
        self._size, self._oversize_count = RequestSize(), 0

    @property
    def limits(self) -> RequestSize:
        base, many_images = self._base_limits, self._many_images
        if self._oversize_count and many_images and many_images < base.request_count:
            return base._replace(request_count=many_images)
        return base

    def admit_turn(self, added: list[EvictionCandidate], turn_index: int, fraction: float) -> None:
        self.candidates += added
        self._size = RequestSize(*map(add, self._size, sum_sizes(added)))
        self._oversize_count += sum(c.is_oversize for c in added)
        if self._find_exceeded_limits():
            # A candidate that cannot fit even alone is evicted first, so that it displaces nothing.
            self._evict_oldest([c for c in added if any(map(gt, c.size, self.limits))], 1.0)
            older = [c for c in self.candidates if c.turn_index < turn_index]
            self._evict_oldest([c for c in older if c.is_from_tool], fraction)
            self._evict_oldest([c for c in older if not c.is_from_tool], fraction)
            self._evict_oldest([c for c in self.candidates if c.turn_index == turn_index], 1.0)

    def raise_if_exceeded(self) -> None:
        for index in self._find_exceeded_limits():
            limit, actual, scope = self.limits[index], self._size[index], RequestSize._fields[index]
            if limit != self._base_limits[index]:
                scope = "many_image_dimension"
            raise MediaLimitError(
                f"The attachments exceed a request limit: {scope} is {actual:,.0f}, and the limit "
                f"is {limit:,.0f}. Send fewer or smaller files in one message.",
                scope=scope,
                limit=limit,
                actual=actual,
            )

    def _find_exceeded_limits(self) -> list[int]:
        return [i for i, limit in enumerate(self.limits) if self._size[i] > limit + _TOLERANCE]

    def _evict_oldest(self, candidates: list[EvictionCandidate], fraction: float) -> None:
        """Evict from `candidates` until each exceeded size is at most `fraction` of its limit."""
        targets = {i: self.limits[i] * fraction + _TOLERANCE for i in self._find_exceeded_limits()}
        evicted_ids = set()
        for candidate in candidates:
            helps = any(candidate.size[i] and self._size[i] > t for i, t in targets.items())
            if helps and not candidate.is_required:
                evicted_ids.add(candidate.occurrence_id)
                self._size = RequestSize(*map(sub, self._size, candidate.size))
                self._oversize_count -= candidate.is_oversize
        self.candidates = [c for c in self.candidates if c.occurrence_id not in evicted_ids]
