"""Authentication: the credential headers of a request, which are obtained before each attempt."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable

from foveate.concurrency.calls import call_function
from foveate.llm.error_classification import AttemptError

KeyFunction = Callable[[], str | Awaitable[str]]
Headers = dict[str, str]


class Authenticator(ABC):
    """A source of credential headers."""

    may_block = True
    """Whether obtaining credentials can wait for another party, and therefore needs a timeout."""

    @abstractmethod
    async def get_headers(self, url: str, body: list[bytes] | None) -> Headers:
        """Return the headers for a POST of `body` to `url`, or for a GET if `body` is None."""

    def invalidate_credentials(self) -> bool:
        """Discard rejected credentials, and return whether the next ones may differ."""
        return False


class KeyAuthenticator(Authenticator):
    """Sends an API key, or the result of calling `key`, in the header `header_name`."""

    def __init__(self, key: str | KeyFunction, header_name: str = "authorization") -> None:
        self._key, self._header_name = key, header_name
        self.may_block = callable(key)

    async def get_headers(self, url: str, body: list[bytes] | None) -> Headers:
        key = self._key if isinstance(self._key, str) else await call_function(self._key)
        if callable(self._key) and not (isinstance(key, str) and key.strip()):
            text = f"the api_key function must return a non-empty str, got {type(key).__name__}."
            raise AttemptError(text, transient=False)
        if not (key := key.strip()):
            return {}
        return {self._header_name: f"Bearer {key}" if self._header_name == "authorization" else key}

    def invalidate_credentials(self) -> bool:
        return callable(self._key)
