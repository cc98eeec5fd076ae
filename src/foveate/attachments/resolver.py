"""The only path from an id that a model wrote to the attachment that it identifies."""

from typing import Any

from msgspec.structs import replace

from foveate.attachments import labels
from foveate.attachments.access import AccessControl
from foveate.attachments.blob_session import BlobSession
from foveate.attachments.constraints import PEER_CONSTRAINTS, ModelConstraints
from foveate.attachments.large_files.search import SearchService
from foveate.attachments.large_files.table_queries import TableService
from foveate.attachments.purge_tracker import PurgeTracker
from foveate.attachments.renditions import RenditionService
from foveate.attachments.scanner import AttachmentScanner
from foveate.core.attachments import (
    Attachment,
    ExportedAttachment,
    File,
    MediaRef,
    get_attachment_class,
)
from foveate.core.errors import BlobNotFoundError
from foveate.core.messages import ToolOutput
from foveate.core.notices import NoticeCode
from foveate.core.state import ConversationState
from foveate.guardrails.redaction import Redactor, find_strings

_MAX_ID_LENGTH = len("img_0a1b2c3d4e5f.0a1b")


class AttachmentResolver:
    """Resolves ids within one conversation, applying its purges and scan results.

    A failure raises `LookupError`, with a message that is written for the model.
    """

    def __init__(
        self,
        *,
        state: ConversationState,
        model: ModelConstraints,
        access: AccessControl,
        purge_tracker: PurgeTracker,
        blob_session: BlobSession,
        renditions: RenditionService,
        redactor: Redactor,
        scanner: AttachmentScanner,
        search: SearchService,
        tables: TableService,
    ) -> None:
        self._search, self._tables = search, tables
        self._state, self._model, self._access, self._scanner = state, model, access, scanner
        self._purge_tracker, self._blob_session = purge_tracker, blob_session
        self._renditions, self._redactor = renditions, redactor

    def find_refs(self, params: dict[str, Any]) -> tuple[MediaRef, ...]:
        """Return the attachments whose ids are whole string values in `params`."""
        refs = self._state.refs
        candidates = (text for text in find_strings(params) if len(text) <= _MAX_ID_LENGTH)
        ids = dict.fromkeys(text.partition(".")[0] for text in candidates)
        return tuple(replace(refs[id], selection=None) for id in ids if id in refs)

    async def resolve_ref(self, id: str) -> MediaRef:
        ref = self._get_ref(id)
        await self._purge_tracker.check_originals([ref.sha256], force=True)
        self._check_access(ref)
        return ref

    async def load_attachment(self, id: str) -> Attachment:
        ref = await self.resolve_ref(id)
        try:
            await self._scanner.scan_whole_file(ref)
            self._check_access(ref)
            data = await self._blob_session.read_source(ref)
        except BlobNotFoundError:
            raise LookupError(f"{ref.id} {labels.format_reason(NoticeCode.MISSING)}") from None
        attachment_class = get_attachment_class(ref.kind)
        return attachment_class(
            data, media_type=ref.media_type, name=ref.name, ref=ref, encoding=ref.encoding
        )

    async def export_attachment(self, id: str) -> ExportedAttachment:
        """Convert a file for a third party. As for a model, it is stripped, scanned and masked."""
        ref = await self.resolve_ref(id)
        occurrence = self._scanner.find_first_occurrence(ref)
        constraints = await self._scanner.select_constraints(occurrence, PEER_CONSTRAINTS)
        converted = await self._renditions.get_renditions(ref, constraints)
        await self._scanner.scan_renditions(occurrence, converted)
        self._check_access(ref)
        name = ref.name and await self._redactor.mask_text(ref.name)
        parts: list[str | File] = []
        changes = [change.message for change in converted.list_changes()]
        for rendition in converted.renditions:
            data = await self._blob_session.read_blob(ref.sha256, rendition.sha256)
            media_type = ref.media_type if rendition.sha256 == ref.sha256 else rendition.media_type
            if rendition.kind == "text":
                masked = (await self._redactor.mask_text(data.decode())).encode()
                changes += ["A guardrail masked part of its text."] * (masked != data)
                data = masked
            parts += [f"[{rendition.label}]"] * bool(rendition.label)
            part_name = name if media_type == ref.media_type else None
            parts.append(File(data, media_type=media_type, name=part_name))
        return ExportedAttachment(parts, list(dict.fromkeys(changes)))

    async def search_attachments(self, query: str, id: str | None, limit: int) -> ToolOutput:
        self._recall_used_values()
        if id:
            return await self._search.search_files([await self.resolve_ref(id)], query, limit)
        refs = list(map(self._get_ref, self._state.refs))
        await self._purge_tracker.check_originals([ref.sha256 for ref in refs], force=True)
        if not (usable := [ref for ref in refs if not self._access.get_denial_reason(ref)]):
            raise LookupError("This conversation has no attachment that can be searched.")
        return await self._search.search_files(usable, query, limit)

    async def query_attachment(self, id: str, sql: str) -> ToolOutput:
        self._recall_used_values()
        return await self._tables.query_tables(await self.resolve_ref(id), sql)

    def fit_image_size(self, width: int, height: int) -> tuple[int, int]:
        return self._model.fit_image_size(width, height)

    def to_original(self, id: str, x: float, y: float) -> tuple[int, int]:
        """Map a point on the rendition labelled `id` to the upright original."""
        sha256 = self._get_ref(id).sha256
        resolutions = self._state.resolved_attachments[self._model.profile_key]
        for resolution in reversed(resolutions.values()):
            ref, rendition_set = resolution.ref, resolution.rendition_set
            if ref.sha256 != sha256 or rendition_set is None:
                continue
            for rendition in rendition_set.renditions:
                if rendition.box and labels.get_rendition_id(ref, rendition_set, rendition) == id:
                    left, top, right, bottom = rendition.box
                    return (
                        round(left + x * (right - left) / rendition.width),
                        round(top + y * (bottom - top) / rendition.height),
                    )
        raise LookupError(f"No image in view is labelled {id}. Use the id just before the image.")

    def _recall_used_values(self) -> None:
        """A resumed run executes its open calls before it has indexed any message."""
        for message in self._state.messages:
            self._redactor.add_used_values(message.masked)

    def _get_ref(self, id: str) -> MediaRef:
        # The id of a tile or a crop is its attachment's id, plus a dot and a suffix.
        if ref := self._state.refs.get(id.strip().partition(".")[0]):
            return replace(ref, selection=None)
        raise LookupError("This conversation has no attachment with that id.")

    def _check_access(self, ref: MediaRef) -> None:
        if reason := self._access.get_denial_reason(ref):
            raise LookupError(f"{ref.id} {labels.format_reason(reason)}")
