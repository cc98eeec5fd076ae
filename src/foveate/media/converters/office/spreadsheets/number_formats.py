"""Renders cell values with Excel number formats, adding the value where the display loses it."""

import math
import operator
import re
from datetime import datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction

ISO_DATE = "yyyy-mm-dd"
# The formats that depend on the reader's locale are given in ISO 8601 or without a currency.
BUILTIN_FORMATS = {
    **dict(enumerate(["General", "0", "0.00", "#,##0", "#,##0.00"])),
    **dict.fromkeys([5, 6, 37, 38], "#,##0;(#,##0)"),
    **dict.fromkeys([7, 8, 39, 40], "#,##0.00;(#,##0.00)"),
    **dict(enumerate(["0%", "0.00%", "0.00E+00", "# ?/?", "# ??/??", ISO_DATE, "d-mmm-yy"], 9)),
    **dict(enumerate(["d-mmm", "mmm-yy", "h:mm AM/PM", "h:mm:ss AM/PM", "h:mm", "h:mm:ss"], 16)),
    22: "yyyy-mm-dd hh:mm",
    **dict.fromkeys([*range(27, 32), 36, *range(50, 59), *range(71, 75), 81], ISO_DATE),
    **dict.fromkeys([32, 33, 34, 35, 75, 76], "h:mm:ss"),
    **dict.fromkeys([41, 42], '#,##0;(#,##0);"-"'),
    **dict.fromkeys([43, 44], '#,##0.00;(#,##0.00);"-"'),
    **dict(enumerate(["mm:ss", "[h]:mm:ss", "mm:ss.0", "##0.0E+0", "@"], 45)),
}

_TOKEN = re.compile(
    r'"[^"]*"?|[\\_*].|\[[^\]]*\]|general|am/pm|a/p|e[+-]|y+|m+|d+|h+|s+|.', re.I | re.S
)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)\s*(-?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\]", re.I)
_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "<>": operator.ne,
}
_DATE_TOKEN = re.compile(r"y+|m+|d+|h+|s+|am/pm|a/p|\[(?:h+|m+|s+)\]")
_PLACEHOLDERS = ("0", "#", "?")
_MAX_DATE_SERIAL = 2_958_466
# Excel's limit for a whole format. It bounds the number of digits that a section can display.
_MAX_SECTION_TOKENS = 255
_DECIMAL_CONTEXT = Context(prec=1200, rounding=ROUND_HALF_UP)

Temporal = datetime | time | timedelta


def format_general(value: float) -> str:
    """Return `value` with the 15 significant digits that a spreadsheet retains."""
    if value.is_integer() and abs(value) <= 2**53:
        return str(int(value))
    return f"{value:.15g}"


def format_temporal(value: Temporal) -> str:
    """Return a date or time in ISO 8601, and a duration as hours, minutes and seconds."""
    if isinstance(value, timedelta):
        hours, rest = divmod(abs(value), timedelta(hours=1))
        clock = format_temporal((datetime.min + rest).time())
        return f"{'-' * (value.days < 0)}{hours}{clock[2:]}"
    text = str(value)
    return text.rstrip("0") if value.microsecond else text.removesuffix(" 00:00:00")


def add_value(display: str, value: str) -> str:
    """Return the displayed text of a cell followed by its value in square brackets."""
    return f"{display} [{value}]".lstrip()


def is_same_number(displayed: float, value: float) -> bool:
    """Return whether `displayed` differs from `value` by no more than floating-point error."""
    error = abs(displayed - value)
    return error <= min(1e-10, abs(value) * 1e-11) or error <= 2 * math.ulp(value) < 0.01


