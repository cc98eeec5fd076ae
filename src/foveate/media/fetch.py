"""Downloads an attachment's URL once, enforcing `UrlPolicy` on every request.

The host of each redirect hop is resolved here, every address is checked, and the connection can use
only those addresses. Errors contain only the host, since paths and queries are often secret.
"""

import asyncio
import dataclasses
import functools
import mimetypes
import re
import socket
import zlib
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import TYPE_CHECKING, Any

from foveate.core.attachments import Attachment, Audio, Image
from foveate.core.errors import FoveateError, MediaFetchError
from foveate.core.policy import UrlPolicy

if TYPE_CHECKING:
    from ssl import SSLContext

    from aiohttp import ClientResponse
    from yarl import URL

_HEADERS = {"User-Agent": "foveate (attachment fetcher)", "Accept-Encoding": "identity"}
_COMPRESSED_ENCODINGS = ("gzip", "x-gzip", "deflate", "br", "zstd", "compress")
_NAT64 = ip_network("64:ff9b::/96")
# The metadata services of Azure, Alibaba and AWS that are outside the link-local ranges.
_METADATA_ADDRESSES = {
    ip_address(item) for item in ("168.63.129.16", "100.100.100.200", "fd00:ec2::254")
}
_WEB_PAGE = re.compile(rb"(?:\xef\xbb\xbf)?\s*<(?:!doctype html|html|head|body)\b", re.IGNORECASE)
_BINARY_TYPE_PREFIXES = ("image/", "audio/", "video/", "application/pdf")


async def fetch_attachment(attachment: Attachment, policy: UrlPolicy, max_bytes: int) -> Attachment:
    """Download an attachment that has a URL.

    Args:
        attachment: The attachment to download.
        policy: The allowed destinations, the timeouts and an optional custom fetcher.
        max_bytes: The maximum size of the body after decompression.

    Returns:
        A copy of the attachment that contains the bytes instead of the URL.

    Raises:
        MediaFetchError: If the policy rejects the URL or the download fails.
    """
    if not policy.fetch:
        raise _make_fetch_error("disabled", "UrlPolicy has fetch=False. Attach the file's bytes")
    url, type_hint = attachment.url or "", None
    max_bytes = min(max_bytes, attachment.max_part_bytes or max_bytes)
    try:
        if policy.fetcher:
            data = bytes(memoryview(await policy.fetcher(url, max_bytes)))
        else:
            data, type_hint = await _download_with_redirects(url, policy, max_bytes)
    except FoveateError:
        raise
    except Exception as error:
        if not policy.fetcher:
            raise
        error_name = type(error).__name__
    else:
        _check_size(len(data), max_bytes, None)
        if _WEB_PAGE.match(data) and _expects_binary_file(attachment):
            raise _make_fetch_error(
                "web_page", "it returned a web page, not the file. Use a direct link"
            )
        return dataclasses.replace(attachment, data=data, url=None, type_hint=type_hint)
    # Raise outside the `except` block, since a chained client exception would contain the URL.
    raise _make_fetch_error("fetcher", f"the custom fetcher raised {error_name}")


def is_address_allowed(address: str, policy: UrlPolicy) -> bool:
    """Return whether `policy` permits a connection to the IP `address`."""
    ip = ip_address(address.partition("%")[0])
    if isinstance(ip, IPv6Address):
        # IPv4-mapped, 6to4 and NAT64 addresses are routed to the IPv4 address that they embed.
        translated = IPv4Address(ip.packed[-4:]) if ip in _NAT64 else None
        ip = ip.ipv4_mapped or ip.sixtofour or translated or ip
    if ip.is_loopback:
        return policy.allow_private_networks
    if ip.is_link_local or ip.is_multicast or ip.is_unspecified or ip.is_reserved:
        return False
    is_public = ip.is_global and not (isinstance(ip, IPv6Address) and ip.is_site_local)
    return ip not in _METADATA_ADDRESSES and (is_public or policy.allow_private_networks)


async def resolve_host(host: str, port: int) -> list[str]:
    """Return the IP addresses of `host` from the system resolver."""
    records = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return [str(entry[4][0]) for entry in records]


@functools.cache
def get_ssl_context() -> "SSLContext":
    """Return the shared SSL context, which trusts only certifi's public authorities."""
    import ssl

    import certifi

    return ssl.create_default_context(cafile=certifi.where())


class _PinnedResolver:
    """An aiohttp resolver that returns only validated addresses, to prevent DNS rebinding."""

    def __init__(self, addresses: list[str]) -> None:
        self._allowed_addresses = addresses

    async def resolve(self, host: str, port: int, family: int) -> list[dict[str, Any]]:
        common = {"hostname": host, "port": port, "proto": 0, "flags": socket.AI_NUMERICHOST}
        return [
            {"host": item, "family": socket.AF_INET6 if ":" in item else socket.AF_INET, **common}
            for item in self._allowed_addresses
        ]


