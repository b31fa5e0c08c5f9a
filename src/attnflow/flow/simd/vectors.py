"""Vectors of four float64 lanes, and tiles of four such rows, for use in kernels.

A typical row has 17 numbers. LLVM's own vectorised loops work in strides of 16 and finish one
number at a time, so kernels pad their arrays to whole vectors and step through them with these.
Sums have a fixed order, with no fast-math, so every processor gives the same result.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 4


class _Lanes(types.Type):
    def __init__(self, element: Any, count: int) -> None:
        self.count, self.in_llvm = count, ir.VectorType(element, count)
        super().__init__(f"attnflow.{count}x{element}")


VECTOR, TILE = (_Lanes(ir.DoubleType(), count) for count in (LANES, LANES**2))
_MASKS = {kind: _Lanes(ir.IntType(1), kind.count) for kind in (VECTOR, TILE)}


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: _Lanes) -> None:
        super().__init__(manager, lanes, lanes.in_llvm)


def shuffle(builder: Any, lanes: Iterable[int], a: Any, b: Any = None) -> Any:
    """LLVM's value with these lanes of `a` and then `b`."""
    chosen = list(lanes)
    return builder.shuffle_vector(a, b or a, ir.VectorType(ir.IntType(32), len(chosen))(chosen))


def _repeat(builder: Any, scalar: Any, count: int) -> Any:
    one = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, ir.IntType(32)(0))
    return shuffle(builder, [0] * count, one)


def address(context: Any, builder: Any, kind: Any, array: Any, start: Any) -> Any:
    """LLVM's pointer to the vector from an array's flat index."""
    if kind.layout != "C":
        raise TypeError(f"vectors live in contiguous arrays, not in {kind}")
    data = context.make_array(kind)(context, builder, array).data
    lanes = ir.VectorType(context.get_data_type(kind.dtype), LANES)
    return builder.bitcast(cgutils.gep_inbounds(builder, data, start), lanes.as_pointer())


@intrinsic
def load(typing: Any, array: Any, start: Any) -> Any:
    """`array.flat[start : start + LANES]`, with no bounds check."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(address(context, builder, array, *values), align=8)

    return VECTOR(array, types.intp), emit


@intrinsic
def load_some(typing: Any, array: Any, start: Any, count: Any) -> Any:
    """`load` for an array with no padding, of float32 or float64: lanes past `count` are 0."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = address(context, builder, array, *values[:2])
        lanes, stop = pointer.type.pointee, _repeat(builder, values[2], LANES)
        wanted = builder.icmp_signed("<", stop.type(list(range(LANES))), stop)
        arguments = [pointer, ir.IntType(32)(4), wanted, lanes(None)]
        kind = ir.FunctionType(lanes, [argument.type for argument in arguments])
        name = f"llvm.masked.load.v{LANES}f{array.dtype.bitwidth}"
        loaded = builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)
        return loaded if array.dtype == types.float64 else builder.fpext(loaded, VECTOR.in_llvm)

    return VECTOR(array, types.intp, types.intp), emit


@intrinsic
def store(typing: Any, array: Any, start: Any, vector: Any) -> Any:
    """`array.flat[start : start + LANES] = vector`, with no bounds check."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (lanes,) = _operands(context, builder, [vector], values[2:])
        builder.store(lanes, address(context, builder, array, *values[:2]), align=8)
        return context.get_dummy_value()

    return types.none(array, types.intp, vector), emit


@intrinsic
def is_set(typing: Any, flag: Any) -> Any:
    """`flag[0] != 0`, read afresh each time, since another thread sets it."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(flag)(context, builder, values[0]).data
        word = builder.load_atomic(data, "monotonic", 8)
        return builder.icmp_unsigned("!=", word, word.type(0))

    return types.boolean(flag), emit


