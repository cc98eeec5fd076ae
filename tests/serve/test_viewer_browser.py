"""The viewer's pages, tested in headless Chromium."""

import asyncio
import hashlib
import json
import re

import pytest
from playwright.async_api import expect

from foveate import Agent, Citation, Compaction, DropPolicy, MediaPolicy, attach, look
from foveate.core.attachments import MEDIA_ID
from foveate.media import inspect_attachment
from foveate.testing import MockLLM, ToolCall
from tests.media.samples import (
    encode_image,
    make_animation,
    make_audio_video,
    make_pdf,
    make_quadrants,
)
from tests.support.browser import TOKEN, open_browser, serve_viewer
from tests.support.fake_server import FakeServer, ScriptedReply
from tests.support.viewer import (
    make_screenshot,
    open_viewer,
    screenshot,
    wait_for_image,
    wait_for_step,
)

pytestmark = pytest.mark.slow


def make_screenshot_model(step_count):
    calls = [ToolCall("screenshot", {"number": number}) for number in range(1, step_count)]
    return MockLLM([*calls, "Done."])


async def read_displayed_request(page):
    """Page through the displayed request, and return its files' digests and its text."""
    digests, texts, section = [], [], page.locator(".new")
    while True:
        files = section.locator(
            ".rendition :is(img, audio), .rendition[data-kind=pdf] figcaption a"
        )
        urls = await files.evaluate_all(
            "(all) => all.filter((e) => !e.src?.includes('/preview')).map((e) => e.src ?? e.href)"
        )
        bodies = [await (await page.request.get(url)).body() for url in urls]
        digests[:0] = [hashlib.sha256(body).hexdigest() for body in bodies]
        for details in await section.locator(".rendition details").all():
            await details.evaluate("(node) => { node.open = true }")
            await expect(details.locator("pre")).to_be_attached()
        text_nodes = section.locator(
            ".label, .placeholder, .omission, .rendition pre, article > .text"
        )
        texts += await text_nodes.all_text_contents()
        if await section.locator("button:enabled:text-is('Earlier')").count():
            await page.get_by_role("button", name="Earlier").click()
        elif await section.evaluate("(node) => node.className") == "new" and (
            await page.locator(".earlier").count()
        ):
            section = page.locator(".earlier")
        else:
            return digests, texts


async def assert_requests_displayed(page, requests):
    for step, request in enumerate(requests, 1):
        await page.locator(".step").nth(step - 1).click()
        await wait_for_step(page, step)
        digests, texts = await read_displayed_request(page)
        images = [part.sha256 for part in request.images]
        other_digests = [part.sha256 for part in (*request.pdfs, *request.audio)]
        assert [digest for digest in digests if digest not in other_digests] == images
        assert sorted(digests) == sorted(images + other_digests)
        assert [line for line in texts if line not in request.text] == []
        # Every label and placeholder contains a media id, so equal ids prove that none is missing.
        sent = re.sub(r"\[Shown after the tool results.*", "", request.text)
        assert sorted(MEDIA_ID.findall("\n".join(texts))) == sorted(MEDIA_ID.findall(sent))


@pytest.mark.parametrize("model", ["anthropic:claude-sonnet-4-6", "gemini:gemini-2.5-flash"])
async def test_each_request_is_displayed_as_provider_received_it(model, monkeypatch):
    photo = encode_image(make_quadrants(3600, 2400), "TIFF")
    zoom = {"id": f"img_{hashlib.sha256(photo).hexdigest()[:12]}", "region": [0.5, 0, 1, 0.25]}
    script = ["Noted.", ScriptedReply(calls=[("look", zoom), ("screenshot", {"number": 0})])]
    script += [ScriptedReply(calls=[("screenshot", {"number": number})]) for number in range(1, 6)]
    files = [encode_image(make_quadrants(1000, 9000)), make_animation(), make_pdf(["one", "two"])]
    policy = MediaPolicy(drop=DropPolicy(1, 3), on_unsupported="placeholder")
    with FakeServer(script) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        async with Agent(model, tools=[screenshot, look], media=policy) as agent:
            await agent.run(
                ["Keep this.", attach(photo), attach(make_screenshot(99))], run_id="first"
            )
            await agent.blobs.purge(hashlib.sha256(make_screenshot(99)).hexdigest())
            question = [
                "Compare.",
                *map(attach, files),
                attach(make_audio_video("wav", audio_codec="pcm_s16le")),
            ]
            question.append(attach(b"a,b\n1,2", name="table.csv"))
            await agent.run(question, runs=["first"], run_id="second")
            assert len(server.requests) == 8 and "omitted from context" in server.requests[-1].text
            async with open_viewer(agent, run="second") as page:
                await assert_requests_displayed(page, server.requests[1:])
                await page.locator(".step").nth(1).click()
                await wait_for_step(page, 2)
                await wait_for_image(original := page.locator(".new .original img").first)
                image_box = await original.bounding_box()
                region = await page.locator(".new rect").bounding_box()
    assert region["x"] == pytest.approx(image_box["x"] + image_box["width"] / 2, abs=5)
    assert region["height"] == pytest.approx(image_box["height"] / 4, abs=10)


