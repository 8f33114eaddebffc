"""Helpers that write vector steps in LLVM IR, since Numba's vectoriser cannot be relied on to find them.

They run while Numba compiles, not while a kernel runs. `builder` is llvmlite's `IRBuilder`: each call on it
appends an instruction, and returns the value that the instruction will compute. `context` is Numba's target.

A kernel reaches such code through an `@intrinsic`. That is a function of the arguments' types, which returns
a signature and a function `generate(context, builder, signature, args)` that writes the instructions.

The steps take raw addresses and check no bounds. The kernel that calls one allocates the room that it needs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba import typeof, types
from numba.core import cgutils
from numba.extending import intrinsic

INT = ir.IntType(32)
LONG = ir.IntType(64)


def _set_bits_first(byte: int) -> list[int]:
    """The places of a byte's set bits, followed by those of the others: 0b101 gives 0, 2, 1, 3, 4, ..."""
    set_bits = [bit for bit in range(8) if byte & (1 << bit)]
    clear_bits = [bit for bit in range(8) if bit not in set_bits]
    return set_bits + clear_bits


SET_BITS_FIRST = np.array([_set_bits_first(byte) for byte in range(256)], np.uint32)


def has(context: Any, feature: str) -> bool:
    """Whether the processor that Numba compiles for has a feature, by LLVM's name for it."""
    _triple, _processor, features = context.codegen().magic_tuple()
    return f"+{feature}" in features.split(",")


def arrays(context: Any, builder: Any, signature: Any, args: Sequence[Any], count: int) -> list[Any]:
    """An intrinsic's first `count` arguments, as arrays with `data` and `shape`."""
    array_types = signature.args[:count]
    if any(array_type.layout != "C" for array_type in array_types):
        raise TypeError("a vector step needs contiguous arrays")
    return [
        context.make_array(array_type)(context, builder, value)
        for array_type, value in zip(array_types, args[:count], strict=True)
    ]


def _call(builder: Any, name: str, result_type: Any, *args: Any) -> Any:
    """Call one of LLVM's built-in functions."""
    function_type = ir.FunctionType(result_type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)


# Memory. An offset counts items from the start of an array, as if the array were flat.


def item(builder: Any, array: Any, offset: Any) -> Any:
    """One item of `array`."""
    if isinstance(offset, int):
        offset = LONG(offset)
    return builder.load(builder.gep(array.data, [offset]))


def _address(builder: Any, array: Any, offset: Any, vector_type: Any) -> Any:
    return builder.bitcast(builder.gep(array.data, [offset]), vector_type.as_pointer())


def load(builder: Any, array: Any, offset: Any, vector_type: Any) -> Any:
    """A vector of consecutive items of `array`."""
    return builder.load(_address(builder, array, offset, vector_type), align=4)


def store(builder: Any, array: Any, offset: Any, vector: Any) -> None:
    """Store a vector as consecutive items of `array`."""
    builder.store(vector, _address(builder, array, offset, vector.type), align=4)


def _first_lanes(builder: Any, count: Any, lanes: int) -> Any:
    """A mask that is true in the first `count` of so many `lanes`."""
    lane_numbers = ir.VectorType(LONG, lanes)(list(range(lanes)))
    return builder.icmp_signed("<", lane_numbers, splat(builder, count, lanes))


def load_first(builder: Any, array: Any, offset: Any, count: Any, default: Any) -> Any:
    """The int64 vector `default`, with its first `count` lanes loaded. No other memory is touched."""
    lanes = default.type.count
    address = _address(builder, array, offset, default.type)
    mask = _first_lanes(builder, count, lanes)
    alignment = INT(8)
    return _call(builder, f"llvm.masked.load.v{lanes}i64.p0", default.type, address, alignment, mask, default)


def store_first(builder: Any, array: Any, offset: Any, count: Any, vector: Any) -> None:
    """Store the first `count` lanes of an int64 vector. `count` may be negative, or more than there are."""
    lanes = vector.type.count
    address = _address(builder, array, offset, vector.type)
    mask = _first_lanes(builder, count, lanes)
    alignment = INT(8)
    _call(builder, f"llvm.masked.store.v{lanes}i64.p0", ir.VoidType(), vector, address, alignment, mask)


