"""Connects the attachment services of one conversation, with or without a store."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from foveate.attachments.access import AccessControl
from foveate.attachments.blob_session import BlobSession, create_base64_cache
from foveate.attachments.constraints import ModelConstraints
from foveate.attachments.conversion_runner import ConversionRunner
from foveate.attachments.descriptions import DescriptionService
from foveate.attachments.ingest import Ingestor
from foveate.attachments.large_files.derived_data import DerivedCache, DerivedData
from foveate.attachments.large_files.page_texts import PageTextService
from foveate.attachments.large_files.previews import NO_FILE_TOOLS, FileTools, PreviewService
from foveate.attachments.large_files.search import SearchService
from foveate.attachments.large_files.table_queries import TableService
from foveate.attachments.purge_tracker import PurgeTracker
from foveate.attachments.renditions import RenditionService
from foveate.attachments.resolver import AttachmentResolver
from foveate.attachments.scanner import AttachmentScanner, restrict_constraints
from foveate.core.attachments import MediaRef
from foveate.core.entry_buffer import EntryBuffer
from foveate.core.errors import MediaLimitError, UnsupportedModalityError
from foveate.core.policy import MediaPolicy
from foveate.core.renditions import RenditionSet
from foveate.core.state import ConversationState
from foveate.core.usage import UsageRecord
from foveate.guardrails.redaction import Redactor


class ConvertedFile(NamedTuple):
    rendition_set: RenditionSet
    blobs: dict[str, bytes]
    """The bytes of each rendition, by sha256."""


class AttachmentPipeline:
    """The one assembly of ingestion, conversion, scanning and access control.

    With only `model` and `policy`, it has no guardrails and retains everything in memory.
    """

    def __init__(
        self,
        model: ModelConstraints,
        policy: MediaPolicy,
        *,
        state: ConversationState | None = None,
        blob_session: BlobSession | None = None,
        redactor: Redactor | None = None,
        tenant_id: str | None = None,
        parent_access: AccessControl | None = None,
        derived_cache: DerivedCache | None = None,
        record_describer_usage: Callable[[UsageRecord], None] = lambda record: None,
    ) -> None:
        self.model, self.policy = model, policy
        self.state = state or ConversationState()
        self.redactor = redactor or Redactor(())
        self.blob_session = blob_session or BlobSession(
            None, None, PurgeTracker(None, None), create_base64_cache()
        )
        self.purge_tracker = self.blob_session.purge_tracker
        self.runner = ConversionRunner(policy, tenant_id)
        self.renditions = RenditionService(self.blob_session, self.runner)
        self.access = AccessControl(
            self.state, self.purge_tracker, policy, self.redactor.guardrails, parent_access
        )
        self.descriptions = None
        if callable(describer := policy.on_unsupported):
            self.descriptions = DescriptionService(
                describer, self.blob_session, self.runner, record_describer_usage
            )
        self._derived = DerivedData(self.blob_session, derived_cache)
        self.pages = PageTextService(self.blob_session, self._derived, self.runner, model)
        self._tables = TableService(self.blob_session, self._derived, self.runner, self.redactor)

    def create_previews(self, tools: FileTools) -> PreviewService:
        return PreviewService(
            tools=tools,
            max_inline_tokens=self.policy.max_inline_tokens,
            derived=self._derived,
            pages=self.pages,
            tables=self._tables,
            renditions=self.renditions,
        )

    def create_scanner(self, entries: EntryBuffer) -> AttachmentScanner:
        return AttachmentScanner(
            state=self.state,
            entries=entries,
            redactor=self.redactor,
            access=self.access,
            blob_session=self.blob_session,
            renditions=self.renditions,
        )

    def create_ingestor(self, tools: FileTools = NO_FILE_TOOLS) -> Ingestor:
        return Ingestor(
            self.policy,
            self.blob_session,
            self.purge_tracker,
            self.runner,
            self.state.refs,
            partial(self._validate_by_converting, self.create_previews(tools)),
        )

    def create_resolver(self, entries: EntryBuffer) -> AttachmentResolver:
        scanner = self.create_scanner(entries)
        search = SearchService(
            pages=self.pages,
            derived=self._derived,
            descriptions=self.descriptions,
            scanner=scanner,
            redactor=self.redactor,
        )
        return AttachmentResolver(
            state=self.state,
            model=self.model,
            access=self.access,
            purge_tracker=self.purge_tracker,
            blob_session=self.blob_session,
            renditions=self.renditions,
            redactor=self.redactor,
            scanner=scanner,
            search=search,
            tables=self._tables,
        )

    async def convert_file(self, ref: MediaRef) -> ConvertedFile:
        """Convert an ingested file for the model, without planning a request."""
        rendition_set = await self.renditions.get_renditions(ref, self.model.current)
        blobs = {
            rendition.sha256: await self.blob_session.read_blob(ref.sha256, rendition.sha256)
            for rendition in rendition_set.renditions
        }
        return ConvertedFile(rendition_set, blobs)

    async def _validate_by_converting(self, previews: PreviewService, ref: MediaRef) -> None:
        # The request builder reuses this conversion, and handles what the model cannot accept.
        if not self.access.get_denial_reason(ref):
            with suppress(UnsupportedModalityError, MediaLimitError):
                constraints = restrict_constraints(self.model.current, self.redactor)
                await previews.get_renditions(ref, constraints)