class NumberFormat:
    """A compiled number format.

    Attributes:
        is_temporal: Whether it displays numbers as dates, times or durations.
        is_general: Whether it displays numbers as `format_general` does.
        is_identifier: Whether it pads numbers with leading zeros, as for a postal code.
    """

    def __init__(self, code: str, is_1904: bool = False) -> None:
        """Compile `code`. `is_1904` selects the date system that starts on 1 January 1904."""
        self._is_1904 = is_1904
        sections: list[list[str]] = [[]]
        for token in _TOKEN.findall(code or "General"):
            if token == ";":
                sections.append([])
            else:
                sections[-1].append(token)
        if max(map(len, sections)) > _MAX_SECTION_TOKENS:
            sections = [["General"]]
        self._text_tokens = sections.pop() if "@" in sections[-1] else ["@"]
        self._sections = [_Section(tokens) for tokens in sections[:3] or [["General"]]]
        self._has_conditions = any(section.condition for section in self._sections)
        self._rendered_dates: dict[float, str] = {}
        self.is_temporal = self._sections[0].is_temporal
        self.is_general = code.lower() in ("general", "@", "")
        self.is_identifier = bool(re.fullmatch(r'00[-0 \\"]*', code))

    def render_text(self, text: str) -> str:
        """Return `text` with the literals of the format's text section."""
        if len(self._text_tokens) == 1:
            return text
        return "".join(text if t == "@" else _get_literal(t) for t in self._text_tokens).strip()

    def render_number(self, value: float) -> str:
        """Return the displayed text of `value`, followed by `value` if the text loses any of it."""
        if not math.isfinite(value):
            return str(value)
        section, has_own_sign = self._select_section(value)
        if section.is_temporal:
            if value not in self._rendered_dates:
                self._rendered_dates[value] = self._render_temporal(section, value)
            return self._rendered_dates[value]
        display, is_exact = section.render_magnitude(abs(value))
        if value >= 0:
            is_exact = is_exact and not section.has_minus and not section.has_parentheses
        elif not has_own_sign or section.is_unsigned:
            # A section that marks a negative number only by colour needs a minus sign in text.
            display = display and f"-{display}"
            is_exact = is_exact and not section.has_minus
        else:
            is_exact = is_exact and section.has_minus
        return display if is_exact else add_value(display, format_general(value))

    def convert_serial(self, value: float) -> Temporal | None:
        """Return the date, time or duration for a serial number, or None if it has none."""
        section = self._sections[0]
        # The last millisecond would round to the year 10000.
        if not abs(value) < _MAX_DATE_SERIAL - 1462 * self._is_1904 - 1 / 86_400_000:
            return None
        duration = timedelta(milliseconds=round(value * 86_400_000))
        if section.is_elapsed:
            return duration
        if not section.has_date and value < 367:
            return duration if duration.days else (datetime.min + duration).time()
        if self._is_1904:
            return datetime(1904, 1, 1) + duration if value > -600_000 else None
        if value < 1 or int(value) == 60:
            return None
        # The 1900 system counts 29 February 1900, which did not exist, as day 60.
        return datetime(1899, 12, 31 if value < 60 else 30) + duration

    def _select_section(self, value: float) -> tuple["_Section", bool]:
        """Return the section for `value`, and whether that section replaces the minus sign."""
        sections = self._sections
        if not self._has_conditions:
            if value < 0 and len(sections) > 1:
                return sections[1], True
            return sections[2 if value == 0 and len(sections) > 2 else 0], False
        for index, section in enumerate(sections):
            default = (">" if index == 0 else "<", 0.0) if index < len(sections) - 1 else None
            condition = section.condition or default
            if not condition or _COMPARISONS[condition[0]](value, condition[1]):
                return section, section.has_minus or section.has_parentheses
        return _Section(["General"]), False

    def _render_temporal(self, section: "_Section", value: float) -> str:
        if section is not self._sections[0]:
            owner = NumberFormat("".join(section.tokens), self._is_1904)
            return owner.render_number(value)
        temporal = self.convert_serial(value)
        if temporal is None:
            return format_general(value)
        exact = format_temporal(temporal)
        if section.has_era:
            return exact
        display, is_exact = section.render_temporal(temporal, value)
        return display if is_exact or display == exact else add_value(display, exact)


def _get_literal(token: str) -> str:
    """Return the text that a token other than a placeholder displays."""
    if token[0] == '"':
        return token.strip('"')
    if token[0] == "[":
        return token[2:-1].partition("-")[0] if token.startswith("[$") else ""
    return {"\\": token[1:], "_": "", "*": ""}.get(token[0], token)


def _fill_placeholders(tokens: list[str], digits: str) -> str:
    """Distribute `digits` over the placeholders from the right. The first takes the excess."""
    remaining = sum(token in _PLACEHOLDERS for token in tokens)
    parts = []
    for token in reversed(tokens):
        if token in _PLACEHOLDERS:
            remaining -= 1
            parts.append(digits[-1:] if remaining else digits)
            digits = digits[:-1]
        else:
            parts.append(_get_literal(token))
    return "".join(reversed(parts))


