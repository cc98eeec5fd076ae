import itertools
import subprocess
import sys

import pytest

from foveate import tool
from tests.store import scenario
from tests.store.common import (
    NO_GRACE_PERIOD,
    capture,
    execute_sql,
    on_backends,
    on_databases,
    on_durable_backends,
    read_referenced_blobs,
)
from tests.store.subprocess_targets import (
    CRASH_EXIT_CODE,
    crash_in_tool,
    erase_everything,
    run_until_crash_point,
    submit_concurrently,
)
from tests.support import ROOT
from tests.support.fixtures import get_tool_results, make_call, make_png


def start_process(target, *args):
    (process := scenario.process_context.Process(target=target, args=args, daemon=True)).start()
    return process


def run_in_subprocess(target, *args):
    """Return whether the subprocess crashed."""
    (process := start_process(target, *args)).join()
    assert process.exitcode in (0, CRASH_EXIT_CODE)
    return bool(process.exitcode)


def expire_leases_and_uploads(backend):
    execute_sql(backend, "UPDATE foveate_runs SET expires_at = 0")
    execute_sql(backend, "UPDATE foveate_trash SET due_at = 1 WHERE due_at <> 0")


def get_crash_points(*operations):
    return {(f"{side}:{name}",) for name in operations for side in ("before", "after")}


@pytest.mark.slow
@on_backends("sqlite", "postgres+s3")
async def test_run_resumes_after_crash_before_or_after_any_write(backend, tmp_path):
    agent = scenario.build_agent(backend, audit_log := tmp_path / "audit.log")
    await agent.store.check_health()  # Writes the marker, so that every run has the same writes.
    for crash_point in itertools.count(1):
        tenant_id = f"t{crash_point}"
        args = scenario.complete_run, backend, audit_log, tenant_id, crash_point
        if not run_in_subprocess(run_until_crash_point, *args):
            break
        await scenario.assert_invariants(agent.store, audit_log, tenant_id)
        expire_leases_and_uploads(backend)
        await agent.blobs.collect_garbage(older_than=NO_GRACE_PERIOD)
        assert await scenario.complete_run(agent, "r", tenant_id)
        await scenario.assert_invariants(agent.store, audit_log, tenant_id)
        assert await agent.store.count_runs(tenant_id=tenant_id, status="success") == 2
    uploads = ("register_uploads", "put") if backend.blob_url else ()
    expected = get_crash_points("append_entries", "claim_run", *uploads)
    assert set(scenario.read_records(audit_log, "crashed")) == expected
    rows = execute_sql(backend, "SELECT generation FROM foveate_blobs WHERE generation IS NOT NULL")
    assert {(name[-24:],) for name in backend.read_objects()} == set(rows)
    await agent.aclose()


@pytest.mark.slow
@on_backends("sqlite+directory")
async def test_erasure_can_be_repeated_after_crash_at_any_write(backend, tmp_path):
    agent = scenario.build_agent(backend, audit_log := tmp_path / "audit.log")
    for crash_point in itertools.count(1):
        await scenario.complete_run(agent, "r", "t")
        args = erase_everything, backend, audit_log, "t", crash_point
        if not run_in_subprocess(run_until_crash_point, *args):
            break
        await erase_everything(agent, "r", "t")
        assert backend.read_objects() == {}
        for table in (
            "runs",
            "entries",
            "roots",
            "refs",
            "blobs",
            "memos",
            "trash",
            "lineage",
            "deleted_runs",
            "collected",
        ):
            assert execute_sql(backend, f"SELECT * FROM foveate_{table}") == []
    assert set(scenario.read_records(audit_log, "crashed")) >= get_crash_points(
        "purge_original",
        "delete",
        "delete_run_tree",
        "_delete_unused_originals",
        "delete_run_batch",
        "invalidate_uploads",
    )


@on_databases
@pytest.mark.parametrize("idempotent", [False, True])
async def test_tool_interrupted_by_crash_reruns_only_if_idempotent(make_agent, backend, idempotent):
    @tool(idempotent=idempotent)
    def send():
        return "Sent again."

    assert run_in_subprocess(crash_in_tool, backend, idempotent)
    agent = make_agent(tools=[send])
    assert await agent.store.list_runs(abandoned=True) == []
    expire_leases_and_uploads(backend)
    [run] = await agent.store.list_runs(abandoned=True)
    assert (await agent.resume(run.run_id)).answer == "ok"
    [(success, text)] = get_tool_results(agent.provider.requests[0])
    assert success == idempotent
    assert ("Sent again." if idempotent else "outcome is unknown") in text


@pytest.mark.slow
@on_durable_backends
async def test_exactly_one_of_20_concurrent_submits_is_accepted(make_agent, backend, tmp_path):
    agent, audit_log = make_agent([make_call("capture")], tools=[capture]), tmp_path / "audit.log"
    [pending] = (await agent.run("Go.", run_id="r")).pending
    barrier = scenario.process_context.Barrier(20)
    processes = [
        start_process(submit_concurrently, backend, audit_log, pending.id, range(i, 20, 5), barrier)
        for i in range(5)
    ]
    for process in processes:
        process.join()
    [(seed,)] = scenario.read_records(audit_log, "accepted")
    assert scenario.read_records(audit_log, "rejected") == [("0",)] * 19
    assert (await agent.resume("r")).answer == seed
    assert list((await read_referenced_blobs(agent.store, "r")).values()) == [make_png(int(seed))]
    assert len(execute_sql(backend, "SELECT 1 FROM foveate_blobs")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_store_is_consistent_after_random_kills(kind):
    command = [sys.executable, ROOT / "scripts/kill_stress.py", kind, "--kills", "10"]
    assert "Survived 10 kills" in subprocess.check_output(command, text=True)
