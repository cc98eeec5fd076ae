"""Divides a run's journal into steps, and summarises each for the step list."""

from collections import Counter
from collections.abc import Set
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, Self

from foveate.core import entries as e
from foveate.core.failures import Failure, FailureFinder, format_scan_result
from foveate.core.messages import Message, RunStatus, make_child_run_id
from foveate.core.state import ConversationState
from foveate.observe.cost import calculate_cost, sum_usage
from foveate.store import RunStore
from foveate.store.journal import make_run_not_found_error

JsonObject = dict[str, Any]
Outcome = Literal["answered", "failed", "not_sent", "waiting", "running", "unknown"]

# The overview of an active run is rebuilt after every step, and a price lookup is slow.
_calculate_cost_cached = lru_cache(maxsize=4096)(calculate_cost)


@dataclass(slots=True)
class Step:
    """The entries up to and including a reply, or those after the last reply.

    Attributes:
        start: The index of its first entry in the journal.
        failures: Includes the reply's failed tool calls, whose results are in the next step.
    """

    start: int
    entries: list[e.Entry] = field(default_factory=list)
    reply: e.ModelReplied | None = None
    failures: list[Failure] = field(default_factory=list)

    def list_attempts(self) -> list[tuple[int, e.ModelReplied | e.RequestFailed]]:
        """Return each request that was sent, with its index in the journal."""
        return [
            (index, entry)
            for index, entry in enumerate(self.entries, self.start)
            if isinstance(entry, e.ModelReplied | e.RequestFailed)
        ]

    def list_new_messages(self) -> list[Message]:
        entries = (x for x in self.entries if not isinstance(x, e.ModelReplied | e.ResultSubmitted))
        return [message for entry in entries for message in e.get_messages(entry)]

    def list_resolutions(self) -> list[e.AttachmentResolved]:
        return [entry for entry in self.entries if isinstance(entry, e.AttachmentResolved)]

    def list_notes(self) -> list[str]:
        """Describe the other events, except the notices that an attachment already displays."""
        displayed_codes = {entry.reason for entry in self.list_resolutions()}
        for resolution in self.list_resolutions():
            if resolution.rendition_set:
                displayed_codes |= {change.code for change in resolution.rendition_set.changes}
        notes = []
        for entry in self.entries:
            match entry:
                case e.NoticeAdded(notice=notice) if notice.code not in displayed_codes:
                    notes.append(str(notice))
                case e.ProfileOverridden(profile_field=name, value=value):
                    notes.append(f"After a provider error, the model's {name} was set to {value}.")
                case e.ScanResult() if entry.action in ("warn", "redact"):
                    notes.append(format_scan_result(entry))
                case e.ToolDecided(call_id=call_id) if entry.decision != "allow":
                    notes.append(f"Tool call {call_id}: {entry.decision}. {entry.reason or ''}")
                case e.UsageRecorded() if not entry.purpose.startswith("run "):
                    notes.append(f"An additional model request was charged: {entry.purpose}.")
        return list(dict.fromkeys(notes))


