"""Generates a typical file of each document format, in a small and a ten-times size.

LibreOffice writes the formats that have no Python writer. A format is omitted if its component
(Writer, Calc or Impress) is not installed.
"""

import io
import json
import random
import shutil
import struct
import subprocess
from email.message import EmailMessage
from pathlib import Path

import docx
import openpyxl
import pptx
from arro3 import core as arrow
from arro3.io import write_parquet

from tests.attachments.large_samples import make_contract, make_ledger
from tests.media.office_samples import save_document
from tests.media.samples import make_epub, make_zip
from tests.media.test_spreadsheets import pack_records, write_xlsb

SCALES = (1, 10)
_WORDS = ("order", "depot", "invoice", "quarter", "delivery", "margin", "contract", "supplier")
_LIBREOFFICE_EXPORTS = {
    "docx": ("doc", "odt", "rtf"),
    "xlsx": ("xls", "ods"),
    "pptx": ("ppt", "odp"),
}


def make_sentence(rng, word_count):
    return " ".join(rng.choices(_WORDS, k=word_count)) + f" {rng.randrange(10_000)}. "


def make_rows(row_count):
    """Return a header and `row_count` rows of two texts and eight numbers."""
    rng, rows = random.Random(0), [[f"Column {letter}" for letter in "ABCDEFGHIJ"]]
    for _ in range(row_count):
        numbers = [round(rng.uniform(-999, 999), 2) for _ in range(8)]
        rows.append([make_sentence(rng, 1), make_sentence(rng, 2), *numbers])
    return rows


def make_docx(page_count):
    rng, report = random.Random(0), docx.Document()
    for number in range(page_count):
        report.add_heading(make_sentence(rng, 3))
        for _ in range(8):
            paragraph = report.add_paragraph()
            for index in range(4):
                paragraph.add_run(make_sentence(rng, 12)).bold = index == 2 or None
        for row in report.add_table(5, 4).rows if number % 2 else ():
            for cell in row.cells:
                cell.text = make_sentence(rng, 1)
    return save_document(report)


def make_pptx(slide_count):
    rng, deck = random.Random(0), pptx.Presentation()
    for _ in range(slide_count):
        slide = deck.slides.add_slide(deck.slide_layouts[1])
        slide.shapes.title.text = make_sentence(rng, 3)
        slide.placeholders[1].text = "\n".join(make_sentence(rng, 8) for _ in range(5))
        slide.notes_slide.notes_text_frame.text = make_sentence(rng, 30)
    return save_document(deck)


def make_xlsx(row_count):
    book = openpyxl.Workbook()
    for row in make_rows(row_count):
        book.active.append(row)
    return save_document(book)


def make_xlsb(row_count):
    records = []
    for row_index, row in enumerate(make_rows(row_count)):
        records.append((0, struct.pack("<I13x", row_index)))
        for column_index, value in enumerate(row):
            position = struct.pack("<II", column_index, 0)
            is_text = isinstance(value, str)
            records.append(
                (6, position, value) if is_text else (5, position + struct.pack("<d", value))
            )
    return write_xlsb(b"".join(map(pack_records, records)))


def make_parquet(row_count):
    names, *rows = make_rows(row_count)
    types = [arrow.DataType.string()] * 2 + [arrow.DataType.float64()] * 8
    columns = list(map(arrow.Array, map(list, zip(*rows, strict=True)), types))
    write_parquet(arrow.Table.from_arrays(columns, names=names), output := io.BytesIO())
    return output.getvalue()


def make_json_lines(row_count):
    names, *rows = make_rows(row_count)
    return "\n".join(json.dumps(dict(zip(names, row, strict=True))) for row in rows).encode()


def make_sections(section_count):
    rng, sections = random.Random(0), []
    for _ in range(section_count):
        paragraphs = (
            f'<p>{make_sentence(rng, 30)}<b>{make_sentence(rng, 5)}</b><span class="note">'
            f'{make_sentence(rng, 12)}</span><a href="/terms">Terms</a></p>'
            for _ in range(8)
        )
        sections.append(f"<div><h2>{make_sentence(rng, 3)}</h2>{''.join(paragraphs)}</div>")
    return "".join(sections)


