"""Reading the attachments that a command names, and saving the files that it produces."""

import mimetypes
import sys
import threading
from pathlib import Path
from typing import Annotated, Unpack

import typer

from foveate import media
from foveate.attachments.conversion_runner import ConversionRunner
from foveate.attachments.page_ranges import parse_page_ranges
from foveate.cli.output import print_diagnostic
from foveate.core.attachments import Attachment, AttachmentOptions, Detail
from foveate.core.errors import FoveateError
from foveate.core.policy import MediaPolicy
from foveate.media import formats

_STDIN_NOTICE_SECONDS = 1.0
_STDIN_NOTICE = "Waiting for the end of stdin. If no input is intended, redirect it: < /dev/null"

DetailOption = Annotated[
    Detail | None,
    typer.Option("--detail", help="The image detail level, for models that support one."),
]
PasswordOption = Annotated[
    str | None,
    typer.Option(
        "--password", envvar="FOVEATE_PDF_PASSWORD", help="The password of encrypted PDFs."
    ),
]
PagesOption = Annotated[
    str | None,
    typer.Option("--pages", metavar="RANGES", help="Send only these pages, such as 2,5-7."),
]
EncodingOption = Annotated[
    str | None,
    typer.Option(
        "--encoding", metavar="NAME", help="The encoding of text files. By default it is detected."
    ),
]
GeneratedFilesOption = Annotated[
    Path | None,
    typer.Option("--out", metavar="DIR", help="Save generated files in this directory."),
]
AllowPrivateOption = Annotated[
    bool,
    typer.Option(
        "--allow-private", help="Also fetch URLs over http, on any port, and from private networks."
    ),
]


def parse_attachment_options(
    detail: Detail | None, password: str | None, pages: str | None, encoding: str | None
) -> AttachmentOptions:
    """Convert the options that apply to every file of a command to keywords of `attach`.

    Raises:
        ValueError: `pages` is malformed.
    """
    page_numbers = None if pages is None else parse_page_ranges(pages)
    return {"detail": detail, "password": password, "pages": page_numbers, "encoding": encoding}


def read_attachment(source: str, **options: Unpack[AttachmentOptions]) -> Attachment:
    """Create an attachment from a command-line argument.

    Args:
        source: A path, a URL, or "-" for stdin. A URL is not fetched yet.
        **options: As for `attach`.

    Raises:
        InvalidMediaError: `source` is a path that cannot be read.
    """
    if source != "-":
        return media.attach(source, **options)
    # A parent process can leave a pipe open without ever writing to it.
    notice_timer = threading.Timer(_STDIN_NOTICE_SECONDS, print_diagnostic, [_STDIN_NOTICE])
    notice_timer.start()
    try:
        return media.attach(sys.stdin.buffer, **options | {"name": "stdin"})
    finally:
        notice_timer.cancel()


async def validate_attachment(attachment: Attachment) -> None:
    """Raise an error that names the file. The run's own validation error omits the name."""
    try:
        if not attachment.url:
            await ConversionRunner(MediaPolicy(), None).inspect_attachment(attachment)
    except FoveateError as error:
        raise FoveateError(f"{attachment.name or 'A data: URL'}: {error}") from None


def save_file(output_directory: Path, stem: str, media_type: str, data: bytes) -> Path:
    """Write `data` to a file in `output_directory`, which is created if necessary.

    Args:
        output_directory: The value of `--out`.
        stem: A name that foveate generated, such as an attachment id. An attachment's own name
            is untrusted and must not be used.
        media_type: Determines the file extension.
        data: The file's content.

    Returns:
        The path of the file.
    """
    suffix = mimetypes.guess_extension(media_type) or f".{formats.get_subtype(media_type)}"
    output_directory.mkdir(parents=True, exist_ok=True)
    path = output_directory / f"{stem}{suffix}"
    path.write_bytes(data)
    return path
