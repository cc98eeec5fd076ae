"""Compares the fidelity and the speed of document conversion with markitdown and kreuzberg.

    uv venv /tmp/peers && uv pip install -p /tmp/peers "markitdown[all]" kreuzberg
    python -m benchmarks.conversion /tmp/peers/bin/python

Fidelity is the number of files in ../shared/file-cases whose text has the expected values, in any
notation. Speed is the median CPU time, over all threads, from bytes in memory to Markdown in a warm
process. For foveate it excludes the worker round trip. A dash marks an unsupported format.
"""

import io
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SHARED = Path(__file__).resolve().parents[2] / "shared"
MAX_REPEAT_COUNT, MAX_REPEAT_SECONDS = 5, 0.6
# Every pattern must match the text, after whitespace is collapsed and emphasis is removed.
CASES = {
    "docx_symbol_characters.docx": ["50 [µμ]g", "[−-]20 C", "5±1 mm"],
    "docx_legacy_form_fields.docx": [r"(☐|\[ \]) ?Yes ?(☑|☒|\[x\]) ?No", "Plan: Premium"],
    "docx_alt_chunk.docx": ["Inspection report", "the valve failed at 12 bar"],
    "docx_tracked_changes.docx": ["(del|~~|--).{0,25}30.{0,35}90", "The supplier is liable"],
    "docx_comment_anchor.docx": ["Buyer", r"in May\.(?:(?!warranty).)*We cannot accept this"],
    "xlsx_red_negative.xlsx": [r"Feb[ |]+-1,?200"],
    "xlsx_placeholder_zero.xlsx": [r"1,?000|SUM\(B2:B3\)"],
    "xlsx_offset_references.xlsx": [r"\| D\b|[A-C]\d:[D-Z]\d", r"\| 5 \||[A-C]\d:[D-Z]\d"],
    "xlsx_merged_cells.xlsx": [r"East[^|]*\| Ben|A2:A3|rowspan"],
    "pptx_scatter_chart.pptx": [r"1\.5\D+17", r"2\.5\D+23"],
    "pptx_slide_boundaries.pptx": [r"(?i)slide\D*2.{0,20}hidden", r"(?i)notes\W+Do not mention"],
    "pdf_filled_form.pdf": [
        r"Buyer:\W*Ada",
        r"Seller:\W*Ben",
        r"(☑|☒|\[x\]) ?Express|Express\W*(☑|☒|\[x\]|checked)",
    ],
    "pdf_superscript.pdf": [r"10(\^\W?6|⁶|<sup>6)", r"250(\^\W?1|¹|<sup>1)"],
    "pdf_sparse_table.pdf": [r"A \| 250[.0]* \| \|", r"B \| \| 250"],
    "pdf_xfa_form.pdf": ["7310"],
    "pdf_portfolio.pdf": [r"(?i)invoice.*\d{3}"],
    "html_borderless_table.html": [r"A \| 250[.0]* \| \|", r"B \| \| 250"],
    "html_css_strikethrough.html": ["~~70~~ 60"],
}


def make_converter(library):
    """Return a function from the bytes and the path of a file to its text."""
    if library == "markitdown":
        from markitdown import MarkItDown

        converter = MarkItDown()
        return lambda data, path: (
            converter.convert_stream(io.BytesIO(data), file_extension=path.suffix).markdown
        )
    if library == "kreuzberg":
        import kreuzberg

        config = kreuzberg.ExtractionConfig(use_cache=False, output_format="markdown")
        types = {}

        def convert_with_kreuzberg(data, path):
            if path not in types:
                types[path] = kreuzberg.detect_mime_type_from_path(str(path))
            return kreuzberg.extract_bytes_sync(data, types[path], config).content

        return convert_with_kreuzberg
    from foveate import attach
    from foveate.media import inspect_attachment
    from foveate.media.converters.documents import read_document
    from tests.media.samples import TEXT_ONLY, convert_file

    def convert_with_foveate(data, path):
        if path.suffix == ".pdf":
            return convert_file(data, TEXT_ONLY, name=path.name).text
        content = read_document(data, ref := inspect_attachment(attach(data, name=path.name)))
        if content.members:  # Members are converted when the pages are numbered.
            return convert_file(data, TEXT_ONLY, name=ref.name).text
        return content.text

    return convert_with_foveate


def is_faithful(convert, path):
    try:
        text = convert(path.read_bytes(), path)
    except Exception:
        return False
    text = " ".join(text.replace("*", "").replace("\\", "").split())
    return all(re.search(pattern, text) for pattern in CASES[path.name])


def measure_cpu_seconds(convert, path):
    """Return the median after one warm-up, or None if the library cannot read the format."""
    data, timings = path.read_bytes(), []
    while len(timings) <= MAX_REPEAT_COUNT and sum(timings) < MAX_REPEAT_SECONDS:
        start = time.process_time()
        try:
            text = convert(data, path)
        except Exception:
            return None
        timings.append(time.process_time() - start)
        # A library may return an unknown format's source as plain text.
        if not text.strip() or text.startswith("{\\rtf"):
            return None
    return statistics.median(timings[1:] or timings)


def measure_library(library, *sample_paths):
    convert = make_converter(library)
    cases = [SHARED / "file-cases" / name for name in CASES]
    return {
        "faithful": {path.name: is_faithful(convert, path) for path in cases if path.exists()},
        "seconds": [measure_cpu_seconds(convert, Path(path)) for path in sample_paths],
    }


def main(peer_python):
    from benchmarks.documents import write_documents
    from benchmarks.harness import format_ms, print_header, print_row

    results = {}
    with tempfile.TemporaryDirectory() as directory:
        documents = write_documents(directory)
        small_paths, large_paths = zip(*documents.values(), strict=True)
        for library in ("foveate", "kreuzberg", "markitdown"):
            python = sys.executable if library == "foveate" else peer_python
            # markitdown would take minutes on the large files.
            paths = small_paths if library == "markitdown" else small_paths + large_paths
            command = [python, "-m", "benchmarks.conversion", "--measure", library, *paths]
            output = subprocess.check_output(command, stderr=subprocess.DEVNULL)
            results[library] = json.loads(output.splitlines()[-1])
    print_header("File case", *results)
    for name in results["foveate"]["faithful"]:
        print_row(name, *("yes" if r["faithful"][name] else "no" for r in results.values()))
    print_row("Total", *(sum(result["faithful"].values()) for result in results.values()))
    print_header("CPU ms", *results, "foveate, 10x", "kreuzberg, 10x")
    for index, description in enumerate(documents):
        timings = [result["seconds"][index] for result in results.values()]
        timings += [results[n]["seconds"][len(documents) + index] for n in ("foveate", "kreuzberg")]
        print_row(description, *("-" if t is None else format_ms(t) for t in timings))


if __name__ == "__main__":
    if sys.argv[1] == "--measure":
        print(json.dumps(measure_library(*sys.argv[2:])))
    else:
        main(sys.argv[1])
