"""An MCP server that offers `read` and the built-in file tools over local directories."""

import asyncio
import os
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import msgspec
from msgspec.structs import replace

from foveate.attachments.constraints import ModelConstraints
from foveate.attachments.large_files.derived_data import DerivedCache
from foveate.attachments.pipeline import AttachmentPipeline
from foveate.concurrency.lru_cache import LruCache
from foveate.content import PreparedContent, build_content
from foveate.core.attachments import MAX_FILE_BYTES, MEDIA_ID, Attachment, MediaRef, Origin
from foveate.core.entry_buffer import EntryBuffer
from foveate.core.errors import FoveateError
from foveate.core.messages import Message, ToolOutput
from foveate.core.optional_imports import require_extra
from foveate.core.policy import MediaPolicy
from foveate.core.profile import Profile, Sizing
from foveate.core.request import Media
from foveate.run.tool_results import format_error, serialize_result
from foveate.tools.allowed_directories import AllowedDirectories, PathDeniedError
from foveate.tools.context import ToolCallContext
from foveate.tools.large_files import describe_file_tools, list_file_tools, search_file
from foveate.tools.read import read
from foveate.tools.signature import InvalidArgumentsError

with require_extra("mcp", "The MCP server"):
    from mcp import types
    from mcp.server import Server
    from mcp.server.stdio import stdio_server

PORTABLE_PROFILE = Profile(
    vendor="mcp", model="the model", vision="yes", sizing=Sizing(1568, cell=28, max_cells=1568)
)
"""Limits within which Anthropic, OpenAI and Google all accept an image."""

# One result is a small part of the client's conversation, and some clients reject a result of
# over 25,000 tokens. An attachment may use three quarters of the window.
_RESULT_WINDOW_TOKENS = 30_000
_MAX_RESULT_IMAGES = 20


