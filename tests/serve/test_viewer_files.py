"""The viewer's token and its display of files, tested in headless Chromium."""

import io
import logging
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from PIL import Image
from playwright.async_api import expect

from foveate import Agent, ComputerTool, attach, query_table, search_file
from foveate.media import inspect_attachment
from foveate.testing import MockLLM, ToolCall
from tests.media.office_samples import make_docx, make_paragraph, make_run
from tests.media.samples import encode_image, make_audio_video, make_pdf, make_quadrants, make_zip
from tests.support.browser import TOKEN
from tests.support.computer import FakeComputer
from tests.support.viewer import open_viewer, wait_for_image

pytestmark = pytest.mark.slow


PNG = encode_image(make_quadrants())


@asynccontextmanager
async def open_attachments(*files, **model_options):
    async with Agent(MockLLM(["ok"], **model_options)) as agent:
        await agent.run(list(files), run_id="r")
        async with open_viewer(agent, run="r", step=1) as page:
            yield page


async def test_other_port_receives_no_credential():
    received_headers = []

    async def record_request(request):
        received_headers.extend(request.headers.items())
        return web.Response(text="<p>Another application", content_type="text/html")

    async with open_attachments(attach(PNG)) as page, RawTestServer(record_request) as server:
        await wait_for_image(page.locator(".sent img"))
        viewer_host = await page.evaluate("location.host")
        await page.evaluate("(url) => { location = url }", str(server.make_url("/")))
        await expect(page.locator("p")).to_have_text("Another application")
        assert await page.evaluate("localStorage.length + sessionStorage.length") == 0
        assert await page.context.cookies() == []
    names = {name.lower() for name, _ in received_headers}
    assert "host" in names and not names & {"cookie", "authorization"}
    assert TOKEN not in str(received_headers) and viewer_host not in str(received_headers)


async def test_reload_new_tab_and_full_size_link_need_no_token_in_url(caplog):
    caplog.set_level(logging.INFO, "uvicorn.access")
    async with open_attachments(attach(PNG)) as page:
        await wait_for_image(page.locator(".sent img"))
        await page.reload()
        await wait_for_image(page.locator(".sent img"))
        assert TOKEN not in page.url
        for url in (page.url, f"{page.url}&token=outdated"):
            tab = await page.context.new_page()
            await tab.goto(url)
            await wait_for_image(tab.locator(".sent img"))
        async with page.expect_popup() as popup_info:
            await page.locator(".sent img").click()
        popup = await popup_info.value
        await expect(popup.locator("img")).to_have_js_property(
            "naturalWidth", make_quadrants().width
        )
        async with aiohttp.ClientSession() as http:
            assert await (await http.get(popup.url)).read() == PNG
            assert (await http.get(popup.url.replace("api/file", "api/run"))).status == 401
    assert "/api/file" in caplog.text and TOKEN not in caplog.text


async def test_unsupported_audio_and_video_play_as_converted_previews():
    files = [
        make_audio_video("aiff", 4, "pcm_s16be"),
        b"#!AMR\n" + (b"\x04" + bytes(12)) * 200,
        make_audio_video("avi", 4, "mp3", "mpeg4"),
        # The browser supports this container and its audio, but not its video.
        make_audio_video("mp4", 4, "aac", "mpeg4", rotation=-90),
    ]
    async with open_attachments(*map(attach, files), audio_types=("audio/wav",)) as page:
        for index, video_width in enumerate([None, None, 120, 80]):
            original = page.locator(".original").nth(index)
            player = original.locator("audio, video")
            if video_width:
                await player.evaluate(
                    "(video) => { video.muted = true; video.play().catch(Boolean) }"
                )
            await expect(original.get_by_role("status")).to_have_text("Converted preview")
            await expect(player).to_have_js_property("readyState", 4)
            assert await player.evaluate("(player) => player.videoWidth") == video_width
            position = await player.evaluate("""(player) => new Promise((resolve) => {
                player.pause();
                player.onseeked = () => resolve(player.currentTime);
                player.currentTime = 3;
            })""")
            assert position == pytest.approx(3, abs=0.1)
        await expect(page.locator(".sent [role=status]:visible")).to_have_count(0)


async def test_downloads_have_names_and_extensions():
    tiff = encode_image(make_quadrants(), "TIFF")
    unnamed = attach(encode_image(make_quadrants(), "BMP"))
    async with open_attachments(attach(tiff, name="Übersicht 1;2.tiff"), unnamed) as page:
        await expect(page.locator("figcaption a[href]")).to_have_count(4)
        names = []
        for link in await page.locator("figcaption a").all():
            async with page.expect_download() as download_info:
                await link.click()
            names.append((await download_info.value).suggested_filename)
    media_id = inspect_attachment(unnamed).id
    assert names[:2] == ["Übersicht 1;2.tiff", "Übersicht 1;2-sent.png"]
    assert names[2:] == [f"{media_id}.bmp", f"{media_id}-sent.png"]


async def test_originals_are_decoded_or_extracted():
    japanese = "請求書を添付しました。ご確認のほど、よろしくお願いいたします。"
    mail = b"From: a@example.com\nMessage-ID: <1@example.com>\nContent-Transfer-Encoding: base64"
    files = {
        japanese: attach(japanese.encode("shift_jis"), name="a.txt"),
        "Grüße": attach("Grüße".encode("utf-16"), name="b.txt"),
        "Да": attach("Да".encode("koi8-r"), name="c.txt", encoding="koi8-r"),
        "Net 30": attach(make_docx(make_paragraph(make_run("Net 30")))),
        "Hello": attach(mail + b"\n\nSGVsbG8=\n", name="d.eml"),
    }
    async with open_attachments(*files.values()) as page:
        await expect(page.locator(".original pre")).to_contain_text(list(files))
        summaries = ["Text"] * 3 + ["Extracted text"] * 2
        await expect(page.locator(".original summary")).to_have_text(summaries)


