"""The settings that govern attachments, and the arguments of their hooks."""

from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from foveate.core.attachments import MAX_FILE_BYTES, MediaRef, Origin
from foveate.core.profile import Support
from foveate.core.profile_fields import parse_profile_fields
from foveate.core.usage import UsageRecord


@dataclass(frozen=True, slots=True)
class DropPolicy:
    """Evicts old images before any limit requires it, to reduce cost.

    Besides the images of the current turn, a request includes from `keep_recent` to
    `keep_recent + interval - 1` eligible images.

    Attributes:
        keep_recent: The minimum number of eligible images to retain.
        interval: The number of images evicted at a time. Each eviction invalidates the vendor's
            prompt cache, so a larger batch means fewer cache misses.
        scope: The eligible images: "tool_results", or "all" to include the user's.

    Raises:
        ValueError: If a value is out of range.
    """

    keep_recent: int = 3
    interval: int = 25
    scope: Literal["tool_results", "all"] = "tool_results"

    def __post_init__(self) -> None:
        if self.keep_recent < 0:
            raise ValueError(f"keep_recent must be at least 0, got {self.keep_recent}.")
        if self.interval < 1:
            raise ValueError(f"interval must be at least 1, got {self.interval}.")
        if self.scope not in ("tool_results", "all"):
            raise ValueError(f"scope must be 'tool_results' or 'all', got {self.scope!r}.")


@dataclass(frozen=True, slots=True)
class UrlPolicy:
    """Restricts the URLs from which attachments are fetched.

    Attributes:
        fetch: False rejects every URL.
        allowed_schemes: The schemes that a URL or a redirect may use.
        allowed_ports: The ports that a URL or a redirect may use.
        allowed_hosts: Host names or wildcards such as `*.example.com`. None allows any host.
        allow_private_networks: Whether loopback and private addresses may be reached.
        max_redirects: The limit on redirects for one URL.
        connect_timeout: Seconds to wait for a connection.
        read_timeout: Seconds to wait for the next bytes.
        total_timeout: Seconds for the whole download, including redirects.
        fetcher: `async (url, max_bytes) -> bytes`. It replaces the built-in fetcher and its
            address checks.
    """

    fetch: bool = True
    allowed_schemes: Collection[str] = ("https",)
    allowed_ports: Collection[int] = (443,)
    allowed_hosts: Collection[str] | None = None
    allow_private_networks: bool = False
    max_redirects: int = 3
    connect_timeout: float = 5
    read_timeout: float = 10
    total_timeout: float = 20
    fetcher: Callable[[str, int], Awaitable[bytes]] | None = None


@dataclass(frozen=True, slots=True)
class IngestRequest:
    """The argument of an `ingest_hook`, which returns replacement bytes or None.

    Attributes:
        data: The file's bytes, before any validation.
        declared_media_type: The type that the caller or the server declared, if any.
        origin: "user", "tool", "client_tool", "mcp" or "model".
        tool_name: The tool that returned the file, if any.
        max_output_bytes: The policy's `max_image_bytes`.
    """

    data: bytes = field(repr=False)
    declared_media_type: str | None
    origin: Origin
    tool_name: str | None
    max_output_bytes: int


@dataclass(frozen=True, slots=True)
class DescribeRequest:
    """The argument of a describer, which returns text, or None for a kind that it does not handle.

    Attributes:
        id: The attachment's id.
        ref: The type and dimensions of `data`.
        origin: "user", "tool", "client_tool", "mcp" or "model".
        tool_name: The tool that returned the file, if any.
        data: The bytes to describe, without metadata such as GPS coordinates.
        record_usage: Call this for each paid request, so that the run's cost and budget count it.
    """

    id: str
    ref: MediaRef
    origin: Origin
    tool_name: str | None
    data: bytes = field(repr=False)
    record_usage: Callable[[UsageRecord], None] = field(default=lambda record: None, repr=False)


Describer = Callable[[DescribeRequest], str | Awaitable[str | None] | None]


