"""Runs the `foveate` command in a temporary directory, with every vendor set to a fake server."""

import contextlib
import io
import json
import logging
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from PIL import Image

from foveate.cli import main, output
from tests.media import samples
from tests.support.fake_server import FakeServer


def read_until_closed(descriptor):
    output = b""
    with contextlib.suppress(OSError):  # Linux raises EIO when the other end of a pty is closed.
        while chunk := os.read(descriptor, 65536):
            output += chunk
    return output.decode()


class CliRunner:
    """Calls `foveate.cli.main` in this process, or starts `program` if `use_subprocess` is set.

    A value of None in an `env` argument removes that variable.
    """

    def __init__(self, directory, server):
        self.directory, self.server = directory, server
        self.use_subprocess = False
        self.program = [sys.executable, "-m", "foveate"]
        self.database_url = f"sqlite:///{directory / 'runs.db'}"
        excluded = ("FOVEATE_", "FORCE_", "PYTHONUNBUFFERED")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(excluded)}
        self.env = inherited | server.env
        self.env |= {"FOVEATE_DATABASE_URL": self.database_url, "TERM": "xterm"}
        self.env_without_keys = {name: None for name in self.env if name.endswith("_API_KEY")}

    def set_replies(self, *replies):
        remaining = iter(replies)
        self.server.replies = lambda request: next(remaining, None)

    def __call__(self, *arguments, stdin=b"", exit_code=0, env=()):
        if self.use_subprocess:
            with self.start_process(*arguments, env=env, stdin=subprocess.PIPE) as process:
                outputs = process.communicate(stdin)
            actual_code = process.returncode
        else:
            streams = [io.TextIOWrapper(io.BytesIO(data), "utf-8") for data in (stdin, b"", b"")]
            actual_code = self._call_main(arguments, env, *streams)
            outputs = [stream.detach().getvalue() for stream in streams[1:]]
        stdout, stderr = (output.decode().replace("\r\n", "\n") for output in outputs)
        assert actual_code == exit_code, stderr
        assert "Traceback" not in stderr
        return subprocess.CompletedProcess(arguments, exit_code, stdout, stderr)

    def run_json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def expect_error(self, *arguments, exit_code=1, **options):
        """Assert that the only output is one `error:` line on stderr, and return that line."""
        result = self(*arguments, exit_code=exit_code, **options)
        assert result.stdout == ""
        (line,) = result.stderr.splitlines()
        assert line.startswith("error: ")
        return line

    def run_on_terminal(self, *arguments, keystrokes=b"", exit_code=0):
        """Run with all three streams on a pseudo-terminal, and return what it displayed."""
        controller, device = pytest.importorskip("pty").openpty()
        os.write(controller, keystrokes)
        with ThreadPoolExecutor(1) as executor:
            screen = executor.submit(read_until_closed, controller)
            with (
                open(device, encoding="utf-8") as stdin,
                open(os.dup(device), "w", buffering=1, encoding="utf-8") as stdout,
                open(os.dup(device), "w", buffering=1, encoding="utf-8") as stderr,
            ):
                actual_code = self._call_main(arguments, (), stdin, stdout, stderr)
        os.close(controller)
        assert actual_code == exit_code, screen.result()
        return screen.result()

    def start_process(self, *arguments, env=(), **streams):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [*self.program, *arguments]
        # A shell starts background jobs with SIGINT ignored, which a child would inherit. A
        # signal that has a handler is reset to its default action in the child.
        previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            return subprocess.Popen(
                command, cwd=self.directory, env=self._build_env(env), **pipes | streams
            )
        finally:
            signal.signal(signal.SIGINT, previous_handler)

    def _build_env(self, env):
        return {name: value for name, value in (self.env | dict(env)).items() if value is not None}

    def _call_main(self, arguments, env, stdin, stdout, stderr):
        output.get_console.cache_clear()  # A console detects colour support only once.
        streams = {"stdin": stdin, "stdout": stdout, "stderr": stderr}
        with (
            contextlib.chdir(self.directory),
            mock.patch.dict(os.environ, self._build_env(env), clear=True),
            mock.patch.multiple(sys, argv=["foveate", *arguments], **streams),
            # Without pytest's handlers, an unhandled warning reaches stderr as in a real process.
            mock.patch.multiple(logging.getLogger("foveate"), handlers=[], propagate=False),
            pytest.raises(SystemExit) as exit_info,
        ):
            main()
        return exit_info.value.code or 0


@pytest.fixture(scope="session")
def sample_files():
    return {
        "photo.jpg": samples.encode_image(samples.make_quadrants(), "JPEG"),
        "large.png": samples.encode_image(Image.new("RGB", (4000, 3000), "teal")),
        "report.pdf": samples.make_pdf(["First page", "Second page"]),
    }


@pytest.fixture
def foveate(tmp_path, sample_files, monkeypatch):
    for name, data in sample_files.items():
        (tmp_path / name).write_bytes(data)
    monkeypatch.setattr("foveate.llm.http_provider.INITIAL_BACKOFF_SECONDS", 0.001)
    with FakeServer() as server:
        yield CliRunner(tmp_path, server)
