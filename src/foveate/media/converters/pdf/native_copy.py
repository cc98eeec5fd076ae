"""Builds the copy of a PDF that is sent natively.

The copy is a new document with only the entries that draw the pages. Everything else is either
metadata or text that is missing from the text rendering, which is what guardrails scan.
"""

import io
from collections.abc import Iterable
from typing import Any

from pypdf import PageObject, PdfReader, PdfWriter
from pypdf.generic import (
    ArrayObject,
    ContentStream,
    DecodedStreamObject,
    DictionaryObject,
    EncodedStreamObject,
    IndirectObject,
    NameObject,
    NullObject,
    StreamObject,
    TextStringObject,
)

from foveate.media.converters.pdf.image_streams import strip_image_stream


def _make_names(names: str) -> frozenset[str]:
    return frozenset(f"/{name}" for name in names.split())


_CATALOG_KEYS = _make_names("Type Pages AcroForm OCProperties Version")
_PAGE_KEYS = _make_names("MediaBox CropBox Rotate UserUnit Group")
_PAGE_STRUCTURE_KEYS = _make_names("Type Parent Resources Contents Annots")
_RESOURCE_KEYS = _make_names("ExtGState ColorSpace Pattern Shading Font Properties")
_XOBJECT_KEYS = _make_names(
    "Type Subtype Filter DecodeParms Width Height ColorSpace BitsPerComponent Intent ImageMask "
    "Mask Decode Interpolate SMask SMaskInData Matte OC FormType BBox Matrix Group Resources"
)
_ANNOTATION_KEYS = _make_names(
    "Type Subtype Rect F C IC CA BM BS BE Border QuadPoints InkList L LE CL Vertices RD DA Q OC"
)
_FIELD_KEYS = _make_names("FT Ff DA Q MaxLen")
_REMOVED_KEYS = _make_names(
    "Metadata PieceInfo LastModified AF EF Thumb AA JS OPI Alternates Alt ActualText CreatorInfo "
    "User Parent Configs Order Creator PTEX.FileName PTEX.InfoDict"
)
_REMOVED_ANNOTATIONS = _make_names("Popup FileAttachment Sound Movie Screen RichMedia 3D")
_INVISIBLE_OR_HIDDEN_FLAGS, _PASSWORD_FLAG = 0b11, 1 << 13
_MAX_FIELD_DEPTH = 32
# Parsing a content stream is slow, so only a stream that contains one of these is parsed.
_CONTENT_INDICATORS = (b"/Alt", b"/ActualText", b"/E ", b"/E(", b"/E<", b"/DCT", b"#", b"\n%")
_NAME_DELIMITERS = b"\0\t\n\f\r /%[(<"


def _get_entry(dictionary: Any, key: str, default: Any = None) -> Any:
    value = dictionary.get(key) if isinstance(dictionary, dict) else None
    value = None if value is None else value.get_object()
    return default if value is None or isinstance(value, NullObject) else value


def _make_dictionary(**entries: Any) -> DictionaryObject:
    return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})


def _uses_name(content: bytes, name: str) -> bool:
    if b"#" in (token := NameObject(name).renumber()):  # It has more than one spelling.
        return True
    return any(token + bytes([delimiter]) in content for delimiter in _NAME_DELIMITERS)


