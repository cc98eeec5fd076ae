"""No row, event, span, log, repr or traceback contains file content, a path, a URL or a key.

All four kinds of secret contain `MARKER`. The tests trigger every public error with debug logging
and tracing enabled, and then search all output for the marker.
"""

import base64
import io
import logging
import re
import socket
import sqlite3
import sys
import threading
import traceback
from contextlib import closing, contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from rich.console import Console
from rich.pretty import pretty_repr

import foveate as f
from foveate.llm import AnthropicProvider, GeminiProvider, OpenAIProvider, OpenAIResponsesProvider
from tests.media.samples import encode_image, make_noise, make_pdf
from tests.observe.tracing import SpanRecorder
from tests.support.fake_server import ErrorReply, FakeServer, TruncatedReply

MARKER = "zqxj7kvw2marker"
# Decoders ignore bytes after the end of an image, but they appear in its repr and its base64.
PNG = encode_image(make_noise(600, 600)) + MARKER.encode() * 4
LEAK_PATTERNS = [
    MARKER,
    MARKER.encode().hex(),
    *(base64.b64encode(MARKER.encode()[skip:])[:16].decode() for skip in range(3)),
    # The provider receives a sanitized copy without the marker, so also match the pixel data.
    *(base64.b64encode(PNG[3000 + skip : 3024 + skip]).decode() for skip in range(3)),
    base64.b64encode(PNG[:48]).decode(),
    repr(PNG[:8])[2:-1],
]
ENDPOINTS = [
    (AnthropicProvider, "claude-sonnet-4-6"),
    (OpenAIProvider, "gpt-4o"),
    (OpenAIResponsesProvider, "gpt-5"),
    (GeminiProvider, "gemini-2.5-flash"),
]


def find_leaks(text):
    matches = re.finditer("|".join(map(re.escape, LEAK_PATTERNS)), text)
    return [text[max(0, leak.start() - 200) : leak.end() + 20] for leak in matches][:3]


class FileHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        kind = self.path.split("/")[1]
        self.send_response({"denied": 403, "loop": 302}.get(kind, 200))
        self.send_header("Location", self.path)
        self.end_headers()
        self.wfile.write(PNG if kind == "png" else f"<html>{self.path}".encode())

    def log_message(self, *args):
        pass


class OutputRecorder:
    """Creates agents with every kind of notifier, and collects all of their output."""

    def __init__(self, directory, port, caplog):
        self.directory, self.port, self.caplog = directory, port, caplog
        self.tracing, self.console, self.store = (
            SpanRecorder(),
            io.StringIO(),
            f.InMemoryBlobStore(),
        )
        self.outputs, self.raised, self.agents = [], set(), []
        urls = f.UrlPolicy(
            allowed_schemes=["http"], allowed_ports=[port], allow_private_networks=True
        )
        self.policy = f.MediaPolicy(urls=urls)

    def make_agent(self, provider, *, policy=(), **settings):
        notifiers = [
            self.record_values,
            f.ConsoleNotifier(Console(file=self.console)),
            f.OpenTelemetryNotifier(
                self.tracing.tracer, include_messages=True, include_tool_params=True
            ),
        ]
        agent = f.Agent(
            f.MockLLM(provider) if isinstance(provider, list) else provider,
            media=replace(self.policy, **dict(policy)),
            notifiers=notifiers,
            **{"database_url": f"sqlite:///{self.directory}/runs.db", "blob_store": self.store}
            | settings,
        )
        self.agents.append(agent)
        self.record_values(agent, agent.provider, agent.store, agent.blobs)
        return agent

    def attach_file(self, data=PNG, name="shot.png", **options):
        (self.directory / name).write_bytes(data)
        return self.record_values(f.attach(self.directory / name, **options))

    def attach_url(self, kind):
        return self.record_values(
            f.Image.from_url(f"http://127.0.0.1:{self.port}/{kind}/{MARKER}?{MARKER}")
        )

    def record_values(self, *values):
        self.outputs += [
            formatter(value) for value in values for formatter in (repr, str, pretty_repr)
        ]
        return values[0]

    @contextmanager
    def expect_error(self, kind):
        with pytest.raises(kind) as raised:
            yield
        self.raised.add(kind)
        self.record_values(vars(error := raised.value))
        while error:  # Error trackers follow `__context__` even when a traceback suppresses it.
            self.record_values(error, traceback.format_exception(error))
            error = error.__cause__ or error.__context__

    def dump_rows(self):
        with closing(sqlite3.connect(self.directory / "runs.db")) as db:
            tables = db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
            return repr([db.execute(f"SELECT * FROM {name}").fetchall() for (name,) in tables])

    def assert_no_leaks(self):
        channels = {
            "rows": self.dump_rows(),
            "logs": self.caplog.text,
            "spans": self.tracing.text,
            "console": self.console.getvalue(),
            "events, reprs and errors": "\n".join(self.outputs),
        }
        assert "img_" in channels["rows"] and all(channels.values())
        matches = [
            f"{name}: {leak}" for name, text in channels.items() for leak in find_leaks(text)
        ]
        assert not matches, "\n\n".join(matches)


