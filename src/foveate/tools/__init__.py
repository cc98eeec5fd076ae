"""The tools that a model can call: `@tool` functions, built-in tools, MCP servers, A2A agents."""
