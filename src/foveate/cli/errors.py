"""Error messages for the command line."""

from foveate.core.errors import (
    MediaFetchError,
    MediaLimitError,
    MissingExtraError,
    StoreError,
    UnsupportedModalityError,
)


def format_error(error: BaseException) -> str:
    """Return the message of `error`, followed by the option that resolves it, if there is one.

    The library's own remedies name Python parameters, which a shell user cannot set.
    """
    match error:
        case MediaFetchError(reason="scheme" | "port" | "blocked_address"):
            return f"{error} If you trust the URL, add --allow-private."
        case MediaLimitError(scope="partial"):
            return f"{error} If the model supports tools, --set tools=true enables the look tool."
        case UnsupportedModalityError():
            return f"{error} On the command line, select another model with --model."
        case StoreError(reason="blob_store_required"):
            return f"{error} On the command line, set blob_store with --blobs."
        case MissingExtraError(extra="local"):
            return f"{error}. Or set a vendor's API key, such as ANTHROPIC_API_KEY, or use --model."
    return str(error)
