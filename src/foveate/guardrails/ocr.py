"""An image guardrail that extracts text with OCR and scans it with text guardrails."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from foveate.concurrency.calls import call_function
from foveate.core.optional_imports import require_extra
from foveate.guardrails.types import (
    Action,
    Finding,
    Guardrail,
    ImageScanInput,
    compute_version,
    get_guardrail_key,
)
from foveate.media.ocr import is_ocr_installed, recognize_text

_STRICTEST_FIRST: tuple[Action, ...] = ("block", "redact", "warn")
_TO_DIGITS = str.maketrans("OoIl|", "00111")
_TO_UPPERCASE = str.maketrans("l|1", "III")
_NUMBER = re.compile(r"(?<![A-Za-z])[\dOoIl|]++(?:[ .-][\dOoIl|]++)*(?![A-Za-z])")
_CODE = re.compile(r"[A-Z][A-Z0-9|lcosuvwxz]{11,}")
_GAP_IN_CODE = re.compile(r"(?<=[A-Z0-9]) (?=[A-Z0-9]++(?![a-z]))")
_GAP_AT_SYMBOL = re.compile(r" ?([@_/+-]) ?| (\.) ?")


class OcrGuardrail:
    """Runs text guardrails on the text that OCR finds in each image, page and frame.

    Args:
        guardrails: The text guardrails, such as `[PII()]`.
        action: The response to a finding. The default is the strictest action of `guardrails`.
            "redact" removes the entire attachment.

    Raises:
        TypeError: `guardrails` is empty, or one of its items has no `scan` method.
        ValueError: `action` is not "redact", "block" or "warn".
        MissingExtraError: The `ocr` extra is not installed.
    """

    def __init__(self, guardrails: Sequence[Guardrail], *, action: Action | None = None) -> None:
        if not guardrails or not all(hasattr(guardrail, "scan") for guardrail in guardrails):
            raise TypeError(
                "guardrails must be a non-empty list of text guardrails, such as [PII()]."
            )
        if action not in (None, *_STRICTEST_FIRST):
            raise ValueError(f"action must be 'redact', 'block' or 'warn', got {action!r}.")
        with require_extra("ocr", "OcrGuardrail"):
            # Fail at construction and not during a run.
            if not is_ocr_installed():
                raise ModuleNotFoundError
        self._guardrails: list[Any] = list(guardrails)
        actions = [guardrail.action for guardrail in self._guardrails]
        self.action = action or min(actions, key=_STRICTEST_FIRST.index)
        self.guardrail_id = "OcrGuardrail"
        guardrail_keys = sorted(map(get_guardrail_key, guardrails))
        self.guardrail_version = compute_version(self.action, guardrail_keys)

    async def scan_image(self, image: ImageScanInput) -> list[Finding]:
        """Extract the text of an image and scan it with each guardrail.

        Args:
            image: The image, page or frame.

        Returns:
            One finding for each entity type that was detected, sorted by entity type.
        """
        entity_types: set[str] = set()
        for text in make_text_variants(await call_function(recognize_text, image.data)):
            for guardrail in self._guardrails:
                findings = await call_function(guardrail.scan, text)
                entity_types.update(finding.entity_type for finding in findings)
        return [Finding(entity_type) for entity_type in sorted(entity_types)]


def make_text_variants(text: str) -> list[str]:
    """Return the OCR output `text`, followed by variants that correct common OCR errors."""
    if not (text := unicodedata.normalize("NFKC", text).strip()):
        return []
    compact = _GAP_IN_CODE.sub("", _GAP_AT_SYMBOL.sub(lambda gap: gap[1] or gap[2], text))
    single_line = text.replace("\n", "")  # Rejoins a key that wraps onto the next line.
    return list(dict.fromkeys([text, *map(_correct_homoglyphs, [text, compact, single_line])]))


def _correct_homoglyphs(text: str) -> str:
    def correct_number(match: re.Match[str]) -> str:
        return match[0].translate(_TO_DIGITS) if re.search(r"\d", match[0]) else match[0]

    def correct_code(match: re.Match[str]) -> str:
        # The leading space separates a code that OCR joined to the preceding word.
        return f" {match[0].translate(_TO_UPPERCASE).upper()}"

    return _NUMBER.sub(correct_number, _CODE.sub(correct_code, text))
