"""Corrects words for what only their neighbours or the page's paths reveal."""

import itertools
import statistics

from foveate.media.converters.pdf.words import Rectangle, Word

_MAX_SKEW = 0.14
_MIN_STACKED_COUNT = 5
_CJK_START = "\u2e80"


def remove_skew(words: list[Word]) -> None:
    """Level the baselines of an OCR layer, which follow the lines of a tilted scan."""
    slopes = [
        slope
        for first, second in itertools.pairwise(words)
        if first.angle == second.angle
        and 0 < (distance := second.left - first.left) < 12 * first.size
        if abs(slope := (second.baseline - first.baseline) / distance) < _MAX_SKEW
    ]
    # The words of one text object have the same recorded baseline, whatever its slope.
    tilted = [slope for slope in slopes if slope]
    skew = statistics.median(tilted) if 4 * len(tilted) > len(slopes) else 0
    for word in words:
        word.baseline -= skew * word.left


def rotate_vertical_text(words: list[Word]) -> None:
    """Give a downward direction to East Asian characters that are drawn one below the other."""
    runs: list[list[Word]] = []
    for word in words:
        last = runs[-1][-1] if runs else None
        if (
            last
            and len(word.text) == 1
            and not word.angle
            and len(last.text) == 1
            and abs(word.left - last.left) < 0.7 * word.size
            and 0.3 < (last.baseline - word.baseline) / word.size < 1.15
        ):
            runs[-1].append(word)
        else:
            runs.append([word])
    for run in runs:
        if sum(word.text >= _CJK_START for word in run) >= _MIN_STACKED_COUNT:
            x = run[0].left
            for word in run:
                word.left, word.right = -word.baseline - word.size, -word.baseline
                word.baseline, word.angle, word.separator = x, 270, ""


def find_crossed_words(words: list[Word], borders: list[Rectangle]) -> list[list[Word]]:
    """Return the words that each horizontal line in `borders` passes through."""
    words_by_height: dict[int, list[Word]] = {}
    for word in words if borders else ():
        if not word.angle and not word.is_invisible:
            words_by_height.setdefault(int(word.baseline // 20), []).append(word)
    groups = []
    for left, bottom, right, top in borders:
        y = (bottom + top) / 2
        crossed = [
            word
            for key in (int(y // 20) - 1, int(y // 20))
            for word in words_by_height.get(key, ())
            if 0.18 < (y - word.baseline) / word.size < 0.45
            and (word.left + 2 < right and word.right - 2 > left)
            and top - bottom < 0.25 * word.size
        ]
        # A grid line of a chart extends beyond the label that it crosses.
        if crossed and right - left < sum(w.right - w.left + 0.6 * w.size for w in crossed):
            groups.append(sorted(crossed, key=lambda word: word.index))
    return groups


def mark_strikethrough(words: list[Word], borders: list[Rectangle]) -> None:
    """Enclose the words that a line strikes through in `~~`."""
    for group in find_crossed_words(words, borders):
        if not any("~~" in word.text for word in group):  # A double line is two borders.
            group[0].text = f"~~{group[0].text}"
            group[-1].text += "~~"
