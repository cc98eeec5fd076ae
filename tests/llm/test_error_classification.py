"""Classification of vendor errors. The errors are synthetic; most use publicly reported text."""

import json

import pytest

from foveate.core.errors import Refusal
from foveate.llm.codecs.framing import parse_error_body
from foveate.llm.error_classification import classify_error

NO_IMAGES = Refusal("modality", modality="image")
NO_AUDIO = Refusal("modality", modality="audio")
GUESSED_BAD_MEDIA = Refusal("bad_media", guessed=True)
BAD_MEDIA, MODERATED, STALE_REASONING = (
    Refusal("bad_media"),
    Refusal("moderated"),
    Refusal("stale_reasoning"),
)
DIMENSION_ERROR = (
    "image.source.base64.data: At least one of the image dimensions exceed max allowed size"
)
ALL_MODALITIES = ("image", "pdf", "audio", "video")


def make_window_refusal(limit=None):
    return Refusal("context_window", limit)


def make_failure(status, message, code=None, **headers):
    return classify_error({"error": {"message": message, "code": code}}, status, headers)


# fmt: off
ERROR_CASES = [
    (400, "Invalid content type. image_url is only supported by certain models.", NO_IMAGES),
    (400, "Model 'x' does not support image inputs. Try again with a vision model.",
          NO_IMAGES),
    (404, "No endpoints found that support image input", NO_IMAGES),
    (400, "Image input modality is not enabled for models/gemma-3-1b-it", NO_IMAGES),
    (400, "Image input modality is not enabled for this model", NO_IMAGES),
    (400, "this model does not support image input", NO_IMAGES),
    (400, "Multimodal data provided, but model does not support multimodal requests.",
          NO_IMAGES),
    (500, "this model is missing data required for image input", NO_IMAGES),
    (500, "image input is not supported - hint: if this is unexpected, you may need to provide "
          "the mmproj", NO_IMAGES),
    (400, "Qwen/Qwen3-8B is not a multimodal model", NO_IMAGES),
    (400, "messages[2].content must be a string", NO_IMAGES),
    (400, "Failed to deserialize the JSON body into the target type: messages[1]: unknown variant "
          "`image_url`, expected `text`", NO_IMAGES),
    (400, "At most 0 image(s) may be provided in one request.", NO_IMAGES),
    (400, "Invalid 'messages[3]'. Content blocks are expected to be either text or image_url "
          "type.", NO_AUDIO),
    (500, "audio input is not supported - hint: you may need to provide the mmproj", NO_AUDIO),
    (400, "messages.0.content.1.image.source.base64: image exceeds 10 MB maximum: 11000000 bytes "
          "> 10485760 bytes", Refusal("part_bytes", 10485760)),
    (400, f"messages.0.content.1.{DIMENSION_ERROR}: 8000 pixels", Refusal("image_side", 8000)),
    (400, f"messages.4.content.0.{DIMENSION_ERROR} for many-image requests: 2000 pixels",
          Refusal("image_side", 2000)),
    (400, "The image requires 31000 patches after processing, exceeding the limit of 30000",
          Refusal("image_side")),
    (400, "At most 10 image(s) may be provided in one request.", Refusal("image_count", 10)),
    (400, "Too much media: 0 document pages + 101 images > 100", Refusal("image_count", 100)),
    (400, "A maximum of 100 PDF pages may be provided.", Refusal("pages", 100)),
    (400, "Image must have at least 2 pixels in each dimension", Refusal("image_too_small", 2)),
    (400, "height:1 or width:1 must be larger than 10", Refusal("image_too_small", 10)),
    (400, "Could not process image", BAD_MEDIA),
    (400, "The image was specified using the image/png media type, but the image appears to be a "
          "image/jpeg image", BAD_MEDIA),
    (400, "You uploaded an unsupported image. Please make sure your image is valid.", BAD_MEDIA),
    (400, "The image data you provided does not represent a valid image", BAD_MEDIA),
    (400, "Unable to process input image. Please retry or report in the forum", BAD_MEDIA),
    (400, "Provided image is not valid", BAD_MEDIA),
    (400, "Request contains an invalid argument.", GUESSED_BAD_MEDIA),
    (400, "Failed to load image or audio file", BAD_MEDIA),
    (400, "Unsupported MIME type: image/gif", BAD_MEDIA),
    (400, "Invalid 'messages[0]'. The data is not of a valid audio format.", BAD_MEDIA),
    (400, "Output blocked by content filtering policy", MODERATED),
    (400, "Invalid prompt: your prompt was flagged as potentially violating our usage policy.",
          MODERATED),
    (400, "Your input image may contain content that is not allowed by our safety system.",
          MODERATED),
    (500, "The request was blocked by the safety filters: PROHIBITED_CONTENT.", MODERATED),
    (400, "prompt is too long: 200251 tokens > 200000 maximum", make_window_refusal(200_000)),
    (400, "This model's maximum context length is 128000 tokens. However, your messages resulted "
          "in 130000 tokens.", make_window_refusal(128_000)),
    (400, "Your input exceeds the context window of this model", make_window_refusal()),
    (400, "This endpoint's maximum context length is 65,536 tokens. However, you requested about "
          "70000 tokens", make_window_refusal(65_536)),
    (400, "The input token count (1100000) exceeds the maximum number of tokens allowed (1048576)",
          make_window_refusal(1_048_576)),
    (400, "The input token count exceeds the maximum number of tokens allowed",
          make_window_refusal()),
    (400, "request (5031 tokens) exceeds the available context size (4096 tokens), try increasing "
          "it", make_window_refusal(4096)),
    (400, "Please reduce the length of the messages or completion", make_window_refusal()),
    (400, "Prompt contains 40000 tokens, too large for model with 32768 maximum context length",
          make_window_refusal(32_768)),
    (413, "Request exceeds the maximum size", Refusal("request_bytes")),
    (413, "Request Entity Too Large", Refusal("request_bytes")),
    (400, "Request payload size exceeds the limit: 20971520 bytes.",
          Refusal("request_bytes", 20971520)),
    (400, "Invalid `signature` in `thinking` block. The block is bound to a different "
          "conversation.", STALE_REASONING),
    (400, "`thinking` blocks in the latest assistant message cannot be modified", STALE_REASONING),
    (400, "Item 'rs_1' of type 'reasoning' was provided without its required following item.",
          STALE_REASONING),
    (404, "Item not found. Items are not persisted when `store` is set to false.",
          STALE_REASONING),
    (400, "Function call is missing a thought_signature", STALE_REASONING),
    (400, "The `reasoning_content` in the thinking mode must be passed back to the API.",
          STALE_REASONING),
    # These errors report a malformed request. The codecs never cause them, and they imply no limit.
    (400, "all content must be type `text` if `is_error` is true", None),
    (400, "text content blocks must be non-empty", None),
    (400, "`tool_use` ids were found without `tool_result` blocks immediately after", None),
    (400, "Image URLs are only allowed for messages with role 'user'", None),
    (400, "An assistant message with 'tool_calls' must be followed by tool messages", None),
    (400, "number of function response parts is equal to the number of function call parts", None),
    (400, "Unexpected role 'user' after role 'tool'", None),
    (413, "Request too large for model on tokens per minute (TPM): Limit 6000", None),
    (429, "Too many images generated, slow down", None),
]
# fmt: on


