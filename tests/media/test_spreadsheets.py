"""Spreadsheets reach the model with their signs, precision, addresses and notes."""

import io
import shutil
import struct
import subprocess
import zipfile
from datetime import datetime

import openpyxl
import pytest
import xlsxwriter
import xlwt
from openpyxl.chart import BarChart, Reference
from PIL import Image

from foveate import InvalidMediaError, MediaLimitError
from foveate.media.converters.office.spreadsheets import read_spreadsheet, workbook
from foveate.media.converters.office.spreadsheets.number_formats import NumberFormat
from foveate.media.converters.office.spreadsheets.xlsx import shift_formula
from foveate.media.formats import OFFICE
from tests.media.samples import convert_file, make_zip

ACCOUNTING = '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)'


@pytest.mark.parametrize(
    ("code", "value", "expected"),
    [
        ("General", 0.1 + 0.2, "0.3"),
        ("General", 1234567890123456, "1234567890123456"),
        ("#,##0.00;[Red]#,##0.00", -1200, "-1,200.00"),
        ("#,##0.00;[Red]-#,##0.00", -1200, "-1,200.00"),
        ("#,##0.00", -1200, "-1,200.00"),
        ('0;0" CR"', -5, "5 CR [-5]"),
        ("-0;0", 5, "-5 [5]"),
        (ACCOUNTING, -1200, "$(1,200.00) [-1200]"),
        (ACCOUNTING, 1200.5, "$1,200.50"),
        (ACCOUNTING, 0, "$- [0]"),
        ("0%", 0.075, "8% [0.075]"),
        ("0.0%", 0.075, "7.5%"),
        ("0.0%;[Red]0.0%", -0.075, "-7.5%"),
        ("#,##0,", 1234567, "1,235 [1234567]"),
        ('0.0,,"M"', 2_500_000, "2.5M [2500000]"),
        ("0.00", 2.675, "2.68 [2.675]"),
        ("0.00", 1234.56 - 1234.5, "0.06"),
        ("0.00", 1e-12, "0.00 [1e-12]"),
        ("0.0#", 1.5, "1.5"),
        ("#.##", 0.5, "0.5"),
        ("#", 0.2, "0 [0.2]"),
        ("0.00E+00", 12345, "1.23E+04 [12345]"),
        ("0.0E+00", 9999, "1.0E+04 [9999]"),
        ("##0.0E+0", 0.0125, "12.5E-3"),
        ("# ?/?", 1.5, "1 1/2"),
        ("# ?/?", -0.3, "-2/7 [-0.3]"),
        ("# ?/16", 2.25, "2 4/16"),
        ("00000", 501, "00501"),
        ("000-00-0000", 12345678, "012-34-5678"),
        ("0\\.0", 15, "1.5 [15]"),
        ('[>=1000000]0.0,,"M";[>=1000]0.0,"K";0', 1500, "1.5K [1500]"),
        ('[>=1000000]0.0,,"M";[>=1000]0.0,"K";0', -15, "-15"),
        ("[Red][<0]0;0", -3, "-3"),
        ('"Yes";;"No"', 1, "Yes [1]"),
        (";;;", -7, "[-7]"),
        ("#,##0.00\\ [$€-407]", 9.5, "9.50 €"),
        ('0.0" kg"', -3, "-3.0 kg"),
        ('General" m"', 2.5, "2.5 m"),
        ("yyyy-mm-dd", 45293, "2024-01-02"),
        ("yyyy-mm-dd", 59, "1900-02-28"),
        ("yyyy-mm-dd", 45293.5, "2024-01-02 [2024-01-02 12:00:00]"),
        ("yyyy-mm-dd", -4, "-4"),
        ("dd/mm/yy", 45293, "02/01/24 [2024-01-02]"),
        ("[$-409]mmmm d, yyyy;@", 45293, "January 2, 2024"),
        ("h:mm AM/PM", 0.75, "6:00 PM"),
        ("h:mm", 1.5, "12:00 [36:00:00]"),
        ("[h]:mm", 1.5, "36:00"),
        ("[h]:mm", -0.25, "-6:00"),
        ("[mm]:ss", 0.0625, "90:00"),
        ("mm:ss.0", 61.5 / 86400, "01:01.5 [00:01:01.5]"),
    ],
)
def test_number_keeps_sign_and_precision(code, value, expected):
    assert NumberFormat(code).render_number(float(value)) == expected


