"""The prompt, the tool descriptions and the edits of `before_model` reach only the viewer."""

import asyncio
import io
import subprocess
import sys

import httpx
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from rich.console import Console

from foveate import Agent, ConsoleNotifier, MockLLM, OpenTelemetryNotifier, ProviderError
from foveate.llm import Refusal
from foveate.serve import make_app
from tests.support.fixtures import make_call
from tests.support.viewer import edit_messages, open_api, read_requests, shoot

PRIVATE_TEXTS = ("Confidential", "Capture the screen", "Portuguese", "View")


@pytest.mark.slow
async def test_no_event_route_trace_or_command_reveals_them(tmp_path):
    rejection = ProviderError("Too many.", status_code=400, refusal=Refusal("image_count", 1))
    model = MockLLM([[make_call("shoot", number=n) for n in (1, 2)], rejection, "Finished."])
    exporter, tracer_provider, console, events = (
        InMemorySpanExporter(),
        TracerProvider(),
        io.StringIO(),
        [],
    )
    tracer_provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracer = OpenTelemetryNotifier(
        tracer_provider.get_tracer("test"), include_messages=True, include_tool_params=True
    )
    url = f"sqlite:///{tmp_path}/runs.db"
    async with Agent(
        model,
        prompt="Confidential.",
        tools=[shoot],
        before_model=edit_messages,
        database_url=url,
        notifiers=[events.append, tracer, ConsoleNotifier(Console(file=console))],
    ) as agent:
        app = make_app(agent, authorize=lambda request: None, a2a=True)
        async with (
            app.router.lifespan_context(app),
            httpx.AsyncClient(
                transport=httpx.ASGITransport(app), base_url="http://localhost"
            ) as http,
        ):
            parts = [{"kind": "text", "text": "Go."}]
            message = {"kind": "message", "messageId": "1", "role": "user", "parts": parts}
            call = {"jsonrpc": "2.0", "id": 1, "method": "message/send"}
            outputs = {
                "a2a": (await http.post("/a2a", json=call | {"params": {"message": message}})).text
            }
            [run] = await agent.store.list_runs()
            for route in ("result", "events", "events/stream"):
                outputs[route] = (await http.get(f"/runs/{run.run_id}/{route}")).text
            async with open_api(agent.store) as get:
                viewed = repr(await read_requests(get, run.run_id))
    outputs["notifier"] = repr(events)
    outputs["console"] = console.getvalue()
    outputs["trace"] = "".join(span.to_json() for span in exporter.get_finished_spans())
    for flags in ([], ["--json"]):
        command = [sys.executable, "-m", "foveate", "show", "--database", url, *flags]
        outputs[f"show {flags}"] = await asyncio.to_thread(
            subprocess.check_output, command, text=True
        )
    assert [text for text in PRIVATE_TEXTS if text not in viewed] == []
    assert [name for name, output in outputs.items() if "Finished." not in output] == []
    assert [
        (name, text) for name in outputs for text in PRIVATE_TEXTS if text in outputs[name]
    ] == []
