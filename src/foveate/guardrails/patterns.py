"""The base of the built-in text guardrails, which search a text with regular expressions.

Every built-in rule starts at a word boundary and succeeds or fails within a bounded distance, so
a scan takes linear time on any text.
"""

import bisect
import html
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from foveate.concurrency.calls import call_function
from foveate.guardrails.types import Action, Finding, compute_version

# A regex search does not release the GIL, so a long text is searched in overlapping windows.
_WINDOW_CHARS = 2**16
_OVERLAP_CHARS = 2**10
# Built-in rules scan a text of up to this length on the event loop, without a thread.
_MAX_INLINE_CHARS = 2**12
_ESCAPE = re.compile(r'\\(?:[\\nrt"]|u[0-9a-fA-F]{4})|&(?:nbsp|thinsp|#160|#8239);')
_ESCAPED_CHARACTERS = {"n": "\n", "r": "\r", "t": "\t", '"': '"'}

EntitySpan = tuple[int, int, str]
"""The start offset, end offset and entity type of a match."""


@dataclass(frozen=True, slots=True)
class Pattern:
    """A custom rule for `PII`, `SecretDetection` or `PromptInjection`.

    Attributes:
        name: The entity type of each finding, such as "STAFF_ID".
        regex: The expression to search for. A finding covers the group named `value` if that
            group matched, and otherwise the entire match.

    Raises:
        ValueError: `regex` is not a valid regular expression.
    """

    name: str
    regex: str | re.Pattern[str] = field(repr=False)

    def __post_init__(self) -> None:
        try:
            re.compile(self.regex)
        except re.error as error:
            raise ValueError(
                f"The regex of the pattern {self.name!r} is invalid: {error}"
            ) from None


@dataclass(frozen=True, slots=True)
class Rule:
    """A built-in rule: the entity type, the expression, and a check of each match."""

    name: str
    regex: str
    validator: Callable[[re.Match[str]], bool] = bool


def find_matches(
    regex: re.Pattern[str], text: str, validator: Callable[[re.Match[str]], bool] = bool
) -> Iterator[re.Match[str]]:
    """Yield the non-overlapping matches of `regex` that `validator` accepts."""
    position = 0
    while position < len(text):
        window_end = position + _WINDOW_CHARS
        candidate = regex.search(text, position, window_end + _OVERLAP_CHARS)
        if not candidate or candidate.start() >= window_end:
            position = window_end
        # Match again without an end position, since the window may truncate the candidate.
        elif (match := regex.match(text, candidate.start())) and validator(match):
            yield match
            position = match.end()
        else:
            position = candidate.start() + 1


def _get_span(match: re.Match[str]) -> tuple[int, int]:
    return match.span("value" if match.groupdict().get("value") else 0)


class _UnescapedText:
    """A text with its JSON escapes and HTML space entities decoded."""

    def __init__(self, original: str) -> None:
        self._offsets, self._shifts = [0], [0]
        self.text = _ESCAPE.sub(self._decode_escape, original)

    def get_original_offset(self, offset: int) -> int:
        return offset + self._shifts[bisect.bisect_right(self._offsets, offset) - 1]

    def _decode_escape(self, match: re.Match[str]) -> str:
        escape = match[0]
        if escape[0] == "&":
            decoded = html.unescape(escape)
        elif escape[1] == "u":
            decoded = chr(int(escape[2:], 16))
        else:
            decoded = _ESCAPED_CHARACTERS.get(escape[1], escape)
        self._shifts.append(self._shifts[-1] + len(escape) - len(decoded))
        self._offsets.append(match.end() - self._shifts[-1])
        return decoded


class PatternGuardrail:
    """Scans text with a subclass's built-in rules and the caller's patterns."""

    scans_prompt: ClassVar[bool] = False
    """Whether the guardrail also scans the agent's system prompt."""
    scans_tool_descriptions: ClassVar[bool] = False
    """Whether it also scans the descriptions and instructions of MCP servers and A2A agents."""
    _stored_id: ClassVar[str]
    """The `guardrail_id` in stored scan results. It must not change, and is not inherited."""
    _default_rules: ClassVar[Sequence[Rule]]

    def __init__(self, action: Action, patterns: Sequence[Pattern], include_defaults: bool) -> None:
        class_name = type(self).__name__
        if action not in ("redact", "block", "warn"):
            raise ValueError(f"action must be 'redact', 'block' or 'warn', got {action!r}.")
        for pattern in patterns:
            if not isinstance(pattern, Pattern):
                raise TypeError(
                    f"Each pattern for {class_name} must be a Pattern(name, regex), "
                    f"got {type(pattern).__name__}."
                )
        if not patterns and not include_defaults:
            raise ValueError(f"{class_name} requires a pattern when include_defaults is False.")
        self.action = action
        self._builtin_rules = self._default_rules if include_defaults else ()
        self._custom_rules = [(pattern.name, re.compile(pattern.regex)) for pattern in patterns]
        builtin = [(rule.name, rule.regex) for rule in self._builtin_rules]
        custom = [(name, regex.pattern, regex.flags) for name, regex in self._custom_rules]
        # A subclass may scan differently, so it must not share its base class's scan results.
        self.guardrail_id: str = vars(type(self)).get("_stored_id", class_name)
        self.guardrail_version = compute_version(action, builtin, custom)

    async def scan(self, text: str) -> list[Finding]:
        """Search a text with every rule.

        Args:
            text: Plain text or serialised JSON.

        Returns:
            The findings, sorted by offset.
        """
        if len(text) <= _MAX_INLINE_CHARS and not self._custom_rules:
            return self._find_entities(text)
        return list(await call_function(self._find_entities, text))

    def _find_entities(self, text: str) -> list[Finding]:
        unescaped = _UnescapedText(text)
        unescaped_spans = [*self._find_custom_spans(unescaped.text)]
        if self._builtin_rules:
            unescaped_spans += self._find_builtin_spans(unescaped.text)
        get_offset = unescaped.get_original_offset
        spans = {(get_offset(start), get_offset(end), name) for start, end, name in unescaped_spans}
        if unescaped.text != text:
            # A custom pattern may expect a backslash to be literal.
            spans.update(self._find_custom_spans(text))
        return [Finding(name, start, end, 1, text[start:end]) for start, end, name in sorted(spans)]

    def _find_builtin_spans(self, text: str) -> Iterable[EntitySpan]:
        for rule in self._builtin_rules:
            for match in find_matches(re.compile(rule.regex), text, rule.validator):
                yield *_get_span(match), rule.name

    def _find_custom_spans(self, text: str) -> Iterator[EntitySpan]:
        for name, regex in self._custom_rules:
            yield from ((*_get_span(match), name) for match in regex.finditer(text) if match[0])
