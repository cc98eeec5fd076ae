"""Records the correction that a provider error calls for, so that the next request can succeed."""

from dataclasses import dataclass
from typing import Any

from foveate.attachments.constraints import ModelConstraints
from foveate.core.entries import OverridableField, ProfileOverridden
from foveate.core.entry_buffer import EntryBuffer
from foveate.core.errors import ProviderError, Refusal
from foveate.core.request import Media
from foveate.request.builder import RequestBuilder
from foveate.run.journal_writer import JournalWriter
from foveate.run.rejection_isolation import RejectionIsolator

_Override = tuple[OverridableField, Any]
_MODALITY_OVERRIDES: dict[str, _Override] = {
    "image": ("vision", "no"),
    "pdf": ("pdf", False),
    "audio": ("audio_types", ()),
    "video": ("video_types", ()),
}
# The fraction of a stated context window that input may use. The rest is for the reply.
_INPUT_WINDOW_FRACTION = 0.9
# The new limit, as a fraction of the rejected size, when the error states no usable limit.
_BACKOFF_FRACTION = 0.7


@dataclass(slots=True, kw_only=True, repr=False, eq=False)
class RejectionRecovery:
    entries: EntryBuffer
    writer: JournalWriter
    model: ModelConstraints
    tenant_overrides: dict[str, dict[str, Any]]
    builder: RequestBuilder
    isolator: RejectionIsolator

    async def correct_request(self, error: ProviderError) -> bool:
        """Add the entries that correct `error`. Return whether another attempt could succeed."""
        refusal = error.refusal
        with self.writer.collect_entries(self.builder):
            if refusal is None or refusal.kind in ("bad_media", "moderated"):
                should_retry = await self.isolator.isolate_rejected_content(error)
            elif refusal.kind == "stale_reasoning":
                self.builder.drop_all_reasoning()
                return True
            else:
                should_retry = self._override_profile(refusal)
        self.model.refresh_overrides()
        self.builder.reset()
        return should_retry

    def _override_profile(self, refusal: Refusal) -> bool:
        included = self.builder.list_included()
        media = [part for _, parts in included for part in parts if isinstance(part, Media)]
        stated_limit = refusal.limit
        override: _Override | None
        if refusal.kind == "modality":
            modality = refusal.modality or "image"
            was_sent = any(part.kind == modality for part in media)
            override = _MODALITY_OVERRIDES[modality] if was_sent else None
        elif refusal.kind == "image_too_small":
            override = _raise_min_side(media, stated_limit)
        else:
            field, rejected_size = self._measure_rejected_size(refusal, media)
            if field == "context_window":
                # If a short request overflows, the cause is max_tokens, not the window.
                if rejected_size < (stated_limit / 4 if stated_limit else 1000):
                    return False
                stated_limit = stated_limit and int(stated_limit * _INPUT_WINDOW_FRACTION)
            # A request that was measured below the stated limit was underestimated.
            is_usable = stated_limit and stated_limit < rejected_size
            limit = stated_limit if is_usable else int(rejected_size * _BACKOFF_FRACTION)
            override = (field, limit) if limit else None
        if override is None:
            return False
        field, value = override
        self.entries.add(ProfileOverridden(self.model.profile_key, field, value))
        if not refusal.guessed and (refusal.kind == "modality" or value == stated_limit):
            self.tenant_overrides[self.model.profile_key][field] = value
        return True

    def _measure_rejected_size(
        self, refusal: Refusal, media: list[Media]
    ) -> tuple[OverridableField, float]:
        builder, images = self.builder, [part for part in media if part.kind == "image"]
        match refusal.kind:
            case "image_count":
                return "max_images", len(images)
            case "image_side":
                return "max_side", max((max(i.width, i.height) for i in images), default=0)
            case "part_bytes":
                largest = max(media, key=lambda part: len(part.base64), default=None)
                if largest and largest.kind != "image":
                    return "max_file_bytes", len(largest.base64)
                return "max_part_bytes", len(largest.base64) if largest else 0
            case "pages":
                return "max_pages", builder.attachment_size.request_pages
            case "request_bytes":
                return (
                    "max_request_bytes",
                    builder.text_bytes + builder.attachment_size.request_bytes,
                )
            case _:
                return (
                    "context_window",
                    builder.text_tokens + builder.attachment_size.context_window,
                )


def _raise_min_side(media: list[Media], stated_limit: int | None) -> _Override | None:
    sides = (min(part.width, part.height) for part in media if part.kind == "image")
    if not 0 < (shortest_side := min(sides, default=0)) < 256:
        return None
    return "min_side", max((stated_limit or 0) + 1, 2 * shortest_side)
