"""Tests of the MCP connection against real server processes."""

import asyncio
import gc
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import traceback
from types import SimpleNamespace

import pytest

from foveate import Agent, MockLLM, ToolCall
from foveate.tools.mcp import MCPServer, MCPServerError
from tests.tools.helpers import (
    HEADERS,
    IMAGE_TOOL,
    STDIO_OPTIONS,
    is_running,
    run_http_server,
    wait_until,
)

pytest.importorskip("mcp", reason="needs the mcp extra")
# This server avoids the SDK, which would reject its malformed blocks. It ignores EOF on stdin.
MALFORMED_SERVER = """
import json, os, sys, time
for request in map(json.loads, sys.stdin):
    page = request.get("params", {}).get("cursor")
    result = {
        "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}},
                       "serverInfo": {"name": "malformed", "version": "1"}},
        "tools/list": {"tools": [{"name": page or "first", "inputSchema": {"type": "object"}}],
                       **({} if page else {"nextCursor": "second"})},
        "tools/call": {"content": [{"type": "text", "text": str(os.getpid())},
                       {"type": "image", "data": "aGk="}, {"type": "hologram", "data": "aGk="}]},
    }.get(request["method"])
    answer = {"result": result} if result else {"error": {"code": -32601, "message": "Unknown"}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
time.sleep(60)
"""


async def call_tool(server, name, **params):
    [tool] = [tool for tool in await server.list_tools() if tool.name == f"{server.name}__{name}"]
    return await tool.invoke(SimpleNamespace(params=params))


async def get_pid(server):
    return int((await call_tool(server, "process_id")).result)


async def assert_receives_large_image(server):
    output = await call_tool(server, IMAGE_TOOL, side=1900)
    [part] = output.parts
    assert len(part.data) > 10 * 2**20 and part.data.startswith(b"\x89PNG")
    assert len(str(output.result)) < 100


@pytest.mark.slow
async def test_ten_megabyte_result_over_stdio():
    async with MCPServer("s", **STDIO_OPTIONS) as server:
        await assert_receives_large_image(server)


@pytest.mark.slow
async def test_ten_megabyte_result_over_http(http_server):
    async with MCPServer("s", url=http_server.url, headers=HEADERS) as server:
        await assert_receives_large_image(server)


async def test_logs_and_errors_omit_payloads_urls_and_headers(http_server, caplog):
    caplog.set_level(logging.DEBUG)
    async with MCPServer("s", url=http_server.url, headers=HEADERS) as server:
        assert (await call_tool(server, IMAGE_TOOL, side=64)).parts
        message = f"No {HEADERS['Authorization']} at {http_server.url}"
        rejected = await call_tool(server, "raise_error", message=message)
    assert not rejected.success and "No Bearer" in rejected.result
    assert "marker" not in caplog.text + rejected.result and "iVBOR" not in caplog.text
    logging.getLogger("httpx2").info("Application request")
    assert "Application request" in caplog.text


def test_application_logs_on_the_background_loop_are_not_filtered(http_server, caplog):
    async def write_log():
        logging.getLogger("httpx2").info("Application request")

    caplog.set_level(logging.INFO)
    server = MCPServer("s", url=http_server.url, headers=HEADERS)
    model = MockLLM([ToolCall("s__process_id"), ToolCall("write_log"), "done"])
    agent = Agent(model, tools=[server, write_log])
    assert agent.run_sync("Go.").status == "success"
    asyncio.run(agent.aclose())
    assert "Application request" in caplog.text and "marker" not in caplog.text


@pytest.mark.slow
async def test_http_server_restart_or_crash_fails_only_the_active_call(http_server):
    async with MCPServer("s", url=http_server.url, headers=HEADERS) as server:
        first_pid = await get_pid(server)
        http_server.restart()
        second_pid = await get_pid(server)
        assert second_pid != first_pid
        assert not (await call_tool(server, "exit_process")).success
        http_server.restart()
        assert await get_pid(server) != second_pid


