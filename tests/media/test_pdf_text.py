"""The text rendering of a PDF page: layout, forms, annotations and scan detection."""

import io

import pypdf
import pytest
from PIL import Image
from reportlab.lib.utils import ImageReader
from reportlab.platypus import Table

from foveate.media.converters.pdf import extract_page_texts, read_outline
from tests.media.pdf_samples import (
    SCANNED_LINES,
    draw_pdf,
    draw_scan,
    edit_pdf,
    make_form_xobject,
    place_text,
)
from tests.media.samples import make_noise, make_pdf

LEDGER = [
    ("Date", "Details", "Debit", "Credit"),
    ("3 May", "Transfer to account A", "250.00", ""),
    ("4 May", "Transfer from account B", "", "250.00"),
    ("", "Fee", "-1.50", ""),
]
LEDGER_TEXT = """\
| Date | Details | Debit | Credit |
| --- | --- | --- | --- |
| 3 May | Transfer to account A | 250.00 |  |
| 4 May | Transfer from account B |  | 250.00 |
|  | Fee | -1.50 |  |"""
LEDGER_CELLS = [
    (x, 700 - 20 * index, text)
    for index, row in enumerate(LEDGER)
    for x, text in zip((50, 130, 330, 450), row, strict=True)
]


def extract_text(painter):
    return extract_page_texts(draw_pdf(painter))[0]


def make_column(x, name, top=700, count=6):
    return [(x, top - 14 * n, f"{name} column has its line {n} here") for n in range(count)]


def join_lines(items):
    return "\n".join(text for *_, text in items)


@pytest.mark.parametrize("cells", [LEDGER_CELLS, sorted(LEDGER_CELLS)], ids=["rows", "columns"])
def test_sparse_table_retains_columns_in_any_drawing_order(cells):
    assert extract_text(place_text(*cells)) == LEDGER_TEXT


def test_right_aligned_numbers_stay_under_left_aligned_headers():
    def paint_page(canvas):
        for x, y, text in LEDGER_CELLS:
            is_number = x > 300 and y < 700
            canvas.drawRightString(x + 90, y, text) if is_number else canvas.drawString(x, y, text)

    assert extract_text(paint_page) == LEDGER_TEXT


def test_borders_separate_cells_with_little_padding():
    def paint_page(canvas):
        padding = [(side, (0, 0), (-1, -1), 2) for side in ("LEFTPADDING", "RIGHTPADDING")]
        table = Table(LEDGER, style=[("GRID", (0, 0), (-1, -1), 0.5, "black"), *padding])
        table.wrapOn(canvas, 500, 500)
        table.drawOn(canvas, 50, 500)

    assert extract_text(paint_page) == LEDGER_TEXT


def extract_table_rows(rows, *style, **options):
    def paint_page(canvas):
        table = Table(rows, style=style, **options)
        table.wrapOn(canvas, 500, 500)
        table.drawOn(canvas, 50, 400)

    header, _, *body = extract_text(paint_page).splitlines()
    return [line[2:-2].split(" | ") for line in (header, *body)]


def test_wrapped_cells_of_a_grid_are_joined():
    rows = [["No", "Item", "Due"], ["1", "Desk with\ntwo drawers", "5"], ["2", "Lamp", "7"]]
    grid = ("GRID", (0, 0), (-1, -1), 0.5, "black")
    assert extract_table_rows(rows, grid)[1:] == [["1", "Desk with two drawers", "5"], rows[2]]


def test_centred_header_names_each_column_that_it_spans():
    rows = [
        ["", "2023", "", "2024", ""],
        ["Area", "H1", "H2", "H1", "H2"],
        ["N", "1", "", "3", "4"],
    ]
    spans = [("SPAN", (x, 0), (x + 1, 0)) for x in (1, 3)]
    table = extract_table_rows(rows, *spans, ("ALIGN", (1, 0), (-1, -1), "CENTER"), colWidths=70)
    assert table == [["", "2023", "2023", "2024", "2024"], *rows[1:]]


@pytest.mark.parametrize("row_height", [14, 40])
def test_table_of_sentences_is_not_read_as_text_columns(row_height):
    rows = [["Risk", "Remedy"], *[["The server may fail at night", "Keep a spare in the rack"]] * 4]
    assert extract_table_rows(rows, rowHeights=row_height) == rows


