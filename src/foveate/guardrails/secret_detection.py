"""The `SecretDetection` guardrail.

Each rule matches or fails within the 200 characters that the stream filter buffers.
"""

from collections.abc import Sequence

from foveate.guardrails.patterns import Pattern, PatternGuardrail, Rule
from foveate.guardrails.types import Action

_AWS_ID = "A[KS]IA[A-Z0-9]{16}"
_ASSIGNMENT = r"""(?:[\s"'\]]{0,4}(?:[:=]{1,2}|=>|is)[\s"'`]{0,6}|[ \t]{1,4})"""
# Twelve consecutive characters that mix letters and digits are not a word or a variable name.
_HIGH_ENTROPY = (
    r"(?=[\w+/-]{0,60}?(?=[A-Za-z]{0,10}\d{1,11}[A-Za-z]|[A-Za-z]{1,4}\d{8})[A-Za-z0-9]{12})"
)
# The lines of a key may be numbered, commented out, or written as string literals.
_KEY_LINE_START = r"""(?:[\s"'`,+>#*]|\\[nr]|\d{1,7}+\t)++"""
_KEY_HEADER = r"(?:Proc-Type|DEK-Info|Version|Comment): [^\n\\]{1,80}"
PRIVATE_KEY_REGEX = (
    r"(?P<begin>-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----)"
    r"(?:(?:[^-]++|-(?!----))*+(?P<end>-----END [A-Z0-9 ]{1,50}-----)"
    rf"|(?:(?:{_KEY_LINE_START}{_KEY_HEADER}){{0,4}}(?:{_KEY_LINE_START}(?:[\w+/=]|\\/){{16,}}+)++"
    rf"(?:{_KEY_LINE_START}[\w+/]{{1,15}}={{1,2}}(?![^\s\"'\\]))?)?)"
)
"""Matches a private key up to its END line or, if it has none, up to its last line of base64."""


class SecretDetection(PatternGuardrail):
    """Detects AWS keys, API keys, tokens and private keys in text.

    Args:
        action: The response to a finding: "redact", "block" or "warn".
        extra_patterns: Custom rules to apply.
        include_defaults: Whether to apply the built-in rules.

    Raises:
        TypeError: An item of `extra_patterns` is not a `Pattern`.
        ValueError: `action` is invalid, or there is no rule to apply.
    """

    scans_prompt = True
    _stored_id = "SecretDetection"
    _default_rules = (
        Rule("AWS_ACCESS_KEY", rf"(?<![A-Za-z0-9]){_AWS_ID}(?![A-Za-z0-9])"),
        Rule(
            "AWS_SECRET_KEY",
            r"(?:(?i:secret[ _-]?access[ _-]?key|aws[ _-]?secret(?:[ _-]?key)?)"
            rf"(?: \[None\])?{_ASSIGNMENT}|{_AWS_ID}[\s,:\"']{{1,6}})"
            r"(?P<value>(?![xX]{8})(?:[A-Za-z0-9+]|\\?/){40})(?![A-Za-z0-9+/])",
        ),
        Rule(
            "GENERIC_API_KEY",
            r"(?a)(?<![\w-])(?:sk-(?=[\w-]{0,60}?[A-Za-z0-9]{16})|[sr]k_(?:live|test)_|gh[pousr]_"
            r"|github_pat_|glpat-|xox[abeprs]-(?=\d)|AIza(?=[\w-]{35})|eyJ(?=hbGci|0eXAi|raWQi)"
            r"|(?:hf|gsk|npm|xai)[_-](?=[A-Za-z0-9]{30}))"
            r"(?![\w-]{0,12}?[xX]{8})[\w-]{16,}+(?:\.[\w-]{10,}+)*+",
        ),
        Rule(
            "GENERIC_API_KEY",
            r"(?a)(?i:(?:api|secret|account)[ _-]?key|(?:api|access|auth|refresh)[ _-]?token"
            rf"|(?:api|client)[ _-]?secret|bearer){_ASSIGNMENT}{_HIGH_ENTROPY}"
            r"(?P<value>[\w+/-]{16,}+(?:\.[\w-]{10,}+)*+={0,2})",
        ),
        Rule("PRIVATE_KEY", PRIVATE_KEY_REGEX),
    )

    def __init__(
        self,
        action: Action = "block",
        *,
        extra_patterns: Sequence[Pattern] = (),
        include_defaults: bool = True,
    ) -> None:
        super().__init__(action, extra_patterns, include_defaults)
