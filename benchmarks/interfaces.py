"""Measures the same jobs through each interface, on small and ten-times inputs.

    python -m benchmarks.interfaces [measure_files measure_conversations measure_batches]

Figures are wall time with SQLite and the fake server. Only the commands start a process. The
baseline is the vendor's SDK, which converts, validates and stores nothing.
"""

import asyncio
import base64
import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import aiohttp
import anthropic
from mcp import Client, StdioServerParameters

from benchmarks.documents import SCALES, make_docx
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
from foveate import Agent, attach, prepare_content
from foveate.media import inspect_attachment
from foveate.tools.large_files import list_file_tools
from tests.attachments.large_samples import make_contract, make_ledger
from tests.support import services

FOVEATE = [sys.executable, "-m", "foveate"]
QUESTION = "What is this?"


def create_agent():
    return Agent(CLAUDE, tools=list_file_tools(), database_url=os.environ["FOVEATE_DATABASE_URL"])


def run_command(*arguments):
    subprocess.run([*FOVEATE, *arguments], check=True, capture_output=True, input=b"")


@dataclass
class Interfaces:
    directory: Path
    agent: Agent
    http: aiohttp.ClientSession
    sdk: anthropic.AsyncAnthropic

    async def post_run(self, text, path=None, **options):
        form = aiohttp.FormData(
            {"text": text, "options": json.dumps(options)}, default_to_multipart=True
        )
        if path:
            form.add_field("file", path.read_bytes(), filename=path.name)
        async with self.http.post("/runs", data=form) as response:
            assert (await response.json())["answer"] == "done"

    async def call_sdk(self, *contents):
        roles = itertools.cycle(("user", "assistant"))
        messages = [{"role": next(roles), "content": content} for content in contents]
        model = CLAUDE.partition(":")[2]
        await self.sdk.messages.create(model=model, max_tokens=1000, messages=messages)

    def send_file_with_sdk(self, text, path):
        media_type = "image/png" if path.suffix == ".png" else "image/jpeg"
        data = base64.b64encode(path.read_bytes()).decode()
        source = {"type": "base64", "media_type": media_type, "data": data}
        return self.call_sdk([{"type": "text", "text": text}, {"type": "image", "source": source}])


@asynccontextmanager
async def start_interfaces():
    with start_fake_server(), tempfile.TemporaryDirectory() as name:
        os.environ |= {"FOVEATE_DATABASE_URL": f"sqlite:///{name}/.a", "FOVEATE_MODEL": CLAUDE}
        [port] = services.find_free_ports(1)
        # The server has a module of its own, because this one imports every peer.
        Path(name, "app.py").write_text(
            "import os, foveate\nfrom foveate.tools.large_files import list_file_tools\n"
            f"agent = foveate.Agent({CLAUDE!r}, tools=list_file_tools(), "
            "database_url=os.environ['FOVEATE_DATABASE_URL'])"
        )
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": name}
        with subprocess.Popen(
            [*FOVEATE, "serve", "app:agent", f"--port={port}"], **quiet
        ) as server:
            try:
                address = "127.0.0.1", port
                services.wait_until(
                    lambda: not socket.create_connection(address).close(), [OSError]
                )
                async with (
                    create_agent() as agent,
                    aiohttp.ClientSession(
                        f"http://127.0.0.1:{port}", raise_for_status=True
                    ) as http,
                    anthropic.AsyncAnthropic() as sdk,
                ):
                    yield Interfaces(Path(name), agent, http, sdk)
            finally:
                server.terminate()


def iter_file_jobs():
    """Yield a description, a file's name and bytes, and a tool call that the model makes."""
    search = "search_file", {"query": "penalty for early termination"}
    query = "query_table", {"sql": "SELECT region, sum(amount) FROM data GROUP BY 1"}
    for size in ((1264, 948), (4000, 3000)):
        photo = encode_image(make_photo(size), "JPEG")
        yield f"JPEG, {size[0]}x{size[1]}", "photo.jpg", photo, None
    for count in (5 * scale for scale in SCALES):
        yield f"Word, {count} pages", "report.docx", make_docx(count), None
    for count in (20 * scale for scale in SCALES):
        yield f"Search, {count} PDF pages", "contract.pdf", make_contract(count, 7), search
    for count in (5000 * scale for scale in SCALES):
        yield f"SQL, {count:,} CSV rows", "ledger.csv", make_ledger(count)[0], query


