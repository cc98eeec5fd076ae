"""Formats styled text, labelled content and tables as Markdown."""

from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple, TypeAlias

from foveate.media import limits

_MAX_REPEATED_CELL_LENGTH = 80
_MAX_ANCHOR_LENGTH = 300
_UNMARKED_SUPERSCRIPTS = {"®", "™", "©", "°", "st", "nd", "rd", "th"}


class Style(NamedTuple):
    """The formatting that affects the meaning of text.

    Attributes:
        labels: Qualifiers such as "hidden" or "deleted by Ada".
        link: The URL of a hyperlink.
        strike: "~~" for strikethrough.
        highlight: "==" for highlighted text.
        emphasis: "*" for italic, "**" for bold, or "***" for both.
        script: "^" for a superscript or "_" for a subscript.
    """

    labels: tuple[str, ...] = ()
    link: str = ""
    strike: str = ""
    highlight: str = ""
    emphasis: str = ""
    script: str = ""

    def add_label(self, label: str) -> "Style":
        """Return a copy of the style that has `label`."""
        return self if label in self.labels else self._replace(labels=(*self.labels, label))

    def add_revision(self, action: str, author: str | None) -> "Style":
        """Return a copy of the style that is labelled as a tracked change."""
        return self.add_label(f"{action} by {author}" if author else action)


PLAIN = Style()
Span: TypeAlias = tuple[str, Style]


class Cell(NamedTuple):
    """A table cell.

    Attributes:
        text: The content.
        merged_with: "left" or "above" if the cell continues a merged cell.
        fill: The background color.
    """

    text: str = ""
    merged_with: str = ""
    fill: str = ""


def format_spans(spans: Sequence[Span]) -> str:
    """Format the text of a paragraph."""
    if all(style == PLAIN for _, style in spans):
        return "".join([text for text, _ in spans])
    spans = _merge_spans((t, s._replace(emphasis="") if s.script else s) for t, s in spans if t)
    for index, (text, style) in enumerate(spans):
        if style.script:
            following = spans[index + 1][0] if index + 1 < len(spans) else ""
            spans[index] = _format_script(text, style.script, following), style._replace(script="")
    # Markers inside a word or a number would split it, as in "1**2**00" or "-**5**".
    spans = _merge_spans(spans)
    joined_indexes = {
        index + offset
        for index, ((left, _), (right, _)) in enumerate(pairwise(spans))
        if not _is_word_boundary(left, right)
        for offset in (0, 1)
    }
    for index in joined_indexes:
        spans[index] = spans[index][0], spans[index][1]._replace(emphasis="", highlight="")
    return _wrap_spans(spans, 0)


def format_labelled(label: str, text: str) -> str:
    """Delimit `text` and name its origin, such as "Text box". Empty text yields ""."""
    if "\n" not in text:
        return text and f"[{label}: {text}]"
    return f"[{label}]\n\n{text}\n\n[End of {label[0].lower()}{label[1:]}]"


def format_comment(
    text: str,
    author: str | None,
    date: str | None,
    *,
    anchor: str = "",
    is_reply: bool = False,
    is_resolved: bool = False,
) -> str:
    """Format a comment with its author, its ISO date and the text that it refers to."""
    label = "Reply" if is_reply else "Resolved comment" if is_resolved else "Comment"
    label += f" by {author}" if author else ""
    label += f" ({date[:10]})" if date else ""
    anchor = " ".join(anchor.split())
    if len(anchor) > _MAX_ANCHOR_LENGTH:
        anchor = f"{anchor[: _MAX_ANCHOR_LENGTH // 2]} … {anchor[-_MAX_ANCHOR_LENGTH // 2 :]}"
    label += f' on "{anchor}"' if anchor else ""
    return f"[{label}: {text}]"


def join_blocks(blocks: Iterable[str], separator: str = "\n\n") -> str:
    """Join the blocks that are not empty."""
    return separator.join(filter(None, blocks))


