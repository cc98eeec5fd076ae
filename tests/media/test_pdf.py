"""The choice of representation for a PDF: native, page images or text."""

import io

import pypdf
import pypdf.annotations
import pytest
from msgspec.structs import replace

from foveate.core.errors import InvalidMediaError, UnsupportedModalityError
from foveate.media import decrypt_pdf
from tests.media import samples
from tests.media.pdf_samples import (
    SCANNED_LINES,
    draw_pdf,
    draw_scan,
    edit_pdf,
    embed_files,
    place_text,
)
from tests.media.samples import (
    MULTIMODAL,
    TEXT_ONLY,
    VISION,
    convert_file,
    is_near,
    make_pdf,
)


def test_pdf_falls_back_from_native_to_page_images_to_text():
    data = make_pdf(["First", "Second"])
    native = convert_file(data, MULTIMODAL)
    assert native.kinds == ["pdf"] and not native.codes
    for result in (convert_file(data), convert_file(data, MULTIMODAL, pdf_as="pages")):
        assert result.kinds == ["image", "text"] * 2 and result.renditions[2].box == (
            0,
            0,
            600,
            800,
        )
    for result in (convert_file(data, TEXT_ONLY), convert_file(data, MULTIMODAL, pdf_as="text")):
        assert result.blobs == [b"First", b"Second"]


def test_pdf_over_page_limit_is_sent_as_text_or_reports_omitted_pages():
    data = make_pdf([f"Line {number:03}" for number in range(1, 102)])
    full_result = convert_file(data, MULTIMODAL)
    assert (
        "Line 101" in full_result.text
        and full_result.codes == {"as_text"}
        and not full_result.rendition_set.omitted
    )
    assert convert_file(data, MULTIMODAL, max_tokens=150).rendition_set.omitted == "pages 51 to 101"
    assert convert_file(data, MULTIMODAL, pages=(101,)).text == "Line 101"


def test_pages_without_text_are_rendered_or_reported():
    data = make_pdf(["One", "", "Three"])
    assert convert_file(data, replace(VISION, max_images=1)).kinds == ["text", "image", "text"]
    assert "page 2" in convert_file(data, TEXT_ONLY).rendition_set.changes[-1].message
    with pytest.raises(UnsupportedModalityError):
        convert_file(make_pdf([""]), TEXT_ONLY)


def test_page_region_is_rendered_at_full_resolution():
    result = convert_file(
        make_pdf(["", ""], samples.make_tagged_photo()), pages=(2,), region=(0.6, 0.8, 0.7, 0.9)
    )
    assert (
        result.renditions[0].box == pytest.approx((360, 640, 420, 720))
        and result.renditions[0].width > 900
    )
    assert is_near(result.images[0].getpixel((50, 50)), (255, 255, 0))


def draw_stamped_scan(canvas):
    draw_scan(canvas, SCANNED_LINES[:3])
    canvas.drawString(400, 12, "Scanned with ExampleScan")


def test_scans_over_the_page_limit_are_sent_as_images_not_as_their_footer():
    profile = replace(MULTIMODAL, max_pages=2, max_images=2)
    result = convert_file(draw_pdf(*[draw_stamped_scan] * 3), profile)
    assert result.kinds == ["image", "text"] * 2 and result.rendition_set.omitted == "page 3"
    assert "is not its content" in result.text


def test_scan_is_named_as_omitted_to_a_text_only_model():
    result = convert_file(draw_pdf(place_text((50, 700, "Cover")), draw_stamped_scan), TEXT_ONLY)
    assert result.renditions[1].label == "page 2 of 2" and b"was omitted" in result.blobs[1]
    assert "pages_without_text" in result.codes


def test_pdf_of_only_scans_is_unsupported_but_guardrails_get_its_stamps():
    data = draw_pdf(draw_stamped_scan)
    with pytest.raises(UnsupportedModalityError, match="OCR"):
        convert_file(data, TEXT_ONLY)
    assert "ExampleScan" in convert_file(data, TEXT_ONLY, pdf_as="text").text


