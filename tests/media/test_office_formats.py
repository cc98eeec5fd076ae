"""Conversion of OpenDocument, RTF, binary Word and PowerPoint, and EPUB files.

cases/libreoffice_exports.zip has synthetic documents that LibreOffice 7.4 saved in each format.
"""

import zipfile
from pathlib import Path

import pytest

from foveate.core.errors import InvalidMediaError
from tests.media.office_samples import make_odf, make_zip, read_document
from tests.media.samples import make_epub, make_tagged_photo

EXPORTS = Path(__file__).parent / "cases/libreoffice_exports.zip"
RTF_FONTS = r"{\fonttbl{\f0 Arial;}{\f1\fcharset2 Symbol;}{\f2\fcharset128 Mincho;}}"


def get_export(name):
    with zipfile.ZipFile(EXPORTS) as archive:
        return archive.read(name)


def read_export(name):
    return read_document(get_export(name), name.partition(".")[2])


@pytest.mark.parametrize("extension", ["odt", "doc", "rtf"])
def test_text_document_retains_values(extension):
    content = read_export(f"letter.{extension}")
    expected = [
        "[Page header: Invoice 4711]\n\n# Heading one\n\nGive 10^6 units\n\n[Comment by Reviewer",
        'on "units": Too many]',
        "H_{2}O costs ~~70~~ 60 £ Привет 漢字 [hidden: secret] 50 µg **bold**",
        "1. one\n\n2. two\n\n- bul",
        "| c0 | c1<br>c2 | c1<br>c2 (merged) |",
        "| c3<br>c6 (merged) | c7 | c8<br>[nested table 1] |",
        "| n0 | n1 |\n| --- | --- |\n| n2 | n3 |\n\n[image 1]",
        "Dose: 50 µg\n\nStore at −20 C\n\nWidth 5±1 mm",
        "Plan: Premium",
        "Pay within [deleted by Reviewer: 30][inserted by Reviewer: 90] days.",
        "[link](https://example.com/a)",
        "[Page footer: IBAN DE89]",
    ]
    if extension != "rtf":  # LibreOffice did not write these to the RTF file.
        expected += ["Smoker: ☐ Yes ☑ No", "[Text box: Boxed 55]"]
    assert [phrase for phrase in expected if phrase not in content.text] == []
    assert [file[:2] for file in content.files] == [b"\xff\xd8"]


@pytest.mark.parametrize("extension", ["odt", "doc", "rtf"])
def test_text_document_retains_list_numbers_and_notes(extension):
    lines = [line.strip() for line in read_export(f"clauses.{extension}").text.split("\n\n")]
    assert [line.removesuffix(" x") for line in lines[:8]] == [
        *("Article IV", "IV.1", "(a)", "(b)", "x", "Article V", "V.1", "Article IX")
    ]
    assert lines[9].startswith("$250[^1] 😀 and[^endnote-") and lines[10] == "[^1]: Net"


@pytest.mark.parametrize("extension", ["odp", "ppt"])
def test_presentation_retains_slides_notes_and_tables(extension):
    content = read_export(f"slides.{extension}")
    assert content.text[: content.page_starts[0]] == (
        "## Slide 1\n\n### Title\n\n- 10^6\n  - sub\n\n[Speaker notes: Note 9]\n\n"
    ).replace("6\n", "6\n\n" if extension == "odp" else "6\n")
    assert "## Slide 2 (hidden)" in content.text
    assert content.text.endswith("| t0 | t1 |\n| --- | --- |\n| t2 | t3 |")
    assert content.unconverted == ({"embedded object": 1} if extension == "ppt" else {})


def test_odf_charts_have_titles_dates_and_labelled_coordinates():
    text = read_export("slides.odp").text
    assert "Chart (line): Cash\nY axis: EUR" in text and "| 2024-01-31 | -1.5 |" in text
    assert "| Load Y | Load X |\n| --- | --- |\n| 17 | 1.5 |" in read_export("scatter.odp").text


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (r"50 {\f1 m}g \f1\u-3987\'6d", "50 µg µ"),
        (r"{\f2\'8a\'bf}\uc2\u8364\'80\'80 5", "漢€ 5"),
        (r"10{\up6 6} \_5\tab a\{b\}", "10^6 -5\ta{b}"),
        (r"a{\*\unknown b}{\info{\author c}}{\upr{?}{\*\ud{\u916?}}}", "aΔ"),
        (
            r"{\field{\*\fldinst FORMCHECKBOX"
            r"{\*\formfield{\fftype1\ffres25\ffdefres1}}}{\fldrslt}}",
            "☑",
        ),
        (r"{\shp{\*\shpinst{\shptxt Total}}{\shprslt Total}}", "[Text box: Total]"),
        (r"{\mmath{\*\moMath{\mf{\mnum{\mr 1}}{\mden{\mr 2}}}}}", r"$\frac{1}{2}$"),
        (r"{\pict\wmetafile8\bin2 }}}5", "[vector image not converted]5"),
        (r"{\object{\*\objclass Package}{\result x}}", "[embedded object not converted: Package]"),
    ],
)
def test_rtf_content(source, expected):
    assert read_document(rf"{{\rtf1\ansi{RTF_FONTS}{source}}}".encode(), "rtf").text == expected


def test_odf_controls_equations_and_hidden_sections():
    body = (
        '<office:forms><form:form><form:checkbox form:id="a" form:current-state="checked" '
        'form:label="Express"/><form:password form:id="b" form:value="private"/></form:form>'
        '</office:forms><text:p><draw:control draw:control="a"/><draw:control draw:control="b"/> '
        '<draw:frame><draw:object xlink:href="./Formula"/></draw:frame></text:p>'
        '<text:section text:display="none"><text:p>Old<text:s/>price</text:p></text:section>'
        "<text:p><draw:frame><draw:plugin/></draw:frame></text:p>"
    )
    formula = "<math><msup><mi>x</mi><mn>2</mn></msup><annotation>y</annotation></math>"
    content = read_document(make_odf("text", body, parts={"Formula/content.xml": formula}), "odt")
    assert content.text.startswith("☑ Express $x^{2}$\n\n[hidden: Old price]")
    assert content.unconverted == {"audio or video clip": 1}


def test_epub_retains_superscripts_and_images():
    book = make_epub('<p>10<sup>6</sup></p><img src="p.jpg"/>', photo := make_tagged_photo())
    content = read_document(book, "epub")
    assert "10<sup>6</sup>" in content.text and content.files == [photo]


def test_encrypted_documents_are_reported_as_locked():
    manifest = "<manifest><file-entry><encryption-data/></file-entry></manifest>"
    document = bytearray(get_export("letter.doc"))
    document[document.index(b"\xec\xa5") + 11] |= 1
    for data, extension in [
        (make_zip({"META-INF/manifest.xml": manifest}), "odt"),
        (bytes(document), "doc"),
    ]:
        with pytest.raises(InvalidMediaError) as error:
            read_document(data, extension)
        assert error.value.reason == "locked"