def format_cells(rows: Sequence[Sequence[Cell]]) -> str:
    """Format a table, repeating the text of a merged cell in each row and column that it spans."""
    origins: list[list[str]] = []
    output = []
    for row in rows:
        above = origins[-1] if origins else []
        origins.append(texts := [])
        line = []
        # In a schedule or a status table, the color of an empty cell is its value.
        has_mixed_fills = len({cell.fill for cell in row if not cell.merged_with}) > 1
        is_full_width = all(cell.merged_with == "left" for cell in row[1:])
        for index, cell in enumerate(row):
            text = cell.text
            if text or not cell.merged_with:
                texts.append(text)
                line.append(text or (f"[fill {cell.fill}]" * bool(cell.fill and has_mixed_fills)))
                continue
            source = texts[-1:] if cell.merged_with == "left" else above[index : index + 1]
            texts.append(text := "".join(source))
            if not text or (is_full_width and index):
                line.append("")
            elif len(text) > _MAX_REPEATED_CELL_LENGTH:
                line.append(f"(merged with the cell {cell.merged_with})")
            else:
                line.append(f"{text} (merged)")
        output.append(line)
    return format_table(output) if any(map(any, output)) else ""


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Format `rows` as a pipe table whose header is the first row. Short rows are padded."""
    column_count = max(map(len, rows), default=0)
    if not column_count:
        return ""
    # One wide row pads all the others, so a small file can describe a huge table.
    limits.check_limit(
        "table_cells", len(rows) * column_count, limits.MAX_TABLE_CELLS, "table cells"
    )
    lines = [format_table_row([*row, *[""] * (column_count - len(row))]) for row in rows]
    lines.insert(1, format_table_row(["---"] * column_count))
    return "\n".join(lines)


def format_table_row(cells: Sequence[str]) -> str:
    """Format `cells` as one line of a pipe table, escaping pipes and line breaks."""
    line = " | ".join([cell.replace("|", "\\|") for cell in cells])
    return "| " + "<br>".join(line.splitlines()) + " |"


def _merge_spans(spans: Iterable[Span]) -> list[Span]:
    return [
        ("".join([text for text, _ in group]), style)
        for style, group in groupby(spans, lambda span: span[1])
    ]


def _format_script(text: str, marker: str, following: str) -> str:
    core = text.strip()
    if not core or (marker == "^" and core in _UNMARKED_SUPERSCRIPTS):
        return text
    following = text[len(text.rstrip()) :] + following
    is_continued = following[:1].isalnum() or (following[:1] in ".," and following[1:2].isdigit())
    is_simple = core.lstrip("-\N{MINUS SIGN}+").isalnum() and not is_continued
    return text.replace(core, marker + (core if is_simple else f"{{{core}}}"), 1)


def _is_word_boundary(left: str, right: str) -> bool:
    return (
        left[-1].isspace()
        or right[0].isspace()
        or (right[0] in ".,:;!?" and not right[1:2].strip())
    )


def _wrap_spans(spans: Sequence[Span], field_index: int) -> str:
    """Apply the fields of `Style` from `field_index` on, the outermost first."""
    name = Style._fields[field_index]
    if name == "script":
        return "".join([text for text, _ in spans])
    output = []
    for value, group in groupby(spans, lambda span: span[1][field_index]):
        text = _wrap_spans(list(group), field_index + 1)
        if value and isinstance(value, tuple):
            text = _wrap_text(text, f"[{', '.join(value)}: ", "]")
        elif value and name == "link":
            text = text if text.strip() == value else _wrap_text(text, "[", f"]({value})")
        elif value:
            text = _wrap_text(text, str(value), str(value))
        output.append(text)
    return "".join(output)


def _wrap_text(text: str, prefix: str, suffix: str) -> str:
    core = text.strip()
    return text.replace(core, prefix + core + suffix, 1) if core else text
