"""Send mixed load through `foveate serve` on Postgres while injecting faults. Usage:

    python scripts/soak.py [--seconds 600] [--clients 6] [--database-url URL]

One server runs throughout, and its memory, thread count and file handle count must not grow. A
second server is alternately killed and sent SIGTERM, and the servers must finish its runs by
themselves. The fake provider returns errors, stalls, truncates streams and has one long outage;
database connections are dropped and Postgres restarts; and clients disconnect, cancel, and upload
corrupt files and expensive PDFs. No run may be lost, stuck or failed by a transient fault, no
payment may be made twice, and a tool's outcome may be unknown only after a kill.
"""

import argparse
import asyncio
import base64
import io
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from contextlib import ExitStack, aclosing, suppress
from pathlib import Path

import httpx
import PIL.Image
import psutil
import psycopg

from foveate import Agent, Image, MediaPolicy, RunStore, ToolCallContext, tool
from foveate.llm import AnthropicProvider

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.attachments import expensive_files
from tests.support import ROOT, services
from tests.support.fake_server import (
    ErrorReply,
    FakeServer,
    ScriptedReply,
    StalledReply,
    TruncatedReply,
)

PERMANENT_ERROR = "The request is invalid."
OUTAGE_SECONDS = 120
FAULTS = [
    ErrorReply(500),
    ErrorReply(429),
    ErrorReply(200),
    ErrorReply(400, PERMANENT_ERROR),
    TruncatedReply(),
    TruncatedReply(abort=True),
    StalledReply(),
]
RUN_KINDS = [
    "text",
    "photo",
    "pdf",
    "screens",
    "pay",
    "snap",
    "disconnect",
    "cancel",
    "corrupt",
    "follow",
]
TOOL_CALLS = {"screens": ["screenshot"] * 4, "pay": ["pay"], "snap": ["snap"]}
TOOL_CALLS |= {"disconnect": ["pause", "screenshot"], "cancel": ["pause"] * 20}
# The allowed growth from the third fifth of the samples, when caches are full, to the last fifth.
MAX_GROWTH = {"memory_mb": 20, "threads": 3, "handles": 8}


def make_random_image(format="JPEG"):
    """Return unique bytes on each call, so that a cache hit cannot hide a leak."""
    noise = PIL.Image.frombytes("RGB", (160, 120), os.urandom(160 * 120 * 3))
    noise.resize((640, 480), PIL.Image.Resampling.NEAREST).save(buffer := io.BytesIO(), format)
    return buffer.getvalue()


@tool(idempotent=True)
def screenshot():
    return Image.from_bytes(make_random_image())


@tool(idempotent=True)
async def pause():
    await asyncio.sleep(0.3)


@tool(approval=True)
def pay(context: ToolCallContext):
    time.sleep(0.5)  # A shutdown must be able to occur during the call.
    with open(os.environ["SOAK_PAYMENTS"], "a") as payments:
        print(context.run_id, file=payments)


@tool(target="client")
def snap(): ...


if "SOAK_DATABASE_URL" in os.environ:  # This module was imported by a server process.
    agent = Agent(
        AnthropicProvider("claude-sonnet-4-6", timeout=3),
        tools=[screenshot, pause, pay, snap],
        database_url=os.environ["SOAK_DATABASE_URL"],
        media=MediaPolicy(
            capability_overrides={"claude-sonnet-4-6": {"pdf": False}},
            max_conversion_seconds=10,
            max_conversion_memory_bytes=2**29,
        ),
        lease_seconds=10,
    )


def authorize(request):
    return request.headers["x-tenant"]


