"""Email, archives and notebooks expand into members, each converted by its own kind."""

import bz2
import gzip
import io
import json
import lzma
import re
import tarfile
from email.message import EmailMessage
from pathlib import Path

import pybase64
import pytest

from foveate import Agent, MockLLM, SecretDetection, ToolCall, attach, look
from foveate.core.errors import MediaLimitError
from foveate.media import limits
from tests.guardrails.helpers import dump_requests
from tests.media.samples import (
    MULTIMODAL,
    SECRET,
    TEXT_ONLY,
    convert_file,
    get_corpus_path,
    make_noise,
    make_pdf,
    make_tagged_photo,
    make_zip,
)

CASES = Path(__file__).parent / "cases"
COSTS = "item,cost\nrent,900\n"


def make_tar(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, data in files.items():
            (entry := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


def make_email(body, **attachments):
    message = EmailMessage()
    message["From"], message["Subject"] = "ada@example.com", "März"
    message.set_content(body, charset="iso-8859-1", cte="quoted-printable")
    for name, data in attachments.items():
        message.add_attachment(data, "application", "octet-stream", filename=name)
    return message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_email_is_decoded_and_its_photo_has_no_metadata(encoding):
    source = (CASES / "email_base64_body.eml").read_bytes().decode()
    result = convert_file(source.encode(encoding), name="a.eml")
    assert "Subject: Zählerstand März\n\nDer Zählerstand beträgt 4821." in result.text
    [image] = result.images
    assert not image.getexif()


def test_email_is_detected_without_a_name_and_attached_messages_are_expanded():
    outer = make_email("See below.")
    outer.add_attachment(make_email("£3.50 due", invoice=make_pdf(["Total 480"])))
    text = convert_file(outer.as_bytes(), TEXT_ONLY).text
    assert all(phrase in text for phrase in ("See below.", "£3.50 due", "Total 480"))


def test_email_with_alternative_bodies_sends_the_displayed_one():
    message = make_email("70 60")
    message.add_alternative("<p><s>70</s> 60</p>", subtype="html")
    assert convert_file(message.as_bytes()).text.endswith("März\n\n~~70~~ 60")


@pytest.mark.parametrize(
    "data",
    [
        (CASES / "archive_of_csv.zip").read_bytes(),
        make_tar({"costs.csv": COSTS.encode()}),
        *(module.compress(make_tar({"costs.csv": COSTS.encode()})) for module in (gzip, bz2, lzma)),
        gzip.compress(COSTS.encode()),
    ],
    ids=["zip", "tar", "tar.gz", "tar.bz2", "tar.xz", "gz"],
)
def test_archive_member_is_sent_under_its_name(data):
    assert convert_file(data, name="costs.csv.gz").text.endswith(f'"costs.csv"{COSTS}')


def test_unusable_member_is_a_notice():
    files = {"a.bin": bytes(range(256)), "cut.jpg": make_tagged_photo()[:300], "b.csv": COSTS}
    result = convert_file(make_zip(files | {"__MACOSX/._b.csv": b"\0\5"}))
    [change] = result.rendition_set.changes
    assert change.notifies_model and change.message.startswith("Could not include 2 members.")
    assert COSTS in result.text


def test_nesting_is_limited():
    data = b"innermost"
    for _ in range(limits.MAX_MEMBER_DEPTH):
        data = make_zip({"member": data})
    assert "innermost" in convert_file(data).text
    text = convert_file(make_zip({"member": data})).text
    assert "innermost" not in text and f"the limit is {limits.MAX_MEMBER_DEPTH}" in text


@pytest.mark.parametrize("pack", [gzip.compress, lambda data: make_zip({"a": data})])
def test_unpacked_size_is_limited(monkeypatch, pack):
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(MediaLimitError) as raised:
        convert_file(pack(b"a" * 2000))
    assert raised.value.scope == "unpacked_bytes"


def test_notebook_gives_source_outputs_and_images():
    photo = pybase64.b64encode_as_string(make_tagged_photo())
    outputs = [{"text": ["42\n"]}, {"data": {"image/jpeg": photo, "text/plain": "<Figure>"}}]
    cells = [{"cell_type": "code", "source": ["if a < b:\n", "  plot()"], "outputs": outputs}]
    result = convert_file(json.dumps({"cells": cells, "nbformat": 4}).encode())
    assert all(phrase in result.text for phrase in ("if a < b:\n  plot()", "42", "[image 1]"))
    assert result.kinds == ["text", "image"] and SECRET.encode() not in result.blobs[1]


def test_notebook_markers_number_its_embedded_files():
    svg = '<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"><text>Plot</text></svg>'
    pdf = pybase64.b64encode_as_string(make_pdf(["Report"]))
    plot = {"data": {"image/svg+xml": svg}}
    outputs = [plot, plot, {"text": [f"data:application/pdf;base64,{pdf}"]}]
    cells = [{"cell_type": "code", "source": "show()", "outputs": outputs}]
    text = convert_file(json.dumps({"cells": cells, "nbformat": 4}).encode()).text
    assert re.findall(r"\[embedded file (\d)\]", text) == ["1", "1", "2"]


def test_images_of_several_html_bodies_have_distinct_numbers():
    message = EmailMessage()
    message["From"], message["MIME-Version"] = "ada@example.com", "1.0"
    for size in (40, 50):
        make_noise(size, size).save(buffer := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{pybase64.b64encode_as_string(buffer.getvalue())}"
        message.add_attachment(f'<p>Photo <img src="{url}">', subtype="html", disposition="inline")
    result = convert_file(message.as_bytes())
    assert re.findall(r"\[image (\d)\]", result.text) == ["1", "2"]
    assert result.kinds == ["text", "image", "image"]


async def test_look_reaches_a_member_that_did_not_fit():
    files = {f"log{index}.txt": f"entry {index}\n" * 60_000 for index in range(2)}
    archive = attach(make_zip(files | {"costs.csv": COSTS}))
    result = convert_file(archive.data, TEXT_ONLY, max_tokens=6000)
    last_page = int(result.text.partition('"costs.csv": page ')[2].partition('"')[0])
    arguments = {"id": result.ref.id, "pages": [last_page]}
    model = MockLLM([ToolCall("look", arguments), "Done."])
    async with Agent(model, tools=[look]) as agent:
        run = await agent.run(["What is the rent?", archive])
    [message] = [message for message in run.messages if message.role == "tool"]
    assert message.success and message.media[0].selection.pages == (last_page,)
    assert "rent,900" in dump_requests(model)


async def test_guardrails_scan_members():
    key = "AKIA" + "IOSFODNN7EXAMPLE"
    archive = attach(make_zip({"inner.zip": make_zip({"settings.txt": f"region=eu key={key}"})}))
    model = MockLLM(["Done."])
    async with Agent(model, guardrails=[SecretDetection(action="redact")]) as agent:
        await agent.run(["Read it.", archive])
    assert "region=eu" in dump_requests(model) and key not in dump_requests(model)


@pytest.mark.parametrize(
    ("name", "expected", "media_kinds"),
    [
        ("mime-attach-mp3.eml", "This is an email with an MP3 attachment.", {"audio"}),
        ("mime-html-only.eml", "Gmail was launched by Google in 2004", set()),
        ("mime-no-body.eml", "Subject: Image Only Email", set()),
        ("simple.zip", "Maple Leafs,TOR,13", set()),
        ("example-10k-1p.html", "| Nevada | 20-8143439 |", set()),
        ("msg_with_attachment.msg", "This is a test attachment file.", set()),
        ("test_outlook_msg.msg", "From: M. C. Kurtuluş <test.sender@example.com>", set()),
    ],
)
def test_public_file(name, expected, media_kinds):
    result = convert_file(get_corpus_path(f"../file-cases/public/{name}"), MULTIMODAL)
    assert expected in result.text and set(result.kinds) == {"text", *media_kinds}


def make_multipart(subtype, *parts):
    body = "".join(f"--b\n{part}\n" for part in parts)
    return f"Content-Type: multipart/{subtype}; boundary=b\n\n{body}--b--\n"


@pytest.mark.parametrize(
    ("source", "encoding", "expected"),
    [
        ("To: a@example.com; b@example.com\n\nHi", "ascii", "a@example.com; b@example.com"),
        ('To: "a" <a@>, <\nCc: a@[\nMessage-ID: <>\n\nTotal 42', "ascii", "Total 42"),
        ('To: "=?utf-8?q?M=C3=BCller?=" <m@example.com>\n\nHi', "ascii", '"Müller" <m@'),
        ("Content-Type: text/plain; charset=shift_jis\n\n①髙橋", "cp932", "①髙橋"),
        ("Content-Type: text/plain; charset=ks_c_5601-1987\n\n똠방", "cp949", "똠방"),
        ("Content-Type: text/plain; format=flowed; delsp=yes\n\n12 \n00  \nkg", "ascii", "1200 kg"),
        (
            make_multipart("alternative", "\nTotal 42", "Content-Type: text/html\n\n<p></p>"),
            "ascii",
            "Total 42",
        ),
        (
            make_multipart(
                "related",
                "Content-Type: text/html\n\n<img src='cid:x@y'>",
                "Content-Type: text/csv\nContent-ID: <x@y>\n\na,b",
            ),
            "ascii",
            "![](member 1)",
        ),
        (
            make_multipart(
                "mixed", "Content-Type: text/csv\nContent-Transfer-Encoding: base64\n\nYSxiC"
            ),
            "ascii",
            "not included. Its base64 is corrupt or truncated.",
        ),
    ],
)
def test_irregular_email_loses_nothing(source, encoding, expected):
    data = f"From: ada@example.com\n{source}".encode(encoding)
    assert expected in convert_file(data, name="a.eml").text


def test_every_message_of_a_mailbox_is_a_member():
    messages = [make_email(body, note=b"Attached.").as_bytes() for body in ("First.", "Second.")]
    data = b"".join(b"From ada@example.com Mon Jan  5 09:00:00 2026\n%s\n" % m for m in messages)
    text = convert_file(data).text
    assert "First." in text and "Second." in text and text.count("Attached.") == 2
