"""Limits on source files. The limit on file size is `core.attachments.MAX_FILE_BYTES`."""

from foveate.core.errors import MediaLimitError

MAX_PIXELS = 250_000_000
"""The limit for one image. It allows the photos of 200-megapixel phones."""
MAX_SIDE = 200_000
MAX_FRAMES = 10_000
MAX_ANIMATION_PIXELS = 4_000_000_000
"""The total over all frames, since decoding a frame requires decoding all earlier frames."""
MAX_FRAME_PIXELS = 36_000_000
"""The limit for one video frame, since a decoder buffers many frames. It allows 8K."""
MAX_PAGES = 2_000
MAX_SECONDS = 10 * 3600
MAX_MARKUP_BYTES = 32 * 2**20
"""The limit for HTML, SVG or an office file's XML, which is many times larger once parsed."""
MAX_UNPACKED_BYTES = 512 * 2**20
MAX_SPREADSHEET_BYTES = 2**30
"""The unpacked size of a workbook. Five million cells are up to 700 MB of XML."""
MAX_TABLE_CELLS = 5_000_000
"""The rows times the columns of one table in a document other than a workbook."""
MAX_ZIP_ENTRIES = 20_000
MAX_MEMBERS = 20_000
"""The files in one container, including those in nested containers."""
MAX_MEMBER_DEPTH = 4


def check_limit(scope: str, actual: float, limit: float, unit: str) -> None:
    """Raise `MediaLimitError` for `scope` if `actual` exceeds `limit`, both in `unit`."""
    if actual > limit:
        raise MediaLimitError(
            f"The file has {actual:,.0f} {unit}, and the limit is {limit:,.0f}. "
            "Send a smaller file, or a part of it.",
            scope=scope,
            limit=limit,
            actual=actual,
        )


def check_pixels(width: int, height: int) -> None:
    """Raise `MediaLimitError` if an image exceeds `MAX_PIXELS` or `MAX_SIDE`."""
    check_limit("image_pixels", width * height, MAX_PIXELS, "pixels")
    check_limit("image_side", max(width, height), MAX_SIDE, "pixels on a side")
