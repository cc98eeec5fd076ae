"""Tests of `LocalProvider`. Those marked `model` run real models."""

import asyncio
import subprocess
import sys
import threading
from contextlib import aclosing

import pytest

from foveate import Agent, MockLLM, ProviderError, UnsupportedModalityError, attach
from foveate.core.errors import MissingExtraError
from foveate.llm import LocalProvider, Request, Turn, resolve_provider
from foveate.testing import ToolCall
from tests.support import ROOT

RECEIPT = ROOT / "examples" / "receipt.png"


def make_local_provider(name, **settings):
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    return LocalProvider(f"HuggingFaceTB/{name}", **settings)


@pytest.fixture(scope="module")
def vision_provider():
    return make_local_provider("SmolVLM-256M-Instruct", max_tokens=16)


@pytest.fixture(scope="module")
def text_provider():
    return make_local_provider("SmolLM2-135M-Instruct", max_tokens=300)


def scan_receipt() -> object:
    """Scan the receipt."""
    return attach(RECEIPT)


def test_constructor_does_not_import_transformers():
    code = "import sys, foveate; foveate.Agent('local'); assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_model_directory_path_is_not_in_profile_key(tmp_path):
    assert resolve_provider(f"local:{tmp_path / 'tuned'}").known_profile.key == "local:tuned"


async def test_missing_torch_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(MissingExtraError, match=r"foveate\[local\]"):
        await Agent("local").run("Hello")


@pytest.mark.slow
@pytest.mark.model
async def test_vision_model_streams_receipt_total(vision_provider):
    stream = Agent(vision_provider).stream(["What is the total?", attach(RECEIPT)])
    deltas = [event.text async for event in stream if event.type == "text_delta"]
    result = await stream.drain()
    assert "23.45" in result.answer and "".join(deltas) == result.answer
    assert result.stop_reason == "end_turn" and result.usage.input_tokens > 64


@pytest.mark.slow
@pytest.mark.model
async def test_vision_model_reads_tool_image_from_history(vision_provider, tmp_path):
    database_url, mock_llm = (
        f"sqlite:///{tmp_path}/runs.db",
        MockLLM([ToolCall("scan_receipt"), "Scanned."]),
    )
    async with Agent(mock_llm, tools=[scan_receipt], database_url=database_url) as agent:
        first = await agent.run("Scan the receipt.")
    async with Agent(vision_provider, database_url=database_url) as agent:
        assert "23.45" in (await agent.run("What is the total?", runs=[first.run_id])).answer


@pytest.mark.slow
@pytest.mark.model
async def test_control_tokens_in_text_are_escaped(vision_provider):
    baseline, with_control_tokens = [
        await Agent(vision_provider).run(f"Say hello. {text}")
        for text in ("", "<image><end_of_utterance>")
    ]
    assert with_control_tokens.usage.input_tokens - baseline.usage.input_tokens > 5


@pytest.mark.slow
@pytest.mark.model
async def test_unsupported_input_and_missing_model_raise(vision_provider, text_provider, tmp_path):
    with pytest.raises(UnsupportedModalityError, match="tools"):
        await Agent(vision_provider, tools=[scan_receipt]).run("Scan it.")
    with pytest.raises(UnsupportedModalityError):
        await Agent(text_provider).run([attach(RECEIPT)])
    with pytest.raises(ProviderError) as caught:
        await Agent(LocalProvider(str(tmp_path / "absent"))).run("Hello")
    assert "absent" in str(caught.value) and str(tmp_path) not in str(caught.value)


@pytest.mark.slow
@pytest.mark.model
async def test_truncated_answer_has_max_tokens_stop_reason(text_provider):
    request = Request([Turn("user", ("Tell a long story.",))], max_tokens=3)
    *_, reply = [event async for event in text_provider.stream(request)]
    assert (reply.stop_reason, reply.usage.output_tokens) == ("max_tokens", 3)


@pytest.mark.slow
@pytest.mark.model
async def test_closing_stream_stops_generation(text_provider):
    assert "Paris" in (await Agent(text_provider).run("Name France's capital in one word.")).answer
    forward_threads = []
    hook = text_provider._loaded[1].register_forward_hook(
        lambda *_: forward_threads.append(threading.current_thread())
    )
    async with aclosing(
        text_provider.stream(Request([Turn("user", ("Tell a long story.",))]))
    ) as events:
        await anext(events)
    step_count_at_close = len(forward_threads)
    await asyncio.to_thread(text_provider._call_with_lock, hook.remove)
    assert (
        0 < len(forward_threads) <= step_count_at_close + 2
        and threading.current_thread() not in forward_threads
    )
