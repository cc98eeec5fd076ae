"""Validates phone numbers, social security numbers and payment card numbers."""

import re
from collections.abc import Iterator

from foveate.guardrails.patterns import EntitySpan, find_matches

START = r"(?<![A-Za-z0-9_])"
END = r"(?![A-Za-z0-9_])"
# The boundaries of a number that is not part of an id, a decimal, a version or a date.
NUMBER_START = rf"(?=[0-9(+]){START}(?<![0-9]\.)(?<![A-Za-z0-9]-)"
NUMBER_END = rf"{END}(?![.-][0-9])"
PHONE_END = rf"(?:(?=x\d|ext)|{NUMBER_END})"

_INTERNATIONAL_NUMBER = re.compile(
    rf"\+(?<![0-9]\+)[1-9](?:(?:[ .-]?\(|\)[ .-]?|[ ./-])?\d){{7,16}}{PHONE_END}", re.ASCII
)
_DIGITS = re.compile(r"[0-9]+")
_THOUSANDS = re.compile(r"\+?[1-9]\d{0,2}([ .])\d{3}(?:\1\d{3})*")
_DECIMAL = re.compile(r"\+?(?:\d+\.\d+|\d{1,3}(?: \d{3})+\.\d\d?)")
_DATE = re.compile(
    r"\+?(?:(?:19|20)\d\d([./-])[01]?\d\1[0-3]?\d|[0-3]?\d([./-])[0-3]?\d\2(?:19|20)\d\d)(?!\d)"
)
_UNIX_TIME = re.compile(r"1[4-9]\d{8}(?:\d{3})?")
_UNIT = re.compile(r",\d\d?(?![\d,])| ?(?:[%€£$¥]|(?:EUR|USD|GBP|CHF|kr|bytes|units)\b)")
_SOCIAL_SECURITY_NUMBER = re.compile(r"(?!000|666)\d{3}[ .-]?(?!00)\d\d[ .-]?(?!0000)\d{4}")
# The most populous regions whose mobile numbers are written without a leading zero.
_REGIONS_WITHOUT_TRUNK_PREFIX = ("US", "IN", "CN", "BR")


def find_international_phone_numbers(text: str) -> Iterator[EntitySpan]:
    """Yield the numbers that start with "+" and fit their country's numbering plan."""
    for match in find_matches(_INTERNATIONAL_NUMBER, text):
        if _THOUSANDS.fullmatch(match[0]) and _UNIT.match(text, match.end()):
            continue
        # The match may include an unrelated number that follows the phone number.
        for number in iter_prefixes(match[0]):
            if _DECIMAL.fullmatch(number) and not re.fullmatch(r"\+\d{1,3}\.\d{9,10}", number):
                break
            if _is_international_phone_number(number):
                yield match.start(), match.start() + len(number), "PHONE_NUMBER"
                break


def iter_prefixes(number: str) -> Iterator[str]:
    """Yield `number`, and then each prefix that ends before a space or a slash, longest first."""
    yield number
    for index in range(len(number) - 1, 6, -1):
        if number[index] in " /" and number[index - 1].isdigit():
            yield number[:index]


def _is_international_phone_number(number: str) -> bool:
    import phonenumbers

    groups = _DIGITS.findall(number)
    digit_count = sum(map(len, groups))
    is_amount_format = len(groups) == 1 or _THOUSANDS.fullmatch(number)
    if digit_count < (10 if is_amount_format else 8) or _DATE.match(number):
        return False
    try:
        parsed = phonenumbers.parse(number)
    except phonenumbers.NumberParseException:
        return False
    if len(groups[0]) <= 3 and int(groups[0]) != parsed.country_code:
        return False
    if _THOUSANDS.fullmatch(number) or digit_count < 11:
        return phonenumbers.is_valid_number(parsed)
    # A number of the right length is accepted, since its range may be newer than the metadata.
    reason = phonenumbers.is_possible_number_with_reason(parsed)
    return reason == phonenumbers.ValidationResult.IS_POSSIBLE


def _is_valid_in_region(number: str, region: str) -> bool:
    import phonenumbers

    try:
        return phonenumbers.is_valid_number(phonenumbers.parse(number, region))
    except phonenumbers.NumberParseException:
        return False


def is_spaced_phone_number(number: str) -> bool:
    """Whether unlabelled digit groups are a North American number, and not three quantities."""
    groups = [int(group) for group in _DIGITS.findall(number)]
    round_count = sum(any(group % base == 0 for base in (10, 16, 25)) for group in groups)
    return ("-" in number or round_count < 2) and _is_valid_in_region(number, "US")


def is_possible_phone_number(number: str) -> bool:
    """Whether a number that is labelled as a phone number can be one, in any country."""
    digit_count = sum(map(str.isdigit, number))
    max_digit_count = 18 if number.startswith("0") else 15  # An exit code, such as 011, is extra.
    return 7 <= digit_count <= max_digit_count and not (
        _DATE.match(number) or _DECIMAL.fullmatch(number)
    )


def is_probable_phone_number(number: str) -> bool:
    """Whether a number after an ambiguous word, such as "call" or "mobile", is a phone number."""
    if not is_possible_phone_number(number) or _UNIX_TIME.fullmatch(number):
        return False
    if re.fullmatch(r"[2-9]\d\d-\d{4}|[6-9]\d\d \d{3} \d{3}", number):
        return not number.endswith("00")
    if sum(map(str.isdigit, number)) < 9 or _THOUSANDS.fullmatch(number):
        return False
    return number.lstrip("(").startswith("0") or (
        not number.endswith("00000")
        and any(_is_valid_in_region(number, region) for region in _REGIONS_WITHOUT_TRUNK_PREFIX)
    )


def is_social_security_number(number: str) -> bool:
    """Whether a labelled number can be a US social security number or taxpayer number."""
    return bool(_SOCIAL_SECURITY_NUMBER.fullmatch(number))


def is_card_number(number: str) -> bool:
    """Whether `number` has the length, first digit and Luhn checksum of a payment card number."""
    digits = [int(digit) for digit in reversed(number) if digit.isdigit()]
    checksum = sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])
    return 13 <= len(digits) <= 19 and 2 <= digits[-1] <= 6 and checksum % 10 == 0