class NativeCopy:
    """A deterministic copy of a PDF, without metadata, embedded files, scripts or hidden text.

    Args:
        data: An unencrypted PDF.
        max_actual_text: The length up to which a replacement text is retained. Short ones spell
            ligatures and emoji.

    Attributes:
        data: The copy.
        has_removals: Whether the source had an entry that the copy lacks.
        has_actual_text: Whether the source replaces the text of some of its glyphs.
        has_fields: Whether the copy has form fields.
    """

    def __init__(self, data: bytes, max_actual_text: int = 4) -> None:
        reader, self._writer = PdfReader(io.BytesIO(data)), PdfWriter()
        self._max_actual_text = max_actual_text
        self._references: dict[int, IndirectObject] = {}
        self._fields = ArrayObject()
        catalog = reader.root_object
        self.has_removals = bool(reader.metadata or catalog.keys() - _CATALOG_KEYS)
        self.has_actual_text = False
        for page in reader.pages:
            self._copy_page(page)
        root = self._writer.root_object
        root.update(self._copy_entries(catalog, {"/OCProperties"}))
        self.has_fields = bool(self._fields)
        if self.has_fields:
            source_form = _get_entry(catalog, "/AcroForm", {})
            form = self._copy_entries(source_form, _make_names("DA Q NeedAppearances"))
            fonts = self._copy_entries(_get_entry(source_form, "/DR", {}), {"/Font"})
            form.update(_make_dictionary(Fields=self._fields, DR=fonts))
            root.update(_make_dictionary(AcroForm=form))
        self._writer.metadata = None
        self._writer.pdf_header = "%PDF-1.7"
        self._writer.write(buffer := io.BytesIO())
        self.data = buffer.getvalue()

    def _add_object(self, value: Any) -> IndirectObject:
        # pypdf has no public method that adds an indirect object.
        return self._writer._add_object(value)

    def _copy_page(self, source: PageObject) -> None:
        page = self._writer.add_blank_page(612, 792)
        page.update(self._copy_entries(source, _PAGE_KEYS))
        self.has_removals |= bool(source.keys() & _REMOVED_KEYS - _PAGE_STRUCTURE_KEYS)
        contents = _get_entry(source, "/Contents", [])
        streams = [s.get_object() for s in (contents if isinstance(contents, list) else [contents])]
        content = b"\n".join(s.get_data() for s in streams if isinstance(s, StreamObject))
        page.update(
            _make_dictionary(
                Contents=self._add_object(self._copy_content(content)),
                Resources=self._copy_resources(_get_entry(source, "/Resources", {}), content),
            )
        )
        annotations = (
            self._copy_annotation(a.get_object()) for a in _get_entry(source, "/Annots", [])
        )
        if retained := ArrayObject(item for item in annotations if item is not None):
            page.update(_make_dictionary(Annots=retained))

    def _copy_entries(self, source: Any, keys: Iterable[str]) -> DictionaryObject:
        retained_keys = set(keys)
        return DictionaryObject(
            {key: self._copy_value(item) for key, item in source.items() if key in retained_keys}
        )

    def _copy_value(self, value: Any) -> Any:
        if isinstance(value, IndirectObject):
            return self._copy_reference(value)
        if isinstance(value, list):
            return ArrayObject(map(self._copy_value, value))
        if not isinstance(value, dict):
            return NullObject() if value is None else value
        kind, subtype = _get_entry(value, "/Type"), _get_entry(value, "/Subtype")
        if kind in ("/Page", "/Catalog", "/Filespec", "/EmbeddedFile", "/Metadata"):
            return NullObject()
        self.has_removals |= bool(value.keys() & _REMOVED_KEYS)
        is_xobject = isinstance(value, StreamObject) and subtype in ("/Image", "/Form")
        keys = _XOBJECT_KEYS if is_xobject else value.keys() - _REMOVED_KEYS - {"/Length"}
        if isinstance(value, StreamObject):
            return self._copy_stream(value, keys, is_content=subtype == "/Form" or "/BBox" in value)
        copy = self._copy_entries(value, keys)
        if isinstance(_get_entry(value, "/Name"), TextStringObject | bytes):
            copy.update(_make_dictionary(Name=TextStringObject("Layer")))
        return copy

    def _copy_reference(self, source: IndirectObject) -> Any:
        if source.idnum not in self._references:
            value = source.get_object()
            if not isinstance(value, dict | list):
                return self._copy_value(value)
            # The reference is registered first, because objects can refer to each other.
            reference = self._references[source.idnum] = self._add_object(DictionaryObject())
            self._writer._replace_object(reference, self._copy_value(value))
        return self._references[source.idnum]

    def _copy_stream(
        self, source: StreamObject, keys: Iterable[str], is_content: bool
    ) -> StreamObject:
        if is_content:
            copy = self._copy_content(content := source.get_data())
            keys = set(keys) - {"/Filter", "/DecodeParms", "/Resources"}
            if (resources := _get_entry(source, "/Resources")) is not None:
                copy.update(_make_dictionary(Resources=self._copy_resources(resources, content)))
        else:
            if (stripped := strip_image_stream(source)) is not None:
                source, self.has_removals = stripped, True
            # The base class's methods access the data without decoding or encoding it.
            StreamObject.set_data(copy := EncodedStreamObject(), StreamObject.get_data(source))
        copy.update(self._copy_entries(source, keys))
        return copy

    def _copy_resources(self, source: Any, content: bytes) -> DictionaryObject:
        """Copy a resource dictionary, without the XObjects that `content` never draws."""
        copy = self._copy_entries(source, _RESOURCE_KEYS - {"/Properties"})
        xobjects, used = _get_entry(source, "/XObject", {}), set[str]()
        pending = [content]
        while pending:
            current = pending.pop()
            for name in [n for n in xobjects if n not in used and _uses_name(current, n)]:
                used.add(name)
                xobject = _get_entry(xobjects, name, {})
                # A form without resources of its own uses those of its parent.
                if _get_entry(xobject, "/Subtype") == "/Form" and "/Resources" not in xobject:
                    pending.append(xobject.get_data())
        properties = _get_entry(source, "/Properties", {})
        layers = [n for n in properties if _get_entry(properties[n], "/Type") in ("/OCG", "/OCMD")]
        self.has_actual_text |= any(_get_entry(properties[n], "/ActualText") for n in properties)
        retained_properties = DictionaryObject({name: DictionaryObject() for name in properties})
        retained_properties.update(self._copy_entries(properties, layers))
        copy.update(
            _make_dictionary(
                XObject=self._copy_entries(xobjects, used), Properties=retained_properties
            )
        )
        return copy

    def _copy_content(self, content: bytes) -> StreamObject:
        """Return a compressed content stream without comments, alt text or image metadata."""
        (stream := DecodedStreamObject()).set_data(content)
        if any(indicator in b"\n" + content for indicator in _CONTENT_INDICATORS):
            parsed = ContentStream(stream, None, "bytes")
            parsed.operations = [self._copy_operation(*item) for item in parsed.operations]
            stream.set_data(parsed.get_data())
        return stream.flate_encode(level=3)

    def _copy_operation(self, operands: Any, operator: bytes) -> tuple[Any, bytes]:
        if operator in (b"BDC", b"DP") and operands and isinstance(operands[-1], dict):
            actual_text = operands[-1].get("/ActualText")
            properties = DictionaryObject()
            if isinstance(actual_text, str | bytes):
                self.has_actual_text = True
                # The operand is undecoded, so a character may be two bytes after a byte order mark.
                if self._max_actual_text and len(actual_text) <= 2 * self._max_actual_text + 2:
                    properties.update(_make_dictionary(ActualText=actual_text))
            self.has_removals |= bool(operands[-1].keys() - properties.keys() - {"/MCID"})
            return [operands[0], properties], operator
        if operator == b"INLINE IMAGE":
            settings, image = dict(operands["settings"]), EncodedStreamObject()
            StreamObject.set_data(image, operands["data"])
            for key, abbreviation in (("/Filter", "/F"), ("/DecodeParms", "/DP")):
                if (
                    value := settings.pop(key, None) or settings.pop(abbreviation, None)
                ) is not None:
                    image[NameObject(key)] = value
            if (stripped := strip_image_stream(image)) is not None:
                self.has_removals = True
                data = StreamObject.get_data(stripped) + b"\n"
                return {"settings": DictionaryObject(settings | stripped), "data": data}, operator
        return operands, operator

    def _copy_annotation(self, source: Any) -> IndirectObject | None:
        subtype = _get_entry(source, "/Subtype")
        is_hidden = int(_get_entry(source, "/F", 0)) & _INVISIBLE_OR_HIDDEN_FLAGS
        action = _get_entry(source, "/A")
        uri = _get_entry(action, "/URI") if _get_entry(action, "/S") == "/URI" else None
        if not subtype or subtype in _REMOVED_ANNOTATIONS or is_hidden:
            self.has_removals = True
            return None
        if subtype == "/Link" and not isinstance(uri, str | bytes):
            return None
        reference = self._add_object(copy := self._copy_entries(source, _ANNOTATION_KEYS))
        if subtype == "/Link":
            copy.update(_make_dictionary(A=_make_dictionary(S=NameObject("/URI"), URI=uri)))
            return reference
        self.has_removals |= "/T" in source or "/Parent" in source
        appearance = _get_entry(source, "/AP", {}).get("/N")
        state = _get_entry(source, "/AS") or _get_inherited(source, "/V")
        has_states = appearance is not None and not isinstance(
            appearance.get_object(), StreamObject
        )
        if has_states:  # Only the current state is drawn, and therefore scanned.
            appearance = _get_entry(source["/AP"], "/N", {}).get(str(state))
            state = NameObject("/Off" if appearance is None or state == "/Off" else "/Yes")
            copy.update(_make_dictionary(AS=state))
        if appearance is not None:
            normal = self._copy_value(appearance)
            normal = DictionaryObject({state: normal}) if has_states else normal
            copy.update(_make_dictionary(AP=_make_dictionary(N=normal)))
        if subtype == "/Widget":
            copy.update(self._copy_field(source, state))
            self._fields.append(reference)
        elif isinstance(contents := _get_entry(source, "/Contents"), TextStringObject | bytes):
            copy.update(_make_dictionary(Contents=contents))
        return reference

    def _copy_field(self, widget: Any, state: Any) -> DictionaryObject:
        """Return the entries that make `widget` a field of its own, with the displayed value."""
        inherited = {NameObject(key): _get_inherited(widget, key) for key in sorted(_FIELD_KEYS)}
        field = self._copy_entries(inherited, [k for k, v in inherited.items() if v is not None])
        style = self._copy_entries(_get_entry(widget, "/MK", {}), _make_names("BC BG R"))
        field.update(_make_dictionary(T=TextStringObject(f"{len(self._fields) + 1}"), MK=style))
        kind, value = _get_inherited(widget, "/FT"), _get_inherited(widget, "/V")
        for option in _get_inherited(widget, "/Opt") or ():
            if isinstance(pair := option.get_object(), list) and pair[0].get_object() == value:
                value = pair[-1].get_object()
                break
        if kind == "/Btn":
            is_checked = isinstance(state, NameObject) and state != "/Off"
            field.update(_make_dictionary(V=NameObject("/Yes" if is_checked else "/Off")))
        elif isinstance(value, TextStringObject | bytes) and kind in ("/Tx", "/Ch"):
            is_password = int(_get_inherited(widget, "/Ff") or 0) & _PASSWORD_FLAG
            field.update({} if is_password else _make_dictionary(V=value))
        return field


def _get_inherited(field: Any, key: str) -> Any:
    for _ in range(_MAX_FIELD_DEPTH):
        if (value := _get_entry(field, key)) is not None:
            return value
        field = _get_entry(field, "/Parent")
    return None
