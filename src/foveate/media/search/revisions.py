"""Resolves the strikethrough and the tracked changes in the text of a converted document."""

import re

_PAGE_SEPARATOR = "\0"
_REMOVAL = r"(?:[^\[\]:\n]{1,200}?, )?(?:deleted|moved away)(?:(?: by|,) [^\[\]\n]{1,200}?)?"
_INSERTION = r"(?:inserted|moved here)(?: by [^\[\]\n]{1,200}?)?"
# The text of a change can contain a link, and the link can contain a marker such as "[image 1]".
_CHANGED_TEXT = r"(?:[^\[\]]++|\[(?:[^\[\]]++|\[[^\[\]]*+\])*+\])*+"
_REMOVED_SPAN = re.compile(
    r"~~(?=[^\s~])(?:[^~]++|~(?!~))++(?<=\S)~~"
    rf"|\[{_REMOVAL}: {_CHANGED_TEXT}\]"
    rf"|\[(?P<label>{_REMOVAL})\]\n(?s:.*?)\[End of (?P=label)\]"
)
_INSERTED_SPAN = re.compile(rf"\[{_INSERTION}: ({_CHANGED_TEXT})\]")


def accept_insertions(text: str) -> str:
    """Return `text` without the labels around its tracked insertions."""
    return _INSERTED_SPAN.sub(r"\1", text)


def get_current_text(pages: list[str | None], number: int) -> str:
    """Return page `number` as it reads without its struck-out and deleted text."""
    # A span can start on the previous page, or end on the next one.
    text = _PAGE_SEPARATOR.join(
        (pages[index] or "").replace(_PAGE_SEPARATOR, " ") if 0 <= index < len(pages) else ""
        for index in range(number - 2, number + 1)
    )
    text = _REMOVED_SPAN.sub(lambda span: _PAGE_SEPARATOR * span[0].count(_PAGE_SEPARATOR), text)
    return accept_insertions(text).split(_PAGE_SEPARATOR)[1]
