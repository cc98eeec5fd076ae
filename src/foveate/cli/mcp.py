"""`foveate mcp`, which serves local files to an MCP client."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from foveate.cli import model_options
from foveate.llm.content_blocks import get_offline_profile


def serve_mcp(
    directories: Annotated[
        list[Path], typer.Argument(metavar="DIRECTORY...", help="The readable directories.")
    ],
    model: Annotated[
        str | None,
        typer.Option(
            "--model",
            "-m",
            metavar="VENDOR:MODEL",
            help="Fit files to this model. By default they suit all the major vendors.",
        ),
    ] = None,
    assignments: model_options.OverridesOption = None,
    include_hidden: Annotated[
        bool, typer.Option("--include-hidden", help="Also serve names that start with a dot.")
    ] = False,
) -> None:
    """Give an MCP client tools to read, search and query files, on stdio."""
    from foveate.mcp_server import PORTABLE_PROFILE, FileServer

    overrides = model_options.parse_overrides(assignments)
    if overrides.get("pdf") or overrides.get("video_types"):
        raise ValueError("--set cannot enable pdf or video_types: MCP has no block for them.")

    async def serve_files() -> None:
        profile = await get_offline_profile(model) if model else PORTABLE_PROFILE
        policy = model_options.build_media_policy(profile, overrides, allow_private=False)
        await FileServer(directories, profile, policy, include_hidden=include_hidden).serve_stdio()

    asyncio.run(serve_files())
