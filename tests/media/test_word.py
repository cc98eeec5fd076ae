"""Conversion of Word documents."""

import base64
import io
import re
import zipfile
from pathlib import Path

import openpyxl
import pytest

from tests.media.office_samples import (
    OOXML,
    make_cell,
    make_docx,
    make_drawing,
    make_field,
    make_paragraph,
    make_relationships,
    make_run,
    make_table,
    make_xml,
    make_zip,
    read_document,
    save_document,
)
from tests.media.samples import make_noise, make_tagged_photo

CASES = Path(__file__).parent / "cases"
SUPERSCRIPT = '<w:vertAlign w:val="superscript"/>'


def read_inline(content, **related):
    return read_document(make_docx(make_paragraph(content), **related))


def make_math(name, **children):
    parts = "".join(f"<m:{k}><m:r><m:t>{v}</m:t></m:r></m:{k}>" for k, v in children.items())
    return f"<m:oMath><m:{name}>{parts}</m:{name}></m:oMath>"


def make_control(properties, text):
    return f"<w:sdt><w:sdtPr>{properties}</w:sdtPr><w:sdtContent>{text}</w:sdtContent></w:sdt>"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("symbol_characters", "Dose: 50 µg\n\nStore at −20 C\n\nWidth 5±1 mm"),
        ("legacy_form_fields", "Smoker: ☐ Yes ☑ No\n\nPlan: Premium"),
        ("alt_chunk", "Inspection report\n\nFinding: the valve failed at 12 bar."),
        (
            "tracked_changes",
            "Pay within [deleted by Reviewer: 30][inserted by Reviewer: 90] days.\n\n"
            "[deleted by Reviewer: The supplier is liable for delays.]",
        ),
        (
            "comment_anchor",
            "The price is 900.\n\nDelivery is in May.\n\n"
            '[Comment by Buyer (2027-01-07) on "Delivery is in May.": We cannot accept this.]\n\n'
            "The warranty lasts a year.",
        ),
    ],
)
def test_file_case(name, expected):
    content = read_document((CASES / f"docx_{name}.docx").read_bytes())
    assert content.text == expected and not content.unconverted


@pytest.mark.parametrize(
    ("xml", "expected"),
    [
        (
            "<w:r><w:noBreakHyphen/><w:t>5</w:t><w:tab/><w:t>6</w:t><w:cr/><w:t>7</w:t></w:r>",
            "-5\t6\n7",
        ),
        (make_run("m", '<w:rFonts w:ascii="Symbol"/>') + make_run("g"), "µg"),
        ('<w:r><w:sym w:font="Wingdings" w:char="F0FE"/></w:r>', "☑"),
        ('<w:r><w:sym w:font="Wingdings 2" w:char="00A3"/></w:r>', "☐"),
        (make_run("10") + make_run("-", SUPERSCRIPT) + make_run("6", SUPERSCRIPT), "10^-6"),
        (make_run("2") + make_run("3", SUPERSCRIPT) + make_run("4"), "2^{3}4"),
        (make_run("10") + make_run("6", '<w:position w:val="8"/>'), "10^6"),
        (make_run("CO") + make_run("2", '<w:vertAlign w:val="subscript"/>'), "CO_2"),
        (make_run("70 ", "<w:dstrike/>") + make_run("60", '<w:strike w:val="0"/>'), "~~70~~ 60"),
        (make_run("-") + make_run("1,2", "<w:b/>") + make_run("00"), "-1,200"),
        (make_run("is ") + make_run("not", "<w:b/>") + make_run("."), "is **not**."),
        (make_run("B", '<w:highlight w:val="yellow"/>'), "==B=="),
        (make_run("draft", "<w:vanish/>"), "[hidden: draft]"),
        (make_run("5", "<w:rPrChange><w:rPr><w:strike/></w:rPr></w:rPrChange>"), "5"),
        (f'<w:moveFrom w:author="A">{make_run("x")}</w:moveFrom>', "[moved away by A: x]"),
        (f"<w:ins><w:del>{make_run('x')}</w:del></w:ins>", "[inserted, deleted: x]"),
        (f"<w:smartTag><x:wrapper>{make_run('Oslo')}</x:wrapper></w:smartTag>", "Oslo"),
        (
            f"<w:r><w:ruby><w:rt>{make_run('かん')}</w:rt>"
            f"<w:rubyBase>{make_run('漢')}</w:rubyBase></w:ruby></w:r>",
            "漢(かん)",
        ),
        (make_field("REF total", "250"), "250"),
        (make_field('HYPERLINK "https://example.com"', "site"), "[site](https://example.com)"),
        (make_field(r'SYMBOL 177 \f "Symbol"'), "±"),
        (make_field("MACROBUTTON Run Click here"), "Click here"),
        (make_field('XE "term"'), ""),
        (make_field("FORMTEXT", "Ada", '<w:textInput><w:default w:val="?"/></w:textInput>'), "Ada"),
        (make_field("FORMCHECKBOX", None, '<w:checkBox><w:default w:val="1"/></w:checkBox>'), "☑"),
        (
            make_field(
                "FORMCHECKBOX",
                None,
                '<w:checkBox><w:default w:val="1"/><w:checked w:val="0"/></w:checkBox>',
            ),
            "☐",
        ),
        (
            make_field(
                f"IF </w:instrText></w:r>{make_field('REF a', '7')}<w:r><w:instrText>", "no"
            ),
            "no",
        ),
        (f'<w:fldSimple w:instr="DATE">{make_run("1 May")}</w:fldSimple>', "1 May"),
        (make_control("<w:showingPlcHdr/>", make_run("Choose")), "[placeholder: Choose]"),
        (make_control('<w14:checkbox><w14:checked w14:val="1"/></w14:checkbox>', ""), "☑"),
        (make_math("f", num="1", den="2"), r"$\frac{1}{2}$"),
        (make_math("rad", deg="3", e="x"), r"$\sqrt[3]{x}$"),
        (make_math("nary", sub="0", sup="1", e="x"), "$∫_{0}^{1} {x}$"),
        (make_math("sSubSup", e="x", sub="i", sup="2"), "$x_{i}^{2}$"),
        (make_math("d", e="a+b"), "$(a+b)$"),
        (
            '<w:r><w:pict><v:shape><v:textpath string="DRAFT"/></v:shape></w:pict></w:r>',
            "[WordArt: DRAFT]",
        ),
    ],
)
def test_inline_content(xml, expected):
    content = read_inline(xml)
    assert content.text == expected and not content.unconverted


