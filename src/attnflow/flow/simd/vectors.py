"""Vectors of four lanes, and tiles of four such rows, for use in kernels.

A typical row has 17 numbers. LLVM's own vectorised loops work in strides of 16 and finish one
number at a time, so kernels pad their arrays to whole vectors and step through them with these.
Sums have a fixed order, with no fast-math, so every processor gives the same result.

Lanes are float32 if all that went into them were; a plain number takes its partner's precision.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 4


class Lanes(types.Type):
    def __init__(self, element: Any, count: int) -> None:
        self.element, self.count, self.in_llvm = element, count, ir.VectorType(element, count)
        super().__init__(f"attnflow.{count}x{element}")


_BIT, _SINGLE, _DOUBLE = ir.IntType(1), ir.FloatType(), ir.DoubleType()
VECTOR, TILE = (Lanes(_DOUBLE, count) for count in (LANES, LANES**2))


def lanes_of(array: Any, count: int) -> Lanes:
    return Lanes(_SINGLE if array.dtype == types.float32 else _DOUBLE, count)


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, lanes.in_llvm)


def shuffle(builder: Any, lanes: Iterable[int], a: Any, b: Any = None) -> Any:
    """LLVM's value with these lanes of `a` and then `b`."""
    chosen = list(lanes)
    return builder.shuffle_vector(a, b or a, ir.VectorType(ir.IntType(32), len(chosen))(chosen))


def _repeat(builder: Any, scalar: Any, count: int) -> Any:
    one = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, ir.IntType(32)(0))
    return shuffle(builder, [0] * count, one)


def address(
    context: Any, builder: Any, kind: Any, array: Any, start: Any, count: int = LANES
) -> Any:
    """LLVM's pointer to `count` numbers from an array's flat index."""
    if kind.layout != "C":
        raise TypeError(f"vectors live in contiguous arrays, not in {kind}")
    data = context.make_array(kind)(context, builder, array).data
    lanes = ir.VectorType(context.get_data_type(kind.dtype), count)
    return builder.bitcast(cgutils.gep_inbounds(builder, data, start), lanes.as_pointer())


@intrinsic
def load(typing: Any, array: Any, start: Any) -> Any:
    """`array.flat[start : start + LANES]`, with no bounds check."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(address(context, builder, array, *values), align=4)

    return lanes_of(array, LANES)(array, types.intp), emit


@intrinsic
def vector(typing: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """From four numbers, in the precision of the last."""
    lanes = Lanes(_SINGLE if d == types.float32 else _DOUBLE, LANES)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = lanes.in_llvm(None)
        for lane, value in enumerate(values):
            result = builder.insert_element(result, value, ir.IntType(32)(lane))
        return result

    return lanes(d, d, d, d), emit


@intrinsic
def lane(typing: Any, lanes: Any, index: Any) -> Any:
    """`lanes[index]`"""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.extract_element(*values)

    number = types.float32 if lanes.element == _SINGLE else types.float64
    return number(lanes, types.intp), emit


def _first_lanes(builder: Any, count: Any) -> Any:
    stop = _repeat(builder, count, LANES)
    return builder.icmp_signed("<", stop.type(list(range(LANES))), stop)


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


@intrinsic
def load_some(typing: Any, array: Any, start: Any, count: Any) -> Any:
    """`load` for an array with no padding, of float32 or float64: lanes past `count` are 0."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = address(context, builder, array, *values[:2])
        lanes, wanted = pointer.type.pointee, _first_lanes(builder, values[2])
        name = f"llvm.masked.load.v{LANES}f{array.dtype.bitwidth}"
        loaded = _call(builder, name, lanes, pointer, ir.IntType(32)(4), wanted, lanes(None))
        return loaded if array.dtype == types.float64 else builder.fpext(loaded, VECTOR.in_llvm)

    return VECTOR(array, types.intp, types.intp), emit


