"""Conversion of PowerPoint presentations and of charts."""

import io
from collections import Counter
from datetime import date
from pathlib import Path

import pptx
import pytest
from lxml import etree
from pptx.chart.data import BubbleChartData, CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE

from foveate.media.converters.office.charts import format_chart, format_chart_number
from foveate.media.converters.office.package import Package
from tests.media.office_samples import make_xml, make_zip, read_document, save_document
from tests.media.samples import make_tagged_photo
from tests.support import get_shared_path

CASES = Path(__file__).parent / "cases"


def make_deck(layout_index=6):
    deck = pptx.Presentation()
    return deck, deck.slides.add_slide(deck.slide_layouts[layout_index])


def read_deck(deck):
    return read_document(save_document(deck), "pptx")


def add_text(shapes, text, left=0, top=0):
    (shape := shapes.add_textbox(left, top, 90, 90)).text = text
    return shape


def read_chart(content, root="c:chartSpace", read_cells=None):
    package = Package(make_zip({"chart.xml": make_xml(root, content)}))
    return format_chart(package, "chart.xml", unconverted := Counter(), read_cells), unconverted


def test_slides_are_numbered_pages_with_hidden_slides_and_notes_labelled():
    content = read_document((CASES / "pptx_slide_boundaries.pptx").read_bytes(), "pptx")
    starts = [0, *content.page_starts, None]
    assert [content.text[starts[i] : starts[i + 1]].strip() for i in range(3)] == [
        "## Slide 1\n\nPlan A\n\nCost 10",
        "## Slide 2 (hidden)\n\nOld price 99",
        "## Slide 3\n\nPlan B\n\n[Speaker notes: Do not mention the discount.]",
    ]


def test_slide_order_follows_the_presentation_and_not_the_part_names():
    deck, slide = make_deck()
    add_text(slide.shapes, "Last")
    add_text(deck.slides.add_slide(slide.slide_layout).shapes, "First")
    deck.slides._sldIdLst.append(deck.slides._sldIdLst[0])
    assert read_deck(deck).text == "## Slide 1\n\nFirst\n\n## Slide 2\n\nLast"


def test_comments_have_their_author_and_slide():
    path = get_shared_path("file-cases/public/powerpoint_comments.pptx")
    first_slide = read_document(path.read_bytes(), "pptx").text.partition("## Slide 2")[0]
    assert "[Comment by John Reviewer (2026-01-01): This is a sample reviewer" in first_slide
    assert "[Reply by Jane Smith" in first_slide


def test_modern_comment_has_its_author_anchor_and_replies():
    deck, slide = make_deck()
    shape = add_text(slide.shapes, "Cost 10")
    body = "<x:txBody><a:p><a:r><a:t>{}</a:t></a:r></a:p></x:txBody>"
    comment = (
        f'<x:cm authorId="1"><x:deMkLst><x:spMk id="{shape.shape_id}"/></x:deMkLst><x:replyLst>'
        f'<x:reply authorId="1">{body.format("Yes")}</x:reply></x:replyLst>'
        f"{body.format('Net?')}</x:cm>"
    )
    for owner, name, xml in [
        (slide, "comments", comment),
        (deck, "authors", '<x:author id="1" name="A"/>'),
    ]:
        uri = pptx.opc.packuri.PackURI(f"/ppt/{name}.xml")
        part = pptx.opc.package.Part(
            uri, "text/xml", deck.part.package, make_xml("x:l", xml).encode()
        )
        owner.part.relate_to(
            part, f"http://schemas.microsoft.com/office/2018/10/relationships/{name}"
        )
    assert read_deck(deck).text.endswith('[Comment by A on "Cost 10": Net?]\n\n[Reply by A: Yes]')


def test_run_formatting_and_automatic_numbers():
    deck, slide = make_deck(1)
    (frame := slide.placeholders[1].text_frame).text = "10\nfirst\nsecond"
    line = frame.paragraphs[0]
    for text, attributes in [("6", {"baseline": "30000"}), (" 70", {"strike": "sngStrike"})]:
        (run := line.add_run()).text = text
        run.font._element.attrib.update(attributes)
    (run := line.add_run()).text = " \uf06dg"
    run.font._element.append(etree.fromstring(make_xml("a:sym", "", 'typeface="Symbol"')))
    for paragraph in frame.paragraphs[1:]:
        paragraph.level = 1
        bullet = make_xml("a:buAutoNum", "", 'type="alphaLcParenR" startAt="3"')
        paragraph._p.pPr.append(etree.fromstring(bullet))
    assert read_deck(deck).text.endswith("- 10^6 ~~70~~ µg\n  c) first\n  d) second")


def test_grid_of_text_boxes_retains_rows_and_columns():
    deck, slide = make_deck()
    shapes = slide.shapes.add_group_shape().shapes
    for text, left, top in [("7", 100, 100), ("Cost", 100, 0), ("5", 0, 103), ("Sales", 0, 2)]:
        add_text(shapes, text, left, top)
    assert read_deck(deck).text.endswith("| Sales | Cost |\n| --- | --- |\n| 5 | 7 |")


def test_layout_text_is_included_without_placeholder_prompts():
    deck, slide = make_deck(1)
    slide.slide_layout.shapes._spTree.append(add_text(slide.shapes, "In $ thousands")._element)
    assert read_deck(deck).text == "## Slide 1\n\n[Slide layout: In $ thousands]"


