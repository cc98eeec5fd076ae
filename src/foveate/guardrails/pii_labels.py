"""Classifies numbers by their label: the preceding words, a JSON key or a column header."""

import re
from collections.abc import Callable, Iterator

from foveate.guardrails import pii_numbers
from foveate.guardrails.patterns import EntitySpan, find_matches

# A word may be part of an identifier in snake case or camel case, but "iPhone" is one word.
_WORD_START = r"(?:(?<![^\W\d_])|(?-i:(?<=[a-z]{2})(?=[A-Z]))|(?<=[\u3040-\u9fff]))"
_WORD_END = r"(?-i:(?![a-z]))"
_QUALIFIER = (
    r"(?:numbers?|num|nbr|no|nr|nummer|home|work|office|mobile|cell|phone|fax|primary|secondary"
    r"|main|alt|day(?:time)?|evening|business|personal|contact|value|raw|digits|e164"
    r"|\d(?![\d(]|[ .-]\d))"
)
# The name of the group that matches is the label's kind. A "contact" label is ambiguous.
_LABEL = re.compile(
    rf"(?i)(?=[abcdfhilmoprstvwyт电電手携전]){_WORD_START}(?:"
    r"(?P<phone>(?:tele|cell|home|work|mobile)?phones?|t[eé]l(?:[eé](?:fono?|fone|phone)|efoon)?"
    r"|fax|whatsapp|msisdn|landline|direct (?:line|dial)|festnetz|(?:ruf|handy|telefon)nummer"
    r"|celular|m[oó]vil|тел(?:ефон)?"
    r"|电话|電話(?:番号)?|手机号?|携帯|전화(?:번호)?"
    r"|(?:contact|mobile|mob|cell|callback|ph)[ _.-]{0,2}(?:number|num|no))"
    r"|(?P<contact>mobile|mobil|mob|cell|handy|portable|ph|contact|call(?:ed|er|back|ing)?|dial"
    r"|ll[aá]ma(?:me|r)?|appele[rz]|text(?= )|sms|voicemail|ring|reach(?:ed|able)?"
    r"|(?:my|his|her|their|your|our)(?: new)? number)"
    r"|(?P<ssn>ssns?|ss ?(?:#|no)|soc(?:ial|\.)?[ _-]?sec(?:urity|\.)?|i?tin|tax(?:payer)?[ _-]?id"
    r"|(?:my|his|her|their|your) social)"
    r"|(?P<card>(?:credit|debit|master)?card|cc|pan|visa|amex|maestro)"
    rf")(?:[ _.-]{{0,2}}{_QUALIFIER}){{0,3}}{_WORD_END}"
)
_VALIDATORS: dict[str | None, tuple[str, Callable[[str], bool]]] = {
    "phone": ("PHONE_NUMBER", pii_numbers.is_possible_phone_number),
    "contact": ("PHONE_NUMBER", pii_numbers.is_probable_phone_number),
    "ssn": ("US_SSN", pii_numbers.is_social_security_number),
    "card": ("CREDIT_CARD", pii_numbers.is_card_number),
}
# These words label numbers that identify no person. A "version" may resemble an IP address, and
# an "identifier" any other entity type.
_IMPERSONAL = (
    rf"{_WORD_START}(?:(?P<identifier>order|invoice|tracking|sku|part|serial|isbn|imei|ticket|po"
    r"|batch|lot|product|item|shipment|transaction|txn|booking|timestamp|amount)"
    r"|(?P<version>version|build|release|firmware|kernel|driver|revision|clause|section|article"
    r"|paragraph|chapter|annex|appendix|figure|§))s?(?:[ _-]?(?:id|number|num|no|code|ref\w*))?"
)
IMPERSONAL_KINDS = ("identifier", "version")
_IMPERSONAL_PREFIX = re.compile(rf"(?i){_IMPERSONAL}(?: is)?\.?[ \t\"':=#*]{{0,6}}\Z")
_IMPERSONAL_HEADER = re.compile(rf"(?i){_IMPERSONAL}\W*\Z")
_HEADER_SUFFIX = re.compile(r"(?:\W*\([^()]*\))?[\W_]*")
_MAX_HEADER_WORDS = 5
_OTHER_KEY = re.compile(r"(?:(?i:[\W_](?:id|at|time|date|count|price))|Id|At)[\"']?: ?[\"']?\Z")