async def test_tool_list_is_cached_until_a_change_notification(http_server):
    async with MCPServer("s", url=http_server.url, headers=HEADERS) as server:
        tools = await server.list_tools()
        assert await server.list_tools() is tools
        # Repeat the call, since a notification that precedes the subscription is not delivered.
        async with asyncio.timeout(120):
            while await server.list_tools() is tools:
                await call_tool(server, "add_tool")
        assert (await call_tool(server, "added")).result == "new"


@pytest.mark.slow
async def test_stdio_server_crash_fails_one_call_then_reconnects():
    async with MCPServer("s", **STDIO_OPTIONS) as server:
        first_pid = await get_pid(server)
        output = await call_tool(server, "exit_process")
        assert not output.success and "may have run" in output.result
        second_pid = await get_pid(server)
        assert second_pid != first_pid
        os.kill(second_pid, signal.SIGKILL)
        await wait_until(lambda: not server._connection._session.is_open)
        third_pid = await get_pid(server)
    assert not is_running(third_pid)


@pytest.mark.slow
async def test_timeout_restarts_the_server_only_if_it_is_unresponsive(monkeypatch):
    async def call_with_short_timeout():
        # The other calls use the default timeout, so that they succeed on a loaded machine.
        with monkeypatch.context() as patch:
            patch.setattr(server._connection, "_call_timeout", 0.1)
            return await call_tool(server, "sleep_async")

    async with MCPServer("s", **STDIO_OPTIONS) as server:
        first_pid = await get_pid(server)
        assert "timed out after 0.1 s" in (await call_with_short_timeout()).result
        assert await get_pid(server) == first_pid
        os.kill(first_pid, signal.SIGSTOP)
        assert not (await call_with_short_timeout()).success
        assert await get_pid(server) != first_pid
        assert not is_running(first_pid)


def test_one_process_serves_concurrent_tasks_and_successive_event_loops():
    server = MCPServer("s", **STDIO_OPTIONS)

    async def call_concurrently():
        pids = await asyncio.gather(*(get_pid(server) for _ in range(5)))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(call_tool(server, "sleep_async"), 0.1)
        return pids

    [pid] = {*asyncio.run(call_concurrently()), *asyncio.run(call_concurrently())}
    asyncio.run(server.aclose())
    assert not is_running(pid)


async def test_malformed_blocks_are_repaired_and_garbage_collection_stops_the_server():
    server = MCPServer("s", command=[sys.executable, "-c", MALFORMED_SERVER])
    output = await call_tool(server, "second")  # This tool is on the second page of the list.
    pid, marker, placeholder = output.result.split("\n")
    assert output.success and [part.data for part in output.parts] == [b"hi"]
    assert marker == "[attachment 1]" and "could not be used" in placeholder
    del server
    gc.collect()
    await wait_until(lambda: not is_running(int(pid)))


@pytest.mark.slow
def test_unclosed_server_is_stopped_at_interpreter_exit():
    program = f"""
import asyncio, sys, types
from foveate.tools.mcp import MCPServer
server = MCPServer("s", command=[sys.executable, "-c", {MALFORMED_SERVER!r}])
tool = asyncio.run(server.list_tools())[0]
print(asyncio.run(tool.invoke(types.SimpleNamespace(params={{}}))).result)
"""
    process = subprocess.run(
        [sys.executable, "-Wdefault", "-c", program], capture_output=True, text=True
    )
    assert process.stderr == "" and not is_running(int(process.stdout.split()[0]))


async def test_cancellation_while_connecting_stops_the_subprocess(tmp_path):
    program = "import os, time; open('pid', 'w').write(str(os.getpid())); time.sleep(600)"
    server = MCPServer("s", command=[sys.executable, "-c", program], cwd=tmp_path)
    task = asyncio.create_task(server.list_tools())
    pid_file = tmp_path / "pid"
    await wait_until(lambda: pid_file.exists() and pid_file.read_text())
    task.cancel()
    await wait_until(lambda: not is_running(int(pid_file.read_text())))


