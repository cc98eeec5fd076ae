"""The run page in headless Chromium: text as sent, failures, search, related runs and erasure."""

import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from playwright.async_api import expect

from foveate import (
    PII,
    Agent,
    MockLLM,
    PromptInjection,
    ProviderError,
    ToolCall,
    attach,
    tool,
)
from foveate.core.messages import ServerToolCall, ServerToolResult, SourceCitation
from foveate.core.request import Reply
from foveate.llm import Refusal
from tests.media.samples import make_pdf
from tests.support.viewer import (
    EMAIL,
    INJECTION,
    PROMPT,
    dump,
    edit_messages,
    fail,
    make_screenshot,
    open_viewer,
    screenshot,
    wait_for_image,
    wait_for_step,
)

pytestmark = pytest.mark.slow


@tool(approval=True)
def pay():
    """Pay the invoice."""


async def test_text_is_displayed_as_sent_with_the_original_one_click_away():
    model = MockLLM([ToolCall("dump", {"size": 88_000}), "Done."], context_window=20_000)
    options = {"prompt": PROMPT, "guardrails": [PII()], "before_model": edit_messages}
    async with Agent(model, tools=[dump], **options) as agent:
        await agent.run(["Screen it.", attach(f"To {EMAIL}".encode(), name="a.txt")], run_id="r")
        async with open_viewer(agent, run="r", step=1) as page:
            await expect(page.locator(".prompt")).to_have_text(model.requests[0].system)
            await expect(page.locator(".sent mark")).to_have_text("<<EMAIL_ADDRESS_1>>")
            await expect(page.locator(".sent h4")).to_have_text("Sent to the model")
            edited, added = await page.locator(".new article[data-role=user]").all()
            await expect(edited.locator("h3")).to_contain_text("edited by before_model")
            await expect(added.locator("h3")).to_contain_text("added by before_model")
            await expect(edited.locator("p.text")).to_have_text("View it.")
            await edited.get_by_role("button", name="Show original").first.click()
            await expect(edited.locator("p.text")).to_have_text("Screen it.")
            await page.keyboard.press("j")
            result = page.locator(".new article[data-role=tool]")
            await expect(result.locator(".chip")).to_have_text(["masked", "truncated"])
            for button in await result.get_by_role(
                "button", name="more characters"
            ).element_handles():
                await button.click()
            assert await result.locator("p.text").text_content() == model.requests[1].turns[-2].text


@pytest.mark.parametrize(
    ("text", "options", "step_count"),
    [
        (INJECTION, {"guardrails": [PromptInjection()]}, "0 steps"),
        ("Go.", {"max_iterations": 1}, "1 step "),
    ],
    ids=["blocked", "max_iterations"],
)
async def test_unsent_messages_are_not_displayed_as_a_request(text, options, step_count):
    model = MockLLM([ToolCall("screenshot", {"number": 1})])
    async with Agent(model, tools=[screenshot], **options) as agent:
        await agent.run([text, attach(make_screenshot(2))], run_id="r")
        async with open_viewer(agent, run="r") as page:
            await expect(page.locator("main h2")).to_have_text("Not sent")
            await expect(page.locator(".step").last).to_contain_text("Not sent")
            await expect(page.locator(".total")).to_contain_text(step_count)
            await expect(page.locator("main h4")).to_have_text("Original")


@pytest.mark.parametrize("scope", ["run", "tenant"])
async def test_page_clears_when_its_run_is_erased(scope):
    model = MockLLM([ToolCall("screenshot", {"number": 1}), "Private answer."])
    async with Agent(model, tools=[screenshot], name="Private") as agent:
        await agent.run(["Private.", attach(make_screenshot(2))], run_id="r", tenant_id="t")
        async with open_viewer(agent, run="r", tenant="t") as page:
            await wait_for_image(page.locator(".new img"))
            store = agent.store
            await (
                store.delete_run("r", tenant_id="t") if scope == "run" else store.erase_tenant("t")
            )
            await expect(page.locator("main")).to_contain_text("has been deleted")
            await expect(page.locator("img:not(.brand img), .step")).to_have_count(0)
            assert "Private" not in await page.content()


async def test_open_step_reports_the_deletion_of_an_earlier_run_and_retains_its_masks():
    async with Agent(MockLLM(lambda request: "ok"), guardrails=[PII()]) as agent:
        await agent.run("Private.", run_id="a")
        await agent.run(f"Ask {EMAIL}.", run_id="b", runs=["a"])
        async with open_viewer(agent, run="b") as page:
            await expect(page.locator(".earlier")).to_contain_text("Private.")
            await agent.store.delete_run("a")
            await expect(page.locator(".mismatch")).to_contain_text("deletion of 1 earlier run")
            await expect(page.locator(".new p.text")).to_have_text("Ask <<EMAIL_ADDRESS_1>>.")
            await expect(page.locator("body")).not_to_contain_text("Private.")