def test_shared_formula_shifts_only_relative_references():
    formula = "LOG10(A1)+$B$1+$C2+SUM(D:D,'Q1 A1'!E5)&\"A1\""
    assert shift_formula(formula, 2, 1) == "LOG10(B3)+$B$1+$C4+SUM(E:E,'Q1 A1'!F7)&\"A1\""


def write_xlsx(fill, **options):
    output = io.BytesIO()
    with xlsxwriter.Workbook(output, {"in_memory": True, **options}) as book:
        fill(book, book.add_worksheet("Data"))
    return output.getvalue()


def replace_in_archive(data, old, new):
    output = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(output, "w") as target:
        assert any(old in source.read(name) for name in source.namelist())
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(old, new))
    return output.getvalue()


def read_text(data, extension="xlsx"):
    return read_spreadsheet(data, OFFICE[extension]).text


def fill_report(book, sheet):
    sheet.write_row("C4", ["Region", "Name", "Profit", "Rate", "Due"])
    sheet.merge_range("C5:C6", "East")
    sheet.write_column("D5", ["Ada", "Ben", "Cy | Di"])
    sheet.write_column(
        "E5", [1200, -1200], book.add_format({"num_format": "#,##0.00;[Red]#,##0.00"})
    )
    sheet.write("F5", 0.075, book.add_format({"num_format": "0%"}))
    sheet.write("F6", 70, book.add_format({"font_strikeout": True}))
    sheet.write("G5", datetime(2024, 1, 2), book.add_format({"num_format": "dd/mm/yy"}))
    sheet.write_rich_string("C9", "10", book.add_format({"font_script": 1}), "6", " units")
    sheet.write_url("C10", "https://example.com/terms", string="Terms")
    sheet.write_comment("E6", "Check this loss", {"author": "Reviewer"})
    sheet.set_row(6, options={"hidden": True})
    sheet.set_column("F:F", options={"hidden": True})
    sheet.set_header('&L&"Arial,Bold"&12Internal &&  final')
    sheet.insert_textbox("J2", "Prices exclude tax")
    image = io.BytesIO()
    Image.new("RGB", (8, 8), "red").save(image, "PNG")
    sheet.insert_image("J12", "logo.png", {"image_data": image})
    chart = book.add_chart({"type": "column"})
    chart.add_series({"categories": "=Data!$D$5:$D$6", "values": "=Data!$E$5:$E$6"})
    chart.set_title({"name": "Profit by name"})
    sheet.insert_chart("J20", chart)
    hidden = book.add_worksheet("Old")
    hidden.write("A1", 5)
    hidden.hide()


def check_report(content):
    for expected in [
        "| Row | C: Region | D: Name | E: Profit | F (hidden): Rate | G: Due |",
        "| 5 | East | Ada | 1,200.00 | 8% [0.075] | 02/01/24 [2024-01-02] |",
        "| 6 | East [merged with C5] | Ben | -1,200.00 | ~~70~~ |  |",
        "| 7 (hidden) |  | Cy \\| Di |",
        "10<sup>6</sup> units",
        "[Terms](https://example.com/terms)",
        "Merged ranges: C5:C6",
        "Comment on Data!E6",
        "Check this loss",
        "Page header: Internal &",
        "Text box on Data!J2: Prices exclude tax",
    ]:
        assert expected in content.text
    assert [content.text[start:].split("\n")[0] for start in content.page_starts] == [
        "## Sheet: Old (hidden)"
    ]
    assert [Image.open(io.BytesIO(file)).size for file in content.files] == [(8, 8)]
    assert ("Profit by name" in content.text) != (content.unconverted == {"chart": 1})


@pytest.mark.parametrize("is_1904", [False, True])
def test_xlsx_report_keeps_values_and_notes(is_1904):
    content = read_spreadsheet(write_xlsx(fill_report, date_1904=is_1904), OFFICE["xlsx"])
    check_report(content)
    assert "Comment on Data!E6 by Reviewer: Check this loss" in content.text
    assert not content.unconverted


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("soffice"), reason="LibreOffice is not installed")
@pytest.mark.parametrize("extension", ["xls", "ods", "xlsx"])
def test_report_saved_by_libreoffice_keeps_values_and_notes(tmp_path, extension):
    (tmp_path / "report.xlsx").write_bytes(write_xlsx(fill_report))
    profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
    command = ["soffice", profile, "--headless", "--convert-to", extension, "--outdir", "saved"]
    subprocess.run([*command, "report.xlsx"], cwd=tmp_path, check=True, capture_output=True)
    data = (tmp_path / "saved" / f"report.{extension}").read_bytes()
    check_report(read_spreadsheet(data, OFFICE[extension]))


