"""The guardrail protocol, and its inputs and results."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from foveate.core.attachments import MediaRef, Origin
from foveate.core.entries import ScanResult

Action = Literal["redact", "block", "warn"]


@dataclass(frozen=True, slots=True)
class Finding:
    """One match that a guardrail reports. For an image, only `entity_type` is used.

    Attributes:
        entity_type: The kind of value, such as "EMAIL_ADDRESS". It names the placeholder.
        start: The index of the match's first character.
        end: The index after its last character. An empty span applies to the whole text.
        score: The guardrail's confidence, from 0 to 1.
        text: The matched text. It is never stored.
    """

    entity_type: str
    start: int = 0
    end: int = 0
    score: float = 1.0
    text: str = field(default="", repr=False)


@dataclass(frozen=True, slots=True)
class ImageScanInput:
    """The argument of `scan_image`: one image, page or frame, as the model would receive it.

    Attributes:
        id: The attachment's id.
        ref: The attachment that the image was derived from.
        origin: "user", "tool", "client_tool", "mcp" or "model".
        tool_name: The tool that returned the attachment, if any.
        data: The encoded image.
    """

    id: str
    ref: MediaRef
    origin: Origin
    tool_name: str | None
    data: bytes = field(repr=False)


class Guardrail(Protocol):
    """An object with `scan(text)`, `scan_image(image)` or both, each returning `Finding` objects.

    The methods may be sync or async. Stored scan results are keyed by the optional attributes
    `guardrail_id` (by default the class name) and `guardrail_version` (by default "1").

    Two more optional attributes, both False by default, extend what `scan` receives.
    `scans_prompt` adds the agent's system prompt. `scans_tool_descriptions` adds the tool
    descriptions, parameter descriptions and instructions of MCP servers and A2A agents.
    """

    @property
    def action(self) -> str:
        """What happens on a finding: "redact", "block" or "warn"."""


class GuardrailBlocked(BaseException):
    """Ends the run as `blocked`. It is not an `Exception`, which a custom loop might catch."""

    def __init__(self, scan_result: ScanResult) -> None:
        guardrail_id = get_guardrail_id(scan_result.guardrail)
        entities = ", ".join(scan_result.entities)
        super().__init__(f"Blocked by the guardrail {guardrail_id}: {entities}.")
        self.scan_result = scan_result


def compute_version(*configuration: object) -> str:
    """Hash a guardrail's configuration into its `guardrail_version`, which is stored."""
    return hashlib.sha256(ascii(configuration).encode()).hexdigest()[:8]


def get_guardrail_key(guardrail: Guardrail) -> str:
    """Return the stored `id@version` of `guardrail`."""
    guardrail_id = getattr(guardrail, "guardrail_id", type(guardrail).__name__)
    return f"{guardrail_id}@{getattr(guardrail, 'guardrail_version', '1')}"


def get_guardrail_id(key: str) -> str:
    return key.rpartition("@")[0]


def make_scan_result(
    guardrail: Any, findings: Sequence[Finding], content_id: str, rendition_sha256: str = ""
) -> ScanResult:
    entities = tuple(sorted({finding.entity_type for finding in findings}))
    action: Any = guardrail.action if findings else "pass"
    return ScanResult(content_id, get_guardrail_key(guardrail), action, entities, rendition_sha256)


def validate_guardrails(guardrails: Sequence[Guardrail]) -> None:
    for guardrail in guardrails:
        can_scan = hasattr(guardrail, "scan") or hasattr(guardrail, "scan_image")
        if not can_scan or getattr(guardrail, "action", None) not in ("redact", "block", "warn"):
            raise TypeError(
                f"{type(guardrail).__name__} is not a guardrail: it needs a scan or scan_image "
                "method, and an action of 'redact', 'block' or 'warn'."
            )
    keys = [get_guardrail_key(g) for g in guardrails if hasattr(g, "scan_image")]
    if duplicate := next((key for key in keys if keys.count(key) > 1), None):
        raise ValueError(
            f"Two image guardrails have the key {duplicate!r}, and would share scan results. "
            "Give each a different guardrail_id."
        )
