"""The format-neutral result of reading a document or a container."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from foveate.core.renditions import RenditionChange


class Member(NamedTuple):
    """A named file inside another file.

    Attributes:
        name: The name or path in the container. It is content, so it never enters a label.
        data: The bytes.
        problem: Why the bytes are unavailable, such as "It is encrypted."
        encoding: The character encoding that the container declares for it.
    """

    name: str
    data: bytes = b""
    problem: str = ""
    encoding: str | None = None


@dataclass(slots=True)
class DocumentContent:
    """What a reader extracted from a document, and what it could not.

    Attributes:
        text: The content as Markdown. Tables are pipe tables with a header row.
        files: The embedded images and other unnamed files, in reading order.
        unconverted: The count of each kind of content that is missing from `text` and `files`.
            A key is a singular noun phrase, such as "chart" or "embedded object".
        page_starts: The index in `text` of each slide or sheet after the first. A page of the
            converted document never spans two of them.
        members: The attachments of a message, or the files of an archive.
        changes: How `text` differs from the file.
    """

    text: str
    files: list[bytes] = field(default_factory=list)
    unconverted: Counter[str] = field(default_factory=Counter)
    page_starts: list[int] = field(default_factory=list)
    members: list[Member] = field(default_factory=list)
    changes: list[RenditionChange] = field(default_factory=list)


@dataclass(slots=True)
class FilePages:
    """The text of every page of a file.

    Attributes:
        texts: The text of each page, or None for a scan, an image, audio or video.
        scan_pages: The numbers of the pages that OCR could read.
        members: The first page and the name of each member.
        outline: The depth, title and page number of each bookmark or heading.
    """

    texts: list[str | None] = field(default_factory=list)
    scan_pages: list[int] = field(default_factory=list)
    members: list[tuple[int, str]] = field(default_factory=list)
    outline: list[tuple[int, str, int]] = field(default_factory=list)


def format_counts(counts: Mapping[str, int]) -> str:
    """Format counts of singular nouns, for example as "2 charts and 1 embedded object"."""
    items = [
        f"{count:,} {_pluralize_phrase(noun) if count > 1 else noun}"
        for noun, count in counts.items()
    ]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def _pluralize_phrase(phrase: str) -> str:
    for preposition in (" of ", " in ", " with ", " without ", " that "):
        noun, found, rest = phrase.partition(preposition)
        if found:
            return _pluralize_phrase(noun) + found + rest
    if phrase.endswith("y") and phrase[-2:-1] not in "aeiou":
        return phrase[:-1] + "ies"
    return phrase + ("es" if phrase.endswith(("s", "x", "ch", "sh")) else "s")
