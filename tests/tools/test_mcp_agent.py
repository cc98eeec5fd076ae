"""Tests of MCP servers in an agent, with assertions on the requests that the vendor receives."""

import base64
import hashlib
import io
import json
import sys
import threading
import wave
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from foveate import Agent, MCPServer, MCPServerError, MockLLM, ToolCall, ToolOutput
from foveate.llm import AnthropicProvider, GeminiProvider, OpenAIProvider, OpenAIResponsesProvider
from tests.media.samples import encode_image, is_near, make_noise, make_pdf, make_quadrants
from tests.support import find_program, get_shared_path
from tests.support.fake_server import FakeServer, ScriptedReply
from tests.tools.helpers import HEADERS, IMAGE_TOOL, STDIO_OPTIONS, is_running, run_http_server

pytest.importorskip("mcp", reason="needs the mcp extra")
PROVIDERS = {
    "anthropic": lambda url: AnthropicProvider("claude-sonnet-4-6", api_key="k", base_url=url),
    "chat": lambda url: OpenAIProvider("gpt-4o", api_key="k", base_url=url),
    "responses": lambda url: OpenAIResponsesProvider("gpt-5", api_key="k", base_url=url),
    "gemini": lambda url: GeminiProvider("gemini-3-pro-preview", api_key="k", base_url=url),
}
all_api_formats = pytest.mark.parametrize("api_format", PROVIDERS)


async def run_agent(server, *steps, api_format="anthropic"):
    """Script the tool calls of each step, and return the run result and the last request."""
    replies = [
        ScriptedReply(calls=[(f"{server.name}__{n}", a) for n, a in calls]) for calls in steps
    ]
    with FakeServer(replies) as vendor:
        async with Agent(PROVIDERS[api_format](vendor.url), tools=[server]) as agent:
            result = await agent.run("Go.")
    assert result.status == "success"
    assert [request.error for request in vendor.requests] == [None] * (len(steps) + 1)
    return result, vendor.requests[-1]


def get_tool_results(run):
    return [message for message in run.messages if message.role == "tool"]


@pytest.fixture(scope="module")
def result_server(tmp_path_factory):
    with run_http_server("stateless", tmp_path_factory.mktemp("mcp")) as server:
        yield server


@pytest.fixture
def make_server(result_server):
    """A factory for an `MCPServer` whose tool `get_result` returns the specified result."""

    def set_result(**result):
        (result_server.cwd / "result.json").write_text(json.dumps(result))
        return MCPServer("s", url=result_server.url, headers=HEADERS, tools=["get_result"])

    return set_result


def encode_base64(data):
    return base64.b64encode(data).decode()


def make_image_block(data, media_type="image/png"):
    return {"type": "image", "data": encode_base64(data), "mimeType": media_type}


@all_api_formats
async def test_image_block_is_sent_as_an_image_of_its_tool_call(make_server, api_format):
    png = encode_image(make_noise(320, 320))
    assert len(png) > 300_000
    run, request = await run_agent(
        make_server(content=[make_image_block(png)]), [("get_result", {})], api_format=api_format
    )
    [result], [image] = get_tool_results(run), request.images
    assert image.bytes == png and result.media[0].id in request.text
    assert image.in_tool_result or request.body.count(result.call_id.encode()) >= 3
    assert len(request.text) < 1000 and request.body.count(encode_base64(png)[:200].encode()) == 1


async def test_data_uris_in_structured_content_become_images_in_order(make_server):
    pngs = [encode_image(make_noise(40, 40, seed)) for seed in range(4)]
    *uris, last = (f"data:image/png;base64,{encode_base64(png)}" for png in pngs)
    server = make_server(content=[], structuredContent={"pages": uris, "note": f"see {last}"})
    run, request = await run_agent(server, [("get_result", {})])
    assert [image.bytes for image in request.images] == pngs
    assert json.loads(get_tool_results(run)[0].text) == {
        "pages": ["[attachment 1]", "[attachment 2]", "[attachment 3]"],
        "note": "see [attachment 4]",
    }


