"""Combines a model's profile, the media policy and recorded overrides into render constraints."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from foveate.core.policy import MediaPolicy
from foveate.core.profile import WEB_IMAGE_TYPES, Profile, Sizing
from foveate.core.profile_fields import parse_profile_fields
from foveate.core.renditions import RenderConstraints, get_base64_size
from foveate.media.formats import get_subtype

# The rest of the context window is reserved for the prompt, the question and the other turns.
_MAX_ATTACHMENT_WINDOW_FRACTION = 0.75

# For a file that leaves for another agent or a describer, which does its own fitting.
PEER_CONSTRAINTS = RenderConstraints(
    profile=Profile(
        vendor="a2a",
        model="the remote agent",
        vision="yes",
        image_types=WEB_IMAGE_TYPES,
        audio_types=("audio/mpeg", "audio/wav", "audio/flac", "audio/ogg", "audio/mp4"),
        video_types=("video/mp4", "video/webm"),
        pdf=True,
        max_pages=2000,
        sizing=Sizing(long_side=8000),
        min_side=1,
        max_part_bytes=20 * 2**20,
        max_file_bytes=48 * 2**20,
        max_request_bytes=60 * 2**20,
    ),
    max_image_bytes=15 * 2**20,
)


class ModelConstraints:
    """One model's render constraints, which tighten as provider errors reveal its limits.

    Args:
        profile: The profile that the provider declares.
        policy: The media policy.
        *overrides: Live mappings from a profile key to corrected `Profile` attributes. A later
            mapping takes precedence.

    Attributes:
        current: The constraints as of the last `refresh_overrides`.
        profile: The profile within `current`.
        profile_key: The key under which this model's journal entries are stored.
    """

    def __init__(
        self, profile: Profile, policy: MediaPolicy, *overrides: Mapping[str, Mapping[str, Any]]
    ) -> None:
        self._declared_profile, self._policy, self._overrides = profile, policy, overrides
        self.refresh_overrides()

    def switch_profile(self, profile: Profile) -> None:
        self._declared_profile = profile
        self.refresh_overrides()

    def fit_image_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the largest size within `width` and `height` that is sent without resizing."""
        scale = min(1, self.profile.max_side / max(width, height))
        return self.profile.sizing.fit_size(max(1, int(width * scale)), max(1, int(height * scale)))

    def refresh_overrides(self) -> None:
        merged: dict[str, Any] = {}
        for overrides in self._overrides:
            merged |= overrides.get(self._declared_profile.key, {})
        self.current = build_render_constraints(self._declared_profile, self._policy, merged)
        self.profile = self.current.profile
        self.profile_key = self.profile.key


def build_render_constraints(
    profile: Profile, policy: MediaPolicy, recorded_overrides: Mapping[str, Any]
) -> RenderConstraints:
    override = policy.capability_overrides.get(profile.model, {})
    fields = {"vision": override} if isinstance(override, str) else override
    configured = parse_profile_fields(fields, "capability_overrides")
    # A provider error corrects any configured number, but not the configured image support.
    changes = {**configured, **recorded_overrides}
    if "vision" in configured:
        changes["vision"] = configured["vision"]
    profile = replace(profile, **changes)
    reject_images = profile.vision == "unknown" and policy.unknown_capability == "error"
    allowed_image_types = tuple(t for t in profile.image_types if is_type_allowed(policy, t))
    profile = replace(
        profile,
        vision="no" if reject_images else profile.vision,
        image_types=allowed_image_types or profile.image_types,
        max_side=min(profile.max_side, policy.max_long_side),
        max_images=min(profile.max_images, policy.max_images_per_request),
        max_request_bytes=min(
            profile.max_request_bytes, get_base64_size(policy.max_request_image_bytes)
        ),
    )
    window = profile.context_window
    return RenderConstraints(
        profile=profile,
        fit=policy.fit,
        allow_animated=policy.allow_animated,
        max_pixels=policy.max_pixels,
        max_image_bytes=policy.max_image_bytes,
        max_part_bytes=policy.max_part_bytes,
        max_tokens=int(window * _MAX_ATTACHMENT_WINDOW_FRACTION) if window else None,
    )


def is_type_allowed(policy: MediaPolicy, media_type: str) -> bool:
    """Check `allowed_media_types`, accepting alternative spellings such as image/jpg."""

    def normalize_type(name: str) -> tuple[str, str]:
        return name.partition("/")[0].lower(), get_subtype(name)

    allowed = policy.allowed_media_types
    return allowed is None or normalize_type(media_type) in map(normalize_type, allowed)
