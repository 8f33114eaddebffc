# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator, var-annotated, assignment"
# Triton reads annotations as its own types, and compiles tuples but neither lists nor starred items.
"""Brute force on the GPU: a warp takes a tile of one event's centres, a thread each.

A thread meets its candidates in index order and keeps the nearest in a sorted list in its registers, so
ties go to the lower index and threads exchange nothing. Distances are compared as their bits, which have
the same order and leave room for a value above infinity.
"""

import triton
import triton.language as tl


@triton.jit
def _distances(centres, source, first, last, layout, period, BLOCK: tl.constexpr):
    """The bits of the squared distances from a tile of centres to BLOCK candidates from `first` on."""
    width, row_stride, column_stride = layout
    totals, points = (), ()
    for step in tl.static_range(BLOCK):
        totals += (tl.zeros(centres.shape, source.dtype.element_ty),)
        points += (source + tl.minimum(first + step, last) * row_stride,)
    for column in range(width):
        shift = tl.cast(column, tl.int64) * column_stride
        centre = tl.load(centres + shift)
        sums = ()
        for step in tl.static_range(BLOCK):
            gap = tl.load(points[step] + shift) - centre
            if period is not None:
                gap = tl.minimum(tl.abs(gap), tl.load(period + column) - tl.abs(gap))
            sums += (totals[step] + gap * gap,)
        totals = sums
    kind: tl.constexpr = tl.int64 if source.dtype.element_ty == tl.float64 else tl.int32
    bits = ()
    for step in tl.static_range(BLOCK):
        bits += (tl.where(totals[step] < float("inf"), totals[step], float("inf")).to(kind, bitcast=True),)
    return bits


@triton.jit
def _insert(keys, numbers, key, number, SLOTS: tl.constexpr):
    """The sorted lists with a candidate put in after its equals, and the last entry dropped."""
    new_keys, new_numbers = (), ()
    carried = key
    for slot in tl.static_range(SLOTS):
        moves = key < keys[slot]
        new_keys += (tl.where(moves, carried, keys[slot]),)
        new_numbers += (tl.where(moves, number, numbers[slot]),)
        carried = tl.where(moves, keys[slot], carried)
        number = tl.where(moves, numbers[slot], number)
    return new_keys, new_numbers


# Triton would otherwise compile again whenever one of these happens to be 1 or a multiple of 16.
@triton.jit(do_not_specialize=["events", "edges", "width", "row_stride", "column_stride", "same", "loop"])
def search(
    pos,  # [N, D]
    source,  # [M, D], with the same strides
    period,  # [D], or None
    table,  # offsets of nodes, sources, edges, tiles [4, B + 1]; degree [B]; the limit's bits; tiles' events
    counts,  # [N] edges of each centre, or None if they are its event's degree
    ends,  # [N] their cumulative sum, or None
    index,  # [2, E], or None to fill `counts` instead
    events,
    edges,
    width,
    row_stride,
    column_stride,
    same,
    loop,
    SLOTS: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    kind: tl.constexpr = tl.int64 if source.dtype.element_ty == tl.float64 else tl.int32
    nobody: tl.constexpr = 0x7FFFFFFFFFFFFFFF if kind == tl.int64 else 0x7FFFFFFF
    tile, row = tl.program_id(0), events + 1
    entry = table + tl.load(table + 5 * row + tile)
    start, stop, first = tl.load(entry), tl.load(entry + 1), tl.load(entry + row)
    size = (tl.load(entry + row + 1) - first).to(tl.int32)
    degree = tl.load(entry + 4 * row).to(tl.int32) + tl.zeros([TILE], tl.int32)
    local = (tile - tl.load(entry + 3 * row)).to(tl.int32) * TILE + tl.arange(0, TILE)
    real = start + local < stop
    centre = tl.minimum(start + local, stop - 1)
    itself = tl.where(same != 0, local, -1)
    centres, last = pos + centre * row_stride, first + size - 1
    layout = (width, row_stride, column_stride)

    if index is None:
        limit = tl.load(table + 5 * row - 1).to(kind)
        within = tl.zeros([TILE], tl.int32)
        for block in range(0, size, BLOCK):
            bits = _distances(centres, source, first + block, last, layout, period, BLOCK)
            for step in tl.static_range(BLOCK):
                number = block + step
                within += tl.where((bits[step] <= limit) & (number < size) & (number != itself), 1, 0)
        tl.store(counts + centre, tl.minimum(within, degree) + loop, mask=real)
    else:
        if counts is None:
            edge = tl.load(entry + 2 * row) + local.to(tl.int64) * (degree + loop)
        else:
            degree = tl.load(counts + centre).to(tl.int32) - loop
            edge = tl.load(ends + centre) - degree - loop
        if loop != 0:
            tl.store(index + edge, centre, mask=real)
            tl.store(index + edges + edge, centre, mask=real)
        edge += loop

        # Each round finds the next SLOTS neighbours after the last one written.
        floor, floor_number = tl.full([TILE], -1, kind), tl.zeros([TILE], tl.int32)
        for done in range(0, tl.max(degree, 0), SLOTS):
            keys, numbers = (), ()
            for _ in tl.static_range(SLOTS):
                keys += (tl.full([TILE], nobody, kind),)
                numbers += (tl.zeros([TILE], tl.int32),)
            for block in range(0, size, BLOCK):
                bits = _distances(centres, source, first + block, last, layout, period, BLOCK)
                offers, best = (), keys[SLOTS - 1]
                for step in tl.static_range(BLOCK):
                    number = block + step
                    fresh = (bits[step] > floor) | ((bits[step] == floor) & (number > floor_number))
                    offers += (tl.where(fresh & (number < size) & (number != itself), bits[step], nobody),)
                    best = tl.minimum(best, offers[step])
                # In a large event, most blocks improve no list.
                if tl.max((best < keys[SLOTS - 1]).to(tl.int32), 0) != 0:
                    for step in tl.static_range(BLOCK):
                        keys, numbers = _insert(keys, numbers, offers[step], block + step, SLOTS)
            for slot in tl.static_range(SLOTS):
                wanted = real & (done + slot < degree)
                tl.store(index + edge + done + slot, first + numbers[slot], mask=wanted)
                tl.store(index + edges + edge + done + slot, centre, mask=wanted)
            floor, floor_number = keys[SLOTS - 1], numbers[SLOTS - 1]
