"""The viewer's run list, tested in headless Chromium."""

import re
from contextlib import asynccontextmanager
from datetime import date, timedelta

import pytest
from playwright.async_api import expect

from foveate import PII, Agent, ModelPricing, PriceTable
from foveate.core.messages import RunStatus
from foveate.testing import MockLLM, ToolCall
from tests.support.viewer import fail, open_viewer

pytestmark = pytest.mark.slow


@pytest.fixture
async def make_agent(tmp_path):
    """A factory of agents that share a database. The default model answers "ok"."""
    agents = []

    def make_agent(script=lambda request: "ok", **options):
        agents.append(Agent(MockLLM(script), database_url=f"sqlite:///{tmp_path}/a.db", **options))
        return agents[-1]

    yield make_agent
    for agent in agents:
        await agent.aclose()


@asynccontextmanager
async def open_list(agent, width=1280):
    async with open_viewer(agent, width) as page:
        await expect(page.locator("h1")).to_contain_text("run")
        yield page


async def navigate(page, fragment):
    """Go to `#fragment`, and wait until the previous page has been replaced."""
    previous = await page.query_selector("main")
    await page.goto(f"{page.url.partition('#')[0]}#{fragment}")
    await previous.wait_for_element_state("hidden")


async def expect_runs(page, *inputs):
    await expect(page.locator(".match .task a")).to_have_text(list(inputs))
    await expect(page.locator("h1")).to_have_text(re.compile(f"^{len(inputs)} runs?$"))


async def test_each_filter_selects_runs_and_survives_reload(make_agent):
    await make_agent(["Zurück."], name="Billing").run("A", run_id="id-1", metadata={"user": 7})
    await make_agent().run("B 100%", tenant_id="acme", metadata={"user": "x=y"})
    await (agent := make_agent()).create_run("C")
    everything, today = ["C", "B 100%", "A"], date.today()
    async with open_list(agent) as page:
        options = await page.locator("option").evaluate_all("nodes => nodes.map((n) => n.value)")
        assert options == ["", *RunStatus]
        for name, value, expected in [
            ("q", "ID-1", ["A"]),
            ("q", "ZURÜCK", ["A"]),
            ("q", "%", ["B 100%"]),
            ("agent", "bill", ["A"]),
            ("tenant", "acme", ["B 100%"]),
            ("model", "absent", []),
            ("model", "MOCK", everything),
            ("metadata", "user=7", ["A"]),
            ("metadata", "user=x=y", ["B 100%"]),
            ("metadata", '{"user": 7}', ["A"]),
            ("from", str(today + timedelta(2)), []),
            ("to", str(today - timedelta(2)), []),
        ]:
            await page.locator(f"[name={name}]").fill(value)
            await expect_runs(page, *expected)
            await page.reload()
            await expect(page.locator(f"[name={name}]")).to_have_value(value)
            await expect_runs(page, *expected)
            await page.get_by_role("link", name="Clear filters").click()
            await expect(page.locator(f"[name={name}]")).to_have_value("")
        day = date.fromtimestamp((await agent.store.get_run("id-1")).started_at)
        await navigate(page, f"from={day}&to={day}&agent=billing")
        await expect_runs(page, "A")


async def test_status_filter_survives_paging_and_back(make_agent):
    agent = make_agent()
    for number in range(52):
        await agent.run(f"Run {number}")
    await agent.create_run("Queued")
    async with open_list(agent) as page:
        await page.get_by_label("Status").select_option("success")
        await expect(page.locator("h1")).to_have_text("52 runs")
        await page.get_by_role("link", name="Older").click()
        await expect(page.locator(".task a")).to_have_text(["Run 1", "Run 0"])
        await page.get_by_role("link", name="Run 0").click()
        await expect(page.locator("#steps")).to_be_visible()
        await page.go_back()
        await expect(page.locator(".task a")).to_have_text(["Run 1", "Run 0"])
        await expect(page.get_by_label("Status")).to_have_value("success")
        await page.get_by_label("Status").select_option("running")
        await expect_runs(page, "Queued")
        await page.go_back()
        await expect(page.locator("nav")).to_contain_text("51–52 of 52")


@pytest.mark.parametrize("width", [1280, 390])
async def test_row_has_totals_and_fits_with_long_names(make_agent, width):
    prices = PriceTable({"*": ModelPricing(input=1000, output=1000)})
    script = [ToolCall("fail"), "It does <b>not</b> exist."]
    agent = make_agent(script, name="agent" * 50, tools=[fail], prices=prices)
    result = await agent.run("Find " + "x" * 300, tenant_id="t" * 255, conversation_id="c" * 255)
    await make_agent(guardrails=[PII(action="block")]).run("Write to jo@example.com.")
    async with open_list(agent, width) as page:
        blocked, answered = await page.locator(".match").all()
        await expect(answered.locator(".task p")).to_have_text("It does <b>not</b> exist.")
        await expect(answered.locator(".cost")).to_have_text(f"${result.cost_usd:.4f}")
        for row, step_count in ((answered, "2"), (blocked, "0")):
            await expect(row.locator(".steps")).to_have_text(step_count)
            await expect(row.locator(".error")).to_have_text("1 failure")
        assert (await answered.locator(".task").bounding_box())["width"] > 0.35 * width
        assert await page.locator("main").evaluate("node => node.scrollWidth") <= width


