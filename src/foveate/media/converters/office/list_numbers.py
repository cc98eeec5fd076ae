"""Formats the numbers and bullets of list items and notes."""

from collections import Counter
from string import ascii_lowercase

from foveate.media.converters.office.symbols import decode_symbols

_ROMAN_NUMERALS = tuple(
    zip(
        (1000, 900, 500, 400, 100, 90, 50, 40, 10, 9, 5, 4, 1),
        ("m", "cm", "d", "cd", "c", "xc", "l", "xl", "x", "ix", "v", "iv", "i"),
        strict=True,
    )
)
# After its last letter, an alphabet continues with doubled letters: z, aa, bb.
_ALPHABETS = {
    "lowerLetter": ascii_lowercase,
    "upperLetter": ascii_lowercase.upper(),
    "russianLower": "абвгдежзиклмнопрстуфхцчшщыэюя",
    "russianUpper": "АБВГДЕЖЗИКЛМНОПРСТУФХЦЧШЩЫЭЮЯ",
    "chicago": "*†‡§",
}
_CARDINALS = (
    "One Two Three Four Five Six Seven Eight Nine Ten Eleven Twelve Thirteen Fourteen Fifteen "
    "Sixteen Seventeen Eighteen Nineteen Twenty"
)
_ORDINALS = (
    "First Second Third Fourth Fifth Sixth Seventh Eighth Ninth Tenth Eleventh Twelfth Thirteenth "
    "Fourteenth Fifteenth Sixteenth Seventeenth Eighteenth Nineteenth Twentieth"
)
_SEQUENCES = {
    "cardinalText": _CARDINALS.split(),
    "ordinalText": _ORDINALS.split(),
    "decimalEnclosedCircle": "①②③④⑤⑥⑦⑧⑨⑩⑪⑫⑬⑭⑮⑯⑰⑱⑲⑳",
    "ideographTraditional": "甲乙丙丁戊己庚辛壬癸",
    "aiueoFullWidth": "アイウエオカキクケコサシスセソタチツテト",
    "irohaFullWidth": "イロハニホヘトチリヌルヲワカヨタレソツネ",
    "ganada": "가나다라마바사아자차카타파하",
    "hebrew1": "אבגדהוזחטי",
    "arabicAlpha": "أبتثجحخدذرزسشصضطظعغفقكلمنهوي",
    "arabicAbjad": "أبجدهوزحطيكلمنسعفصقرشتثخذضظغ",
}
_CHECK_MARKS = set("☐☑☒□✓✔✗✘✅❌")


def format_list_number(number: int, number_format: str) -> str:
    """Format `number` in a WordprocessingML number format. An unknown format is decimal."""
    if number_format in ("none", "bullet"):
        return ""
    if number_format == "decimalZero":
        return f"{number:02}"
    if not 0 < number < 4000:
        return str(number)
    if alphabet := _ALPHABETS.get(number_format):
        repeat_count, index = divmod(number - 1, len(alphabet))
        return alphabet[index] * (repeat_count + 1)
    if number <= len(sequence := _SEQUENCES.get(number_format, "")):
        return sequence[number - 1]
    if number_format.endswith("Roman"):
        text = ""
        for value, numeral in _ROMAN_NUMERALS:
            count, number = divmod(number, value)
            text += numeral * count
        return text.upper() if number_format == "upperRoman" else text
    if number_format == "ordinal":
        suffixes = {} if 10 < number % 100 < 14 else {1: "st", 2: "nd", 3: "rd"}
        return f"{number}{suffixes.get(number % 10, 'th')}"
    if "Counting" in number_format and number < 100:
        digits = ["", *"一二三四五六七八九"]
        tens, units = divmod(number, 10)
        return digits[tens] * (tens > 1) + "十" * (tens > 0) + digits[units]
    return str(number)


def format_bullet(character: str, font: str) -> str:
    """Return a Markdown bullet, followed by `character` if it displays a check state in `font`."""
    character = decode_symbols(character, font, Counter())
    return f"- {character}" if character in _CHECK_MARKS else "-"
