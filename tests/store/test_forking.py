"""An agent that was used before `os.fork()` works in both processes."""

import asyncio
import multiprocessing

import pytest

from tests.store.common import BlockingTool, execute_sql, on_databases
from tests.support.fixtures import make_call, make_image, make_png

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]


def start_child(target):
    (process := multiprocessing.get_context("fork").Process(target=target)).start()
    return process


async def wait_for_exit(process):
    await asyncio.to_thread(process.join, 60)
    process.kill()
    assert process.exitcode == 0


async def test_child_and_parent_share_an_agent(make_agent, backend):
    async def use_agent(seed):
        result = await agent.run([make_image(seed)], runs=["before"], run_id=f"r{seed}")
        [ref] = result.messages[0].media
        assert await agent.blobs.read(ref) == make_png(seed)
        assert await agent.blobs.purge(ref)
        await agent.aclose()

    agent = make_agent()
    await agent.run([make_image()], run_id="before")
    children = [start_child(lambda seed=seed: asyncio.run(use_agent(seed))) for seed in (1, 2)]
    await use_agent(3)
    for child in children:
        await wait_for_exit(child)
    assert await agent.store.count_runs(status="success") == (4 if backend.url else 2)


@on_databases
async def test_child_neither_renews_nor_disturbs_parent_lease(make_agent, backend):
    def choose_reply(request):
        return make_call("wait") if request.turns[-1].text == "Wait." else "ok"

    def use_agent():
        assert not agent.store.journal._renewer._leases
        assert agent.run_sync("Hi").answer == "ok"
        asyncio.run(agent.store.aclose())

    def list_sessions():
        query = "SELECT pid FROM pg_stat_activity WHERE datname = current_database()"
        is_postgres = backend.kind == "postgres"
        return (
            set(execute_sql(backend, f"{query} AND pid <> pg_backend_pid()"))
            if is_postgres
            else set()
        )

    blocker = BlockingTool()
    agent = make_agent(choose_reply, tools=[blocker.tool])
    task = asyncio.create_task(agent.run("Wait."))
    await blocker.entered.wait()
    sessions = list_sessions()
    await wait_for_exit(start_child(use_agent))
    assert sessions <= list_sessions()
    blocker.released.set()
    assert (await task).answer == "ok"
