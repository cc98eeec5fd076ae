"""Finds the failures in a run's journal, which the run list counts and the run page marks."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from foveate.core import entries as e
from foveate.core.messages import RunStatus, ServerToolResult


class Failure(NamedTuple):
    kind: Literal["failed", "error", "blocked"]
    """A failed tool call, an error of the provider or the run, or a guardrail's block."""
    text: str


@dataclass(slots=True)
class FailureFinder:
    """Pass it each entry of one run, in order.

    Attributes:
        has_request_error: Whether a request of the current step failed. A rejection or a run error
            that follows is then the same failure. Format version 1 has no `RequestFailed`.
    """

    has_request_error: bool = False

    def find_failures(self, entry: e.Entry) -> list[Failure]:
        match entry:
            case e.ModelReplied():
                self.has_request_error = False
                results = (p for p in entry.message.parts if isinstance(p, ServerToolResult))
                return [Failure("failed", f"{r.name}: {r.text}") for r in results if not r.success]
            case e.ToolFinished(message=result) if not result.success:
                return [Failure("failed", f"{result.name}: {result.text}")]
            case e.ScanResult(action="block"):
                return [Failure("blocked", format_scan_result(entry))]
            case e.RequestFailed(cause="error"):  # A blocked reply has a `ScanResult`.
                self.has_request_error = True
                return [Failure("error", entry.error)]
            case e.RunResumed():
                self.has_request_error = False
            case (
                e.ContentRejected(reason=error)
                | e.RunEnded(status=RunStatus.ERROR | RunStatus.INCOMPLETE, error=str(error))
            ) if not self.has_request_error:
                return [Failure("error", error)]
        return []


def format_scan_result(result: e.ScanResult) -> str:
    return f"Guardrail {result.guardrail}: {result.action} {', '.join(result.entities)}"
