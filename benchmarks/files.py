"""Measures each file format, small and large, from bytes to a stored run and a built request.

    python -m benchmarks.files

The baseline for each file is the one library call that any runtime would have to make.
`benchmarks.conversion` covers the other document formats.
"""

import asyncio
import io
import time

import av
import html_to_markdown
import imagecodecs
import numpy
import pillow_heif
import pypdfium2
import resvg_py
from PIL import Image

from benchmarks.documents import make_html_table
from benchmarks.harness import (
    encode_image,
    format_ms,
    make_photo,
    make_screenshot_factory,
    measure_time,
    print_header,
    print_row,
)
from foveate import Agent, MockLLM, attach, look
from foveate.llm import Sizing
from tests.attachments.large_samples import make_contract
from tests.media.samples import make_audio_video, make_svg


def resize_bitmap(data):
    resize_image(Image.open(io.BytesIO(data)))


def resize_jpeg_xl(data):
    resize_image(Image.fromarray(imagecodecs.jpegxl_decode(data)))


def resize_image(image):
    image.thumbnail((1270, 1270), reducing_gap=1)
    encode_image(image.convert("RGB"), "JPEG", quality=85)


def render_svg(data):
    """Render at the size that the model receives."""
    resvg_py.svg_to_bytes(data.decode(), width=1024)


def extract_pdf_text(data):
    for page in pypdfium2.PdfDocument(data):
        page.get_textpage().get_text_range()


def decode_frames(data):
    with av.open(io.BytesIO(data)) as file:
        for _ in file.decode():
            pass


def iter_samples():
    pillow_heif.register_heif_opener()
    photos = [make_photo(size) for size in ((1264, 948), (4000, 3000))]
    fast_options = {"HEIF": {"enc_params": {"preset": "ultrafast"}}, "AVIF": {"speed": 10}}
    for name in ("JPEG", "WEBP", "HEIF", "AVIF", "TIFF", "JPEG XL"):
        for photo in photos:
            if name == "JPEG XL":
                data = imagecodecs.jpegxl_encode(numpy.asarray(photo), distance=1, effort=3)
                baseline = resize_jpeg_xl
            else:
                data = encode_image(photo, name, **fast_options.get(name, {}))
                baseline = resize_bitmap
            yield f"{name} {photo.width}x{photo.height}", bytes(data), baseline
    for size in ((1280, 800), (2560, 1600)):
        yield f"PNG screenshot {size[0]}x{size[1]}", make_screenshot_factory(size)(0), resize_bitmap
    for count in (200, 2000):
        svg = make_svg(
            "".join(f'<circle cx="{n % 200}" cy="{n % 97}" r="3"/>' for n in range(count))
        )
        yield f"SVG, {count:,} shapes", svg, render_svg
    for seconds in (60, 600):
        yield f"M4A, {seconds} s", make_audio_video("mp4", seconds), decode_frames
    for seconds in (20, 200):
        video = make_audio_video("mp4", seconds, video_codec="mpeg4")
        yield f"MP4 video, {seconds} s", video, decode_frames
    for count in (20, 200):
        yield f"PDF, {count} pages", make_contract(count, 1), extract_pdf_text
    for count in (2000, 20_000):
        page = make_html_table(count)
        yield f"HTML, {count:,} rows", page, lambda data: html_to_markdown.convert(data.decode())
    for count in (50_000, 500_000):
        yield f"CSV, {count:,} rows", "café,12.50,2026-01-02\n".encode() * count, bytes.decode


async def main():
    print_header("File", "Size, kB", "Wall, ms", "Longest stall, ms", "Baseline, ms")
    claude = {"sizing": Sizing(1568, cell=28, max_cells=1568), "context_window": 200_000}
    llm = MockLLM(lambda request: "ok", audio_types=("audio/mpeg", "audio/wav"), **claude)
    agent = Agent(llm, tools=[look])
    for name, data, baseline in iter_samples():
        # Each repeat uses a new tenant, so that it cannot reuse a cached rendition.
        def run(repeat, data=data):
            llm.requests.clear()
            return agent.run(attach(data), tenant_id=f"t{repeat}")

        await run("warm")
        watcher = asyncio.create_task(record_loop_stalls(stalls := [0.0]))
        _, wall = await measure_time(run)
        watcher.cancel()
        _, baseline_seconds = await measure_time(
            lambda repeat, data=data, baseline=baseline: baseline(data)
        )
        print_row(
            name,
            f"{len(data) / 1000:,.0f}",
            format_ms(wall),
            format_ms(max(stalls)),
            format_ms(baseline_seconds),
        )


async def record_loop_stalls(stalls):
    while True:
        before = time.perf_counter()
        await asyncio.sleep(0.005)
        stalls.append(time.perf_counter() - before - 0.005)


if __name__ == "__main__":
    asyncio.run(main())
