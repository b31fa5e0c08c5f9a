"""A vector of four float64 lanes, for use in kernels.

A typical row has 17 numbers. LLVM's own vectorised loops work in strides of 16 and finish one
number at a time, so kernels pad their rows to whole vectors and step through them with these.
Sums have a fixed order, with no fast-math, so every processor gives the same result.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 4
_DOUBLES = ir.VectorType(ir.DoubleType(), LANES)
_FLAGS = ir.VectorType(ir.IntType(1), LANES)


class _Lanes(types.Type):
    def __init__(self, name: str) -> None:
        super().__init__(name)


_vector, _mask = _Lanes("attnflow.vector"), _Lanes("attnflow.mask")


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: _Lanes) -> None:
        super().__init__(manager, lanes, _DOUBLES if lanes == _vector else _FLAGS)


def _lane(index: int) -> ir.Constant:
    return ir.Constant(ir.IntType(32), index)


def _vectors(context: Any, builder: Any, kinds: Any, values: Any) -> list[Any]:
    """Operands as vectors: a scalar fills every lane."""
    vectors = []
    for kind, value in zip(kinds, values, strict=True):
        if not isinstance(kind, _Lanes):
            scalar, value = context.cast(builder, value, kind, types.float64), _DOUBLES(None)
            for index in range(LANES):
                value = builder.insert_element(value, scalar, _lane(index))
        vectors.append(value)
    return vectors


def _address(context: Any, builder: Any, kind: Any, row: Any, start: Any) -> Any:
    if (kind.dtype, kind.ndim, kind.layout) != (types.float64, 1, "C"):
        raise TypeError(f"vectors live in contiguous float64 rows, not in {kind}")
    data = context.make_array(kind)(context, builder, row).data
    return builder.bitcast(cgutils.gep_inbounds(builder, data, start), _DOUBLES.as_pointer())


@intrinsic
def load(typing: Any, row: Any, start: Any) -> Any:
    """`row[start : start + LANES]`, with no bounds check."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, row, *values), align=8)

    return _vector(row, types.intp), emit


@intrinsic
def store(typing: Any, row: Any, start: Any, vector: Any) -> Any:
    """`row[start : start + LANES] = vector`, with no bounds check."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (lanes,) = _vectors(context, builder, [vector], values[2:])
        builder.store(lanes, _address(context, builder, row, *values[:2]), align=8)
        return context.get_dummy_value()

    return types.none(row, types.intp, vector), emit


def _unary(result: Any, build: Callable[..., Any]) -> Any:
    def typer(typing: Any, a: Any) -> Any:
        return result(a), _emitter(build)

    return intrinsic(typer)


def _binary(result: Any, build: Callable[..., Any]) -> Any:
    def typer(typing: Any, a: Any, b: Any) -> Any:
        return result(a, b), _emitter(build)

    return intrinsic(typer)


def _emitter(build: Callable[..., Any]) -> Callable[..., Any]:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return build(builder, *_vectors(context, builder, signature.args, values))

    return emit


def _compare(symbol: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.fcmp_ordered(symbol, a, b)


def _choose(symbol: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(symbol, a, b), a, b)


def _fold(join: Callable[..., Any]) -> Callable[..., Any]:
    def build(builder: Any, vector: Any) -> Any:
        a, b, c, d = (builder.extract_element(vector, _lane(index)) for index in range(LANES))
        return join(builder, join(builder, a, c), join(builder, b, d))

    return build


@intrinsic
def where(typing: Any, mask: Any, a: Any, b: Any) -> Any:
    """Lanes of `a` where the mask holds, and of `b` elsewhere."""
    return _vector(mask, a, b), _emitter(ir.IRBuilder.select)


@intrinsic
def from_bits(typing: Any, bits: Any) -> Any:
    """The mask in an integer's lowest bits."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(builder.trunc(values[0], ir.IntType(LANES)), _FLAGS)

    return _mask(types.int64), emit


def _to_bits(builder: Any, mask: Any) -> Any:
    return builder.zext(builder.bitcast(mask, ir.IntType(LANES)), ir.IntType(64))


to_bits = _unary(types.int64, _to_bits)
splat = _unary(_vector, lambda builder, vector: vector)
total = _unary(types.float64, _fold(ir.IRBuilder.fadd))
greatest = _unary(types.float64, _fold(_choose(">")))
some = _unary(types.boolean, _fold(ir.IRBuilder.or_))
minimum = _binary(_vector, _choose("<"))
maximum = _binary(_vector, _choose(">"))


def _define(symbol: Any, operation: Any) -> None:
    def apply(a: Any, b: Any) -> Any:
        return operation(a, b)

    def choose(a: Any, b: Any) -> Any:
        return apply if isinstance(a, _Lanes) or isinstance(b, _Lanes) else None

    overload(symbol)(choose)


for _symbols, _operation in {
    (operator.add, operator.iadd): _binary(_vector, ir.IRBuilder.fadd),
    (operator.sub, operator.isub): _binary(_vector, ir.IRBuilder.fsub),
    (operator.mul, operator.imul): _binary(_vector, ir.IRBuilder.fmul),
    (operator.truediv,): _binary(_vector, ir.IRBuilder.fdiv),
    (operator.and_,): _binary(_mask, ir.IRBuilder.and_),
    (operator.eq,): _binary(_mask, _compare("==")),
    (operator.lt,): _binary(_mask, _compare("<")),
    (operator.gt,): _binary(_mask, _compare(">")),
}.items():
    for _symbol in _symbols:
        _define(_symbol, _operation)