def test_figures_are_reported_only_when_the_page_image_is_not_sent():
    data = make_pdf(["Trip", "Return"], samples.make_tagged_photo())
    result = convert_file(data, TEXT_ONLY)
    assert result.text.count("1 image") == 2
    assert "2 images, on pages 1 to 2" in result.rendition_set.changes[-1].message
    assert convert_file(data).text == "TripReturn"


def make_xfa_form(body, is_split=False):
    packets = [b'<xdp:xdp xmlns:xdp="http://ns.adobe.com/xdp/">', body.encode(), b"</xdp:xdp>"]
    split = [item for packet in packets for item in ("packet", ({}, packet))]
    form = {"Fields": [], "XFA": split if is_split else ({}, b"".join(packets))}
    return edit_pdf(make_pdf(["Please wait"]), catalog={"AcroForm": form, "NeedsRendering": True})


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("profile", [TEXT_ONLY, VISION, MULTIMODAL], ids=lambda p: p.model)
def test_xfa_labels_and_data_are_sent_as_text(profile, is_split):
    body = (
        "<template><subform><draw><value><text>Tax return</text></value></draw>"
        '<field name="amount"><caption><value><text>Amount due</text></value></caption></field>'
        "</subform></template><datasets><data><form><amount>7310</amount>"
        "<row><qty>1</qty></row><row><qty>2</qty></row></form></data></datasets>"
    )
    text = convert_file(make_xfa_form(body, is_split), profile).text
    assert "Tax return\nform.amount (Amount due): 7310\nform.row[1].qty: 1\nform.row[2]" in text


def test_unreadable_xfa_form_raises():
    with pytest.raises(InvalidMediaError, match="XFA"):
        convert_file(make_xfa_form("<unclosed>"), MULTIMODAL)


@pytest.mark.parametrize("has_form", [False, True])
@pytest.mark.parametrize("profile", [VISION, TEXT_ONLY])
def test_pdf_comments_follow_page_text(profile, has_form):
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(make_pdf(["Pay in 30 days"])))
    writer.add_annotation(0, pypdf.annotations.Text(rect=(9, 9, 30, 30), text="Für uns 90"))
    if has_form:
        form = pypdf.generic.DictionaryObject()
        writer.root_object[pypdf.generic.NameObject("/AcroForm")] = form
    writer.write(file := io.BytesIO())
    assert "Pay in 30 days\nComment: Für uns 90" in convert_file(file.getvalue(), profile).text


@pytest.mark.parametrize("profile", [TEXT_ONLY, VISION, MULTIMODAL], ids=lambda p: p.model)
def test_embedded_files_are_converted_or_reported(profile):
    files = {"a.pdf": make_pdf(["Total 480"]), "b.csv": b"x,y\n1,2", "c.bin": bytes(range(256))}
    data = embed_files(make_pdf(["Cover"]), files)
    result = convert_file(data, profile)
    assert all(text in result.text for text in ('"a.pdf": page 3', "Total 480", "x,y\n1,2"))
    assert '"c.bin": not included' in result.text and "member_unusable" in result.codes
    assert convert_file(data, profile, pages=(4,)).text == '"b.csv"x,y\n1,2'


def test_nesting_of_embedded_files_is_limited():
    data = make_pdf(["Level 5"])
    for level in (4, 3, 2, 1, 0):
        data = embed_files(make_pdf([f"Level {level}"]), {"inner.pdf": data})
    text = convert_file(data, TEXT_ONLY).text
    assert "Level 4" in text and "Level 5" not in text and "the limit is 4" in text


def test_oversized_embedded_file_is_truncated_and_reported():
    data = embed_files(make_pdf(["Cover"]), {"log.txt": b"123456789\n" * 10_000})
    result = convert_file(data, TEXT_ONLY, max_tokens=11_000)
    assert result.rendition_set.omitted.startswith("pages 5 to 7")


def test_decrypted_copy_is_deterministic():
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(make_pdf(["Salary"])))
    writer.encrypt(user_password="open", algorithm="AES-256")
    writer.write(buffer := io.BytesIO())
    first, second = (decrypt_pdf(buffer.getvalue(), "open") for _ in range(2))
    assert first == second and convert_file(first, TEXT_ONLY).text == "Salary"
