"""Runs the guardrails over an attachment before any of it is sent."""

from typing import Any

from msgspec.structs import replace

from foveate.attachments import labels
from foveate.attachments.access import AccessControl
from foveate.attachments.blob_session import BlobSession
from foveate.attachments.occurrence import AttachmentOccurrence
from foveate.attachments.renditions import RenditionService
from foveate.concurrency.calls import call_function
from foveate.core.attachments import MediaRef
from foveate.core.entries import ScanResult
from foveate.core.entry_buffer import EntryBuffer
from foveate.core.errors import UnsupportedModalityError
from foveate.core.messages import Message
from foveate.core.notices import NoticeCode
from foveate.core.profile import Profile
from foveate.core.renditions import RenderConstraints, Rendition, RenditionSet
from foveate.core.state import ConversationState
from foveate.guardrails.redaction import Redactor
from foveate.guardrails.types import (
    GuardrailBlocked,
    ImageScanInput,
    get_guardrail_key,
    make_scan_result,
)
from foveate.media.document_types import is_container

# These expose a file's text and its images when the model's own renditions would not.
_TEXT_CONSTRAINTS = RenderConstraints(
    profile=Profile(vendor="", model="", max_request_bytes=2**40, max_pages=2**20), pdf_as="text"
)
_IMAGE_CONSTRAINTS = RenderConstraints(profile=Profile(vendor="", model="", vision="yes"))


def restrict_constraints(constraints: RenderConstraints, redactor: Redactor) -> RenderConstraints:
    """Convert PDFs and video to images if an image guardrail has to scan them."""
    if not redactor.image_guardrails:
        return constraints
    profile = replace(constraints.profile, video_types=())
    return replace(constraints, pdf_as="pages", profile=profile)


