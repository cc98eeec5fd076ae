"""A run that can be interrupted at any point, and the invariants that must hold afterwards.

An agent receives a photo, calls `pay` and `peek`, and then calls a sub-agent, which calls `pay` and
pauses for a client's screenshot. An audit log outside the store records each payment and commit.
"""

import asyncio
import hashlib
import multiprocessing
import zlib
from collections import Counter

from foveate import (
    Agent,
    MockLLM,
    RunBusyError,
    RunStateError,
    ToolCallContext,
    ToolResult,
    tool,
)
from foveate.core.entries import decode_entry, encode_entry
from tests.store.common import capture, make_rotated_photo, read_referenced_blobs
from tests.support.fixtures import get_media, get_tool_results, make_call

# A fork server imports the modules once, instead of once in each of hundreds of processes.
if "forkserver" in multiprocessing.get_all_start_methods():
    process_context = multiprocessing.get_context("forkserver")
    process_context.set_forkserver_preload([__name__, "psycopg", "obstore", "PIL.JpegImagePlugin"])
else:
    process_context = multiprocessing.get_context("spawn")


def append_record(audit_log, kind, *fields):
    with open(audit_log, "ab", buffering=0) as file:
        file.write(f"\n{kind} {' '.join(map(str, fields))} .".encode())


def read_records(audit_log, kind):
    """Return the fields of each record of `kind`. A truncated line lacks the final period."""
    records = (line.split() for line in audit_log.read_text().splitlines() if line.endswith(" ."))
    return [tuple(record[1:-1]) for record in records if record[0] == kind]


def hash_event(event):
    entry = decode_entry(encode_entry(event.entry))  # Decoding may turn 1 into 1.0.
    return hashlib.sha256(encode_entry(entry)).hexdigest()


def make_photo(*seed_parts):
    return make_rotated_photo(zlib.crc32(repr(seed_parts).encode()))


def build_agent(backend, audit_log, **options):
    @tool()
    async def pay(context: ToolCallContext):
        append_record(audit_log, "paid", context.tenant_id, context.run_id, context.call_id)
        await asyncio.sleep(0.005)
        return make_photo(context.run_id, "receipt")

    @tool(idempotent=True)
    def peek():
        return "Peeked."

    def make_model(*replies):
        def choose_reply(request):
            calls = [p for turn in request.turns for p in turn.parts if hasattr(p, "params")]
            results = get_tool_results(request)
            assert len(calls) == len(results), "every call must have one result"
            assert all(ok or "outcome is unknown" in text for ok, text in results), results
            assert get_media(request) or not results or not results[-1][0]
            return replies[sum(turn.role == "assistant" for turn in request.turns)]

        return MockLLM(choose_reply)

    def record_commit(event):
        if event.seq:
            fields = event.tenant_id, event.run_id, event.seq, hash_event(event)
            append_record(audit_log, "committed", *fields)

    child_model = make_model(make_call("pay"), make_call("capture"), "Seen.")
    child = Agent(child_model, tools=[pay, capture], name="child")
    model = make_model(
        [make_call("pay"), make_call("peek")], make_call("child", task="Go."), "Done."
    )
    tools = [pay, peek, child.as_tool()]
    return Agent(model, tools=tools, notifiers=[record_commit], **backend.settings | options)


async def complete_run(agent, run_id, tenant_id):
    """Execute the run to its end from any state. Return False if another process owns it."""
    try:
        result = await agent.run(["Go.", make_photo(run_id)], run_id=run_id, tenant_id=tenant_id)
        for pending in result.pending:
            screenshot = ToolResult("capture", pending.id, "Here.", [make_photo(run_id, "screen")])
            result = await agent.submit_tool_results(run_id, [screenshot], tenant_id=tenant_id)
    except (RunBusyError, RunStateError):
        return False
    assert result.answer == "Done.", result
    return True


async def assert_invariants(store, audit_log, tenant_id):
    """Check that no commit or blob is lost, and that no payment is repeated or unjournalled.

    Returns the number of stored entries.
    """
    stored, started_calls = set(), set()
    for run in await store.list_runs(tenant_id=tenant_id, limit=10**6):
        events = await store.read_events(run.run_id, tenant_id=tenant_id)
        assert [event.seq for event in events] == list(range(1, run.entries + 1))
        stored |= {(tenant_id, run.run_id, str(event.seq), hash_event(event)) for event in events}
        started_calls |= {
            (tenant_id, run.run_id, e.entry.call_id) for e in events if e.type == "tool_started"
        }
        await read_referenced_blobs(store, run.run_id, tenant_id)
    commits = {record for record in read_records(audit_log, "committed") if record[0] == tenant_id}
    assert commits <= stored
    payments = [record for record in read_records(audit_log, "paid") if record[0] == tenant_id]
    assert set(payments) <= started_calls
    assert commits or not payments, "the audit log must record commits"
    assert set(Counter(run_id for _, run_id, _ in payments).values()) <= {1}
    return len(stored)
