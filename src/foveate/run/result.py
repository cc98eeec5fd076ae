"""The result that a caller receives from a run."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import msgspec
import pydantic_core

from foveate.core.attachments import MediaRef
from foveate.core.messages import (
    ANSWERED_STATUSES,
    DECLINED_STOP_REASONS,
    Message,
    RunStatus,
    SourceCitation,
    StopReason,
    ToolCall,
)
from foveate.core.notices import Notice
from foveate.core.state import RunState
from foveate.core.usage import Usage, UsageRecord
from foveate.observe.cost import calculate_total_cost, sum_usage
from foveate.run.structured_output import StructuredOutput


@dataclass(frozen=True, kw_only=True)
class RunResult:
    """The state of a run that has paused or ended.

    Attributes:
        run_id: The run's id.
        runs: The replayed runs followed by this one. Pass it as `runs=` in the next turn.
        status: The run's status.
        answer: The final text. In an incomplete or cancelled run, it is the partial text.
        output: The answer parsed as the agent's `output_type`, if the run succeeded.
        parts: The files that the model or its vendor's tools produced.
        citations: The sources that the vendor reports for spans of `answer`.
        messages: This run's messages, starting with its input. They are valid in `history=`.
        pending: The calls that a paused run is waiting for.
        notices: Everything that was converted, omitted or replaced.
        stop_reason: Why the model ended its last reply.
        usage: The total tokens of every request, including summaries and sub-agents.
        error: Why the run ended, if it did not succeed.
        usage_records: The usage of each request.
    """

    run_id: str
    runs: list[str] = field(repr=False)
    status: RunStatus
    answer: str
    output: Any
    parts: list[MediaRef]
    messages: list[Message] = field(repr=False)
    pending: list[ToolCall]
    notices: list[Notice]
    stop_reason: StopReason | None
    usage: Usage
    error: str | None
    usage_records: list[UsageRecord] = field(repr=False)
    citations: list[SourceCitation] = field(default_factory=list)

    @property
    def declined(self) -> bool:
        """Whether the model, or its vendor's content filter, declined to answer."""
        return self.stop_reason in DECLINED_STOP_REASONS

    @cached_property
    def cost_usd(self) -> float | None:
        """The total cost, or None if any request has no known price."""
        return calculate_total_cost(self.usage_records)

    def to_dict(self) -> dict[str, Any]:
        """Serialise the result.

        Returns:
            JSON-compatible data, without the messages. Every key is always present.
        """
        names = "run_id status answer parts notices stop_reason error cost_usd"
        return {name: msgspec.to_builtins(getattr(self, name)) for name in names.split()} | {
            "output": pydantic_core.to_jsonable_python(self.output),
            "pending": [{"id": c.id, "name": c.name, "params": c.params} for c in self.pending],
            "citations": [
                {name: getattr(c, name) for name in ("start", "end", "url", "title", "cited_text")}
                for c in self.citations
            ],
            "usage": msgspec.structs.asdict(self.usage),
        }

    @classmethod
    def from_state(
        cls, run_id: str, state: RunState, output: StructuredOutput | None = None
    ) -> Self:
        """Derive the result from a run's folded journal, parsing the answer with `output`.

        Args:
            run_id: The id of the run.
            state: The folded journal.
            output: Parses the answer, if the agent has an `output_type`.
        """
        reply, ended = state.last_reply, state.ended
        is_answered = state.status is RunStatus.SUCCESS and reply is not None
        answer = ended.partial if ended else ""
        citations = []
        if reply and state.status in ANSWERED_STATUSES:
            citations = [part for part in reply.message.parts if isinstance(part, SourceCitation)]
            answer = reply.message.text
        checks = reply.citation_checks if reply else ()
        return cls(
            run_id=run_id,
            runs=[*state.started.runs, run_id],
            status=state.status,
            answer=answer,
            output=output.parse(answer, checks) if output and is_answered else None,
            citations=citations,
            parts=[ref for m in state.messages if m.role == "assistant" for ref in m.media],
            messages=list(state.messages),
            pending=[pending.call for pending in state.pending],
            notices=list(state.notices),
            stop_reason=reply.stop_reason if reply else None,
            usage=sum_usage(state.usage_records),
            error=ended.error if ended else None,
            usage_records=list(state.usage_records),
        )
