"""Corrections for errors that a tool, an output schema or a reasoning effort causes.

Unlike the limits in a `Refusal`, these need no change to the conversation, so the provider applies
them itself. It retains a correction only after the corrected request has succeeded.
"""

import re
from dataclasses import dataclass, replace
from typing import Self

from msgspec import structs

from foveate.core.notices import Notice, NoticeCode
from foveate.core.request import Request, ServerBlock, ToolSpec, Turn
from foveate.llm.codecs.decoding import JsonObject
from foveate.llm.codecs.schemas import build_system_prompt_with_schema

_MAX_RETAINED_COUNT = 256
_TOOL_ERROR_PATTERN = r"schema|parameters|properties|\.name|\.description"
# Each entry is (pattern, index of the first tool). AWS's constraint errors count from 1.
_TOOL_INDEX_PATTERNS = (
    (r"function_?declarations\[(\d+)\]", 0),
    (r"\btools\.(\d+)\.member\b", 1),
    (r"\btools[.\[](\d+)", 0),
)
_TOOL_NAME_PATTERN = r"(?:function|tool) ['\"`]([\w.-]+)['\"`]"
_OUTPUT_SCHEMA_ERROR_PATTERN = (
    r"grammar (is too large|compilation)|schema is too complex|too many states"
    r"|too many (optional parameters|parameters with union)|structured.outputs?"
    r"|output_(config\.)?format|response_format|text\.format|response_?(json_?)?schema"
)
_CONTAINER_ERROR_PATTERN = r"container.{0,80}(expired|not.found|does not exist)|expired container"
_EFFORT_ERROR_PATTERN = (
    r"reasoning|thinking|effort|supported values are: .{0,30}'(low|medium|high)'"
)


@dataclass(frozen=True, slots=True)
class Corrections:
    """What a server has rejected.

    Tools and schemas are compared by value, because agents that share a provider may declare
    different tools with the same name.

    Attributes:
        rejected_tools: The tools to withhold, each with the notice that reports it.
        rejected_schemas: The output schemas to send in the prompt instead.
        rejected_efforts: The reasoning effort levels to skip.
        expired_containers: The ids of the code sandboxes that no longer exist.
    """

    rejected_tools: tuple[tuple[ToolSpec, Notice], ...] = ()
    rejected_schemas: tuple[JsonObject, ...] = ()
    rejected_efforts: frozenset[str] = frozenset()
    expired_containers: tuple[str, ...] = ()

    def correct_request(self, request: Request) -> tuple[Request, tuple[Notice, ...]]:
        """Return the request to send, and a notice for each tool that it omits."""
        notices = tuple(notice for tool, notice in self.rejected_tools if tool in request.tools)
        if notices:
            rejected_tools = [tool for tool, _ in self.rejected_tools]
            tools = tuple(tool for tool in request.tools if tool not in rejected_tools)
            request = structs.replace(request, tools=tools)
        if request.output_schema in self.rejected_schemas:
            system = build_system_prompt_with_schema(request)
            request = structs.replace(request, system=system, output_schema=None)
        if self.expired_containers:
            request = structs.replace(
                request, turns=list(map(self._clear_containers, request.turns))
            )
        return request, notices

    def _clear_containers(self, turn: Turn) -> Turn:
        if _list_containers(turn).isdisjoint(self.expired_containers):
            return turn
        parts = (
            structs.replace(part, container="") if isinstance(part, ServerBlock) else part
            for part in turn.parts
        )
        return Turn(turn.role, tuple(parts))

    def add_rejection(
        self, request: Request, effort: str | None, error_text: str, message: str
    ) -> Self | None:
        """Add the cause of a provider error.

        Args:
            request: The corrected request that the server rejected.
            effort: The reasoning effort level that foveate selected for it, if any.
            error_text: The server's unsanitized text.
            message: The sanitized error message, for the notice.

        Returns:
            The new corrections, or None if no correction applies to this error.
        """
        if re.search(_CONTAINER_ERROR_PATTERN, error_text, re.I) and (
            ids := set().union(*map(_list_containers, request.turns))
        ):
            return replace(self, expired_containers=(*self.expired_containers, *ids))
        if tools := _find_rejected_tools(request.tools, error_text):
            template = "The tool {!r} was withheld from the model. {}"
            additions = [
                (tool, Notice(NoticeCode.TOOL_WITHHELD, template.format(tool.name, message)))
                for tool in tools
            ]
            return replace(self, rejected_tools=(*self.rejected_tools, *additions))
        if request.output_schema and re.search(_OUTPUT_SCHEMA_ERROR_PATTERN, error_text, re.I):
            return replace(self, rejected_schemas=(*self.rejected_schemas, request.output_schema))
        if effort and re.search(_EFFORT_ERROR_PATTERN, error_text, re.I):
            return replace(self, rejected_efforts=self.rejected_efforts | {effort})
        return None

    def merge_corrections(self, other: "Corrections") -> "Corrections":
        """Return the union with `other`, limited to the most recent tools and schemas."""
        known_tools = [tool for tool, _ in self.rejected_tools]
        tools = (entry for entry in other.rejected_tools if entry[0] not in known_tools)
        schemas = (item for item in other.rejected_schemas if item not in self.rejected_schemas)
        containers = dict.fromkeys(self.expired_containers + other.expired_containers)
        return Corrections(
            (*self.rejected_tools, *tools)[-_MAX_RETAINED_COUNT:],
            (*self.rejected_schemas, *schemas)[-_MAX_RETAINED_COUNT:],
            self.rejected_efforts | other.rejected_efforts,
            tuple(containers)[-_MAX_RETAINED_COUNT:],
        )


def _list_containers(turn: Turn) -> set[str]:
    return {part.container for part in turn.parts if isinstance(part, ServerBlock)} - {""}


def _find_rejected_tools(tools: tuple[ToolSpec, ...], error_text: str) -> list[ToolSpec]:
    """Return the tools whose declarations `error_text` identifies by name or by index."""
    if not re.search(_TOOL_ERROR_PATTERN, error_text, re.I):
        return []
    names = re.findall(_TOOL_NAME_PATTERN, error_text, re.I)
    if named_tools := [tool for tool in tools if tool.name in names]:
        return named_tools
    for pattern, first_index in _TOOL_INDEX_PATTERNS:
        if indexes := re.findall(pattern, error_text, re.I):
            return [tool for index, tool in enumerate(tools, first_index) if str(index) in indexes]
    return []