async def test_summary_is_displayed_instead_of_summarised_turns():
    model = MockLLM(lambda request: "Wordy. " * 200)
    compaction = Compaction(max_tokens=600, provider=MockLLM(lambda request: "A summary."))
    async with Agent(model, compaction=compaction) as agent:
        await agent.run(["First.", attach(make_screenshot(1))], run_id="a")
        await agent.run("Second.", runs=["a"], run_id="b")
        await agent.run("Third.", runs=["a", "b"], run_id="c")
        sent = "\n".join(turn.text for turn in model.requests[-1].turns)
        assert "First." not in sent
        async with open_viewer(agent, run="c") as page:
            await expect(page.locator(".summary")).to_contain_text("A summary.")
            digests, texts = await read_displayed_request(page)
            assert digests == [] and all(line in sent for line in texts)
            await page.get_by_label("Filter messages").select_option(index=1)
            await expect(page.locator(".earlier")).to_contain_text("First.")


async def test_run_with_500_steps_has_bounded_node_and_image_counts():
    async with Agent(make_screenshot_model(500), tools=[screenshot], max_iterations=500) as agent:
        await agent.run("Watch.", run_id="long")
        async with serve_viewer(agent.store) as link, open_browser() as page:
            image_urls = []
            page.on("request", lambda r: r.resource_type == "image" and image_urls.append(r.url))
            await page.goto(f"{link}&run=long")
            await wait_for_step(page, 500)
            await wait_for_image(page.locator(".thumbnail[aria-selected=true] img"))
            assert len(image_urls) < 30
            # Scroll from the end to the start, by one viewport in each animation frame.
            max_node_count = await page.evaluate("""async () => {
                let maxCount = 0;
                for (let fraction = 1; fraction >= -0.01; fraction -= 0.02) {
                    steps.scrollTop = fraction * steps.scrollHeight;
                    filmstrip.scrollLeft = fraction * filmstrip.scrollWidth;
                    await new Promise(requestAnimationFrame);
                    maxCount = Math.max(maxCount, document.querySelectorAll("*").length);
                }
                return maxCount;
            }""")
            await page.locator(".step", has_text="screenshot").locator("text='3'").click()
            await wait_for_step(page, 3)
            await wait_for_image(page.locator(".thumbnail[aria-selected=true] img"))
            assert max_node_count < 400 and len(image_urls) < 60


async def test_page_updates_during_run_and_after_purge():
    replies = asyncio.Queue()
    agent = Agent(MockLLM(lambda request: replies.get()), tools=[screenshot])
    async with agent, open_viewer(agent) as page:
        await expect(page.locator("h1")).to_have_text("0 runs")
        assert TOKEN not in page.url
        run_task = asyncio.create_task(agent.run("Watch.", tenant_id="a&b", run_id="x/../y #1"))
        await page.get_by_role("link", name="Watch.").click()
        await expect(page.locator("header .chip")).to_have_text("running")
        for number in (1, 2):
            replies.put_nowait(ToolCall("screenshot", {"number": number}))
            await expect(page.locator(".step")).to_have_count(number + 1)
            await expect(page.locator(".unsent h2")).to_have_text("In progress")
            await wait_for_image(page.locator(".unsent img"))
        replies.put_nowait("All quiet.")
        await expect(page.locator(".reply")).to_contain_text("All quiet.")
        await expect(page.locator("header .chip")).to_have_text("success")
        await run_task

        await agent.blobs.purge(hashlib.sha256(make_screenshot(2)).hexdigest(), tenant_id="a&b")
        await expect(page.locator(".new .empty-state")).to_contain_text("Purged")
        await expect(page.locator(".thumbnail[aria-selected=true]")).to_contain_text("purged")
        await expect(page.locator(".new img")).to_have_count(0)
        await wait_for_image(page.locator(".earlier img"))


