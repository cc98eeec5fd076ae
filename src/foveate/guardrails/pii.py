"""The `PII` guardrail: values with a distinctive format, and numbers that a label identifies."""

import ipaddress
import re
from collections.abc import Iterable, Sequence

from foveate.guardrails import pii_labels, pii_numbers
from foveate.guardrails.patterns import EntitySpan, Pattern, PatternGuardrail, Rule
from foveate.guardrails.pii_columns import LabelledColumns
from foveate.guardrails.pii_numbers import END, NUMBER_END, NUMBER_START, START
from foveate.guardrails.types import Action

# Narrower than \w, because scripts without spaces adjoin addresses.
_LETTER = "A-Za-z0-9\u00c0-\u024f\u0370-\u04ff"
# Each replacement is one character, so that offsets remain valid.
_ASCII_EQUIVALENTS = {
    **dict.fromkeys([0xA0, *range(0x2000, 0x200C), 0x202F, 0x205F, 0x2060, 0x3000], " "),
    **dict.fromkeys([*range(0x2010, 0x2014), 0x2212], "-"),
    **{0xFEE0 + ord(character): character for character in "0123456789+-():"},
    **{zero + digit: str(digit) for zero in (0x660, 0x6F0, 0x966) for digit in range(10)},
}
_NON_ASCII_EQUIVALENT = re.compile(f"[{''.join(map(chr, _ASCII_EQUIVALENTS))}]")
_NETWORK_TERM = re.compile(
    r"(?i)(?<![a-z])(?:ip(?:v4|s)?|dns|host|(?:name)?server|addr(?:ess)?|gateway|proxy|resolver"
    r"|client|ping|ssh|connect\w*|(?:log(?:ged )?in|requests?|traffic) from)(?![a-z])|://"
)
_IDENTIFIER_FORMAT = re.compile(r"[0-9.-]+")
_HEADING_TEXT = re.compile(r"\.?[ \t]+[A-Z][a-z]")
# If no part of a dotted number exceeds this, it is more often a clause or version than an address.
_MAX_OUTLINE_PART = 30


def _is_host_address(match: re.Match[str]) -> bool:
    try:
        address = ipaddress.ip_address(match[0])
    except ValueError:
        return False
    return not (address.is_loopback or address.is_reserved or address.packed[0] == 0)


def _is_ipv4_address(match: re.Match[str]) -> bool:
    parts = [int(part) for part in match[0].split(".")]
    text, start = match.string, match.start()
    is_heading = 0 not in parts and _HEADING_TEXT.match(text, match.end())
    is_ambiguous = max(parts) <= _MAX_OUTLINE_PART and (parts[0] != 10 or is_heading)
    if is_ambiguous and not _NETWORK_TERM.search(text, max(0, start - 40), start):
        return False
    return _is_host_address(match)