@pytest.mark.parametrize(
    ("status", "text", "expected_refusal"), ERROR_CASES, ids=lambda case: str(case)[:40]
)
def test_error_is_classified_by_text(status, text, expected_refusal):
    assert make_failure(status, text).classify_refusal(ALL_MODALITIES) == expected_refusal


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("image_too_large", "image_side"),
        ("image_file_too_large", "part_bytes"),
        ("image_too_small", "image_too_small"),
        ("invalid_image", "bad_media"),
        ("invalid_image_format", "bad_media"),
        ("image_parse_error", "bad_media"),
        ("invalid_base64_image", "bad_media"),
        ("empty_image_file", "bad_media"),
        ("image_content_policy_violation", "moderated"),
        ("context_length_exceeded", "context_window"),
        ("exceed_context_size_error", "context_window"),
        ("request_too_large", "request_bytes"),
        ("invalid_encrypted_content", "stale_reasoning"),
    ],
)
def test_error_is_classified_by_code(code, kind):
    assert make_failure(400, "No.", code).classify_refusal(ALL_MODALITIES).kind == kind


def test_media_rules_do_not_apply_to_request_without_media():
    media_errors = [
        (status, text)
        for status, text, expected_refusal in ERROR_CASES
        if expected_refusal in (NO_IMAGES, NO_AUDIO, BAD_MEDIA)
    ]
    assert {make_failure(*case).classify_refusal(()) for case in media_errors} == {None}


def test_unsupported_block_error_is_attributed_to_sent_modality():
    failure = make_failure(400, "unsupported content[].type")
    assert failure.classify_refusal({"image", "pdf"}) == Refusal("modality", modality="pdf")
    assert failure.classify_refusal({"image"}) is None