# A spreadsheet export may append ".0" to a number.
_NUMBER = re.compile(
    r"(?<![0-9+])(?<![0-9]\.)(?<![A-Za-z][_-])"
    r"(?P<digits>(?:\(?\+|\((?=\d{1,5}\)))?\d(?:(?:[ .-]?\(|\)[ .-]?|[ ./-])?\d){6,18}?"
    r"(?:(?=\.0(?![\d.]))|(?![ ./-]?\d|[ .-]?\(\d+\) ?\d|\)[ .-]?\d))"
    r"|\d{2,5} [/-] \d(?:(?: - | )?\d){4,9}|\d(?:[.-]?\d){6,18}(?= ))"
    r"(?![0-9]|:\d|(?!x|ext)[A-Za-z_])"
)
_PUNCTUATION = r"[\s\"'`:=#.,*|>()\u2014-]"
_DIRECT_GAP = re.compile(rf"(?: ?\([A-Za-z ]{{1,20}}\))?{_PUNCTUATION}{{0,24}}?(?=\(?\+?\d)")
_PROSE_GAP = re.compile(
    r"(?i)(?:[\s,?:]{1,2}[^\W\d_][\w'.]{0,19}){0,5}?,?"
    r"(?:\s{1,8}(?:is|was|are|it's|at|on|to|from|as|me|us|home|work"
    r"|ist|lautet|est(?: le)?|es|al|au)\b:?|[:?是は])[\s\"'*`]{0,8}(?=\(?\+?\d)"
)
_LIST_SEPARATOR = re.compile(
    r"(?i)(?:[\s,;/\"':()-]|\.0\b|(?:or|and|n/a|null|none|home|work|office)\b){1,24}?(?=\(?\+?\d)"
)
_CELL_BOUNDARY = re.compile(r"(?:[|\t]|[,;]\S|\w  +\w)[^\n:]*\n[^\n\w]*\Z|\|\s*\Z")
_CONTAINER_START = re.compile(r"[\"']?\s{0,4}[:=]\s{0,4}(?=[\[{])")
_BRACKET = re.compile(r"[\[\]{}]")


def get_impersonal_label(text: str, offset: int) -> str | None:
    """Return "identifier" or "version" if a word such as "order" or "clause" precedes `offset`."""
    label = _IMPERSONAL_PREFIX.search(text, max(0, offset - 28), offset)
    return label.lastgroup if label else None


def find_labelled_numbers(text: str) -> Iterator[EntitySpan]:
    """Yield the numbers that follow a label, in prose or as the value of a key."""
    covered_ends = dict.fromkeys(_VALIDATORS, 0)
    for label in find_matches(_LABEL, text):
        kind, position = label.lastgroup, label.end()
        if position < covered_ends[kind]:
            continue
        if container := _CONTAINER_START.match(text, position):
            covered_ends[kind] = end = _find_container_end(text, container.end())
            for span in find_numbers(kind, text, position, end):
                if not _OTHER_KEY.search(text, max(0, span[0] - 12), span[0]):
                    yield span
            continue
        if not (gap := _DIRECT_GAP.match(text, position)):
            gap = _PROSE_GAP.match(text, position)
            if gap and (get_impersonal_label(text, gap.end()) or " id" in gap[0].lower()):
                continue
            # A label that is several words away may not refer to the number.
            kind = "contact" if kind == "phone" and gap and gap[0].count(" ") > 2 else kind
        elif "\n" in gap[0] and _CELL_BOUNDARY.search(text, max(0, label.start() - 40), gap.end()):
            continue  # The label ends a header row, and the number is in another column.
        while gap and (number := _NUMBER.match(text, gap.end())):
            if not (valid_span := _validate_number(kind, number)):
                break
            yield valid_span
            gap = _LIST_SEPARATOR.match(text, valid_span[1])


def _find_container_end(text: str, start: int) -> int:
    depth = 0
    for bracket in _BRACKET.finditer(text, start):
        depth += 1 if bracket[0] in "[{" else -1
        if depth == 0:
            return bracket.end()
    return len(text)


def find_numbers(kind: str | None, text: str, start: int, end: int) -> Iterator[EntitySpan]:
    """Yield the numbers in `text[start:end]` that are valid for a label of `kind`."""
    for number in _NUMBER.finditer(text, start, end):
        if not text[number.start() - 1 : number.start()].isalpha():
            yield from filter(None, [_validate_number(kind, number)])


def _validate_number(kind: str | None, number: re.Match[str]) -> EntitySpan | None:
    entity_type, is_valid = _VALIDATORS[kind]
    digits = next(filter(is_valid, pii_numbers.iter_prefixes(number["digits"])), None)
    return (number.start(), number.start() + len(digits), entity_type) if digits else None


def classify_header(header: str) -> str | None:
    """Return the kind of label that ends a header cell: personal or impersonal."""
    if len(header.split()) > _MAX_HEADER_WORDS:
        return None
    for label in _LABEL.finditer(header):
        if _HEADER_SUFFIX.fullmatch(header, label.end()):
            return label.lastgroup
    impersonal_label = _IMPERSONAL_HEADER.search(header)
    return impersonal_label.lastgroup if impersonal_label else None
