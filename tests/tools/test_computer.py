"""Computer use in every vendor's format, against the fake server."""

import asyncio
import json
import signal
import subprocess
import sys
from collections import Counter

import pytest

from foveate import (
    PII,
    Agent,
    ComputerTool,
    DropPolicy,
    Image,
    MediaPolicy,
    MockLLM,
    PlaywrightComputer,
    ToolCall,
    ToolDecision,
    UnsupportedModalityError,
)
from foveate.core.computer import normalize_keys
from tests.guardrails.helpers import RedPixelGuardrail
from tests.llm.test_requests import matches_sdk_types
from tests.support import ROOT
from tests.support.computer import (
    MODELS,
    WARNING,
    FakeComputer,
    locate_target,
    make_click_reply,
    make_screenshot_reply,
    script_clicks,
)
from tests.support.fake_server import ScriptedReply

all_dialects = pytest.mark.parametrize("dialect", MODELS)
dialects_with_checks = pytest.mark.parametrize("dialect", ["openai", "gemini"])
TARGET_PAGE = """<body style="margin:0"><div id="target" style="position:fixed;left:90px;top:70px;
width:14px;height:14px;background:red"></div><script>
let hits = 0;
target.onclick = () => {
  hits++;
  target.style.left = (hits * 397) % (innerWidth - 20) + "px";
  target.style.top = (hits * 263) % (innerHeight - 20) + "px";
};</script>"""


def make_agent(model, computer, **options):
    tools = [ComputerTool(computer, settle_seconds=0)]
    return Agent(MODELS.get(model, model), tools=tools, **options)


def assert_accepted(server):
    assert [request.error for request in server.requests if request.error] == []


def get_results(result):
    return [message for message in result.messages if message.role == "tool"]


@all_dialects
@pytest.mark.parametrize("max_long_side", [8000, 500])
async def test_click_is_mapped_to_the_screen(vendor, dialect, max_long_side):
    server, computer = vendor(script_clicks(dialect, 1)), FakeComputer((1600, 400))
    computer.get_target = lambda: (1500, 300)
    media = MediaPolicy(max_long_side=max_long_side)
    result = await make_agent(dialect, computer, media=media).run("Click.")
    assert_accepted(server)
    [(name, x, y, button, count)] = computer.calls
    assert (name, button, count) == ("click_button", "left", 1)
    assert (x, y) == (pytest.approx(1500, abs=5), pytest.approx(300, abs=5))
    call = result.messages[3].calls[0]
    assert (call.name, call.params["actions"][0]["type"]) == ("computer", "click")
    assert call.screenshot_size == server.requests[1].images[-1].size
    if dialect == "claude":
        assert server.requests[1].json["tools"][0]["display_width_px"] == call.screenshot_size[0]


@pytest.mark.parametrize(
    ("model", "declaration"),
    [
        ("anthropic:claude-opus-4-8", "computer_toolset_20260801"),
        ("anthropic:claude-opus-4-5", "computer_20251124"),
        ("bedrock:us.anthropic.claude-opus-5", "computer_20251124"),
        ("foundry:claude-opus-5", "computer_20251124"),
        ("anthropic:claude-haiku-4-5", "input_schema"),
        ("openai:gpt-5.6-terra", '[{"type": "computer"}]'),
        ("openai-chat:gpt-5.4", "parameters"),
        ("gemini:gemini-3.8-flash", "ENVIRONMENT_DESKTOP"),
        ("gemini:gemini-2.5-pro", "functionDeclarations"),
    ],
)
async def test_declaration_depends_on_the_model(vendor, monkeypatch, model, declaration):
    server = vendor()
    monkeypatch.setenv("ANTHROPIC_FOUNDRY_API_KEY", "dummy")
    await make_agent(model, FakeComputer()).run("Hello.")
    [request] = server.requests
    assert declaration in json.dumps(request.json["tools"])


async def test_model_without_vision_is_rejected_before_any_request(vendor):
    server = vendor()
    with pytest.raises(UnsupportedModalityError, match="computer"):
        await make_agent("openai:o3-mini", FakeComputer()).run("Hello.")
    assert not server.requests


EXPECTED_INPUT = [
    ("press_keys", ["Control", "a"]),
    ("type_text", "hi"),
    ("press_keys", ["Enter"]),
    ("click_button", 32, 20, "left", 2),
    ("drag_pointer", [(32, 20), (160, 100)]),
    ("scroll_content", 160, 100, 0, -200),
]