@pytest.mark.parametrize(
    ("status", "text", "expected_refusal"),
    [
        (400, "We dislike this image_url.", GUESSED_BAD_MEDIA),
        (422, "Images must be square.", GUESSED_BAD_MEDIA),
        (400, "We dislike this audio.", None),
        (400, "Invalid schema for function 'get_image'.", None),
        (400, "Function calling is not enabled for models/gemini-2.5-flash-image", None),
        (503, "The image service is busy.", None),
    ],
)
def test_unrecognized_error_that_mentions_sent_modality_is_bad_media(
    status, text, expected_refusal
):
    assert make_failure(status, text).classify_refusal({"image"}) == expected_refusal


ERROR_TEXT = "prompt is too long"


@pytest.mark.parametrize(
    "body",
    [
        {"type": "error", "error": {"type": "invalid_request_error", "message": ERROR_TEXT}},
        {"error": {"message": ERROR_TEXT, "param": None, "code": None}},
        {
            "error": {
                "code": 400,
                "message": "Provider returned error",
                "metadata": {"raw": ERROR_TEXT},
            }
        },
        [{"error": {"code": 400, "message": ERROR_TEXT, "status": "INVALID_ARGUMENT"}}],
        {"object": "error", "message": ERROR_TEXT},
        {"error": ERROR_TEXT},
        {"detail": [{"msg": ERROR_TEXT}]},
        f"<html><body><h1>{ERROR_TEXT}</h1></body></html>",
        f'event: error\ndata: {{"error": "{ERROR_TEXT}"}}\n\n',
    ],
)
def test_error_envelope_is_parsed(body):
    data = (body if isinstance(body, str) else json.dumps(body)).encode()
    error = classify_error(parse_error_body(data), 400).to_provider_error("model", (), ())
    assert error.refusal == make_window_refusal()
    assert ERROR_TEXT in str(error) and "<" not in str(error)


def test_openrouter_moderation_is_read_from_metadata():
    error = {
        "code": 403,
        "message": "Blocked",
        "metadata": {"flagged_input": "rude words"},
    }
    provider_error = classify_error({"error": error}, 403).to_provider_error("model", (), ())
    assert provider_error.refusal == MODERATED and "rude" not in str(provider_error)


@pytest.mark.parametrize(
    ("status", "text", "headers", "transient"),
    [
        *((status, "Later.", {}, True) for status in (408, 409, 429, 500, 502, 503, 504, 529)),
        *((status, "No.", {}, False) for status in (400, 401, 402, 403, 404, 422)),
        (429, "insufficient_quota", {}, False),
        (429, "You have reached your spend cap", {}, False),
        (429, "Near your usage limit", {"retry-after": "1"}, True),
        (500, "Never.", {"x-should-retry": "false"}, False),
        (400, "Again.", {"x-should-retry": "true"}, True),
    ],
)
def test_transient_errors_are_identified(status, text, headers, transient):
    assert make_failure(status, text, **headers).transient is transient


@pytest.mark.parametrize(
    ("headers", "expected_delay"),
    [
        ({"retry-after": "7"}, 7),
        ({"retry-after": "7", "retry-after-ms": "250"}, 0.25),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        *(({"retry-after": invalid}, None) for invalid in ("soon", "-1", "nan", "")),
    ],
)
def test_retry_after_header_is_parsed(headers, expected_delay):
    assert make_failure(429, "Slow down.", **headers).retry_after == expected_delay


def test_retry_delay_is_parsed_from_date_and_gemini_body():
    assert (
        make_failure(429, "", **{"retry-after": "Fri, 01 Jan 2100 00:00:00 GMT"}).retry_after
        > 10**8
    )
    assert classify_error({"error": {"details": [{"retryDelay": "8.5s"}]}}, 429).retry_after == 8.5


def test_error_message_contains_no_payload_key_path_or_escape_sequence():
    text = (
        f"Bad data:image/png;base64,{'iVBORw0K' * 500} for key hunter2hunter2 or sk-abcdef123456 "
        "at https://me:pw@example.com/private?sig=1 in /srv/uploads/a.png \x1b[2J"
    )
    message = str(make_failure(400, text).to_provider_error("model", ["hunter2hunter2"], ()))
    assert "example.com" in message
    for secret in "iVBOR", "hunter2", "abcdef", "me:pw", "private", "sig=", "uploads", "\x1b":
        assert secret not in message


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Not in /v1/chat/completions. Use /v1/responses instead.", None),
        ("Use '/v1/responses'", None),
        ("No /v1/responses/resp_1 or /v1/responses?key=secret", "No [path] or [path]"),
    ],
)
def test_message_retains_the_api_route_that_the_server_recommends(text, expected):
    error = classify_error(text, 400).to_provider_error("openai:gpt-5.6-terra", (), ())
    assert str(error).endswith(f": {expected or text}")