@pytest.fixture
async def recorder(tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    (directory := tmp_path / MARKER).mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), FileHandler) as files:
        threading.Thread(target=files.serve_forever, args=[0.01], daemon=True).start()
        yield (output_recorder := OutputRecorder(directory, files.server_port, caplog))
        files.shutdown()
    for agent in output_recorder.agents:
        await agent.aclose()


def make_provider(url, endpoint=ENDPOINTS[0]):
    kind, model = endpoint
    return kind(model, api_key=f"key-{MARKER}", base_url=f"{url}?{MARKER}", max_retries=1)


def echo_request(request, status=400, message="Bad request"):
    """Return an error that quotes the request, as some real servers do."""
    quoted = f"{request.path} key-{MARKER} {request.images[-1].base64[:6000]}"
    return ErrorReply(status, f"{message}: {quoted}", {"retry-after-ms": "1"})


def test_leak_search_finds_every_encoding():
    encoded = [base64.b64encode(PNG[skip:][-45:]).decode() for skip in range(3)]
    cleaned = [base64.b64encode(PNG[skip:6000]).decode() for skip in range(3)]
    assert all(map(find_leaks, [repr(PNG), repr(PNG[:20]), PNG.hex(), *encoded, *cleaned]))


@pytest.mark.parametrize("endpoint", ENDPOINTS, ids=lambda endpoint: endpoint[0].__name__)
async def test_rejected_request_reports_type_size_and_id_but_never_the_payload(recorder, endpoint):
    with FakeServer(echo_request) as vendor:
        agent = recorder.make_agent(make_provider(vendor.url, endpoint))
        with recorder.expect_error(f.ProviderError):
            await agent.run(["What is this?", recorder.attach_file()], run_id="rejected")
    [ref] = recorder.record_values(await agent.resume("rejected")).messages[0].media
    assert len(PNG) > 10**6 and find_leaks(vendor.requests[0].body.decode())
    assert (
        f"media_type='image/png', size={len(PNG)}" in repr(ref) and ref.id in recorder.tracing.text
    )
    recorder.assert_no_leaks()


async def trigger_input_errors(recorder):
    agent = recorder.make_agent([])
    with recorder.expect_error(f.InvalidMediaError):
        f.attach(recorder.directory / "absent.png")
    with recorder.expect_error(f.InvalidMediaError):
        (recorder.directory / "inner").mkdir()
        f.attach(recorder.directory / "inner")
    with recorder.expect_error(f.InvalidMediaError):
        f.Image.from_base64(f"{MARKER}!")
    with recorder.expect_error(TypeError):
        await agent.run(["Bytes, not wrapped:", PNG])
    for data in (PNG[:5000] + PNG[-60:], b"%PDF-1.4 " + PNG[-60:], b"PK\3\4" + PNG[-60:]):
        with recorder.expect_error(f.InvalidMediaError):
            await agent.run(recorder.attach_file(data))
    with recorder.expect_error(f.InvalidMediaError):
        await agent.run(recorder.attach_file(media_type="audio/wav"))
    with recorder.expect_error(f.InvalidMediaError):
        await agent.run(recorder.attach_file(make_locked_pdf(), "locked.pdf", password=MARKER))
    with recorder.expect_error(f.MediaLimitError):
        await recorder.make_agent([], policy={"max_source_bytes": 100}).run(recorder.attach_file())
    with recorder.expect_error(f.UnsupportedModalityError):
        await recorder.make_agent(f.MockLLM([], image_support="no")).run(recorder.attach_file())


def make_locked_pdf():
    pypdf = pytest.importorskip("pypdf")
    writer = pypdf.PdfWriter(io.BytesIO(make_pdf([MARKER])))
    writer.encrypt("another password", algorithm="RC4-128")
    return writer.write(io.BytesIO())[1].getvalue()


