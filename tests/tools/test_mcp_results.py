import base64
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foveate.tools.mcp.results import convert_result
from foveate.tools.mcp.server import make_tool_names

A, B, C = (random.Random(seed).randbytes(300) for seed in range(3))


def encode_base64(data):
    return base64.b64encode(data).decode()


def make_text_block(text):
    return {"type": "text", "text": text}


def make_image_block(encoded):
    return {"type": "image", "data": encoded, "mimeType": "image/png"}


@pytest.mark.parametrize("text", ["plain", '{"a":   1.10}', "[1, 2", "[" * 5000, ""])
def test_text_only_result_is_unchanged(text):
    for structured in (None, {"result": text}):
        output = convert_result(
            {"content": [make_text_block(text)], "structuredContent": structured}
        )
        assert (output.result, output.parts, output.success) == (text, [], True)


def test_structured_content_is_deduplicated_and_other_text_is_retained():
    data = {"a": 1, "b": [2]}
    assert (
        convert_result(
            {"content": [make_text_block(json.dumps(data))], "structuredContent": data}
        ).result
        == data
    )
    output = convert_result(
        {"content": [make_text_block("Stale by a day.")], "structuredContent": data}
    )
    assert output.result == {"text": "Stale by a day.", "data": data}
    for items in (["a", "b"], [1, 2]):
        result = {
            "content": [make_text_block(str(i)) for i in items],
            "structuredContent": {"result": items},
        }
        assert convert_result(result).result == {"result": items}


def test_complete_and_embedded_data_uris_become_attachments():
    uris = [f"data:image/png;base64,{encode_base64(data)}" for data in (A, B, C)]
    inline = [
        f"see data:image/png;base64,{encode_base64(A[::-1])}",
        f"data:image/png;base64,{encode_base64(B[::-1])} is it",
    ]
    output = convert_result({"content": [], "structuredContent": {"pages": uris, "inline": inline}})
    assert [part.data for part in output.parts] == [A, B, C, A[::-1], B[::-1]]
    assert output.result == {
        "pages": [f"[attachment {n}]" for n in (1, 2, 3)],
        "inline": ["see [attachment 4]", "[attachment 5] is it"],
    }


@pytest.mark.parametrize("is_error", [False, True])
def test_every_block_type_is_represented(is_error):
    pdf = {"uri": "https://example.com/a/my%20report.pdf?sig=1", "blob": encode_base64(A)}
    link = {"type": "resource_link", "name": "Q3", "mimeType": "text/csv", "uri": "demo://q3"}
    content = [
        make_text_block("Here."),
        {"type": "resource", "resource": pdf},
        {"type": "audio", "data": encode_base64(B), "mimeType": "audio/wav"},
        link,
        {"type": "resource", "resource": {"uri": "demo://note", "text": "A note."}},
    ]
    output = convert_result({"content": content, "isError": is_error})
    assert output.success is not is_error
    assert output.result == (
        "Here.\n[attachment 1]\n[attachment 2]\n[link: Q3, text/csv] demo://q3\n"
        "[resource: demo://note]\nA note."
    )
    attachments = [(part.data, part.name, part.type_hint, part.media_type) for part in output.parts]
    assert attachments == [(A, "my report.pdf", None, None), (B, None, "audio/wav", None)]


def test_invalid_base64_becomes_placeholder_without_affecting_valid_blocks():
    invalid = encode_base64(A) + "!*"
    output = convert_result(
        {
            "content": [make_image_block(invalid), make_image_block(encode_base64(B))],
            "structuredContent": {"x": invalid},
        }
    )
    assert output.success and [part.data for part in output.parts] == [B]
    assert "not valid base64" in output.result["text"] and invalid[:20] not in str(output.result)


def test_bare_base64_image_in_json_becomes_attachment():
    png = b"\x89PNG\r\n\x1a\n" + A
    output = convert_result(
        {"content": [make_text_block(json.dumps({"shot": encode_base64(png)}))]}
    )
    assert (output.result, output.parts[0].data) == ('{"shot": "[attachment 1]"}', png)


ENCODINGS = st.sampled_from([encode_base64(A), base64.encodebytes(A).decode()])
EMBEDDINGS = st.sampled_from(
    [
        lambda s: s,
        lambda s: make_image_block(s),
        lambda s: {"content": [make_image_block(s)]},
        lambda s: {"deep": [{"er": s}], "n": 1},
        lambda s: f"data:image/png;base64,{s}",
        lambda s: f"![chart](data:image/png;base64,{s}) above",
        lambda s: json.dumps({"data": s}).replace("/", r"\/"),
        lambda s: "Result: " + json.dumps({"data": s}),
    ]
)


@given(ENCODINGS, ENCODINGS, EMBEDDINGS, EMBEDDINGS, st.booleans())
def test_repeated_payload_is_removed_from_text_and_attached_once(
    first, repeated, embed_in_text, embed_in_data, is_error
):
    text = (
        embed_in_text(repeated)
        if isinstance(embed_in_text(repeated), str)
        else json.dumps(embed_in_text(repeated))
    )
    content = [make_text_block(text), make_image_block(first)]
    output = convert_result(
        {"content": content, "structuredContent": embed_in_data(repeated), "isError": is_error}
    )
    assert [part.data for part in output.parts] == [A]
    assert len(json.dumps(output.result)) < 300


@given(st.sets(st.text("a._ é", max_size=3) | st.text("ab", min_size=70, max_size=72)))
def test_tool_names_are_valid_unique_and_order_independent(tools):
    names = make_tool_names("1 server", tools)
    assert len(set(names.values())) == len(tools)
    assert all(
        name.isascii() and name.isidentifier() and len(name) <= 64 for name in names.values()
    )
    assert names == make_tool_names("1 server", sorted(tools))


@pytest.mark.parametrize("prefix", ["data:image/jpeg;base64,", ""])
def test_base64_file_inside_longer_text_becomes_an_attachment(prefix):
    data = b"\xff\xd8\xff\xe1" + bytes(range(200))
    text = f'<img src="{prefix}{base64.b64encode(data).decode()}"> Caption'
    output = convert_result({"content": [{"type": "text", "text": text}]})
    assert output.result == '<img src="[attachment 1]"> Caption'
    assert [part.data for part in output.parts] == [data]


@pytest.mark.parametrize("data", [b"a,b", A])
def test_data_url_in_a_field_retains_its_type(data):
    url = f"data:text/csv;base64,{encode_base64(data)}"
    [part] = convert_result({"content": [], "structuredContent": {"file": url}}).parts
    assert (part.data, part.type_hint) == (data, "text/csv")
