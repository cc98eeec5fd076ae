"""The agent that Temporal workers run, and a trial in which one of three workers is killed."""

import asyncio
import os
import struct
import subprocess
import sys
import zlib
from collections import deque
from contextlib import ExitStack, contextmanager
from functools import cache

from temporalio.client import Client

from foveate import Agent, Image, MockLLM, ToolCallContext, tool
from foveate.temporal import enqueue
from tests.store.scenario import append_record, read_records
from tests.support import ROOT
from tests.support.fixtures import get_media, get_tool_results, make_call, make_png
from tests.support.services import Backend, wait_until


@cache
def _make_base_png():
    return make_png(size=(1280, 800), noise=3_000_000)


def make_screenshot(run_id):
    """Return a 3 MB PNG, made unique to the run by a text chunk that the model never receives."""
    chunk = b"tEXtComment\0" + run_id.encode()
    png_chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return _make_base_png()[:-12] + png_chunk + _make_base_png()[-12:]


def build_agent(backend, audit_log):
    @tool()
    async def shoot(context: ToolCallContext):
        append_record(audit_log, "shot", context.run_id, os.getpid())
        # This run blocks in its tool, so that the test can stop its worker at a known point.
        if context.run_id == "stuck":
            await asyncio.Event().wait()
        return Image.from_bytes(make_screenshot(context.run_id))

    def choose_reply(request):
        if not get_tool_results(request):
            return make_call("shoot")
        return "Seen." if get_media(request) else "Unknown."

    return Agent(MockLLM(choose_reply), tools=[shoot], lease_seconds=5, **backend.settings)


def __getattr__(name):
    """Build the agent on demand for `foveate worker tests.store.worker_trial:agent`."""
    if name != "agent":
        raise AttributeError(name)
    agent = build_agent(Backend.from_environment(), os.environ["AUDIT_LOG"])
    agent.provider.requests = deque(maxlen=0)  # Otherwise MockLLM retains every screenshot.
    return agent


@contextmanager
def start_worker(backend, audit_log, address, *options):
    command = [sys.executable, "-m", "foveate", "worker", "tests.store.worker_trial:agent"]
    process = subprocess.Popen(
        [*command, "--address", address, *options],
        env=backend.environment | {"AUDIT_LOG": str(audit_log)},
        cwd=ROOT,
    )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def wait_for_stuck_worker(audit_log):
    """Wait until a worker has entered the tool of the run "stuck", and return its process id."""
    return int(wait_until(lambda: dict(read_records(audit_log, "shot")).get("stuck"), seconds=200))


async def run_trial(backend, audit_log, address, run_count):
    """Return the number of runs whose tool call the kill interrupted."""
    audit_log.touch()
    client, run_ids = await Client.connect(address), [f"r{n}" for n in range(run_count - 1)]
    run_ids.insert(run_count // 2, "stuck")
    async with build_agent(backend, audit_log) as agent:
        with ExitStack() as stack:
            workers = [
                stack.enter_context(start_worker(backend, audit_log, address, "--concurrency=4"))
                for _ in range(3)
            ]
            handles = []
            for name in run_ids:
                await agent.create_run("Take a screenshot.", run_id=name)
                handles.append(await enqueue(client, agent, name))
            pid = wait_for_stuck_worker(audit_log)
            next(process for process in workers if process.pid == pid).kill()
            assert [await handle.result() for handle in handles] == ["success"] * run_count
        tool_calls = [run_id for run_id, _ in read_records(audit_log, "shot")]
        assert len(tool_calls) == len(set(tool_calls)), "no tool may run twice"
        unknown = []
        for name in run_ids:
            if (result := await agent.resume(name)).answer == "Unknown.":
                unknown.append(name)
                continue
            [ref] = result.messages[2].media
            assert await agent.store.read_media(name, ref.sha256) == make_screenshot(name)
            assert ref.size > 3_000_000
    assert "stuck" in unknown and len(unknown) <= 4
    for handle in handles:
        assert sum(event.ByteSize() for event in (await handle.fetch_history()).events) < 10_000
    return len(unknown)
