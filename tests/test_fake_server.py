"""The fake server accepts and rejects what the vendors do, and works with their SDKs."""

import base64
import functools
import http.client
import io
import json
import re
import wave
from urllib.parse import urlsplit

import pypdf
import pytest
from PIL import Image
from pydantic import BaseModel, Field

from tests.support import get_shared_path
from tests.support.fake_server import (
    ErrorReply,
    FakeServer,
    ScriptedReply,
    StalledReply,
    TruncatedReply,
)

API_FORMATS = "anthropic", "chat", "responses", "gemini"
PATHS = {
    "anthropic": "/v1/messages",
    "chat": "/v1/chat/completions",
    "responses": "/v1/responses",
    "gemini": "/v1beta/models/gemini-3-flash:generateContent",
}
HEADERS = {"authorization": "Bearer k", "x-goog-api-key": "k", "anthropic-version": "2023-06-01"}
TURN_KEYS = {
    "anthropic": "messages",
    "chat": "messages",
    "responses": "input",
    "gemini": "contents",
}


def encode_base64(data):
    return base64.b64encode(data).decode()


@functools.cache
def make_image_bytes(kind="PNG", size=(64, 48), frames=1):
    first, *rest = (Image.new("RGB", size, (200, 90 * n, 0)) for n in range(frames))
    first.save(
        buffer := io.BytesIO(), kind, **({"save_all": True, "append_images": rest} if rest else {})
    )
    return buffer.getvalue()


def make_pdf(pages=1, password=None):
    writer = pypdf.PdfWriter()
    for _ in range(pages):
        writer.add_blank_page(100, 100)
    if password:
        writer.encrypt(password)
    writer.write(buffer := io.BytesIO())
    return buffer.getvalue()


def make_silent_wav():
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(32000))
    return buffer.getvalue()


def make_text_part(api_format, text="Hello"):
    kind = {"gemini": {}, "responses": {"type": "input_text"}}.get(api_format, {"type": "text"})
    return {**kind, "text": text}


def make_media_part(api_format, data, kind="image/png"):
    url, image = f"data:{kind};base64,{encode_base64(data)}", kind.startswith("image")
    file = {"filename": "a.pdf", "file_data": url}
    if api_format == "anthropic":
        source = {"type": "base64", "media_type": kind, "data": encode_base64(data)}
        return {"type": "image" if image else "document", "source": source}
    if api_format == "gemini":
        return {"inlineData": {"mimeType": kind, "data": encode_base64(data)}}
    if api_format == "responses":
        return (
            {"type": "input_image", "image_url": url} if image else {"type": "input_file", **file}
        )
    if kind.startswith("audio"):
        return {
            "type": "input_audio",
            "input_audio": {"data": encode_base64(data), "format": kind[6:]},
        }
    return (
        {"type": "image_url", "image_url": {"url": url}}
        if image
        else {"type": "file", "file": file}
    )


def make_user_turn(api_format, *parts):
    return {
        "role": "user",
        "parts" if api_format == "gemini" else "content": list(
            parts or [make_text_part(api_format)]
        ),
    }


def make_body(api_format, *turns, **fields):
    model = {"anthropic": {"model": "claude-sonnet-4-5", "max_tokens": 99}, "gemini": {}}
    return (
        model.get(api_format, {"model": "gpt-5.5"})
        | {TURN_KEYS[api_format]: list(turns or [make_user_turn(api_format)])}
        | fields
    )


def post_request(server, path, content, headers=HEADERS, timeout=20):
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=timeout)
    try:
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        connection.request("POST", PATHS.get(path, path), data, headers)
        response = connection.getresponse()
        return response, response.read()
    finally:
        connection.close()


def send_turns(server, api_format, *turns, **fields):
    return json.loads(post_request(server, api_format, make_body(api_format, *turns, **fields))[1])


def get_error_message(server, api_format, *turns, **fields):
    return (send_turns(server, api_format, *turns, **fields).get("error") or {}).get(
        "message", "accepted"
    )


