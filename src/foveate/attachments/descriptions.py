"""Converts an attachment that the model does not support to text, with the policy's describer."""

from collections.abc import Callable

from msgspec.structs import replace

from foveate import media
from foveate.attachments.blob_session import BlobSession
from foveate.attachments.constraints import PEER_CONSTRAINTS
from foveate.attachments.conversion_runner import ConversionRunner
from foveate.attachments.occurrence import AttachmentOccurrence
from foveate.concurrency.calls import call_function
from foveate.core.attachments import File, MediaRef
from foveate.core.notices import NoticeCode
from foveate.core.policy import Describer, DescribeRequest
from foveate.core.renditions import RenderConstraints, Rendition, RenditionChange, RenditionSet
from foveate.core.sanitize import replace_surrogates
from foveate.core.usage import UsageRecord

# These prefixes of cache keys are stored.
_DESCRIPTION_PREFIX, _AUDIO_TRACK_PREFIX = "described", "heard"
_MIN_DESCRIPTION_BYTES = 1000
# A describer runs in this process, so it can receive a file of any size.
_DESCRIBER_CONSTRAINTS = replace(
    PEER_CONSTRAINTS,
    profile=replace(PEER_CONSTRAINTS.profile, max_file_bytes=2**30, max_request_bytes=2**30),
)


class DescriptionService:
    """Text is shared between conversations only if the describer has a `describer_id`."""

    def __init__(
        self,
        describer: Describer,
        blob_session: BlobSession,
        runner: ConversionRunner,
        record_usage: Callable[[UsageRecord], None],
    ) -> None:
        self._describer, self._record_usage = describer, record_usage
        self._blob_session, self._runner = blob_session, runner
        self._texts: dict[tuple[str, str], Rendition | None] = {}

    async def describe_attachment(
        self, occurrence: AttachmentOccurrence, constraints: RenderConstraints
    ) -> RenditionSet | None:
        """Return the attachment as text, or None if the describer does not handle its kind."""
        text = await self._get_text(occurrence, _DESCRIPTION_PREFIX)
        if text is None:
            return None
        label = "transcript" if occurrence.ref.kind == "audio" else "description"
        message = f"The model does not support this file, so a {label} was sent instead."
        empty = RenditionSet((), (RenditionChange(NoticeCode.DESCRIBED, message),))
        return await self._append_text(
            occurrence.ref, empty, replace(text, label=label), constraints
        )

    async def add_transcript(
        self, occurrence: AttachmentOccurrence, video: RenditionSet, constraints: RenderConstraints
    ) -> RenditionSet:
        """Add to `video` a transcript of the audio track that the model does not support."""
        text = await self._get_text(occurrence, _AUDIO_TRACK_PREFIX)
        if text is None:
            return video
        message = "The model does not support audio, so a transcript of the audio track was sent."
        change = RenditionChange(NoticeCode.DESCRIBED, message)
        video = replace(video, changes=(*video.changes, change), audio_omitted=False)
        return await self._append_text(
            occurrence.ref, video, replace(text, label="transcript"), constraints
        )

    async def read_transcript(self, occurrence: AttachmentOccurrence) -> str | None:
        """Return the transcript of audio or video, or None if the describer has none."""
        prefix = _AUDIO_TRACK_PREFIX if occurrence.ref.kind == "video" else _DESCRIPTION_PREFIX
        if (text := await self._get_text(occurrence, prefix)) is None:
            return None
        return await self._blob_session.read_text(occurrence.ref.sha256, text.sha256)

    async def _get_text(self, occurrence: AttachmentOccurrence, prefix: str) -> Rendition | None:
        session, sha256 = self._blob_session, occurrence.ref.sha256
        if (sha256, prefix) in self._texts:
            return self._texts[sha256, prefix]
        describer_id = getattr(self._describer, "describer_id", None)
        cache_key = f"{prefix}:{describer_id}"
        if describer_id and (cached := await session.get_cached(sha256, cache_key, Rendition)):
            return cached
        text = None
        if (description := await self._call_describer(occurrence, prefix)) is not None:
            encoded = (replace_surrogates(description).strip() or "(nothing)").encode()
            text = session.stage_derived(sha256, "text", "text/plain", encoded)
            if describer_id:
                session.stage_cache_entry(sha256, cache_key, text)
        self._texts[sha256, prefix] = text
        return text

    async def _call_describer(self, occurrence: AttachmentOccurrence, prefix: str) -> str | None:
        ref, descriptions = replace(occurrence.ref, selection=None), []
        files, omitted = await self._load_describer_inputs(ref, prefix)
        omissions = dict.fromkeys(filter(None, [omitted]))
        for data in files:
            data_ref = await self._runner.inspect_attachment(File(data))
            is_same_format = len(files) == 1 and data_ref.media_type == ref.media_type
            request = DescribeRequest(
                ref.id,
                ref if is_same_format else replace(data_ref, name=ref.name, detail=ref.detail),
                occurrence.origin,
                occurrence.tool_name,
                data,
                self._record_usage,
            )
            if (description := await call_function(self._describer, request)) is not None:
                descriptions.append(description)
            else:
                omissions[f"its {data_ref.kind}"] = None
        if descriptions and omissions:
            descriptions.append(f"[Not described: {', '.join(omissions)}.]")
        return "\n\n".join(descriptions) if descriptions else None

    async def _load_describer_inputs(self, ref: MediaRef, prefix: str) -> tuple[list[bytes], str]:
        """Return files without metadata, since describers call vendors, and what they omit."""
        data = await self._blob_session.read_source(ref)
        if prefix == _AUDIO_TRACK_PREFIX:
            audio = await self._runner.run_function(ref, media.extract_audio, data, ref)
            return [audio] if audio else [], ""
        converted, blobs = await self._runner.convert_attachment(data, ref, _DESCRIBER_CONSTRAINTS)
        files = [blobs[r.sha256] for r in converted.renditions if r.kind != "text"]
        return files, converted.omitted or ""

    async def _append_text(
        self, ref: MediaRef, result: RenditionSet, text: Rendition, constraints: RenderConstraints
    ) -> RenditionSet:
        """Append `text` to `result`, truncated only if it would exceed the context window."""
        session, max_bytes = self._blob_session, text.size
        if constraints.max_tokens:
            used_tokens = sum(r.estimate_tokens(constraints.profile) for r in result.renditions)
            max_bytes = max(_MIN_DESCRIPTION_BYTES, 4 * (constraints.max_tokens - used_tokens))
        if text.size > max_bytes:
            data = await session.read_blob(ref.sha256, text.sha256)
            data = data[:max_bytes].decode(errors="ignore").encode()
            truncated = session.stage_derived(ref.sha256, "text", "text/plain", data)
            result = replace(result, omitted=f"the end of its {text.label}")
            text = replace(truncated, label=text.label)
        return replace(result, renditions=(*result.renditions, text))