class SoakTest:
    def __init__(self, database_url, directory, postgres):
        self.database_url, self.directory, self.postgres = database_url, directory, postgres
        self.name = f"soak-{uuid.uuid4().hex[:8]}"
        """The tenant id, which is also the servers' Postgres `application_name`."""
        self.random = random.Random(1)
        self.counters, self.outcomes, self.samples, self.problems = Counter(), {}, [], []
        self.stable_port, self.crashing_port = services.find_free_ports(2)
        self.servers, self.kill_times, self.is_vendor_down = {}, [], False
        self.http = httpx.AsyncClient(headers={"x-tenant": self.name}, timeout=120, trust_env=False)

    def choose_reply(self, request):
        if self.is_vendor_down:
            return ErrorReply(503)
        if self.random.random() < 0.04:
            self.counters["vendor faults"] += 1
            return self.random.choice(FAULTS)
        calls = TOOL_CALLS.get(request.texts[0], [])[request.step :]
        return ScriptedReply(calls=[(calls[0], {})]) if calls else "done"

    def start_server(self, port, vendor):
        settings = {"SOAK_DATABASE_URL": self.database_url, "PGAPPNAME": self.name}
        settings["SOAK_PAYMENTS"] = str(self.directory / "payments")
        command = [sys.executable, "-c", "from foveate.cli import main; main()", "serve"]
        command += ["scripts.soak:agent", "--authorize=scripts.soak:authorize", f"--port={port}"]
        with open(self.directory / "log", "a") as log:
            self.servers[port] = subprocess.Popen(
                command,
                cwd=ROOT,
                env=os.environ | vendor.env | settings,
                stdout=subprocess.DEVNULL,
                stderr=log,
            )

    def kill_server(self, port):
        self.servers[port].kill()
        self.servers[port].wait()

    async def send_request(self, method, path, port=None, **options):
        """Return the response, or None after a transport error such as a killed server."""
        url = f"http://127.0.0.1:{port or self.stable_port}{path}"
        try:
            reply = await self.http.request(method, url, **options)
        except httpx.TransportError as error:
            # A keep-alive connection may close just as it is reused, but no request may hang.
            if isinstance(error, httpx.TimeoutException):
                self.problems.append(f"{method} {path} timed out")
            return None
        if reply.status_code == 500:
            self.problems.append(f"{method} {path} returned status 500")
        return reply

    async def start_run(self, kind, run_id):
        """Start a run, and return whether a server acknowledged it."""
        port = self.crashing_port if self.random.random() < 0.3 else self.stable_port
        form = [("text", (None, kind)), ("options", (None, json.dumps({"run_id": run_id})))]
        if kind in ("photo", "pdf", "corrupt"):
            data = make_random_image("PDF" if kind == "pdf" else "JPEG")
            form.append(("file", ("upload", data[:40] if kind == "corrupt" else data)))
        if kind == "disconnect":
            with suppress(httpx.TransportError):
                url = f"http://127.0.0.1:{port}/runs?mode=stream"
                async with self.http.stream("POST", url, files=form) as reply:
                    return reply.is_success
            return False
        mode = self.random.choice(["wait", "stream", "background"])
        mode = "background" if kind in ("cancel", "follow") else mode
        reply = await self.send_request("POST", f"/runs?mode={mode}", port, files=form)
        if reply and kind == "corrupt" and reply.status_code not in (400, 503):
            self.problems.append(f"a corrupt file returned status {reply.status_code}")
        return bool(reply and reply.is_success)

    async def complete_run(self, kind, run_id, acknowledged):
        """Approve, answer or resume the run until it ends, and return its outcome."""
        path, deadline = f"/runs/{run_id}", time.monotonic() + 120 + OUTAGE_SECONDS
        while time.monotonic() < deadline:
            reply = await self.send_request("GET", f"{path}/result")
            if reply and reply.status_code == 404:
                return "lost" if acknowledged else None
            result = reply.json() if reply and reply.is_success else {"status": "unknown"}
            match result["status"]:
                case "running" if kind == "cancel":
                    await self.send_request("POST", f"{path}/cancel")
                case "running":
                    events = await self.send_request("GET", f"{path}/events/stream")
                    if events and "run_interrupted" in events.text:
                        await asyncio.sleep(1)  # A server must resume the run by itself.
                case "waiting_approval":
                    await self.send_request("POST", f"{path}/approval", json={"approved": True})
                case "waiting_client_tool":
                    answer = {"name": "snap", "call_id": result["pending"][0]["id"]}
                    answer["parts"] = [{"data": base64.b64encode(make_random_image()).decode()}]
                    await self.send_request(
                        "POST", f"{path}/tool-results", json={"results": [answer]}
                    )
                case "unknown":
                    await asyncio.sleep(0.2)
                case "success" if result["answer"] == "done":
                    return "success"
                case "cancelled" if kind == "cancel":
                    return "cancelled"
                case "error" if PERMANENT_ERROR in result["error"]:
                    return "vendor error"
                case "error":
                    self.counters["resumes after a transient error"] += 1
                    await asyncio.sleep(1)
                    reply = await self.send_request("POST", f"{path}/resume?mode=background")
                    if reply and reply.status_code == 502 and PERMANENT_ERROR not in reply.text:
                        return f"not resumable: {result['error']}"
                case other:
                    return f"unexpected {other}: {result['error']}"
        return "stuck"

    async def run_client(self, deadline):
        while time.monotonic() < deadline:
            kind, run_id = self.random.choice(RUN_KINDS), uuid.uuid4().hex
            if outcome := await self.complete_run(kind, run_id, await self.start_run(kind, run_id)):
                self.outcomes[run_id] = outcome

    def drop_connections(self):
        statement = (
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = %s"
        )
        with psycopg.connect(self.database_url) as db:
            self.counters["connections dropped"] += len(
                db.execute(statement, [self.name]).fetchall()
            )

    async def upload_expensive_files(self, deadline):
        """Each file must be rejected or answered, while the other tenant's runs continue."""
        makers = ("make_slow_pdf", "make_nested_forms_pdf", "make_double_flate_pdf")
        files = [await asyncio.to_thread(getattr(expensive_files, name)) for name in makers]
        headers = {"x-tenant": f"{self.name}-expensive"}
        for data in itertools.cycle(files):
            if time.monotonic() > deadline:
                return
            form = [("text", (None, "pdf")), ("file", ("upload", data))]
            reply = await self.send_request("POST", "/runs", files=form, headers=headers)
            self.counters[f"expensive PDFs with status {reply and reply.status_code}"] += 1
            await asyncio.sleep(10)

    async def inject_outages(self, seconds):
        """Restart Postgres, and later make the vendor fail for up to a fifth of the test."""
        await asyncio.sleep(seconds * 0.1)
        if self.postgres:
            await asyncio.to_thread(self.postgres.stop)
            await asyncio.to_thread(self.postgres.start)
            self.counters["Postgres restarts"] += 1
        await asyncio.sleep(seconds * 0.1)
        self.is_vendor_down = True
        await asyncio.sleep(outage_seconds := min(OUTAGE_SECONDS, seconds / 5))
        self.is_vendor_down, self.counters["vendor outage seconds"] = False, outage_seconds

    async def restart_second_server(self, deadline, vendor):
        for method in itertools.cycle(["terminate", "kill"]):
            if time.monotonic() + 20 > deadline:
                return
            await asyncio.sleep(20)
            server = self.servers[self.crashing_port]
            getattr(server, method)()
            self.kill_times += [time.time()] * (method == "kill")
            self.counters["servers killed" if method == "kill" else "servers terminated"] += 1
            await asyncio.to_thread(server.wait)
            self.start_server(self.crashing_port, vendor)

    async def monitor_and_drop_connections(self, deadline):
        server = psutil.Process(self.servers[self.stable_port].pid)
        count_handles = server.num_handles if os.name == "nt" else server.num_fds
        while time.monotonic() < deadline:
            await asyncio.sleep(1)
            memory = server.memory_info().rss / 2**20
            self.samples.append((memory, server.num_threads(), count_handles()))
            if len(self.samples) % 17 == 0:
                with suppress(psycopg.OperationalError):  # Postgres is restarting.
                    await asyncio.to_thread(self.drop_connections)

    async def check_unknown_outcomes(self, store, runs):
        for run in runs:
            if not any(run.started_at <= at <= run.updated_at for at in self.kill_times):
                events = await store.read_events(run.run_id, tenant_id=self.name)
                results = (e.entry.message for e in events if e.type == "tool_result")
                if any("outcome is unknown" in result.text for result in results):
                    self.problems.append(f"{run.run_id} has an unknown outcome without a kill")

    async def run(self, seconds, clients):
        store = RunStore(self.database_url)
        await store.migrate()
        with FakeServer(self.choose_reply, keep_bodies=False) as vendor, ExitStack() as stack:
            for port in (self.stable_port, self.crashing_port):
                self.start_server(port, vendor)
                stack.callback(self.kill_server, port)
                while not await self.send_request("GET", "/health", port):
                    if self.servers[port].poll() is not None:
                        sys.exit((self.directory / "log").read_text())
                    await asyncio.sleep(0.2)
            deadline = time.monotonic() + seconds
            async with aclosing(self.http):
                load = [self.run_client(deadline) for _ in range(clients)]
                await asyncio.gather(
                    self.monitor_and_drop_connections(deadline),
                    self.restart_second_server(deadline, vendor),
                    self.inject_outages(seconds),
                    self.upload_expensive_files(deadline),
                    *load,
                )
            self.counters["model requests"] = len(vendor.requests)
        async with store:
            stored = await store.list_runs(tenant_id=self.name, limit=2**31)
            await self.check_unknown_outcomes(store, stored)
            for tenant_id in (self.name, f"{self.name}-expensive"):
                await store.erase_tenant(tenant_id)
        self.check_results({run.run_id for run in stored if run.status.finished}, len(stored))

    def check_results(self, finished, stored):
        outcomes = Counter(self.outcomes.values())
        payments = (self.directory / "payments").read_text().split()
        print(f"{stored} runs: {dict(outcomes)}\n{len(payments)} payments, {dict(self.counters)}")
        if outcomes.keys() - {"success", "cancelled", "vendor error"} or not outcomes["success"]:
            self.problems.append("runs were lost, stuck or ended with an unexpected status")
        if finished != self.outcomes.keys() or stored != len(finished):
            self.problems.append("the store and the clients disagree on which runs ended")
        if len(set(payments)) < len(payments):
            self.problems.append("a payment was made twice")
        size = len(self.samples) // 5
        for (name, max_growth), series in zip(
            MAX_GROWTH.items(), zip(*self.samples, strict=True), strict=True
        ):
            fifths = [statistics.median(series[i * size : (i + 1) * size]) for i in range(5)]
            print(f"{name}, by fifths: {[round(f) for f in fifths]}, peak {max(series):.0f}")
            if fifths[4] > fifths[2] + max_growth:
                self.problems.append(f"{name} grew")
        if "Traceback" in (log := (self.directory / "log").read_text()):
            self.problems.append(f"a server logged:\n{log[log.index('Traceback') :][:6000]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition(".")[0])
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--clients", type=int, default=6)
    parser.add_argument(
        "--database-url", help="By default, a temporary Postgres is started and restarted."
    )
    options = parser.parse_args()
    if options.seconds < 10:
        parser.error(f"--seconds must be at least 10, got {options.seconds}")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (directory / "payments").touch()
        postgres = None if options.database_url else stack.enter_context(services.postgres())
        soak = SoakTest(options.database_url or postgres.create_database(), directory, postgres)
        asyncio.run(soak.run(options.seconds, options.clients))
    for problem in soak.problems[:20]:
        print("FAILED:", problem)
    sys.exit(bool(soak.problems))


if __name__ == "__main__":
    main()
