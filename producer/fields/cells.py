"""A list or an object in a table's cell: as JSON, or as pandas writes Python and NumPy values."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from attnflow.errors import SentenceError

_PARSE_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
# The end of a value, and any space that alone separates it from the next value.
_VALUE_END = re.compile(
    r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\w.\])}])(\s+(?=[^\s,:\])}]))?"""
)


class Quoted(str):
    """A cell whose space at either end is part of it, as it is between quotes."""

    __slots__ = ()


def trimmed(cell: Any) -> Any:
    """
    >>> trimmed(" a "), trimmed(Quoted(" a "))
    ('a', ' a ')
    """
    if isinstance(cell, Quoted):
        return str(cell)
    return cell.strip() if isinstance(cell, str) else cell


def parse_cell(value: Any) -> Any:
    """The list or object that a text spells out. Any other value is returned as it is.

    >>> parse_cell("['red' 'green']"), parse_cell("{'at': array([3, 5], dtype=int32)}")
    (['red', 'green'], {'at': [3, 5]})
    """
    if not (isinstance(value, str) and value.lstrip().startswith(("{", "["))):
        return value
    with suppress(*_PARSE_ERRORS):
        return json.loads(value.strip())
    try:
        tree = _NumpyToLiterals().visit(ast.parse(_with_commas(value.strip()), mode="eval"))
        parsed = ast.literal_eval(tree)
    except _PARSE_ERRORS:
        return value
    if any(getattr(node, "value", None) is ... for node in ast.walk(tree)):
        raise SentenceError(
            "a list in it was cut short with `...`, as NumPy prints long arrays; save the table "
            "as Parquet or JSON Lines"
        )
    return parsed


def is_numpy_text(text: str) -> bool:
    """Whether a cell was written from a NumPy array, as pandas makes of a list in Parquet."""
    return "': array([" in text or _with_commas(text) != text


def _with_commas(text: str) -> str:
    """NumPy prints no commas between items, and Python would join adjacent strings into one."""
    return _VALUE_END.sub(lambda end: end[1] + ("," if end[2] else ""), text)


class _NumpyToLiterals(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> Any:
        is_wrapper = re.fullmatch(r"array|list|np\.\w+", ast.unparse(node.func))
        return self.visit(node.args[0]) if is_wrapper and node.args else node

    def visit_Name(self, node: ast.Name) -> Any:
        return ast.Constant(None) if node.id == "nan" else node
