"""Builds the part of a request that precedes its turns: the prompt, tools and output schema."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from foveate.core.entries import ScanResult
from foveate.core.notices import Notice, NoticeCode
from foveate.core.request import Request, ToolSpec
from foveate.core.request_details import Declarations, Prompt, apply_masks
from foveate.core.sanitize import wrap_in_frame
from foveate.guardrails.redaction import Redactor, find_strings


class RequestHeader(NamedTuple):
    """A request without turns, its stored form, and what the guardrails reported about it."""

    request: Request
    prompt: Prompt = Prompt("")
    declarations: Declarations = Declarations()
    scan_results: Sequence[ScanResult] = ()
    notices: Sequence[Notice] = ()


def encode_header(prompt: Prompt, declarations: Declarations) -> bytes:
    """Return the JSON with which a request's prefix digest starts."""
    system = apply_masks(prompt.text, prompt.masks)
    return msgspec.json.encode([system, declarations.tools, declarations.output_schema])


async def build_header(
    redactor: Redactor,
    *,
    prompt: str,
    tools: Sequence[ToolSpec],
    untrusted_tool_names: Sequence[str],
    server_instructions: Mapping[str, str],
    output_schema: dict[str, Any] | None,
) -> RequestHeader:
    """Mask the prompt, and withhold the remote tools and instructions that a guardrail flags.

    The prompt is the application's own text, but may contain user data. A remote server's text is
    untrusted. A guardrail declares which of the two it scans.
    """
    prompt_guardrails = redactor.select_text_guardrails("scans_prompt")
    remote_guardrails = redactor.select_text_guardrails("scans_tool_descriptions")
    scan_results = await redactor.scan_text("prompt", prompt, prompt_guardrails)
    prompt_masks = await redactor.find_masks(prompt, prompt_guardrails)
    notices = []

    async def is_allowed(subject: str, text: str) -> bool:
        results = await redactor.scan_text(subject, text, remote_guardrails)
        # A remote server must not be able to end the run, so "block" only removes its text.
        scan_results.extend(
            msgspec.structs.replace(result, action="redact") if result.action == "block" else result
            for result in results
        )
        if is_flagged := any(result.action != "warn" for result in results):
            message = f"A guardrail flagged the {subject}, so it was not sent to the model."
            notices.append(Notice(NoticeCode.TOOL_WITHHELD, message))
        return not is_flagged

    allowed_tools = []
    for spec in tools:
        if remote_guardrails and spec.name in untrusted_tool_names:
            text = "\n".join([spec.description, *find_strings(spec.parameters)])
            if not await is_allowed(f"tool {spec.name}", text):
                continue
        allowed_tools.append(spec)
    sections = [prompt] if prompt else []
    for server_name, text in server_instructions.items():
        if await is_allowed(f"instruction text of the server {server_name}", text):
            sections.append(wrap_in_frame("context", text, kind="instructions", source=server_name))
    system = Prompt("\n\n".join(sections), prompt_masks)
    request = Request(
        (), apply_masks(system.text, system.masks), tuple(allowed_tools), output_schema
    )
    # After a round trip, the value equals the one that a later run loads from the journal.
    declarations = Declarations(
        *msgspec.json.decode(msgspec.json.encode([allowed_tools, output_schema]))
    )
    return RequestHeader(request, system, declarations, scan_results, notices)
