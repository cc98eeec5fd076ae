"""Applies guardrails to a model's text while it streams."""

import re

from foveate.concurrency.calls import call_function
from foveate.guardrails.redaction import Redactor
from foveate.guardrails.types import GuardrailBlocked, make_scan_result

# No part of a secret is released if its first _BUFFER_LENGTH characters are enough to match.
_BUFFER_LENGTH = 200
_MIN_RELEASE_LENGTH = 40
_INCOMPLETE_PLACEHOLDER = re.compile(r"<(<\w{0,80}>?)?\Z")


class StreamFilter:
    """Buffers the newest text, so that no secret or placeholder is split between deltas."""

    def __init__(self, redactor: Redactor, *, is_json: bool = False) -> None:
        self._redactor, self._is_json = redactor, is_json
        self._blocking_guardrails = [g for g in redactor.text_guardrails if g.action == "block"]
        self._released_tail = ""
        self._buffer = ""

    async def feed(self, text: str) -> str:
        """Return the text that may be emitted now, or raise `GuardrailBlocked`."""
        if not self._redactor.text_guardrails:
            return text
        self._buffer += text
        end = len(self._buffer) - (_BUFFER_LENGTH if self._blocking_guardrails else 0)
        if self._blocking_guardrails and end < _MIN_RELEASE_LENGTH:
            return ""
        incomplete = _INCOMPLETE_PLACEHOLDER.search(self._buffer, 0, end)
        return await self._release_text(incomplete.start() if incomplete else end)

    async def flush(self) -> str:
        """Return the rest of the buffer at the end of the stream."""
        return await self._release_text(len(self._buffer)) if self._buffer else ""

    async def _release_text(self, length: int) -> str:
        start = len(self._released_tail)
        for guardrail in self._blocking_guardrails:
            findings = await call_function(guardrail.scan, self._released_tail + self._buffer)
            # Either end of the scanned window may cut a word, so count only the findings that
            # overlap the text being released.
            if findings := [f for f in findings if not f.end or f.start - length < start < f.end]:
                raise GuardrailBlocked(make_scan_result(guardrail, findings, "output"))
        text, self._buffer = self._buffer[:length], self._buffer[length:]
        self._released_tail = (self._released_tail + text)[-_BUFFER_LENGTH:]
        return str(self._redactor.restore_values(text, escape=self._is_json))