async def trigger_fetch_errors(recorder):
    async def fail_fetch(url, max_bytes):
        raise OSError(url)

    for kind in ("denied", "loop", "page"):
        with recorder.expect_error(f.MediaFetchError):
            await recorder.make_agent([]).run(recorder.attach_url(kind))
    private = replace(recorder.policy.urls, allow_private_networks=False)
    for urls in (f.UrlPolicy(), private, f.UrlPolicy(fetcher=fail_fetch)):
        with recorder.expect_error(f.MediaFetchError):
            await recorder.make_agent([], policy={"urls": urls}).run(recorder.attach_url("png"))


async def trigger_provider_errors(recorder):
    faults = [
        (f.ProviderError, {"replies": lambda request: echo_request(request, 401)}),
        (f.ProviderError, {"replies": lambda request: echo_request(request, 500)}),
        (f.ProviderError, {"replies": lambda request: echo_request(request, 200)}),
        (f.ProviderError, {"replies": lambda request: TruncatedReply(abort=True)}),
        (
            f.MediaRejectedError,
            {"replies": lambda r: echo_request(r, 400, "Could not process image")},
        ),
        (f.MediaNotSeenError, {"drops_images": True}),
    ]
    for kind, behaviour in faults:
        with FakeServer(**behaviour) as vendor, recorder.expect_error(kind):
            await recorder.make_agent(make_provider(vendor.url)).run(recorder.attach_url("png"))
    with socket.socket() as unlistening_socket, recorder.expect_error(f.ProviderError):
        unlistening_socket.bind(("127.0.0.1", 0))
        await recorder.make_agent(
            make_provider(f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}")
        ).run(recorder.attach_file())
    with recorder.expect_error(f.OutputError):
        await recorder.make_agent(["No."] * 3, output_type=int).run(recorder.attach_file())


async def trigger_tool_errors(recorder):
    """Tool errors are sent to the model, and are therefore stored in the journal."""

    def raise_error(message):
        raise RuntimeError(message)

    screenshot = recorder.attach_file()
    bodies = {
        "absent": lambda: (recorder.directory / "absent.png").read_bytes(),
        "request": lambda: raise_error(f"403 for url 'https://api.invalid/v1?key={MARKER}'"),
        "dumping": lambda: raise_error(f"Cannot parse {PNG[:100] + PNG[-60:]}"),
        "raw": lambda: {"png": PNG},
        "quoting": lambda: int(base64.b64encode(PNG)[:3000]),
        "decoding": lambda: PNG.decode(),
        "broken": lambda: recorder.attach_file(PNG[:5000] + PNG[-60:], "broken.png"),
        "link": lambda: recorder.attach_url("denied"),
        "fine": lambda: f.ToolOutput("Here.", [screenshot, recorder.attach_url("png")]),
    }
    tools = [f.tool(name=name)(body) for name, body in bodies.items()] + [
        f.read(recorder.directory)
    ]
    calls = [f.ToolCall(name) for name in bodies]
    calls += [f.ToolCall("read", {"path": path}) for path in ("shot.png", "absent", "..")]
    result = await recorder.make_agent(model := f.MockLLM([calls, "ok"]), tools=tools).run("Go.")
    assert {m.name for m in result.messages if m.role == "tool" and m.success} == {"fine", "read"}
    recorder.record_values(result, result.messages, model.requests[-1], model.wire_messages)


async def extract_file_text(recorder):
    """Text extracted from a file reaches the model and appears in no other output."""

    def describe_image(request):
        return f"It reads {recorder.record_values(request) and MARKER}."

    class Scanner:
        action = "warn"

        def scan_image(self, image):
            return [recorder.record_values(f.Finding("WORD", text=MARKER), image)]

    model = f.MockLLM(["ok"], image_support="no")
    hooks = {"on_unsupported": describe_image, "ingest_hook_version": "1"}
    hooks["ingest_hook"] = lambda request: recorder.record_values(None, request)
    pii = f.PII("warn", extra_patterns=[f.Pattern("WORD", MARKER)])
    files = [
        recorder.attach_file(),
        recorder.attach_file(MARKER.encode(), "a.txt"),
        recorder.attach_file(make_pdf([MARKER]), "a.pdf"),
    ]
    agent = recorder.make_agent(model, policy=hooks, guardrails=[pii, Scanner()])
    recorder.record_values(await agent.run(files), pii)
    assert model.requests[0].turns[0].text.count(MARKER) == 3
    secret = f.SecretDetection(extra_patterns=[f.Pattern("WORD", MARKER)])
    assert (
        recorder.record_values(
            await recorder.make_agent([], guardrails=[secret]).run(files[1])
        ).status
        == "blocked"
    )


