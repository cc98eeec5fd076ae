"""Golden values for strings that are computed by the code and then stored.

A failure means that stores written by an earlier release would be misread: a repeated `run_id`
would conflict, or scan results, descriptions or reasoning would be discarded. Restore the value
instead of updating the test.
"""

import copy
import dataclasses
import json
import sqlite3
import struct
import typing
import zlib
from contextlib import closing

import msgspec
import pytest
from msgspec.structs import replace

from foveate import (
    PII,
    Agent,
    ChatMessage,
    ContextBlock,
    DropPolicy,
    File,
    Finding,
    Image,
    MediaPolicy,
    MediaRef,
    Message,
    MockLLM,
    PromptInjection,
    ProviderDescriber,
    ProviderError,
    SecretDetection,
    ServerToolCall,
    ServerToolResult,
    SourceCitation,
    SpeechToText,
    ToolCall,
    ToolOutput,
    Usage,
    look,
    tool,
)
from foveate.core.entries import OverridableField, encode_entry
from foveate.core.renditions import RenderConstraints
from foveate.llm import Profile, Reasoning, Refusal


def make_stable_image(gray_level):
    """Build a PNG without compression, so that its hash does not depend on a library version."""

    def make_chunk(tag, data):
        return struct.pack(">I", len(data)) + tag + data + struct.pack(">I", zlib.crc32(tag + data))

    rows = (b"\0" + bytes([gray_level]) * 3 * 40) * 32
    chunks = [
        make_chunk(b"IHDR", struct.pack(">IIBBBBB", 40, 32, 8, 2, 0, 0, 0)),
        make_chunk(b"IDAT", zlib.compress(rows, 0)),
        make_chunk(b"IEND", b""),
    ]
    return Image.from_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks), name=f"{gray_level}.png")


@tool()
def capture(gray_level: int) -> ToolOutput:
    """Capture the screen."""
    return ToolOutput("Captured.", parts=[make_stable_image(gray_level)])


async def read_stored_entries(agent, run_id, entry_type):
    events = await agent.store.read_events(run_id)
    return [json.loads(encode_entry(e.entry)) for e in events if e.type == entry_type]


def read_cache_keys(database_path):
    with closing(sqlite3.connect(database_path)) as connection:
        return {key for (key,) in connection.execute("SELECT key FROM foveate_memos")}


async def test_input_fingerprint_is_stable():
    ref = MediaRef.from_dict(
        {
            "sha256": "a" * 64,
            "media_type": "application/pdf",
            "size": 10,
            "kind": "pdf",
            "name": "café's.pdf",
            "pages": 3,
            "selection": {"region": [0.0, 0.25, 0.5, 1.0], "pages": [2]},
        }
    )
    reply = (Reasoning("Hm.", {"signature": "s"}), "Text.", ToolCall("f", {"a": [1]}, "call_1"))
    async with Agent(MockLLM(["One.", "Two."])) as agent:
        await agent.run("Hello.", run_id="first")
        await agent.run(
            ["What is this?", make_stable_image(1)],
            history=[ChatMessage.user(["Read this.", ref]), Message("assistant", reply)],
            runs=["first"],
            context=[ContextBlock("A note.")],
            run_id="second",
        )
        [first] = await read_stored_entries(agent, "first", "run_started")
        [second] = await read_stored_entries(agent, "second", "run_started")
    assert (first["fingerprint"], second["fingerprint"]) == (
        "8f6a6e65a08b47e84e05c1e235e40d77",
        "b8b33600222c8a5800806a1bc4af8d3f",
    )


async def test_prefix_digest_covers_stable_labels_frames_and_placeholders():
    calls = [ToolCall("capture", {"gray_level": level}, f"call_{level}") for level in (2, 3)]
    model = MockLLM([*calls, [Reasoning("Hm."), "Done."]])
    policy = MediaPolicy(drop=DropPolicy(keep_recent=0, interval=1))
    notes = File.from_bytes(b"Total: 12", name="notes.txt")
    # The digest also covers the tools, so `look` has the spec with which it was recorded.
    parameters = copy.deepcopy(look.spec.parameters)
    del parameters["properties"]["text_only"]
    parameters["properties"]["region"]["description"] = (
        "[left, top, right, bottom] as fractions of the whole picture or page, from 0 to 1.\n"
        "It is cut from the original at full resolution."
    )
    description = "Show an attachment again, zoom into part of it, or turn to other pages."
    spec = replace(look.spec, description=description, parameters=parameters)
    recorded_look = dataclasses.replace(look, spec=spec)
    async with Agent(
        model, prompt="Be brief.", tools=[capture, recorded_look], media=policy
    ) as agent:
        result = await agent.run(
            ["Compare.", make_stable_image(1), notes], context=[ContextBlock("A note.")]
        )
    assert [turn.text for turn in model.requests[-1].turns if turn.text] == [
        '<context kind="context">\nA note.\n</context>\nCompare.\n[img_09dbeb1f0427, "1.png"]\n'
        '<attachment id="doc_99b91d5a1c3d" name="notes.txt" type="text/plain">\n'
        "Total: 12\n</attachment>",
        "Captured.\n[image img_ee421083115c was omitted from context to make room. "
        "Call look to see it again.]",
        'Captured.\n[img_bab3dbe23268, "3.png"]',
    ]
    assert result.messages[-1].prefix == "cb0c8bbd32b9dd29"


