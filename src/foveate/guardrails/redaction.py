"""Applies an agent's text guardrails to one conversation.

The journal stores real values. They are masked in each request and restored in each reply.
The numbers of the placeholders follow from the order in which values appear.

A model may use a placeholder where no guardrail would recognise its value, as when a number that
was matched after "phone:" becomes a tool argument. Therefore a value that a model has used is
masked everywhere. Its message lists the value in `Message.masked`, because the text in which it
was first matched may later be purged or summarised.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from foveate.concurrency.calls import call_function
from foveate.concurrency.lru_cache import LruCache
from foveate.core.entries import ScanResult
from foveate.core.messages import Message
from foveate.core.request_details import Mask, apply_masks
from foveate.guardrails.types import Finding, Guardrail, get_guardrail_key, make_scan_result

REMOVED = "[text removed by a guardrail]"
_PLACEHOLDER = re.compile(r"<<\w+_\d+>>")
# A shorter value is masked only as a whole word, because it may occur inside one by chance.
_MIN_SUBSTRING_LENGTH = 7
_MAX_CACHED_SCANS = 50_000

_Matches = list[tuple[Any, Sequence[Finding]]]


class FindingCache:
    """Avoids rescanning earlier turns on each turn of a chat. It retains spans, never text."""

    def __init__(self) -> None:
        # Each value references its guardrail, so that the id() in its key cannot be reused.
        self._cache: LruCache[tuple[int, bytes], tuple[object, list[Finding]]] = LruCache(
            _MAX_CACHED_SCANS
        )

    async def scan(self, guardrail: Any, text: str, *, use_cache: bool) -> Sequence[Finding]:
        digest = hashlib.sha256(f"{get_guardrail_key(guardrail)} {text}".encode()).digest()
        key = id(guardrail), digest
        if use_cache and (cached := self._cache.get(key)):
            return cached[1]
        findings = [replace(f, text="") for f in await call_function(guardrail.scan, text) or ()]
        self._cache.put(key, (guardrail, findings))
        return findings


class Redactor:
    """Scans text, replaces matched values with placeholders, and restores them."""

    def __init__(
        self,
        guardrails: Sequence[Guardrail],
        parent: "Redactor | None" = None,
        finding_cache: FindingCache | None = None,
    ) -> None:
        self.guardrails = guardrails
        self.text_guardrails: list[Any] = [g for g in guardrails if hasattr(g, "scan")]
        self.image_guardrails: list[Any] = [g for g in guardrails if hasattr(g, "scan_image")]
        self._finding_cache = finding_cache or FindingCache()
        self._matches_by_text: dict[str, _Matches] = {}
        self._placeholders_by_value: dict[str, str] = {}
        self._values_by_placeholder: dict[str, str] = {}
        self._placeholder_counts: Counter[str] = Counter()
        self._entity_types: dict[str, str] = dict(parent._entity_types) if parent else {}
        """The entity type of every value that a redacting guardrail has matched."""
        self._model_texts: set[str] = set()
        """The text that models wrote, with real values restored."""
        self._used_values: dict[str, str] = {}
        """The values that models have used, keyed by their plain and JSON-escaped spellings."""

    @property
    def has_matched_values(self) -> bool:
        """Whether any value is masked. Its placeholder then depends on the whole conversation."""
        return bool(self._entity_types)

    def inherit_model_texts(self, previous: "Redactor") -> None:
        """Continue from a redactor that indexed the earlier turns and matched no value."""
        self._model_texts = previous._model_texts

    def select_text_guardrails(self, attribute: str) -> list[Any]:
        """Return the text guardrails that declare a scope, such as `scans_prompt`."""
        return [g for g in self.text_guardrails if getattr(g, attribute, False)]

    async def scan_text(
        self, content_id: str, text: str, only: Sequence[Any] | None = None
    ) -> list[ScanResult]:
        """Return one result for each guardrail, or each of `only`, that has a finding in `text`."""
        matches = await self._find_matches(text, only=only)
        return [make_scan_result(g, findings, content_id) for g, findings in matches]

    async def index_messages(self, messages: Iterable[Message], *, use_cache: bool = True) -> None:
        """Record the sensitive values in `messages`, and which of them a model has used."""
        for message in messages if self.text_guardrails else ():
            self.add_used_values(message.masked)
            for part in message.parts:
                if isinstance(part, str):
                    await self._find_matches(part, use_cache)
            for call in message.calls:  # A key such as "phone" identifies its value.
                await self._find_matches(msgspec.json.encode(call.params).decode(), use_cache)
            written_by_model = message.role == "assistant" or message.id == "summary"
            if written_by_model and (text := _get_all_text(message)) not in self._model_texts:
                self._model_texts.add(text)
                self.add_used_values({v: t for v, t in self._entity_types.items() if v in text})

    def add_used_values(self, entity_types: Mapping[str, str]) -> None:
        """Mask the keys of `entity_types` from now on, even where no guardrail matches them."""
        for value, entity_type in entity_types.items() if self.text_guardrails else ():
            for spelling in (value, _escape_json(value)):
                self._entity_types.setdefault(spelling, entity_type)
                self._used_values.setdefault(spelling, value)

    def list_used_values(self) -> list[str]:
        """Return the sensitive values that a model has used, through their placeholders."""
        return list(self._used_values.values())

    def annotate_message(self, message: Message) -> Message:
        """Return `message` with the used values that it contains listed in `masked`."""
        text = _get_all_text(message) if self._used_values else ""
        masked = {
            value: self._entity_types[value]
            for spelling, value in self._used_values.items()
            if spelling in text
        }
        return msgspec.structs.replace(message, masked=masked) if masked else message

    async def mask_text(self, text: str) -> str:
        """Return `text` as a model may receive it."""
        return apply_masks(text, await self.find_masks(text))

    async def find_masks(self, text: str, only: Sequence[Any] | None = None) -> tuple[Mask, ...]:
        """Return the replacements that every guardrail, or each of `only`, requires in `text`."""
        matches = await self._find_matches(text, only=only)
        spans = _get_findings_to_redact(matches)
        if any(g.action == "block" for g, _ in matches) or any(f.end <= f.start for f in spans):
            return (Mask(0, len(text), REMOVED),)
        for value in filter(text.__contains__, self._used_values):
            regex = re.escape(value)
            regex = regex if len(value) >= _MIN_SUBSTRING_LENGTH else rf"(?<!\w){regex}(?!\w)"
            entity_type = self._entity_types[value]
            spans += [Finding(entity_type, *match.span()) for match in re.finditer(regex, text)]
        masks, position = [], 0
        for span in sorted(spans, key=lambda span: (span.start, -span.end)):
            if span.end > (start := max(span.start, position)):
                placeholder = self._get_placeholder(span.entity_type, text[start : span.end])
                masks.append(Mask(start, span.end, placeholder))
                position = span.end
        return tuple(masks)

    def restore_values(self, value: Any, *, escape: bool = False) -> Any:
        """Replace placeholders in text or JSON data. Set `escape` for text that is itself JSON."""

        def restore_match(match: re.Match[str]) -> str:
            if (original := self._values_by_placeholder.get(match[0])) is None:
                return match[0]  # The model invented this placeholder.
            self.add_used_values({original: match[0][2:].rpartition("_")[0]})
            return _escape_json(original) if escape else original

        if not self._values_by_placeholder:
            return value
        return _map_strings(value, partial(_PLACEHOLDER.sub, restore_match))

    async def _find_matches(
        self, text: str, use_cache: bool = False, only: Sequence[Any] | None = None
    ) -> _Matches:
        if only is not None:
            return await self._apply_guardrails(only, text, use_cache=True)
        if self.text_guardrails and text not in self._matches_by_text:
            matches = await self._apply_guardrails(self.text_guardrails, text, use_cache)
            self._matches_by_text[text] = matches
        return self._matches_by_text.get(text, [])

    async def _apply_guardrails(
        self, guardrails: Sequence[Any], text: str, use_cache: bool
    ) -> _Matches:
        scans = [
            (g, await self._finding_cache.scan(g, text, use_cache=use_cache)) for g in guardrails
        ]
        matches = [scan for scan in scans if scan[1]]
        for finding in _get_findings_to_redact(matches):
            value = text[finding.start : finding.end]
            if value and value not in self._entity_types:
                self._entity_types[value] = finding.entity_type
                if any(value in model_text for model_text in self._model_texts):
                    self.add_used_values({value: finding.entity_type})
        return matches

    def _get_placeholder(self, entity_type: str, spelling: str) -> str:
        value = self._used_values.get(spelling, spelling)
        if value not in self._placeholders_by_value:
            name = re.sub(r"\W", "_", entity_type) or "VALUE"
            self._placeholder_counts[name] += 1
            placeholder = f"<<{name}_{self._placeholder_counts[name]}>>"
            self._placeholders_by_value[value] = placeholder
            self._values_by_placeholder[placeholder] = value
        return self._placeholders_by_value[value]


async def mask_json(value: Any, mask_text: Callable[[str], Awaitable[str]]) -> Any:
    """Mask the strings and integers in the tool arguments of an indexed message."""
    masked = {text: await mask_text(text) for text in _find_scalars(value)}
    return _map_strings(value, masked.__getitem__, include_integers=True)


def _get_findings_to_redact(matches: _Matches) -> list[Finding]:
    return [f for guardrail, findings in matches if guardrail.action == "redact" for f in findings]


def _get_all_text(message: Message) -> str:
    return "\n".join([message.text, *_find_scalars([call.params for call in message.calls])])


def _escape_json(value: str) -> str:
    return msgspec.json.encode(value).decode()[1:-1]


def find_strings(value: Any) -> list[str]:
    """Return the keys and string values of JSON-like data, in order."""
    strings: list[str] = []
    _map_strings(value, strings.append)
    return strings


def _find_scalars(value: Any) -> list[str]:
    """Return the keys, strings and integers of JSON-like data, as text."""
    scalars: list[str] = []
    _map_strings(value, scalars.append, include_integers=True)
    return scalars


def _map_strings(
    value: Any, transform: Callable[[str], Any], include_integers: bool = False
) -> Any:
    if isinstance(value, str):
        return transform(value)
    if include_integers and type(value) is int:
        return value if (text := transform(str(value))) == str(value) else text
    if isinstance(value, dict):
        return {
            transform(key): _map_strings(item, transform, include_integers)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_map_strings(item, transform, include_integers) for item in value]
    return value
