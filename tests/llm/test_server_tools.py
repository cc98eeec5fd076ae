"""The vendors' search, fetch and code tools, with recorded and synthetic replies."""

import base64
import json
import re

import pytest

from foveate import (
    PII,
    Agent,
    Budget,
    CodeExecution,
    ComputerTool,
    MockLLM,
    ModelPricing,
    PriceTable,
    ServerToolCall,
    ServerToolResult,
    ToolOutput,
    UnsupportedModalityError,
    WebFetch,
    WebSearch,
    attach,
    tool,
)
from foveate.llm import FallbackProvider, resolve_provider
from tests.llm.common import make_image_bytes, make_pdf_bytes
from tests.llm.recordings import get_model_name
from tests.llm.test_requests import matches_sdk_types
from tests.support import get_shared_path
from tests.support.computer import FakeComputer
from tests.support.fake_server import ErrorReply, VerbatimReply

CLAUDE, GPT, GEMINI = "anthropic:claude-sonnet-4-6", "openai:gpt-5.4", "gemini:gemini-3.5-flash"
PDF = make_pdf_bytes()
PDF_BASE64 = base64.b64encode(PDF).decode()
FETCH_CALL = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_fetch", "input": {}}
PDF_SOURCE = {"type": "base64", "media_type": "application/pdf", "data": PDF_BASE64}
FETCH_RESULT = {
    "type": "web_fetch_tool_result",
    "tool_use_id": "srvtoolu_1",
    "content": {
        "type": "web_fetch_result",
        "url": "https://example.com/a.pdf",
        "content": {"type": "document", "source": PDF_SOURCE},
    },
}
TEXT = {"type": "text", "text": "Done."}
# Each row has the vendor prefix, the tools, and the searches that the first run is charged for.
RECORDINGS = {
    "anthropic/web_search_stream": ("anthropic", [WebSearch()], 2),
    "anthropic/pause_turn_stream": ("anthropic", [WebSearch()], 15),
    "anthropic/web_fetch_filtered": ("anthropic", [WebSearch(), WebFetch()], 0),
    "anthropic/code_execution_file": ("anthropic", [CodeExecution()], 0),
    "anthropic/citations": ("anthropic", [], 0),
    "openai_responses/web_search_stream": ("openai", [WebSearch()], 2),
    "openai_responses/code_interpreter_stream": ("openai", [CodeExecution()], 0),
    "gemini/web_search_stream": ("gemini", [WebSearch()], 1),
    "gemini/code_execution_stream": ("gemini", [CodeExecution()], 0),
    "gemini/server_and_function_tools": ("gemini", [WebSearch(), "calculator"], 1),
}


@tool
def calculator(expression: str) -> int:
    return 4


class AnySignature:
    def __contains__(self, signature):
        return True


def make_claude_reply(*content, stop_reason="end_turn", **fields):
    usage = {"input_tokens": 5000, "output_tokens": 100}
    return VerbatimReply({"content": content, "stop_reason": stop_reason, "usage": usage} | fields)


def load_exchanges(name):
    exchanges = json.loads(get_shared_path(f"wire/platforms/{name}.json").read_bytes())["exchanges"]
    return [exchange for exchange in exchanges if "/files" not in exchange["url"]]


def list_parts(result, part_class):
    return [p for message in result.messages for p in message.parts if isinstance(p, part_class)]


def assert_accepted(server):
    assert [request.error for request in server.requests if request.error] == []


async def replay_recording(vendor, name, **options):
    """Run one turn for each recorded answer, and one more. Return the agent and the results."""
    prefix, tools, _ = RECORDINGS[name]
    exchanges = load_exchanges(name)
    server = vendor(
        [VerbatimReply(exchange["response"]) for exchange in exchanges],
        trusts=AnySignature(),
        context_window=2_000_000,
    )
    server.files["cfile_68dd9381192c81918f24ee3f0294cce6"] = make_image_bytes()
    tools = [calculator if item == "calculator" else item for item in tools]
    agent = Agent(f"{prefix}:{get_model_name(exchanges[0])}", tools=tools, **options)
    results = [await agent.run("Go.")]
    while len(server.requests) <= len(exchanges):
        results.append(await agent.run("Go on.", runs=results[-1].runs))
    assert_accepted(server)
    assert {result.status for result in results} == {"success"}
    return server, agent, results


