"""Terminal output. Untrusted text is never interpreted as markup or as an escape sequence."""

import functools
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import msgspec

from foveate.core.attachments import MediaRef
from foveate.core.messages import ToolCall
from foveate.core.renditions import Rendition
from foveate.core.sanitize import make_printable
from foveate.core.usage import Usage

if TYPE_CHECKING:
    from rich.console import Console

_BETWEEN_DIRECTION_MARKS = re.compile("[^\u202a-\u202e\u2066-\u2069]+")


@functools.cache
def get_console(stderr: bool = False) -> "Console":
    """Return the Rich console for stdout or stderr, with markup and highlighting disabled."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def format_single_line(text: str) -> str:
    """Replace the control characters in `text`, and collapse its whitespace to single spaces."""
    return " ".join(make_printable(text).split())


def format_for_stdout(text: str) -> str:
    """Replace the control characters in `text`, and on a terminal also its direction marks.

    The marks can disguise a line on a terminal, but in a file, right-to-left text needs them.
    """
    if sys.stdout.isatty():
        return make_printable(text)
    return _BETWEEN_DIRECTION_MARKS.sub(lambda match: make_printable(match[0]), text)


def print_text(text: str, style: str = "") -> None:
    """Print `text` to stdout in the Rich style `style`."""
    get_console().print(format_for_stdout(text), style=style, soft_wrap=True)


def print_diagnostic(text: str, style: str = "dim") -> None:
    """Print `text` to stderr as one line, so that untrusted text cannot forge a second line."""
    get_console(stderr=True).print(format_single_line(text), style=style, soft_wrap=True)


def print_json(value: object) -> None:
    """Print `value` to stdout as JSON, which is indented only on a terminal."""
    # The output is ASCII, because JSON otherwise leaves some control characters unescaped.
    print(json.dumps(msgspec.to_builtins(value), indent=2 if sys.stdout.isatty() else None))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print `headers` and one line per row. On a terminal, lines are truncated to its width."""
    from rich.cells import cell_len, set_cell_size

    lines = [headers, *([format_single_line(cell) for cell in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for cells in lines:
        get_console().print(
            "  ".join(map(set_cell_size, cells, widths)).rstrip(),
            style="bold" if cells is headers else "",
            soft_wrap=not sys.stdout.isatty(),
            no_wrap=True,
            overflow="ellipsis" if sys.stdout.isatty() else "ignore",
        )


@contextmanager
def show_progress(description: str, total: int | None = None) -> Iterator[Callable[..., None]]:
    """Display a spinner while the block runs, if stderr is a terminal, and erase it afterwards.

    Args:
        description: The text next to the spinner.
        total: The number of steps. If it is set, a progress bar is displayed as well.

    Yields:
        A function that counts one step, and accepts a new `description` as a keyword.
    """
    if not sys.stderr.isatty():
        yield lambda description=None: None
        return
    from rich import progress

    display = progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        *([progress.BarColumn(), progress.MofNCompleteColumn()] if total else []),
        progress.TimeElapsedColumn(),
        console=get_console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    task_id = display.add_task(format_single_line(description), total=total)
    with display:
        yield functools.partial(display.update, task_id, advance=1)


def format_count(count: int, noun: str) -> str:
    """Return `count` with the singular or plural of `noun`, such as "2 pages"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_cost(cost_usd: float) -> str:
    """Format `cost_usd` to four decimal places. A positive cost is never rounded to zero."""
    return "under $0.0001" if 0 < cost_usd < 0.0001 else f"${cost_usd:,.4f}"


def format_usage(usage: Usage, cost_usd: float | None) -> str:
    """Return a summary such as "1,200 tokens in (800 cached), 40 out, $0.0021"."""
    if not usage.total_tokens:
        return "no usage reported"
    cached_tokens = usage.cache_read_input_tokens
    cached = f" ({cached_tokens:,} cached)" if cached_tokens else ""
    cost = "" if cost_usd is None else f", {format_cost(cost_usd)}"
    return f"{usage.total_input_tokens:,} tokens in{cached}, {usage.output_tokens:,} out{cost}"


def format_media(media: MediaRef | Rendition) -> str:
    """Return a summary such as "image/jpeg, 4032x3024, 2.1 MB"."""
    from rich.filesize import decimal

    properties = (
        media.label if isinstance(media, Rendition) else "",
        media.media_type,
        f"{media.width}x{media.height}" if media.width else "",
        format_count(media.pages, "page") if media.pages else "",
        f"{media.seconds:.1f} s" if media.seconds else "",
        decimal(media.size),
    )
    return ", ".join(filter(None, properties))


def format_tool_call(call: ToolCall) -> str:
    """Return the tool's name, followed by its arguments as JSON."""
    return f"{call.name} {json.dumps(call.params, ensure_ascii=False)}"
