"""One unusual value does not lose a document, and a small file cannot demand unbounded work."""

import io
import json
import struct
import zipfile

import olefile
import pytest

from foveate import InvalidMediaError, MediaLimitError
from foveate.core.attachments import MediaRef
from foveate.media import tables
from foveate.media.converters.office.binary_word_file import FibEntry
from foveate.media.converters.office.rtf_syntax import parse_rtf
from foveate.media.converters.office.spreadsheets import read_spreadsheet, read_workbook
from foveate.media.converters.office.spreadsheets.number_formats import NumberFormat
from foveate.media.formats import OFFICE
from tests.media.office_samples import (
    make_cell,
    make_docx,
    make_odf,
    make_table,
    make_zip,
    read_document,
)
from tests.media.samples import convert_file
from tests.media.test_office_formats import get_export
from tests.media.test_spreadsheets import (
    fill_formulas,
    read_text,
    replace_in_archive,
    write_ods,
    write_xlsx,
)
from tests.support import get_shared_path


def write_label_workbook():
    return write_xlsx(lambda _, sheet: sheet.write_row("A1", ["Rent", 900]))


def replace_part(data, name, content):
    archive = zipfile.ZipFile(io.BytesIO(data))
    return make_zip({key: archive.read(key) for key in archive.namelist()} | {name: content})


@pytest.mark.parametrize("index", [b"7", b"-1", b" ", b"x"])
def test_missing_shared_string_is_reported(index):
    data = replace_in_archive(write_label_workbook(), b"<v>0</v>", b"<v>%b</v>" % index)
    content = read_spreadsheet(data, OFFICE["xlsx"])
    assert "| [missing text] | 900 |" in content.text
    assert content.unconverted == {"cell with missing text": 1}


def test_shared_strings_are_found_without_their_relationship():
    data = replace_in_archive(write_label_workbook(), b"relationships/sharedStrings", b"unknown")
    assert "| Rent | 900 |" in read_text(data)


def test_empty_sheet_part_is_reported():
    data = replace_part(write_label_workbook(), "xl/worksheets/sheet1.xml", "")
    assert read_spreadsheet(data, OFFICE["xlsx"]).unconverted == {"missing sheet": 1}


def test_missing_main_part_is_named():
    with pytest.raises(InvalidMediaError, match="no workbook part") as caught:
        convert_file(replace_part(write_label_workbook(), "xl/workbook.xml", ""))
    assert caught.value.reason == "corrupt"


@pytest.mark.parametrize("date", ["2024-01-01T24:00:00", "0000-00-00"])
def test_xlsx_date_that_python_rejects_is_text(date):
    data = replace_in_archive(write_label_workbook(), b"><v>900", f' t="d"><v>{date}'.encode())
    assert f"| Rent | {date} |" in read_text(data)


@pytest.mark.parametrize(
    "attributes",
    [
        'of:value-type="float" of:value=""',
        'of:value-type="percentage" of:value="50%"',
        'of:value-type="date"',
        'of:value-type="date" of:date-value="2024-01-01T24:00:00"',
        'of:value-type="time" of:time-value="P9999999999D"',
        'ta:number-columns-repeated="" ta:number-rows-spanned="1.0"',
        'ta:number-columns-repeated="0"',
    ],
)
def test_ods_cell_with_an_invalid_attribute_has_its_displayed_text(attributes):
    cell = f"<ta:table-cell {attributes}><te:p>Due</te:p></ta:table-cell>"
    assert "| 1 | Due |" in read_text(write_ods(f"<ta:table-row>{cell}</ta:table-row>"), "ods")


def test_hidden_columns_are_limited_to_the_sheet():
    column = '<ta:table-column ta:visibility="collapse" ta:number-columns-repeated="16384"/>'
    columns = b'<cols><col min="-99999" max="99999" hidden="1"/></cols><sheetData>'
    xlsx = replace_in_archive(write_label_workbook(), b"<sheetData>", columns)
    for data, extension in (write_ods(column * 3), "ods"), (xlsx, "xlsx"):
        [sheet] = read_workbook(data, OFFICE[extension]).sheets
        assert sheet.hidden_columns == set(range(1, 16_385))


