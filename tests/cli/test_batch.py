import csv
import json
import os
import re
import signal
import threading
from collections import Counter

import pytest
from PIL import Image

from foveate.cli.batch_rows import _format_cell
from tests.media import samples
from tests.support.fake_server import ErrorReply, StalledReply

SCHEMA = {
    "type": "object",
    "properties": {"seller": {"type": "string"}, "total": {"type": "number"}, "status": {}},
}


def read_rows(foveate, name="rows.jsonl"):
    lines = (foveate.directory / name).read_text().splitlines()
    rows = {row["file"]: row for row in map(json.loads, lines)}
    assert len(rows) == len(lines)
    return rows


def write_files(foveate, contents_by_name):
    for name, content in contents_by_name.items():
        (foveate.directory / name).parent.mkdir(parents=True, exist_ok=True)
        (foveate.directory / name).write_text(content)


def test_each_input_has_one_row_and_failures_set_the_exit_code(foveate):
    names = ["in/a.txt", "in/sub/b.txt", "in/.hidden", "in/.git/c.txt", "[1].txt"]
    write_files(foveate, dict.fromkeys(names, "text") | {"in/empty.png": ""})
    paths = ["in", "in/a.txt", "*.jpg", "[1].txt", "missing.pdf"]
    result = foveate("batch", "What?", *paths, "-o", "rows.jsonl", exit_code=1)
    rows = read_rows(foveate)
    assert {name.replace(os.sep, "/"): row["status"] for name, row in rows.items()} == {
        "in/a.txt": "success",
        "in/sub/b.txt": "success",
        "photo.jpg": "success",
        "[1].txt": "success",
        "in/empty.png": "error",
        "missing.pdf": "error",
    }
    assert (rows["photo.jpg"]["answer"], rows["photo.jpg"]["error"]) == ("ok", None)
    assert rows["photo.jpg"]["cost_usd"] > 0
    assert result.stdout == ""
    assert "missing.pdf: " in result.stderr
    assert "error: 2 of 6 files failed" in result.stderr


def test_repeated_command_sends_only_unfinished_files(foveate):
    (foveate.directory / "large.png").unlink()
    command = ("batch", "What?", ".", "-o", "rows.jsonl", "--concurrency", "1")
    foveate.set_replies("first", ErrorReply(401, "Invalid key."), "second")
    foveate(*command, exit_code=1)
    assert "2 rows (1 from an earlier call)" in foveate(*command).stderr
    assert [row["answer"] for row in read_rows(foveate).values()] == ["first", "second"]
    assert len(foveate.server.requests) == 3
    foveate(*command, "--system", "Be brief.")
    assert len(foveate.server.requests) == 5


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " \n=1", "\uff1d1"])
def test_csv_has_schema_columns_and_no_formulas(foveate, text):
    write_files(foveate, {"schema.json": json.dumps(SCHEMA), "=a.txt": "text"})
    foveate.set_replies(json.dumps({"seller": text, "total": -2.5, "status": ["é"]}))
    foveate("batch", "What?", "=a.txt", "--schema", "schema.json", "-o", "rows.csv")
    with open(foveate.directory / "rows.csv", encoding="utf-8-sig", newline="") as file:
        (row,) = csv.DictReader(file)
    assert list(row.items())[:6] == [
        ("file", "'=a.txt"),
        ("status", "success"),
        ("seller", f"'{text}"),
        ("total", "-2.5"),
        ("output.status", '["é"]'),
        ("error", ""),
    ]


def test_csv_prefixes_only_text_that_a_spreadsheet_would_alter():
    for text in "00123", "1-2", "3/4", "1E5", "1.10", "1" * 16, "MARCH1", "9:30 pm", "(5)", "true":
        assert _format_cell(text) == f"'{text}"
    for text in "", "42", "2.5", "2026-01-05", "INV-001", "May", "1.pdf", "12 Main Street":
        assert _format_cell(text) == text


def test_max_cost_stops_the_batch_and_a_larger_limit_resumes(foveate):
    command = ("batch", "What?", "photo.jpg", "-o", "rows.jsonl", "--max-cost")
    assert "--max-cost stopped 1 file" in foveate(*command, "0.00001", exit_code=1).stderr
    assert foveate.server.requests == []
    foveate(*command, "1")
    assert read_rows(foveate)["photo.jpg"]["status"] == "success"


def test_terminal_displays_progress_and_cost(foveate):
    screen = foveate.run_on_terminal("batch", "What?", "photo.jpg", "-o", "rows.jsonl")
    assert re.search(r"\$0\.\d+, 0 failed.*1/1", screen)


def test_invalid_command_preserves_the_output_file(foveate):
    write_files(foveate, {"rows.csv": "earlier", "schema.json": '{"type": "text"}'})
    for arguments, expected in [
        (["photo.jpg", "report.pdf"], "The question comes first"),
        (["What?", "rows.csv", "photo.jpg"], "also an input"),
        (["What?", "-"], "stdin"),
        (["What?", "photo.jpg", "--schema", "schema.json"], "JSON Schema is invalid"),
        (["What?", "photo.jpg", "--schema", "rows.csv"], "must name a JSON file"),
    ]:
        assert expected in foveate.expect_error("batch", *arguments, "-o", "rows.csv")
    assert (foveate.directory / "rows.csv").read_text() == "earlier"


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_interrupted_batch_repeats_no_finished_request(foveate):
    input_directory = foveate.directory / "in"
    input_directory.mkdir()
    for index in range(50):
        image = Image.new("RGB", (64, 64), (index, 0, 0))
        image.save(input_directory / f"file{index}.png")
        (input_directory / f"file{index}.pdf").write_bytes(samples.make_pdf([f"Page {index}"]))
        (input_directory / f"file{index}.csv").write_text(f"a,b\n{index},1\n")
        (input_directory / f"file{index}.html").write_text(f"<html><p>{index}</p></html>")
    answered_names, stalled_requests, lock = Counter(), threading.Semaphore(0), threading.Lock()

    def reply_until_limit(request):
        with lock:
            if answered_names.total() >= answer_limit:
                stalled_requests.release()
                return StalledReply()
            name = re.search(r"file\d+\.\w+", json.dumps(request.json))[0]
            answered_names[name] += 1
            return name

    foveate.server.replies = reply_until_limit
    command = ("batch", "What?", "in", "-o", "rows.jsonl")
    for answer_limit, signal_number, exit_code in (
        (60, signal.SIGINT, 130),
        (130, signal.SIGKILL, -signal.SIGKILL),
    ):
        with foveate.start_process(*command) as process:
            # Once all 8 slots are stalled, every answered request has been stored and written.
            assert all(stalled_requests.acquire(timeout=120) for _ in range(8))
            process.send_signal(signal_number)
            assert b"Traceback" not in process.communicate()[1]
        assert process.returncode == exit_code
        assert len(read_rows(foveate)) == answer_limit
    answer_limit = 1000
    foveate(*command)
    rows = read_rows(foveate)
    assert all(row["answer"] == os.path.basename(name) for name, row in rows.items())
    assert len(rows) == len(answered_names) == answered_names.total() == 200