class Timeline:
    """One run's steps. The last has no reply if messages or failed requests follow every reply."""

    def __init__(self, run_id: str, entries: list[e.Entry]) -> None:
        self.run_id, self.entries = run_id, entries
        self.run = ConversationState(entries).run
        self.steps, finder = [Step(0)], FailureFinder()
        for index, entry in enumerate(entries):
            self.steps[-1].entries.append(entry)
            is_result = isinstance(entry, e.ToolFinished) and len(self.steps) > 1
            self.steps[-2 if is_result else -1].failures += finder.find_failures(entry)
            if isinstance(entry, e.ModelReplied):
                self.steps[-1].reply = entry
                self.steps.append(Step(index + 1))
        if not (self.steps[-1].list_attempts() or self.steps[-1].list_new_messages()):
            trailing = self.steps.pop()
            self.steps[-1].entries += trailing.entries
            self.steps[-1].failures += trailing.failures

    @classmethod
    async def load(cls, store: RunStore, run_id: str, tenant_id: str | None) -> Self:
        """Read the entries themselves, because events omit the details of requests."""
        if entries := (await store.journal.load_entries(tenant_id, [run_id])).get(run_id):
            return cls(run_id, entries)
        raise make_run_not_found_error(run_id)

    def get_outcome(self, step: Step) -> Outcome:
        if step.reply:
            return "answered"
        if self.run.ended is None:
            return "waiting" if self.run.pending else "running"
        if step.list_attempts():
            return "failed"
        return "unknown" if self._may_have_sent(step) else "not_sent"

    def build_overview(self, child_ids: Set[str]) -> JsonObject:
        """Return a summary of each step, with the run's totals and outcome."""
        run = self.run
        costs = [_calculate_cost_cached(usage_record) for usage_record in run.usage_records]
        purposes = (entry.purpose for entry in self.entries if isinstance(entry, e.UsageRecorded))
        return {
            "steps": [self._summarize_step(step, child_ids) for step in self.steps],
            "step_count": run.step_count,
            "failure_count": sum(len(step.failures) for step in self.steps),
            "tokens": sum_usage(run.usage_records).total_tokens,
            "cost": None if None in costs else sum(cost or 0 for cost in costs),
            "extra_requests": Counter("sub-agent" if p.startswith("run ") else p for p in purposes),
            "retry_of": run.started.retry_of,
            "pending": [pending_call.call for pending_call in run.pending],
            "ended": run.ended,
        }

    def _may_have_sent(self, step: Step) -> bool:
        """A process that was killed, or that wrote format version 1, left no `RequestFailed`."""
        if self.run.status is RunStatus.BLOCKED:
            return any(getattr(entry, "purpose", "") == "blocked" for entry in step.entries)
        if self.run.status not in (RunStatus.ERROR, RunStatus.CANCELLED):
            return False
        types = {type(entry) for entry in step.entries}
        if e.RunPaused in types and self.run.status is RunStatus.CANCELLED:
            return False
        is_version_2 = any(
            getattr(entry, "details", None) or getattr(entry, "error_record", None)
            for entry in self.entries
        )
        return e.RunResumed in types or not is_version_2

    def _summarize_step(self, step: Step, child_ids: Set[str]) -> JsonObject:
        """Return the data for a step's list row, chart bars and filmstrip thumbnail."""
        resolutions = step.list_resolutions() if step.list_attempts() else []
        thumbnails = [
            {"original_sha256": entry.ref.sha256, "sha256": rendition.sha256}
            for entry in resolutions
            for rendition in (entry.rendition_set.renditions[:1] if entry.rendition_set else ())
            if rendition.kind == "image"
        ]
        summary: JsonObject = {
            "outcome": self.get_outcome(step),
            "failures": sorted({failure.kind for failure in step.failures}),
            "thumbnail": thumbnails[-1] if thumbnails else None,
            "placeholder_reasons": sorted({entry.reason for entry in resolutions if entry.reason}),
            "children": [],
        }
        if step.reply is None:
            return summary
        calls, usage = step.reply.message.calls, sum_usage([step.reply.usage_record])
        ids = {make_child_run_id(self.run_id, call.id): call.name for call in calls}
        return summary | {
            "title": ", ".join(call.name for call in calls) or step.reply.message.text[:100],
            "has_calls": bool(calls),
            "is_waiting": bool(self.run.pending) and self.run.last_reply is step.reply,
            "children": [{"run": id, "name": name} for id, name in ids.items() if id in child_ids],
            "input_tokens": usage.total_input_tokens,
            "cached_tokens": usage.cache_read_input_tokens,
            "output_tokens": usage.output_tokens,
            "cost": _calculate_cost_cached(step.reply.usage_record),
        }
