"""Starts and observes the test MCP server in `mcp_server.py`."""

import asyncio
import os
import socket
import subprocess
import sys
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace

COMMAND = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]
HEADERS = {"Authorization": "Bearer header-marker"}
IMAGE_TOOL = "make_image"
# On a loaded machine, importing the SDK can exceed the default connect_timeout.
STDIO_OPTIONS = {"command": COMMAND, "connect_timeout": 240}


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


async def wait_until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.02)


@contextmanager
def run_http_server(protocol, cwd=None):
    """Serve HTTP on a socket that stays open across restarts, so the URL does not change."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd, processes = listener.fileno(), []

        def stop_process():
            for process in processes:
                process.kill()
                process.wait()

        def restart_process():
            stop_process()
            processes[:] = [subprocess.Popen([*COMMAND, str(fd), protocol], pass_fds=[fd], cwd=cwd)]
            # Wait for the first response, so that startup does not count towards connect_timeout.
            with closing(HTTPConnection(*listener.getsockname())) as connection:
                connection.request("GET", "/")
                assert connection.getresponse().status == 401

        restart_process()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp?key=query-marker"
        try:
            yield SimpleNamespace(url=url, cwd=cwd, restart=restart_process)
        finally:
            stop_process()
