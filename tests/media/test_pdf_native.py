"""A native PDF contains no metadata, and no text that its text rendering lacks."""

import base64
import io
import zlib

import pypdf
import pytest

from foveate import PII, Agent, attach
from foveate.core.errors import InvalidMediaError
from foveate.testing import MockLLM
from tests.media.pdf_samples import (
    draw_pdf,
    draw_scan,
    dump_objects,
    edit_pdf,
    embed_files,
    make_form_xobject,
)
from tests.media.samples import (
    MULTIMODAL,
    SECRET,
    TEXT_ONLY,
    convert_file,
    encode_image,
    make_pdf,
    make_quadrants,
    make_tagged_photo,
    make_zip,
)

PHOTO = make_tagged_photo()
XMP = ({"Type": "/Metadata", "Subtype": "/XML"}, f"<x:xmpmeta>{SECRET}</x:xmpmeta>".encode())
SCRIPT = {"S": "/JavaScript", "JS": SECRET}
FIELD = {"Subtype": "/Widget", "FT": "/Tx", "T": "name", "V": "Ada"}
FORM = {"AcroForm": {"Fields": []}}
IMAGE = {"Subtype": "/Image", "Width": 1, "Height": 1, "BitsPerComponent": 8}
IMAGE |= {"ColorSpace": "/DeviceGray"}
EDITS_TO_REMOVE = {
    "document XMP": {"catalog": {"Metadata": XMP}},
    "page XMP": {"page": {"Metadata": XMP}},
    "image XMP": {
        "resources": {"XObject": {"X": (IMAGE | {"Metadata": XMP}, b"\0")}},
        "content": b"/X Do",
    },
    "piece info": {"page": {"PieceInfo": {"App": {"Private": SECRET}}}},
    "custom entry": {"catalog": {"Custom": SECRET}, "page": {"Custom": SECRET}},
    "thumbnail": {"page": {"Thumb": (IMAGE | {"Filter": "/DCTDecode"}, PHOTO)}},
    "outline": {"catalog": {"Outlines": {"First": {"Title": SECRET}}}},
    "open action": {"catalog": {"OpenAction": SCRIPT}, "page": {"AA": {"O": SCRIPT}}},
    "link script": {"annotations": [{"Subtype": "/Link", "A": SCRIPT}]},
    "link description": {
        "annotations": [
            {"Subtype": "/Link", "Contents": SECRET, "A": {"S": "/URI", "URI": "a", "Next": SCRIPT}}
        ]
    },
    "structure alt text": {"catalog": {"StructTreeRoot": {"K": {"Alt": SECRET}}}},
    "inline alt text": {"content": b"/Figure<</Alt(%s)>>BDC EMC" % SECRET.encode()},
    "escaped alt text": {"content": b"/Figure<</#41lt(%s)>>BDC EMC" % SECRET.encode()},
    "named alt text": {"resources": {"Properties": {"P": {"Alt": SECRET}}}},
    "actual text": {"content": b"/Span<</ActualText(%s)>>BDC EMC" % SECRET.encode()},
    "content comment": {"content": b"%% %s\n" % SECRET.encode()},
    "layer name": {"catalog": {"OCProperties": {"OCGs": [{"Type": "/OCG", "Name": SECRET}]}}},
    "undrawn form": {"resources": {"XObject": {"X": make_form_xobject(SECRET)}}},
    "comment author": {"annotations": [{"Subtype": "/Text", "T": SECRET, "RC": SECRET}]},
    "hidden stamp": {
        "annotations": [{"Subtype": "/Stamp", "F": 2, "AP": {"N": make_form_xobject(SECRET)}}]
    },
    "rollover": {"annotations": [{"Subtype": "/Stamp", "AP": {"R": make_form_xobject(SECRET)}}]},
    "field name": {
        "catalog": FORM,
        "annotations": [FIELD | {"T": SECRET, "TU": SECRET, "DV": SECRET}],
    },
    "hidden field": {"catalog": FORM, "annotations": [FIELD | {"F": 2, "V": SECRET}]},
    "password field": {"catalog": FORM, "annotations": [FIELD | {"Ff": 1 << 13, "V": SECRET}]},
    "field without widget": {"catalog": {"AcroForm": {"Fields": [{"T": "a", "V": SECRET}]}}},
}
EDITS_TO_RETAIN = {
    "link": {"annotations": [{"Subtype": "/Link", "A": {"S": "/URI", "URI": SECRET}}]},
    "comment": {"annotations": [{"Subtype": "/Text", "Contents": SECRET}]},
    "stamp": {"annotations": [{"Subtype": "/Stamp", "AP": {"N": make_form_xobject(SECRET)}}]},
    "field": {"catalog": FORM, "annotations": [FIELD | {"V": SECRET}]},
    "text outside the page": {"content": b"BT/F 12 Tf 72 -90 Td(%s)Tj ET" % SECRET.encode()},
}


def get_native_copy(data, **settings):
    (copy,) = convert_file(data, MULTIMODAL, **settings).get_blobs("pdf")
    return copy


def has_secret(data):
    return SECRET.encode() in dump_objects(data)


@pytest.mark.parametrize("name", EDITS_TO_REMOVE)
def test_content_missing_from_the_text_rendering_is_removed(name):
    data = edit_pdf(make_pdf(["Trip"]), **EDITS_TO_REMOVE[name])
    copy = get_native_copy(data)
    assert has_secret(data) and not has_secret(copy)
    assert "Trip" in convert_file(copy, TEXT_ONLY).text


