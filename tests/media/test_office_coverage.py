"""Every word and signed number in an office file reaches the output, or is reported."""

import random
import string
from dataclasses import replace
from datetime import date, datetime, timedelta

import openpyxl
import pptx
import pytest
from openpyxl.comments import Comment
from pptx.chart.data import CategoryChartData, XyChartData
from pptx.enum.chart import XL_CHART_TYPE

from tests.media import office_samples as samples
from tests.media.office_coverage import find_missing_tokens
from tests.media.office_samples import make_paragraph, make_run, read_document, save_document
from tests.support import SHARED, get_shared_path

EXTENSIONS = ("docx", "pptx", "xlsx", "odt", "odp", "ods")
SHARED_FILES = sorted(
    str(path.relative_to(SHARED))
    for directory in ("corpus", "file-cases")
    for extension in EXTENSIONS
    for path in (SHARED / directory).rglob(f"*.{extension}")
)
RUN_PROPERTIES = ("", "<w:b/>", "<w:strike/>", "<w:vanish/>", '<w:vertAlign w:val="superscript"/>')
RUN_WRAPPERS = (
    *(f"<w:{name}>{{}}</w:{name}>" for name in ("ins", "moveTo", "hyperlink", "smartTag", "dir")),
    "<w:sdt><w:sdtContent>{}</w:sdtContent></w:sdt>",
    '<w:fldSimple w:instr="REF a">{}</w:fldSimple>',
    "<x:unknown>{}</x:unknown>",
)
NUMBER_FORMATS = ("General", "0", "#,##0.00;[Red]#,##0.00", "0%", "0.0;(0.0)", '0,"k"', "0.0E+00")


def make_number(rng):
    return round(rng.uniform(-99_999, 99_999), rng.randrange(4))


def make_text(rng):
    return f" {''.join(rng.choices(string.ascii_lowercase + 'éßж', k=8))} {make_number(rng)} "


def make_word_inline(rng, depth):
    match rng.randrange(6 if depth else 2):
        case 0:
            return make_run(make_text(rng), rng.choice(RUN_PROPERTIES))
        case 1:
            return f"<w:del><w:r><w:delText>{make_text(rng)}</w:delText></w:r></w:del>"
        case 2:
            box = f"<w:txbxContent>{make_word_blocks(rng, depth - 1)}</w:txbxContent>"
            return samples.make_drawing(f"<wps:wsp>{box}</wps:wsp>")
        case 3:
            return samples.make_field("REF a", make_text(rng))
    return rng.choice(RUN_WRAPPERS).format(make_word_inline(rng, depth - 1))


def make_word_blocks(rng, depth):
    if depth and rng.random() < 0.4:
        merges = ("", "", "<w:vMerge/>", '<w:gridSpan w:val="2"/>')
        cells = [
            samples.make_cell(make_word_blocks(rng, depth - 1), rng.choice(merges))
            for _ in range(4)
        ]
        return samples.make_table(cells[:2], cells[2:])
    return make_paragraph("".join(make_word_inline(rng, depth) for _ in range(3)))


def make_docx(rng):
    references = '<w:r><w:footnoteReference w:id="1"/><w:commentReference w:id="1"/></w:r>'
    body = "".join(make_word_blocks(rng, 3) for _ in range(6)) + make_paragraph(references)
    annotations = {
        f"{kind}s": f'<w:{kind} w:id="1">{make_word_blocks(rng, 1)}</w:{kind}>'
        for kind in ("footnote", "endnote", "comment")
    }
    section = '<w:sectPr><w:headerReference r:id="header"/></w:sectPr>'
    return samples.make_docx(body + section, header=make_word_blocks(rng, 1), **annotations)


