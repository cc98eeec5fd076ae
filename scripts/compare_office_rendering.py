"""Lists the words and numbers that LibreOffice displays and the converted text lacks.

    python -m scripts.compare_office_rendering FILE_OR_DIRECTORY...

Requires `soffice` with Writer, Impress and Calc. Each file is rendered as a PDF, whose text is the
reference. The list needs a review: page numbers and the tick labels of chart axes are computed
during layout, so they are expected in it. The exit status is 1 if anything is listed.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pypdfium2

from foveate.media import formats
from foveate.media.converters.office import read_office_document
from tests.media.office_coverage import split_tokens

EXTENSIONS = set(formats.OFFICE) - {"epub"}


def find_files(arguments):
    paths = (p for a in map(Path, arguments) for p in (sorted(a.rglob("*")) if a.is_dir() else [a]))
    return [path for path in paths if path.suffix[1:] in EXTENSIONS]


def render_files(paths, directory):
    """Return the path of the PDF of each file. Copies are numbered, since stems can be equal."""
    copies = [shutil.copy(p, directory / f"{index}{p.suffix}") for index, p in enumerate(paths)]
    profile = f"-env:UserInstallation={(directory / 'profile').as_uri()}"
    command = ["soffice", profile, "--headless", "--convert-to", "pdf", "--outdir", directory]
    subprocess.run([*command, *copies], check=True, capture_output=True)
    return [directory / f"{index}.pdf" for index in range(len(paths))]


def find_missing_tokens(pdf_path, text):
    pages = pypdfium2.PdfDocument(pdf_path.read_bytes())
    rendered = split_tokens(" ".join(page.get_textpage().get_text_bounded() for page in pages))
    # Layout can wrap or clip a word, and the text of a PDF joins a superscript to its base.
    unmarked = text.lower().translate(dict.fromkeys(map(ord, "^_{}*~=")))
    missing = rendered - split_tokens(text) - split_tokens(unmarked)
    return [token for token in missing if isinstance(token, float) or token not in unmarked]


def main():
    paths, failure_count = find_files(sys.argv[1:]), 0
    with tempfile.TemporaryDirectory() as directory:
        for path, pdf_path in zip(paths, render_files(paths, Path(directory)), strict=True):
            if not pdf_path.exists():
                print(f"{path.name}: LibreOffice did not render it")
                continue
            content = read_office_document(path.read_bytes(), formats.OFFICE[path.suffix[1:]])
            if missing := find_missing_tokens(pdf_path, content.text):
                failure_count += 1
                print(f"{path.name}: {sorted(missing, key=str)}; {dict(content.unconverted)}")
    print(f"{failure_count} of {len(paths)} files have tokens to review.")
    return int(bool(failure_count))


if __name__ == "__main__":
    sys.exit(main())