@pytest.mark.parametrize(
    ("dialect", "calls"),
    [
        (
            "toolset",
            [
                ("computer.key", {"text": "ctrl+a"}),
                ("computer.type", {"text": "hi"}),
                ("computer.key", {"text": "Return"}),
                ("computer.double_click", {"coordinate": [32, 20]}),
                (
                    "computer.left_click_drag",
                    {"start_coordinate": [32, 20], "coordinate": [160, 100]},
                ),
                ("computer.scroll", {"scroll_direction": "up", "scroll_amount": 2}),
            ],
        ),
        (
            "openai",
            [
                (
                    "computer_call",
                    {
                        "actions": [
                            {"type": "keypress", "keys": ["CTRL", "A"]},
                            {"type": "type", "text": "hi"},
                            {"type": "keypress", "keys": ["ENTER"]},
                            {"type": "double_click", "x": 32, "y": 20, "keys": None},
                            {"type": "drag", "path": [{"x": 32, "y": 20}, {"x": 160, "y": 100}]},
                            {"type": "scroll", "x": 160, "y": 100, "scroll_x": 0, "scroll_y": -200},
                        ]
                    },
                )
            ],
        ),
        (
            "gemini",
            [
                ("hotkey", {"keys": ["control", "a"]}),
                ("type", {"text": "hi", "press_enter": True}),
                ("double_click", {"x": 100, "y": 100}),
                ("drag_and_drop", {"x": 100, "y": 100, "destination_x": 500, "destination_y": 500}),
                ("scroll", {"x": 500, "y": 500, "direction": "up", "magnitude_in_pixels": 200}),
            ],
        ),
    ],
)
async def test_every_vendors_actions_produce_the_same_input(vendor, dialect, calls):
    server, computer = vendor([ScriptedReply(calls=calls)]), FakeComputer()
    await make_agent(dialect, computer).run("Work.")
    assert_accepted(server)
    assert computer.calls == EXPECTED_INPUT


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("ctrl+shift+t", ["Control", "Shift", "T"]),
        ("ctrl++", ["Control", "+"]),
        ("+", ["+"]),
        ("Page_Down", ["PageDown"]),
        (["CMD", "ARROWLEFT"], ["Meta", "ArrowLeft"]),
        ("super+space", ["Meta", " "]),
        ("f5", ["F5"]),
        ("A", ["A"]),
    ],
)
def test_key_names_are_normalized(names, expected):
    assert normalize_keys(names) == normalize_keys(expected) == expected


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ({"type": "click", "x": 900, "y": 5}, "outside the 320x200 screenshot"),
        ({"type": "click", "x": 9}, "x and y"),
        ({"type": "navigate", "url": "file:///notes.txt"}, "http://"),
        ({"type": "wait", "seconds": 9999}, "300"),
        ({"type": "levitate"}, "levitate"),
    ],
)
async def test_invalid_action_prevents_the_whole_call(action, message):
    call = ToolCall("computer", {"actions": [{"type": "type", "text": "a"}, action]})
    computer = FakeComputer()
    result = await Agent(MockLLM([call, "Done."]), tools=[ComputerTool(computer)]).run("Work.")
    assert message in get_results(result)[0].text
    assert not computer.calls


@pytest.mark.parametrize(
    ("dialect", "calls"),
    [
        ("toolset", [("computer.left_mouse_down", {}), ("computer.type", {"text": "a"})]),
        (
            "claude",
            [("computer", {"action": "fly"}), ("computer", {"action": "type", "text": "a"})],
        ),
        ("gemini", [("click", {"x": 5}), ("type", {"text": "a"})]),
        (
            "openai",
            [
                ("computer_call", {"actions": [{"type": "fly"}]}),
                ("computer_call", {"actions": [{"type": "type", "text": "a"}]}),
            ],
        ),
    ],
)
async def test_failure_is_reported_and_stops_later_actions(vendor, dialect, calls):
    server, computer = vendor([ScriptedReply(calls=calls)]), FakeComputer()
    await make_agent(dialect, computer).run("Work.")
    assert_accepted(server)
    assert not computer.calls
    assert "Not executed: an earlier computer action" in server.requests[-1].text


async def test_zoom_has_device_resolution_and_leaves_coordinates_unchanged(vendor):
    replies = [
        make_screenshot_reply("toolset"),
        ScriptedReply(calls=[("computer.zoom", {"region": [0, 0, 100, 50]})]),
        ScriptedReply(calls=[("computer.left_click", {"coordinate": [300, 190]})]),
    ]
    server, computer = vendor(replies), FakeComputer(pixel_ratio=3)
    await make_agent("toolset", computer).run("Look closely.")
    screenshot, zoom = server.requests[-1].images
    assert (screenshot.size, zoom.size, locate_target(zoom)) == ((320, 200), (300, 150), (60, 60))
    assert computer.calls == [("click_button", 300, 190, "left", 1)]


