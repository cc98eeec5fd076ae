"""Office files and web forms, from the attachment to its renditions."""

import io

import docx
import openpyxl
from openpyxl.drawing.image import Image

from tests.media.office_samples import save_document
from tests.media.samples import SECRET, convert_file, make_tagged_photo


def test_worksheet_image_is_included_without_metadata():
    (book := openpyxl.Workbook()).active.append(["East", 100])
    book.active.add_image(Image(io.BytesIO(make_tagged_photo())), "E2")
    result = convert_file(save_document(book))
    assert "| East | 100 |" in result.text
    assert result.kinds == ["text", "image"] and SECRET.encode() not in result.blobs[1]


def test_docx_retains_headers_footers_comments_superscripts_and_images():
    letter = docx.Document()
    letter.sections[0].header.paragraphs[0].text = "Invoice 4711"
    letter.sections[0].footer.paragraphs[0].text = "IBAN DE89"
    line = letter.add_paragraph("Give 10")
    line.add_run("6").font.superscript = True
    letter.add_comment(line.add_run(" units"), text="Too many")
    letter.add_picture(io.BytesIO(make_tagged_photo()))
    result = convert_file(save_document(letter))
    expected = ("10^6 units", "header: Invoice 4711", "footer: IBAN DE89", ": Too many")
    assert [phrase for phrase in expected if phrase not in result.text] == []
    assert result.kinds == ["text", "image"] and SECRET.encode() not in result.blobs[1]


def test_html_form_retains_values_except_hidden_and_password_inputs():
    text = convert_file(
        b"<!doctype html><p>10<sup>6</sup> <input value=250><input type=hidden value=csrf>"
        b"<input type=password value=hunter2><p><select><option>A<option selected>Pro</select>"
    ).text
    assert all(phrase in text for phrase in ("10<sup>6</sup>", "[250]", "[selected: Pro]"))
    assert "csrf" not in text and "hunter2" not in text
