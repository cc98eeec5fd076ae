"""The HTTP client. No other module in this package opens sockets.

All providers on an event loop share one connection pool. The pool closes when its last provider
closes or when the loop shuts down.
"""

import asyncio
import atexit
import functools
import os
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]
from weakref import WeakSet

import aiohttp
from yarl import URL

from foveate.concurrency.pacing import yield_to_other_runs
from foveate.llm.codecs.decoding import MAX_REPLY_BYTES
from foveate.llm.codecs.framing import parse_error_body
from foveate.llm.error_classification import AttemptError, classify_error

_CONNECT_TIMEOUT_SECONDS = 10
_WEBSOCKET_CLOSE_SECONDS = 1
_MAX_ERROR_BODY_BYTES = 2**18
_MIN_UNBUFFERED_BYTES = 2**15
"""Smaller fragments are joined, which is cheaper than writing them separately."""
_MAX_WRITE_BYTES = 2**20
"""The number of bytes that a request writes before it yields to other tasks."""


class _ConnectionPool:
    def __init__(self) -> None:
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar()
        )
        self.transports: WeakSet[Transport] = WeakSet()
        self.active_request_count = 0
        self.lifetime = self._close_on_shutdown(asyncio.get_running_loop())

    async def _close_on_shutdown(
        self, loop: asyncio.AbstractEventLoop
    ) -> AsyncGenerator[None, None]:
        # An event loop closes unfinished async generators at shutdown. It offers no other shutdown
        # hook.
        try:
            yield
        finally:
            _pools.pop(loop, None)
            await self.session.close()

    async def close_if_unused(self) -> None:
        """Close the pool if it has no transports and no active requests."""
        if not self.transports and not self.active_request_count and not self.lifetime.ag_running:  # type: ignore[attr-defined]
            await self.lifetime.aclose()


_pools: dict[asyncio.AbstractEventLoop, _ConnectionPool] = {}


def _close_abandoned_pools(at_exit: bool = False) -> None:
    """Close the pools of manually run loops that never called `shutdown_asyncgens`."""
    for loop, pool in list(_pools.items()):
        if loop.is_closed():
            # The loop is closed, so `aclose` has nothing to await and can be driven synchronously.
            with suppress(StopIteration, RuntimeError):
                pool.lifetime.aclose().send(None)
        elif at_exit and not loop.is_running():
            loop.run_until_complete(pool.lifetime.aclose())


_inherited_pools: list[_ConnectionPool] = []


def _detach_inherited_pools() -> None:
    """Prevent a forked child from using or closing the parent's connections.

    Closing one would also unregister it from the selector, which both processes share.
    """
    for pool in _pools.values():
        # aiohttp has no public way to abandon a connector, whose finalizer closes its connections.
        if connector := pool.session.connector:
            connector._closed = True
        _inherited_pools.append(pool)
    _pools.clear()


atexit.register(_close_abandoned_pools, at_exit=True)
if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_detach_inherited_pools)