def fill_formulas(book, sheet):
    sheet.write_column("A1", [400, 600])
    sheet.write_formula("A3", "=SUM(A1:A2)")
    sheet.write_array_formula("B1:B2", "{=A1:A2*2}")
    sheet.write_formula("C1", "=A1+1")
    sheet.write_formula("C2", "=A2+9")


def test_placeholder_results_are_given_as_formulas():
    data = write_xlsx(fill_formulas)
    data = replace_in_archive(data, b"<f>A1+1", b'<f t="shared" si="0" ref="C1:C2">A1+1')
    text = read_text(replace_in_archive(data, b"<f>A2+9</f>", b'<f t="shared" si="0"/>'))
    assert "| 1 | 400 | {=A1:A2*2} [fills B1:B2] | =A1+1 |" in text
    assert "| 2 | 600 | [part of the array formula in B1:B2] | =A2+1 |" in text
    assert "| 3 | =SUM(A1:A2) |" in text


def test_zero_result_is_trusted_only_beside_computed_results():
    data = replace_in_archive(write_xlsx(fill_formulas), b' fullCalcOnLoad="1"', b"")
    assert "| 3 | =SUM(A1:A2) [saved result: 0] |" in read_text(data)
    data = replace_in_archive(data, b'"><f>A1+1</f><v>0', b'" t="e"><f>A1/0</f><v>#DIV/0!')
    assert "| 3 | 0 |" in read_text(data)
    assert "| #DIV/0! |" in read_text(data)


def test_formula_and_chart_without_cached_values():
    book, output = openpyxl.Workbook(), io.BytesIO()
    for row in [[17], [23], ["=A1+A2"]]:
        book.active.append(row)
    chart = BarChart()
    chart.add_data(Reference(book.active, 1, 1, 1, 2))
    book.create_chartsheet("Plot").add_chart(chart)
    book.save(output)
    cells, plot = read_text(output.getvalue()).split("## Sheet: Plot")
    assert "| 3 | =A1+A2 |" in cells
    assert "17" in plot and "23" in plot


def test_threaded_comment_copy_loses_its_boilerplate():
    text = (
        "[Threaded comment]\n\nLearn more: https://example.com/?linkid=870924\n\nComment:\n  Why?"
    )
    data = write_xlsx(lambda _, sheet: sheet.write_comment("B2", text, {"author": "tc={1}"}))
    assert read_text(data).endswith("\nComment on Data!B2: Why?\n")


def test_check_box_has_its_state_and_label():
    data = write_xlsx(lambda _, sheet: sheet.insert_button("B3", {"caption": "Insured"}))
    data = replace_in_archive(data, b'"Button">', b'"Checkbox"><x:Checked>1</x:Checked>')
    assert "Check box on Data!B3: ☑ Insured" in read_text(data)


@pytest.mark.parametrize("is_checked", [False, True])
def test_ods_check_box_has_its_state_and_label(is_checked):
    state = "checked" if is_checked else "unchecked"
    rows = f"""<of:forms><fo:checkbox fo:id="c" fo:label="Insured" fo:current-state="{state}"/>
    </of:forms><ta:table-row><ta:table-cell><dr:control dr:control="c"/></ta:table-cell>
    </ta:table-row>"""
    assert f"Data!A1: {'☐☑'[is_checked]} Insured" in read_text(write_ods(rows), "ods")


def test_sparse_sheets_stay_small():
    def fill_sparse(book, sheet):
        sheet.write("A1", 1)
        sheet.write("XFD1048576", 2)
        diagonal = book.add_worksheet()
        for index in range(500):
            diagonal.write(index, index, index)

    text = read_text(write_xlsx(fill_sparse))
    assert "| Row | A | XFD |" in text and "| 1048576 |  | 2 |" in text
    assert "| SF500 | 499 |" in text and len(text) < 10_000


@pytest.mark.parametrize("min_cell_bytes", [1, 10**6])
def test_cell_limit_names_sheet_count_and_limit(monkeypatch, min_cell_bytes):
    monkeypatch.setattr(workbook, "MAX_CELLS", 20)
    monkeypatch.setattr(f"{workbook.__package__}.xlsx._MIN_CELL_BYTES", min_cell_bytes)
    with pytest.raises(MediaLimitError, match=r"Sheet 'Data' .* 21 cells; the limit is 20\."):
        read_text(write_xlsx(lambda _, sheet: sheet.write_column("A1", range(21))))


