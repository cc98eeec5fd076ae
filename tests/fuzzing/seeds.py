"""The valid inputs from which each fuzz target starts."""

import base64
import bz2
import gzip
import io
import json
import lzma
import random
import re
import zipfile
from itertools import filterfalse
from pathlib import Path

import xlwt
from botocore.eventstream import EventStreamBuffer

from foveate import Agent, MockLLM
from foveate.core.entries import encode_entry
from tests.llm.recordings import get_body
from tests.media import office_samples, samples, test_containers, test_spreadsheets
from tests.media.test_office_coverage import GENERATORS
from tests.support import SHARED, get_shared_path
from tests.support.fixtures import make_call, make_image, make_screenshot_tool

CASES = Path(samples.__file__).parent / "cases"
_TEMPLATE_PART = re.compile(r"(?i)theme|thumbnail|settings\.bin|slideLayout(?:[3-9]|1\d)\.")
_MAX_PART_BYTES = 100_000
_MAX_EVENT_COUNT = 40
_MAX_JSON_STRING_CHARS = 400

HTML = b"""<!doctype html><title>Prices</title><style>@media screen { .a > b::before {
content: "\\20ac" } } @layer x { #b, li:nth-child(2n+1), a[href^="h"]:not(.a) { display: none;
text-decoration: line-through; opacity: 0; color: rgba(0, 0, 0, 0) } } .a { display: flex }</style>
<p class=a style="vertical-align: super; position: absolute; left: -9999px; top: -1px">1<b>2</b>0
<font face=Symbol>m</font><ol type=i start=3 reversed><li value=9>x<li id=b>y</ol>
<table><caption>T</caption><thead><tr><th colspan=2>A<th rowspan=2>B<tbody><tr><td>$<td>(5<td>)
<tr><td rowspan=0><i class=fa-check></i><td style="visibility: hidden">7<td><table><td>1<td>2
</table></table><select multiple><option selected>a</select><input type=checkbox checked>
<progress value=1 max=3></progress><math><mfrac><mi>x</mi><mn>2</mn></mfrac></math>
<svg><text>s</text></svg><a href="https://example.com">a</a><img src="cid:1"><pre>&#160;</pre>"""
XFA = (
    b"<template><subform><draw><value><text>Tax</text></value></draw><field name='a'><caption>"
    b"<value><text>Due</text></value></caption></field></subform></template><datasets><data>"
    b"<form id='1'><a>7</a><row><b contentType='image/png'/></row><row/></form></data></datasets>"
)
TABLES = [
    b"Report\n\nItem;Net;Rate;Due\n;[kg];%;\na;1.200,50;5%;31.12.2024\nb;(3,5);7%;1.1.24 9:30\n"
    b"Total;1.197,00;;\n\nNote\n",
    b'sep=,\nid,2023,2024\n="007",$1e3,"1,200 CR"\n# c\n2,-.5,2024-01-02T03:04:05+01:00\n3,4,5,6\n',
    b",Q1,,Q2,\nName,a,b,a,b\nx,1,2,3,4\ny,5,6,7,8\nSum,6,8,10,12\n".replace(b",", b"\t"),
    b'{"a": 1.5, "b": {"c": [1], "d": "2 Jan 2024"}, "e": null}',
]
NUMBER_FORMATS = [
    test_spreadsheets.ACCOUNTING,
    '[>=1000000]0.0,,"M";[<-1.5]0.0,"K";0%',
    "##0.0E+0;# ??/16;000-00\\.0",
    "[$-409]mmmm d, yyyy h:mm:ss.00 AM/PM;[h]:mm;General",
]
COMPUTER_ACTIONS = [
    {"action": "scroll", "coordinate": [1, 2], "scroll_amount": 3, "scroll_direction": "up"},
    {"action": "left_click_drag", "start_coordinate": [0, 0], "coordinate": [1, 2], "text": "alt"},
    {"action": "key", "text": "ctrl+a", "repeat": 2},
    {"call_id": "c", "actions": [{"type": "drag", "path": [{"x": 1, "y": 2}], "keys": ["CTRL"]}]},
    {"call_id": "c", "action": {"type": "click"}, "pending_safety_checks": [{"id": "s"}]},
    {"action": "scroll", "x": 5, "y": 5, "direction": "down", "safety_decision": {"decision": "a"}},
    {"action": "navigate", "url": "example.com"},
]
CHAT_PARTS = [
    {"type": "text", "text": "Hi"},
    {"type": "file", "url": "data:text/plain;base64,SGk=", "filename": "a.txt"},
    {"type": "tool-a", "toolCallId": "c", "approval": {"approved": True}, "output": [1]},
]


def load_files(extension):
    """Return the project's files with `extension`, and the public ones that are installed."""
    directories = CASES, SHARED / "corpus", SHARED / "file-cases/public"
    paths = sorted(path for directory in directories for path in directory.glob(f"*.{extension}"))
    if extension == "xlsx":
        paths += sorted(SHARED.glob("file-cases/*.xlsx"))
    with zipfile.ZipFile(CASES / "libreoffice_exports.zip") as archive:
        exports = [archive.read(name) for name in archive.namelist() if name.endswith(extension)]
    return [*(path.read_bytes() for path in paths), *exports]