@pytest.mark.parametrize(
    ("kind", "limit", "stored_field"),
    [
        ("modality", None, "vision"),
        ("image_count", 1, "max_images"),
        ("image_side", 36, "max_side"),
        ("image_too_small", 64, "min_side"),
        ("part_bytes", 4000, "max_part_bytes"),
        ("request_bytes", 9000, "max_request_bytes"),
    ],
)
async def test_profile_override_field_names_are_stable(kind, limit, stored_field):
    calls = [ToolCall("capture", {"gray_level": level}) for level in (2, 3)]
    rejection = ProviderError("Rejected.", status_code=400, refusal=Refusal(kind, limit))
    async with Agent(MockLLM([calls, rejection, "Done."]), tools=[capture]) as agent:
        await agent.run("Capture twice.", run_id="run")
        [override] = await read_stored_entries(agent, "run", "learned")
    assert override["field"] == stored_field


def test_stored_override_fields_are_profile_attributes():
    assert set(typing.get_args(OverridableField)) <= set(Profile.__struct_fields__)


def test_rendition_cache_key_is_stable_within_a_converter_version(monkeypatch):
    """A new key only makes files convert again, so this value may change with a new field."""
    ref = MediaRef("a" * 64, "image/png", 10, "image", detail="low")
    constraints = RenderConstraints(profile=Profile(vendor="vendor", model="model"))
    monkeypatch.setattr("foveate.core.renditions.CONVERTER_VERSION", 1)
    assert constraints.get_cache_key(ref) == "c60177abd08b9c95"
    monkeypatch.setattr("foveate.core.renditions.CONVERTER_VERSION", 2)
    assert constraints.get_cache_key(ref) != "87cfb2fbfd42544f"


def test_builtin_guardrail_ids_are_stable():
    guardrails = [PII(), SecretDetection(), PromptInjection()]
    assert [f"{g.guardrail_id}@{g.guardrail_version}" for g in guardrails] == [
        "PII@e843e82c",
        "SecretDetection@38390d56",
        "PromptInjection@9c3b6303",
    ]


def test_builtin_describer_ids_are_stable():
    describers = [ProviderDescriber(MockLLM([])), SpeechToText(language="pt")]
    assert [describer.describer_id for describer in describers] == [
        "mock:e3b0c442",
        "whisper:315cfd00:pt",
    ]


async def test_scan_result_and_description_cache_keys_are_stable(tmp_path):
    class Faces:
        action = "warn"

        def scan_image(self, image):
            return [Finding("FACE")]

    class Captioner:
        describer_id = "captioner"

        def __call__(self, request):
            return "A gray rectangle."

    async with Agent(
        MockLLM(["Done."], image_support="no"),
        guardrails=[Faces()],
        media=MediaPolicy(on_unsupported=Captioner()),
        database_url=f"sqlite:///{tmp_path}/store.db",
    ) as agent:
        result = await agent.run(make_stable_image(1))
    sha256 = result.messages[0].media[0].sha256
    assert read_cache_keys(tmp_path / "store.db") == {
        "described:captioner",
        f"verdict:Faces@1:user:None:{sha256}",
    }


def test_parts_of_the_vendors_tools_have_stable_field_names():
    parts = (
        ToolCall("computer", {}, "1", None, ("Check.",), (8, 6), {"name": "click"}),
        ServerToolCall("web_fetch", {"url": "u"}, "2", {}, "c"),
        ServerToolResult("web_fetch", "2", "t", False, ("doc_1",), True, {}, "c"),
        SourceCitation(0, 1, "u", "t", "q", {}),
    )
    stored = (
        '{"role":"assistant","parts":[{"type":"call","name":"computer","id":"1",'
        '"safety_checks":["Check."],"screenshot_size":[8,6],"native":{"name":"click"}},'
        '{"type":"server_call","name":"web_fetch","params":{"url":"u"},"id":"2","data":{},'
        '"container":"c"},{"type":"server_result","name":"web_fetch","call_id":"2","text":"t",'
        '"success":false,"file_ids":["doc_1"],"embeds_files":true,"data":{},"container":"c"},'
        '{"type":"source_citation","start":0,"end":1,"url":"u","title":"t","cited_text":"q",'
        '"data":{}}],"approved":true}'
    )
    assert msgspec.json.decode(stored, type=Message) == Message("assistant", parts, approved=True)
    usage = msgspec.json.decode('{"web_searches":2,"code_containers":1}', type=Usage)
    assert usage == Usage(web_searches=2, code_containers=1)