def make_tool_turns(server, api_format):
    """Return three turns: a question, the model's tool call with reasoning, and the tool result."""
    server.replies = lambda request: ScriptedReply(
        calls=[("snap", {"n": 1})], reasoning="Look first."
    )
    answer = send_turns(server, api_format)
    if api_format == "anthropic":
        result = {"type": "tool_result", "tool_use_id": answer["content"][-1]["id"], "content": "x"}
        rest = [
            {"role": "assistant", "content": answer["content"]},
            make_user_turn(api_format, result),
        ]
    elif api_format == "chat":
        message = answer["choices"][0]["message"]
        rest = [
            message,
            {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "x"},
        ]
    elif api_format == "responses":
        result = {"call_id": answer["output"][-1]["call_id"], "output": "x"}
        rest = [*answer["output"], {"type": "function_call_output", **result}]
    else:
        content = answer["candidates"][0]["content"]
        result = {"id": content["parts"][-1]["functionCall"]["id"], "name": "snap", "response": {}}
        rest = [content, make_user_turn(api_format, {"functionResponse": result})]
    return [make_user_turn(api_format), *rest]


@pytest.fixture
def server():
    with FakeServer() as server:
        yield server


def replay_exchange(server, exchange):
    """Send a recorded request, substituting real media for the payloads that it omits."""
    raw = json.dumps(exchange["request"])
    server.limits.trusts = set(
        re.findall(r'"(?:\w*ignature|encrypted_content|data)": "(.*?)"', raw)
    )
    payloads = {"53856": get_shared_path("corpus/speech.mp3").read_bytes()}
    payloads |= {"98572": make_image_bytes("JPEG"), "31812": make_image_bytes("JPEG")}
    other = make_image_bytes("PNG" if "image/png" in raw else "JPEG")
    raw = re.sub(
        r"<base64 (\d+) bytes omitted>", lambda m: encode_base64(payloads.get(m[1], other)), raw
    )
    url = urlsplit(exchange["url"])
    post_request(server, f"{url.path}?{url.query}", raw.encode())
    return server.requests[-1]


def iter_recorded_exchanges(pattern="*/*"):
    for file in sorted(get_shared_path("wire/recordings").glob(f"{pattern}.json")):
        for exchange in json.loads(file.read_text(encoding="utf-8"))["exchanges"]:
            if re.search(
                r"(messages|completions|responses|enerateContent)(\?|#|$)", exchange["url"]
            ):
                yield file, exchange


def test_every_request_that_a_vendor_accepted_is_accepted(server):
    outcomes = [
        (f.name, replay_exchange(server, e).error)
        for f, e in iter_recorded_exchanges()
        if e["status"] == 200
    ]
    assert len(outcomes) > 120
    assert [outcome for outcome in outcomes if outcome[1]] == []


@pytest.mark.parametrize("name", ["openai_error_400_audio", "error_400_audio", "*orphan_reasoning"])
def test_recorded_rejections_have_the_vendors_message(server, name):
    (exchange,) = [e for _, e in iter_recorded_exchanges(f"*/{name}") if e["status"] == 400]
    request = replay_exchange(server, exchange)
    assert request.status == 400
    assert request.error[:100] == exchange["response"]["error"]["message"][:100]


@pytest.mark.parametrize("api_format", API_FORMATS)
def test_received_request_is_recorded(server, api_format):
    send_turns(
        server,
        api_format,
        make_user_turn(
            api_format,
            make_text_part(api_format),
            make_media_part(api_format, make_image_bytes()),
            make_media_part(api_format, make_pdf(3), "application/pdf"),
        ),
    )
    (request,) = server.requests
    assert (request.api_format, request.status, request.text, request.step) == (
        api_format,
        200,
        "Hello",
        0,
    )
    assert [(i.bytes, i.media_type, i.size) for i in request.images] == [
        (make_image_bytes(), "image/png", (64, 48))
    ]
    assert request.pdfs[0].pages == 3


