"""Optional dependencies are imported on first use, and a missing one names its extra."""

from collections.abc import Iterator
from contextlib import contextmanager

from foveate.core.errors import MissingExtraError


@contextmanager
def require_extra(extra: str, feature: str) -> Iterator[None]:
    """Translate a `ModuleNotFoundError` in the block into a `MissingExtraError` for `extra`."""
    try:
        yield
    except ModuleNotFoundError:
        message = f"{feature} requires the '{extra}' extra: pip install 'foveate[{extra}]'"
        raise MissingExtraError(message, extra=extra) from None
