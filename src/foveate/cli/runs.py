"""`foveate runs` and `foveate show`, which read the store."""

import asyncio
import re
import textwrap
from collections.abc import Iterator
from datetime import datetime
from typing import Annotated

import typer

from foveate.cli import options, output
from foveate.core import entries
from foveate.core.errors import RunNotFoundError
from foveate.core.events import RunEvent
from foveate.core.messages import Message, RunStatus
from foveate.core.state import ConversationState
from foveate.observe.cost import calculate_total_cost, sum_usage
from foveate.store import RunInfo, RunStore

# Only generated ids match by prefix: an application's "order-1" must never match "order-12".
_GENERATED_ID = re.compile(r"[0-9a-f]{32}")
_SHORT_ID_LENGTH = 8
_MAX_SEARCHED_RUNS = 10_000

_Line = tuple[str, str, str]
"""The label, Rich style and text of one output line."""


def list_runs(
    status: Annotated[
        RunStatus | None,
        typer.Option(
            metavar="NAME",
            help="Filter by status, such as success, error, running or waiting_approval.",
        ),
    ] = None,
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="Filter by agent name.")] = None,
    abandoned: Annotated[
        bool, typer.Option("--abandoned", help="List only unfinished runs with no active lease.")
    ] = False,
    limit: Annotated[
        int, typer.Option("--limit", "-n", min=1, help="The maximum number of runs.")
    ] = 20,
    as_json: options.JsonOption = False,
    database: options.DatabaseOption = None,
    tenant: options.TenantOption = None,
) -> None:
    """List stored runs, newest first."""

    async def print_runs() -> None:
        async with options.open_store(database) as store:
            runs = await store.list_runs(
                tenant_id=tenant, status=status, agent=agent, abandoned=abandoned, limit=limit
            )
            if as_json:
                output.print_json(runs)
            elif runs:
                rows = [_format_row(run, await read_start_entry(store, run)) for run in runs]
                output.print_table(("RUN", "STARTED", "STATUS", "AGENT", "MODEL", "INPUT"), rows)
            else:
                output.print_diagnostic("No runs were found.")

    asyncio.run(print_runs())


