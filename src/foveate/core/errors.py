"""Every error that foveate raises deliberately.

    FoveateError
    ├── InvalidMediaError, MediaLimitError, MediaFetchError,
    │   UnsupportedModalityError, InvalidToolResultError,
    │   UnpricedModelError                                      (also ValueError)
    ├── ProviderError, MediaRejectedError, MediaNotSeenError, OutputError
    ├── BlobNotFoundError, BlobIntegrityError, StoreError, SchemaOutOfDateError
    ├── RunNotFoundError
    │   └── ConversationNotFoundError
    ├── RunBusyError, RunStateError, RunConflictError
    └── MissingExtraError                                       (also ImportError)

A message states the cause and the remedy, and never contains bytes, a path, a URL or a key.
Programs should branch on the class and its attributes, because messages may be reworded.
"""

from typing import Any, Literal

from msgspec import Struct


class FoveateError(Exception):
    """The base class of foveate's errors.

    Args:
        message: The cause and the remedy.
        **fields: Values for the attributes of the same names.

    Attributes:
        run_id: The run's id, if the error was raised after the run was stored.
    """

    run_id: str | None = None

    def __init__(self, message: str, **fields: Any) -> None:
        super().__init__(message)
        # Attributes in __dict__ survive pickling.
        self.__dict__.update(fields)


class InvalidMediaError(FoveateError, ValueError):
    """The bytes are not a usable file.

    Attributes:
        reason: "unsupported_type", "type_mismatch", "corrupt", "empty", "animated", "locked",
            "purged", "bad_base64", "path", "selection" or "ingest_hook".
        index: The attachment's index among the message's parts, if it failed at ingestion.
    """

    reason: str
    index: int | None = None


class MediaLimitError(FoveateError, ValueError):
    """A file or a request exceeds a limit.

    Attributes:
        scope: The limit's name, such as "source_bytes" or "request_count".
        limit: The limit's value, if known.
        actual: The value that exceeded it, if known.
        index: The attachment's index among the message's parts, if it failed at ingestion.
    """

    scope: str
    limit: float | None = None
    actual: float | None = None
    index: int | None = None


class MediaFetchError(FoveateError, ValueError):
    """A URL was rejected by `UrlPolicy`, or could not be fetched.

    Attributes:
        reason: The cause, such as "scheme", "blocked_address" or "http_status".
        host: The URL's host. The rest of the URL is never reported.
        status_code: The HTTP status, if the server responded.
        index: The attachment's index among the message's parts.
    """

    reason: str
    host: str | None = None
    status_code: int | None = None
    index: int | None = None


class UnsupportedModalityError(FoveateError, ValueError):
    """The model accepts no representation of an attachment, or cannot call tools.

    Attributes:
        modality: What is unsupported, such as "image", "audio" or "tools".
        source: "capability" if the model's profile declares this, or "provider_response" if a
            provider error revealed it.
        model: The model's name.
    """

    modality: str
    source: str = "capability"
    model: str | None = None


class InvalidToolResultError(FoveateError, ValueError):
    """The submitted results or approvals do not match the run's pending calls."""


class UnpricedModelError(FoveateError, ValueError):
    """A budget has `max_cost_usd`, and a model has no known price.

    Attributes:
        model: The model's name.
    """

    model: str


class Refusal(Struct, frozen=True):
    """The classification of a provider error that a corrected request could avoid.

    Attributes:
        kind: The rule that the request broke.
        limit: The limit that the provider stated, in the unit of `kind`.
        modality: For `kind="modality"`, the unsupported kind of attachment.
        guessed: Whether the evidence is indirect. If so, a probe request confirms that an
            attachment is the cause, and a limit applies only to this conversation.
    """

    kind: Literal[
        "modality",  # The model does not support `modality`.
        "image_count",  # At most `limit` images in a request.
        "image_side",  # At most `limit` pixels on a side.
        "image_too_small",  # At least `limit` pixels on a side.
        "part_bytes",  # At most `limit` bytes of base64 in a part.
        "pages",  # At most `limit` PDF pages in a request.
        "request_bytes",  # At most `limit` bytes in the body.
        "context_window",  # At most `limit` tokens.
        "bad_media",  # The provider could not decode an attachment.
        "moderated",  # An attachment or text violates a content policy.
        "stale_reasoning",  # A replayed reasoning block is no longer valid.
    ]
    limit: int | None = None
    modality: Literal["image", "pdf", "audio", "video"] | None = None
    guessed: bool = False


