"""End-to-end tests of agents against llama.cpp's server, in each of its three API formats."""

import pytest

from foveate import Agent, MockLLM, UnsupportedModalityError, attach
from foveate.llm import AnthropicProvider, OpenAIProvider, OpenAIResponsesProvider
from foveate.testing import ToolCall
from tests.support import ROOT, get_shared_path
from tests.support.llama import llama_text, llama_vision  # noqa: F401

# ruff: noqa: F811
pytestmark = [pytest.mark.model, pytest.mark.slow]
for_each_provider_class = pytest.mark.parametrize(
    "provider_class", [OpenAIProvider, AnthropicProvider, OpenAIResponsesProvider]
)
RECEIPT = ROOT / "examples" / "receipt.png"


def make_provider(provider_class, url):
    """Use an unknown model name, so that foveate must infer the limits from provider errors."""
    return provider_class("smol", base_url=url, max_tokens=16, temperature=0)


def record_request_bodies(provider):
    bodies, send = [], provider._transport.stream_response
    provider._transport.stream_response = lambda path, headers, body: (
        bodies.append(b"".join(body)) or send(path, headers, body)
    )
    return bodies


@pytest.fixture
async def scanned_run(tmp_path):
    """Return a database URL and the id of a run whose tool returned the receipt image."""

    def scan_receipt() -> object:
        """Scan the receipt."""
        return attach(RECEIPT)

    database_url, mock_llm = (
        f"sqlite:///{tmp_path}/runs.db",
        MockLLM([ToolCall("scan_receipt"), "Scanned."]),
    )
    async with Agent(mock_llm, tools=[scan_receipt], database_url=database_url) as agent:
        return database_url, (await agent.run("Scan the receipt.")).run_id


@pytest.mark.parametrize(
    ("filename", "question", "expected_answer", "expected_notice"),
    [
        ("orient-6.jpg", "What digit is in the middle?", "6", "turned"),
        ("iphone-gps.heic", "What color are the flowers?", "purple", "converted"),
    ],
)
async def test_phone_photo_is_converted_and_answered_correctly(
    llama_vision, filename, question, expected_answer, expected_notice
):
    async with Agent(make_provider(OpenAIProvider, llama_vision)) as agent:
        result = await agent.run([attach(get_shared_path(f"corpus/{filename}")), question])
    assert expected_answer in result.answer.lower()
    assert expected_notice in [notice.code for notice in result.notices]


@for_each_provider_class
async def test_webp_image_reaches_model(llama_vision, provider_class):
    async with Agent(make_provider(provider_class, llama_vision)) as agent:
        result = await agent.run(
            [attach(get_shared_path("corpus/photo.webp")), "What is this? Be brief."]
        )
    assert any(word in result.answer.lower() for word in ("flower", "plumeria"))


@for_each_provider_class
async def test_tool_image_reaches_model(llama_vision, provider_class, scanned_run):
    database_url, run_id = scanned_run
    async with Agent(
        make_provider(provider_class, llama_vision), database_url=database_url
    ) as agent:
        result = await agent.run("What is the total?", runs=[run_id])
    assert "23.45" in result.answer


@for_each_provider_class
async def test_text_only_model_is_detected_from_first_error(
    llama_text, provider_class, scanned_run
):
    database_url, run_id = scanned_run
    bodies = record_request_bodies(provider := make_provider(provider_class, llama_text))
    async with Agent(provider, database_url=database_url) as agent:
        with pytest.raises(UnsupportedModalityError) as caught:
            await agent.run([attach(RECEIPT), "What is the total?"])
        assert (caught.value.source, len(bodies)) == ("provider_response", 1)
        result = await agent.run("Say hello.", runs=[run_id, caught.value.run_id])
    assert result.answer and "unsupported" in [notice.code for notice in result.notices]
    assert [b"base64" in body for body in bodies] == [True, False]
