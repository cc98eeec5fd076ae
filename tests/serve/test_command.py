"""The `foveate serve` and `foveate ui` commands."""

import asyncio
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from foveate import Agent, MockLLM
from foveate.cli import main
from tests.serve.helpers import CLIENT_OPTIONS, wait_until
from tests.support import ROOT

# A child process inherits an ignored SIGINT, for example when pytest runs in the background.
COMMAND = [
    sys.executable,
    "-c",
    "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    "from foveate.cli import main; main()",
]
APP_SOURCE = """
import threading
from tests.serve.helpers import authorize_by_header, make_agent
agent = make_agent(threading.Event(), database_url="sqlite:///runs.db", lease_seconds=3600)
"""


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    (tmp_path / "served_app.py").write_text(APP_SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.delenv("FOVEATE_TOKEN", raising=False)
    monkeypatch.delenv("FOVEATE_UI_TOKEN", raising=False)
    yield
    sys.modules.pop("served_app", None)


@pytest.fixture
def run_failing_command(monkeypatch, capsys):
    """Run the CLI in this process, assert exit code 1, and return its stderr."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["foveate", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            main()
        assert exit_info.value.code == 1
        return capsys.readouterr().err

    return run


async def create_database():
    async with Agent(MockLLM(["ok"]), database_url="sqlite:///runs.db") as agent:
        await agent.run("hello", tenant_id="acme")


@contextmanager
def start_server_process():
    command = [*COMMAND, "serve", "served_app:agent", "--port", "0", "--grace-seconds=1"]
    command += ["--authorize", "served_app:authorize_by_header"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            matches = (re.search(r"http://\S+", line) for line in process.stderr)
            url = next(filter(None, matches))[0]
            with httpx.Client(base_url=url, headers={"x-tenant": "a"}, **CLIENT_OPTIONS) as http:
                yield process, http
        finally:
            process.kill()


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGTERM")
def test_sigterm_returns_409_to_waiting_client_and_next_server_resumes_run():
    with start_server_process() as (process, http), ThreadPoolExecutor() as pool:
        future = pool.submit(http.post, "/runs", json={"input": "call wait", "run_id": "r"})
        wait_until(lambda: "tool_started" in http.get("/runs/r/events").text)
        process.terminate()
        assert "Traceback" not in process.stderr.read()
        assert (future.result().status_code, future.result().json()["run_id"]) == (409, "r")
    with start_server_process() as (_, http):
        wait_until(lambda: "run_resumed" in http.get("/runs/r/events").text)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--host", "0.0.0.0"], "--token"),
        (["--host", ""], "--token"),
        (["--host", "0.0.0.0", "--token", ""], "token"),
        (["--authorize", "served_app:missing"], "Cannot load --authorize"),
        (["--authorize", "served_app:threading"], "must be a function"),
    ],
)
def test_serve_rejects_invalid_options(run_failing_command, monkeypatch, arguments, expected):
    # If validation regresses, the test must fail instead of listening on a public address.
    monkeypatch.setattr("uvicorn.Server.run", lambda self: pytest.fail("The server started."))
    assert expected in run_failing_command("serve", "served_app:agent", *arguments)


@pytest.mark.slow
async def test_ui_prints_working_link_and_logs_nothing():
    await create_database()
    command = [*COMMAND, "ui", "--database", "sqlite:///runs.db", "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        try:
            link = process.stdout.readline()
            url, token = re.fullmatch(r"(http://127\.0\.0\.1:\d+/)#token=(.+)\n", link).groups()
            headers = {"Authorization": f"Bearer {token}"}
            page = httpx.get(f"{url}api/runs", headers=headers, **CLIENT_OPTIONS).json()
        finally:
            process.send_signal(signal.SIGINT)
        assert [output.strip() for output in process.communicate()] == ["", ""]
    [group] = page["groups"]
    assert (group["tenant"], [run["input"] for run in group["runs"]]) == ("acme", ["hello"])


def test_ui_reports_port_in_use(run_failing_command):
    asyncio.run(create_database())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
        stderr = run_failing_command("ui", "--database", "sqlite:///runs.db", "--port", port)
    assert "--port" in stderr and port in stderr
