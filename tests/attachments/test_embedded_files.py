"""A file that is embedded in a tool's text never reaches the vendor with its metadata."""

import pybase64
import pytest

from foveate import Agent, MockLLM, ToolCall, ToolResult, tool
from foveate.attachments.embedded_files import MAX_EMBEDDED_FILES, split_embedded_files
from foveate.media.base64_files import find_embedded_files
from tests.guardrails.helpers import dump_requests, get_sent_media
from tests.media.samples import SECRET, encode_image, make_noise, make_tagged_photo

PHOTO = pybase64.b64encode_as_string(make_tagged_photo())


@pytest.mark.parametrize("target", ["server", "client"])
@pytest.mark.parametrize("prefix", ["data:image/jpeg;base64,", ""])
async def test_photo_in_json_is_sent_as_an_image(target, prefix):
    payload = {"photo": prefix + PHOTO, "font": "data:font/woff2;base64," + "AAEC" * 40}

    @tool(target=target)
    def get_listing() -> dict:
        """Return the listing."""
        return payload

    model = MockLLM([ToolCall("get_listing", {}), "Done."])
    async with Agent(model, tools=[get_listing]) as agent:
        result = await agent.run("Go.")
        if target == "client":
            call_id = result.pending[0].id
            results = [ToolResult(call_id=call_id, name="get_listing", payload=payload)]
            result = await agent.submit_tool_results(result.run_id, results)
    [message] = [message for message in result.messages if message.role == "tool"]
    assert message.success and '"photo":"[embedded file 1]"' in message.text
    [image] = get_sent_media(model)
    assert SECRET.encode() not in image.data and PHOTO[:60] not in dump_requests(model)
    assert "unusable" in {notice.code for notice in result.notices}


async def test_files_past_the_limit_are_marked_as_omitted():
    images = [encode_image(make_noise(8, 8, seed)) for seed in range(MAX_EMBEDDED_FILES + 1)]
    [text], files = await split_embedded_files(
        [" ".join(map(pybase64.b64encode_as_string, images))]
    )
    assert [file.data for file in files] == images[:-1] and text.count("omitted") == 1


@pytest.mark.parametrize("line_chars", [32, 76, 100_000])
def test_file_is_found_at_any_offset_in_long_text(line_chars):
    lines = (PHOTO[start : start + line_chars] for start in range(0, len(PHOTO), line_chars))
    encoded = "data:image/jpeg;base64," + "\n".join(lines)
    for offset in range(7900, 8100, 7):
        [(start, _, data)] = find_embedded_files(f"{'é ' * 5000:.{offset}}{encoded} end")
        assert (start, data) == (offset, make_tagged_photo())
