"""Selects what represents one attachment occurrence: renditions, a description or a placeholder."""

from msgspec.structs import replace

from foveate.attachments import labels
from foveate.attachments.access import AccessControl
from foveate.attachments.constraints import ModelConstraints
from foveate.attachments.descriptions import DescriptionService
from foveate.attachments.large_files.previews import PreviewService
from foveate.attachments.occurrence import AttachmentOccurrence
from foveate.attachments.renditions import RenditionService
from foveate.attachments.scanner import AttachmentScanner
from foveate.core.entries import AttachmentResolved
from foveate.core.entry_buffer import EntryBuffer
from foveate.core.errors import (
    BlobIntegrityError,
    BlobNotFoundError,
    InvalidMediaError,
    MediaLimitError,
    MediaRejectedError,
    MissingExtraError,
    StoreError,
    UnsupportedModalityError,
)
from foveate.core.notices import NoticeCode
from foveate.core.policy import MediaPolicy
from foveate.core.renditions import RenderConstraints, RenditionSet
from foveate.core.state import ConversationState
from foveate.guardrails.types import GuardrailBlocked
from foveate.media.worker_pool import WORKER_LIMIT_SCOPES

# The fraction of a request's bytes that remains for raw images, after base64 and some text.
_RAW_IMAGE_FRACTION = 0.65
_PLACEHOLDER_REASONS: dict[type[Exception], NoticeCode] = {
    UnsupportedModalityError: NoticeCode.UNSUPPORTED,
    MediaLimitError: NoticeCode.POLICY,
    InvalidMediaError: NoticeCode.UNUSABLE,
    MissingExtraError: NoticeCode.UNUSABLE,
    BlobNotFoundError: NoticeCode.MISSING,
    BlobIntegrityError: NoticeCode.MISSING,
}