@pytest.mark.parametrize(
    ("xml", "kind"),
    [
        ("<x:value>42</x:value>", "unknown element"),
        ('<w:r><w:sym w:font="MT Extra" w:char="F06C"/></w:r>', "symbol font character"),
        (make_field("=SUM(ABOVE)"), "field without a stored result"),
        (make_drawing("<x:model3d/>"), "graphic"),
        (make_drawing('<c:chart r:id="missing"/>'), "chart"),
        (make_drawing('<x:pic><a:blip r:link="missing"/></x:pic>'), "linked or missing image"),
        (make_drawing("<wps:wsp/>"), "textless shape"),
        ('<w:r><w:object><o:OLEObject ProgID="Equation.3"/></w:object></w:r>', "legacy equation"),
        ('<w:r><w:object><o:OLEObject ProgID="Package"/></w:object></w:r>', "embedded object"),
        ('<w:r><w:object><w:control r:id="a"/></w:object></w:r>', "ActiveX control"),
        ('<w:r><w:contentPart r:id="a"/></w:r>', "ink drawing"),
        ('<w:altChunk r:id="missing"/>', "imported document"),
    ],
)
def test_unconverted_content_is_counted(xml, kind):
    assert read_inline(xml).unconverted == {kind: 1}


def test_run_formatting_is_inherited_from_styles():
    styles = (
        f'<w:style w:styleId="Base"><w:rPr>{SUPERSCRIPT}</w:rPr></w:style>'
        '<w:style w:styleId="Power"><w:basedOn w:val="Base"/></w:style>'
        '<w:style w:styleId="Cycle"><w:basedOn w:val="Cycle"/><w:name w:val="heading 2"/></w:style>'
    )
    runs = make_run("10") + make_run("6", '<w:rStyle w:val="Power"/>')
    body = make_paragraph(runs, '<w:pStyle w:val="Cycle"/>')
    assert read_document(make_docx(body, styles=styles)).text == "## 10^6"


def test_list_numbers_are_those_displayed():
    levels = "".join(
        f'<w:lvl w:ilvl="{index}"><w:start w:val="{start}"/><w:numFmt w:val="{kind}"/>{extra}'
        f'<w:lvlText w:val="{template}"/></w:lvl>'
        for index, (start, kind, template, extra) in enumerate(
            [
                (4, "upperRoman", "Article %1", ""),
                (1, "decimalZero", "%1.%2", "<w:isLgl/>"),
                (1, "lowerLetter", "(%3)", ""),
            ]
        )
    )
    numbering = (
        f'<w:abstractNum w:abstractNumId="0">{levels}</w:abstractNum>'
        '<w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num>'
        '<w:num w:numId="2"><w:abstractNumId w:val="0"/>'
        '<w:lvlOverride w:ilvl="0"><w:startOverride w:val="9"/></w:lvlOverride></w:num>'
    )
    body = "".join(
        make_paragraph("x", f'<w:numPr><w:ilvl w:val="{level}"/><w:numId w:val="{n}"/></w:numPr>')
        for n, level in [(1, 0), (1, 1), (1, 2), (1, 2), (0, 0), (1, 0), (1, 1), (2, 0), (2, 0)]
    )
    text = read_document(make_docx(body, numbering=numbering)).text
    assert [line.strip(" x") for line in text.split("\n\n")] == [
        *("Article IV", "4.01", "(a)", "(b)", ""),
        *("Article V", "5.01", "Article IX", "Article X"),
    ]