@pytest.mark.parametrize("name", RECORDINGS)
async def test_recording_is_replayed_to_its_issuer_and_as_text_to_others(vendor, name):
    server, agent, results = await replay_recording(vendor, name)
    first = results[0]
    assert first.usage.web_searches == RECORDINGS[name][2]
    assert not [notice for notice in first.notices if notice.code == "unknown_content"]
    assert list_parts(first, ServerToolResult) or name == "anthropic/citations"
    assert bool(first.citations) is bool(re.search("search|citations|pause|function", name))
    assert all(0 <= c.start < c.end <= len(first.answer) for c in first.citations)
    recorded = json.dumps(load_exchanges(name)[0]["response"])
    pattern = r'(?:encrypted_content|encrypted_index|thoughtSignature)\\?": ?\\?"(E[\w+/=]{40})'
    for opaque_value in re.findall(pattern, recorded):
        assert opaque_value.encode() in server.requests[-1].body
    for model in CLAUDE.replace("sonnet", "opus"), GPT, GEMINI:
        other_server = vendor()
        await agent.with_options(provider=model, tools=[]).run("Go on.", runs=results[-1].runs)
        assert_accepted(other_server)
        text = other_server.requests[-1].text
        assert all(c.url in text for c in first.citations if c.url)
        assert all(part.text[:200] in text for part in list_parts(first, ServerToolResult))


@pytest.mark.slow  # Importing the vendors' SDKs takes several seconds.
@pytest.mark.parametrize("name", RECORDINGS)
async def test_replayed_recording_matches_the_sdk_types(vendor, name):
    server, _, _ = await replay_recording(vendor, name)
    assert matches_sdk_types(server.requests[-1])


async def test_recorded_image_generation_becomes_an_attachment_and_is_replayed(vendor):
    [exchange] = load_exchanges("openai_responses/image_generation_stream")
    server = vendor([VerbatimReply(exchange["response"])])
    agent = Agent(issuer := "openai-responses:gpt-4.1")
    result = await agent.run("Draw a word.")
    assert [ref.media_type for ref in result.parts] == ["image/jpeg"]
    assert "/9j/" not in repr(result.messages)
    for model in issuer, CLAUDE, GEMINI:
        await agent.with_options(provider=model).run("Go on.", runs=result.runs)
        assert_accepted(server)
        assert len(server.requests[-1].images) == 1


def test_tool_class_is_rejected_with_the_remedy():
    with pytest.raises(TypeError, match=r"Pass an instance: WebSearch\("):
        Agent(MockLLM([]), tools=[WebSearch])


async def test_paused_turn_is_resent_unchanged(vendor):
    name = "anthropic/pause_turn_stream"
    server, _, _ = await replay_recording(vendor, name)
    first, second = load_exchanges(name)
    events = map(json.loads, re.findall(r"^data: (.*)", first["response"], re.M))
    received = [event["content_block"] for event in events if "content_block" in event]
    recorded = second["request"]["messages"][-1]["content"]
    sent = server.requests[1].json["messages"][-1]["content"]
    # The recorded request has normalised punctuation, so results are compared with the response.
    for block, received_block, recorded_block in zip(sent, received, recorded, strict=True):
        if block["type"] == "web_search_tool_result":
            assert block == received_block
        else:
            assert block.get("input") == recorded_block.get("input")
            assert block.get("signature") == recorded_block.get("signature")


async def test_container_is_resent_until_it_expires(vendor):
    server, agent, results = await replay_recording(vendor, "anthropic/code_execution_file")
    container = "container_01EG1LKXFPoQJ9tpbsZ1dh74"
    assert [request.json.get("container") for request in server.requests[:2]] == [None, container]
    server.limits.expired_containers = [container]
    assert (await agent.run("Again.", runs=results[-1].runs)).status == "success"
    assert "container" not in server.requests[-1].json


async def test_openai_code_files_become_attachments_and_the_container_is_charged(vendor):
    server, agent, results = await replay_recording(
        vendor, "openai_responses/code_interpreter_stream"
    )
    assert [ref.name for ref in results[0].parts] == [None, "y_eq_x_squared_plot.png"]
    assert results[0].usage.code_containers == 1
    assert "iVBORw0KGgo" not in repr(results[0].messages)
    [item] = [i for i in server.requests[-1].json["input"] if i["type"] == "code_interpreter_call"]
    assert item["outputs"][0]["url"].startswith("data:image/")
    server.limits.expired_containers = [item["container_id"]]
    assert (await agent.run("Again.", runs=results[-1].runs)).status == "success"
    assert "import numpy" in server.requests[-1].text