def make_html(body):
    style = (
        "div p .note, div > p > .note {text-decoration: line-through} "
        "tr .amount {vertical-align: top} table tr td {display: table-cell} tr + tr {top: 0}"
    )
    return f"<!doctype html><html><style>{style}</style><body>{body}</body></html>".encode()


def make_html_table(row_count):
    rows = (
        f'<tr><td>{name}</td><td><a href="/orders">{order}</a></td>'
        f'<td class="amount">{amount}</td></tr>'
        for name, order, amount, *_ in make_rows(row_count)
    )
    return make_html(f"<table>{''.join(rows)}</table>")


def make_email(attachment_count):
    rng, message = random.Random(0), EmailMessage()
    message["From"], message["To"], message["Subject"] = "a@example.com", "b@example.com", "Orders"
    message.set_content(make_sentence(rng, 200))
    for number in range(attachment_count):
        content = make_sentence(rng, 2000).encode()
        message.add_attachment(content, "text", "plain", filename=f"{number}.txt")
    return message.as_bytes()


def make_archive(member_count):
    rng = random.Random(0)
    return make_zip({f"{number}.txt": make_sentence(rng, 2000) for number in range(member_count)})


def make_notebook(cell_count):
    rng, cells = random.Random(0), []
    for number in range(cell_count // 2):
        output = {"output_type": "stream", "name": "stdout", "text": [make_sentence(rng, 40)]}
        code = {"source": [f"report({number})"], "outputs": [output], "execution_count": number}
        cells.append({"cell_type": "markdown", "source": [make_sentence(rng, 60)], "metadata": {}})
        cells.append({"cell_type": "code", "metadata": {}, **code})
    return json.dumps({"nbformat": 4, "nbformat_minor": 4, "metadata": {}, "cells": cells}).encode()


# Each value is the count in the small file, the unit of that count, and the generator.
FORMATS = {
    "docx": (20, "pages", make_docx),
    "xlsx": (1000, "rows", make_xlsx),
    "xlsb": (1000, "rows", make_xlsb),
    "pptx": (20, "slides", make_pptx),
    "pdf": (20, "pages", lambda count: make_contract(count, 1)),
    "epub": (20, "pages", lambda count: make_epub(make_sections(count))),
    "html": (20, "pages", lambda count: make_html(make_sections(count))),
    "htm": (2000, "rows", make_html_table),
    "csv": (10_000, "rows", lambda count: make_ledger(count)[0]),
    "jsonl": (1000, "rows", make_json_lines),
    "parquet": (1000, "rows", make_parquet),
    "eml": (5, "attachments", make_email),
    "zip": (20, "members", make_archive),
    "ipynb": (100, "cells", make_notebook),
}


def write_documents(directory):
    """Return the paths of the small and the ten-times file, by a description of the small one."""
    documents = {}
    for extension, (count, unit, make_file) in FORMATS.items():
        paths = [Path(directory, f"{scale}.{extension}") for scale in SCALES]
        for path, scale in zip(paths, SCALES, strict=True):
            path.write_bytes(make_file(count * scale))
        documents[f"{extension}, {count:,} {unit}"] = paths
        for export in _LIBREOFFICE_EXPORTS.get(extension, ()) if shutil.which("soffice") else ():
            if exported := _export_files(paths, export):
                documents[f"{export}, {count:,} {unit}"] = exported
    return documents


def _export_files(paths, extension):
    directory = paths[0].parent
    # A separate profile prevents the request from being passed to a running instance.
    profile = f"-env:UserInstallation={(directory / 'profile').as_uri()}"
    command = ["soffice", profile, "--headless", "--convert-to", extension, "--outdir", directory]
    subprocess.run([*command, *paths], capture_output=True)
    exported = [path.with_suffix(f".{extension}") for path in paths]
    return exported if all(map(Path.exists, exported)) else None