async def test_sub_agents_and_turns_are_grouped_and_all_reachable(make_agent):
    scout = Agent(MockLLM(lambda request: "Seen."), name="scout").as_tool(description="Search.")
    calls = [ToolCall("scout", {"task": f"Area {number}."}) for number in range(60)]
    await make_agent([calls, "Done."], tools=[scout]).run("Survey")
    agent = make_agent()
    for number in range(5):
        await agent.run(f"Turn {number}", conversation_id="chat")
    await agent.run("Second", runs=(await agent.run("First")).runs)
    async with open_list(agent) as page:
        await expect(page.locator("h1")).to_have_text("68 runs")
        titles = ["Chain of runs", "Conversation chat", "Run with sub-agents"]
        await expect(page.locator(".group a:first-child")).to_have_text(titles)
        await page.get_by_role("link", name="Show all 5 runs").click()
        await expect_runs(page, *(f"Turn {number}" for number in range(5)))
        await page.go_back()
        await page.get_by_role("link", name="Show all 61 runs").click()
        await expect(page.locator(".match")).to_have_count(50)
        inputs = await page.locator(".match .task a").all_inner_texts()
        await page.get_by_role("link", name="Later").click()
        await expect(page.locator(".match[data-depth='1']")).to_have_count(11)
        inputs += await page.locator(".match .task a").all_inner_texts()
        assert sorted(inputs) == sorted(["Survey", *(call.params["task"] for call in calls)])

        await navigate(page, "q=area+31.")
        await expect_runs(page, "Area 31.")
        await expect(page.locator(".ancestor .task a")).to_have_text("Survey")
        await page.get_by_label("Search").fill("turn 1")
        await expect_runs(page, "Turn 1")
        await expect(page.locator(".group")).to_have_text("Conversation chat")


async def test_link_with_only_a_run_id_opens_the_run_or_lists_its_tenants(make_agent):
    agent = make_agent()
    await agent.run("Unique", run_id="one", tenant_id="acme")
    await agent.run("Default", run_id="two")
    await agent.run("Named", run_id="two", tenant_id="acme")
    async with open_list(agent) as page:
        await navigate(page, "run=one")
        await expect(page.locator("main")).to_contain_text("Unique")
        await navigate(page, "run=two")
        for text in ("Default", "Named"):
            await expect_runs(page, "Named", "Default")
            await page.get_by_role("link", name=text).click()
            await expect(page.locator("main:not(.runs)")).to_contain_text(text)
            await page.go_back()


async def test_live_update_retains_focus_and_idle_poll_is_empty(make_agent):
    agent = make_agent()
    async with open_list(agent) as page:
        await page.get_by_label("Search").press_sequentially("par")
        await agent.run("Parcel")
        await agent.run("Parrot")
        await expect_runs(page, "Parrot", "Parcel")
        await page.keyboard.type("c")
        await expect_runs(page, "Parcel")
        async with page.expect_response(re.compile("version=")) as poll:
            pass
        assert await (await poll.value).text() == "null"
        await page.get_by_role("link", name="Parcel").focus()
        await agent.run("Parchment")
        await expect_runs(page, "Parchment", "Parcel")
        await expect(page.get_by_role("link", name="Parcel")).to_be_focused()


async def test_malformed_parameter_gives_a_default_or_a_readable_message(make_agent):
    agent = make_agent()
    await agent.run("Hi", run_id="r")
    async with open_list(agent) as page:
        offsets = [f"offset={value}" for value in ("-5", "x", "0.5", "50", "9" * 400)]
        for fragment in (*offsets, "status=x", "from=x&to=2020-13-45", "to=275761-01-01", "run="):
            await navigate(page, fragment)
            await expect_runs(page, "Hi")
        for value in ("-5", "x", "0.5", "Infinity"):
            await navigate(page, f"run=r&step={value}")
            await expect(page.locator("main")).to_contain_text("Hi")
            await navigate(page, "")
        for fragment, message in {
            f"q={'x' * 2001}": "q: String should have at most 2000 characters.",
            "metadata=user": "metadata must be key=value or a JSON object, got 'user'.",
            "tenant=%00": "got an unprintable character",
            f"run=r&tenant={'t' * 256}": "got 256 characters",
        }.items():
            await navigate(page, fragment)
            await expect(page.get_by_role("alert")).to_contain_text(message)
        await navigate(page, "run=absent")
        await expect(page.locator("main")).to_contain_text("does not exist")