async def test_rotated_heic_says_that_it_was_rotated():
    (exif := Image.Exif())[0x0112] = 6
    heif_file = pytest.importorskip("pillow_heif").from_pillow(make_quadrants())
    heif_file.save(buffer := io.BytesIO(), exif=exif.tobytes())
    async with open_attachments(attach(buffer.getvalue())) as page:
        await expect(page.locator(".sent ul")).to_contain_text("It was rotated upright.")


async def test_computer_actions_are_drawn_on_the_preceding_screenshot():
    actions = [
        {"type": "click", "x": 80, "y": 50, "count": 2},
        {"type": "type", "text": "<b>hi</b>"},
        {"type": "keys", "keys": ["Control", "s"]},
        {"type": "drag", "path": [[160, 100], [240, 150]]},
        {"type": "scroll", "dy": 300},
        {"type": "move", "x": 32, "y": 180},
    ]
    zoom = [{"type": "zoom", "region": [160, 0, 320, 100]}]
    batches = [[{"type": "screenshot"}], zoom, actions, [{"type": "click", "x": 999, "y": 5}]]
    model = MockLLM([*(ToolCall("computer", {"actions": batch}) for batch in batches), "Done."])
    async with Agent(model, tools=[ComputerTool(FakeComputer(), settle_seconds=0)]) as agent:
        result = await agent.run("Edit.", run_id="r")
        screenshot = next(message.media[0] for message in result.messages if message.media)
        async with open_viewer(agent, run="r", step=3) as page:
            drawing = page.locator(".reply .computer")
            await expect(drawing.locator("li p")).to_have_text(
                [
                    "double click at (80, 50)",
                    "type <b>hi</b>",
                    "press Control+s",
                    "drag from (160, 100) to (240, 150)",
                    "scroll down 300 px",
                    "move at (32, 180)",
                ]
            )
            # The zoomed image is more recent, but coordinates never refer to it.
            await expect(drawing.locator("figcaption")).to_contain_text(screenshot.id)
            await wait_for_image(drawing.locator("img"))
            image_box, centres = await drawing.locator("img").bounding_box(), []
            for marker in await drawing.locator(".marker").all():
                box = await marker.bounding_box()
                for axis, side, length in (("x", "width", 320), ("y", "height", 200)):
                    offset = box[axis] + box[side] / 2 - image_box[axis]
                    centres.append(offset / image_box[side] * length)
            assert centres == pytest.approx([80, 50, 160, 100, 240, 150, 32, 180], abs=1.5)
            await page.keyboard.press("k")
            await expect(drawing.locator("li p")).to_have_text(["zoom from (160, 0) to (320, 100)"])
            await expect(drawing.locator("path").last).to_have_attribute("d", "M160,0H320V100H160z")
            await page.locator(".step").nth(3).click()
            await expect(drawing).to_contain_text("outside the 320×200 screenshot")


async def test_container_lists_members_and_groups_their_renditions():
    members = {"notes.txt": "Call back.", "photos/a.png": PNG, "broken.png": PNG[:40]}
    members["inner.zip"] = make_zip({"deep.txt": "Nested."})
    async with open_attachments(attach(make_zip(members), name="all.zip")) as page:
        rows = page.locator(".sent .rows").first.locator("> div")
        await expect(rows.locator("bdi")).to_have_text(list(members))
        await expect(rows.filter(has=page.locator(".chip"))).to_contain_text(
            "broken.pngnot included"
        )
        names = ["notes.txt", "photos/a.png", "inner.zip", "deep.txt"]
        await expect(page.locator(".member h5 bdi")).to_have_text(names)
        await expect(page.locator(".member").first.locator("pre")).to_contain_text("Call back.")
        await wait_for_image(page.locator(".member").nth(1).locator("img"))
        await expect(page.locator(".original pre")).to_contain_text("── deep.txt ──\nNested.")


async def test_search_hits_link_to_pages_and_query_result_is_a_table():
    pdf = attach(make_pdf(["Cover", "Pay within 30 days"]), name="terms.pdf")
    table = attach(b'item,total\n"a | <b>",3\nc,4\n', name="sales.csv")
    query = {"id": inspect_attachment(table).id, "sql": "SELECT * FROM data"}
    calls = [ToolCall("search_file", {"query": "30 days"}), ToolCall("query_table", query)]
    async with Agent(MockLLM([*calls, "ok"]), tools=[search_file, query_table]) as agent:
        await agent.run([pdf, table], run_id="r")
        async with open_viewer(agent, run="r", step=2) as page:
            await expect(page.locator(".new .name")).to_contain_text(
                "Search results from terms.pdf"
            )
            await expect(page.locator(".new .rows p").last).to_have_text("Pay within 30 days")
            async with page.expect_popup() as popup_info:
                await page.locator(".new").get_by_role("link", name="Page 2").click()
            popup = await popup_info.value
            await wait_for_image(popup.locator("img"))
            assert "page=2" in popup.url
            await page.locator(".step").nth(2).click()
            await expect(page.locator(".new .name")).to_contain_text("Query result from sales.csv")
            cells = ["item", "total", "a | <b>", "3", "c", "4"]
            await expect(page.locator(".new :is(th, td)")).to_have_text(cells)
