"""The logarithm of a tile, for use in kernels. NumPy's would slow a worker by a third."""

from typing import Any

import numpy as np
from llvmlite import ir

from attnflow.flow.simd.vectors import TILE, fused, unary

_SINGLES = ir.VectorType(ir.FloatType(), TILE.count)
_INTEGERS = ir.VectorType(ir.IntType(32), TILE.count)
_MANTISSA_BITS = 23
_ROOT_OF_HALF = int(np.float32(0.5**0.5).view(np.int32))


def _all(number: float) -> Any:
    return (_INTEGERS if isinstance(number, int) else _SINGLES)([number] * TILE.count)


def _log(builder: Any, tile: Any) -> Any:
    """In float32, to its last digit or two, and finite at 0.

    With `x = m * 2^e` and `m` near 1, `log(m)` is `2 * atanh(s)` for a small `s`.
    """
    bits = builder.bitcast(builder.fptrunc(tile, _SINGLES), _INTEGERS)
    e = builder.ashr(builder.sub(bits, _all(_ROOT_OF_HALF)), _all(_MANTISSA_BITS))
    m = builder.bitcast(builder.sub(bits, builder.shl(e, _all(_MANTISSA_BITS))), _SINGLES)
    s = builder.fdiv(builder.fsub(m, _all(1.0)), builder.fadd(m, _all(1.0)))
    square, series = builder.fmul(s, s), _all(2 / 7)
    for power in (5, 3, 1):
        series = fused(builder, series, square, _all(2 / power))
    whole = builder.fmul(builder.sitofp(e, _SINGLES), _all(float(np.log(2))))
    return builder.fpext(fused(builder, series, s, whole), tile.type)


log = unary(TILE, _log)
