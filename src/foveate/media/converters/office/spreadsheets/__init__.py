"""Reads Excel and OpenDocument spreadsheets."""

from foveate.media.converters.office.spreadsheets.rendering import render_workbook
from foveate.media.converters.office.spreadsheets.workbook import Workbook
from foveate.media.document_content import DocumentContent


def read_spreadsheet(data: bytes, media_type: str) -> DocumentContent:
    """Read a spreadsheet as Markdown.

    Args:
        data: An xlsx (or xlsm, xltx, xltm), xlsb, xls or ods file.
        media_type: The detected media type.

    Returns:
        A table and notes for each sheet, the images, and the counts of unconverted content.

    Raises:
        InvalidMediaError: If the file is encrypted.
        MediaLimitError: If the workbook has too many cells or characters.
    """
    return render_workbook(read_workbook(data, media_type))


def read_workbook(data: bytes, media_type: str) -> Workbook:
    """Read the cells and notes of a spreadsheet. It accepts what `read_spreadsheet` accepts."""
    if "opendocument" in media_type:
        from foveate.media.converters.office.spreadsheets.ods import read_ods as read
    elif data.startswith(b"PK"):
        from foveate.media.converters.office.spreadsheets.xlsx import read_xlsx as read
    else:
        from foveate.media.converters.office.spreadsheets.xls import read_xls as read
    workbook = read(data)
    workbook.resolve_zero_results()
    return workbook
