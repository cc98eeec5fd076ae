"""Converts the formula of a defined name from the tokens of [MS-XLSB] to text."""

import re
import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from foveate.media.converters.office.spreadsheets.number_formats import format_general
from foveate.media.converters.office.spreadsheets.workbook import (
    ERROR_TEXTS,
    MAX_COLUMN,
    MAX_ROW,
    format_column,
)

_BINARY_OPERATORS = dict(enumerate([*"+-*/^&<", "<=", "=", ">=", ">", "<>", *" ,:"], 0x03))
_UNARY_TEMPLATES = {0x12: "+{}", 0x13: "-{}", 0x14: "{}%", 0x15: "({})"}
_OMITTED_ARGUMENT, _STRING, _ATTRIBUTE = 0x16, 0x17, 0x19
_ERROR, _BOOLEAN, _INTEGER, _NUMBER = range(0x1C, 0x20)
_FUNCTION, _VARIADIC_FUNCTION, _NAME, _SUBEXPRESSION = 0x21, 0x22, 0x23, 0x29
_CELL, _RANGE, _DELETED_CELL, _DELETED_RANGE = range(0x3A, 0x3E)
_CHOOSE_FLAG, _SUM_FLAG = 0x04, 0x10
_RELATIVE_COLUMN_FLAG, _RELATIVE_ROW_FLAG = 0x4000, 0x8000


def format_formula(
    tokens: bytes, sheet_prefixes: Sequence[str | None], names: Sequence[str]
) -> str | None:
    """Return the text of a formula, or None if it has a token that is not implemented.

    Args:
        tokens: The formula in postfix order.
        sheet_prefixes: The result of `format_sheet_prefix` for each entry of the workbook's table
            of sheet references, or None for an entry in another workbook.
        names: The workbook's defined names in order.
    """
    with suppress(LookupError, struct.error):
        return _FormulaReader(tokens, sheet_prefixes, names).read_formula()
    return None


def format_sheet_prefix(sheet_names: Sequence[str]) -> str:
    """Return the text before a reference to consecutive sheets, such as "'Q 1:Q 4'!"."""
    text = ":".join(dict.fromkeys([sheet_names[0], sheet_names[-1]]))
    is_plain = re.fullmatch(r"[^\W\d][\w:]*", text)
    return f"{text}!" if is_plain else "'" + text.replace("'", "''") + "'!"


class _FormulaReader:
    def __init__(
        self, tokens: bytes, sheet_prefixes: Sequence[str | None], names: Sequence[str]
    ) -> None:
        self._tokens, self._sheet_prefixes, self._names = tokens, sheet_prefixes, names
        self._offset = 0
        self._stack: list[str] = []

    def read_formula(self) -> str | None:
        while self._offset < len(self._tokens):
            (token,) = self._unpack_fields("B")
            # Two bits of an operand's type select a reference, a value or an array.
            if (
                text := self._read_token(token & 0x1F | 0x20 if token > 0x20 else token)
            ) is not None:
                self._stack.append(text)
        return self._stack[0] if len(self._stack) == 1 else None

    def _unpack_fields(self, layout: str) -> tuple[Any, ...]:
        fields = struct.unpack_from("<" + layout, self._tokens, self._offset)
        self._offset += struct.calcsize("<" + layout)
        return fields

    def _pop_operands(self, count: int) -> list[str]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _read_token(self, token: int) -> str | None:
        """Return the text that the token evaluates to, or None if it only guides evaluation."""
        if token in _BINARY_OPERATORS:
            return _BINARY_OPERATORS[token].join(self._pop_operands(2))
        if token in _UNARY_TEMPLATES:
            return _UNARY_TEMPLATES[token].format(self._stack.pop())
        if token in (_FUNCTION, _VARIADIC_FUNCTION):
            return self._read_call(token == _VARIADIC_FUNCTION)
        if token in (_CELL, _RANGE):
            return self._read_reference(2 if token == _RANGE else 1)
        if token == _ATTRIBUTE:
            flags, count = self._unpack_fields("BH")
            self._offset += 2 * (count + 1) if flags & _CHOOSE_FLAG else 0
            return f"SUM({self._stack.pop()})" if flags & _SUM_FLAG else None
        if token == _SUBEXPRESSION:
            self._offset += 2
            return None
        return self._read_operand(token)

    def _read_operand(self, token: int) -> str:
        if token == _STRING:
            (data,) = self._unpack_fields(f"{2 * self._unpack_fields('H')[0]}s")
            return '"' + str(data, "utf-16-le", "replace").replace('"', '""') + '"'
        if token in (_INTEGER, _NUMBER):
            return format_general(float(self._unpack_fields("d" if token == _NUMBER else "H")[0]))
        if token == _BOOLEAN:
            return "TRUE" if self._unpack_fields("B")[0] else "FALSE"
        if token == _ERROR:
            return ERROR_TEXTS.get(self._unpack_fields("B")[0], "#N/A")
        if token == _NAME:
            return self._names[int(self._unpack_fields("I")[0]) - 1]
        if token in (_DELETED_CELL, _DELETED_RANGE):
            self._offset += 8 if token == _DELETED_CELL else 14
            return "#REF!"
        if token == _OMITTED_ARGUMENT:
            return ""
        raise KeyError(token)

    def _read_call(self, is_variadic: bool) -> str:
        # The function numbers are those of the xls format.
        from xlrd import formula

        counts = self._unpack_fields("B" if is_variadic else "")
        definitions: dict[int, tuple[Any, ...]] = vars(formula)["func_defs"]
        name, min_count, *_ = definitions[self._unpack_fields("H")[0]]
        return f"{name}({','.join(self._pop_operands(counts[0] if counts else min_count))})"

    def _read_reference(self, corner_count: int) -> str:
        index, *fields = self._unpack_fields(f"H{corner_count}I{corner_count}H")
        if (prefix := self._sheet_prefixes[index]) is None:
            raise KeyError(index)
        rows, columns = fields[:corner_count], fields[corner_count:]
        spans_all_rows = rows == [0, MAX_ROW - 1]
        corners = []
        for row, column in zip(rows, columns, strict=True):
            text = "$" * (not column & _RELATIVE_COLUMN_FLAG)
            text += format_column(column % MAX_COLUMN + 1)
            if not spans_all_rows:
                text += "$" * (not column & _RELATIVE_ROW_FLAG) + str(row % MAX_ROW + 1)
            corners.append(text)
        return str(prefix) + ":".join(corners)