@intrinsic
def meet(typing: Any, words: Any, start: Any, bits: Any) -> Any:
    """Which of the vector of integers from `start` share a bit with `bits`, as a mask."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        loaded = builder.load(address(context, builder, words, *values[:2]), align=8)
        shared = builder.and_(loaded, _repeat(builder, values[2], LANES))
        return builder.icmp_unsigned("!=", shared, shared.type(None))

    return _MASKS[VECTOR](words, types.intp, types.int64), emit


def _widest(kinds: Iterable[Any]) -> _Lanes:
    return TILE if any(getattr(kind, "count", 1) == TILE.count for kind in kinds) else VECTOR


def _operands(context: Any, builder: Any, kinds: Any, values: Any) -> list[Any]:
    """A scalar fills every lane."""
    return [
        value
        if isinstance(kind, _Lanes)
        else _repeat(
            builder, context.cast(builder, value, kind, types.float64), _widest(kinds).count
        )
        for kind, value in zip(kinds, values, strict=True)
    ]


def unary(result: Any, build: Callable[..., Any]) -> Any:
    def typer(typing: Any, a: Any) -> Any:
        return result(a), _emitter(build)

    return intrinsic(typer)


def _binary(build: Callable[..., Any], *, mask: bool = False) -> Any:
    def typer(typing: Any, a: Any, b: Any) -> Any:
        kind = _widest((a, b))
        return (_MASKS[kind] if mask else kind)(a, b), _emitter(build)

    return intrinsic(typer)


def _emitter(build: Callable[..., Any]) -> Callable[..., Any]:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return build(builder, *_operands(context, builder, signature.args, values))

    return emit


def _compare(symbol: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.fcmp_ordered(symbol, a, b)


def _choose(symbol: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(symbol, a, b), a, b)


def _fold(join: Callable[..., Any]) -> Callable[..., Any]:
    def build(builder: Any, vector: Any) -> Any:
        a, b, c, d = (builder.extract_element(vector, ir.IntType(32)(n)) for n in range(LANES))
        return join(builder, join(builder, a, c), join(builder, b, d))

    return build


@intrinsic
def where(typing: Any, mask: Any, a: Any, b: Any) -> Any:
    """Lanes of `a` where the mask holds, and of `b` elsewhere."""
    return _widest([mask])(mask, a, b), _emitter(ir.IRBuilder.select)


@intrinsic
def from_bits(typing: Any, bits: Any) -> Any:
    """The mask in an integer's lowest bits."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(builder.trunc(values[0], ir.IntType(LANES)), _MASKS[VECTOR].in_llvm)

    return _MASKS[VECTOR](types.int64), emit


def _to_bits(builder: Any, mask: Any) -> Any:
    return builder.zext(builder.bitcast(mask, ir.IntType(LANES)), ir.IntType(64))


to_bits = unary(types.int64, _to_bits)
splat = unary(VECTOR, lambda builder, vector: vector)
total = unary(types.float64, _fold(ir.IRBuilder.fadd))
greatest = unary(types.float64, _fold(_choose(">")))
some = unary(types.boolean, _fold(ir.IRBuilder.or_))
minimum = _binary(_choose("<"))
maximum = _binary(_choose(">"))


def _define(symbol: Any, operation: Any) -> None:
    def apply(a: Any, b: Any) -> Any:
        return operation(a, b)

    def choose(a: Any, b: Any) -> Any:
        return apply if isinstance(a, _Lanes) or isinstance(b, _Lanes) else None

    overload(symbol)(choose)


for _symbols, _operation in {
    (operator.add, operator.iadd): _binary(ir.IRBuilder.fadd),
    (operator.sub, operator.isub): _binary(ir.IRBuilder.fsub),
    (operator.mul, operator.imul): _binary(ir.IRBuilder.fmul),
    (operator.truediv,): _binary(ir.IRBuilder.fdiv),
    (operator.and_,): _binary(ir.IRBuilder.and_, mask=True),
    (operator.eq,): _binary(_compare("=="), mask=True),
    (operator.lt,): _binary(_compare("<"), mask=True),
    (operator.gt,): _binary(_compare(">"), mask=True),
}.items():
    for _symbol in _symbols:
        _define(_symbol, _operation)