def make_pptx(rng):
    deck = pptx.Presentation()
    for _ in range(2):
        slide = deck.slides.add_slide(deck.slide_layouts[rng.randrange(8)])
        for shape in [*slide.placeholders, slide.notes_slide.notes_placeholder]:
            shape.text = make_text(rng)
        group = slide.shapes.add_group_shape()
        for shapes in rng.choices([slide.shapes, group.shapes], k=6):
            shapes.add_textbox(rng.randrange(3), rng.randrange(3), 1, 1).text = make_text(rng)
        for cell in slide.shapes.add_table(2, 2, 0, 0, 9, 9).table.iter_cells():
            cell.text = make_text(rng)
    categories, points = CategoryChartData(), XyChartData()
    categories.categories = [date(2020, 1, 1) + timedelta(rng.randrange(999)) for _ in range(3)]
    for _ in range(2):
        categories.add_series(make_text(rng), [make_number(rng) for _ in range(3)])
        points.add_series(make_text(rng)).add_data_point(make_number(rng), make_number(rng))
    chart_type = rng.choice(["LINE", "DOUGHNUT", "BAR_STACKED", "AREA"])
    for name, data in ((chart_type, categories), ("XY_SCATTER", points)):
        chart = slide.shapes.add_chart(XL_CHART_TYPE[name], 0, 0, 9, 9, data).chart
        chart.chart_title.text_frame.text = make_text(rng)
    return save_document(deck)


def make_xlsx(rng):
    book = openpyxl.Workbook()
    for sheet in (book.active, book.create_sheet("Rates")):
        for _ in range(30):
            cell = sheet.cell(rng.randint(1, 12), rng.randint(1, 6))
            cell.value, cell.number_format = rng.choice(
                [
                    *[(make_number(rng), rng.choice(NUMBER_FORMATS))] * 3,
                    (make_text(rng), "General"),
                    (f"=A1*{rng.randrange(999)}", "General"),
                    (datetime(2020, 1, 1) + timedelta(rng.randrange(999)), "dd/mm/yy"),
                ]
            )
        cell.comment = Comment(make_text(rng), "Reviewer")
        sheet.row_dimensions[cell.row].hidden = True
    return save_document(book)


def make_odf_blocks(rng, depth):
    templates = (
        "<text:list><text:list-item>{}</text:list-item></text:list>",
        "<text:section>{}</text:section>",
        "<text:p><text:note><text:note-body>{}</text:note-body></text:note></text:p>",
        "<text:p><office:annotation>{}</office:annotation></text:p>",
        "<text:p><draw:frame><draw:text-box>{}</draw:text-box></draw:frame></text:p>",
        "<text:p><draw:g><draw:ellipse>{}</draw:ellipse></draw:g></text:p>",
        "<table:table><table:table-row><table:table-cell>{}</table:table-cell>"
        "<table:table-cell/></table:table-row></table:table>",
    )
    text = f"<text:p>{make_text(rng)}<text:span>{make_text(rng)}</text:span></text:p>"
    children = (make_odf_blocks(rng, depth - 1) for _ in range(2 if depth else 0))
    return text + "".join(rng.choice(templates).format(child) for child in children)


def make_odt(rng):
    return samples.make_odf("text", make_odf_blocks(rng, 4))


def make_odp(rng):
    frame = f"<draw:frame><draw:text-box>{make_odf_blocks(rng, 3)}</draw:text-box></draw:frame>"
    return samples.make_odf("presentation", f"<draw:page>{frame}</draw:page>")


def make_ods(rng):
    numbers = [make_number(rng) for _ in range(4)]
    rows = "".join(
        f'<table:table-row><table:table-cell office:value-type="float" office:value="{number}">'
        f"<text:p>{number}</text:p></table:table-cell>"
        f'<table:table-cell office:value-type="string"><text:p>{make_text(rng)}</text:p>'
        "</table:table-cell></table:table-row>"
        for number in numbers
    )
    return samples.make_odf("spreadsheet", f'<table:table table:name="A">{rows}</table:table>')


GENERATORS = {
    "docx": make_docx,
    "pptx": make_pptx,
    "xlsx": make_xlsx,
    "odt": make_odt,
    "odp": make_odp,
    "ods": make_ods,
}


@pytest.mark.parametrize("name", SHARED_FILES or ["corpus/paper.docx"])
def test_shared_file_is_covered(name):
    data = get_shared_path(name).read_bytes()
    assert find_missing_tokens(data, read_document(data, name.rpartition(".")[2])) == set()


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("extension", EXTENSIONS)
def test_generated_file_is_covered(extension, seed):
    data = GENERATORS[extension](random.Random(seed))
    assert find_missing_tokens(data, read_document(data, extension)) == set()


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_check_detects_lost_signs(extension):
    data = GENERATORS[extension](random.Random(0))
    content = read_document(data, extension)
    missing = find_missing_tokens(data, replace(content, text=content.text.replace("-", " ")))
    assert any(isinstance(token, float) and token < 0 for token in missing)
