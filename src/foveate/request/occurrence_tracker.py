"""Tracks each attachment occurrence of a request, so that a step processes only what changed."""

import math
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from foveate.attachments.access import AccessControl
from foveate.attachments.constraints import ModelConstraints
from foveate.attachments.occurrence import AttachmentOccurrence, list_occurrences
from foveate.attachments.purge_tracker import PurgeTracker
from foveate.core.entries import AttachmentResolved
from foveate.core.errors import BlobIntegrityError, BlobNotFoundError
from foveate.core.messages import Message
from foveate.core.notices import NoticeCode
from foveate.core.renditions import get_base64_size
from foveate.core.state import ConversationState
from foveate.request.eviction import EvictionCandidate, RequestSize
from foveate.request.part_loader import PartLoader, RequestParts
from foveate.request.representation import RepresentationSelector

# The approximate bytes of a rendition's label and JSON.
_RENDITION_OVERHEAD = 250


class OccurrenceSnapshot(NamedTuple):
    """The mappings of an `OccurrenceTracker` that outlive its run."""

    occurrences: dict[str, AttachmentOccurrence]
    turn_indexes: dict[str, int]
    resolutions: dict[str, AttachmentResolved]
    parts: dict[str, RequestParts]


class OccurrenceTracker:
    """Takes each occurrence through three stages: added, resolved and loaded."""

    def __init__(
        self,
        *,
        state: ConversationState,
        model: ModelConstraints,
        access: AccessControl,
        purge_tracker: PurgeTracker,
        selector: RepresentationSelector,
        loader: PartLoader,
        max_images_per_message: int,
    ) -> None:
        self._state, self._model, self._access = state, model, access
        self._purge_tracker, self._selector, self._loader = purge_tracker, selector, loader
        self._max_images_per_message = max_images_per_message
        self._known_unavailable: dict[str, NoticeCode] = {}
        # Every mapping is keyed by occurrence id. Those with None values are ordered sets.
        self._occurrences: dict[str, AttachmentOccurrence] = {}
        self._turn_indexes: dict[str, int] = {}
        self._unresolved: dict[str, None] = {}
        self._unloaded: dict[str, None] = {}
        self._candidates: dict[str, EvictionCandidate] = {}
        self._resolutions: dict[str, AttachmentResolved] = {}
        self._parts: dict[str, RequestParts] = {}
        self._changed_turn_indexes: set[int] = set()

    def clear(self) -> None:
        """Forget the occurrences. Their loaded parts are reused if they are added again."""
        self._occurrences, self._turn_indexes, self._candidates = {}, {}, {}
        self._unresolved, self._unloaded, self._changed_turn_indexes = {}, {}, set()

    def create_snapshot(self) -> OccurrenceSnapshot | None:
        """Return None if a change has not reached the built turns yet."""
        if self._unresolved or self._unloaded or self._changed_turn_indexes:
            return None
        return OccurrenceSnapshot(
            self._occurrences, self._turn_indexes, self._resolutions, self._parts
        )

    def restore_snapshot(self, snapshot: OccurrenceSnapshot, turn_count: int) -> None:
        """Take over the first `turn_count` turns. All but evictions are then resolved again."""
        self._occurrences, self._turn_indexes, self._resolutions, self._parts = snapshot
        for occurrence_id in [id for id, i in self._turn_indexes.items() if i >= turn_count]:
            del self._occurrences[occurrence_id], self._turn_indexes[occurrence_id]
        self._unresolved = {
            id: None
            for id in self._occurrences
            if self._resolutions[id].reason is not NoticeCode.DROPPED
        }

    def add_message(self, message: Message, turn_index: int) -> None:
        for occurrence in list_occurrences(message):
            self._occurrences[occurrence.id] = occurrence
            self._turn_indexes[occurrence.id] = turn_index
            self._unresolved[occurrence.id] = None

    def remove_summarised(self, messages: list[Message]) -> None:
        """After a new layout, release the omitted parts and record what a summary replaced."""
        for occurrence_id in self._resolutions.keys() - self._occurrences.keys():
            del self._resolutions[occurrence_id]
            self._parts.pop(occurrence_id, None)
        for message in messages:
            for occurrence in list_occurrences(message):
                self._selector.use_placeholder(occurrence, NoticeCode.SUMMARISED)

    def get_parts(self, occurrence_id: str) -> RequestParts:
        return self._parts.get(occurrence_id, ())

    def list_included(self) -> list[AttachmentOccurrence]:
        """Return the occurrences that have renditions instead of a placeholder."""
        return [self._occurrences[occurrence_id] for occurrence_id in self._candidates]

    def list_candidates(self) -> list[EvictionCandidate]:
        return sorted(self._candidates.values(), key=attrgetter("turn_index"))

    def drain_changed_turns(self) -> set[int]:
        """Return the indexes of the turns whose attachments changed since the last call."""
        indexes, self._changed_turn_indexes = self._changed_turn_indexes, set()
        return indexes

    async def resolve_all(self, *, has_guardrails: bool) -> None:
        unresolved_hashes = (self._occurrences[id].ref.sha256 for id in self._unresolved)
        await self._purge_tracker.check_originals(unresolved_hashes)
        if self._known_unavailable != self._purge_tracker.unavailable:
            self._known_unavailable = dict(self._purge_tracker.unavailable)
            self._unresolved = dict.fromkeys(self._occurrences)
        self._evict_excess_tool_images()
        while self._unresolved:
            for occurrence_id in list(self._unresolved):
                occurrence = self._get_current(occurrence_id)
                self._set_resolution(await self._selector.resolve_occurrence(occurrence))
            if has_guardrails:
                # A result for one crop or page also removes the file's other occurrences.
                self._unresolved = {
                    occurrence.id: None
                    for occurrence in self.list_included()
                    if self._access.get_denial_reason(occurrence.ref)
                }

    def evict_occurrence(self, occurrence_id: str) -> None:
        occurrence = self._occurrences[occurrence_id]
        self._set_resolution(self._selector.use_placeholder(occurrence, NoticeCode.DROPPED))

    async def load_all(self) -> None:
        while self._unloaded:
            occurrence = self._occurrences[next(iter(self._unloaded))]
            if await self._try_load(occurrence.id):
                continue
            # A lost rendition can be converted again, provided that its original still exists.
            await self._purge_tracker.check_originals([occurrence.ref.sha256], force=True)
            selector = self._selector
            self._set_resolution(await selector.resolve_occurrence(occurrence, skip_cache=True))
            if not await self._try_load(occurrence.id):
                self._set_resolution(selector.use_placeholder(occurrence, NoticeCode.MISSING))

    async def _try_load(self, occurrence_id: str) -> bool:
        try:
            parts = await self._loader.load_parts(
                self._resolutions[occurrence_id],
                prefer_original=self._occurrences[occurrence_id].is_embedded,
            )
        except (BlobNotFoundError, BlobIntegrityError):
            return False
        self._parts[occurrence_id] = parts
        del self._unloaded[occurrence_id]
        return True

    def _get_current(self, occurrence_id: str) -> AttachmentOccurrence:
        occurrence = self._occurrences[occurrence_id]
        if self._state.is_unanswered(occurrence.message_id):
            return replace(occurrence, is_unanswered=True)
        return occurrence

    def _evict_excess_tool_images(self) -> None:
        """In a long history that is new to this model, skip converting what cannot be sent."""
        profile = self._model.profile
        if len(self._unresolved) <= profile.max_images or profile.vision == "no":
            return
        tool_images = [
            occurrence
            for occurrence in map(self._occurrences.__getitem__, self._unresolved)
            if occurrence.is_from_tool
            and occurrence.ref.kind == "image"
            and occurrence.preceding_image_count < self._max_images_per_message
        ]
        for occurrence in tool_images[: -profile.max_images]:
            if not self._access.get_denial_reason(occurrence.ref):
                self.evict_occurrence(occurrence.id)

    def _set_resolution(self, resolution: AttachmentResolved) -> None:
        occurrence_id = resolution.occurrence_id
        self._unresolved.pop(occurrence_id, None)
        if resolution != self._resolutions.get(occurrence_id):
            self._resolutions[occurrence_id] = resolution
            self._parts.pop(occurrence_id, None)
            self._changed_turn_indexes.add(self._turn_indexes[occurrence_id])
        if occurrence_id not in self._parts:
            self._unloaded[occurrence_id] = None
        if candidate := self._make_candidate(resolution):
            self._candidates[occurrence_id] = candidate
        else:
            self._candidates.pop(occurrence_id, None)

    def _make_candidate(self, resolution: AttachmentResolved) -> EvictionCandidate | None:
        if resolution.rendition_set is None:
            return None
        occurrence = self._get_current(resolution.occurrence_id)
        profile, detail = self._model.profile, resolution.ref.detail
        renditions = resolution.rendition_set.renditions
        images = [rendition for rendition in renditions if rendition.kind == "image"]
        sizing = profile.sizing.for_detail(detail)
        size = RequestSize(
            len(images),
            sum(get_base64_size(r.size) + _RENDITION_OVERHEAD for r in renditions),
            sum(r.pages for r in renditions if r.kind == "pdf"),
            sum(r.seconds for r in renditions if r.kind == "audio"),
            sum(r.estimate_tokens(profile, detail) for r in renditions),
            sum(sizing.count_tokens(image.width, image.height) or 0 for image in images),
            sum(r.kind == "pdf" for r in renditions),
        )
        longest_side = max((max(image.width, image.height) for image in images), default=0)
        return EvictionCandidate(
            occurrence.id,
            self._turn_indexes[occurrence.id],
            size,
            is_image=resolution.ref.kind == "image",
            is_from_tool=occurrence.is_from_tool,
            is_required=self._selector.is_required(occurrence),
            is_oversize=longest_side > (profile.many_image_side or math.inf),
        )
