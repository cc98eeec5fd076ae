"""Parses numbers and dates as people write them, retaining every possible interpretation."""

import re
from datetime import UTC, datetime
from decimal import Decimal
from typing import NamedTuple

NULL_TEXTS = {
    "",
    "-",
    "--",
    "\u2013",
    "\u2014",
    "n/a",
    "#n/a",
    "na",
    "n.a.",
    "nan",
    "none",
    "null",
    "\\n",
}

_CURRENCY_CODES = (
    "USD|EUR|GBP|JPY|CHF|CAD|AUD|NZD|CNY|RMB|HKD|SGD|INR|KRW|SEK|NOK|DKK|ISK|PLN|CZK|HUF|RON|BGN|"
    "TRY|RUB|UAH|BRL|MXN|ARS|CLP|COP|PEN|ZAR|NGN|KES|EGP|AED|SAR|ILS|THB|IDR|MYR|PHP|VND|TWD|PKR"
)
_UNIT = (
    rf"[A-Z]{{0,2}}\$|[£¥\u20a0-\u20bf\uffe5฿円元%]|{_CURRENCY_CODES}"
    r"|[Kk]r\.?|zł|Kč|Ft|Fr\.|Rs\.?|Rp|lei"
)
PLAIN_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,17})(\.(?:[0-9]{1,2}|[0-9]{4,}))?")
"""A number that is unambiguous and needs no normalisation."""
_NUMBER = re.compile(
    rf"([-+(]?) *({_UNIT})? *([-+(]?) *([.,]?[0-9](?:[0-9.,' ]*[0-9])?[.,]?)"
    rf"([eE][-+]?[0-9]{{1,3}})? *(\)?) *({_UNIT})? *(\)?) *(-|CR|DR|Cr|Dr)?"
)
# Groups have three digits, or two in the Indian system, and all have the same separator.
# The first pattern has a decimal point, and the second a decimal comma.
_DIGITS = (
    re.compile(r"(\d*|[1-9]\d{0,2}([,' ])(?:\d{3}\2)*\d{3}|[1-9]\d?(?:,\d\d)+,\d{3})(?:\.(\d*))?"),
    re.compile(r"(\d*|[1-9]\d{0,2}([.' ])(?:\d{3}\2)*\d{3})(?:,(\d*))?"),
)
# Leading zeros, long digit strings, international phone numbers and IPv4 addresses.
_IDENTIFIER = re.compile(r"0[0-9]+|[0-9]{19,}|\+[0-9 ]{9,}|(?:(?:1?\d?\d|2[0-5]\d)(?:\.|$)){4}")
_NORMALIZED_CHARACTERS = str.maketrans(
    "\u2212\u2013\u00a0\u202f\u2009\u2019", "--   '", "\u200b\u200e\u200f"
) | {0xFEE0 + code: code for code in range(0x21, 0x7F)}  # Full-width forms.
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_DATE = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    r"(\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?([-/.年 ]) ?(\d{1,2}|[a-z]{3,9})(?:st|nd|rd|th)?"
    r"[-/.,月 ] ?(\d{1,4})日?"
    r"(?:(?:t|,? )(\d{1,2}):(\d\d)(?::(\d\d(?:\.\d+)?))? ?([ap]m)? ?(z|utc|[-+]\d\d(?::?\d\d)?)?)?"
)


class Number(NamedTuple):
    """The interpretations of a numeric text.

    Attributes:
        with_point: Its value if the decimal separator is a point, or None if that is invalid.
        with_comma: Its value if the decimal separator is a comma, or None if that is invalid.
        unit: Its currency, "%" or "CR", or "".
    """

    with_point: Decimal | None
    with_comma: Decimal | None
    unit: str = ""


class Date(NamedTuple):
    """The interpretations of a date text. They are equal if the text is unambiguous."""

    day_first: datetime | None
    month_first: datetime | None
    has_offset: bool


def is_identifier(text: str) -> bool:
    """Return whether `text` consists of digits that a number would not preserve."""
    return _IDENTIFIER.fullmatch(text) is not None


def parse_number(text: str) -> Number | None:
    """Parse a number with any grouping, currency, percent sign or accounting sign."""
    match = _NUMBER.fullmatch(text.translate(_NORMALIZED_CHARACTERS).removeprefix("'"))
    if not match or is_identifier(text):
        return None
    sign, prefix, inner_sign, digits, exponent, inner_end, suffix, end, marker = match.groups("")
    signs = sign + inner_sign + inner_end + end + marker.upper()
    if signs not in ("", "+", "-", "()", "CR", "DR"):
        return None
    unit = "CR" if signs == "CR" else prefix or suffix
    values: list[Decimal | None] = []
    for pattern in _DIGITS:
        if parts := pattern.fullmatch(digits):
            integer = re.sub(r"\D", "", parts[1]) or "0"
            value = Decimal(f"{integer}.{parts[3] or ''}{exponent}")
            value = value.scaleb(-2) if unit == "%" else value
            values.append(value.copy_negate() if signs in ("-", "()", "CR") else value)
        else:
            values.append(None)
    return None if values == [None, None] else Number(values[0], values[1], unit)


def parse_date(text: str) -> Date | None:
    """Parse a date with an optional time. A time with an offset is converted to UTC."""
    if not (match := _DATE.fullmatch(text.lower().replace("\u202f", " "))):
        return None
    first, separator, second, third, hour, minute, seconds, half, offset = match.groups("")
    if len(first) == 4 and first.isdigit():
        orders = [(first, second, third)] * 2
    elif len(third) not in (2, 4) or (separator == " " and (first + second).isdigit()):
        return None
    elif separator == "." and len(third) == 2 and len(first + second) < 4:
        return None  # A version number, such as 1.2.10.
    else:
        orders = [(third, second, first), (third, first, second)]
    hours = int(hour or 0) % 12 + 12 * (half == "pm") if half else int(hour or 0)
    time = f"{hours:02}:{minute or '00'}:{seconds or '00'}{'Z' if offset.isalpha() else offset}"
    day_first, month_first = (_make_datetime(*order, time) for order in orders)
    if not (first + second).isdigit():
        day_first = month_first = day_first or month_first
    return Date(day_first, month_first, bool(offset)) if day_first or month_first else None


def _make_datetime(year: str, month: str, day: str, time: str) -> datetime | None:
    try:
        month_number = int(month) if month.isdigit() else _MONTHS.index(month[:3]) + 1
        # A two-digit year is between 1950 and 2049.
        year_number = int(year) if len(year) == 4 else (int(year) + 50) % 100 + 1950
        value = datetime.fromisoformat(f"{year_number:04}-{month_number:02}-{int(day):02} {time}")
        return value.astimezone(UTC).replace(tzinfo=None) if value.tzinfo else value
    except (ValueError, OverflowError):
        return None
