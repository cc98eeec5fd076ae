"""A value is recognised although the text that identifies it is elsewhere."""

import pytest

from foveate import PII, Agent, MockLLM, SecretDetection
from foveate.core.messages import ToolCall
from foveate.tools.read import read


@pytest.mark.parametrize("action", ["redact", "block"])
@pytest.mark.parametrize(("offset", "limit"), [(1, 4), (4, 2), (4, 50)])
async def test_page_with_part_of_a_private_key_is_detected(tmp_path, action, offset, limit):
    body = ["  " + "hidden0A" * 8] * 6
    lines = ["key: |", "  -----BEGIN " + "PRIVATE KEY-----", *body, "  -----END PRIVATE KEY-----"]
    (tmp_path / "config.yaml").write_text("\n".join([*lines, "port: 80"]))
    call = ToolCall("read", {"path": "config.yaml", "offset": offset, "limit": limit})
    model = MockLLM([call, "Done."])
    result = await Agent(model, tools=[read(tmp_path)], guardrails=[SecretDetection(action)]).run(
        "Go."
    )
    assert result.status == ("blocked" if action == "block" else "success")
    assert "hidden0A" not in repr(model.requests)
    assert ("<<PRIVATE_KEY_1>>" in repr(model.requests)) == (action == "redact")


@pytest.mark.parametrize(("offset", "limit"), [(1, 50), (1, 7), (3, 50), (7, 2), (9, 50)])
@pytest.mark.parametrize("line_format", ["  {}", "# {}", '    "{}\\n"', "{}\r"])
async def test_private_key_without_an_end_line_is_masked_on_every_page(
    tmp_path, line_format, offset, limit
):
    headers = ["Proc-Type: 4,ENCRYPTED", "DEK-Info: AES-128-CBC,0A1B", ""]
    key = ["-----BEGIN " + "RSA PRIVATE KEY-----", *headers, *["hidden0A" * 8] * 4, "hidden0A=="]
    lines = ["key: |", *map(line_format.format, key), "port: 80"]
    (tmp_path / "config").write_bytes("\n".join(lines).encode())
    model = MockLLM([ToolCall("read", {"path": "config", "offset": offset, "limit": limit}), "Ok."])
    await Agent(model, tools=[read(tmp_path)], guardrails=[SecretDetection("redact")]).run("Go.")
    sent = repr(model.requests[-1])
    assert "hidden0A" not in sent and "<<PRIVATE_KEY_1>>" in sent
    assert ("port: 80" in sent) == (limit == 50)


def test_lines_after_a_key_without_an_end_line_are_unchanged(tmp_path):
    lines = ["-----BEGIN " + "PRIVATE KEY-----", "hidden0A" * 8, "port: 80", "user: ada"]
    (tmp_path / "config").write_text("\n".join(lines))
    assert read(tmp_path)("config", 3).result == "3\tport: 80\n4\tuser: ada"


@pytest.mark.parametrize("phone", ["4155552671", 4155552671])
async def test_tool_argument_is_masked_by_its_key(phone):
    def save_contact(phone: str | int, order: int):
        return f"Saved {phone}."

    model = MockLLM([ToolCall("save_contact", {"phone": phone, "order": 2125550198}), "Done."])
    await Agent(model, tools=[save_contact], guardrails=[PII()]).run("Go.")
    sent = repr(model.requests[-1])
    assert "4155552671" not in sent and "Saved <<PHONE_NUMBER_1>>." in sent
    assert "'order': 2125550198" in sent


@pytest.mark.parametrize("params", [{"api_key": "a1B2c3D4e5F6g7H8i9"}, {"phone": [4155552671]}])
async def test_tool_argument_is_blocked_by_its_key(params):
    calls = []

    def save_settings(settings: dict):
        calls.append(settings)

    model = MockLLM([ToolCall("save_settings", {"settings": params}), "Done."])
    agent = Agent(model, tools=[save_settings], guardrails=[SecretDetection(), PII("block")])
    assert ((await agent.run("Go.")).status, calls) == ("blocked", [])
