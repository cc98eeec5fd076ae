"""Shutdown, recovery, readiness and forking servers."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from foveate import Agent, MockLLM, ToolCall
from foveate.serve import recovery
from tests.media.samples import make_pdf
from tests.serve.helpers import CLIENT_OPTIONS, make_agent, parse_sse, serve_agent, wait_until
from tests.support import ROOT, services

APP_SOURCE = """
import asyncio, os
from foveate import Agent, MockLLM, attach
from foveate.serve import make_app
from tests.media.samples import make_pdf
from tests.serve.helpers import generate_reply

async def charge():
    while not os.path.exists("release"):
        await asyncio.sleep(0.02)
    return "charged"

agent = Agent(MockLLM(generate_reply), tools=[charge], database_url="sqlite:///runs.db")
app = make_app(agent, grace_seconds=100)
# With --preload, this starts threads, connections and a conversion worker before the fork.
agent.run_sync(attach(make_pdf(["Before the fork"])))
"""
SERVER_COMMANDS = {
    "foveate": "foveate serve served:agent --port=0 --grace-seconds=100",
    "uvicorn": "uvicorn served:app --port=0",
    "gunicorn": "gunicorn served:app --preload -k uvicorn_worker.UvicornWorker -b 127.0.0.1:0",
}


@pytest.fixture(autouse=True)
def shorten_recovery_interval(monkeypatch):
    monkeypatch.setattr(recovery, "_POLL_SECONDS", 0.02)


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGTERM")
@pytest.mark.parametrize("server", SERVER_COMMANDS)
def test_sigterm_lets_runs_finish_in_every_mode(tmp_path, server):
    (tmp_path / "served.py").write_text(APP_SOURCE)
    python_path = os.pathsep.join([str(ROOT), str(ROOT / "src")])
    process = subprocess.Popen(
        [sys.executable, "-m", *SERVER_COMMANDS[server].split()],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": python_path, "HOME": str(tmp_path)},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    with process, ThreadPoolExecutor() as pool:
        try:
            url = next(filter(None, (re.search(r"http://\S+", x) for x in process.stderr)))[0]
            with httpx.Client(base_url=url, **CLIENT_OPTIONS) as http:
                assert http.post("/runs", files={"file": make_pdf(["After"])}).status_code == 200
                futures = {
                    mode: pool.submit(
                        http.post,
                        f"/runs?mode={mode}",
                        json={"input": "call charge", "run_id": mode},
                    )
                    for mode in ("wait", "stream", "background")
                }
                wait_until(
                    lambda: all(
                        "tool_started" in http.get(f"/runs/{m}/events").text for m in futures
                    )
                )
                process.terminate()
                wait_until(lambda: not is_listening(url))
                (tmp_path / "release").touch()
                assert futures["wait"].result().json()["answer"] == "got charged"
                *_, (_, event_type, result) = parse_sse(futures["stream"].result().iter_lines())
                assert (event_type, result["answer"]) == ("result", "got charged")
            assert "Traceback" not in process.stderr.read()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    with serve_agent(agent_options={"database_url": f"sqlite:///{tmp_path}/runs.db"}) as http:
        assert http.get("/runs/background/result").json()["answer"] == "got charged"


def is_listening(url):
    try:
        return httpx.get(f"{url}/health", **CLIENT_OPTIONS | {"timeout": 2}).is_success
    except httpx.TransportError:
        return False


async def test_grace_period_suspends_long_run_between_tools():
    started_calls, finished_calls = [], []

    async def charge():
        started_calls.append(None)
        await asyncio.sleep(0.02)
        finished_calls.append(None)

    async def reply_slowly(messages):
        await asyncio.sleep(0.05)

    model = MockLLM(lambda request: ToolCall("charge"))
    async with Agent(model, tools=[charge], before_model=reply_slowly) as agent:
        stream = agent.stream("Go.")
        while (await anext(stream)).type != "tool_started":
            pass
        await stream.suspend(grace_seconds=1.5)
        event_types = [event.type for event in await agent.store.read_events(stream.run_id)]
        assert (await agent.store.get_run(stream.run_id)).abandoned
    assert len(started_calls) == len(finished_calls) == event_types.count("tool_result")
    assert event_types.count("tool_started") == len(finished_calls)


def test_server_resumes_only_its_own_abandoned_runs(tmp_path):
    options = {"database_url": f"sqlite:///{tmp_path}/runs.db", "lease_seconds": 3600}

    async def abandon_runs():
        for name, run_id in (("other", "foreign"), ("agent", "own")):
            async with make_agent(threading.Event(), name=name, **options) as agent:
                await agent.create_run("hi", run_id=f"queued-{run_id}")
                stream = agent.stream("call wait", run_id=run_id, tenant_id="acme")
                while (await anext(stream)).type != "tool_started":
                    pass

    asyncio.run(abandon_runs())
    with serve_agent(agent_options=options, authorize=lambda request: "acme") as http:
        http.release_event.set()
        wait_until(lambda: http.get("/runs/own/result").json()["answer"] == "got waited")
        runs = asyncio.run(http.agent.store.list_runs(all_tenants=True, abandoned=True))
    assert {run.run_id for run in runs} == {"foreign", "queued-foreign", "queued-own"}


@pytest.mark.slow
def test_readiness_follows_postgres_while_health_stays_ok(tmp_path):
    with services.postgres() as database:
        backend = asyncio.run(services.Backend.create("postgres", tmp_path, database=database))
        with serve_agent(agent_options=backend.settings, token="s3cret") as http:
            assert http.get("/ready").json() == {"status": "ok"}
            database.stop()
            response = http.get("/ready")
            assert (response.status_code, response.json()) == (503, {"status": "unavailable"})
            assert http.get("/health").status_code == 200
            database.start()
            wait_until(lambda: http.get("/ready").status_code == 200)