async def test_markup_is_displayed_as_text_and_stored_html_never_executes():
    markup = "<img src=x onerror=\"document.title='ran'\"><b id=injected>"
    script = "<script>document.title='ran'</script>"
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" width="90" height="60">{script}</svg>'
    files = [
        attach(make_screenshot(1), name=markup),
        attach(svg.encode(), name="drawing.svg"),
        attach(f"<!doctype html><html><body>Hello{script}".encode(), name="page.html"),
    ]
    model = MockLLM([ToolCall(markup, {markup: markup}), markup], model=markup)
    async with Agent(model, name=markup) as agent:
        await agent.run([markup, *files], tenant_id=markup, run_id=markup)
        async with open_viewer(agent) as page:
            await page.get_by_role("link", name=markup).click()
            await expect(page.locator(".reply .text")).to_have_text(markup)
            await expect(page.locator(".name bdi").first).to_have_text(markup)
            await expect(page.locator("h1")).to_have_text(markup)
            await page.locator(".step").first.click()
            await expect(page.locator(".new .original pre")).to_contain_text(script)
            await wait_for_image(page.locator(".new .original img").first)
            assert await page.locator("#injected, img[src=x], body script").count() == 0
            for link in await page.locator(".new .original figcaption a").all():
                async with page.expect_download():
                    await link.evaluate("(link) => { location = link.href }")
            assert await page.title() == f"{markup} · foveate"


async def test_keyboard_selects_steps_and_narrow_screen_has_no_horizontal_scroll():
    async with Agent(make_screenshot_model(30), tools=[screenshot]) as agent:
        await agent.run(
            ["w" * 500, attach(encode_image(make_quadrants(3000, 900)), name="n" * 200)], run_id="r"
        )
        async with open_viewer(agent, width=375, run="r", step=5) as page:
            await wait_for_step(page, 5)
            await page.get_by_role("listbox", name="Steps").focus()
            for key, step in {"j": 6, "ArrowUp": 5, "End": 30, "k": 29, "Home": 1}.items():
                await page.keyboard.press(key)
                await wait_for_step(page, step)
                await expect(page.locator(".step[aria-selected=true]")).to_be_in_viewport()
            assert page.url.endswith("step=1")
            assert await page.evaluate("() => document.documentElement.scrollWidth") == 375


async def test_audio_player_can_seek():
    async with Agent(MockLLM(["ok"], audio_types=("audio/wav",))) as agent:
        await agent.run(attach(make_audio_video("wav", 20, "pcm_s16le")), run_id="r")
        async with open_viewer(agent, run="r") as page:
            player = page.locator(".sent audio")
            await expect(player).to_have_js_property("readyState", 4)
            assert await player.evaluate("(a) => a.seekable.end(0)") == pytest.approx(20, abs=0.2)


async def test_invalid_token_displays_instructions():
    async with (
        Agent(MockLLM([])) as agent,
        serve_viewer(agent.store) as link,
        open_browser() as page,
    ):
        await page.goto(link.replace(TOKEN, "wrong"))
        await expect(page.get_by_role("alert")).to_contain_text("link that foveate ui printed")


@pytest.mark.parametrize(
    ("data", "media_type"),
    [(make_pdf(["Cover", "Pay 30"]), "image/"), (b"Cover\n" * 3400 + b"Pay 30", "text/plain")],
    ids=["pdf", "text"],
)
async def test_citation_links_to_the_cited_page(data, media_type):
    file = attach(data, name="terms")
    answer = json.dumps({"media_id": inspect_attachment(file).id, "page": 2, "quote": "Pay 30"})
    async with Agent(MockLLM([answer]), output_type=Citation) as agent:
        await agent.run(file, run_id="r")
        async with open_viewer(agent, run="r") as page:
            await expect(page.locator(".citation")).to_have_text("Cites terms, page 2 verified")
            url = await page.locator(".citation a").evaluate("(link) => link.href")
            response = await page.request.get(url)
            assert "page=2" in url and response.headers["content-type"].startswith(media_type)
            assert media_type == "image/" or (await response.text()).endswith("Pay 30")
