"""Reads a PowerPoint presentation, one page for each slide."""

from foveate.media.converters.office.content_builder import ContentBuilder
from foveate.media.converters.office.drawings import DrawingReader
from foveate.media.converters.office.markdown import format_comment, format_labelled, join_blocks
from foveate.media.converters.office.package import (
    A,
    Element,
    P,
    Package,
    R,
    find_attribute,
    get_local_name,
    is_true,
    parse_integer,
)
from foveate.media.converters.office.slide_layout import Box, Shape, arrange_shapes, format_slide

_SHAPE_TREE = f"{P}cSld/{P}spTree"
_TITLE_TYPES = ("title", "ctrTitle")
_MARGIN_LABELS = {"ftr": "Footer", "hdr": "Header", "dt": "Date", "sldNum": "Slide number"}
_MEDIA_TAGS = (A + "videoFile", A + "audioFile", A + "wavAudioFile", A + "quickTimeFile")


def read_presentation(data: bytes, builder: ContentBuilder) -> list[str]:
    """Return the Markdown of each slide of a PresentationML package."""
    package = Package(data)
    main_part_name, root = package.read_main_part()
    authors = {
        author.get("id"): author.get("name")
        for relationship_type in ("commentAuthors", "authors")
        if (part := package.read_related_xml(main_part_name, relationship_type)) is not None
        for author in part
    }
    section_names = {
        find_attribute(section, "{*}sldIdLst/{*}sldId", "id"): section.get("name", "")
        for section in root.iterfind(".//{*}sectionLst/{*}section")
    }
    slides: list[tuple[Element, _SlideReader | None, list[str]]] = []
    for entry in root.iterfind(f"{P}sldIdLst/{P}sldId"):
        part_name = package.get_target(main_part_name, entry.get(R + "id"))
        if (slide := package.read_xml(part_name)) is None:
            slides.append((entry, None, [builder.add_unconverted("missing slide")]))
        else:
            slide_reader = _SlideReader(package, part_name, slide, builder)
            slides.append((entry, slide_reader, slide_reader.format_content()))
    # Layouts are read last, so that logos do not precede the slides' own images.
    pages = []
    layout_texts: dict[str, str] = {}
    for number, (entry, reader, blocks) in enumerate(slides, 1):
        if reader:
            blocks += [
                format_labelled("Slide layout", reader.format_layout(layout_texts)),
                format_labelled("Speaker notes", reader.format_notes()),
                *reader.format_comments(authors),
            ]
        section = format_labelled("Section", section_names.get(entry.get("id"), ""))
        pages.append(format_slide(number, bool(reader and reader.is_hidden), [section, *blocks]))
    return pages