class Transport:
    """Sends HTTP requests to one server.

    Args:
        base_url: The URL that request paths are relative to.
        timeout: The seconds to wait for data from the server, or None to wait indefinitely.
    """

    def __init__(self, base_url: str, timeout: float | None) -> None:
        self._base_url = URL(base_url)
        self._timeout_seconds = timeout
        self._timeout = aiohttp.ClientTimeout(
            sock_connect=_CONNECT_TIMEOUT_SECONDS, sock_read=timeout
        )
        self._proxy = _get_proxy_url(self._base_url)
        self._tls_context: ssl.SSLContext | None = None

    def build_url(self, path: str) -> str:
        """Return the exact URL that a request for `path` is sent to."""
        return str(_join_url(self._base_url, path))

    async def stream_response(
        self, path: str, headers: Mapping[str, str], body: list[bytes] | None
    ) -> AsyncGenerator[bytes, None]:
        """Send one request and stream the response.

        Args:
            path: The percent-encoded path and query, relative to the base URL.
            headers: The request headers, with lowercase names.
            body: The fragments of a POST body, or None for a GET request.

        Yields:
            The chunks of a 2xx response's body.

        Raises:
            AttemptError: The connection failed or timed out, or the status is not 2xx.
        """
        pool = await self._acquire_pool()
        pool.active_request_count += 1
        try:
            async with await self._send_request(
                pool.session, _join_url(self._base_url, path), headers, body
            ) as response:
                if not 200 <= response.status < 300:
                    raise await _read_error_response(response)
                while chunk := await response.content.readany():
                    yield chunk
            return
        except (aiohttp.ClientError, OSError, ValueError) as error:
            failure = self._convert_error(error)
        finally:
            pool.active_request_count -= 1
            await pool.close_if_unused()
        # Raise outside the except block, because aiohttp's errors contain the URL and the headers.
        raise failure

    @asynccontextmanager
    async def open_websocket(
        self, path: str, headers: Mapping[str, str]
    ) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
        """Open a WebSocket, which counts as an active request until the context exits.

        Args:
            path: The percent-encoded path and query, relative to the base URL.
            headers: The headers of the handshake, with lowercase names.

        Raises:
            AttemptError: The connection failed or timed out, or the server did not upgrade it.
        """
        pool = await self._acquire_pool()
        pool.active_request_count += 1
        session = aiohttp.ClientSession(
            connector=pool.session.connector,
            connector_owner=False,
            cookie_jar=pool.session.cookie_jar,
            timeout=self._timeout,
            middlewares=(_require_upgrade,),
        )
        try:
            async with asyncio.timeout(self._timeout_seconds):
                socket = await session.ws_connect(
                    _join_url(self._base_url, path),
                    headers={"user-agent": "foveate", **headers},
                    proxy=self._proxy,
                    ssl=await self._load_tls_context(),
                    max_msg_size=MAX_REPLY_BYTES,
                )
            try:
                yield socket
            finally:
                # RuntimeError: the task is being finalized after its event loop was closed.
                with suppress(TimeoutError, RuntimeError):
                    async with asyncio.timeout(_WEBSOCKET_CLOSE_SECONDS):
                        await socket.close()
            return
        except (aiohttp.ClientError, OSError, ValueError) as error:
            failure = self._convert_error(error)
        finally:
            session.detach()
            pool.active_request_count -= 1
            await pool.close_if_unused()
        raise failure

    async def aclose(self) -> None:
        """Release the pool. Active requests finish, and a later request opens a new connection."""
        for pool in list(_pools.values()):
            pool.transports.discard(self)
        if current_pool := _pools.get(asyncio.get_running_loop()):
            await current_pool.close_if_unused()

    async def _acquire_pool(self) -> _ConnectionPool:
        loop = asyncio.get_running_loop()
        if (pool := _pools.get(loop)) is None:
            _close_abandoned_pools()
            pool = _pools[loop] = _ConnectionPool()
            await anext(pool.lifetime)
        pool.transports.add(self)
        return pool

    async def _load_tls_context(self) -> ssl.SSLContext | bool:
        if self._tls_context is None and self._base_url.scheme == "https":
            ca_locations = os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
            self._tls_context = await asyncio.to_thread(_create_tls_context, *ca_locations)
        return self._tls_context or True

    async def _send_request(
        self,
        session: aiohttp.ClientSession,
        url: URL,
        headers: Mapping[str, str],
        body: list[bytes] | None,
    ) -> aiohttp.ClientResponse:
        tls_context = await self._load_tls_context()
        headers = {"user-agent": "foveate", "content-type": "application/json", **headers}
        data: bytes | AsyncIterator[bytes | memoryview] | None = None
        if body is not None:
            size = sum(map(len, body))
            data = b"".join(body) if size <= _MAX_WRITE_BYTES else _iterate_body_chunks(body)
            headers = {**headers, "content-length": str(size)}
        # aiohttp's timeout does not apply when the server stops reading the request body.
        async with asyncio.timeout(self._timeout_seconds):
            return await session.request(
                "GET" if body is None else "POST",
                url,
                data=data,
                headers=headers,
                allow_redirects=False,
                proxy=self._proxy,
                ssl=tls_context,
                timeout=self._timeout,
            )

    def _convert_error(self, error: Exception) -> AttemptError:
        server = self._base_url.host_port_subcomponent
        route = " through the proxy" if self._proxy else ""
        transient = True
        if isinstance(error, aiohttp.ClientSSLError | ssl.SSLError):
            text = f"TLS with {server} failed. Set SSL_CERT_FILE to trust a private CA."
            transient = False
        elif isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            text = f"cannot connect to {server}{route}. Check base_url and the server's status."
        elif isinstance(error, aiohttp.ClientHttpProxyError):
            text = f"the proxy returned HTTP {error.status} for {server}. Check HTTPS_PROXY."
            transient = error.status >= 500
        elif isinstance(error, TimeoutError):
            text = f"{server} sent no data for {self._timeout_seconds} s. Increase `timeout`."
        elif isinstance(error, ValueError):
            text = "the request could not be sent. Check the API key, headers and proxy."
            transient = False
        elif isinstance(error, FileNotFoundError):
            text, transient = "SSL_CERT_FILE names a file that does not exist.", False
        else:
            text = f"the connection to {server}{route} was lost ({type(error).__name__})."
        return AttemptError(text, transient=transient)