@pytest.mark.parametrize(("api_format", "supports_audio"), [("gemini", True), ("anthropic", False)])
async def test_every_block_of_a_mixed_result_is_represented(
    make_server, api_format, supports_audio
):
    with wave.open(wav := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(b"\0\x10\0\xf0" * 4000)
    server = make_server(
        content=[
            {"type": "text", "text": "Here it all is."},
            {
                "type": "resource",
                "resource": {"uri": "demo://q3.pdf", "blob": encode_base64(make_pdf(["Q3"]))},
            },
            {"type": "audio", "data": encode_base64(wav.getvalue()), "mimeType": "audio/wav"},
            {"type": "resource_link", "name": "Sales", "mimeType": "text/csv", "uri": "demo://s"},
        ]
    )
    run, request = await run_agent(server, [("get_result", {})], api_format=api_format)
    assert all(text in request.text for text in ("Here it all is.", "Sales, text/csv] demo://s"))
    assert (len(request.pdfs), len(request.audio)) == (1, supports_audio)
    audio_id = get_tool_results(run)[0].media[1].id
    assert (
        f"{audio_id} is not shown, as this model cannot take it" in request.text
    ) is not supports_audio
    assert (
        any(n.media_id == audio_id and n.code == "unsupported" for n in run.notices)
        != supports_audio
    )


@pytest.mark.parametrize("is_error", [False, True])
async def test_wrong_media_type_is_corrected_and_corrupt_image_becomes_placeholder(
    make_server, is_error
):
    png = encode_image(make_noise(64, 64))
    server = make_server(
        content=[make_image_block(png[:2000]), make_image_block(png, "image/jpeg")],
        isError=is_error,
    )
    run, request = await run_agent(server, [("get_result", {})])
    assert get_tool_results(run)[0].success is not is_error
    assert [(image.media_type, image.bytes) for image in request.images] == [("image/png", png)]
    assert "could not be used" in request.text and "unusable" in {n.code for n in run.notices}


async def assert_model_receives_large_image(server):
    run, request = await run_agent(server, [(IMAGE_TOOL, {"side": 1900})])
    assert get_tool_results(run)[0].media[0].size > 10 * 2**20
    assert len(request.images) == 1 and len(request.text) < 1000


@pytest.mark.slow
async def test_ten_megabyte_image_reaches_the_model_over_stdio():
    await assert_model_receives_large_image(MCPServer("s", **STDIO_OPTIONS))


@pytest.mark.slow
async def test_ten_megabyte_image_reaches_the_model_over_http(http_server):
    await assert_model_receives_large_image(MCPServer("s", url=http_server.url, headers=HEADERS))


@pytest.mark.slow
async def test_server_crash_or_timeout_fails_the_call_but_not_the_run():
    server = MCPServer("s", **STDIO_OPTIONS, call_timeout=10)
    run, _ = await run_agent(
        server, *([(name, {})] for name in ("exit_process", "block_event_loop", "process_id"))
    )
    crashed, timed_out, succeeded = get_tool_results(run)
    assert (crashed.success, timed_out.success, succeeded.success) == (False, False, True)
    assert "disconnected" in crashed.text and "timed out after 10 s" in timed_out.text


async def test_server_start_failure_raises_before_any_model_request():
    model = MockLLM([])
    async with Agent(model, tools=[MCPServer("s", command=[sys.executable, "-c", ""])]) as agent:
        with pytest.raises(MCPServerError, match="show_stderr"):
            await agent.run("Go.")
    assert model.calls_made == 0


@pytest.mark.slow
async def test_sync_and_async_runs_share_one_process_until_aclose():
    model = MockLLM([ToolCall("s__process_id"), "done"] * 4)
    agent = Agent(model, tools=[MCPServer("s", **STDIO_OPTIONS)])
    runs = [agent.run_sync("One."), agent.run_sync("Two."), await agent.run("Three.")]
    [first] = {int(get_tool_results(run)[0].text) for run in runs}
    await agent.aclose()
    assert not is_running(first)
    async with agent:
        second = int(get_tool_results(agent.run_sync("Four."))[0].text)
    assert second != first and not is_running(second)


async def test_hooks_and_approval_apply_to_mcp_tools(result_server):
    def remove_image(context):
        assert isinstance(context.result, ToolOutput) and len(context.result.parts) == 1
        return "No image."

    server = MCPServer("s", url=result_server.url, headers=HEADERS, approval=[IMAGE_TOOL])
    model = MockLLM([ToolCall(f"s__{IMAGE_TOOL}", {"side": 40}), "done"])
    async with Agent(model, tools=[server], tool_result_transform=remove_image) as agent:
        paused = await agent.run("Go.")
        assert paused.status == "waiting_approval"
        await agent.submit_approval(paused.run_id, True)
    assert model.requests[-1].turns[-1].contents == ["No image."]


@all_api_formats
@pytest.mark.slow
async def test_results_of_the_everything_server_reach_the_model(api_format):
    server = MCPServer("all", command=[find_program("mcp-server-everything"), "stdio"])
    calls = [
        ("get-tiny-image", {}),
        ("get-annotated-message", {"messageType": "success", "includeImage": True}),
        ("get-resource-links", {"count": 2}),
        ("get-resource-reference", {"resourceType": "Blob", "resourceId": 2}),
        ("get-structured-content", {"location": "Chicago"}),
    ]
    run, request = await run_agent(server, calls, api_format=api_format)
    assert [result.success for result in get_tool_results(run)] == [True] * 5
    assert len(request.images) == 2 and request.text.count("[link: ") == 2
    assert "base64 blob" in request.text and request.text.count("temperature") == 1
    assert "iVBOR" not in request.text


@pytest.mark.parametrize("name", ["iphone-gps.heic", "rgb24.bmp", "star.svg", "london.jpg"])
@pytest.mark.slow
async def test_filesystem_server_image_is_detected_from_its_bytes(name):
    path = get_shared_path(f"corpus/{name}")
    server = MCPServer("files", command=[find_program("mcp-server-filesystem"), path.parent])
    calls = [("read_media_file", {"path": str(file)}) for file in (path, path.with_name("absent"))]
    run, request = await run_agent(server, calls)
    existing, missing = sorted(get_tool_results(run), key=lambda result: not result.success)
    assert existing.media[0].sha256 == hashlib.sha256(path.read_bytes()).hexdigest()
    assert existing.text == "[attachment 1]" and not missing.success
    [image] = request.images
    assert image.media_type in ("image/jpeg", "image/png") and not image.open().getexif()


@all_api_formats
@pytest.mark.slow
async def test_filesystem_server_heic_is_converted_for_each_api_format(tmp_path, api_format):
    heif = pytest.importorskip("pillow_heif", reason="needs the heic extra")
    heif.from_pillow(make_quadrants()).save(path := tmp_path / "photo.heic")
    server = MCPServer("files", command=[find_program("mcp-server-filesystem"), tmp_path])
    _, request = await run_agent(
        server, [("read_media_file", {"path": str(path)})], api_format=api_format
    )
    assert is_near(request.images[0].open().convert("RGB").getpixel((10, 10)), (255, 0, 0))


@pytest.fixture
def page_url():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(b"<title>Teal</title><body style='background:#008080'>")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.mark.slow
async def test_playwright_screenshot_reaches_the_model(page_url, tmp_path):
    disabled_features = ["gpu", "quic", "background-networking", "component-update", "sync"]
    flags = ["--no-first-run", *(f"--disable-{feature}" for feature in disabled_features)]
    flags.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    (tmp_path / "pw.json").write_text(json.dumps({"browser": {"launchOptions": {"args": flags}}}))
    command = [find_program("playwright-mcp"), "--headless", "--isolated", "--no-sandbox"]
    command += ["--executable-path", find_program("chromium"), "--config", "pw.json"]
    server = MCPServer("browser", command=command, cwd=tmp_path)
    steps = [("browser_navigate", {"url": page_url})], [("browser_take_screenshot", {})]
    run, request = await run_agent(server, *steps)
    assert [result.success for result in get_tool_results(run)] == [True, True]
    [image] = request.images
    assert "Teal" in request.text and image.in_tool_result and min(image.size) > 400
    assert is_near(image.open().convert("RGB").getpixel((300, 300)), (0, 128, 128))


@all_api_formats
@pytest.mark.slow
async def test_playwright_tool_schemas_are_valid_for_each_api_format(tmp_path, api_format):
    server = MCPServer("browser", command=[find_program("playwright-mcp")], cwd=tmp_path)
    _, request = await run_agent(server, api_format=api_format)
    assert "browser__browser_click" in request.tools


@pytest.mark.slow
async def test_calls_to_one_server_execute_in_order():
    calls = [("type_text", {"text": text}) for text in ("abc", "def")]
    result, _ = await run_agent(MCPServer("own", **STDIO_OPTIONS), calls)
    assert "abcdef" in get_tool_results(result)[-1].text