def test_xls_keeps_signs_and_uncalculated_formulas():
    book, output = xlwt.Workbook(), io.BytesIO()
    sheet = book.add_sheet("Data")
    sheet.write(1, 1, -1200, xlwt.easyxf(num_format_str="#,##0.00;[Red]#,##0.00"))
    sheet.write(2, 1, xlwt.Formula("SUM(B1:B2)"))
    book.save(output)
    assert "| 2 | -1,200.00 |\n| 3 | =SUM(B1:B2) |" in read_text(output.getvalue(), "xls")


def pack_records(*records):
    """Pack each (type, *fields) as an xlsb record. A str field is a length and UTF-16 text."""
    data = b""
    for record_type, *fields in records:
        content = b"".join(
            struct.pack("<I", len(f)) + f.encode("utf-16-le") if isinstance(f, str) else f
            for f in fields
        )
        header = [record_type] if record_type < 128 else [record_type | 128, record_type >> 7]
        data += bytes([*(byte & 255 for byte in header), len(content)]) + content
    return data


def pack_name(name, *tokens, flags=0):
    formula = b"".join(tokens)
    header = struct.pack("<IBi", flags, 0, -1)
    return 39, header, name, struct.pack("<I", len(formula)), formula, struct.pack("<Ii", 0, -1)


XLSB_CELL = struct.pack("<BHIH", 0x3A, 0, 2, 2)
XLSB_RANGE = struct.pack("<BH2I2H", 0x3B, 0, 0, 8, 1, 0xC003)
XLSB_NAMES = [
    pack_name("Rate", XLSB_CELL),
    pack_name("Area", XLSB_RANGE),
    pack_name("Column", struct.pack("<BH2I2H", 0x3B, 0, 0, 2**20 - 1, 1, 1)),
    pack_name("Gross", b"\x43\1\0\0\0", struct.pack("<Bd", 0x1F, 1.19), b"\x05\x15\x13"),
    pack_name("Count", XLSB_RANGE, b"\x17\1\0x\0", struct.pack("<BH", 0x41, 346)),
    pack_name("Peak", XLSB_RANGE, b"\x1e\7\0", struct.pack("<BBH", 0x42, 2, 7)),
    pack_name("Deleted", b"\x3c" + bytes(8)),
    pack_name("External", struct.pack("<BHI", 0x39, 0, 1)),
    pack_name("Internal", XLSB_CELL, flags=1),
]


def write_xlsb(sheet=None):
    def format_relationships(**targets):
        prefix = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
        items = "".join(
            f'<Relationship Id="{kind}" Type="{prefix}/{kind}" Target="{target}"/>'
            for kind, target in targets.items()
        )
        namespace = "http://schemas.openxmlformats.org/package/2006/relationships"
        return f'<Relationships xmlns="{namespace}">{items}</Relationships>'

    parts = {
        "_rels/.rels": format_relationships(officeDocument="xl/workbook.bin"),
        "xl/_rels/workbook.bin.rels": format_relationships(
            worksheet="1.bin", styles="styles.bin", person="people.xml"
        ),
        "xl/_rels/1.bin.rels": format_relationships(comments="notes.bin", threadedComment="t.xml"),
        "xl/people.xml": '<personList><person id="p" displayName="Ada"/></personList>',
        "xl/t.xml": '<comments><threadedComment ref="B3" personId="p"><text>Why?</text>'
        "</threadedComment></comments>",
        "xl/notes.bin": pack_records(
            *((632, "tc={1}"), (632, "Ben")),
            *((635, struct.pack("<5I", 0, 2, 2, 1, 1)), (637, b"\0", "Copy of the thread")),
            *((635, struct.pack("<5I", 1, 2, 2, 2, 2)), (637, b"\0", "Estimate")),
        ),
        "xl/workbook.bin": pack_records(
            *((131,), (143,), (156, struct.pack("<II", 0, 1), "worksheet", "Data"), (144,)),
            *((353,), (357,), (362, struct.pack("<IIii", 1, 0, 0, 0)), (354,)),
            *(*XLSB_NAMES, (132,)),
        ),
        "xl/styles.bin": pack_records(
            (44, struct.pack("<H", 164), "0.00;[Red]0.00"),
            (617, struct.pack("<I", 2)),
            (47, bytes(16)),
            (47, struct.pack("<HH12x", 0, 164)),
            (507, struct.pack("<4xHHHB", 1, 28, 5, 1)),
            (507, struct.pack("<4xHHHBHHB", 2, 28, 5, 1, 29, 5, 1)),
        ),
        "xl/1.bin": sheet
        or pack_records(
            (0, struct.pack("<I7xB5x", 2, 0x10)),
            (6, struct.pack("<II", 1, 0), "Loss"),
            (2, struct.pack("<IIi", 2, 1, -1250 << 2 | 3)),
            (5, struct.pack("<IId", 3, 1, 0.125)),
            (3, struct.pack("<IIB", 4, 0, 7)),
            (7, struct.pack("<III", 5, 0, 9)),
            *((463, struct.pack("<8xI", style)) for style in (0, 1)),
            (64, struct.pack("<4x5I", 1, 2, 2, 2, 3), "", "", "Unit", "In euros"),
            (1043,),
        ),
    }
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return output.getvalue()