@pytest.mark.parametrize("change", [None, "click", "purge", "conversation"])
async def test_zoom_uses_the_last_screenshot_unless_it_is_outdated_or_unavailable(vendor, change):
    calls = [("computer.zoom", {"region": [0, 0, 100, 50]})]
    calls[:0] = [("computer.left_click", {"coordinate": [1, 1]})] * (change == "click")
    server = vendor([make_screenshot_reply("toolset"), "Seen.", ScriptedReply(calls=calls)])
    computer = FakeComputer(pixel_ratio=3)
    agent = make_agent("toolset", computer)
    first = await agent.run("Look.")
    computer.get_target = lambda: (50, 30)
    if change == "purge":
        await agent.store.blobs.purge(get_results(first)[-1].media[0].sha256)
    await agent.run("Look closely.", runs=[] if change == "conversation" else first.runs)
    assert locate_target(server.requests[-1].images[-1]) == ((150, 90) if change else (60, 60))


async def test_first_click_may_refer_to_a_screenshot_from_the_user(vendor):
    computer = FakeComputer(pixel_ratio=2)
    vendor(lambda r: "Done." if r.step else make_click_reply("portable", r.images[-1]))
    screenshot = Image.from_bytes(await computer.take_screenshot())
    await make_agent("portable", computer).run(["Click.", screenshot])
    assert computer.calls == [("click_button", 20, 20, "left", 1)]


@dialects_with_checks
@pytest.mark.parametrize("approved", [True, False])
async def test_safety_check_is_acknowledged_only_after_approval(vendor, dialect, approved):
    server, computer = vendor(script_clicks(dialect, 1, flagged=True)), FakeComputer()
    agent = make_agent(dialect, computer, before_tool=lambda _: ToolDecision.allow())
    paused = await agent.run("Buy it.")
    assert (paused.status, computer.calls) == ("waiting_approval", [])
    assert paused.pending[0].safety_checks == (WARNING,)
    result = await agent.submit_approval(paused.run_id, approved)
    assert_accepted(server)
    assert (result.status, len(computer.calls)) == ("success", approved)
    assert (b"acknowledge" in server.requests[-1].body) is approved


@all_dialects
async def test_evicted_and_purged_screenshots_leave_a_valid_request(vendor, dialect):
    server, computer = vendor(script_clicks(dialect, 4)), FakeComputer()
    agent = make_agent(dialect, computer, media=MediaPolicy(drop=DropPolicy(1, 1)))
    result = await agent.run("Click.")
    assert sum(image.size == (320, 200) for image in server.requests[-1].images) == 2
    last_hash = server.requests[-1].images[-1].sha256
    await agent.store.blobs.purge(get_results(result)[-1].media[0].sha256)
    await agent.run("Again.", runs=result.runs)
    assert_accepted(server)
    assert last_hash not in [image.sha256 for image in server.requests[-1].images]
    assert "was deleted" in server.requests[-1].text


@all_dialects
async def test_screenshot_that_a_guardrail_removes_leaves_a_valid_request(vendor, dialect):
    server = vendor([make_screenshot_reply(dialect)])
    await make_agent(dialect, FakeComputer(), guardrails=[RedPixelGuardrail()]).run("Look.")
    assert_accepted(server)
    assert [image.size for image in server.requests[-1].images] == [(32, 32)] * (
        dialect == "openai"
    )
    assert "removed by a guardrail" in server.requests[-1].text


async def test_typed_value_is_restored_for_the_computer_and_masked_for_the_model(vendor):
    def make_reply(request):
        placeholder = request.texts[0].removeprefix("Type ")
        return (
            None
            if request.step
            else ScriptedReply(calls=[("computer.type", {"text": placeholder})])
        )

    server, computer = vendor(make_reply), FakeComputer()
    await make_agent("toolset", computer, guardrails=[PII()]).run("Type test@example.com")
    assert computer.calls == [("type_text", "test@example.com")]
    assert not any(b"test@example.com" in request.body for request in server.requests)


def script_one_click(dialect):
    steps = iter(
        [
            lambda request: make_screenshot_reply(dialect),
            lambda request: make_click_reply(dialect, request.images[-1], flagged=True),
            lambda request: "Done.",
        ]
    )
    return lambda request: next(steps)(request)


async def run_on_every_vendor(vendor):
    """Continue one conversation twice on each model, and then on each without the tool."""
    computer, runs = FakeComputer(), []
    server = vendor()
    base_agent = make_agent("claude", computer)
    for dialect in [*MODELS, *MODELS]:
        server.replies = script_one_click(dialect)
        agent = base_agent.with_options(provider=MODELS[dialect])
        result = await agent.run("Click.", runs=runs)
        if result.pending:
            result = await agent.submit_approval(result.run_id, True)
        runs = result.runs
    assert len(computer.calls) == 2 * len(MODELS)
    requests, server.replies = list(server.requests), lambda request: "Done."
    for model in MODELS.values():
        await base_agent.with_options(provider=model, tools=[]).run("Summarise.", runs=runs)
    assert_accepted(server)
    return requests