async def test_gemini_byte_offsets_become_character_offsets(vendor):
    name = "gemini/web_search_stream"
    _, _, [result, *_] = await replay_recording(vendor, name)
    last_event = json.loads(
        re.findall(r"^data: (.*)", load_exchanges(name)[0]["response"], re.M)[-1]
    )
    supports = last_event["candidates"][0]["groundingMetadata"]["groundingSupports"]
    assert not result.answer.isascii()
    assert {result.answer[c.start : c.end] for c in result.citations} == {
        support["segment"]["text"] for support in supports
    }


async def test_recorded_computer_use_preview_is_replayed(vendor):
    exchanges = load_exchanges("openai_responses/computer_use_preview")
    server = vendor([VerbatimReply(exchange["response"]) for exchange in exchanges])
    computer = FakeComputer((1024, 768))
    model = f"openai:{get_model_name(exchanges[0])}"
    await Agent(model, tools=[ComputerTool(computer, settle_seconds=0)]).run("Save.")
    assert_accepted(server)
    assert server.requests[0].json["tools"][0]["type"] == "computer_use_preview"
    assert computer.calls == [("click_button", 438, 431, "left", 1)]


@pytest.mark.parametrize("uses_extra_body", [False, True])
async def test_fetched_pdf_is_an_attachment_that_purge_removes(server, tmp_path, uses_extra_body):
    replies = iter([make_claude_reply(FETCH_CALL, FETCH_RESULT, TEXT)])
    server.replies = lambda request: next(replies, None)
    extra_body = {"tools": [{"type": "web_fetch_20250910", "name": "web_fetch"}]}
    provider = resolve_provider(CLAUDE, extra_body=extra_body if uses_extra_body else None)
    tools = [] if uses_extra_body else [WebFetch()]
    async with Agent(provider, tools=tools, database_url=f"sqlite:///{tmp_path}/runs.db") as agent:
        result = await agent.run("Read it.")
        await agent.run("Again.", runs=result.runs)
        assert server.requests[-1].json["messages"][1]["content"] == [
            FETCH_CALL,
            FETCH_RESULT,
            TEXT,
        ]
        await agent.store.blobs.purge(result.parts[0].sha256)
        await agent.run("Again.", runs=result.runs)
    assert_accepted(server)
    assert not server.requests[-1].pdfs
    assert "was deleted" in server.requests[-1].text
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert PDF_BASE64[:100].encode() not in stored


async def test_fetched_pdf_reaches_another_vendor(vendor):
    server = vendor([make_claude_reply(FETCH_CALL, FETCH_RESULT, TEXT)])
    agent = Agent(CLAUDE, tools=[WebFetch()])
    result = await agent.run("Read it.")
    await agent.with_options(provider=GEMINI, tools=[]).run("Again.", runs=result.runs)
    assert len(server.requests[-1].pdfs) == 1


async def test_corrupt_fetched_file_is_replaced_with_text(vendor):
    block = json.loads(json.dumps(FETCH_RESULT).replace(PDF_BASE64, "%%%"))
    server = vendor([make_claude_reply(FETCH_CALL, block, stop_reason="pause_turn")])
    result = await Agent(CLAUDE, tools=[WebFetch()]).run("Read it.")
    assert_accepted(server)
    assert [notice.code for notice in result.notices] == ["unusable"]
    assert "could not be used" in server.requests[-1].text


async def test_claude_output_files_are_downloaded(vendor):
    outputs = [{"type": "bash_code_execution_output", "file_id": id} for id in ("chart", "deleted")]
    content = {"type": "bash_code_execution_result", "stdout": "", "content": outputs}
    block = {
        "type": "bash_code_execution_tool_result",
        "tool_use_id": "srvtoolu_1",
        "content": content,
    }
    call = FETCH_CALL | {"name": "bash_code_execution"}
    server = vendor([make_claude_reply(call, block, stop_reason="pause_turn")])
    server.files["chart"] = make_image_bytes()
    result = await Agent(CLAUDE, tools=[CodeExecution()]).run("Plot.")
    assert [ref.media_type for ref in result.parts] == ["image/png"]
    assert "HTTP 404" in result.notices[0].message
    assert server.requests[-1].json["messages"][-1]["content"] == [call, block]