@intrinsic
def store_some(typing: Any, array: Any, start: Any, count: Any, vector: Any) -> Any:
    """`store` of the first `count` lanes. It is slow on some processors."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = address(context, builder, array, *values[:2])
        name, wanted = f"llvm.masked.store.v{LANES}f64", _first_lanes(builder, values[2])
        _call(builder, name, ir.VoidType(), values[3], pointer, ir.IntType(32)(8), wanted)
        return context.get_dummy_value()

    return types.none(array, types.intp, types.intp, VECTOR), emit


@intrinsic
def store(typing: Any, array: Any, start: Any, vector: Any) -> Any:
    """`array.flat[start : start + LANES] = vector`, with no bounds check."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = convert(context, builder, values[2], vector, lanes_of(array, LANES))
        builder.store(lanes, address(context, builder, array, *values[:2]), align=4)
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

    return Lanes(_BIT, LANES)(words, types.intp, types.int64), emit


def _common(kinds: Iterable[Any]) -> Lanes:
    """The lanes that operands are brought to."""
    lanes = [kind for kind in kinds if isinstance(kind, Lanes)]
    single = {kind.element for kind in lanes} - {_BIT} == {_SINGLE}
    return Lanes(_SINGLE if single else _DOUBLE, max([LANES, *(kind.count for kind in lanes)]))


def convert(context: Any, builder: Any, value: Any, kind: Any, to: Lanes) -> Any:
    """A number fills every lane, and a mask stays as it is."""
    if not isinstance(kind, Lanes):
        number = types.float32 if to.element == _SINGLE else types.float64
        return _repeat(builder, context.cast(builder, value, kind, number), to.count)
    if kind.element in (_BIT, to.element):
        return value
    return (builder.fptrunc if to.element == _SINGLE else builder.fpext)(value, to.in_llvm)


def unary(result: Any, build: Callable[..., Any]) -> Any:
    """`result` is a type, or a number of lanes of the operand's precision."""

    def typer(typing: Any, a: Any) -> Any:
        kind = Lanes(_common([a]).element, result) if isinstance(result, int) else result
        return kind(a), _emitter(build)

    return intrinsic(typer)


def _binary(build: Callable[..., Any], *, mask: bool = False) -> Any:
    def typer(typing: Any, a: Any, b: Any) -> Any:
        kind = _common((a, b))
        return (Lanes(_BIT, kind.count) if mask else kind)(a, b), _emitter(build)

    return intrinsic(typer)


def _emitter(build: Callable[..., Any]) -> Callable[..., Any]:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands, to = zip(values, signature.args, strict=True), _common(signature.args)
        return build(builder, *(convert(context, builder, *each, to) for each in operands))

    return emit


def _compare(symbol: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.fcmp_ordered(symbol, a, b)


def _choose(symbol: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(symbol, a, b), a, b)


def _fold(join: Callable[..., Any]) -> Callable[..., Any]:
    def build(builder: Any, lanes: Any) -> Any:
        while (count := lanes.type.count) > 1:
            halves = (range(count // 2), range(count // 2, count))
            lanes = join(builder, *(shuffle(builder, half, lanes) for half in halves))
        number = builder.extract_element(lanes, ir.IntType(32)(0))
        return builder.fpext(number, _DOUBLE)

    return build


@intrinsic
def where(typing: Any, mask: Any, a: Any, b: Any) -> Any:
    """Lanes of `a` where the mask holds, and of `b` elsewhere."""
    return _common([mask, a, b])(mask, a, b), _emitter(ir.IRBuilder.select)


def fused(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return builder.fadd(builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])


@intrinsic
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, in one instruction where the processor has one."""
    return _common([a, b, c])(a, b, c), _emitter(fused)


def _to_bits(builder: Any, mask: Any) -> Any:
    return builder.zext(builder.bitcast(mask, ir.IntType(mask.type.count)), ir.IntType(64))


to_bits = unary(types.int64, _to_bits)
splat = unary(LANES, lambda builder, vector: vector)
single = unary(Lanes(_SINGLE, LANES), lambda b, v: b.fptrunc(v, ir.VectorType(_SINGLE, LANES)))
total = unary(types.float64, _fold(ir.IRBuilder.fadd))
greatest = unary(types.float64, _fold(_choose(">")))
minimum = _binary(_choose("<"))
maximum = _binary(_choose(">"))


def _define(symbol: Any, operation: Any) -> None:
    def apply(a: Any, b: Any) -> Any:
        return operation(a, b)

    def choose(a: Any, b: Any) -> Any:
        return apply if isinstance(a, Lanes) or isinstance(b, Lanes) else None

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
    (operator.ge,): _binary(_compare(">="), mask=True),
}.items():
    for _symbol in _symbols:
        _define(_symbol, _operation)
