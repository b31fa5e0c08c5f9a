"""Series of float32 as the JSON text that SQLite stores.

Like orjson, this writes the fewest digits that give the same float32 back. It is by hand because a
sentence has thousands of these numbers: orjson takes 0.24 ms for them and this 0.12, which is 4% of
all but the model's time in `benchmarks/replay.py`. It chooses among 7, 8 and 9 digits without a
branch, and writes eight at a time.
"""

from contextlib import suppress
from itertools import pairwise
from typing import Any

import numba
import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros

from attnflow.core.arrays import Floats, Ints, read_only

_LONGEST = len("-1.23456789e-38,")
_MIDDLE = 64  # `_POWERS[_MIDDLE + n]` is 10 to the power n.
_POWERS = np.array([float(f"1e{n}") for n in range(-_MIDDLE, _MIDDLE)])
_OPEN, _CLOSE, _COMMA, _MINUS, _POINT, _ZERO, _E = b"[],-.0e"
# Eight characters in one integer, the first in its lowest byte.
_NULL, _ZERO_POINT, _ZEROS = (int.from_bytes(t, "little") for t in (b"null", b"0.000000", b"0" * 8))

_inlined: Any = numba.njit(forceinline=True, error_model="numpy", _nrt=False)


def as_json(series: Floats) -> list[str]:
    """From (row, column, element) to each row's text. NaN and infinity become null.

    >>> as_json(np.array([[[0.1, 25], [np.nan, -0.003]]], np.float32))
    ['[[0.1,null],[25.0,-0.003]]']
    """
    count, width, length = series.shape
    text = np.empty(count * (length * (width * _LONGEST + 2) + 2) + _LONGEST, np.uint8)
    ends = np.zeros(count + 1, np.int64)
    _write_rows(read_only(series.astype(np.float32, copy=False)), text, ends[1:])
    view = text.data
    return [str(view[start:end], "ascii") for start, end in pairwise(ends.tolist())]


@numba.njit(nogil=True, error_model="numpy")
def _write_rows(series: Floats, text: Any, ends: Ints) -> None:
    count, width, length = series.shape
    at = 0
    for row in range(count):
        at = _put(text, at, _OPEN)
        for element in range(length):
            at = _put(text, at, _OPEN)
            for column in range(width):
                at = _put(text, _put_number(text, at, series[row, column, element]), _COMMA)
            at = _put(text, _put(text, at - 1, _CLOSE), _COMMA)
        ends[row] = at = _put(text, at - (length > 0), _CLOSE)


with suppress(RuntimeError):  # No folder can be written, so each process compiles.
    _write_rows.enable_caching()


@_inlined
def _put(text: Any, at: int, character: int) -> int:
    text[np.uint64(at)] = character
    return at + 1


@_inlined
def _put_eight(text: Any, at: int, characters: int) -> None:
    for n in range(8):
        _put(text, at + n, characters >> 8 * n)


@_inlined
def _put_digits(text: Any, at: int, digits: int, at_least_one: int) -> int:
    """Up to eight, without the zeros at their end."""
    _put_eight(text, at, digits | _ZEROS)
    return int(at + 8 - (leading_zeros(digits | at_least_one) >> 3))


@_inlined
def _put_number(text: Any, at: int, number: Any) -> Any:
    """Returns where the number ends. It always has a point, so SQLite takes it for a REAL."""
    if not np.isfinite(number):
        _put_eight(text, at, _NULL)
        return at + 4
    if number < 0:
        at = _put(text, at, _MINUS)
    _put_eight(text, at, _ZERO_POINT)
    if number == 0:
        return at + 3
    digits, exponent = _nine_digits(abs(number))
    first, rest = divmod(np.uint32(digits), np.uint32(10**8))
    others = _one_in_each_byte(np.int64(rest))
    if 0 < exponent < 8:
        _put_eight(text, _put(text, at, _ZERO + first), others | _ZEROS)
        return _put_digits(text, _put(text, at + 1 + exponent, _POINT), others >> 8 * exponent, 1)
    n_zeros = -exponent if -4 <= exponent < 0 else 0  # Those of 0.00123, with the first.
    _put(text, at + n_zeros + (n_zeros > 0), _ZERO + first)
    at = _put_digits(text, at + n_zeros + 2, others, n_zeros == 0)
    if exponent != -n_zeros:
        at = _put(text, at, _E)
        at = _put(text, at, _MINUS) if exponent < 0 else at
        tens, ones = divmod(abs(exponent), 10)
        at = _put(text, _put(text, at, _ZERO + tens), _ZERO + ones)
    return at


@_inlined
def _nine_digits(number: Any) -> tuple[int, int]:
    """A positive number's digits, with zeros for those that are not needed, and its exponent."""
    exponent = ((np.float64(number).view(np.int64) >> 52) - 1023) * 1233 >> 12  # Times log10(2).
    exponent += number >= _POWERS[np.uint64(_MIDDLE + exponent + 1)]
    scaled = number * _POWERS[np.uint64(_MIDDLE + 8 - exponent)]
    unit, digits = _POWERS[np.uint64(_MIDDLE - 8 + exponent)], np.rint(scaled)
    for step in (10.0, 100.0):
        shorter = np.rint(scaled * (1 / step)) * step
        digits = shorter if np.float32(shorter * unit) == number else digits
    return (10**8, exponent + 1) if digits >= 1e9 else (int(digits), exponent)


@_inlined
def _one_in_each_byte(eight_digits: int) -> int:
    """Halves the number three times. Each multiplication divides all parts by 100, or by 10."""
    high = eight_digits * 109951163 >> 40
    fours = high | (eight_digits - high * 10000) << 32
    high = (fours * 10486 >> 20) & 0x7F_0000_007F
    twos = high | (fours - high * 100) << 16
    high = (twos * 103 >> 10) & 0x000F_000F_000F_000F
    return high | (twos - high * 10) << 8