def test_paragraphs_and_lists_around_a_table_stay_text():
    sentence = "This sentence is long enough to cross every column of the table below it, twice."
    items = [(50, 600, "1."), (75, 600, "First"), (50, 585, "2."), (75, 585, "Second")]
    text = extract_text(place_text((50, 720, sentence), *LEDGER_CELLS, (50, 620, sentence), *items))
    assert text == f"{sentence}\n\n{LEDGER_TEXT}\n\n{sentence}\n1. First\n2. Second"


@pytest.mark.parametrize("angle", [90, 180, 270])
@pytest.mark.parametrize("rotates_page", [False, True])
def test_rotated_table_is_read_upright(angle, rotates_page):
    def paint_page(canvas):
        canvas.translate(300, 400)
        canvas.rotate(angle)
        canvas.translate(-300, -650)
        place_text(*LEDGER_CELLS)(canvas)

    data = edit_pdf(draw_pdf(paint_page), page={"Rotate": angle * rotates_page})
    assert extract_page_texts(data) == [LEDGER_TEXT]


@pytest.mark.parametrize("is_interleaved", [False, True])
@pytest.mark.parametrize("names", [("Left", "Right"), ("Left", "Mid", "Right")], ids=len)
def test_text_columns_are_read_one_after_the_other(names, is_interleaved):
    lines = [item for n, name in enumerate(names) for item in make_column(20 + 195 * n, name)]
    drawn = sorted(lines, key=lambda item: -item[1]) if is_interleaved else lines
    header, footer = [(20, 770, "Journal"), (500, 770, "2026")], (215, 40, "Page 1")
    text = extract_text(place_text(*header, *drawn, footer))
    assert text == f"Journal  2026\n{join_lines(lines)}\nPage 1"


def test_table_above_text_columns_is_not_split():
    lines = make_column(50, "Left", top=590) + make_column(330, "Right", top=590)
    assert (
        extract_text(place_text(*LEDGER_CELLS, *lines)) == f"{LEDGER_TEXT}\n\n{join_lines(lines)}"
    )


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        (["Limit: 10", ("6", 4), " cells. Fee: $250", ("1", 4)], "Limit: 10^6 cells. Fee: $250^1"),
        (["H", ("2", -2), "O at 10", ("-3", 4), " bar"], "H_2O at 10^-3 bar"),
        (["2", ("n+1", 4), " and 3", ("2", 4), "5"], "2^{n+1} and 3^{2}5"),
        ([("1", 4), "Audited on the 3", ("rd", 4)], "^1Audited on the 3rd"),
        (["S", ("MALL", 0), " capitals"], "SMALL capitals"),
    ],
)
def test_superscripts_and_subscripts_are_marked(runs, expected):
    def paint_page(canvas):
        text_object = canvas.beginText(50, 700)
        for run in runs:
            text, rise = run if isinstance(run, tuple) else (run, 0)
            text_object.setFont("Helvetica", 8 if isinstance(run, tuple) else 12)
            text_object.setRise(rise)
            text_object.textOut(text)
        canvas.drawText(text_object)

    assert extract_text(paint_page) == expected


def test_struck_out_words_are_marked_but_underlined_words_are_not():
    def paint_page(canvas):
        canvas.drawString(50, 700, "Now 70 60 euros, and the price includes the delivery")
        canvas.line(77, 704, 91, 704)
        canvas.line(94, 698, 108, 698)

    assert extract_text(paint_page).startswith("Now ~~70~~ 60 euros")


def test_tilted_ocr_layer_retains_its_rows():
    def paint_page(canvas):
        canvas.rotate(1.5)
        text_object = canvas.beginText()
        text_object.setTextRenderMode(3)
        for x, y, text in LEDGER_CELLS:
            text_object.setTextOrigin(x, y)
            text_object.textOut(text)
        canvas.drawText(text_object)

    assert extract_text(paint_page) == LEDGER_TEXT