async def test_conversation_moves_between_all_vendors(vendor):
    requests = await run_on_every_vendor(vendor)
    assert len(requests[-1].images) == 4 * len(MODELS)


@pytest.mark.slow  # Importing the vendors' SDKs takes several seconds.
async def test_requests_match_the_sdk_types(vendor):
    requests = await run_on_every_vendor(vendor)
    assert [r.model for r in requests[-13::3] if not matches_sdk_types(r)] == []


@pytest.mark.slow
@pytest.mark.parametrize("pixel_ratio", [1, 2])
async def test_every_format_hits_20_of_20_targets_in_chromium(vendor, pixel_ratio):
    from tests.support.browser import open_browser

    hit_counts = {}
    async with open_browser(1440, 240, pixel_ratio) as page:
        for dialect in MODELS:
            await page.goto("about:blank")
            await page.set_content(TARGET_PAGE)
            server = vendor(script_clicks(dialect, 20), keep_bodies=False)
            await make_agent(dialect, PlaywrightComputer(page)).run("Click the red square.")
            assert_accepted(server)
            hit_counts[dialect] = await page.evaluate("hits")
    assert hit_counts == dict.fromkeys(MODELS, 20)


@pytest.mark.slow
async def test_keyboard_drag_and_scroll_in_chromium():
    from tests.support.browser import open_browser

    actions = [
        {"type": "click", "x": 20, "y": 10},
        {"type": "type", "text": "old"},
        {"type": "keys", "keys": ["ctrl+a"]},
        {"type": "type", "text": "né"},
        {"type": "keys", "keys": ["space"], "count": 2},
        {"type": "keys", "keys": ["shift", "x"]},
        {"type": "drag", "path": [[50, 100], [250, 120]]},
        {"type": "scroll", "dy": 300},
    ]
    model = MockLLM([ToolCall("computer", {"actions": actions}), "Done."])
    async with open_browser(400, 300) as page:
        await page.set_content(
            '<body style="margin:0;height:2000px" onmouseup="window.end = event.x"><input id="box">'
        )
        await Agent(model, tools=[ComputerTool(PlaywrightComputer(page))]).run("Work.")
        await page.wait_for_function("scrollY == 300")
        assert await page.evaluate("[box.value, end]") == ["né  X", 250]


CRASHING_PROGRAM = """
import asyncio, os, signal, sys
from foveate import Agent, ComputerTool, DropPolicy, MediaPolicy
from tests.support.computer import MODELS, FakeComputer

class CrashingComputer(FakeComputer):
    async def click_button(self, *args):
        self.calls.append(args)
        print(flush=True)
        if len(self.calls) == 100:
            os.kill(os.getpid(), signal.SIGKILL)

agent = Agent(
    MODELS["claude"], tools=[ComputerTool(CrashingComputer(), settle_seconds=0)],
    database_url=sys.argv[1], media=MediaPolicy(drop=DropPolicy()), max_iterations=400,
    lease_seconds=2,
)
asyncio.run(agent.run("Click.", run_id="session"))
"""


@pytest.mark.slow
async def test_300_steps_survive_a_crash_an_approval_and_a_change_of_vendor(vendor, tmp_path):
    def make_reply(request):
        dialect = {"anthropic": "claude", "responses": "openai"}.get(request.api_format, "gemini")
        if request.step in (0, 101):
            return make_screenshot_reply(dialect)
        if request.step == 302:
            return "Done."
        return make_click_reply(dialect, request.images[-1], flagged=request.step == 200)

    server, url = vendor(make_reply, keep_bodies=False), f"sqlite:///{tmp_path}/runs.db"
    command = [sys.executable, "-c", CRASHING_PROGRAM, url]
    child = await asyncio.to_thread(subprocess.run, command, cwd=ROOT, stdout=subprocess.PIPE)
    assert (child.returncode, child.stdout.count(b"\n")) == (-signal.SIGKILL, 100)
    await asyncio.sleep(2.1)  # The dead process's lease must expire.
    computer = FakeComputer()
    options = {"database_url": url, "media": MediaPolicy(drop=DropPolicy()), "max_iterations": 400}
    async with make_agent("claude", computer, **options) as agent:
        paused = await agent.with_options(provider=MODELS["openai"]).resume("session")
        assert paused.status == "waiting_approval"
        gemini_agent = agent.with_options(provider=MODELS["gemini"])
        result = await gemini_agent.submit_approval("session", True)
    assert_accepted(server)
    api_formats = Counter(request.api_format for request in server.requests)
    assert api_formats == {"anthropic": 101, "responses": 100, "gemini": 102}
    assert (result.answer, len(computer.calls)) == ("Done.", 200)
    [failure] = [message for message in get_results(result) if not message.success]
    assert "outcome is unknown" in failure.text