@pytest.mark.parametrize("name", EDITS_TO_RETAIN)
def test_retained_content_is_in_the_text_rendering(name):
    data = edit_pdf(make_pdf(["Trip"]), **EDITS_TO_RETAIN[name])
    assert has_secret(get_native_copy(data)) and SECRET in convert_file(data, TEXT_ONLY).text
    assert get_native_copy(data) == get_native_copy(data)


def test_info_earlier_revisions_and_unreferenced_objects_are_removed():
    writer = pypdf.PdfWriter(io.BytesIO(make_pdf([SECRET])), incremental=True)
    writer.add_metadata({"/Author": SECRET})
    (replacement := pypdf.generic.DecodedStreamObject()).set_data(b"BT/F 9 Tf 9 9 Td(Final)Tj ET")
    writer.pages[0][pypdf.generic.NameObject("/Contents")] = writer._add_object(replacement)
    writer.write(buffer := io.BytesIO())
    result = convert_file(buffer.getvalue(), MULTIMODAL)
    assert result.codes == {"metadata_removed"} and not has_secret(result.blobs[0])
    assert convert_file(result.blobs[0], TEXT_ONLY).text == "Final"


def make_jpeg_2000():
    image = encode_image(make_quadrants(), "JPEG2000", comment=SECRET)
    start = image.index(b"jp2c") - 4
    box = (8 + len(SECRET)).to_bytes(4) + b"xml " + SECRET.encode()
    return image[:start] + box + image[start:]


def make_inline_photo(filters, data):
    header = b"600 0 0 400 0 0 cm BI/W 120/H 80/CS/RGB/BPC 8/F%s ID " % filters
    return edit_pdf(make_pdf(["Trip"]), content=header + data + b"\nEI")


PDFS_WITH_PHOTOS = {
    "JPEG": lambda: make_pdf(["Trip"], PHOTO),
    "Flate": lambda: make_pdf(["Trip"], zlib.compress(PHOTO), b"[/FlateDecode/DCTDecode]"),
    "ASCII85 and Flate": lambda: make_pdf(
        ["Trip"], base64.a85encode(zlib.compress(PHOTO)) + b"~>", b"[/A85/Fl/DCT]"
    ),
    "JPEG 2000": lambda: make_pdf(["Trip"], make_jpeg_2000(), b"/JPXDecode"),
    "inline": lambda: make_inline_photo(b"/DCT", PHOTO.removesuffix(SECRET.encode())),
    "inline ASCII85": lambda: make_inline_photo(b"[/A85/DCT]", base64.a85encode(PHOTO) + b"~>"),
}


@pytest.mark.parametrize("name", PDFS_WITH_PHOTOS)
def test_image_metadata_is_removed_under_any_filter(name):
    data = PDFS_WITH_PHOTOS[name]()
    copy = get_native_copy(data, fit=False)
    assert not has_secret(copy) and b"ASCII85" not in copy and b"/A85" not in dump_objects(copy)
    assert convert_file(copy).images[0].tobytes() == convert_file(data).images[0].tobytes()


def test_embedded_files_are_not_in_the_native_copy():
    archive = make_zip({"word/media/photo.jpg": PHOTO})
    attached = {"Subtype": "/FileAttachment", "FS": {"F": "p.jpg", "EF": {"F": ({}, PHOTO)}}}
    data = embed_files(edit_pdf(make_pdf(["Trip"]), annotations=[attached]), {"a.docx": archive})
    result = convert_file(data, MULTIMODAL)
    objects = dump_objects(result.blobs[0])
    assert archive not in objects and not any(
        SECRET.encode() in b for b in [objects, *result.blobs]
    )


@pytest.mark.parametrize(
    "edits",
    [
        {"content": b"/Span<</ActualText(ok)>>BDC BT/F 9 Tf 3 Tr 9 9 Td(Concealed)Tj ET EMC"},
        {"annotations": [{"Subtype": "/Widget", "Parent": {"FT": "/Tx", "V": "Concealed"}}]},
    ],
    ids=["replacement text", "inherited value"],
)
def test_pdf_with_concealed_text_is_not_sent_natively(edits):
    data = edit_pdf(make_pdf(["Trip"]), **edits)
    assert convert_file(data, MULTIMODAL).kinds == ["image", "text"]
    with pytest.raises(InvalidMediaError, match="fit=True"):
        convert_file(data, MULTIMODAL, fit=False)


EMAIL = "jane@example.com"


def draw_scan_with_email(canvas):
    draw_scan(canvas, ["Lease"])
    canvas.drawString(300, 12, f"Scanned by {EMAIL}")


@pytest.mark.parametrize(
    "make_data",
    [
        lambda: draw_pdf(draw_scan_with_email),
        lambda: embed_files(make_pdf(["Cover"]), {"a.pdf": make_pdf([EMAIL])}),
        lambda: edit_pdf(
            make_pdf(["Cover"]),
            annotations=[{"Subtype": "/Link", "A": {"S": "/URI", "URI": f"mailto:{EMAIL}"}}],
        ),
    ],
    ids=["stamp on a scan", "embedded file", "link target"],
)
async def test_guardrail_masks_text_outside_the_page_content(make_data):
    agent = Agent(model := MockLLM(["ok"], pdf=True), guardrails=[PII()])
    result = await agent.run(attach(make_data()))
    (turn,) = model.requests[0].turns
    assert not turn.media and EMAIL not in turn.text
    assert "redacted" in {notice.code for notice in result.notices}
