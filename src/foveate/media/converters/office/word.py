"""Reads a Word document: its body, headers, footers, notes and comments."""

from collections import Counter

from foveate.media.converters.office.content_builder import ContentBuilder
from foveate.media.converters.office.list_numbers import format_list_number
from foveate.media.converters.office.markdown import format_comment, format_labelled, join_blocks
from foveate.media.converters.office.package import (
    Element,
    Package,
    R,
    W,
    get_local_name,
    is_true,
    parse_integer,
)
from foveate.media.converters.office.word_story import StoryReader
from foveate.media.converters.office.word_styles import Numbering, StyleSheet, get_value, is_enabled

_W14 = "{http://schemas.microsoft.com/office/word/2010/wordml}"
_W15 = "{http://schemas.microsoft.com/office/word/2012/wordml}"
_DEFAULT_NOTE_FORMATS = {"footnote": "decimal", "endnote": "lowerRoman"}


def read_word_document(data: bytes, builder: ContentBuilder) -> list[str]:
    """Return the Markdown of a WordprocessingML package as one page."""
    return [_DocumentReader(Package(data), builder).format_document()]


class _DocumentReader:
    def __init__(self, package: Package, builder: ContentBuilder) -> None:
        self._package = package
        self._builder = builder
        self._part_name, self._root = package.read_main_part()
        self._styles = StyleSheet(self._read_part("styles"))
        self._numbering = Numbering(self._read_part("numbering"))
        self._settings = self._read_part("settings")
        self._sections = [
            section
            for section in self._root.iter(W + "sectPr")
            if next(section.iterancestors(W + "sectPrChange"), None) is None
        ]
        # An annotation is removed when it is formatted, so those that remain have no reference.
        self._annotations = {
            (kind, element.get(W + "id", "")): (part_name, element)
            for kind in ("footnote", "endnote", "comment")
            for part_name in package.find_targets(self._part_name, f"{kind}s")
            if (root := package.read_xml(part_name)) is not None
            for element in root.iterfind(W + kind)
            if element.get(W + "type", "normal") == "normal"
        }
        threads = self._read_part("commentsExtended")
        self._threads = {e.get(_W15 + "paraId"): e for e in (() if threads is None else threads)}
        self._note_counts = Counter[str]()
        self._note_markers: dict[tuple[str, str], str] = {}
        self._notes: list[str] = []

    def format_document(self) -> str:
        # The body is read first, so that its images have the lowest numbers.
        body = self._format_story(self._part_name, self._root)
        headers, footers = self._format_margins("header"), self._format_margins("footer")
        unreferenced = []
        while self._annotations:
            kind, annotation_id = key = next(iter(self._annotations))
            if kind == "comment":
                unreferenced.append(self.format_comment(annotation_id, ""))
            else:
                text = self._format_story(*self._annotations.pop(key))
                unreferenced.append(format_labelled(f"Unreferenced {kind}", text))
        return join_blocks([*headers, body, *self._notes, *unreferenced, *footers])

    def format_note_reference(self, reference: Element) -> str:
        kind = get_local_name(reference).removesuffix("Reference")
        key = kind, reference.get(W + "id", "")
        if key not in self._annotations:
            return self._note_markers.get(key, "")
        if is_true(reference.get(W + "customMarkFollows")):
            label = f"note-{len(self._notes) + 1}"
        else:
            start = parse_integer(self._get_note_setting(kind, "numStart"), 1)
            number_format = self._get_note_setting(kind, "numFmt") or _DEFAULT_NOTE_FORMATS[kind]
            label = format_list_number(start + self._note_counts[kind], number_format)
            self._note_counts[kind] += 1
        marker = self._note_markers[key] = f"[^{'endnote-' * (kind == 'endnote')}{label}]"
        text = self._format_story(*self._annotations.pop(key))
        self._notes.append(f"{marker}: {text}")
        return marker

    def format_comment(self, comment_id: str, anchor: str) -> str:
        if not (annotation := self._annotations.pop(("comment", comment_id), None)):
            return ""
        part_name, comment = annotation
        paragraph_ids = [p.get(_W14 + "paraId", "") for p in comment.iter(W + "p")]
        thread = next((self._threads[i] for i in paragraph_ids if i in self._threads), comment)
        return format_comment(
            self._format_story(part_name, comment),
            comment.get(W + "author"),
            comment.get(W + "date"),
            anchor=anchor,
            is_reply=bool(thread.get(_W15 + "paraIdParent")),
            is_resolved=is_true(thread.get(_W15 + "done")),
        )

    def _read_part(self, relationship_type: str) -> Element | None:
        return self._package.read_related_xml(self._part_name, relationship_type)

    def _format_story(self, part_name: str, root: Element) -> str:
        reader = StoryReader(
            self._package, part_name, self._builder, self._styles, self._numbering, self
        )
        return reader.format_blocks(root)

    def _get_note_setting(self, kind: str, name: str) -> str | None:
        sources = (*self._sections[:1], self._settings)
        return next(filter(None, (get_value(s, f"{kind}Pr", name) for s in sources)), None)

    def _format_margins(self, kind: str) -> list[str]:
        """Return each distinct header or footer, labelled with the pages that display it."""
        has_even_pages = self._settings is not None and is_enabled(
            self._settings.find(W + "evenAndOddHeaders")
        )
        has_first_page = False
        labels: dict[str, str] = {}
        for number, section in reversed(list(enumerate(self._sections, 1))):
            # A later section without its own header inherits this one.
            has_first_page |= is_enabled(section.find(W + "titlePg"))
            for reference in reversed(section.findall(f"{W}{kind}Reference")):
                part_name = self._package.get_target(self._part_name, reference.get(R + "id"))
                if (root := self._package.read_xml(part_name)) is None:
                    continue
                details = [f"from section {number}"] if number > 1 else []
                if reference.get(W + "type") == "first":
                    details.append("first page" if has_first_page else "not displayed")
                elif reference.get(W + "type") == "even":
                    details.append("even pages" if has_even_pages else "not displayed")
                text = self._format_story(part_name, root)
                if text not in labels or not details or details[-1].startswith("from"):
                    labels[text] = f"Page {kind}" + (f" ({', '.join(details)})" if details else "")
        return [format_labelled(label, text) for text, label in reversed(labels.items())]
