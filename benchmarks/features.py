"""Measures each feature with small and large inputs, against a baseline.

python -m benchmarks.features [CASE ...]

A case is the name of one of the `measure_` functions, such as `measure_stores`.
"""

import itertools
import json
import os
import re
import tempfile
from datetime import timedelta
from functools import partial
from pathlib import Path

import anthropic
import boto3
import botocore.config
import openai

from benchmarks.harness import (
    CLAUDE,
    consume_stream,
    encode_image,
    format_ms,
    make_photo,
    make_screenshot_factory,
    measure_time,
    print_header,
    print_row,
    run_cases,
    run_with_tools,
    start_fake_server,
)
from foveate import (
    PII,
    Agent,
    ComputerTool,
    Image,
    MCPServer,
    MockLLM,
    PromptInjection,
    SecretDetection,
    ToolCall,
)
from tests.support import computer, find_program, services
from tests.support.fake_server.api_format import Limits

GPT, NOVA = "openai:gpt-5.4", "bedrock:us.amazon.nova-2-lite-v1:0"
MODELS = [CLAUDE, GPT, "openai-responses:gpt-5.6-terra", "gemini:gemini-3.5-flash", NOVA]
SCREEN_SIZE = (1200, 750)
SCREENSHOTS = list(map(make_screenshot_factory(SCREEN_SIZE), range(40)))


class RecordedComputer(computer.FakeComputer):
    """Returns prepared screenshots, so that drawing them adds no measured time."""

    def __init__(self, size):
        super().__init__(size)
        self._screenshots = itertools.cycle(SCREENSHOTS)

    async def take_screenshot(self):
        return next(self._screenshots)


async def take_screenshot(n: int) -> Image:
    return Image.from_bytes(SCREENSHOTS[n % len(SCREENSHOTS)])


async def get_record(n: int) -> str:
    return f"record {n} " * 30


async def measure_api_formats():
    print_header(
        "30 steps on SQLite, CPU ms per step", "Text, run", "Text, stream", "Screenshots, run"
    )
    with start_fake_server(), tempfile.TemporaryDirectory() as directory:
        for model in MODELS:
            async with Agent(
                model, tools=[take_screenshot, get_record], database_url=f"sqlite:///{directory}/a"
            ) as agent:
                operations = (
                    lambda n, agent=agent: agent.run("CALL get_record 30"),
                    lambda n, agent=agent: consume_stream(agent.stream("CALL get_record 30")),
                    lambda n, agent=agent, m=model: agent.run(
                        "CALL take_screenshot 30", tenant_id=f"{m}{n}"
                    ),
                )
                print_row(
                    model,
                    *[
                        format_ms((await measure_time(operation))[0] / 30)
                        for operation in operations
                    ],
                )


async def measure_streaming():
    print_header("A streamed reply, CPU ms", "Deltas", "`run`", "`stream`", "The vendor's SDK")
    with start_fake_server():
        claude, gpt = anthropic.AsyncAnthropic(), openai.AsyncOpenAI()
        key_id, secret_key = next(iter(Limits().aws_secret_keys.items()))
        bedrock = boto3.client(
            "bedrock-runtime",
            endpoint_url=os.environ["AWS_ENDPOINT_URL_BEDROCK_RUNTIME"],
            aws_access_key_id=key_id,
            aws_secret_access_key=secret_key,
            # botocore sends a bearer token only over HTTPS.
            config=botocore.config.Config(signature_version="v4"),
        )

        def call_sdk(model, text):
            name, messages = model.partition(":")[2], [{"role": "user", "content": text}]
            if model == NOVA:
                messages[0]["content"] = [{"text": text}]
                return list(bedrock.converse_stream(modelId=name, messages=messages)["stream"])
            create = gpt.chat.completions.create
            if model == CLAUDE:
                create = partial(claude.messages.create, max_tokens=30_000)
            return consume_stream(create(model=name, messages=messages, stream=True))

        for model, count in itertools.product((CLAUDE, GPT, NOVA), (1000, 10_000)):
            async with Agent(model) as agent:
                operations = (
                    agent.run,
                    lambda text, agent=agent: consume_stream(agent.stream(text)),
                    partial(call_sdk, model),
                )
                timings = [
                    await measure_time(lambda n, run=operation, c=count: run(f"WORDS {c}"))
                    for operation in operations
                ]
            print_row(model, f"{count:,}", *(format_ms(cpu) for cpu, _ in timings))
        await claude.close()
        await gpt.close()


async def measure_history():
    print_header(
        "One more turn, CPU ms", "With `runs=`", "`resume` in a new agent", "Decoding the journal"
    )
    for steps, tool in [
        (100, "get_record"),
        (1000, "get_record"),
        (20, "take_screenshot"),
        (200, "take_screenshot"),
    ]:
        with tempfile.TemporaryDirectory() as directory:
            settings = {
                "tools": [take_screenshot, get_record],
                "database_url": f"sqlite:///{directory}/a",
            }
            script = [*(ToolCall(tool, {"n": n}) for n in range(steps)), *["ok"] * 4]
            agent = Agent(MockLLM(script), max_iterations=steps + 1, **settings)
            runs = [(await agent.run("Go.")).run_id]
            waiting = [await agent.create_run("More.", runs=runs) for _ in range(3)]
            operations = (
                lambda n, a=agent, runs=runs: a.run("More.", runs=runs),
                lambda n, s=settings, ids=waiting: Agent(MockLLM(["ok"]), **s).resume(ids[n]),
                lambda n, a=agent, runs=runs: a.store.journal.load_entries(None, runs),
            )
            print_row(
                f"After {steps:,} steps of {tool}",
                *[format_ms((await measure_time(w))[0]) for w in operations],
            )
            await agent.aclose()