async def test_keys_jump_between_failures_and_search_matches():
    script = [ToolCall("screenshot", {"number": number}) for number in range(1, 200)]
    script[49] = ToolCall("fail")
    script.insert(
        119, ProviderError("Too many.", status_code=400, refusal=Refusal("image_count", 5))
    )
    options = {
        "tools": [screenshot, fail],
        "max_iterations": 200,
        "guardrails": [PromptInjection()],
    }
    async with Agent(MockLLM([*script, INJECTION], max_images=10), **options) as agent:
        await agent.run("Watch.", run_id="r")
        async with open_viewer(agent, run="r", step=1) as page:
            await expect(page.get_by_role("button", name="3 failures")).to_be_visible()
            for key, step, kind in [
                ("f", 50, "failed"),
                ("f", 120, "error"),
                ("f", 200, "blocked"),
                ("F", 120, "error"),
            ]:
                await page.keyboard.press(key)
                await wait_for_step(page, step)
                await expect(page.locator(".failure .chip")).to_have_text(kind)
                for selector in (".step", ".thumbnail"):
                    await expect(
                        page.locator(f"{selector}[aria-selected=true][data-failed]")
                    ).to_contain_text(kind)
            await page.get_by_role("button", name="Attempt 1 (failed)").click()
            await expect(page.locator(".reply")).to_contain_text("no usable reply. Too many.")
            await page.keyboard.press("/")
            await page.keyboard.type("DISK is")
            await page.keyboard.press("Enter")
            await wait_for_step(page, 50)
            await expect(page.get_by_role("button", name="2 matching steps")).to_be_visible()
            await expect(page.locator(".step[data-match]")).to_have_count(2)


async def test_waiting_step_differs_from_failed_step():
    calls = [ToolCall("screenshot", {"number": 1}), ToolCall("pay")]
    async with Agent(MockLLM([calls, ProviderError("Down.")]), tools=[screenshot, pay]) as agent:
        await agent.run("Pay.", run_id="r")
        async with open_viewer(agent, run="r") as page:
            await expect(page.locator(".step .chip")).to_have_text("waiting")
            with pytest.raises(ProviderError):
                await agent.submit_approval("r", True)
            await expect(page.locator(".step").last).to_contain_text("Request failed")
            await expect(page.locator(".step .chip")).to_have_text("error")


async def test_live_update_retains_the_pdf_page_being_read():
    replies = asyncio.Queue()
    async with Agent(MockLLM(lambda request: replies.get()), tools=[screenshot]) as agent:
        task = asyncio.create_task(agent.run(attach(make_pdf(["a", "b", "c"])), run_id="r"))
        async with open_viewer(agent, run="r") as page:
            await page.locator(".unsent").get_by_label("Page").fill("3")
            await page.keyboard.press("Enter")
            for reply in (ToolCall("screenshot", {"number": 1}), "Done."):
                replies.put_nowait(reply)
            await task
            await expect(page.locator("header .chip")).to_have_text("success")
            await wait_for_step(page, 1)
            await expect(page.locator(".new .original input")).to_have_value("3")
            assert "page=3" in await page.locator(".new .original img").get_attribute("src")


async def test_each_of_60_sub_agents_links_to_its_step_and_back():
    child = Agent(MockLLM(lambda request: "Found."), name="scout")
    script = [
        [ToolCall("scout", {"task": f"Task {step}.{i}"}) for i in range(20)] for step in (1, 2, 3)
    ]
    async with Agent(MockLLM([*script, "Done."]), tools=[child.as_tool()]) as agent:
        await agent.run("Go.", run_id="r")
        async with open_viewer(agent, run="r", step=1) as page:
            await expect(page.locator(".total")).to_contain_text("including 60 sub-agent requests")
            for step in (1, 2, 3):
                await wait_for_step(page, step)
                await expect(page.locator(".child a")).to_have_count(20)
                await page.locator(".child a").last.click()
                await expect(page.locator(".new")).to_contain_text(f"Task {step}.19")
                await page.get_by_role("link", name="Started by a step of r").click()
                await expect(page.locator(".reply")).to_contain_text(f"Task {step}.19")
                await page.keyboard.press("j")


@pytest.mark.parametrize("linkage", ["conversation_id", "runs"])
async def test_conversation_lists_every_turn_with_the_total_cost(linkage, monkeypatch):
    monkeypatch.setattr("foveate.serve.viewer.run_list._TURN_BATCH_SIZE", 25)
    async with Agent(MockLLM(lambda request: Reply(("Yes.",), cost_usd=0.25))) as agent:
        for number in range(1, 61):
            value = "c" if linkage == "conversation_id" else [f"r{n}" for n in range(1, number)]
            await agent.run(f"Question {number}?", run_id=f"r{number}", **{linkage: value})
        async with open_viewer(agent, run="r2") as page:
            await expect(page.locator(".total")).to_contain_text("$0.2500 for this run")
            await page.get_by_text("turn 2 of 60 · $15.00 for all turns").click()
            await page.get_by_role("link", name="Question 60?").click()
            await expect(page.locator(".new")).to_contain_text("Question 60?")


async def test_server_tools_and_sources_are_displayed():
    parts = (
        ServerToolCall("web_search", {"query": "tides"}, "s1"),
        ServerToolResult("web_search", "s1", "Quota exceeded.", success=False),
        "High at noon.",
        SourceCitation(0, 4, "https://example.com/tides", "Tide table", "12:00"),
        SourceCitation(0, 4, "javascript:alert(1)", "Script"),
    )
    async with Agent(MockLLM([Reply(parts)])) as agent:
        await agent.run("Tides?", run_id="r")
        async with open_viewer(agent, run="r") as page:
            await expect(page.locator(".server")).to_contain_text(["tides", "Quota exceeded."])
            await expect(page.locator(".step .chip")).to_have_text("failed")
            await expect(page.locator(".source")).to_contain_text(["12:00", "Script"])
            await expect(page.locator(".source a")).to_have_text("Tide table")


async def test_version_1_step_says_what_it_lacks(tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.db")) as db:
        db.executescript((Path(__file__).parents[1] / "formats/version1.sql").read_text("utf-8"))
    async with Agent(MockLLM([]), database_url=f"sqlite:///{tmp_path}/old.db") as agent:
        await agent.store.migrate()
        async with open_viewer(agent, run="finished", tenant="acme", step=1) as page:
            await expect(page.locator(".mismatch")).to_contain_text("lacks its prompt")