class AttachmentScanner:
    """Adds scan results to `entries`. A block on an unanswered file raises `GuardrailBlocked`."""

    def __init__(
        self,
        *,
        state: ConversationState,
        entries: EntryBuffer,
        redactor: Redactor,
        access: AccessControl,
        blob_session: BlobSession,
        renditions: RenditionService,
    ) -> None:
        self._state, self._entries, self._redactor, self._access = state, entries, redactor, access
        self._blob_session, self._renditions = blob_session, renditions

    async def select_constraints(
        self, occurrence: AttachmentOccurrence, constraints: RenderConstraints
    ) -> RenderConstraints:
        """Also scan the text of a PDF or a container. If it needs redaction, PDFs go as text."""
        constraints = restrict_constraints(constraints, self._redactor)
        may_have_pdf = occurrence.ref.kind == "pdf" or is_container(occurrence.ref.media_type)
        if not may_have_pdf or not self._redactor.text_guardrails:
            return constraints
        try:
            # The whole file is scanned, because an image of any page or region shows its text.
            whole_file = replace(occurrence.ref, selection=None)
            text = await self._renditions.get_renditions(whole_file, _TEXT_CONSTRAINTS)
        except UnsupportedModalityError:
            return constraints
        needs_redaction = await self._scan_text_renditions(occurrence, text)
        return replace(constraints, pdf_as="text") if needs_redaction else constraints

    async def scan_renditions(
        self, occurrence: AttachmentOccurrence, rendition_set: RenditionSet
    ) -> None:
        """Scan what a model is about to receive, and report what no guardrail can scan."""
        redactor, ref = self._redactor, occurrence.ref
        if not redactor.guardrails:
            return
        for result in await redactor.scan_text(ref.id, ref.name) if ref.name else ():
            self._record_result(occurrence, result)
        if await self._scan_text_renditions(occurrence, rendition_set):
            message = "A guardrail masked part of the attachment's text."
            self._entries.add_notice(NoticeCode.REDACTED, message, ref.id)
        if ref.selection:
            await self.scan_whole_file(ref, occurrence.is_unanswered)
        await self._scan_image_renditions(occurrence, rendition_set)
        kinds = {rendition.kind for rendition in rendition_set.renditions}
        is_unscanned = {
            "images": kinds & {"image", "pdf", "video"} and not redactor.image_guardrails,
            "audio": kinds & {"audio", "video"},
            "text": "text" in kinds and not redactor.text_guardrails,
        }
        if unscanned := " or ".join(name for name, applies in is_unscanned.items() if applies):
            message = f"No guardrail could scan the attachment's {unscanned}."
            self._entries.add_notice(NoticeCode.UNSCANNED, message, ref.id)

    async def scan_whole_file(self, ref: MediaRef, is_unanswered: bool = False) -> None:
        """Scan a file's images before a describer or tool receives it, or a model receives a part.

        The file may never have been included in a request, and so may not have been scanned.
        """
        applied_keys = {key for key, _ in self._state.scan_results.get(ref.sha256, {})}
        required_keys = set(map(get_guardrail_key, self._redactor.image_guardrails))
        if required_keys <= applied_keys or ref.kind == "audio":
            return
        occurrence = self.find_first_occurrence(ref, is_unanswered)
        images = await self._renditions.get_renditions(occurrence.ref, _IMAGE_CONSTRAINTS)
        await self._scan_image_renditions(occurrence, images)
        if images.omitted:
            message = f"No guardrail has scanned {images.omitted}."
            self._entries.add_notice(NoticeCode.UNSCANNED, message, ref.id)

    def find_first_occurrence(
        self, ref: MediaRef, is_unanswered: bool = False
    ) -> AttachmentOccurrence:
        """Describe the whole file, with the origin of the message that introduced it."""
        messages = (m for m in self._state.messages if any(r.id == ref.id for r in m.media))
        message, whole_file = next(messages, Message("user", ())), replace(ref, selection=None)
        return AttachmentOccurrence(
            "", whole_file, message.origin, message.name or None, is_unanswered
        )

    async def _scan_text_renditions(
        self, occurrence: AttachmentOccurrence, rendition_set: RenditionSet
    ) -> bool:
        """Return whether any of the text will be masked."""
        ref, needs_redaction = occurrence.ref, False
        for rendition in rendition_set.renditions if self._redactor.text_guardrails else ():
            if rendition.kind != "text":
                continue
            text = await self._blob_session.read_text(ref.sha256, rendition.sha256)
            frame = labels.format_text_frame(ref, rendition, text)
            for result in await self._redactor.scan_text(ref.id, frame):
                needs_redaction |= result.action == "redact"
                # Masking leaves the rest of the file usable, while a block applies to all of it.
                content_id = ref.sha256 if result.action == "block" else ref.id
                result = replace(result, content_id=content_id, rendition_sha256=rendition.sha256)
                self._record_result(occurrence, result)
        return needs_redaction

    async def _scan_image_renditions(
        self, occurrence: AttachmentOccurrence, rendition_set: RenditionSet
    ) -> None:
        for rendition in rendition_set.renditions:
            for guardrail in self._redactor.image_guardrails if rendition.kind == "image" else ():
                if not self._access.get_denial_reason(occurrence.ref):
                    result = await self._scan_image(guardrail, occurrence, rendition)
                    self._record_result(occurrence, result)

    async def _scan_image(
        self, guardrail: Any, occurrence: AttachmentOccurrence, rendition: Rendition
    ) -> ScanResult:
        session, ref = self._blob_session, occurrence.ref
        origin, tool_name = occurrence.origin, occurrence.tool_name
        guardrail_key = get_guardrail_key(guardrail)
        cache_key = f"verdict:{guardrail_key}:{origin}:{tool_name}:{rendition.sha256}"
        if cached := await session.get_cached(ref.sha256, cache_key, ScanResult):
            return replace(cached, action=guardrail.action) if cached.entities else cached
        data = await session.read_blob(ref.sha256, rendition.sha256)
        image = ImageScanInput(ref.id, ref, origin, tool_name, data)
        findings = await call_function(guardrail.scan_image, image)
        result = make_scan_result(guardrail, findings, ref.sha256, rendition.sha256)
        session.stage_cache_entry(ref.sha256, cache_key, result)
        return result

    def _record_result(self, occurrence: AttachmentOccurrence, result: ScanResult) -> None:
        self._entries.add_scan_result(result)
        if result.action == "block" and occurrence.is_unanswered:
            raise GuardrailBlocked(result)
