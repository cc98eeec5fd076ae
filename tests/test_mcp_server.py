"""`foveate mcp`, tested with the official MCP client."""

import base64
import io
import sys

import openpyxl
import PIL.Image
import pytest
from mcp import Client, StdioServerParameters

from foveate import MediaPolicy
from foveate.core.attachments import MEDIA_ID
from foveate.llm.content_blocks import get_offline_profile
from foveate.mcp_server import PORTABLE_PROFILE, FileServer
from tests.media import samples
from tests.support import ROOT


def connect_client(*directories, profile=PORTABLE_PROFILE, **options):
    return Client(FileServer(directories, profile, MediaPolicy(), **options).create_server())


def get_text(result):
    return "\n".join(block.text for block in result.content if block.type == "text")


def get_images(result):
    blocks = (block for block in result.content if block.type == "image")
    return [PIL.Image.open(io.BytesIO(base64.b64decode(block.data))) for block in blocks]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_command_reads_heic_scanned_pdf_and_workbook(tmp_path, mode):
    (tmp_path / "photo.heic").write_bytes(samples.make_heic())
    samples.make_quadrants(850, 1100).save(tmp_path / "scan.pdf")
    workbook = openpyxl.Workbook()
    workbook.active.append(["Total", -1234.5])
    workbook.save(tmp_path / "ledger.xlsx")
    command = StdioServerParameters(
        command=sys.executable,
        args=["-m", "foveate", "mcp", str(tmp_path)],
        env={"PYTHONPATH": str(ROOT / "src")},
    )
    async with Client(command, mode=mode) as client:
        names = [tool.name for tool in (await client.list_tools()).tools]
        assert names == ["read", "look", "search_file", "query_table"]
        assert "ledger.xlsx" in get_text(await client.call_tool("read", {}))
        photo, scan, ledger = [
            await client.call_tool("read", {"path": name})
            for name in ("photo.heic", "scan.pdf", "ledger.xlsx")
        ]
    [image], [page] = get_images(photo), get_images(scan)
    assert image.format in ("JPEG", "PNG") and not image.getexif()
    assert photo.meta["foveate/notices"]
    assert page.height > page.width and "-1234.5" in get_text(ledger)


async def test_image_is_fitted_and_look_crops_the_original(tmp_path):
    samples.make_quadrants(2400, 1600).save(tmp_path / "a.jpg", exif=samples.make_exif())
    async with connect_client(tmp_path) as client:
        result = await client.call_tool("read", {"path": "a.jpg"})
        [image] = get_images(result)
        assert image.width <= 1568 and not image.getexif()
        for id in (MEDIA_ID.search(get_text(result))[0], "a.jpg"):
            cropped = await client.call_tool("look", {"id": id, "region": [0, 0, 0.25, 0.25]})
            assert [crop.size for crop in get_images(cropped)] == [(600, 400)]
    larger_profile = await get_offline_profile("anthropic:claude-opus-4-7")
    async with connect_client(tmp_path, profile=larger_profile) as client:
        assert get_images(await client.call_tool("read", {"path": "a.jpg"}))[0].width > 1568


async def test_long_pdf_is_text_and_look_returns_page_image(tmp_path):
    pages = [f"Marker {number} end" for number in range(1, 31)]
    (tmp_path / "long.pdf").write_bytes(samples.make_pdf(pages))
    profile = await get_offline_profile("anthropic:claude-sonnet-4-6")
    async with connect_client(tmp_path, profile=profile) as client:
        result = await client.call_tool("read", {"path": "long.pdf"})
        text = get_text(result)
        assert "Marker 1 end" in text and "Marker 30 end" in text
        last = await client.call_tool("look", {"id": MEDIA_ID.search(text)[0], "pages": [30]})
    assert "Marker 30 end" in get_text(last) and len(get_images(last)) == 1


async def test_long_scan_is_previewed_by_its_first_page(tmp_path):
    page = samples.make_quadrants(85, 110)
    page.save(tmp_path / "scan.pdf", save_all=True, append_images=[page] * 29)
    async with connect_client(tmp_path) as client:
        result = await client.call_tool("read", {"path": "scan.pdf"})
    assert "It has 30 pages" in get_text(result) and len(get_images(result)) == 1


async def test_invalid_calls_are_tool_errors_without_paths(tmp_path):
    (directory := tmp_path / "served").mkdir()
    (tmp_path / "outside.txt").write_text("secret")
    (directory / ".env").write_text("secret")
    (directory / "corrupt.png").write_bytes(samples.encode_image(samples.make_quadrants())[:60])
    paths = ["../outside.txt", str(tmp_path / "outside.txt"), ".env", "no.png", "corrupt.png", "\0"]
    calls = [(name, {key: p}) for p in paths for name, key in (("read", "path"), ("look", "id"))]
    calls += [("look", {"id": "img_0123456789ab"}), ("read", {"offset": 0}), ("write", {})]
    async with connect_client(directory) as client:
        for name, arguments in calls:
            result = await client.call_tool(name, arguments)
            assert result.is_error, arguments
            assert "secret" not in get_text(result) and str(tmp_path) not in get_text(result)
    async with connect_client(directory, include_hidden=True) as client:
        assert "secret" in get_text(await client.call_tool("read", {"path": ".env"}))


async def test_files_are_searched_and_queried_by_path(tmp_path):
    (tmp_path / "costs.csv").write_text("item;cost\nrent;900,50\npower;99,50\n")
    async with connect_client(tmp_path) as client:
        arguments = {"id": "costs.csv", "sql": "SELECT sum(cost) FROM data"}
        assert "| 1000.00 |" in get_text(await client.call_tool("query_table", arguments))
        assert "power;99,50" in get_text(await client.call_tool("search_file", {"query": "power"}))
        assert (await client.call_tool("query_table", arguments | {"sql": "DROP x"})).is_error
