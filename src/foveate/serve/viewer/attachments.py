"""Describes an attachment and its renditions for the viewer's page."""

import re
from typing import Any

from msgspec.structs import replace

from foveate.attachments import labels
from foveate.core import entries as e
from foveate.core.attachments import MediaRef
from foveate.core.renditions import Rendition
from foveate.core.request import Media
from foveate.media import document_types
from foveate.request.turn_builder import TextEdit
from foveate.serve.viewer.previews import is_source_text
from foveate.serve.viewer.text_changes import describe_edit

# The labels that `DocumentPages` writes. A member of a member is "member 2, member 1".
_MEMBER_LABEL = re.compile(r"(?:name of )?(member \d+(?:, member \d+)*)")
_CONTENT_LABEL = re.compile(r"^name of|list of members$|^search results$|^query result$")
_CONTENT_TYPES = {
    "name of": "member_name",
    "list of members": "member_list",
    "search results": "search_results",
    "query result": "query_result",
}


def serialize_attachment(ref: MediaRef, resolution: e.AttachmentResolved | None) -> dict[str, Any]:
    attachment: dict[str, Any] = {
        "id": ref.id,
        "ref": ref,
        "filename": ref.name or f"{ref.id}.{document_types.choose_extension(ref.media_type)}",
        "is_extracted": ref.kind == "document" and not is_source_text(ref.media_type),
        "renditions": [],
        "changes": [],
        "notes": [],
    }
    if resolution is None or (rendition_set := resolution.rendition_set) is None:
        return attachment | {
            "placeholder": resolution and resolution.placeholder,
            "reason": resolution and resolution.reason,
        }
    for rendition in rendition_set.renditions:
        if rendition.kind == "text":
            label = labels.format_text_frame(ref, rendition, "").partition("\n")[0]
        else:
            label = labels.format_label(ref, rendition_set, rendition)
        is_original = rendition.sha256 == ref.sha256
        member = _MEMBER_LABEL.match(rendition.label)
        content = _CONTENT_LABEL.search(rendition.label)
        attachment["renditions"].append(
            {
                "rendition": rendition,
                "label": label,
                "filename": attachment["filename"] if is_original else _name_file(ref, rendition),
                "member": member and member[1],
                "content": content and _CONTENT_TYPES[content[0]],
            }
        )
    return attachment | {
        "changes": [
            change.message for change in rendition_set.changes if not change.notifies_model
        ],
        "notes": labels.format_omissions(ref, rendition_set, can_look=False),
    }


def serialize_embedded_file(
    ref: MediaRef, resolution: e.AttachmentResolved | None, file: Media | TextEdit
) -> dict[str, Any]:
    """Describe a file in a server tool's block, which has one text or one unlabelled rendition."""
    attachment = serialize_attachment(ref, resolution)
    if isinstance(file, TextEdit):
        return attachment | {"renditions": [], "sent_notes": [describe_edit(file)]}
    [entry] = (entry for entry in attachment["renditions"] if entry["rendition"].kind != "text")
    if file.sha256 == ref.sha256:
        rendition = replace(entry["rendition"], sha256=ref.sha256, size=ref.size)
        entry |= {"rendition": rendition, "filename": attachment["filename"]}
        attachment["changes"] = []
    return attachment | {"renditions": [entry | {"label": None}], "sent_notes": []}


def _name_file(ref: MediaRef, rendition: Rendition) -> str:
    """Return a download name such as "report-page-2-of-9.png"."""
    stem = (ref.name or "").rpartition(".")[0] or ref.name or ref.id
    suffix = "-".join(re.findall(r"\w+", rendition.label)[:8]) or "sent"
    return f"{stem[:150]}-{suffix}.{document_types.choose_extension(rendition.media_type)}"
