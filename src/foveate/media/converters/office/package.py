"""Opens the ZIP package of an Office Open XML or OpenDocument file."""

import io
import posixpath
import zipfile
from dataclasses import dataclass
from typing import TypeAlias
from urllib.parse import unquote

from lxml import etree

from foveate.media.document_types import make_missing_part_error

Element: TypeAlias = etree._Element

_SCHEMAS = "http://schemas.openxmlformats.org/"
_STRICT_SCHEMAS = "http://purl.oclc.org/ooxml/"
# Each constant is a namespace in Clark notation, so that `A + "p"` is a tag.
A = f"{{{_SCHEMAS}drawingml/2006/main}}"
M = f"{{{_SCHEMAS}officeDocument/2006/math}}"
P = f"{{{_SCHEMAS}presentationml/2006/main}}"
R = f"{{{_SCHEMAS}officeDocument/2006/relationships}}"
W = f"{{{_SCHEMAS}wordprocessingml/2006/main}}"
_MC = f"{{{_SCHEMAS}markup-compatibility/2006}}"
# An mc:Choice with one of these elements has more content than its mc:Fallback, which is an image,
# a message for old applications or a duplicate. Otherwise the fallback is the readable form.
_PREFERRED_CHOICE_TAGS = ("{*}chart", "{*}wsp", "{*}wgp", "{*}wpc", "{*}oMath")


@dataclass(frozen=True, slots=True)
class Relationship:
    """A reference from one part to another part or to a URL.

    Attributes:
        type: The last segment of the relationship type, such as "image" or "chart".
        target: The part name without a leading slash, or the URL if `is_external`.
        is_external: Whether the target is outside the package.
    """

    type: str
    target: str
    is_external: bool


class Package:
    """A ZIP package. Part names are case-insensitive and have no leading slash."""

    def __init__(self, data: bytes) -> None:
        self._archive = zipfile.ZipFile(io.BytesIO(data))
        self._entries = {_normalize_name(e.filename): e for e in self._archive.infolist()}
        self._roots: dict[str, Element] = {}
        self._relationships: dict[str, dict[str, Relationship]] = {}

    def __contains__(self, part_name: str) -> bool:
        return _normalize_name(part_name) in self._entries

    def read_bytes(self, part_name: str) -> bytes | None:
        """Return the content of a part, or None if it is missing."""
        entry = self._entries.get(_normalize_name(part_name))
        return self._archive.read(entry) if entry else None

    def read_xml(self, part_name: str) -> Element | None:
        """Return the cached result of `parse_xml` for a part, or None if it is missing or empty."""
        if part_name not in self._roots and (data := self.read_bytes(part_name)):
            self._roots[part_name] = parse_xml(data)
        return self._roots.get(part_name)

    def get_relationships(self, part_name: str) -> dict[str, Relationship]:
        """Return the relationships of a part by id. The package's own have `part_name=""`."""
        if part_name not in self._relationships:
            directory, name = posixpath.split(part_name)
            root = self.read_xml(posixpath.join(directory, "_rels", f"{name}.rels"))
            relationships = self._relationships[part_name] = {}
            for element in () if root is None else root:
                target = element.get("Target", "")
                if not (is_external := element.get("TargetMode") == "External"):
                    target = posixpath.join(directory, target.replace("\\", "/"))
                    target = posixpath.normpath(target).lstrip("/")
                relationships[element.get("Id", "")] = Relationship(
                    element.get("Type", "").rpartition("/")[2], target, is_external
                )
        return self._relationships[part_name]

    def get_target(self, part_name: str, relationship_id: str | None) -> str:
        """Return the name of the part that a relationship references, or "" if there is none."""
        relationship = self.get_relationships(part_name).get(relationship_id or "")
        return relationship.target if relationship and not relationship.is_external else ""

    def find_targets(self, part_name: str, relationship_type: str) -> list[str]:
        """Return the names of the parts that `part_name` references with `relationship_type`."""
        return [
            relationship.target
            for relationship in self.get_relationships(part_name).values()
            if relationship.type == relationship_type and not relationship.is_external
        ]

    def read_main_part(self) -> tuple[str, Element]:
        """Return the name and the root of the main part of an Office Open XML package.

        Raises:
            InvalidMediaError: If the part is missing.
        """
        for part_name in self.find_targets("", "officeDocument"):
            if (root := self.read_xml(part_name)) is not None:
                return part_name, root
        raise make_missing_part_error("main part")

    def read_related_xml(self, part_name: str, relationship_type: str) -> Element | None:
        """Return the root of the first part of `find_targets`, or None if there is none."""
        targets = self.find_targets(part_name, relationship_type)
        return self.read_xml(targets[0]) if targets else None


def parse_xml(data: bytes) -> Element:
    """Parse a part without resolving entities.

    Strict namespaces become Transitional ones, and each mc:AlternateContent is replaced by the
    content of one branch, so that a reader handles one form of each element and reads it once.
    """
    parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
    root = etree.fromstring(data, parser)
    if root.getroottree().docinfo.internalDTD is not None:
        etree.strip_elements(root, etree.Entity, with_tail=False)
    if get_tag(root).startswith("{" + _STRICT_SCHEMAS):
        for element in root.iter():
            element.tag = _to_transitional(get_tag(element))
            for name, value in element.items():
                del element.attrib[name]
                element.set(_to_transitional(name), value)
    for alternatives in list(root.iter(_MC + "AlternateContent")):
        branch = _select_branch(alternatives)
        for child in [] if branch is None else list(branch):
            alternatives.addprevious(child)
        if (parent := alternatives.getparent()) is not None:
            parent.remove(alternatives)
    return root


def get_tag(element: Element) -> str:
    """Return the tag of `element` in Clark notation."""
    return str(element.tag)


def get_local_name(element: Element) -> str:
    """Return the tag of `element` without its namespace."""
    return str(element.tag).rpartition("}")[2]


def find_attribute(element: Element | None, path: str, name: str = "val") -> str | None:
    """Return the attribute `name` of the first match of `path`, or None if there is none."""
    match = None if element is None else element.find(path)
    return None if match is None else match.get(name)


def parse_integer(value: str | None, default: int = 0) -> int:
    """Return `value` as an integer, or `default` if it is missing or invalid."""
    try:
        return int(value or "")
    except ValueError:
        return default


def is_true(value: str | None) -> bool:
    """Return whether an attribute has one of the true values of an XML Boolean."""
    return value in ("1", "true", "on")


def _normalize_name(part_name: str) -> str:
    return unquote(part_name).replace("\\", "/").lstrip("/").lower()


def _to_transitional(name: str) -> str:
    if not name.startswith("{" + _STRICT_SCHEMAS):
        return name
    family, _, rest = name[len(_STRICT_SCHEMAS) + 1 :].partition("/")
    return f"{{{_SCHEMAS}{family}/2006/{rest}"


def _select_branch(alternatives: Element) -> Element | None:
    choices, fallback = alternatives.findall(_MC + "Choice"), alternatives.find(_MC + "Fallback")
    for choice in choices:
        if next(choice.iter(*_PREFERRED_CHOICE_TAGS), None) is not None:
            return choice
    return fallback if fallback is not None and len(fallback) else next(iter(choices), None)