def test_vertical_text_is_read_downwards_from_the_right():
    lines = ["一二三四五六", "七八九十百千"]
    mappings = "".join(f"<{65 + n:X}><{ord(c):X}>" for n, c in enumerate("".join(lines)))
    font = {"Type": "/Font", "Subtype": "/Type1", "BaseFont": "/Helvetica"}
    font["ToUnicode"] = ({}, f"begincmap 12 beginbfchar {mappings} endbfchar endcmap".encode())
    content = b"".join(
        b"BT/V 12 Tf %d %d Td(%c)Tj ET " % (400 - n // 6 * 20, 700 - n % 6 * 12, 65 + n)
        for n in range(12)
    )
    data = edit_pdf(make_pdf([""]), resources={"Font": {"V": font}}, content=content)
    assert extract_page_texts(data) == ["\n".join(lines)]


def test_form_values_and_check_states_follow_their_labels():
    def paint_page(canvas):
        labels = ("Buyer:", "Seller:", "Insured", "Express", "Plan:", "PIN:")
        place_text(*((50, 760 - 40 * n, label) for n, label in enumerate(labels)))(canvas)
        place_text((75, 520, "Yes"), (175, 520, "No"))(canvas)
        form, size = canvas.acroForm, {"x": 120, "width": 120, "height": 22}
        form.textfield(name="seller", value="Ben", y=712, **size)
        form.textfield(name="buyer", value="Ada", y=752, **size)
        form.checkbox(name="insured", x=120, y=675)
        form.checkbox(name="express", x=120, y=635, checked=True)
        form.choice(name="plan", value="2", options=[("Basic", "1"), ("Gold", "2")], y=592, **size)
        form.textfield(name="pin", value="", y=552, fieldFlags="password", **size)
        form.radio(name="agreed", value="yes", x=50, y=515)
        form.radio(name="agreed", value="no", x=150, y=515, selected=True)

    assert extract_text(paint_page).splitlines() == [
        "Buyer: Ada",
        "Seller: Ben",
        "Insured ☐",
        "Express ☑",
        "Plan: Gold",
        "PIN:",
        "☐ Yes  ☑ No",
    ]


@pytest.mark.parametrize("catalog", [{}, {"AcroForm": {"Fields": []}}], ids=["orphan", "form"])
def test_field_gives_displayed_text_and_differing_value(catalog):
    widget = {"Subtype": "/Widget", "FT": "/Tx", "T": "total", "V": "-1200"}
    widget |= {"Rect": [120, 695, 348, 715], "AP": {"N": make_form_xobject("$1,200.00 CR")}}
    data = edit_pdf(make_pdf(["Total:"]), catalog=catalog, annotations=[widget])
    assert extract_page_texts(data) == ["Total: $1,200.00 CR (value: -1200)"]


def test_link_target_is_given_where_it_differs_from_the_link_text():
    def paint_page(canvas):
        place_text((50, 700, "Pay here"), (50, 680, "example.com/help"))(canvas)
        canvas.linkURL("https://example.com/pay", (72, 697, 100, 712))
        canvas.linkURL("https://example.com/help", (50, 677, 160, 692))
        canvas.linkURL("https://example.com/logo", (50, 100, 160, 120))

    assert extract_text(paint_page) == (
        "Pay here (https://example.com/pay)\nexample.com/help\nLink: https://example.com/logo"
    )


def test_stamps_markup_and_handwriting_are_included_or_counted():
    annotations = [
        {"Subtype": "/Stamp", "AP": {"N": make_form_xobject("VOID")}},
        {"Subtype": "/StrikeOut", "Rect": [106, 697, 121, 712], "Contents": "Use 90"},
        {"Subtype": "/Ink", "InkList": [[80, 100, 120, 140]]},
    ]
    assert extract_page_texts(edit_pdf(make_pdf(["Pay in 30 days"]), annotations=annotations)) == [
        'Pay in 30 days\nVOID\nStruck out: "30"\nComment: Use 90\n'
        "[Not included from this page: 1 handwritten annotation.]"
    ]


def test_images_and_charts_are_counted():
    def paint_page(canvas):
        canvas.drawString(50, 700, "Sales by region")
        for index, height in enumerate((40, 90, 65)):
            canvas.rect(60 + 40 * index, 500, 30, height, fill=1)
        canvas.drawImage(ImageReader(make_noise(8, 8)), 300, 500, 90, 90)
        canvas.drawImage(ImageReader(make_noise(9, 9)), 400, 500, 90, 90)

    expected = "Sales by region\n[Not included from this page: 2 images and 1 drawing.]"
    assert extract_text(paint_page) == expected


@pytest.mark.parametrize(
    "stamps",
    [
        [],
        [(400, 12, "Scanned with ExampleScan")],
        [(380, 400, "RECEIVED 3 May 2026"), (380, 385, "Accounts payable")],
        [(20, 60 - 12 * n, "This copy is certified by the registry. " * 3) for n in range(5)],
    ],
    ids=["none", "footer", "stamp", "disclaimer"],
)
def test_scan_with_stamp_has_no_text(stamps):
    def paint_page(canvas):
        draw_scan(canvas)
        place_text(*stamps)(canvas)

    assert extract_text(paint_page) is None


@pytest.mark.parametrize("line_count", [3, 25])
@pytest.mark.parametrize("is_invisible", [True, False], ids=["invisible", "behind image"])
def test_ocr_layer_over_a_scan_is_usable(line_count, is_invisible):
    lines = SCANNED_LINES[:line_count]

    def paint_page(canvas):
        text_object = canvas.beginText(70, 680)
        text_object.setFont("Helvetica", 12, 20)
        text_object.setTextRenderMode(3 * is_invisible)
        text_object.textLines(lines)
        canvas.drawText(text_object)
        draw_scan(canvas, lines)

    assert extract_text(paint_page).startswith("\n".join(lines))


@pytest.mark.parametrize("background", [Image.linear_gradient("L"), make_noise(300, 400)])
def test_title_on_a_background_image_is_text(background):
    def paint_page(canvas):
        canvas.drawImage(ImageReader(background), 0, 0, 600, 800)
        canvas.drawString(100, 400, "Revenue grew 12%")

    assert extract_text(paint_page) == "Revenue grew 12%\n[Not included from this page: 1 image.]"


def test_text_drawn_as_outlines_counts_as_scan():
    def paint_page(canvas):
        for index in range(100):
            x, y, path = 50 + index % 50 * 9, 700 - index // 50 * 14, canvas.beginPath()
            path.moveTo(x, y)
            for step in range(4 + index % 5):
                path.curveTo(x + step, y + 9, x + 7, y + step, x + 3, y + 3)
            canvas.drawPath(path, stroke=0, fill=1)
        canvas.drawString(280, 20, "Page 1")

    assert extract_text(paint_page) is None


@pytest.mark.parametrize(
    ("font", "codes"),
    [
        ({"Subtype": "/Type1", "BaseFont": "/Helvetica"}, bytes(range(1, 28))),
        ({"Subtype": "/Type1", "BaseFont": "/Helvetica"}, b"!\"#$%&'#*+\\(\\)!#,-%$"),
        (
            {
                "Subtype": "/Type0",
                "Encoding": "/Identity-H",
                "DescendantFonts": [{"Subtype": "/CIDFontType2", "BaseFont": "/AAAAAA+Sans"}],
            },
            "7KHWRWDOLVGXH".encode("utf-16-be"),
        ),
    ],
    ids=["control characters", "renumbered glyphs", "glyph ids"],
)
def test_text_without_unicode_mapping_counts_as_scan(font, codes):
    resources = {"Font": {"F": {"Type": "/Font"} | font}}
    content = b"BT/F 12 Tf 72 600 Td(%s)Tj ET" % codes
    data = edit_pdf(make_pdf([""]), resources=resources, content=content)
    assert extract_page_texts(data) == [None]


def test_blank_page_has_empty_text():
    assert extract_page_texts(make_pdf(["One", ""])) == ["One", ""]


def test_outline_gives_depth_title_and_page_number():
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(make_pdf(["1", "2", "3"])))
    writer.add_outline_item(title="Préface", page_number=0)
    part = writer.add_outline_item(title="Part without destination", page_number=None)
    writer.add_outline_item(title="Chapter", page_number=2, parent=part)
    writer.write(buffer := io.BytesIO())
    expected = [(0, "Préface", 1), (0, "Part without destination", 3), (1, "Chapter", 3)]
    assert read_outline(buffer.getvalue()) == expected
    assert read_outline(make_pdf(["1"])) == []