@pytest.mark.parametrize("api_format", API_FORMATS)
@pytest.mark.parametrize(
    ("data", "kind", "limits"),
    [
        (make_image_bytes()[:60], "image/png", {}),
        (b"", "image/png", {}),
        (make_image_bytes("JPEG"), "image/png", {}),
        (make_image_bytes("BMP"), "image/bmp", {}),
        (make_image_bytes("WEBP"), "image/webp", {"image_types": ["image/png"]}),
        (make_image_bytes(), "image/png", {"vision": False}),
        (make_image_bytes(), "image/png", {"max_images": 0}),
        (make_image_bytes(), "image/png", {"max_side": 63}),
        (make_image_bytes(), "image/png", {"max_image_bytes": len(make_image_bytes())}),
        (make_image_bytes(), "image/png", {"max_body_bytes": 200}),
        (make_image_bytes(), "image/png", {"context_window": 4}),
        (make_image_bytes(), "image/png", {"rejects": lambda image: image.size == (64, 48)}),
        (make_image_bytes(), "image/png", {"moderates": lambda image: True}),
        (make_pdf(password="secret"), "application/pdf", {}),
        (make_pdf()[:99], "application/pdf", {}),
        (make_pdf(3), "application/pdf", {"max_pages": 2}),
        (b"not audio", "audio/wav", {"audio": True}),
        (make_silent_wav(), "audio/mp3", {"audio": True}),
        (make_silent_wav(), "audio/wav", {"audio": False}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_invalid_media_is_rejected_without_consuming_a_reply(api_format, data, kind, limits):
    with FakeServer(["first"], **limits) as server:
        assert (
            get_error_message(
                server,
                api_format,
                make_user_turn(api_format, make_media_part(api_format, data, kind)),
            )
            != "accepted"
        )
        assert "first" in str(send_turns(server, api_format))
    assert server.requests[0].status in (400, 413)
    assert "wrong type" not in server.requests[0].error


@pytest.mark.parametrize(
    ("api_format", "fields"), [("chat", {"model": "gpt-audio"}), ("gemini", {})]
)
def test_audio_is_decoded(server, api_format, fields):
    send_turns(
        server,
        api_format,
        make_user_turn(api_format, make_media_part(api_format, make_silent_wav(), "audio/wav")),
        **fields,
    )
    assert (server.requests[0].status, server.requests[0].audio[0].seconds) == (200, 2)


def test_only_anthropic_accepts_an_animated_gif(server):
    gif = make_image_bytes("GIF", frames=2)
    accepting_formats = [
        w
        for w in API_FORMATS
        if get_error_message(server, w, make_user_turn(w, make_media_part(w, gif, "image/gif")))
        == "accepted"
    ]
    assert accepting_formats == ["anthropic"]


def test_anthropic_lowers_the_side_limit_at_image_21(server):
    api_format = "anthropic"
    wide = make_media_part(api_format, make_image_bytes(size=(2001, 10)))
    assert (
        get_error_message(server, api_format, make_user_turn(api_format, *[wide] * 20))
        == "accepted"
    )
    assert "many-image requests: 2000" in get_error_message(
        server, api_format, make_user_turn(api_format, *[wide] * 21)
    )
    assert "8000 pixels" in get_error_message(
        server,
        api_format,
        make_user_turn(api_format, make_media_part(api_format, make_image_bytes(size=(8001, 9)))),
    )


@pytest.mark.parametrize("api_format", API_FORMATS)
def test_malformed_requests_are_rejected(server, api_format):
    valid = json.dumps(make_body(api_format)).encode()
    for invalid in (
        valid[:-1],
        valid.replace(b"Hello", b"\xff"),
        valid.replace(b"Hello", rb"\ud800"),
    ):
        assert post_request(server, api_format, invalid)[0].status == 400
    assert post_request(server, api_format, valid, {"anthropic-version": "2023-06-01"})[
        0
    ].status in (401, 403)
    assert (
        get_error_message(server, api_format, make_user_turn(api_format, {"type": "hologram"}))
        != "accepted"
    )


@pytest.mark.parametrize("api_format", API_FORMATS)
def test_each_tool_call_must_be_followed_by_its_result(server, api_format):
    *call_turns, result = make_tool_turns(server, api_format)
    assert get_error_message(server, api_format, *call_turns, result) == "accepted"
    assert (server.requests[-1].step, server.requests[-1].repeats_prefix) == (1, True)
    for turns in (
        call_turns,
        [*call_turns, make_user_turn(api_format), result],
        [call_turns[0], result],
        [*call_turns, result, result],
    ):
        assert re.search("tool|function", get_error_message(server, api_format, *turns))


@pytest.mark.parametrize(
    ("api_format", "invalid"), [("anthropic", "a.b"), ("chat", "x" * 41), ("responses", "x" * 65)]
)
def test_call_ids_must_match_the_vendors_pattern(server, api_format, invalid):
    turns = re.sub(
        r'"(toolu|call)_[0-9a-f]{21}"',
        f'"{invalid}"',
        json.dumps(make_tool_turns(server, api_format)),
    )
    assert re.search(
        "pattern|characters", get_error_message(server, api_format, *json.loads(turns))
    )


def test_media_is_rejected_in_an_error_result_and_in_a_chat_tool_message(server):
    turns = make_tool_turns(server, "anthropic")
    turns[-1]["content"][0] |= {
        "content": [make_media_part("anthropic", make_image_bytes())],
        "is_error": True,
    }
    assert "if `is_error` is true" in get_error_message(server, "anthropic", *turns)
    turns = make_tool_turns(server, "chat")
    turns[-1]["content"] = [make_media_part("chat", make_image_bytes())]
    assert "only allowed for messages with role 'user'" in get_error_message(server, "chat", *turns)
    assert "non-empty" in get_error_message(
        server, "anthropic", make_user_turn("anthropic", make_text_part("anthropic", ""))
    )


@pytest.mark.parametrize("api_format", ["anthropic", "responses", "gemini"])
def test_only_unmodified_signatures_are_accepted(server, api_format):
    turns = make_tool_turns(server, api_format)
    forged = re.sub(r'(ignature|encrypted_content)": "', r"\g<0>AAAA", json.dumps(turns))
    assert re.search(
        "signature|encrypted", get_error_message(server, api_format, *json.loads(forged))
    )
    server.limits.stale_reasoning = True
    assert re.search("signature|encrypted", get_error_message(server, api_format, *turns))


def test_claude_thinking_is_bound_to_its_prefix(server):
    api_format = "anthropic"
    server.replies = lambda request: ScriptedReply("Yes.", reasoning="Hm.")
    turns = [make_user_turn(api_format)]
    for _ in range(3):
        turns += [
            {"role": "assistant", "content": send_turns(server, api_format, *turns)["content"]},
            make_user_turn(api_format),
        ]

    def omit_thinking(*indexes):
        return [
            t | {"content": t["content"][1:]} if n in indexes else t for n, t in enumerate(turns)
        ]

    for omitted in (), (1,), (5,), (1, 3, 5):
        assert get_error_message(server, api_format, *omit_thinking(*omitted)) == "accepted"
    assert "different conversation" in get_error_message(server, api_format, *omit_thinking(3))
    assert "different conversation" in get_error_message(server, api_format, *turns, system="New.")
    assert "different conversation" in get_error_message(
        server, api_format, make_user_turn(api_format, make_text_part(api_format, "Hi")), *turns[1:]
    )
    turns[0]["content"][0]["cache_control"] = {"type": "ephemeral"}
    assert get_error_message(server, api_format, *turns) == "accepted"


def test_gemini_3_requires_a_signature_or_the_placeholder(server):
    turns = make_tool_turns(server, "gemini")
    del (call := turns[1]["parts"][-1])["thoughtSignature"]
    assert "missing a thought_signature" in get_error_message(server, "gemini", *turns)
    assert get_error_message(server, "gemini", *turns, make_user_turn("gemini")) == "accepted"
    call["thoughtSignature"] = encode_base64(b"skip_thought_signature_validator")
    assert get_error_message(server, "gemini", *turns) == "accepted"


@pytest.mark.parametrize(
    ("api_format", "fields", "size", "expected_tokens"),
    [
        ("anthropic", {}, (1000, 1000), 1296),
        ("anthropic", {}, (1920, 1080), 1560),
        ("anthropic", {"model": "claude-opus-4-7"}, (3840, 2160), 4784),
        ("chat", {"model": "gpt-4o"}, (1024, 1024), 765),
        ("responses", {"model": "gpt-6-astra"}, (1024, 1024), 1229),
        ("gemini", {}, (600, 600), 1120),
    ],
)
def test_image_tokens_match_published_values_unless_images_are_dropped(
    server, api_format, fields, size, expected_tokens
):
    for server.limits.drops_images in False, True:
        send_turns(
            server,
            api_format,
            make_user_turn(api_format, make_media_part(api_format, make_image_bytes(size=size))),
            **fields,
        )
    assert [(r.status, r.input_tokens) for r in server.requests] == [
        (200, expected_tokens),
        (200, 0),
    ]


@pytest.mark.parametrize("api_format", API_FORMATS)
def test_repeated_prefix_is_read_from_the_cache(api_format):
    fields = {"cache_control": {"type": "ephemeral"}} if api_format == "anthropic" else {}
    with FakeServer(keep_bodies=False) as server:
        for first, extra in ("a", 0), ("a", 1), ("b", 1):
            send_turns(
                server,
                api_format,
                make_user_turn(api_format, make_text_part(api_format, first * 12000)),
                *[make_user_turn(api_format)] * extra,
                **fields,
            )
    cache_usage = [(r.cached_tokens, r.repeats_prefix, bool(r.body)) for r in server.requests]
    assert cache_usage == [(0, False, False), (3000, True, False), (0, False, True)]


def test_default_reply_is_a_valid_instance_of_the_output_schema(server):
    class Line(BaseModel):
        count: int = Field(gt=2)

    class Receipt(BaseModel):
        shop: str
        tip: float | None
        lines: list[Line] = Field(min_length=1)

    output = {"json_schema": {"schema": Receipt.model_json_schema()}}
    answer = send_turns(server, "chat", response_format=output)["choices"][0]["message"]["content"]
    assert Receipt.model_validate_json(answer).lines == [Line(count=3)]


@pytest.mark.parametrize("api_format", API_FORMATS)
def test_scripted_faults_are_sent_in_order(api_format):
    path = PATHS[api_format].replace("generateContent", "streamGenerateContent?alt=sse")
    request = (
        make_body(api_format) if api_format == "gemini" else make_body(api_format, stream=True)
    )
    terminal = rb'message_stop|"finish_reason": "|response.completed|finishReason'
    script = [
        ErrorReply(429, "Slow", {"retry-after": "3"}),
        TruncatedReply(1),
        TruncatedReply(abort=True),
        ErrorReply(200, "Busy"),
    ]
    with FakeServer([*script, StalledReply()]) as server:
        response, data = post_request(server, path, request)
        assert (response.status, response.headers["retry-after"]) == (429, "3")
        assert json.loads(data)["error"]["message"] == "Slow"
        data = post_request(server, path, request)[1]
        assert b"dead" in data and not re.search(terminal, data)
        with pytest.raises(http.client.IncompleteRead):
            post_request(server, path, request)
        assert b"Busy" in post_request(server, path, request)[1]
        with pytest.raises(TimeoutError):
            post_request(server, path, request, timeout=0.2)
        assert re.search(terminal, post_request(server, path, request)[1])


def test_script_exception_is_raised_on_exit():
    with pytest.raises(ZeroDivisionError), FakeServer(lambda request: 1 / 0) as server:
        send_turns(server, "chat")


SDK_REPLY = ScriptedReply(
    "I will look, très vite.", [("snap", {"zoom": 2})], reasoning="An image would help."
)


@pytest.mark.slow  # Importing a vendor's SDK takes seconds.
def test_anthropic_sdk_reads_the_stream():
    sdk = pytest.importorskip("anthropic")
    with (
        FakeServer([SDK_REPLY]) as server,
        sdk.Anthropic(api_key="k", base_url=server.url) as client,
        client.messages.stream(**make_body("anthropic", model="claude-sonnet-5")) as stream,
    ):
        thinking_block, text_block, call = stream.get_final_message().content
    assert (thinking_block.thinking, text_block.text, call.input) == (
        SDK_REPLY.reasoning,
        SDK_REPLY.text,
        {"zoom": 2},
    )


@pytest.mark.slow
def test_openai_sdk_reads_both_streams():
    sdk = pytest.importorskip("openai")
    with (
        FakeServer([SDK_REPLY] * 2) as server,
        sdk.OpenAI(api_key="k", base_url=server.url) as client,
    ):
        with client.chat.completions.stream(**make_body("chat")) as stream:
            message = stream.get_final_completion().choices[0].message
        with client.responses.stream(**make_body("responses")) as stream:
            response = stream.get_final_response()
    assert message.content == response.output_text == SDK_REPLY.text
    assert (
        message.tool_calls[0].function.arguments == response.output[-1].arguments == '{"zoom": 2}'
    )


@pytest.mark.slow
def test_google_sdk_reads_the_stream():
    sdk = pytest.importorskip("google.genai")
    with (
        FakeServer([SDK_REPLY]) as server,
        sdk.Client(api_key="k", http_options={"base_url": server.url}) as client,
    ):
        chunks = client.models.generate_content_stream(model="gemini-3-flash", contents="Hello")
        parts = [part for chunk in chunks for part in chunk.candidates[0].content.parts]
    assert "".join(part.text for part in parts if part.text and not part.thought) == SDK_REPLY.text
    assert [part.function_call.args for part in parts if part.thought_signature] == [{"zoom": 2}]
