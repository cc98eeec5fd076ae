"""A lower bound, not a library: it does only the work that a durable run cannot avoid."""

import asyncio
import hashlib
import io
import sqlite3
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import aiohttp
import pybase64
from msgspec.json import decode, encode
from PIL import Image

HEAD = b'{"model":"claude-sonnet-4-6","max_tokens":1024,"messages":['
IMAGE = b'{"type":"image","source":{"type":"base64","media_type":"image/%s","data":"%s"}}'


def encode_image_block(data):
    image = Image.open(io.BytesIO(data))
    if image.format == "PNG":
        image.verify()
        return IMAGE % (b"png", pybase64.b64encode(data))
    image.draft("RGB", (1270, 952))
    image.resize((1270, 952), Image.Resampling.BICUBIC).save(
        out := io.BytesIO(), "JPEG", quality=85
    )
    return IMAGE % (b"jpeg", pybase64.b64encode(out.getvalue()))


@asynccontextmanager
async def open_agent(url, state_directory, read_screenshot):
    db = sqlite3.connect(state_directory / "runs.db", check_same_thread=False)
    db.executescript(
        "pragma journal_mode=wal; pragma synchronous=full;"
        "create table journal (run, seq, entry, primary key (run, seq));"
        "create table blobs (sha256 primary key, data)"
    )
    writer = ThreadPoolExecutor(1)

    def append(run_id, seq, entry, data):
        with db:
            if data:
                db.execute(
                    "insert or ignore into blobs values (?, ?)",
                    (hashlib.sha256(data).digest(), data),
                )
            db.execute("insert into journal values (?, ?, ?)", (run_id, seq, entry))

    async def run(text, photo, conversation):
        run_id, body = uuid.uuid4().hex, [] if conversation is None else conversation
        body.append(b"," if body else HEAD)

        async def add_message(before, data, after):
            block = [b",", await asyncio.to_thread(encode_image_block, data)] if data else []
            await asyncio.get_running_loop().run_in_executor(
                writer, append, run_id, len(body), before, data
            )
            body.extend([before, *block, after] if data else [before + after])

        async def iter_chunks():
            buffer = bytearray()
            for chunk in body:
                if len(chunk) < 65536:
                    buffer += chunk
                else:
                    yield bytes(buffer)
                    buffer.clear()
                    yield chunk
            yield bytes(buffer) + b"]}"

        await add_message(
            b'{"role":"user","content":[' + encode({"type": "text", "text": text}), photo, b"]}"
        )
        while True:
            length = {"content-length": str(sum(map(len, body)) + 2)}
            async with http.post(f"{url}/v1/messages", data=iter_chunks(), headers=length) as reply:
                block = decode(await reply.read())["content"][0]
            await add_message(b',{"role":"assistant","content":[' + encode(block), None, b"]}")
            if block["type"] == "text":
                return block["text"]
            index = block["input"]["index"]
            data = read_screenshot(index) if block["name"] == "screenshot" else None
            text_block = encode(
                {"type": "text", "text": "Captured." if data else f"record {index} " * 40}
            )
            opening = (
                b',{"role":"user","content":[{"type":"tool_result","tool_use_id":%s,"content":['
            )
            await add_message(opening % encode(block["id"]) + text_block, data, b"]}]}")

    async with aiohttp.ClientSession() as http:
        yield run
    db.close()