async def measure_files():
    newline_counts = itertools.count(1)

    async def measure_job(operation, path, data, call, repeats):
        timings = []
        for _ in range(repeats):
            # Trailing newlines make each file distinct, so that no cached conversion is reused.
            path.write_bytes(data + b"\n" * next(newline_counts))
            text = QUESTION
            if call:
                arguments = call[1] | {"id": inspect_attachment(attach(path)).id}
                text = f"CALL {call[0]} 1 WITH {json.dumps(arguments)}"
            timings.append((await measure_time(lambda _, t=text: operation(t, path), 1))[1])
        return format_ms(sorted(timings)[repeats // 2])

    async with start_interfaces() as interfaces:
        agent, directory = interfaces.agent, interfaces.directory
        command = StdioServerParameters(
            command=FOVEATE[0], args=[*FOVEATE[1:], "mcp", str(directory)], env=dict(os.environ)
        )
        async with Client(command) as mcp:

            async def call_mcp(call, text, path):
                name, arguments = call or ("read", {})
                result = await mcp.call_tool(
                    name, arguments | {"id" if call else "path": path.name}
                )
                assert not result.is_error, result

            async def prepare_file(text, path):
                (await prepare_content([text, attach(path)], model=CLAUDE)).to_anthropic()

            for index, (description, name, data, call) in enumerate(iter_file_jobs()):
                has_sdk_block = name.endswith(".jpg")
                operations = {
                    "`run`": lambda text, path: run_with_tools(agent, [text, attach(path)]),
                    "`stream`": lambda text, path: consume_stream(
                        agent.stream([text, attach(path)])
                    ),
                    "HTTP": interfaces.post_run,
                    "MCP": partial(call_mcp, call),
                    "`prepare_content`": None if call else prepare_file,
                    "SDK": interfaces.send_file_with_sdk if has_sdk_block else None,
                    "`foveate ask`": partial(run_command, "ask"),
                    "`foveate inspect`": None if call else lambda _, p: run_command("inspect", p),
                }
                if not index:
                    print_header("A new file, wall ms", *operations)
                cells = [
                    await measure_job(
                        operation, directory / name, data, call, 1 if "foveate" in title else 3
                    )
                    if operation
                    else "-"
                    for title, operation in operations.items()
                ]
                print_row(description, *cells)
    startup = [sys.executable, "-c", "import aiohttp, PIL.Image"]
    _, seconds = await measure_time(lambda _: subprocess.run(startup, check=True))
    print(f"\nStarting Python with aiohttp and Pillow takes {format_ms(seconds)} ms.")


async def measure_conversations():
    print_header(
        "One text turn, wall ms", "`run`", "`stream`", "HTTP", "SDK", "`foveate ask --run`"
    )
    async with start_interfaces() as interfaces:
        agent = interfaces.agent
        for turn_count in (30 * scale for scale in SCALES):
            option = {"conversation_id": f"c{turn_count}"}
            for _ in range(turn_count):
                await agent.run(QUESTION, **option)
            history = [*[QUESTION, "done"] * turn_count, QUESTION]
            operations = (
                lambda _, option=option: agent.run(QUESTION, **option),
                lambda _, option=option: consume_stream(agent.stream(QUESTION, **option)),
                lambda _, option=option: interfaces.post_run(QUESTION, **option),
                lambda _, history=history: interfaces.call_sdk(*history),
            )
            timings = [await measure_time(operation, 5) for operation in operations]
            arguments = "ask", QUESTION, "--run", (await agent.run(QUESTION, **option)).run_id
            timings.append(await measure_time(lambda _, a=arguments: run_command(*a), 1))
            print_row(f"After {turn_count} turns", *(format_ms(wall) for _, wall in timings))


async def measure_batches():
    titles = "`run_batch`", "Repeated", "SDK", "`foveate batch`"
    print_header("8 screenshots at a time, wall ms per item", *titles)
    screenshots = map(make_screenshot_factory((800, 500)), itertools.count())
    async with start_interfaces() as interfaces:
        slots = asyncio.Semaphore(8)

        async def send_with_sdk(path):
            async with slots:
                await interfaces.send_file_with_sdk(QUESTION, path)

        async def run_batch(paths):
            inputs = {path.name: [QUESTION, path] for path in paths}
            async for item in interfaces.agent.run_batch(inputs, batch_id=str(len(paths))):
                assert item.output == "done", item

        def run_batch_command(paths):
            directory = paths[0].parent
            database = f"--database=sqlite:///{directory}.db"
            run_command("batch", QUESTION, directory, "-o", f"{directory}.jsonl", database)

        for count in (20 * scale for scale in SCALES):
            (directory := interfaces.directory / str(count)).mkdir()
            paths = [directory / f"{number}.png" for number in range(count)]
            for path in paths:
                path.write_bytes(next(screenshots))
            operations = (
                run_batch,
                run_batch,
                lambda paths: asyncio.gather(*map(send_with_sdk, paths)),
                run_batch_command,
            )
            timings = [
                await measure_time(lambda _, run=operation, paths=paths: run(paths), 1)
                for operation in operations
            ]
            print_row(f"{count} items", *(format_ms(wall / count) for _, wall in timings))


if __name__ == "__main__":
    run_cases([measure_files, measure_conversations, measure_batches])