async def test_paused_turn_can_be_abandoned_or_continued_by_another_model(vendor):
    paused = make_claude_reply(TEXT, FETCH_CALL, stop_reason="pause_turn")
    server = vendor([paused, "ok", paused, ErrorReply(529), ErrorReply(529)])
    agent = Agent(CLAUDE, tools=[WebFetch()], max_iterations=1)
    stopped = await agent.run("Read it.")
    assert (await agent.run("Never mind.", runs=stopped.runs)).status == "success"
    chain = FallbackProvider([CLAUDE, "anthropic:claude-opus-4-6"])
    assert (await Agent(chain, tools=[WebFetch()]).run("Read it.")).status == "success"
    assert server.requests[-1].texts[-1] == "Continue."


@pytest.mark.parametrize("success", [True, False])
async def test_open_server_call_is_followed_only_by_tool_results(vendor, success):
    @tool
    def capture() -> ToolOutput:
        return ToolOutput(parts=[attach(make_image_bytes())], success=success)

    call = {"type": "tool_use", "id": "toolu_1", "name": "capture", "input": {}}
    server = vendor([make_claude_reply(FETCH_CALL, call, stop_reason="tool_use")])
    await Agent(CLAUDE, tools=[WebFetch(), capture]).run("Go.")
    assert_accepted(server)
    assert (FETCH_CALL in server.requests[-1].json["messages"][1]["content"]) is success


async def test_calls_and_results_are_events(vendor):
    exchange = load_exchanges("anthropic/web_search_stream")[0]
    vendor([VerbatimReply(exchange["response"]), make_claude_reply(FETCH_CALL, FETCH_RESULT, TEXT)])
    agent = Agent(CLAUDE, tools=[WebSearch(), WebFetch()])
    for expected_count in 2, 1:
        events = [event async for event in agent.stream("Go.") if event.part]
        assert [(event.type, type(event.part)) for event in events] == [
            ("server_tool_call", ServerToolCall),
            ("server_tool_result", ServerToolResult),
        ] * expected_count


async def test_citation_span_follows_restored_values(vendor):
    def make_reply(request):
        citation = {"type": "web_search_result_location", "url": "https://example.com"}
        cited = {"type": "text", "text": "is listed", "citations": [citation]}
        return make_claude_reply({"type": "text", "text": f"{request.texts[0]} "}, cited)

    vendor(make_reply)
    result = await Agent(CLAUDE, guardrails=[PII()]).run("a.long.address@example.com")
    assert result.answer == "a.long.address@example.com is listed"
    assert [result.answer[c.start : c.end] for c in result.citations] == ["is listed"]


async def test_search_fees_count_in_cost_and_budget(vendor):
    def make_reply(search_count, **fields):
        usage = {"input_tokens": 100, "output_tokens": 10}
        usage["server_tool_use"] = {"web_search_requests": search_count}
        return make_claude_reply(TEXT, usage=usage, **fields)

    vendor([make_reply(0), make_reply(3), make_reply(3), make_reply(50, stop_reason="pause_turn")])
    without_fee, with_fee = [await Agent(CLAUDE).run("Go.") for _ in range(2)]
    assert with_fee.cost_usd - without_fee.cost_usd == pytest.approx(0.03)
    prices = PriceTable({"*": ModelPricing(0, 0, web_search=1)})
    assert (await Agent(CLAUDE, prices=prices).run("Go.")).cost_usd == 3
    result = await Agent(CLAUDE, budget=Budget(max_cost_usd=0.2)).run("Go.")
    assert result.status == "budget_exceeded"


@pytest.mark.parametrize(
    ("model", "tools"),
    [
        (GPT, [WebFetch()]),
        ("openai-chat:gpt-5.4", [WebSearch()]),
        ("groq:openai/gpt-oss-120b", [CodeExecution()]),
        ("bedrock:us.anthropic.claude-sonnet-4-6", [WebSearch()]),
        ("gemini:gemini-2.5-pro", [WebSearch(), calculator]),
        (MockLLM(["Hello."]), [WebSearch()]),
    ],
)
async def test_missing_tool_raises_before_any_request(server, model, tools):
    with pytest.raises(UnsupportedModalityError, match="does not support the"):
        await Agent(model, tools=tools).run("Go.")
    assert not server.requests
