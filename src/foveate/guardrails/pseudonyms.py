"""Hides sensitive values from an operation that could transform them past a guardrail.

SQL can reverse an email address, and a snippet can cut a key in half or separate a number from its
label. So such an operation runs on pseudonyms. A real value returns to the result only where a
guardrail finds it again, and the request then masks it like any other text.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

from foveate.concurrency.calls import call_function
from foveate.core.request_details import Mask, apply_masks
from foveate.guardrails.types import Finding

_PSEUDONYM = re.compile(r"\[\w+#\d+\]")
_VALUES_PER_SCAN = 500


class Pseudonymizer:
    """Replaces what `guardrails` would redact or block.

    Attributes:
        guardrails: The text guardrails whose action is not "warn".
        values: The real value of each pseudonym.
    """

    def __init__(self, guardrails: Sequence[Any], values: Mapping[str, str] | None = None) -> None:
        self.guardrails = [guardrail for guardrail in guardrails if guardrail.action != "warn"]
        self.values = dict(values or {})
        self._pseudonyms = {value: pseudonym for pseudonym, value in self.values.items()}

    async def hide_text(self, text: str) -> str:
        return self._replace_findings(text, await self._scan(text))

    async def hide_column(self, name: str, values: Sequence[str]) -> dict[str, str]:
        """Return the replacement of each of `values` that has a finding under the label `name`."""
        label, replacements = f"{name}: " if name else "", {}
        for first in range(0, len(values), _VALUES_PER_SCAN):
            batch = values[first : first + _VALUES_PER_SCAN]
            lines = [f"{label}{value}\n" for value in batch]
            line_starts = [0, *accumulate(map(len, lines))]
            findings_by_index: dict[int, list[Finding]] = {}
            for finding in await self._scan("".join(lines)):
                for index in _iter_overlapping_lines(line_starts, finding):
                    offset = line_starts[index] + len(label)
                    end = min(finding.end - offset, len(batch[index]))
                    if end > (start := max(finding.start - offset, 0)):
                        clipped = Finding(finding.entity_type, start, end)
                        findings_by_index.setdefault(index, []).append(clipped)
            for index, findings in findings_by_index.items():
                replacements[batch[index]] = self._replace_findings(batch[index], findings)
        return replacements

    def hide_known_values(self, text: str, known_values: Sequence[str]) -> str:
        """Replace the `known_values` that have a pseudonym, so that a query can filter on them."""
        for value in sorted(self._pseudonyms.keys() & known_values, key=len, reverse=True):
            pattern = rf"(?<![\w.@]){re.escape(value)}(?![\w@])"
            text = re.sub(pattern, self._pseudonyms[value], text)
        return text

    async def restore_detectable(self, text: str) -> str:
        """Restore each value that a guardrail finds, in full, wherever `text` has its pseudonym."""
        restorable = self.values.keys() & _PSEUDONYM.findall(text)
        while restorable:
            restored, spans = self._restore_values(text, restorable)
            findings = await self._scan(restored)
            exposed = {
                pseudonym
                for pseudonym, start, end in spans
                if not any(f.start <= start and end <= f.end for f in findings)
            }
            if not exposed:
                return restored
            restorable -= exposed
        return text

    def _restore_values(
        self, text: str, pseudonyms: set[str]
    ) -> tuple[str, list[tuple[str, int, int]]]:
        restored, spans, position = "", [], 0
        for match in _PSEUDONYM.finditer(text):
            if match[0] in pseudonyms:
                restored += text[position : match.start()]
                value, position = self.values[match[0]], match.end()
                spans.append((match[0], len(restored), len(restored) + len(value)))
                restored += value
        return restored + text[position:], spans

    async def _scan(self, text: str) -> list[Finding]:
        findings = [f for g in self.guardrails for f in await call_function(g.scan, text) or ()]
        return [f if f.end > f.start else Finding(f.entity_type, 0, len(text)) for f in findings]

    def _replace_findings(self, text: str, findings: list[Finding]) -> str:
        masks, position = [], 0
        for finding in sorted(findings, key=lambda finding: (finding.start, -finding.end)):
            if finding.end > (start := max(finding.start, position)):
                value = text[start : finding.end]
                if value not in self._pseudonyms:
                    name = re.sub(r"\W", "_", finding.entity_type) or "VALUE"
                    pseudonym = f"[{name}#{len(self.values) + 1}]"
                    self._pseudonyms[value], self.values[pseudonym] = pseudonym, value
                masks.append(Mask(start, finding.end, self._pseudonyms[value]))
                position = finding.end
        return apply_masks(text, masks)


def _iter_overlapping_lines(line_starts: list[int], finding: Finding) -> Iterator[int]:
    for index in range(bisect_right(line_starts, finding.start) - 1, len(line_starts) - 1):
        if line_starts[index] >= finding.end:
            return
        yield index
