"""Creates the agent of the commands that call a model: `ask`, `chat` and `batch`."""

import json
import logging
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from foveate.agent import Agent
from foveate.cli import model_options, options
from foveate.core.profile import Profile
from foveate.llm import resolve_provider
from foveate.tools.large_files import list_file_tools
from foveate.tools.mcp import MCPServer

SystemOption = Annotated[str | None, typer.Option("--system", "-s", help="The system prompt.")]
MaxTokensOption = Annotated[
    int | None, typer.Option("--max-tokens", min=1, help="The output token limit of each reply.")
]
McpOption = Annotated[
    list[str] | None,
    typer.Option(
        "--mcp",
        metavar="SERVER",
        help="An MCP server's command line or URL. Its tools run without approval. Repeatable.",
    ),
]
SchemaOption = Annotated[
    Path | None,
    typer.Option("--schema", metavar="FILE", help="A JSON Schema that the answer must match."),
]


def read_schema(path: Path | None) -> dict[str, Any] | None:
    """Return the JSON Schema in the file that `--schema` names, if the option was given.

    Raises:
        ValueError: The file does not contain a JSON object.
        OSError: The file cannot be read.
    """
    if path is None:
        return None
    try:
        schema = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"--schema must name a JSON file. In {path}: {error}.") from None
    if not isinstance(schema, dict):
        raise ValueError(f"--schema must contain a JSON object, got {type(schema).__name__}.")
    return schema


@dataclass(frozen=True, slots=True)
class AgentFactory:
    """Creates agents for the command-line options that its attributes are named after."""

    max_tokens: int | None
    assignments: Sequence[str] | None
    allow_private: bool
    database: str | None
    blobs: str | None
    servers: Sequence[MCPServer] = ()

    async def create_agent(self, model_name: str, **agent_options: Any) -> Agent:
        """Return an agent for `model_name`. `agent_options` are passed to `Agent`."""
        # Every logged warning is also a notice, and the commands report notices.
        logging.getLogger("foveate").addHandler(logging.NullHandler())
        return Agent(
            **await self.resolve_model_options(model_name),
            database_url=options.resolve_database_url(self.database),
            blob_store=options.create_blob_store(self.blobs),
            **agent_options,
        )

    async def resolve_model_options(self, model_name: str) -> dict[str, Any]:
        """Return the options of `Agent` that depend on the model."""
        overrides = model_options.parse_overrides(self.assignments)
        settings = {"max_tokens": self.max_tokens} if self.max_tokens else {}
        provider = resolve_provider(model_name, **settings)
        profile = await provider.profile()
        # Servers reject tools for many models, so an unknown model receives none by default.
        supports_tools = profile.tools and (profile.vision != "unknown" or bool(self.servers))
        file_tools = list_file_tools() if overrides.get("tools", supports_tools) else []
        return {
            "provider": provider,
            "tools": [*self.servers, *file_tools],
            "media": model_options.build_media_policy(profile, overrides, self.allow_private),
        }


def format_model_name(model_name: str, profile: Profile) -> str:
    """Return the name to store. `model_name` itself may contain a local model's path."""
    return f"{model_name.partition(':')[0]}:{profile.model}"


def create_mcp_servers(addresses: Sequence[str] | None) -> list[MCPServer]:
    """Return a server for each `--mcp` argument."""
    numbered_addresses = enumerate(addresses or (), 1)
    return [_create_mcp_server(address, f"mcp{number}") for number, address in numbered_addresses]


def _create_mcp_server(command_or_url: str, name: str) -> MCPServer:
    if command_or_url.lower().startswith(("http://", "https://")):
        return MCPServer(name, url=command_or_url)
    # shlex would treat the Windows path separator as an escape character.
    return MCPServer(name, command=shlex.split(command_or_url.replace(os.sep, "/")))
