"""Property tests of stream parsing, and tests of compatible servers' format deviations."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foveate.core.messages import Reasoning, ToolCall
from foveate.core.usage import Usage
from foveate.llm.codecs.anthropic import MessagesDecoder
from foveate.llm.codecs.chat import ChatDecoder
from foveate.llm.codecs.gemini import GeminiDecoder
from foveate.llm.codecs.responses import ResponsesDecoder
from foveate.llm.error_classification import AttemptError
from tests.fuzzing.mutations import iterate_json_slots
from tests.llm.common import decode_body, join_deltas
from tests.support.fake_server import Limits, ReceivedRequest, ScriptedReply
from tests.support.fake_server.server import Anthropic, Chat, Gemini, Responses

for_each_api_format = pytest.mark.parametrize(
    ("api_format", "decoder"),
    [
        (Anthropic, MessagesDecoder),
        (Chat, ChatDecoder),
        (Responses, ResponsesDecoder),
        (Gemini, GeminiDecoder),
    ],
)
special_strings = st.sampled_from(
    ["\n\n", "\r", "data: [DONE]", "\u2028", "\x85", "😀", "\0", '"', " "]
)
texts = st.lists(st.text(max_size=8) | special_strings, max_size=5).map("".join)
calls = st.tuples(st.sampled_from(["snap", "zoom"]), st.dictionaries(texts, texts, max_size=2))
scripted_replies = st.builds(ScriptedReply, texts, st.lists(calls, max_size=3), st.none() | texts)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=3,
)


def render_response(format_class, scripted_reply):
    """Return the JSON body, the events before the terminal event, and the remaining events."""
    api_format = format_class(
        ReceivedRequest(format_class.name, "", {}, b"", 0, {}, model="a/b", input_tokens=9),
        Limits(),
        "",
    )
    api_format.get_default_limits()
    json_body = json.dumps(answer := api_format.make_response(scripted_reply)).encode()
    return json_body, *api_format.make_events(answer)


@for_each_api_format
@settings(max_examples=25)
@given(scripted_replies, st.sampled_from([b"\n", b"\r\n", b"\r"]), st.data())
def test_line_endings_and_chunking_do_not_change_reply(
    api_format, decoder, scripted_reply, line_ending, data
):
    json_body, leading_events, terminal_events = render_response(api_format, scripted_reply)
    stream = b"\xef\xbb\xbf" + b": ping\n\n".join(leading_events + terminal_events)
    stream = stream.replace(b"\r\n", b"\n").replace(b"\n", line_ending)
    events = decode_body(decoder, stream, data.draw(st.lists(st.integers(0, len(stream)))))
    assert events == decode_body(decoder, stream)
    assert (join_deltas(events), join_deltas(events, "reasoning_delta")) == (
        scripted_reply.text,
        scripted_reply.reasoning or "",
    )
    for reply in events[-1], decode_body(decoder, json_body)[-1]:
        assert "".join(part for part in reply.parts if isinstance(part, str)) == scripted_reply.text
        assert [
            (part.name, part.params) for part in reply.parts if isinstance(part, ToolCall)
        ] == scripted_reply.calls
        assert reply.usage.input_tokens == 9


@for_each_api_format
@settings(max_examples=20)
@given(scripted_replies, st.data())
def test_stream_without_terminal_event_raises_transient_failure(
    api_format, decoder, scripted_reply, data
):
    stream = b"".join(render_response(api_format, scripted_reply)[1])
    with pytest.raises(AttemptError) as caught:
        decode_body(decoder, stream[: data.draw(st.integers(0, len(stream)))])
    assert caught.value.transient


@pytest.mark.slow
@for_each_api_format
@settings(max_examples=250)
@given(st.booleans(), json_values, st.data())
def test_corrupt_response_raises_failure_or_is_well_typed(
    api_format, decoder, streamed, replacement, data
):
    json_body, leading_events, terminal_events = render_response(
        api_format, ScriptedReply("Hi", [("snap", {"n": 1})], "Hm")
    )
    payloads = [
        event.partition(b"data:")[2]
        for event in leading_events + terminal_events
        if b"[DONE]" not in event
    ]
    events = [json.loads(event) for event in (payloads if streamed else [json_body])]
    container, key = data.draw(st.sampled_from(list(iterate_json_slots(events))))
    container[key] = replacement
    try:
        *deltas, reply = decode_body(
            decoder, encode_sse(*events) if streamed else json.dumps(events).encode()
        )
    except AttemptError:
        return
    assert all(isinstance(delta.text, str) for delta in deltas)
    for part in reply.parts:
        match part:
            case ToolCall(name=str(), params=dict(), id=str()) | Reasoning(text=str()) | str():
                continue
        pytest.fail(f"ill-typed: {part!r}")


def encode_sse(*events):
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()


def decode_chat_stream(*deltas, stop="stop", trailer=b"data: [DONE]\n\n"):
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
    return decode_body(
        ChatDecoder, encode_sse(*chunks, {"choices": [{"finish_reason": stop}]}) + trailer
    )[-1]


def make_call_delta(name, arguments, **fields):
    return {"tool_calls": [{"function": {"name": name, "arguments": arguments}, **fields}]}


@pytest.mark.parametrize("index", [{}, {"index": 0}])
def test_calls_with_same_index_are_distinguished_by_id(index):
    reply = decode_chat_stream(
        make_call_delta("a", "{}", id="1", **index),
        make_call_delta("b", '{"n":1}', id="2", **index),
    )
    assert reply.parts == (ToolCall("a", {}, "1"), ToolCall("b", {"n": 1}, "2"))
    assert reply.stop_reason == "tool_use"


def test_name_repeated_in_each_delta_is_one_call():
    deltas = (make_call_delta("a", fragment, id="1", index=0) for fragment in ('{"n"', ":1}"))
    assert decode_chat_stream(*deltas).parts == (ToolCall("a", {"n": 1}, "1"),)


@pytest.mark.parametrize("arguments", ['{"n": ', "[1]", '{"n": NaN}', "[" * 5000])
def test_non_object_arguments_set_call_error(arguments):
    (tool_call,) = decode_chat_stream(make_call_delta("a", arguments)).parts
    assert (tool_call.params, "not a valid JSON object" in tool_call.error) == ({}, True)


def test_surrogate_pair_split_across_deltas_is_joined():
    assert decode_chat_stream({"content": "\ud83d"}, {"content": "\ude00"}).parts == ("😀",)
    assert decode_chat_stream({"content": "\ud83d"}).parts == ("\ufffd",)


def test_usage_event_ends_stream_without_done():
    usage = {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 1}}
    assert decode_chat_stream({"content": "Hi"}, trailer=encode_sse(usage)).usage == Usage(5, 1)


def test_model_refusal_is_text_with_refusal_stop_reason():
    reply = decode_chat_stream({"refusal": "I cannot."})
    assert (reply.parts, reply.stop_reason) == (("I cannot.",), "refusal")


@pytest.mark.parametrize("fields", [{}, {"id": "1"}])
@pytest.mark.parametrize("second_name", ["a", "b"])
def test_parallel_calls_with_one_index_and_no_distinct_ids_are_separate(fields, second_name):
    reply = decode_chat_stream(
        make_call_delta("a", '{"n":{}', index=0, **fields),
        make_call_delta("a", "}", index=0, **fields),
        make_call_delta(second_name, "", index=0, **fields),
        make_call_delta(None, '{"n":2}', index=0),
        make_call_delta(second_name, "", index=0, **fields),
    )
    calls = [(call.name, call.params) for call in reply.parts]
    assert calls == [("a", {"n": {}}), (second_name, {"n": 2})]


def test_usage_and_done_end_stream_without_finish_reason():
    usage = {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 1}}
    trailer = encode_sse(usage) + b"data: [DONE]\n\n"
    reply = decode_chat_stream({"content": "Hi"}, stop=None, trailer=trailer)
    assert (reply.text, reply.stop_reason) == ("Hi", "end_turn")
    with pytest.raises(AttemptError):
        decode_chat_stream({"content": "Hi"}, stop=None)
