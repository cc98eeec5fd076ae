"""Ranks pages and passages for a query, with SQLite's FTS5."""

import re
import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import closing
from itertools import pairwise
from typing import NamedTuple

from foveate.media.search.tokens import is_unspaced, split_tokens

_MAX_QUERY_TOKENS = 64
_PASSAGE_CHARS = 360
_PASSAGE_BOUNDARY = re.compile(r"\s|\Z")
_MAX_WORD_CHARS = 40
# The weight of two adjacent query words that are also adjacent on the page, relative to one word.
_PAIR_WEIGHT = 0.4
# These exceed any BM25 score.
_EXACT_SCORE, _NAMED_PAGE_SCORE = 1e6, 1e3
_QUOTED_PHRASE = re.compile(r'["“„«]([^"“”„«»]+)["”“»]')
_NAMED_PAGE = re.compile(r"\b(?:page|slide) (\d{1,6})\b", re.I)
# BM25 discounts words that are frequent in the file, but a question's words are often rare there.
_QUESTION_WORD = re.compile(
    "a|about|according|an|and|answer|any|are|as|at|based|be|by|can|did|do|document|does|for|format"
    "|from|give|had|has|have|how|i|if|in|is|it|its|many|me|mentioned|much|my|of|on|or|please|s"
    "|shown|tell|that|the|their|there|these|this|to|was|were|what|when|where|which|who|why|will"
    "|with|would|you|your"
)


class PageMatch(NamedTuple):
    number: int
    text: str
    is_exact: bool


class Passage(NamedTuple):
    start: int
    end: int
    score: float


def build_index(pages: Sequence[str | None]) -> bytes:
    """Return a serialised database of the text and the terms of `pages`."""
    with closing(_create_index(page or "" for page in pages)) as db:
        db.execute("CREATE TABLE pages (number INTEGER PRIMARY KEY, text TEXT)")
        db.executemany("INSERT INTO pages VALUES (?, ?)", enumerate(pages, 1))
        db.commit()
        return db.serialize()


def search_pages(index: bytes | memoryview, query: str, limit: int) -> list[PageMatch]:
    """Return up to `limit` pages of `index`, the most relevant first."""
    with closing(sqlite3.connect(":memory:")) as db:
        db.deserialize(index)
        scores = _score_rows(db, query)
        for number in map(int, _NAMED_PAGE.findall(query)):
            scores[number] = scores.get(number, 0) + _NAMED_PAGE_SCORE
        matches = []
        for number in sorted(scores, key=lambda number: (-scores[number], number))[:limit]:
            row = db.execute("SELECT text FROM pages WHERE number = ?", [number]).fetchone()
            if row and row[0]:
                matches.append(PageMatch(number, row[0], scores[number] >= _EXACT_SCORE))
        return matches


def select_passages(texts: Sequence[str], query: str) -> list[Passage]:
    """Return the most relevant passage of each text. The scores are comparable between texts."""
    spans = [(index, *span) for index, text in enumerate(texts) for span in _list_spans(text)]
    with closing(_create_index(texts[index][start:end] for index, start, end in spans)) as db:
        scores = _score_rows(db, query)
    passages: dict[int, Passage] = {}
    for row_id, (index, start, end) in enumerate(spans, 1):
        score = scores.get(row_id, 0)
        if index not in passages or score > passages[index].score:
            passages[index] = Passage(start, end, score)
    return list(passages.values())


def _list_spans(text: str) -> list[tuple[int, int]]:
    """Return spans that overlap by half, and that start and end between words."""
    offsets = [0]
    while (position := offsets[-1] + _PASSAGE_CHARS // 2) < len(text):
        boundary = _PASSAGE_BOUNDARY.search(text, position, position + _MAX_WORD_CHARS)
        offsets.append(boundary.start() if boundary else position)
    return list(zip(offsets, [*offsets[2:], len(text)], strict=False))


def _create_index(texts: Iterable[str]) -> sqlite3.Connection:
    db = sqlite3.connect(":memory:")
    db.execute("CREATE VIRTUAL TABLE terms USING fts5(text, content='', tokenize='porter ascii')")
    rows = ((row_id, " ".join(split_tokens(text))) for row_id, text in enumerate(texts, 1))
    db.executemany("INSERT INTO terms (rowid, text) VALUES (?, ?)", rows)
    return db


def _score_rows(db: sqlite3.Connection, query: str) -> dict[int, float]:
    """Add the BM25 scores of the query's words and word pairs. An exact phrase outranks both."""
    tokens = split_tokens(query)[:_MAX_QUERY_TOKENS]
    keywords = [token for token in tokens if not _QUESTION_WORD.fullmatch(token)] or tokens
    pairs = [pair for pair in pairwise(tokens) if set(pair) <= set(keywords)]
    # In an unspaced script, a pair of characters is as specific as a word elsewhere.
    words = [token for token in keywords if not is_unspaced(token)]
    words += [f"{a} {b}" if is_unspaced(a) else a + b for a, b in pairs if (a + b).isalpha()]
    weak_terms = [*map(" ".join, pairs), *filter(is_unspaced, keywords)]
    scores: dict[int, float] = {}
    for terms, weight in ((words, 1), (weak_terms, _PAIR_WEIGHT)):
        for row_id, score in _match_any(db, terms):
            scores[row_id] = scores.get(row_id, 0) + weight * score
    for phrase in _QUOTED_PHRASE.findall(query)[:4] or [query]:
        for row_id, _ in _match_any(db, _list_spellings(split_tokens(phrase)[:_MAX_QUERY_TOKENS])):
            scores[row_id] = scores.get(row_id, 0) + _EXACT_SCORE
    return scores


def _list_spellings(tokens: list[str]) -> list[str]:
    """Return the phrase, and its variants in which a hyphen at a line end joined two words."""
    joined = (
        [*tokens[:index], first + second, *tokens[index + 2 :]]
        for index, (first, second) in enumerate(pairwise(tokens))
        if (first + second).isalpha() and not is_unspaced(first)
    )
    return [" ".join(variant) for variant in (tokens, *joined) if variant]


def _match_any(db: sqlite3.Connection, phrases: list[str]) -> list[tuple[int, float]]:
    # A token has no quotation mark, so it cannot add query syntax.
    expression = " OR ".join(f'"{phrase}"' for phrase in dict.fromkeys(phrases))
    statement = "SELECT rowid, -bm25(terms) FROM terms WHERE terms MATCH ?"
    return db.execute(statement, [expression]).fetchall() if expression else []
