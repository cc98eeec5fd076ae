"""The Model Context Protocol (MCP) client, which exposes a server's tools to an agent."""

from foveate.tools.mcp.connection import MCPServerError
from foveate.tools.mcp.server import MCPServer

__all__ = ["MCPServer", "MCPServerError"]
