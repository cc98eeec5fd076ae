"""Numbers a document's text, images and members as one sequence of pages, and adds a selection.

The numbering depends only on the file and the constraints, so `look` can reach any page of any
member. A member is converted by the converter of its own kind.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from foveate.core.attachments import File, MediaRef, Selection
from foveate.core.errors import FoveateError, MediaLimitError, UnsupportedModalityError
from foveate.core.notices import NoticeCode
from foveate.core.renditions import RenditionChange
from foveate.core.sanitize import quote_attribute
from foveate.media import document_types, limits
from foveate.media.converters import load_converter
from foveate.media.converters.documents import read_document
from foveate.media.converters.text_pages import get_page_bytes, split_pages
from foveate.media.dispatch import inspect_attachment, translate_errors
from foveate.media.document_content import DocumentContent, FilePages, Member, format_counts
from foveate.media.formats import is_bitmap
from foveate.media.rendition_builder import RenditionBuilder, format_page_list

_MAX_EMBEDDED_IMAGES = 20
_MAX_LISTING_LINE_BYTES = 260
_MAX_REPORTED_PROBLEMS = 10
_SECONDS_PER_PAGE = 60
# These are reported for each member, and other changes only for the first that has them.
_LOSS_CODES = (NoticeCode.UNCONVERTED, NoticeCode.PAGES_WITHOUT_TEXT, NoticeCode.TEXT_OMITTED)


class _PageRange(NamedTuple):
    """Consecutive pages. `add_pages` takes page indexes and returns those that did not fit."""

    first_page: int
    page_count: int
    add_pages: Callable[[Sequence[int]], Sequence[int]]
    read_pages: Callable[[], FilePages]


def add_document(builder: RenditionBuilder, content: DocumentContent) -> None:
    """Add the selected pages of `content`, and report what was not converted.

    Raises:
        UnsupportedModalityError: If it has only images, and the model does not support them.
    """
    pages = DocumentPages(builder)
    pages.append_content(content, builder.ref)
    pages.add_selected(builder.get_selected_pages(pages.last_page))
    if not builder.parts and content.files and not builder.supports_images:
        message = "does not support images, and the document has no text."
        raise builder.make_unsupported_error("image", message)


def read_media_pages(data: bytes, ref: MediaRef) -> FilePages:
    """Return the pages of a PDF, an image, audio or video, without any embedded files."""
    texts: list[str | None] = [None] * _count_pages(ref)
    if ref.kind == "pdf":
        from foveate.media.converters.pdf import extract_page_texts

        with suppress(FoveateError):  # The pages are then reported as not searched.
            texts = translate_errors(extract_page_texts)(data)
    numbers = range(1, len(texts) + 1) if ref.kind in ("pdf", "image") else ()
    return FilePages(texts, [number for number in numbers if texts[number - 1] is None])


class DocumentPages:
    """The pages of one attachment, numbered after the `preceding_page_count` of a PDF."""

    def __init__(self, builder: RenditionBuilder, preceding_page_count: int = 0) -> None:
        self._builder, self.last_page = builder, preceding_page_count
        self._preceding_page_count = preceding_page_count
        self._page_bytes = get_page_bytes(builder.constraints)
        self._member_names: list[tuple[int, str]] = []
        self._sections: list[_PageRange] = []
        self._unconverted = Counter[str]()
        self._problems: list[str] = []
        self._omitted_image_pages: list[int] = []
        self._image_count = self._member_count = self._member_bytes = 0
        self._limit_error: MediaLimitError | None = None

    def append_content(self, content: DocumentContent, ref: MediaRef, label: str = "") -> None:
        """Number the text, then the images, then the members of `content`."""
        self._unconverted.update(content.unconverted)
        self._record_changes(content.changes, label)
        if content.text.strip():
            is_delimited = ref.media_type in document_types.DELIMITED_TYPES
            pages = split_pages(
                content.text, self._page_bytes, content.page_starts, is_delimited=is_delimited
            )
            add_text = partial(self._add_text, content.text, pages, self.last_page + 1, label)
            self._append_section(
                len(pages), add_text, lambda: FilePages([*map(bytes.decode, pages)])
            )
        files = list(dict.fromkeys(content.files))
        images = list(filter(is_bitmap, files))
        for number, image in enumerate(images, 1):
            image_label = _join_labels(label, f"image {number} of {len(images)}")
            add_image = partial(self._add_image, image, self.last_page + 1, image_label)
            self._append_section(1, add_image, lambda: FilePages([None], scan_pages=[1]))
        others = (data for data in files if not is_bitmap(data))
        unnamed = [Member(f"embedded file {n}", data) for n, data in enumerate(others, 1)]
        self.append_members([*content.members, *unnamed], label)

    def append_members(self, members: Sequence[Member], label: str = "") -> None:
        """Number a listing of `members`, and then the pages of each."""
        if not members:
            return
        self._member_count += len(members)
        self._member_bytes += sum(len(member.data) for member in members)
        limits.check_limit("members", self._member_count, limits.MAX_MEMBERS, "members")
        limits.check_limit(
            "unpacked_bytes", self._member_bytes, limits.MAX_UNPACKED_BYTES, "bytes when unpacked"
        )
        lines: list[str] = []
        lines_per_page = max(1, self._page_bytes // _MAX_LISTING_LINE_BYTES)
        add_listing = partial(self._add_listing, lines, lines_per_page, label)
        starts = range(0, len(members), lines_per_page)
        self._append_section(
            len(starts),
            add_listing,
            lambda: FilePages(["\n".join(lines[i : i + lines_per_page]) for i in starts]),
        )
        for number, member in enumerate(members, 1):
            first_page, name = self.last_page + 1, quote_attribute(member.name[-100:])
            member_label = _join_labels(label, f"member {number}")
            if problem := member.problem or self._try_append_member(member, member_label):
                self._problems.append(f"{member_label.capitalize()}: {problem}")
                cause = problem.partition(". ")[0].removesuffix(".")[:120]
                lines.append(f"Member {number}, {name}: not included. {cause}.")
            else:
                page_list = format_page_list(range(first_page, self.last_page + 1))
                lines.append(f"Member {number}, {name}: {page_list}")

    def append_texts_to(self, result: FilePages) -> None:
        """Append the text of every page to `result`, which has the preceding pages."""
        for section in self._sections:
            pages = section.read_pages()
            result.texts += pages.texts
            result.scan_pages += [section.first_page + number - 1 for number in pages.scan_pages]
        result.members = self._member_names

    def add_selected(self, numbers: Sequence[int]) -> None:
        """Add the pages in ascending `numbers` that fit, and record the others as omitted."""
        builder, omitted = self._builder, []
        for first_page, page_count, add_pages, _ in self._sections:
            start, end = (bisect_left(numbers, n) for n in (first_page, first_page + page_count))
            if indexes := [number - first_page for number in numbers[start:end]]:
                omitted += [first_page + index for index in add_pages(indexes)]
        if not builder.parts and self._limit_error:
            raise self._limit_error
        description = f"up to {self._page_bytes:,} bytes of text, or one image"
        if self._preceding_page_count:
            description = f"embedded content after page {self._preceding_page_count}"
        builder.omit_pages(omitted, description)
        self._report_omissions()

    def _append_section(
        self,
        page_count: int,
        add_pages: Callable[[Sequence[int]], Sequence[int]],
        read_pages: Callable[[], FilePages],
    ) -> None:
        self._sections.append(_PageRange(self.last_page + 1, page_count, add_pages, read_pages))
        self.last_page += page_count

    def _try_append_member(self, member: Member, label: str) -> str:
        """Number the member's pages, or return why it is unusable."""
        if (depth := self._get_depth(label)) > limits.MAX_MEMBER_DEPTH:
            return f"It is nested {depth} deep; the limit is {limits.MAX_MEMBER_DEPTH}."
        try:
            ref = inspect_attachment(File(member.data, name=member.name, encoding=member.encoding))
            content = None
            if ref.kind == "document":
                content = translate_errors(read_document)(member.data, ref)
        except FoveateError as error:
            return str(error)
        first_page, section_count = self.last_page + 1, len(self._sections)
        self._member_names.append((first_page, member.name[-100:]))
        if content is not None:
            self.append_content(content, ref, label)
        else:
            page_count = _count_pages(ref)
            add_file = partial(self._add_file, member.data, ref, page_count, label)
            self._append_section(page_count, add_file, partial(read_media_pages, member.data, ref))
        if self.last_page < first_page:
            return "It has no content."
        # The name precedes the member's first section, whichever of its pages are selected.
        index = next(i for i, s in enumerate(self._sections[section_count:]) if s.page_count)
        section = self._sections[section_count + index]
        add_named = partial(self._add_with_name, member.name, label, section.add_pages)
        self._sections[section_count + index] = section._replace(add_pages=add_named)
        return ""

    def _get_depth(self, label: str) -> int:
        return self._builder.depth + label.count("member")

    def _add_with_name(
        self,
        name: str,
        label: str,
        add_pages: Callable[[Sequence[int]], Sequence[int]],
        indexes: Sequence[int],
    ) -> Sequence[int]:
        part_count = len(self._builder.parts)
        if not self._try_add_text(quote_attribute(name).encode(), f"name of {label}"):
            return indexes
        omitted = add_pages(indexes)
        if len(self._builder.parts) == part_count + 1:
            self._builder.remove_parts_after(part_count)
        return omitted

    def _add_text(
        self, text: str, pages: list[bytes], first_page: int, label: str, indexes: Sequence[int]
    ) -> Sequence[int]:
        builder = self._builder
        builder.reject_region()
        if len(indexes) == len(pages) and not (builder.constraints.label_pages and pages[1:]):
            data = text.encode(errors="replace")
            # Unchanged text is the original itself, so no second copy is stored.
            if self._try_add_text(builder.data if data == builder.data else data, label):
                return ()
            if not builder.fit and self._limit_error:
                raise self._limit_error
        for position, index in enumerate(indexes):
            page_label = _join_labels(label, f"page {first_page + index} of {self.last_page}")
            if not self._try_add_text(pages[index], page_label):
                return indexes[position:]
        return ()

    def _add_listing(
        self, lines: list[str], lines_per_page: int, label: str, indexes: Sequence[int]
    ) -> Sequence[int]:
        for position, index in enumerate(indexes):
            text = "\n".join(lines[index * lines_per_page : (index + 1) * lines_per_page])
            if not self._try_add_text(text.encode(), _join_labels(label, "list of members")):
                return indexes[position:]
        return ()

    def _try_add_text(self, data: bytes, label: str) -> bool:
        try:
            self._builder.add_text(data, label)
        except MediaLimitError as error:
            self._limit_error = error
            return False
        return True

    def _add_image(self, data: bytes, page: int, label: str, indexes: Sequence[int]) -> list[int]:
        """An embedded image is optional: the document is complete enough without it."""
        builder = self._builder
        if not builder.supports_images:
            self._unconverted["image"] += 1
            return []
        if self._image_count >= _MAX_EMBEDDED_IMAGES or builder.remaining_images < 1:
            self._omitted_image_pages.append(page)
            return []
        try:
            ref = inspect_attachment(File(data))
            self._convert_file(data, replace(ref, selection=self._make_selection()), label)
            self._image_count += 1
        except MediaLimitError:
            self._omitted_image_pages.append(page)
        except FoveateError:
            self._unconverted["unreadable image"] += 1
        return []

    def _add_file(
        self, data: bytes, ref: MediaRef, page_count: int, label: str, indexes: Sequence[int]
    ) -> Sequence[int]:
        numbers = None if len(indexes) == page_count else tuple(index + 1 for index in indexes)
        builder = self._builder
        if ref.kind == "image" and builder.supports_images and builder.remaining_images < 1:
            return indexes
        try:
            ref = replace(ref, selection=self._make_selection(numbers))
            member = self._convert_file(data, ref, label)
        except MediaLimitError as error:
            self._limit_error = error
            return indexes
        except UnsupportedModalityError as error:
            problem = f"The model does not support this {error.modality} file."
            self._problems.append(f"{label.capitalize()}: {problem}")
            return ()
        except FoveateError as error:
            self._problems.append(f"{label.capitalize()}: {error}")
            return ()
        self._record_changes(list(member.changes.values()), label)
        if member.audio_omitted:
            self._unconverted["audio track"] += 1
        omitted = [number - 1 for number in member.omitted_pages if number <= page_count]
        if member.omitted and not omitted:
            self._problems.append(f"{label.capitalize()}: omitted {member.omitted}.")
        return omitted

    def _make_selection(self, pages: tuple[int, ...] | None = None) -> Selection | None:
        selection = replace(self._builder.selection, pages=pages)
        return None if selection == Selection() else selection

    def _convert_file(self, data: bytes, ref: MediaRef, label: str) -> RenditionBuilder:
        """Convert a member within the remaining capacity, and add its renditions."""
        builder = self._builder
        member = builder.create_member_builder(data, ref, self._get_depth(label))
        translate_errors(load_converter(ref).add_renditions)(member)
        part_count = len(builder.parts)
        try:
            for rendition, rendition_data in member.parts:
                # `box` refers to the member, so it would be misread as the container's coordinates.
                full_label = _join_labels(label, rendition.label)
                builder.add(replace(rendition, label=full_label, box=None), rendition_data)
        except MediaLimitError:
            builder.remove_parts_after(part_count)
            raise
        return member

    def _record_changes(self, changes: Sequence[RenditionChange], label: str) -> None:
        for change in changes:
            message = f"In {label}: {change.message}" if "member" in label else change.message
            if change.notifies_model or change.code in _LOSS_CODES:
                self._builder.append_change(
                    change.code, message, notify_model=change.notifies_model
                )
            else:
                self._builder.record_change(change.code, message)

    def _report_omissions(self) -> None:
        report = partial(self._builder.append_change, notify_model=True)
        if image_count := self._unconverted.pop("image", 0):
            counted = format_counts({"embedded image": image_count})
            report(NoticeCode.IMAGES_OMITTED, f"Omitted {counted}, which the model cannot accept.")
        if pages := self._omitted_image_pages:
            counted = format_counts({"embedded image": len(pages)})
            report(NoticeCode.IMAGES_OMITTED, f"Omitted {counted}: {format_page_list(pages)}.")
        if counts := +self._unconverted:
            verb = "were" if counts.total() > 1 else "was"
            report(NoticeCode.UNCONVERTED, f"{format_counts(counts)} {verb} not converted.")
        if self._problems:
            counted = format_counts({"member": len(self._problems)})
            details = " ".join(self._problems[:_MAX_REPORTED_PROBLEMS])
            report(NoticeCode.MEMBER_UNUSABLE, f"Could not include {counted}. {details}")


def _count_pages(ref: MediaRef) -> int:
    return ref.pages or math.ceil((ref.seconds or 0) / _SECONDS_PER_PAGE) or 1


def _join_labels(*labels: str) -> str:
    return ", ".join(filter(None, labels))
