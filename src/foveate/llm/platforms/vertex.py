"""Google Vertex AI, for Gemini and Claude."""

import os
from dataclasses import replace
from typing import Any, Unpack
from urllib.parse import quote

from foveate.concurrency.calls import call_function
from foveate.concurrency.forking import ProcessLock
from foveate.core.optional_imports import require_extra
from foveate.core.profile import Profile
from foveate.llm.authentication import Authenticator, Headers, KeyAuthenticator
from foveate.llm.codecs.anthropic import CacheSetting, PlatformMessagesCodec
from foveate.llm.codecs.gemini import GeminiCodec
from foveate.llm.error_classification import AttemptError
from foveate.llm.hosts import HOSTS, validate_dns_label
from foveate.llm.http_provider import HttpProvider, Route
from foveate.llm.model_profiles import get_vertex_limits, parse_claude_version
from foveate.llm.provider_settings import ProviderSettings

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_PROJECT_PLACEHOLDER = "{project}"
_SUBDOMAINS = {"global": "aiplatform", "us": "aiplatform.us.rep", "eu": "aiplatform.eu.rep"}


class VertexProvider(HttpProvider):
    """A provider for Gemini and Claude on Google Vertex AI.

    By default it uses Application Default Credentials, which require the `vertex` extra. For
    Gemini, a string `api_key` is an API key. Any other `api_key` is an OAuth access token.

    Args:
        model: The model name, such as "gemini-3.5-flash" or "claude-sonnet-4-6".
        project: The project id. The default is `GOOGLE_CLOUD_PROJECT`, then
            `ANTHROPIC_VERTEX_PROJECT_ID`, then the project of the credentials.
        location: The region, "us", "eu" or "global". The default is `GOOGLE_CLOUD_LOCATION`, then
            `CLOUD_ML_REGION`, then "global".
        credentials: google-auth credentials to use instead of the default ones.
        cache: Prompt caching for Claude: True, False, "5m" or "1h". By default it is enabled.
        **settings: See `ProviderSettings`.

    Raises:
        TypeError: `settings` contains an unknown keyword.
        ValueError: `model` is empty, or a setting is invalid.
    """

    default_host = "vertex"
    media_type_prefixes = ("audio/", "video/")

    def __init__(
        self,
        model: str,
        *,
        project: str | None = None,
        location: str | None = None,
        credentials: Any = None,
        cache: CacheSetting = None,
        **settings: Unpack[ProviderSettings],
    ) -> None:
        get_variable = os.environ.get
        location = (
            location or get_variable("GOOGLE_CLOUD_LOCATION") or get_variable("CLOUD_ML_REGION")
        )
        location = validate_dns_label("location", location or "global")
        self._project = (
            project
            or get_variable("GOOGLE_CLOUD_PROJECT")
            or get_variable("ANTHROPIC_VERTEX_PROJECT_ID")
        )
        host = settings.get("host") or HOSTS[self.default_host]
        subdomain = _SUBDOMAINS.get(location, f"{location}-aiplatform")
        settings["host"] = replace(host, base_url=host.base_url.format(subdomain=subdomain))
        super().__init__(model, **settings)

        key, is_claude = settings.get("api_key"), parse_claude_version(model)
        parent = f"/projects/{_PROJECT_PLACEHOLDER}/locations/{location}"
        if credentials is not None or not self._has_key:
            self._authenticator = GoogleAuthenticator(credentials)
        elif isinstance(key, str) and key and not is_claude:
            self._authenticator = KeyAuthenticator(key, "x-goog-api-key")
            parent = parent if self._project else ""  # An API key identifies its project.
        name, extra_body = quote(model.rpartition("/")[2], safe="@"), self.options.extra_body
        if not is_claude:
            path = f"/v1beta1{parent}/publishers/google/models/{name}:streamGenerateContent?alt=sse"
            self.route = Route(GeminiCodec(self.options), path)
            return
        # The later API version rejects the sampling parameters.
        is_sampled = self.options.temperature is not None or extra_body.keys() & {"top_p", "top_k"}
        fields = {"anthropic_version": "vertex-2023-10-16" if is_sampled else "2026-10-21"}
        operation = "streamRawPredict" if extra_body.get("stream", True) else "rawPredict"
        self.route = Route(
            PlatformMessagesCodec(self.options, cache, fields),
            f"/v1{parent}/publishers/anthropic/models/{name}:{operation}",
        )

    @property
    def known_profile(self) -> Profile:
        """The model's profile on Vertex AI. Reading it needs no credentials and no request."""
        return self._build_profile(get_vertex_limits(self.model))

    async def _resolve_path(self, path: str) -> str:
        if _PROJECT_PLACEHOLDER not in path:
            return path
        if not self._project and isinstance(self._authenticator, GoogleAuthenticator):
            self._project = await call_function(self._authenticator.get_project)
        if not self._project:
            text = "there is no project. Set GOOGLE_CLOUD_PROJECT, or pass project=."
            raise AttemptError(text, transient=False)
        return path.replace(_PROJECT_PLACEHOLDER, quote(self._project, safe=":"))


class GoogleAuthenticator(Authenticator):
    """Sends an access token from `credentials`, or from Application Default Credentials if None."""

    def __init__(self, credentials: Any) -> None:
        self._credentials = credentials
        self._project: str | None = getattr(credentials, "project_id", None)
        self._is_loaded = self._is_rejected = False
        self._lock = ProcessLock()

    async def get_headers(self, url: str, body: list[bytes] | None) -> Headers:
        if not self._is_valid():
            await call_function(self._refresh_credentials)
        headers: Headers = {}
        self._credentials.apply(headers)
        return headers

    def invalidate_credentials(self) -> bool:
        self._is_rejected = True
        return True

    def get_project(self) -> str | None:
        """Return the project of the credentials, if they have one. This call blocks."""
        self._refresh_credentials()
        return self._project

    def _is_valid(self) -> bool:
        return self._is_loaded and not self._is_rejected and bool(self._credentials.valid)

    def _refresh_credentials(self) -> None:
        with require_extra("vertex", "Google Vertex AI"):
            import google.auth
            import requests
        from google.auth.credentials import with_scopes_if_required
        from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError, TransportError
        from google.auth.transport.requests import Request

        try:
            with self._lock, requests.Session() as session:
                if self._credentials is None:
                    self._credentials, self._project = google.auth.default(_SCOPES)
                if not self._is_loaded:
                    self._credentials = with_scopes_if_required(self._credentials, _SCOPES)  # type: ignore[no-untyped-call]
                    self._is_loaded = True
                if not self._is_valid():
                    self._credentials.refresh(Request(session))
                    self._is_rejected = False
            return
        except DefaultCredentialsError:
            is_transient = False
            text = (
                "there are no Google credentials. Run `gcloud auth application-default login`, set "
                "GOOGLE_APPLICATION_CREDENTIALS, or pass credentials=."
            )
        except GoogleAuthError as error:
            is_transient = isinstance(error, TransportError) or bool(error.retryable)
            text = f"the Google credentials could not be refreshed ({type(error).__name__})."
        # Raise outside the except block, because google-auth's errors contain the server's reply.
        raise AttemptError(text, transient=is_transient)