def test_merged_nested_and_deleted_table_cells():
    nested = make_table([make_cell("a|b"), make_cell("c")])
    body = make_table(
        [make_cell("Region"), make_cell("Sales", '<w:gridSpan w:val="2"/>')],
        [make_cell("East", '<w:vMerge w:val="restart"/>'), make_cell("1"), make_cell(nested)],
        [make_cell("", "<w:vMerge/>"), make_control("", make_cell("2")), make_cell("")],
        ['<w:trPr><w:gridBefore w:val="2"/><w:del w:author="A"/></w:trPr>', make_cell("3")],
    )
    assert read_document(make_docx(body)).text.splitlines() == [
        "| Region | Sales | Sales (merged) |",
        "| --- | --- | --- |",
        "| East | 1 | [nested table 1] |",
        "| East (merged) | 2 |  |",
        "|  |  | [deleted by A: 3] |",
        *("", "Nested table 1:", "", r"| a\|b | c |", "| --- | --- |"),
    ]


def test_notes_headers_and_footers():
    references = '<w:r><w:footnoteReference w:id="7"/><w:endnoteReference w:id="2"/></w:r>'
    section = (
        '<w:sectPr><w:headerReference w:type="default" r:id="header"/>'
        '<w:footerReference w:type="first" r:id="footer"/></w:sectPr>'
    )
    data = make_docx(
        make_paragraph(make_run("$250") + references) + section,
        footnotes=f'<w:footnote w:id="7">{make_paragraph("Net")}</w:footnote>',
        endnotes=f'<w:endnote w:id="2">{make_paragraph("Source")}</w:endnote>',
        header=make_paragraph("Invoice 4711"),
        footer=make_paragraph("Old"),
    )
    assert read_document(data).text.split("\n\n") == [
        "[Page header: Invoice 4711]",
        "$250[^1][^endnote-i]",
        "[^1]: Net",
        "[^endnote-i]: Source",
        "[Page footer (not displayed): Old]",
    ]


def test_comment_range_spans_paragraphs_and_replies_are_marked():
    starts, ends = (
        "".join(f'<w:commentRange{edge} w:id="{n}"/>' for n in "12") for edge in ("Start", "End")
    )
    comments = "".join(
        f'<w:comment w:id="{n}" w:author="{author}"><w:p w14:paraId="{n}">{make_run(text)}</w:p>'
        "</w:comment>"
        for n, author, text in [(1, "A", "Why?"), (2, "B", "Tax.")]
    )
    threads = make_xml(
        "w15:commentsEx",
        '<w15:commentEx w15:paraId="1" w15:done="1"/>'
        '<w15:commentEx w15:paraId="2" w15:paraIdParent="1"/>',
    )
    body = make_paragraph(make_run("Pay ") + starts + make_run("90"))
    body += make_paragraph(make_run("days") + ends)
    data = make_docx(body, comments=comments, threads=("commentsExtended", "t.xml", threads))
    assert read_document(data).text.split("\n\n")[2:] == [
        '[Resolved comment by A on "90 days": Why?]',
        '[Reply by B on "90 days": Tax.]',
    ]


def test_text_box_with_fallback_is_read_once():
    box = f"<w:txbxContent>{make_paragraph('Total 5')}</w:txbxContent>"
    drawing = make_drawing(f"<wps:wsp>{box}</wps:wsp>")
    xml = (
        f'<mc:AlternateContent><mc:Choice Requires="wps">{drawing}'
        f"</mc:Choice><mc:Fallback><w:r><w:pict><v:shape>{box}</v:shape></w:pict></w:r>"
        "</mc:Fallback></mc:AlternateContent>"
    )
    assert read_inline(make_run("1") + xml + make_run("0")).text == "10\n\n[Text box: Total 5]"


def test_smartart_is_a_nested_list():
    points = '<dgm:pt modelId="0" type="doc"/>' + "".join(
        f'<dgm:pt modelId="{name}"><dgm:t><a:p><a:r><a:t>{name}</a:t></a:r></a:p></dgm:t></dgm:pt>'
        for name in ("Sales", "Legal", "Board")
    )
    connections = "".join(
        f'<dgm:cxn srcId="{parent}" destId="{child}" srcOrd="{order}"/>'
        for parent, child, order in [("Board", "Sales", 1), ("Board", "Legal", 0), (0, "Board", 0)]
    )
    model = f"<dgm:ptLst>{points}</dgm:ptLst><dgm:cxnLst>{connections}</dgm:cxnLst>"
    part = ("diagramData", "data.xml", make_xml("dgm:dataModel", model))
    content = read_inline(make_drawing('<dgm:relIds r:dm="model"/>'), model=part)
    assert "- Board\n  - Legal\n  - Sales" in content.text