async def measure_guardrails():
    print_header("Three guardrails, CPU ms", "With", "Without", "One regular expression")
    line = "Order 4411 went to ana@example.com on Tuesday, and was paid in full at the desk. "
    for count in (1000, 10_000):
        text, cells = line * count, []
        for guardrails in ([PII(), SecretDetection(), PromptInjection()], []):
            agent = Agent(MockLLM(lambda request: "Noted. " * 200), guardrails=guardrails)
            cells.append(
                await measure_time(lambda n, agent=agent, text=text: agent.run(text + str(n)))
            )
        cells.append(await measure_time(lambda n, text=text: re.findall(r"\b\w+@\w+\.\w+", text)))
        print_row(f"{len(text) / 1000:,.0f} kB of text", *(format_ms(cpu) for cpu, _ in cells))


async def measure_mcp():
    from mcp import Client, StdioServerParameters

    print_header(
        "An image from the filesystem server, wall ms", "A whole run", "The SDK's call alone"
    )
    with tempfile.TemporaryDirectory() as directory:
        command = [find_program("mcp-server-filesystem"), directory]
        server = MCPServer("files", command=command)
        async with Client(StdioServerParameters(command=command[0], args=command[1:])) as client:
            for size in ((1264, 948), (4000, 3000)):
                (path := Path(directory, "a.jpg")).write_bytes(
                    encode_image(make_photo(size), "JPEG", quality=92)
                )
                params = {"path": str(path)}
                script = [ToolCall("files__read_media_file", params), "ok"] * 3
                agent = Agent(MockLLM(script), tools=[server])
                _, foveate_seconds = await measure_time(
                    lambda n, agent=agent: agent.run("Go.", tenant_id=f"t{n}")
                )
                _, baseline_seconds = await measure_time(
                    lambda n, p=params: client.call_tool("read_media_file", p)
                )
                print_row(
                    f"{path.stat().st_size / 1000:,.0f} kB",
                    format_ms(foveate_seconds),
                    format_ms(baseline_seconds),
                )
        await server.aclose()


async def measure_stores():
    print_header(
        "Store, wall ms", "A text step", "A screenshot step", "A purge", "Collecting 100 images"
    )
    for kind in services.KINDS:
        with tempfile.TemporaryDirectory() as directory:
            backend = await services.Backend.create(kind, Path(directory))
            print_row(kind, *map(format_ms, await measure_store(backend)))


async def measure_store(backend):
    def choose_reply(request):
        step = len(request.turns) // 2
        return ToolCall(request.turns[0].text, {"n": step}) if step < 34 else "ok"

    async with Agent(
        MockLLM(choose_reply), tools=[take_screenshot, get_record], **backend.settings
    ) as agent:
        _, text = await measure_time(lambda n: agent.run("get_record"))
        _, screenshots = await measure_time(
            lambda n: agent.run("take_screenshot", run_id="r", tenant_id=f"t{n}")
        )
        ref = (await agent.resume("r", tenant_id="t0")).messages[2].media[0]
        _, purge = await measure_time(lambda n: agent.blobs.purge(ref, tenant_id=f"t{n}"))
        for n in range(3):
            await agent.store.delete_run("r", tenant_id=f"t{n}")
        _, gc = await measure_time(
            lambda n: agent.blobs.collect_garbage(older_than=timedelta(0)), 1
        )
    return text / 34, screenshots / 34, purge, gc


async def measure_computer_use():
    print_header("Computer use, CPU ms per step", "10 steps", "100 steps", "A function, 100 steps")
    with start_fake_server(), tempfile.TemporaryDirectory() as directory:
        for dialect in ("claude", "openai", "gemini"):
            model = computer.MODELS[dialect]
            [(name, arguments)] = computer.make_screenshot_reply(dialect).calls
            script = f"CALL {name} {{}} WITH {json.dumps(arguments)}"
            computer_tool = ComputerTool(RecordedComputer(SCREEN_SIZE), settle_seconds=0)
            cells = []
            for tool, prompt, step_count in (
                (computer_tool, script, 10),
                (computer_tool, script, 100),
                (take_screenshot, "CALL take_screenshot {}", 100),
            ):
                url = f"sqlite:///{directory}/{dialect}{len(cells)}"
                async with Agent(
                    model, tools=[tool], max_iterations=101, database_url=url
                ) as agent:
                    run = partial(run_with_tools, agent, prompt.replace("{}", str(step_count), 1))
                    cpu, _ = await measure_time(lambda n, run=run: run(), 1)
                cells.append(format_ms(cpu / step_count))
            print_row(model, *cells)


if __name__ == "__main__":
    run_cases(
        [
            measure_api_formats,
            measure_streaming,
            measure_history,
            measure_guardrails,
            measure_mcp,
            measure_stores,
            measure_computer_use,
        ]
    )
