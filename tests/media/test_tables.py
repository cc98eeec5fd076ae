"""SQL over tables gives exact sums, reports its assumptions and reads nothing else."""

import io
from datetime import datetime

import duckdb
import pytest
import xlsxwriter

from foveate import InvalidMediaError
from foveate.core.attachments import MediaRef
from foveate.media import tables
from foveate.media.formats import OFFICE


def build_database(content, media_type="text/csv"):
    data = content.encode() if isinstance(content, str) else content
    ref = MediaRef("0" * 64, media_type, len(data), "document")
    assert tables.is_table(media_type)
    return tables.build_database(data, ref)


def query_rows(database, sql):
    lines = tables.run_query(database, sql).split("\n\n")[0].splitlines()[2:]
    return [line[2:-2].split(" | ") for line in lines]


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ("name,amount\nA,1200.10\nB,-0.20\nC,34.60\n", ""),
        ("name;amount\r\nA;1.200,10\r\nB;-0,20\r\nC;34,6\r\n", ""),
        ("sep=|\nname|amount\nA|1'200.10\nB|0.20-\nC|+34.60", ""),
        ("name\tamount\nA\t1\u202f200,10 €\nB\t−0,20 €\nC\t34,60 €", "is in €"),
        ('name, amount\nA, "$1,200.10"\nB, ($0.20)\nC, $34.60\n', "is in $"),
        ("amount\n1200,10\n-0,20\n34,60\n", ""),
        ("name,amount\nA,1200.10\nB,0.20 CR\nC,34.60 DR", "read as negative (line 3)"),
        ("Ledger, 2024\n\nname,amount\nA,1200.10\nB,-0.20\nC,34.60", "above the header (line 1)"),
        ("Ledger,,\nNo:,7,\nname,x,amount\nA,,1200.10\nB,,-.20\nC,,34.60", "header (lines 1, 2)"),
        ("name,amount\nA,1200.10\n,\nB,-0.20\nC,34.60\n\n", "blank lines (line 3)"),
        ('name,amount\n"A\nZ",1200.10\n\nB,-0.20\nC,34.60', "blank lines (line 4)"),
        ("name,amount\nA,1200.10\nB,-0.20\nC,34.60\nTotal,1234.50", "totals row (line 5)"),
        ("name,amount\nA,1200.10\nB,-0.20\nC,34.60\n,1234.50", "totals row (line 5)"),
        (
            "name,amount\nA,1200.10\nB,-0.20\nEast total,1199.90\nC,34.60\nWest total,34.60\n"
            "Grand Total,1234.50\nPrinted by the bank,",
            "totals row (lines 4, 6, 7)",
        ),
        ("name,city,amount\nA,X,1200.10\nB,Y,-0.20\nTotal Wine,Z,34.60", ""),
        ("id,note,amount\n1,a,1200.10\n2,b,-0.20\n3,,34.60", ""),
        ("name,amount\nA,1200.10\nTotal,-0.20\nC,34.60", "may be a total"),
        ("name,amount\nA,1200.10\nname,amount\nB,-0.20\nC,34.60", "repeated header (line 3)"),
        ("name,amount\nA,1200.10\nB,-0.20\nD, Inc,5\nC,34.60", "sums omit it (line 4)"),
        ("name,amount\nA,1200.10\nB,pending\nC,34.40", 'see "amount_text" (line 3)'),
        ("name,amount\nA,1200.10\nB,N/A\nC,34.40", "such as N/A (line 3)"),
        ("name,amount\n,(EUR)\nA,１２００．１０\nB,-0.20\nC,34.60", "units: amount (EUR) (line 2)"),
        (",name,Name,amount,\n1,A,a,1200.10,\n2,B,b,-0.20,\n3,C,c,34.60,", ""),
    ],
)
def test_saved_csv_gives_exact_sum(content, warning):
    database, sql = build_database(content), "SELECT count(*), sum(amount) FROM data"
    assert query_rows(database, sql) == [["3", "1234.50"]]
    result = tables.run_query(database, sql)
    assert warning in result if warning else "Warnings" not in result


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("zip,n\n00501,1\n10001,2", '"zip" VARCHAR, "n" BIGINT'),
        ('id,ok\n="007",true\n="8",FALSE', "| 007 | true |"),
        ("a,A,\n1,2,3", '"a" BIGINT, "A_2" BIGINT, "column_3" BIGINT'),
        ("A,1\nB,2", "No header was found"),
        ("region,2023,2024\nEast,5,9", '"2023" BIGINT'),
        ("name,Q1,\n,net,tax\nA,1,2", '"Q1 net" BIGINT, "Q1 tax" BIGINT'),
        ("n;x\nA;1.234\nB;5", "ambiguous decimal separator: '1.234' was read as 1234 (line 2)"),
        ("n,x\nA,1.234\nB,5", "ambiguous decimal separator: '1.234' was read as 1.234 (line 2)"),
        ("n,day\nA,01/02/2024\nB,03/03/2024", "ambiguous date order, such as '01/02/2024'"),
        ("n,day\nA,01/02/2024\nB,13/02/2024", "| A | 2024-02-01 |"),
        ('n,day\nA,"Jan 2, 2024"\nB,3-Feb-24', "| B | 2024-02-03 |"),
        ("n,at\nA,2024-01-02T01:00:00+02:00", "2024-01-01T23:00:00"),
        ("n,x\nA,$5\nB,€6", 'group by "x_currency"'),
        ("n,x\nA,7.5%", "| A | 0.075 |"),
        ('n,x\nA,1\n"B,2\nC,3\n', "quote is unclosed (line 3)"),
        ("n,x\n", '0 rows: "n" VARCHAR'),
    ],
)
def test_description_has_types_and_assumptions(content, expected):
    assert expected in tables.describe_database(build_database(content))


