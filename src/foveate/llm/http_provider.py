"""The base class of HTTP providers: the endpoint, the profile, retries and corrections."""

import copy
import hashlib
import os
import random
import re
from asyncio import sleep, timeout
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, ClassVar, Self, Unpack
from urllib.parse import SplitResult, unquote, urlsplit

import pybase64
from msgspec.structs import replace

from foveate.core.attachments import MAX_FILE_BYTES, Attachment, File
from foveate.core.errors import MissingExtraError, ProviderError
from foveate.core.notices import Notice, NoticeCode
from foveate.core.profile import Profile
from foveate.core.request import Delta, NativeToolSpec, Reply, ReplyPart, Request, ServerToolFiles
from foveate.llm.authentication import Authenticator, Headers, KeyAuthenticator
from foveate.llm.codecs.decoding import Decoder
from foveate.llm.codecs.encoding import Codec, CodecOptions, prepend_fields
from foveate.llm.codecs.framing import Framing, TextFraming
from foveate.llm.codecs.native.server_results import RemoteFile
from foveate.llm.corrections import Corrections
from foveate.llm.error_classification import AttemptError
from foveate.llm.hosts import HOSTS
from foveate.llm.model_profiles import ProfileFields, get_model_limits
from foveate.llm.provider_settings import ProviderSettings, resolve_endpoint, validate_settings

if TYPE_CHECKING:
    from foveate.llm.incremental.sender import IncrementalSender
    from foveate.llm.transport import Transport

INITIAL_BACKOFF_SECONDS = 0.5
_MAX_BACKOFF_SECONDS = 8.0
_MAX_RETRY_AFTER_SECONDS = 120.0
"""If a server requests a longer delay than this, the request fails without a retry."""
_MAX_RETRY_AFTER_SECONDS_WITH_FALLBACK = 2.0


@dataclass(frozen=True, slots=True)
class Route:
    """One operation of a server.

    Attributes:
        codec: The API format of its requests and replies.
        path: The percent-encoded path and query, relative to the base URL.
        framing_class: The framing of its response body.
    """

    codec: Codec
    path: str
    framing_class: type[Framing] = TextFraming