def show_run(
    run: Annotated[
        str | None,
        typer.Argument(help="A run id, as `foveate runs` lists it. Defaults to the latest run."),
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Print new events until the run pauses or ends.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print each event as JSON.")] = False,
    database: options.DatabaseOption = None,
    tenant: options.TenantOption = None,
) -> None:
    """Show the steps of a run, and what the model received for each attachment."""

    async def print_run() -> None:
        async with options.open_store(database) as store:
            run_info = await find_run(store, run, tenant)
            run_id, state, last_seq = run_info.run_id, ConversationState(), 0
            if not as_json:
                title = f"Run {run_id}, {_format_start_time(run_info)}"
                output.print_text(output.format_single_line(title), "bold")
            for event in await store.read_events(run_id, tenant_id=tenant):
                _apply_and_print_event(event, state, as_json)
                last_seq = event.seq or last_seq
            if follow and state.run.status is RunStatus.RUNNING:
                async for event in store.follow_events(run_id, after=last_seq, tenant_id=tenant):
                    _apply_and_print_event(event, state, as_json)
        if not as_json:
            records = state.run.usage_records
            usage = output.format_usage(sum_usage(records), calculate_total_cost(records))
            steps = output.format_count(state.run.step_count, "step")
            output.print_text(f"{state.run.status}, {steps}, {usage}", "bold")

    asyncio.run(print_run())


async def find_run(
    store: RunStore, run_id: str | None, tenant: str | None, agent: str | None = None
) -> RunInfo:
    """Find the run that a command-line argument identifies.

    Args:
        store: The store to search.
        run_id: A full id, a prefix of a generated id, or None for the latest run.
        tenant: The tenant that owns the run.
        agent: Restricts the search for the latest run to this agent.

    Raises:
        RunNotFoundError: No run matches.
        ValueError: `run_id` is a prefix of several ids.
    """
    if run_id is None:
        if latest := await store.list_runs(tenant_id=tenant, agent=agent, limit=1):
            return latest[0]
        raise RunNotFoundError("There is no earlier run in this store.")
    try:
        return await store.get_run(run_id, tenant_id=tenant)
    except RunNotFoundError:
        matches = [
            run
            for run in await store.list_runs(tenant_id=tenant, limit=_MAX_SEARCHED_RUNS)
            if run.run_id.startswith(run_id) and _GENERATED_ID.fullmatch(run.run_id)
        ]
        if len(run_id) < _SHORT_ID_LENGTH or not matches:
            raise
    if len(matches) > 1:
        raise ValueError(
            f"{len(matches)} run ids start with {run_id}. Use a full id from `foveate runs --json`."
        )
    return matches[0]


async def read_start_entry(store: RunStore, run: RunInfo) -> entries.RunStarted:
    """Return the first journal entry of `run`, which contains its input and metadata."""
    (event,) = await store.read_events(run.run_id, limit=1, tenant_id=run.tenant_id)
    assert isinstance(event.entry, entries.RunStarted)
    return event.entry


def _format_start_time(run: RunInfo) -> str:
    return f"{datetime.fromtimestamp(run.started_at):%Y-%m-%d %H:%M}"


def _format_row(run: RunInfo, start_entry: entries.RunStarted) -> tuple[str, ...]:
    attachment_names = " ".join(f"[{ref.name or ref.id}]" for ref in start_entry.input.media)
    return (
        run.run_id[:_SHORT_ID_LENGTH] if _GENERATED_ID.fullmatch(run.run_id) else run.run_id,
        _format_start_time(run),
        "abandoned" if run.abandoned else run.status,
        run.agent,
        run.model.partition(":")[2].partition("@")[0],
        f"{start_entry.input.text[:80]} {attachment_names}"[:120],
    )


def _apply_and_print_event(event: RunEvent, state: ConversationState, as_json: bool) -> None:
    if as_json:
        output.print_json(event)
    if event.entry and not isinstance(event.entry, entries.RequestSummary):
        state.apply(event.entry)
        for label, style, text in () if as_json else _format_entry(event.entry):
            # Continuation lines are indented, so that untrusted text cannot forge a label.
            body = textwrap.indent(output.format_for_stdout(text).strip(), " " * 10).lstrip()
            output.print_text(f"  {label:<8}{body}", style)


def _format_entry(entry: entries.Entry) -> Iterator[_Line]:
    match entry:
        case entries.RunStarted():
            yield "agent", "dim", f"{entry.agent} on {entry.model}"
            if entry.runs:
                yield "after", "dim", ", ".join(entry.runs)
            yield from _format_message("user", "cyan", entry.input)
        case entries.AttachmentResolved(ref=ref):
            for rendition in entry.rendition_set.renditions if entry.rendition_set else ():
                if rendition.sha256 == ref.sha256:
                    yield "shown", "dim", f"{ref.id} unchanged"
                else:
                    yield "shown", "dim", f"{ref.id} as {output.format_media(rendition)}"
            if entry.placeholder:
                yield "shown", "yellow", entry.placeholder
        case entries.ModelReplied(message=message):
            yield from _format_message("model", "", message)
            for call in message.calls:
                yield "call", "magenta", output.format_tool_call(call)
        case entries.ToolFinished(message=message):
            label, style = ("result", "green") if message.success else ("failed", "red")
            yield from _format_message(label, style, message)
        case entries.MessageAdded():
            yield from _format_message("user", "cyan", entry.message)
        case entries.NoticeAdded():
            yield "notice", "yellow", str(entry.notice)
        case entries.ProfileOverridden():
            yield "learned", "yellow", f"{entry.profile_field} is {entry.value}"
        case entries.RunPaused():
            yield "paused", "yellow", ", ".join(pending.call.name for pending in entry.pending)
        case entries.RunEnded() if entry.partial or entry.error:
            yield ("error", "red", entry.error) if entry.error else ("partial", "", entry.partial)


def _format_message(label: str, style: str, message: Message) -> Iterator[_Line]:
    for ref in message.media:
        description = f"{ref.id} {ref.name or ''} ({output.format_media(ref)})"
        yield label, style, output.format_single_line(description)
    if message.text.strip():
        yield label, style, message.text
