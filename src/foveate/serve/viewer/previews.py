"""Converts a stored file to an image, text, audio or video that a browser can display.

A preview is never stored, so there is no copy for a purge to delete.
"""

import asyncio

from fastapi import HTTPException, Response
from msgspec.structs import replace

from foveate import media
from foveate.attachments.conversion_runner import ConversionRunner
from foveate.core.attachments import MediaRef, Selection
from foveate.core.profile import Profile, Sizing
from foveate.core.renditions import RenderConstraints
from foveate.media.search.pages import extract_pages
from foveate.media.text_encoding import decode_text

_MAX_VIDEO_SECONDS = 120
_SOURCE_TEXT_TYPES = ("application/json", "application/jsonl", "application/xml")


def is_source_text(media_type: str) -> bool:
    """Return whether a file is displayed as it is written, rather than as its extracted text."""
    return media_type.startswith("text/") or media_type in _SOURCE_TEXT_TYPES


async def render_page(
    runner: ConversionRunner, data: bytes, ref: MediaRef, side: int, page: int
) -> Response:
    if ref.kind == "audio":
        raise HTTPException(415, f"Audio has no preview, got {ref.media_type}.")
    if ref.kind != "video":
        ref = replace(ref, selection=Selection(pages=(page,)))
    rendition_set, blobs = await runner.convert_attachment(data, ref, _make_constraints(side))
    # A page of a container starts with its member's name.
    candidates = rendition_set.renditions
    rendition = next((r for r in candidates if r.kind == "image"), candidates[-1])
    return Response(blobs[rendition.sha256], media_type=rendition.media_type)


async def render_text(runner: ConversionRunner, data: bytes, ref: MediaRef) -> Response:
    if is_source_text(ref.media_type):
        text = (await asyncio.to_thread(decode_text, data, ref.encoding)).text
    else:
        pages = await runner.run_function(ref, extract_pages, data, ref, _make_constraints(64))
        headings = {number: f"── {name} ──\n" for number, name in pages.members}
        sections = (headings.get(n, "") + (text or "") for n, text in enumerate(pages.texts, 1))
        text = "\n\n".join(filter(None, sections))
    return Response(text.encode(errors="replace"), media_type="text/plain")


async def render_playback(runner: ConversionRunner, data: bytes, ref: MediaRef) -> Response:
    if ref.kind == "video":
        from foveate.media.converters.video_preview import encode_video_preview

        video = await runner.run_function(ref, encode_video_preview, data, ref, _MAX_VIDEO_SECONDS)
        return Response(video, 200, {"X-Max-Seconds": str(_MAX_VIDEO_SECONDS)}, "video/webm")
    if not (audio := await runner.run_function(ref, media.extract_audio, data, ref)):
        raise HTTPException(415, f"The file has no audio or video, got {ref.media_type}.")
    return Response(audio, media_type="audio/mpeg")


def _make_constraints(side: int) -> RenderConstraints:
    profile = Profile(
        vendor="viewer", model="viewer", vision="yes", sizing=Sizing(side), min_side=1, max_images=1
    )
    return RenderConstraints(profile=profile)
