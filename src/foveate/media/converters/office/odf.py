"""Reads OpenDocument text documents and presentations."""

from foveate.media.converters.office.content_builder import ContentBuilder
from foveate.media.converters.office.markdown import format_labelled, join_blocks
from foveate.media.converters.office.odf_styles import OdfStyleSheet, get_attribute
from foveate.media.converters.office.odf_text import OdfTextReader
from foveate.media.converters.office.package import Element, Package, get_local_name
from foveate.media.converters.office.slide_layout import Box, Shape, arrange_shapes, format_slide
from foveate.media.document_types import make_encrypted_error, make_missing_part_error

_POINTS_PER_UNIT = {"cm": 72 / 2.54, "mm": 72 / 25.4, "in": 72, "pt": 1, "pc": 12, "px": 0.75}
_MARGIN_VARIANTS = {"": "", "first": " (first page)", "left": " (even pages)"}
_DECLARATIONS = {"header": "Header", "footer": "Footer", "date-time": "Date"}


def read_odf_document(data: bytes, builder: ContentBuilder) -> list[str]:
    """Return the Markdown of a text document as one page, or of each slide of a presentation.

    Raises:
        InvalidMediaError: If the file is encrypted, or has no document body.
    """
    package = Package(data)
    manifest = package.read_xml("META-INF/manifest.xml")
    if manifest is not None and manifest.find("*/{*}encryption-data") is not None:
        raise make_encrypted_error()
    content = package.read_xml("content.xml")
    if content is None or (body := content.find("{*}body/*")) is None:
        raise make_missing_part_error("document body")
    if (styles := package.read_xml("styles.xml")) is None:
        styles = content
    is_presentation = get_local_name(body) != "text"
    style_sheet = OdfStyleSheet([styles, content])
    reader = OdfTextReader(package, content, style_sheet, builder, is_presentation)
    # Automatic styles are local to their part, so master pages need their own reader.
    master_reader = OdfTextReader(
        package, styles, OdfStyleSheet([styles]), builder, is_presentation
    )
    masters = {
        get_attribute(e, "name"): e for e in styles.iterfind("{*}master-styles/{*}master-page")
    }
    if not is_presentation:
        text = reader.format_blocks(body)
        headers, footers = (
            _format_margins(master_reader, list(masters.values()), k) for k in ("header", "footer")
        )
        return [join_blocks([*headers, text, *reader.pop_notes(), *footers])]
    slides = body.findall("{*}page")
    contents = [_format_shapes(reader, slide) + reader.pop_notes() for slide in slides]
    pages, master_texts = [], dict[str, str]()
    for number, (slide, blocks) in enumerate(zip(slides, contents, strict=True), 1):
        properties = style_sheet.get_properties("drawing-page", get_attribute(slide, "style-name"))
        for kind, label in _DECLARATIONS.items():
            for declaration in body.iterfind(f"{{*}}{kind}-decl"):
                is_used = get_attribute(declaration, "name") == get_attribute(
                    slide, f"use-{kind}-name"
                )
                if is_used and properties.get(f"display-{kind}") != "false":
                    blocks.append(format_labelled(label, declaration.text or ""))
        name = get_attribute(slide, "master-page-name")
        if name in masters and properties.get("background-objects-visible") != "false":
            if name not in master_texts:
                master_texts[name] = join_blocks(_format_shapes(master_reader, masters[name]))
            blocks.append(format_labelled("Slide layout", master_texts[name]))
        for notes in slide.iterfind("{*}notes"):
            blocks.append(format_labelled("Speaker notes", reader.format_blocks(notes)))
        blocks += map(reader.format_element, slide.iterfind("{*}annotation"))
        pages.append(format_slide(number, properties.get("visibility") == "hidden", blocks))
    return pages


def _format_margins(reader: OdfTextReader, masters: list[Element], kind: str) -> list[str]:
    labels: dict[str, str] = {}
    for element in (child for master in masters for child in master):
        name, _, variant = get_local_name(element).partition("-")
        if name == kind:
            is_hidden = get_attribute(element, "display") == "false"
            detail = " (not displayed)" if is_hidden else _MARGIN_VARIANTS.get(variant, "")
            labels.setdefault(reader.format_blocks(element), f"Page {kind}{detail}")
    return [format_labelled(label, text) for text, label in labels.items()]


def _format_shapes(reader: OdfTextReader, page: Element) -> list[str]:
    shapes = []
    for element in page:
        name, kind = get_local_name(element), get_attribute(element, "class")
        is_prompt = kind and get_local_name(page) == "master-page"
        if (
            is_prompt
            or name in ("notes", "annotation")
            or not (text := reader.format_element(element))
        ):
            continue
        if kind == "title":
            shapes.append(Shape("### " + " ".join(text.split()), None, is_title=True))
        else:
            is_text = name != "g" and not text.startswith(("|", "[", "Chart ("))
            shapes.append(Shape(text, _read_box(element), is_text=is_text))
    return arrange_shapes(shapes)


def _read_box(shape: Element) -> Box | None:
    for element in shape.iter():  # A group has no position of its own.
        lengths = [get_attribute(element, name) for name in ("x", "y", "width", "height")]
        try:
            return Box(*(float(text[:-2]) * _POINTS_PER_UNIT[text[-2:]] for text in lengths))
        except (KeyError, ValueError):
            continue
    return None