def test_array_formula_visits_only_existing_rows():
    data = replace_in_archive(write_xlsx(fill_formulas), b"B1:B2", b"B1:B99999999999")
    data = replace_in_archive(data, b'<row r="3"', b'<row r="99999999999"')
    assert "| 99999999999 | =SUM(A1:A2) |" in read_text(data)


def test_chart_of_a_whole_sheet_does_not_list_its_empty_cells():
    def fill_sheet(book, sheet):
        sheet.write("A1048576", 1)
        chart = book.add_chart({"type": "line"})
        chart.add_series({"values": "=Data!$A$1:$XFD$1048576"})
        sheet.insert_chart("B2", chart)

    assert read_text(write_xlsx(fill_sheet)).endswith("Drawing on Data!B2: Chart (line)\n")


@pytest.mark.parametrize(
    ("code", "value", "expected"),
    [
        ("[>1.2.3]0.0", 1.5, "1.5"),
        ("0." + "0" * 2000, 1.5, "1.5"),
        ("yyyy-mm-dd", 2958465.999999999, "2958466"),
    ],
    ids=["condition", "precision", "last date"],
)
def test_extreme_number_format_gives_the_value(code, value, expected):
    assert NumberFormat(code).render_number(value) == expected


def test_odt_repeated_cells_are_limited():
    row = (
        '<table:table-row table:number-rows-repeated="1024">'
        '<table:table-cell table:number-columns-repeated="1024"/></table:table-row>'
    )
    with pytest.raises(MediaLimitError, match="repeated table cells"):
        read_document(make_odf("text", f"<table:table>{row * 500}</table:table>"), "odt")


def test_odt_with_a_corrupt_image_and_a_circular_deletion_retains_its_text():
    change = '<text:change text:change-id="c"/>'
    body = (
        '<text:tracked-changes><text:changed-region text:id="c"><text:deletion>'
        f"<text:p>30{change}</text:p></text:deletion></text:changed-region></text:tracked-changes>"
        f"<text:p>Pay {change}<draw:frame><draw:image><office:binary-data>A</office:binary-data>"
        "</draw:image></draw:frame></text:p>"
    )
    text = read_document(make_odf("text", body), "odt").text
    assert text == "Pay [deleted: 30][linked or missing image not converted]"


@pytest.mark.parametrize("value", [None, 42, [None, 42], {"a": 1}])
def test_notebook_with_unexpected_json_types_retains_its_cells(value):
    media_types = "text/plain", "text/html", "image/png"
    outputs = [{"data": {media_type: value}} for media_type in media_types]
    cell = {"cell_type": "code", "source": "x = 1", "outputs": outputs}
    notebook = json.dumps({"cells": [cell], "metadata": {"language_info": value}})
    assert "[Cell 1: code]\n\n```\nx = 1" in convert_file(notebook.encode(), name="a.ipynb").text


def edit_stream(data, stream_name, edit):
    with olefile.OleFileIO(buffer := io.BytesIO(data), write_mode=True) as file:
        file.write_stream(stream_name, edit(file.openstream(stream_name).read()))
        return buffer.getvalue()


def test_doc_with_corrupt_list_definitions_retains_its_text():
    def truncate_lists(stream):
        offset = 0x9A + 8 * FibEntry.LISTS + 4
        return stream[:offset] + struct.pack("<I", 2) + stream[offset + 4 :]

    content = read_document(
        edit_stream(get_export("clauses.doc"), "WordDocument", truncate_lists), "doc"
    )
    assert "$250[^1]" in content.text and content.unconverted["corrupt table of list numbers"] == 1


