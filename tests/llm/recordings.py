"""Parsers for recorded API traffic. They do not use foveate, so they are an independent oracle."""

import base64
import json
import re
from collections import defaultdict
from dataclasses import dataclass, field

import pytest

from tests.support import SHARED, get_shared_path

_RECORDING_PATHS = sorted((SHARED / "wire/recordings").glob("*/*.json"))
# If the recordings are absent, one case remains so that pytest reports the skip.
for_each_recording = pytest.mark.parametrize(
    "name", [f"{file.parent.name}/{file.stem}" for file in _RECORDING_PATHS] or ["anthropic/text"]
)


def load_exchanges(name):
    """Return the exchanges of a recording, except token-counting requests."""
    exchanges = json.loads(get_shared_path(f"wire/recordings/{name}.json").read_bytes())[
        "exchanges"
    ]
    return [
        exchange for exchange in exchanges if not re.search("_tokens|countTokens", exchange["url"])
    ]


def get_body(exchange):
    response = exchange["response"]
    return (response if isinstance(response, str) else json.dumps(response)).encode()


def get_model_name(exchange):
    return exchange["request"].get("model") or re.search(r"models/(.*):", exchange["url"])[1]


def get_turns(request):
    return request.get("messages") or request.get("input") or request["contents"]


@dataclass
class ExpectedReply:
    text: str = ""
    calls: list = field(default_factory=list)
    """Tuples of (name, arguments, id)."""
    token_counts: tuple = ()
    """Total input, total output, cache read and reasoning tokens."""


def parse_expected_reply(api_format, exchange):
    """Return the content of an HTTP 200 response, or None if it contains an error event."""
    response = exchange["response"]
    events = [response]
    if isinstance(response, str):
        events = [json.loads(data) for data in re.findall(r"^data: (\{.*)", response, re.M)]
    if any(event.get("error") for event in events):
        return None
    return _PARSERS[api_format](events)


def _parse_anthropic_events(events):
    message = events[0].get("message", events[0])
    blocks, usage, arguments = list(message["content"]), dict(message["usage"]), defaultdict(str)
    text = "".join(block.get("text", "") for block in blocks)
    for event in events[1:]:
        blocks += [event["content_block"]] if "content_block" in event else []
        text += event.get("delta", {}).get("text", "")
        arguments[event.get("index")] += event.get("delta", {}).get("partial_json", "")
        usage |= event.get("usage", {})
    calls = [
        (
            block["name"],
            json.loads(arguments[index]) if arguments[index] else block["input"],
            block["id"],
        )
        for index, block in enumerate(blocks)
        if block["type"] == "tool_use"
    ]
    cache_read = usage["cache_read_input_tokens"]
    total = usage["input_tokens"] + usage["cache_creation_input_tokens"] + cache_read
    thinking = (usage.get("output_tokens_details") or {}).get("thinking_tokens", 0)
    return ExpectedReply(text, calls, (total, usage["output_tokens"], cache_read, thinking))


def _parse_openai_token_counts(usage, input_prefix, output_prefix):
    return (
        usage[f"{input_prefix}_tokens"],
        usage[f"{output_prefix}_tokens"],
        (usage.get(f"{input_prefix}_tokens_details") or {}).get("cached_tokens", 0),
        (usage.get(f"{output_prefix}_tokens_details") or {}).get("reasoning_tokens", 0),
    )


def _parse_chat_events(events):
    text, calls = "", defaultdict(lambda: defaultdict(str))
    for choice in (choice for event in events for choice in event["choices"]):
        message = choice.get("delta") or choice.get("message") or {}
        content = message.get("content") or ""
        text += (
            content
            if isinstance(content, str)
            else "".join(block.get("text", "") for block in content)
        )
        for index, call in enumerate(message.get("tool_calls") or ()):
            for key, value in {**call["function"], "id": call.get("id")}.items():
                calls[call["index"] if "delta" in choice else index][key] += value or ""
    usage = [
        event_usage
        for event in events
        if (event_usage := event.get("usage") or event.get("x_groq", {}).get("usage"))
    ][-1]
    parsed_calls = [
        (call["name"], json.loads(call["arguments"]), call["id"]) for call in calls.values()
    ]
    return ExpectedReply(
        text, parsed_calls, _parse_openai_token_counts(usage, "prompt", "completion")
    )


def _parse_responses_events(events):
    response = events[-1].get("response", events[-1])
    items = response["output"]
    text = "".join(
        block["text"]
        for item in items
        if item["type"] == "message" and item.get("phase") != "commentary"
        for block in item["content"]
    )
    calls = [
        (item["name"], json.loads(item["arguments"]), item["call_id"])
        for item in items
        if "call_id" in item
    ]
    return ExpectedReply(
        text, calls, _parse_openai_token_counts(response["usage"], "input", "output")
    )


def _parse_gemini_events(events):
    candidates = [candidate for event in events for candidate in event.get("candidates", ())]
    parts = [
        part for candidate in candidates for part in candidate.get("content", {}).get("parts", ())
    ]
    text = "".join(part.get("text", "") for part in parts if not part.get("thought"))
    calls = [
        (call["name"], call["args"], call.get("id", ""))
        for part in parts
        if (call := part.get("functionCall"))
    ]
    usage = defaultdict(int, events[-1].get("usageMetadata", {}))
    input_tokens = usage["promptTokenCount"]
    token_counts = usage["cachedContentTokenCount"], usage["thoughtsTokenCount"]
    return ExpectedReply(
        text, calls, (input_tokens, usage["totalTokenCount"] - input_tokens, *token_counts)
    )


_PARSERS = {
    "anthropic": _parse_anthropic_events,
    "openai_chat": _parse_chat_events,
    "openai_responses": _parse_responses_events,
    "gemini": _parse_gemini_events,
}


def normalize_json(value):
    """Remove the differences between the recording client and foveate that have no effect."""
    if isinstance(value, list):
        return [
            element for element in map(normalize_json, value) if element != {"role": "assistant"}
        ]
    if isinstance(value, str):  # The recordings' source replaced curly quotes in requests.
        return value.translate(str.maketrans("’“”", '\'""'))
    if not isinstance(value, dict):
        return value
    normalized = {}
    for key, item in value.items():
        if item in (None, "", [], False) or key in ("index", "caller", "status", "cache_control"):
            continue
        if key == "thoughtSignature":
            item = base64.b64decode(item.replace("-", "+").replace("_", "/"))
        elif key == "arguments":
            item = json.loads(item)
        elif key == "content" and isinstance(item, list) and "text" in item[0] and len(item) == 1:
            item = item[0]["text"]
        if (key, item) != ("type", "message"):
            normalized[key] = normalize_json(item)
    return normalized


def extract_contents(value, key=None):
    """Return the texts in a request or a part of one, with None for each image."""
    if isinstance(value, dict):
        kinds = value.get("type"), value.get("mimeType", value.get("mime_type", ""))[:5]
        if {"image", "image_url", "input_image"} & set(kinds):
            return [None]
        return [content for key, item in value.items() for content in extract_contents(item, key)]
    if isinstance(value, list):
        return [content for item in value for content in extract_contents(item, key)]
    return [value] if isinstance(value, str) and key in ("text", "content", "output") else []