def test_xlsb_keeps_signs_precision_and_errors():
    assert "| 3 (hidden) | Loss | -12.50 | 0.13 [0.125] | #DIV/0! |" in read_text(write_xlsb())


def test_xlsb_has_defined_names_and_notes():
    content = read_spreadsheet(write_xlsb(), OFFICE["xlsx"])
    assert content.text.rstrip().split("\n\n")[-4:] == [
        "Input message on Data!C3:D3: Unit In euros",
        "Comment on Data!B3 by Ada: Why?",
        "Comment on Data!C3 by Ben: Estimate",
        "Defined names:\n- Rate = Data!$C$3\n- Area = Data!$B$1:D9\n- Column = Data!$B:$B\n"
        '- Gross = -(Rate*1.19)\n- Count = COUNTIF(Data!$B$1:D9,"x")\n'
        "- Peak = MAX(Data!$B$1:D9,7)\n- Deleted = #REF!\n- External = [not converted]",
    ]
    assert content.unconverted == {
        "formula of a defined name": 1,
        "cell with missing text": 1,
        "conditional number format or strikethrough": 1,
        "sparkline": 1,
    }


def write_ods(rows, manifest="<manifest/>"):
    namespaces = " ".join(
        f'xmlns:{name[:2]}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text", "form", "drawing")
    )
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w") as archive:
        archive.writestr("META-INF/manifest.xml", manifest)
        table = f'<ta:table ta:name="Data">{rows}</ta:table>'
        archive.writestr("content.xml", f"<of:document {namespaces}>{table}</of:document>")
    return output.getvalue()


def test_ods_keeps_signs_formulas_and_repeated_rows():
    rows = """<ta:table-row ta:number-rows-repeated="1000000"><ta:table-cell/></ta:table-row>
    <ta:table-row ta:number-rows-repeated="2">
    <ta:table-cell of:value-type="float" of:value="-1200"><te:p>1,200.00</te:p></ta:table-cell>
    <ta:table-cell of:value-type="float" of:value="1200"><te:p>1.200</te:p></ta:table-cell>
    <ta:table-cell ta:formula="of:=SUM([.A1:.B1])"/></ta:table-row>"""
    text = read_text(write_ods(rows), "ods")
    assert "| 1000002 | -1,200.00 | 1.200 [1200] | =SUM(A1:B1) |" in text


def test_ods_rejects_excess_repeated_cells_and_encryption():
    rows = """<ta:table-row ta:number-rows-repeated="1000000">
    <ta:table-cell ta:number-columns-repeated="1000"><te:p>x</te:p></ta:table-cell>
    </ta:table-row>"""
    with pytest.raises(MediaLimitError, match="1,000,000,000 cells"):
        read_text(write_ods(rows), "ods")
    with pytest.raises(InvalidMediaError, match="encrypted"):
        read_text(write_ods("", "<manifest><encryption-data/></manifest>"), "ods")


def test_xlsb_and_ots_are_detected_from_their_bytes():
    def add_entry(data, name, content):
        archive = zipfile.ZipFile(io.BytesIO(data))
        return make_zip({name: content} | {key: archive.read(key) for key in archive.namelist()})

    main_type = "application/vnd.ms-excel.sheet.binary.macroEnabled.main"
    types = f'<Types><Default Extension="bin" ContentType="{main_type}"/></Types>'
    assert "| -12.50 |" in convert_file(add_entry(write_xlsb(), "[Content_Types].xml", types)).text
    ods = write_ods("<ta:table-row><ta:table-cell><te:p>Rent</te:p></ta:table-cell></ta:table-row>")
    assert "| Rent |" in convert_file(add_entry(ods, "mimetype", f"{OFFICE['ods']}-template")).text