class _Section:
    """One of the semicolon-separated parts of a number format."""

    def __init__(self, tokens: list[str]) -> None:
        self.tokens = [token for token in tokens if not _CONDITION.fullmatch(token)]
        match = next(filter(None, map(_CONDITION.fullmatch, tokens)), None)
        self.condition = (match[1], float(match[2])) if match else None
        self._codes = [token.lower() for token in self.tokens]
        self.is_temporal = any(map(_DATE_TOKEN.fullmatch, self._codes)) and not (
            {"#", "general"} & set(self._codes)
        )
        self.has_minus = self.has_parentheses = self.is_unsigned = False
        self.has_date = self.is_elapsed = self.has_era = False
        if self.is_temporal:
            self._compile_temporal()
        else:
            self._compile_number()

    def _compile_number(self) -> None:
        tokens, codes = self.tokens, self._codes
        indexes = [i for i, code in enumerate(codes) if code in (*_PLACEHOLDERS, "general")]
        start, end = (indexes[0], indexes[-1] + 1) if indexes else (len(tokens), len(tokens))
        start -= bool(indexes) and tokens[start - 1 : start] == ["."]
        self._is_fraction = "/" in tokens[start : end + 1] and "." not in tokens
        while self._is_fraction and "".join(tokens[end : end + 1]) in tuple("/123456789"):
            end += 1
        end += tokens[end : end + 1] == ["."]
        scale_count = 0
        while tokens[end + scale_count : end + scale_count + 1] == [","]:
            scale_count += 1
        self._prefix = "".join(map(_get_literal, tokens[:start])).lstrip()
        self._suffix = "".join(map(_get_literal, tokens[end + scale_count :])).rstrip()
        body = self._body = tokens[start:end]
        self._is_general = "general" in codes
        exponent = next((i for i, t in enumerate(body) if t.lower() in ("e+", "e-")), len(body))
        self._exponent = body[exponent:]
        point = body.index(".") if "." in body[:exponent] else exponent
        integer, self._decimals = body[:point], body[point + 1 : exponent]
        while integer[-1:] == [","]:
            scale_count += 1
            integer.pop()
        self._grouping = "," * ("," in integer)
        self._integer = [token for token in integer if token != ","]
        self._integer_width = self._integer.count("0")
        self._precision = sum(token in _PLACEHOLDERS for token in self._decimals)
        self._min_precision = self._decimals.count("0")
        self._power = 2 * tokens.count("%") - 3 * scale_count
        self._has_inner_literals = not set(self._integer + self._decimals) <= set(_PLACEHOLDERS)
        affixes = self._prefix + self._suffix
        self._alters_value = bool(
            scale_count
            or any(character.isdigit() for character in affixes)
            or {".", ","} & set("".join(map(_get_literal, self._integer)))
        )
        self.has_minus = bool(re.search(r"[-\u2212\u2013]\W*$", self._prefix)) or (
            self._suffix.strip() in ("-", "\u2212")
        )
        self.has_parentheses = "(" in self._prefix and ")" in self._suffix
        self.is_unsigned = bool(body) and not re.search(r"[-+(\u2212\u2013]|[^\W_]", affixes)

    def render_magnitude(self, value: float) -> tuple[str, bool]:
        """Return the text for a non-negative `value`, and whether it carries the exact value."""
        if self._is_general:
            text, is_exact = format_general(value), True
        elif not self._body:
            text, is_exact = "", False
        elif self._is_fraction:
            text, is_exact = self._render_fraction(value)
        elif self._exponent:
            text, is_exact = self._render_scientific(value)
        else:
            text, is_exact = self._render_fixed(value, self._power)
        display = (self._prefix + text + self._suffix).strip()
        return display, is_exact and bool(text) and not self._alters_value

    def _render_fixed(self, value: float, power: int) -> tuple[str, bool]:
        precision = self._precision
        specification = f"{self._grouping}.{precision}f"
        if not power and value < 1e11 and precision < 5 and round(value, precision) == value:
            text, is_exact = format(value, specification), True
        else:
            scaled = Decimal(format_general(value)).scaleb(power)
            rounded = _DECIMAL_CONTEXT.quantize(scaled, Decimal(1).scaleb(-precision))
            text = format(rounded, specification)
            is_exact = rounded == scaled or is_same_number(float(rounded.scaleb(-power)), value)
        if self._integer_width == 1 and self._min_precision == precision:
            if not self._has_inner_literals:
                return text, is_exact
        elif not value and not self._integer_width and not self._min_precision:
            return "", False
        integer, _, decimals = text.partition(".")
        integer = integer.zfill(self._integer_width)
        decimals = decimals.rstrip("0").ljust(self._min_precision, "0")
        if self._has_inner_literals:
            integer = _fill_placeholders(self._integer, integer) or integer
            digits = iter(decimals)
            decimals = "".join(
                next(digits, "") if token in _PLACEHOLDERS else _get_literal(token)
                for token in self._decimals
            )
        return f"{integer}.{decimals}" if decimals else integer, is_exact

    def _render_scientific(self, value: float) -> tuple[str, bool]:
        step = max(1, len(self._integer))
        exponent = Decimal(format_general(value)).adjusted() // step * step if value else 0
        mantissa, is_exact = self._render_fixed(value, -exponent)
        if len(mantissa.partition(".")[0]) > step:  # Rounding carried into another digit.
            exponent += step
            mantissa, is_exact = self._render_fixed(value, -exponent)
        sign = "-" if exponent < 0 else self._exponent[0][1].strip("-")
        digits = str(abs(exponent)).zfill(self._exponent.count("0"))
        return f"{mantissa or 0}E{sign}{digits}", is_exact

    def _render_fraction(self, value: float) -> tuple[str, bool]:
        left, _, right = "".join(map(_get_literal, self._body)).partition("/")
        whole = int(value) if " " in left.strip() else 0
        if right.isdecimal() and int(right):
            denominator = int(right)
            numerator = int((Fraction(value) - whole) * denominator + Fraction(1, 2))
        else:
            fraction = Fraction(value - whole).limit_denominator(10 ** max(1, len(right)) - 1)
            numerator, denominator = fraction.as_integer_ratio()
        is_exact = is_same_number(whole + numerator / denominator, value)
        if numerator % denominator == 0:
            return str(whole + numerator // denominator), is_exact
        return f"{whole or ''} {numerator}/{denominator}".lstrip(), is_exact

    def _compile_temporal(self) -> None:
        codes = self._codes
        fields = [i for i, code in enumerate(codes) if _DATE_TOKEN.fullmatch(code)]
        letters = ["", *(codes[i].strip("[")[0] for i in fields), ""]
        for position, index in enumerate(fields):
            # "m" means minutes, here "n", next to hours or seconds.
            is_in_time = letters[position] == "h" or letters[position + 2] == "s"
            if codes[index] in ("m", "mm") and is_in_time:
                codes[index] = "n" * len(codes[index])
        self.is_elapsed = any(codes[i][0] == "[" for i in fields)
        self.has_date = any(codes[i][0] in "ymd" for i in fields)
        self.has_era = bool({"g", "e", "b"} & set(codes)) and self.has_date
        self._is_12_hour = bool({"am/pm", "a/p"} & set(codes))
        self._precision = min(3, codes.count("0"))
        units = {codes[i].replace("[m", "n").strip("[")[0] for i in fields}
        self._resolution_ms = next(
            (
                milliseconds
                for unit, milliseconds in (
                    ("s", 10 ** (3 - self._precision)),
                    ("n", 60_000),
                    ("h", 3_600_000),
                )
                if unit in units
            ),
            86_400_000,
        )
        self._has_hours = "h" in units
        order = "".join(codes[i][0] for i in fields if codes[i] in ("yyyy", "mm", "m", "dd", "d"))
        has_month_name = bool({"mmm", "mmmm"} & set(codes))
        self._is_unambiguous = order == "ymd" or (has_month_name and set(order) == {"y", "d"})

    def render_temporal(self, temporal: Temporal, serial: float) -> tuple[str, bool]:
        """Return the text for `temporal`, and whether it identifies `temporal` unambiguously."""
        total_ms = round(abs(serial) * 86_400_000)
        is_exact = total_ms % self._resolution_ms == 0
        if isinstance(temporal, datetime):
            is_exact &= self._is_unambiguous and (self._has_hours or total_ms % 86_400_000 == 0)
        else:
            is_exact &= self.is_elapsed or (self._has_hours and isinstance(temporal, time))
        unit = 10 ** (3 - self._precision)
        seconds, milliseconds = divmod((total_ms + unit // 2) // unit * unit, 1000)
        hour = seconds // 3600 % 24
        date = temporal if isinstance(temporal, datetime) else datetime.min
        numbers = {
            "d": date.day,
            "m": date.month,
            "h": (hour % 12 or 12) if self._is_12_hour else hour,
            "n": seconds // 60 % 60,
            "s": seconds % 60,
        }
        decimals = iter(f"{milliseconds:03}")
        parts = ["-"] if isinstance(temporal, timedelta) and serial < 0 else []
        for token, code in zip(self.tokens, self._codes, strict=True):
            if code[0] == "y":
                parts.append(f"{date.year:04}"[-4 if len(code) > 2 else -2 :])
            elif code[0] in "dm" and len(code) > 2:
                name = date.strftime("%B" if code[0] == "m" else "%A")
                parts.append(name[:3] if len(code) == 3 else name)
            elif code[0] in numbers and token.lower() != "n":
                parts.append(str(numbers[code[0]]).zfill(min(2, len(code))))
            elif code in ("am/pm", "a/p"):
                parts.append(token.split("/")[hour >= 12])
            elif _DATE_TOKEN.fullmatch(code):
                count = seconds // {"h": 3600, "m": 60, "s": 1}[code[1]]
                parts.append(str(count).zfill(len(code) - 2))
            else:
                parts.append(next(decimals, "0") if code == "0" else _get_literal(token))
        return "".join(parts).strip(), is_exact
