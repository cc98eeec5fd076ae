import asyncio
import os
import subprocess
import sys
import uuid

import pytest
from temporalio.client import Client, WorkflowFailureError

from foveate import Agent, MockLLM, ProviderError, RunNotFoundError, StoreError
from foveate.temporal import enqueue, make_worker
from tests.store import worker_trial
from tests.store.common import BlockingTool, capture
from tests.support import ROOT
from tests.support.fixtures import make_call
from tests.support.services import Backend, find_free_ports, get_shared_server, temporal

pytestmark = pytest.mark.slow


@pytest.fixture
def address():
    return get_shared_server(temporal).address


@pytest.fixture
async def client(address):
    return await Client.connect(address)


@pytest.fixture
def make_agent(tmp_path):
    settings = {"name": uuid.uuid4().hex, "database_url": f"sqlite:///{tmp_path}/runs.db"}
    return lambda script, **options: Agent(MockLLM(script), **settings, **options)


async def test_workflow_returns_status_and_stores_no_run_content(client, make_agent):
    agent = make_agent(
        ["secret answer", make_call("capture"), ProviderError("secret")], tools=[capture]
    )
    async with make_worker(client, agent):
        for tenant_id, status in (
            (None, "success"),
            ("a/b", "waiting_client_tool"),
            ("c", "error"),
        ):
            await agent.create_run("secret question", run_id="r", tenant_id=tenant_id)
            for _ in range(2):
                handle = await enqueue(client, agent, "r", tenant_id=tenant_id)
            assert await handle.result() == status
            events = (await handle.fetch_history()).events
            assert not any(b"secret" in event.SerializeToString() for event in events)
    assert agent.provider.calls_made == 3


async def test_activity_retries_after_store_error_and_busy_run(client, make_agent):
    blocker, error_names = BlockingTool(), asyncio.Queue()
    owner, agent = (
        make_agent([make_call("wait")], tools=[blocker.tool]),
        make_agent(["ok"], tools=[blocker.tool]),
    )
    task = asyncio.create_task(owner.run("Go.", run_id="r"))
    await blocker.entered.wait()
    acquire_lease = agent.store.journal.acquire_lease

    async def fail_once(*arguments, **options):
        agent.store.journal.acquire_lease = record_errors
        raise StoreError("The database failed.")

    async def record_errors(*arguments, **options):
        try:
            return await acquire_lease(*arguments, **options)
        except Exception as error:
            error.retry_after = 0.1
            error_names.put_nowait(type(error).__name__)
            raise

    agent.store.journal.acquire_lease = fail_once
    async with make_worker(client, agent):
        handle = await enqueue(client, agent, "r")
        assert await error_names.get() == "RunBusyError"
        await owner.aclose()
        assert await handle.result() == "success"
    await asyncio.gather(task, return_exceptions=True)


async def test_worker_waits_out_provider_outage(client, make_agent):
    outage = ProviderError("Down.", status_code=503, retry_after=0.01)
    agent = make_agent([*[outage] * 7, "ok"])
    async with make_worker(client, agent):
        handle = await enqueue(client, agent, await agent.create_run("Go.", run_id="r"))
        assert await handle.result() == "success"
    assert (await agent.get_result("r")).answer == "ok"


async def test_missing_run_is_not_retried(client, make_agent):
    agent = make_agent([])
    with pytest.raises(RunNotFoundError):
        await enqueue(client, agent, "r")
    handle = await enqueue(client, agent, await agent.create_run("Go.", run_id="r"))
    await agent.store.delete_run("r")
    async with make_worker(client, agent):
        with pytest.raises(WorkflowFailureError) as raised:
            await handle.result()
    assert raised.value.cause.cause.type == "RunNotFoundError"


async def test_cancel_from_another_agent_ends_workflow(client, make_agent):
    blocker = BlockingTool()
    agent = make_agent([make_call("wait")], tools=[blocker.tool])
    async with make_worker(client, agent):
        handle = await enqueue(client, agent, await agent.create_run("Go.", run_id="r"))
        await blocker.entered.wait()
        await make_agent([]).cancel("r")
        assert await handle.result() == "cancelled"


async def test_agent_without_database_is_rejected(client):
    with pytest.raises(ValueError, match="database_url"):
        make_worker(client, Agent(MockLLM([])))


@pytest.mark.skipif(os.name != "posix", reason="needs SIGTERM")
async def test_terminated_worker_releases_its_run_to_another(client, address, tmp_path):
    backend, audit_log = await Backend.create("sqlite", tmp_path), tmp_path / "audit.log"
    audit_log.touch()
    agent = worker_trial.build_agent(backend, audit_log)
    await agent.create_run("Go.", run_id="stuck")
    handle = await enqueue(client, agent, "stuck", task_queue="own")
    with worker_trial.start_worker(
        backend, audit_log, address, "--grace-seconds=0", "--task-queue=own"
    ) as first_worker:
        worker_trial.wait_for_stuck_worker(audit_log)
        first_worker.terminate()
        assert first_worker.wait() == 0
    assert (await agent.store.get_run("stuck")).abandoned
    async with make_worker(client, agent, task_queue="own"):
        assert await handle.result() == "success"


async def test_three_workers_finish_every_run_while_one_is_killed(address, tmp_path):
    await worker_trial.run_trial(
        await Backend.create("postgres", tmp_path), tmp_path / "audit.log", address, 12
    )


async def test_unreachable_server_prints_error_without_traceback(tmp_path):
    command = [sys.executable, "-m", "foveate", "worker", "tests.store.worker_trial:agent"]
    environment = (await Backend.create("sqlite", tmp_path)).environment | {"AUDIT_LOG": "unused"}
    command.append(f"--address=127.0.0.1:{find_free_ports(1)[0]}")
    process = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 1
    assert process.stderr.startswith("error: ") and "Temporal" in process.stderr.splitlines()[0]
