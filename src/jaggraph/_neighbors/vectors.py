"""Helpers that write vector steps in LLVM IR, since Numba's vectoriser cannot be relied on to find them.

The steps take raw addresses. The kernel that calls one allocates the room that it needs.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba import typeof, types
from numba.core import cgutils
from numba.extending import intrinsic

INT, LONG = ir.IntType(32), ir.IntType(64)
# For each byte, the places of its set bits, followed by those of the others.
SET_BITS = np.array([sorted(range(8), key=lambda bit: ~byte >> bit & 1) for byte in range(256)], np.uint32)


def has(context: Any, feature: str) -> bool:
    """Whether the processor that Numba compiles for has a feature, by LLVM's name for it."""
    return f"+{feature}" in context.codegen().magic_tuple()[2].split(",")


def arrays(context: Any, builder: Any, signature: Any, args: Sequence[Any], count: int) -> list[Any]:
    """An intrinsic's first `count` arguments, as arrays with `data` and `shape`."""
    kinds = signature.args[:count]
    if any(kind.layout != "C" for kind in kinds):
        raise TypeError("a vector step needs contiguous arrays")
    return [
        context.make_array(kind)(context, builder, value) for kind, value in zip(kinds, args, strict=False)
    ]


def item(builder: Any, array: Any, offset: Any) -> Any:
    return builder.load(builder.gep(array.data, [LONG(offset) if isinstance(offset, int) else offset]))


def _address(builder: Any, array: Any, offset: Any, vector: Any) -> Any:
    return builder.bitcast(builder.gep(array.data, [offset]), vector.as_pointer())


def load(builder: Any, array: Any, offset: Any, vector: Any) -> Any:
    """A value of the type `vector`, from `offset` items into `array`."""
    return builder.load(_address(builder, array, offset, vector), align=4)


def store(builder: Any, array: Any, offset: Any, value: Any) -> None:
    builder.store(value, _address(builder, array, offset, value.type), align=4)


def load_first(builder: Any, array: Any, offset: Any, count: Any, rest: Any) -> Any:
    """The int64 vector `rest`, with its first `count` lanes loaded. No other memory is touched."""
    place, mask = _address(builder, array, offset, rest.type), _first_lanes(builder, count, rest.type.count)
    return _call(builder, f"llvm.masked.load.v{rest.type.count}i64.p0", rest.type, place, INT(8), mask, rest)


def store_first(builder: Any, array: Any, offset: Any, count: Any, value: Any) -> None:
    """Store the first `count` lanes of an int64 vector. `count` may be negative, or more than there are."""
    place, mask = _address(builder, array, offset, value.type), _first_lanes(builder, count, value.type.count)
    _call(builder, f"llvm.masked.store.v{value.type.count}i64.p0", ir.VoidType(), value, place, INT(8), mask)


def store_chosen(context: Any, builder: Any, array: Any, offset: Any, bits: Any, value: Any) -> None:
    """Store side by side the lanes that `bits` names, of sixteen int32. It may write over sixteen places."""
    if has(context, "avx512f"):
        mask = builder.bitcast(builder.trunc(bits, ir.IntType(16)), ir.VectorType(ir.IntType(1), 16))
        packed = _call(builder, "llvm.x86.avx512.mask.compress.v16i32", value.type, value, value, mask)
        store(builder, array, offset, packed)
        return
    # LLVM's portable compression would branch on every lane, so a table gives the order.
    table = context.make_constant_array(builder, typeof(SET_BITS), SET_BITS)
    table = context.make_array(typeof(SET_BITS))(context, builder, table)
    for first in (0, 8):
        half = packed = shuffle(builder, value, value, range(first, first + 8))
        byte = builder.and_(builder.lshr(bits, LONG(first)), LONG(255))
        order = load(builder, table, builder.mul(byte, LONG(8)), half.type)
        if has(context, "avx2"):
            packed = _call(builder, "llvm.x86.avx2.permd", half.type, half, order)
        else:
            for lane in map(INT, range(8)):
                chosen = builder.extract_element(half, builder.extract_element(order, lane))
                packed = builder.insert_element(packed, chosen, lane)
        store(builder, array, offset, packed)
        offset = builder.add(offset, builder.ctpop(byte))


def _first_lanes(builder: Any, count: Any, lanes: int) -> Any:
    return builder.icmp_signed(
        "<", ir.VectorType(LONG, lanes)(list(range(lanes))), splat(builder, count, lanes)
    )


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def splat(builder: Any, value: Any, lanes: int) -> Any:
    """`value` in every lane."""
    empty = ir.VectorType(value.type, lanes)(ir.Undefined)
    return shuffle(builder, builder.insert_element(empty, value, INT(0)), empty, [0] * lanes)


def shuffle(builder: Any, a: Any, b: Any, lanes: Sequence[int]) -> Any:
    """Those lanes of `a` and `b` laid end to end."""
    return builder.shuffle_vector(a, b, ir.VectorType(INT, len(lanes))(list(lanes)))


def transpose(builder: Any, rows: Sequence[Any]) -> list[Any]:
    """The columns of eight vectors of eight lanes."""
    rows = list(rows)
    for bit in (1, 2, 4):
        low = [lane + 8 - bit if lane & bit else lane for lane in range(8)]
        for row in (row for row in range(8) if not row & bit):
            a, b = rows[row], rows[row + bit]
            rows[row] = shuffle(builder, a, b, low)
            rows[row + bit] = shuffle(builder, a, b, [lane + bit for lane in low])
    return rows


def least(builder: Any, a: Any, b: Any) -> Any:
    """The minimum, or `b` if either is NaN: the form that is one instruction."""
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


def squared_gap(builder: Any, a: Any, b: Any, turn: Any = None) -> Any:
    """One column's term of the squared distance as `metric` defines it. `turn` is its period, if any."""
    gap = builder.fsub(a, b)
    if turn is not None:
        name = f"llvm.fabs.v{gap.type.count}{gap.type.element.intrinsic_name}"
        gap = _call(builder, name, gap.type, gap)
        gap = least(builder, builder.fsub(splat(builder, turn, gap.type.count), gap), gap)
    return builder.fmul(gap, gap)


def _generate_prefetch(context: Any, builder: Any, signature: Any, args: Any) -> None:
    """Ask for the memory at `array[offset]`, which is about to be written. Any address is harmless."""
    (array,) = arrays(context, builder, signature, args, 1)
    place = builder.bitcast(builder.gep(array.data, [args[1]]), ir.IntType(8).as_pointer())
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), place, INT(0), INT(2), INT(1))


prefetch = intrinsic(lambda _, array, offset: (types.void(array, types.int64), _generate_prefetch))