def test_images_are_numbered_and_vector_images_are_reported():
    photo = make_tagged_photo()
    xml = "".join(make_drawing(f'<x:pic><a:blip r:embed="{key}"/></x:pic>') for key in "aba")
    content = read_inline(xml, a=("image", "a.jpg", photo), b=("image", "b.emf", b"\x01\0\0\0"))
    assert content.text == "[image 1][vector image not converted][image 1]"
    assert content.files == [photo] and content.unconverted == {"vector image": 1}


def test_embedded_workbook_is_converted():
    (book := openpyxl.Workbook()).active.append(["Loss", -1200])
    xml = '<w:r><w:object><o:OLEObject r:id="book"/></w:object></w:r>'
    content = read_inline(xml, book=("package", "book.xlsx", save_document(book)))
    assert "| Loss | -1200 |" in content.text and not content.unconverted


@pytest.mark.parametrize(
    ("name", "chunk"),
    [
        ("chunk.html", "<p>Crack of 3 µm</p>"),
        ("chunk.txt", "Crack of 3 µm".encode("utf-16")),
        ("chunk.rtf", rb"{\rtf1\ansi Crack of 3 \'b5m}"),
        ("chunk.docx", make_docx(make_paragraph("Crack of 3 µm"))),
        (
            "chunk.mht",
            "Content-Type: multipart/related; boundary=b\n\n--b\n"
            "Content-Type: text/html; charset=utf-8"
            "\nContent-Transfer-Encoding: quoted-printable\n\n<p>Crack of 3 =C2=B5m</p>\n--b--",
        ),
    ],
    ids=lambda value: value[:10] if isinstance(value, str) else "",
)
def test_alt_chunk(name, chunk):
    data = make_docx('<w:altChunk r:id="chunk"/>', chunk=("aFChunk", name, chunk))
    assert read_document(data).text == "Crack of 3 µm"


def test_alt_chunk_images_continue_the_document_numbering():
    photo = make_tagged_photo()
    make_noise(40, 40).save(buffer := io.BytesIO(), "PNG")
    chunk = f'<img src="data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}">'
    data = make_docx(
        make_paragraph(make_drawing('<x:pic><a:blip r:embed="photo"/></x:pic>'))
        + '<w:altChunk r:id="chunk"/>',
        photo=("image", "photo.jpg", photo),
        chunk=("aFChunk", "chunk.html", chunk),
    )
    content = read_document(data)
    assert re.findall(r"\[image (\d)", content.text) == ["1", "2"]
    assert content.files == [photo, buffer.getvalue()]


def test_bound_content_control_shows_the_custom_xml_value():
    binding = '<w:dataBinding w:xpath="/order/total" w:storeItemID="{A}"/><w:text/>'
    data = make_docx(
        make_paragraph(make_control(binding, make_run("0"))),
        item=("customXml", "item.xml", "<order><total>980</total></order>"),
        properties=("unused", "properties.xml", '<item itemID="{A}"/>'),
    )
    with zipfile.ZipFile(buffer := io.BytesIO(data), "a") as archive:
        relationships = make_relationships([("a", "customXmlProps", "properties.xml")])
        archive.writestr("word/_rels/item.xml.rels", relationships)
    assert read_document(buffer.getvalue()).text == "980"


def test_strict_namespaces():
    archive = zipfile.ZipFile(CASES / "docx_symbol_characters.docx")
    parts = {name: archive.read(name) for name in archive.namelist()}
    for family in ("wordprocessingml", "officeDocument"):
        old, new = f"{OOXML}{family}/2006/", f"http://purl.oclc.org/ooxml/{family}/"
        parts = {name: data.replace(old.encode(), new.encode()) for name, data in parts.items()}
    assert read_document(make_zip(parts)).text.startswith("Dose: 50 µg")


def test_external_entity_is_not_resolved(tmp_path):
    (path := tmp_path / "private.txt").write_text("private")
    document = f'<!DOCTYPE d [<!ENTITY e SYSTEM "{path.as_uri()}">]>' + make_xml(
        "w:document", make_paragraph("a&e;b")
    )
    relationships = make_relationships([("a", "officeDocument", "/main.xml")])
    assert (
        read_document(make_zip({"_rels/.rels": relationships, "main.xml": document})).text == "ab"
    )
