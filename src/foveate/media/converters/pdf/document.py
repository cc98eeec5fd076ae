"""Opens, decrypts and saves PDFs with pdfium, and reads their properties and outline.

pdfium is not thread-safe, even across documents, so this package runs in a worker process.
"""

import contextlib
import ctypes
import hashlib
import io
import logging
from collections.abc import Callable, Iterator

import pypdfium2 as pdfium
from msgspec.structs import replace

from foveate.core.attachments import Attachment, MediaRef
from foveate.core.errors import InvalidMediaError
from foveate.media import limits

# Without a handler, Python prints these libraries' warnings, which can quote the file, to stderr.
for _library in ("pypdf", "pypdfium2"):
    logging.getLogger(_library).addHandler(logging.NullHandler())


@contextlib.contextmanager
def open_document(data: bytes, password: str | None = None) -> Iterator[pdfium.PdfDocument]:
    """Open the PDF in `data`, with its form fields initialized.

    Raises:
        InvalidMediaError: If the PDF is encrypted and `password` is missing or wrong.
    """
    try:
        document = pdfium.PdfDocument(data, password)
    except pdfium.PdfiumError as error:
        if error.err_code not in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
            raise
        message = "The PDF is encrypted. Pass its password as password=, or decrypt it first."
        raise InvalidMediaError(message, reason="locked") from None
    with contextlib.closing(document):
        document.init_forms()
        yield document


def open_page(document: pdfium.PdfDocument, number: int) -> contextlib.closing[pdfium.PdfPage]:
    """Return a context manager for page `number`, which counts from 1."""
    return contextlib.closing(document[number - 1])


def read_string(function: Callable[..., int], *arguments: object) -> str:
    """Call a pdfium `function` that writes UTF-16 to the buffer that follows its `arguments`."""
    size = function(*arguments, None, 0)
    buffer = (ctypes.c_ushort * (size // 2))()
    function(*arguments, buffer, size)
    return "\n".join(bytes(buffer)[:-2].decode("utf-16-le", "replace").splitlines()).strip()


def read_properties(attachment: Attachment, ref: MediaRef) -> MediaRef:
    """Return `ref` with the page count, the first page's size and whether it needs a password.

    Raises:
        InvalidMediaError: If the PDF is encrypted and the password is missing or wrong.
        MediaLimitError: If the page count exceeds its limit.
    """
    try:
        return _read_page_properties(attachment.data, None, ref)
    except InvalidMediaError:
        if not attachment.password:
            raise
    return replace(_read_page_properties(attachment.data, attachment.password, ref), locked=True)


def _read_page_properties(data: bytes, password: str | None, ref: MediaRef) -> MediaRef:
    with open_document(data, password) as document:
        limits.check_limit("pages", len(document), limits.MAX_PAGES, "pages")
        width, height = document.get_page_size(0)
        return replace(ref, pages=len(document), width=round(width), height=round(height))


def save_unencrypted(document: pdfium.PdfDocument) -> bytes:
    """Serialize the current revision of `document`. Its file identifier is random."""
    document.save(buffer := io.BytesIO(), flags=pdfium.raw.FPDF_REMOVE_SECURITY)
    return buffer.getvalue()


def decrypt_document(data: bytes, password: str | None) -> bytes:
    """Return a deterministic, unencrypted copy of the PDF in `data`, opened with `password`.

    Raises:
        InvalidMediaError: If `password` is missing or wrong.
    """
    with open_document(data, password) as document:
        saved = save_unencrypted(document)
    with open_document(saved) as copy:
        random_id: str = copy.get_identifier(pdfium.raw.FILEIDTYPE_CHANGING).hex()
    stable_id = hashlib.shake_128(data).hexdigest(len(random_id) // 2)
    return saved.replace(f"<{random_id}>".upper().encode(), f"<{stable_id}>".encode())


def read_outline(data: bytes) -> list[tuple[int, str, int]]:
    """Read the bookmarks of an unencrypted PDF.

    Args:
        data: The PDF.

    Returns:
        The depth (from 0), title and page number (from 1) of each bookmark, in document order.
        A bookmark without a destination in the file has the page of the next one that has.
    """
    with open_document(data) as document:
        outline, page_number = [], len(document)
        for bookmark in reversed(list(document.get_toc())):
            destination = bookmark.get_dest()
            if destination and (index := destination.get_index()) is not None:
                page_number = min(index + 1, len(document))
            title = read_string(pdfium.raw.FPDFBookmark_GetTitle, bookmark)
            outline.append((bookmark.level, " ".join(title.split()), page_number))
    return outline[::-1]