class RepresentationSelector:
    """Adds an `AttachmentResolved` entry, and its notices, whenever a representation changes."""

    def __init__(
        self,
        *,
        state: ConversationState,
        entries: EntryBuffer,
        model: ModelConstraints,
        policy: MediaPolicy,
        previews: PreviewService,
        access: AccessControl,
        renditions: RenditionService,
        descriptions: DescriptionService | None,
        scanner: AttachmentScanner,
    ) -> None:
        self._state, self._entries, self._model, self._policy = state, entries, model, policy
        self._previews, self._can_look = previews, previews.tools.can_look
        self._access, self._scanner = access, scanner
        self._renditions, self._descriptions = renditions, descriptions
        self._worker_limits_key = (
            f"limits:{policy.max_conversion_seconds}:{policy.max_conversion_memory_bytes}"
        )

    def is_required(self, occurrence: AttachmentOccurrence) -> bool:
        """Return whether a failure to send `occurrence` raises instead of giving a placeholder."""
        mode = self._policy.on_unsupported
        return occurrence.is_unanswered and (
            mode == "error" or (occurrence.origin == "user" and mode != "placeholder")
        )

    async def resolve_occurrence(
        self, occurrence: AttachmentOccurrence, *, skip_cache: bool = False
    ) -> AttachmentResolved:
        ref, previous = occurrence.ref, self._get_previous(occurrence)
        if placeholder := self._resolve_denied(occurrence):
            return placeholder
        if previous and previous.reason is NoticeCode.DROPPED:
            return previous
        # A file that exhausted a worker would do so again in every later turn.
        if previous and previous.cache_key == self._worker_limits_key:
            return previous
        cache_key = ""
        try:
            constraints = await self._scanner.select_constraints(occurrence, self._model.current)
            if self._previews.tools.has_citations and ref.kind == "document":
                constraints = replace(constraints, label_pages=True)
            cache_key = constraints.get_cache_key(ref) + self._previews.get_cache_suffix(ref)
            if previous and previous.cache_key != cache_key:
                previous = None
            is_final = not occurrence.is_unanswered and self._descriptions is None
            if previous and previous.reason is NoticeCode.UNSUPPORTED and is_final:
                return previous
            rendition_set = previous.rendition_set if previous and not skip_cache else None
            rendition_set = rendition_set or await self._convert_occurrence(
                occurrence, constraints, skip_cache
            )
            if rendition_set:
                await self._scanner.scan_renditions(occurrence, rendition_set)
        except tuple(_PLACEHOLDER_REASONS) as error:
            if self.is_required(occurrence):
                raise
            reason = _PLACEHOLDER_REASONS[type(error)]
            if isinstance(error, MediaLimitError) and error.scope in WORKER_LIMIT_SCOPES:
                cache_key = self._worker_limits_key
            detail = "" if reason is NoticeCode.MISSING else str(error)
            return self.use_placeholder(occurrence, reason, detail, cache_key=cache_key)
        denial_reason = self._access.get_denial_reason(ref)
        if denial_reason or rendition_set is None:
            return self.use_placeholder(occurrence, denial_reason or NoticeCode.UNUSABLE)
        return self._use_renditions(occurrence, rendition_set, cache_key)

    def use_placeholder(
        self,
        occurrence: AttachmentOccurrence,
        reason: NoticeCode,
        detail: str = "",
        *,
        provider_message: str = "",
        cache_key: str = "",
    ) -> AttachmentResolved:
        """`detail` reaches both the model and the caller; `provider_message` only the caller."""
        ref, previous = occurrence.ref, self._get_previous(occurrence)
        is_eviction = reason in (NoticeCode.DROPPED, NoticeCode.SUMMARISED)
        if is_eviction and previous and previous.reason is reason:
            return previous
        hint = "Call look to see it again." if is_eviction and self._can_look else detail
        text = labels.format_placeholder(ref, reason, hint)
        resolution = AttachmentResolved(
            self._model.profile_key, occurrence.id, ref, None, cache_key, reason, text
        )
        if resolution != previous:
            self._entries.add(resolution)
        message = f"The attachment {labels.format_reason(reason, detail or provider_message)}"
        self._entries.add_notice(reason, message, ref.id, warn=not is_eviction)
        return resolution

    def _use_renditions(
        self, occurrence: AttachmentOccurrence, rendition_set: RenditionSet, cache_key: str
    ) -> AttachmentResolved:
        resolution = AttachmentResolved(
            self._model.profile_key, occurrence.id, occurrence.ref, rendition_set, cache_key
        )
        if resolution != self._get_previous(occurrence):
            self._entries.add(resolution)
            for change in rendition_set.list_changes():
                warn = change.code is NoticeCode.AUDIO_OMITTED
                self._entries.add_notice(change.code, change.message, occurrence.ref.id, warn=warn)
        return resolution

    def _get_previous(self, occurrence: AttachmentOccurrence) -> AttachmentResolved | None:
        previous = self._state.resolved_attachments[self._model.profile_key].get(occurrence.id)
        return previous if previous and previous.ref == occurrence.ref else None

    def _resolve_denied(self, occurrence: AttachmentOccurrence) -> AttachmentResolved | None:
        """Handle a file that is purged, disallowed, blocked or rejected by this provider."""
        ref = occurrence.ref
        if reason := self._access.get_denial_reason(ref):
            if occurrence.is_unanswered and (result := self._access.find_run_blocking_result(ref)):
                raise GuardrailBlocked(result)
            detail = "Its type is not allowed." if reason is NoticeCode.POLICY else ""
            return self.use_placeholder(occurrence, reason, detail)
        rejections = self._state.rejections[self._model.profile_key]
        if not (message := rejections.get(ref.sha256) or rejections.get(occurrence.id)):
            return None
        if occurrence.is_unanswered and occurrence.origin == "user":
            raise MediaRejectedError(
                f"The provider rejected {ref.id}. Send another file. Its error was: {message}",
                media_ids=(ref.id,),
            )
        return self.use_placeholder(occurrence, NoticeCode.REJECTED, provider_message=message)

    async def _convert_occurrence(
        self, occurrence: AttachmentOccurrence, constraints: RenderConstraints, skip_cache: bool
    ) -> RenditionSet | None:
        """Return None if a guardrail removed the file before a describer could receive it."""
        ref, limit = occurrence.ref, self._policy.max_images_per_message
        image_count = sum(other.kind == "image" for other in occurrence.message_refs)
        is_excess = ref.kind == "image" and occurrence.preceding_image_count >= limit
        # A required message fails at its first file, before any file is decoded.
        if is_excess or (image_count > limit and self.is_required(occurrence)):
            message = f"A message may hold at most {limit} images (max_images_per_message)."
            raise MediaLimitError(message, scope="message_count", limit=limit, actual=image_count)
        result: RenditionSet | None
        try:
            result = await self._previews.get_renditions(ref, constraints, skip_cache=skip_cache)
            if tighter := _divide_request_bytes(constraints, occurrence, result):
                result = await self._renditions.get_renditions(ref, tighter, skip_cache=skip_cache)
        except UnsupportedModalityError as error:
            error.model = constraints.profile.model
            overrides = self._state.profile_overrides[self._model.profile_key]
            if overrides.keys() & {"vision", "pdf", "audio_types"}:
                error.source = "provider_response"
            if constraints.pdf_as == "text":  # A describer would receive the unmasked text.
                raise
            result = await self._apply_describer(occurrence, None)
            if result is None and not self._access.get_denial_reason(ref):
                raise
        else:
            result = await self._previews.shorten_renditions(ref, result, constraints)
            if result.audio_omitted:
                result = await self._apply_describer(occurrence, result)
        if result and result.omitted and self.is_required(occurrence) and not self._can_look:
            raise MediaLimitError(
                f"Only part of {ref.id} fits in a request, which would omit {result.omitted}. "
                "Give the agent the `look` tool to reach the rest, or send a shorter file.",
                scope="partial",
            )
        return result

    async def _apply_describer(
        self, occurrence: AttachmentOccurrence, video: RenditionSet | None
    ) -> RenditionSet | None:
        """Describe the whole file or, if `video` is given, add a transcript to it."""
        if self._descriptions is None:
            return video
        await self._scanner.scan_whole_file(occurrence.ref, occurrence.is_unanswered)
        if self._access.get_denial_reason(occurrence.ref):
            return None
        try:
            if video:
                return await self._descriptions.add_transcript(
                    occurrence, video, self._model.current
                )
            return await self._descriptions.describe_attachment(occurrence, self._model.current)
        except Exception as error:
            if self.is_required(occurrence) or isinstance(error, StoreError):
                raise
            message = f"The describer failed with {type(error).__name__}."
            code = NoticeCode.DESCRIBER_FAILED
            self._entries.add_notice(code, message, occurrence.ref.id, warn=True)
        return video


def _divide_request_bytes(
    constraints: RenderConstraints, occurrence: AttachmentOccurrence, converted: RenditionSet
) -> RenderConstraints | None:
    """Return tighter constraints if a message's images fit individually but may not together."""
    refs = occurrence.message_refs
    available_bytes = int(constraints.profile.max_request_bytes * _RAW_IMAGE_FRACTION)
    bytes_per_file = available_bytes // (len(refs) or 1)
    is_large = sum(rendition.size for rendition in converted.renditions) > bytes_per_file
    may_overflow = len(refs) > 1 and sum(ref.size for ref in refs) > available_bytes
    if constraints.fit and occurrence.ref.kind == "image" and is_large and may_overflow:
        return replace(constraints, max_image_bytes=bytes_per_file // len(converted.renditions))
    return None