async def trigger_run_errors(recorder):
    @f.tool("client")
    def capture(): ...

    async def resume_concurrently(request):
        with recorder.expect_error(f.RunBusyError):
            await recorder.make_agent([]).resume("one")
        return f.ToolCall("capture")

    agent = recorder.make_agent([resume_concurrently], tools=[capture])
    recorder.record_values(await agent.run(recorder.attach_url("png"), run_id="one"))
    with recorder.expect_error(f.RunConflictError):
        await agent.run(recorder.attach_file(), run_id="one")
    with recorder.expect_error(f.RunStateError):
        await agent.submit_input("one", recorder.attach_file())
    with recorder.expect_error(f.InvalidToolResultError):
        wrong = recorder.record_values(
            f.ToolResult("capture", "wrong", parts=[recorder.attach_file()])
        )
        await agent.submit_tool_results("one", [wrong])
    with recorder.expect_error(f.RunNotFoundError):
        await agent.run(recorder.attach_file(), runs=["one"], tenant_id="other")
    with recorder.expect_error(f.ConversationNotFoundError):
        await agent.store.get_conversation("one")


async def trigger_store_errors(recorder):
    class CorruptingBlobStore(f.InMemoryBlobStore):
        async def get(self, key):
            return PNG[::-1] + PNG[-60:]

    class FailingBlobStore(f.InMemoryBlobStore):
        async def put(self, key, data, *, media_type):
            raise OSError(f"Cannot write https://key-{MARKER}@bucket.invalid/?{MARKER}")

    agent = recorder.make_agent(["ok"], blob_store=CorruptingBlobStore())
    [ref] = (await agent.run(recorder.attach_file(), tenant_id="t")).messages[0].media
    with recorder.expect_error(f.BlobIntegrityError):
        await agent.blobs.read(ref, tenant_id="t")
    await agent.blobs.purge(ref, tenant_id="t")
    with recorder.expect_error(f.BlobNotFoundError):
        await agent.blobs.read(ref, tenant_id="t")
    with recorder.expect_error(f.StoreError):
        await recorder.make_agent([], blob_store=FailingBlobStore()).run(
            recorder.attach_file(), tenant_id="u"
        )
    with recorder.expect_error(f.StoreError):
        await recorder.make_agent([], database_url=f"sqlite:///{recorder.directory}/shot.png").run(
            "Go."
        )
    with socket.socket() as unlistening_socket, recorder.expect_error(f.StoreError):
        unlistening_socket.bind(("127.0.0.1", 0))
        url = f"postgresql://me:{MARKER}@127.0.0.1:{unlistening_socket.getsockname()[1]}/db?connect_timeout=2"
        await recorder.make_agent([], database_url=url).run("Go.")
    async with f.RunStore(newer := f"sqlite:///{recorder.directory}/newer.db"):
        pass
    with closing(sqlite3.connect(recorder.directory / "newer.db")) as db, db:
        db.execute("UPDATE foveate_store SET version = 999")
    with recorder.expect_error(f.SchemaOutOfDateError):
        await recorder.make_agent([], database_url=newer).run("Go.")


async def trigger_dependency_errors(recorder):
    server = f.MCPServer("s", command=[recorder.directory / "absent", MARKER], env={"KEY": MARKER})
    with recorder.expect_error(f.MCPServerError):
        await recorder.make_agent([], tools=[recorder.record_values(server)]).run(
            recorder.attach_file()
        )
    with pytest.MonkeyPatch.context() as patch, recorder.expect_error(f.MissingExtraError):
        patch.setitem(sys.modules, "psycopg", None)
        await recorder.make_agent([], database_url=f"postgresql://me:{MARKER}@127.0.0.1/db").run(
            "Go."
        )
    with recorder.expect_error(f.UnpricedModelError):
        await recorder.make_agent([], budget=f.Budget(max_cost_usd=1)).run(recorder.attach_file())


async def test_no_error_leaks_the_marker(recorder):
    for module in ("mcp", "psycopg"):
        pytest.importorskip(module)
    for scenario in (
        trigger_input_errors,
        trigger_fetch_errors,
        trigger_provider_errors,
        trigger_tool_errors,
        extract_file_text,
        trigger_run_errors,
        trigger_store_errors,
        trigger_dependency_errors,
    ):
        await scenario(recorder)
    public = {getattr(f, name) for name in f.__all__ if name.endswith("Error")}
    assert public - recorder.raised == {f.FoveateError}
    recorder.assert_no_leaks()
