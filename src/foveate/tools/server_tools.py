"""The tools that a vendor executes on its own servers, within a model's reply."""

from collections.abc import Sequence
from typing import ClassVar

from foveate.core.messages import ToolOutput
from foveate.core.request import NativeToolSpec
from foveate.tools.context import ToolCallContext
from foveate.tools.tool import Tool


class _ServerTool:
    _name: ClassVar[str]

    async def list_tools(self) -> Sequence[Tool]:
        """Return the declaration, which each codec translates to its vendor's tool."""
        return [Tool(spec=NativeToolSpec(self._name, "", {}), function=_reject_call)]

    async def aclose(self) -> None:
        """Do nothing, because there is no connection."""


class WebSearch(_ServerTool):
    """The vendor's web search, for an agent's `tools`. `RunResult.citations` has the sources."""

    _name = "web_search"


class WebFetch(_ServerTool):
    """The vendor's tool for reading URLs, for an agent's `tools`. A PDF becomes an attachment."""

    _name = "web_fetch"


class CodeExecution(_ServerTool):
    """The vendor's code sandbox, for an agent's `tools`. Its output files become attachments."""

    _name = "code_execution"


async def _reject_call(context: ToolCallContext) -> ToolOutput:
    return ToolOutput(f"{context.tool_name} is a built-in tool, not a function.", success=False)