async def _download_with_redirects(
    raw_url: str, policy: UrlPolicy, max_bytes: int
) -> tuple[bytes, str | None]:
    import aiohttp

    url = _validate_url(raw_url, None, policy)
    timeout = aiohttp.ClientTimeout(connect=policy.connect_timeout, sock_read=policy.read_timeout)
    try:
        async with asyncio.timeout(policy.total_timeout):
            context = await asyncio.to_thread(get_ssl_context)
            for _ in range(policy.max_redirects + 1):
                resolver: Any = _PinnedResolver(await _resolve_allowed_addresses(url, policy))
                connector = aiohttp.TCPConnector(resolver=resolver, ssl=context)
                # Each hop has its own session, so no cookie or connection passes to the next.
                async with (
                    aiohttp.ClientSession(connector=connector, timeout=timeout) as session,
                    session.get(
                        url, headers=_HEADERS, allow_redirects=False, auto_decompress=False
                    ) as response,
                ):
                    location = response.headers.get("Location")
                    if response.status not in (301, 302, 303, 307, 308) or not location:
                        return await _read_body(response, max_bytes)
                url = _validate_url(location, url, policy)
        reason, problem = "redirect", "its redirect count exceeds UrlPolicy's max_redirects"
    except TimeoutError:
        reason, problem = "timeout", "it timed out. Retry, or raise UrlPolicy's timeouts"
    except aiohttp.ClientSSLError:
        reason, problem = "connect", "TLS failed. For a private CA, set UrlPolicy's fetcher"
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError):
        reason, problem = (
            "connect",
            "the connection failed, or the response was truncated or malformed",
        )
    # Raise outside the `except` block, since a chained aiohttp exception would contain the URL.
    raise _make_fetch_error(reason, problem, url)


def _validate_url(raw_url: str, base: "URL | None", policy: UrlPolicy) -> "URL":
    from yarl import URL

    url = None
    with suppress(ValueError):
        parsed = URL(raw_url.strip())
        # A signed URL depends on its exact encoding, so a valid URL is not normalized.
        if re.fullmatch(r"[!-~]+", raw_url):
            parsed = URL(raw_url, encoded=True)
        parsed = base.join(parsed) if base else parsed
        if re.fullmatch(r"[\w.:-]+", parsed.raw_host or "", re.ASCII) and parsed.port:
            url = parsed
    if url is None or url.scheme not in ("http", "https"):
        raise _make_fetch_error("scheme", "it is not a valid https:// or http:// address")
    if url.scheme not in policy.allowed_schemes:
        raise _make_fetch_error(
            "scheme", f"{url.scheme} is not among UrlPolicy's allowed_schemes", url
        )
    if "@" in url.raw_authority:
        raise _make_fetch_error(
            "credentials", "it contains credentials. To send them, set UrlPolicy's fetcher", url
        )
    if url.port not in policy.allowed_ports:
        raise _make_fetch_error(
            "port", f"port {url.port} is not among UrlPolicy's allowed_ports", url
        )
    hosts = policy.allowed_hosts
    if hosts is not None and not any(
        _matches_host_pattern(url.raw_host or "", item) for item in hosts
    ):
        raise _make_fetch_error(
            "host_not_allowed", "it is not among UrlPolicy's allowed_hosts", url
        )
    return url


def _matches_host_pattern(host: str, pattern: str) -> bool:
    host, pattern = host.lower().rstrip("."), pattern.encode("idna").decode().lower().rstrip(".")
    return host.endswith(pattern[1:]) if pattern.startswith("*.") else host == pattern


async def _resolve_allowed_addresses(url: "URL", policy: UrlPolicy) -> list[str]:
    addresses = []
    with suppress(OSError, UnicodeError):
        addresses = await resolve_host(url.raw_host or "", url.port or 0)
    if not addresses:
        raise _make_fetch_error("dns", "the host was not found. Check its name", url)
    if not all(is_address_allowed(address, policy) for address in addresses):
        remedy = ". For a service of your own, set UrlPolicy's allow_private_networks"
        problem = "its address is not public" + remedy * (not policy.allow_private_networks)
        raise _make_fetch_error("blocked_address", problem, url)
    return addresses


async def _read_body(response: "ClientResponse", max_bytes: int) -> tuple[bytes, str | None]:
    url, status = response.url, response.status
    if status not in (200, 203):
        problem = (
            f"the server returned HTTP {status}. The URL may have expired, or need credentials"
        )
        raise _make_fetch_error("http_status", problem, url, status_code=status)
    _check_size(response.content_length or 0, max_bytes, url)
    body = bytearray()
    async for chunk in response.content.iter_chunked(2**16):
        body += chunk
        _check_size(len(body), max_bytes, url)
    # Object stores return the encoding that was uploaded and ignore Accept-Encoding.
    is_compressed = response.headers.get("Content-Encoding", "").lower() in _COMPRESSED_ENCODINGS
    data = (
        await asyncio.to_thread(_decompress_body, body, max_bytes, url)
        if is_compressed
        else bytes(body)
    )
    return data, response.content_type if "Content-Type" in response.headers else None


def _decompress_body(body: bytearray, max_bytes: int, url: "URL") -> bytes:
    # Adding 32 makes zlib detect gzip or deflate from the header.
    decompressor = zlib.decompressobj(32 + zlib.MAX_WBITS)
    with suppress(zlib.error):
        data = decompressor.decompress(body, max_bytes + 1)
        _check_size(len(data), max_bytes, url)
        if decompressor.eof and not decompressor.unused_data:
            return data
    raise _make_fetch_error(
        "content_encoding", "it is compressed, but not as one gzip or deflate stream", url
    )


def _check_size(size: int, max_bytes: int, url: "URL | None") -> None:
    if size > max_bytes:
        raise _make_fetch_error(
            "too_large", f"it is larger than the limit of {max_bytes:,} bytes", url
        )


def _expects_binary_file(attachment: Attachment) -> bool:
    path = re.split("[?#]", attachment.url or "")[0]
    expected = attachment.media_type or mimetypes.guess_type(path.rpartition("/")[2])[0] or ""
    return isinstance(attachment, Image | Audio) or expected.lower().startswith(
        _BINARY_TYPE_PREFIXES
    )


def _make_fetch_error(
    reason: str, problem: str, url: "URL | None" = None, **fields: int
) -> MediaFetchError:
    host = url.raw_host[:253] if url and url.raw_host else None
    source = f"from {host}" if host else "the URL"
    message = f"Cannot fetch {source}: {problem}."
    return MediaFetchError(message, reason=reason, host=host, **fields)