@functools.lru_cache(maxsize=64)
def _join_url(base: URL, path: str) -> URL:
    relative_url = URL(path, encoded=True)
    url = base.with_path(base.raw_path.rstrip("/") + relative_url.raw_path, encoded=True)
    return url.with_query({**base.query, **relative_url.query})


async def _iterate_body_chunks(body: list[bytes]) -> AsyncIterator[bytes | memoryview]:
    buffered: list[bytes] = []
    bytes_since_pause = 0
    for fragment in body:
        if len(fragment) < _MIN_UNBUFFERED_BYTES and bytes_since_pause < _MAX_WRITE_BYTES:
            buffered.append(fragment)
            bytes_since_pause += len(fragment)
            continue
        if buffered:
            yield b"".join(buffered)
            buffered.clear()
        for start in range(0, len(fragment), _MAX_WRITE_BYTES):
            # Writes to a fast socket never suspend, so pause explicitly to let other tasks run.
            if bytes_since_pause >= _MAX_WRITE_BYTES:
                await yield_to_other_runs(always=True)
                bytes_since_pause = 0
            yield (chunk := memoryview(fragment)[start : start + _MAX_WRITE_BYTES])
            bytes_since_pause += len(chunk)
    yield b"".join(buffered)


async def _require_upgrade(
    request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Reject any other response. `ws_connect` would follow a redirect with the API key."""
    if (response := await handler(request)).status == 101:
        return response
    async with response:
        raise await _read_error_response(response)


async def _read_error_response(response: aiohttp.ClientResponse) -> AttemptError:
    if response.status < 400:
        text = "redirects are not followed, since they could leak the API key. Correct base_url."
        return AttemptError(text, response.status, transient=False)
    body = bytearray()
    with suppress(aiohttp.ClientError, OSError):
        while len(body) < _MAX_ERROR_BODY_BYTES and (chunk := await response.content.readany()):
            body += chunk
    return classify_error(parse_error_body(bytes(body)), response.status, response.headers)


def _get_proxy_url(url: URL) -> str | None:
    """Read the proxy from the environment. aiohttp's `trust_env` uses a thread per request."""
    proxies = getproxies_environment()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or proxy_bypass_environment(f"{url.host}:{url.port}", proxies):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


@functools.cache
def _create_tls_context(ca_file: str | None, ca_directory: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=ca_file or None, capath=ca_directory or None)
    if not ca_file and not ca_directory and not context.cert_store_stats()["x509_ca"]:
        import certifi  # Some Python builds do not find the system's certificates.

        context.load_verify_locations(certifi.where())
    return context
