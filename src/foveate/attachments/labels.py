"""The text that a model receives around an attachment, or instead of it.

The text has no counter or timestamp, so the same history always produces the same request bytes.
Rewording it changes every stored conversation's prefix digest, which discards stored reasoning
and invalidates the vendor's prompt cache.
"""

from foveate.core.attachments import MediaRef
from foveate.core.notices import NoticeCode
from foveate.core.renditions import Rendition, RenditionSet
from foveate.core.sanitize import escape_frame_tags, quote_attribute, wrap_in_frame

_KIND_NAMES = {"pdf": "PDF"}
_REASON_PHRASES = {
    NoticeCode.PURGED: "was deleted",
    NoticeCode.MISSING: "is no longer stored",
    NoticeCode.UNUSABLE: "could not be used",
    NoticeCode.UNSUPPORTED: "is not shown, as this model cannot take it",
    NoticeCode.POLICY: "is not shown, as it exceeds a limit",
    NoticeCode.REJECTED: "was rejected by the model's provider and is not shown",
    NoticeCode.GUARDRAIL: "was removed by a guardrail",
    NoticeCode.DROPPED: "was omitted from context to make room",
    NoticeCode.SUMMARISED: "was omitted from context along with the turns that were summarised",
}


def format_reason(reason: NoticeCode, detail: str = "") -> str:
    """Return the predicate of a sentence whose subject is the attachment."""
    return f"{_REASON_PHRASES[reason]}. {detail}".strip()


def format_placeholder(ref: MediaRef, reason: NoticeCode, detail: str = "") -> str:
    kind = _KIND_NAMES.get(ref.kind, ref.kind)
    return f"[{kind} {ref.id} {escape_frame_tags(format_reason(reason, detail))}]"


def format_ingest_failure(detail: str) -> str:
    """Return the placeholder for a file that failed before it had an id."""
    return f"[An attachment {escape_frame_tags(format_reason(NoticeCode.UNUSABLE, detail))}]"


def get_rendition_id(ref: MediaRef, rendition_set: RenditionSet, rendition: Rendition) -> str:
    """Give each tile, page or crop its own id, so that its coordinates can be mapped back."""
    image_count = sum(other.kind == "image" for other in rendition_set.renditions)
    if rendition.kind != "image" or (image_count == 1 and not ref.selection):
        return ref.id
    return f"{ref.id}.{rendition.sha256[:4]}"


def format_label(ref: MediaRef, rendition_set: RenditionSet, rendition: Rendition) -> str:
    name = quote_attribute(ref.name) if ref.name else ""
    items = [get_rendition_id(ref, rendition_set, rendition), name, rendition.label]
    if rendition.kind == "image" and ref.kind == "image" and rendition.box:
        left, top, right, bottom = map(round, rendition.box)
        size = (right - left, bottom - top)
        area = f"x {left} to {right} and y {top} to {bottom}"
        if ref.pages:  # The size in `ref` is that of the first page, and other pages may differ.
            items += [area] * bool(ref.selection and ref.selection.region)
        elif size != (ref.width, ref.height):
            items.append(f"{area} of {ref.width}x{ref.height}")
        if size != (rendition.width, rendition.height):
            items.append(f"{size[0]}x{size[1]} scaled to {rendition.width}x{rendition.height}")
    return f"[{', '.join(filter(None, items))}]"


def format_text_frame(ref: MediaRef, rendition: Rendition, text: str) -> str:
    attributes = {"id": ref.id, "name": ref.name, "type": ref.media_type, "part": rendition.label}
    return wrap_in_frame("attachment", text, **{k: v for k, v in attributes.items() if v})


def format_omissions(ref: MediaRef, rendition_set: RenditionSet, can_look: bool) -> list[str]:
    changes = (change for change in rendition_set.changes if change.notifies_model)
    notes = [f"[About {ref.id}: {escape_frame_tags(change.message)}]" for change in changes]
    if rendition_set.omitted:
        remedy = " Call look with those page numbers to see them." if can_look else ""
        notes.append(f"[{ref.id} is shown in part. Left out: {rendition_set.omitted}.{remedy}]")
    if rendition_set.audio_omitted:
        notes.append(f"[The sound of {ref.id} is left out, as this model cannot hear it.]")
    return notes
