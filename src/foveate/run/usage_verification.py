"""Detects, from reported usage, an endpoint that returned HTTP 200 after discarding input.

Every check compares the reported tokens with a lower bound, never with an estimate, because a
false positive discards a valid answer.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from foveate.attachments.constraints import ModelConstraints
from foveate.core.entry_buffer import EntryBuffer
from foveate.core.errors import MediaNotSeenError, ProviderError, Refusal
from foveate.core.messages import Reasoning, ToolCall
from foveate.core.notices import NoticeCode
from foveate.core.profile import Sizing
from foveate.core.request import Media, NativeToolSpec, Request, Turn
from foveate.core.state import ConversationState
from foveate.core.usage import Usage
from foveate.guardrails.redaction import find_strings
from foveate.request.builder import RequestBuilder

# No tokenizer merges across these boundaries, except for a few very common short phrases.
_TOKEN_PATTERN = re.compile(r"[A-Za-z]{1,12}|\d{1,3}|[^\x00-\x7f]{1,8}|[.,;:](?=\s)")
_TOKEN_PATTERN_MARGIN = 0.95
# A real image count can be a quarter of the vendor's formula.
_IMAGE_FORMULA_DIVISOR = 5
# A model name can be an alias, and some models use a fixed 256 tokens for any image. For a model
# whose formula is unknown, the lowest known count is 64.
_MAX_KNOWN_IMAGE_BOUND, _MAX_UNKNOWN_IMAGE_BOUND = 240, 48
# The bound for a notice can be higher. It has to be, because the labels and JSON around a tool's
# image can exceed _MAX_UNKNOWN_IMAGE_BOUND by themselves.
_MAX_UNKNOWN_NOTICE_BOUND = 160
_WINDOW_GRANULARITY, _MIN_WINDOW = 1024, 2048


def get_min_image_tokens(
    sizing: Sizing, width: int, height: int, unknown_bound: int = _MAX_UNKNOWN_IMAGE_BOUND
) -> int:
    """Return a lower bound on the tokens that a model reports for an image that it processed."""
    if formula_tokens := sizing.count_tokens(width, height):
        return min(_MAX_KNOWN_IMAGE_BOUND, formula_tokens // _IMAGE_FORMULA_DIVISOR)
    return min(unknown_bound, width * height // 1024 // _IMAGE_FORMULA_DIVISOR)


def get_min_text_tokens(text: str) -> int:
    """Return a lower bound on the tokens in `text`, for any tokenizer."""
    return int(min(len(_TOKEN_PATTERN.findall(text)), len(text) // 4) * _TOKEN_PATTERN_MARGIN)


def _get_min_turn_tokens(turns: Iterable[Turn | None]) -> int:
    texts = []
    for turn in filter(None, turns):
        texts += [
            turn.text,
            *find_strings([p.params for p in turn.parts if isinstance(p, ToolCall)]),
        ]
    return get_min_text_tokens("\n".join(texts))


def _get_min_header_tokens(header: Request) -> int:
    """Vendors reformat tool schemas, but all of them retain the names and descriptions."""
    texts = [header.system]
    for spec in (spec for spec in header.tools if not isinstance(spec, NativeToolSpec)):
        texts += [spec.name, spec.description]
        for name, schema in spec.parameters.get("properties", {}).items():
            description = schema.get("description") if isinstance(schema, dict) else None
            texts += [name, description if isinstance(description, str) else ""]
    return get_min_text_tokens("\n".join(texts))


@dataclass(slots=True, kw_only=True, repr=False, eq=False)
class UsageVerifier:
    verify_images: bool
    state: ConversationState
    entries: EntryBuffer
    model: ModelConstraints
    builder: RequestBuilder

    def verify_usage(self, usage: Usage | None) -> None:
        """Add a notice if a tool's new images were discarded.

        Raises:
            ProviderError: If the text was truncated, with the context window as its refusal.
            MediaNotSeenError: If a user's new images were discarded.
        """
        if usage and (input_tokens := usage.total_input_tokens):
            self._verify_text_usage(input_tokens)
            if self.verify_images:
                self._verify_image_usage(input_tokens)

    def _get_min_request_tokens(self) -> int:
        turns = (group.turn for group in self.builder.history.groups)
        return _get_min_header_tokens(self.builder.header) + _get_min_turn_tokens(turns)

    def _verify_text_usage(self, input_tokens: int) -> None:
        if input_tokens >= self.builder.text_tokens or self.builder.text_tokens < _MIN_WINDOW:
            return
        # A truncating server reports a full window. Ollama may instead drop whole messages.
        window = max(_MIN_WINDOW, -(-input_tokens // _WINDOW_GRANULARITY) * _WINDOW_GRANULARITY)
        fills_window = window - input_tokens <= 16 or 0 < input_tokens % _WINDOW_GRANULARITY <= 8
        if not fills_window and self.model.profile.vendor != "ollama":
            return
        min_tokens = self._get_min_request_tokens()
        if input_tokens < 0.9 * min_tokens and min_tokens > window and input_tokens >= 16:
            window = max(_MIN_WINDOW, input_tokens) if fills_window else window
            raise ProviderError(
                f"{self.model.profile.model} reported {input_tokens:,} input tokens for a request "
                f"of at least {min_tokens:,}, so the server truncated it. Send less text, or raise "
                "the server's context window (OLLAMA_CONTEXT_LENGTH for Ollama).",
                refusal=Refusal("context_window", window, guessed=True),
            )

    def _verify_image_usage(self, input_tokens: int) -> None:
        history = self.builder.history
        new_groups = history.groups[history.current_turn_index :]
        images = [m for g in new_groups if g.turn for m in g.turn.media if m.kind == "image"]
        if not (min_image_tokens := self._sum_min_tokens(images, _MAX_UNKNOWN_IMAGE_BOUND)):
            return
        # The lower bound reads all text, so compute it only if the cheap estimate is suspicious.
        is_certain = (
            input_tokens < self.builder.text_tokens + min_image_tokens
            and input_tokens < self._get_min_request_tokens() + min_image_tokens
        )
        is_probable = False
        if (growth := self._measure_growth(input_tokens)) is not None:
            unexplained_tokens, is_exact = growth
            is_certain |= is_exact and unexplained_tokens < min_image_tokens
            bound = self._sum_min_tokens(images, _MAX_UNKNOWN_NOTICE_BOUND)
            is_probable = unexplained_tokens < bound
        if not is_certain and not is_probable:
            return
        image_ids = {image.id for image in images}
        user_image_ids = tuple(
            ref.id
            for group in new_groups
            for message in group.messages
            if message.origin == "user" and self.state.is_unanswered(message.id)
            for ref in message.media
            if ref.id in image_ids
        )
        evidence = f"{self.model.profile.model} reported only {input_tokens:,} input tokens"
        if user_image_ids and is_certain:
            raise MediaNotSeenError(
                f"{evidence}, too few to include {', '.join(user_image_ids)}. Check the endpoint "
                "with `foveate doctor`, or set MediaPolicy(verify_seen=False).",
                media_ids=user_image_ids,
            )
        for image_id in sorted(image_ids):
            notice = f"{evidence}, so it probably did not receive this image."
            self.entries.add_notice(NoticeCode.NOT_SEEN, notice, image_id, warn=True)

    def _sum_min_tokens(self, images: Sequence[Media], unknown_bound: int) -> int:
        sizing = self.model.profile.sizing
        return sum(
            get_min_image_tokens(sizing.for_detail(m.detail), m.width, m.height, unknown_bound)
            for m in images
        )

    def _measure_growth(self, input_tokens: int) -> tuple[int, bool] | None:
        """Compare the usage with that of the previous request, if this request extends it.

        Returns:
            The new tokens that new text does not explain, and whether the comparison is exact. It
            is not when a vendor may have removed earlier reasoning, or omitted cached tokens.
        """
        previous, history = self.state.last_reply, self.builder.history
        reply_index = history.current_turn_index - 1
        if previous is None or reply_index < 1 or previous.usage_record.usage is None:
            return None
        if (
            previous.request.profile != self.model.profile_key
            or previous.request.prefix != history.groups[reply_index - 1].digest.hex()[:16]
        ):
            return None
        growth = input_tokens - previous.usage_record.usage.total_input_tokens
        if growth <= 0:
            return None
        new_turns = (group.turn for group in history.groups[reply_index:])
        earlier_parts = (
            p for g in history.groups[:reply_index] for m in g.messages for p in m.parts
        )
        is_exact = (
            history.groups[-1].role == "user"
            and self.model.profile.vendor != "ollama"
            and not any(isinstance(part, Reasoning) for part in earlier_parts)
        )
        return growth - _get_min_turn_tokens(new_turns), is_exact
