"""Amazon Bedrock: Claude through InvokeModel, and other models through Converse."""

import hashlib
import os
import re
from dataclasses import replace
from typing import Any, Unpack
from urllib.parse import quote

from foveate.concurrency.calls import call_function
from foveate.concurrency.forking import ProcessLock
from foveate.core.errors import ProviderError
from foveate.core.optional_imports import require_extra
from foveate.core.profile import Profile
from foveate.llm.authentication import Authenticator, Headers
from foveate.llm.codecs.anthropic import CacheSetting, PlatformMessagesCodec, build_cache_control
from foveate.llm.codecs.converse import ConverseCodec
from foveate.llm.codecs.encoding import Codec
from foveate.llm.codecs.framing import AwsEventStreamFraming
from foveate.llm.error_classification import AttemptError
from foveate.llm.hosts import HOSTS, validate_dns_label
from foveate.llm.http_provider import HttpProvider, Route
from foveate.llm.model_profiles import get_bedrock_limits, parse_claude_version
from foveate.llm.provider_settings import ProviderSettings


class BedrockProvider(HttpProvider):
    """A provider for Amazon Bedrock. It requires the `bedrock` extra.

    It sends `api_key` or `AWS_BEARER_TOKEN_BEDROCK` as a bearer token. With `credentials`, or
    without a key, it signs requests with SigV4.

    Args:
        model: The model id, inference profile id or ARN.
        region: The AWS region. The default is `AWS_REGION`, then botocore's configured region.
        credentials: botocore credentials, such as `boto3.Session(...).get_credentials()`. The
            default is botocore's credential chain.
        cache: Prompt caching: True, False, "5m" or "1h". By default it is enabled for Claude
            models.
        **settings: See `ProviderSettings`.

    Raises:
        MissingExtraError: The `bedrock` extra is not installed.
        TypeError: `settings` contains an unknown keyword.
        ValueError: `model` is empty, or a setting is invalid.
    """

    default_host = "bedrock"
    media_type_prefixes = ("video/",)

    def __init__(
        self,
        model: str,
        *,
        region: str | None = None,
        credentials: Any = None,
        cache: CacheSetting = None,
        **settings: Unpack[ProviderSettings],
    ) -> None:
        with require_extra("bedrock", "Amazon Bedrock"):
            import botocore.session  # type: ignore[import-untyped]
        self._region = (
            region
            or os.environ.get("AWS_REGION")
            or botocore.session.Session().get_config_variable("region")
        )
        # Reading the profile needs no region, so the first request reports a missing one.
        subdomain = validate_dns_label("region", self._region or "unset")
        host = settings.get("host") or HOSTS[self.default_host]
        settings["host"] = replace(host, base_url=host.base_url.format(region=subdomain))
        super().__init__(model, **settings)
        if credentials is not None or not self._has_key:
            self._authenticator = SigV4Authenticator(self._region, credentials)

        extra_body = dict(self.options.extra_body)
        is_streamed = extra_body.pop("stream", True)
        options = replace(self.options, extra_body=extra_body)
        codec: Codec
        if version := parse_claude_version(model):
            # InvokeModel reads beta names from the body and ignores the header.
            betas = re.findall(r"[^,\s]+", self._headers.pop("anthropic-beta", ""))
            api_version = "2026-10-21" if version >= (4, 7) else "bedrock-2023-05-31"
            fields = {"anthropic_version": api_version, "anthropic_beta": betas, "stream": None}
            codec = PlatformMessagesCodec(options, cache, fields)
            operation, stream_operation = "invoke", "invoke-with-response-stream"
        else:
            codec = ConverseCodec(options, build_cache_control(model, cache))
            operation, stream_operation = "converse", "converse-stream"
        model_path = f"/model/{quote(model, safe='')}"
        self.route = self._unstreamed_route = Route(codec, f"{model_path}/{operation}")
        if is_streamed:
            self.route = Route(codec, f"{model_path}/{stream_operation}", AwsEventStreamFraming)

    @property
    def known_profile(self) -> Profile:
        """The model's profile on Bedrock. Reading it needs no credentials and no request."""
        return self._build_profile(get_bedrock_limits(self.model))

    def _validate_configuration(self) -> None:
        is_signed = isinstance(self._authenticator, SigV4Authenticator)
        if not self._region and (is_signed or self._is_default_server):
            raise ProviderError("There is no region for Bedrock. Set AWS_REGION, or pass region=.")

    def _find_alternative_route(self, error_text: str) -> Route | None:
        return self._unstreamed_route if "tool use in streaming mode" in error_text else None


class SigV4Authenticator(Authenticator):
    """Signs requests with `credentials`, or with those of botocore's default chain if None."""

    def __init__(self, region: str, credentials: Any) -> None:
        self._region, self._credentials = region, credentials
        self._uses_default_chain = credentials is None
        self._lock = ProcessLock()

    async def get_headers(self, url: str, body: list[bytes] | None) -> Headers:
        # Refreshing the credentials and hashing a large body both block.
        return await call_function(self._sign_request, url, body or [])  # type: ignore[no-any-return]

    def invalidate_credentials(self) -> bool:
        # botocore refreshes only credentials with an expiry time. Resolving the chain again also
        # finds those that another program has written to the credentials file.
        if self._uses_default_chain:
            self._credentials = None
        return True

    def _sign_request(self, url: str, body: list[bytes]) -> Headers:
        import botocore.session
        from botocore.auth import SigV4Auth  # type: ignore[import-untyped]
        from botocore.awsrequest import AWSRequest  # type: ignore[import-untyped]

        with self._lock:
            credentials = self._credentials or botocore.session.Session().get_credentials()
            self._credentials = credentials
        if credentials is None:
            raise AttemptError(
                "there are no AWS credentials. Configure them, set AWS_BEARER_TOKEN_BEDROCK, or "
                "pass credentials= or api_key=.",
                transient=False,
            )
        digest = hashlib.sha256()
        for fragment in body:
            digest.update(fragment)
        request = AWSRequest("POST", url, {"x-amz-content-sha256": digest.hexdigest()})
        SigV4Auth(credentials.get_frozen_credentials(), "bedrock", self._region).add_auth(request)
        return {name.lower(): value for name, value in request.headers.items()}
