"""The functions that the crash and race tests run in subprocesses."""

import asyncio
import hashlib
import os
from contextlib import suppress

from foveate import (
    Agent,
    BlobNotFoundError,
    MockLLM,
    ObjectBlobStore,
    RunBusyError,
    RunStateError,
    ToolResult,
    tool,
)
from foveate.store.database import Database
from tests.store import scenario
from tests.store.common import NO_GRACE_PERIOD, capture
from tests.support.fixtures import make_call, make_image

CRASH_EXIT_CODE = 9


async def erase_everything(agent, run_id, tenant_id):
    """Perform every kind of erasure. The sequence can be restarted after a crash."""
    sha256 = hashlib.sha256(scenario.make_photo(run_id).data).hexdigest()
    with suppress(BlobNotFoundError):  # The tenant was already erased.
        await agent.blobs.purge(sha256, tenant_id=tenant_id)
    if await agent.store.count_runs(tenant_id=tenant_id):
        await agent.store.delete_run(run_id, tenant_id=tenant_id)
    await agent.blobs.collect_garbage(older_than=NO_GRACE_PERIOD, limit=1)
    await agent.store.erase_tenant(tenant_id)


def run_until_crash_point(operation, backend, audit_log, tenant_id, crash_point):
    """Run `operation`, and exit at the crash point with this 1-based number.

    There is a crash point just before and just after each commit, object put and object delete.
    A commit's crash points are named after the store function that is its transaction body.
    """
    countdown = iter(range(crash_point - 1, -1, -1))

    def crash_if_due(name):
        if next(countdown, 0) == 0:
            scenario.append_record(audit_log, "crashed", name)
            os._exit(CRASH_EXIT_CODE)

    def start_write(self, transaction, start_write=Database.start_write):
        name = getattr(transaction, "func", transaction).__name__
        if name == "_renew_leases":  # Renewals run on a timer, so their count is not deterministic.
            return start_write(self, transaction)

        def run_before_commit(db):
            result = transaction(db)
            crash_if_due(f"before:{name}")
            return result

        (future := start_write(self, run_before_commit)).exception()
        crash_if_due(f"after:{name}")
        return future

    def add_crash_points(method):
        async def call_method(*args, **kwargs):
            crash_if_due(f"before:{method.__name__}")
            await method(*args, **kwargs)
            crash_if_due(f"after:{method.__name__}")

        return call_method

    Database.start_write = start_write
    ObjectBlobStore.put = add_crash_points(ObjectBlobStore.put)
    ObjectBlobStore.delete = add_crash_points(ObjectBlobStore.delete)
    asyncio.run(operation(scenario.build_agent(backend, audit_log), "r", tenant_id))


def crash_in_tool(backend, idempotent):
    @tool(idempotent=idempotent)
    def send():
        os._exit(CRASH_EXIT_CODE)

    agent = Agent(MockLLM([make_call("send")]), tools=[send], **backend.settings)
    agent.run_sync("Go.", run_id="r")


def submit_concurrently(backend, audit_log, call_id, seeds, barrier):
    async def submit_result(seed):
        agent = Agent(llm := MockLLM([str(seed)]), tools=[capture], **backend.settings)
        await agent.store.open()
        result = ToolResult("capture", call_id, "Here.", [make_image(seed)])
        await asyncio.to_thread(barrier.wait)
        try:
            await agent.submit_tool_results("r", [result])
            scenario.append_record(audit_log, "accepted", seed)
        except (RunBusyError, RunStateError):
            scenario.append_record(audit_log, "rejected", llm.calls_made)

    async def submit_all():
        await asyncio.gather(*map(submit_result, seeds))

    asyncio.run(submit_all())
