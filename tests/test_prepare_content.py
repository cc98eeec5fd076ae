"""`prepare_content` gives the blocks that an agent sends, with no agent, key or store."""

import pytest

from foveate import (
    Agent,
    MediaLimitError,
    MediaPolicy,
    MediaRef,
    UnsupportedModalityError,
    attach,
    prepare_content,
    prepare_content_sync,
)
from foveate.core.errors import BlobNotFoundError
from foveate.llm import Media, resolve_provider
from tests.attachments.expensive_files import make_ordinary_pdf
from tests.media.samples import make_tagged_photo
from tests.support import ROOT

CLAUDE = "anthropic:claude-sonnet-4-6"


def make_input():
    return [
        "What is the total?",
        attach(make_tagged_photo(), name="photo.jpg"),
        attach(make_ordinary_pdf(), name="report.pdf"),
        attach(b"a,b\n1,2", name="table.csv"),
    ]


@pytest.mark.parametrize(
    ("model", "method", "turns_key", "content_key"),
    [
        (CLAUDE, "to_anthropic", "messages", "content"),
        ("openai:gpt-4.1", "to_openai_chat", "messages", "content"),
        ("openai-responses:gpt-5.4", "to_openai_responses", "input", "content"),
        ("gemini:gemini-3-flash-preview", "to_gemini", "contents", "parts"),
    ],
)
async def test_blocks_and_notices_equal_those_of_an_agent(
    model, method, turns_key, content_key, vendor
):
    prepared = await prepare_content(make_input(), model=model)  # No key is set yet.
    server = vendor()
    async with Agent(model) as agent:
        result = await agent.run(make_input())
    sent = server.requests[0].json[turns_key][-1][content_key]
    sent = [{k: v for k, v in block.items() if k != "cache_control"} for block in sent]
    assert getattr(prepared, method)() == sent
    assert prepared.notices == result.notices
    assert "metadata_removed" in [notice.code for notice in prepared.notices]
    assert server.requests[0].input_tokens * 0.8 < prepared.estimated_tokens < 3000


def test_sync_form_writes_nothing_and_prints_no_bytes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prepared = prepare_content_sync(make_input(), model=resolve_provider(CLAUDE))
    assert [part.kind for part in prepared.parts if isinstance(part, Media)] == ["image", "pdf"]
    assert not list(tmp_path.iterdir()) and len(repr(prepared)) < 1000


async def test_text_alone_is_a_list_of_blocks_in_every_format():
    prepared = await prepare_content("Hello.", model=CLAUDE)
    assert prepared.to_anthropic() == [{"type": "text", "text": "Hello."}]
    assert prepared.to_openai_chat() == [{"type": "text", "text": "Hello."}]
    assert prepared.to_openai_responses() == [{"type": "input_text", "text": "Hello."}]
    assert prepared.to_gemini() == [{"text": "Hello."}]


async def test_errors_and_policy_apply_as_for_a_new_user_message():
    audio = attach(ROOT / "examples/note.wav")
    with pytest.raises(UnsupportedModalityError):
        await prepare_content(audio, model=CLAUDE)
    with pytest.raises(UnsupportedModalityError):
        (await prepare_content(audio, model="gemini:gemini-3-flash-preview")).to_anthropic()
    with pytest.raises(MediaLimitError):
        await prepare_content(make_input(), model=CLAUDE, media=MediaPolicy(max_source_bytes=10))
    with pytest.raises(BlobNotFoundError, match="Pass the file itself"):
        await prepare_content(MediaRef("a" * 64, "image/png", 1, "image"), model=CLAUDE)
    with pytest.raises(TypeError, match="model must be"):
        await prepare_content("Hello.", model=None)
    policy = MediaPolicy(on_unsupported=lambda request: "A greeting.")
    assert "A greeting." in (await prepare_content(audio, model=CLAUDE, media=policy)).parts[0]