def test_guessed_encoding_is_reported():
    database = build_database("name;price\nCrème brûlée à emporter;3,50".encode("cp1252"))
    assert query_rows(database, "SELECT price FROM data") == [["3.50"]]
    assert "The encoding was guessed" in tables.describe_database(database)


def test_json_lines_are_flattened_and_invalid_lines_reported():
    content = '{"id":"007","pay":{"net":0.1}}\n{broken\n{"pay":{"net":0.2},"tags":[1.5]}\n'
    database = build_database(content, "application/jsonl")
    sql = 'SELECT min(id), sum("pay.net"), min(tags) FROM data'
    assert query_rows(database, sql) == [["007", "0.3", "[1.5]"]]
    assert "Skipped invalid JSON (line 2)" in tables.run_query(database, sql)


def test_parquet_has_exact_sums_and_converts_to_text(tmp_path):
    duckdb.sql(
        "SELECT 0.1::DOUBLE amount, {'to': ['a@example.com']} mail, 'x'::BLOB photo, "
        "TIMESTAMPTZ '2024-01-02 03:00:00Z' sent, NULL::INT n FROM range(3)"
    ).write_parquet(str(tmp_path / "a.parquet"))
    data = (tmp_path / "a.parquet").read_bytes()
    database = build_database(data, tables.PARQUET)
    assert query_rows(database, "SELECT sum(amount) FROM data") == [["0.30"]]
    assert tables.list_text_values(database)["mail"] == ['{"to":["a@example.com"]}']
    content = tables.read_parquet_document(data)
    assert '3 rows: "amount" DECIMAL(18,2)' in content.text
    assert "| [binary] | 2024-01-02T03:00:00 |  |" in content.text
    assert content.unconverted == {"binary column": 1}


