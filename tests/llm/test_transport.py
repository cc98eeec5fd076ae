"""Tests of retries, timeouts, proxies and secret handling, over real loopback sockets."""

import asyncio
import base64
import os
import pickle
import socket
import ssl
import subprocess
import sys
import traceback
from contextlib import asynccontextmanager, suppress

import pytest
import trustme
from aiohttp import web

from foveate.core.errors import ProviderError, Refusal
from foveate.llm import Media, OpenAIProvider, http_provider
from tests.llm.common import (
    IMAGE,
    MODEL_BY_API_FORMAT,
    collect_events,
    join_deltas,
    make_request,
    queue_replies,
)
from tests.support.fake_server import ErrorReply, StalledReply, TruncatedReply

for_each_api_format = pytest.mark.parametrize("api_format", MODEL_BY_API_FORMAT)
API_KEY = "a-key-that-must-not-show"
OK_RESPONSE = {"choices": [{"message": {"content": "ok"}, "finish_reason": "stop"}]}


def get_events_after_last_retry(events):
    last_index = max(
        index for index, event in enumerate(events) if getattr(event, "type", "") == "retry"
    )
    return events[last_index + 1 :]


@asynccontextmanager
async def serve_handler(handler, tls=None):
    runner = web.ServerRunner(web.Server(handler), shutdown_timeout=0.05)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    yield f"{'https' if tls else 'http'}://127.0.0.1:{runner.addresses[0][1]}"
    await runner.cleanup()


async def respond_ok(request):
    if "upgrade" in request.headers:
        await (websocket := web.WebSocketResponse()).prepare(request)
        item = {"type": "message", "content": [{"text": "ok over a WebSocket"}]}
        async for _ in websocket:
            await websocket.send_json(
                {"type": "response.completed", "response": {"output": [item]}}
            )
        return websocket
    await request.content.read()
    return web.json_response(OK_RESPONSE)


@pytest.fixture
def retry_delays(monkeypatch):
    """Record the delays between attempts instead of sleeping."""
    delays, sleep = [], asyncio.sleep

    async def record_delay(seconds):
        delays.append(seconds)
        await sleep(0)

    monkeypatch.setattr(http_provider, "sleep", record_delay)
    return delays


@for_each_api_format
@pytest.mark.parametrize(
    "error_reply",
    [
        ErrorReply(429),
        ErrorReply(500),
        ErrorReply(529),
        ErrorReply(200),
        TruncatedReply(),
        TruncatedReply(1),
        TruncatedReply(0),
        TruncatedReply(abort=True),
    ],
    ids=lambda error_reply: repr(error_reply)[:24] + "abort" * getattr(error_reply, "abort", 0),
)
async def test_transient_error_is_retried_with_same_body(server, api_format, error_reply):
    queue_replies(server, error_reply, "The whole answer.")
    events = await collect_events(api_format)
    assert (
        events[-1].parts
        == (join_deltas(get_events_after_last_retry(events)),)
        == ("The whole answer.",)
    )
    first, second = server.requests
    assert first.body == second.body


@for_each_api_format
async def test_truncated_stream_raises_after_retries(server, api_format):
    server.replies = lambda request: TruncatedReply(1)
    with pytest.raises(ProviderError, match="ended before the answer was complete"):
        await collect_events(api_format, max_retries=2)
    assert len(server.requests) == 3


@pytest.mark.parametrize(
    "stalled_reply",
    [StalledReply(), StalledReply(TruncatedReply())],
    ids=["before headers", "mid-stream"],
)
async def test_stalled_response_times_out_and_is_retried(server, stalled_reply, retry_delays):
    server.replies = lambda request: stalled_reply
    with pytest.raises(ProviderError, match="Increase `timeout`"):
        await collect_events("chat", timeout=0.3, max_retries=1)
    # Count the client's retries, because a busy server may not have read both requests yet.
    assert len(retry_delays) == 1


async def test_backoff_doubles_and_retry_after_overrides_it(server, retry_delays, monkeypatch):
    monkeypatch.setattr(http_provider, "INITIAL_BACKOFF_SECONDS", 0.5)
    queue_replies(
        server, ErrorReply(), ErrorReply(), ErrorReply(429, headers={"retry-after": "17"})
    )
    await collect_events("anthropic")
    assert 0.375 <= retry_delays[0] <= 0.5 < retry_delays[1] <= 1
    assert len(retry_delays) == 3 and 17 < retry_delays[2] <= 17 * 1.25


