"""Ingests attachments: fetch, apply the hook, identify and stage. Nothing is written here."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

from msgspec.structs import replace

from foveate import media
from foveate.attachments import labels
from foveate.attachments.blob_session import DECRYPTED_CACHE_KEY, BlobSession
from foveate.attachments.constraints import is_type_allowed
from foveate.attachments.conversion_runner import ConversionRunner
from foveate.attachments.purge_tracker import PurgeTracker
from foveate.concurrency.calls import call_function
from foveate.core.attachments import (
    Attachment,
    MediaRef,
    Origin,
    check_size,
    get_attachment_class,
)
from foveate.core.errors import (
    BlobIntegrityError,
    BlobNotFoundError,
    InvalidMediaError,
    MediaFetchError,
    MediaLimitError,
    MissingExtraError,
)
from foveate.core.input_limits import check_text_size
from foveate.core.messages import Content
from foveate.core.notices import NoticeCode
from foveate.core.policy import IngestRequest, MediaPolicy
from foveate.core.sanitize import replace_surrogates
from foveate.media.fetch import fetch_attachment

T = TypeVar("T")

_ATTACHMENT_ERRORS = (
    InvalidMediaError,
    MediaLimitError,
    MediaFetchError,
    MissingExtraError,
    BlobNotFoundError,
    BlobIntegrityError,
)

IngestedParts = tuple[str | MediaRef, ...]


class Ingestor:
    """Turns a caller's attachments into references to staged blobs.

    Args:
        policy: The limits, the URL policy and the ingest hook.
        blob_session: Stages the bytes.
        purge_tracker: Identifies originals that may not be attached again.
        runner: Identifies and decrypts files.
        known_refs: By id, the references that have already been checked against their bytes.
        validate_content: Decodes a new attachment, since some corruption shows only then.
    """

    def __init__(
        self,
        policy: MediaPolicy,
        blob_session: BlobSession,
        purge_tracker: PurgeTracker,
        runner: ConversionRunner,
        known_refs: Mapping[str, MediaRef],
        validate_content: Callable[[MediaRef], Awaitable[None]] | None = None,
    ) -> None:
        self._policy, self._blob_session, self._purge_tracker = policy, blob_session, purge_tracker
        self._runner, self._known_refs = runner, known_refs
        self._validate_content = validate_content

    async def ingest_or_raise(
        self, contents: Sequence[Content], origin: Origin, tool_name: str | None = None
    ) -> IngestedParts:
        """Ingest input whose sender can correct it. The first failure is raised."""
        check_text_size(contents, "The message")
        results = await self._ingest_all(contents, origin, tool_name, is_history=False)
        for index, result in enumerate(results):
            if isinstance(result, InvalidMediaError | MediaLimitError | MediaFetchError):
                result.index = index
            if isinstance(result, Exception):
                raise result
        return tuple(result for result in results if not isinstance(result, Exception))

    async def ingest_with_placeholders(
        self, contents: Sequence[Content], origin: Origin, tool_name: str | None = None
    ) -> tuple[IngestedParts, list[Exception]]:
        """Ingest a tool's or model's files, or a user's history.

        Returns:
            The parts, with a placeholder for each unusable file, and those files' errors.
        """
        results = await self._ingest_all(contents, origin, tool_name, is_history=origin == "user")
        errors = [result for result in results if isinstance(result, Exception)]
        for error in errors:
            if not isinstance(error, _ATTACHMENT_ERRORS):
                raise error
        parts = (
            labels.format_ingest_failure(str(r)) if isinstance(r, Exception) else r for r in results
        )
        return tuple(parts), errors

    async def ingest_attachment(
        self, attachment: Attachment, origin: Origin, tool_name: str | None = None
    ) -> MediaRef:
        """Identify and stage one attachment, without decoding its content."""
        session = self._blob_session
        is_hooked = self._policy.ingest_hook and attachment.ref is None
        hook_version = self._policy.ingest_hook_version if is_hooked else None
        attachment = await self._load_bytes(attachment, origin, tool_name)
        ref = await self._runner.inspect_attachment(attachment)
        cache_entries = await session.load_cache_entries(ref.sha256)
        self._check_allowed(ref)
        session.stage_blob(ref.sha256, ref.sha256, ref.media_type, attachment.data, hook_version)
        if ref.locked and DECRYPTED_CACHE_KEY not in cache_entries:
            password = attachment.password or ""
            data = await self._runner.run_function(
                ref, media.decrypt_pdf, attachment.data, password
            )
            decrypted = session.stage_derived(ref.sha256, "pdf", ref.media_type, data)
            session.stage_cache_entry(ref.sha256, DECRYPTED_CACHE_KEY, decrypted)
        return ref

    async def _ingest_all(
        self, contents: Sequence[Content], origin: Origin, tool_name: str | None, is_history: bool
    ) -> list[str | MediaRef | Exception]:
        async def identify_file(file: Attachment | MediaRef) -> MediaRef:
            if not isinstance(file, MediaRef):
                return await self.ingest_attachment(file, origin, tool_name)
            # If a reference in history is unavailable, the request has a placeholder.
            return file if is_history else await self._verify_stored_ref(file)

        files = {i: content for i, content in enumerate(contents) if not isinstance(content, str)}
        results = await _collect_results({i: identify_file(file) for i, file in files.items()})
        if self._validate_content and files and not is_history:
            refs = self._select_refs_to_decode(results, origin)
            checks = await _collect_results({i: self._validate_content(r) for i, r in refs.items()})
            results |= {i: error for i, error in checks.items() if error is not None}
        return [
            replace_surrogates(content) if isinstance(content, str) else results[index]
            for index, content in enumerate(contents)
        ]

    def _select_refs_to_decode(
        self, results: dict[int, MediaRef | Exception], origin: Origin
    ) -> dict[int, MediaRef]:
        """Apply the cheap checks first: skip the files of a message that will be rejected."""
        refs = {index: ref for index, ref in results.items() if isinstance(ref, MediaRef)}
        image_indexes = [index for index, ref in refs.items() if ref.kind == "image"]
        excess_indexes = image_indexes[self._policy.max_images_per_message :]
        if origin == "user" and excess_indexes:
            return {}
        return {index: ref for index, ref in refs.items() if index not in excess_indexes}

    async def _load_bytes(
        self, attachment: Attachment, origin: Origin, tool_name: str | None
    ) -> Attachment:
        policy = self._policy
        if attachment.url is not None:
            attachment = await fetch_attachment(attachment, policy.urls, policy.max_source_bytes)
        check_size(len(attachment.data), None, policy.max_source_bytes)
        # An attachment with a `ref` was a tool's argument, so the hook has already processed it.
        if policy.ingest_hook and attachment.ref is None:
            declared_type = attachment.media_type or attachment.type_hint
            request = IngestRequest(
                attachment.data, declared_type, origin, tool_name, policy.max_image_bytes
            )
            if (data := await _call_hook(policy.ingest_hook, request)) is not None:
                return dataclasses.replace(attachment, data=data, media_type=None)
        return attachment

    async def _verify_stored_ref(self, ref: MediaRef) -> MediaRef:
        await self._purge_tracker.check_originals([ref.sha256], force=True)
        self._check_allowed(ref)
        known = self._known_refs.get(ref.id)
        if known and known.sha256 == ref.sha256:
            return replace(
                known,
                name=ref.name,
                detail=ref.detail,
                selection=ref.selection,
                encoding=ref.encoding or known.encoding,
            )
        # A reference from outside the conversation is untrusted, so its bytes are inspected again.
        data = await self._blob_session.read_blob(ref.sha256, ref.sha256)
        # Staging it again restarts its grace period, which protects it from garbage collection.
        self._blob_session.stage_blob(ref.sha256, ref.sha256, ref.media_type, data)
        if ref.locked and ref.kind == "pdf":
            return ref
        attachment = get_attachment_class(ref.kind)(
            data, type_hint=ref.media_type, name=ref.name, detail=ref.detail, encoding=ref.encoding
        )
        inspected = await self._runner.inspect_attachment(attachment)
        return replace(inspected, selection=ref.selection)

    def _check_allowed(self, ref: MediaRef) -> None:
        if self._purge_tracker.unavailable.get(ref.sha256) is NoticeCode.PURGED:
            message = f"{ref.id} was deleted on request, and cannot be attached again."
            raise InvalidMediaError(message, reason="purged")
        if not is_type_allowed(self._policy, ref.media_type):
            message = f"{ref.media_type} is not among the policy's allowed_media_types."
            raise InvalidMediaError(message, reason="unsupported_type")


async def _collect_results(jobs: dict[int, Awaitable[T]]) -> dict[int, T | Exception]:
    """Await `jobs` concurrently, and return each one's value or exception."""

    async def capture_result(job: Awaitable[T]) -> T | Exception:
        try:
            return await job
        except Exception as error:
            return error

    # Awaiting a single job directly saves two event loop iterations.
    if len(jobs) < 2:
        return {index: await capture_result(job) for index, job in jobs.items()}
    return dict(zip(jobs, await asyncio.gather(*map(capture_result, jobs.values())), strict=True))


async def _call_hook(hook: Callable[[IngestRequest], Any], request: IngestRequest) -> bytes | None:
    """Convert the hook's exception to an error for this file, so that it cannot fail the run."""
    try:
        data = await call_function(hook, request)
        return None if data is None else bytes(memoryview(data))
    except _ATTACHMENT_ERRORS:
        raise
    except Exception as error:
        error_name = type(error).__name__
    # Raised outside the handler, because a decoder's exception often quotes the file's bytes.
    raise InvalidMediaError(
        f"The ingest_hook failed on this file with {error_name}. Check the file and the hook.",
        reason="ingest_hook",
    )