def test_ppt_with_a_missing_slide_retains_the_others():
    def remove_first_slide(stream):
        offset = stream.index(struct.pack("<HHI", 0, 1011, 20), stream.index(b"\x0f\0\xf0\x0f")) + 8
        return stream[:offset] + struct.pack("<I", 9999) + stream[offset + 4 :]

    original = read_document(data := get_export("slides.ppt"), "ppt")
    content = read_document(edit_stream(data, "PowerPoint Document", remove_first_slide), "ppt")
    assert content.unconverted["missing slide"] == 1
    assert len(content.page_starts) == len(original.page_starts) > 0


def edit_message(name, stream_name, edit):
    data = get_shared_path(f"file-cases/public/{name}").read_bytes()
    return edit_stream(data, stream_name, edit)


def test_outlook_time_that_is_out_of_range_is_omitted():
    def set_submit_time(table):
        return table[:-16] + struct.pack("<HHIQ", 0x40, 0x39, 0, 2**63 - 1)

    data = edit_message("test_outlook_msg.msg", "__properties_version1.0", set_submit_time)
    assert "Subject: " in convert_file(data).text


def test_outlook_message_with_a_corrupt_formatted_body_has_its_plain_body():
    data = edit_message("test_outlook_msg.msg", "__substg1.0_10090102", lambda rtf: bytes(len(rtf)))
    result = convert_file(data)
    assert "This is the body of the test email message" in result.text
    assert any("corrupt formatted body" in c.message for c in result.rendition_set.changes)


def test_zip_member_with_a_corrupt_header_does_not_lose_the_others():
    data = make_zip({"é.txt": "First", "b.txt": "Second"}).replace("é".encode(), b"\xff\xff", 1)
    text = convert_file(data).text
    assert "not included. It is corrupt." in text and "Second" in text


def test_padded_table_is_limited():
    data = make_docx(make_table([make_cell("a", '<w:gridSpan w:val="64"/>')] * 50, *[[]] * 2000))
    with pytest.raises(MediaLimitError, match="6,403,200 table cells"):
        read_document(data)


def test_deeply_nested_file_is_not_reported_as_corrupt():
    with pytest.raises(MediaLimitError, match="nested too deeply"):
        convert_file(b"{\\rtf1 " + b"{" * 5000 + b"a")


def test_html_spans_count_towards_the_table_limit():
    rows = "<tr><td colspan=1000 rowspan=0>a<td>b" * 6000
    with pytest.raises(MediaLimitError, match="6,000,000 table cells"):
        convert_file(f"<table>{rows}</table>".encode(), name="a.html")


def test_sql_table_does_not_enumerate_repeated_blank_rows():
    label = '<ta:table-cell ta:number-rows-spanned="99999999999"><te:p>East</te:p></ta:table-cell>'
    gap = '<ta:table-row ta:number-rows-repeated="99999999"/>'
    data = write_ods(f"<ta:table-row>{label}</ta:table-row>{gap}" * 3)
    database = tables.build_database(data, MediaRef("0" * 64, OFFICE["ods"], len(data), "document"))
    assert "East" in tables.run_query(database, "SELECT * FROM data")


def test_xls_with_an_unknown_code_page_is_read():
    record = struct.pack("<HH", 0x42, 2)
    data = get_export("report.xls")
    edited = data.replace(record + struct.pack("<H", 1200), record + struct.pack("<H", 21010))
    assert edited != data and read_text(edited, "xls") == read_text(data, "xls")


def test_doc_with_a_control_character_in_a_font_name_is_read():
    data = get_export("letter.doc")
    edited = data.replace("Symbol".encode("utf-16-le"), "Symbo\1".encode("utf-16-le"))
    assert edited != data and "1. one" in read_document(edited, "doc").text


def test_zip_member_without_a_name_is_read():
    text = convert_file(make_zip({zipfile.ZipInfo(""): "First", "b.txt": "Second"})).text
    assert "First" in text and "Second" in text


def test_rtf_groups_are_listed_in_order_at_any_depth():
    root = parse_rtf(b"{\\rtf1 " + b"{\\a " * 5000 + b"}" * 5000 + b"{\\b }}")
    assert [group.name for group in root.iter_groups()] == ["a"] * 5000 + ["b"]