class _SlideReader:
    """Converts the shapes of a slide, a layout, a master or a notes page."""

    def __init__(
        self, package: Package, part_name: str, root: Element, builder: ContentBuilder
    ) -> None:
        self._package = package
        self._part_name = part_name
        self._root = root
        self._builder = builder
        self._drawings = DrawingReader(package, part_name, builder)
        self._kind = get_local_name(root)
        self._shape_texts: dict[str | None, str] = {}
        self.is_hidden = not is_true(root.get("show", "1"))
        # The layout and the master, from which placeholders inherit their position and bullets.
        self._ancestors: list[tuple[str, Element]] = []
        for relationship_type in ("slideLayout", "slideMaster") if self._kind == "sld" else ():
            part_name = next(iter(package.find_targets(part_name, relationship_type)), "")
            if (ancestor := package.read_xml(part_name)) is not None:
                self._ancestors.append((part_name, ancestor))

    def format_content(self) -> list[str]:
        blocks = [b for tree in self._root.iterfind(_SHAPE_TREE) for b in self._format_group(tree)]
        if self._kind == "sld":
            blocks += map(self._format_connector, self._root.iter(P + "cxnSp"))
        for image in self._root.iterfind(f"{P}cSld/{P}bg//{A}blip"):
            blocks.append(self._drawings.format_image(image, "background"))
        for _ in self._root.iterfind(f"{P}cSld/{P}controls//{P}control"):
            blocks.append(self._builder.add_unconverted("ActiveX control"))
        return blocks

    def format_layout(self, cache: dict[str, str]) -> str:
        """Return the content that the layout and the master display on this slide."""
        texts, child = [], self._root
        for part_name, root in self._ancestors:
            if not is_true(child.get("showMasterSp", "1")):
                break
            if part_name not in cache:
                reader = _SlideReader(self._package, part_name, root, self._builder)
                cache[part_name] = join_blocks(reader.format_content())
            texts.append(cache[part_name])
            child = root
        return join_blocks(texts)

    def format_notes(self) -> str:
        return join_blocks(
            block
            for part_name in self._package.find_targets(self._part_name, "notesSlide")
            if (root := self._package.read_xml(part_name)) is not None
            for block in _SlideReader(
                self._package, part_name, root, self._builder
            ).format_content()
        )

    def format_comments(self, authors: dict[str | None, str | None]) -> list[str]:
        return [
            format_comment(
                comment.findtext(P + "text")
                or self._drawings.format_text(comment.find("{*}txBody")),
                authors.get(comment.get("authorId")),
                comment.get("dt") or comment.get("created"),
                anchor=self._shape_texts.get(find_attribute(comment, "*/{*}spMk", "id") or "", ""),
                is_reply=get_local_name(comment) == "reply"
                or comment.find(".//{*}parentCm") is not None,
                is_resolved=comment.get("status") in ("resolved", "closed"),
            )
            for part_name in self._package.find_targets(self._part_name, "comments")
            if (root := self._package.read_xml(part_name)) is not None
            for comment in root.iter("{*}cm", "{*}reply")
        ]

    def _format_group(self, group: Element) -> list[str]:
        shapes = [
            shape
            for element in group
            if not get_local_name(element).endswith(("Pr", "extLst", "cxnSp"))
            if (shape := self._read_shape(element))
        ]
        return arrange_shapes(shapes)

    def _read_shape(self, element: Element) -> Shape | None:
        placeholder = element.find(f"*/{P}nvPr/{P}ph")
        kind = "" if placeholder is None else placeholder.get("type", "body")
        # A placeholder of a layout or master is a prompt that the slide does not display.
        if kind and (self._kind in ("sldLayout", "sldMaster") or kind == "sldImg"):
            return None
        inherited = [] if placeholder is None else self._find_inherited_shapes(placeholder)
        properties = element.find(f"*/{P}cNvPr")
        attributes = {} if properties is None else dict(properties.attrib)
        text = self._format_shape(element, kind, inherited, attributes.get("descr", ""))
        if not text or (kind == "sldNum" and self._kind == "notes"):
            return None
        self._shape_texts[attributes.get("id")] = text
        if url := self._drawings.get_url(element.find(f"*/{P}cNvPr/{A}hlinkClick")):
            text += f" ({url})"
        if is_true(attributes.get("hidden")):
            text = format_labelled("hidden", text)
        elif kind in _TITLE_TYPES:
            return Shape("### " + " ".join(text.splitlines()), None, is_title=True)
        elif kind in _MARGIN_LABELS:
            return Shape(format_labelled(_MARGIN_LABELS[kind], text), None)
        box = next(filter(None, map(_read_box, (element, *inherited))), None)
        return Shape(text, box, is_text=element.tag == P + "sp")

    def _format_shape(
        self, element: Element, kind: str, inherited: list[Element], description: str
    ) -> str:
        name = get_local_name(element)
        if name == "grpSp":
            return join_blocks(self._format_group(element))
        if (graphic := element.find(f"{A}graphic/{A}graphicData")) is not None:
            return self._drawings.format_graphic(graphic, description)
        if name not in ("sp", "pic"):
            kind = "ink drawing" if name == "contentPart" else "unknown element"
            return self._builder.add_unconverted(kind, description)
        list_styles = [s for e in inherited for s in e.iterfind(f"{P}txBody/{A}lstStyle")]
        if kind and kind not in (*_TITLE_TYPES, *_MARGIN_LABELS):
            for _, root in self._ancestors:
                list_styles += root.iterfind(f"{P}txStyles/{P}bodyStyle")
        blocks = [self._drawings.format_text(element.find(P + "txBody"), list_styles)]
        for image in element.iterfind(f"{P}blipFill/{A}blip"):
            blocks.append(self._drawings.format_image(image, description))
        for image in element.iterfind(f"{P}spPr/{A}blipFill/{A}blip"):
            blocks.append(self._drawings.format_image(image, description))
        if next(element.iter(*_MEDIA_TAGS), None) is not None:
            blocks.append(self._builder.add_unconverted("audio or video clip"))
        is_text_box = is_true(find_attribute(element, f"*/{P}cNvSpPr", "txBox"))
        if not any(blocks) and not kind and not is_text_box and self._kind == "sld":
            geometry = find_attribute(element, f"{P}spPr/{A}prstGeom", "prst") or "freeform"
            marker = self._builder.add_unconverted("textless shape", description or geometry)
            # Rectangles, lines and outlines are nearly always decoration, so they are only counted.
            is_decoration = geometry in ("rect", "roundRect", "line", "freeform")
            return "" if is_decoration and not description else marker
        return join_blocks(blocks, "\n")

    def _find_inherited_shapes(self, placeholder: Element) -> list[Element]:
        """Return the matching placeholder of the layout (by index) and the master (by type)."""
        shapes = []
        for _, root in self._ancestors:
            is_layout = root.tag == P + "sldLayout"
            key = placeholder.get("idx", "0") if is_layout else _get_master_type(placeholder)
            for candidate in root.iter(P + "ph"):
                if key == (candidate.get("idx", "0") if is_layout else _get_master_type(candidate)):
                    shapes += list(candidate.iterancestors())[2:3]
                    break
        return shapes

    def _format_connector(self, connector: Element) -> str:
        start, end = (
            " ".join(self._shape_texts.get(shape_id, "").split()) if shape_id else ""
            for tag in ("stCxn", "endCxn")
            for shape_id in [find_attribute(connector, f".//{A}{tag}", "id")]
        )
        has_head, has_tail = (
            find_attribute(connector, f".//{A}{tag}", "type") not in (None, "none")
            for tag in ("headEnd", "tailEnd")
        )
        if start and end:
            return f"[Connector: {start} {'—→←↔'[2 * has_head + has_tail]} {end}]"
        self._builder.add_unconverted("textless shape")
        return ""


def _get_master_type(placeholder: Element) -> str:
    kind = placeholder.get("type", "body")
    return "title" if kind in _TITLE_TYPES else kind if kind in _MARGIN_LABELS else "body"


def _read_box(shape: Element) -> Box | None:
    for path in (f"*/{A}xfrm", P + "xfrm"):
        if (transform := shape.find(path)) is not None:
            attributes = (("off", "x"), ("off", "y"), ("ext", "cx"), ("ext", "cy"))
            return Box(*(parse_integer(find_attribute(transform, A + t, n)) for t, n in attributes))
    return None