class PII(PatternGuardrail):
    """Detects personally identifiable information in text.

    The built-in rules match email addresses, phone numbers, US social security numbers, payment
    card numbers and IP addresses. A number without a distinctive format is matched if the
    preceding words, its JSON key or its column header identify it.

    Args:
        action: The response to a finding: "redact", "block" or "warn".
        extra_patterns: Custom rules to apply.
        include_defaults: Whether to apply the built-in rules.

    Raises:
        TypeError: An item of `extra_patterns` is not a `Pattern`.
        ValueError: `action` is invalid, or there is no rule to apply.
    """

    scans_prompt = True
    _stored_id = "PII"
    _default_rules = (
        Rule(
            "EMAIL_ADDRESS",
            rf"(?<![{_LETTER}_])(?!git@)[{_LETTER}_](?:[{_LETTER}_.%+-]|'(?=\w)){{0,63}}+@"
            rf"(?:[{_LETTER}-]{{1,63}}+\.){{1,8}}(?!(?:png|jpe?g|gif|webp|svg|js|css|service)\b)"
            rf"[A-Za-z]{{2,24}}+(?![0-9])",
        ),
        Rule(
            "PHONE_NUMBER",
            rf"{NUMBER_START}(?:(?:1[ .-]?)?\([2-9]\d\d\)[ -]?\d{{3}}[ .-]?\d{{4}}"
            r"|(?:1[.-])?[2-9]\d\d([.-])\d{3}\1\d{4}"
            r"|\(0\d{1,4}\) ?\d{3,4}[ -]?\d{3,4}|\([1-9]\d\) ?9\d{4}-\d{4}"
            r"|(?<!\d )(?:0[1-9]\d{0,2}([ -])\d{3,4}\2\d{4}|0[17]\d{3} \d{3} ?\d{3}"
            r"|04\d\d \d{3} \d{3}|0[1-9](?:\.\d\d){4}"
            r"|0[1-9]\d{1,2}[ /]\d{7,8})(?! \d)"
            rf"){pii_numbers.PHONE_END}",
        ),
        Rule(
            "PHONE_NUMBER",
            rf"{NUMBER_START}(?<!\d )(?:1 )?[2-9]\d\d [2-9]\d\d[ -]\d{{4}}(?! \d){NUMBER_END}",
            lambda match: pii_numbers.is_spaced_phone_number(match[0]),
        ),
        Rule(
            "PHONE_NUMBER",
            rf"{NUMBER_START}(?<!\d )0[1-79](?: \d\d){{4}}(?! \d){NUMBER_END}",
            # Ascending pairs are more often a list, such as lottery numbers.
            lambda match: match[0][1] in "67" or match[0].split() != sorted(match[0].split()),
        ),
        Rule(
            "US_SSN",
            rf"{NUMBER_START}(?!000|666|9)\d{{3}}-(?!00)\d\d-(?!0000)\d{{4}}{NUMBER_END}",
        ),
        Rule(
            "CREDIT_CARD",
            rf"{NUMBER_START}(?:(?:4\d|5[1-5]|2[2-7]|35|6[0245])\d\d( {{0,2}}|[.-]| - )"
            r"\d{4}\1\d{4}\1\d{4}"
            rf"|3[04678]\d\d([ -]?)(?:\d{{6}}\2\d{{4,5}}|\d{{4}}\2\d{{4}}\2\d{{3}})){NUMBER_END}",
            lambda match: pii_numbers.is_card_number(match[0]),
        ),
        Rule(
            "CREDIT_CARD",
            rf"{NUMBER_START}[46]\d{{3}}([ -])(?:\d{{4}}\1){{3}}\d{{3}}{NUMBER_END}",
            lambda match: pii_numbers.is_card_number(match[0]),
        ),
        Rule(
            "IP_ADDRESS",
            rf"(?=\d){START}(?<!\d\.)(?<![A-Za-z][/-])(?<![=~><]=)"
            rf"(?:\d{{1,3}}\.){{3}}\d{{1,3}}{END}(?!\.\d)",
            _is_ipv4_address,
        ),
        Rule(
            "IP_ADDRESS",
            rf"{START}(?<![0-9a-fA-F]:)(?i:(?:[23][0-9a-f]|f[cde])[0-9a-f]{{2}}(?<!\[\d{{4}}(?=::))"
            rf"(?:::?[0-9a-f]{{1,4}}){{1,7}}){END}(?!:\w)",
            _is_host_address,
        ),
    )

    def __init__(
        self,
        action: Action = "redact",
        *,
        extra_patterns: Sequence[Pattern] = (),
        include_defaults: bool = True,
    ) -> None:
        super().__init__(action, extra_patterns, include_defaults)

    def _find_builtin_spans(self, text: str) -> Iterable[EntitySpan]:
        if not text.isascii():
            text = _NON_ASCII_EQUIVALENT.sub(lambda match: _ASCII_EQUIVALENTS[ord(match[0])], text)
        columns = LabelledColumns(text)
        spans = [
            *pii_numbers.find_international_phone_numbers(text),
            *pii_labels.find_labelled_numbers(text),
            *columns.spans,
        ]
        for start, end, name in super()._find_builtin_spans(text):
            kind = "version" if name == "IP_ADDRESS" else "identifier"
            if not _IDENTIFIER_FORMAT.fullmatch(text, start, end) or not (
                columns.is_in_column(start, kind)
                or pii_labels.get_impersonal_label(text, start) == kind
            ):
                spans.append((start, end, name))
        # Several rules may match one number. Report only the longest match.
        covered_end = 0
        for span in sorted(spans, key=lambda span: (span[0], -span[1])):
            if span[1] > covered_end:
                covered_end = span[1]
                yield span