class FileServer:
    """Converts files for an MCP client's model, with the same code as an `Agent`.

    Args:
        directories: The readable directories.
        profile: The limits of the client's model.
        policy: Controls how files are converted.
        include_hidden: Whether names that start with a dot are readable.

    Raises:
        ValueError: `directories` is empty, or one of its items is not a directory.
    """

    def __init__(
        self,
        directories: Sequence[str | os.PathLike[str]],
        profile: Profile,
        policy: MediaPolicy,
        *,
        include_hidden: bool = False,
    ) -> None:
        self._allowed = AllowedDirectories(directories, include_hidden=include_hidden)
        tools = (read(*directories, include_hidden=include_hidden), *list_file_tools())
        self._tools = {tool.name: tool for tool in tools}
        # MCP has content blocks for text, images and audio only.
        profile = replace(
            profile,
            pdf=False,
            video_types=(),
            max_images=min(profile.max_images, _MAX_RESULT_IMAGES),
            context_window=min(profile.context_window or 2**40, _RESULT_WINDOW_TOKENS),
        )
        self._model, self._policy = ModelConstraints(profile, policy), policy
        self._recent_files = LruCache[str, Attachment](MAX_FILE_BYTES, lambda file: len(file.data))
        self._derived_cache = DerivedCache(MAX_FILE_BYTES, len)

    def create_server(self) -> Server[Any]:
        """Return the SDK's server, which any of the SDK's transports can run."""
        return Server(
            "foveate",
            version=version("foveate"),
            instructions=(
                f"read lists and reads the files in: {', '.join(self._allowed.roots)}. "
                "The other tools accept an attachment's id or a file's path as id."
            ),
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
        )

    async def serve_stdio(self) -> None:
        """Serve one client on stdin and stdout, until it closes stdin."""
        server = self.create_server()
        async with stdio_server() as (read_stream, write_stream):
            await server.run(read_stream, write_stream, server.create_initialization_options())

    async def _list_tools(self, context: object, params: object) -> types.ListToolsResult:
        annotations = types.ToolAnnotations(read_only_hint=True, open_world_hint=False)
        return types.ListToolsResult(
            tools=[
                types.Tool(
                    name=tool.name,
                    description=tool.spec.description,
                    input_schema=tool.spec.parameters,
                    annotations=annotations,
                )
                for tool in self._tools.values()
            ]
        )

    async def _call_tool(
        self, context: object, params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        # Each call has its own pipeline, so that its renditions are freed when it returns.
        pipeline = AttachmentPipeline(self._model, self._policy, derived_cache=self._derived_cache)
        try:
            output = await self._invoke_tool(pipeline, params.name, params.arguments or {})
            content = await self._convert_output(pipeline, output)
        except PathDeniedError as error:
            return _make_error_result(str(error))
        except (FoveateError, InvalidArgumentsError, LookupError, OSError, ValueError) as error:
            return _make_error_result(format_error(error))
        return types.CallToolResult(
            content=[_make_block(part) for part in content.parts],
            is_error=not output.success,
            _meta={"foveate/notices": msgspec.to_builtins(content.notices)},
        )

    async def _invoke_tool(
        self, pipeline: AttachmentPipeline, name: str, arguments: dict[str, Any]
    ) -> ToolOutput:
        if name not in self._tools:
            raise LookupError(f"The tools are {', '.join(self._tools)}, got {name[:64]!r}.")
        if name != "read" and (id_or_path := arguments.get("id")) and isinstance(id_or_path, str):
            ref = await self._ingest_file(pipeline, await self._find_file(id_or_path))
            arguments = arguments | {"id": ref.id}
        elif name == search_file.name:
            for file in self._recent_files.list_values():
                await self._ingest_file(pipeline, file)
        context = ToolCallContext(
            run_id="",
            call_id="",
            tool_name=name,
            params=arguments,
            target="server",
            tenant_id=None,
            iteration=1,
            parts=(),
            attachments=pipeline.create_resolver(EntryBuffer(pipeline.state)),
        )
        output: ToolOutput = await self._tools[name].invoke(context)
        return output

    async def _ingest_file(self, pipeline: AttachmentPipeline, file: Attachment) -> MediaRef:
        ref = await pipeline.create_ingestor().ingest_attachment(file, "user")
        pipeline.state.refs[ref.id] = ref
        self._recent_files.put(ref.id, file)
        return ref

    async def _find_file(self, id_or_path: str) -> Attachment:
        # The id of a tile or a page is its attachment's id, plus a dot and a suffix.
        attachment_id = id_or_path.strip().partition(".")[0]
        if file := self._recent_files.get(attachment_id):
            return file
        path = self._allowed.resolve_path(id_or_path)
        if MEDIA_ID.fullmatch(attachment_id) and not path.exists():
            raise LookupError("No recent file has that id. Pass the file's path as id instead.")
        return Attachment(await asyncio.to_thread(self._allowed.read_bytes, path), name=path.name)

    async def _convert_output(
        self, pipeline: AttachmentPipeline, output: ToolOutput
    ) -> PreparedContent:
        file_tools = describe_file_tools(self._tools.values())
        contents, ingestor = serialize_result(output), pipeline.create_ingestor(file_tools)
        # An unusable file fails the call if it is the whole result. Otherwise it is embedded in
        # text that is still useful, and becomes a placeholder.
        origin: Origin = "tool" if output.result else "user"
        if origin == "user":
            parts = await ingestor.ingest_or_raise(contents, origin)
        else:
            parts, _ = await ingestor.ingest_with_placeholders(contents, origin)
        for content, part in zip(contents, parts, strict=True):
            if isinstance(content, Attachment) and isinstance(part, MediaRef):
                self._recent_files.put(part.id, content)
        message = Message("user", parts, "input", origin)
        return await build_content(pipeline, message, file_tools)


def _make_block(part: str | Media) -> types.ContentBlock:
    if isinstance(part, str):
        return types.TextContent(text=part)
    if part.kind == "audio":
        return types.AudioContent(data=part.base64.decode(), mime_type=part.media_type)
    return types.ImageContent(data=part.base64.decode(), mime_type=part.media_type)


def _make_error_result(message: str) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=message)], is_error=True)