def test_workbook_has_one_table_for_each_sheet():
    output = io.BytesIO()
    with xlsxwriter.Workbook(output, {"default_date_format": "dd/mm/yy"}) as book:
        sheet = book.add_worksheet("Q1 Sales")
        sheet.write("B1", "Sales report")
        sheet.write_row("B3", ["team", "zip", "day", "amount"])
        sheet.merge_range("B4:B5", "East", book.add_format())
        sheet.write_column("C4", [501, 502], book.add_format({"num_format": "00000"}))
        sheet.write_column("D4", [datetime(2024, 1, 2), datetime(2024, 1, 3)])
        sheet.write_column("E4", [1.234, 1234.56 - 1234.5])
        sheet.write_row("B6", ["Total", None, None, "=SUM(E4:E5)"])
        teams = book.add_worksheet("Teams")
        teams.write_column("A1", ["team", "East"])
        book.add_worksheet("Empty")
    database = build_database(output.getvalue(), OFFICE["xlsx"])
    sql = 'SELECT min(zip), max(day), sum(amount) FROM "q1 sales" JOIN Teams USING (team)'
    assert query_rows(database, sql) == [["00501", "2024-01-03", "1.294"]]
    assert "totals row (row 6)" in tables.run_query(database, sql)


@pytest.fixture(scope="module")
def people():
    return build_database("name,phone,age\nAda,4155550123,36\nBen,4155550124,41\n")


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("SELECT count(*) FROM data;", "2"),
        ("SELECT #3 FROM data", "36"),
        ("SELECT c FROM data t(a, b, c)", "36"),
        ("SELECT len(json_keys(to_json(t))) FROM data t", "3"),
        ("SELECT name.upper() FROM data WHERE age > 40", "BEN"),
        ("WITH t AS (SELECT age FROM data) SELECT age, age FROM t ORDER BY 1 DESC", "41"),
        ("SELECT count(*) FROM (DESCRIBE data)", "3"),
        ("SELECT count(*) FROM (SUMMARIZE data)", "3"),
    ],
)
def test_query_loads_every_column_that_it_uses(people, sql, expected):
    assert query_rows(people, sql)[0][0] == expected


def test_truncation_is_reported(people):
    assert "truncated after 1 rows" in tables.run_query(people, "FROM data", max_rows=1)
    assert "truncated" not in tables.run_query(people, "FROM data", max_rows=2)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT nme FROM data",
        "SELEC 1",
        "",
        "FROM '{file}'",
        "WITH \"{file}\" AS (FROM '{file}') FROM '{file}'",
        "FROM read_csv('{file}')",
        "COPY data TO '{file}'",
        "ATTACH '{file}.db'",
        "LOAD json",
        "SET threads = 2",
        "SELECT 1; SELECT 2",
        "DELETE FROM data",
        "SELECT current_setting('threads')",
        "SELECT ('threads').current_setting()",
        "FROM duckdb_settings()",
        "WITH pg_settings AS (FROM pg_settings) FROM pg_settings",
        "WITH threads AS (SELECT 1) FROM (SHOW threads)",
        "FROM query('SELECT 1')",
    ],
)
def test_invalid_or_forbidden_query_lists_the_columns(people, tmp_path, sql):
    file = tmp_path / "other.csv"
    file.write_text("a\n1\n")
    with pytest.raises(InvalidMediaError, match='"name" VARCHAR, "phone" BIGINT') as error:
        tables.run_query(people, sql.format(file=file))
    assert error.value.reason == "selection"
    assert list(tmp_path.iterdir()) == [file] and file.read_text() == "a\n1\n"


def test_masked_values_cannot_be_recovered(people):
    values = tables.list_text_values(people)
    assert values["phone"] == ["4155550123", "4155550124"]
    assert values[""] == ["data", "name", "phone", "age"]
    masked = tables.map_text_values(people, {"4155550123": "[PHONE]", "Ada": "[NAME]"})
    sql = "SELECT reverse(name), substr(phone, 1, 4), age + 1 FROM data"
    assert query_rows(masked, sql) == [["]EMAN[", "[PHO", "37"], ["neB", "4155", "42"]]


def test_first_row_with_thousands_of_digits_is_data():
    description = tables.describe_database(build_database(f"{'1' * 5000},2\n3,4\n5,6\n"))
    assert "No header was found" in description