@pytest.mark.parametrize(
    "error_reply",
    [
        ErrorReply(400),
        ErrorReply(429, code="insufficient_quota"),
        ErrorReply(429, headers={"retry-after": "3600"}),
    ],
)
async def test_permanent_error_is_not_retried(server, error_reply):
    queue_replies(server, error_reply)
    with pytest.raises(ProviderError) as caught:
        await collect_events("chat")
    assert (caught.value.status_code, len(server.requests)) == (error_reply.status, 1)


async def test_content_rejection_with_status_500_is_not_retried(server):
    queue_replies(server, ErrorReply(500, "image input is not supported"))
    with pytest.raises(ProviderError) as caught:
        await collect_events("chat", make_request(IMAGE))
    assert (caught.value.refusal, len(server.requests)) == (Refusal("modality", None, "image"), 1)
    assert pickle.loads(pickle.dumps(caught.value)).refusal == caught.value.refusal


@for_each_api_format
async def test_error_and_repr_contain_no_secret(server, api_format):
    echoed_text = f"Wrong key {API_KEY}, token gateway-token-1, image {IMAGE.base64.decode()}"
    queue_replies(server, ErrorReply(401, echoed_text, code=API_KEY))
    with pytest.raises(ProviderError, match="Check the API key") as caught:
        await collect_events(
            api_format,
            make_request(IMAGE),
            api_key=API_KEY,
            headers={"X-Gate": "Bearer gateway-token-1"},
        )
    provider = OpenAIProvider("m", api_key=API_KEY, base_url=server.url.replace("//", "//me:pw-1@"))
    exposed_text = f"{caught.value!r} {vars(caught.value)} {provider!r} {provider.known_profile}"
    for secret in API_KEY, "gateway-token-1", "pw-1", IMAGE.base64[:20].decode():
        assert secret not in exposed_text
    assert caught.value.__context__ is caught.value.__cause__ is None


async def test_connection_error_omits_url_path_and_query():
    with socket.socket() as unlistened_socket:
        unlistened_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unlistened_socket.getsockname()[1]}"
        url = f"http://{address}/account-7/v1?sig=s3cret"
        with pytest.raises(ProviderError, match=f"cannot connect to {address}") as caught:
            await collect_events("chat", base_url=url, max_retries=0)
    printed = "".join(traceback.format_exception(caught.value))
    assert "account-7" not in printed and "s3cret" not in printed


async def test_api_key_with_newline_is_rejected(server):
    with pytest.raises(ProviderError, match="Check the API key") as caught:
        await collect_events("chat", api_key=f"{API_KEY}\r\nX-More: 1")
    assert API_KEY not in str(caught.value) and not server.requests


async def test_redirect_is_not_followed(server):
    async def respond_with_redirect(request):
        return web.Response(status=307, headers={"location": f"{server.url}/v1/messages"})

    async with serve_handler(respond_with_redirect) as url:
        with pytest.raises(ProviderError, match="redirect"):
            await collect_events("anthropic", base_url=url)
    assert not server.requests


async def test_html_response_raises():
    async def respond_with_html(request):
        return web.Response(text="<html>Sign in to the network</html>")

    async with serve_handler(respond_with_html) as url:
        with pytest.raises(ProviderError, match="base_url"):
            await collect_events("chat", base_url=url, max_retries=0)


async def test_large_body_is_sent_intact():
    received = []

    async def record_body(request):
        received.append((await request.content.read(), request.content_length))
        return web.json_response(OK_RESPONSE)

    sizes = 10, 40_000, 900_000, 10, 300_000
    parts = [Media("image", "image/png", base64.b64encode(os.urandom(size)), "i") for size in sizes]
    request = make_request(*parts, "é" * 400_000)
    async with serve_handler(record_body) as url, OpenAIProvider("m", base_url=url) as provider:
        assert join_deltas([event async for event in provider.stream(request)]) == "ok"
    body = b"".join(provider.codec.encode(request))
    assert received == [(body, len(body))]


