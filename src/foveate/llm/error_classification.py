"""Classification of provider errors: whether to retry, which limit applies, and a safe message.

The error text has priority over the HTTP status, because servers return 400, 404 or 500 for the
same cause.
"""

import re
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal

from foveate.core.errors import ProviderError, Refusal
from foveate.core.sanitize import make_printable, scrub_urls

_MAX_MESSAGE_LENGTH = 500
_LIMIT = r"(\d[\d,]{0,14})"
_IMAGE = ("image",)
_MEDIA = ("image", "pdf", "audio", "video")

# Each rule is (Refusal kind, modalities, pattern). The first match wins, and the pattern's group
# captures the limit. A rule that lists modalities applies only if the request contained one of
# them. Rules for a single attachment precede the "modality" rules, so that one corrupt image never
# marks a model as lacking image support.
_RULES: tuple[tuple[Any, tuple[Any, ...], str], ...] = (
    ("stale_reasoning", (), r"invalid `?(signature|data)`? in `?(redacted_)?thinking"),
    ("stale_reasoning", (), r"bound to a different conversation|assistant message cannot be modif"),
    ("stale_reasoning", (), r"without its required (following|'reasoning') item|are not persisted"),
    ("stale_reasoning", (), r"invalid_encrypted_content|encrypted.{0,200}(verif|decrypt)"),
    ("stale_reasoning", (), r"thought.signature|thinking mode must be passed back"),
    ("moderated", (), r"content.(policy|filter|management)|usage polic|safety (system|filter)"),
    ("moderated", (), r"input was flagged|requires moderation|moderation_blocked"),
    ("image_side", _IMAGE, rf"dimensions exceed max allowed size.{{0,40}}?{_LIMIT} pixels"),
    ("image_side", _IMAGE, rf"max_side_length_pixels: {_LIMIT}"),
    ("image_side", _IMAGE, r"patches after processing|\bimage_(dimensions_)?too_large"),
    ("image_too_small", _IMAGE, rf"at least {_LIMIT} pixels|image_too_small"),
    ("image_too_small", _IMAGE, rf"(?:height|width).{{0,60}}must be larger than {_LIMIT}"),
    ("part_bytes", _MEDIA, rf"exceeds [\d.]+ ?MB maximum: \d+ bytes > {_LIMIT}"),
    ("part_bytes", _MEDIA, r"image_file_too_large|(image|file) (is too large|size exceeds)"),
    ("pages", ("pdf",), rf"(?:maximum of|at most) {_LIMIT} (?:PDF )?pages"),
    ("pages", ("pdf",), rf"page limit of {_LIMIT}"),
    ("pages", ("pdf",), r"document_text_limit_exceeded"),
    ("image_count", _IMAGE, rf"(?:at most|up to|maximum of|more than) {_LIMIT} image"),
    (
        "image_count",
        _IMAGE,
        rf"too (?:many images|much media).{{0,80}}?(?:> |max\D{{0,30}}){_LIMIT}",
    ),
    ("image_count", _IMAGE, rf"(?:max\w* number of images|images? limit)\D{{0,40}}{_LIMIT}"),
    ("image_count", _IMAGE, r"too many images|only supports? (one|a single) image"),
    ("bad_media", _MEDIA, r"(could not|unable to|failed to) (process|load|decode) (\w+ )?image"),
    ("bad_media", _MEDIA, r"invalid.(base64.)?image|image_parse_error|empty_image_file"),
    ("bad_media", _MEDIA, r"unsupported image|image (format|type)|document has no pages"),
    ("bad_media", _MEDIA, r"invalid_file\b|badly formatted or corrupted|identify image"),
    ("bad_media", _MEDIA, r"valid (image|audio)|image is not valid|image was specified using"),
    ("bad_media", _MEDIA, r"unsupported mime type: (image|audio|video)/"),
    ("bad_media", _MEDIA, r"media_processing_failed|unsupported_image_media_type"),
    ("modality", _IMAGE, r"doesn't support the image (content block|field)"),
    ("modality", ("pdf",), r"doesn't support (documents|the document (content block|field))"),
    ("modality", ("video",), r"doesn't support the video (content block|field)"),
    ("modality", ("audio",), r"audio input (modality )?is not|not support (audio|input_audio)"),
    ("modality", ("audio",), r"support (input audio|audio input)|unknown variant `input_audio`"),
    ("modality", ("video",), r"video input (modality )?is not|support video input"),
    ("modality", ("pdf",), r"support (pdf|file|document) (input|content)|unknown variant `file`"),
    ("modality", ("pdf",), r"unsupported mime type: application/pdf"),
    ("modality", ("audio", "pdf"), r"either text or image_url|unsupported content\[\]\.type"),
    ("modality", _IMAGE, r"image_url is only supported by|support image input"),
    ("modality", _IMAGE, r"image input (modality )?is not|required for image input"),
    ("modality", _IMAGE, r"unknown variant `image_url`|not support (images|vision)\b"),
    ("modality", _MEDIA, r"not support multimodal|not a multimodal|content must be a string"),
    ("context_window", (), rf"prompt is too long: \d+ tokens > {_LIMIT}"),
    ("context_window", (), rf"(?:context length is |(?:context size|tokens allowed) \(){_LIMIT}"),
    ("context_window", (), rf"max input tokens: {_LIMIT}|input is too long|too many input tokens"),
    ("context_window", (), rf"model with {_LIMIT} maximum context length"),
    ("context_window", (), r"context_length_exceeded|exceed_context_size|prompt is too long"),
    ("context_window", (), r"exceeds? (the )?(available )?context (window|limit|size)"),
    ("context_window", (), r"maximum number of tokens allowed|reduce the length of the messages"),
    ("request_bytes", (), rf"payload size exceeds the limit: {_LIMIT}|request_too_large"),
    ("request_bytes", (), r"request exceeds the maximum (allowed )?(size|number)"),
    ("request_bytes", (), r"request_body_too_large"),
)
_RATE_LIMIT_PATTERN = r"tokens per (min|day)|rate.limit|ramp_limit|too_many_requests"
_OUT_OF_CREDIT_PATTERN = (
    r"insufficient_quota|spend(ing)?.(cap|limit)|usage limits?\b|credit balance"
)
_QUOTA_CODE_PATTERN = r"insufficient_quota|spend_limit|billing|quota_?exceeded|on_hold"
# An error event in a stream has no HTTP status. These patterns indicate an invalid request.
_PERMANENT_ERROR_PATTERN = r"invalid_request|authentication|permission|not_found|invalid_prompt"
_PERMANENT_CODE_PATTERN = r"policy|invalid|image|mismatch|content_filter|too_large|unsupported"
# These errors have a 4xx status, but a retry may succeed.
_TRANSIENT_CODES = ("tool_use_failed", "cmek_key_unreachable", "storage_not_ready")
_MODEL_OUTPUT_CODES = ("tool_use_failed", "ModelErrorException")
# OpenAI's two API routes are retained, because its errors name them as the remedy.
_PATH_PATTERN = (
    r"""(?<![^\s("'])(?!/v1/(?:responses|chat/completions)[.,]?(?![^\s"')]))"""
    r"""/[\w.~%-]+[/?][^\s"')]*"""
)
_STATUS_BY_AWS_EXCEPTION = {
    "ValidationException": 400,
    "AccessDeniedException": 403,
    "ModelTimeoutException": 408,
    "ModelStreamErrorException": 424,
    "ThrottlingException": 429,
    "InternalServerException": 500,
    "ServiceUnavailableException": 503,
}
_REMEDIES = {
    401: "Check the API key.",
    402: "Check the account's credit.",
    404: "Check the model name and base_url.",
}