def make_office_seeds(extension):
    seeds = load_files(extension)
    if extension in GENERATORS:
        seeds += [GENERATORS[extension](random.Random(seed)) for seed in range(2)]
    match extension:
        case "xlsx":
            fills = test_spreadsheets.fill_report, test_spreadsheets.fill_formulas
            seeds += map(test_spreadsheets.write_xlsx, fills)
        case "xlsb":
            seeds.append(test_spreadsheets.write_xlsb())
        case "xls":
            sheet = (book := xlwt.Workbook()).add_sheet("Data")
            sheet.write_merge(0, 0, 0, 1, -1200, xlwt.easyxf(num_format_str="#,##0;[Red]0"))
            sheet.write(1, 1, xlwt.Formula("SUM(A1:B1)"))
            seeds.append(office_samples.save_document(book))
        case "epub":
            seeds.append(samples.make_epub('<p>Text</p><img src="p.jpg"/>'))
        case "rtf":  # Short excerpts without image data are many times faster to parse.
            text = re.sub(rb"(?:[0-9a-f]{64,}\s*)+", b"00", b"".join(seeds))
            seeds = [b"{\\rtf1 {{{" + text[i : i + 1500] for i in range(0, len(text), 1500)]
    return [_shrink_package(seed) if seed.startswith(b"PK") else seed for seed in seeds]


def _shrink_package(data):
    """Remove the bulk of a template and of each image, which would only slow the fuzzer down."""
    parts = {}
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for name in filterfalse(_TEMPLATE_PART.search, archive.namelist()):
            content = archive.read(name)
            if name.endswith((".png", ".jpg", ".jpeg")):
                parts[name] = content[:100]
            elif len(content) < _MAX_PART_BYTES or "styles" not in name:
                parts[name] = content
    return samples.make_zip(parts)


def make_mail_seeds():
    message = test_containers.make_email("£3 due", a=b"1")
    message.add_attachment(test_containers.make_email("Earlier"))
    alternatives = test_containers.make_email("70")
    alternatives.add_alternative("<s>70</s>", subtype="html")
    mailbox = b"From a@example.com Mon Jan 1 00:00:00 2024\nSubject: a\n\nText\n" * 2
    seeds = [seed for seed in load_files("eml") if len(seed) < 20_000]
    return [*seeds, message.as_bytes(), alternatives.as_bytes(), mailbox]


def make_notebook_seeds():
    bundle = {"text/html": ["<b>1</b>"], "image/png": "AA==", "application/json": {"a": 1}}
    outputs = [
        {"data": bundle},
        {"data": {"image/svg+xml": "<svg/>"}},
        {"data": {"text/plain": ["1"]}},
        {"ename": "E", "traceback": ["t"], "text": "a"},
    ]
    cell = {"cell_type": "code", "source": ["x"], "outputs": outputs, "attachments": {"a": bundle}}
    return [json.dumps({"cells": [cell], "metadata": {"language_info": {"name": "r"}}}).encode()]


def make_archive_seeds():
    files = {"a.csv": b"a,b\n1,2\n", "d/é.txt": b"Text"}
    tar = test_containers.make_tar(files)
    packed = [gzip.compress(tar, mtime=0), bz2.compress(b"Text"), lzma.compress(tar)]
    return [samples.make_zip(files), tar, *packed]


def make_base64_seeds():
    image = samples.encode_image(samples.make_quadrants(8, 8))
    wrapped = base64.encodebytes(image)
    return [
        b'<img src="data:image/png;base64,%b"> data:image/png,%%89PNG' % base64.b64encode(image),
        b"Text\n%b\nNext" % wrapped,
        json.dumps(wrapped.decode().splitlines(keepends=True)).replace("/", "\\/").encode()[1:],
    ]


def make_reply_seeds():
    """Return each recorded response as a JSON array of its events."""
    for exchange in _iterate_exchanges():
        if not exchange.get("response_encoding"):
            events = [exchange["response"]]
            if isinstance(exchange["response"], str):
                events = re.findall(r"^data: (\{.*)", exchange["response"], re.M)
                events = list(map(json.loads, events))
            yield _encode_events(events)


def make_bedrock_seeds():
    """Return each recorded AWS event stream as a JSON array of event types and payloads."""
    for exchange in _iterate_exchanges():
        if exchange.get("response_encoding"):
            (buffer := EventStreamBuffer()).add_data(base64.b64decode(get_body(exchange)))
            events = [(m.headers[":event-type"], json.loads(m.payload), "event") for m in buffer]
            yield _encode_events(events)
    yield _encode_events([("throttlingException", {"message": "Slow down."}, "exception")])


def make_entry_seeds():
    events = []
    llm = MockLLM([make_call("shoot", n=1), "done"])
    Agent(llm, tools=[make_screenshot_tool()], notifiers=[events.append]).run_sync(
        make_image(size=(9, 9))
    )
    return [encode_entry(event.entry) for event in events if event.seq]


def make_metadata_seeds():
    for format in ("JPEG", "PNG", "WEBP", "GIF"):
        yield samples.encode_image(
            samples.make_quadrants(40, 30), format, exif=samples.make_exif(), comment="x"
        )


def _iterate_exchanges():
    for path in sorted(get_shared_path("wire").glob("*/*/*.json")):
        yield from json.loads(path.read_bytes())["exchanges"]


def _encode_events(events):
    """Shorten long strings, and drop the repetitive middle of a long stream."""
    text = json.dumps([*events[:-_MAX_EVENT_COUNT][:_MAX_EVENT_COUNT], *events[-_MAX_EVENT_COUNT:]])
    return re.sub(rf"([\w+/]{{{_MAX_JSON_STRING_CHARS}}})[\w+/=]+", r"\1", text).encode()
