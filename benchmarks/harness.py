"""Shared benchmark utilities: synthetic inputs, a fake server subprocess, timing and tables."""

import asyncio
import inspect
import io
import json
import logging
import os
import random
import re
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
from PIL import Image, ImageDraw, ImageFilter

from tests.support.fake_server import FakeServer, ScriptedReply

CLAUDE = "anthropic:claude-sonnet-4-6"


def make_photo(size, seed=0):
    """Return blurred noise with grain, which compresses about as well as a photograph."""
    rng, small = random.Random(seed), (size[0] // 8, size[1] // 8)
    shapes = Image.frombytes("RGB", small, rng.randbytes(small[0] * small[1] * 3))
    smooth = shapes.filter(ImageFilter.GaussianBlur(2)).resize(size, Image.Resampling.BICUBIC)
    return Image.blend(smooth, Image.effect_noise(size, 40).convert("RGB"), 0.12)


def make_screenshot_factory(size):
    """Return an inexpensive function that maps each number to a distinct PNG."""
    page = Image.new("RGB", size, "#f6f7f9")
    draw = ImageDraw.Draw(page)
    for y in range(20, size[1], size[1] // 30):
        draw.text(
            (30, y),
            f"Order {y * 7919} was sent to depot {y % 97}. " * 2,
            "black",
            font_size=size[1] // 50,
        )
    page.paste(make_photo((size[0] // 3, size[1] // 3)), (size[0] * 5 // 8, 40))

    def make_screenshot(n):
        draw.rectangle((0, 0, 200, 16), "white")
        draw.text((4, 2), f"frame {n}", "black")
        return encode_image(page, "PNG", compress_level=2)

    return make_screenshot


def encode_image(image, format, **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


async def measure_time(operation, repeats=3):
    """Return the median CPU and wall seconds of `operation`, which receives the repeat index."""
    timings = []
    for repeat in range(repeats):
        cpu, wall = time.process_time(), time.perf_counter()
        if inspect.isawaitable(result := operation(repeat)):
            await result
        timings.append((time.process_time() - cpu, time.perf_counter() - wall))
    return tuple(map(statistics.median, zip(*timings, strict=True)))


async def consume_stream(stream):
    async for _ in await stream if inspect.iscoroutine(stream) else stream:
        pass


async def run_with_tools(agent, user_input):
    """Execute a run, and fail if a tool call failed, because an error is cheaper than a result."""
    result = await agent.run(user_input)
    assert all(message.success for message in result.messages if message.role == "tool")


def get_rss_mb():
    return psutil.Process().memory_info().rss / 2**20


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print("|" + "---|" * len(cells))


def format_ms(seconds):
    return f"{seconds * 1000:,.1f}" if seconds < 0.1 else f"{seconds * 1000:,.0f}"


@contextmanager
def start_fake_server():
    """Start the fake server in a subprocess, so that its CPU time is not measured.

    Providers that are created afterwards connect to it. The first message scripts the replies:
    `CALL take_screenshot 5` requests five tool calls, with the JSON arguments after an optional
    `WITH`. `WORDS 900` returns 900 words, and `PREFIXES` returns the percentage of requests that
    started with the previous request's content.
    """
    command = [sys.executable, "-m", "benchmarks.harness"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        os.environ.update(pair.split("=", 1) for pair in child.stdout.readline().split())
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        yield


def _run_fake_server():
    def choose_reply(request):
        pattern = r"CALL (\S+) (\d+)(?: FROM (\d+))?(?: WITH (.*))?"
        if match := re.search(pattern, request.texts[0] if request.texts else ""):
            if request.step < int(match[2]):
                number = int(match[3] or 0) + request.step
                arguments = json.loads(match[4]) if match[4] else {"n": number}
                return ScriptedReply(calls=[(match[1], arguments)])
        elif match := re.search(r"WORDS (\d+)", request.text):
            return "word " * int(match[1])
        elif "PREFIXES" in request.text:
            later_requests = server.requests[1:-1]
            assert all(later.status == 200 for later in later_requests)
            return f"{statistics.mean(later.repeats_prefix for later in later_requests):.1%}"
        return "done"

    with FakeServer(choose_reply, keep_bodies=False) as server:
        print(*(f"{name}={value}" for name, value in server.env.items()), flush=True)
        sys.stdin.read()


def run_cases(cases):
    """Run the cases named on the command line, or all of them if none is named."""
    logging.getLogger("foveate").setLevel(logging.ERROR)  # A warning would interrupt a table.
    for case in cases:
        if case.__name__ in sys.argv[1:] or not sys.argv[1:]:
            asyncio.run(case())


if __name__ == "__main__":
    _run_fake_server()