async def get_connect_error(**options):
    with pytest.raises(MCPServerError, match="MCP server 's'") as raised:
        await MCPServer("s", **options).list_tools()
    assert raised.value.__context__ is None
    assert "marker" not in "".join(traceback.format_exception(raised.value))
    return str(raised.value)


async def test_stdio_connect_error_omits_path_arguments_and_environment():
    env = {"TOKEN": "env-marker"}
    missing = ["/path-marker/absent", "argument-marker"]
    assert "cannot run 'absent'" in await get_connect_error(command=missing, env=env)
    exiting = [sys.executable, "-c", "import os; exit(os.environ['TOKEN'])"]
    assert "show_stderr" in await get_connect_error(command=exiting, env=env)
    unresponsive = [sys.executable, "-c", "import sys; sys.stdin.read()"]
    assert "connect_timeout" in await get_connect_error(command=unresponsive, connect_timeout=0.3)


async def test_http_connect_error_omits_url_and_headers(http_server):
    wrong_headers = {"Authorization": "wrong-marker"}
    assert "HTTP 401" in await get_connect_error(url=http_server.url, headers=wrong_headers)
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}/path-marker?query-marker"
        assert "is running" in await get_connect_error(url=url, headers=HEADERS, connect_timeout=5)


@pytest.mark.parametrize("show_stderr", [False, True])
async def test_subprocess_stderr_has_no_escape_sequences(capfd, show_stderr):
    async with MCPServer("s", **STDIO_OPTIONS, show_stderr=show_stderr) as server:
        await server.list_tools()
    stderr = capfd.readouterr().err
    assert "\x1b" not in stderr and ("starting" in stderr) is show_stderr


async def test_options_select_exposed_idempotent_and_approval_tools(http_server):
    transport = {"url": http_server.url, "headers": HEADERS}
    first, second = "get_result", "exit_process"
    options = {"tools": [first, second], "idempotent": [first], "approval": [second]}
    async with MCPServer("s", **transport, **options) as server:
        tools = await server.list_tools()
    assert [(tool.name, tool.idempotent, tool.approval, tool.origin) for tool in tools] == [
        ("s__get_result", True, False, "mcp"),
        ("s__exit_process", False, True, "mcp"),
    ]
    async with MCPServer("s", **transport, approval=["typo"]) as server:
        with pytest.raises(MCPServerError, match="no tool 'typo', which is listed in approval"):
            await server.list_tools()


@pytest.mark.parametrize(
    ("options", "parameter"),
    [
        ({}, "command and url"),
        ({"command": "npx server"}, "command"),
        ({"url": "ftp://x"}, "url"),
        ({"command": ["x"], "headers": HEADERS}, "headers"),
        ({"command": ["x"], "auth": object()}, "auth"),
        ({"url": "http://127.0.0.1", "auth": "token"}, "auth"),
        ({"command": ["x"], "call_timeout": 0}, "call_timeout"),
    ],
)
def test_constructor_rejects_invalid_options(options, parameter):
    with pytest.raises((ValueError, TypeError), match=parameter):
        MCPServer("s", **options)


async def get_tool_names(server):
    return {tool.name.partition("__")[2] for tool in await server.list_tools()}


async def test_instructions_are_exposed_and_app_only_tools_are_hidden(http_server):
    async with MCPServer("s", url=http_server.url, headers=HEADERS) as server:
        assert server.instructions == ""
        assert await get_tool_names(server) & {"app_only", "app_and_model"} == {"app_and_model"}
        assert server.instructions == f"Process {await get_pid(server)}"


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["stateless", "handshake"])
async def test_http_restart_refreshes_tools_and_instructions(tmp_path, protocol):
    with run_http_server(protocol, tmp_path) as process:
        async with MCPServer("s", url=process.url, headers=HEADERS) as server:
            assert "upgraded" not in await get_tool_names(server)
            (tmp_path / "upgraded").touch()
            process.restart()
            assert "upgraded" in await get_tool_names(server)
            assert server.instructions == f"Process {await get_pid(server)}"


