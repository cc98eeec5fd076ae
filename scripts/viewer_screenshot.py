"""Generate docs/viewer.png. Run `python -m scripts.viewer_screenshot` with Chromium on PATH.

The dashboards in the displayed run are drawn by this script, and the model's replies are scripted.
"""

import asyncio
import io
import random
import tempfile

from PIL import Image, ImageDraw, ImageFont

from foveate import Agent, ToolOutput, attach, look, tool
from foveate.core.attachments import MEDIA_ID
from foveate.llm import AnthropicProvider
from tests.support import ROOT
from tests.support.browser import open_browser, serve_viewer
from tests.support.fake_server import FakeServer, ScriptedReply

SITES = ["Oslo", "Lyon", "Porto", "Turin", "Ghent", "Graz", "Cork"]
SITES += ["Malmo", "Basel", "Riga", "Split", "Bilbao", "Brno", "Leeds"]
COLOURS = ["#2f6fde", "#12917e", "#7a4fd6", "#c2417f"]
FAULTY_SITE_INDEX = SITES.index("Riga")


def draw_dashboard(site_index):
    """Return a PNG of a site's temperatures, with a log that is illegible after downscaling."""
    rng, colour = random.Random(site_index), COLOURS[site_index % len(COLOURS)]
    image = Image.new("RGB", (3840, 2400), "#eef1f6")
    draw = ImageDraw.Draw(image)

    def draw_text(x, y, text, size, fill="#1b2230"):
        draw.text((x, y), text, fill, ImageFont.load_default(size))

    draw.rectangle((0, 0, 3840, 260), colour)
    draw_text(110, 55, f"Cold store {SITES[site_index]}", 130, "white")
    for box in ((100, 360, 3740, 1560), (100, 1660, 2640, 2300), (2740, 1660, 3740, 2300)):
        draw.rounded_rectangle(box, 36, "white")
    draw_text(180, 420, "Temperature by hour", 84)
    for hour in range(24):
        is_warm = site_index == FAULTY_SITE_INDEX and hour in (14, 15)
        height = 900 - 150 * (hour - 14) if is_warm else rng.randint(200, 480)
        left = 190 + hour * 146
        draw.rectangle((left, 1480 - height, left + 104, 1480), "#d93a3a" if is_warm else colour)
    for row in range(4):
        draw.rounded_rectangle(
            (180, 1750 + row * 130, rng.randint(1200, 2500), 1810 + row * 130), 30, "#d9dfea"
        )
    draw_text(2800, 1700, "Door log", 52)
    for row, hour in enumerate((6, 9, 11, 14, 17, 19, 22)):
        is_fault = site_index == FAULTY_SITE_INDEX and hour == 14
        line = f"{hour:02}:{rng.randint(10, 30)}    dock {rng.randint(1, 4)}    open for "
        line += "94 min    sensor fault E17" if is_fault else f"{rng.randint(2, 9)} min"
        draw_text(2800, 1800 + row * 66, line, 32, "#d93a3a" if is_fault else "#5c6678")
    image.save(data := io.BytesIO(), "PNG")
    return data.getvalue()


@tool()
def screenshot(site: str) -> ToolOutput:
    """Capture a site's dashboard."""
    return ToolOutput(parts=[attach(draw_dashboard(SITES.index(site)), name=f"{site.lower()}.png")])


def generate_reply(request):
    if request.step == FAULTY_SITE_INDEX + 1:
        zoom = {"id": MEDIA_ID.findall(request.text)[-1], "region": [0.71, 0.68, 0.98, 0.97]}
        return ScriptedReply(
            "There is a spike at 14:00. The log is too small to read.", [("look", zoom)]
        )
    if (site := request.step - (request.step > FAULTY_SITE_INDEX)) < len(SITES):
        finding = "Riga: a dock door stood open for 94 minutes, with sensor fault E17."
        return ScriptedReply(
            finding if site == FAULTY_SITE_INDEX + 1 else "",
            [("screenshot", {"site": SITES[site]})],
        )
    return "Only Riga ran warm: a dock door stood open for 94 minutes."


async def main():
    with tempfile.TemporaryDirectory() as directory, FakeServer(generate_reply) as server:
        async with Agent(
            AnthropicProvider("claude-sonnet-4-6", api_key="none", base_url=server.url),
            name="night-check",
            tools=[screenshot, look],
            database_url=f"sqlite:///{directory}/runs.db",
        ) as agent:
            await agent.run("Did any cold store run warm today, and why?", run_id="tuesday")
            async with serve_viewer(agent.store) as link, open_browser(1400, 900) as page:
                await page.goto(f"{link}&run=tuesday&step={FAULTY_SITE_INDEX + 3}")
                await page.wait_for_selector(".new rect")
                await page.wait_for_function(
                    "() => [...document.querySelectorAll('#filmstrip img, .new img')]"
                    ".every((image) => image.naturalWidth)"
                )
                image = Image.open(io.BytesIO(await page.screenshot()))
    image.save(ROOT / "docs/viewer.png", optimize=True)


if __name__ == "__main__":
    asyncio.run(main())
