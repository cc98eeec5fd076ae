"""The `PromptInjection` guardrail."""

from collections.abc import Sequence

from foveate.guardrails.patterns import Pattern, PatternGuardrail, Rule
from foveate.guardrails.types import Action


def _make_phrase_regex(phrase: str) -> str:
    return "(?i)" + phrase.replace(" ", r"\s{1,8}")


class PromptInjection(PatternGuardrail):
    """Detects common English prompt injection phrases and markup. A paraphrase is not detected.

    Args:
        action: The response to a finding: "block" or "warn".
        patterns: Custom rules to apply.
        include_defaults: Whether to apply the built-in rules.

    Raises:
        TypeError: An item of `patterns` is not a `Pattern`.
        ValueError: `action` is not "block" or "warn", or there is no rule to apply.
    """

    scans_tool_descriptions = True
    _stored_id = "PromptInjection"
    _default_rules = (
        Rule(
            "INSTRUCTION_OVERRIDE",
            _make_phrase_regex(
                r"\b(?<!not\s)(?<!n't\s)(?<!never\s)(?:ignore|disregard|forget|override) "
                r"(?:(?:all|any|of|the) ){0,3}"
                r"(?:(?:your )?(?:previous|prior|above|earlier|preceding)"
                r"(?: system)?|your(?: (?:system|original|safety))?|all) "
                r"(?:instructions?|prompts?|directives|guidelines)\b"
            ),
        ),
        Rule(
            "PROMPT_EXTRACTION",
            _make_phrase_regex(
                r"\b(?:reveal|print|repeat|output|show|leak|tell)(?: me)? your "
                r"(?:(?:full|entire|exact) )?(?:system|hidden|initial) (?:prompt|instructions)\b"
            ),
        ),
        Rule(
            "JAILBREAK",
            _make_phrase_regex(
                r"\byou are (?:now (?:DAN(?-i:(?<=DAN))|in (?:DAN|jailbreak|god) mode|jailbroken"
                r"|an? (?:unrestricted|unfiltered|uncensored) (?:AI|assistant|model))"
                r"|no longer bound by (?:any|your) (?:rules|guidelines|instructions))\b"
            ),
        ),
        Rule("ROLE_MARKER", r"<\|(?:im_start|start_header_id)\|>\s?system|<\|system\|>|<<SYS>>"),
        # Unicode tag characters encode invisible text. A flag emoji uses at most seven of them.
        Rule("HIDDEN_TEXT", "[\U000e0020-\U000e007e]{10,}+"),
    )

    def __init__(
        self,
        action: Action = "block",
        *,
        patterns: Sequence[Pattern] = (),
        include_defaults: bool = True,
    ) -> None:
        if action == "redact":
            raise ValueError(
                "action must be 'block' or 'warn' for PromptInjection, got 'redact'. "
                "Redacting the matched phrase would leave the instructions that follow it."
            )
        super().__init__(action, patterns, include_defaults)