class HttpProvider:
    """A provider that combines a host, a route, an authenticator and the HTTP transport.

    Subclasses must set `route` after calling this constructor.

    Args:
        model: The model name.
        **settings: See `ProviderSettings`.

    Raises:
        TypeError: `settings` contains an unknown keyword.
        ValueError: `model` is empty, or a setting is invalid.
    """

    default_host: ClassVar[str]
    default_headers: ClassVar[Mapping[str, str]] = {}
    media_type_prefixes: ClassVar[tuple[str, ...]] = ()
    """The prefixes of the audio and video media types that the API format supports."""
    route: Route
    _incremental_sender: "IncrementalSender | None" = None

    def __init__(self, model: str, **settings: Unpack[ProviderSettings]) -> None:
        validate_settings(model, settings)
        self.model = model
        configured_host = settings.get("host") or HOSTS[self.default_host]
        self.host, url = resolve_endpoint(configured_host, settings.get("base_url"))
        self.options = CodecOptions(
            model,
            settings.get("max_tokens"),
            settings.get("temperature"),
            settings.get("thinking"),
            settings.get("effort"),
            dict(settings.get("extra_body") or {}),
            self.host.vendor,
        )
        self.max_retries = settings.get("max_retries", 3)
        self._max_retries_with_fallback = settings.get("max_retries", 1)
        self._max_retry_after = _MAX_RETRY_AFTER_SECONDS
        self._netloc = url.netloc.rpartition("@")[2].lower()
        self._base_path = url.path.rstrip("/")
        self._is_default_server = self._netloc == urlsplit(self.host.base_url).netloc
        self._is_openai_server = self._is_default_server and self.host.vendor == "openai"

        key = settings.get("api_key")
        if key is None:
            # If `base_url` identified a different host, accept the key variables of either host.
            key_variables = (*self.host.key_variables, *configured_host.key_variables)
            key = next(filter(None, map(os.environ.get, key_variables)), "")
        # Azure accepts a short-lived token only as a bearer token.
        is_token = callable(key) and self.host.vendor == "azure"
        self._authenticator: Authenticator = KeyAuthenticator(
            key, "authorization" if is_token else self.host.key_header
        )
        custom_headers = _build_basic_auth_header(url) | {
            name.lower(): value for name, value in (settings.get("headers") or {}).items()
        }
        self._headers = {**self.default_headers, **custom_headers}
        self._has_key = bool(
            callable(key)
            or key.strip()
            or {self.host.key_header, "authorization"} & custom_headers.keys()
        )
        secrets = (unquote(url.password or ""), url.query, *_split_secrets(custom_headers, 8))
        self._secrets = tuple(filter(None, secrets))
        self._corrections = Corrections()
        self._timeout = settings.get("timeout", 600)
        self._transport_url = url._replace(netloc=self._netloc).geturl()

    @cached_property
    def _transport(self) -> "Transport":
        # aiohttp is slow to import, and a provider that only supplies a profile does not need it.
        from foveate.llm.transport import Transport

        return Transport(self._transport_url, self._timeout)

    def preload_transport(self) -> None:
        """Import the HTTP client now. In the first request, that would stall the event loop."""
        _ = self._transport

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.model} at {self._netloc}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close idle connections. The provider remains usable."""
        if self._incremental_sender:
            await self._incremental_sender.aclose()
        await self._transport.aclose()

    def copy_for_fallback(self) -> Self:
        """Return a provider that fails early, because another model can take its requests.

        Returns:
            A copy with the same connections and credentials. Its default `max_retries` is 1, and
            it does not retry if `Retry-After` exceeds two seconds.
        """
        provider = copy.copy(self)
        provider.max_retries = self._max_retries_with_fallback
        provider._max_retry_after = _MAX_RETRY_AFTER_SECONDS_WITH_FALLBACK
        return provider

    @property
    def codec(self) -> Codec:
        """The encoder of this provider's requests."""
        return self.route.codec

    @property
    def known_profile(self) -> Profile:
        """The model's profile from built-in data. Reading it needs no API key and no request."""
        return self._build_profile(get_model_limits(self.model))

    async def profile(self) -> Profile:
        """Return the model's capabilities and limits."""
        return self._cached_profile

    @cached_property
    def _cached_profile(self) -> Profile:
        return self.known_profile

    def supports_server_tool(self, spec: NativeToolSpec, request: Request) -> bool:
        """Return whether the model has a server tool.

        Args:
            spec: The server tool.
            request: A request with all of the agent's tools, since some cannot be combined.
        """
        return self._select_route(request).codec.declare_native_tool(spec, request) is not None

    async def stream(self, request: Request) -> AsyncGenerator[Delta | Reply, None]:
        """Send a request, and retry transient errors with exponential backoff.

        Expired credentials, and a rejected tool, output schema or reasoning effort, are corrected
        without a delay. Those attempts do not count toward `max_retries`.

        Args:
            request: The request to send.

        Yields:
            Deltas, then one `Reply`. A "retry" delta invalidates all earlier deltas.

        Raises:
            ProviderError: The API key is missing, the error is permanent, or the retries are
                exhausted.
        """
        self._validate_configuration()
        route, corrections = initial_state = self._select_route(request), self._corrections
        retry_count, can_refresh = 0, True
        while True:
            sent_request, notices = corrections.correct_request(request)
            body = route.codec.encode(sent_request, corrections.rejected_efforts)
            secrets, has_deltas = list(self._secrets), False
            send = self._send_incrementally if self._incremental_sender else self._send_attempt
            try:
                async with aclosing(send(route, sent_request, body, secrets)) as events:
                    async for event in events:
                        if isinstance(event, Reply) and (route, corrections) != initial_state:
                            self.route = self.route if route is initial_state[0] else route
                            self._corrections = self._corrections.merge_corrections(corrections)
                        if isinstance(event, Reply) and notices:
                            event = replace(event, notices=notices + event.notices)
                        has_deltas = True
                        yield event
                return
            except AttemptError as attempt_error:
                failure = attempt_error
            # Raise only outside the except block, so that `__context__` does not expose the
            # server's unsanitized text.
            sent_modalities = {media.kind for turn in request.turns for media in turn.media}
            label = f"{self.host.vendor}:{self.model}"
            error = failure.to_provider_error(label, secrets, sent_modalities)
            if (
                failure.is_credential_rejection
                and can_refresh
                and self._authenticator.invalidate_credentials()
            ):
                can_refresh = False
            elif failure.transient and not error.refusal:
                is_delay_too_long = (failure.retry_after or 0) > self._max_retry_after
                if retry_count == self.max_retries or is_delay_too_long:
                    raise error
                await sleep(_calculate_delay(failure.retry_after, retry_count))
                retry_count, can_refresh, has_deltas = retry_count + 1, True, True
            elif correction := self._find_correction(
                route, corrections, sent_request, failure, error
            ):
                route, corrections = correction
            else:
                raise error
            if has_deltas:
                # Yield after the delay, so that the caller can still cancel the retry.
                yield Delta("retry", str(error))

    def _validate_configuration(self) -> None:
        """Raise `ProviderError` if a setting that only requests need is missing."""
        if (
            self.host.needs_key
            and not self._has_key
            and (self._is_default_server or not self.host.base_url)
        ):
            variables = " or ".join(self.host.key_variables)
            remedy = f"Set {variables}, or pass api_key=." if variables else "Pass api_key=."
            raise ProviderError(f"There is no API key for {self.host.vendor}. {remedy}")

    def _select_route(self, request: Request) -> Route:
        return self.route

    def _find_alternative_route(self, error_text: str) -> Route | None:
        """Return the route that the server's error says this model requires, if any."""
        return None

    async def _resolve_path(self, path: str) -> str:
        """Complete `path` with any values that depend on the credentials."""
        return path

    def _find_correction(
        self,
        route: Route,
        corrections: Corrections,
        request: Request,
        failure: AttemptError,
        error: ProviderError,
    ) -> tuple[Route, Corrections] | None:
        if error.category or failure.status_code not in (None, 400, 422):
            return None
        if error.refusal and not error.refusal.guessed:
            return None
        if alternative_route := self._find_alternative_route(failure.text):
            return None if alternative_route is route else (alternative_route, corrections)
        effort = route.codec.select_effort(request, corrections.rejected_efforts)
        new_corrections = corrections.add_rejection(request, effort, failure.text, str(error))
        return (route, new_corrections) if new_corrections else None

    def _send_incrementally(
        self, route: Route, request: Request, body: list[bytes], secrets: list[str]
    ) -> AsyncGenerator[Delta | Reply, None]:
        assert self._incremental_sender
        return self._incremental_sender.send_request(
            request,
            body,
            self._transport,
            partial(self._authenticate_request, route.path, body, secrets),
            partial(self._send_attempt, route, request, secrets=secrets),
        )

    async def _send_attempt(
        self,
        route: Route,
        request: Request,
        body: list[bytes],
        secrets: list[str],
        decoder: Decoder | None = None,
        send_body: Callable[[list[bytes]], AsyncGenerator[bytes, None]] | None = None,
    ) -> AsyncGenerator[Delta | Reply, None]:
        """Send `body`, and any requests that continue its reply.

        `decoder` and `send_body` replace the route's decoder and its POST request.
        """
        decoder, sent_body = decoder or route.codec.decoder_class(route.framing_class()), body
        send_body = send_body or partial(
            self._stream_response,
            route.path,
            secrets=secrets,
            betas=route.codec.list_betas(request),
        )
        while True:
            async with aclosing(send_body(sent_body)) as chunks:
                async for chunk in chunks:
                    for delta in decoder.feed(chunk):
                        yield delta
                    if decoder.done:
                        # Reading to the end lets the connection be reused. The reply is already
                        # complete, so errors are ignored.
                        with suppress(AttemptError, TimeoutError):
                            async with timeout(0.25):
                                await anext(chunks, None)
                        break
            if not (fields := decoder.start_continuation()):
                break
            sent_body = prepend_fields(body, fields)
        for event in decoder.close():
            if isinstance(event, Reply):
                event = route.codec.complete_reply(event, request)
                if any(isinstance(part, RemoteFile | ServerToolFiles) for part in event.parts):
                    event = await self._download_files(event)
            yield event

    async def _download_files(self, reply: Reply) -> Reply:
        """Fetch the files that a server tool left in the vendor's store, where they expire."""
        notices = list(reply.notices)

        async def download_file(file: Attachment) -> list[Attachment]:
            if not isinstance(file, RemoteFile) or file.url is None:
                return [file]
            for retry_count in range(self.max_retries + 1):
                try:
                    return [File(await self._read_file(file.url), name=file.name)]
                except AttemptError as error:
                    reason = f"HTTP {error.status_code}" if error.status_code else error.text
                    if not error.transient or retry_count == self.max_retries:
                        break
                await sleep(_calculate_delay(None, retry_count))
            # The reply has been paid for, so it is not requested again.
            message = f"A file from the vendor's tool could not be downloaded: {reason}"
            notices.append(Notice(NoticeCode.UNUSABLE, message))
            return []

        parts: list[ReplyPart] = []
        for part in reply.parts:
            if isinstance(part, ServerToolFiles):
                files = [file for item in part.files for file in await download_file(item)]
                parts.append(replace(part, files=tuple(files)))
            else:
                parts += await download_file(part) if isinstance(part, RemoteFile) else [part]
        return replace(reply, parts=tuple(parts), notices=tuple(notices))

    async def _read_file(self, path: str) -> bytes:
        data = bytearray()
        async with aclosing(self._stream_response(path, None, [])) as chunks:
            async for chunk in chunks:
                data += chunk
                if len(data) > MAX_FILE_BYTES:
                    raise AttemptError(f"it exceeds {MAX_FILE_BYTES:,} bytes.", transient=False)
        return bytes(data)

    async def _stream_response(
        self, path: str, body: list[bytes] | None, secrets: list[str], betas: Sequence[str] = ()
    ) -> AsyncGenerator[bytes, None]:
        """Send one authenticated request, and append its credentials to `secrets`."""
        path, headers = await self._authenticate_request(path, body, secrets, betas)
        async with aclosing(self._transport.stream_response(path, headers, body)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def _authenticate_request(
        self, path: str, body: list[bytes] | None, secrets: list[str], betas: Sequence[str]
    ) -> tuple[str, Headers]:
        """Return a request's complete path and headers, and append its credentials to `secrets`."""
        failure = None
        try:
            async with timeout(self._timeout if self._authenticator.may_block else None):
                path = await self._resolve_path(path)
                headers = await self._authenticator.get_headers(
                    self._transport.build_url(path), body
                )
        except (AttemptError, MissingExtraError):
            raise
        except Exception as error:
            # The message of a credential library's error may contain a secret.
            text = f"the credentials could not be obtained ({type(error).__name__})."
            is_transient = re.search("Connect|Timeout|ServiceRe", type(error).__name__)
            failure = AttemptError(text, transient=bool(is_transient))
        if failure:
            raise failure
        secrets += _split_secrets(headers, 1)
        headers = headers | self._headers
        if betas:
            configured = re.findall(r"[^,\s]+", headers.get("anthropic-beta", ""))
            headers["anthropic-beta"] = ",".join(dict.fromkeys([*configured, *betas]))
        return path, headers

    def _get_api_name(self) -> str:
        """Return the name of the API format in the stored `Profile.key`."""
        return self.codec.name

    def _build_profile(self, limits: ProfileFields) -> Profile:
        limits = {**limits, **self.host.limits}
        for name in ("audio_types", "video_types"):
            limits[name] = tuple(
                media_type
                for media_type in limits.get(name, ())
                if media_type.startswith(self.media_type_prefixes)
            )
        if context_window := limits.get("context_window"):
            limits["context_window"] = context_window - min(
                self.options.max_tokens or 16_000, context_window // 2
            )
        endpoint = "responses" if self._get_api_name() == "responses" else ""
        if not self._is_default_server or self._base_path != urlsplit(self.host.base_url).path:
            endpoint = f"{self._get_api_name()}/{self._netloc}"
            # Hash the path, which may contain an account id or a token.
            if self._base_path not in ("", "/v1"):
                endpoint += "/" + hashlib.sha256(self._base_path.encode()).hexdigest()[:8]
        return Profile(vendor=self.host.vendor, model=self.model, endpoint=endpoint, **limits)


def _build_basic_auth_header(url: SplitResult) -> Headers:
    if not url.username:
        return {}
    login = unquote(f"{url.username}:{url.password or ''}").encode()
    return {"authorization": f"Basic {pybase64.b64encode_as_string(login)}"}


def _split_secrets(headers: Headers, min_length: int) -> list[str]:
    """Return the tokens in the values of `headers`, for removal from error messages."""
    tokens = (token for value in headers.values() for token in value.split())
    return [token for token in tokens if len(token) >= min_length and token != "Bearer"]


def _calculate_delay(retry_after: float | None, retry_count: int) -> float:
    """Return the seconds to wait before a retry."""
    if retry_after is None:
        backoff: float = INITIAL_BACKOFF_SECONDS * 2 ** min(retry_count, 10)
        return min(backoff, _MAX_BACKOFF_SECONDS) * random.uniform(0.75, 1)
    # Without jitter, all runs that hit one rate limit would retry at the same instant.
    return retry_after + random.uniform(0, max(retry_after / 4, INITIAL_BACKOFF_SECONDS))