def test_merged_table_connector_image_and_video():
    deck, slide = make_deck()
    table = slide.shapes.add_table(2, 2, 0, 500, 200, 200).table
    table.cell(0, 0).merge(table.cell(1, 0))
    table.cell(0, 0).text, table.cell(1, 1).text = "East", "2"
    connector = slide.shapes.add_connector(1, 0, 0, 1, 1)
    connector.begin_connect(add_text(slide.shapes, "Order"), 0)
    connector.end_connect(add_text(slide.shapes, "Ship", 200), 0)
    slide.shapes.add_picture(io.BytesIO(photo := make_tagged_photo()), 0, 1000)
    slide.shapes.add_movie(io.BytesIO(b"video"), 0, 2000, 9, 9, io.BytesIO(photo))
    content = read_deck(deck)
    assert "| East (merged) | 2 |" in content.text and "[Connector: Order — Ship]" in content.text
    assert content.files == [photo] and content.unconverted == {"audio or video clip": 1}


def test_scatter_chart():
    text = read_document((CASES / "pptx_scatter_chart.pptx").read_bytes(), "pptx").text
    assert text.endswith(
        "Chart (scatter)\n\n| X | Load |\n| --- | --- |\n| 1.5 | 17 |\n| 2.5 | 23 |"
    )


@pytest.mark.parametrize("chart_type", ["LINE", "AREA_STACKED", "BAR_CLUSTERED", "RADAR"])
def test_chart_has_title_axes_dates_and_gaps(chart_type):
    deck, slide = make_deck()
    data = CategoryChartData()
    data.categories = [date(2024, 1, 31), date(2024, 2, 29)]
    data.add_series("Net", (None, -1.5))
    data.add_series("Margin", (0.125, 0.07), "0%")
    chart = slide.shapes.add_chart(XL_CHART_TYPE[chart_type], 0, 0, 9, 9, data).chart
    chart.chart_title.text_frame.text = "Cash"
    chart.value_axis.axis_title.text_frame.text = "EUR"
    text = read_deck(deck).text
    assert "): Cash\nValue axis: EUR" in text
    assert text.endswith("| 2024-01-31 |  | 12.5% |\n| 2024-02-29 | -1.5 | 7% |")


def test_multilevel_categories_and_bubble_sizes():
    deck, slide = make_deck()
    data = CategoryChartData()
    for year in ("2023", "2024"):
        category = data.add_category(year)
        category.add_sub_category("H1")
        category.add_sub_category("H2")
    data.add_series("Sales", (1, 2, 3, 4))
    slide.shapes.add_chart(XL_CHART_TYPE.PIE, 0, 0, 9, 9, data)
    (bubbles := BubbleChartData()).add_series("Risk").add_data_point(1, 2, 30)
    slide.shapes.add_chart(XL_CHART_TYPE.BUBBLE, 0, 99, 9, 9, bubbles)
    text = read_deck(deck).text
    assert "| 2023 / H2 | 2 |\n| 2024 / H1 | 3 |" in text
    assert text.endswith("| X | Risk | Risk size |\n| --- | --- | --- |\n| 1 | 2 | 30 |")


def test_extended_chart():
    text, _ = read_chart(
        '<cx:chartData><cx:data id="0">'
        '<cx:strDim type="cat"><cx:lvl><cx:pt idx="0">Tax</cx:pt></cx:lvl></cx:strDim>'
        '<cx:numDim type="val"><cx:lvl><cx:pt idx="0">-40</cx:pt></cx:lvl></cx:numDim>'
        "</cx:data></cx:chartData><cx:chart>"
        "<cx:title><cx:tx><cx:txData><cx:v>Bridge</cx:v></cx:txData></cx:tx></cx:title>"
        '<cx:plotArea><cx:plotAreaRegion><cx:series layoutId="waterfall"><cx:dataId val="0"/>'
        "</cx:series></cx:plotAreaRegion></cx:plotArea></cx:chart>",
        "cx:chartSpace",
    )
    assert text.startswith("Chart (waterfall): Bridge") and text.endswith("| Tax | -40 |")


def test_corrupt_chart_is_reported():
    assert read_chart("<c:chart>") == ("", {"chart": 1})


def test_chart_without_cache_is_resolved_or_reported():
    xml = (
        "<c:chart><c:plotArea><c:pieChart><c:ser><c:val><c:numRef><c:f>Data!B1</c:f></c:numRef>"
        "</c:val></c:ser></c:pieChart></c:plotArea></c:chart>"
    )
    assert read_chart(xml, read_cells={"Data!B1": ["8"]}.get)[0].endswith("| 1 | 8 |")
    assert read_chart(xml)[1] == {"chart range without stored values": 1}


@pytest.mark.parametrize(
    ("value", "format_code", "is_1904", "expected"),
    [
        ("45322", "[$-409]mmm\\-yy;@", False, "2024-01-31"),
        ("43860", "d/m/yyyy", True, "2024-01-31"),
        ("45322.5", "m/d/yy h:mm", False, "2024-01-31 12:00:00"),
        ("1.5", "[h]:mm", False, "36:00:00"),
        ("-45322", '#,##0 "days";[Red]#,##0', False, "-45322"),
        ("4.4000000000000004", "0.0E+00", False, "4.4"),
        ("#N/A", "0%", False, "#N/A"),
    ],
)
def test_chart_number(value, format_code, is_1904, expected):
    assert format_chart_number(value, format_code, is_1904) == expected