@dataclass(frozen=True, slots=True, kw_only=True)
class MediaPolicy:
    """Controls how attachments are ingested, converted and sent.

    Attributes:
        fit: Whether to convert and scale a file that the model would otherwise reject.
        allow_animated: Whether an animation is sent as frames. False rejects it.
        allowed_media_types: The types that may be attached. None allows every supported type.
        max_source_bytes: The size limit of a file at ingestion, at most 256 MiB.
        max_part_bytes: The size limit of any one rendition.
        max_image_bytes: The size limit of one image as sent.
        max_long_side: The limit, in pixels, on an image's longer side as sent.
        max_pixels: The limit on an image's pixel count as sent.
        max_images_per_message: The limit on images in one message.
        max_images_per_request: The limit on images in one request. Older ones are evicted.
        max_request_image_bytes: The limit on the total size of a request's attachments.
        max_estimated_image_tokens_per_request: The limit on a request's estimated image tokens.
        max_inline_tokens: If the agent has `search_file` or `query_table`, a larger document or
            table is sent as a preview.
        max_conversion_seconds: The time limit for converting one file in a worker process. Audio
            and video get a twentieth of their duration in addition.
        max_conversion_memory_bytes: The memory limit of the worker that converts one file.
        on_unsupported: What to do with a file that the model cannot accept. "auto" raises for a
            new user attachment and sends a placeholder for any other. "error" and "placeholder"
            apply to every new attachment. A describer converts the file to text.
        unknown_capability: Whether to "send" images to a model whose image support is unknown, or
            to raise an "error".
        capability_overrides: By model name, either its image support ("yes", "no" or "unknown")
            or a mapping of `Profile` attributes.
        verify_seen: Whether to detect, from reported usage, that an endpoint discarded images.
        drop: Evicts old images before a limit requires it.
        urls: Restricts the URLs that are fetched.
        ingest_hook: A function that may replace a file's bytes before they are validated.
        ingest_hook_version: Identifies the hook's behaviour. Required with `ingest_hook`.

    Raises:
        ValueError: If a value is out of range, or two settings conflict.
    """

    fit: bool = True
    allow_animated: bool = True
    allowed_media_types: Collection[str] | None = None
    max_source_bytes: int = MAX_FILE_BYTES
    max_part_bytes: int | None = None
    max_image_bytes: int = 5 * 2**20
    max_long_side: int = 8000
    max_pixels: int = 64_000_000
    max_images_per_message: int = 20
    max_images_per_request: int = 100
    max_request_image_bytes: int = 20 * 2**20
    max_estimated_image_tokens_per_request: int | None = None
    max_inline_tokens: int = 50_000
    max_conversion_seconds: float = 120
    max_conversion_memory_bytes: int = 2 * 2**30
    on_unsupported: Literal["auto", "error", "placeholder"] | Describer = "auto"
    unknown_capability: Literal["send", "error"] = "send"
    capability_overrides: Mapping[str, Support | Mapping[str, Any]] = field(default_factory=dict)
    verify_seen: bool = True
    drop: DropPolicy | None = None
    urls: UrlPolicy = UrlPolicy()
    ingest_hook: Callable[[IngestRequest], bytes | Awaitable[bytes | None] | None] | None = None
    ingest_hook_version: str | None = None

    def __post_init__(self) -> None:
        for name in self.__dataclass_fields__:
            if (
                name.startswith("max_")
                and (limit := getattr(self, name)) is not None
                and limit <= 0
            ):
                raise ValueError(f"{name} must be greater than 0, got {limit}.")
        if self.max_source_bytes > MAX_FILE_BYTES:
            raise ValueError(
                f"max_source_bytes must be at most {MAX_FILE_BYTES:,}, "
                f"got {self.max_source_bytes:,}."
            )
        modes = ("auto", "error", "placeholder")
        if not callable(self.on_unsupported) and self.on_unsupported not in modes:
            raise ValueError(
                "on_unsupported must be 'auto', 'error', 'placeholder' or a function, "
                f"got {self.on_unsupported!r}."
            )
        if self.unknown_capability not in ("send", "error"):
            raise ValueError(
                f"unknown_capability must be 'send' or 'error', got {self.unknown_capability!r}."
            )
        for model, override in self.capability_overrides.items():
            if isinstance(override, Mapping):
                parse_profile_fields(override, f"capability_overrides[{model!r}]")
            elif override not in ("yes", "no", "unknown"):
                raise ValueError(
                    f"capability_overrides[{model!r}] must be 'yes', 'no', 'unknown' or a "
                    f"mapping, got {override!r}."
                )
        if self.ingest_hook and not 0 < len(self.ingest_hook_version or "") <= 100:
            raise ValueError("ingest_hook requires an ingest_hook_version of 1 to 100 characters.")
        if self.drop:
            retained_count = self.drop.keep_recent + self.drop.interval - 1
            if retained_count > self.max_images_per_request:
                raise ValueError(
                    f"drop retains up to {retained_count} images, which exceeds "
                    f"max_images_per_request={self.max_images_per_request}."
                )
