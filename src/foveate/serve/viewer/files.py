"""The viewer's API for stored files and their previews."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Header, HTTPException, Query, Response

from foveate.attachments.conversion_runner import ConversionRunner
from foveate.core.attachments import Attachment, MediaRef, is_text_encoding
from foveate.core.policy import MediaPolicy
from foveate.media.document_types import choose_extension
from foveate.serve.responses import INLINE_MEDIA_TYPES, ErrorHandlingRoute
from foveate.serve.viewer import previews
from foveate.store import RunStore

_Digest = Annotated[str, Query(pattern="^[0-9a-f]{64}$")]


def make_file_router(store: RunStore) -> APIRouter:
    router = APIRouter(route_class=ErrorHandlingRoute)
    preview_semaphore = asyncio.Semaphore(2)

    @asynccontextmanager
    async def open_source(
        run: str, sha256: str, tenant: str | None, encoding: str | None = None
    ) -> AsyncIterator[tuple[ConversionRunner, bytes, MediaRef]]:
        if encoding is not None and not is_text_encoding(encoding):
            raise HTTPException(422, f"encoding must be a name such as 'cp1252', got {encoding!r}.")
        async with preview_semaphore:
            media_type = (await store.media_info(run, sha256, tenant_id=tenant)).media_type
            data = await store.read_media(run, sha256, tenant_id=tenant)
            runner = ConversionRunner(MediaPolicy(), tenant)
            # detail="low" prevents a long image from being split into tiles.
            attachment = Attachment(data, media_type=media_type, detail="low", encoding=encoding)
            yield runner, data, await runner.inspect_attachment(attachment)

    @router.get("/file")
    async def get_file(
        run: str,
        sha256: _Digest,
        tenant: str | None = None,
        name: str = "",
        range: Annotated[str, Header()] = "",
    ) -> Response:
        """Return a stored file. A media type that could contain a script is a download."""
        media_type = (await store.media_info(run, sha256, tenant_id=tenant)).media_type
        data = await store.read_media(run, sha256, tenant_id=tenant)
        filename = quote(name or f"{sha256[:12]}.{choose_extension(media_type)}", safe="")
        disposition = "inline"
        # The page gives every audio and video type to a player, including the less common ones.
        if not (media_type in INLINE_MEDIA_TYPES or media_type.startswith(("audio/", "video/"))):
            media_type, disposition = "application/octet-stream", "attachment"
        headers = {
            "Content-Security-Policy": "sandbox; frame-ancestors 'none'",
            "Content-Disposition": f"{disposition}; filename*=utf-8''{filename}",
        }
        # A browser's media player can seek only if the server supports open-ended ranges.
        if (match := re.fullmatch(r"bytes=(\d{1,12})-", range)) and int(match[1]) < len(data):
            headers["Content-Range"] = f"bytes {match[1]}-{len(data) - 1}/{len(data)}"
            return Response(data[int(match[1]) :], 206, headers, media_type)
        return Response(data, 200, headers, media_type)

    @router.get("/preview")
    async def get_preview(
        run: str,
        sha256: _Digest,
        side: Annotated[int, Query(ge=64, le=4096)],
        page: int = 1,
        tenant: str | None = None,
        encoding: str | None = None,
    ) -> Response:
        """Render an image, a page or a video frame, at most `side` pixels wide and high."""
        async with open_source(run, sha256, tenant, encoding) as source:
            return await previews.render_page(*source, side, page)

    @router.get("/text")
    async def get_text(
        run: str, sha256: _Digest, tenant: str | None = None, encoding: str | None = None
    ) -> Response:
        """Return a text file as UTF-8, or the extracted text of another document."""
        async with open_source(run, sha256, tenant, encoding) as source:
            return await previews.render_text(*source)

    @router.get("/playback")
    async def get_playback(run: str, sha256: _Digest, tenant: str | None = None) -> Response:
        """Convert audio or video to a format that every browser plays."""
        async with open_source(run, sha256, tenant) as source:
            return await previews.render_playback(*source)

    return router