def store_chosen(context: Any, builder: Any, array: Any, offset: Any, bits: Any, vector: Any) -> None:
    """Store side by side the lanes that `bits` names, of sixteen int32. It may write over sixteen items."""
    if has(context, "avx512f"):
        mask = builder.bitcast(builder.trunc(bits, ir.IntType(16)), ir.VectorType(ir.IntType(1), 16))
        packed = _call(builder, "llvm.x86.avx512.mask.compress.v16i32", vector.type, vector, vector, mask)
        store(builder, array, offset, packed)
        return

    # LLVM's portable compression would branch on every lane, so a table gives the order, for eight at a time.
    table_type = typeof(SET_BITS_FIRST)
    constant = context.make_constant_array(builder, table_type, SET_BITS_FIRST)
    table = context.make_array(table_type)(context, builder, constant)
    for first_lane in (0, 8):
        half = shuffle(builder, vector, vector, range(first_lane, first_lane + 8))
        byte = builder.and_(builder.lshr(bits, LONG(first_lane)), LONG(0xFF))
        order = load(builder, table, builder.mul(byte, LONG(8)), half.type)
        store(builder, array, offset, _permuted(context, builder, half, order))
        offset = builder.add(offset, builder.ctpop(byte))


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(typing_context: Any, array: Any, offset: Any) -> Any:
    """Ask for the memory at `array[offset]`, which is about to be written. Any address is harmless."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        (array,) = arrays(context, builder, signature, args, 1)
        offset = args[1]
        address = builder.bitcast(builder.gep(array.data, [offset]), ir.IntType(8).as_pointer())
        as_read = INT(0)
        moderate_locality = INT(2)
        data_cache = INT(1)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, as_read, moderate_locality, data_cache)

    return types.void(array, types.int64), generate


# Moving lanes


def splat(builder: Any, value: Any, lanes: int) -> Any:
    """A vector with `value` in every lane."""
    empty = ir.VectorType(value.type, lanes)(ir.Undefined)
    in_first_lane = builder.insert_element(empty, value, INT(0))
    return shuffle(builder, in_first_lane, empty, [0] * lanes)


def shuffle(builder: Any, a: Any, b: Any, lanes: Sequence[int]) -> Any:
    """Those `lanes` of the vectors `a` and `b` laid end to end."""
    return builder.shuffle_vector(a, b, ir.VectorType(INT, len(lanes))(list(lanes)))


def _permuted(context: Any, builder: Any, vector: Any, order: Any) -> Any:
    """`vector[order]` for eight int32, where `order` is known only at run time."""
    if has(context, "avx2"):
        return _call(builder, "llvm.x86.avx2.permd", vector.type, vector, order)
    permuted = vector
    for lane in range(8):
        source_lane = builder.extract_element(order, INT(lane))
        value = builder.extract_element(vector, source_lane)
        permuted = builder.insert_element(permuted, value, INT(lane))
    return permuted


def transpose(builder: Any, rows: Sequence[Any]) -> list[Any]:
    """The columns of eight vectors of eight lanes."""
    rows = list(rows)
    # Each round swaps one bit of an item's row with the same bit of its lane.
    for bit in (1, 2, 4):
        low_lanes = [lane + 8 - bit if lane & bit else lane for lane in range(8)]
        high_lanes = [lane + bit for lane in low_lanes]
        for row in range(8):
            if row & bit:
                continue
            a = rows[row]
            b = rows[row + bit]
            rows[row] = shuffle(builder, a, b, low_lanes)
            rows[row + bit] = shuffle(builder, a, b, high_lanes)
    return rows


# Distances


def least(builder: Any, a: Any, b: Any) -> Any:
    """The minimum, or `b` if either is NaN: the form that is one instruction."""
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


def squared_gap(builder: Any, a: Any, b: Any, period: Any = None) -> Any:
    """One column's term of the squared distance as `metric` defines it. `period` is the column's, if any."""
    gap = builder.fsub(a, b)
    if period is not None:
        lanes = gap.type.count
        gap = _call(builder, f"llvm.fabs.v{lanes}{gap.type.element.intrinsic_name}", gap.type, gap)
        other_way = builder.fsub(splat(builder, period, lanes), gap)
        gap = least(builder, other_way, gap)
    return builder.fmul(gap, gap)


def branch_on_period(builder: Any, period: Any, write_branch: Callable[[Any], None]) -> None:
    """Write two branches: `write_branch(period)` if the period is finite, and else `write_branch(None)`."""
    is_finite = builder.fcmp_ordered("<", period, period.type(np.inf))
    with builder.if_else(is_finite) as (periodic, not_periodic):
        with periodic:
            write_branch(period)
        with not_periodic:
            write_branch(None)