class ProviderError(FoveateError):
    """The model's endpoint failed, after any retries.

    Attributes:
        status_code: The HTTP status, if there was a response.
        provider_code: The vendor's error code, if it sent one.
        refusal: The classification, if a corrected request could succeed.
        category: "outage", "rate_limit" or "quota" if the endpoint is unavailable, and otherwise
            None. Unless it is given, it follows from `status_code`.
        retry_after: The seconds that the provider asked the caller to wait, if it did.
    """

    status_code: int | None = None
    provider_code: str | None = None
    refusal: Refusal | None = None
    category: Literal["outage", "rate_limit", "quota"] | None = None
    retry_after: float | None = None

    def __init__(self, message: str, **fields: Any) -> None:
        super().__init__(message, **fields)
        if "category" not in fields and self.refusal is None and self.status_code:
            if self.status_code == 429:
                self.category = "rate_limit"
            elif self.status_code == 408 or self.status_code >= 500:
                self.category = "outage"

    @property
    def is_transient(self) -> bool:
        """Whether the same request may succeed later, so that its run can be resumed."""
        return self.category in ("outage", "rate_limit")


class MediaRejectedError(FoveateError):
    """The provider rejected a new user attachment.

    Attributes:
        media_ids: The ids of the rejected attachments.
        status_code: The HTTP status, if known.
    """

    media_ids: tuple[str, ...]
    status_code: int | None = None


class MediaNotSeenError(FoveateError):
    """The provider answered, but reported too few input tokens to include the user's images.

    Attributes:
        media_ids: The ids of the images that were discarded.
    """

    media_ids: tuple[str, ...]


class OutputError(FoveateError):
    """The model's answer does not validate against `output_type`."""


class BlobNotFoundError(FoveateError):
    """The tenant has no such blob: it was never stored, or was collected or purged."""


class BlobIntegrityError(FoveateError):
    """A blob's stored bytes differ from the bytes that were written.

    Attributes:
        check: The check that failed: "length" or "sha256".
    """

    check: str


class StoreError(FoveateError):
    """The database or the blob store failed. An unfinished run can be resumed after it recovers.

    Attributes:
        reason: The cause, where there is a specific remedy, and otherwise None.

            - "unreachable": The connection to Postgres failed.
            - "locked": Another Postgres transaction held a lock for too long.
            - "disk_full": The database has no free space.
            - "blob_store_required": The operation needs a blob store, and none is configured.
            - "wrong_blob_store": The blob store is not the one that the database is bound to.
            - "erasure_pending": The data is deleted, but a reader keeps it in SQLite's log.
    """

    reason: str | None = None


class SchemaOutOfDateError(FoveateError):
    """The database's schema version is older or newer than this release requires."""


class RunNotFoundError(FoveateError):
    """The tenant has no run with this id."""


class ConversationNotFoundError(RunNotFoundError):
    """The tenant has no conversation with this id."""


class RunBusyError(FoveateError):
    """Another task or process is executing the run.

    Attributes:
        retry_after: Seconds until that owner's lease expires, unless it is renewed.
    """

    retry_after: float | None = None


class RunStateError(FoveateError):
    """The run's status does not allow the operation, such as an approval for a finished run."""


class RunConflictError(FoveateError):
    """The `run_id` was used with another input, or `runs` was given for a stored conversation."""


class MissingExtraError(FoveateError, ImportError):
    """A feature requires an optional dependency that is not installed.

    Attributes:
        extra: The name of the extra to install.
    """

    extra: str