def make_listing_server(directory, tools):
    """Return a server that lists `tools` without validation. It reads them when it starts."""
    (directory / "tools.json").write_text(json.dumps(tools))
    program = MALFORMED_SERVER.replace(
        '[{"name": page or "first", "inputSchema": {"type": "object"}}]', "[] if page else TOOLS"
    ).replace("time.sleep(60)", "")
    program = f"import json; TOOLS = json.load(open('tools.json'))\n{program}"
    return MCPServer("s", command=[sys.executable, "-c", program], cwd=directory)


async def test_subprocess_exit_refreshes_tools(tmp_path):
    async with make_listing_server(tmp_path, [{"name": "old"}]) as server:
        pid = int((await call_tool(server, "old")).result.split()[0])
        (tmp_path / "tools.json").write_text('[{"name": "new"}]')
        os.kill(pid, signal.SIGKILL)
        await wait_until(lambda: not server._connection._session.is_open)
        assert await get_tool_names(server) == {"new"}


async def test_malformed_tool_definitions_do_not_fail_the_server(tmp_path, caplog):
    properties = {"a": {"type": "string"}}
    tools = [
        {"name": "no_type", "inputSchema": {"properties": properties}},
        {"name": "nullable", "inputSchema": {"type": ["object", "null"], "required": None}},
        {"name": "no_schema", "description": 1, "outputSchema": {"type": "array"}, "icons": 1},
        {"name": "invalid", "inputSchema": {"properties": {"a": "string"}, "required": ["a", 1]}},
        {"description": "No name"},
        None,
    ]
    async with make_listing_server(tmp_path, tools) as server:
        assert [tool.spec.parameters for tool in await server.list_tools()] == [
            {"type": "object", "properties": properties},
            {"type": "object"},
            {"type": "object"},
            {"type": "object", "properties": {"a": {}}, "required": ["a"]},
        ]
        assert (await call_tool(server, "no_type", a="x")).success
    assert "without a name" in caplog.text


async def test_oauth_flow_obtains_a_token_and_errors_omit_credentials(http_server, caplog):
    from mcp.client.oauth import ClientCredentialsAuth

    def make_auth(secret):
        issuer = url.removesuffix("/mcp")
        return ClientCredentialsAuth(
            url, issuer=issuer, client_id="agent", client_secret=secret, scopes=[]
        )

    caplog.set_level(logging.DEBUG)
    url = http_server.url.partition("?")[0]
    async with MCPServer("s", url=url, auth=make_auth("secret-marker")) as server:
        output = await call_tool(server, "raise_error", message="Rejected header-marker")
    assert "Rejected" in output.result and "marker" not in output.result
    assert "auth" in await get_connect_error(url=url, auth=make_auth("wrong-marker"))
    assert "marker" not in caplog.text


FORK_PROGRAM = """
import asyncio, json, os, signal, sys, types
from foveate import MCPServer

async def get_server_pid():
    [tool] = [tool for tool in await server.list_tools() if tool.name == "s__process_id"]
    return int((await tool.invoke(types.SimpleNamespace(params={}))).result)

server = MCPServer("s", **json.loads(sys.argv[1]))
before = asyncio.run(get_server_pid())
if not os.fork():
    signal.alarm(240)
    print(asyncio.run(get_server_pid()), flush=True)
    sys.exit()  # Run the finalisers, as a gunicorn worker does.
os.wait()
print(before, asyncio.run(get_server_pid()))
"""


def run_fork_program(**options):
    command = [sys.executable, "-c", FORK_PROGRAM, json.dumps(options)]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    return map(int, process.stdout.split())


@pytest.mark.slow
def test_forked_child_starts_its_own_subprocess_and_the_parent_keeps_its_own():
    child, before, after = run_fork_program(**STDIO_OPTIONS)
    assert before == after != child and not is_running(child)


@pytest.mark.slow
def test_forked_child_opens_its_own_http_session(http_server):
    child, before, after = run_fork_program(url=http_server.url, headers=HEADERS)
    assert child == before == after