async def test_providers_share_one_connection_until_the_last_is_closed():
    connections = []

    async def record_connection(request):
        connections.append(request.transport)
        return await respond_ok(request)

    async with serve_handler(record_connection) as url:
        async with OpenAIProvider("m", base_url=url) as provider:
            assert [event async for event in provider.stream(make_request())]
            await collect_events("chat", base_url=url)
            await collect_events("chat", base_url=url)
        assert len(set(connections)) == 1
        while not connections[0].is_closing():
            await asyncio.sleep(0.01)


def test_unclosed_provider_works_on_multiple_loops_without_warnings(server):
    program = """
import asyncio
from foveate.llm import Request, Turn, resolve_provider
provider = resolve_provider("openai:gpt-5.4")
async def send_request():
    print([e async for e in provider.stream(Request([Turn("user", ("Hi",))]))][-1].parts[0])
asyncio.run(send_request())
loop = asyncio.new_event_loop()
loop.run_until_complete(send_request())
loop.close()
asyncio.run(send_request())
asyncio.new_event_loop().run_until_complete(send_request())
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (process.stdout.split(), process.stderr) == (["ok"] * 4, "")


@pytest.fixture
async def https_url(tmp_path, monkeypatch):
    """Start an HTTPS server, add its CA to SSL_CERT_FILE, and yield its URL."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    async with serve_handler(respond_ok, context) as url:
        yield url


@pytest.fixture
async def proxy_requests(https_url, monkeypatch):
    """Start an HTTPS_PROXY that tunnels to `https_url`, and yield its CONNECT requests."""
    connect_requests = []

    async def copy_stream(reader, writer):
        with suppress(OSError):
            while data := await reader.read(2**16):
                writer.write(data)
        writer.close()

    async def handle_connect(reader, writer):
        connect_requests.append((await reader.readuntil(b"\r\n\r\n")).decode())
        upstream = await asyncio.open_connection("127.0.0.1", int(https_url.rpartition(":")[2]))
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(copy_stream(reader, upstream[1]), copy_stream(upstream[0], writer))

    proxy = await asyncio.start_server(handle_connect, "127.0.0.1", 0)
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:pw@127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
    yield connect_requests
    proxy.close()


async def test_https_proxy_is_used_and_does_not_receive_api_key(https_url, proxy_requests):
    assert join_deltas(await collect_events("chat", base_url=https_url, api_key=API_KEY)) == "ok"
    (connect_request,) = proxy_requests
    assert connect_request.startswith(f"CONNECT {https_url.removeprefix('https://')} ")
    assert base64.b64encode(b"me:pw").decode() in connect_request and API_KEY not in connect_request


async def test_websocket_uses_tls_and_proxy(https_url, proxy_requests):
    events = await collect_events(
        "responses", base_url=https_url, api_key=API_KEY, incremental=True
    )
    (connect_request,) = proxy_requests
    assert join_deltas(events) == "ok over a WebSocket" and API_KEY not in connect_request


async def test_no_proxy_bypasses_proxy(https_url, proxy_requests, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert (join_deltas(await collect_events("chat", base_url=https_url)), proxy_requests) == (
        "ok",
        [],
    )


async def test_untrusted_certificate_raises_without_retry(https_url, monkeypatch, retry_delays):
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(ProviderError, match="SSL_CERT_FILE"):
        await collect_events("chat", base_url=https_url)
    assert retry_delays == []


FORK_PROGRAM = """
import asyncio, gc, os, sys
from foveate.core.request import request_reply
from foveate.llm import Request, Turn, resolve_provider

provider = resolve_provider("openai:m", api_key=lambda: "key", max_retries=0, timeout=20)

async def send_request():
    print((await request_reply(provider, Request([Turn("user", ("Hi",))]))).text, flush=True)

loop = asyncio.new_event_loop()
loop.run_until_complete(send_request())
if os.fork() == 0:
    asyncio.run(send_request())
    gc.collect()
    sys.exit()
assert os.wait()[1] == 0
loop.run_until_complete(send_request())
"""


@pytest.mark.slow
def test_provider_works_in_parent_and_child_after_fork(server):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORK_PROGRAM]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.stdout.split(), process.stderr) == (["ok"] * 3, "")
