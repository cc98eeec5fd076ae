"""Converts an attachment once for each set of constraints, and caches the result."""

from foveate.attachments.blob_session import BlobSession
from foveate.attachments.conversion_runner import ConversionRunner
from foveate.core.attachments import MediaRef
from foveate.core.errors import BlobNotFoundError, MediaLimitError
from foveate.core.renditions import RenderConstraints, RenditionSet


class RenditionService:
    def __init__(self, blob_session: BlobSession, runner: ConversionRunner) -> None:
        self._blob_session, self._runner = blob_session, runner
        self._limit_errors: dict[tuple[str, str], MediaLimitError] = {}
        self._converted: dict[tuple[str, str], RenditionSet] = {}

    async def get_renditions(
        self, ref: MediaRef, constraints: RenderConstraints, *, skip_cache: bool = False
    ) -> RenditionSet:
        """Return the cached renditions, or convert `ref` and stage the new blobs.

        Set `skip_cache` when a cached rendition's blob has been lost.
        """
        session, cache_key = self._blob_session, constraints.get_cache_key(ref)
        if not skip_cache:
            if converted := self._converted.get((ref.sha256, cache_key)):
                return converted
            if cached := await session.get_cached(ref.sha256, cache_key, RenditionSet):
                return cached
        if ref.selection and ref.selection.result:
            raise BlobNotFoundError(f"The search or query result for {ref.id} is not stored.")
        # Repeating a conversion that timed out would double the wait for the same error.
        if earlier_error := self._limit_errors.get((ref.sha256, cache_key)):
            raise earlier_error
        data = await session.read_source(ref)
        try:
            result, blobs = await self._runner.convert_attachment(data, ref, constraints)
        except MediaLimitError as error:
            self._limit_errors[ref.sha256, cache_key] = error
            raise
        self._converted[ref.sha256, cache_key] = result
        derived = [r for r in result.renditions if r.sha256 != ref.sha256]
        for rendition in derived:
            sha256 = rendition.sha256
            session.stage_blob(ref.sha256, sha256, rendition.media_type, blobs[sha256])
        # For a file that is sent unchanged, validating it again is cheaper than a cache row.
        if derived:
            session.stage_cache_entry(ref.sha256, cache_key, result)
        return result
