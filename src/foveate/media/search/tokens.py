"""Splits text into words, ignoring case, accents, line breaks and hyphenation."""

import re
import unicodedata

# These scripts have no spaces between words, so each character is a token.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
# Indic vowel signs are combining marks, which `\w` does not match.
_WORD = rf"(?:[^\W\d_{_UNSPACED}]|[\u0900-\u0963\u0970-\u0dff])++"
# The patterns with these ranges take 12 ms to compile, so `re` compiles them on first use.
_SEARCH_TOKEN = rf"[a-z]++(?![^\x00-\x7f])|\d++|[{_UNSPACED}]|{_WORD}"
# In a quote, a number's sign, separators and unit symbol are part of its meaning.
# Accounts write a negative amount in parentheses.
_CURRENCY = "$¢£¥\u20a0-\u20bf"
_QUOTE_TOKEN = (
    rf"(?<![\w)%-])-(?=[{_CURRENCY}]?\.?\d)|\((?=[{_CURRENCY}]?[\d.,]++ ?%?\))"
    rf"|(?:(?<![\w.)])\.)?\d++(?:[.,]\d++)*+|[%‰{_CURRENCY}<>≤≥±]|[{_UNSPACED}]|{_WORD}"
)
_IGNORED = re.compile(
    "[\u0300-\u036f\u0591-\u05bd\u05bf-\u05c2\u0640\u064b-\u065f\u00ad\u200b-\u200f\u2060]"
)
_LINE_END_HYPHEN = re.compile(r"[-\u00ad\u2010](?<=[^\W\d_].)[ \t]*+\r?\n\s*+(?=[^\W\d_])")
_THOUSANDS_SEPARATOR = re.compile(r",(?<=\d,)(?=\d{3}(?!\d))")
_REPLACEMENTS = {"ø": "o", "ł": "l", "đ": "d", "\u0131": "i", "æ": "ae", "œ": "oe", "\u2212": "-"}
_MARKUP = re.compile(r"</?(?:br|su[bp])>|\]\(\S*?\)")
_UNSPACED_CHARACTER = f"[{_UNSPACED}]"


def split_tokens(text: str) -> list[str]:
    """Return the words and digit sequences of `text`, so that "FY2024" equals "fy 2024"."""
    return re.findall(_SEARCH_TOKEN, _THOUSANDS_SEPARATOR.sub("", _normalize_text(text)))


def is_unspaced(token: str) -> bool:
    """Return whether `token` is one character of a script without word boundaries."""
    return bool(re.match(_UNSPACED_CHARACTER, token))


def find_quote(pages: list[str | None], quote: str, first_choice: int) -> int | None:
    """Return the number of a page that contains `quote`, preferring `first_choice`.

    The words and numbers must be equal. Layout, punctuation and Markdown markup may differ.
    """
    if not (tokens := _split_quote_tokens(quote)):
        return None
    # Two words may be one on the page, where a hyphen ended a line.
    separators = [" ?" if token.isalpha() else " " for token in tokens[:-1]]
    body = "".join(re.escape(t) + s for t, s in zip(tokens, [*separators, ""], strict=True))
    pattern = re.compile(rf"(?<!\S)(?<![-(] ){body}(?!\S)")
    for number in (first_choice, *range(1, len(pages) + 1)):
        text = pages[number - 1] if 0 < number <= len(pages) else None
        if text and pattern.search(" ".join(_split_quote_tokens(text))):
            return number
    return None


def _split_quote_tokens(text: str) -> list[str]:
    return re.findall(_QUOTE_TOKEN, _normalize_text(_MARKUP.sub(" ", text)).replace("\u2013", "-"))


def _normalize_text(text: str) -> str:
    text = _LINE_END_HYPHEN.sub("", text)
    if text.isascii():
        return text.lower()
    text = _IGNORED.sub("", unicodedata.normalize("NFKD", text).casefold())
    for character, replacement in _REPLACEMENTS.items():
        text = text.replace(character, replacement)
    return unicodedata.normalize("NFC", text)