class AttemptError(ProviderError):
    """The error of one attempt, which `HttpProvider` retries or converts to a `ProviderError`.

    Attributes:
        text: The server's unsanitized message. It may contain secrets, so only
            `to_provider_error` may expose it.
        retry_after: The delay in seconds that the server requested, if any.
        transient: Whether a retry may succeed. By default it is inferred from the status and text.
    """

    def __init__(
        self,
        text: str,
        status: int | None = None,
        code: str | None = None,
        *,
        transient: bool | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__("The request failed.", status_code=status, provider_code=code)
        self.text = text[:100_000]
        self.retry_after = retry_after
        self.transient = self._is_transient() if transient is None else transient

    @property
    def is_credential_rejection(self) -> bool:
        """Whether the server rejected the credentials as invalid or expired."""
        if self.status_code == 403:  # AWS uses this status for both.
            return bool(
                re.search("expired|security token", f"{self.provider_code} {self.text}", re.I)
            )
        return self.status_code == 401

    def _is_out_of_quota(self) -> bool:
        if self.status_code == 402 or re.search(
            _QUOTA_CODE_PATTERN, self.provider_code or "", re.I
        ):
            return True
        return self.retry_after is None and bool(re.search(_OUT_OF_CREDIT_PATTERN, self.text, re.I))

    def _get_category(self) -> Literal["outage", "rate_limit", "quota"] | None:
        status, code = self.status_code, self.provider_code or ""
        if self._is_out_of_quota():
            return "quota"
        if status == 429 or (self.transient and re.search(_RATE_LIMIT_PATTERN, code, re.I)):
            return "rate_limit"
        if isinstance(self, ModelOutputError) or code in _MODEL_OUTPUT_CODES:
            return None
        if status is None:
            return "outage" if self.transient else None
        return "outage" if status in (408, 424) or status >= 500 else None

    def _is_transient(self) -> bool:
        code, status = self.provider_code or "", self.status_code
        if code in _TRANSIENT_CODES:
            return True
        if self._is_out_of_quota():
            return False
        if status is None:
            return not (
                re.search(_PERMANENT_CODE_PATTERN, code, re.I)
                or re.search(_PERMANENT_ERROR_PATTERN, f"{code} {self.text}", re.I)
            )
        return status in (408, 409, 424, 429) or status >= 500

    def classify_refusal(self, sent_modalities: Collection[str]) -> Refusal | None:
        """Determine which content or limit caused the provider to reject the request.

        Args:
            sent_modalities: The kinds of media that the request contained.

        Returns:
            The cause, or None if the error is unrelated to the request's content.
        """
        error_text = f"{self.provider_code} {_remove_payloads(self.text)[:4000]}"
        if self.status_code in (401, 429) or re.search(_RATE_LIMIT_PATTERN, error_text, re.I):
            return None
        for kind, modalities, pattern in _RULES:
            modality = next((name for name in modalities if name in sent_modalities), None)
            if modalities and modality is None:
                continue
            if match := re.search(pattern, error_text, re.I | re.S):
                digits = (match[1] or "").replace(",", "") if match.re.groups else ""
                limit = int(digits) if digits.isdigit() else None
                if kind == "image_count" and limit == 0:
                    return Refusal("modality", modality="image")
                return Refusal(kind, limit or None, modality if kind == "modality" else None)
        if self.status_code == 413:
            return Refusal("request_bytes")
        # Treat an unrecognized error that mentions a sent modality as bad media. Otherwise the
        # attachment would also make every later turn fail.
        words = set(
            re.findall(r"(?<![\w-])(?:input_)?([a-z]+?)(?:s|_url)?(?![\w-])", error_text.lower())
        )
        mentions_sent_media = (
            self.status_code in (400, 415, 422)
            and "role" not in words
            and words & set(sent_modalities)
        )
        is_generic_gemini_error = (
            sent_modalities and "request contains an invalid argument" in error_text.lower()
        )
        if mentions_sent_media or is_generic_gemini_error:
            return Refusal("bad_media", guessed=True)
        return None

    def to_provider_error(
        self, model_label: str, secrets: Iterable[str], sent_modalities: Collection[str]
    ) -> ProviderError:
        """Build the error that the caller receives.

        Args:
            model_label: The "vendor:model" name that starts the message.
            secrets: The strings to remove from the server's text.
            sent_modalities: The kinds of media that the request contained.

        Returns:
            An error without payloads, keys, file paths or URL paths.
        """
        status, refusal = self.status_code, self.classify_refusal(sent_modalities)
        prefix = f"{model_label} returned HTTP {status}: " if status else f"{model_label} failed: "
        remedy = "" if refusal else _REMEDIES.get(status or 0, "")
        max_length = _MAX_MESSAGE_LENGTH - len(remedy) - 1
        message = (prefix + _scrub_server_text(self.text, secrets))[:max_length]
        code = self.provider_code and _scrub_server_text(self.provider_code, secrets)[:100]
        return ProviderError(
            f"{message} {remedy}".strip(),
            status_code=status,
            provider_code=code,
            refusal=refusal,
            category=None if refusal else self._get_category(),
            retry_after=self.retry_after,
        )


class ModelOutputError(AttemptError):
    """The model stopped because its own output was invalid, so a retry may succeed."""

    def __init__(self, stop_reason: str) -> None:
        super().__init__(f"the model stopped with {stop_reason}.", code=stop_reason, transient=True)


def classify_error(
    body: Any, status: int | None = None, headers: Mapping[str, str] | None = None
) -> AttemptError:
    """Parse any vendor's error envelope, or a proxy's HTML error page.

    Args:
        body: The parsed JSON or the text of the error.
        status: The HTTP status, or None for an error event in a stream.
        headers: The response headers, which may contain retry hints.

    Returns:
        The failure, with its message, code and retry information.
    """
    headers = headers or {}
    error = body[0] if isinstance(body, list) and body else body
    if isinstance(error, dict):
        error = error.get("error") or error
    fields = error if isinstance(error, dict) else {"message": error}
    text = str(
        fields.get("message")
        or fields.get("Message")
        or fields.get("detail")
        or error
        or "no reason given"
    )
    # OpenRouter puts the upstream provider's error in `metadata`.
    if isinstance(metadata := fields.get("metadata"), dict):
        text += f" {metadata.get('raw') or ''}"
        text += " The input was flagged." if "flagged_input" in metadata else ""
    if text.lstrip().startswith("<"):
        text = re.sub(r"<[^<>]*>", " ", text[:20_000])
    # Anthropic's `details` and AWS's header contain a more specific code than the envelope does.
    details = fields["details"] if isinstance(fields.get("details"), dict) else {}
    if max_side := details.get("max_side_length_pixels"):
        text += f" (max_side_length_pixels: {max_side})"
    if str(parameter := fields.get("param")).startswith(("tools", "reasoning")):
        text += f" (param: {parameter})"
    aws_code = headers.get("x-amzn-errortype", "").partition(":")[0]
    aws_code = aws_code[:1].upper() + aws_code[1:]
    codes: list[Any] = [details.get("error_code"), aws_code, _STATUS_BY_AWS_EXCEPTION.get(aws_code)]
    codes += [fields.get(key) for key in ("code", "status", "type", "status_code")]
    # Gemini reports a daily quota as a rate limit with a short delay.
    if re.search(r"quotaId': '[^']*PerDay", str(fields.get("details"))):
        codes.insert(0, "daily_quota_exceeded")
    code = next((value for value in codes if isinstance(value, str) and value), None)
    status = status or next((value for value in codes if value in range(400, 600)), None)
    transient = {"true": True, "false": False}.get(headers.get("x-should-retry", ""))
    retry_after = _parse_retry_after(headers, str(fields.get("details")))
    return AttemptError(
        text, status and int(status), code, transient=transient, retry_after=retry_after
    )


def _parse_retry_after(headers: Mapping[str, str], details: str) -> float | None:
    """Return the retry delay in seconds from `headers` or Gemini's error `details`, if any."""
    from email.utils import mktime_tz, parsedate_tz

    header = headers.get("retry-after", "")
    body_match = re.search(r"retryDelay': '([\d.]+)s", details)
    hints = (headers.get("retry-after-ms"), 1000), (header, 1), (body_match and body_match[1], 1)
    for hint, units_per_second in hints:
        with suppress(ValueError):
            if hint and float(hint) >= 0:
                return float(hint) / units_per_second
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(header):
            return max(0.0, mktime_tz(date) - time.time())
    return None


def _remove_payloads(text: str) -> str:
    text = re.sub(r"base64,[\w+/=\\.-]*", "[removed]", text)
    return re.sub(r"[A-Za-z0-9+/\\]{32,}[\w+/=\\-]*|[\w+/-]{64,}=*", "[removed]", text)


def _scrub_server_text(text: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        # Match a short dummy key such as "x" only as a whole word, so that other words stay intact.
        boundary = r"\b" if len(secret) < 8 else ""
        text = re.sub(boundary + re.escape(secret) + boundary, "[removed]", text)
    text = re.sub(r"\b(?:sk-|gsk_|AIza|AKIA|ASIA|ya29\.)[\w*.-]{6,}", "[removed]", text)
    text = scrub_urls(text)
    text = re.sub(_PATH_PATTERN, "[path]", text)
    return " ".join(make_printable(_remove_payloads(text)).split())
